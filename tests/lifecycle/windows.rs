//! Allocating and dropping windows: what it costs, and that every part is freed, none too early.

use std::os::unix::fs::MetadataExt;

use farspan::{Error, Result, Team, Window};
use fastrand::Rng;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::footprint::HEAP_BYTES;
use crate::support::assert_world;

/// The bytes of the pages in this node's shared memory.
fn shared_bytes() -> usize {
    let is_arena = |path: &std::path::PathBuf| {
        std::fs::read_link(path).is_ok_and(|it| it.to_string_lossy().contains("memfd:farspan"))
    };
    let files = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let arena = files.map(|file| file.path()).find(is_arena).unwrap();
    512 * arena.metadata().unwrap().blocks() as usize
}

/// A window in which every member has put its `mark` and rank, as the last element of the next one.
fn marked(team: &Team, mark: usize, len_of: impl Fn(usize) -> usize) -> Result<Window<usize>> {
    let window = team.allocate(len_of(team.rank()))?;
    for rank in 0..team.size() {
        assert_eq!(window.len_at(rank)?, len_of(rank));
    }
    let next = (team.rank() + 1) % team.size();
    team.put_value(window.at(next, len_of(next) - 1)?, mark + next)?;
    team.barrier().map(|()| window)
}

fn check_marks(team: &Team, window: &Window<usize>, mark: usize) -> Result<()> {
    (0..team.size()).try_for_each(|rank| {
        let last = window.at(rank, window.len_at(rank)? - 1)?;
        team.get_value(last)
            .map(|found| assert_eq!(found, mark + rank))
    })
}

/// Too much for the cache of freed pages, so a freed part shows in `shared_bytes`.
const UNCACHED_BYTES: usize = 9 << 20;

pub fn the_last_holder_may_be_anywhere(world: &Team) -> Result<()> {
    // In this order a node's first member is not its first rank.
    let team = world.split(Some(0), -(world.rank() as i64))?.unwrap();
    for last in 0..team.size() {
        let before = shared_bytes();
        team.barrier()?;
        let window = marked(&team, last, |rank| UNCACHED_BYTES / 8 + rank)?;
        let held = (team.rank() == last).then_some(window);
        team.barrier()?;
        team.barrier()?;
        assert!(shared_bytes() >= before + UNCACHED_BYTES);
        team.barrier()?;
        held.map_or(Ok(()), |window| check_marks(&team, &window, last))?;
        // Owners free their parts in the first barrier, and have done so by the second.
        team.barrier()?;
        team.barrier()?;
        assert!(shared_bytes() < before + UNCACHED_BYTES / 2, "last: {last}");
    }
    Ok(())
}

/// Overlapping teams and private buffers leave the ranks with different rows free.
pub fn teams_drop_in_any_order(world: &Team) -> Result<()> {
    let (rank, mut common) = (world.rank(), Rng::with_seed(1));
    let teams = [
        Some(world.clone()),
        world.split(Some(rank % 2), 0)?,
        world.split(Some(rank / 3), (rank as i64 + 1) % 3)?,
        world.split((rank != 0).then_some(0), rank as i64 % 2)?,
    ];
    let (mut own, mut held, mut buffers) = (Rng::with_seed(rank as u64), Vec::new(), Vec::new());
    for round in 0..120 {
        let (spread, frees) = (common.usize(..2), common.u8(..4) == 0);
        if let Some(team) = &teams[common.usize(..teams.len())] {
            let window = marked(team, 100 * round, |rank| 512 + spread * rank)?;
            match frees {
                true => team.free(window)?,
                false => held.push((team, window, 100 * round)),
            }
        }
        buffers.push(world.buffer::<u8>(1)?);
        buffers.retain(|_| own.u8(..4) != 0);
        for (team, window, mark) in held.extract_if(.., |_| own.u8(..8) == 0) {
            check_marks(team, &window, mark)?;
        }
    }
    Ok(())
}

/// The threads of a rank propose the same rows, and each rank may give one to another thread.
pub fn threads_allocate_side_by_side(world: &Team) -> Result<()> {
    let teams = [(); 3].map(|()| world.split(Some(0), 0).unwrap().unwrap());
    let rounds = |number: usize, team: &Team| {
        (0..30).try_for_each(|round| {
            let mark = 10_000 * number + 100 * round;
            check_marks(team, &marked(team, mark, |rank| 1 + number * rank)?, mark)
        })
    };
    std::thread::scope(|scope| {
        for (number, team) in teams.iter().enumerate() {
            scope.spawn(move || rounds(number, team).unwrap());
        }
    });
    Ok(())
}

