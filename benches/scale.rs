//! What a rank pays in memory, connections and messages, for estimates of larger jobs.
//!
//! `FARSPAN_RANKS=64 FARSPAN_RANKS_PER_NODE=4 cargo bench --bench scale`. The figures are those of
//! rank 0, which leads its node and hosts the data server.

use std::fs;

use farspan::{Options, Result, Team};

const WINDOWS: usize = 16;

fn heap_bytes() -> usize {
    // SAFETY: it has no precondition.
    unsafe { libc::mallinfo2() }.uordblks
}

fn sockets() -> Result<usize> {
    let targets =
        fs::read_dir("/proc/self/fd")?.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    Ok(targets
        .filter(|target| target.to_string_lossy().starts_with("socket:"))
        .count())
}

/// Runs `step` after a barrier, and returns the messages that it sent.
fn messages(world: &Team, step: impl FnOnce() -> Result<()>) -> Result<u64> {
    world.barrier()?;
    let before = world.stats().messages;
    step()?;
    Ok(world.stats().messages - before)
}

fn measure(world: &Team) -> Result<()> {
    let barrier = messages(world, || world.barrier())?;
    let (at_start, few_sockets) = (heap_bytes(), sockets()?);
    let mut windows = Vec::with_capacity(WINDOWS);
    let allocations = messages(world, || {
        (0..WINDOWS).try_for_each(|_| world.allocate::<u64>(1).map(|window| windows.push(window)))
    })?;
    let for_each_window = (heap_bytes() - at_start) / WINDOWS;

    let words = (0..world.size()).map(|rank| windows[0].at(rank, 0));
    let gets = messages(world, || {
        words
            .into_iter()
            .try_for_each(|word| world.get_value(word?).map(drop))
    })?;
    world.barrier()?;
    if world.rank() == 0 {
        println!(
            "ranks: {}, nodes: {}",
            world.size(),
            world.node_of(world.size() - 1)? + 1
        );
        println!("heap bytes: {at_start} at the start, {for_each_window} for each window");
        println!(
            "sockets: {few_sockets} at the start, {} once all have addressed all",
            sockets()?
        );
        let allocation = allocations / WINDOWS as u64;
        println!(
            "messages: {barrier} for a barrier, {allocation} for an allocation, {gets} for a first get from every rank"
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    Options::from_env()?.stats(true).run(measure)
}
