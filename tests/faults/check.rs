//! Tests that pick their own routes and interfere with their job, and what they need for that.

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::process::Command;
use std::time::{Duration, Instant};

use farspan::{Result, Team};
use libtest_mimic::Trial;
use rustix::process::{Pid, PidfdFlags, Resource, Rlimit, getpgid, pidfd_open, setrlimit};
use socket2::{SockRef, Socket};

use crate::support::{self, Job, Outcome, ROUTES, Running, Suite};

/// The time in which a job ends after one of its processes has.
pub const DEADLINE: Duration = Duration::from_secs(5);

pub struct Check {
    name: &'static str,
    ranks: usize,
    routes: Vec<&'static str>,
    settings: Vec<(&'static str, &'static str)>,
    program: fn(),
    judge: fn(Job),
}

impl Check {
    /// A program that must pass on each of `routes`.
    pub fn new(name: &'static str, ranks: usize, routes: &[&'static str], program: fn()) -> Self {
        Self {
            name,
            ranks,
            routes: routes.to_vec(),
            settings: Vec::new(),
            program,
            judge: |job| job.run().assert_passed(),
        }
    }

    pub fn with(mut self, name: &'static str, value: &'static str) -> Self {
        self.settings.push((name, value));
        self
    }

    pub fn judged_by(self, judge: fn(Job)) -> Self {
        Self { judge, ..self }
    }

    pub fn suite(self) -> Suite {
        Suite::program(self.name, &[], self.program)
    }

    pub fn trials(self) -> impl Iterator<Item = Trial> {
        self.routes.into_iter().map(move |name| {
            let route = ROUTES.iter().find(|route| route.name == name);
            let mut job = Job::new(self.name, self.ranks, *route.expect("a known route"));
            job.command.envs(self.settings.iter().copied());
            Trial::test(format!("{}::{name}", self.name), move || {
                (self.judge)(job);
                Ok(())
            })
        })
    }
}

/// `farspan::run`, on the ranks and nodes that the trial asked for.
pub fn run(main: impl FnOnce(&Team) -> Result<()>) {
    let checked = |world: &Team| {
        support::assert_world(world);
        main(world)
    };
    farspan::run(checked).expect("the job starts");
}

/// What the built-in launcher has told this process, starting with its rank. `None` in the
/// launcher.
pub fn place() -> Option<Vec<usize>> {
    let text = std::env::var("FARSPAN_LAUNCHED").ok()?;
    let numbers = text.split(',').skip(1);
    numbers.map(|field| field.parse().ok()).collect()
}

/// Makes the launcher start each rank through a shell `script`, which finds this program in `$0`
/// and the rank in `$1`. It returns only in a rank.
pub fn launch_through(script: &str) {
    if place().is_some() {
        return;
    }
    let next = std::cell::Cell::new(0);
    let command = || {
        let mut command = Command::new("sh");
        let program = std::env::current_exe().expect("this program");
        command.args(["-c", script]).arg(program);
        command.arg(next.replace(next.get() + 1).to_string());
        command
    };
    let ranks = std::env::var("FARSPAN_RANKS").expect("the built-in launcher");
    let status = farspan::raw::launch(ranks.parse().expect("a number"), command);
    std::process::exit(status.expect("the job starts"));
}

/// Has the command of these `words` start the job, which it gets as its last argument.
pub fn wrap(job: &mut Job, words: &[&str]) {
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).arg(job.command.get_program());
    let settings = job.command.get_envs();
    command.envs(settings.filter_map(|(name, value)| Some((name, value?))));
    job.command = command;
}

/// Collective. Tells the judge the ranks' processes, once all have come this far.
pub fn announce(world: &Team) -> Result<()> {
    let processes = world.collect(&[std::process::id()])?;
    if world.rank() == 0 {
        processes.iter().for_each(|id| println!("process {id}"));
        println!("ready 0");
    }
    Ok(())
}

/// The numbers that the job has printed after `word`, once there is one.
pub fn reported(job: &mut Running, word: &str) -> Vec<i32> {
    job.wait_for(|job| {
        let ended = job.process.try_wait().expect("a status").is_some();
        let number = |line: &str| line.strip_prefix(word)?.trim().parse().ok();
        let numbers: Vec<i32> = job.stdout().lines().filter_map(number).collect();
        assert!(!(ended && numbers.is_empty()), "{}", job.finish());
        Some(numbers).filter(|numbers| !numbers.is_empty())
    })
}

/// The ranks' processes, once they have called [`announce`]. Unlike a number, a descriptor can
/// never come to mean another process.
pub fn announced(job: &mut Running) -> Vec<OwnedFd> {
    reported(job, "ready");
    let group = Pid::from_child(&job.process);
    let open = |id| {
        let id = Pid::from_raw(id).expect("a process");
        let process = pidfd_open(id, PidfdFlags::empty()).expect("a live rank");
        assert_eq!(getpgid(Some(id)), Ok(group));
        process
    };
    reported(job, "process").into_iter().map(open).collect()
}

#[track_caller]
pub fn finish_within(job: &mut Running, limit: Duration) -> Outcome {
    let started = Instant::now();
    let outcome = job.finish();
    let taken = started.elapsed();
    assert!(taken < limit, "it took {taken:?} to end: {outcome}");
    outcome
}

/// Whether `holds` comes true within `limit`.
pub fn within(limit: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !holds() {
        if started.elapsed() > limit {
            return false;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    true
}

/// Stops all threads of this process for a while, as a debugger would.
pub fn freeze(seconds: i64) {
    // SAFETY: zeros are valid for all three, and the timer lives until it is deleted.
    unsafe {
        let (mut event, mut period, mut timer): (libc::sigevent, libc::itimerspec, _) =
            std::mem::zeroed();
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGCONT);
        // It repeats, in case the first signal comes before the stop.
        (period.it_value.tv_sec, period.it_interval.tv_sec) = (seconds, seconds);
        let made = libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer);
        assert!(made == 0 && libc::timer_settime(timer, 0, &period, std::ptr::null_mut()) == 0);
        libc::raise(libc::SIGSTOP);
        libc::timer_delete(timer);
    }
}

pub fn set_limit(resource: Resource, soft: u64, hard: u64) {
    let (current, maximum) = (Some(soft), Some(hard));
    setrlimit(resource, Rlimit { current, maximum }).expect("a lower limit");
}

/// The most memory that this process has used, in bytes.
pub fn peak_memory() -> usize {
    1024 * support::status_kib("VmHWM")
}

pub fn descriptors() -> Vec<RawFd> {
    let entries = std::fs::read_dir("/proc/self/fd").expect("the descriptors");
    let number = |entry: std::fs::DirEntry| entry.file_name().to_str()?.parse().ok();
    entries.flatten().filter_map(number).collect()
}

/// Copies of this process's TCP sockets.
pub fn tcp_sockets() -> Vec<Socket> {
    let copy = |descriptor| {
        // SAFETY: at worst it has been closed, and the calls fail.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
        let socket = SockRef::from(&descriptor);
        socket.local_addr().ok()?.as_socket()?;
        // Numbered out of the way, or a copy could be copied again.
        rustix::io::fcntl_dupfd_cloexec(descriptor, 512)
            .ok()
            .map(Socket::from)
    };
    descriptors().into_iter().filter_map(copy).collect()
}
