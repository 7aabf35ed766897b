//! The library's state, from `ARMCI_Init` to `ARMCI_Finalize`.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use farspan::raw::Job;
use farspan::{Options, Result, Team};

use crate::argument;
use crate::comm::{self, Comm};
use crate::domain::Nodes;
use crate::export::abort;
use crate::group::{Group, Groups};
use crate::memory::Memory;
use crate::mutex::Locks;
use crate::synchronize::Notifications;

static LIBRARY: AtomicPtr<Library> = AtomicPtr::new(std::ptr::null_mut());
/// Initializations that have not been finalized.
static USERS: Mutex<usize> = Mutex::new(0);

pub struct Library {
    pub memory: Memory,
    pub locks: Mutex<Locks>,
    pub groups: Mutex<Groups>,
    pub world: Arc<Group>,
    pub nodes: Nodes,
    pub notifications: Notifications,
    /// Makes communicators. Programs never see it, so their messages cannot get in the way.
    pub factory: Comm,
    job: Job,
}

/// Locks `mutex`. A panic ends the job, so poison means nothing.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Library {
    /// The reference is good for one call, because no call runs beside `ARMCI_Finalize`.
    #[inline(always)]
    pub fn get() -> Result<&'static Self> {
        // SAFETY: null, or the box of `initialize`, which lives until `stop`.
        unsafe { LIBRARY.load(Ordering::Acquire).as_ref() }
            .ok_or_else(|| invalid!("ARMCI is not initialized, or already finalized"))
    }

    /// All ranks, and their one context.
    #[inline(always)]
    pub fn team(&self) -> &Team {
        self.job.world()
    }

    /// Checks a world rank.
    #[inline(always)]
    pub fn rank(&self, rank: c_int) -> Result<usize> {
        argument::rank(rank, self.memory.ranks())
    }

    fn start(parent: Comm) -> Result<Self> {
        let options = Options::from_env()?;
        let job = if parent == Comm::world()? {
            // This way also notices the launcher of another MPI.
            Job::start(options)?
        } else {
            Job::start_on(options, farspan::raw::mpi::Comm(parent.0))?
        };
        let team = job.world();
        if team.size() != parent.size() {
            return Err(invalid!("start ARMCI programs with mpirun or srun"));
        }
        let world = Arc::new(Group::joined(team.clone(), parent.duplicate())?);
        Ok(Self {
            memory: Memory::new(team)?,
            locks: Mutex::default(),
            groups: Mutex::new(Groups::new(&world)),
            world,
            nodes: Nodes::of(team)?,
            notifications: Notifications::new(team)?,
            factory: parent.duplicate(),
            job,
        })
    }
}

/// MPI starts only once in a process, so if the library starts it, it lasts until the exit.
fn start_mpi() {
    extern "C" fn at_exit() {
        // Leaving in the middle of a job must look like the failure that it is.
        if Library::get().is_err() {
            comm::finalize();
        }
    }
    if comm::initialize() {
        // SAFETY: the library is never unloaded, so the function stays.
        unsafe { libc::atexit(at_exit) };
    }
}

/// Collective over `parent`, or else over all ranks.
fn initialize(parent: Option<Comm>) -> Result<()> {
    static HOOK: Once = Once::new();
    let mut users = lock(&USERS);
    if *users == 0 {
        start_mpi();
        let parent = parent.unwrap_or(Comm::world()?);
        if parent == Comm::null() {
            return Err(invalid!("the communicator is MPI_COMM_NULL"));
        }
        let library = Box::new(Library::start(parent)?);
        LIBRARY.store(Box::into_raw(library), Ordering::Release);
        HOOK.call_once(|| comm::before_finalize(finalize_with_mpi));
    }
    *users += 1;
    Ok(())
}

/// Collective. Undoes up to `count` initializations.
fn finalize(count: usize) -> Result<()> {
    let mut users = lock(&USERS);
    if (1..=count).contains(&users) {
        stop()?;
    }
    *users = users.saturating_sub(count);
    Ok(())
}

/// A program that leaves out `ARMCI_Finalize` must not take a data server away from the others.
fn finalize_with_mpi() {
    if let Err(error) = finalize(usize::MAX) {
        abort(&format!("MPI_Finalize: {error}"), 1);
    }
}

fn stop() -> Result<()> {
    let library = Library::get()?;
    // Other ranks may be waiting for a mutex that this one never unlocked.
    drop(std::mem::take(&mut *lock(&library.locks)));
    library.job.finish()?;
    lock(&library.groups).free_all();
    library.factory.free();
    // SAFETY: the box of `initialize`, which no other call is using.
    drop(unsafe { Box::from_raw(LIBRARY.swap(std::ptr::null_mut(), Ordering::AcqRel)) });
    Ok(())
}

unsafe fn error(message: *const c_char, code: c_int) -> Result<()> {
    // SAFETY: the caller's promise.
    let message = (!message.is_null()).then(|| unsafe { CStr::from_ptr(message) });
    let message = message.unwrap_or_default().to_string_lossy();
    abort(&format!("ARMCI_Error: {message} (code {code})"), code)
}

fn give_up(code: c_int) -> Result<()> {
    abort(&format!("armci_msg_abort({code})"), code)
}

type Arguments = *mut *mut *mut c_char;

exports! { "P":
    fn ARMCI_Init() -> c_int = initialize(None);
    fn ARMCI_Init_args(_argc: *mut c_int, _argv: Arguments) -> c_int = initialize(None);
    fn ARMCI_Init_thread(_level: c_int) -> c_int = initialize(None);
    fn ARMCI_Init_thread_comm(_level: c_int, comm: Comm) -> c_int = initialize(Some(comm));
    // Global Arrays goes on only if this is not zero.
    fn ARMCI_Init_mpi_comm(comm: Comm) -> c_int = initialize(Some(comm)).map(|()| 1);
    fn ARMCI_Initialized() -> c_int = Ok(c_int::from(!LIBRARY.load(Ordering::Acquire).is_null()));
    fn ARMCI_Finalize() -> c_int = finalize(1);
    // The system takes back everything that a job holds, however it ends.
    fn ARMCI_Cleanup() = Ok(());
    fn ARMCI_Error(message: *const c_char, code: c_int) = error(message, code);
}

exports! { "p":
    fn armci_msg_init(_argc: *mut c_int, _argv: Arguments) = {
        start_mpi();
        Ok(())
    };
    fn armci_msg_finalize() = finalize(usize::MAX).map(|()| comm::finalize());
    fn armci_msg_abort(code: c_int) = give_up(code);
}
