//! What a `.npy` header says, and whether it suits the array that is wanted.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use farspan_accumulate::ElementType;

use crate::array::grid::MAX_AXES;

/// NumPy's own limit is 10,000 bytes, and it writes 128 for an array of numbers.
const MAX_HEADER_BYTES: u64 = 16 << 10;
const MAGIC: &[u8] = b"\x93NUMPY";
/// How a type's description says that its bytes are in this machine's order, and in the other.
const ORDERS: [char; 2] = if cfg!(target_endian = "little") {
    ['<', '>']
} else {
    ['>', '<']
};

pub(super) struct FileHeader {
    pub(super) element: ElementType,
    pub(super) shape: Vec<usize>,
    pub(super) fortran: bool,
    pub(super) data_start: u64,
    foreign_bytes: bool,
}

fn bad(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

/// The description of a type without its byte order, such as `f8`.
fn numpy_type(element: ElementType) -> io::Result<String> {
    use ElementType::{C32, C64, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    let kind = match element {
        I8 | I16 | I32 | I64 => 'i',
        U8 | U16 | U32 | U64 => 'u',
        F16 | F32 | F64 => 'f',
        C32 | C64 => 'c',
        _ => return Err(bad(format!("NumPy has no type for {element}"))),
    };
    Ok(format!("{kind}{}", element.bytes()))
}

/// What NumPy calls the type of that `description`.
fn name(description: &str) -> String {
    let (kind, bytes) = description.split_at_checked(1).unwrap_or_default();
    match (kind, bytes.parse::<u8>().map(|bytes| 8 * u32::from(bytes))) {
        ("i", Ok(bits)) => format!("int{bits}"),
        ("u", Ok(bits)) => format!("uint{bits}"),
        ("f", Ok(bits)) => format!("float{bits}"),
        ("c", Ok(bits)) => format!("complex{bits}"),
        ("b", _) => "bool".to_owned(),
        ("O", _) => "Python objects".to_owned(),
        _ => format!("the type {}", excerpt(description)),
    }
}

fn not_npy(fault: &str) -> io::Error {
    bad(format!(
        "it is not a .npy file as numpy.save writes them: {fault}"
    ))
}

/// The Python dictionary that a file starts with, and where the data start.
fn read_dictionary(file: &File) -> io::Result<(String, u64)> {
    let mut start = Vec::new();
    file.take(MAX_HEADER_BYTES).read_to_end(&mut start)?;
    let (length, rest) = match (&start[..], start.strip_prefix(MAGIC)) {
        ([], _) => return Err(bad("it is empty".to_owned())),
        ([b'P', b'K', ..], _) => {
            return Err(bad(
                "it is a zip archive such as .npz; write one array with numpy.save".to_owned(),
            ));
        }
        (_, None) => return Err(not_npy("it does not start with NUMPY")),
        (_, Some([1, _, a, b, rest @ ..])) => ([*a, *b, 0, 0], rest),
        (_, Some([2 | 3, _, a, b, c, d, rest @ ..])) => ([*a, *b, *c, *d], rest),
        (_, Some([0 | 4.., ..])) => return Err(not_npy("its version is not 1, 2 or 3")),
        _ => ([u8::MAX; 4], &[][..]),
    };
    let Some((text, data)) = rest.split_at_checked(u32::from_le_bytes(length) as usize) else {
        return Err(bad(format!(
            "it is cut short or damaged: its header does not end within {} bytes",
            start.len()
        )));
    };
    let text = String::from_utf8_lossy(text).into_owned();
    Ok((text, (start.len() - data.len()) as u64))
}

/// What is left of a Python literal. Each method skips spaces, and takes one thing from its start.
struct Literal<'a>(&'a str);

impl<'a> Literal<'a> {
    /// Takes nothing if none of `marks` comes next.
    fn mark(&mut self, marks: &[char]) -> Option<char> {
        let mut rest = self.0.trim_ascii_start().chars();
        let mark = rest.next().filter(|next| marks.contains(next))?;
        self.0 = rest.as_str();
        Some(mark)
    }

    fn string(&mut self) -> Option<&'a str> {
        let (quote, string) = (self.mark(&['\'', '"'])?, self.0);
        let (string, rest) = string.split_once(quote)?;
        self.0 = rest;
        Some(string)
    }

    fn word(&mut self) -> &'a str {
        let text = self.0.trim_ascii_start();
        self.0 = text.trim_start_matches(|next: char| next.is_ascii_alphanumeric());
        &text[..text.len() - self.0.len()]
    }

    /// Has `item` take each thing before `end`. Commas part them, and one may follow the last.
    fn items(&mut self, end: char, mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        while self.mark(&[end]).is_none() {
            item(self)?;
            if self.mark(&[',', end])? == end {
                break;
            }
        }
        Some(())
    }

    fn shape(&mut self) -> Option<Vec<usize>> {
        let is_tuple = self.mark(&['(', '['])? == '(';
        let mut shape = Vec::new();
        self.items(if is_tuple { ')' } else { ']' }, |literal| {
            // Python 2 wrote an L after a long integer, and took a leading zero to mean octal.
            let word = literal.word();
            let digits = word.strip_suffix('L').unwrap_or(word);
            (digits == "0" || !digits.starts_with('0')).then_some(())?;
            digits.parse().ok().map(|len| shape.push(len))
        })?;
        Some(shape)
    }
}

