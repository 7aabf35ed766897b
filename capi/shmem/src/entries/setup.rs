//! Starting and ending the library, and the queries about it.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Once;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use farspan::{Result, raw};

use crate::call::Call;
use crate::environment;
use crate::library::Library;
use crate::teams::TeamHandle;

/// Programs print these after `shmem_finalize` too.
static MY_PE: AtomicI32 = AtomicI32::new(-1);
static N_PES: AtomicI32 = AtomicI32::new(-1);

/// An exit handler that a shared library's constructor registers runs after the destructors, too
/// late to give them the status. `exit` first drops its thread's values, so this registers it again.
struct AtThreadEnd;

impl Drop for AtThreadEnd {
    fn drop(&mut self) {
        super::farspan_shmem_ask_for_exit_status();
    }
}

thread_local!(static AT_THREAD_END: AtThreadEnd = const { AtThreadEnd });

fn known(number: &AtomicI32) -> Result<c_int> {
    match number.load(Relaxed) {
        -1 => Err(invalid!("called before shmem_init")),
        number => Ok(number),
    }
}

fn initialize(call: &Call) -> Result<()> {
    static FIRST: Once = Once::new();
    let was_running = Library::running().is_some();
    Library::initialize()?;
    let library = Library::get()?;
    let world = library.world();
    MY_PE.store(world.rank() as c_int, Relaxed);
    N_PES.store(world.size() as c_int, Relaxed);
    FIRST.call_once(|| {
        super::farspan_shmem_first_start();
        let _ = AT_THREAD_END.try_with(|_| ());
        raw::set_interrupt_check(|| {
            Library::running().inspect(|library| library.global_exit.flush_if_asked());
            false
        });
        if world.rank() == 0 {
            environment::print_information();
        }
    });
    if !was_running {
        // SAFETY: the start of the job has just called MPI on this thread.
        unsafe { raw::before_mpi_finalize(world, finalize_with_mpi) }?;
        let (pes, node) = (world.size(), world.node_of(world.rank())?);
        library.debug(call, format_args!("one of {pes}, on node {node}"));
    }
    Ok(())
}

/// The job needs MPI to end, so it cannot wait for the exit if the program finalizes MPI first.
fn finalize_with_mpi() {
    if let (Err(error), Some(library)) = (Library::finalize(usize::MAX), Library::running()) {
        library.world().abort(&format!("MPI_Finalize: {error}"));
    }
}

fn exit(status: c_int) -> Result<()> {
    match Library::running() {
        Some(library) => library.global_exit.exit(status),
        None => std::process::exit(status),
    }
}

fn pointer(library: &Library, address: *mut u8, pe: usize) -> Option<*mut u8> {
    match library.memory.find(address.addr()) {
        // The caller's globals are mapped twice, and it should get the address that it knows.
        Some(_) if pe == library.world().rank() => Some(address),
        Some(location) => location.pointer_on(pe),
        None => (library.memory.is_constant(address.addr(), 1, pe)).then_some(address),
    }
}

entries! {
    fn loaded(call) = {
        raw::keep_forks_private();
        Ok(())
    };
    fn start(call) = initialize(call);
    fn try_start(call) -> c_int
        = Ok(c_int::from(initialize(call).map_err(|error| call.report(error)).is_err()));
    fn is_running(call) -> c_int = Ok(c_int::from(Library::running().is_some()));
    fn finalize(call) = Library::finalize(1);
    fn unloading(call, status: c_int) = {
        // Older programs end without `shmem_finalize`. One that fails must not wait for the others.
        if status == 0 {
            Library::finalize(usize::MAX)?;
        }
        // SAFETY: the process is exiting, and its job has ended.
        unsafe { raw::finalize_mpi_at_exit() };
        Ok(())
    };
    fn global_exit(call, status: c_int) = exit(status);

    fn my_pe(call) -> c_int = known(&MY_PE);
    fn n_pes(call) -> c_int = known(&N_PES);
    fn pe_accessible(call, pe: c_int) -> c_int = Ok(c_int::from((0..known(&N_PES)?).contains(&pe)));
    fn addr_accessible(call, address: usize, pe: c_int) -> c_int = {
        let (library, pe) = (Library::get()?, pe as usize);
        Ok(c_int::from(pe < library.world().size() && match library.memory.find(address) {
            Some(location) => location.on(pe).is_ok(),
            None => library.memory.is_constant(address, 1, pe),
        }))
    };
    fn team_ptr(call, team: TeamHandle, address: *mut u8, pe: c_int) -> *mut u8 = {
        let library = Library::get()?;
        let pe = library.teams.get(team)?.and_then(|entry| entry.team.world_rank(pe as usize).ok());
        Ok(pe.and_then(|pe| pointer(library, address, pe)).unwrap_or(null_mut()))
    };
}
