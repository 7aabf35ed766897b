//! The library's state, from `ARMCI_Init` to `ARMCI_Finalize`.

use std::ffi::c_int;

use farspan::raw::mpi::{self, Comm};
use farspan::raw::{AddressMap, Job, Singleton};
use farspan::{Options, Result, Team};

use crate::argument;
use crate::group::{Groups, mpi_null, mpi_world};
use crate::memory::{Memory, PAGES};
use crate::mutex::Locks;
use crate::notify::Notifications;

// SAFETY: a reference lasts for one call, and ARMCI allows no call beside `ARMCI_Finalize`.
static LIBRARY: Singleton<Library> = unsafe { Singleton::new() };

pub struct Library {
    pub memory: Memory,
    pub locks: Locks,
    pub groups: Groups,
    pub notifications: Notifications,
    job: Job,
}

impl Library {
    #[inline(always)]
    pub fn get() -> Result<&'static Self> {
        (LIBRARY.get()).ok_or_else(|| invalid!("ARMCI is not initialized, or already finalized"))
    }

    /// For the calls that also work outside a job.
    pub fn current() -> Option<&'static Self> {
        LIBRARY.get()
    }

    /// All ranks, and their one context.
    #[inline(always)]
    pub fn team(&self) -> &Team {
        self.job.world()
    }

    /// Checks a world rank.
    #[inline(always)]
    pub fn rank(&self, rank: c_int) -> Result<usize> {
        argument::rank(rank, self.team().size())
    }

    /// Collective over `parent`, or else over all ranks.
    pub fn initialize(parent: Option<Comm>) -> Result<()> {
        LIBRARY.initialize(|| {
            mpi::initialize()?;
            Self::start(parent.unwrap_or(mpi_world()?))
        })
    }

    fn start(parent: Comm) -> Result<Self> {
        if parent == mpi_null() {
            return Err(invalid!("the communicator is MPI_COMM_NULL"));
        }
        let options = Options::from_env()?;
        let job = if parent == mpi_world()? {
            // This way also notices the built-in launcher.
            Job::start(options)?
        } else {
            Job::start_on(options, parent)?
        };
        let team = job.world();
        if team.size() != parent.size()? {
            return Err(invalid!("start ARMCI programs with mpirun or srun"));
        }
        Ok(Self {
            groups: Groups::new(team, parent)?,
            // SAFETY: a reference lasts for one call, and no thread frees what another addresses.
            memory: Memory::new(team, || unsafe { AddressMap::new() }),
            locks: Locks::default(),
            notifications: Notifications::new(team)?,
            job,
        })
    }

    /// Collective. Undoes up to `count` initializations.
    pub fn finalize(count: usize) -> Result<()> {
        LIBRARY.finalize(count, |library| {
            PAGES.clear();
            // Other ranks may be waiting for a mutex that this one never unlocked.
            library.locks.clear();
            library.job.finish()?;
            library.groups.free_all()
        })
    }
}
