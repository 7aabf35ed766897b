//! Transpositions, copied in tiles so that each cache line is fetched once.

use crate::{Block, Level, Plan};

const CACHE_LINE: usize = 64;

/// The most rows that are copied in a run before moving across. When their stride is a multiple
/// of the page size their lines share one cache set, so they must be few.
const TILE_ROWS: usize = 8;

/// A plan whose innermost level strides over cache lines that an outer level fills in.
pub(super) struct Tiles<'a> {
    pub(super) plan: &'a Plan,
    /// The index of that outer level.
    across: usize,
}

impl<'a> Tiles<'a> {
    /// Tiles for `plan`, if they help, and the order of its rows cannot change the result.
    #[inline]
    pub(super) fn new(plan: &'a Plan, src: *const u8, dst: *mut u8) -> Option<Self> {
        let [inner, outer @ ..] = plan.levels() else {
            return None;
        };
        if plan.row_bytes() >= CACHE_LINE || inner.count < 2 * TILE_ROWS {
            return None;
        }
        let fills_in = |inner: isize, outer: isize| {
            outer.unsigned_abs() < CACHE_LINE && inner.unsigned_abs() >= CACHE_LINE
        };
        let across = 1 + outer.iter().position(|level| {
            level.count >= TILE_ROWS
                && (fills_in(inner.src_stride, level.src_stride)
                    || fills_in(inner.dst_stride, level.dst_stride))
        })?;
        (plan.sides_are_apart(src, dst) && plan.dst_is_disjoint()).then_some(Self { plan, across })
    }

    /// Calls `f` with the blocks that make up the tiles.
    #[inline(always)]
    pub(super) fn for_each_block(&self, f: impl Fn(Block) + Copy) {
        let (levels, row_bytes) = (self.plan.levels(), self.plan.row_bytes());
        let (inner, across) = (levels[0], levels[self.across]);
        let others = levels[1..self.across]
            .iter()
            .chain(&levels[self.across + 1..]);
        for_each_start(others, 0, 0, &|src, dst| {
            tile_plane(row_bytes, inner, across, src, dst, f);
        });
    }
}

/// Calls `f` with the source and destination offsets of each repetition of `levels`.
fn for_each_start<'a>(
    mut levels: impl DoubleEndedIterator<Item = &'a Level> + Clone,
    src: isize,
    dst: isize,
    f: &dyn Fn(isize, isize),
) {
    let Some(level) = levels.next_back() else {
        return f(src, dst);
    };
    for step in 0..level.count as isize {
        let (src, dst) = (src + step * level.src_stride, dst + step * level.dst_stride);
        for_each_start(levels.clone(), src, dst, f);
    }
}

#[inline(always)]
fn tile_plane(row_bytes: usize, a: Level, b: Level, src: isize, dst: isize, f: impl Fn(Block)) {
    // A run fills a line of the destination, while the lines that it reads stay in the cache.
    let (run, across) = if a.dst_stride.abs() <= b.dst_stride.abs() {
        (a, b)
    } else {
        (b, a)
    };
    for first in (0..run.count).step_by(TILE_ROWS) {
        for step in 0..across.count as isize {
            f(Block {
                src_offset: src + first as isize * run.src_stride + step * across.src_stride,
                dst_offset: dst + first as isize * run.dst_stride + step * across.dst_stride,
                row_bytes,
                rows: TILE_ROWS.min(run.count - first),
                src_stride: run.src_stride,
                dst_stride: run.dst_stride,
            });
        }
    }
}
