//! A run of bytes that is known to be valid.

use std::marker::PhantomData;
use std::ops::RangeBounds;

/// Like a slice of bytes, but another rank or an adapter may be writing them at the same time.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    start: *mut u8,
    /// The length times 2, plus 1 if it is writable, so that a span is passed in two registers.
    len_and_writable: usize,
    memory: PhantomData<&'a [u8]>,
}

// SAFETY: the bytes are only ever copied through raw pointers, which any thread may do.
unsafe impl Send for Span<'_> {}
// SAFETY: a shared span gives no more access than a copy of it does.
unsafe impl Sync for Span<'_> {}

impl<'a> From<&'a [u8]> for Span<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: the borrow keeps the bytes readable for `'a`.
        unsafe { Self::new(bytes.as_ptr().cast_mut(), bytes.len(), false) }
    }
}

impl<'a> From<&'a mut [u8]> for Span<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the exclusive borrow keeps the bytes writable for `'a`.
        unsafe { Self::new(bytes.as_mut_ptr(), bytes.len(), true) }
    }
}

impl Span<'_> {
    /// # Safety
    /// The bytes stay readable, and writable if `writable`, for as long as the span, or a
    /// registration or work that was made from it, is in use.
    pub(crate) unsafe fn new(start: *mut u8, len: usize, writable: bool) -> Self {
        Self::from_parts(start, len, writable)
    }

    fn from_parts(start: *mut u8, len: usize, writable: bool) -> Self {
        Self {
            start,
            len_and_writable: len << 1 | usize::from(writable),
            memory: PhantomData,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.len_and_writable >> 1
    }

    fn is_writable(&self) -> bool {
        self.len_and_writable & 1 != 0
    }

    pub(crate) fn as_ptr(&self) -> *const u8 {
        self.start
    }

    /// Panics unless the bytes may be written.
    pub(crate) fn as_mut_ptr(&self) -> *mut u8 {
        assert!(self.is_writable());
        self.start
    }

    /// Panics unless `range` is inside.
    pub(crate) fn slice(self, range: impl RangeBounds<usize>) -> Self {
        use std::ops::Bound::{Excluded, Included, Unbounded};
        let from = match range.start_bound() {
            Included(&from) => from,
            Excluded(&before) => before + 1,
            Unbounded => 0,
        };
        let to = match range.end_bound() {
            Included(&last) => last + 1,
            Excluded(&to) => to,
            Unbounded => self.len(),
        };
        assert!(from <= to && to <= self.len());
        Self::from_parts(self.start.wrapping_add(from), to - from, self.is_writable())
    }

    /// Both spans as one, if `next` starts where this one ends.
    pub(crate) fn join(self, next: Self) -> Option<Self> {
        let writable = self.is_writable() && next.is_writable();
        let both = Self::from_parts(self.start, self.len() + next.len(), writable);
        (self.start.wrapping_add(self.len()) == next.start).then_some(both)
    }

    /// Copies as much of `source` as fits, and returns how much that was. An aligned word does not
    /// tear.
    pub(crate) fn copy_from(self, source: Span) -> usize {
        let len = self.len().min(source.len());
        // SAFETY: both spans are valid for `len` bytes, and `as_mut_ptr` checks the permission.
        unsafe { farspan_strided::copy_bytes(source.start, self.as_mut_ptr(), len) };
        len
    }
}
