//! The clock of polling loops. It gives a `Duration`, whose arithmetic is inlined where that of an
//! `Instant` costs as much as reading it.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

#[inline]
fn read(clock: ClockId) -> Duration {
    let time = clock_gettime(clock);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The time since the system started.
#[inline]
pub(crate) fn now() -> Duration {
    read(ClockId::Monotonic)
}

/// The same within a few milliseconds, and several times as quick to read.
#[inline]
pub(super) fn coarse_now() -> Duration {
    read(ClockId::MonotonicCoarse)
}
