//! From the indices of a patch to those of its array, and on to their owners.
//!
//! Slices, permutations, diagonals and broadcasts are all mappings, and so is any chain of them.

use std::ops::Range;

use ndarray::SliceInfoElem;

use super::grid::{Axes, Cut, Grid, MAX_AXES, nth_index};
use super::pieces::{AxisSpan, Pieces, gcd};
use super::tiles::{Indices, Tile};
use super::{invalid, slices};
use crate::Result;

/// The index on one axis of an array: `start`, and `step` more for each along an axis of the patch.
#[derive(Clone, Copy, Hash)]
pub(super) struct AxisMap {
    start: usize,
    pub(super) step: isize,
    pub(super) follows: Option<usize>,
}

impl AxisMap {
    fn following(follows: Option<usize>) -> Self {
        Self {
            start: 0,
            step: follows.is_some().into(),
            follows,
        }
    }

    pub(super) fn at(self, index: usize) -> usize {
        self.start.wrapping_add_signed(index as isize * self.step)
    }

    /// The indices of the patch, however long it is, that lead into `range`.
    fn within(self, range: Range<usize>) -> Range<usize> {
        let steps =
            |from: usize, to: usize| to.saturating_sub(from).div_ceil(self.step.unsigned_abs());
        match self.step > 0 {
            true => steps(self.start, range.start)..steps(self.start, range.end),
            false => steps(range.end, self.start + 1)..steps(range.start, self.start + 1),
        }
    }
}

/// Several axes of the array follow a diagonal, and none follows an axis that is new or broadcast.
#[derive(Clone, Hash)]
pub(super) struct Mapping {
    /// Of the patch.
    pub(super) shape: Axes<usize>,
    /// One for each axis of the array.
    pub(super) axes: Axes<AxisMap>,
}

/// A tile that is strided in the storage of one rank.
pub(super) struct Stored {
    pub(super) rank: usize,
    pub(super) position: usize,
    pub(super) strides: Axes<isize>,
}

impl Mapping {
    pub(super) fn whole(shape: &[usize]) -> Self {
        let follow = |axis| AxisMap::following(Some(axis));
        Self {
            shape: shape.into(),
            axes: (0..shape.len()).map(follow).collect(),
        }
    }

    /// A patch of this patch, whose axes take the place of an array's in `inner`.
    fn then(&self, shape: &[usize], inner: &[AxisMap]) -> Self {
        let compose = |outer: &AxisMap| match outer.follows.map(|axis| inner[axis]) {
            None => *outer,
            Some(inner) => AxisMap {
                start: outer.at(inner.start),
                step: outer.step * inner.step,
                follows: inner.follows,
            },
        };
        Self {
            shape: shape.into(),
            axes: self.axes.iter().map(compose).collect(),
        }
    }

    /// A patch of this `shape`, in which each present axis becomes the one that `targets` names.
    /// An axis without a target stays at its first index.
    pub(super) fn relabel(
        &self,
        shape: &[usize],
        targets: impl Fn(usize) -> Option<usize>,
    ) -> Self {
        let inner = (0..self.shape.len()).map(|axis| AxisMap::following(targets(axis)));
        self.then(shape, &inner.collect::<Axes<_>>())
    }

    /// `order` lists each axis once.
    pub(super) fn permuted(&self, order: &[usize]) -> Self {
        let shape: Axes<usize> = order.iter().map(|&axis| self.shape[axis]).collect();
        self.relabel(&shape, |axis| order.iter().position(|&old| old == axis))
    }

    /// With only this `range` of `axis`, which it has.
    pub(super) fn narrowed(&self, axis: usize, range: Range<usize>) -> Self {
        let mut inner = Self::whole(&self.shape);
        inner.shape[axis] = range.len();
        if !range.is_empty() {
            inner.axes[axis].start = range.start;
        }
        self.then(&inner.shape, &inner.axes)
    }

    /// With `axis` backwards.
    pub(super) fn reversed(&self, axis: usize) -> Self {
        let mut inner = Self::whole(&self.shape).axes;
        (inner[axis].start, inner[axis].step) = (self.shape[axis].saturating_sub(1), -1);
        self.then(&self.shape, &inner)
    }

