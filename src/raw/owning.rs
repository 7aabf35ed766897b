//! Things in progress that own what the typed API borrows, for callers that have no scopes.

use std::sync::Arc;

use crate::{MutexGuard, Mutexes, Result};

/// A held mutex that keeps its set alive. Dropping it unlocks.
pub struct OwnedMutexGuard {
    /// It borrows the set, and so is declared, and dropped, before it.
    guard: MutexGuard<'static>,
    _mutexes: Arc<Mutexes>,
}

impl OwnedMutexGuard {
    /// [`Context::lock`](crate::Context::lock) on the default context if it `waits`, and else
    /// [`Context::try_lock`](crate::Context::try_lock).
    pub fn acquire(
        mutexes: Arc<Mutexes>,
        owner: usize,
        index: usize,
        waits: bool,
    ) -> Result<Option<Self>> {
        // SAFETY: only the guard keeps this reference, and it is dropped before the `Arc` beside it.
        let set = unsafe { &*Arc::as_ptr(&mutexes) };
        let context = &set.allocation.context;
        let guard = match waits {
            true => Some(context.lock(set, owner, index)?),
            false => context.try_lock(set, owner, index)?,
        };
        Ok(guard.map(|guard| Self {
            guard,
            _mutexes: mutexes,
        }))
    }

    /// As [`MutexGuard::unlock`].
    pub fn unlock(self) -> Result<()> {
        self.guard.unlock()
    }
}
