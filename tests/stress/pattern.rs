//! Random selections of elements, and the plain lists of indices that they stand for.

use std::ops::Range;

use farspan::{Blocks, Layout, Selection};
use fastrand::Rng;

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "few patterns are alive at once")]
pub enum Pattern {
    Run(Range<usize>),
    Strided(Layout),
    Listed { starts: Vec<usize>, len: usize },
}

/// From 1 to `most`, with every order of magnitude about as likely.
fn size(rng: &mut Rng, most: usize) -> usize {
    let bits = rng.u32(0..=most.ilog2() + 1);
    rng.usize(1..=most.min(1 << bits))
}

/// A layout of `shape` without overlap, in which dimensions may be padded, swapped or reversed.
/// It spans at most twice its elements, from `start`.
fn layout(rng: &mut Rng, start: usize, shape: &[usize]) -> Layout {
    let mut order: Vec<usize> = (0..shape.len()).rev().collect();
    if rng.u8(..4) == 0 {
        rng.shuffle(&mut order);
    }
    let (mut offset, mut span, mut strides) = (start, 1, vec![0; shape.len()]);
    for dim in order {
        let stride = span + rng.usize(..=span / 4) * usize::from(rng.bool());
        span = stride * shape[dim];
        strides[dim] = stride as isize;
        if rng.u8(..8) == 0 {
            offset += stride * (shape[dim] - 1);
            strides[dim] *= -1;
        }
    }
    Layout::new(offset, shape, strides).expect("a valid layout")
}

impl Pattern {
    /// A remote side within `area`, and a local side that goes with it.
    pub fn pair(rng: &mut Rng, area: Range<usize>) -> (Self, Self) {
        let run = |rng: &mut Rng, len| {
            let start = rng.usize(..8);
            Self::Run(start..start + len)
        };
        match rng.u8(..3) {
            0 => {
                let len = size(rng, area.len() + 1) - 1;
                let start = rng.usize(area.start..=area.end - len);
                (Self::Run(start..start + len), run(rng, len))
            }
            1 => {
                let mut room = area.len() / 2;
                let count = |_| {
                    let count = size(rng, room);
                    room /= count;
                    count
                };
                let mut shape: Vec<usize> = (0..3).map(count).collect();
                rng.shuffle(&mut shape);
                let len: usize = shape.iter().product();
                let start = rng.usize(area.start..=area.end - 2 * len);
                let local = match rng.bool() {
                    true => Self::Strided(layout(rng, 3, &shape)),
                    false => run(rng, len),
                };
                (Self::Strided(layout(rng, start, &shape)), local)
            }
            _ => {
                let len = size(rng, area.len() / 4);
                let count = size(rng, area.len() / len);
                let listed = |rng: &mut Rng, area: Range<usize>| Self::Listed {
                    starts: (0..count)
                        .map(|_| rng.usize(area.start..=area.end - len))
                        .collect(),
                    len,
                };
                let local = match rng.bool() {
                    true => listed(rng, 0..count * len),
                    false => run(rng, count * len),
                };
                (listed(rng, area), local)
            }
        }
    }

    pub fn selection(&self) -> Selection<'_> {
        match self {
            Self::Run(range) => range.clone().into(),
            Self::Strided(layout) => layout.into(),
            Self::Listed { starts, len } => Blocks::new(starts, *len).into(),
        }
    }

    pub fn indices(&self) -> Vec<usize> {
        match self {
            Self::Run(range) => range.clone().collect(),
            Self::Listed { starts, len } => starts.iter().flat_map(|&at| at..at + len).collect(),
            Self::Strided(layout) => {
                let dims = layout.shape().iter().zip(layout.strides());
                dims.fold(vec![layout.offset()], |outer, (&count, &stride)| {
                    let steps = |at: usize| {
                        (0..count as isize).map(move |step| at.wrapping_add_signed(step * stride))
                    };
                    outer.into_iter().flat_map(steps).collect()
                })
            }
        }
    }
}
