//! What a rank pays in memory, connections and messages, for estimates of larger jobs.
//!
//! `FARSPAN_RANKS=64 FARSPAN_RANKS_PER_NODE=4 cargo bench --bench scale`. The figures for windows
//! are the most of any rank or node. The others are those of rank 0, which leads its node and hosts
//! the data server. `FARSPAN_CONNECTIONS=32` shows the connections at a low bound.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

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

    if world.rank() == 0 {
        println!("messages: {barrier} for a barrier");
        println!("messages for a window: at most {freeing} to free it, {dropping} to drop it");
        println!("sockets of the server: {few_sockets} at the start");
    }
    address_all(world)?;
    hot_counter(world)
}

/// Every rank writes to every other without a fence, and then reads what it wrote.
fn address_all(world: &Team) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let mut window = world.allocate::<u64>(size + 1)?;
    let (heap, opened) = (heap_bytes(), world.stats().connections);
    let is_over = AtomicBool::new(false);
    let sample = || -> Result<usize> {
        let mut most = 0;
        while rank < 2 && !is_over.load(Relaxed) {
            most = sockets()?.max(most);
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(most)
    };
    let targets = || (0..size).map(|step| (rank + step) % size);
    let most = std::thread::scope(|threads| {
        let sampler = threads.spawn(sample);
        for target in targets() {
            world.put_value(window.at(target, rank)?, (rank * size + target) as u64)?;
            world.accumulate(window.at(target, size)?, 1, &[rank as u64])?;
        }
        for target in targets() {
            let value = world.get_value(window.at(target, rank)?)?;
            assert_eq!(value, (rank * size + target) as u64);
        }
        world.barrier()?;
        is_over.store(true, Relaxed);
        sampler.join().expect("it does not panic")
    })?;
    let opened = (world.stats().connections - opened) as usize;
    let all = world.collect(&[[most, opened, heap_bytes().saturating_sub(heap)]])?;
    world.with_local(&mut window, |own| {
        let sum = size * (size - 1) / 2;
        let wanted = (0..size).map(|origin| origin * size + rank).chain([sum]);
        assert!(own.iter().map(|&word| word as usize).eq(wanted));
    })?;
    for (name, [most, opened, heap]) in ["the server", "rank 1"].into_iter().zip(all) {
        if rank == 0 {
            println!(
                "all address all, {name}: at most {most} sockets, {opened} connections opened, {heap} more heap bytes"
            );
        }
    }
    Ok(())
}

/// The ranks of other nodes draw numbers from one counter on rank 0.
fn hot_counter(world: &Team) -> Result<()> {
    const DRAWS: usize = 200;
    let (counter, mut numbers) = (world.allocate::<u64>(1)?, Vec::new());
    let draws = DRAWS * usize::from(counter.as_ptr(0).is_none());
    let word = counter.at(0, 0)?;
    let sent = messages(world, || {
        (0..draws).try_for_each(|_| world.fetch_add(word, 1).map(|it| numbers.push(it)))
    })?;
    let (sent, mut numbers) = (world.collect(&[sent])?, world.collect(&numbers)?);
    numbers.sort_unstable();
    assert!(numbers.iter().copied().eq(0..numbers.len() as u64));
    if world.rank() == 0 {
        let each = sent.iter().sum::<u64>() as f64 / numbers.len() as f64;
        println!("one counter: {each:.2} messages for each fetch-add");
    }
    Ok(())
}

fn main() -> Result<()> {
    Options::from_env()?.stats(true).run(measure)
}
