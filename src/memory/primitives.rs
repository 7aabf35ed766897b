//! The atomics and system calls under the lock and wake-up protocols. The loom tests substitute their own.

pub(crate) use std::sync::Mutex;
pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, fence};
use std::time::Duration;

use rustix::thread::futex;

pub(crate) use super::lock;

/// Whether the CPU reorders nothing but a load with an earlier store.
pub(crate) const HAS_TOTAL_STORE_ORDER: bool = cfg!(target_arch = "x86_64");

/// Sleeps while `word` holds `expected`, until woken. May return early.
pub(crate) fn futex_wait(word: &AtomicU32, expected: u32, at_most: Duration) {
    let _ = futex::wait(
        word,
        futex::Flags::empty(),
        expected,
        at_most.try_into().ok().as_ref(),
    );
}

pub(crate) fn futex_wake_all(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}

/// Passes the time after `failures` tries at a lock that is only ever held briefly.
pub(crate) fn relax(failures: u32) {
    match failures {
        0..200 => std::hint::spin_loop(),
        // The holder has probably lost its core.
        200..400 => std::thread::yield_now(),
        _ => std::thread::sleep(Duration::from_micros(50)),
    }
}
