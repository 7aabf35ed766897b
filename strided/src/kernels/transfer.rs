//! Copying whole transfers: the loops over their rows, and the choice of one row copier for all.

use std::marker::PhantomData;
use std::ops::Range;

use super::row::{B1, B2, B4, B8, B16, B32, B64, B128, B256};
use super::row::{Ends, Exact, Memmove, Row, copy_bytes};
use super::tiles::Tiles;
use crate::cpu::{InstructionSet, Kernel};
use crate::{Block, Plan, Vector};

/// Copies the rows of `plan` in order, each like `memmove`.
///
/// Where the order cannot change the result, a transposition is done in tiles instead.
/// A naturally aligned row of 1, 2, 4 or 8 bytes is one load and one store.
///
/// # Safety
/// `src` and `dst` address the first element of each side. Every row of the source must be
/// readable, and every row of the destination writable.
#[inline]
pub unsafe fn copy(plan: &Plan, src: *const u8, dst: *mut u8) {
    // SAFETY: the rows of `plan` are valid on both sides, and a contiguous plan has just one.
    unsafe {
        if plan.is_contiguous() {
            copy_bytes(src, dst, plan.bytes());
        } else {
            copy_strided(plan, src, dst);
        }
    }
}

/// Not inlined, so that the specialized loops are compiled once, in this crate.
#[inline(never)]
unsafe fn copy_strided(plan: &Plan, src: *const u8, dst: *mut u8) {
    // SAFETY: `copy` requires the rows of `plan` to be valid, and tiles are the same rows.
    unsafe {
        match Tiles::new(plan, src, dst) {
            Some(tiles) => run(InstructionSet::Portable, &tiles, src, dst),
            None => run(InstructionSet::best(), plan, src, dst),
        }
    }
}

/// Copies the pieces of `vector` in order, each like a row of [`copy`].
///
/// # Safety
/// Every piece must be readable at its offset from `src`, and writable at its offset from `dst`.
pub unsafe fn copy_vector(vector: &Vector<'_>, src: *const u8, dst: *mut u8) {
    // SAFETY: the pieces are valid on both sides, and the CPU has its best set.
    unsafe { run(InstructionSet::best(), vector, src, dst) }
}

/// Copies `range` of the packed stream of the plan's source to the start of `packed`.
///
/// # Safety
/// The source must be readable as for [`copy`], and `range.len()` bytes writable at `packed`.
///
/// # Panics
/// If `range` is not within `0..plan.bytes()`.
pub unsafe fn pack(plan: &Plan, range: Range<usize>, src: *const u8, packed: *mut u8) {
    let stream = packed.wrapping_sub(range.start);
    // SAFETY: only `range` of the stream is written, which is the caller's buffer.
    unsafe { copy_part(&plan.packing(), range, src, stream) }
}

/// Copies the start of `packed` to `range` of the packed stream of the plan's destination.
///
/// # Safety
/// The destination must be writable as for [`copy`], and `range.len()` bytes readable at `packed`.
///
/// # Panics
/// If `range` is not within `0..plan.bytes()`.
pub unsafe fn unpack(plan: &Plan, range: Range<usize>, packed: *const u8, dst: *mut u8) {
    let stream = packed.wrapping_sub(range.start);
    // SAFETY: only `range` of the stream is read, which is the caller's buffer.
    unsafe { copy_part(&plan.unpacking(), range, stream, dst) }
}

unsafe fn copy_part(plan: &Plan, range: Range<usize>, src: *const u8, dst: *mut u8) {
    // SAFETY: `pack` and `unpack` require the rows in `range` to be valid, and no others are copied.
    unsafe {
        if range == (0..plan.bytes()) {
            copy(plan, src, dst);
        } else {
            run(InstructionSet::best(), &PlanRange(plan, range), src, dst);
        }
    }
}

/// Rows of one length.
pub(super) trait Rows {
    fn row_bytes(&self) -> usize;

    /// Whether its rows are too many for a core's first cache. Within that, `memmove` beats prefetching.
    #[cfg(target_arch = "x86_64")]
    fn exceeds_cache(&self) -> bool {
        false
    }

    /// # Safety
    /// `R` handles `row_bytes()`, and every row is readable from `src` and writable from `dst`.
    unsafe fn copy_rows<R: Row>(&self, src: *const u8, dst: *mut u8);
}