    pub(super) fn sliced(&self, patch: &[SliceInfoElem]) -> Result<Self> {
        let (mut shape, mut inner) = (Axes::new(), Axes::new());
        slices::for_each_entry(&self.shape, patch, |selected, is_kept| {
            if let Some((_, span)) = selected {
                let mut map = AxisMap::following(is_kept.then_some(shape.len()));
                // An empty range may start past the end, and an unused step may be too long to multiply.
                if span.count > 0 {
                    map.start = span.start + span.offset as usize * span.step;
                }
                if span.count > 1 {
                    map.step = span.step as isize * span.stride;
                }
                inner.push(map);
            }
            shape.extend(is_kept.then(|| selected.map_or(1, |(_, span)| span.count)));
        })?;
        check_axes(&shape)?;
        Ok(self.then(&shape, &inner))
    }

    /// The axes of the array that follow `axis`.
    pub(super) fn followers(&self, axis: usize) -> impl Iterator<Item = usize> + Clone {
        (0..self.axes.len()).filter(move |&at| self.axes[at].follows == Some(axis))
    }

    /// Whether the same elements come again along `axis`.
    pub(super) fn repeats(&self, axis: usize) -> bool {
        self.shape[axis] > 1 && self.followers(axis).next().is_none()
    }

    /// The axes, from the one with the longest stride in storage to the one with the shortest.
    pub(super) fn storage_order(&self) -> Axes<usize> {
        let mut order: Axes<usize> = (0..self.shape.len()).collect();
        order.sort_by_key(|&axis| self.followers(axis).next());
        order
    }

    /// The axis of `tile` whose elements lie closest together in storage.
    pub(super) fn fastest_axis(&self, tile: &[Indices]) -> Option<usize> {
        let mut followed = self.axes.iter().filter_map(|map| map.follows);
        followed.rfind(|&axis| tile[axis].len > 1)
    }

    /// Tiles that cover what `rank` owns, each of which is [stored](Self::locate) with strides.
    /// There is at most one, unless the patch steps or runs diagonally through cyclic blocks.
    pub(super) fn owned(&self, grid: &Grid, rank: usize) -> impl Iterator<Item = Tile> + use<> {
        let has_fixed_indices = |parts: &Axes<usize>| {
            let mut axes = self.axes.iter().zip(&grid.cuts).zip(parts);
            axes.all(|((map, cut), &part)| {
                map.follows.is_some() || cut.place(map.start).part == part
            })
        };
        let parts = grid.parts_of(rank).filter(|_| !self.shape.contains(&0));
        let lists: Option<Vec<_>> = parts.filter(has_fixed_indices).map(|parts| {
            let along = |axis| self.owned_along(axis, grid, &parts);
            (0..self.shape.len()).map(along).collect()
        });
        let counts: Axes<usize> = lists.iter().flatten().map(Vec::len).collect();
        let count = lists.as_ref().map_or(0, |_| counts.iter().product());
        (0..count).map(move |number| {
            let choices = lists.iter().flatten().zip(nth_index(&counts, number));
            choices.map(|(list, at)| list[at]).collect()
        })
    }

    fn owned_along(&self, axis: usize, grid: &Grid, parts: &[usize]) -> Vec<Indices> {
        let (mut range, mut cyclic) = (0..self.shape[axis], Vec::new());
        for at in self.followers(axis) {
            let (map, cut) = (self.axes[at], &grid.cuts[at]);
            let own = cut.indices(parts[at]);
            if let Cut::Blocks(_) | Cut::Regular { .. } = cut {
                let within = map.within(own.first..own.first + own.len);
                range = range.start.max(within.start)..range.end.min(within.end);
            } else {
                cyclic.push((map, own));
            }
        }
        let mut owned = match cyclic[..] {
            _ if range.is_empty() => Vec::new(),
            [] => vec![Indices::range(range)],
            [(map, own)] if map.step == 1 && self.followers(axis).count() == 1 => {
                let below = |index| own.count_below(map.at(index));
                let mut indices = own.part(below(range.start)..below(range.end));
                indices.first -= map.start;
                vec![indices]
            }
            _ => within_cycles(range, &cyclic),
        };
        owned.retain(|indices| indices.len > 0);
        owned
    }

