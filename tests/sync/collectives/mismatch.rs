//! Ranks in different collectives get an error that names both calls, which here ends the job.

use crate::support::{Case, Job, Suite};
use farspan::{Op, Result, Team};

const VARIABLE: &str = "FARSPAN_TEST_MISMATCH";

/// A name, what most ranks call, and what one calls; each with how the message shows it.
type Mismatch = (&'static str, [(Case, &'static str); 2]);

#[rustfmt::skip]
const MISMATCHES: &[Mismatch] = &[
    ("mismatched_kind", [
        (|team| team.barrier(), "barrier"),
        (|team| team.all_reduce_in_place(Op::Sum, &mut [1.0]), "all_reduce(sum, 1 x f64)"),
    ]),
    ("mismatched_length", [
        (|team| team.all_reduce_in_place(Op::Sum, &mut [1u8]), "all_reduce(sum, 1 x u8)"),
        (|team| team.all_reduce_in_place(Op::Sum, &mut vec![1u8; 600_000]), "600000 x u8"),
    ]),
    ("mismatched_zero_length", [
        (|team| team.broadcast(0, &mut [1; 3]), "broadcast(3 x i32, root 0)"),
        (|team| team.broadcast(0, &mut [1; 0]), "broadcast(0 x i32, root 0)"),
    ]),
    ("mismatched_type", [
        (|team| team.collect(&[1u64]).map(drop), "collect(u64)"),
        (|team| team.collect(&[1f64]).map(drop), "collect(f64)"),
    ]),
    ("mismatched_struct", [
        (|team| team.broadcast(0, &mut [[0u8; 3]]), "broadcast(1 x a type of 3 bytes, root 0)"),
        (|team| team.broadcast(0, &mut [[0u8; 5]]), "broadcast(1 x a type of 5 bytes, root 0)"),
    ]),
    ("mismatched_op", [
        (|team| team.reduce_in_place(0, Op::Min, &mut [1]), "reduce(min, 1 x i32, root 0)"),
        (|team| team.reduce_in_place(0, Op::Max, &mut [1]), "reduce(max, 1 x i32, root 0)"),
    ]),
    ("mismatched_root", [
        (|team| team.broadcast(1, &mut vec![1; 100_000]), "broadcast(100000 x i32, root 1)"),
        (|team| team.broadcast(0, &mut vec![1; 100_000]), "broadcast(100000 x i32, root 0)"),
    ]),
    ("mismatched_methods", [
        (|team| team.all_to_all(&vec![1; 120_000], &mut vec![1; 120_000]), "all_to_all(120000 x"),
        (|team| team.prefix_sum(&mut [1]), "prefix_sum(1 x i32)"),
    ]),
    ("mismatched_allocation", [
        (|team| team.allocate::<u8>(1).map(drop), "allocate"),
        (|team| team.sync(), "sync"),
    ]),
    ("mismatched_constructor", [
        (|team| team.node_team().map(drop), "node_team"),
        (|team| team.across_nodes().map(drop), "across_nodes"),
    ]),
    ("mismatched_width", [
        (|team| team.split_2d(1).map(drop), "width 1"),
        (|team| team.split_2d(2).map(drop), "width 2"),
    ]),
    ("mismatched_end", [
        (|team| team.barrier(), "barrier"),
        (|_| Ok(()), "the end of the job"),
    ]),
];

fn calls(name: &std::ffi::OsStr) -> [(Case, &'static str); 2] {
    MISMATCHES
        .iter()
        .find(|mismatch| mismatch.0 == name)
        .unwrap()
        .1
}

/// With five ranks in pairs, the odd one out is not its node's leader.
fn differ(world: &Team) -> Result<()> {
    let is_odd = world.rank() == world.size() - 2;
    let (call, shown) = calls(&std::env::var_os(VARIABLE).unwrap())[usize::from(is_odd)];
    call(world)?;
    assert_eq!(shown, "the end of the job", "a mismatched call returned");
    Ok(())
}

fn judge(job: Job) {
    let (_, name) = job
        .command
        .get_envs()
        .find(|(key, _)| *key == VARIABLE)
        .unwrap();
    let [(_, usual), (_, odd)] = calls(name.unwrap());
    let outcome = job.run();
    outcome.assert_failed(&["collective mismatch"]);
    let names_both = |line: &str| line.contains(usual) && line.contains(odd);
    assert!(outcome.stderr.lines().any(names_both), "{outcome}");
    assert!(
        !outcome.stderr.contains("a mismatched call returned"),
        "{outcome}"
    );
}

/// The last rank never comes.
fn abandon(world: &Team) -> Result<()> {
    while world.rank() == world.size() - 1 {
        std::thread::park();
    }
    world.all_reduce_in_place(Op::Sum, &mut [1.0, 2.0])
}

pub fn suites() -> impl Iterator<Item = Suite> {
    let mismatches = MISMATCHES.iter().map(|(name, _)| {
        Suite::cases(name, &[2, 5], crate::cases![differ])
            .with(VARIABLE, name)
            .judged_by(judge)
    });
    let absent = Suite::cases("absent_rank", &[2], crate::cases![abandon])
        .with("FARSPAN_TIMEOUT", "1")
        .judged_by(|job| {
            job.run()
                .assert_failed(&["waiting for rank 1", "to enter all_reduce(sum, 2 x f64)"]);
        });
    mismatches.chain([absent])
}
