//! Waking a rank that sleeps until shared memory changes.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::primitives::{AtomicU32, fence, futex_wait, futex_wake_all};

/// One for each rank. Zeroed memory is a valid doorbell.
///
/// A waker writes, fences and reads `sleepers`; a sleeper writes `sleepers`, fences and reads.
/// So at least one sees the other's write.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Doorbell {
    sleepers: AtomicU32,
    rings: AtomicU32,
}

impl Doorbell {
    /// Call after a write that the rank may be waiting for.
    #[inline]
    pub(crate) fn ring(&self) {
        fence(Ordering::SeqCst);
        self.ring_after_seq_cst();
    }

    /// As `ring`, where the write was a sequentially consistent atomic, which needs no fence.
    #[inline]
    pub(crate) fn ring_after_seq_cst(&self) {
        if self.sleepers.load(Ordering::SeqCst) != 0 {
            self.rings.fetch_add(1, Ordering::Release);
            futex_wake_all(&self.rings);
        }
    }

    /// Sleeps until the next ring unless `ready`, and returns what `ready` said.
    pub(crate) fn sleep_unless(&self, ready: impl FnOnce() -> bool, at_most: Duration) -> bool {
        self.sleepers.fetch_add(1, Ordering::SeqCst);
        let rings = self.rings.load(Ordering::Acquire);
        fence(Ordering::SeqCst);
        let ready = ready();
        if !ready {
            futex_wait(&self.rings, rings, at_most);
        }
        self.sleepers.fetch_sub(1, Ordering::Relaxed);
        ready
    }
}
