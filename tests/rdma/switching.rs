//! Order across the two routes. The server is slow here, and the direct puts are long.

use farspan::{Compare, Result, Team};

/// The longest blocking put that returns before it has arrived.
const LEN: usize = 1 << 15;

pub fn direct_operations_wait_for_the_server(world: &Team) -> Result<()> {
    let (window, last) = (world.allocate::<u64>(2)?, world.size() - 1);
    // A single word takes the direct route only on some devices.
    let (word, pair, mut got) = (window.at(last, 0)?, window.at(last, ..)?, [0; 2]);
    for round in (0..3).filter(|_| world.rank() == 0) {
        let before = world.stats();
        world.accumulate(word, 1, &[5])?;
        world.get(pair, &mut got)?;
        assert_eq!(got, [round + 5, round], "a get overtook");
        world.scope(|scope| scope.accumulate(word, 1, &[100]).map(drop))?;
        world.put(pair, &[round + 1; 2])?;
        assert_eq!(world.fetch_add(word, 0)?, round + 1, "a put overtook");
        assert_eq!(world.stats().rdma - before.rdma, 2);
    }
    world.barrier()
}

pub fn the_server_waits_for_direct_puts(world: &Team) -> Result<()> {
    let (window, last) = (world.allocate::<u64>(LEN)?, world.size() - 1);
    let (tail, mut seen): (Vec<usize>, _) = ((1..=16).map(|at| LEN - 2 * at).collect(), [0; 16]);
    for round in (1..=4).filter(|_| world.rank() == 0) {
        let (values, before) = (vec![round; LEN], world.stats());
        world.put(window.at(last, ..)?, &values)?;
        world.get(window.at(last, &tail)?, &mut seen)?;
        assert_eq!(seen, [round; 16], "the server overtook");
        let after = world.stats();
        assert_eq!(
            (after.rdma - before.rdma, after.server - before.server),
            (1, 1)
        );
        // An emulated adapter is often too quick for the race, but the round trip always shows.
        // libfabric needs none, since its writes complete only when they are visible.
        let is_verbs = farspan::raw::rdma_port(world).is_some();
        // A connection that retires proves its writes without a fence.
        if crate::support::counts_messages() {
            assert_eq!(after.fences - before.fences, u64::from(is_verbs));
        }
    }
    world.barrier()
}

/// The others hear of the fence on another context, which is ordered after nothing.
pub fn a_third_rank_sees_fenced_puts(world: &Team) -> Result<()> {
    let (window, last) = (world.allocate::<u64>(1 + LEN)?, world.size() - 1);
    let teller = world.new_context();
    for round in 1..=3 {
        if world.rank() == 0 {
            world.put(window.at(last, 1..)?, &vec![round; LEN])?;
            world.fence(last)?;
            for rank in 1..world.size() {
                teller.put_value(window.at(rank, 0)?, round)?;
            }
        } else {
            world.wait_until(&window, 0, Compare::Eq, round)?;
            assert_eq!(world.get_value(window.at(last, LEN)?)?, round);
        }
        world.barrier()?;
    }
    Ok(())
}
