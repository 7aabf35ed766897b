//! `permute` and `contract` with any pattern, against the rules and the sums of NumPy's `einsum`.
//!
//! The first line of an input gives two or three shapes, as in `23,34,24`. The rest is the pattern.

#![no_main]

use std::collections::BTreeMap;

use farspan::Error;
use farspan::array::GlobalArray;
use farspan::array::ndarray::{ArrayD, Dimension, IxDyn, indices};

/// The most elements of an operand, and the most terms of all sums together.
const MOST_WORK: usize = 512;

/// The letter of each axis.
type Term = Vec<char>;

/// The terms and the length of each letter, if the pattern suits `shapes`.
fn read(text: &str, shapes: &[Vec<usize>]) -> Option<(Vec<Term>, BTreeMap<char, usize>)> {
    let (operands, result) = text.split_once("->")?;
    let terms = operands.split(',').chain([result]);
    let letters = |term: &str| term.split_whitespace().flat_map(str::chars).collect();
    let terms: Vec<Term> = terms.map(letters).collect();
    (terms.iter().map(Vec::len).eq(shapes.iter().map(Vec::len))).then_some(())?;

    let axes = std::iter::zip(terms.concat(), shapes.concat());
    let lengths: BTreeMap<_, _> = axes.clone().collect();
    let (result, operands) = terms.split_last()?;
    let is_valid = |(letter, len): (char, usize)| {
        let in_result = result.iter().filter(|&&other| other == letter).count();
        // Only a contraction sums.
        let least_in_result = usize::from(operands.len() == 1);
        letter.is_alphabetic()
            && lengths[&letter] == len
            && operands.concat().contains(&letter)
            && (least_in_result..=1).contains(&in_result)
    };
    axes.into_iter().all(is_valid).then_some((terms, lengths))
}

/// Small whole numbers, so that every order of summation gives the same result.
fn element(term: usize, index: &[usize]) -> f64 {
    index.iter().fold(term + 1, |sum, at| (7 * sum + at) % 101) as f64
}

fn einsum(terms: &[Term], lengths: &BTreeMap<char, usize>, shape: &[usize]) -> ArrayD<f64> {
    let mut sums = ArrayD::zeros(shape);
    for values in indices(Vec::from_iter(lengths.values().copied())) {
        let value: BTreeMap<_, _> = lengths.keys().zip(values.slice()).collect();
        let index = |term: usize| Vec::from_iter(terms[term].iter().map(|letter| *value[letter]));
        let result = terms.len() - 1;
        let factors = (0..result).map(|term| element(term, &index(term)));
        sums[&index(result)[..]] += factors.product::<f64>();
    }
    sums
}

fn is_small<'a>(lengths: impl IntoIterator<Item = &'a usize>) -> bool {
    lengths
        .into_iter()
        .map(|len| len.max(&1))
        .product::<usize>()
        <= MOST_WORK
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    let (shapes, text) = text.split_once('\n').unwrap_or_default();
    let shape = |digits: &str| digits.bytes().map(|digit| usize::from(digit % 8)).collect();
    let shapes: Vec<Vec<usize>> = shapes.split(',').map(shape).collect();
    let is_array = |shape: &Vec<usize>| (1..=7).contains(&shape.len()) && is_small(shape);
    if !(2..=3).contains(&shapes.len()) || !shapes.iter().all(is_array) {
        return;
    }
    let expected = read(text, &shapes);
    if expected.as_ref().is_some_and(|it| !is_small(it.1.values())) {
        return;
    }

    let array = |(term, shape): (usize, &Vec<usize>)| {
        let mut array = GlobalArray::new(farspan_fuzz::world(), IxDyn(shape)).unwrap();
        if expected.is_some() {
            array.fill_with(|index| element(term, index)).unwrap();
        }
        array
    };
    let mut arrays: Vec<_> = shapes.iter().enumerate().map(array).collect();
    let mut result = arrays.pop().unwrap();
    let outcome = match &arrays[..] {
        [a, b] => result.contract(text, 1.0, a, b, 0.0),
        _ => result.permute(text, 1.0, &arrays[0], 0.0),
    };
    match (outcome, expected) {
        (Ok(()), Some((terms, lengths))) => assert_eq!(
            result.as_patch().to_array().unwrap(),
            einsum(&terms, &lengths, result.shape())
        ),
        (Err(Error::Invalid(message)), None) => assert!(message.contains("in the pattern")),
        (outcome, expected) => panic!("{outcome:?}, but the reference reads {expected:?}"),
    }
});
