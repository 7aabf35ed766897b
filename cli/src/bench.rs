//! `farspan bench`: rank 0 acts on a rank of its own node and on one of another.

use std::io::{Write, stdout};
use std::time::{Duration, Instant};

use farspan::{Atomic, Error, Layout, Operation, Options, Remote, Result, Team, Window};

use crate::units;

/// Rows, and the doubles in each. Rows lie twice their length apart.
const SHAPES: [(usize, usize); 9] = [
    (1, 1),
    (1, 64),
    (1, 512),
    (1, 8 << 10),
    (1, 128 << 10),
    (1, LARGEST),
    (4096, 1),
    (1024, 8),
    (128, 128),
];
const LARGEST: usize = 1 << 20;
/// The most operations under way in a measurement of bandwidth.
const DEPTH: usize = 64;
const BATCHES: u32 = 5;

pub fn run(time: Duration) -> Result<()> {
    let mut options = Options::from_env()?;
    if !farspan::raw::has_launcher() && std::env::var_os("FARSPAN_RANKS").is_none() {
        options = options.ranks(2);
    }
    let one_node = options.clone().run(|world| {
        let (near, far) = (peer(world, true)?, peer(world, false)?);
        if world.size() == 1 {
            return Err(Error::other(
                "bench needs at least 2 ranks, but the job has 1",
            ));
        }
        if world.rank() == 0 {
            let build = if cfg!(debug_assertions) {
                " This build is not optimized."
            } else {
                ""
            };
            writeln!(
                stdout(),
                "Latency is one blocking call and, for a write, its fence. Bandwidth has up to \
                 {DEPTH} calls under way.{build}"
            )?;
        }
        table(world, near, "on the same node", time)?;
        table(world, far, "on another node", time)?;
        Ok(far.is_none())
    })?;
    if one_node {
        let place = "as if on another node (FARSPAN_RANKS_PER_NODE=1)";
        options
            .ranks_per_node(1)
            .run(|world| table(world, Some(1), place, time))?;
    }
    Ok(())
}

/// The first other rank that is, or is not, on the node of rank 0.
pub fn peer(world: &Team, near: bool) -> Result<Option<usize>> {
    let home = world.node_of(0)?;
    Ok(
        (1..world.size())
            .find(|&rank| world.node_of(rank).is_ok_and(|node| (node == home) == near)),
    )
}

/// What carries requests to the data servers, with the libfabric provider if the job uses one.
pub fn link_name(world: &Team) -> String {
    let (link, provider) = farspan::raw::link(world);
    let provider = provider.map_or(String::new(), |provider| format!(" ({provider})"));
    format!("{link:?}").to_lowercase() + &provider
}

/// Collective.
fn table(world: &Team, peer: Option<usize>, place: &str, time: Duration) -> Result<()> {
    let Some(peer) = peer else {
        return Ok(());
    };
    let window = world.allocate::<f64>(if world.rank() == peer { 2 * LARGEST } else { 0 })?;
    if world.rank() == 0 {
        let link = (world.node_of(peer)? != world.node_of(0)?).then(|| link_name(world));
        let link = link.map_or(String::new(), |link| format!(", over {link}"));
        writeln!(stdout(), "\nRank 0 to rank {peer}, {place}{link}")?;
        line([
            "route",
            "operation",
            "shape",
            "latency (us)",
            "bandwidth (MB/s)",
        ])?;
        let mut bench = Bench {
            world,
            window: &window,
            peer,
            time,
            values: vec![0.0; LARGEST],
        };
        for operation in [Operation::Put, Operation::Get, Operation::Accumulate] {
            SHAPES
                .iter()
                .try_for_each(|&shape| bench.transfer(operation, shape))?;
        }
        bench.counter()?;
    }
    world.barrier()
}

fn line([route, operation, shape, latency, bandwidth]: [&str; 5]) -> Result<()> {
    Ok(writeln!(
        stdout(),
        "{route:8}{operation:12}{shape:14}{latency:>13}{bandwidth:>18}"
    )?)
}

