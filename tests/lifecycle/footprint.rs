//! The memory and CPU that the library takes for itself.

use std::alloc::{GlobalAlloc, Layout as Allocation, System};
use std::cell::Cell;
use std::time::Duration;

use farspan::{Layout, Result, Team};

use crate::support;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    /// What this thread has allocated, less what it has freed.
    pub static HEAP_BYTES: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Allocation) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HEAP_BYTES.set(HEAP_BYTES.get() + layout.size() as isize);
        // SAFETY: the trait gives `alloc` a layout that is not empty.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Allocation) {
        HEAP_BYTES.set(HEAP_BYTES.get() - layout.size() as isize);
        // SAFETY: `alloc` took `memory` from `System`, with this layout.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

pub fn the_same_node_path_allocates_nothing(world: &Team) -> Result<()> {
    let window = world.allocate::<u64>(1 << 16)?;
    let neighbour = (0..world.size())
        .find(|&rank| window.as_ptr(rank).is_some())
        .unwrap();
    let mut values = vec![1; 512];
    let list: Vec<usize> = (0..512).map(|at| 100 * at).collect();
    let before = ALLOCATIONS.get();
    let deep = Layout::new(0, [2; 9], [20_000, 7000, 2500, 900, 300, 100, 30, 7, 1])?;
    for remote in [
        window.at(neighbour, ..512)?,
        window.at(neighbour, &deep)?,
        window.at(neighbour, &list)?,
    ] {
        world.put(remote, &values)?;
        world.accumulate(remote, 2, &values)?;
        world.scope(|scope| scope.get(remote, &mut values)?.wait().map(drop))?;
        world.fetch_add(window.at(neighbour, 0)?, 1)?;
        world.fence(neighbour)?;
    }
    assert_eq!(ALLOCATIONS.get(), before);
    Ok(())
}

/// How often the engine's thread has been given a core, if this process has one.
fn engine_wakeups() -> Option<u64> {
    let status = support::engine_status()?;
    let switches = status
        .lines()
        .filter_map(|line| line.split_once("ctxt_switches:"));
    status
        .contains("(sleeping)")
        .then(|| {
            switches
                .map(|(_, count)| count.trim().parse::<u64>().unwrap())
                .sum()
        })
        .or(Some(u64::MAX))
}

pub fn an_idle_job_is_cheap(world: &Team) -> Result<()> {
    let window = world.allocate::<u64>(1 << 15)?;
    let (rows, mut values) = (Layout::new(0, [1 << 13, 2], [4, 1])?, vec![1; 1 << 14]);
    for rank in 0..world.size() {
        world.accumulate(window.at(rank, &rows)?, 1, &values)?;
        world.get(window.at(rank, &rows)?, &mut values)?;
    }
    world.barrier()?;
    // The memory of MPI or of a libfabric provider is not ours to count.
    let has_mpi = std::env::var_os("FARSPAN_TEST_LAUNCHER").is_some();
    if !has_mpi && !support::route_name().starts_with("fabric") {
        let resident = support::status_kib("RssAnon") + support::status_kib("RssShmem");
        println!("resident: {resident} KiB");
        assert!(resident < 16 << 10, "{resident} KiB");
    }
    let is_one_node = (0..world.size()).all(|rank| window.as_ptr(rank).is_some());
    assert_eq!(engine_wakeups().is_none(), is_one_node);
    // Other ranks may still be sending, so a quiet spell is looked for.
    let sleeps_through = |_| {
        let before = engine_wakeups();
        std::thread::sleep(Duration::from_millis(100));
        before != Some(u64::MAX) && engine_wakeups() == before
    };
    assert!(support::is_polled() || (0..50).any(sleeps_through));
    world.barrier()
}

pub fn one_put_each(world: &Team) -> Result<()> {
    world.put_value(world.allocate::<u8>(1)?.at(world.rank(), 0)?, 1)
}
