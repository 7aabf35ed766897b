//! Each kind of race, planted and then corrected.

use farspan::raw::{self, Contents, Mode, Transfer};
use farspan::{Atomic, Blocks, Compare, Layout, Result, Signal, Team, Window};

use crate::cases;
use crate::support::{self, Job, Running, Suite};

const LEN: usize = 1024;
const DATA: [u64; 16] = [7; 16];

/// One scenario's part. Rank 2 is the target, unless the scenario says otherwise.
struct Scene<'a> {
    world: &'a Team,
    window: &'a Window<u64>,
    correct: bool,
}

impl Scene<'_> {
    fn on(&self, rank: usize, step: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.world.rank() == rank {
            step()
        } else {
            Ok(())
        }
    }

    fn mend(&self, step: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.correct { step() } else { Ok(()) }
    }

    fn put(&self) -> Result<()> {
        self.world.put(self.window.at(2, 16..32)?, &DATA)
    }

    fn get(&self) -> Result<()> {
        self.world.get(self.window.at(2, 24..40)?, &mut [0; 16])
    }

    fn flag(&self, rank: usize) -> Result<farspan::Remote<'_, u64>> {
        self.window.at(rank, LEN - 1)
    }

    fn await_flag(&self) -> Result<()> {
        self.world
            .wait_until(self.window, LEN - 1, Compare::Ne, 0)
            .map(drop)
    }

    /// Rank 0 does `first`, and rank 1 does `second`, in the correct twin after a barrier.
    fn pair(
        &self,
        first: impl FnOnce() -> Result<()>,
        second: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.on(0, first)?;
        self.mend(|| self.world.barrier())?;
        self.on(1, second)
    }
}

/// A name, what its report says, and the program.
type Scenario = (
    &'static str,
    &'static [&'static str],
    fn(&Scene) -> Result<()>,
);

const PUT_AND_GET: &[&str] = &[
    "rank 0's put: bytes 128..256",
    "rank 1's get: bytes 192..320",
    "in bytes 192..256",
];
const UNFENCED: &[&str] = &["missing fence: rank 0's put", "get"];

