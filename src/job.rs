//! The life of a job on one rank: start, run, finish.

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::boot::{self, Boot};
use crate::route::Runtime;
use crate::{Error, Options, Result, Team};

/// Runs `main` on every rank of a job, with the settings of [`Options::from_env`].
///
/// Collective. Under `mpirun` or `srun` (feature `mpi`) it joins that job. Otherwise this process
/// starts the program again, with its arguments, once for each rank; it then only supervises, and
/// exits with their status. So code before `run` runs in every rank and in the supervisor, code
/// after it runs in every rank, and a later `run` rejoins the same processes.
///
/// It returns once all ranks have finished `main` and all operations are complete. If `main`
/// panics or returns an error, the whole job ends with a message that names the rank. So an error
/// from `run` itself means that the job did not start.
pub fn run<R>(main: impl FnOnce(&Team) -> Result<R>) -> Result<R> {
    Options::from_env()?.run(main)
}

/// [`run`] for a `main` with an error type of its own, such as `anyhow::Error`. An error is printed
/// with `Debug`, as one from a program's `main` is.
///
/// ```no_run
/// fn main() -> Result<(), Box<dyn std::error::Error>> {
///     farspan::try_run(|world| {
///         let len = std::env::var("LEN")?.parse()?;
///         println!("{:?}", world.allocate::<f64>(len)?);
///         Ok(())
///     })
/// }
/// ```
pub fn try_run<R, E: From<Error> + Debug>(
    main: impl FnOnce(&Team) -> Result<R, E>,
) -> Result<R, E> {
    Options::from_env()?.try_run(main)
}

impl Options {
    /// [`run`], with these settings.
    pub fn run<R>(self, main: impl FnOnce(&Team) -> Result<R>) -> Result<R> {
        self.try_run(main)
    }

    /// [`try_run`], with these settings.
    pub fn try_run<R, E: From<Error> + Debug>(
        self,
        main: impl FnOnce(&Team) -> Result<R, E>,
    ) -> Result<R, E> {
        Ok(Job::start(self)?.run(main))
    }

    /// [`run`] on the ranks of `communicator`, over which it is collective. The program keeps
    /// ownership of MPI, and may use it inside `main`.
    #[cfg(feature = "mpi")]
    pub fn run_on<R>(
        self,
        communicator: &impl mpi::topology::Communicator,
        main: impl FnOnce(&Team) -> Result<R>,
    ) -> Result<R> {
        let communicator = boot::mpi::Comm(communicator.as_raw());
        Ok(Job::start_on(self, communicator)?.run(main))
    }
}

/// A running job, for programs whose start and end are separate calls.
pub struct Job {
    world: Team,
}

impl Job {
    /// Collective. Joins or launches a job as [`run`] does.
    pub fn start(options: Options) -> Result<Self> {
        options.check()?;
        Self::on(boot::join(&options)?, options)
    }

    /// Collective over `communicator`.
    #[cfg(feature = "mpi")]
    pub fn start_on(options: Options, communicator: boot::mpi::Comm) -> Result<Self> {
        options.check()?;
        let boot = boot::mpi::Mpi::duplicate(communicator, options.timeout)?;
        Self::on(Arc::new(boot), options)
    }

    /// Collective over the ranks of `bootstrap`, which the caller has brought together in its own
    /// way.
    ///
    /// # Safety
    /// `bootstrap` reports its rank and size truly, and gathers the bytes unchanged. They say where
    /// each rank's memory is.
    pub unsafe fn start_with(options: Options, bootstrap: Arc<dyn Boot>) -> Result<Self> {
        options.check()?;
        let (rank, size) = (bootstrap.rank(), bootstrap.size());
        if rank >= size {
            return Err(Error::BadRank { rank, size });
        }
        Self::on(bootstrap, options)
    }

    fn on(boot: Arc<dyn Boot>, options: Options) -> Result<Self> {
        let world = boot.with_timeout(options.timeout, "start the job", || {
            Team::world(&Runtime::start(boot.clone(), options)?)
        });
        // These steps fail on all ranks together, so each may go its own way afterwards.
        world
            .map(|world| Self { world })
            .inspect_err(|_| boot.leave())
    }

    /// All ranks.
    #[inline(always)]
    pub fn world(&self) -> &Team {
        &self.world
    }

    /// Collective. Completes all operations and ends the job. Its windows, teams and contexts are
    /// good for nothing afterwards but to be dropped.
    pub fn finish(&self) -> Result<()> {
        self.world.runtime().quiesce()?;
        #[cfg(feature = "cuda")]
        self.world.runtime().synchronize_devices()?;
        // A program that has handled a mismatch on the world still meets the others in `stop`.
        if !self.world.has_failed() {
            self.world.meet("the end of the job")?;
        }
        let runtime = self.world.runtime();
        (runtime.boot).with_timeout(runtime.options.timeout, "end the job", || runtime.stop())
    }

    fn run<R, E: From<Error> + Debug>(self, main: impl FnOnce(&Team) -> Result<R, E>) -> R {
        let whole = || main(&self.world).and_then(|result| Ok(self.finish().map(|()| result)?));
        match catch_unwind(AssertUnwindSafe(whole)) {
            Ok(Ok(result)) => result,
            Ok(Err(error)) => self.world.abort(&format!("{error:?}")),
            // The panic hook has printed the message.
            Err(_) => self.world.abort("panicked"),
        }
    }
}
