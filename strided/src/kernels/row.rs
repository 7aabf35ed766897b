//! Ways to copy one row. Each behaves like `memmove`.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::prefetch;
use crate::cpu::{InstructionSet, Kernel};

/// Bytes that fit in registers, so that all are read before any is written.
pub(super) trait Chunk: Copy {
    /// # Safety
    /// `size_of::<Self>()` bytes at `src` are readable.
    unsafe fn load(src: *const u8) -> Self;

    /// # Safety
    /// `size_of::<Self>()` bytes at `dst` are writable.
    unsafe fn store(self, dst: *mut u8);
}

/// One register. It may hold padding, which is why it may be uninitialized.
impl<T: Copy> Chunk for MaybeUninit<T> {
    #[inline(always)]
    unsafe fn load(src: *const u8) -> Self {
        // SAFETY: the chunk's bytes are readable, and any bytes are a `MaybeUninit`.
        unsafe { src.cast::<Self>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store(self, dst: *mut u8) {
        // SAFETY: the chunk's bytes are writable.
        unsafe { dst.cast::<Self>().write_unaligned(self) }
    }
}

/// Two chunks side by side, which must leave no padding. An array would be copied through the stack.
impl<A: Chunk, B: Chunk> Chunk for (A, B) {
    #[inline(always)]
    unsafe fn load(src: *const u8) -> Self {
        // SAFETY: both halves are within the pair's bytes, which are valid.
        unsafe { (A::load(src), B::load(src.add(size_of::<A>()))) }
    }

    #[inline(always)]
    unsafe fn store(self, dst: *mut u8) {
        // SAFETY: both halves are within the pair's bytes, which are valid.
        unsafe {
            self.0.store(dst);
            self.1.store(dst.add(size_of::<A>()));
        }
    }
}

pub(super) type B1 = MaybeUninit<u8>;
pub(super) type B2 = MaybeUninit<u16>;
pub(super) type B4 = MaybeUninit<u32>;
pub(super) type B8 = MaybeUninit<u64>;
// The compiler splits these into the widest registers that the enclosing function may use.
cfg_select! {
    target_arch = "x86_64" => {
        pub(super) type B16 = MaybeUninit<std::arch::x86_64::__m128i>;
        pub(super) type B32 = MaybeUninit<std::arch::x86_64::__m256i>;
        pub(super) type B64 = MaybeUninit<std::arch::x86_64::__m512i>;
    }
    target_arch = "aarch64" => {
        pub(super) type B16 = MaybeUninit<std::arch::aarch64::uint8x16_t>;
        pub(super) type B32 = (B16, B16);
        pub(super) type B64 = (B32, B32);
    }
    _ => {
        pub(super) type B16 = (B8, B8);
        pub(super) type B32 = (B16, B16);
        pub(super) type B64 = (B32, B32);
    }
}
pub(super) type B128 = (B64, B64);
pub(super) type B256 = (B128, B128);

/// A way to copy rows of certain lengths.
pub(super) trait Row {
    /// Whether to prefetch the destination, which measures better for rows of one cache line.
    const PREFETCH: bool = false;

    /// # Safety
    /// `len` is one of those lengths, and that many bytes are readable at `src` and writable at
    /// `dst`.
    unsafe fn copy(src: *const u8, dst: *mut u8, len: usize);

    /// As `copy`, where the destination of the next row is known.
    ///
    /// # Safety
    /// The same.
    #[inline(always)]
    unsafe fn copy_before(src: *const u8, dst: *mut u8, len: usize, _next: *const u8) {
        // SAFETY: the contract is that of `copy`.
        unsafe { Self::copy(src, dst, len) }
    }
}

/// Rows exactly as long as `C`.
pub(super) struct Exact<C>(PhantomData<C>);

impl<C: Chunk> Row for Exact<C> {
    const PREFETCH: bool = size_of::<C>() == 64;

    #[inline(always)]
    unsafe fn copy(src: *const u8, dst: *mut u8, _len: usize) {
        // SAFETY: the row is one chunk.
        unsafe { C::load(src).store(dst) }
    }
}

/// Rows copied as a head and a tail, which may overlap but must each fit and leave no gap.
pub(super) struct Ends<Head, Tail = Head>(PhantomData<(Head, Tail)>);

impl<Head: Chunk, Tail: Chunk> Row for Ends<Head, Tail> {
    #[inline(always)]
    unsafe fn copy(src: *const u8, dst: *mut u8, len: usize) {
        let last = len - size_of::<Tail>();
        // SAFETY: each chunk fits in the row.
        unsafe {
            let (head, tail) = (Head::load(src), Tail::load(src.add(last)));
            head.store(dst);
            tail.store(dst.add(last));
        }
    }
}

/// Rows of any length, left to the C library where it is fast.
pub(super) struct Memmove;

impl Row for Memmove {
    #[inline(always)]
    unsafe fn copy(src: *const u8, dst: *mut u8, len: usize) {
        // SAFETY: `len` bytes are valid on both sides, and `LongRow` gets only what suits it.
        unsafe {
            if LongRow::suits(src, dst, len) {
                LongRow::copy(src, dst, len);
            } else {
                std::ptr::copy(src, dst, len);
            }
        }
    }
}

/// Rows of 513 to 2048 bytes. Each prefetches the next one's destination, which the CPU does too late.
#[cfg(target_arch = "x86_64")]
pub(super) struct MiddleRow;

#[cfg(target_arch = "x86_64")]
impl Row for MiddleRow {
    #[inline(always)]
    unsafe fn copy(src: *const u8, dst: *mut u8, len: usize) {
        // SAFETY: `len` bytes are valid on both sides.
        unsafe { std::ptr::copy(src, dst, len) }
    }

    #[inline(always)]
    unsafe fn copy_before(src: *const u8, dst: *mut u8, len: usize, next: *const u8) {
        // SAFETY: `len` bytes are valid on both sides, and that is more than a step.
        unsafe {
            match dst.addr().abs_diff(src.addr()) >= len {
                true => copy_in_steps::<B32, B128>(src, dst, len, Some(next)),
                false => Self::copy(src, dst, len),
            }
        }
    }
}

/// Copies a row in steps whose stores are aligned for `Head`, and prefetches as much at `next`.
///
/// # Safety
/// `len` is a step at least, and that many bytes are valid on both sides, which do not overlap.
#[inline(always)]
unsafe fn copy_in_steps<Head: Chunk, Step: Chunk>(
    src: *const u8,
    dst: *mut u8,
    len: usize,
    next: Option<*const u8>,
) {
    let step = size_of::<Step>();
    // Stores that stay within cache lines are the fastest.
    let mut at = dst.addr().wrapping_neg() % size_of::<Head>();
    // SAFETY: every chunk is within the row, and the sides are apart, so chunks may overlap.
    unsafe {
        if at != 0 {
            Head::load(src).store(dst);
        }
        while at != len {
            at = at.min(len - step);
            if let Some(next) = next {
                (0..step / 64).for_each(|line| prefetch(next.wrapping_add(at + 64 * line)));
            }
            Step::load(src.add(at)).store(dst.add(at));
            at += step;
        }
    }
}

/// A copy by a loop of our own. glibc copies long rows with `rep movsb`, which on recent AMD
/// processors is over ten times slower if the destination lies 1 to 31 bytes further into its page
/// than the source. That is so for every copy from the start of a window into a large `malloc`.
struct LongRow;

impl LongRow {
    #[inline(always)]
    fn suits(src: *const u8, dst: *mut u8, len: usize) -> bool {
        cfg!(target_arch = "x86_64")
            && len > 2048
            && (1..32).contains(&(dst.addr().wrapping_sub(src.addr()) % 4096))
            && dst.addr().abs_diff(src.addr()) >= len
    }

    #[inline(never)]
    unsafe fn copy(src: *const u8, dst: *mut u8, len: usize) {
        // SAFETY: the CPU has its best set, and the row is valid and suits this kernel.
        unsafe { InstructionSet::best().compile::<Self>()((), src, dst, len) }
    }
}

impl Kernel for LongRow {
    type First = ();
    type Last = usize;
    type Output = ();

    /// # Safety
    /// `len` bytes are valid on both sides, and the row [`suits`](Self::suits).
    #[inline(always)]
    unsafe fn run<const F16C: bool>((): (), src: *const u8, dst: *mut u8, len: usize) {
        // SAFETY: a row that suits is longer than a step, and its sides are apart.
        unsafe { copy_in_steps::<B64, B256>(src, dst, len, None) }
    }
}

/// Copies one integer. Where aligned it is volatile, so that the compiler neither splits it nor
/// lifts it out of a loop that polls.
#[inline(always)]
unsafe fn copy_word<W: Chunk>(src: *const u8, dst: *mut u8) {
    // SAFETY: one `W` is valid on each side, and alignment is checked.
    unsafe {
        if (src.addr() | dst.addr()).is_multiple_of(size_of::<W>()) {
            dst.cast::<W>()
                .write_volatile(src.cast::<W>().read_volatile());
        } else {
            W::load(src).store(dst);
        }
    }
}

/// Copies `len` bytes like `memmove`, up to 64 of them without a call.
///
/// A naturally aligned copy of 1, 2, 4 or 8 bytes is one load and one store.
///
/// # Safety
/// `len` bytes must be readable at `src` and writable at `dst`. If `len` is 0, any pointers do.
#[inline(always)]
pub unsafe fn copy_bytes(src: *const u8, dst: *mut u8, len: usize) {
    // SAFETY: each arm gets only lengths that it handles.
    unsafe {
        if len == 8 {
            copy_word::<B8>(src, dst);
        } else if len > 64 {
            Memmove::copy(src, dst, len);
        } else if len > 32 {
            Ends::<B32>::copy(src, dst, len);
        } else if len > 16 {
            Ends::<B16>::copy(src, dst, len);
        } else if len > 8 {
            Ends::<B8>::copy(src, dst, len);
        } else {
            match len {
                0 => {}
                1 => copy_word::<B1>(src, dst),
                2 => copy_word::<B2>(src, dst),
                3 => Ends::<B2>::copy(src, dst, len),
                4 => copy_word::<B4>(src, dst),
                _ => Ends::<B4>::copy(src, dst, len),
            }
        }
    }
}
