//! Accumulating under striped locks, so that every element's update is atomic while updates of
//! distant ranges run side by side.

use std::mem::MaybeUninit;
use std::ops::Range;

use farspan_accumulate::Update;
use farspan_strided::{Block, Level, Plan, Vector};

use super::spin_lock::SpinLock;

const STRIPE_BYTES: usize = 32 << 10;
const STRIPES: usize = 256;
/// The most stripes that an address list holds at once, to save a lock for each piece.
const LIST_STRIPES: usize = 32;
/// The most address range that strided rows hold at once. Taking a lock waits for all earlier
/// stores, so a hold should cover a stripe's worth of data, even where rows have gaps.
const HOLD_BYTES: usize = 8 * STRIPE_BYTES;
/// The buffer in which a transposed source is put in the destination's order, a tile at a time.
const TILE_BYTES: usize = 32 << 10;

/// How many pieces of `bytes`, `stride` apart, one hold covers.
fn pieces_in_a_hold(bytes: usize, stride: isize) -> usize {
    match stride.unsigned_abs() {
        stride @ 1..=STRIPE_BYTES => (STRIPE_BYTES / bytes).min(HOLD_BYTES / stride).max(1),
        _ => 1,
    }
}

/// The offsets that `count` repetitions of `first`, `stride` apart, lie within.
#[inline(always)]
fn repeat(first: Range<isize>, count: usize, stride: isize) -> Range<isize> {
    let reach = (count - 1) as isize * stride;
    first.start + reach.min(0)..first.end + reach.max(0)
}

#[inline(always)]
fn span(block: &Block) -> Range<isize> {
    let row = block.dst_offset..block.dst_offset + block.row_bytes as isize;
    repeat(row, block.rows, block.dst_stride)
}

/// One rank's locks. The lock of a byte follows from its arena offset, which all processes share.
#[repr(C)]
pub(crate) struct Stripes([SpinLock; STRIPES]);

impl Stripes {
    /// Updates a row if it lies in one stripe of the arena at `arena`, and says whether it does.
    ///
    /// # Safety
    /// As for [`Updater::row`].
    #[inline(always)]
    pub(crate) unsafe fn try_row(
        &self,
        arena: usize,
        update: &Update,
        src: *const u8,
        dst: *mut u8,
        bytes: usize,
    ) -> bool {
        let offset = dst.addr() - arena;
        let fits = offset % STRIPE_BYTES + bytes <= STRIPE_BYTES;
        if fits {
            let lock = &self.0[offset / STRIPE_BYTES % STRIPES];
            lock.lock();
            // SAFETY: both ranges are valid, and the lock excludes other accumulates on the stripe.
            unsafe { update.apply(src, dst, bytes) };
            lock.unlock();
        }
        fits
    }
}

/// Applies one accumulate, keeping its locks for as long as the next rows need the same ones.
pub(crate) struct Updater<'a> {
    locks: &'a Stripes,
    arena: usize,
    update: &'a Update,
    held: Range<usize>,
}

impl<'a> Updater<'a> {
    #[inline(always)]
    pub(crate) fn new(locks: &'a Stripes, arena: *mut u8, update: &'a Update) -> Self {
        Self {
            locks,
            arena: arena.addr(),
            update,
            held: 0..0,
        }
    }

    #[inline(always)]
    fn stripes(&self, start: *mut u8, bytes: usize) -> Range<usize> {
        let offset = start.addr() - self.arena;
        offset / STRIPE_BYTES..(offset + bytes - 1) / STRIPE_BYTES + 1
    }

    #[inline(always)]
    fn hold(&mut self, wanted: Range<usize>) {
        if wanted.start < self.held.start || wanted.end > self.held.end {
            self.release();
            // Locking in the order of the table, not of the addresses, rules out deadlock.
            let first = wanted.start % STRIPES;
            let end = first + wanted.len();
            for lock in (0..end.saturating_sub(STRIPES)).chain(first..end.min(STRIPES)) {
                self.locks.0[lock].lock();
            }
            self.held = wanted;
        }
    }

    #[inline(always)]
    fn release(&mut self) {
        for stripe in std::mem::take(&mut self.held) {
            self.locks.0[stripe % STRIPES].unlock();
        }
    }

    /// # Safety
    /// `bytes` is a positive number of whole elements, readable at `src` and in the arena at `dst`.
    #[inline(always)]
    pub(crate) unsafe fn row(&mut self, src: *const u8, dst: *mut u8, bytes: usize) {
        let (locks, arena) = (self.locks, self.arena);
        // SAFETY: both ways have the contract of this function.
        unsafe {
            if !(self.held.is_empty() && locks.try_row(arena, self.update, src, dst, bytes)) {
                self.long_row(src, dst, bytes);
            }
        }
    }

    unsafe fn long_row(&mut self, src: *const u8, dst: *mut u8, bytes: usize) {
        let element = self.update.element().bytes();
        let mut done = 0;
        while done < bytes {
            let at = dst.wrapping_add(done);
            let in_stripe = STRIPE_BYTES - (at.addr() - self.arena) % STRIPE_BYTES;
            // A complex element may straddle two stripes, and then takes both locks.
            let piece = in_stripe.next_multiple_of(element).min(bytes - done);
            self.hold(self.stripes(at, piece));
            // SAFETY: whole elements within the ranges that `row` was given.
            unsafe { self.update.apply(src.add(done), at, piece) };
            done += piece;
        }
    }

