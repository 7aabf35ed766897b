//! The library's state, from `shmem_init` to `shmem_finalize`.

use std::fmt::Display;
use std::iter::zip;
use std::sync::{Mutex, OnceLock};

use farspan::cuda::Gpu;
use farspan::raw::{self, AddressMap, Job, Singleton, lock};
use farspan::{Options, Result, Team};

use crate::active_sets::ActiveSets;
use crate::call::Call;
use crate::contexts::Contexts;
use crate::environment;
use crate::executable::Executable;
use crate::exit::GlobalExit;
use crate::handles::Handles;
use crate::heap::Heap;
use crate::symmetric::{Region, Starts, SymmetricMemory};
use crate::teams::Teams;

// SAFETY: a reference lasts for one call, and OpenSHMEM allows no call beside `shmem_finalize`.
static LIBRARY: Singleton<Library> = unsafe { Singleton::new() };

pub struct Library {
    pub memory: SymmetricMemory,
    pub contexts: Contexts,
    pub teams: Teams,
    pub active_sets: ActiveSets,
    pub heap: Mutex<Heap>,
    /// Opened by the first routine that needs it.
    pub gpu: OnceLock<Gpu>,
    pub global_exit: GlobalExit,
    debugging: bool,
    process: u32,
    job: Job,
}

impl Library {
    #[inline(always)]
    pub fn running() -> Option<&'static Self> {
        LIBRARY.get()
    }

    #[inline(always)]
    pub fn get() -> Result<&'static Self> {
        Self::running().ok_or_else(|| invalid!("called before shmem_init or after shmem_finalize"))
    }

    /// [`get`](Self::get) for a routine that waits. Short waits never reach the interrupt check,
    /// and a PE that makes one after another must still hear of a global exit.
    #[inline(always)]
    pub fn before_wait() -> Result<&'static Self> {
        Self::get().inspect(|library| library.global_exit.flush_if_asked())
    }

    #[inline(always)]
    pub fn world(&self) -> &Team {
        self.job.world()
    }

    /// Collective, unless the GPU is open.
    pub fn open_gpu(&self) -> Result<&Gpu> {
        match self.gpu.get() {
            Some(gpu) => Ok(gpu),
            None => Gpu::new(self.world()).map(|gpu| self.gpu.get_or_init(|| gpu)),
        }
    }

    /// Explains, under `SHMEM_DEBUG`, a failure that the program sees only as a return value.
    pub fn debug(&self, call: &Call, message: impl Display) {
        if self.debugging {
            call.report(format_args!("PE {}: {message}", self.world().rank()));
        }
    }

    /// Collective, unless the library is running.
    pub fn initialize() -> Result<()> {
        LIBRARY.initialize(Self::start)
    }

    fn start() -> Result<Self> {
        environment::check_symmetric_size()?;
        let executable = Executable::find();
        // SAFETY: the executable stays loaded, and its threads leave its globals alone meanwhile.
        let (job, allocations) =
            unsafe { raw::start_sharing_globals(Options::from_env()?, &executable.writable) }?;
        // SAFETY: a reference lasts for one call, and OpenSHMEM forbids freeing an object, or
        // destroying a team or a context, that another thread is using.
        let (regions, teams, contexts) =
            unsafe { (AddressMap::new(), AddressMap::new(), AddressMap::new()) };
        let (world, globals) = (job.world(), allocations.len());
        let mut programs = vec![0; world.size()];
        world.fcollect(&[executable.identity()], &mut programs)?;
        let is_same = |pe: usize| programs[pe] == programs[world.rank()];
        let memory = SymmetricMemory {
            regions,
            constants: executable.constant,
            other_programs: (0..world.size()).filter(|&pe| !is_same(pe)).collect(),
        };
        for (number, (pages, allocation)) in (1..).zip(zip(executable.writable, allocations)) {
            let region = Region {
                allocation,
                number,
                starts: match &memory.other_programs[..] {
                    [] => Starts::AtZero,
                    others => Starts::NotOn(others.into()),
                },
                objects: Box::default(),
            };
            memory.insert(pages, region);
        }
        Ok(Self {
            memory,
            contexts: Contexts::new(world, Handles(contexts)),
            teams: Teams::new(world, Handles(teams))?,
            active_sets: ActiveSets::new(world)?,
            heap: Mutex::new(Heap::new(world, globals)),
            gpu: OnceLock::new(),
            global_exit: GlobalExit::new(world)?,
            debugging: environment::is_debugging(),
            process: std::process::id(),
            job,
        })
    }

    /// A barrier that undoes up to `count` initializations. It does nothing if the library is not
    /// running, or in a forked child.
    pub fn finalize(count: usize) -> Result<()> {
        if Self::running().is_none_or(|library| library.process != std::process::id()) {
            return Ok(());
        }
        LIBRARY.finalize(count, |library| {
            library.contexts.destroy_all(None);
            library.world().barrier()?;
            // The globals keep the arena's file alive, so its other pages must be given back.
            lock(&library.heap).release_all(&library.memory)?;
            library.job.finish()
        })?;
        Self::running().map_or(Ok(()), |library| library.world().barrier())
    }
}
