//! What the race checker costs within a node: each call with it and without it, in one run.
//!
//!     cargo bench --bench checker
//!
//! Rank 0 works on rank 1's window, a word after the other, or in the scattered cases on random words of
//! all of it. The time includes the barrier that ends each batch, by which rank 1 has checked every
//! access. Jobs with and without the checker take turns, since a shared machine's speed changes from
//! one second to the next. Each case shows the round with the median ratio.

use std::cell::RefCell;
use std::time::Instant;

use farspan::{Options, Remote, Result, Team, Window};
use fastrand::Rng;

const WORDS: usize = 64;
const CALLS: usize = 100_000;
const ROUNDS: usize = 11;

type Call = fn(&Team, &Window<u64>, usize) -> Result<()>;

const CASES: &[(&str, Call)] = &[
    ("put of 8 B", |world, window, word| {
        world.put_value(window.at(1, word)?, 1)
    }),
    ("put of 8 B and fence", |world, window, word| {
        world.put_value(window.at(1, word)?, 1)?;
        world.fence(1)
    }),
    ("get of 8 B", |world, window, word| {
        world
            .get_value(window.at(1, word)?)
            .map(|value| _ = std::hint::black_box(value))
    }),
    ("accumulate of 8 B", |world, window, word| {
        world.accumulate(window.at(1, word)?, 1, &[1])
    }),
    ("fetch-add", |world, window, word| {
        world.fetch_add(window.at(1, word)?, 1).map(drop)
    }),
    ("put of 4 KiB", |world, window, word| {
        static ROW: [u64; 512] = [1; 512];
        world.put(window.at(1, 512 * word..512 * (word + 1))?, &ROW)
    }),
    ("scattered and mixed", scattered),
    (SHARED, scattered),
    (SEARCHED, scattered),
    ("started get and wait", |world, window, word| {
        let into = &mut [0];
        world.scope(|scope| scope.get(window.at(1, word)?, into).map(drop))
    }),
    ("started put and wait", |world, window, word| {
        world.scope(|scope| scope.put(window.at(1, word)?, &[1]).map(drop))
    }),
    // One turn in so many makes all their calls.
    ("64 started puts, each", |world, window, word| {
        static ROW: [u64; WORDS] = [1; WORDS];
        if word != 0 {
            return Ok(());
        }
        world.scope(|scope| {
            let put = |word| scope.put(window.at(1, word)?, &ROW[word..=word]).map(drop);
            (0..WORDS).try_for_each(put)
        })
    }),
];

/// In this case rank 1 has used a word of the window too.
const SHARED: &str = "the same, two origins";
/// In this one, rank 0 has first got all the words in one non-blocking call each.
const SEARCHED: &str = "the same, after gets";

fn scattered(world: &Team, window: &Window<u64>, turn: usize) -> Result<()> {
    thread_local!(static RNG: RefCell<Rng> = const { RefCell::new(Rng::with_seed(25)) });
    let word = RNG.with_borrow_mut(|rng| rng.usize(1..512 * WORDS));
    mixed(world, window.at(1, word)?, turn)
}

#[inline(always)]
fn mixed(world: &Team, word: Remote<u64>, turn: usize) -> Result<()> {
    match turn % 4 {
        0 => world.put_value(word, 1),
        1 => (world.get_value(word)).map(|value| _ = std::hint::black_box(value)),
        2 => world.accumulate(word, 1, &[1]),
        _ => world.fetch_add(word, 1).map(drop),
    }
}

/// Each case's median nanoseconds for a call, on rank 0.
fn measure(world: &Team) -> Result<Option<Vec<f64>>> {
    let window = world.allocate(512 * WORDS)?;
    let batch = |name: &str, call: Call| {
        if world.rank() == 0 && name == SEARCHED {
            let mut all = vec![0; 512 * WORDS];
            world.scope(|scope| {
                let mut words = all.chunks_mut(1).enumerate();
                words.try_for_each(|(word, into)| scope.get(window.at(1, word)?, into).map(drop))
            })?;
        }
        let start = Instant::now();
        if world.rank() == 0 {
            (0..CALLS).try_for_each(|turn| call(world, &window, turn % WORDS))?;
        } else if name == SHARED {
            (0..4).try_for_each(|turn| mixed(world, window.at(1, 0)?, turn))?;
        }
        (world.barrier()).and_then(|()| world.barrier())?;
        Ok(start.elapsed().as_secs_f64() * 1e9 / CALLS as f64)
    };
    let median = |&(name, call): &(&str, Call)| {
        let mut times = (0..7)
            .map(|_| batch(name, call))
            .collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        Ok(times[3])
    };
    let times = CASES.iter().map(median).collect::<Result<_>>()?;
    Ok((world.rank() == 0).then_some(times))
}

fn main() -> Result<()> {
    let job = |checks| {
        Options::from_env()?
            .ranks(2)
            .check_races(checks)
            .run(measure)
    };
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        rounds.extend(job(false)?.zip(job(true)?));
    }
    // Only rank 0 has times.
    if !rounds.is_empty() {
        println!(
            "{:<22} {:>12} {:>12} {:>6}",
            "", "unchecked", "checked", "ratio"
        );
        for (case, (name, _)) in CASES.iter().enumerate() {
            let mut pairs: Vec<_> = rounds
                .iter()
                .map(|(off, on)| (off[case], on[case]))
                .collect();
            pairs.sort_by(|a, b| (a.1 / a.0).total_cmp(&(b.1 / b.0)));
            let (off, on) = pairs[ROUNDS / 2];
            println!("{name:<22} {off:>9.1} ns {on:>9.1} ns {:>6.1}", on / off);
        }
    }
    Ok(())
}
