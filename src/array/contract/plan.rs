//! A contraction as a batch of matrix products: which indices play which part, who computes what,
//! and in which steps.

use std::ops::Range;

use super::Pattern;
use crate::array::distribution::choose_parts;
use crate::array::grid::{Axes, Cut, nth_index};
use crate::array::mapping::Mapping;
use crate::array::tiles::{self, Indices, Tile, Tiling, lengths};

/// The most rows and columns of the product in one step, and the terms that it adds to each
/// element. They bound the scratch, and leave hundreds of operations for each element fetched.
const SIDE: usize = 4096;
const DEPTH: usize = 512;
/// Narrow or small products take more terms or batches in a step, up to panels of this size.
const SMALL_PANELS: usize = 64 << 10;

/// The indices of a contraction as the axes of one space, in four groups.
pub(super) struct Space {
    pub(super) shape: Axes<usize>,
    /// In both factors and the result.
    pub(super) batch: Range<usize>,
    /// In the first factor and the result.
    pub(super) rows: Range<usize>,
    /// In the second factor and the result.
    pub(super) columns: Range<usize>,
    /// Not in the result.
    pub(super) terms: Range<usize>,
    /// Axes along which a factor repeats, so that a step can take only one index.
    single: Axes<bool>,
}

impl Space {
    /// Also returns the two factors and the result as patches with the axes of the space.
    pub(super) fn new(pattern: &Pattern, mappings: [&Mapping; 3]) -> (Self, [Mapping; 3]) {
        let has = |side: usize, index: usize| pattern.terms[side].contains(&index);
        let group = |index: usize| match [0, 1, 2].map(|side| has(side, index)) {
            [_, _, false] => 3,
            [true, true, _] => 0,
            [true, false, _] => 1,
            [false, ..] => 2,
        };
        // Axes that are neighbours in storage then make one axis of a matrix, without a copy.
        let [a, b] = [0, 1].map(|side| mappings[side].shape.iter().product::<usize>());
        let mut order: Vec<usize> = Vec::new();
        for side in if a >= b { [2, 0, 1] } else { [2, 1, 0] } {
            for axis in mappings[side].storage_order() {
                let index = pattern.terms[side][axis];
                order.extend((!order.contains(&index)).then_some(index));
            }
        }
        order.sort_by_key(|&index| group(index));
        let shape: Axes<usize> = order.iter().map(|&index| pattern.lengths[index]).collect();
        let mappings = [0, 1, 2].map(|side| {
            let indices = &pattern.terms[side];
            mappings[side].relabel(&shape, |axis| {
                order.iter().position(|&at| at == indices[axis])
            })
        });
        let single = |(axis, &index): (usize, &usize)| {
            (group(index) != 2 && mappings[0].repeats(axis))
                || (group(index) != 1 && mappings[1].repeats(axis))
        };
        let start = |first: usize| order.partition_point(|&index| group(index) < first);
        let space = Self {
            batch: 0..start(1),
            rows: start(1)..start(2),
            columns: start(2)..start(3),
            terms: start(3)..order.len(),
            single: order.iter().enumerate().map(single).collect(),
            shape,
        };
        (space, mappings)
    }

    pub(super) fn result_shape(&self) -> &[usize] {
        &self.shape[..self.terms.start]
    }

    /// The rows and columns of the matrices of the first factor, the second and the result.
    pub(super) fn matrix(&self, side: usize) -> [Range<usize>; 2] {
        let groups = [
            [&self.rows, &self.terms],
            [&self.terms, &self.columns],
            [&self.rows, &self.columns],
        ];
        groups[side].map(Range::clone)
    }

    /// How many elements of a factor or the result belong to `tile`.
    pub(super) fn elements(&self, side: usize, tile: &[Indices]) -> usize {
        let [rows, columns] = self.matrix(side);
        let axes = self.batch.clone().chain(rows).chain(columns);
        axes.fold(1, |count, axis| count.saturating_mul(tile[axis].len))
    }

    /// The share of `rank` if the first `axes` are cut evenly.
    pub(super) fn even_share(&self, axes: usize, rank: usize, ranks: usize) -> Option<Tile> {
        let mut tile = tiles::whole(&self.shape);
        if axes == 0 {
            return (rank == 0).then_some(tile);
        }
        let parts = choose_parts(&self.shape[..axes], ranks);
        for (axis, part) in nth_index(&parts, rank).into_iter().enumerate() {
            tile[axis] = Cut::even(self.shape[axis], parts[axis]).indices(part);
        }
        Some(tile).filter(|tile| tile.iter().all(|indices| indices.len > 0))
    }

    /// Cuts a rank's `share`, so that the terms of each tile of the result come one after another.
    pub(super) fn steps(
        &self,
        share: &[Indices],
        is_in_place: bool,
        rank: usize,
    ) -> impl Iterator<Item = Step> + use<> {
        let mut sides = lengths(share);
        let single = (0..share.len()).filter(|&axis| self.single[axis]);
        single.for_each(|axis| sides[axis] = 1);
        let mut limit = |group: &Range<usize>, most: usize| {
            let limited = tiles::sides(&sides[group.clone()], most);
            sides[group.clone()].copy_from_slice(&limited);
            limited.iter().product::<usize>()
        };
        // A result that is not computed in place takes half of the scratch.
        // Steps that take single indices may lose the strides that let the share stay in place.
        let is_in_place = is_in_place && !self.single[..self.terms.start].contains(&true);
        let side = if is_in_place { SIDE } else { SIDE / 2 };
        let (rows, columns) = (limit(&self.rows, side), limit(&self.columns, side));
        let terms = limit(&self.terms, DEPTH.max(SMALL_PANELS / (rows + columns)));
        limit(
            &self.batch,
            SMALL_PANELS / (rows * columns + (rows + columns) * terms),
        );
        let tiling = Tiling::new(share, &sides);
        let terms = self.terms.clone();
        let panels = Tiling::new(&share[terms.clone()], &sides[terms]).len();
        (0..tiling.len()).map(move |number| {
            // Ranks start at different panels, so as not to ask the same owners at once.
            let turn = number % panels;
            Step {
                tile: tiling.get(number - turn + (turn + rank) % panels),
                is_first: turn == 0,
                is_last: turn + 1 == panels,
            }
        })
    }
}

/// Adds some terms to a tile of the result.
pub(super) struct Step {
    pub(super) tile: Tile,
    /// Whether they are the tile's first terms, and its last.
    pub(super) is_first: bool,
    pub(super) is_last: bool,
}

/// The multiplications in a tile of the space.
pub(super) fn work(tile: &[Indices]) -> f64 {
    tile.iter().map(|indices| indices.len as f64).product()
}
