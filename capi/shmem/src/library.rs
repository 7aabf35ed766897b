//! The library's state, from `shmem_init` to `shmem_finalize`, and the queries about it.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering};
use std::sync::{Mutex, Once};

use farspan::raw::{self, Job};
use farspan::{Options, Result, Team};

use crate::active_sets::ActiveSets;
use crate::call::Call;
use crate::executable::Executable;
use crate::heap::Heap;
use crate::symmetric::{PageMap, Region};
use crate::teams::{TeamHandle, Teams};
use crate::{environment, lock};

unsafe extern "C" {
    safe fn farspan_shmem_print_by_lines();
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

pub struct Library {
    pub pages: PageMap,
    pub teams: Teams,
    pub active_sets: ActiveSets,
    pub heap: Mutex<Heap>,
    constants: Vec<Range<usize>>,
    /// `pages` points to these.
    _globals: Vec<Region>,
    debugging: bool,
    process: u32,
    job: Job,
}

static LIBRARY: AtomicPtr<Library> = AtomicPtr::new(null_mut());
/// How many calls of `shmem_init` still await their `shmem_finalize`.
static STARTS: Mutex<usize> = Mutex::new(0);
/// Programs print these after `shmem_finalize` too.
static MY_PE: AtomicI32 = AtomicI32::new(-1);
static N_PES: AtomicI32 = AtomicI32::new(-1);

impl Library {
    #[inline(always)]
    pub fn running() -> Option<&'static Self> {
        // SAFETY: it lives until `shmem_finalize`, during which no other call may be under way.
        unsafe { LIBRARY.load(Ordering::Acquire).as_ref() }
    }

    #[inline(always)]
    pub fn get(call: &Call) -> &'static Self {
        Self::running()
            .unwrap_or_else(|| call.fail("called before shmem_init or after shmem_finalize"))
    }

    #[inline(always)]
    pub fn world(&self) -> &Team {
        self.job.world()
    }

    /// Whether `bytes` at `address` are a constant of the executable, and so equal on every PE.
    pub fn is_constant(&self, address: usize, bytes: usize) -> bool {
        let holds = |range: &Range<usize>| range.contains(&address) && bytes <= range.end - address;
        self.constants.iter().any(holds)
    }

    /// Explains, under `SHMEM_DEBUG`, a failure that the program sees only as a return value.
    pub fn debug(&self, call: &Call, message: impl std::fmt::Display) {
        if self.debugging {
            call.report(format_args!("PE {}: {message}", self.world().rank()));
        }
    }

    fn start() -> Result<Self> {
        environment::check_symmetric_size()?;
        let Executable { writable, constant } = Executable::find();
        // SAFETY: the executable stays loaded, and its threads leave its globals alone meanwhile.
        let (job, adopted) = unsafe { raw::start_adopting(Options::from_env()?, &writable) }?;
        let region = |(pages, allocation): (Range<usize>, _)| Region {
            start: pages.start,
            bytes: pages.len(),
            allocation,
            skews: Box::default(),
        };
        let globals: Vec<Region> = writable.into_iter().zip(adopted).map(region).collect();
        let pages = PageMap::new();
        // SAFETY: the list never changes, and is dropped after the map.
        globals
            .iter()
            .for_each(|region| unsafe { pages.insert(region) });
        Ok(Self {
            pages,
            teams: Teams::new(job.world())?,
            active_sets: ActiveSets::new(job.world())?,
            heap: Mutex::default(),
            constants: constant,
            _globals: globals,
            debugging: environment::is_debugging(),
            process: std::process::id(),
            job,
        })
    }

    fn finish(&self, call: &Call) {
        self.teams.destroy_contexts();
        call.check(self.world().barrier());
        // The globals keep the arena's file alive, so its other pages must be given back.
        call.check(lock(&self.heap).release_all(self));
        call.check(self.job.finish());
        // SAFETY: `start` made it from a box, and no other call is under way.
        drop(unsafe { Box::from_raw(LIBRARY.swap(null_mut(), Ordering::AcqRel)) });
    }
}

/// Older programs end without `shmem_finalize`. One that fails must not wait for the others.
extern "C" fn finish_at_exit(status: c_int, _: *mut c_void) {
    let is_pe = |library: &&Library| library.process == std::process::id();
    if let Some(library) = Library::running().filter(is_pe).filter(|_| status == 0) {
        library.finish(&Call::AT_EXIT);
    }
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_loaded() {
    raw::keep_forks_private();
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_is_running() -> c_int {
    Library::running().is_some().into()
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_start(call: &Call, may_fail: c_int) -> c_int {
    let mut starts = lock(&STARTS);
    if *starts == 0 {
        let library = match Library::start() {
            Ok(library) => &*Box::leak(Box::new(library)),
            Err(error) if may_fail == 0 => call.fail(error),
            Err(error) => {
                call.report(error);
                return 1;
            }
        };
        LIBRARY.store(std::ptr::from_ref(library).cast_mut(), Ordering::Release);
        let world = library.world();
        MY_PE.store(world.rank() as c_int, Ordering::Relaxed);
        N_PES.store(world.size() as c_int, Ordering::Relaxed);
        static FIRST: Once = Once::new();
        FIRST.call_once(|| {
            // SAFETY: the handler lives as long as this library. MPI's was registered before it,
            // and so runs after it.
            unsafe { on_exit(finish_at_exit, null_mut()) };
            farspan_shmem_print_by_lines();
            if world.rank() == 0 {
                environment::print_information();
            }
        });
        let node = call.check(world.node_of(world.rank()));
        library.debug(
            call,
            format_args!("one of {}, on node {node}", world.size()),
        );
    }
    *starts += 1;
    0
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_finalize(call: &Call) {
    // After the handler above, a program's own exit handler may still call this.
    let Some(library) = Library::running().filter(|library| library.process == std::process::id())
    else {
        return;
    };
    let mut starts = lock(&STARTS);
    *starts -= 1;
    if *starts == 0 {
        library.finish(call);
    } else {
        call.check(library.world().barrier());
    }
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_global_exit(_: &Call, status: c_int) -> ! {
    match Library::running() {
        Some(library) => raw::exit(library.world(), status),
        None => std::process::exit(status),
    }
}

fn known(call: &Call, number: &AtomicI32) -> c_int {
    match number.load(Ordering::Relaxed) {
        -1 => call.fail("called before shmem_init"),
        number => number,
    }
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_my_pe(call: &Call) -> c_int {
    known(call, &MY_PE)
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_n_pes(call: &Call) -> c_int {
    known(call, &N_PES)
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_pe_accessible(call: &Call, pe: c_int) -> c_int {
    (0..known(call, &N_PES)).contains(&pe).into()
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_addr_accessible(call: &Call, address: *const u8, pe: c_int) -> c_int {
    let library = Library::get(call);
    let symmetric =
        library.pages.find(address.addr()).is_some() || library.is_constant(address.addr(), 1);
    c_int::from(symmetric) & farspan_shmem_pe_accessible(call, pe)
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_team_ptr(
    call: &Call,
    team: TeamHandle,
    address: *mut u8,
    pe: c_int,
) -> *mut u8 {
    let library = Library::get(call);
    let pointer = || {
        let pe = team.get(call)?.team.world_rank(pe as usize).ok()?;
        let Some(region) = library.pages.find(address.addr()) else {
            return library.is_constant(address.addr(), 1).then_some(address);
        };
        // The caller's globals are mapped twice, and it should get the address that it knows.
        if pe == library.world().rank() {
            Some(address)
        } else {
            region.pointer(address.addr(), pe)
        }
    };
    pointer().unwrap_or(null_mut())
}
