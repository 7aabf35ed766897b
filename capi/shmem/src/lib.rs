//! The inside of libshmem: OpenSHMEM on farspan.
//!
//! The library's entry points are C, generated from the tables in `c/`. Each calls one of the
//! untyped functions here, with a `Call` that says which routine it is and for which type.
//!
//! The safety contract of all of them is the OpenSHMEM specification's for their routines: local
//! buffers are valid for their lengths, and handles are live.

mod active_sets;
mod atomics;
mod call;
mod collectives;
mod contexts;
mod environment;
mod executable;
mod heap;
mod library;
mod locks;
mod pool;
mod symmetric;
mod teams;
mod transfers;
mod watch;

/// Locks a mutex. A panic ends the process, so poisoning has nothing to add.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// A C array, which may be null if it is empty.
///
/// # Safety
/// As for [`std::slice::from_raw_parts`] otherwise.
unsafe fn array<'a, T>(first: *const T, len: usize) -> &'a [T] {
    if len == 0 {
        &[]
    } else {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(first, len) }
    }
}

/// As [`array()`], for writing.
unsafe fn array_mut<'a, T>(first: *mut T, len: usize) -> &'a mut [T] {
    if len == 0 {
        &mut []
    } else {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(first, len) }
    }
}
