//! What a `.npy` header says, and whether it suits the array that is wanted.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use farspan_accumulate::ElementType;
use npyz::{DType, Endianness, NpyHeader, Order, TypeStr, WriteOptions, WriterBuilder};

use crate::array::grid::MAX_AXES;

/// NumPy's own limit is 10,000 bytes, and it writes 128 for an array of numbers.
const MAX_HEADER_BYTES: u64 = 16 << 10;
/// A header for numbers has two. The parser's time doubles with each level of nesting.
const MAX_BRACKETS: usize = 12;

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

fn numpy_type(element: ElementType) -> io::Result<TypeStr> {
    use ElementType::{C32, C64, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    let kind = match element {
        I8 | I16 | I32 | I64 => 'i',
        U8 | U16 | U32 | U64 => 'u',
        F16 | F32 | F64 => 'f',
        C32 | C64 => 'c',
        _ => return Err(bad(format!("NumPy has no type for {element}"))),
    };
    let text = format!("{}{kind}{}", Endianness::of_machine(), element.bytes());
    Ok(text.parse().expect("a type of NumPy's"))
}

/// What NumPy calls a type.
fn name(dtype: &DType) -> String {
    let DType::Plain(plain) = dtype else {
        return format!("records {}", dtype.descr());
    };
    let kind = match plain.type_char().to_str() {
        "i" => "int",
        "u" => "uint",
        "f" => "float",
        "c" => "complex",
        "b" => return "bool".to_owned(),
        "O" => return "Python objects".to_owned(),
        _ => return format!("the type {}", dtype.descr()),
    };
    format!("{kind}{}", 8 * plain.size_field())
}

/// A file's header, and its length.
fn parse(file: &File) -> io::Result<(NpyHeader, u64)> {
    let mut start = Vec::new();
    file.take(MAX_HEADER_BYTES).read_to_end(&mut start)?;
    let (length, text) = match &start[..] {
        [] => return Err(bad("it is empty".to_owned())),
        [b'P', b'K', ..] => {
            return Err(bad(
                "it is a zip archive such as .npz; write one array with numpy.save".to_owned(),
            ));
        }
        [0x93, _, _, _, _, _, 1, _, low, high, text @ ..] => ([*low, *high], text),
        [0x93, _, _, _, _, _, _, _, low, high, _, _, text @ ..] => ([*low, *high], text),
        _ => ([0; 2], &[][..]),
    };
    let text = text.iter().take(u16::from_le_bytes(length).into());
    if text.filter(|letter| b"([{".contains(letter)).count() > MAX_BRACKETS {
        return Err(bad("it holds records, not plain numbers".to_owned()));
    }
    let mut rest = &start[..];
    match NpyHeader::from_reader(&mut rest) {
        Ok(header) => Ok((header, (start.len() - rest.len()) as u64)),
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(bad(format!(
            "it is cut short or damaged: its header does not end within {} bytes",
            start.len()
        ))),
        Err(error) => Err(bad(format!(
            "it is not a .npy file as numpy.save writes them: {error}"
        ))),
    }
}

impl FileHeader {
    /// The header of a new file, and its bytes.
    pub(super) fn new(
        element: ElementType,
        shape: &[usize],
        fortran: bool,
    ) -> io::Result<(Self, Vec<u8>)> {
        let text = WriteOptions::new_header_only()
            .order(if fortran { Order::Fortran } else { Order::C })
            .dtype(DType::Plain(numpy_type(element)?))
            .shape(&shape.iter().map(|&len| len as u64).collect::<Vec<_>>())
            .writer(Vec::new())
            .write_header_only()?;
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
    ) -> io::Result<(Self, File)> {
        let wanted = numpy_type(element)?;
        // Opening a pipe could wait for ever.
        if !fs::metadata(path)?.is_file() {
            return Err(bad("it is not a regular file".to_owned()));
        }
        crate::boot::prepare_descriptors();
        let file = File::open(path)?;
        let (found, data_start) = parse(&file)?;
        let kind = |plain: &TypeStr| (plain.type_char(), plain.size_field());
        let foreign_bytes = match found.dtype() {
            DType::Plain(plain) if kind(&plain) == kind(&wanted) => {
                plain.endianness() != wanted.endianness()
            }
            other => {
                let (other, wanted) = (name(&other), name(&DType::Plain(wanted)));
                return Err(bad(format!(
                    "it holds {other}, but {wanted} is needed; NumPy converts with \
                     .astype(\"{wanted}\")"
                )));
            }
        };
        let shape: Vec<usize> = found.shape().iter().map(|&len| len as usize).collect();
        if axes.is_some_and(|axes| axes != shape.len()) || !(1..=MAX_AXES).contains(&shape.len()) {
            let axes = axes.map_or(format!("1 to {MAX_AXES}"), |axes| axes.to_string());
            return Err(bad(format!(
                "its shape is {shape:?}, but the number of axes must be {axes}"
            )));
        }
        let held = file.metadata()?.len().saturating_sub(data_start);
        let needed = (found.shape().iter()).fold(element.bytes() as u64, |bytes, &len| {
            bytes.saturating_mul(len)
        });
        if held < needed {
            return Err(bad(format!(
                "it is cut short: the shape {shape:?} needs {needed} bytes of data, but it has {held}"
            )));
        }
        let header = Self {
            element,
            shape,
            fortran: found.order() == Order::Fortran,
            data_start,
            foreign_bytes,
        };
        Ok((header, file))
    }

    /// Puts elements from the file into this machine's byte order.
    pub(super) fn make_native(&self, bytes: &mut [u8]) {
        if self.foreign_bytes {
            // The alignment is the size of a number, or of one part of a complex one.
            let numbers = bytes.chunks_exact_mut(self.element.alignment());
            numbers.for_each(<[u8]>::reverse);
        }
    }
}
