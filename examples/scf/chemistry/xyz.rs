//! Reads XYZ files: an atom count, a comment line, then `element x y z` in ångström for each atom.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::molecule::{Atom, Molecule};

const ELEMENTS: [&str; 10] = ["H", "He", "Li", "Be", "B", "C", "N", "O", "F", "Ne"];
const MASSES: [f64; 10] = [
    1.008, 4.003, 6.97, 9.012, 10.9, 12.01, 14.01, 16.0, 19.0, 20.1,
];
const ANGSTROM_PER_BOHR: f64 = 0.529_177_210_903;

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_ATOMS: usize = 500;
/// In ångström. Farther out, rounding of the positions would show in the energy.
const MAX_COORDINATE: f64 = 1e5;
/// In ångström. The shortest bond, that of H2, is seven times as long.
const MIN_DISTANCE: f64 = 0.1;

/// Why an XYZ file was refused.
#[derive(Debug)]
pub struct InputError(String);

impl std::fmt::Display for InputError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for InputError {}

impl Molecule {
    pub fn water() -> Self {
        parse(include_str!("../molecules/water.xyz")).expect("the built-in molecule is valid")
    }

    /// Reads an XYZ file. Columns after the coordinates are ignored. Before them there may be the
    /// nuclear charge, as GAMESS writes it, or whatever the `Properties` of an extended file list.
    pub fn read(path: &Path) -> Result<Self, InputError> {
        let name = path.display();
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| InputError(format!("{name}: {error}")))?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            let reason = format!("{name}: larger than the limit of {MAX_FILE_BYTES} bytes");
            return Err(InputError(reason));
        }
        // Only the comment has a use for more than ASCII, so its encoding does not matter.
        parse(&String::from_utf8_lossy(&bytes))
            .map_err(|(line, reason)| InputError(format!("{name}:{line}: {reason}")))
    }
}

/// An error is a line number and a reason.
pub(super) fn parse(text: &str) -> Result<Molecule, (usize, String)> {
    let text = text.trim_start_matches('\u{feff}');
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut lines = (1..).zip(text.lines().map(str::trim));

    let (count_line, header) = lines
        .find(|(_, line)| !line.is_empty())
        .ok_or_else(|| (1, "the file is empty".to_owned()))?;
    let count = parse_count(header).map_err(|reason| (count_line, reason))?;

    let mut atoms: Vec<Atom> = Vec::new();
    let mut atom_lines = Vec::new();
    let comment = lines.next().map_or("", |(_, comment)| comment);
    let lines: Vec<_> = lines.filter(|(_, line)| !line.is_empty()).collect();
    let columns = match listed_columns(comment) {
        Some(columns) => columns,
        None => guess_columns(&lines[..count.min(lines.len())])?,
    };
    for (number, line) in lines {
        if atoms.len() == count {
            let reason = format!(
                "{} follows the {count} atoms that line {count_line} announces",
                quote(line)
            );
            return Err((number, reason));
        }
        let atom = parse_atom(line, columns).map_err(|reason| (number, reason))?;
        for (other, other_line) in atoms.iter().zip(&atom_lines) {
            let distance = atom.distance(other) * ANGSTROM_PER_BOHR;
            if distance < MIN_DISTANCE {
                let reason = format!(
                    "{} is {distance:.4} Å from the atom on line {other_line}; \
                     atoms must be at least {MIN_DISTANCE} Å apart",
                    quote(line)
                );
                return Err((number, reason));
            }
        }
        atoms.push(atom);
        atom_lines.push(number);
    }
    if atoms.len() < count {
        let reason = format!(
            "the atom count is {count}, but the file lists {} after the comment on line {}",
            atoms.len(),
            count_line + 1
        );
        return Err((count_line, reason));
    }

    let molecule = Molecule { atoms };
    let electrons = molecule.electrons();
    if electrons % 2 == 1 {
        let reason = format!(
            "the neutral molecule's electron count is {electrons}; \
             restricted Hartree-Fock needs an even number"
        );
        return Err((count_line, reason));
    }
    Ok(molecule)
}

