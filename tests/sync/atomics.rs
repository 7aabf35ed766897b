//! Atomics against a serial model, and against each other.

use farspan::{Atomic, Result, Team, Word};

/// Each rank works on a word of its own on every rank. `narrow` and `widen` convert the model's
/// 64 bits.
fn sequence<T: Word>(world: &Team, narrow: fn(u64) -> T, widen: fn(T) -> u64) -> Result<()> {
    let window = world.allocate::<T>(world.size())?;
    let mut rng = fastrand::Rng::with_seed(world.rank() as u64);
    let mut model = vec![T::default(); world.size()];
    for _ in 0..120 {
        let target = rng.usize(..world.size());
        let (word, before, bits) = (window.at(target, world.rank())?, model[target], rng.u64(..));
        let (old, value) = (widen(before), narrow(bits));
        let (atomic, after) = match rng.u8(..8) {
            0 => (Atomic::Fetch, old),
            1 => (Atomic::Set(value), bits),
            2 => (
                Atomic::CompareSwap {
                    expected: before,
                    new: value,
                },
                bits,
            ),
            3 => (
                Atomic::CompareSwap {
                    expected: narrow(!old),
                    new: value,
                },
                old,
            ),
            4 => (Atomic::Add(value), old.wrapping_add(bits)),
            5 => (Atomic::And(value), old & bits),
            6 => (Atomic::Or(value), old | bits),
            _ => (Atomic::Xor(value), old ^ bits),
        };
        model[target] = narrow(after);
        let mut fetched = narrow(!old);
        match rng.u8(..4) {
            0 => world.atomic(word, atomic)?,
            1 => world.scope(|scope| scope.atomic(word, atomic)?.wait())?,
            2 => assert_eq!(world.fetch_atomic(word, atomic)?, before, "{atomic:?}"),
            _ => assert_eq!(
                world.scope(|scope| Ok(*scope
                    .fetch_atomic(word, atomic, &mut fetched)?
                    .wait()?))?,
                before
            ),
        }
    }
    world.barrier()?;
    for (target, expected) in model.into_iter().enumerate() {
        assert_eq!(world.get_value(window.at(target, world.rank())?)?, expected);
    }
    Ok(())
}

pub fn sequences_match_the_model(world: &Team) -> Result<()> {
    sequence(world, |bits| bits as i32, |word| word as u64)?;
    sequence(world, |bits| bits as u32, u64::from)?;
    sequence(world, |bits| bits as i64, |word| word as u64)?;
    sequence(world, |bits| bits, |word| word)
}

pub fn races_lose_nothing(world: &Team) -> Result<()> {
    const DRAWS: usize = 50;
    let window = world.allocate::<u32>(2)?;
    let (counter, swapped) = (window.at(0, 0)?, window.at(world.size() - 1, 1)?);
    let mut drawn = Vec::new();
    for _ in 0..DRAWS {
        drawn.push(world.fetch_add(counter, 1)?);
    }
    let mut expected = 0;
    for _ in 0..10 {
        loop {
            let seen = world.fetch_atomic(
                swapped,
                Atomic::CompareSwap {
                    expected,
                    new: expected + 1,
                },
            )?;
            if std::mem::replace(&mut expected, seen) == seen {
                break;
            }
        }
    }
    let mut all = world.collect(&drawn)?;
    all.sort_unstable();
    assert!(all.into_iter().eq(0..(DRAWS * world.size()) as u32));
    assert_eq!(
        world.fetch_atomic(swapped, Atomic::Fetch)?,
        10 * world.size() as u32
    );
    Ok(())
}

/// The server is slow, so the fetch-adds of the seven ranks on the other node queue up.
pub fn queued_adds_are_combined(world: &Team) -> Result<()> {
    const ROUNDS: u64 = 40;
    let (window, owner) = (world.allocate::<u64>(2 + world.size())?, world.size() - 1);
    let narrow = window.cast::<u32>();
    let (step, mut taken) = (world.rank() as u64 + 1, Vec::new());
    if world.rank() == owner {
        world.put_value(narrow.at(owner, 2)?, u32::MAX - 100)?;
    }
    world.barrier()?;
    let before = world.stats().messages;
    for _ in 0..ROUNDS {
        taken.push([world.fetch_add(window.at(owner, 0)?, step)?, step]);
    }
    let messages = world.collect(&[world.stats().messages - before])?;
    assert!(
        messages.iter().sum::<u64>() < 7 * ROUNDS * 3 / 4 || !crate::support::counts_messages()
    );

    // Two words are in demand at once, one of which wraps. A fetch-add that follows a put sees it.
    let mut narrow_taken = Vec::new();
    for round in 0..ROUNDS {
        if (round + step) % 2 == 0 {
            taken.push([world.fetch_add(window.at(owner, 0)?, step)?, step]);
        } else {
            narrow_taken.push(world.fetch_add(narrow.at(owner, 2)?, 1)?.wrapping_add(101));
        }
        if round % 8 == step {
            let own = window.at(owner, 2 + world.rank())?;
            world.put_value(own, round)?;
            assert_eq!(world.fetch_add(own, 0)?, round);
        }
    }
    let (mut taken, mut narrow_taken) = (world.collect(&taken)?, world.collect(&narrow_taken)?);
    taken.sort();
    narrow_taken.sort();
    let end = taken.iter().fold(0, |next, &[first, step]| {
        assert_eq!(first, next);
        first + step
    });
    assert_eq!(world.get_value(window.at(owner, 0)?)?, end);
    assert!(narrow_taken.into_iter().eq(0..4 * ROUNDS as u32));
    assert_eq!(world.get_value(narrow.at(owner, 3)?)?, 0);
    Ok(())
}
