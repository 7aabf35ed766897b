//! One-sided strided remote memory access, in the style of ARMCI and Global Arrays.
//!
//! [`run`] starts the ranks and hands each the world [`Team`]. A team allocates [`Window`]s, and
//! its [`Context`] puts, gets and accumulates on any rank's part of them, without that rank's help.
//!
//! ```no_run
//! use farspan::Layout;
//!
//! farspan::run(|world| {
//!     let matrix = world.allocate::<f64>(1024 * 1024)?;
//!     let peer = (world.rank() + 1) % world.size();
//!     let tile = Layout::new(0, [64, 64], [1024, 1])?;
//!     world.accumulate(matrix.at(peer, &tile)?, 0.5, &vec![2.0; 64 * 64])?;
//!     world.barrier()?;
//!     assert_eq!(world.get_value(matrix.at(world.rank(), 1024)?)?, 1.0);
//!     Ok(())
//! })?;
//! # Ok::<(), farspan::Error>(())
//! ```

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("farspan runs on 64-bit Linux only");

mod access;
#[cfg(feature = "array")]
pub mod array;
mod boot;
#[cfg(feature = "cuda")]
pub mod cuda;
mod error;
pub mod forest;
mod job;
mod memory;
mod observe;
mod progress;
#[doc(hidden)]
pub mod raw;
mod route;
mod settings;
mod team;
mod testing;
mod transport;

pub use access::{
    Aggregate, Atomic, Blocks, Buffer, Compare, Context, Destination, Explanation, Handle,
    MutexGuard, Mutexes, Operation, Part, Pending, Remote, Scope, Selection, Source, Strided,
    Watch, Window, Word,
};
pub use error::{Error, Result};
pub use farspan_accumulate::{
    Complex, Complex32, Complex64, Element, Integer, Op, Real, bf16, f16,
};
pub use farspan_strided::{Layout, LayoutError};
pub use job::{run, try_run};
/// The MPI binding whose communicators [`Options::run_on`] takes.
#[cfg(feature = "mpi")]
pub use mpi;
pub use route::{Route, Signal, Stats};
pub use settings::{Link, Options, Rdma};
pub use team::Team;
#[cfg(feature = "test-transports")]
#[doc(hidden)]
pub use transport::conformance;

/// What the load generator in `tests/load` has to know to speak to a data server.
#[cfg(feature = "test-transports")]
#[doc(hidden)]
pub mod test_hooks {
    pub fn secret(world: &crate::Team) -> [u8; 32] {
        world.runtime().topology.secret
    }

    pub fn key(window: &crate::Window<u64>, rank: usize) -> crate::Result<u64> {
        Ok(bytemuck::cast(window.allocation.target(rank)?.key()))
    }
}

/// The ways in for the targets in `fuzz/`. Only `--cfg fuzzing` builds them.
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing {
    pub use crate::boot::harness::*;
    pub use crate::observe::harness::*;
    pub use crate::route::ProtocolHarness;
}
