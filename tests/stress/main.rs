//! Ranks and threads issue random operations of every kind, with random delays, and everything
//! that they read or leave behind is checked against a model.
//!
//! A seed decides one job: its settings, team, element type, threads and operations, though not
//! their timing. A failure prints the seed last.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `FARSPAN_STRESS_SEED` | The first seed; the next jobs count up from it. Default: 0. |
//! | `FARSPAN_STRESS_SECONDS` | Each trial goes on for this long, instead of for three jobs. |
//!
//! There is a trial for 3 and for 5 ranks on each of `FARSPAN_TEST_ROUTES`. A long run extends the
//! time-out of its job, and takes a wait of five minutes for a hang.

mod pattern;
#[path = "../support/mod.rs"]
mod support;
mod transfers;
mod words;

use std::time::{Duration, Instant};

use farspan::{Complex64, Context, Op, Options, Result, Team};
use fastrand::Rng;
use support::{Job, Suite};
use transfers::{LANE, LANES, Transfers, Value, assert_same};
use words::{MESSAGES, Tally, Words};

const HANG_SECONDS: u64 = 300;

fn setting(name: &str) -> Option<u64> {
    Some(std::env::var(name).ok()?.parse().expect(name))
}

/// One thread's part of a round.
fn work<T: Value>(
    context: &Context,
    mut common: Rng,
    steps: usize,
    (transfers, words, tally): (&mut Transfers<T>, &Words, &mut Tally),
) -> Result<()> {
    let mut rng = Rng::with_seed(common.u64(..) ^ context.rank() as u64);
    let own = rng.bool().then(|| context.new_context());
    let context = own.as_ref().unwrap_or(context);
    for message in 0..MESSAGES {
        for _ in 0..rng.usize(..=2 * steps) {
            match rng.u8(..32) {
                0..10 => transfers.blocking(context, &mut rng)?,
                10..16 => transfers.overlapping(context, &mut rng)?,
                16..28 => words.step(context, &mut rng, tally)?,
                28 => context.fence(rng.usize(..context.size()))?,
                29 => context.fence_all()?,
                30 => std::thread::yield_now(),
                // Long enough, at times, for waiting ranks and servers to fall asleep.
                _ => std::thread::sleep(Duration::from_micros(1 << rng.u32(..12))),
            }
        }
        words.exchange(context, &mut common, tally, message)?;
    }
    Ok(())
}

/// Allocates, has some threads work, checks the result, and frees.
fn round<T: Value>(team: &Team, common: &mut Rng, steps: usize) -> Result<()> {
    let (threads, ranks) = (common.usize(1..=3), team.size());
    let area = LANES * LANE;
    let mut private = team.allocate::<T>(ranks * threads * area)?;
    let mut shared = team.allocate::<T>(LANE)?;
    let mut words = Words::new(team, threads)?;
    let mut values = Rng::with_seed(common.u64(..) ^ team.rank() as u64);
    let pool: Vec<T> = (0..3 * LANE).map(|_| T::random(&mut values)).collect();

    let zeros = |len| vec![vec![T::default(); len]; ranks];
    let outcomes = std::thread::scope(|scope| {
        let start = |thread| {
            let mut transfers = Transfers {
                private: &private,
                shared: &shared,
                pool: &pool,
                start: (team.rank() * threads + thread) * area,
                model: zeros(area),
                added: zeros(LANE),
            };
            let (common, words) = (common.fork(), &words);
            scope.spawn(move || {
                let mut tally = Tally::new(thread, ranks);
                let state = (&mut transfers, words, &mut tally);
                if let Err(error) = work(team, common, steps, state) {
                    team.abort(&error.to_string());
                }
                (transfers.model, transfers.added, tally)
            })
        };
        let running: Vec<_> = (0..threads).map(start).collect();
        let joined = running.into_iter().map(|thread| thread.join().unwrap());
        joined.collect::<Vec<_>>()
    });

    let by_rank = |rank: usize| outcomes.iter().map(move |outcome| &outcome.0[rank][..]);
    let models = (0..ranks).flat_map(by_rank).collect::<Vec<_>>().concat();
    let mut expected = models.clone();
    team.all_to_all(&models, &mut expected)?;
    team.with_local(&mut private, |got| {
        assert_same(got, &expected, &|| "the threads' own lanes".to_owned());
    })?;

    let mut added = outcomes[0].1.concat();
    for outcome in &outcomes[1..] {
        for (sum, part) in added.iter_mut().zip(outcome.1.concat()) {
            *sum = sum.plus(T::ONE, part);
        }
    }
    team.all_reduce_in_place(Op::Sum, &mut added)?;
    team.with_local(&mut shared, |got| {
        let expected = &added[team.rank() * LANE..][..LANE];
        assert_same(got, expected, &|| "the shared lane".to_owned());
    })?;

    let tallies: Vec<Tally> = outcomes.into_iter().map(|outcome| outcome.2).collect();
    words.check(team, &tallies)?;
    // The rest is dropped, on each rank in its own time.
    team.free(shared)
}

