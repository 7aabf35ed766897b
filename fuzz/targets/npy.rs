//! `load_npy` on any file. It takes the same files as a plain reference, and finds the same numbers.
//!
//! An input that starts with a brace is only the dictionary of a header. It gets the right
//! length and some data, since few mutations would keep those right.

#![no_main]

use std::collections::BTreeMap;
use std::path::Path;

use farspan::array::ndarray::{ArrayD, IxDyn, ShapeBuilder};
use farspan::array::{Distribution, GlobalArray};
use farspan::{Complex32, Element};

const MOST_HEADER_BYTES: usize = 16 << 10;

struct Contents<'a> {
    description: &'a str,
    fortran: bool,
    shape: Vec<usize>,
    data: &'a [u8],
}

/// Python's tokens: strings with their quotes, words, and single characters.
fn tokens(mut text: &str) -> Option<Vec<&str>> {
    let mut tokens = Vec::new();
    while let Some(first) = text.trim_ascii_start().chars().next() {
        text = text.trim_ascii_start();
        let len = match first {
            '\'' | '"' => text[1..].find(first)? + 2,
            _ if first.is_ascii_alphanumeric() => {
                text.bytes().take_while(u8::is_ascii_alphanumeric).count()
            }
            _ => first.len_utf8(),
        };
        tokens.push(&text[..len]);
        text = &text[len..];
    }
    Some(tokens)
}

fn unquoted(token: &str) -> Option<&str> {
    (token.starts_with(['\'', '"'])).then(|| &token[1..token.len() - 1])
}

/// The parts between the commas that are in no brackets. The last comma may have nothing after it.
fn items<'a, 'b>(tokens: &'a [&'b str]) -> Vec<&'a [&'b str]> {
    let mut depth = 0;
    let separates = |token: &&str| {
        depth += i32::from(["(", "["].contains(token)) - i32::from([")", "]"].contains(token));
        depth == 0 && *token == ","
    };
    let mut items: Vec<_> = tokens.split(separates).collect();
    items.pop_if(|last| last.is_empty());
    items
}

fn read(file: &[u8]) -> Option<Contents<'_>> {
    let (len, rest) = match file.strip_prefix(b"\x93NUMPY")? {
        [1, _, a, b, rest @ ..] => ([*a, *b, 0, 0], rest),
        [2 | 3, _, a, b, c, d, rest @ ..] => ([*a, *b, *c, *d], rest),
        _ => return None,
    };
    let (text, data) = rest.split_at_checked(u32::from_le_bytes(len) as usize)?;
    (file.len() - data.len() <= MOST_HEADER_BYTES).then_some(())?;
    let tokens = tokens(str::from_utf8(text).ok()?)?;
    let items = items(tokens.strip_prefix(&["{"])?.strip_suffix(&["}"])?);
    let mut entries = BTreeMap::new();
    for item in &items {
        entries.insert(unquoted(item.first()?)?, item[1..].strip_prefix(&[":"])?);
    }
    let (3, [description], [fortran @ ("True" | "False")], shape) = (
        items.len(),
        entries.get("descr")?,
        entries.get("fortran_order")?,
        entries.get("shape")?,
    ) else {
        return None;
    };
    let (["(", lengths @ .., ")"] | ["[", lengths @ .., "]"]) = shape else {
        return None;
    };
    let length = |item: &[&str]| {
        let len: usize = item.first()?.trim_end_matches('L').parse().ok()?;
        (item == [len.to_string()] || item == [format!("{len}L")]).then_some(len)
    };
    Some(Contents {
        description: unquoted(description)?,
        fortran: *fortran == "True",
        shape: (self::items(lengths).into_iter().map(length)).collect::<Option<_>>()?,
        data,
    })
}

/// The array in `contents`, if that has all its elements and is of the type that NumPy calls `name`.
fn array<T: Element>(contents: &Contents, name: &str) -> Option<ArrayD<T>> {
    let Contents { shape, data, .. } = contents;
    let order = contents.description.strip_suffix(name)?;
    let room = (shape.iter()).try_fold(size_of::<T>(), |bytes, &len| bytes.checked_mul(len.max(1)));
    let is_valid = ["<", ">", "|", "=", ""].contains(&order)
        && (1..=7).contains(&shape.len())
        && room? <= isize::MAX as usize / 4;
    is_valid.then_some(())?;
    let mut bytes = (data.get(..shape.iter().product::<usize>() * size_of::<T>())?).to_vec();
    if order
        == if cfg!(target_endian = "big") {
            "<"
        } else {
            ">"
        }
    {
        bytes.chunks_mut(align_of::<T>()).for_each(<[u8]>::reverse);
    }
    let elements = bytes.chunks(size_of::<T>());
    let elements = elements.map(bytemuck::pod_read_unaligned).collect();
    Some(ArrayD::from_shape_vec(IxDyn(shape).set_f(contents.fortran), elements).unwrap())
}

fn check<T: Element>(path: &Path, contents: Option<&Contents>, name: &str) {
    // The comparison is of bytes, since the data may hold NaNs.
    let bytes = |array: ArrayD<T>| {
        let bytes = array.iter().flat_map(bytemuck::bytes_of).copied();
        (array.shape().to_vec(), Vec::from_iter(bytes))
    };
    let (world, blocks) = (farspan_fuzz::world(), Distribution::blocks());
    let loaded = GlobalArray::<T, IxDyn>::load_npy(world, path, &blocks);
    let loaded = loaded.map(|array| bytes(array.as_patch().to_array().unwrap()));
    let expected = contents
        .and_then(|contents| array(contents, name))
        .map(bytes);
    assert_eq!(loaded.as_ref().ok(), expected.as_ref(), "{loaded:?}");
    if let Err(error) = loaded {
        let message = error.to_string();
        assert!(message.len() < 2500, "{message}");
        assert!(!message.contains(char::is_control), "{message:?}");
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = if bytes.starts_with(b"{") {
        let (len, data) = ((bytes.len() as u32).to_le_bytes(), Vec::from_iter(0..=255));
        [&b"\x93NUMPY\x02\x00"[..], &len, bytes, &data].concat()
    } else {
        bytes.to_vec()
    };
    let (path, contents) = (farspan_fuzz::file_of(&file), read(&file));
    check::<u8>(&path, contents.as_ref(), "u1");
    check::<i16>(&path, contents.as_ref(), "i2");
    check::<Complex32>(&path, contents.as_ref(), "c8");
});
