//! Waking a rank that sleeps until shared memory changes.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::primitives::{AtomicU32, fence, futex_wait, futex_wake_all};

/// One for each rank. Zeroed memory is a valid doorbell.
///
/// The word is odd while somebody may be asleep, and a ring makes it even, so only the first of many
/// rings pays for a system call. A waker writes, fences and reads the word; a sleeper writes the
/// word, fences and reads. So at least one sees the other's write.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Doorbell(AtomicU32);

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
        if self.0.load(Ordering::SeqCst) & 1 != 0 {
            self.wake();
        }
    }

    #[cold]
    fn wake(&self) {
        self.0.fetch_add(1, Ordering::SeqCst);
        futex_wake_all(&self.0);
    }

    /// A number that changes with each ring that finds a sleeper, or one whose time was up.
    pub(crate) fn rings(&self) -> u32 {
        self.0.load(Ordering::Relaxed) / 2
    }

    /// Sleeps until the next ring unless `ready`, and returns what `ready` said.
    pub(crate) fn sleep_unless(&self, ready: impl FnOnce() -> bool, at_most: Duration) -> bool {
        let armed = self.0.fetch_or(1, Ordering::SeqCst) | 1;
        fence(Ordering::SeqCst);
        let ready = ready();
        if !ready {
            futex_wait(&self.0, armed, at_most);
        }
        ready
    }
}
