//! When data arrives, and who has to do what for it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use farspan::{Compare, Operation, Result, Route, Signal, Team, Window};

use crate::support::counts_messages;

/// An aggregate that has gathered for this long leaves by itself, so a stalled rank sends it in parts.
const GATHERING_TIME: Duration = Duration::from_millis(100);

/// Rank 0 and the last rank are on different nodes on every route but `shm`.
fn far_rank(world: &Team) -> usize {
    world.size() - 1
}

/// Waits for a local word without calling the library, as a rank does while it computes.
fn compute_until(window: &Window<u64>, world: &Team, index: usize, value: u64) {
    let words = window.as_ptr(world.rank()).unwrap();
    assert!(index < words.len());
    // SAFETY: an aligned word of a live window, which others change with whole-word writes.
    let word = unsafe { AtomicU64::from_ptr(words.cast::<u64>().add(index)) };
    while word.load(Ordering::Acquire) != value {
        std::thread::yield_now();
    }
}

pub fn aggregates_and_clean_fences_save_messages(world: &Team) -> Result<()> {
    let window = world.allocate::<u64>(200)?;
    let target = far_rank(world);
    if world.rank() == 0 {
        let far = u64::from(world.node_of(target)? != world.node_of(0)?);
        world.fetch_add(window.at(target, 199)?, 1)?;
        let values: Vec<u64> = (1..=100).collect();
        let (before, between) = loop {
            let (mut back, before) = ([0; 100], world.stats());
            let (between, longest) = world.scope(|scope| {
                let (mut puts, start) = (scope.aggregate(), Instant::now());
                for (at, value) in values.chunks(1).enumerate() {
                    puts.put(window.at(target, at)?, value)?;
                }
                let putting = start.elapsed();
                puts.wait()?;
                let between = world.stats();
                let (mut gets, start) = (scope.aggregate(), Instant::now());
                for (at, value) in back.chunks_mut(1).enumerate() {
                    gets.get(window.at(target, at)?, value)?;
                }
                let longest = putting.max(start.elapsed());
                gets.wait().map(|()| (between, longest))
            })?;
            assert_eq!(back[..], values);
            if longest < GATHERING_TIME {
                break (before, between);
            }
        };
        let after = world.stats();
        assert!(between.messages - before.messages == far || !counts_messages());
        assert!(after.messages - before.messages == 2 * far || !counts_messages());
        assert_eq!(after.shm + after.server - before.shm - before.server, 200);

        // The gets' replies have shown that the puts arrived.
        world.fence(target)?;
        world.fence_all()?;
        assert_eq!(world.stats(), after);
    }
    world.barrier()
}

pub fn the_target_may_compute(world: &Team) -> Result<()> {
    let window = world.allocate::<u64>(50_001)?;
    if world.rank() == 0 {
        let mut values = vec![3; 50_000];
        for target in 1..world.size() {
            let data = window.at(target, 1..)?;
            world.put(data, &values)?;
            world.accumulate(data, 1, &values)?;
            assert_eq!(world.fetch_add(window.at(target, 1)?, 0)?, 2 * values[0]);
            world.fence(target)?;
            let expected = vec![2 * values[0]; values.len()];
            world.get(data, &mut values)?;
            assert!(values == expected);
        }
        (1..world.size()).try_for_each(|target| world.put_value(window.at(target, 0)?, 1))?;
    } else {
        compute_until(&window, world, 0, 1);
    }
    world.barrier()
}

/// The origin makes no call after its put, though a long get before it is still unanswered.
pub fn a_returned_put_arrives_by_itself(world: &Team) -> Result<()> {
    const LEN: usize = 1 << 20;
    let target = far_rank(world);
    let (flags, data) = (
        world.allocate::<u64>(1)?,
        world.allocate::<u64>(if world.rank() == target { LEN } else { 0 })?,
    );
    if world.rank() == 0 {
        let mut buffer = vec![0; LEN];
        world.scope(|scope| {
            scope.get(data.at(target, ..)?, &mut buffer)?;
            world.put_value(flags.at(target, 0)?, 1)?;
            compute_until(&flags, world, 0, 2);
            Ok(())
        })?;
    } else if world.rank() == target {
        compute_until(&flags, world, 0, 1);
        world.put_value(flags.at(0, 0)?, 2)?;
    }
    world.barrier()
}

