//! Telling an exit from another job, where the library finalizes MPI itself.
//!
//! A rank that exits waits in `MPI_Finalize`, where its launcher sees nothing wrong. Ranks that
//! went on to another job would wait for it for ever. So all answer a roll call before doing either.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use mpi::ffi;

use super::mpi::ask;

struct Roll {
    communicator: ffi::MPI_Comm,
    rank: i32,
    /// The lowest of the first ranks to exit.
    absent: i32,
}

// SAFETY: the handle is a plain value, and the library asks MPI to allow all threads.
unsafe impl Send for Roll {}

const NOBODY: i32 = i32::MAX;
static ROLL: Mutex<Option<Roll>> = Mutex::new(None);

/// Collective over `MPI_COMM_WORLD`, in which this process is `rank`.
///
/// # Safety
/// MPI is running.
pub(super) unsafe fn open(rank: usize) {
    // SAFETY: the caller's promise.
    let communicator = unsafe {
        let mut communicator = ffi::RSMPI_COMM_NULL;
        ffi::MPI_Comm_dup(ffi::RSMPI_COMM_WORLD, &mut communicator);
        communicator
    };
    *ROLL.lock().expect("no holder panics") = Some(Roll {
        communicator,
        rank: rank as i32,
        absent: NOBODY,
    });
}

/// Collective once the roll is open, until a rank exits. Returns such a rank.
///
/// # Safety
/// MPI is running.
pub(super) unsafe fn answer(exiting: bool) -> Option<i32> {
    let mut roll = ROLL.lock().expect("no holder panics");
    let roll = roll.as_mut()?;
    if roll.absent == NOBODY {
        let (mine, started) = (if exiting { roll.rank } else { NOBODY }, Instant::now());
        // SAFETY: the caller's promise, and both numbers outlive the request.
        unsafe {
            let (from, into) = ((&raw const mine).cast(), (&raw mut roll.absent).cast());
            let (kind, least) = (ffi::RSMPI_INT32_T, ffi::RSMPI_MIN);
            let mut request = ffi::RSMPI_REQUEST_NULL;
            ffi::MPI_Iallreduce(from, into, 1, kind, least, roll.communicator, &mut request);
            // A blocking call would spin while other ranks finish work of their own.
            while ask(|done| ffi::MPI_Test(&mut request, done, ffi::RSMPI_STATUS_IGNORE)) == 0 {
                std::thread::sleep((started.elapsed() / 8).min(Duration::from_millis(1)));
            }
        }
    }
    Some(roll.absent).filter(|&rank| rank != NOBODY)
}
