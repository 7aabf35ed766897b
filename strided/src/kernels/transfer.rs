//! The loops over the rows of a transfer, and the choice of one row copier for all of them.

use std::marker::PhantomData;
use std::ops::Range;

use super::row::{B1, B2, B4, B8, B16, B32, B64, B128, B256};
use super::row::{Ends, Exact, Memmove, Row, copy_bytes};
use crate::isa::{Isa, Kernel};
use crate::{Block, Plan, Vector};

/// Rows of one length.
pub(super) trait Transfer {
    fn row_bytes(&self) -> usize;

    /// # Safety
    /// `R` handles `row_bytes()`, and every row is readable from `src` and writable from `dst`.
    unsafe fn copy_rows<R: Row>(&self, src: *const u8, dst: *mut u8);
}

/// # Safety
/// Every row is readable from `src` and writable from `dst`.
#[inline]
pub(super) unsafe fn run<T: Transfer>(isa: Isa, transfer: &T, src: *const u8, dst: *mut u8) {
    macro_rules! rows {
        ($isa:expr, $row:ty) => {
            $isa.run(CopyRows::<T, $row> {
                transfer,
                src,
                dst,
                row: PhantomData,
            })
        };
    }
    // SAFETY: each arm gets only lengths that it handles; the rest is the caller's contract.
    unsafe {
        match transfer.row_bytes() {
            0 => {}
            1 => rows!(Isa::Portable, Exact<B1>),
            2 => rows!(Isa::Portable, Exact<B2>),
            3 => rows!(Isa::Portable, Ends<B2>),
            4 => rows!(Isa::Portable, Exact<B4>),
            5..8 => rows!(Isa::Portable, Ends<B4>),
            8 => rows!(Isa::Portable, Exact<B8>),
            9..16 => rows!(Isa::Portable, Ends<B8>),
            16 => rows!(Isa::Portable, Exact<B16>),
            17..32 => rows!(Isa::Portable, Ends<B16>),
            32 => rows!(isa, Exact<B32>),
            33..64 => rows!(isa, Ends<B32>),
            64 => rows!(isa, Exact<B64>),
            65..128 => rows!(isa, Ends<B64>),
            128 => rows!(isa, Exact<B128>),
            129..=192 => rows!(isa, Ends<B128, B64>),
            193..=224 => rows!(isa, Ends<(B128, B64), B32>),
            225..256 => rows!(isa, Ends<(B128, B64), B64>),
            256 => rows!(isa, Exact<B256>),
            // Only AVX-512 has the registers to hold longer rows.
            #[cfg(target_arch = "x86_64")]
            len @ 257..=512 if isa == Isa::Avx512 => match len {
                ..=320 => rows!(Isa::Avx512, Ends<B256, B64>),
                321..=384 => rows!(Isa::Avx512, Ends<B256, B128>),
                _ => rows!(Isa::Avx512, Ends<B256>),
            },
            _ => rows!(Isa::Portable, Memmove),
        }
    }
}

/// The arguments of [`Transfer::copy_rows`], with its contract.
struct CopyRows<'a, T, R> {
    transfer: &'a T,
    src: *const u8,
    dst: *mut u8,
    row: PhantomData<R>,
}

impl<T: Transfer, R: Row> Kernel for CopyRows<'_, T, R> {
    type Output = ();

    #[inline(always)]
    unsafe fn run(self) {
        // SAFETY: the caller's contract.
        unsafe { self.transfer.copy_rows::<R>(self.src, self.dst) }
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

#[inline(always)]
pub(super) unsafe fn copy_block<R: Row>(block: Block, src: *const u8, dst: *mut u8) {
    let mut src = src.wrapping_offset(block.src_offset);
    let mut dst = dst.wrapping_offset(block.dst_offset);
    // Lines past the block are left alone: they may never be written, or be in use by a peer.
    let early = if R::PREFETCH {
        block.rows.saturating_sub(ROWS_AHEAD as usize)
    } else {
        0
    };
    // SAFETY: the caller vouches for every row of the block.
    unsafe {
        for _ in 0..early {
            prefetch(dst.wrapping_offset(block.dst_stride * ROWS_AHEAD));
            R::copy(src, dst, block.row_bytes);
            src = src.wrapping_offset(block.src_stride);
            dst = dst.wrapping_offset(block.dst_stride);
        }
        for _ in early..block.rows {
            R::copy(src, dst, block.row_bytes);
            src = src.wrapping_offset(block.src_stride);
            dst = dst.wrapping_offset(block.dst_stride);
        }
    }
}

impl Transfer for Plan {
    fn row_bytes(&self) -> usize {
        self.row_bytes()
    }

    #[inline(always)]
    unsafe fn copy_rows<R: Row>(&self, src: *const u8, dst: *mut u8) {
        self.for_each_block(
            #[inline(always)]
            // SAFETY: the caller's contract.
            |block| unsafe { copy_block::<R>(block, src, dst) },
        );
    }
}

/// A range of the packed stream of a plan. Its first and last row may be cut short.
pub(super) struct Part<'a>(pub(super) &'a Plan, pub(super) Range<usize>);

impl Transfer for Part<'_> {
    fn row_bytes(&self) -> usize {
        self.0.row_bytes()
    }

    #[inline(always)]
    unsafe fn copy_rows<R: Row>(&self, src: *const u8, dst: *mut u8) {
        let whole_row = self.row_bytes();
        for block in self.0.walk(self.1.clone()) {
            // SAFETY: the caller's contract; `R` gets only whole rows.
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
    // SAFETY: the caller's contract.
    unsafe { copy_bytes(src, dst, len) }
}

impl Transfer for Vector<'_> {
    fn row_bytes(&self) -> usize {
        self.piece_bytes()
    }

    #[inline(always)]
    unsafe fn copy_rows<R: Row>(&self, src: *const u8, dst: *mut u8) {
        let len = self.piece_bytes();
        self.for_each_piece(
            #[inline(always)]
            // SAFETY: the caller's contract.
            |from, to| unsafe { R::copy(src.wrapping_add(from), dst.wrapping_add(to), len) },
        );
    }
}
