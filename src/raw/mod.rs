//! The untyped layer under this project's own C libraries, Python package and command.
//!
//! It is not part of the stable API: those crates pin this crate's exact version. It deals in
//! bytes and addresses, and in things that outlive a call, where the typed API uses borrows.
//!
//! | File | What it gives |
//! |---|---|
//! | `jobs.rs` | Jobs that start and end in separate calls, and a library's one instance |
//! | `mpi.rs` | Communicators, and the start and end of MPI |
//! | `windows.rs`, `address_map.rs` | Windows of bytes, and finding one by an address in it |
//! | `page_cache.rs` | Short transfers on this node that skip the search for their window |
//! | `local.rs` | Private memory that direct transfers use in place |
//! | `operations.rs` | Starting an operation, and waiting for its ticket or for a word |
//! | `owning.rs` | Requests that own their buffers, and guards that own their mutexes |
//! | `device.rs` | Device memory by its address, and operations on a stream |
//! | `host.rs` | What the faces ask about this machine |
//!
//! [`set_interrupt_check`] lets a face end waits, or act during them.

mod address_map;
#[cfg(feature = "cuda")]
mod device;
mod host;
mod jobs;
mod local;
#[cfg(feature = "mpi")]
pub mod mpi;
mod operations;
mod owning;
mod page_cache;
mod windows;

pub use address_map::{AddressMap, HINT_BYTES, Mapping};
#[cfg(feature = "cuda")]
pub use device::*;
pub use farspan_accumulate::{ElementType, Reduction, Update};
pub use farspan_strided::{Level, Places, Plan, Reach, Vector, copy, index_bits, pack, unpack};
pub use host::*;
pub use jobs::*;
pub use local::*;
pub use operations::*;
pub use owning::*;
pub use page_cache::PageCache;
pub use windows::*;

pub use crate::access::{Allocation, WordLock};
pub use crate::boot::{Boot, flush_c_streams, lock};
pub use crate::job::Job;
pub use crate::memory::{AtomicKind, AtomicOp, Contents, FreeList, keep_forks_private};
pub use crate::progress::set_interrupt_check;
pub use crate::route::{Action, Mode, Place, Rmw, Shape, SignalOp, Target, Ticket, Transfer};
pub use crate::team::SubsetTeams;
pub use crate::team::untyped::{ForeignKernel, Operand, all_reduce, prefix_sum};

/// Calls `run` out of line, so that building an error does not weigh on the caller's fast path.
#[cold]
#[inline(never)]
pub fn cold<T>(run: impl FnOnce() -> T) -> T {
    run()
}
