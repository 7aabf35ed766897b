//! MPI, for the C libraries.

use crate::Result;
use crate::boot::mpi;
pub use crate::boot::mpi::{Comm, end_job, initialize, is_undefined};

/// `MPI_COMM_WORLD`, if MPI is running.
///
/// # Safety
/// It, and each communicator made from it, is used only as [`Comm`] says.
pub unsafe fn world() -> Result<Comm> {
    Comm::world()
}

/// `MPI_COMM_NULL`.
///
/// # Safety
/// None of its methods is called.
pub unsafe fn null() -> Comm {
    Comm::null()
}

/// Collective. Ends MPI unless the program has.
///
/// # Safety
/// Nothing uses MPI during or after this call.
pub unsafe fn finalize() -> Result<()> {
    mpi::finalize()
}

/// Has `MPI_Finalize` begin by calling `hook`, while MPI still works in full.
///
/// # Safety
/// MPI's thread level lets this thread call it now.
pub unsafe fn before_finalize(hook: fn()) -> Result<()> {
    mpi::before_finalize(hook)
}
