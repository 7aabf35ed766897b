//! Floods, tight limits, and leaks.

use std::fs::File;

use farspan::{Error, Result, Team};
use rustix::process::Resource;

use crate::check::{self, Check, DEADLINE, within};

pub fn checks() -> Vec<Check> {
    vec![
        Check::new("flood", 4, &["tcp", "mixed"], flood),
        Check::new("head_on", 2, &["tcp"], head_on),
        Check::new("address_space", 3, &["shm", "tcp"], address_space),
        Check::new("descriptors::below_the_hard_limit", 2, &["tcp"], || {
            few_descriptors(512)
        }),
        Check::new("descriptors::exhausted", 2, &["tcp"], || {
            few_descriptors(64)
        })
        .judged_by(|job| job.run().assert_failed(&["ulimit -n"])),
        Check::new("memory_scanned", 3, &["mixed"], memory_scanned),
        Check::new("cycles", 3, &["mixed"], cycles),
    ]
}

/// Each rank sends 20 MiB to one that is stopped at first, and waits for none of it.
fn flood() {
    const COUNT: usize = 40_000;
    check::run(|world| {
        let (mut window, ones) = (world.allocate::<u64>(64)?, [1; 64]);
        let before = check::peak_memory();
        if world.rank() == 0 {
            check::freeze(1);
        }
        world.scope(|scope| {
            (0..COUNT).try_for_each(|_| scope.accumulate(window.at(0, ..)?, 1, &ones).map(drop))
        })?;
        let total = if world.rank() == 0 {
            COUNT * world.size()
        } else {
            0
        };
        world.with_local(&mut window, |sums| assert_eq!(sums, [total as u64; 64]))?;
        let growth = check::peak_memory() - before;
        assert!(growth < 4 << 20, "memory grew by {growth} bytes");
        Ok(())
    });
}

/// Both ranks ask for, and send, far more than the sockets hold before either reads anything.
fn head_on() {
    const LEN: usize = 32 << 20;
    check::run(|world| {
        let (me, peer) = (world.rank() as u8, 1 - world.rank());
        let mut window = world.allocate::<u8>(2 * LEN)?;
        let (mine, mut got) = (vec![me + 1; LEN], vec![0; LEN]);
        world.put(window.at(world.rank(), LEN..)?, &mine)?;
        world.barrier()?;
        world.scope(|scope| {
            scope.get(window.at(peer, LEN..)?, &mut got)?;
            scope.put(window.at(peer, ..LEN)?, &mine)?.wait()?;
            scope
                .accumulate(window.at(peer, ..LEN)?, 2, &mine)
                .map(drop)
        })?;
        assert!(got == vec![2 - me; LEN]);
        world.with_local(&mut window, |own| {
            assert!(own[..LEN] == vec![3 * (2 - me); LEN])
        })
    });
}

fn address_space() {
    const BYTES: usize = 400 << 20;
    check::set_limit(Resource::As, BYTES as u64, BYTES as u64);
    check::run(|world| fill_until_refused(world, BYTES, "ulimit -v"));
}

/// Under a `limit`, whatever is granted can be used, and the refusal names the `cause`.
pub fn fill_until_refused(world: &Team, limit: usize, cause: &str) -> Result<()> {
    const LEN: usize = 16 << 20;
    let (mut windows, peer) = (Vec::new(), (world.rank() + 1) % world.size());
    let refusal = loop {
        assert!(windows.len() * LEN < limit, "the limit has no effect");
        match world.allocate::<u8>(LEN) {
            Ok(window) => windows.push(window),
            Err(error) => break error,
        }
    };
    let explained = refusal.to_string().contains(cause);
    assert!(
        matches!(refusal, Error::OutOfMemory(_)) && explained,
        "{refusal}"
    );
    for window in &mut windows {
        world.put_value(window.at(peer, 0)?, 7)?;
        world.with_local(window, |own| {
            own[1..].fill(1);
            assert_eq!(own[0], 7);
        })?;
    }
    world.free(windows.pop().expect("room for a window"))?;
    world.allocate::<u8>(LEN / 2).map(drop)
}

/// The program has used up its soft limit when a bulk transfer needs a new connection.
fn few_descriptors(hard_limit: u64) {
    const LEN: usize = 1 << 20;
    check::set_limit(Resource::Nofile, 64, hard_limit);
    check::run(|world| {
        let (window, peer) = (world.allocate::<u8>(LEN)?, 1 - world.rank());
        let _files: Vec<_> = (0..64).flat_map(|_| File::open("/dev/null")).collect();
        world.put(window.at(peer, ..)?, &vec![1; LEN])?;
        assert_eq!(world.get_value(window.at(peer, LEN - 1)?)?, 1);
        world.barrier()
    });
}

/// Valgrind's leak check reads all that is readable, and so gives every such hole its pages.
fn memory_scanned() {
    const LEN: usize = 8 << 20;
    check::run(|world| {
        let window = world.allocate::<u8>(LEN)?;
        (0..world.size()).try_for_each(|rank| world.put_value(window.at(rank, LEN - 1)?, 1))?;
        let maps = std::fs::read_to_string("/proc/self/maps")?;
        let bytes = |map: &str| {
            let (start, end) = map.split_once(" rw-s ")?.0.split_once('-')?;
            let number = |digits| usize::from_str_radix(digits, 16).ok();
            Some(number(end)? - number(start)?)
        };
        let readable: usize = maps.lines().filter_map(bytes).sum();
        assert!((LEN..256 << 20).contains(&readable), "{maps}");
        Ok(())
    });
}

fn cycles() {
    let cycle = |_| {
        check::run(|world| {
            let (window, peer) = (world.allocate::<u64>(1)?, (world.rank() + 2) % 3);
            world.new_context().put_value(window.at(peer, 0)?, 1)?;
            world.node_team()?.barrier()
        });
    };
    let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
    let maps = || std::fs::read_to_string("/proc/self/maps").unwrap();
    let threads_before = threads();
    // The C library keeps a thread's stack and heap for the next, and a rank its launcher's sockets.
    (0..3).for_each(cycle);
    let (mappings, descriptors) = (maps().lines().count(), check::descriptors());
    (0..100).for_each(cycle);
    assert!(within(DEADLINE, || threads() == threads_before));
    assert_eq!(check::descriptors(), descriptors);
    let maps = maps();
    assert!(
        maps.lines().count() < mappings + 10 && !maps.contains("memfd"),
        "{maps}"
    );
}
