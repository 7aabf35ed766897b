//! Multi-rank jobs inside a program's own `#[test]` functions.
//!
//! The test starts its own executable once for each rank, with arguments that select just that
//! test. There the same call joins the job, runs the closure, and ends the process.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};

use crate::boot::{launcher::launch, prepare_descriptors, say};
use crate::{Options, Result, Team};

/// In a rank, how many jobs of the same test come before the one that it belongs to.
const JOB_VARIABLE: &str = "FARSPAN_TEST_JOB";
/// Each rank's last line. Without it, a rank that never reached the closure would seem to pass.
const FINISHED: &str = "farspan: this rank has finished its test\n";

const DEFAULT_RANKS: usize = 2;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a rank that waits in the library gets after the time-out, to say what it waits for.
const TIME_TO_REPORT: Duration = Duration::from_secs(2);

impl Options {
    /// Runs `main` on every rank of a new job, from a plain `#[test]` function under `cargo test`
    /// or nextest. A test may run several jobs, and the ranks' output is the test's.
    ///
    /// The job has 2 [`ranks`](Self::ranks) unless set, on nodes of
    /// [`ranks_per_node`](Self::ranks_per_node). Its [`timeout`](Self::timeout), 60 seconds unless
    /// set, also limits the whole job. Each rank is a process that runs the test from its start up
    /// to this call, skipping its earlier jobs.
    ///
    /// ```no_run
    /// #[test]
    /// # fn hidden() {}
    /// fn ranks_add_up() {
    ///     let options = farspan::Options::default().ranks(3).ranks_per_node(2);
    ///     options.test(|world| {
    ///         let mut sum = [world.rank()];
    ///         world.all_reduce_in_place(farspan::Op::Sum, &mut sum)?;
    ///         assert_eq!(sum, [3]);
    ///         Ok(())
    ///     });
    /// }
    /// ```
    ///
    /// # Panics
    /// If a rank panics, returns an error, dies or times out, or if the calling thread is not the
    /// one on which the test started.
    #[track_caller]
    pub fn test(mut self, main: impl FnOnce(&Team) -> Result<()>) {
        thread_local!(static JOBS: Cell<usize> = const { Cell::new(0) });
        let job = JOBS.replace(JOBS.get() + 1).to_string();
        let ranks = *self.ranks.get_or_insert(DEFAULT_RANKS);
        let limit = *self.timeout.get_or_insert(DEFAULT_TIMEOUT);
        match std::env::var(JOB_VARIABLE) {
            Ok(wanted) if wanted == job => self.run_as_rank(limit, main),
            Ok(_) => {}
            Err(_) => match launch_test(ranks, &job) {
                Ok((0, output)) if output.matches(FINISHED).count() == ranks => {
                    print!("{}", output.replace(FINISHED, ""));
                }
                Ok((0, output)) => panic!("not all {ranks} ranks reached the job:\n{output}"),
                Ok((status, output)) => panic!("the job ended with status {status}:\n{output}"),
                Err(error) => panic!("cannot run a job of {ranks} ranks: {error}"),
            },
        }
    }

    fn run_as_rank(self, limit: Duration, main: impl FnOnce(&Team) -> Result<()>) -> ! {
        std::thread::spawn(move || {
            std::thread::sleep(limit.saturating_add(TIME_TO_REPORT));
            say(&format!("farspan: the test timed out after {limit:?}"));
            std::process::exit(124);
        });
        if let Err(error) = self.run(main) {
            say(&format!("farspan: {error}"));
            std::process::exit(1);
        }
        say(FINISHED.trim_end());
        std::process::exit(0);
    }
}

/// Runs the present test as `ranks` processes, and returns their status and their output.
fn launch_test(ranks: usize, job: &str) -> Result<(i32, String)> {
    // The test harness runs each test on a thread that has the test's name.
    let thread = std::thread::current();
    let name = (thread.name().filter(|name| *name != "main"))
        .ok_or_else(|| io::Error::other("this is not the thread of a #[test] function"))?;
    let program = std::env::current_exe()?;
    prepare_descriptors();
    let mut log =
        File::from(memfd_create("test output", MemfdFlags::CLOEXEC).map_err(io::Error::from)?);
    fcntl_setfl(&log, OFlags::APPEND).map_err(io::Error::from)?;
    let output = || {
        log.try_clone()
            .map_or_else(|_| Stdio::inherit(), Stdio::from)
    };
    let status = launch(ranks, || {
        let mut command = Command::new(&program);
        command.args([
            name,
            "--exact",
            "--include-ignored",
            "--nocapture",
            "--quiet",
        ]);
        command
            .env(JOB_VARIABLE, job)
            .stdout(output())
            .stderr(output());
        command
    })?;
    let mut bytes = Vec::new();
    log.rewind()?;
    log.read_to_end(&mut bytes)?;
    let output = String::from_utf8_lossy(&bytes);
    Ok((status, output.replace("\nrunning 1 test\n", "")))
}
