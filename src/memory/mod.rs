//! The node's shared memory: the arena, allocation within it, and updates of it.

mod arena;
mod atomic;
pub(crate) mod combining;
#[cfg(feature = "cuda")]
pub(crate) mod device;
mod doorbell;
mod free_list;
mod globals;
mod heap;
mod limits;
pub(crate) mod ordering;
pub(crate) mod primitives;
mod rows;
mod seq_lock;
mod span;
mod spin_lock;
mod stripes;
mod table;

pub(crate) use arena::{Arena, RankBlock};
pub(crate) use atomic::deliver;
pub use atomic::{AtomicKind, AtomicOp};
pub(crate) use doorbell::Doorbell;
pub use free_list::FreeList;
pub use globals::keep_forks_private;
pub(crate) use globals::share_globals;
pub use heap::Contents;
pub(crate) use heap::{Heap, Shortage};
pub use limits::available_memory;
pub(crate) use rows::RowUse;
pub(crate) use seq_lock::SeqLock;
pub(crate) use span::Span;
pub(crate) use spin_lock::SpinLock;
pub(crate) use stripes::Updater;
pub(crate) use table::{FreeStep, Key, RECORD_BYTES, Segment, Slot};

pub(crate) use crate::boot::lock;
