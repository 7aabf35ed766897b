//! The [conformance suite](conformance/mod.rs) on each route's transport and on the
//! [hostile one](hostile/mod.rs), jobs whose hostile transport is cut, and a job without TCP.

#[path = "../support/mod.rs"]
mod support;

use farspan::{Compare, Link, Result, Team};
use support::{Job, Suite};

const HOSTILE: &str = "FARSPAN_TEST_HOSTILE";
const RANKS: usize = 3;

fn conforms() {
    let setting = |name| std::env::var(name).unwrap_or_default();
    let (link, has_direct) = match (&*setting("FARSPAN_LINK"), &*setting("FARSPAN_RDMA")) {
        ("mpi", _) => (Some(Link::Mpi), Some(false)),
        ("fabric", rdma) => (Some(Link::Fabric), Some(rdma != "off")),
        ("tcp", "require") => (Some(Link::Tcp), Some(true)),
        (_, "require") => (Some(Link::Verbs), Some(true)),
        (_, "off") => (Some(Link::Tcp), Some(false)),
        _ if !setting(HOSTILE).is_empty() => (Some(Link::Tcp), Some(true)),
        // The hardware decides.
        _ => (None, None),
    };
    farspan::conformance(RANKS, link, has_direct).expect("the suite runs");
}

/// Rank 0 writes and waits until it is stopped, and the others wait for a word that never changes.
fn write_for_ever(write: fn(&Team, &farspan::Window<u64>) -> Result<()>) {
    let main = |world: &Team| {
        support::assert_world(world);
        let window = world.allocate::<u64>(1000)?;
        if world.rank() == 0 {
            (0..100_000).try_for_each(|_| write(world, &window))?;
            panic!("the cut went unnoticed");
        }
        world.wait_until(&window, 0, Compare::Eq, 1).map(drop)
    };
    farspan::run(main).expect("the job starts");
}

fn ends_with_a_message(job: Job) {
    let phrase = "the connection to node 1 (rank 1) failed: the hostile transport was cut";
    job.run().assert_failed(&[phrase]);
}

/// The hosts share no interface that the settings allow, which the MPI link does not need.
fn without_tcp() -> Suite {
    let ring: support::Case = |world| {
        let (word, next) = (world.allocate::<u64>(1)?, (world.rank() + 1) % RANKS);
        world.put_value(word.at(next, 0)?, 7)?;
        world.wait_until(&word, 0, Compare::Eq, 7).map(drop)
    };
    Suite::cases("without_tcp", &[RANKS], vec![("ring", ring)].leak())
        .with("FARSPAN_LINK", "mpi")
        .with("FARSPAN_RDMA", "off")
        .with("FARSPAN_INTERFACE", "none0")
        .only_on(if is_under_mpi() { &["hosts"] } else { &[] })
        .judged_by(|job| {
            let outcome = job.run();
            outcome.assert_passed();
            let warnings = outcome.stderr.matches("may go unnoticed").count();
            assert_eq!(warnings, 2, "one for each host: {outcome}");
        })
}

fn is_under_mpi() -> bool {
    std::env::var_os("FARSPAN_TEST_LAUNCHER").is_some()
}

fn is_verbs_wanted() -> bool {
    (support::routes().iter()).any(|route| route.name.starts_with("rdma"))
}

fn main() -> std::process::ExitCode {
    let suite =
        |name, program| Suite::program(name, &[RANKS], program).with("FARSPAN_RANKS_PER_NODE", "1");
    let hostile = |name, program, words| {
        let suite = suite(name, program).with(HOSTILE, words);
        suite.only_on(&["hostile"])
    };
    let accumulate = || write_for_ever(|it, to| it.accumulate(to.at(1, 1..)?, 1, &[1; 999]));
    let put = || write_for_ever(|it, to| it.put(to.at(1, 1..)?, &[1; 999]));
    let strict = "seed=2,in-order,read-after-write,visible,register,sleep,duplex";
    support::main([
        suite("conformance", conforms),
        suite("conformance_bounded", conforms)
            .with("FARSPAN_CONNECTIONS", "2")
            .only_on(if is_verbs_wanted() {
                &["rdma", "rdma-mixed", "rdma-tcp"]
            } else {
                &["tcp"]
            }),
        without_tcp(),
        hostile("conformance_unordered", conforms, "seed=1"),
        hostile("conformance_ordered", conforms, strict),
        hostile("cut_messages", accumulate, "seed=3,cut-messages=200")
            .judged_by(ends_with_a_message),
        hostile("cut_direct", put, "seed=4,sleep,cut-direct=200").judged_by(ends_with_a_message),
    ])
}