/// One rank lacks addresses or a row, which it finds out when the others have their parts.
pub fn a_failed_allocation_leaves_nothing() {
    const ARENA_BYTES: usize = 160 << 20;
    let (current, maximum) = (Some(ARENA_BYTES as u64), Some(ARENA_BYTES as u64));
    setrlimit(Resource::Fsize, Rlimit { current, maximum }).unwrap();
    let main = |world: &Team| {
        assert_world(world);
        let refused = |bytes, cause: &str| {
            let before = shared_bytes();
            let error = world.allocate::<u8>(bytes).unwrap_err();
            let text = error.to_string();
            assert!(matches!(error, Error::OutOfMemory(_)), "{text}");
            assert!(text.contains(cause), "{text}");
            world.barrier()?;
            assert!(shared_bytes() < before + UNCACHED_BYTES / 2);
            world.barrier()
        };
        for culprit in [0, world.size() - 1] {
            let bytes = if world.rank() == culprit {
                ARENA_BYTES
            } else {
                UNCACHED_BYTES
            };
            let cause = "bytes: its node's shared address space";
            refused(
                bytes,
                &format!("rank {culprit} cannot allocate {ARENA_BYTES} {cause}"),
            )?;
        }
        let buffers =
            std::iter::from_fn(|| (world.rank() == 0).then(|| world.buffer::<u8>(0).ok())?);
        let mut buffers = Vec::from_iter(buffers);
        world.barrier()?;
        refused(UNCACHED_BYTES, "too many live allocations")?;
        // With one row left, each window needs the row of the one that was dropped just before.
        buffers.pop();
        (0..10).try_for_each(|_| world.allocate::<u8>(1).map(drop))?;
        drop(buffers);
        check_marks(world, &marked(world, 7, |rank| 1 + rank)?, 7)
    };
    farspan::run(main).unwrap();
}

pub fn memory_does_not_grow_with_the_team(world: &Team) -> Result<()> {
    const WINDOWS: usize = 16;
    let page = rustix::param::page_size();
    let pair = world.split(Some(world.rank() / 2), 0)?.unwrap();
    let mut windows = Vec::with_capacity(4 * WINDOWS);
    // The connections and the workspaces' pages are there from the first use.
    windows.extend([
        marked(world, 0, |rank| 1 + rank)?,
        marked(&pair, 0, |rank| 1 + rank)?,
    ]);
    for (team, spread) in [(&pair, 0), (world, 0), (world, 1)] {
        let (heap, shared) = (HEAP_BYTES.get(), shared_bytes());
        for _ in 0..WINDOWS {
            windows.push(team.allocate(page / 8 - spread * (team.rank() % 2))?);
        }
        // Lists and maps grow by doubling, and these bytes are less than a word for each rank.
        let heap = (HEAP_BYTES.get() - heap) / WINDOWS as isize;
        assert!(heap < 8 * world.size() as isize, "{heap} bytes");
        let pages = (shared_bytes() - shared) / page;
        assert!(pages <= WINDOWS * (1 + spread) + 2, "{pages} pages");
    }
    Ok(())
}

pub fn a_barrier_on_a_window_fences_only_operations(world: &Team) -> Result<()> {
    let (window, context) = (world.allocate::<u64>(1)?, world.new_context());
    let fences = || {
        let before = world.stats().fences;
        (world.barrier_on(&window)).map(|()| world.stats().fences - before)
    };
    // What was sent while the connection opened counts as an operation.
    fences()?;
    assert_eq!([fences()?, fences()?], [0, 0]);
    context.put_value(window.at(1 - world.rank(), 0)?, 7)?;
    assert_eq!(fences()?, 1);
    assert_eq!(world.get_value(window.at(world.rank(), 0)?)?, 7);
    Ok(())
}

pub fn messages_grow_with_the_logarithm(world: &Team) -> Result<()> {
    let rounds = u64::from(world.size().ilog2());
    // Servers send messages for other ranks' drops, so a count spans a barrier too.
    let messages = |step: &mut dyn FnMut() -> Result<()>| {
        let before = world.stats().messages;
        step().and_then(|()| world.barrier())?;
        Ok::<_, Error>(world.stats().messages - before)
    };
    let barrier = (0..3).try_fold(0, |_, _| messages(&mut || Ok(())))?;
    assert!((rounds..=2 * rounds).contains(&barrier), "{barrier}");
    for last in [0, world.size() - 1] {
        let mut windows = Vec::new();
        for (len, exchanges) in [(1, 2), (world.rank(), 3)] {
            let allocate = messages(&mut || world.allocate::<u8>(len).map(|it| windows.push(it)))?;
            assert!(allocate <= barrier + (exchanges + 1) * rounds, "{allocate}");
        }
        let free = messages(&mut || world.free(windows.remove(0)))?;
        // A sync, and a fence for each partner and each adjacent node.
        assert!(free <= barrier + 2 * rounds + 3, "{free}");
        let dropping = messages(&mut || {
            windows.retain(|_| world.rank() == last);
            world.sync().map(|()| windows.clear())
        })?;
        // The sync, a fence for each partner, the way to the root, and three adjacent nodes, of
        // which each may have to be greeted.
        assert!(dropping <= barrier + 3 * rounds + 6, "{dropping}");
    }
    Ok(())
}
