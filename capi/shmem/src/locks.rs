//! Locks.

use std::ffi::{c_int, c_long};

use farspan::Result;
use farspan::raw::WordLock;

use crate::call::Call;
use crate::library::Library;

fn with_lock<T>(call: &Call, word: *mut c_long, run: impl FnOnce(&WordLock) -> Result<T>) -> T {
    let library = Library::get(call);
    let (world, region) = (library.world(), library.pages.expect(call, word.addr()));
    // The queues of an array of locks are spread over the PEs.
    let home = (word.addr() - region.start) / size_of::<c_long>() % world.size();
    let word_of = |pe| region.place(word.addr(), pe);
    WordLock::new(world, home, &word_of)
        .and_then(|lock| run(&lock))
        .unwrap_or_else(|error| call.fail(format_args!("at {word:p}: {error}")))
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_set_lock(call: &Call, word: *mut c_long) {
    with_lock(call, word, |lock| lock.lock());
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_test_lock(call: &Call, word: *mut c_long) -> c_int {
    let taken = with_lock(call, word, |lock| lock.try_lock());
    if !taken {
        // Callers try again at once, and the holder may need this core.
        std::thread::yield_now();
    }
    (!taken).into()
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_clear_lock(call: &Call, word: *mut c_long) {
    with_lock(call, word, |lock| lock.unlock());
}
