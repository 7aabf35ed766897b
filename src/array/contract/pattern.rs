//! Reading a pattern such as `ijcd,abcd->ijab`, and checking it against shapes.

use crate::Result;
use crate::array::grid::Axes;
use crate::array::invalid;

/// A pattern that suits its operands. Its indices are numbered as they first appear.
pub(in crate::array) struct Pattern {
    /// The length of each index.
    pub(super) lengths: Vec<usize>,
    /// The index of each axis, for each operand and then the result.
    pub(super) terms: Vec<Axes<usize>>,
}

impl Pattern {
    /// `shapes` has those of one or two operands, and then that of the result.
    pub(in crate::array) fn new(call: &str, text: &str, shapes: &[&[usize]]) -> Result<Self> {
        let refuse = |fault: String| invalid(format!("{call}: in the pattern {text:?}, {fault}"));
        let (names, example): (&[_], _) = match shapes.len() {
            2 => (&["the operand", "the result"], "ijk->kij"),
            _ => (
                &["the first factor", "the second factor", "the result"],
                "ik,kj->ij",
            ),
        };
        let terms: Vec<&str> = match text.split_once("->") {
            Some((operands, result)) => operands.split(',').chain([result]).collect(),
            None => return Err(refuse(format!("`->` is missing, as in {example:?}"))),
        };
        if terms.len() != shapes.len() {
            let (wanted, found) = (shapes.len() - 1, terms.len() - 1);
            return Err(refuse(format!(
                "there must be {wanted} terms before `->`, as in {example:?}, not {found}"
            )));
        }
        // Each index's letter and length, and the term that has it first.
        let mut indices: Vec<(char, usize, usize)> = Vec::new();
        let mut numbered = Vec::new();
        for (at, (term, shape)) in terms.iter().zip(shapes).enumerate() {
            let letters: Vec<char> = term.chars().filter(|c| !c.is_whitespace()).collect();
            let (name, is_result) = (names[at], at + 1 == terms.len());
            if let Some(other) = letters.iter().find(|letter| !letter.is_alphabetic()) {
                return Err(refuse(format!("the index {other:?} is not a letter")));
            }
            if letters.len() != shape.len() {
                return Err(refuse(format!(
                    "{term:?} has {} indices, but {name} has the shape {shape:?}",
                    letters.len()
                )));
            }
            let mut numbers = Axes::new();
            for (&letter, &len) in letters.iter().zip(*shape) {
                let number = indices.iter().position(|index| index.0 == letter);
                let fault = match number.map(|number| (number, indices[number])) {
                    None if is_result => "is in the result alone".to_owned(),
                    Some((number, _)) if is_result && numbers.contains(&number) => {
                        "is twice in the result".to_owned()
                    }
                    Some((_, (_, known, first))) if known != len => {
                        format!(
                            "has length {known} in {}, but {len} in {name}",
                            names[first]
                        )
                    }
                    _ => {
                        numbers.push(number.unwrap_or(indices.len()));
                        indices.extend(number.is_none().then_some((letter, len, at)));
                        continue;
                    }
                };
                return Err(refuse(format!("the index {letter:?} {fault}")));
            }
            numbered.push(numbers);
        }
        if let [_, result] = &numbered[..]
            && let Some(lost) = (0..indices.len()).find(|index| !result.contains(index))
        {
            let letter = indices[lost].0;
            return Err(refuse(format!("the index {letter:?} is not in the result")));
        }
        Ok(Self {
            lengths: indices.iter().map(|index| index.1).collect(),
            terms: numbered,
        })
    }
}
