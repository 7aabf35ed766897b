//! A sequence lock, under which readers copy relaxed atomics and never write.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::primitives::{AtomicUsize, fence};

/// The version is odd during a change.
#[derive(Default)]
pub(crate) struct SeqLock(AtomicUsize);

impl SeqLock {
    /// A reader takes this before it copies.
    #[inline(always)]
    pub(crate) fn version(&self) -> usize {
        self.0.load(Acquire)
    }

    /// Whether all that the reader has loaded since it took `version` belongs together.
    #[inline(always)]
    pub(crate) fn is_unchanged_since(&self, version: usize) -> bool {
        fence(Acquire);
        self.0.load(Relaxed) == version & !1
    }

    /// Runs `edit` as one change. The caller keeps other writers out.
    pub(crate) fn change<R>(&self, edit: impl FnOnce() -> R) -> R {
        self.0.fetch_add(1, Relaxed);
        fence(Release);
        let outcome = edit();
        self.0.fetch_add(1, Release);
        outcome
    }
}