fn job(world: &Team, seed: u64, mut common: Rng, long: bool) -> Result<()> {
    let (rounds, steps) = if long { (4, 60) } else { (1, 8) };
    for index in 0..rounds {
        let colours = 1 + usize::from(common.u8(..4) == 0);
        let key = Rng::with_seed(common.u64(..) ^ world.rank() as u64).i64(..);
        let team = world.split(Some(world.rank() % colours), key)?;
        let round =
            [round::<i64>, round::<Complex64>, round::<u8>][(seed % 3 + index) as usize % 3];
        round(&team.expect("a team"), &mut common.fork(), steps)?;
    }
    Ok(())
}

fn stress() {
    let (first, started) = (setting("FARSPAN_STRESS_SEED").unwrap_or(0), Instant::now());
    let seconds = setting("FARSPAN_STRESS_SECONDS");
    let patience = if seconds.is_some() { HANG_SECONDS } else { 100 };
    // The others would wait for a thread that has panicked, and its scope for them.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));
    for seed in first.. {
        let mut common = Rng::with_seed(seed);
        let delay = Duration::from_micros([0, 0, 1, 100][common.usize(..4)]);
        let options = Options::from_env().expect("valid settings");
        let options = options.servers(common.usize(1..=2)).server_delay(delay);
        let options = options.timeout(Duration::from_secs(patience));
        let is_last = options.run(|world| {
            support::assert_world(world);
            if world.rank() == 0 {
                println!("FARSPAN_STRESS_SEED={seed}");
            }
            job(world, seed, common, seconds.is_some())?;
            let over = seconds.map_or(seed == first + 2, |limit| {
                started.elapsed().as_secs() >= limit
            });
            let mut over = [u8::from(over)];
            world.broadcast(0, &mut over).map(|()| over == [1])
        });
        if is_last.expect("the job starts") {
            break;
        }
    }
}

fn judge(job: Job) {
    let outcome = job.run();
    let seeds = || outcome.stdout.lines().filter(|line| line.contains("SEED="));
    let last = seeds().next_back().unwrap_or("start-up");
    assert!(
        outcome.status.success(),
        "{}\nfailed at {last}",
        outcome.stderr
    );
    outcome.assert_passed();
    if setting("FARSPAN_STRESS_SECONDS").is_some() {
        println!("{} jobs passed, up to {last}", seeds().count());
    }
}

fn main() -> std::process::ExitCode {
    if let Some(seconds) = setting("FARSPAN_STRESS_SECONDS") {
        let limit = seconds + 2 * HANG_SECONDS;
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var("FARSPAN_TEST_SECONDS", limit.to_string()) };
    }
    support::main([Suite::program("stress", &[3, 5], stress).judged_by(judge)])
}
