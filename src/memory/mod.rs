//! The node's shared memory: the arena, allocation within it, updates of it, and waiting on it.

mod adopt;
mod arena;
mod atomic;
mod doorbell;
mod headroom;
mod heap;
mod primitives;
mod spin_lock;
mod stripes;
mod table;
mod wait;

pub(crate) use adopt::adopt;
pub use adopt::keep_forks_private;
pub(crate) use arena::{Arena, RankBlock};
pub(crate) use atomic::deliver;
pub use atomic::{AtomicKind, AtomicOp};
pub use headroom::available as available_memory;
pub use heap::Contents;
pub(crate) use heap::{Heap, Shortage};
pub(crate) use stripes::Updater;
pub(crate) use table::{Key, Segment};
pub(crate) use wait::{Awaited, Chores, Onlooker, Poll, Shift, Waiter, Wakeup};

/// Locks a mutex. A panic ends the job, so poisoning has nothing to add.
pub(crate) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
