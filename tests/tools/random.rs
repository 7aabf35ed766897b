//! Seeded random programs whose races are known from a plain model of what orders two accesses.

use std::collections::BTreeSet;
use std::ops::Range;

use farspan::{Atomic, Compare, Layout, Result, Team, Window};
use fastrand::Rng;

use crate::cases;
use crate::support::{self, Job, Suite};

const RANKS: usize = 3;
/// Each has a window of its own. A rank prints at most 50 reports.
const PROGRAMS: u64 = 40;
const STEPS: usize = 14;
const LEN: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verb {
    Put,
    Get,
    Accumulate,
}

#[derive(Clone, Debug)]
struct Access {
    verb: Verb,
    origin: usize,
    target: usize,
    /// Two rows of two elements, or one short row twice. Nobody waits for these as flags.
    rows: [Range<usize>; 2],
}

#[derive(Clone, Debug)]
enum Step {
    Access(Access),
    Fence {
        origin: usize,
        target: usize,
    },
    /// The receiver waits for a word of its own, or else polls it with atomics.
    Signal {
        from: usize,
        to: usize,
        polls: bool,
    },
    /// It completes no write.
    Sync,
    Barrier,
}

/// What each rank knows to have taken effect, as the numbers of steps.
#[derive(Clone, Default)]
struct Model {
    accesses: Vec<(usize, Access)>,
    known: [BTreeSet<usize>; RANKS],
}

impl Model {
    fn writes(&self, origin: usize, target: Option<usize>) -> Vec<usize> {
        let is_it = |it: &Access| it.origin == origin && target.is_none_or(|to| it.target == to);
        (self.accesses.iter())
            .filter(|it| is_it(&it.1))
            .map(|it| it.0)
            .collect()
    }

    fn fence(&mut self, origin: usize, target: Option<usize>) {
        let writes = self.writes(origin, target);
        self.known[origin].extend(writes);
    }

    fn races(&self, new: &Access) -> bool {
        let overlap =
            |a: &Range<usize>| new.rows.iter().any(|b| a.start < b.end && b.start < a.end);
        self.accesses.iter().any(|(number, old)| {
            (old.target == new.target && old.origin != new.origin)
                && (old.verb != new.verb || old.verb == Verb::Put)
                && old.rows.iter().any(overlap)
                && !self.known[new.origin].contains(number)
        })
    }

    fn apply(&mut self, number: usize, step: &Step) {
        match *step {
            Step::Access(ref access) => {
                self.accesses.push((number, access.clone()));
                if access.verb == Verb::Get {
                    self.fence(access.origin, Some(access.target));
                }
            }
            Step::Fence { origin, target } => self.fence(origin, Some(target)),
            Step::Signal { from, to, polls } => {
                let news = [
                    Vec::from_iter(self.known[from].clone()),
                    self.writes(from, Some(to)),
                ];
                self.known[to].extend(news.concat());
                if polls {
                    self.fence(to, Some(to));
                }
            }
            Step::Sync | Step::Barrier => {
                if matches!(step, Step::Barrier) {
                    (0..RANKS).for_each(|rank| self.fence(rank, None));
                }
                let all: BTreeSet<_> = self.known.iter().flatten().copied().collect();
                self.known.fill(all);
            }
        }
    }
}

/// A program, and whether it has a race. It has at most one racing access, so that no other can
/// hide a miss.
fn program(seed: u64) -> (Vec<Step>, bool) {
    let (rng, mut model) = (&mut Rng::with_seed(seed), Model::default());
    let (mut steps, mut is_racy) = (Vec::new(), false);
    while steps.len() < STEPS {
        let [origin, target] = [rng.usize(..RANKS), rng.usize(..RANKS)];
        let step = match rng.usize(..16) {
            0 => Step::Barrier,
            1 | 2 => Step::Sync,
            3 | 4 => Step::Fence { origin, target },
            5..8 => Step::Signal {
                from: origin,
                to: (origin + 1 + target % 2) % RANKS,
                polls: rng.bool(),
            },
            _ => {
                let (start, stride) = (rng.usize(..6), [0, rng.usize(2..7)][rng.usize(..2)]);
                let len = if stride == 0 { rng.usize(1..4) } else { 2 };
                Step::Access(Access {
                    verb: [Verb::Put, Verb::Get, Verb::Accumulate][rng.usize(..3)],
                    origin,
                    target: target.max(1),
                    rows: [start, start + stride].map(|first| first..first + len),
                })
            }
        };
        if let Step::Access(access) = &step
            && model.races(access)
            && (seed.is_multiple_of(2)
                || steps.len() < STEPS / 2
                || std::mem::replace(&mut is_racy, true))
        {
            continue;
        }
        model.apply(steps.len(), &step);
        steps.push(step);
    }
    (steps, is_racy)
}

