//! Handles that own their buffers.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

use farspan::{Error, Handle, Result, Team};

use crate::handles::{LEN, numbered, numbers};

pub fn handles_outlive_their_call(world: &Team) -> Result<()> {
    let window = numbered(world)?;
    let fetch = |rank| world.start_get(window.at(rank, ..)?, vec![0; LEN]);
    let peer = (world.rank() + 1) % world.size();

    let tested = fetch(peer)?;
    while !tested.test()? {
        std::thread::yield_now();
    }
    assert!(tested.wait()? == numbers(peer));

    let sent = fetch(peer)?;
    assert!(std::thread::spawn(|| sent.wait()).join().unwrap()? == numbers(peer));

    // An array moves with its handle, so the transfer must not point into either.
    let moved = Box::new(world.start_get(window.at(peer, 3..5)?, [0; 2])?);
    assert_eq!(moved.wait()?, numbers(peer)[3..5]);

    let mut ranks: Vec<usize> = (0..world.size()).collect();
    let mut handles = ranks
        .iter()
        .map(|&rank| fetch(rank))
        .collect::<Result<Vec<_>>>()?;
    while let Some((index, buffer)) = Handle::wait_any(&mut handles)? {
        assert!(buffer == numbers(ranks.remove(index)));
    }
    assert!(ranks.is_empty());
    Ok(())
}

pub fn one_handle_fills_many_parts(world: &Team) -> Result<()> {
    let window = numbered(world)?;
    let all = world.start(vec![0; LEN * world.size()], |scope, all| {
        let mut parts = all.chunks_mut(LEN).enumerate();
        parts.try_for_each(|(rank, part)| scope.get(window.at(rank, ..)?, part).map(drop))
    })?;
    assert!(all.wait()?.into_iter().eq(0..LEN * world.size()));
    Ok(())
}

pub fn writes_hand_their_buffers_back(world: &Team) -> Result<()> {
    let (mut copies, mut sums) = (world.allocate(LEN)?, world.allocate(LEN)?);
    let (peer, shared) = (
        (world.rank() + 1) % world.size(),
        Arc::<[usize]>::from(numbers(1)),
    );
    let put = world.start_put(copies.at(peer, ..)?, shared.clone())?;
    let mut buffer = vec![0; LEN];
    for round in 1..=4 {
        buffer.fill(round);
        buffer = world
            .start_accumulate(sums.at(peer, ..)?, 2, buffer)?
            .wait()?;
    }
    assert!(Arc::ptr_eq(&put.wait()?, &shared));
    world.with_local(&mut copies, |own| assert!(*own == *shared))?;
    world.with_local(&mut sums, |own| assert!(own.iter().all(|&sum| sum == 20)))
}

/// Reports what it holds when it is dropped.
struct Reporter(Vec<usize>, Sender<Vec<usize>>);

impl Drop for Reporter {
    fn drop(&mut self) {
        self.1.send(self.0.clone()).unwrap();
    }
}

pub fn a_buffer_is_dropped_only_after_its_transfers(world: &Team) -> Result<()> {
    let window = numbered(world)?;
    let (peer, (sender, dropped)) = ((world.rank() + 1) % world.size(), channel());
    for ending in ["is dropped", "fails", "panics"] {
        let start = || {
            world.start(Reporter(vec![0; LEN], sender.clone()), |scope, buffer| {
                scope.get(window.at(peer, ..)?, &mut buffer.0)?;
                match ending {
                    "is dropped" => Ok(()),
                    "fails" => Err(Error::other(ending)),
                    _ => std::panic::resume_unwind(Box::new(ending)),
                }
            })
        };
        drop(std::panic::catch_unwind(std::panic::AssertUnwindSafe(
            start,
        )));
        assert!(dropped.try_recv() == Ok(numbers(peer)), "one that {ending}");
    }
    Ok(())
}

pub fn a_handle_is_a_future(world: &Team) -> Result<()> {
    let window = numbered(world)?;
    for _ in 0..10 {
        let all = world.start(vec![0; LEN * world.size()], |scope, all| {
            let mut parts = all.chunks_mut(LEN).enumerate();
            parts.try_for_each(|(rank, part)| scope.get(window.at(rank, ..)?, part).map(drop))
        })?;
        let all = crate::support::block_on(all)?;
        assert!(all.into_iter().eq(0..LEN * world.size()));
    }
    Ok(())
}

/// A cancelled task's waker is the last thing that holds its window, on any rank.
pub fn a_waker_may_drop_a_window(world: &Team) -> Result<()> {
    use std::task::{Context, Wake, Waker};

    struct Task {
        _window: farspan::Window<u8>,
        _is_dropped: Sender<()>,
    }
    impl Wake for Task {
        fn wake(self: Arc<Self>) {}
    }
    let (source, next) = (
        world.allocate::<u8>(4 << 20)?,
        (world.rank() + 1) % world.size(),
    );
    let (sender, dropped) = channel();
    let waker = Waker::from(Arc::new(Task {
        _window: world.allocate(1)?,
        _is_dropped: sender,
    }));
    let mut get = world.start_get(source.at(next, ..)?, vec![1; 4 << 20])?;
    let early = std::pin::Pin::new(&mut get).poll(&mut Context::from_waker(&waker));
    drop(waker);
    assert!(dropped.recv().is_err());
    let bytes = match early {
        std::task::Poll::Ready(bytes) => bytes?,
        std::task::Poll::Pending => get.wait()?,
    };
    assert!(bytes.iter().all(|&byte| byte == 0));
    world.barrier()
}
