//! Puts and gets over libfabric, beside plain C loops on the same provider, on this host.
//!
//! `tests/fabric/with debian 'tcp;ofi_rxm' cargo bench --features fabric --bench fabric`

use std::process::{Command, Stdio};
use std::time::Instant;

use farspan::{Link, Options, Rdma, Result, Team};

const LONG: usize = 1 << 20;
/// Long transfers in flight.
const DEPTH: usize = 8;
const BATCHES: usize = 7;
const ROUNDS: usize = 9;
const CASES: [&str; 4] = ["put 8 B", "get 8 B", "put 1 MiB", "get 1 MiB"];

/// Prints the seconds a transfer for each of `CASES`. Rank 1 waits in a barrier meanwhile.
fn measure(world: &Team) -> Result<()> {
    let window = world.allocate::<u8>(LONG)?;
    if world.rank() == 1 {
        return world.barrier();
    }
    let mut local = world.buffer::<u8>(DEPTH * LONG)?;
    local.fill(1);
    for (bytes, count, calls) in [(8, 1, 2000), (LONG, DEPTH, 16)] {
        let remote = window.at(1, ..bytes)?;
        for writes in [true, false] {
            let mut transfer = || {
                world.scope(|scope| {
                    let mut parts = local.chunks_mut(bytes).take(count);
                    parts.try_for_each(|part| match writes {
                        true => scope.put(remote, &*part).map(drop),
                        false => scope.get(remote, part).map(drop),
                    })
                })?;
                world.fence(1)
            };
            let mut best = f64::MAX;
            for _ in 0..BATCHES {
                let start = Instant::now();
                (0..calls).try_for_each(|_| transfer())?;
                best = best.min(start.elapsed().as_secs_f64() / (calls * count) as f64);
            }
            println!("{best}");
        }
    }
    assert!(local.iter().all(|&byte| byte == 1));
    world.barrier()
}

/// Runs a command, and lowers each of `best` to the number that it prints.
fn keep_best(command: &mut Command, best: &mut [f64]) {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?} failed");
    for (best, line) in best
        .iter_mut()
        .zip(String::from_utf8_lossy(&output.stdout).lines())
    {
        *best = best.min(line.parse().expect("a number"));
    }
}

fn main() -> Result<()> {
    if std::env::args().any(|word| word == "job") {
        let options = Options::from_env()?.ranks(2).ranks_per_node(1);
        return options.link(Link::Fabric).rdma(Rdma::Require).run(measure);
    }
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/fabric/plain.c");
    let plain = concat!(env!("CARGO_TARGET_TMPDIR"), "/plain-fabric");
    keep_best(
        Command::new("cc").args(["-O2", "-pthread", source, "-lfabric", "-o", plain]),
        &mut [],
    );
    let [mut ours, mut spinning, mut waitable] = [[f64::INFINITY; 4]; 3];
    for _ in 0..ROUNDS {
        keep_best(&mut Command::new(plain), &mut spinning);
        keep_best(Command::new(std::env::current_exe()?).arg("job"), &mut ours);
        keep_best(Command::new(plain).arg("waitable"), &mut waitable);
    }
    println!(
        "| Case | farspan, µs | / plain C | / C that can sleep, and sends words as messages |\n|---|--:|--:|--:|"
    );
    for (at, case) in CASES.iter().enumerate() {
        let [to_spinning, to_waitable] = [spinning, waitable].map(|theirs| ours[at] / theirs[at]);
        let ours = 1e6 * ours[at];
        println!("| {case} | {ours:.1} | {to_spinning:.2} | {to_waitable:.2} |");
    }
    Ok(())
}
