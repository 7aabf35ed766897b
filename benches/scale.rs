//! What a rank pays in memory, connections and messages, for estimates of larger jobs.
//!
//! `FARSPAN_RANKS=64 FARSPAN_RANKS_PER_NODE=4 cargo bench --bench scale`. The figures for windows
//! are the most of any rank or node. The others are those of rank 0, which leads its node and hosts
//! the data server.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use farspan::{Op, Options, Result, Team, Window};

const WINDOWS: usize = 64;
/// Parts are whole pages of this many elements, so that all other shared memory is the library's.
const PAGE_LEN: usize = 512;

fn heap_bytes() -> usize {
    // SAFETY: it has no precondition.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}

/// This process's descriptors whose targets start with `kind`.
fn descriptors(kind: &str) -> Result<Vec<PathBuf>> {
    let is_wanted = |path: &PathBuf| {
        fs::read_link(path).is_ok_and(|target| target.to_string_lossy().starts_with(kind))
    };
    let paths = fs::read_dir("/proc/self/fd")?.filter_map(|entry| Some(entry.ok()?.path()));
    Ok(paths.filter(is_wanted).collect())
}

fn sockets() -> Result<usize> {
    Ok(descriptors("socket:")?.len())
}

/// The bytes of the pages in this node's shared memory.
fn shared_bytes() -> Result<usize> {
    Ok(512 * descriptors("/memfd:farspan")?[0].metadata()?.blocks() as usize)
}

/// Runs `step` after a barrier, and returns the messages that it sent.
fn messages(world: &Team, step: impl FnOnce() -> Result<()>) -> Result<u64> {
    world.barrier()?;
    let before = world.stats().messages;
    step()?;
    Ok(world.stats().messages - before)
}

/// Every rank fills the next one's part of each window, and reads the last word of a further one's.
fn check_data(world: &Team, windows: &mut [Window<u64>]) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    for (number, window) in windows.iter_mut().enumerate() {
        let value = |rank: usize, at: usize| ((number * size + rank) << 16 | at) as u64;
        let part = |rank, len| Vec::from_iter((0..len).map(|at| value(rank, at)));
        let (next, further) = ((rank + 1) % size, (rank + size / 2) % size);
        world.put(window.at(next, ..)?, &part(next, window.len_at(next)?))?;
        world.with_local(window, |own| assert!(*own == part(rank, own.len())))?;
        let last = window.len_at(further)? - 1;
        assert_eq!(
            world.get_value(window.at(further, last)?)?,
            value(further, last)
        );
    }
    Ok(())
}

/// Allocates windows in which each rank has `pages_of` its rank, and prints what each costs.
fn allocate(world: &Team, name: &str, pages_of: fn(usize) -> usize) -> Result<Vec<Window<u64>>> {
    let len = PAGE_LEN * pages_of(world.rank());
    let mut windows = Vec::with_capacity(WINDOWS);
    // The first allocation touches pages of the team's workspace.
    windows.push(world.allocate(len)?);
    let (heap, shared) = (heap_bytes(), shared_bytes()?);
    let sent = messages(world, || {
        (1..WINDOWS).try_for_each(|_| world.allocate(len).map(|window| windows.push(window)))
    })?;
    let is_neighbour = |&rank: &usize| windows[0].as_ptr(rank).is_some();
    let pages: usize = (0..world.size()).filter(is_neighbour).map(pages_of).sum();
    let totals = [heap_bytes() - heap, shared_bytes()? - shared, sent as usize];
    let mut most = totals.map(|total| total / (WINDOWS - 1));
    most[1] -= 8 * PAGE_LEN * pages;
    world.all_reduce_in_place(Op::Max, &mut most)?;
    if world.rank() == 0 {
        let [heap, shared, sent] = most;
        println!(
            "a window of {name} parts: {heap} heap bytes, {shared} shared bytes beyond the parts, {sent} messages to allocate"
        );
    }
    check_data(world, &mut windows)?;
    Ok(windows)
}

/// The most messages of any rank for each of `windows`, which `end` frees or drops.
fn messages_to_end(
    world: &Team,
    windows: Vec<Window<u64>>,
    end: impl Fn(Window<u64>) -> Result<()>,
) -> Result<u64> {
    // Servers send messages until the last rank has dropped a window, which the barrier waits for.
    let barrier = messages(world, || world.barrier())?;
    let mut most = [0];
    for window in windows {
        let sent = messages(world, || end(window).and_then(|()| world.barrier()))?;
        most[0] = most[0].max(sent.saturating_sub(barrier));
    }
    world.all_reduce_in_place(Op::Max, &mut most)?;
    Ok(most[0])
}

fn measure(world: &Team) -> Result<()> {
    let barrier = messages(world, || world.barrier())?;
    let (at_start, few_sockets) = (heap_bytes(), sockets()?);
    if world.rank() == 0 {
        let nodes = world.node_of(world.size() - 1)? + 1;
        println!("ranks: {}, nodes: {nodes}", world.size());
        println!("heap bytes: {at_start} at the start");
    }
    let equal = allocate(world, "equal", |_| 1)?;
    let unequal = allocate(world, "unequal", |rank| 1 + rank % 3)?;
    let freeing = messages_to_end(world, equal, |window| world.free(window))?;
    let dropping = messages_to_end(world, unequal, |_| Ok(()))?;

    let window = world.allocate::<u64>(1)?;
    let words = (0..world.size()).map(|rank| window.at(rank, 0));
    let gets = messages(world, || {
        words
            .into_iter()
            .try_for_each(|word| world.get_value(word?).map(|value| assert_eq!(value, 0)))
    })?;
    world.barrier()?;
    if world.rank() == 0 {
        println!("messages for a window: at most {freeing} to free it, {dropping} to drop it");
        println!(
            "sockets: {few_sockets} at the start, {} once all have addressed all",
            sockets()?
        );
        println!("messages: {barrier} for a barrier, {gets} for a first get from every rank");
    }
    Ok(())
}

fn main() -> Result<()> {
    Options::from_env()?.stats(true).run(measure)
}
