//! Times collectives beside Open MPI's, in the same processes and in alternating rounds.
//!
//! `cargo bench --features mpi --bench collectives [-- JOB...]` starts `mpirun` for each of `JOBS`.
//! Started by `mpirun` itself, it measures that job.

use farspan::{Op, Result, Team};
use mpi::collective::SystemOperation;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};
use std::process::Command;
use std::time::Instant;

/// Name, ranks, ranks per node, and the arguments that suit Open MPI to the job.
const JOBS: [(&str, usize, usize, &str); 3] = [
    ("pair", 2, 2, "--bind-to core"),
    (
        "crowd",
        8,
        8,
        "--oversubscribe --bind-to none --mca mpi_yield_when_idle 1",
    ),
    (
        "tcp",
        2,
        1,
        "--bind-to core --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo",
    ),
];

const SIZES: [(&str, usize); 3] = [("8 B", 8), ("32 KiB", 32 << 10), ("8 MiB", 8 << 20)];
const ROUNDS: usize = 11;
const ROUND_SECONDS: f64 = 0.015;

#[derive(Clone, Copy)]
enum Side {
    Farspan,
    Mpi,
}

fn main() -> Result<()> {
    if std::env::var_os("OMPI_COMM_WORLD_SIZE").is_none() {
        start_jobs();
        return Ok(());
    }
    // Without threads, which is Open MPI's fastest mode.
    let universe = mpi::initialize().expect("MPI starts");
    farspan::run(|world| compare_all(world, &universe.world()))
}

fn start_jobs() {
    let chosen: Vec<_> = std::env::args()
        .skip(1)
        .filter(|word| word != "--bench")
        .collect();
    let names = JOBS.map(|job| job.0);
    assert!(
        chosen.iter().all(|name| names.contains(&name.as_str())),
        "the jobs are {names:?}"
    );
    for (name, ranks, per_node, arguments) in JOBS {
        if !chosen.is_empty() && !chosen.iter().any(|chosen| chosen == name) {
            continue;
        }
        println!("\n{name}: {ranks} ranks, {per_node} on each node\n");
        let status = Command::new("mpirun")
            .args(["-n", &ranks.to_string()])
            .args(arguments.split(' '))
            .arg(std::env::current_exe().expect("the benchmark has a path"))
            .env("FARSPAN_RANKS_PER_NODE", per_node.to_string())
            .status();
        assert!(status.expect("Open MPI's mpirun is installed").success());
    }
}

fn compare_all(team: &Team, mpi: &impl Communicator) -> Result<()> {
    assert_eq!(team.size(), mpi.size() as usize);
    if team.rank() == 0 {
        println!("| Call | farspan, µs | Open MPI, µs | Ratio |\n|---|--:|--:|--:|");
    }
    let barrier = |side| {
        match side {
            Side::Farspan => team.barrier()?,
            Side::Mpi => mpi.barrier(),
        }
        Ok(())
    };
    compare(team, "barrier", barrier)?;

    for (size, bytes) in SIZES {
        // Not zeros, which would all be one page.
        let mut data = vec![1.0; bytes / 8];
        let (last, mut turn) = (data.len() - 1, 0.0);
        compare(team, &format!("broadcast and barrier, {size}"), |side| {
            turn += 1.0;
            if team.rank() == 0 {
                data[last] = turn;
            }
            match side {
                Side::Farspan => team.broadcast(0, &mut data)?,
                Side::Mpi => mpi.process_at_rank(0).broadcast_into(&mut data[..]),
            }
            assert_eq!(data[last], turn);
            barrier(side)
        })?;
    }

    for (size, bytes) in SIZES {
        let (mut mine, mut sum) = (vec![1.0; bytes / 8], vec![0.0; bytes / 8]);
        let last = mine.len() - 1;
        compare(team, &format!("all-reduce, {size}"), |side| {
            mine[last] += 1.0;
            match side {
                Side::Farspan => team.all_reduce(Op::Sum, &mine, &mut sum)?,
                Side::Mpi => mpi.all_reduce_into(&mine[..], &mut sum[..], SystemOperation::sum()),
            }
            assert_eq!(sum[last], mine[last] * team.size() as f64);
            Ok(())
        })?;
    }
    Ok(())
}

/// Prints each side's median, over the rounds, of the slowest rank's time for one call.
fn compare(team: &Team, name: &str, mut call: impl FnMut(Side) -> Result<()>) -> Result<()> {
    let mut time = |side, repeats: u32| -> Result<f64> {
        // Also lines the ranks up, with this side's own way of waiting.
        call(side)?;
        let start = Instant::now();
        (0..repeats).try_for_each(|_| call(side))?;
        let mut seconds = [start.elapsed().as_secs_f64() / f64::from(repeats)];
        team.all_reduce_in_place(Op::Max, &mut seconds)?;
        Ok(seconds[0])
    };
    let mut sides = [Side::Farspan, Side::Mpi].map(|side| (side, 1, Vec::new()));
    for (side, repeats, _) in &mut sides {
        while time(*side, *repeats)? * f64::from(*repeats) < ROUND_SECONDS {
            *repeats *= 2;
        }
    }
    for _ in 0..ROUNDS {
        for (side, repeats, times) in &mut sides {
            times.push(time(*side, *repeats)?);
        }
    }
    let [ours, theirs] = sides.map(|(_, _, mut times)| {
        times.sort_by(f64::total_cmp);
        times[ROUNDS / 2] * 1e6
    });
    if team.rank() == 0 {
        println!(
            "| {name} | {ours:.2} | {theirs:.2} | {:.2} |",
            ours / theirs
        );
    }
    Ok(())
}
