//! The life of registrations.

use farspan::{Error, Result, Team};

use crate::direct::pattern;
use crate::support::status_kib;

/// Each round's memory is likely to have the last one's addresses, but new pages.
pub fn registrations_end_with_their_memory(world: &Team) -> Result<()> {
    // Too much for the allocator's cache of freed pages.
    const LEN: usize = 9 << 17;
    const MOVED: usize = 1 << 13;
    let (last, pinned) = (world.size() - 1, status_kib("VmPin:"));
    for round in 1..=3 {
        let len = if [0, last].contains(&world.rank()) {
            LEN
        } else {
            0
        };
        let (mut window, values) = (world.allocate::<u64>(len)?, pattern(round, MOVED));
        if world.rank() == 0 {
            let (mut buffer, mut plain) = (world.buffer::<u64>(LEN)?, vec![0; 4 * LEN]);
            assert!(status_kib("VmPin:") >= pinned + 16 * LEN / 1024);
            let place = |part| window.at(last, part * MOVED..(part + 1) * MOVED);
            // SAFETY: no other rank touches rank 0's part.
            let own = unsafe { &mut *window.as_ptr(0).expect("its own part") };
            for (part, memory) in [own, &mut buffer, &mut plain].into_iter().enumerate() {
                let staged = world.stats().staged_bytes;
                memory[..MOVED].copy_from_slice(&values);
                world.put(place(part)?, &memory[..MOVED])?;
                world.get(place(part)?, &mut memory[MOVED..2 * MOVED])?;
                assert!(memory[MOVED..2 * MOVED] == values);
                assert_eq!(world.stats().staged_bytes == staged, part < 2);
            }
        }
        world.with_local(&mut window, |own| {
            assert!(world.rank() != last || own.starts_with(&values.repeat(3)));
        })?;
        if round == 2 {
            drop(window);
            world.barrier()?;
        } else {
            world.free(window)?;
        }
        world.barrier()?;
    }
    world.barrier()?;
    let left = status_kib("VmPin:") - pinned;
    assert!(left < 4 << 10, "{left} KiB are still pinned");
    assert!(world.buffer::<u64>(0)?.is_empty());
    assert!(matches!(
        world.buffer::<u64>(1 << 50),
        Err(Error::OutOfMemory(_))
    ));
    Ok(())
}

/// A write after a fork must not move a registered page away from the adapter.
pub fn a_child_process_disturbs_nothing(world: &Team) -> Result<()> {
    const LEN: usize = 1 << 13;
    let (window, mut buffer) = (world.allocate::<u64>(LEN)?, world.buffer(LEN)?);
    let remote = window.at((world.rank() + 1) % world.size(), ..)?;
    let mut exchange = |round| {
        let (values, mut back) = (pattern(round, LEN), vec![0; LEN]);
        buffer.copy_from_slice(&values);
        world.put(remote, &buffer)?;
        world.accumulate(remote, 1, &values)?;
        world.get(remote, &mut back)?;
        assert!(back.into_iter().eq(values.iter().map(|value| 2 * value)));
        world.barrier()
    };
    exchange(1)?;
    // SAFETY: a C string.
    assert_eq!(unsafe { libc::system(c"exit 3".as_ptr()) }, 3 << 8);
    exchange(2)?;
    // SAFETY: the child only sleeps until it is killed, or its parent has failed.
    let child = unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::sleep(60);
            libc::_exit(0);
        }
        child
    };
    assert!(child > 0);
    exchange(3)?;
    // SAFETY: our own child.
    unsafe {
        libc::kill(child, libc::SIGKILL);
        libc::waitpid(child, std::ptr::null_mut(), 0);
    }
    Ok(())
}
