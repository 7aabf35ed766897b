//! Ranks that die, on any route and under any launcher.

use std::time::Duration;

use farspan::{Compare, Op, Result, Team};
use rustix::process::{Signal, getpid, kill_process};

use crate::check::{self, Check, DEADLINE, finish_within, reported};
use crate::support::{self, Job};

pub const VICTIM: usize = 1;

pub fn checks() -> Vec<Check> {
    let routes: Vec<&str> = support::routes().iter().map(|route| route.name).collect();
    let death = |name, program| Check::new(name, 3, &routes, program).judged_by(job_ends);
    let once = |name, program| Check::new(name, 3, &routes[..1], program).judged_by(job_ends);
    vec![
        death("death::killed_in_a_collective", in_a_collective),
        death("death::killed_while_accumulating", while_accumulating),
        death("death::killed_holding_a_mutex", || holding_a_mutex(kill)),
        death("death::panics_holding_a_mutex", || {
            holding_a_mutex(|| panic!("on purpose"))
        }),
        death("death::exits_with_status_0", || {
            holding_a_mutex(|| std::process::exit(0))
        }),
        once("death::aborts_beside_a_reader", beside_a_reader),
        once("death::exits_between_jobs", between_jobs),
    ]
}

pub fn last_words() {
    println!("dying {}", std::process::id());
}

pub fn kill() {
    kill_process(getpid(), Signal::KILL).expect("a signal");
}

pub fn job_ends(job: Job) {
    let mut job = job.start();
    reported(&mut job, "dying");
    let outcome = finish_within(&mut job, DEADLINE);
    // Each `mpirun` has its own words.
    let built_in = std::env::var_os("FARSPAN_TEST_LAUNCHER").is_none();
    outcome.assert_failed(if built_in { &["rank 1"] } else { &[] });
}

/// All ranks repeat `step`, in the middle of which the victim is killed.
fn repeat_until_killed(world: &Team, mut step: impl FnMut() -> Result<()>) -> Result<()> {
    step()?;
    if world.rank() == VICTIM {
        std::thread::spawn(|| {
            std::thread::sleep(Duration::from_millis(20));
            last_words();
            kill();
        });
    }
    loop {
        step()?;
    }
}

fn in_a_collective() {
    check::run(|world| {
        let mut values = vec![0_u64; 100_000];
        repeat_until_killed(world, || world.all_reduce_in_place(Op::Sum, &mut values))
    });
}

/// It is likely to hold a lock on the others' range then.
pub fn while_accumulating() {
    check::run(|world| {
        let (window, ones) = (world.allocate::<f64>(100_000)?, vec![1.0; 100_000]);
        repeat_until_killed(world, || {
            world.accumulate(window.at(VICTIM, ..)?, 1.0, &ones)
        })
    });
}

/// Rank 0 waits for the mutex, and rank 2 for a word.
fn holding_a_mutex(die: fn()) {
    check::run(|world| {
        let (mutexes, word) = (world.mutexes(1)?, world.allocate::<u64>(1)?);
        let held = (world.rank() == VICTIM).then(|| world.lock(&mutexes, 0, 0));
        world.barrier()?;
        if let Some(_held) = held.transpose()? {
            std::thread::sleep(Duration::from_millis(20));
            last_words();
            die();
        } else if world.rank() == 0 {
            drop(world.lock(&mutexes, 0, 0)?);
        }
        world.wait_until(&word, 0, Compare::Eq, 1).map(drop)
    });
}

/// A thread that is blocked on a C stream keeps `fflush` from returning.
fn beside_a_reader() {
    check::run(|world| {
        if world.rank() == VICTIM {
            std::thread::spawn(|| {
                let (reader, _writer) = std::io::pipe().expect("a pipe");
                let reader = std::os::fd::IntoRawFd::into_raw_fd(reader);
                // SAFETY: the stream takes the descriptor over.
                unsafe { libc::fgetc(libc::fdopen(reader, c"r".as_ptr())) }
            });
            std::thread::sleep(Duration::from_millis(100));
            last_words();
            world.abort("on purpose");
        }
        world.barrier()
    });
}

fn between_jobs() {
    if farspan::run(|world| Ok(world.rank())).expect("the job starts") == VICTIM {
        last_words();
        std::process::exit(0);
    }
    check::run(Team::barrier);
}
