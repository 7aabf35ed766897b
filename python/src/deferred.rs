//! Keeping the garbage collector out of the library.
//!
//! Dropping a window waits for the network. The collector may run at any point, even in the middle
//! of a wait or in a forked child, so what it finds is dropped by the next collective instead.

use std::ops::Deref;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use farspan::raw::lock;

use crate::{in_flight, wait};

static GARBAGE: Mutex<Vec<Box<dyn Send>>> = Mutex::new(Vec::new());
/// Whether the job has one rank. Then nothing waits, and memory can go back at once.
pub static IS_ALONE: AtomicBool = AtomicBool::new(false);

/// A `T` whose drop is left to [`release`].
pub struct Deferred<T: Send + 'static>(Option<T>);

impl<T: Send> Deferred<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for Deferred<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_ref().expect("only a drop takes it")
    }
}

impl<T: Send> Drop for Deferred<T> {
    fn drop(&mut self) {
        if wait::is_forked() {
            std::mem::forget(self.0.take());
        } else if !IS_ALONE.load(Relaxed) {
            lock(&GARBAGE).push(Box::new(self.0.take()));
        }
    }
}

/// Drops the garbage. It is not collective, but it may wait.
pub fn release() {
    let garbage = std::mem::take(&mut *lock(&GARBAGE));
    drop(garbage);
    in_flight::release_abandoned();
}
