//! Cutting a selection of an array into strided transfers, each with one owner.
//!
//! Ownership is decided axis by axis. So each axis is cut into runs on its own, and the transfers
//! are the combinations of one run from each axis.

use std::ops::Range;

use smallvec::SmallVec;

use super::grid::{Cut, Grid, MAX_AXES, for_each_index};
use crate::{Layout, Result};

/// The dimensions of a [`Layout`]. A run that repeats takes two.
const MAX_LEVELS: usize = 12;

/// Ascending indices of one axis, and their positions in the caller's buffer.
#[derive(Clone, Copy, Default)]
pub(super) struct AxisSpan {
    pub(super) start: usize,
    pub(super) step: usize,
    pub(super) count: usize,
    pub(super) offset: isize,
    pub(super) stride: isize,
}

/// A repetition: its step along the owner's axis, and its stride in the caller's buffer.
#[derive(Clone, Copy, Default)]
struct Repetition {
    count: usize,
    step: usize,
    stride: isize,
}

/// Indices of one axis that one part holds.
#[derive(Clone, Copy)]
struct AxisRun {
    part: usize,
    /// In the part's storage.
    start: usize,
    offset: isize,
    inner: Repetition,
    /// The same run in later cycles. It has no count if there is none.
    outer: Repetition,
}

/// One strided transfer.
pub(super) struct PatchPiece<'a> {
    pub(super) rank: usize,
    /// In the owner's storage.
    pub(super) remote: &'a Layout,
    /// In the caller's buffer, with the shape of `remote`.
    pub(super) offset: isize,
    pub(super) strides: &'a [isize],
}

/// A selection, which is built axis by axis, in order.
pub(super) struct Pieces<'a> {
    pub(super) grid: &'a Grid,
    runs: SmallVec<[AxisRun; 8]>,
    /// How many of them each axis has.
    counts: [usize; MAX_AXES],
}

impl<'a> Pieces<'a> {
    #[inline]
    pub(super) fn new(grid: &'a Grid) -> Self {
        Self {
            grid,
            runs: SmallVec::new(),
            counts: [0; MAX_AXES],
        }
    }

    /// Adds indices of the array, which must be within it.
    pub(super) fn add(&mut self, axis: usize, span: AxisSpan) {
        let mut done = 0;
        if let Cut::Cyclic { block, parts, .. } = self.grid.cuts[axis]
            && self.grid.cuts.len() - axis <= MAX_LEVELS - MAX_AXES
        {
            // After this many steps, the span is at the same place of a later cycle.
            let period = block * parts / gcd(block * parts, span.step);
            if span.count >= 2 * period {
                let outer = Repetition {
                    count: span.count / period,
                    step: period * span.step / parts,
                    stride: period as isize * span.stride,
                };
                self.cut(axis, span, 0..period, outer);
                done = outer.count * period;
            }
        }
        self.cut(axis, span, done..span.count, Repetition::default());
    }

    fn cut(&mut self, axis: usize, span: AxisSpan, mut steps: Range<usize>, outer: Repetition) {
        while !steps.is_empty() {
            let place = self.grid.cuts[axis].place(span.start + steps.start * span.step);
            let stored = AxisSpan {
                start: place.local + self.grid.ghosts[axis],
                count: place.following.div_ceil(span.step).min(steps.len()),
                offset: span.offset + steps.start as isize * span.stride,
                ..span
            };
            self.push(axis, place.part, stored, outer);
            steps.start += stored.count;
        }
    }

    /// Adds positions in the storage of `part`, which may be ghost cells.
    pub(super) fn add_stored(&mut self, axis: usize, part: usize, span: AxisSpan) {
        self.push(axis, part, span, Repetition::default());
    }

    #[inline]
    fn push(&mut self, axis: usize, part: usize, span: AxisSpan, outer: Repetition) {
        self.counts[axis] += 1;
        self.runs.push(AxisRun {
            part,
            start: span.start,
            offset: span.offset,
            inner: Repetition {
                count: span.count,
                // An unused step may be too long to multiply.
                step: if span.count > 1 { span.step } else { 1 },
                stride: span.stride,
            },
            outer,
        });
    }

    pub(super) fn is_single(&self) -> bool {
        let counts = &self.counts[..self.grid.cuts.len()];
        counts.iter().all(|&count| count == 1)
    }

    pub(super) fn for_each(&self, each: &mut dyn FnMut(PatchPiece) -> Result<()>) -> Result<()> {
        let cuts = &self.grid.cuts;
        for_each_index(&self.counts[..cuts.len()], |choice| {
            let mut shape = [0; MAX_LEVELS];
            let (mut remote, mut local) = ([0; MAX_LEVELS], [0; MAX_LEVELS]);
            let (mut outermost, mut first_run) = (MAX_LEVELS, self.runs.len());
            let (mut rank, mut position, mut offset) = (0, 0, 0);
            let (mut inner_ranks, mut inner_elements) = (1, 1);
            for axis in (0..cuts.len()).rev() {
                first_run -= self.counts[axis];
                let run = &self.runs[first_run + choice[axis]];
                for level in [&run.inner, &run.outer] {
                    if level.count > 1 {
                        outermost -= 1;
                        shape[outermost] = level.count;
                        remote[outermost] = (level.step * inner_elements) as isize;
                        local[outermost] = level.stride;
                    }
                }
                rank += run.part * inner_ranks;
                position += run.start * inner_elements;
                offset += run.offset;
                inner_ranks *= cuts[axis].parts();
                inner_elements *= self.grid.padded(axis, run.part);
            }
            each(PatchPiece {
                rank,
                remote: &Layout::new(position, &shape[outermost..], &remote[outermost..])?,
                offset,
                strides: &local[outermost..],
            })
        })
    }
}

pub(super) fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
