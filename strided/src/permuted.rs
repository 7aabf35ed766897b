//! Plans whose two sides nest their levels in different orders.
//!
//! These functions serve farspan itself, and are not a stable part of this crate.

use crate::levels::Draft;
use crate::{Level, MAX_DIMS, Plan};

/// Below this size, sorting the levels costs more than it saves.
const SORTED_BYTES: usize = 4096;
/// From this length on, rows are long enough to be taken in any order.
const LONG_ROW_BYTES: usize = 1024;
/// How many consecutive bytes of the source a tile aims to read.
const SOURCE_RUN_BYTES: usize = 256;

/// The longest step of at most `most` that cuts `count` into nearly equal parts.
fn even_step(count: usize, most: usize) -> usize {
    count.div_ceil(count.div_ceil(most.max(1)))
}

#[doc(hidden)]
impl Plan {
    /// The same rows in the order of their `stride` on one side, if they are in another order, that
    /// costs time, and no byte is written twice. The result is the same if the sides are apart.
    #[inline]
    pub fn sorted_by(&self, stride: fn(&Level) -> isize) -> Option<Self> {
        let distance = |level: &Level| stride(level).unsigned_abs();
        if self.levels().is_sorted_by_key(distance)
            || self.row_bytes() >= LONG_ROW_BYTES
            || self.bytes() < SORTED_BYTES
            || !self.dst_is_disjoint()
        {
            return None;
        }
        let mut levels: Draft = self.levels().iter().copied().collect();
        levels.sort_unstable_by_key(distance);
        Self::new(self.row_bytes(), levels).ok()
    }

    /// Whether the two sides, based at these addresses, lie in separate ranges.
    #[inline]
    pub fn sides_are_apart(&self, src: *const u8, dst: *const u8) -> bool {
        let (read, written) = (self.src_reach(), self.dst_reach());
        src.addr() + read.above <= dst.addr() - written.below
            || dst.addr() + written.above <= src.addr() - read.below
    }

    /// The outer level that fills in the source's cache lines, if the innermost one strides over them.
    #[inline]
    pub fn transposed_level(&self) -> Option<usize> {
        let [inner, outer @ ..] = self.levels() else {
            return None;
        };
        let is_short = |level: &Level| (1..64).contains(&level.src_stride.unsigned_abs());
        let is_strided = inner.src_stride.unsigned_abs() >= 64 && self.row_bytes() < 64;
        Some(
            1 + outer
                .iter()
                .position(|level| is_strided && is_short(level))?,
        )
    }

    /// Cuts the plan into tiles of at most `bytes`, or of one row, and calls `each` with every tile
    /// and its source and destination offsets. A tile is long in the innermost levels and in the
    /// level `across`, so it uses whole cache lines on both sides.
    pub fn for_each_tile(
        &self,
        across: usize,
        bytes: usize,
        mut each: impl FnMut(&Plan, isize, isize),
    ) {
        let (row_bytes, mut levels) = (self.row_bytes(), self.levels().iter().enumerate());
        let (mut steps, mut room) = ([1; MAX_DIMS], (bytes / row_bytes).max(1));
        let across_count = self.levels()[across].count;
        steps[across] = even_step(across_count, room.min(SOURCE_RUN_BYTES / row_bytes));
        room /= steps[across];
        for (index, level) in levels.by_ref().take(across) {
            steps[index] = even_step(level.count, room);
            room /= steps[index];
        }
        steps[across] = even_step(across_count, steps[across] * room);
        room = bytes / row_bytes / steps.iter().product::<usize>();
        for (index, level) in levels.skip(1) {
            steps[index] = even_step(level.count, room);
            room /= steps[index];
        }

        let mut starts = [0; MAX_DIMS];
        'tiles: loop {
            let (mut src, mut dst, mut tile) = (0, 0, Draft::new());
            for ((level, start), step) in self.levels().iter().zip(starts).zip(steps) {
                src += start as isize * level.src_stride;
                dst += start as isize * level.dst_stride;
                let count = step.min(level.count - start);
                tile.push(Level { count, ..*level });
            }
            let tile = Self::new(row_bytes, tile).expect("a part of a valid plan is valid");
            each(&tile, src, dst);
            for ((level, start), step) in self.levels().iter().zip(&mut starts).zip(steps) {
                *start += step;
                if *start < level.count {
                    continue 'tiles;
                }
                *start = 0;
            }
            return;
        }
    }
}
