//! One real node, in a job whose other ranks are all played by a load generator over TCP.
//!
//! The node starts, allocates, meets in barriers and ends as in any job of that size. Meanwhile
//! every other rank connects to it twice, and all that they read and leave behind is checked.
//! `FARSPAN_TEST_RANKS=98` picks the job of 100,352 ranks. `-- --nocapture` shows the figures.

mod generator;
mod mirror;
#[path = "../support/mod.rs"]
mod support;
mod wire;

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farspan::raw::Job;
use farspan::{Op, Options, Result, Team, Window};
use generator::{CONSTANTS, COUNTER, LONG, ROUNDS, STAMPS, SUMS};
use mirror::Mirror;
use support::{Suite, status_kib};

const GENERATOR: &str = "FARSPAN_TEST_GENERATOR";
/// A power of two, since a node that is left over in a collective would have to speak first.
const NODES: usize = 1024;
const WINDOWS: usize = 100;
/// What the node may use beyond its windows.
const MOST_MIB: usize = 256;

fn sockets() -> usize {
    let targets = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let targets = targets.flat_map(|entry| std::fs::read_link(entry.path()));
    (targets.filter(|target| target.to_string_lossy().starts_with("socket:"))).count()
}

/// The pages of each arena that this process has open, in KiB, by inode. Each CPU hands out its
/// own range of inodes, so they do not tell which arena is the newer.
fn arenas_kib() -> HashMap<u64, usize> {
    use std::os::unix::fs::MetadataExt;
    let paths = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let is_arena = |path: &std::path::PathBuf| {
        std::fs::read_link(path).is_ok_and(|it| it.to_string_lossy().starts_with("/memfd:farspan"))
    };
    let arenas = paths.map(|it| it.path()).filter(is_arena);
    (arenas.flat_map(|it| it.metadata()))
        .map(|it| (it.ino(), it.blocks() as usize / 2))
        .collect()
}

fn check_part(world: &Team, node: &Team, window: &mut Window<u64>) -> Result<()> {
    let others = (node.size() + node.rank()..world.size()).step_by(node.size());
    world.with_local(window, |own| {
        let visits = ROUNDS * (world.size() - node.size()) * usize::from(node.rank() == 0);
        assert_eq!(own[COUNTER], visits as u64);
        let mut sums = vec![0; LONG];
        for rank in others {
            let stamp = own[STAMPS + rank / node.size()];
            assert_eq!(stamp, generator::stamp(rank, ROUNDS));
            let added = &mut sums[..generator::transfer_len(rank)];
            added
                .iter_mut()
                .for_each(|sum| *sum += (ROUNDS * rank) as u64);
        }
        assert!(own[SUMS..][..LONG] == sums);
    })
}

