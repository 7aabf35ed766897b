//! The kernels: they run a rule over rows, blocks and vectors. The helpers are inlined into them,
//! and take on their instruction set.
//!
//! Each function requires that the bytes it is told to visit are valid and are whole elements,
//! and that the CPU has F16C if that parameter is set.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::atomic::{Ordering, compiler_fence};

use farspan_strided::cpu::Kernel;
use farspan_strided::{Block, Level, Vector, prefetch, prefetch_row};

use crate::rule::{Rule, Scale};

/// Updates a row of so many bytes.
pub(crate) struct UpdateRow<R>(PhantomData<R>);

impl<R: Rule> Kernel for UpdateRow<R> {
    type First = Scale;
    type Last = usize;
    type Output = ();

    #[inline(always)]
    unsafe fn run<const F16C: bool>(scale: Scale, src: *const u8, dst: *mut u8, bytes: usize) {
        let (rule, at) = (R::new(scale), Operands::update(src, dst));
        // SAFETY: both ways cover `bytes` bytes, which are valid.
        unsafe {
            // One element is the commonest small update.
            if bytes == size_of::<R::Item>() {
                return element(rule, at);
            }
            row::<R, F16C>(rule, at, bytes);
        }
    }
}

/// A block, and the level that repeats it.
pub(crate) struct Blocks {
    pub(crate) first: Block,
    pub(crate) level: Level,
    /// So many of the first ones prefetch the next.
    pub(crate) prefetching: usize,
}

/// Updates the rows of [`Blocks`]. A kernel's type cannot hold the lifetime of a reference to them.
pub(crate) struct UpdateBlock<R>(PhantomData<R>);

impl<R: Rule> Kernel for UpdateBlock<R> {
    type First = Scale;
    type Last = *const Blocks;
    type Output = ();

    #[inline(always)]
    unsafe fn run<const F16C: bool>(
        scale: Scale,
        src: *const u8,
        dst: *mut u8,
        blocks: *const Blocks,
    ) {
        // SAFETY: `blocks` comes from a reference.
        let Blocks {
            first,
            level,
            prefetching,
        } = unsafe { blocks.read() };
        let (rule, mut src, mut dst) = (R::new(scale), src, dst);
        for index in 0..level.count {
            // SAFETY: the rows of each block are valid.
            unsafe {
                match index < prefetching {
                    true => block_before::<R, F16C>(rule, &first, &level, src, dst),
                    false => block::<R, F16C>(rule, &first, src, dst),
                }
            }
            src = src.wrapping_offset(level.src_stride);
            dst = dst.wrapping_offset(level.dst_stride);
        }
    }
}

/// Sets so many bytes of `out` to `left op right`.
pub(crate) struct CombineRow<R>(PhantomData<R>);

impl<R: Rule> Kernel for CombineRow<R> {
    type First = *const u8;
    type Last = usize;
    type Output = ();

    #[inline(always)]
    unsafe fn run<const F16C: bool>(left: *const u8, right: *const u8, out: *mut u8, bytes: usize) {
        // SAFETY: all three operands are valid for `bytes` bytes.
        unsafe {
            row::<R, F16C>(
                R::new(Scale::default()),
                Operands { left, right, out },
                bytes,
            )
        }
    }
}

/// The most bytes in one [`step`]: a cache line, and an AVX-512 register.
const LINE: usize = 64;

/// Where a kernel reads and writes.
#[derive(Clone, Copy)]
struct Operands {
    left: *const u8,
    right: *const u8,
    out: *mut u8,
}

impl Operands {
    #[inline(always)]
    fn update(src: *const u8, dst: *mut u8) -> Self {
        Self {
            left: dst,
            right: src,
            out: dst,
        }
    }

    #[inline(always)]
    fn skip(self, bytes: usize) -> Self {
        Self {
            left: self.left.wrapping_add(bytes),
            right: self.right.wrapping_add(bytes),
            out: self.out.wrapping_add(bytes),
        }
    }
}

#[inline(always)]
unsafe fn step_by_elements<R: Rule, const BYTES: usize>(rule: R, at: Operands) {
    let count = BYTES / size_of::<R::Item>();
    let mut line = MaybeUninit::<[u64; LINE / 8]>::uninit();
    let results = line.as_mut_ptr().cast::<R::Item>();
    let mut index = 0;
    // SAFETY: `count` elements fit in the operands and in `line`, which is aligned for any of
    // them; the copy reads only those written.
    unsafe {
        while index < count {
            let left = at.left.cast::<R::Item>().add(index).read_unaligned();
            let right = at.right.cast::<R::Item>().add(index).read_unaligned();
            results.add(index).write(rule.one(left, right));
            index += 1;
        }
        at.out
            .copy_from_nonoverlapping(results.cast(), count * size_of::<R::Item>());
    }
}