const SCENARIOS: &[Scenario] = &[
    (
        "put and put",
        &[
            "rank 0's put",
            "rank 1's put",
            "in bytes 128..256",
            "no barrier",
        ],
        |s| s.pair(|| s.put(), || s.put()),
    ),
    ("put and get", PUT_AND_GET, |s| {
        s.pair(|| s.put(), || s.get())
    }),
    (
        "put and accumulate",
        &["rank 0's put", "rank 1's accumulate", "in bytes 248..256"],
        |s| {
            s.pair(
                || s.put(),
                || s.world.accumulate(s.window.at(2, 31..47)?, 1, &DATA),
            )
        },
    ),
    (
        "accumulate and get",
        &["rank 0's accumulate", "rank 1's get"],
        |s| {
            s.pair(
                || s.world.accumulate(s.window.at(2, 16..32)?, 1, &DATA),
                || s.get(),
            )
        },
    ),
    (
        "accumulate and atomic",
        &["rank 0's accumulate", "rank 1's atomic"],
        |s| {
            let word = s.window.at(2, 0)?;
            s.pair(
                || s.world.accumulate(word, 1, &[1]),
                || s.world.atomic(word, Atomic::Add(1)),
            )
        },
    ),
    (
        "unlike accumulates",
        &["rank 0's accumulate", "rank 1's accumulate"],
        |s| {
            let to = s.window.at(2, ..16)?;
            s.on(0, || s.world.accumulate(to, 1, &DATA))?;
            s.on(1, || {
                if s.correct {
                    s.world.accumulate(to, 2, &DATA)
                } else {
                    s.world.accumulate_xor(to, &DATA)
                }
            })
        },
    ),
    (
        "interleaved rows",
        &["in 8 rows of 16, stride 48", "in bytes 8..16"],
        |s| {
            let start = [0, if s.correct { 2 } else { 1 }, 4][s.world.rank()];
            s.world
                .put(s.window.at(2, &Layout::new(start, [8, 2], [6, 1])?)?, &DATA)
        },
    ),
    ("unequal strides", &["in bytes 720..728"], |s| {
        // They meet only in the last row of one, and the twin is a row shorter.
        let rows = if s.correct { 9 } else { 10 };
        let (falling, rising) = (
            Layout::new(99, [rows], [-9])?,
            Layout::new(0, [rows], [10])?,
        );
        s.on(0, || s.world.put(s.window.at(2, &falling)?, &DATA[..rows]))?;
        s.on(1, || s.world.put(s.window.at(2, &rising)?, &DATA[..rows]))
    }),
    ("address lists", &["in bytes 168..176"], |s| {
        let starts = [40, 0, if s.correct { 22 } else { 21 }];
        s.on(0, || {
            s.world
                .put(s.window.at(2, Blocks::new(&[60, 20, 4], 2))?, &DATA[..6])
        })?;
        s.on(1, || {
            s.world
                .get(s.window.at(2, Blocks::new(&starts, 2))?, &mut [0; 6])
        })
    }),
    ("a collective is no fence", UNFENCED, |s| {
        s.on(0, || s.put().and_then(|()| s.mend(|| s.world.fence(2))))?;
        s.world.all_reduce_in_place(farspan::Op::Sum, &mut [1])?;
        s.on(1, || s.get())
    }),
    ("a fence on another rank", UNFENCED, |s| {
        s.on(0, || {
            s.put()
                .and_then(|()| s.world.fence(if s.correct { 2 } else { 1 }))
        })?;
        s.world.sync()?;
        s.on(1, || s.get())
    }),
    (
        "a barrier leaves other contexts",
        &["missing fence", "on context 1"],
        |s| {
            let context = s.world.new_context();
            s.on(0, || context.put(s.window.at(2, 16..32)?, &DATA))?;
            s.mend(|| context.fence_all())?;
            s.world.barrier()?;
            s.world.barrier()?;
            s.world.barrier()?;
            s.on(1, || s.get())
        },
    ),
    ("a signal to a third rank", UNFENCED, |s| {
        s.on(0, || {
            s.put()?;
            s.mend(|| s.world.fence_all())?;
            s.world.atomic(s.flag(1)?, Atomic::Set(1))
        })?;
        s.on(1, || s.await_flag().and_then(|()| s.get()))
    }),
    (
        "a get before the signal",
        &["rank 0's put", "rank 2's get"],
        |s| {
            s.on(0, || {
                s.world
                    .put_signal(s.window.at(2, 16..32)?, &DATA, s.flag(2)?, Signal::Set(1))
            })?;
            s.on(2, || {
                s.mend(|| s.await_flag())
                    .and_then(|()| s.get())
                    .and_then(|()| s.await_flag())
            })
        },
    ),
    ("a signal passed on by a put", PUT_AND_GET, |s| {
        s.on(0, || {
            s.world
                .put_signal(s.window.at(2, 16..32)?, &DATA, s.flag(2)?, Signal::Add(1))
        })?;
        s.on(2, || {
            s.mend(|| s.await_flag())
                .and_then(|()| s.world.put_value(s.flag(1)?, 1))
        })?;
        s.on(1, || s.await_flag().and_then(|()| s.get()))
    }),
    ("a polled atomic", PUT_AND_GET, |s| {
        let raise = || s.world.atomic(s.flag(2)?, Atomic::Add(1));
        s.on(0, || {
            if s.correct {
                s.put().and_then(|()| raise())
            } else {
                raise().and_then(|()| s.put())
            }
        })?;
        s.on(1, || {
            while s.world.fetch_atomic(s.flag(2)?, Atomic::Fetch)? == 0 {
                std::thread::yield_now();
            }
            s.get()
        })
    }),
    ("different mutexes", &["rank 0's", "rank 1's", "put"], |s| {
        let mutexes = s.world.mutexes(2)?;
        let update = |index| {
            let guard = s.world.lock(&mutexes, 0, index)?;
            s.put().and_then(|()| guard.unlock())
        };
        s.on(0, || update(0))?;
        s.on(1, || update(usize::from(!s.correct)))
    }),
    ("the barrier of another team", PUT_AND_GET, |s| {
        let team = s.world.include(if s.correct { &[1, 0] } else { &[2, 0] })?;
        s.on(0, || s.put())?;
        team.iter().try_for_each(Team::barrier)?;
        s.on(1, || s.get())
    }),
    (
        "a get behind an unwaited put",
        &["missing wait: rank 0's non-blocking put", "rank 0's get"],
        |s| {
            s.on(0, || {
                s.world.scope(|scope| {
                    let pending = scope.put(s.window.at(2, 16..32)?, &DATA)?;
                    s.mend(|| pending.wait().map(drop))?;
                    s.get()
                })
            })
        },
    ),
    (
        "an unwaited get",
        &["missing wait: rank 1's non-blocking get", "rank 0's put"],
        |s| {
            let mut values = DATA;
            s.world.scope(|scope| {
                s.on(1, || {
                    scope.get(s.window.at(2, 16..32)?, &mut values).map(drop)
                })?;
                s.mend(|| scope.wait_rank(2))?;
                s.world.sync()?;
                s.on(0, || s.put())
            })
        },
    ),
    (
        "a get behind an unfenced put",
        &["missing wait: rank 0's non-blocking put", "rank 0's get"],
        |s| {
            s.on(0, || {
                s.world.scope(|scope| {
                    scope.put(s.window.at(2, 16..32)?, &DATA)?;
                    s.world.fence(if s.correct { 2 } else { 1 })?;
                    s.get()
                })
            })
        },
    ),
    (
        "a fence on a context that is not in use",
        &["missing fence", "on context 1"],
        |s| {
            let context = s.world.new_context();
            s.on(0, || {
                context.put(s.window.at(2, 16..32)?, &DATA)?;
                s.world.get_value(s.window.at(2, 0)?)?;
                s.mend(|| context.fence(2))?;
                s.get()
            })
        },
    ),
    (
        "what only another context has waited for",
        &["missing fence", "on context 1"],
        |s| {
            let context = s.world.new_context();
            s.on(0, || {
                context.scope(|scope| scope.put(s.window.at(2, 16..32)?, &DATA).map(drop))?;
                context.put(s.window.at(2, 48..64)?, &DATA)?;
                s.mend(|| context.fence(2))?;
                s.get()
            })
        },
    ),
    ("a put that is repeated after its fence", UNFENCED, |s| {
        s.on(0, || {
            s.put().and_then(|()| s.world.fence(2))?;
            s.put().and_then(|()| s.mend(|| s.world.fence(2)))
        })?;
        s.world.sync()?;
        s.on(1, || s.get())
    }),
    (
        "a flag that is set again",
        &["rank 0's put", "rank 2's get"],
        |s| {
            let set = |value| s.world.put_value(s.flag(2)?, value);
            s.on(0, || {
                set(1).and_then(|()| s.mend(|| s.put()))?;
                set(2).and_then(|()| if s.correct { Ok(()) } else { s.put() })
            })?;
            s.on(2, || {
                s.world.wait_until(s.window, LEN - 1, Compare::Eq, 2)?;
                s.get()
            })
        },
    ),
    ("a counter that the reader uses too", PUT_AND_GET, |s| {
        let add = |value| s.world.fetch_add(s.flag(2)?, value);
        s.on(1, || add(0).map(drop))?;
        s.world.sync()?;
        s.on(0, || {
            s.mend(|| s.put()).and_then(|()| add(1))?;
            if s.correct { Ok(()) } else { s.put() }
        })?;
        s.on(1, || {
            while add(0)? == 0 {
                std::thread::yield_now();
            }
            s.get()
        })
    }),
    (
        "a non-blocking signal behind a put",
        &["rank 0's put", "rank 2's get"],
        |s| {
            s.on(0, || {
                s.mend(|| s.put())?;
                let (to, flag) = (s.window.at(2, 48..64)?, s.flag(2)?);
                s.world
                    .scope(|scope| scope.put_signal(to, &DATA, flag, Signal::Set(1)).map(drop))?;
                if s.correct { Ok(()) } else { s.put() }
            })?;
            s.on(2, || s.await_flag().and_then(|()| s.get()))
        },
    ),
    (
        "a flag behind an unwaited put",
        &["rank 0's non-blocking put", "rank 2's get"],
        |s| {
            s.on(0, || {
                s.world.scope(|scope| {
                    let pending = scope.put(s.window.at(2, 16..32)?, &DATA)?;
                    s.mend(|| pending.wait().map(drop))?;
                    s.world.put_value(s.flag(2)?, 1)
                })
            })?;
            s.on(2, || s.await_flag().and_then(|()| s.get()))
        },
    ),
];

