//! Starting the test program again as a job, with a time-out.

use std::fs::File;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};

use super::Route;

pub const SUITE_VARIABLE: &str = "FARSPAN_TEST_SUITE";
pub const ROUTE_VARIABLE: &str = "FARSPAN_TEST_ROUTE";
pub const SIZE_VARIABLE: &str = "FARSPAN_TEST_SIZE";
/// Each rank's last line.
pub const FINISHED: &str = "this rank has finished";

/// A job that is ready to start.
pub struct Job {
    pub command: Command,
    pub ranks: usize,
    pub route: Route,
}

impl Job {
    pub fn new(suite: &str, ranks: usize, route: Route) -> Self {
        let mut job = Self::of(
            std::env::current_exe().expect("the test program"),
            ranks,
            route,
        );
        job.command
            .env(SUITE_VARIABLE, suite)
            .env(ROUTE_VARIABLE, route.name)
            .env(SIZE_VARIABLE, ranks.to_string());
        job
    }

    /// A job of any farspan program.
    pub fn of(program: impl AsRef<std::ffi::OsStr>, ranks: usize, route: Route) -> Self {
        let launcher = std::env::var("FARSPAN_TEST_LAUNCHER").unwrap_or_default();
        let mut words = launcher.split_whitespace();
        let mut command = Command::new(words.next().map_or(program.as_ref(), AsRef::as_ref));
        if launcher.is_empty() {
            command.env("FARSPAN_RANKS", ranks.to_string());
        } else {
            command.args(words).arg(ranks.to_string()).arg(program);
        }
        command.envs(route.settings.iter().copied());
        Self {
            command,
            ranks,
            route,
        }
    }

    pub fn start(mut self) -> Running {
        let log = || {
            let file =
                rustix::fs::memfd_create("log", rustix::fs::MemfdFlags::CLOEXEC).expect("a log");
            rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::APPEND).expect("appending");
            File::from(file)
        };
        let logs = [log(), log()];
        let [stdout, stderr] = logs
            .each_ref()
            .map(|log| log.try_clone().expect("a descriptor"));
        let command = self
            .command
            .stdin(Stdio::null())
            .stdout(stdout)
            .stderr(stderr)
            .process_group(0);
        let seconds = std::env::var("FARSPAN_TEST_SECONDS")
            .map_or(120, |text| text.parse().expect("seconds"));
        Running {
            process: command.spawn().expect("the job starts"),
            logs,
            ranks: self.ranks,
            started: Instant::now(),
            limit: Duration::from_secs(seconds),
        }
    }

    pub fn run(self) -> Outcome {
        self.start().finish()
    }
}

/// A started job. Dropping it ends its process group.
pub struct Running {
    pub process: Child,
    logs: [File; 2],
    ranks: usize,
    started: Instant,
    limit: Duration,
}

impl Running {
    fn read(&self, log: usize) -> String {
        let path = format!(
            "/proc/self/fd/{}",
            std::os::fd::AsRawFd::as_raw_fd(&self.logs[log])
        );
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|mut file| file.read_to_end(&mut bytes))
            .expect("the log");
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Polls until `found`, and panics with the job's output at the time-out.
    pub fn wait_for<T>(&mut self, mut found: impl FnMut(&mut Self) -> Option<T>) -> T {
        loop {
            if let Some(value) = found(self) {
                return value;
            }
            assert!(
                self.started.elapsed() < self.limit,
                "timed out\n{}{}",
                self.stdout(),
                self.read(1)
            );
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// What the job has printed so far.
    pub fn stdout(&self) -> String {
        self.read(0)
    }

    pub fn stderr(&self) -> String {
        self.read(1)
    }

    pub fn finish(&mut self) -> Outcome {
        let status = self.wait_for(|job| job.process.try_wait().expect("a status"));
        Outcome {
            status,
            stdout: self.read(0),
            stderr: self.read(1),
            ranks: self.ranks,
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // `mpirun` passes a termination on to its ranks, but not a kill.
        for signal in [Signal::TERM, Signal::KILL] {
            if matches!(self.process.try_wait(), Ok(None)) {
                let _ = kill_process_group(Pid::from_child(&self.process), signal);
                std::thread::sleep(Duration::from_millis(500));
            }
        }
        let _ = self.process.wait();
    }
}

/// How a job ended.
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    ranks: usize,
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}\n{}{}", self.status, self.stdout, self.stderr)
    }
}

impl Outcome {
    /// Every rank ran to its end, and the status is 0.
    #[track_caller]
    pub fn assert_passed(&self) {
        assert!(
            self.status.success() && self.stdout.matches(FINISHED).count() == self.ranks,
            "{self}"
        );
    }

    /// The status is not 0, and the error output has each of `phrases`.
    #[track_caller]
    pub fn assert_failed(&self, phrases: &[&str]) {
        assert!(!self.status.success(), "the job should have failed: {self}");
        for phrase in phrases {
            assert!(self.stderr.contains(phrase), "no {phrase:?} in: {self}");
        }
    }
}

/// An example's program, which `cargo test` builds unless it is told to build only some targets.
pub fn example(name: &str) -> std::path::PathBuf {
    let tests = std::env::current_exe().expect("the test program");
    let program = tests
        .ancestors()
        .nth(2)
        .expect("a target directory")
        .join("examples")
        .join(name);
    assert!(program.exists(), "first run `cargo build --example {name}`");
    program
}
