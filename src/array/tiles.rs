//! Sets of indices, and cutting them into tiles of a bounded size.

use std::ops::Range;

use super::grid::{Axes, nth_index};
use super::pieces::AxisSpan;

/// `len` ascending indices of an axis, from `first`: `block` in a row, and again every `cycle`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Indices {
    pub(super) first: usize,
    pub(super) len: usize,
    pub(super) block: usize,
    pub(super) cycle: usize,
    /// How many indices the first block lacks at its start.
    pub(super) skip: usize,
}

impl Indices {
    /// Blocks up to this long are cheaper to fetch as a few long strides than one by one.
    const SHORT_BLOCK: usize = 4;

    pub(super) fn range(range: Range<usize>) -> Self {
        Self {
            first: range.start,
            len: range.len(),
            block: range.len().max(1),
            cycle: range.len().max(1),
            skip: 0,
        }
    }

    pub(super) fn every(step: usize, range: Range<usize>) -> Self {
        Self {
            len: range.len().div_ceil(step),
            block: 1,
            cycle: step,
            ..Self::range(range)
        }
    }

    #[inline]
    pub(super) fn at(self, local: usize) -> usize {
        let local = local + self.skip;
        if local < self.block {
            return self.first + local - self.skip;
        }
        self.first + local / self.block * self.cycle + local % self.block - self.skip
    }

    /// How many would lie below `index` if they went on for ever.
    pub(super) fn count_below(self, index: usize) -> usize {
        let span = index.saturating_sub(self.first) + self.skip;
        span / self.cycle * self.block + (span % self.cycle).min(self.block) - self.skip
    }

    /// Those with these `local` numbers.
    pub(super) fn part(self, local: Range<usize>) -> Self {
        Self {
            first: self.at(local.start),
            len: local.len(),
            skip: (self.skip + local.start) % self.block,
            ..self
        }
    }

    /// The distance between neighbours, if it is always the same.
    pub(super) fn step(self) -> Option<usize> {
        match self.block {
            block if self.skip + self.len <= block => Some(1),
            1 => Some(self.cycle),
            _ => None,
        }
    }

    /// The runs of neighbouring indices.
    pub(super) fn runs(self) -> impl Iterator<Item = Range<usize>> {
        let mut next = 0;
        std::iter::from_fn(move || {
            let start = (next < self.len).then_some(next)?;
            next = (self.len).min(start + self.block - (start + self.skip) % self.block);
            Some(self.at(start)..self.at(next - 1) + 1)
        })
    }

    /// Covers them with spans, for a buffer that holds them `stride` apart.
    pub(super) fn for_each_span(self, stride: isize, mut each: impl FnMut(AxisSpan)) {
        if self.block <= Self::SHORT_BLOCK && self.block * self.block < self.len {
            return (0..self.block).for_each(|phase| {
                each(AxisSpan {
                    start: self.at(phase),
                    step: self.cycle,
                    count: (self.len - phase).div_ceil(self.block),
                    offset: phase as isize * stride,
                    stride: self.block as isize * stride,
                });
            });
        }
        let mut offset = 0;
        for run in self.runs() {
            each(AxisSpan {
                start: run.start,
                step: 1,
                count: run.len(),
                offset,
                stride,
            });
            offset += run.len() as isize * stride;
        }
    }
}

/// All combinations of some indices of each axis.
pub(super) type Tile = Axes<Indices>;

pub(super) fn whole(shape: &[usize]) -> Tile {
    shape.iter().map(|&len| Indices::range(0..len)).collect()
}

pub(super) fn lengths(tile: &[Indices]) -> Axes<usize> {
    tile.iter().map(|indices| indices.len).collect()
}

pub(super) fn volume(tile: &[Indices]) -> usize {
    tile.iter().map(|indices| indices.len).product()
}

/// The sides of near-equal tiles of at most `most` elements, each a run of the row-major order.
pub(super) fn sides(shape: &[usize], most: usize) -> Axes<usize> {
    let (mut sides, mut room) = (Axes::from(shape), most.max(1));
    for side in sides.iter_mut().rev() {
        let len = (*side).max(1);
        *side = len.div_ceil(len.div_ceil(room));
        room = if *side == len { room / len } else { 1 };
    }
    sides
}

/// A tile, cut into smaller ones that are numbered in row-major order.
pub(super) struct Tiling {
    tile: Tile,
    sides: Axes<usize>,
    counts: Axes<usize>,
}

impl Tiling {
    pub(super) fn new(tile: &[Indices], sides: &[usize]) -> Self {
        let count = |(indices, side): (&Indices, &usize)| indices.len.div_ceil(*side);
        Self {
            counts: tile.iter().zip(sides).map(count).collect(),
            tile: tile.into(),
            sides: sides.into(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.counts.iter().product()
    }

    pub(super) fn get(&self, number: usize) -> Tile {
        let mut tile = self.tile.clone();
        for (axis, at) in nth_index(&self.counts, number).into_iter().enumerate() {
            let (side, len) = (self.sides[axis], tile[axis].len);
            tile[axis] = tile[axis].part(at * side..len.min((at + 1) * side));
        }
        tile
    }

    pub(super) fn tiles(self) -> impl Iterator<Item = Tile> {
        (0..self.len()).map(move |number| self.get(number))
    }
}
