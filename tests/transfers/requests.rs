//! The untyped layer's requests, which own their buffers, and its waits that can be interrupted.

use std::io::ErrorKind;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use farspan::raw::{self, Action, Contents, Mode, Place, Request, Update};
use farspan::{Compare, Error, Result, Team};

use crate::progress::{last_rank, while_the_last_rank_is_stopped};

const BYTES: usize = 4 << 20;

fn start(world: &Team, action: Action, remote: Place, buffer: Vec<u8>) -> Result<Request<Vec<u8>>> {
    Request::contiguous(world, action, remote, buffer, Mode::NonBlocking)
}

pub fn requests_own_their_buffers(world: &Team) -> Result<()> {
    let window = raw::allocate(world, BYTES, Contents::Zero)?;
    let next = window.target((world.rank() + 1) % world.size())?;
    let data: Vec<u8> = (0..BYTES).map(|at| (at % 251) as u8).collect();
    // Dropping it frees the buffer, so it has to wait first.
    drop(start(world, Action::Put, next.at(0), data.clone())?);
    let get = start(world, Action::Get, next.at(0), vec![0; BYTES])?;
    let waiter = std::thread::spawn(move || get.wait().and_then(|()| get.into_buffer()));
    assert!(waiter.join().expect("it does not panic")? == data);
    let too_long = start(world, Action::Put, next.at(1), data);
    assert!(matches!(too_long, Err(Error::OutOfBounds { .. })));
    raw::free(world, window)
}

static INTERRUPT: AtomicBool = AtomicBool::new(false);

fn assert_interrupted<T>(wait: impl FnOnce() -> Result<T>) {
    raw::set_interrupt_check(|| INTERRUPT.swap(false, SeqCst));
    INTERRUPT.store(true, SeqCst);
    assert!(matches!(wait(), Err(Error::Io(error)) if error.kind() == ErrorKind::Interrupted));
}

pub fn an_interrupted_wait_can_be_repeated(world: &Team) -> Result<()> {
    let (words, (last, is_remote)) = (world.allocate::<u64>(1)?, last_rank(world)?);
    let wait = || world.wait_until(&words, 0, Compare::Eq, 1);
    assert_interrupted(wait);
    world.barrier()?;
    world.put_value(words.at((world.rank() + 1) % world.size(), 0)?, 1)?;
    assert_eq!(wait()?, 1);

    let window = raw::allocate(world, BYTES, Contents::Zero)?;
    let (remote, update) = (window.target(last)?.at(0), Update::xor::<u64>());
    let flip = |byte| {
        start(
            world,
            Action::Accumulate(&update),
            remote,
            vec![byte; BYTES],
        )
    };
    while_the_last_rank_is_stopped(world, |resume| {
        let request = flip(3)?;
        if is_remote {
            assert_interrupted(|| request.wait());
        }
        resume();
        request.wait()?;
        let sums = start(world, Action::Get, remote, vec![0; BYTES])?;
        assert!(sums.into_buffer()? == vec![3; BYTES]);
        Ok(())
    })?;
    raw::free(world, window)
}
