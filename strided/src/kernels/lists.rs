//! The passes over a list of indices that check it before its copy.

use std::marker::PhantomData;

use crate::cpu::{InstructionSet, Kernel};

/// Sums up the wrapping distances of indices from an origin.
trait Summary {
    const NONE: Self;

    fn with(self, distance: usize) -> Self;
}

impl Summary for (usize, usize) {
    const NONE: Self = (usize::MAX, 0);

    #[inline(always)]
    fn with(self, distance: usize) -> Self {
        (self.0.min(distance), self.1.max(distance))
    }
}

impl Summary for usize {
    const NONE: Self = 0;

    #[inline(always)]
    fn with(self, distance: usize) -> Self {
        self | distance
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

fn summarize<S: Summary>(indices: &[usize], origin: usize) -> S {
    let unused = std::ptr::null_mut();
    // SAFETY: the CPU has its best set, and this kernel reads only the slice.
    unsafe { InstructionSet::best().compile::<Summarize<S>>()(indices, unused, unused, origin) }
}

/// The lowest and the highest distance of `indices` from `origin`.
pub(crate) fn index_bounds(indices: &[usize], origin: usize) -> (usize, usize) {
    summarize(indices, origin)
}

/// The bits that are set in the distance of any of `indices` from `origin`.
#[doc(hidden)]
pub fn index_bits(indices: &[usize], origin: usize) -> usize {
    summarize(indices, origin)
}
