//! The passes over a list of indices that check it before its copy.

use std::marker::PhantomData;

use crate::cpu::{InstructionSet, Kernel};

/// Sums up the wrapping distances of indices from an origin.
pub(crate) trait Summary {
    const NONE: Self;

    fn with(self, distance: usize) -> Self;
}

/// The lowest and the highest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bounds(pub(crate) usize, pub(crate) usize);

impl Summary for Bounds {
    const NONE: Self = Self(usize::MAX, 0);

    #[inline(always)]
    fn with(self, distance: usize) -> Self {
        Self(self.0.min(distance), self.1.max(distance))
    }
}

/// The bits that are set in any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bits(pub(crate) usize);

impl Summary for Bits {
    const NONE: Self = Self(0);

    #[inline(always)]
    fn with(self, distance: usize) -> Self {
        Self(self.0 | distance)
    }
}

impl<A: Summary, B: Summary> Summary for (A, B) {
    const NONE: Self = (A::NONE, B::NONE);

    #[inline(always)]
    fn with(self, distance: usize) -> Self {
        (self.0.with(distance), self.1.with(distance))
    }
}

struct Summarize<'a, S>(PhantomData<(&'a [usize], S)>);

impl<'a, S: Summary> Kernel for Summarize<'a, S> {
    type First = &'a [usize];
    type Last = usize;
    type Output = S;

    #[inline(always)]
    unsafe fn run<const F16C: bool>(
        indices: &[usize],
        _: *const u8,
        _: *mut u8,
        origin: usize,
    ) -> S {
        let mut summary = S::NONE;
        for index in indices {
            summary = summary.with(index.wrapping_sub(origin));
        }
        summary
    }
}

pub(crate) fn summarize<S: Summary>(indices: &[usize], origin: usize) -> S {
    let unused = std::ptr::null_mut();
    // SAFETY: the CPU has its best set, and this kernel reads only the slice.
    unsafe { InstructionSet::best().compile::<Summarize<S>>()(indices, unused, unused, origin) }
}

/// The bits that are set in the distance of any of `indices` from `origin`.
#[doc(hidden)]
pub fn index_bits(indices: &[usize], origin: usize) -> usize {
    summarize::<Bits>(indices, origin).0
}
