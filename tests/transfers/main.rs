//! Put, get and accumulate on every route.

#[path = "../support/mod.rs"]
mod support;

use farspan::{Blocks, Layout, Result, Signal, Team};
use support::Suite;

fn ring(world: &Team) -> Result<()> {
    let mut window = world.allocate::<f64>(1 << 20)?;
    let flags = world.allocate::<u64>(1)?;
    let peer = (world.rank() + 1) % world.size();
    let values: Vec<f64> = (0..1 << 20).map(f64::from).collect();
    world.put(window.at(peer, ..)?, &values)?;
    let tile = Layout::new(0, [1000, 100], [1024, 1])?;
    world.accumulate(window.at(peer, &tile)?, 2.0, &values[..100_000])?;
    let mut back = vec![0.0; 100_000];
    world.get(window.at(peer, &tile)?, &mut back)?;
    for (at, value) in back.iter().enumerate() {
        assert_eq!(*value, (at / 100 * 1024 + at % 100 + 2 * at) as f64);
    }
    let starts: Vec<usize> = (0..10_000).map(|at| at * 100).collect();
    world.put_signal(
        window.at(peer, Blocks::new(&starts, 10))?,
        &values[..100_000],
        flags.at(peer, 0)?,
        Signal::Add(1),
    )?;
    world.wait_until(&flags, 0, farspan::Compare::Eq, 1)?;
    world.get(window.at(peer, Blocks::new(&starts, 10))?, &mut back)?;
    assert_eq!(back, values[..100_000]);
    world.with_local(&mut window, |own| assert_eq!(own[101], 11.0))?;
    let mutexes = world.mutexes(1)?;
    for _ in 0..100 {
        let _guard = world.lock(&mutexes, 0, 0)?;
        let count = world.get_value(flags.at(0, 0)?)?;
        world.put_value(flags.at(0, 0)?, count + 1)?;
    }
    world.node_team()?.barrier()?;
    world.barrier()?;
    assert_eq!(
        world.fetch_add(flags.at(0, 0)?, 0)?,
        1 + 100 * world.size() as u64
    );
    Ok(())
}

fn main() -> std::process::ExitCode {
    support::main([Suite::cases("transfers", &[1, 2, 3, 5], cases![ring])])
}
