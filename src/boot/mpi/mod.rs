//! Starting a job through MPI, and the life of an MPI that the library has initialized itself.

mod calls;
mod imports;
pub(crate) mod profiling;

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, RwLock, TryLockError};
use std::time::Duration;

pub(crate) use calls::check;
pub(super) use calls::is_initialized;
pub use calls::{Comm, before_finalize, end_job, finalize, is_undefined};
use mpi::{Threading, ffi};

use super::{Boot, IN_COLLECTIVE, environment, lock, prepare_descriptors, say, watchdog};
use crate::{Error, Result};

/// Counts each [`MpiUse`], and has `EXITING` set once the process finalizes MPI at its exit.
static USES: AtomicUsize = AtomicUsize::new(0);
const EXITING: usize = 1 << (usize::BITS - 1);
/// The process in which the library has initialized MPI. A forked child must leave MPI alone.
static OWNER: AtomicU32 = AtomicU32::new(0);
/// Whoever uses a job's communicator holds this for reading, so that `MPI_Finalize` waits for that.
static IS_FINALIZING: RwLock<bool> = RwLock::new(false);
/// The jobs whose own threads call MPI at any time.
static JOBS_SHARING: AtomicUsize = AtomicUsize::new(0);
/// At `MPI_THREAD_SERIALIZED`, held by a wait or a solver that calls MPI.
static SERIALIZER: Mutex<()> = Mutex::new(());

/// Keeps the process from finalizing MPI at its exit: a job, the start of one, or a solver.
pub(crate) struct MpiUse(());

impl MpiUse {
    pub(crate) fn new() -> Result<Self> {
        let (before, this) = (USES.fetch_add(1, Ordering::AcqRel), Self(()));
        (before & EXITING == 0).then_some(this).ok_or(Error::Ended)
    }
}

impl Drop for MpiUse {
    fn drop(&mut self) {
        USES.fetch_sub(1, Ordering::AcqRel);
    }
}

/// Runs at the start of `MPI_Finalize`.
fn stop_using_mpi() {
    if JOBS_SHARING.load(Ordering::Acquire) != 0 {
        say("farspan: MPI was finalized while a job on the MPI link was running");
        end_job(1);
    }
    *IS_FINALIZING
        .write()
        .unwrap_or_else(PoisonError::into_inner) = true;
}

/// Refuses a thread that MPI's thread level never lets call it.
fn check_thread() -> Result<()> {
    if !calls::is_running()
        || calls::thread_level()? >= Threading::Serialized
        || calls::is_main_thread()?
    {
        return Ok(());
    }
    Err(Error::Start(
        "below MPI_THREAD_SERIALIZED, only the thread that initialized MPI may start or end a job"
            .to_owned(),
    ))
}

/// Starts MPI unless the program has, and says whether it did. MPI starts only once in a process,
/// so it then outlives every job, and is finalized at the exit.
pub fn initialize() -> Result<bool> {
    static INITIALIZING: Mutex<()> = Mutex::new(());
    let _only_thread = lock(&INITIALIZING);
    if is_initialized() {
        return Ok(false);
    }
    prepare_descriptors();
    let start = || calls::start(finalize_at_exit);
    let is_ours = watchdog::start_or_end(*calls::TIMEOUT, None, "call MPI_Init", &|| {}, start)?;
    OWNER.store(u32::from(is_ours) * std::process::id(), Ordering::Release);
    Ok(is_ours)
}

pub(crate) extern "C" fn finalize_at_exit() {
    // An exit in the middle of a job has to look like a failure to the launcher.
    if OWNER.load(Ordering::Acquire) == std::process::id()
        && calls::is_running()
        && (USES.compare_exchange(0, EXITING, Ordering::AcqRel, Ordering::Acquire)).is_ok()
    {
        // No time-out applies, since the other ranks may compute for long after the last job.
        let finish = || vote(true).and_then(|_| finalize());
        if let Err(error) = watchdog::run(None, None, &String::new, &|| {}, finish) {
            say(&format!("farspan: at exit: {error}"));
            end_job(1);
        }
    }
}

/// Lets ranks that start another job learn that a rank has exited instead.
///
/// That rank would wait in `MPI_Finalize`, where its launcher sees nothing wrong, and the others
/// would wait for it for ever. So after the first job all ranks vote before they do either.
enum ExitVote {
    /// The program owns MPI, or there has been no job yet.
    Unused,
    Open(Comm),
    Exited(usize),
}

