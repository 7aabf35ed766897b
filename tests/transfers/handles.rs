//! Non-blocking operations and their handles.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use farspan::{Error, Result, Team, Window};

pub const LEN: usize = 40_000;

pub fn numbered(world: &Team) -> Result<Window<usize>> {
    let mut window = world.allocate(LEN)?;
    world.with_local(&mut window, |own| {
        own.copy_from_slice(&numbers(world.rank()))
    })?;
    Ok(window)
}

pub fn numbers(rank: usize) -> Vec<usize> {
    (rank * LEN..(rank + 1) * LEN).collect()
}

pub fn handles_complete_in_every_way(world: &Team) -> Result<()> {
    let window = numbered(world)?;
    let peer = (world.rank() + 1) % world.size();
    let mut buffers = vec![vec![0; LEN]; world.size()];
    let [mut tested, mut by_rank, mut by_all] = [(); 3].map(|()| vec![0; LEN]);
    world.scope(|scope| {
        let pending = scope.get(window.at(peer, ..)?, &mut tested)?;
        while !pending.test()? {
            std::thread::yield_now();
        }
        assert!(*pending.wait()? == numbers(peer));

        let pending = scope.get(window.at(peer, ..)?, &mut by_rank)?;
        scope.wait_rank(peer)?;
        assert!(pending.test()? && *pending.wait()? == numbers(peer));

        let pending = scope.get(window.at(0, ..)?, &mut by_all)?;
        scope.wait_all()?;
        assert!(pending.test()? && *pending.wait()? == numbers(0));

        let start = |(rank, buffer)| scope.get(window.at(rank, ..)?, buffer);
        let mut handles = buffers
            .iter_mut()
            .enumerate()
            .map(start)
            .collect::<Result<Vec<_>>>()?;
        let mut ranks: Vec<usize> = (0..world.size()).collect();
        while let Some((index, buffer)) = scope.wait_any(&mut handles)? {
            assert!(*buffer == numbers(ranks.remove(index)));
        }
        assert!(ranks.is_empty());
        Ok(())
    })?;
    world.barrier()?;
    world.scope(|scope| scope.put_value(window.at(peer, 0)?, 77)?.wait())?;
    assert_eq!(world.get_value(window.at(peer, 0)?)?, 77);
    Ok(())
}

pub fn a_scope_drains_however_it_ends(world: &Team) -> Result<()> {
    let window = numbered(world)?;
    let peer = (world.rank() + 1) % world.size();
    for ending in ["returns", "fails", "panics"] {
        let mut buffer = vec![0; LEN];
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            world.scope(|scope| {
                let _never_waited_for =
                    std::mem::ManuallyDrop::new(scope.get(window.at(peer, ..)?, &mut buffer)?);
                match ending {
                    "returns" => Ok(()),
                    "fails" => Err(Error::other(ending)),
                    _ => resume_unwind(Box::new(ending)),
                }
            })
        }));
        assert_eq!(
            outcome.map_or("panics", |result| result.map_or("fails", |()| "returns")),
            ending
        );
        assert!(buffer == numbers(peer), "a scope that {ending}");
    }
    Ok(())
}

pub fn outstanding_operations_have_no_limit(world: &Team) -> Result<()> {
    const COUNT: usize = 5000;
    const RUN: usize = 100;
    let (window, total) = (numbered(world)?, world.allocate::<u64>(1)?);
    let peer = (world.rank() + 1) % world.size();
    let mut values = vec![0; COUNT];
    world.scope(|scope| {
        // In runs, since each change between RDMA and the server costs a round trip.
        for (run, values) in values.chunks_mut(RUN).enumerate() {
            for (at, value) in values.chunks_mut(1).enumerate() {
                scope.get(window.at(peer, run * RUN + at)?, value)?;
            }
            (0..RUN).try_for_each(|_| scope.accumulate(total.at(0, 0)?, 1, &[1]).map(drop))?;
        }
        Ok(())
    })?;
    assert!(values == numbers(peer)[..COUNT]);
    world.barrier()?;
    assert_eq!(
        world.get_value(total.at(0, 0)?)?,
        (COUNT * world.size()) as u64
    );
    Ok(())
}