fn parse_count(line: &str) -> Result<usize, String> {
    if line.contains('\0') {
        return Err("the file is binary or UTF-16; save it as UTF-8 text".to_owned());
    }
    match line.split_whitespace().next().map(str::parse) {
        Some(Ok(count @ 1..=MAX_ATOMS)) => Ok(count),
        _ => Err(format!(
            "expected an atom count from 1 to {MAX_ATOMS}, found {}",
            quote(line)
        )),
    }
}

/// Where the lines have the element and the coordinates.
#[derive(Clone, Copy)]
enum Columns {
    /// The columns of the element and of x.
    At(usize, usize),
    /// A line of five numbers has the nuclear charge after the element.
    WithCharge,
}

/// What an extended file's comment says, as in `Properties=species:S:1:Z:I:1:pos:R:3`.
fn listed_columns(comment: &str) -> Option<Columns> {
    let comment = comment.to_lowercase().replace('"', "");
    let list = comment
        .split_once("properties=")?
        .1
        .split_whitespace()
        .next()?;
    let fields: Vec<_> = list.split(':').collect();
    let column = |name: &str| {
        let before = fields.chunks_exact(3).position(|at| at[0] == name)?;
        let widths = fields.chunks_exact(3).take(before);
        widths
            .map(|at| at[2].parse::<u16>().ok().map(usize::from))
            .sum::<Option<usize>>()
    };
    Some(Columns::At(
        column("species").or(column("z"))?,
        column("pos")?,
    ))
}

/// Lines with more than three numbers have the coordinates first, unless the first number of each
/// is something that is known about its atom.
fn guess_columns(lines: &[(usize, &str)]) -> Result<Columns, (usize, String)> {
    let (mut first_long, mut are_charges, mut are_known) = (None, true, true);
    for (index, &(number, line)) in lines.iter().enumerate() {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [element, first, _, _, fourth, ..] = fields[..] else {
            continue;
        };
        let (Ok(charge), Some(value), Some(_)) =
            (parse_element(element), real(first), real(fourth))
        else {
            continue;
        };
        first_long.get_or_insert((number, line));
        let is_charge = value == charge as f64;
        are_charges &= is_charge && fields.get(5).copied().and_then(real).is_none();
        are_known &= is_charge
            || (charge > 2 && value + 2.0 == charge as f64)
            || (value / MASSES[charge - 1] - 1.0).abs() < 0.015
            || first == (index + 1).to_string();
    }
    match first_long {
        Some(_) if are_charges => Ok(Columns::WithCharge),
        Some((number, line)) if are_known => Err((
            number,
            format!(
                "the column after the element in {} could be x, or the atom's charge, mass or \
                 number; leave only `element x y z`",
                quote(line)
            ),
        )),
        _ => Ok(Columns::At(0, 1)),
    }
}

fn parse_atom(line: &str, columns: Columns) -> Result<Atom, String> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let (element, x) = match columns {
        Columns::At(element, x) => (element, x),
        Columns::WithCharge => (
            0,
            1 + usize::from(fields.get(4).copied().and_then(real).is_some()),
        ),
    };
    let (Some(element), Some([x, y, z])) = (fields.get(element), fields.get(x..x + 3)) else {
        return Err(format!("expected `element x y z`, found {}", quote(line)));
    };
    Ok(Atom {
        atomic_number: parse_element(element)?,
        position: [
            parse_coordinate(x)?,
            parse_coordinate(y)?,
            parse_coordinate(z)?,
        ],
    })
}

/// Takes an atomic number, a symbol in any case, or a numbered label such as `C12`.
fn parse_element(field: &str) -> Result<usize, String> {
    let symbol = field.trim_end_matches(|c: char| c.is_ascii_digit());
    (1..)
        .zip(ELEMENTS)
        .find(|(number, known)| known.eq_ignore_ascii_case(symbol) || field.parse() == Ok(*number))
        .map(|(number, _)| number)
        .ok_or_else(|| {
            format!(
                "element {} is unknown or too heavy; the basis covers H to Ne (1 to 10)",
                quote(field)
            )
        })
}

fn real(field: &str) -> Option<f64> {
    // Fortran programs write exponents with a D.
    field.replace(['D', 'd'], "e").parse().ok()
}