fn perform(world: &Team, window: &Window<u64>, number: usize, step: &Step) -> Result<()> {
    let (me, flag) = (world.rank(), LEN - STEPS + number);
    match *step {
        Step::Access(ref access) if access.origin == me => {
            let [first, second] = access.rows.clone().map(|row| row.start);
            let layout = Layout::new(first, [2, 2], [(second - first).max(2) as isize, 1])?;
            let (remote, len) = match access.rows[0].clone() {
                row if first == second => (window.at(access.target, row.clone())?, row.len()),
                _ => (window.at(access.target, &layout)?, 4),
            };
            match access.verb {
                Verb::Put => world.put(remote, &[1; 4][..len]),
                Verb::Get => world.get(remote, &mut [0; 4][..len]),
                Verb::Accumulate => world.accumulate(remote, 1, &[1; 4][..len]),
            }
        }
        Step::Fence { origin, target } if origin == me => world.fence(target),
        Step::Signal { from, to, .. } if from == me => {
            world.atomic(window.at(to, flag)?, Atomic::Set(1))
        }
        Step::Signal { to, polls, .. } if to == me => {
            if !polls {
                return world.wait_until(window, flag, Compare::Eq, 1).map(drop);
            }
            while world.fetch_atomic(window.at(me, flag)?, Atomic::Fetch)? == 0 {
                std::thread::yield_now();
            }
            Ok(())
        }
        Step::Sync => world.sync(),
        Step::Barrier => world.barrier(),
        _ => Ok(()),
    }
}

/// Each route has other programs, and `FARSPAN_TEST_SEED` gives others again.
fn seeds(route: &str) -> Range<u64> {
    let chosen = std::env::var("FARSPAN_TEST_SEED").map_or(0, |seed| seed.parse().unwrap());
    let first = (1000 * chosen + route.bytes().map(u64::from).sum::<u64>()) * PROGRAMS;
    first..first + PROGRAMS
}

fn random_programs(world: &Team) -> Result<()> {
    for (allocation, seed) in (1..).zip(seeds(&support::route_name())) {
        let (window, (steps, is_racy)) = (world.allocate(LEN)?, program(seed));
        if world.rank() == 0 {
            println!("allocation {allocation} is racy: {is_racy}: seed {seed}: {steps:?}");
        }
        for (number, step) in steps.iter().enumerate() {
            perform(world, &window, number, step)?;
        }
        world.barrier()?;
    }
    Ok(())
}

fn exactly_the_racy_are_reported(job: Job) {
    let (outcome, mut counts) = (job.run(), [0; 2]);
    outcome.assert_failed(&["FARSPAN_CHECK=races found"]);
    for line in outcome.stdout.lines() {
        if let Some((allocation, rest)) = line.split_once(" is racy: ") {
            let is_reported = outcome.stderr.contains(&format!("of {allocation} ("));
            assert_eq!(
                is_reported,
                rest.starts_with("true"),
                "{line}\n{}",
                outcome.stderr
            );
            counts[usize::from(is_reported)] += 1;
        }
    }
    assert!(
        counts[0] + counts[1] == PROGRAMS && counts[1] > 0,
        "{counts:?}"
    );
}

pub fn suites() -> Vec<Suite> {
    let suite = Suite::cases("races_random", &[RANKS], cases![random_programs]);
    vec![
        suite
            .judged_by(exactly_the_racy_are_reported)
            .with("FARSPAN_CHECK", "races"),
    ]
}
