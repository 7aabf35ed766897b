//! A get must not overtake an earlier put to the same target, though a CPU lets a load overtake an
//! earlier store. This is the store-buffering litmus test.
//!
//! Unoptimized code does so much between the two that the store has always left the CPU's buffer.
//! So the tier `order` runs this program optimized, where it fails without the fence.

mod support;

use farspan::{Atomic, Result, Team};
use support::Suite;

/// Two ranks each count up in a word of rank 0's, and read the other's word after each step.
fn litmus(world: &Team, read: impl Fn(farspan::Remote<u64>) -> Result<u64>) -> Result<()> {
    let (rounds, steps) = match world.node_of(1)? == 0 && !cfg!(debug_assertions) {
        true => (100, 50_000),
        false => (2, 200),
    };
    // The words lie in different cache lines.
    let (me, other) = (world.rank(), 1 - world.rank());
    let mut seen = vec![0; steps];
    for _ in 0..rounds {
        let words = world.allocate::<u64>(64)?;
        let (mine, theirs) = (words.at(0, 32 * me)?, words.at(0, 32 * other)?);
        for (step, seen) in (1..).zip(&mut seen) {
            world.put_value(mine, step)?;
            *seen = read(theirs)?;
        }
        let all = world.collect(&seen)?;
        let seen_by_other = &all[other * steps..][..steps];
        for (step, &seen) in (1..).zip(&seen) {
            // The other rank's next step came after this read, and so after this put.
            let saw = seen_by_other.get(seen as usize).copied().unwrap_or(step);
            assert!(
                saw >= step,
                "step {step} here and step {} there both missed the other",
                seen + 1
            );
        }
    }
    Ok(())
}

fn a_get_follows_a_put(world: &Team) -> Result<()> {
    litmus(world, |word| world.get_value(word))
}

fn an_atomic_fetch_follows_a_put(world: &Team) -> Result<()> {
    litmus(world, |word| world.fetch_atomic(word, Atomic::Fetch))
}

fn main() -> std::process::ExitCode {
    let cases: &[(&str, support::Case)] =
        cases![a_get_follows_a_put, an_atomic_fetch_follows_a_put];
    support::main([Suite::cases("order", &[2], cases)])
}