fn parse_coordinate(field: &str) -> Result<f64, String> {
    match real(field) {
        Some(value) if value.abs() <= MAX_COORDINATE => Ok(value / ANGSTROM_PER_BOHR),
        Some(value) if value.is_finite() => Err(format!(
            "coordinate {} is beyond the limit of ±{MAX_COORDINATE} Å",
            quote(field)
        )),
        _ => Err(format!(
            "coordinate {} is not a finite number such as -1.25",
            quote(field)
        )),
    }
}

/// Shortens and escapes a piece of the file for a message.
fn quote(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_as_users_save_them_read_like_the_clean_one() {
        let clean = include_str!("../molecules/water.xyz");
        for text in [
            clean.replace('\n', "\r\n"),
            clean.replace('\n', "\r"),
            format!("\u{feff}{clean}"),
            format!("\n{clean}\n \n"),
            clean.trim_end().to_owned(),
            clean.replace(' ', "\t"),
            clean.to_lowercase(),
            clean.replace('O', "8").replace('H', "1"),
            clean.replace('H', "H12"),
            clean.replace("water", ""),
            clean.replace("0.1173", "1.173D-01"),
            clean.replace("-0.4692", "-0.4692 0.41 x"),
            clean.replace("O ", "O 8.0 "),
            clean.replace("O ", "O 8.0 ").replace("H ", "H 1.0 "),
            clean.replace("O ", "O 8 ").replace("H ", "H 1 "),
            (clean.replace("O ", "O 16.0 7 ").replace("H ", "H 1.0 7 ")).replace(
                "water",
                "Properties=species:S:1:masses:R:1:tags:I:1:pos:R:3 pbc=F",
            ),
        ] {
            assert_eq!(parse(&text), Ok(Molecule::water()), "{text:?}");
        }
    }

    #[test]
    fn bad_input_is_named_with_its_line() {
        for (text, line, value) in [
            ("", 1, "empty"),
            ("1\0\n\0", 1, "UTF-16"),
            ("0\n\n", 1, "\"0\""),
            ("4000000000\n\n", 1, "4000000000"),
            ("He 0 0 0\n", 1, "He 0 0 0"),
            ("2\nH 0 0 0\nH 0 0 1\n", 1, "lists 1"),
            ("1\n\nHe 0 0 0\nHe 0 0 3\n", 4, "He 0 0 3"),
            ("1\n\nXx 0 0 0\n", 3, "Xx"),
            ("1\n\nMg 0 0 0\n", 3, "Mg"),
            ("1\n\n12 0 0 0\n", 3, "12"),
            ("1\n\nLi 0 0 0\n", 1, "count is 3"),
            ("1\n\nHe 0 0\n", 3, "He 0 0"),
            ("1\n\nHe 0 NaN 0\n", 3, "NaN"),
            ("1\n\nHe 0 0 -inf\n", 3, "-inf"),
            ("1\n\nHe 0,5 0 0\n", 3, "0,5"),
            ("1\n\nHe 1e300 0 0\n", 3, "1e300"),
            ("2\n\nH 0 0 1\nH 0 0 1\n", 4, "line 3"),
            (
                "2\n\nF 7.0 0 0 0\nH 1.0 0 0 1\n",
                3,
                "charge, mass or number",
            ),
            ("2\n\nF 18.998 0 0 0\nH 1.008 0 0 1\n", 3, "18.998"),
            ("2\n\nF 1 0 0 0\nH 2 0 0 1\n", 3, "F 1 0 0 0"),
            ("2\n\nF 9.0 0 0 0 0.4\nH 1.0 0 0 1 0.4\n", 3, "F 9.0"),
        ] {
            let (number, reason) = parse(text).unwrap_err();
            assert_eq!(number, line, "{reason}");
            assert!(reason.contains(value), "{reason}");
        }
    }

    #[test]
    fn one_coordinate_that_equals_a_charge_is_a_coordinate() {
        let plain = parse("2\n\nF 0 0 0\nH 1.0 0 0\n");
        assert_eq!(parse("2\n\nF 0 0 0 -0.4\nH 1.0 0 0 0.4\n"), plain);
    }

    #[test]
    fn a_missing_file_is_named() {
        let error = Molecule::read(Path::new("no/such.xyz")).unwrap_err();
        assert!(error.to_string().starts_with("no/such.xyz: "));
    }
}