/// # Safety
/// The CPU has `set`, and every row is readable from `src` and writable from `dst`.
#[inline]
pub(super) unsafe fn run<T: Rows>(set: InstructionSet, transfer: &T, src: *const u8, dst: *mut u8) {
    use InstructionSet::Portable;
    macro_rules! rows {
        ($set:expr, $row:ty) => {
            $set.compile::<CopyRows<T, $row>>()(transfer, src, dst, ())
        };
    }
    // SAFETY: the rows are valid, and each arm gets only lengths that its row copier handles.
    unsafe {
        match transfer.row_bytes() {
            0 => {}
            1 => rows!(Portable, Exact<B1>),
            2 => rows!(Portable, Exact<B2>),
            3 => rows!(Portable, Ends<B2>),
            4 => rows!(Portable, Exact<B4>),
            5..8 => rows!(Portable, Ends<B4>),
            8 => rows!(Portable, Exact<B8>),
            9..16 => rows!(Portable, Ends<B8>),
            16 => rows!(Portable, Exact<B16>),
            17..32 => rows!(Portable, Ends<B16>),
            32 => rows!(set, Exact<B32>),
            33..64 => rows!(set, Ends<B32>),
            64 => rows!(set, Exact<B64>),
            65..128 => rows!(set, Ends<B64>),
            128 => rows!(set, Exact<B128>),
            129..=192 => rows!(set, Ends<B128, B64>),
            193..=224 => rows!(set, Ends<(B128, B64), B32>),
            225..256 => rows!(set, Ends<(B128, B64), B64>),
            256 => rows!(set, Exact<B256>),
            // Only AVX-512 has the registers to hold longer rows.
            #[cfg(target_arch = "x86_64")]
            len @ 257..=512 if set == InstructionSet::Avx512 => match len {
                ..=320 => rows!(InstructionSet::Avx512, Ends<B256, B64>),
                321..=384 => rows!(InstructionSet::Avx512, Ends<B256, B128>),
                _ => rows!(InstructionSet::Avx512, Ends<B256>),
            },
            // With AVX-512, every load from a source that is not aligned would span two lines.
            #[cfg(target_arch = "x86_64")]
            513..=2048 if set != Portable && transfer.exceeds_cache() => {
                rows!(InstructionSet::Avx2, super::row::MiddleRow)
            }
            _ => rows!(Portable, Memmove),
        }
    }
}

/// [`Rows::copy_rows`] as a kernel, with the same contract.
struct CopyRows<'a, T, R>(PhantomData<(&'a T, R)>);

impl<'a, T: Rows, R: Row> Kernel for CopyRows<'a, T, R> {
    type First = &'a T;
    type Last = ();
    type Output = ();

    #[inline(always)]
    unsafe fn run<const F16C: bool>(transfer: &T, src: *const u8, dst: *mut u8, (): ()) {
        // SAFETY: `run` has matched `R` to the length of the rows, which are valid.
        unsafe { transfer.copy_rows::<R>(src, dst) }
    }
}

/// How far ahead of the row being written the destination is prefetched.
const ROWS_AHEAD: isize = 16;

#[doc(hidden)]
#[inline(always)]
pub fn prefetch(address: *const u8) {
    cfg_select! {
        target_arch = "x86_64" => {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            // SAFETY: every x86-64 has SSE, and a prefetch never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) };
        }
        _ => { let _ = address; }
    }
}

/// Prefetches a short row on both sides.
#[doc(hidden)]
#[inline(always)]
pub fn prefetch_row(src: *const u8, dst: *const u8, bytes: usize) {
    let mut line = 0;
    while line < bytes {
        prefetch(src.wrapping_add(line));
        prefetch(dst.wrapping_add(line));
        line += 64;
    }
}

/// As `copy_block`, while it prefetches the rows of `next`, which has the same shape.
#[inline(always)]
unsafe fn copy_block_before<R: Row>(block: Block, next: &Block, src: *const u8, dst: *mut u8) {
    let (mut src, mut dst) = (src, dst);
    for _ in 0..block.rows {
        let ahead = dst.wrapping_offset(next.dst_offset);
        prefetch_row(src.wrapping_offset(next.src_offset), ahead, block.row_bytes);
        let to = dst.wrapping_offset(block.dst_offset);
        // SAFETY: the pointers step through the rows of the block, which are valid and suit `R`.
        unsafe { R::copy(src.wrapping_offset(block.src_offset), to, block.row_bytes) };
        src = src.wrapping_offset(block.src_stride);
        dst = dst.wrapping_offset(block.dst_stride);
    }
}

