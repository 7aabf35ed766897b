//! The copy kernels. They take raw pointers because a peer may be writing the memory.

mod row;
#[cfg(test)]
mod tests;
mod tiles;
mod transfer;

use std::ops::Range;

pub use row::copy_bytes;
use tiles::Tiles;
use transfer::Part;
pub use transfer::prefetch;

use crate::isa::Isa;
use crate::{Plan, Vector};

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
    // SAFETY: the caller's contract.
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
    // SAFETY: the contract of `copy`.
    unsafe {
        match Tiles::new(plan, src, dst) {
            Some(tiles) => transfer::run(Isa::Portable, &tiles, src, dst),
            None => transfer::run(Isa::best(), plan, src, dst),
        }
    }
}

/// Copies the pieces of `vector` in order, each like a row of [`copy`].
///
/// # Safety
/// Every piece must be readable at its offset from `src`, and writable at its offset from `dst`.
pub unsafe fn copy_vector(vector: &Vector<'_>, src: *const u8, dst: *mut u8) {
    // SAFETY: the caller's contract.
    unsafe { transfer::run(Isa::best(), vector, src, dst) }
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
    // SAFETY: the caller vouches for the rows in `range`.
    unsafe {
        if range == (0..plan.bytes()) {
            copy(plan, src, dst);
        } else {
            transfer::run(Isa::best(), &Part(plan, range), src, dst);
        }
    }
}
