//! Errors, waiting, and handles that are never ended.

use std::fmt::Debug;

use farspan::forest::Combine::Replace;
use farspan::forest::{Edge, Forest, Protocol};
use farspan::{Compare, Complex64, Op, Result, Team};

const PROTOCOLS: [Protocol; 2] = [Protocol::Put, Protocol::Get];

fn edge(leaf: usize, rank: usize, root: usize) -> Edge {
    Edge { leaf, rank, root }
}

/// Each rank has one root, and a leaf of the next rank's. Also returns that rank.
fn ring(world: &Team) -> Result<(Forest, usize)> {
    let next = (world.rank() + 1) % world.size();
    Ok((Forest::new(world, 1, [edge(0, next, 0)])?, next))
}

/// The only edge is from rank 1 to rank 0.
fn pair(world: &Team) -> Result<Forest> {
    Forest::new(world, 1, (world.rank() == 1).then_some(edge(0, 0, 0)))
}

#[track_caller]
fn assert_fails(outcome: Result<impl Debug>, phrase: &str) {
    let message = outcome.expect_err(phrase).to_string();
    assert!(message.contains(phrase), "no {phrase:?} in {message:?}");
}

pub fn bad_edges_fail_on_every_rank(world: &Team) -> Result<()> {
    let (last, size) = (world.size() - 1, world.size());
    for (bad, phrase) in [
        (edge(1, 0, 4), "leaf 1 names root 4 of rank 0, which has 4"),
        (edge(1, size, 0), &format!("leaf 1 names rank {size}, but")),
        (edge(0, 0, 1), "leaf 0 is listed twice"),
        (edge(usize::MAX, 0, 1), "leaf 18446744073709551615 lies"),
    ] {
        let edges = [edge(0, 0, 3)].into_iter();
        let edges = edges.chain((world.rank() == last).then_some(bad));
        let forest = Forest::new(world, 4 + world.rank(), edges);
        assert_fails(forest, &format!("on rank {last}: {phrase}"));
    }
    Ok(())
}

pub fn bad_channels_fail_on_every_rank(world: &Team) -> Result<()> {
    let forests = [ring(world)?.0, ring(world)?.0];
    let (forest, put) = (&forests[0], Protocol::Put);
    assert_fails(forest.channel::<u8>(0, put), "at least one element");
    assert_fails(forest.channel::<f64>(usize::MAX, put), "out of memory");
    if world.size() > 1 {
        let odd = usize::from(world.rank() == 1);
        assert_fails(forest.channel::<u8>(1 + odd, put), "of blocks of 2 u8");
        assert_fails(forest.channel::<u8>(1, PROTOCOLS[odd]), "1 u8 by Get");
        assert_fails(forests[odd].channel::<u8>(1, put), "different forests");
        let outcome = match odd {
            0 => forest.channel::<u32>(1, put).map(drop),
            _ => forest.channel::<f32>(1, put).map(drop),
        };
        assert_fails(outcome, "1 u32 by Put, but rank 1 of blocks of 1 f32");
    }
    Ok(())
}

pub fn refused_calls_change_nothing(world: &Team) -> Result<()> {
    let (forest, next) = ring(world)?;
    let mut channel = forest.channel::<Complex64>(2, Protocol::Put)?;
    let mut roots = [Complex64::from(world.rank() as f64); 2];
    let mut leaves = [Complex64::I; 2];
    if world.rank() == 0 {
        let short = &mut [Complex64::I];
        let phrase = "broadcast: the slice of 1 elements is too short for 1 roots in blocks of 2";
        assert_fails(channel.begin_broadcast(Replace, short), phrase);
        assert_fails(channel.broadcast(Replace, &roots, short), "1 leaves");
        assert_fails(channel.gather(&leaves, short), "1 slots");
        assert_fails(channel.reduce(Op::Min, &leaves, &mut roots), "has no min");
        assert_fails(channel.begin_fetch_and_op(Op::Xor, &leaves), "has no xor");
        let outcome = channel.fetch_and_op(Op::Sum, &leaves, &mut roots, short);
        assert_fails(outcome, "1 leaves");
    }
    channel.broadcast(Op::Sum, &roots, &mut leaves)?;
    assert_eq!(leaves, [Complex64::new(next as f64, 1.0); 2]);
    Ok(())
}

