//! Each kind of hang, planted and then corrected.

use std::time::Duration;

use farspan::{Atomic, Compare, Options, Result, Team};
use rustix::process::{Signal, getpid, kill_process};

use crate::support::{self, Job, Suite};

const PASSED: &str = "the correct twin has passed";

/// Runs `scenario` as its correct twin, and then hanging.
fn twins(scenario: fn(&Team, bool) -> Result<()>) {
    for (correct, seconds) in [(true, 100), (false, 2)] {
        let options = Options::from_env().expect("settings");
        let body = |world: &Team| {
            support::assert_world(world);
            scenario(world, correct)
        };
        (options.timeout(Duration::from_secs(seconds)).run(body)).expect("the job starts");
        println!("{PASSED}");
    }
}

fn reports(job: Job, lines: &[&str]) {
    let (ranks, outcome) = (job.ranks, job.run());
    outcome.assert_failed(lines);
    assert_eq!(outcome.stdout.matches(PASSED).count(), ranks, "{outcome}");
    for once in ["timed out after", "farspan hang report"] {
        assert_eq!(outcome.stderr.matches(once).count(), 1, "{outcome}");
    }
}

/// Ranks 0 and 1 reach a barrier, but rank 2 computes, 3 awaits a signal that nobody sends, 4 and
/// 5 take two mutexes in opposite orders, and 6 is in a collective with 7, which is stopped.
fn tangle(world: &Team, correct: bool) -> Result<()> {
    let (window, mutexes) = (world.allocate::<u64>(1)?, world.mutexes(2)?);
    let pair = world.include(&[6, 7])?;
    let index = usize::from(world.rank() == 5);
    let first = (!correct && matches!(world.rank(), 4 | 5)).then(|| world.lock(&mutexes, 1, index));
    world.barrier()?;
    match world.rank() {
        0 if correct => world.atomic(window.at(3, 0)?, Atomic::Set(9))?,
        2 if !correct => loop {
            std::thread::park();
        },
        3 => drop(world.wait_until(&window, 0, Compare::Eq, 9)?),
        4 | 5 => world.lock(&mutexes, 1, 1 - index)?.unlock()?,
        7 if !correct => kill_process(getpid(), Signal::STOP).map_err(std::io::Error::from)?,
        _ => {}
    }
    drop(first);
    pair.iter()
        .try_for_each(|pair| pair.broadcast(0, &mut [0_i32; 3]))?;
    world.barrier()
}

pub fn suites() -> Vec<Suite> {
    vec![
        Suite::program("hang_tangle", &[8], || twins(tangle)).judged_by(|job| {
            let lines = [
                "ranks 0, 1: waiting for barrier among ranks 0-7: ranks 2-6 have not arrived",
                "rank 2: not waiting in farspan",
                "rank 3: waiting for a local word, now 0, to be Eq 9",
                "rank 4: waiting for mutex 1 of rank 1: rank 5 holds it",
                "rank 5: waiting for mutex 0 of rank 1: rank 4 holds it",
                "rank 6: waiting for broadcast(3 x i32, root 0) among ranks 6, 7: rank 7 may not have arrived",
                "rank 7: no answer: stopped",
            ];
            reports(job, &lines);
        }),
    ]
}