#[inline(always)]
unsafe fn copy_block<R: Row>(block: Block, src: *const u8, dst: *mut u8) {
    let mut src = src.wrapping_offset(block.src_offset);
    let mut dst = dst.wrapping_offset(block.dst_offset);
    // Lines past the block are left alone: they may never be written, or be in use by a peer.
    let early = if R::PREFETCH {
        block.rows.saturating_sub(ROWS_AHEAD as usize)
    } else {
        0
    };
    // SAFETY: the pointers step through the rows of the block, which are valid and suit `R`.
    unsafe {
        for _ in 0..early {
            prefetch(dst.wrapping_offset(block.dst_stride * ROWS_AHEAD));
            R::copy(src, dst, block.row_bytes);
            src = src.wrapping_offset(block.src_stride);
            dst = dst.wrapping_offset(block.dst_stride);
        }
        for left in (0..block.rows - early).rev() {
            let next = dst.wrapping_offset(if left > 0 { block.dst_stride } else { 0 });
            R::copy_before(src, dst, block.row_bytes, next);
            src = src.wrapping_offset(block.src_stride);
            dst = dst.wrapping_offset(block.dst_stride);
        }
    }
}

impl Rows for Plan {
    fn row_bytes(&self) -> usize {
        self.row_bytes()
    }

    #[cfg(target_arch = "x86_64")]
    fn exceeds_cache(&self) -> bool {
        self.bytes() >= 64 << 10
    }

    #[inline(always)]
    unsafe fn copy_rows<R: Row>(&self, src: *const u8, dst: *mut u8) {
        if self.prefetches_blocks() {
            return self.for_each_block_and_next(
                #[inline(always)]
                // SAFETY: a block is made of rows of the plan, which are valid and suit `R`.
                |block, next| unsafe { copy_block_before::<R>(block, next, src, dst) },
            );
        }
        self.for_each_block(
            #[inline(always)]
            // SAFETY: a block is made of rows of the plan, which are valid and suit `R`.
            |block| unsafe { copy_block::<R>(block, src, dst) },
        );
    }
}

impl Rows for Tiles<'_> {
    fn row_bytes(&self) -> usize {
        self.plan.row_bytes()
    }

    #[inline(always)]
    unsafe fn copy_rows<R: Row>(&self, src: *const u8, dst: *mut u8) {
        self.for_each_block(
            #[inline(always)]
            // SAFETY: the tiles are the plan's rows in another order, which are valid and suit `R`.
            move |block| unsafe { copy_block::<R>(block, src, dst) },
        );
    }
}

/// A range of the packed stream of a plan. Its first and last row may be cut short.
pub(super) struct PlanRange<'a>(pub(super) &'a Plan, pub(super) Range<usize>);

impl Rows for PlanRange<'_> {
    fn row_bytes(&self) -> usize {
        self.0.row_bytes()
    }

    #[inline(always)]
    unsafe fn copy_rows<R: Row>(&self, src: *const u8, dst: *mut u8) {
        let whole_row = self.row_bytes();
        for block in self.0.walk(self.1.clone()) {
            // SAFETY: the walk yields only bytes in the range, which are valid, and `R` gets whole rows.
            unsafe {
                if block.row_bytes == whole_row {
                    copy_block::<R>(block, src, dst);
                } else {
                    let from = src.wrapping_offset(block.src_offset);
                    copy_cut_row(from, dst.wrapping_offset(block.dst_offset), block.row_bytes);
                }
            }
        }
    }
}

/// Keeps the many cases of [`copy_bytes`] out of every specialized loop.
#[cold]
#[inline(never)]
unsafe fn copy_cut_row(src: *const u8, dst: *mut u8, len: usize) {
    // SAFETY: the bytes are part of a valid row.
    unsafe { copy_bytes(src, dst, len) }
}

impl Rows for Vector<'_> {
    fn row_bytes(&self) -> usize {
        self.piece_bytes()
    }

    #[inline(always)]
    unsafe fn copy_rows<R: Row>(&self, src: *const u8, dst: *mut u8) {
        let len = self.piece_bytes();
        self.for_each_piece(
            #[inline(always)]
            // SAFETY: these are the offsets of a piece, which is valid and suits `R`.
            |from, to| unsafe { R::copy(src.wrapping_add(from), dst.wrapping_add(to), len) },
        );
    }
}