static EXIT_VOTE: Mutex<ExitVote> = Mutex::new(ExitVote::Unused);

/// Collective while the vote is open. Returns a rank that has exited or is exiting.
fn vote(exiting: bool) -> Result<Option<usize>> {
    let mut vote = lock(&EXIT_VOTE);
    if let ExitVote::Open(comm) = *vote {
        let rank = comm.minimum(if exiting {
            comm.rank()? as i32
        } else {
            i32::MAX
        })?;
        if rank != i32::MAX {
            *vote = ExitVote::Exited(rank as usize);
        }
    }
    Ok(match *vote {
        ExitVote::Exited(rank) => Some(rank),
        _ => None,
    })
}

/// A private duplicate of the job's communicator.
pub struct Mpi {
    comm: Comm,
    rank: usize,
    size: usize,
    thread_level: Threading,
    /// `None` once it has left. Whoever uses `comm` holds this for reading, so that `leave` cannot
    /// free it meanwhile.
    running: RwLock<Option<ManuallyDrop<MpiUse>>>,
    /// Has a reference for each [`loan`](Self::loan).
    loans: Arc<()>,
    /// Whether it counts in `JOBS_SHARING`.
    is_shared: AtomicBool,
}

impl Mpi {
    /// Joins `MPI_COMM_WORLD`, initializing MPI unless the program has.
    pub(super) fn world(timeout: Option<Duration>) -> Result<Self> {
        // The ranks could pair their threads' jobs in different ways.
        static STARTING: Mutex<()> = Mutex::new(());
        let only_thread = STARTING.try_lock();
        if let Err(TryLockError::WouldBlock) = only_thread {
            let cause =
                "`run` cannot be called by two threads at once, as the default test harness does";
            return Err(Error::Start(cause.to_owned()));
        }
        let _starting = MpiUse::new()?;
        check_thread()?;
        timed(timeout, || {
            let (initializes, comm) = (initialize()?, running_world()?);
            if let Some(rank) = vote(false)? {
                return Err(Error::Start(format!(
                    "rank {rank} has exited instead of joining this job"
                )));
            }
            let world = Self::duplicate(comm, timeout)?;
            if !<dyn Boot>::gather(&world, u8::from(initializes))?.contains(&0) {
                *lock(&EXIT_VOTE) = ExitVote::Open(comm.duplicate()?);
            }
            Ok(world)
        })
    }

    /// Collective over `parent`.
    pub(crate) fn duplicate(parent: Comm, timeout: Option<Duration>) -> Result<Self> {
        let running = MpiUse::new()?;
        check_thread()?;
        // The size of `parent` would prove nothing: the program may have chosen a small one.
        if running_world()?.size()? == 1 {
            environment::check_launched_alone()?;
        }
        if parent.is_intercommunicator()? {
            return Err(Error::Start(
                "a job cannot run on an intercommunicator".to_owned(),
            ));
        }
        prepare_descriptors();
        // MPI runs these hooks last first, so a C library's own still finds MPI usable.
        static HOOK: OnceLock<bool> = OnceLock::new();
        if !HOOK.get_or_init(|| before_finalize(stop_using_mpi).is_ok()) {
            return Err(Error::Start(
                "MPI refuses an attribute on MPI_COMM_SELF".to_owned(),
            ));
        }
        let comm = timed(timeout, || parent.duplicate())?;
        Ok(Self {
            comm,
            rank: comm.rank()?,
            size: comm.size()?,
            thread_level: calls::thread_level()?,
            // A job that is dropped without its end has not ended for the other ranks.
            running: RwLock::new(Some(ManuallyDrop::new(running))),
            loans: Arc::default(),
            is_shared: AtomicBool::new(false),
        })
    }

    pub(crate) fn communicator(&self) -> Comm {
        self.comm
    }

    /// For a use of the communicator that the job's end cannot wait for. If the loan is still held
    /// then, the communicator is never freed.
    pub(crate) fn loan(&self) -> Result<Arc<()>> {
        self.if_usable(|| self.loans.clone()).ok_or(Error::Ended)
    }

