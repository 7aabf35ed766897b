//! Locks.

use std::ffi::{c_int, c_long};

use farspan::Result;
use farspan::raw::WordLock;

use crate::library::Library;

fn with_lock<T>(word: usize, run: impl FnOnce(&WordLock) -> Result<T>) -> Result<T> {
    let library = Library::before_wait()?;
    let (world, location) = (library.world(), library.memory.locate(word)?);
    location.check_on_host()?;
    // The queues of an array of locks are spread over the PEs.
    let home = location.offset / size_of::<c_long>() % world.size();
    WordLock::new(world, home, &|pe| location.on(pe))
        .and_then(|lock| run(&lock))
        .map_err(|error| invalid!("at {word:#x}: {error}"))
}

entries! {
    fn set_lock(call, word: usize) = with_lock(word, |lock| lock.lock());
    fn clear_lock(call, word: usize) = with_lock(word, |lock| lock.unlock());
    fn test_lock(call, word: usize) -> c_int = {
        let taken = with_lock(word, |lock| lock.try_lock())?;
        if !taken {
            // Callers try again at once, and the holder may need this core.
            std::thread::yield_now();
        }
        Ok(c_int::from(!taken))
    };
}