struct Bench<'a> {
    world: &'a Team,
    window: &'a Window<f64>,
    peer: usize,
    time: Duration,
    values: Vec<f64>,
}

impl Bench<'_> {
    fn transfer(&mut self, operation: Operation, (rows, row): (usize, usize)) -> Result<()> {
        let (world, window, peer, time) = (self.world, self.window, self.peer, self.time);
        let len = rows * row;
        let layout = |at| Layout::new(2 * len * at, [rows, row], [2 * row as isize, 1]);
        let layouts = (0..DEPTH.min(LARGEST / len))
            .map(layout)
            .collect::<Result<Vec<_>, _>>()?;
        let remotes = layouts
            .iter()
            .map(|layout| window.at(peer, layout))
            .collect::<Result<Vec<_>>>()?;
        self.verify(remotes[0])?;

        let values = &mut self.values;
        let latency = seconds_for(time, || match operation {
            Operation::Get => world.get(remotes[0], &mut values[..len]),
            Operation::Put => world
                .put(remotes[0], &values[..len])
                .and_then(|()| world.fence(peer)),
            _ => world
                .accumulate(remotes[0], 0.5, &values[..len])
                .and_then(|()| world.fence(peer)),
        })?;
        let volley = seconds_for(time, || {
            let calls = remotes.iter().zip(values.chunks_exact_mut(len));
            world.scope(|scope| {
                calls
                    .into_iter()
                    .try_for_each(|(&remote, values)| match operation {
                        Operation::Get => scope.get(remote, values).map(drop),
                        Operation::Put => scope.put(remote, &*values).map(drop),
                        _ => scope.accumulate(remote, 0.5, &*values).map(drop),
                    })
            })?;
            world.fence(peer)
        })?;

        let row = units::bytes(8.0 * row as f64);
        line([
            &world
                .explain(operation, remotes[0], &values[..len])?
                .route
                .to_string(),
            &format!("{operation:?}").to_lowercase(),
            &if rows == 1 {
                row
            } else {
                format!("{row} x {rows}")
            },
            &format!("{:.3}", latency * 1e6),
            &format!("{:.1}", (8 * len * remotes.len()) as f64 / volley / 1e6),
        ])
    }

    /// A fast route that gives wrong numbers must not get a figure.
    fn verify(&self, remote: Remote<f64>) -> Result<()> {
        let sent: Vec<f64> = (0..remote.len())
            .map(|at| (at + remote.len()) as f64)
            .collect();
        let mut back = vec![0.0; sent.len()];
        self.world.put(remote, &sent)?;
        self.world.accumulate(remote, 2.0, &sent)?;
        self.world.get(remote, &mut back)?;
        match sent
            .iter()
            .zip(&back)
            .position(|(sent, back)| 3.0 * sent != *back)
        {
            None => Ok(()),
            Some(at) => Err(Error::other(format!(
                "element {at} of {remote:?} came back as {}, not {}",
                back[at],
                3.0 * sent[at]
            ))),
        }
    }

    fn counter(&self) -> Result<()> {
        let (world, word) = (self.world, self.window.cast::<u64>().at(self.peer, 0)?);
        let latency = seconds_for(self.time, || {
            world.fetch_atomic(word, Atomic::Add(1)).map(drop)
        })?;
        // Like accumulates, atomics are always done by a CPU.
        let route = world
            .explain(Operation::Accumulate, word, &[0])?
            .route
            .to_string();
        line([
            &route,
            "fetch-add",
            "8 B",
            &format!("{:.3}", latency * 1e6),
            "-",
        ])
    }
}

/// The time of one call: the median of some batches, which together take about `time`.
fn seconds_for(time: Duration, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let (mut calls, mut samples) = (1_u32, Vec::new());
    while samples.len() < BATCHES as usize {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        match start.elapsed() {
            short if samples.is_empty() && short < time / (2 * BATCHES) => {
                calls = calls.saturating_mul(2)
            }
            long => samples.push(long.as_secs_f64() / f64::from(calls)),
        }
    }
    samples.sort_by(f64::total_cmp);
    Ok(samples[samples.len() / 2])
}