    /// # Safety
    /// Each row of `plan` is whole elements, readable from `src` and in the arena from `dst`.
    pub(crate) unsafe fn plan(&mut self, plan: &Plan, src: *const u8, dst: *mut u8) {
        let may_reorder = || plan.sides_are_apart(src, dst) && plan.dst_is_disjoint();
        // In the destination's order, a lock serves many rows and the kernels get long ones.
        let sorted = plan.sorted_by(|level| level.dst_stride);
        let plan = sorted.as_ref().filter(|_| may_reorder()).unwrap_or(plan);
        // SAFETY: these are the same rows, in another order only where that changes nothing.
        unsafe {
            match plan.transposed_level() {
                Some(across) if plan.bytes() > TILE_BYTES / 8 && may_reorder() => {
                    self.tiles(plan, across, src, dst);
                }
                _ => self.rows_in_order(plan, src, dst),
            }
        }
    }

    /// # Safety
    /// As for [`plan`](Self::plan), and the rows are shorter than `TILE_BYTES`.
    #[inline(never)]
    unsafe fn tiles(&mut self, plan: &Plan, across: usize, src: *const u8, dst: *mut u8) {
        let mut buffer = MaybeUninit::<[u128; TILE_BYTES / 16]>::uninit();
        let packed = buffer.as_mut_ptr().cast();
        plan.for_each_tile(across, TILE_BYTES, |tile, from, to| {
            // SAFETY: a tile is some of the plan's rows, and its packed form fits the buffer.
            unsafe {
                farspan_strided::copy(&tile.packing(), src.offset(from), packed);
                self.rows_in_order(&tile.unpacking(), packed, dst.offset(to));
            }
            self.release();
        });
    }

    /// # Safety
    /// As for [`plan`](Self::plan).
    unsafe fn rows_in_order(&mut self, plan: &Plan, src: *const u8, dst: *mut u8) {
        let [inner, outer, ..] = plan.levels() else {
            // SAFETY: a block is made of the plan's rows, which are valid.
            return plan.for_each_block(|block| unsafe { self.block(&block, src, dst) });
        };
        let together = pieces_in_a_hold(plan.row_bytes() * inner.count, outer.dst_stride);
        let prefetches = plan.prefetches_blocks();
        // Blocks left in the outer level, and those that the last hold has covered in advance.
        let (mut in_level, mut done) = (0, 0);
        plan.for_each_block(|block| {
            if done > 0 {
                done -= 1;
            } else if span(&block).len() > 2 * STRIPE_BYTES {
                // SAFETY: a block is made of the plan's rows, which are valid.
                unsafe { self.wide_block(&block, src, dst) }
            } else {
                in_level = if in_level == 0 { outer.count } else { in_level };
                let count = together.min(in_level);
                (in_level, done) = (in_level - count, count - 1);
                self.hold_span(dst, repeat(span(&block), count, outer.dst_stride));
                let blocks = (&block, Level { count, ..*outer });
                let prefetching = usize::from(prefetches) * (count - usize::from(in_level == 0));
                // SAFETY: these are the plan's next blocks, and the locks of their span are held.
                unsafe { self.update.apply_blocks(blocks, prefetching, src, dst) }
            }
        });
    }

    #[inline(always)]
    fn hold_span(&mut self, dst: *mut u8, span: Range<isize>) {
        self.hold(self.stripes(dst.wrapping_offset(span.start), span.len()));
    }

    /// # Safety
    /// Each row of `block` is whole elements, readable from `src` and in the arena from `dst`.
    #[inline(always)]
    pub(crate) unsafe fn block(&mut self, block: &Block, src: *const u8, dst: *mut u8) {
        // SAFETY: the rows are valid, and the locks of their span are held while they change.
        unsafe {
            if span(block).len() > 2 * STRIPE_BYTES {
                return self.wide_block(block, src, dst);
            }
            self.hold_span(dst, span(block));
            self.update.apply_block(block, src, dst);
        }
    }

    unsafe fn wide_block(&mut self, block: &Block, src: *const u8, dst: *mut u8) {
        let long_rows = block.row_bytes > STRIPE_BYTES;
        let step = pieces_in_a_hold(block.row_bytes, block.dst_stride);
        for first in (0..block.rows).step_by(step) {
            let part = Block {
                src_offset: block.src_offset + first as isize * block.src_stride,
                dst_offset: block.dst_offset + first as isize * block.dst_stride,
                rows: step.min(block.rows - first),
                ..*block
            };
            // SAFETY: some of the rows that `block` was given.
            unsafe {
                if long_rows {
                    self.long_row(
                        src.offset(part.src_offset),
                        dst.offset(part.dst_offset),
                        part.row_bytes,
                    );
                } else {
                    self.hold_span(dst, span(&part));
                    self.update.apply_block(&part, src, dst);
                }
            }
        }
    }

    /// # Safety
    /// Each piece of `vector` is whole elements, readable from `src` and in the arena from `dst`.
    /// There is at least one.
    pub(crate) unsafe fn vector(&mut self, vector: &Vector, src: *const u8, dst: *mut u8) {
        let span = vector
            .check_dst(isize::MAX as usize)
            .expect("the list was validated");
        let stripes = self.stripes(dst.wrapping_add(span.start), span.len());
        // SAFETY: the pieces are valid, and each is changed under the locks of its stripes.
        unsafe {
            if stripes.len() <= LIST_STRIPES.min(vector.count()) {
                self.hold(stripes);
                self.update.apply_vector(vector, src, dst);
            } else {
                vector.for_each_piece(|from, to| {
                    self.row(
                        src.wrapping_add(from),
                        dst.wrapping_add(to),
                        vector.piece_bytes(),
                    );
                });
            }
        }
    }
}

impl Drop for Updater<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.release();
    }
}