fn serve(node: &Team) -> Result<()> {
    let mut command = Command::new(std::env::current_exe()?);
    (command.env(GENERATOR, "1").stdin(Stdio::piped())).stdout(Stdio::piped());
    let mut child = (node.rank() == 0).then(|| command.spawn()).transpose()?;
    let mut input = child.as_mut().and_then(|child| child.stdin.take());
    let output = child.as_mut().and_then(|child| child.stdout.take());
    let mut lines = output.map(|output| BufReader::new(output).lines());
    let mut next_line = || Some(lines.as_mut()?.next().expect("the generator runs").unwrap());
    let mut tell = |bytes: &[u8]| input.as_mut().map(|it| it.write_all(bytes)).transpose();
    let mut port = [next_line().map_or(0, |line| line.parse::<u16>().unwrap())];
    node.broadcast(0, &mut port)?;

    let mirror = Arc::new(Mirror {
        node: node.clone(),
        ranks: NODES * node.size(),
        generator_port: port[0],
        port: 0.into(),
        has_nodes: false.into(),
    });
    let earlier_arenas = arenas_kib();
    let options = Options::from_env()?.ranks_per_node(node.size());
    // SAFETY: the real ranks get each other's records unchanged, and map no other rank's memory.
    let job = unsafe { Job::start_with(options, mirror.clone()) }?;
    let world = job.world();
    assert_eq!(world.node_of(world.size() - 1)?, NODES - 1);
    assert_eq!(world.node_of(node.size() - 1)?, 0);
    tell(bytemuck::bytes_of(&generator::Job {
        secret: farspan::test_hooks::secret(world),
        port: mirror.port.load(Relaxed).into(),
        ranks: world.size(),
        node_ranks: node.size(),
    }))?;

    let len = (STAMPS + NODES).next_multiple_of(512);
    let mut window = world.allocate::<u64>(len)?;
    let small: Result<Vec<_>> = (1..WINDOWS).map(|_| world.allocate::<u64>(512)).collect();
    let (small, window_kib) = (small?, node.size() * (len / 128 + 4 * (WINDOWS - 1)));
    world.with_local(&mut window, |own| {
        (own[CONSTANTS..][..LONG].iter_mut().zip(0..)).for_each(|(word, at)| *word = at);
    })?;
    let keys = (0..node.size()).map(|rank| farspan::test_hooks::key(&window, rank));
    tell(bytemuck::cast_slice(&keys.collect::<Result<Vec<_>>>()?))?;

    // What is mapped from files only grows, so the rest of the peak is private.
    let at_start =
        status_kib("VmHWM").saturating_sub(status_kib("RssFile") + status_kib("RssShmem"));
    // What the start has freed is the program's to use.
    // SAFETY: it has no precondition.
    unsafe { libc::malloc_trim(0) };
    let private = || status_kib("RssAnon") + status_kib("VmPTE");
    let (mut most_sockets, mut most_private) = (0, private());
    let report = std::thread::scope(|threads| {
        let report = (node.rank() == 0).then(|| threads.spawn(next_line))?;
        while !report.is_finished() {
            (most_sockets, most_private) =
                (sockets().max(most_sockets), private().max(most_private));
            std::thread::sleep(Duration::from_millis(250));
        }
        report.join().unwrap()
    });
    check_part(world, node, &mut window)?;

    let mut sums = [at_start, most_private];
    node.all_reduce_in_place(Op::Sum, &mut sums)?;
    if let Some(report) = report {
        let mut arenas = arenas_kib();
        arenas.retain(|inode, _| !earlier_arenas.contains_key(inode));
        assert_eq!(arenas.len(), 1);
        let ([at_start, private], shared) = (sums, arenas.values().sum::<usize>() - window_kib);
        println!(
            "load: {} ranks, {report}, at most {most_sockets} sockets",
            world.size()
        );
        println!("load: the ranks' peaks while the job starts add up to {at_start} KiB");
        println!(
            "load: {private} KiB private ({most_private} KiB in the server's rank) and {shared} KiB shared beyond {WINDOWS} windows"
        );
        assert!(private + shared < MOST_MIB << 10);
        // Half of the setting, a quarter as many handshakes, and the sockets that any rank has.
        let setting =
            std::env::var("FARSPAN_CONNECTIONS").map_or(1 << 16, |it| it.parse().unwrap());
        assert!(most_sockets <= setting / 2 + setting / 8 + 20);
    }
    job.finish()?;
    drop((window, small, input));
    assert!(child.is_none_or(|mut child| child.wait().unwrap().success()));
    Ok(())
}

fn main() -> ExitCode {
    if std::env::var_os(GENERATOR).is_some() {
        generator::main().expect("the generator's pipes and listener work");
        return ExitCode::SUCCESS;
    }
    let is_large = support::rank_counts(&[3, 98]) == [98];
    let suite = Suite::cases("load", if is_large { &[98] } else { &[3] }, cases![serve]);
    let suite = match is_large {
        true => suite,
        false => suite.with("FARSPAN_CONNECTIONS", "512"),
    };
    support::main([suite.only_on(&["shm"]).judged_by(|job| {
        let outcome = job.run();
        outcome.assert_passed();
        let figures = outcome.stdout.lines().filter(|it| it.starts_with("load:"));
        figures.for_each(|line| println!("{line}"));
    })])
}
