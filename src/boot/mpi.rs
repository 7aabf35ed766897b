//! Meeting through MPI.
//!
//! MPI's default error handler ends the job, so return codes carry no news.

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};

use mpi::ffi;

use super::{Boot, roll_call};
use crate::{Error, Result};

static JOBS_RUNNING: AtomicUsize = AtomicUsize::new(0);
/// The process in which the library has initialized MPI. A forked child must leave MPI alone.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// A private duplicate of the job's communicator.
pub(crate) struct Mpi {
    communicator: ffi::MPI_Comm,
    rank: usize,
    size: usize,
    thread_level: c_int,
    left: AtomicBool,
}

// SAFETY: the handle is a plain value, and `progress` respects the thread level.
unsafe impl Send for Mpi {}
// SAFETY: as above.
unsafe impl Sync for Mpi {}

/// The answer of an MPI function that has one `int` result.
pub(super) fn ask(query: impl FnOnce(*mut c_int) -> c_int) -> c_int {
    let mut answer = 0;
    query(&raw mut answer);
    answer
}

pub(super) fn is_initialized() -> bool {
    // SAFETY: allowed at any time.
    ask(|flag| unsafe { ffi::MPI_Initialized(flag) }) != 0
}

fn is_finalized() -> bool {
    // SAFETY: allowed at any time.
    ask(|flag| unsafe { ffi::MPI_Finalized(flag) }) != 0
}

/// MPI starts only once in a process, so it has to outlive every job.
extern "C" fn finalize_at_exit() {
    // Leaving in the middle of a job must look like the failure that it is.
    if JOBS_RUNNING.load(Ordering::Acquire) == 0
        && OWNER.load(Ordering::Acquire) == std::process::id()
        && !is_finalized()
    {
        // SAFETY: this library initialized MPI, and no job uses it any more.
        unsafe {
            roll_call::answer(true);
            ffi::MPI_Finalize();
        }
    }
}

impl Mpi {
    /// Joins `MPI_COMM_WORLD`, initializing MPI unless the application has.
    pub(super) fn world() -> Result<Self> {
        static INITIALIZING: Mutex<()> = Mutex::new(());
        let _alone = INITIALIZING.lock();
        // SAFETY: MPI is initialized at most once, and accepts null arguments.
        unsafe {
            let initializes = !is_initialized();
            if initializes {
                let (argc, argv) = (std::ptr::null_mut(), std::ptr::null_mut());
                ask(|level| ffi::MPI_Init_thread(argc, argv, ffi::RSMPI_THREAD_MULTIPLE, level));
                OWNER.store(std::process::id(), Ordering::Release);
                libc::atexit(finalize_at_exit);
            }
            if !is_finalized()
                && let Some(rank) = roll_call::answer(false)
            {
                return Err(Error::Start(format!(
                    "rank {rank} has exited instead of joining this job"
                )));
            }
            let world = Self::duplicate(ffi::RSMPI_COMM_WORLD)?;
            world.check_launcher()?;
            if !<dyn Boot>::gather(&world, u8::from(initializes))?.contains(&0) {
                roll_call::open(world.rank);
            }
            Ok(world)
        }
    }

    /// Another MPI's `mpirun` starts each process as a job of one, which would compute nonsense.
    fn check_launcher(&self) -> Result<()> {
        let variables = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"].into_iter();
        let started = variables.filter_map(|name| std::env::var(name).ok()?.parse::<usize>().ok());
        match started.max() {
            Some(started) if started > 1 && self.size == 1 => {
                self.leave();
                Err(Error::Start(format!(
                    "the launcher started {started} processes but MPI sees only one: use the \
                     mpirun of the MPI that this program was built with"
                )))
            }
            _ => Ok(()),
        }
    }

    /// Collective over `parent`.
    ///
    /// # Safety
    /// `parent` is a live communicator, and this thread may call MPI.
    pub(crate) unsafe fn duplicate(parent: ffi::MPI_Comm) -> Result<Self> {
        if !is_initialized() || is_finalized() {
            return Err(Error::Start(
                "MPI is not initialized, or already finalized".to_owned(),
            ));
        }
        // SAFETY: MPI is running, and the caller vouches for `parent`.
        unsafe {
            if ask(|flag| ffi::MPI_Comm_test_inter(parent, flag)) != 0 {
                return Err(Error::Start(
                    "a job cannot run on an intercommunicator".to_owned(),
                ));
            }
            let mut communicator = ffi::RSMPI_COMM_NULL;
            ffi::MPI_Comm_dup(parent, &mut communicator);
            JOBS_RUNNING.fetch_add(1, Ordering::AcqRel);
            Ok(Self {
                communicator,
                rank: ask(|rank| ffi::MPI_Comm_rank(communicator, rank)) as usize,
                size: ask(|size| ffi::MPI_Comm_size(communicator, size)) as usize,
                thread_level: ask(|level| ffi::MPI_Query_thread(level)),
                left: AtomicBool::new(false),
            })
        }
    }

    /// The communicator, if any thread may use it at any time.
    pub(crate) fn shared_communicator(&self) -> Option<ffi::MPI_Comm> {
        // SAFETY: a constant.
        (self.thread_level == unsafe { ffi::RSMPI_THREAD_MULTIPLE }).then_some(self.communicator)
    }

    fn is_usable(&self) -> bool {
        !self.left.load(Ordering::Acquire) && !is_finalized()
    }
}

impl Boot for Mpi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        assert_eq!(all.len(), mine.len() * self.size);
        if !self.is_usable() {
            return Err(Error::invalid("MPI was finalized before the job had ended"));
        }
        let (count, from, into) = (
            mine.len() as c_int,
            mine.as_ptr().cast(),
            all.as_mut_ptr().cast(),
        );
        // SAFETY: the communicator is live and both buffers have the lengths given.
        unsafe {
            let byte = ffi::RSMPI_UINT8_T;
            ffi::MPI_Allgather(from, count, byte, into, count, byte, self.communicator);
        }
        Ok(())
    }

    fn end_job(&self, status: i32) {
        if !is_finalized() {
            // Launchers stop forwarding output at an abort, and may lose the message before it.
            std::thread::sleep(std::time::Duration::from_millis(50));
            // SAFETY: MPI is running.
            unsafe { ffi::MPI_Abort(ffi::RSMPI_COMM_WORLD, status) };
        }
    }

    fn leave(&self) {
        if self.is_usable() {
            let mut communicator = self.communicator;
            self.left.store(true, Ordering::Release);
            // SAFETY: the duplicate is ours, and `left` stops its further use.
            unsafe { ffi::MPI_Comm_free(&mut communicator) };
        }
        JOBS_RUNNING.fetch_sub(1, Ordering::AcqRel);
    }

    fn progress(&self) {
        if !self.is_usable() {
            return;
        }
        // SAFETY: the probe runs only on a thread that the thread level allows to call MPI
        // without the application's knowledge.
        unsafe {
            let only_main = self.thread_level <= ffi::RSMPI_THREAD_FUNNELED;
            if self.shared_communicator().is_some()
                || (only_main && ask(|flag| ffi::MPI_Is_thread_main(flag)) != 0)
            {
                let (source, tag) = (ffi::RSMPI_ANY_SOURCE, 0);
                let status = ffi::RSMPI_STATUS_IGNORE;
                ask(|flag| ffi::MPI_Iprobe(source, tag, self.communicator, flag, status));
            }
        }
    }

    fn mpi(&self) -> Option<&Mpi> {
        Some(self)
    }
}
