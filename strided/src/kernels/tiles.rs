//! Transpositions, copied in tiles so that each cache line is fetched once.

use super::row::Row;
use super::transfer::{Transfer, copy_block};
use crate::{Block, Level, Plan};

const CACHE_LINE: usize = 64;

/// The most rows that are copied in a run before moving across. When their stride is a multiple
/// of the page size their lines share one cache set, so they must be few.
const TILE_ROWS: usize = 8;

/// A plan whose innermost level strides over cache lines that an outer level fills in.
pub(super) struct Tiles<'a> {
    plan: &'a Plan,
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
        if plan.row_bytes() >= CACHE_LINE || inner.count < 4 * TILE_ROWS {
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
        let (read, written) = (plan.src_reach(), plan.dst_reach());
        let apart = src.addr() + read.above <= dst.addr() - written.below
            || dst.addr() + written.above <= src.addr() - read.below;
        (apart && plan.dst_is_disjoint()).then_some(Self { plan, across })
    }
}

impl Transfer for Tiles<'_> {
    fn row_bytes(&self) -> usize {
        self.plan.row_bytes()
    }

    #[inline(always)]
    unsafe fn copy_rows<R: Row>(&self, src: *const u8, dst: *mut u8) {
        let (levels, row_bytes) = (self.plan.levels(), self.row_bytes());
        let (inner, across) = (levels[0], levels[self.across]);
        let others = levels[1..self.across]
            .iter()
            .chain(&levels[self.across + 1..]);
        // SAFETY: the caller's contract; these are the plan's rows in another order.
        unsafe {
            for_each_start(others, src, dst, &|src, dst| {
                copy_plane::<R>(row_bytes, inner, across, src, dst);
            });
        }
    }
}

/// Calls `f` with the start of each repetition of `levels`.
fn for_each_start<'a>(
    mut levels: impl DoubleEndedIterator<Item = &'a Level> + Clone,
    src: *const u8,
    dst: *mut u8,
    f: &dyn Fn(*const u8, *mut u8),
) {
    let Some(level) = levels.next_back() else {
        return f(src, dst);
    };
    for step in 0..level.count as isize {
        let src = src.wrapping_offset(step * level.src_stride);
        for_each_start(
            levels.clone(),
            src,
            dst.wrapping_offset(step * level.dst_stride),
            f,
        );
    }
}

#[inline(always)]
unsafe fn copy_plane<R: Row>(row_bytes: usize, a: Level, b: Level, src: *const u8, dst: *mut u8) {
    // A run fills a line of the destination, while the lines that it reads stay in the cache.
    let (run, across) = if a.dst_stride.abs() <= b.dst_stride.abs() {
        (a, b)
    } else {
        (b, a)
    };
    let Level {
        count,
        src_stride,
        dst_stride,
    } = run;
    for first in (0..count).step_by(TILE_ROWS) {
        for step in 0..across.count as isize {
            let block = Block {
                src_offset: first as isize * src_stride + step * across.src_stride,
                dst_offset: first as isize * dst_stride + step * across.dst_stride,
                row_bytes,
                rows: TILE_ROWS.min(count - first),
                src_stride,
                dst_stride,
            };
            // SAFETY: the caller vouches for every row of the plane.
            unsafe { copy_block::<R>(block, src, dst) };
        }
    }
}
