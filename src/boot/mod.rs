//! How ranks start and meet: alone, through the built-in launcher, or through MPI.

mod admission;
pub(crate) mod clock;
mod control;
mod cores;
mod descriptors;
mod environment;
mod failure;
mod launched;
pub(crate) mod launcher;
#[cfg(feature = "mpi")]
pub mod mpi;
mod node_file;
mod process;
mod silence;
mod topology;
mod watchdog;

use std::cell::Cell;
use std::io::Write;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub(crate) use admission::{Admission, Backoff, ConnectionBound, Lease, Permit};
use bytemuck::Pod;
#[cfg(fuzzing)]
pub(crate) use control::harness;
pub use control::offered_addresses;
pub(crate) use control::{Control, Service};
pub(crate) use descriptors::{is_readable, is_ready, prepare_descriptors, reset_on_close};
pub use environment::{check_launched_alone, mpi_launcher_variable};
pub(crate) use failure::FailureDetector;
pub use process::flush_c_streams;
use rustix::rand::{GetRandomFlags, getrandom};
pub(crate) use silence::SilenceTimer;
pub(crate) use topology::{Secret, Topology, name_ranks};

use crate::{Error, Options, Result};

/// How long a rank that has noticed another's failure waits before it ends the job, so that the
/// launcher or the failed rank can report the first cause.
pub(crate) const GRACE: Duration = Duration::from_secs(2);

/// A gather of long records is cut into pieces that take about this much memory, or 8 bytes a rank.
const GATHER_BYTES: usize = 64 << 10;

/// The bootstrap: how a job's ranks reach each other before the library has connections of its own.
///
/// The built-in launcher and MPI implement it, and so can a caller. Four methods are required.
pub trait Boot: Send + Sync {
    /// This process's rank, which is below `size`.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Collective. Fills `all` with every rank's `mine`, which are equally long, in rank order.
    /// The job's secret travels this way, so nobody else may be able to read it.
    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()>;

    /// Asks whoever started the ranks to end them all. Any thread may call it, and this process
    /// exits afterwards.
    fn abort_job(&self, status: i32);

    /// Whether the launcher is sure to end the job when this process dies.
    fn is_supervised(&self) -> bool {
        false
    }

    /// Says that the job is over, so this process may exit.
    fn leave(&self) {}

    /// Keeps the program's own messages moving during a long wait.
    fn progress(&self) {}

    /// The job's communicator, if it was started through MPI.
    #[cfg(feature = "mpi")]
    fn mpi(&self) -> Option<&mpi::Mpi> {
        None
    }
}

thread_local!(static IN_COLLECTIVE: Cell<bool> = const { Cell::new(false) });

/// Runs a collective. At `MPI_THREAD_SERIALIZED`, only the waits inside one may call MPI.
#[inline]
pub(crate) fn as_collective<R>(collective: impl FnOnce() -> R) -> R {
    let was_inside = IN_COLLECTIVE.replace(true);
    let result = collective();
    IN_COLLECTIVE.set(was_inside);
    result
}

struct Alone;

impl Boot for Alone {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        all.copy_from_slice(mine);
        Ok(())
    }

    fn abort_job(&self, _status: i32) {}
}

/// Joins the ranks that this process was started with. If it was started alone and more are
/// wanted, it becomes their launcher, and never returns.
pub(crate) fn join(options: &Options) -> Result<Arc<dyn Boot>> {
    if let Some(launched) = launched::Launched::join(options.ranks)? {
        return Ok(Arc::new(launched));
    }
    #[cfg(feature = "mpi")]
    if mpi_launcher_variable().is_some() || mpi::is_initialized() {
        return Ok(Arc::new(mpi::Mpi::world(options.timeout)?));
    }
    if let Some(variable) = mpi_launcher_variable() {
        return Err(Error::Start(format!(
            "this program was started by mpirun or srun ({variable} is set), but farspan was \
             built without MPI. Build it with `--features mpi` (in Cargo.toml: `farspan = {{ \
             features = [\"mpi\"], .. }}`), or start it without mpirun and set FARSPAN_RANKS"
        )));
    }
    match local_ranks(options) {
        1 => Ok(Arc::new(Alone)),
        ranks => std::process::exit(launcher::launch_self(ranks)?),
    }
}

/// How many ranks the built-in launcher starts.
pub fn local_ranks(options: &Options) -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let default = if options.alone_by_default { 1 } else { cores };
    options.ranks.unwrap_or(default)
}

/// Whether a launcher started this process as one of a job's ranks.
pub fn has_launcher() -> bool {
    mpi_launcher_variable().is_some() || std::env::var_os(launcher::RANK_VARIABLE).is_some()
}

impl dyn Boot {
    /// Runs `work`, and ends the job if it panics, after the hook has printed why. Unwinding out of a
    /// wait, or out of anything that runs within one, would free buffers that requests still use.
    #[inline(always)]
    pub(crate) fn without_unwinding<R>(&self, place: &str, work: impl FnOnce() -> R) -> R {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
            .unwrap_or_else(|_| self.abort(&format!("panicked in {place}")))
    }

