//! Runs a rule over rows, blocks and vectors. Everything here is inlined into the entry points
//! of `version`, and takes on their instruction set.
//!
//! Each function requires that the bytes it is told to visit are valid and are whole elements,
//! and that the CPU has F16C if that parameter is set.

use farspan_strided::{Block, Vector};

use crate::rule::{LINE, Operands, Rule, Scale};

#[inline(always)]
pub(crate) unsafe fn row<R: Rule, const F16C: bool>(rule: R, mut at: Operands, bytes: usize) {
    // SAFETY: the lines and the rest add up to `bytes`.
    unsafe {
        for _ in 0..bytes / LINE {
            rule.step::<F16C, LINE>(at);
            at = at.skip(LINE);
        }
        part_of_line::<R, F16C>(rule, at, bytes % LINE);
    }
}

/// Covers less than a line with one step for each bit of `bytes`.
#[inline(always)]
unsafe fn part_of_line<R: Rule, const F16C: bool>(rule: R, at: Operands, bytes: usize) {
    macro_rules! steps {
        ($($width:literal)*) => {$(
            if const { $width >= size_of::<R::Item>() } && bytes & $width != 0 {
                // SAFETY: the wider steps took the higher bits of `bytes`.
                unsafe { rule.step::<F16C, $width>(at.skip(bytes & !(2 * $width - 1))) };
            }
        )*};
    }
    if bytes != 0 {
        steps!(32 16 8 4 2 1);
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
        ($at:ident => $body:expr) => {
            for _ in 0..rows {
                let $at = Operands::update(src, dst);
                // SAFETY: the body covers `row_bytes` bytes of one of the block's rows.
                unsafe { $body };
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
        64 => each_row!(at => rule.step::<F16C, 64>(at)),
        128 => each_row!(at => {
            rule.step::<F16C, 64>(at);
            rule.step::<F16C, 64>(at.skip(64));
        }),
        _ => each_row!(at => row::<R, F16C>(rule, at, row_bytes)),
    }
}

/// Updates a vector whose pieces are single elements, which no instruction set makes faster.
pub(crate) unsafe fn scatter<R: Rule>(scale: Scale, vector: &Vector, src: *const u8, dst: *mut u8) {
    let rule = R::new(scale);
    vector.for_each_piece(move |src_offset, dst_offset| {
        let src = src.wrapping_add(src_offset).cast::<R::Item>();
        let dst = dst.wrapping_add(dst_offset).cast::<R::Item>();
        // SAFETY: each piece is one valid element.
        unsafe { dst.write_unaligned(rule.one(dst.read_unaligned(), src.read_unaligned())) };
    });
}