/// The word's own node keeps at it until the other ranks are done, since they are far slower.
fn race_on_a_word<const BYTES: usize>(world: &Team) -> Result<()> {
    let (window, finished) = (world.allocate::<u8>(BYTES)?, world.allocate::<usize>(1)?);
    let (word, finished) = (
        window.at(far_rank(world), ..)?,
        finished.at(far_rank(world), 0)?,
    );
    let race = |rounds| -> Result<()> {
        (0..rounds).try_for_each(|round: usize| {
            let mut bytes = [(round + world.rank()) as u8; BYTES];
            world.put(word, &bytes)?;
            world.get(word, &mut bytes)?;
            assert_eq!(bytes, [bytes[0]; BYTES]);
            Ok(())
        })
    };
    let is_near = world.explain(Operation::Put, word, &[0; BYTES])?.route == Route::Shm;
    race(if is_near { 20_000 } else { 200 })?;
    world.fetch_add(finished, 1)?;
    while is_near && world.get_value(finished)? < world.size() {
        race(100)?;
        std::thread::yield_now();
    }
    world.barrier()
}

pub fn small_words_never_tear(world: &Team) -> Result<()> {
    race_on_a_word::<2>(world)?;
    race_on_a_word::<4>(world)?;
    race_on_a_word::<8>(world)
}

/// The others hear of the fence on new connections, which can overtake the slow one.
pub fn a_third_rank_sees_fenced_writes(world: &Team) -> Result<()> {
    const WRITES: u64 = 10;
    let (data, flag) = (world.allocate::<u64>(1)?, world.allocate::<u64>(1)?);
    let word = data.at(far_rank(world), 0)?;
    for round in 1..=2 {
        if world.rank() == 0 {
            world.scope(|scope| {
                // Writes that nobody has waited for are fenced too.
                (0..WRITES).try_for_each(|_| scope.accumulate(word, 1, &[1]).map(drop))?;
                if round == 1 {
                    world.fence(far_rank(world))?
                } else {
                    world.fence_all()?
                }
                // A new context is ordered after nothing.
                let teller = world.new_context();
                (1..world.size()).try_for_each(|rank| {
                    teller.put_signal(
                        flag.at(rank, ..0)?,
                        &[],
                        flag.at(rank, 0)?,
                        Signal::Set(round),
                    )
                })
            })?;
        } else {
            world.wait_until(&flag, 0, Compare::Eq, round)?;
            assert_eq!(world.get_value(word)?, round * WRITES);
        }
        world.barrier()?;
    }
    Ok(())
}

pub fn operations_keep_their_order(world: &Team) -> Result<()> {
    const LEN: usize = 5000;
    let window = world.allocate::<u64>(LEN)?;
    let peer = (world.rank() + 1) % world.size();
    let (all, ones, mut seen) = (window.at(peer, ..)?, vec![1; LEN], vec![0; LEN]);
    for round in 0..3 {
        world.accumulate(all, 100, &ones)?;
        world.put(all, &vec![round; LEN])?;
        world.scope(|scope| scope.accumulate(all, 5, &ones)?.wait().map(drop))?;
        world.get(all, &mut seen)?;
        assert!(seen.iter().all(|&value| value == round + 5));
        world.put(all, &ones)?;
        assert_eq!(world.fetch_add(window.at(peer, LEN - 1)?, 1)?, 1);
    }
    Ok(())
}

