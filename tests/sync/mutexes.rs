//! Mutexes.

use std::time::Duration;

use farspan::{Compare, Context, Error, Result, Team};

pub fn mutexes_exclude_ranks_and_threads(world: &Team) -> Result<()> {
    const ROUNDS: usize = 10;
    let last = world.size() - 1;
    let mutexes = world.mutexes(if world.rank() == last { 2 } else { 0 })?;
    let counters = world.allocate::<usize>(2)?;
    assert_eq!(mutexes.count_at(last)?, 2);
    assert!(matches!(
        world.lock(&mutexes, last, 2),
        Err(Error::Invalid(_))
    ));

    // The counters lie elsewhere than the mutexes, so unlocking must complete the put.
    let increment = |context: &Context| {
        for round in 0..2 * ROUNDS {
            let _guard = context.lock(&mutexes, last, round % 2)?;
            let counter = counters.at(0, round % 2)?;
            context.put_value(counter, context.get_value(counter)? + 1)?;
        }
        Ok::<_, Error>(())
    };
    std::thread::scope(|threads| {
        threads.spawn(|| increment(&world.new_context()).unwrap());
        increment(world)
    })?;
    world.barrier()?;
    assert_eq!(
        world.get_value(counters.at(0, 1)?)?,
        2 * ROUNDS * world.size()
    );

    let attempt = world.try_lock(&mutexes, last, 0)?;
    assert_eq!(
        world
            .collect(&[u8::from(attempt.is_some())])?
            .iter()
            .sum::<u8>(),
        1
    );
    attempt.map_or(Ok(()), |guard| guard.unlock())?;
    world.barrier()?;
    assert!(world.rank() != 0 || world.try_lock(&mutexes, last, 0)?.is_some());
    Ok(())
}

/// Rank 0 holds the mutex while the others queue up one after another.
pub fn waiters_are_served_in_order_without_traffic(world: &Team) -> Result<()> {
    let (mutexes, turn, served) = (
        world.mutexes(1)?,
        world.allocate::<u64>(1)?,
        world.allocate::<usize>(1)?,
    );
    let held = (world.rank() == 0)
        .then(|| world.lock(&mutexes, 0, 0))
        .transpose()?;
    let pass_on = || {
        world
            .new_context()
            .put_value(turn.at((world.rank() + 1) % world.size(), 0)?, 1)
    };
    if world.rank() == 0 {
        pass_on()?;
        world.wait_until(&turn, 0, Compare::Eq, 1)?;
        drop(held);
        return world.barrier();
    }
    world.wait_until(&turn, 0, Compare::Eq, 1)?;
    std::thread::scope(|threads| {
        let waiter = std::thread::Builder::new()
            .name("waiter".to_owned())
            .spawn_scoped(threads, || {
                let before = world.stats().messages;
                let _guard = world.lock(&mutexes, 0, 0)?;
                // Joining the queue, and the other thread's message, each with a new connection.
                assert!(
                    world.stats().messages - before <= 12 || !crate::support::counts_messages()
                );
                assert_eq!(world.fetch_add(served.at(0, 0)?, 1)?, world.rank() - 1);
                Ok(())
            })?;
        while !waiter_is_queued() {
            std::thread::sleep(Duration::from_millis(1));
        }
        // The waiter may only be awaiting the reply to its request, which this one follows.
        world.fetch_add(served.at(0, 0)?, 0)?;
        pass_on()?;
        waiter.join().unwrap()
    })
    .and_then(|()| world.barrier())
}

/// Whether the thread named `waiter` sleeps on a futex that processes share: its doorbell.
fn waiter_is_queued() -> bool {
    // Under QEMU's user-mode emulator the kernel reports the host's number, which on x86-64 is 202.
    let futex_numbers = [libc::SYS_futex, 202].map(|number| format!("{number} "));
    std::fs::read_dir("/proc/self/task")
        .unwrap()
        .flatten()
        .any(|task| {
            let read = |file| std::fs::read_to_string(task.path().join(file)).unwrap_or_default();
            let call = read("syscall");
            read("comm").trim() == "waiter"
                && futex_numbers.iter().any(|number| call.starts_with(number))
                && call.split(' ').nth(2) == Some("0x0")
        })
}
