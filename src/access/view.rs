//! Bounds-checked views of window memory, on which collectives, forests and locks are safe code.
//!
//! Other processes may write such memory at any time, so no Rust reference is ever made to it,
//! except to an atomic word. A view is only copied from and to, as by a get or a put.

use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::Acquire};

use bytemuck::Pod;
use farspan_accumulate::{ElementType, Integer, Op, Reduction};
use farspan_strided::copy_bytes;

use super::{Window, assert_storable};
use crate::route::Target;

/// Bytes that are readable for `'a`: part of a window on this node, or a slice.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bytes<'a, const WRITABLE: bool = false> {
    start: *mut u8,
    len: usize,
    borrow: PhantomData<&'a ()>,
}

/// Bytes that are also writable. Like a `&[Cell<u8>]`, it can be copied and may overlap others.
pub(crate) type BytesMut<'a> = Bytes<'a, true>;

impl<'a> From<&'a [u8]> for Bytes<'a> {
    #[inline(always)]
    fn from(slice: &'a [u8]) -> Self {
        Self::new(slice.as_ptr().cast_mut(), slice.len())
    }
}

impl<'a> From<&'a mut [u8]> for BytesMut<'a> {
    #[inline(always)]
    fn from(slice: &'a mut [u8]) -> Self {
        Self::new(slice.as_mut_ptr(), slice.len())
    }
}

impl<'a> From<&'a [AtomicU64]> for BytesMut<'a> {
    fn from(words: &'a [AtomicU64]) -> Self {
        Self::new(words.as_ptr().cast_mut().cast(), size_of_val(words))
    }
}

impl<'a> From<BytesMut<'a>> for Bytes<'a> {
    #[inline(always)]
    fn from(bytes: BytesMut<'a>) -> Self {
        Self::new(bytes.start, bytes.len)
    }
}

impl<'a, const WRITABLE: bool> Bytes<'a, WRITABLE> {
    #[inline(always)]
    fn new(start: *mut u8, len: usize) -> Self {
        let borrow = PhantomData;
        Self { start, len, borrow }
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *mut u8 {
        self.start
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// Panics if `range` is out of bounds, as indexing a slice does.
    #[inline(always)]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Self {
        let (start, end) = match (range.start_bound(), range.end_bound()) {
            (Bound::Included(&start), Bound::Excluded(&end)) => (start, end),
            (Bound::Included(&start), Bound::Unbounded) => (start, self.len),
            (Bound::Unbounded, Bound::Excluded(&end)) => (0, end),
            _ => unreachable!("ranges here exclude their ends"),
        };
        assert!(start <= end && end <= self.len);
        Self::new(self.start.wrapping_add(start), end - start)
    }

    /// The `len` bytes from `offset`.
    #[inline(always)]
    pub fn at(self, offset: usize, len: usize) -> Self {
        self.slice(offset..).slice(..len)
    }

    #[inline(always)]
    pub fn copy_to(self, to: &mut [u8]) {
        BytesMut::from(to).copy_from(Bytes::<false>::new(self.start, self.len));
    }

    pub fn append_to(self, all: &mut Vec<u8>) {
        let start = all.len();
        all.resize(start + self.len, 0);
        self.copy_to(&mut all[start..]);
    }

    /// A copy of the value at `offset`.
    #[inline(always)]
    pub fn read<T: Pod>(self, offset: usize) -> T {
        let value = self.at(offset, size_of::<T>()).start.cast::<T>();
        // SAFETY: `at` has checked the bounds, and any bits are a valid `T`.
        unsafe { value.read_unaligned() }
    }

    #[inline(always)]
    fn aligned<T>(self, offset: usize) -> *mut T {
        let word = self.at(offset, size_of::<T>()).start;
        assert!(word.addr().is_multiple_of(size_of::<T>()));
        word.cast()
    }

    /// Loads the integer at `offset` atomically, with acquire ordering.
    #[inline(always)]
    pub fn load<T: Integer>(self, offset: usize) -> T {
        let word = self.aligned::<T>(offset);
        // SAFETY: `aligned` has checked the bounds and the alignment, and the atomic has T's size.
        unsafe {
            match size_of::<T>() {
                1 => bytemuck::cast(AtomicU8::from_ptr(word.cast()).load(Acquire)),
                2 => bytemuck::cast(AtomicU16::from_ptr(word.cast()).load(Acquire)),
                4 => bytemuck::cast(AtomicU32::from_ptr(word.cast()).load(Acquire)),
                _ => bytemuck::cast(AtomicU64::from_ptr(word.cast()).load(Acquire)),
            }
        }
    }
}

impl Bytes<'_> {
    /// # Safety
    /// `values` are readable for as long as the view lives.
    #[inline(always)]
    pub unsafe fn from_raw<T>(values: *const [T]) -> Self {
        Self::new(values.cast_mut().cast(), values.len() * size_of::<T>())
    }
}