    /// The communicator, if any thread may use it at any time. MPI must then outlast the job.
    pub(crate) fn shared_communicator(&self) -> Option<ffi::MPI_Comm> {
        let may_share = self.thread_level == Threading::Multiple;
        if may_share && !self.is_shared.swap(true, Ordering::AcqRel) {
            JOBS_SHARING.fetch_add(1, Ordering::AcqRel);
        }
        may_share.then_some(self.comm.0)
    }

    /// Keeps the library's waits on all threads out of MPI, where the thread level asks for that.
    #[cfg_attr(not(feature = "scalapack"), expect(dead_code))]
    pub(crate) fn exclude_waits(&self) -> Option<MutexGuard<'static, ()>> {
        (self.thread_level == Threading::Serialized).then(|| lock(&SERIALIZER))
    }

    /// Collective over `ranks` alone. A new communicator of these ranks of the job.
    #[cfg(feature = "scalapack")]
    pub(crate) fn include(&self, ranks: &[std::ffi::c_int]) -> Result<Comm> {
        self.loan().and_then(|_held| self.comm.include(ranks))
    }

    /// Whether the thread level lets this thread call MPI during a collective.
    #[cfg(feature = "scalapack")]
    pub(crate) fn may_call(&self) -> bool {
        self.thread_level >= Threading::Serialized || calls::is_main_thread().unwrap_or(false)
    }

    /// Runs `call`, unless the communicator has been freed or MPI finalized.
    fn if_usable<R>(&self, call: impl FnOnce() -> R) -> Option<R> {
        let running = self.running.read().unwrap_or_else(PoisonError::into_inner);
        let is_finalizing = IS_FINALIZING.read().unwrap_or_else(PoisonError::into_inner);
        (running.is_some() && !*is_finalizing && calls::is_running()).then(call)
    }

    /// Calls into MPI if the thread level lets this thread do so without the program's knowledge.
    fn progress_if_allowed(&self) -> Result<()> {
        match self.thread_level {
            Threading::Multiple => self.comm.progress(),
            // Another thread may be inside MPI during a get or a lock. But collectives count as MPI
            // calls, as they do in ARMCI-MPI, so the program keeps them apart from its own.
            Threading::Serialized if IN_COLLECTIVE.get() => {
                (SERIALIZER.try_lock()).map_or(Ok(()), |_only_thread| self.comm.progress())
            }
            Threading::Single | Threading::Funneled if calls::is_main_thread()? => {
                self.comm.progress()
            }
            _ => Ok(()),
        }
    }

    fn abort_on_error(&self, outcome: Result<()>) {
        if let Err(error) = outcome {
            <dyn Boot>::abort(self, &error.to_string());
        }
    }
}

fn running_world() -> Result<Comm> {
    Comm::world().map_err(|error| Error::Start(error.to_string()))
}

fn timed<R>(timeout: Option<Duration>, call: impl FnOnce() -> R) -> R {
    let rank = Comm::world().and_then(Comm::rank).ok();
    watchdog::start_or_end(timeout, rank, "start the job", &|| calls::abort(1), call)
}

impl Boot for Mpi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        self.if_usable(|| check_thread().and_then(|()| self.comm.all_gather(mine, all)))
            .unwrap_or_else(|| Err(Error::invalid("MPI was finalized before the job had ended")))
    }

    fn abort_job(&self, status: i32) {
        calls::abort(status);
    }

    fn leave(&self) {
        let mut running = self.running.write().unwrap_or_else(PoisonError::into_inner);
        let was_running = running.take().map(ManuallyDrop::into_inner);
        let is_lent = Arc::strong_count(&self.loans) > 1;
        std::sync::atomic::fence(Ordering::Acquire);
        if was_running.is_some() && !is_lent && calls::is_running() {
            // SAFETY: the transports have stopped, and every other use has a loan or checks `running`.
            self.abort_on_error(unsafe { self.comm.free() });
        }
        let was_shared = self.is_shared.swap(false, Ordering::AcqRel);
        JOBS_SHARING.fetch_sub(was_shared.into(), Ordering::AcqRel);
    }

    fn progress(&self) {
        self.if_usable(|| self.abort_on_error(self.progress_if_allowed()));
    }

    fn mpi(&self) -> Option<&Mpi> {
        Some(self)
    }
}
