//! The process's one job: its start and end, and the launcher.

use std::ffi::{OsString, c_int, c_void};
use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use farspan::raw::{self, Boot, Job, lock};
use farspan::{Options, Result};
use pyo3::prelude::*;

use crate::error::exception;
use crate::team::Team;
use crate::{deferred, wait};

/// How long a rank that exits with an error leaves the others to write their own messages.
const TIME_FOR_OTHERS: Duration = Duration::from_secs(1);

struct Running {
    job: Job,
    bootstrap: Option<Arc<Bootstrap>>,
}

static RUNNING: Mutex<Option<Arc<Running>>> = Mutex::new(None);

fn running() -> Option<Arc<Running>> {
    lock(&RUNNING).clone()
}

/// The package's wrapper of an mpi4py communicator.
#[derive(FromPyObject)]
pub struct Bootstrap {
    rank: usize,
    size: usize,
    all_gather: Py<PyAny>,
    abort: Py<PyAny>,
    progress: Py<PyAny>,
}

impl Boot for Bootstrap {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        let gather = |py: Python| self.all_gather.call1(py, (mine,))?.extract::<Vec<u8>>(py);
        let cause = match Python::try_attach(gather) {
            Some(Ok(bytes)) if bytes.len() == all.len() => {
                all.copy_from_slice(&bytes);
                return Ok(());
            }
            Some(Ok(bytes)) => format!("it gave {} bytes for {}", bytes.len(), all.len()),
            Some(Err(cause)) => cause.to_string(),
            None => "Python has shut down".to_owned(),
        };
        Err(farspan::Error::other(format!(
            "MPI_Allgather failed: {cause}"
        )))
    }

    fn abort_job(&self, status: i32) {
        // The process exits next even if this fails, which the other ranks notice.
        Python::try_attach(|py| drop(self.abort.call1(py, (status,))));
    }
}

/// Keeps the program's own MPI messages moving during a wait.
pub fn progress(py: Python) -> PyResult<()> {
    match running().and_then(|running| running.bootstrap.clone()) {
        Some(bootstrap) => bootstrap.progress.call0(py).map(drop),
        None => Ok(()),
    }
}

/// Collective. Starts the job, and returns its world.
#[pyfunction]
pub fn start(py: Python, bootstrap: Option<Bootstrap>) -> PyResult<Team> {
    static HOOKS: Once = Once::new();
    HOOKS.call_once(|| {
        raw::set_interrupt_check(wait::is_interrupted);
        // SAFETY: Python never unloads an extension module, so the handler stays valid.
        unsafe { on_exit(finish_at_exit, std::ptr::null_mut()) };
    });
    let bootstrap = bootstrap.map(Arc::new);
    let job = wait::detached(py, || match bootstrap.clone() {
        // SAFETY: the package passes only its wrapper of a communicator, which is MPI's own
        // all-gather, rank and size.
        Some(bootstrap) => unsafe { Job::start_with(Options::from_env()?, bootstrap) },
        None => raw::start_in_place(Options::from_env()?),
    })?;
    let world = job.world().clone();
    deferred::IS_ALONE.store(world.size() == 1, Relaxed);
    let earlier = lock(&RUNNING).replace(Arc::new(Running { job, bootstrap }));
    drop(earlier);
    Ok(world.into())
}

/// Collective. Ends the job, if there is one.
#[pyfunction]
pub fn finish(py: Python) -> PyResult<()> {
    let Some(running) = running() else {
        return Ok(());
    };
    wait::collective(py, || running.job.finish())?;
    lock(&RUNNING).take();
    Ok(())
}

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Unlike Python's exit handlers, C's learn the status. A rank that fails must not wait for others.
extern "C" fn finish_at_exit(status: c_int, _: *mut c_void) {
    let Some(running) = (!wait::is_forked()).then(running).flatten() else {
        return;
    };
    let world = running.job.world();
    if status != 0 && world.size() > 1 {
        std::thread::sleep(TIME_FOR_OTHERS);
    } else if let Err(error) = running.job.finish() {
        world.abort(&format!("at exit: {error}"));
    }
}

/// Ends every rank with `status`.
#[pyfunction]
pub fn abort(status: i32) {
    match running().filter(|_| !wait::is_forked()) {
        Some(running) => raw::exit(running.job.world(), status),
        None => std::process::exit(status),
    }
}

/// A variable which shows that `mpirun` or `srun` has started this process.
#[pyfunction]
pub fn mpi_variable() -> Option<&'static str> {
    raw::mpi_launcher_variable()
}

/// Fails if the launcher has started several processes. Call it if MPI sees only one.
#[pyfunction]
pub fn check_launched_alone() -> PyResult<()> {
    raw::check_launched_alone().map_err(exception)
}

#[pyfunction]
pub fn default_ranks() -> PyResult<usize> {
    Ok(raw::local_ranks(&Options::from_env().map_err(exception)?))
}

/// Runs `program` as `ranks` processes, which die with the calling thread, and returns their status.
#[pyfunction]
pub fn launch(
    py: Python,
    ranks: usize,
    program: OsString,
    arguments: Vec<OsString>,
) -> PyResult<i32> {
    wait::detached(py, || {
        raw::launch(ranks, || {
            let mut command = Command::new(&program);
            command.args(&arguments).env_remove("FARSPAN_RANKS");
            command
        })
    })
}
