//! The clock of polling loops. It counts nanoseconds in one word, since arithmetic on an `Instant`
//! costs as much as reading it.

use rustix::time::{ClockId, clock_gettime};

pub(crate) const MICROSECOND: u64 = 1000;
pub(crate) const MILLISECOND: u64 = 1000 * MICROSECOND;

#[inline]
fn read(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * 1000 * MILLISECOND + time.tv_nsec as u64
}

/// The nanoseconds since the system started.
#[inline]
pub(crate) fn now() -> u64 {
    read(ClockId::Monotonic)
}

/// That time within a few milliseconds, which is several times as quick to read.
#[inline]
pub(super) fn coarse_now() -> u64 {
    read(ClockId::MonotonicCoarse)
}
