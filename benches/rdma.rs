//! Checks the direct route between two nodes, then sets put and get beside `ib_write_bw` and
//! `ib_read_bw` on the same port. See docs/rdma.md for the command.
//!
//! Rank 0 acts on the last rank. Every contender gets a turn in each round, and the median counts.

#[path = "../tests/rdma/direct.rs"]
mod direct;
#[path = "../tests/support/mod.rs"]
mod support;
#[path = "../tests/rdma/switching.rs"]
mod switching;

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use farspan::{Error, Options, Rdma, Result, Team, Window, raw};

const BYTES: usize = 1 << 20;
const ROUNDS: usize = 3;
/// Transfers in flight, for both sides of the comparison.
const DEPTH: usize = 8;
/// About how long each contender runs in a round.
const TURN: Duration = Duration::from_millis(800);

fn check(world: &Team) -> Result<()> {
    let checks = [
        direct::the_shape_picks_the_route,
        direct::rows_arrive_from_any_memory,
        direct::a_returned_put_is_done_with_its_buffer,
        direct::one_route_adds_no_message,
        direct::a_signal_follows_a_long_put,
        switching::direct_operations_wait_for_the_server,
        switching::the_server_waits_for_direct_puts,
        switching::a_third_rank_sees_fenced_puts,
    ];
    if world.node_of(0)? == world.node_of(world.size() - 1)? {
        return Err(Error::other(
            "the first and the last rank must be on different nodes",
        ));
    }
    checks.iter().try_for_each(|check| check(world))?;
    if world.rank() == 0 {
        let (device, port, gid) = raw::rdma_port(world).expect("RDMA is required");
        println!(
            "{} checks passed on {device}:{port}, GID {gid}",
            checks.len()
        );
    }
    Ok(())
}

/// Collective. The MiB/s that the perftest `program` reports to rank 0.
fn perftest(world: &Team, program: &str, count: usize) -> Result<f64> {
    let last = world.size() - 1;
    let mut host = std::fs::read("/proc/sys/kernel/hostname")?;
    host.resize(80, b'\n');
    world.broadcast(last, &mut host)?;
    let (device, port, gid) = raw::rdma_port(world).expect("RDMA is required");
    let arguments = format!("-F -d {device} -i {port} -x {gid} -s {BYTES} -t {DEPTH} -n {count}");
    let mut command = Command::new(program);
    command
        .args(arguments.split(' '))
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let missing = |cause| Error::other(format!("{program}, from the package perftest: {cause}"));
    let server = (world.rank() == last)
        .then(|| command.spawn())
        .transpose()
        .map_err(missing)?;
    world.barrier()?;

    command.arg(String::from_utf8_lossy(&host).trim());
    let (started, mut rate) = (Instant::now(), None);
    // The client fails until the server listens.
    while world.rank() == 0 && rate.is_none() {
        std::thread::sleep(Duration::from_millis(300));
        let output = command.output().map_err(missing)?;
        let report = String::from_utf8_lossy(&output.stdout);
        let row = report
            .lines()
            .find(|row| row.trim().starts_with(&BYTES.to_string()));
        rate = row.and_then(|row| row.split_whitespace().nth(3)?.parse().ok());
        if rate.is_none() && started.elapsed() > Duration::from_secs(30) {
            let complaint = String::from_utf8_lossy(&output.stderr);
            return Err(Error::other(format!(
                "{program} failed: {report}{complaint}"
            )));
        }
    }
    server
        .map(std::process::Child::wait_with_output)
        .transpose()?;
    world.barrier().map(|()| rate.unwrap_or(0.0))
}

/// Collective. The MiB/s of `count` transfers by rank 0, complete at the target.
fn farspan(
    world: &Team,
    window: &Window<u8>,
    local: &mut [u8],
    is_put: bool,
    count: usize,
) -> Result<f64> {
    let (last, started) = (world.size() - 1, Instant::now());
    let remote = window.at(last, ..)?;
    for _ in (0..count / DEPTH).filter(|_| world.rank() == 0) {
        world.scope(|scope| {
            local.chunks_mut(BYTES).try_for_each(|part| match is_put {
                true => scope.put(remote, part).map(drop),
                false => scope.get(remote, part).map(drop),
            })
        })?;
    }
    world.fence(last)?;
    let rate = (count * BYTES) as f64 / f64::from(1 << 20) / started.elapsed().as_secs_f64();
    world.barrier().map(|()| rate)
}

fn measure(world: &Team) -> Result<()> {
    let window = world.allocate::<u8>(BYTES)?;
    let (mut buffer, mut plain) = (world.buffer(DEPTH * BYTES)?, vec![1; DEPTH * BYTES]);
    let rate = farspan(world, &window, &mut buffer, true, 2 * DEPTH)?;
    let mut count = [((rate * TURN.as_secs_f64()) as usize)
        .next_multiple_of(DEPTH)
        .max(DEPTH)];
    world.broadcast(0, &mut count)?;
    for (name, program) in [("put", "ib_write_bw"), ("get", "ib_read_bw")] {
        let mut rates: [Vec<f64>; 3] = Default::default();
        for _ in 0..ROUNDS {
            rates[0].push(perftest(world, program, count[0])?);
            rates[1].push(farspan(
                world,
                &window,
                &mut buffer,
                name == "put",
                count[0],
            )?);
            rates[2].push(farspan(
                world,
                &window,
                &mut plain,
                name == "put",
                count[0],
            )?);
        }
        let [limit, in_place, staged] = rates.map(|mut rates| {
            rates.sort_by(f64::total_cmp);
            rates[ROUNDS / 2]
        });
        if world.rank() == 0 {
            println!(
                "{name} 1 MiB: {program} {limit:.0} MiB/s; Buffer {in_place:.0} ({:.2}); Vec {staged:.0} ({:.2})",
                in_place / limit,
                staged / limit
            );
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let options = Options::from_env()?.rdma(Rdma::Require);
    options.clone().stats(true).run(check)?;
    options.run(measure)
}