    /// Where a `tile` that is not empty lies, if one rank has all of it at regular strides.
    pub(super) fn locate(&self, grid: &Grid, tile: &[Indices]) -> Option<Stored> {
        let mut stored = Stored {
            rank: 0,
            position: 0,
            strides: Axes::from_elem(0, tile.len()),
        };
        let (mut inner_ranks, mut inner_elements) = (1, 1);
        for (at, (map, cut)) in self.axes.iter().zip(&grid.cuts).enumerate().rev() {
            let first = map.at(map.follows.map_or(0, |axis| tile[axis].first));
            let place = cut.place(first);
            if let Some(axis) = map.follows.filter(|&axis| tile[axis].len > 1) {
                let indices = tile[axis];
                let last = map.at(indices.at(indices.len - 1));
                let step = indices.step().map(|step| step as isize * map.step);
                let step = match *cut {
                    Cut::Blocks(_) | Cut::Regular { .. } => {
                        step.filter(|_| cut.place(last).part == place.part)?
                    }
                    Cut::Cyclic { block, .. } if first / block == last / block => step?,
                    Cut::Cyclic { block, parts, .. } => match step {
                        Some(step) if step % (block * parts) as isize == 0 => step / parts as isize,
                        None if (map.step, indices.skip) == (1, first % block)
                            && (indices.block, indices.cycle) == (block, block * parts) =>
                        {
                            1
                        }
                        _ => return None,
                    },
                };
                stored.strides[axis] += step * inner_elements as isize;
            }
            stored.rank += place.part * inner_ranks;
            stored.position += (place.local + grid.ghosts[at]) * inner_elements;
            inner_ranks *= cut.parts();
            inner_elements *= grid.padded(at, place.part);
        }
        Some(stored)
    }
}

pub(super) fn check_axes(shape: &[usize]) -> Result<()> {
    if shape.len() <= MAX_AXES {
        return Ok(());
    }
    Err(invalid(format!(
        "a patch has at most {MAX_AXES} axes, but the shape {shape:?} has {}",
        shape.len()
    )))
}

/// The indices of `range` that each map leads into its part's cyclic blocks: either as runs within
/// blocks, or as one index of each period, whichever makes longer lists.
fn within_cycles(range: Range<usize>, cyclic: &[(AxisMap, Indices)]) -> Vec<Indices> {
    let (mut period, mut run) = (1_usize, usize::MAX);
    for (map, own) in cyclic {
        let step = map.step.unsigned_abs();
        let steps = own.cycle / gcd(own.cycle, step);
        period = (period / gcd(period, steps)).saturating_mul(steps);
        run = run.min(own.block.div_ceil(step));
    }
    let is_owned = |index: usize| {
        let mut axes = cyclic.iter();
        axes.all(|(map, own)| (map.at(index) % own.cycle).wrapping_sub(own.first) < own.block)
    };
    if range.len() / period > run {
        let phases = range.clone().take(period).filter(|&index| is_owned(index));
        return (phases.map(|first| Indices::every(period, first..range.end))).collect();
    }
    let (mut runs, mut start) = (Vec::new(), range.start);
    while start < range.end {
        let end = cyclic.iter().fold(range.end, |end, (map, own)| {
            let first = map.at(start) / own.block * own.block;
            end.min(map.within(first..first + own.block).end)
        });
        runs.extend(is_owned(start).then(|| Indices::range(start..end)));
        start = end;
    }
    runs
}

impl Pieces<'_> {
    /// Selects a `tile` of a patch, for a buffer with these `strides`. Along a diagonal the tile has
    /// one index, and along a broadcast axis only its first is moved.
    pub(super) fn add_tile(&mut self, mapping: &Mapping, tile: &[Indices], strides: &[isize]) {
        for (at, map) in mapping.axes.iter().enumerate() {
            let (indices, stride) = match map.follows {
                Some(axis) => (tile[axis], strides[axis]),
                None => (Indices::range(0..1), 0),
            };
            indices.for_each_span(stride, |span| {
                // A span ascends, so one that runs backwards starts from its last index.
                let lowest = if map.step < 0 { span.count - 1 } else { 0 };
                let span = AxisSpan {
                    start: map.at(span.start + lowest * span.step),
                    step: span.step * map.step.unsigned_abs().max(1),
                    count: span.count,
                    offset: span.offset + lowest as isize * span.stride,
                    stride: span.stride * map.step.signum(),
                };
                self.add(at, span);
            });
        }
    }
}