/// Two ranks each write their own word and then read the other's: one of them must see a write.
pub fn a_get_never_overtakes_a_put(world: &Team) -> Result<()> {
    const ROUNDS: usize = 200;
    let words = world.allocate::<u64>(16 * ROUNDS)?;
    let (me, mut seen) = (world.rank(), [0; ROUNDS]);
    for (round, seen) in seen.iter_mut().enumerate() {
        world.sync()?;
        if me < 2 {
            let word = |rank: usize| words.at(0, 16 * round + 8 * rank);
            world.put_value(word(me)?, 1)?;
            *seen = world.get_value(word(1 - me)?)?;
        }
    }
    world.all_reduce_in_place(farspan::Op::Sum, &mut seen)?;
    assert!(seen.iter().all(|&seen| seen > 0), "{seen:?}");
    Ok(())
}

/// The window's team numbers the ranks backwards, so `fence(0)` would leave the put under way.
pub fn fence_on_numbers_ranks_as_the_window_does(world: &Team) -> Result<()> {
    let backwards = world.split(Some(0), -(world.rank() as i64))?;
    let window = backwards.expect("it has a colour").allocate::<u64>(1)?;
    for value in 1..=5 {
        if world.rank() == 0 {
            world.put_value(window.at(0, 0)?, value)?;
            world.fence_on(&window, 0)?;
            // The other context's get is not ordered after the put by anything else.
            assert_eq!(world.new_context().get_value(window.at(0, 0)?)?, value);
        }
    }
    Ok(())
}

/// TCP sends a long source's own pages, and the target reads them when it comes to that.
pub fn a_finished_write_is_done_with_its_buffer(world: &Team) -> Result<()> {
    for len in [5_000, 30_000, 100_000] {
        let (window, next) = (
            world.allocate::<u64>(len)?,
            (world.rank() + 1) % world.size(),
        );
        let (all, mut buffer) = (window.at(next, ..)?, vec![0; len]);
        // A fence after each write makes the next one ask for its confirmation.
        for round in 1..=6 {
            buffer.fill(if round % 3 == 0 { 1 } else { round });
            match round % 3 {
                0 => world.accumulate(all, 1, &buffer)?,
                1 => world.put(all, &buffer)?,
                _ => world.scope(|scope| scope.put(all, &buffer).map(drop))?,
            }
            buffer.fill(u64::MAX);
            world.fence(next)?;
            world.get(all, &mut buffer)?;
            assert!(buffer.iter().all(|&word| word == round));
        }
        world.barrier()?;
    }
    Ok(())
}

/// A server sends the pages that it has packed a reply in, and must not pack the next one there
/// before they have been read.
pub fn packed_replies_keep_their_bytes(world: &Team) -> Result<()> {
    const ROWS: usize = 1 << 13;
    let (mut window, next) = (
        world.allocate::<u64>(16 * ROWS)?,
        (world.rank() + 1) % world.size(),
    );
    world.with_local(&mut window, |own| {
        own.iter_mut().zip(0..).for_each(|(word, at)| *word = at);
    })?;
    let columns = (0..16).map(|column| farspan::Layout::new(column, [ROWS], [16]));
    let columns = columns.collect::<std::result::Result<Vec<_>, _>>()?;
    for at_once in [16, 1, 5, 2, 16] {
        let mut all = vec![0; at_once * ROWS];
        world.scope(|scope| {
            std::iter::zip(&columns, all.chunks_mut(ROWS))
                .try_for_each(|(column, into)| scope.get(window.at(next, column)?, into).map(drop))
        })?;
        let expected = (0..all.len()).map(|at| (at % ROWS * 16 + at / ROWS) as u64);
        assert!(all.iter().copied().eq(expected));
    }
    world.barrier()
}

/// Where the system refuses to pass pages by reference, they are copied.
pub fn long_transfers_need_no_splicing() {
    for call in [libc::SYS_splice, libc::SYS_vmsplice] {
        crate::support::seccomp::forbid(call);
        let job = farspan::run(|world| {
            crate::support::assert_world(world);
            a_finished_write_is_done_with_its_buffer(world)?;
            packed_replies_keep_their_bytes(world)
        });
        job.unwrap();
    }
}