/// The type's description, whether the order is Fortran's, and the shape, from a dictionary such as
/// `{'descr': '<f8', 'fortran_order': False, 'shape': (2, 3), }`. Anything else in it may be damage
/// that would change the meaning of the data, so it must have just these keys, each once.
fn parse<'a>(dictionary: &'a str) -> io::Result<(&'a str, bool, Vec<usize>)> {
    let (mut description, mut fortran, mut shape) = (None, None, None);
    let mut has_records = false;
    let entry = |literal: &mut Literal<'a>| {
        let key = literal.string()?;
        literal.mark(&[':'])?;
        let is_new = match key {
            "descr" if literal.mark(&['[']).is_some() => {
                has_records = true;
                return None;
            }
            "descr" => description.replace(literal.string()?).is_none(),
            "fortran_order" => {
                let word = Some(literal.word()).filter(|word| ["True", "False"].contains(word));
                fortran.replace(word? == "True").is_none()
            }
            "shape" => shape.replace(literal.shape()?).is_none(),
            _ => false,
        };
        is_new.then_some(())
    };
    let mut literal = Literal(dictionary);
    let is_whole = literal.mark(&['{']).is_some()
        && literal.items('}', entry).is_some()
        && literal.0.trim_ascii().is_empty();
    match (description, fortran, shape) {
        (Some(description), Some(fortran), Some(shape)) if is_whole => {
            Ok((description, fortran, shape))
        }
        _ if has_records => Err(bad("it holds records, not plain numbers".to_owned())),
        _ => Err(not_npy(&format!("its header is {}", excerpt(dictionary)))),
    }
}

/// The start of a file's `text`, without the control characters that a terminal would obey.
fn excerpt(text: &str) -> String {
    let start: String = text.trim_ascii().chars().take(200).collect();
    format!("{start:?}")
}

/// It saturates.
pub(super) fn data_bytes(element: ElementType, shape: &[usize]) -> usize {
    (shape.iter()).fold(element.bytes(), |bytes, &len| bytes.saturating_mul(len))
}

impl FileHeader {
    /// The header of a new file, and its bytes.
    pub(super) fn new(
        element: ElementType,
        shape: &[usize],
        fortran: bool,
    ) -> io::Result<(Self, Vec<u8>)> {
        let lengths: Vec<_> = shape.iter().map(usize::to_string).collect();
        let dictionary = format!(
            "{{'descr': '{}{}', 'fortran_order': {}, 'shape': ({},), }}",
            if element.bytes() == 1 { '|' } else { ORDERS[0] },
            numpy_type(element)?,
            if fortran { "True" } else { "False" },
            lengths.join(", ")
        );
        // Version 1.0. Spaces and a newline make the data start at a multiple of 64.
        let before = MAGIC.len() + 4;
        let width = (before + dictionary.len() + 1).next_multiple_of(64) - before - 1;
        let padded = format!("{dictionary:width$}\n");
        let length = (padded.len() as u16).to_le_bytes();
        let text = [MAGIC, &[1, 0], &length, padded.as_bytes()].concat();
        let header = Self {
            element,
            shape: shape.to_vec(),
            fortran,
            data_start: text.len() as u64,
            foreign_bytes: false,
        };
        Ok((header, text))
    }

    /// Opens a file, and checks that it holds a whole array of `element`, with that many `axes`.
    pub(super) fn open(
        path: &Path,
        element: ElementType,
        axes: Option<usize>,
        writes: bool,
    ) -> io::Result<(Self, File)> {
        let wanted = numpy_type(element)?;
        // Opening a pipe could wait for ever.
        if !fs::metadata(path)?.is_file() {
            return Err(bad("it is not a regular file".to_owned()));
        }
        crate::boot::prepare_descriptors();
        let file = File::options().read(true).write(writes).open(path)?;
        let (dictionary, data_start) = read_dictionary(&file)?;
        let (description, fortran, shape) = parse(&dictionary)?;
        let found = description
            .strip_prefix(['<', '>', '|', '='])
            .unwrap_or(description);
        if found != wanted {
            let (found, wanted) = (name(found), name(&wanted));
            return Err(bad(format!(
                "it holds {found}, but {wanted} is needed; NumPy converts with .astype(\"{wanted}\")"
            )));
        }
        if axes.is_some_and(|axes| axes != shape.len()) || !(1..=MAX_AXES).contains(&shape.len()) {
            let axes = axes.map_or(format!("1 to {MAX_AXES}"), |axes| axes.to_string());
            let shape = format!("{shape:?}");
            return Err(bad(format!(
                "its shape is {shape:.200}, but the number of axes must be {axes}"
            )));
        }
        let held = file.metadata()?.len().saturating_sub(data_start);
        let needed = data_bytes(element, &shape);
        if held < needed as u64 {
            return Err(bad(format!(
                "it is cut short: the shape {shape:?} needs {needed} bytes of data, but it has {held}"
            )));
        }
        let header = Self {
            element,
            shape,
            fortran,
            data_start,
            foreign_bytes: description.starts_with(ORDERS[1]),
        };
        Ok((header, file))
    }

    /// Turns elements from the file's byte order into this machine's, or back.
    pub(super) fn convert(&self, bytes: &mut [u8]) {
        if self.foreign_bytes {
            // The alignment is the size of a number, or of one part of a complex one.
            let numbers = bytes.chunks_exact_mut(self.element.alignment());
            numbers.for_each(<[u8]>::reverse);
        }
    }
}
