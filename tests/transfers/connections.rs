//! More ranks address a node than it may have connections.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use farspan::{Result, Team};

use crate::progress::while_the_last_rank_is_stopped;
use crate::support::Suite;

/// A rank may open two connections, and a server accept two.
pub fn suite() -> Suite {
    let cases = crate::cases![
        order_and_totals_survive_retirement,
        a_stopped_target_keeps_only_its_own_connection,
    ];
    (Suite::cases("few_connections", &[7], cases))
        .with("FARSPAN_RANKS_PER_NODE", "1")
        .with("FARSPAN_CONNECTIONS", "4")
        .with("FARSPAN_STATS", "1")
}

/// The TCP sockets that transfers use. They are in the engine's event set, which alone has a timer.
fn data_sockets() -> usize {
    let count = |set: String| {
        let members = set
            .lines()
            .filter_map(|line| line.strip_prefix("tfd:")?.split_whitespace().next());
        let targets = members.flat_map(|it| std::fs::read_link(format!("/proc/self/fd/{it}")));
        let targets: Vec<_> = targets.map(|it| it.display().to_string()).collect();
        let has_timer = targets.iter().any(|it| it.contains("timerfd"));
        (targets
            .iter()
            .filter(|it| has_timer && it.starts_with("socket:")))
        .count()
    };
    let descriptors = std::fs::read_dir("/proc/self/fdinfo").unwrap().flatten();
    let sets = descriptors.flat_map(|it| std::fs::read_to_string(it.path()));
    sets.map(count).sum()
}

fn order_and_totals_survive_retirement(world: &Team) -> Result<()> {
    const ROUNDS: u64 = 3;
    const BULK: usize = 8 << 10;
    let (rank, size) = (world.rank(), world.size());
    let mut window = world.allocate::<u64>(BULK + size)?;
    let is_over = AtomicBool::new(false);
    let most = std::thread::scope(|threads| {
        let samples = std::iter::repeat_with(|| {
            std::thread::sleep(Duration::from_millis(20));
            data_sockets()
        });
        let samples = samples.take_while(|_| !is_over.load(Relaxed));
        let sampler = threads.spawn(move || samples.max());
        let ones = vec![1; BULK];
        let rounds = (1..=ROUNDS).try_for_each(|round| {
            let own = |target| window.at(target, BULK + rank);
            world.scope(|scope| {
                (0..size).try_for_each(|target| {
                    scope.accumulate(window.at(target, ..BULK)?, 1, &ones)?;
                    scope.put_value(own(target)?, 0).map(drop)
                })
            })?;
            // Nothing is fenced, and each connection has to make way before its target is used again.
            (0..size).try_for_each(|target| world.put_value(own(target)?, round))?;
            (0..size).try_for_each(|target| world.accumulate(own(target)?, 100, &[1]))?;
            (0..size).try_for_each(|target| {
                (world.get_value(own(target)?)).map(|value| assert_eq!(value, round + 100))
            })
        });
        is_over.store(true, Relaxed);
        rounds.map(|()| sampler.join().unwrap())
    })?;
    world.with_local(&mut window, |own| {
        assert!(own[..BULK].iter().all(|&sum| sum == ROUNDS * size as u64));
    })?;
    let link = std::env::var("FARSPAN_LINK").unwrap_or_default();
    if link == "tcp" && std::env::var("FARSPAN_RDMA").as_deref() == Ok("off") {
        assert!(matches!(most, Some(1..=4)), "{most:?} sockets");
        assert!(world.stats().connections > ROUNDS * size as u64);
    }
    Ok(())
}

/// The connection to the stopped rank cannot retire, so the other has to.
fn a_stopped_target_keeps_only_its_own_connection(world: &Team) -> Result<()> {
    let (window, last) = (world.allocate::<u64>(1)?, world.size() - 1);
    while_the_last_rank_is_stopped(world, |resume| {
        world.scope(|scope| {
            scope.accumulate(window.at(last, 0)?, 1, &[1])?;
            let other = world.new_context();
            for round in 0..3 {
                for target in 1..last {
                    assert_eq!(other.fetch_add(window.at(target, 0)?, 1)?, round);
                }
            }
            resume();
            Ok(())
        })
    })?;
    assert_eq!(world.get_value(window.at(last, 0)?)?, 1);
    Ok(())
}