/// Rank 1's gets, and rank 0's one list, are each more than the target's log holds at a time.
fn overflow_log(world: &Team, correct: bool) -> Result<()> {
    const BLOCKS: usize = 150_000;
    let window = world.allocate::<u64>(2 * BLOCKS)?;
    let starts: Vec<usize> = (1..BLOCKS).map(|block| 2 * block).collect();
    if world.rank() == 0 {
        let (to, flag) = (window.at(2, Blocks::new(&starts, 1))?, window.at(2, 0)?);
        world.put_signal(to, &vec![1; starts.len()][..], flag, Signal::Set(1))?;
    } else if world.rank() == 1 {
        // Between nodes there is no log, and each get takes a round trip.
        let spread = if support::route_name() == "shm" {
            25_000
        } else {
            10
        };
        for turn in 30_000 - spread..30_000 + spread {
            // All others lie between the blocks.
            let word = if turn == 30_000 && !correct {
                1000
            } else {
                2 * turn + 1
            };
            world.get_value(window.at(2, word)?)?;
        }
    } else {
        world.wait_until(&window, 0, Compare::Eq, 1)?;
        world.get_value(window.at(2, 2000)?)?;
    }
    world.barrier()
}

/// Safe Rust cannot do this, but C can.
fn reuse_buffer(world: &Team, correct: bool) -> Result<()> {
    let allocation = raw::allocate(world, 64, Contents::Zero)?;
    // The first is changed; the second is so large that freeing it unmaps it.
    for (rank, bytes) in [(0, 8), (1, 64 << 20)] {
        if world.rank() != rank {
            continue;
        }
        let mut buffer = vec![0_u8; bytes];
        let transfer = Transfer::put(allocation.target(2)?.at(16 * rank), &buffer[..8], None)?;
        // SAFETY: a put this small has been copied when the call returns.
        let ticket = raw::submit(world, unsafe { transfer.lend() }, Mode::NonBlocking)?;
        while correct && !raw::test(world, ticket)? {}
        buffer[7] = 1;
        let _kept = (rank == 0).then_some(buffer);
        raw::wait(world, ticket)?;
    }
    world.barrier()
}

