//! A mutex that is released with a plain store.
//!
//! The standard one needs a second atomic update to look for sleepers, which takes as long as a
//! small put. Here a waiter polls instead, and soon sleeps between its tries.

use std::cell::UnsafeCell;

use crate::memory::SpinLock;

pub(super) struct SpinMutex<T> {
    lock: SpinLock,
    value: UnsafeCell<T>,
}

// SAFETY: only the thread that holds the lock reaches the value.
unsafe impl<T: Send> Sync for SpinMutex<T> {}

// Like `memory::lock`, it goes on after a panic.
impl<T> std::panic::RefUnwindSafe for SpinMutex<T> {}

impl<T> SpinMutex<T> {
    pub(super) fn new(value: T) -> Self {
        let (lock, value) = (SpinLock::default(), UnsafeCell::new(value));
        Self { lock, value }
    }

    #[inline(always)]
    pub(super) fn with<R>(&self, step: impl FnOnce(&mut T) -> R) -> R {
        struct Guard<'a>(&'a SpinLock);
        impl Drop for Guard<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.unlock();
            }
        }
        self.lock.lock();
        let _guard = Guard(&self.lock);
        // SAFETY: this thread holds the lock until `step` has returned, and the borrow ends there.
        step(unsafe { &mut *self.value.get() })
    }
}
