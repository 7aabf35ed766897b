//! Runs a rule over rows, blocks and vectors. Everything here is inlined into the entry points
//! of `version`, and takes on their instruction set.
//!
//! Each function requires that the bytes it is told to visit are valid and are whole elements,
//! and that the CPU has F16C if that parameter is set.

use std::sync::atomic::{Ordering, compiler_fence};

use farspan_strided::{Block, Vector, prefetch};

use crate::rule::{LINE, Operands, Rule, Scale};

/// Emits nothing, but stops the compiler from vectorizing the loop around it. Each step is a
/// vector already; vectorizing across steps takes gathers, and runs 10 to 30 times slower.
#[inline(always)]
fn keep_steps_apart() {
    compiler_fence(Ordering::Release);
}

/// How many rows ahead a block fetches its destination. Across gaps the CPU does so too late.
const ROWS_AHEAD: usize = 8;

#[inline(always)]
pub(crate) unsafe fn row<R: Rule, const F16C: bool>(rule: R, mut at: Operands, bytes: usize) {
    // SAFETY: the lines and the rest add up to `bytes`.
    unsafe {
        for _ in 0..bytes / (2 * LINE) {
            rule.step::<F16C, LINE>(at);
            rule.step::<F16C, LINE>(at.skip(LINE));
            keep_steps_apart();
            at = at.skip(2 * LINE);
        }
        rest::<R, F16C>(rule, at, bytes % (2 * LINE));
    }
}

/// Covers less than two lines with one step for each bit of `bytes`.
#[inline(always)]
unsafe fn rest<R: Rule, const F16C: bool>(rule: R, at: Operands, bytes: usize) {
    macro_rules! steps {
        ($($width:literal)*) => {$(
            if const { $width >= size_of::<R::Item>() } && bytes & $width != 0 {
                // SAFETY: the wider steps took the higher bits of `bytes`.
                unsafe { rule.step::<F16C, $width>(at.skip(bytes & !(2 * $width - 1))) };
            }
        )*};
    }
    if bytes != 0 {
        steps!(64 32 16 8 4 2 1);
    }
}

#[inline(always)]
pub(crate) unsafe fn block<R: Rule, const F16C: bool>(
    rule: R,
    block: &Block,
    src: *const u8,
    dst: *mut u8,
) {
    let Block {
        row_bytes,
        rows,
        src_stride,
        dst_stride,
        ..
    } = *block;
    let mut src = src.wrapping_offset(block.src_offset);
    let mut dst = dst.wrapping_offset(block.dst_offset);
    macro_rules! each_row {
        ($at:ident => $body:expr $(, prefetching $($line:literal)+)?) => {
            for _row in 0..rows {
                $(if _row + ROWS_AHEAD < rows {
                    let ahead = dst.wrapping_offset(ROWS_AHEAD as isize * dst_stride);
                    $(prefetch(ahead.wrapping_add($line * LINE));)+
                })?
                let $at = Operands::update(src, dst);
                // SAFETY: the body covers `row_bytes` bytes of one of the block's rows.
                unsafe { $body };
                keep_steps_apart();
                src = src.wrapping_offset(src_stride);
                dst = dst.wrapping_offset(dst_stride);
            }
        };
    }
    match row_bytes {
        4 if const { size_of::<R::Item>() == 4 } => each_row!(at => rule.step::<F16C, 4>(at)),
        8 if const { size_of::<R::Item>() <= 8 } => each_row!(at => rule.step::<F16C, 8>(at)),
        16 => each_row!(at => rule.step::<F16C, 16>(at)),
        32 => each_row!(at => rule.step::<F16C, 32>(at)),
        64 => each_row!(at => rule.step::<F16C, 64>(at), prefetching 0),
        128 => each_row!(at => {
            rule.step::<F16C, 64>(at);
            rule.step::<F16C, 64>(at.skip(64));
        }, prefetching 0 1),
        _ => each_row!(at => row::<R, F16C>(rule, at, row_bytes)),
    }
}

/// Like [`row`], with the shortest way for the commonest small update.
#[inline(always)]
pub(crate) unsafe fn row_or_element<R: Rule, const F16C: bool>(
    rule: R,
    at: Operands,
    bytes: usize,
) {
    // SAFETY: both ways cover `bytes` bytes.
    unsafe {
        if bytes == size_of::<R::Item>() {
            return element(rule, at);
        }
        row::<R, F16C>(rule, at, bytes);
    }
}

#[inline(always)]
unsafe fn element<R: Rule>(rule: R, at: Operands) {
    // SAFETY: the operands hold one element.
    unsafe {
        let left = at.left.cast::<R::Item>().read_unaligned();
        let right = at.right.cast::<R::Item>().read_unaligned();
        at.out
            .cast::<R::Item>()
            .write_unaligned(rule.one(left, right));
    }
}

/// Updates a vector whose pieces are single elements, which no instruction set makes faster.
pub(crate) unsafe fn scatter<R: Rule>(scale: Scale, vector: &Vector, src: *const u8, dst: *mut u8) {
    let rule = R::new(scale);
    vector.for_each_piece(move |src_offset, dst_offset| {
        let at = Operands::update(src.wrapping_add(src_offset), dst.wrapping_add(dst_offset));
        // SAFETY: each piece is one valid element.
        unsafe { element(rule, at) };
    });
}
