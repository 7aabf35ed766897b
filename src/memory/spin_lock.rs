//! A lock between processes, for short holds.

use std::sync::atomic::Ordering;

use super::primitives::{AtomicU32, relax};

/// Zeroed memory is an open lock. Nobody is woken, so that opening it is a plain store.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct SpinLock(AtomicU32);

impl SpinLock {
    #[inline]
    pub(crate) fn lock(&self) {
        if !self.try_lock() {
            self.lock_contended();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.0
            .compare_exchange(0, 1, Ordering::Acquire, Ordering::Relaxed)
            .is_ok()
    }

    #[cold]
    fn lock_contended(&self) {
        let mut failures = 0_u32;
        while self.0.load(Ordering::Relaxed) != 0 || !self.try_lock() {
            relax(failures);
            failures = failures.saturating_add(1);
        }
    }

    #[inline]
    pub(crate) fn unlock(&self) {
        self.0.store(0, Ordering::Release);
    }
}