/// Combines `BYTES` bytes, at most a [`LINE`]. It reads all before it writes any, so the compiler can
/// use vectors without knowing whether `out` is also an input.
#[inline(always)]
unsafe fn step<R: Rule, const F16C: bool, const BYTES: usize>(rule: R, at: Operands) {
    #[cfg(target_arch = "x86_64")]
    if F16C && let Some(rule) = rule.on_widened_f16() {
        // SAFETY: the CPU has F16C, and the operands hold `BYTES` bytes of `f16`.
        return unsafe { step_with_f16c::<BYTES>(rule, at) };
    }
    // SAFETY: the operands hold `BYTES` bytes.
    unsafe { step_by_elements::<R, BYTES>(rule, at) }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn step_with_f16c<const BYTES: usize>(rule: impl Rule<Item = f32>, at: Operands) {
    use std::arch::x86_64::{
        _MM_FROUND_TO_NEAREST_INT, _mm_setzero_si128, _mm256_cvtph_ps, _mm256_cvtps_ph,
    };
    let group = BYTES.min(16);
    for index in 0..BYTES / group {
        let at = at.skip(index * group);
        // SAFETY: the CPU has F16C, and `group` bytes fit in the operands and in a register.
        unsafe {
            let (mut left, mut right) = (_mm_setzero_si128(), _mm_setzero_si128());
            at.left
                .copy_to_nonoverlapping((&raw mut left).cast(), group);
            at.right
                .copy_to_nonoverlapping((&raw mut right).cast(), group);
            let mut wide: [f32; 8] = bytemuck::cast(_mm256_cvtph_ps(left));
            let right: [f32; 8] = bytemuck::cast(_mm256_cvtph_ps(right));
            for lane in 0..8 {
                wide[lane] = rule.one(wide[lane], right[lane]);
            }
            let out = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bytemuck::cast(wide));
            at.out
                .copy_from_nonoverlapping((&raw const out).cast(), group);
        }
    }
}

/// Emits nothing, but stops the compiler from vectorizing the loop around it. Each step is a
/// vector already; vectorizing across steps takes gathers, and runs 10 to 30 times slower.
#[inline(always)]
fn keep_steps_apart() {
    compiler_fence(Ordering::Release);
}

/// How many rows ahead a block fetches its destination. Across gaps the CPU does so too late.
const ROWS_AHEAD: usize = 8;

#[inline(always)]
unsafe fn row<R: Rule, const F16C: bool>(rule: R, mut at: Operands, bytes: usize) {
    // SAFETY: the lines and the rest add up to `bytes`.
    unsafe {
        for _ in 0..bytes / (2 * LINE) {
            step::<R, F16C, LINE>(rule, at);
            step::<R, F16C, LINE>(rule, at.skip(LINE));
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
                unsafe { step::<R, F16C, $width>(rule, at.skip(bytes & !(2 * $width - 1))) };
            }
        )*};
    }
    if bytes != 0 {
        steps!(64 32 16 8 4 2 1);
    }
}

#[inline(always)]
unsafe fn block<R: Rule, const F16C: bool>(rule: R, block: &Block, src: *const u8, dst: *mut u8) {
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
        ($at:ident => $body:expr, prefetching $lines:literal) => {{
            let early = rows.saturating_sub(ROWS_AHEAD);
            each_row!(early, $at => {
                let ahead = dst.wrapping_offset(ROWS_AHEAD as isize * dst_stride);
                (0..$lines).for_each(|line| prefetch(ahead.wrapping_add(line * LINE)));
                $body
            });
            each_row!(rows - early, $at => $body)
        }};
        ($at:ident => $body:expr) => { each_row!(rows, $at => $body) };
        ($rows:expr, $at:ident => $body:expr) => {
            for _ in 0..$rows {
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
        4 if const { size_of::<R::Item>() == 4 } => each_row!(at => step::<R, F16C, 4>(rule, at)),
        8 if const { size_of::<R::Item>() <= 8 } => each_row!(at => step::<R, F16C, 8>(rule, at)),
        16 => each_row!(at => step::<R, F16C, 16>(rule, at)),
        32 => each_row!(at => step::<R, F16C, 32>(rule, at)),
        64 => each_row!(at => step::<R, F16C, 64>(rule, at), prefetching 1),
        128 => each_row!(at => {
            step::<R, F16C, 64>(rule, at);
            step::<R, F16C, 64>(rule, at.skip(64));
        }, prefetching 2),
        _ => each_row!(at => row::<R, F16C>(rule, at, row_bytes)),
    }
}

/// As [`block`], while it prefetches the rows of the next block in `level`.
#[inline(always)]
unsafe fn block_before<R: Rule, const F16C: bool>(
    rule: R,
    block: &Block,
    level: &Level,
    src: *const u8,
    dst: *mut u8,
) {
    let mut src = src.wrapping_offset(block.src_offset);
    let mut dst = dst.wrapping_offset(block.dst_offset);
    for _ in 0..block.rows {
        let next = dst.wrapping_offset(level.dst_stride);
        prefetch_row(src.wrapping_offset(level.src_stride), next, block.row_bytes);
        // SAFETY: these are `row_bytes` bytes of one of the block's rows.
        unsafe { row::<R, F16C>(rule, Operands::update(src, dst), block.row_bytes) };
        keep_steps_apart();
        src = src.wrapping_offset(block.src_stride);
        dst = dst.wrapping_offset(block.dst_stride);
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