    /// Collective. Every rank's `mine`, in rank order.
    pub(crate) fn gather<T: Pod>(&self, mine: T) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); self.size()];
        self.all_gather(
            bytemuck::bytes_of(&mine),
            bytemuck::cast_slice_mut(&mut all),
        )?;
        Ok(all)
    }

    /// Collective. Shows `visit` every rank's `mine`, a piece at a time, each with its rank and its
    /// offset. So no rank needs the memory for all of them.
    pub(crate) fn visit_all(
        &self,
        mine: &[u8],
        mut visit: impl FnMut(usize, usize, &[u8]),
    ) -> Result<()> {
        let most = (GATHER_BYTES / self.size() / 8).max(1) * 8;
        for (offset, piece) in (0..).step_by(most).zip(mine.chunks(most)) {
            let mut all = vec![0; piece.len() * self.size()];
            self.all_gather(piece, &mut all)?;
            (all.chunks(piece.len()).enumerate()).for_each(|(rank, it)| visit(rank, offset, it));
        }
        Ok(())
    }

    /// Collective. The `mine` of `ranks`, which are ascending. Each rank may want others.
    pub(crate) fn gather_from<T: Pod>(&self, ranks: &[u32], mine: T) -> Result<Vec<T>> {
        let mut wanted = vec![T::zeroed(); ranks.len()];
        self.visit_all(bytemuck::bytes_of(&mine), |rank, offset, piece| {
            if let Ok(at) = ranks.binary_search(&(rank as u32)) {
                let record = bytemuck::bytes_of_mut(&mut wanted[at]);
                record[offset..][..piece.len()].copy_from_slice(piece);
            }
        })?;
        Ok(wanted)
    }

    /// Collective. The `mine` of `root`. Each rank may name another.
    pub(crate) fn broadcast<T: Pod>(&self, root: usize, mine: T) -> Result<T> {
        Ok(self.gather_from(&[root as u32], mine)?[0])
    }

    /// Collective. The first rank whose `mine` is not that of rank 0.
    pub(crate) fn first_unlike_rank_0<T: Pod + PartialEq>(&self, mine: T) -> Result<Option<usize>> {
        let all = self.gather(mine)?;
        Ok(all.iter().position(|&theirs| theirs != all[0]))
    }

    /// Collective. Fails on every rank, with the first rank's cause, if `outcome` failed on any.
    pub(crate) fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        let failures = self.gather(u8::from(outcome.is_err()))?;
        let Some(culprit) = failures.iter().position(|&failed| failed != 0) else {
            return outcome;
        };
        let text = match outcome {
            Err(Error::Start(text)) => text,
            Err(error) => error.to_string(),
            Ok(_) => String::new(),
        };
        // A longer text is cut short.
        let mut cause = text.into_bytes();
        cause.resize(self.broadcast(culprit, cause.len().min(1024))?, 0);
        self.visit_all(&cause.clone(), |rank, offset, piece| {
            if rank == culprit {
                cause[offset..][..piece.len()].copy_from_slice(piece);
            }
        })?;
        let cause = String::from_utf8_lossy(&cause);
        Err(Error::Start(format!("on rank {culprit}: {cause}")))
    }

    /// Prints `message` with this rank's number, and ends every rank with a status of 1.
    pub(crate) fn abort(&self, message: &str) -> ! {
        say(&format!("farspan: rank {}: {message}", self.rank()));
        self.exit(1)
    }

    /// Ends every rank with `status`, running no exit handlers: they might wait for other ranks.
    pub(crate) fn exit(&self, status: i32) -> ! {
        process::exit(status, || self.abort_job(status))
    }

    /// Runs `call` under `FARSPAN_TIMEOUT`, which is `limit`. `what` completes "waiting for ...".
    #[cfg(feature = "cuda")]
    pub(crate) fn timed<R>(
        &self,
        limit: Option<Duration>,
        what: &str,
        call: impl FnOnce() -> R,
    ) -> R {
        watchdog::run(
            limit,
            Some(self.rank()),
            &|| what.to_owned(),
            &|| self.abort_job(1),
            call,
        )
    }

    /// Runs a collective `call` of the job's start or end under `FARSPAN_TIMEOUT`, which is `limit`.
    /// `step` completes the sentence "waiting for all ranks to ...".
    pub(crate) fn with_timeout<R>(
        &self,
        limit: Option<Duration>,
        step: &str,
        call: impl FnOnce() -> R,
    ) -> R {
        watchdog::start_or_end(limit, Some(self.rank()), step, &|| self.abort_job(1), call)
    }
}

/// A value of random bytes. It has at most 256, which the kernel gives in one call.
pub(crate) fn random<T: Pod>() -> rustix::io::Result<T> {
    let mut value = T::zeroed();
    getrandom(bytemuck::bytes_of_mut(&mut value), GetRandomFlags::empty())?;
    Ok(value)
}

/// Locks a mutex. A panic ends the job, so poisoning has nothing to add.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Prints a line on stderr in one write, so that the lines of different ranks do not mix.
pub(crate) fn say(line: &str) {
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}