/// Each rank starts only when the one before it lets it, so any needless wait is a deadlock.
pub fn only_neighbours_wait(world: &Team) -> Result<()> {
    if world.size() == 1 {
        return Ok(());
    }
    let forest = pair(world)?;
    for protocol in PROTOCOLS {
        let mut channel = forest.channel::<u32>(1, protocol)?;
        let turn = world.allocate::<u64>(1)?;
        let pass_on = || world.put_value(turn.at((world.rank() + 1) % world.size(), 0)?, 1);
        if world.rank() > 0 {
            world.wait_until(&turn, 0, Compare::Eq, 1)?;
        }
        let mut leaves = [0];
        let begun = channel.begin_broadcast(Replace, &[7])?;
        if world.rank() == 0 {
            assert!(!begun.test()?);
            pass_on()?;
            while !begun.test()? {
                std::thread::yield_now();
            }
        }
        begun.end(&mut leaves)?;
        assert_eq!(leaves, [if world.rank() == 1 { 7 } else { 0 }]);
        if world.rank() > 0 {
            pass_on()?;
        }
    }
    Ok(())
}

pub fn a_fast_sender_never_overwrites(world: &Team) -> Result<()> {
    let (forest, next) = ring(world)?;
    for protocol in PROTOCOLS {
        let mut channel = forest.channel::<usize>(100, protocol)?;
        for round in 0..40 {
            let mut leaves = [0; 100];
            let begun = channel.begin_broadcast(Replace, &[round * 10 + world.rank(); 100])?;
            if round % 7 == world.rank() {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            begun.end(&mut leaves)?;
            assert_eq!(leaves, [round * 10 + next; 100]);
        }
    }
    Ok(())
}

pub fn ghosts_share_a_slice_with_their_roots(world: &Team) -> Result<()> {
    let (me, size) = (world.rank(), world.size());
    let (left, right) = ((me + size - 1) % size, (me + 1) % size);
    let forest = Forest::new(world, 3, [edge(0, left, 2), edge(3, right, 1)])?;
    let mut channel = forest.channel(1, Protocol::Put)?;
    let mut cells = [0, me * 2, me * 2 + 1, 0];
    channel.begin_broadcast(Replace, &cells)?.end(&mut cells)?;
    assert_eq!(cells, [left * 2 + 1, me * 2, me * 2 + 1, right * 2]);
    Ok(())
}

pub fn lost_handles_are_harmless(world: &Team) -> Result<()> {
    let (forest, next) = ring(world)?;
    for protocol in PROTOCOLS {
        let mut channel = forest.channel::<usize>(1, protocol)?;
        for round in 0..8 {
            let mut leaves = [0];
            let begun = channel.begin_broadcast(Replace, &[round * 10 + world.rank()])?;
            match (world.rank(), round) {
                (0, 0..=2 | 7) => _ = std::mem::ManuallyDrop::new(begun),
                (0, 4) => assert_fails(begun.end(&mut []), "too short"),
                _ => {
                    begun.end(&mut leaves)?;
                    assert_eq!(leaves, [round * 10 + next]);
                }
            }
        }
    }
    Ok(())
}

pub fn disagreements_fail_rather_than_hang(world: &Team) -> Result<()> {
    if world.size() == 1 {
        return Ok(());
    }
    let forest = pair(world)?;
    let gone = "rank 0 will not take part";
    for protocol in PROTOCOLS {
        let channel = || forest.channel::<i32>(1, protocol);
        let (mut differing, mut dropped) = (channel()?, channel()?);
        let (mut unanswered, mut forgotten) = (channel()?, channel()?);
        let (into, fetched) = (&mut [0], &mut [0]);
        if world.rank() == 0 {
            let outcome = differing.broadcast(Replace, &[1], into);
            assert_fails(outcome, "broadcast: rank 1 began a reduce");
            assert_fails(differing.gather(&[1], into), "the channel is closed");
            dropped.broadcast(Replace, &[5], into)?;
            drop(dropped);
            drop(unanswered.begin_fetch_and_op(Op::Sum, &[1])?);
            std::mem::forget(forgotten.begin_fetch_and_op(Op::Sum, &[1])?);
            assert_fails(forgotten.gather(&[1], into), "the channel is closed");
        } else if world.rank() == 1 {
            let outcome = differing.reduce(Op::Sum, &[1], into);
            assert_fails(outcome, "reduce: rank 0 began a broadcast");
            dropped.broadcast(Replace, &[1], into)?;
            assert_eq!(*into, [5]);
            assert_fails(dropped.broadcast(Replace, &[1], into), gone);
            assert_fails(unanswered.fetch_and_op(Op::Sum, &[1], into, fetched), gone);
            assert_fails(forgotten.fetch_and_op(Op::Sum, &[1], into, fetched), gone);
        }
        world.barrier()?;
    }
    Ok(())
}