/// Scenario `n` uses allocation `n + 1`.
fn play(world: &Team, correct: bool) -> Result<()> {
    for (_, _, scenario) in SCENARIOS {
        let window = &world.allocate(LEN)?;
        scenario(&Scene {
            world,
            window,
            correct,
        })?;
        world.barrier()?;
    }
    overflow_log(world, correct)?;
    reuse_buffer(world, correct)
}

fn planted(world: &Team) -> Result<()> {
    play(world, false)
}

fn corrected(world: &Team) -> Result<()> {
    play(world, true)
}

fn all_are_named(job: Job) {
    let outcome = job.run();
    outcome.assert_failed(&[
        "FARSPAN_CHECK=races found",
        "farspan race: rank 0 changed the buffer of rank 0's non-blocking put, in bytes 0..8",
        "farspan race: rank 1 changed the buffer of rank 1's non-blocking put, in bytes 16..24",
    ]);
    let overflowed = format!("of allocation {} (2400000 bytes)", SCENARIOS.len() + 1);
    let headings = Vec::from_iter(outcome.stderr.lines().filter(|it| it.contains(&overflowed)));
    assert!(
        matches!(headings[..], [it] if it.contains("in bytes 8000..8008")),
        "{outcome}"
    );
    let (heading, place) = ("rank 0's put: bytes 128..256", "tests/tools/races.rs:");
    let frame = outcome
        .stderr
        .lines()
        .skip_while(|line| !line.contains(heading))
        .nth(1)
        .unwrap();
    // Line tables alone may give a function's name without its path.
    let names = ["in tools::races::Scene::put", "in put, at "];
    assert!(names.iter().any(|name| frame.contains(name)), "{outcome}");
    // CI builds without debug information, and the C tests of libarmci cover that.
    assert!(
        !frame.contains(", at ") || frame.contains(place),
        "{outcome}"
    );
    for (number, (name, phrases, _)) in (1..).zip(SCENARIOS) {
        let allocation = format!("of allocation {number} (8192 bytes) on rank 2");
        let reports: Vec<&str> = (outcome.stderr.split("farspan race: "))
            .filter(|report| report.contains(&allocation))
            .collect();
        assert!(
            matches!(reports[..], [report] if phrases.iter().all(|phrase| report.contains(phrase))),
            "{name}: not one report with {phrases:?}: {outcome}"
        );
    }
}

