//! How ranks start and meet: alone, through the built-in launcher, or through MPI.

mod control;
mod descriptors;
mod failure;
mod launched;
pub(crate) mod launcher;
#[cfg(feature = "mpi")]
pub(crate) mod mpi;
pub(crate) mod network;
#[cfg(feature = "mpi")]
mod roll_call;
mod silence;
mod topology;

use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
pub use control::offered_addresses;
pub(crate) use control::{Control, Service};
pub(crate) use descriptors::prepare_descriptors;
pub(crate) use failure::FailureDetector;
pub(crate) use silence::SilenceTimer;
pub(crate) use topology::{Secret, Topology, name_ranks};

use crate::{Error, Options, Result};

/// How long a bystander to a failure waits before it ends the job, so that the launcher or the
/// rank concerned can report the first cause.
pub(crate) const GRACE: Duration = Duration::from_secs(2);

/// The slow, simple channel among a job's ranks that exists before the library's own.
pub(crate) trait Boot: Send + Sync {
    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// Collective. Fills `all` with every rank's `mine`, which are equally long, in rank order.
    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()>;

    /// Whether the job is sure to end when this process does.
    fn is_supervised(&self) -> bool {
        false
    }

    /// Asks whoever started the ranks to end them all.
    fn end_job(&self, _status: i32) {}

    /// Says that the job is over, so this process may exit.
    fn leave(&self) {}

    /// Keeps the application's own messages moving during a long wait.
    fn progress(&self) {}

    #[cfg(feature = "mpi")]
    fn mpi(&self) -> Option<&mpi::Mpi> {
        None
    }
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
}

/// Joins the ranks that this process was started with. If it was started alone and more are
/// wanted, it becomes their launcher, and never returns.
pub(crate) fn join(options: &Options) -> Result<Arc<dyn Boot>> {
    if let Some(launched) = launched::Launched::join(options.ranks)? {
        return Ok(Arc::new(launched));
    }
    #[cfg(feature = "mpi")]
    if mpi_launcher_variable().is_some() || mpi::is_initialized() {
        return Ok(Arc::new(mpi::Mpi::world()?));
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
    mpi_launcher_variable().is_some() || std::env::var_os(launcher::PLACE_VARIABLE).is_some()
}

fn mpi_launcher_variable() -> Option<&'static str> {
    let set = |name: &&str| std::env::var_os(name).is_some();
    // A batch script and an interactive shell are Slurm steps too, but have no sibling tasks.
    let tasks = std::env::var("SLURM_STEP_NUM_TASKS")
        .ok()
        .filter(|tasks| tasks != "1");
    let slurm = tasks.map(|_| "SLURM_STEP_NUM_TASKS");
    ["OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK", "PMI_ID"]
        .into_iter()
        .find(set)
        .or(slurm)
}

impl dyn Boot {
    /// Collective. Every rank's `mine`, in rank order.
    pub(crate) fn gather<T: Pod>(&self, mine: T) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); self.size()];
        self.all_gather(
            bytemuck::bytes_of(&mine),
            bytemuck::cast_slice_mut(&mut all),
        )?;
        Ok(all)
    }

    /// Collective. Fails on every rank, with the first rank's cause, if `outcome` failed on any.
    pub(crate) fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        let failures = self.gather(u8::from(outcome.is_err()))?;
        let Some(culprit) = failures.iter().position(|&failed| failed != 0) else {
            return outcome;
        };
        let mut cause = <[u8; 1024]>::zeroed();
        let text = match outcome {
            Err(Error::Start(text)) => text,
            Err(error) => error.to_string(),
            Ok(_) => String::new(),
        };
        // A longer text is cut short.
        let _ = cause.as_mut_slice().write(text.as_bytes());
        let causes = self.gather(cause)?;
        let cause = String::from_utf8_lossy(&causes[culprit]);
        Err(Error::Start(format!(
            "on rank {culprit}: {}",
            cause.trim_end_matches('\0')
        )))
    }

    /// Prints `message` with this rank's number, and ends every rank with a status of 1.
    pub(crate) fn abort(&self, message: &str) -> ! {
        say(&format!("farspan: rank {}: {message}", self.rank()));
        self.exit(1)
    }

    /// Ends every rank with `status`, running no exit handlers: they might wait for other ranks.
    pub(crate) fn exit(&self, status: i32) -> ! {
        // Flushing waits for a thread that is reading a stream, and MPI may wait for a lost host.
        let _ = std::thread::Builder::new().spawn(move || {
            std::thread::sleep(GRACE);
            // SAFETY: ending the process has no precondition.
            unsafe { libc::_exit(status) }
        });
        // SAFETY: a null stream means every open one.
        unsafe { libc::fflush(std::ptr::null_mut()) };
        self.end_job(status);
        // SAFETY: ending the process has no precondition.
        unsafe { libc::_exit(status) }
    }
}

/// Superseded by [`prepare_descriptors`], which has to be called before a descriptor is made.
pub(crate) fn keep_descriptors_spare(_newest: &impl AsRawFd) {
    prepare_descriptors();
}

/// Prints a line on stderr in one write, so that the lines of different ranks do not mix.
pub(crate) fn say(line: &str) {
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}
