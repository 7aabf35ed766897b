//! The levels of a plan, stored so that making a plan copies as little as possible.

use std::fmt;
use std::mem::MaybeUninit;
use std::ops::Deref;

use arrayvec::ArrayVec;

use crate::MAX_DIMS;

/// A repetition of everything inside it, with strides in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level {
    /// The number of repetitions.
    pub count: usize,
    /// The distance between repetitions in the source.
    pub src_stride: isize,
    /// The distance between repetitions in the destination.
    pub dst_stride: isize,
}

/// Levels that are still being collected.
pub(crate) type Draft = ArrayVec<Level, MAX_DIMS>;

/// The levels of a finished plan.
///
/// Moving a [`Draft`] into a plan would copy all its slots with wide loads, which wait for the
/// narrow stores that just filled it. That costs more than all of a plan's checks.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Levels {
    len: usize,
    slots: Slots,
}

type Slots = MaybeUninit<[Level; MAX_DIMS]>;

impl Levels {
    pub(crate) const NONE: Self = Self {
        len: 0,
        slots: Slots::uninit(),
    };

    #[inline(always)]
    pub(crate) fn new(draft: &Draft) -> Self {
        let mut slots = Slots::uninit();
        fill(&mut slots, draft);
        Self {
            len: draft.len(),
            slots,
        }
    }
}

/// Not inlined, which lets the compiler point `slots` at the place where the plan ends up.
#[inline(never)]
fn fill(slots: &mut Slots, draft: &Draft) {
    let slots: &mut [MaybeUninit<Level>; MAX_DIMS] = slots.as_mut();
    for (slot, level) in slots.iter_mut().zip(draft) {
        // SAFETY: these are references. Volatile only keeps the loads narrow.
        slot.write(unsafe {
            Level {
                count: (&raw const level.count).read_volatile(),
                src_stride: (&raw const level.src_stride).read_volatile(),
                dst_stride: (&raw const level.dst_stride).read_volatile(),
            }
        });
    }
}

impl Deref for Levels {
    type Target = [Level];

    #[inline]
    fn deref(&self) -> &[Level] {
        // SAFETY: `new` wrote the first `len` slots.
        unsafe { std::slice::from_raw_parts(self.slots.as_ptr().cast(), self.len) }
    }
}

impl PartialEq for Levels {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Levels {}

impl fmt::Debug for Levels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