/// Concurrent accesses that the library defines, and patterns that run for long without a barrier.
fn harmless(world: &Team) -> Result<()> {
    let (window, me) = (world.allocate::<u64>(LEN)?, world.rank());
    let mutexes = world.mutexes(1)?;
    let (next, before) = (
        (me + 1) % world.size(),
        (me + world.size() - 1) % world.size(),
    );
    for round in 1..=20 {
        world.accumulate(window.at(0, ..16)?, 1, &DATA)?;
        world.get(window.at(0, 16..32)?, &mut [0; 16])?;
        world.fetch_add(window.at(0, 32)?, 1)?;
        let guard = world.lock(&mutexes, 1, 0)?;
        world.put_value(window.at(0, 33)?, world.get_value(window.at(0, 33)?)? + 1)?;
        guard.unlock()?;
        // A ring whose buffers are reused once the reader has said so.
        world.scope(|scope| {
            scope.put_value(window.at(next, 50)?, round)?;
            scope
                .put_signal(
                    window.at(next, 64..80)?,
                    &DATA,
                    window.at(next, 40)?,
                    Signal::Add(1),
                )
                .map(drop)
        })?;
        while !world.watch(&window, 40, Compare::Ge, round)?.test_all()? {
            std::thread::yield_now();
        }
        world.get(window.at(me, 64..80)?, &mut [0; 16])?;
        world.put_value(window.at(before, 41)?, round)?;
        world.wait_until(&window, 41, Compare::Ge, round)?;
    }
    Ok(())
}

/// Rank 2, the target, never enters the library again.
fn stalls_after_a_race(world: &Team) -> Result<()> {
    let window = world.allocate::<u64>(1)?;
    if world.rank() < 2 {
        world.put_value(window.at(2, 0)?, 1)?;
    }
    loop {
        std::thread::sleep(std::time::Duration::from_secs(1));
    }
}

fn is_reported_meanwhile(job: Job) {
    let has_report = |job: &mut Running| job.stderr().contains("'s put conflicts with rank ");
    job.start().wait_for(|job| has_report(job).then_some(()));
}

fn silent(job: Job) {
    let outcome = job.run();
    outcome.assert_passed();
    assert!(!outcome.stderr.contains("farspan"), "{outcome}");
}

pub fn suites() -> Vec<Suite> {
    let suites = [
        Suite::cases("races_planted", &[3], cases![planted]).judged_by(all_are_named),
        Suite::cases("races_stalled", &[3], cases![stalls_after_a_race])
            .judged_by(is_reported_meanwhile),
        Suite::cases("races_corrected", &[3], cases![corrected, harmless]).judged_by(silent),
    ];
    suites
        .map(|suite| suite.with("FARSPAN_CHECK", "races"))
        .into()
}
