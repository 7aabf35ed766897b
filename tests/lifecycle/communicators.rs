//! Jobs inside a program that owns MPI.

use farspan::Options;
use farspan::mpi::topology::Color;
use farspan::mpi::traits::{Communicator, Destination, Source};
use farspan::mpi::{self, Threading};

use crate::support::{self, Suite};

/// Only an MPI launcher can start this.
pub fn suites() -> Vec<Suite> {
    let suites = [
        Suite::program("communicators", &[3], program),
        Suite::program("finalized_early", &[3], finalized_early)
            .only_on(&["mpi-link"])
            .judged_by(|job| job.run().assert_failed(&["MPI was finalized while a job"])),
    ];
    let has_launcher = std::env::var_os("FARSPAN_TEST_LAUNCHER").is_some();
    suites.into_iter().filter(|_| has_launcher).collect()
}

fn finalized_early() {
    let (universe, _) = mpi::initialize_with_threading(Threading::Multiple).unwrap();
    farspan::run(|world| {
        support::assert_world(world);
        drop(universe);
        world.barrier()
    })
    .unwrap();
}

fn program() {
    let threading = if support::route_name() == "mpi-link" {
        Threading::Multiple
    } else {
        Threading::Single
    };
    let (universe, _) = mpi::initialize_with_threading(threading).unwrap();
    let (everyone, options) = (universe.world(), Options::from_env().unwrap());
    let half = everyone
        .split_by_color(Color::with_value(everyone.rank() % 2))
        .unwrap();
    for _ in 0..2 {
        let count = options.clone().run_on(&half, |team| {
            assert_eq!(
                (team.rank(), team.size()),
                (half.rank() as usize, half.size() as usize)
            );
            let counter = team.allocate::<i32>(1)?;
            team.fetch_add(counter.at(0, 0)?, 1)?;
            team.barrier()?;
            team.get_value(counter.at(0, 0)?)
        });
        assert_eq!(count.unwrap(), half.size());
    }

    if threading == Threading::Single {
        let elsewhere = std::thread::spawn(|| farspan::run(|world| world.barrier()));
        let refusal = elsewhere.join().unwrap().unwrap_err().to_string();
        assert!(
            refusal.contains("only the thread that initialized MPI"),
            "{refusal}"
        );
    }

    // Rank 2 reaches the barrier only if rank 0 keeps its long send moving while it waits there.
    let message = vec![7_u8; 4 << 20];
    let mixed = options.run_on(&everyone, |world| {
        support::assert_world(world);
        mpi::request::scope(|scope| {
            let send = (world.rank() == 0).then(|| {
                everyone
                    .process_at_rank(2)
                    .immediate_send(scope, &message[..])
            });
            assert!(
                world.rank() != 2 || everyone.process_at_rank(0).receive_vec::<u8>().0 == message
            );
            let met = world.barrier();
            send.map(|send| send.wait());
            met
        })
    });
    mixed.unwrap();
}
