//! Jobs whose start and end are separate calls.

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::{Allocation, Job};
use crate::memory::lock;
use crate::{Context, Options, Result, Team};

/// Collective. [`Job::start`], which also makes each of `ranges` an allocation of the world, at its
/// present address and with its contents. A program that no launcher started is one rank, unless
/// `options` ask for more.
///
/// # Safety
/// The ranges are whole pages that stay readable and writable, all ranks give equally many, and no
/// other thread writes them during the call.
pub unsafe fn start_sharing_globals(
    mut options: Options,
    ranges: &[Range<usize>],
) -> Result<(Job, Vec<Allocation>)> {
    options.globals = ranges.to_vec();
    options.alone_by_default = true;
    options.weak_order = true;
    let job = Job::start(options)?;
    let globals = job.world().globals()?;
    Ok((job, globals))
}

/// Collective. [`Job::start`] for a program that must never be started again, such as an
/// interpreter. If no launcher started it, it is one rank, whatever `options` ask for.
pub fn start_in_place(mut options: Options) -> Result<Job> {
    (options.ranks, options.alone_by_default) = (None, true);
    Job::start(options)
}

/// Collective over `world_ranks` alone, which are distinct and include the caller. Their team.
///
/// They meet through `all_gather`, which fills its second argument with every member's first.
/// It is called a few times.
///
/// # Safety
/// `all_gather` delivers those bytes unchanged. They say where each member's memory is.
pub unsafe fn assemble(
    context: &Context,
    world_ranks: &[usize],
    all_gather: impl FnMut(&[u8], &mut [u8]) -> Result<()>,
) -> Result<Team> {
    Team::assemble(context, world_ranks, all_gather)
}

/// Ends every rank with `status`, without a message.
pub fn exit(context: &Context, status: i32) -> ! {
    context.runtime().boot.exit(status)
}

/// If the job of `context` runs on MPI, has `MPI_Finalize` begin by calling `hook`.
///
/// # Safety
/// MPI's thread level lets this thread call it now.
#[cfg_attr(not(feature = "mpi"), expect(unused_variables))]
pub unsafe fn before_mpi_finalize(context: &Context, hook: fn()) -> Result<()> {
    #[cfg(feature = "mpi")]
    if context.runtime().boot.mpi().is_some() {
        crate::boot::mpi::before_finalize(hook)?;
    }
    Ok(())
}

/// Finalizes an MPI that the library has initialized, for a job that has ended only after the
/// library's own exit handler ran.
///
/// # Safety
/// Nothing uses MPI during or after this call.
pub unsafe fn finalize_mpi_at_exit() {
    #[cfg(feature = "mpi")]
    crate::boot::mpi::finalize_at_exit();
}

/// The state of a library whose calls take no handle to it. Initializations nest: the first makes
/// the state, and the last finalization drops it.
pub struct Singleton<T> {
    state: AtomicPtr<T>,
    /// Initializations that have not been finalized.
    depth: Mutex<usize>,
}

impl<T: Send + Sync> Singleton<T> {
    /// One that is not initialized.
    ///
    /// # Safety
    /// No reference from [`get`](Self::get) is used after the last finalization. For a C library,
    /// that is the rule that no call runs beside the one that finalizes it.
    pub const unsafe fn new() -> Self {
        Self {
            state: AtomicPtr::new(null_mut()),
            depth: Mutex::new(0),
        }
    }

    /// The state, if it is initialized.
    #[inline(always)]
    pub fn get(&self) -> Option<&T> {
        // SAFETY: it is null, or the box of `initialize`, which lives until the last finalization.
        unsafe { self.state.load(Ordering::Acquire).as_ref() }
    }

    /// Counts an initialization, and calls `start` if it is the first.
    pub fn initialize(&self, start: impl FnOnce() -> Result<T>) -> Result<()> {
        let mut depth = lock(&self.depth);
        if *depth == 0 {
            let state = Box::into_raw(Box::new(start()?));
            self.state.store(state, Ordering::Release);
        }
        *depth += 1;
        Ok(())
    }

    /// Undoes up to `count` initializations. If none is left, it calls `finish` and drops the state.
    pub fn finalize(&self, count: usize, finish: impl FnOnce(&T) -> Result<()>) -> Result<()> {
        let mut depth = lock(&self.depth);
        if let Some(state) = self.get().filter(|_| *depth <= count) {
            finish(state)?;
            // SAFETY: it is the box of `initialize`, and the lock keeps out a second finalization.
            drop(unsafe { Box::from_raw(self.state.swap(null_mut(), Ordering::AcqRel)) });
        }
        *depth = depth.saturating_sub(count);
        Ok(())
    }
}