impl<'a> BytesMut<'a> {
    /// All of `part`, if it is on this node.
    #[inline(always)]
    pub fn of(part: Target<'a>) -> Option<Self> {
        Some(Self::new(part.mapped()?, part.bytes()))
    }

    /// Panics unless `from` is equally long.
    #[inline(always)]
    pub fn copy_from<'b>(self, from: impl Into<Bytes<'b>>) {
        let from = from.into();
        assert_eq!(self.len, from.len);
        // SAFETY: both views are valid for this length, and `copy_bytes` allows them to overlap.
        unsafe { copy_bytes(from.start, self.start, self.len) }
    }

    #[inline(always)]
    pub fn write<T: Pod>(self, offset: usize, value: T) {
        let place = self.at(offset, size_of::<T>()).start.cast::<T>();
        // SAFETY: `at` has checked the bounds, and the view is writable.
        unsafe { place.write_unaligned(value) }
    }

    #[inline(always)]
    pub fn atomic_u64(self, offset: usize) -> &'a AtomicU64 {
        // SAFETY: `aligned` has checked the bounds and the alignment, and the view is writable.
        unsafe { AtomicU64::from_ptr(self.aligned(offset)) }
    }

    #[inline(always)]
    pub fn atomic_u32(self, offset: usize) -> &'a AtomicU32 {
        // SAFETY: `aligned` has checked the bounds and the alignment, and the view is writable.
        unsafe { AtomicU32::from_ptr(self.aligned(offset)) }
    }
}

/// An element-wise operation on views, for elements whose size divides a cache line.
#[derive(Clone, Copy)]
pub(crate) enum Combiner {
    /// With the size of an element.
    Builtin(Reduction, usize),
    /// Takes the arguments of [`Combiner::combine`].
    Custom(fn(Bytes, Bytes, BytesMut)),
    /// A C face's kernel, with the contract of [`Reduction::combine`].
    Foreign(unsafe fn(*const u8, *const u8, *mut u8, usize)),
}

impl Combiner {
    /// `None` if `element` has no such operation.
    pub fn new(op: Op, element: ElementType) -> Option<Self> {
        Reduction::new(op, element).map(|reduction| Self::Builtin(reduction, element.bytes()))
    }

    /// Sets `out[i] = left[i] op right[i]`. `out` may be one of the operands.
    pub fn combine(self, left: Bytes, right: Bytes, out: BytesMut) {
        let bytes = out.len;
        assert!(left.len == bytes && right.len == bytes);
        match self {
            Self::Builtin(reduction, element_bytes) => {
                assert!(bytes & (element_bytes - 1) == 0);
                // SAFETY: the three views are valid for `bytes`, a whole number of elements.
                unsafe { reduction.combine(left.start, right.start, out.start, bytes) }
            }
            Self::Custom(combine) => combine(left, right, out),
            // SAFETY: the three views are valid for `bytes`. The face passes whole elements, and
            // collectives cut them only at cache lines.
            Self::Foreign(combine) => unsafe { combine(left.start, right.start, out.start, bytes) },
        }
    }
}

impl<T: Pod> Window<T> {
    /// The same memory as elements of another type, as for a signal beside its payload. Bytes that
    /// do not fill a last element are left out. Local.
    #[inline(always)]
    pub fn cast<U: Pod>(&self) -> &Window<U> {
        const { assert_storable::<U>() };
        // SAFETY: every window is just its allocation, whose parts are aligned to pages, and any
        // bits are a valid element.
        unsafe { &*std::ptr::from_ref(self).cast() }
    }

    /// The part of `rank`, if it is on this node.
    #[inline(always)]
    pub(crate) fn bytes_at(&self, rank: usize) -> Option<BytesMut<'_>> {
        BytesMut::of(self.allocation.target(rank).ok()?)
    }

    /// This rank's own part.
    #[inline(always)]
    pub(crate) fn own_bytes(&self) -> BytesMut<'_> {
        self.allocation.own_bytes()
    }
}
