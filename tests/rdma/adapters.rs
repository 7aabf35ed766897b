//! Jobs on the adapters that `shim.c` poses as. Ranks 0 and 1 share a node.

use std::ffi::CStr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use farspan::{Rdma, Result, Route, Team, raw};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::direct::pattern;
use crate::faults::{assert_refused, exchange, options, route};
use crate::support::Job;

/// The element `index` of one of the shim's counters.
fn counter(name: &CStr, index: usize) -> usize {
    // SAFETY: a C string.
    let counters = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    assert!(!counters.is_null(), "the shim is loaded");
    // SAFETY: the shim defines an `atomic_size_t` for each index that the tests use.
    unsafe { &*counters.cast::<AtomicUsize>().add(index) }.load(SeqCst)
}

fn port(world: &Team) -> String {
    let (device, port, _) = raw::rdma_port(world).expect("a port");
    format!("{device}:{port}")
}

/// Rank 2 writes to both ranks of the other node, whose parts are on different ports.
fn use_two_rails(world: &Team) -> Result<()> {
    const LEN: usize = 1 << 18;
    assert_eq!(port(world), ["shim2:2", "shim1:1", "shim2:2"][world.rank()]);
    let exposed = || [0, 1, 2].map(|device| counter(c"farspan_shim_exposed_bytes", device));
    let before = exposed();
    world.barrier()?;
    let mut window = world.allocate::<u64>([LEN, 2 * LEN, 0][world.rank()])?;
    if world.rank() == 0 {
        assert_eq!(exposed(), [0, before[1] + 16 * LEN, before[2] + 8 * LEN]);
    }
    let values = pattern(1, 300);
    if world.rank() == 2 {
        for (at, &value) in values.iter().enumerate() {
            (0..2).try_for_each(|rank| world.put_value(window.at(rank, at)?, value))?;
        }
        world.fence_all()?;
        assert_eq!(counter(c"farspan_shim_unread_writes", 0), 0);
    }
    world.with_local(&mut window, |own| {
        assert!(own.is_empty() || own.starts_with(&values));
    })
}

pub fn ranks_take_the_nearest_fast_port() {
    let in_turn = |world: &Team| {
        assert_eq!(port(world), ["shim1:1", "shim2:2", "shim1:1"][world.rank()]);
        assert_eq!(
            exchange(world, 1000, 1)?,
            Route::Rdma,
            "a word on an adapter"
        );
        Ok(world.rank())
    };
    let rank = options(Rdma::Require).run(in_turn).unwrap();
    let mut cores = CpuSet::new();
    cores.set(1 - rank % 2);
    sched_setaffinity(None, &cores).expect("two cores");
    options(Rdma::Require).run(use_two_rails).unwrap();

    let absent = route(options(Rdma::Require).rdma_pkey(0x56), 2);
    let table = "0x56 (FARSPAN_RDMA_PKEY), only in 0xffff, 0x12, 0x8012, 0x8034";
    assert_refused(absent, &[table]);
}

pub fn separate_subnets_leave_one_port() {
    let one_port = |world: &Team| {
        assert_eq!(port(world), "shim1:1");
        assert_eq!(
            exchange(world, 1000, 1)?,
            Route::Server,
            "a word on Soft-RoCE"
        );
        exchange(world, 1000, 2)
    };
    assert_eq!(options(Rdma::Require).run(one_port).unwrap(), Route::Rdma);
}

pub fn judge_one_port(job: Job) {
    let outcome = job.run();
    outcome.assert_passed();
    let warnings = outcome.stderr.matches("using one RDMA port on each node");
    assert_eq!(warnings.count(), 1, "{outcome}");
}
