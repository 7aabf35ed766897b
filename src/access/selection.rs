//! Which elements of a window or buffer an operation names.

use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use farspan_strided::{Layout, LayoutError, Places, Reach, Vector};

use crate::{Error, Result};

/// Elements of a window or of a local buffer. It is made from any of these:
///
/// | Form | Selects |
/// |---|---|
/// | `7` | one element |
/// | `2..6`, `2..`, `..6`, `..`, `2..=5`, `..=5` | a contiguous run |
/// | `&layout` | a strided [`Layout`] |
/// | `&[9, 2, 5]` | a list of elements |
/// | [`Blocks::new(&starts, len)`](Blocks) | a list of runs |
#[derive(Clone, Copy, Debug)]
pub struct Selection<'a>(Form<'a>);

#[derive(Clone, Copy, Debug)]
enum Form<'a> {
    One(usize),
    Run { start: usize, end: Option<usize> },
    Strided(&'a Layout),
    Listed(Blocks<'a>),
}

/// An address list: runs of equal length that start at listed elements.
///
/// They are moved in list order, so the last put to an element wins and every accumulate counts.
#[derive(Clone, Copy, Debug)]
pub struct Blocks<'a> {
    pub(super) starts: &'a [usize],
    pub(super) len: usize,
}

impl<'a> Blocks<'a> {
    /// A run of `len` elements at each of `starts`.
    pub fn new(starts: &'a [usize], len: usize) -> Self {
        Self { starts, len }
    }

    pub(super) fn places<T>(&self) -> Places<'a> {
        Places::Listed {
            indices: self.starts,
            origin: 0,
            unit: size_of::<T>(),
        }
    }
}

/// A selection that is known to lie within its memory.
#[derive(Clone, Copy, Debug)]
pub enum Checked<'a> {
    Run { start: usize, len: usize },
    Strided(&'a Layout),
    Listed(Blocks<'a>),
}

impl Checked<'_> {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Run { len, .. } => *len,
            Self::Strided(layout) => layout.len(),
            Self::Listed(blocks) => blocks.starts.len() * blocks.len,
        }
    }

    /// The element that a transfer's shape is relative to.
    #[inline(always)]
    pub(super) fn base(&self) -> usize {
        match self {
            Self::Run { start, .. } => *start,
            Self::Strided(layout) => layout.offset(),
            Self::Listed(_) => 0,
        }
    }
}

impl<'a> Selection<'a> {
    /// Checks against `available` elements. `outside` words a bounds error.
    #[inline(always)]
    pub(super) fn check(
        self,
        available: usize,
        outside: impl FnOnce(LayoutError) -> Error,
    ) -> Result<Checked<'a>> {
        let run = |start, len| {
            Reach {
                below: 0,
                above: len,
            }
            .check(start, available)
            .map(|()| Checked::Run { start, len })
        };
        let checked = match self.0 {
            Form::One(index) => run(index, 1),
            Form::Run {
                start,
                end: Some(end),
            } if end < start => return Err(backwards(start, end)),
            Form::Run { start, end } => run(start, end.unwrap_or(available).saturating_sub(start)),
            Form::Strided(layout) => layout
                .check_within(available)
                .map(|()| Checked::Strided(layout)),
            Form::Listed(blocks) => {
                let list = Vector::new(
                    blocks.len,
                    blocks.starts.len(),
                    blocks.places::<u8>(),
                    Places::Packed,
                )?;
                list.check_src(available).map(|_| Checked::Listed(blocks))
            }
        };
        checked.map_err(outside)
    }
}

/// No memory has an element `usize::MAX`, so an end that saturates is out of bounds as it should be.
#[inline(always)]
fn inclusive(range: RangeInclusive<usize>) -> Form<'static> {
    let end = range.end().saturating_add(1);
    // As in a slice, a range that has been iterated to its end selects nothing.
    let is_exhausted = range.is_empty() && range.start() <= range.end();
    let start = if is_exhausted { end } else { *range.start() };
    Form::Run {
        start,
        end: Some(end),
    }
}

#[cold]
fn backwards(start: usize, end: usize) -> Error {
    Error::invalid(format!("the range {start}..{end} ends before it starts"))
}

macro_rules! selections {
    ($($value:ident: $from:ty => $form:expr;)*) => {$(
        impl<'a> From<$from> for Selection<'a> {
            #[inline(always)]
            fn from($value: $from) -> Self {
                Self($form)
            }
        }
    )*};
}

selections! {
    index: usize => Form::One(index);
    range: Range<usize> => Form::Run { start: range.start, end: Some(range.end) };
    range: RangeFrom<usize> => Form::Run { start: range.start, end: None };
    range: RangeTo<usize> => Form::Run { start: 0, end: Some(range.end) };
    range: RangeInclusive<usize> => inclusive(range);
    range: RangeToInclusive<usize> => inclusive(0..=range.end);
    _all: RangeFull => Form::Run { start: 0, end: None };
    layout: &'a Layout => Form::Strided(layout);
    blocks: Blocks<'a> => Form::Listed(blocks);
    indices: &'a [usize] => Form::Listed(Blocks::new(indices, 1));
    indices: &'a Vec<usize> => Form::Listed(Blocks::new(indices, 1));
}

impl<'a, const N: usize> From<&'a [usize; N]> for Selection<'a> {
    fn from(indices: &'a [usize; N]) -> Self {
        indices.as_slice().into()
    }
}
