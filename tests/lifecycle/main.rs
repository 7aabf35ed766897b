//! Starting and ending jobs, and what a job costs.

mod footprint;
#[path = "../support/mod.rs"]
mod support;
mod windows;

use std::time::Duration;

use farspan::{Compare, Error, Options};
use support::{Suite, assert_world};

/// The transfers take twice the time-out, which counts only the time without progress.
fn a_moving_transfer_outlasts_the_timeout() {
    let pause = Duration::from_millis(100);
    let job = settings().server_delay(pause).timeout(20 * pause);
    job.run(|world| {
        assert_world(world);
        let (window, done) = (world.allocate::<u8>(1 << 18)?, world.allocate::<u64>(1)?);
        if world.rank() == 0 {
            let puts = world.start(vec![1; 1 << 18], |scope, data| {
                let data = &**data;
                (0..40).try_for_each(|_| scope.put(window.at(1, ..)?, data).map(drop))
            })?;
            farspan::Handle::wait_any(&mut vec![puts])?;
            world.fetch_add(done.at(1, 0)?, 1)?;
        }
        while world.rank() == 1 && world.fetch_add(done.at(1, 0)?, 0)? == 0 {
            std::thread::sleep(pause);
        }
        world.barrier()?;
        assert_eq!(world.get_value(window.at(1, 7)?)?, 1);
        Ok(())
    })
    .unwrap();
}

/// A later `run` rejoins the same processes, and what outlives a job refuses to work.
fn runs_repeat() {
    let (mut window, world, processes, handle) = farspan::run(|world| {
        assert_world(world);
        let (window, processes) = (
            world.allocate::<u8>(8)?,
            world.collect(&[std::process::id()])?,
        );
        let handle = world.start_get(window.at(world.size() - 1, ..)?, vec![1; 8])?;
        Ok((window, world.clone(), processes, handle))
    })
    .unwrap();
    // The job's end has completed the get.
    assert!(handle.test().unwrap());
    assert_eq!(handle.wait().unwrap(), [0; 8]);
    let last = window.at(world.size() - 1, 0).unwrap();
    assert!(matches!(world.put_value(last, 1), Err(Error::Ended)));
    assert!(matches!(world.barrier(), Err(Error::Ended)));
    let lent = world.with_local(&mut window, |_| ());
    assert!(matches!(lent, Err(Error::Ended)));
    let again = farspan::run(|next| {
        for rank in 0..next.size() {
            let old = window.at(rank, 0)?;
            let outcomes = [
                next.put_value(old, 1),
                next.get_value(old).map(drop),
                next.accumulate(old, 1, &[1]),
                next.scope(|scope| scope.put(old, &[1]).map(drop)),
                next.fetch_add(window.cast::<u64>().at(rank, 0)?, 1)
                    .map(drop),
                next.fence_on(&window, rank),
                next.wait_until(&window, 0, Compare::Eq, 1).map(drop),
            ];
            for outcome in outcomes {
                assert!(outcome.unwrap_err().to_string().contains("another job"));
            }
        }
        next.collect(&[std::process::id()])
    })
    .unwrap();
    assert_eq!(again, processes);
}

fn the_end_of_the_job_ends_a_wait() {
    let waiting = farspan::run(|world| {
        assert_world(world);
        let (window, world) = (world.allocate::<u8>(1)?, world.clone());
        let waiting = std::thread::spawn(move || world.wait_until(&window, 0, Compare::Eq, 1));
        std::thread::sleep(Duration::from_millis(20));
        Ok(waiting)
    });
    let outcome = waiting.unwrap().join().unwrap();
    assert!(matches!(outcome, Err(Error::Ended)), "{outcome:?}");
}

/// Rank 1 does `fault` while the others wait for it.
fn with_fault(options: Options, fault: fn() -> farspan::Result<()>) {
    let main = |world: &farspan::Team| {
        assert_world(world);
        if world.rank() == 1 {
            fault()
        } else {
            world.barrier()
        }
    };
    options.run(main).unwrap();
}

fn settings() -> Options {
    Options::from_env().unwrap()
}

fn main() -> std::process::ExitCode {
    let suites = [
        Suite::program("runs_repeat", &[1, 3], runs_repeat),
        Suite::program("wait_at_the_end", &[3], the_end_of_the_job_ends_a_wait),
        Suite::program("panic", &[3], || {
            with_fault(settings(), || panic!("oh dear"))
        })
        .judged_by(|job| {
            job.run()
                .assert_failed(&["oh dear", "farspan: rank 1: panicked"])
        }),
        Suite::program("error", &[3], || {
            with_fault(settings(), || Err(Error::other("no luck")))
        })
        .judged_by(|job| job.run().assert_failed(&["farspan: rank 1: no luck"])),
        Suite::program("own_error", &[3], || {
            let main = |world: &farspan::Team| -> Result<(), Box<dyn std::error::Error>> {
                assert_world(world);
                let _: u8 = if world.rank() == 1 { "x" } else { "1" }.parse()?;
                Ok(world.barrier()?)
            };
            farspan::try_run(main).unwrap();
        })
        .judged_by(|job| job.run().assert_failed(&["farspan: rank 1: ParseIntError"])),
        Suite::program("timeout", &[3], || {
            with_fault(settings().timeout(Duration::from_millis(500)), || {
                std::thread::sleep(Duration::from_secs(100));
                Ok(())
            });
        })
        .judged_by(|job| job.run().assert_failed(&["FARSPAN_TIMEOUT", "barrier"])),
        Suite::program(
            "slow_transfer",
            &[2],
            a_moving_transfer_outlasts_the_timeout,
        )
        .only_on(&["tcp"]),
        Suite::cases(
            "footprint",
            &[3],
            cases![
                footprint::the_same_node_path_allocates_nothing,
                footprint::an_idle_job_is_cheap
            ],
        )
        .with("FARSPAN_STATS", "0"),
        Suite::cases(
            "windows",
            &[3, 7],
            cases![
                windows::the_last_holder_may_be_anywhere,
                windows::teams_drop_in_any_order,
                windows::threads_allocate_side_by_side,
            ],
        )
        .with("FARSPAN_SERVERS", "2"),
        Suite::program(
            "failed_allocation",
            &[3],
            windows::a_failed_allocation_leaves_nothing,
        ),
        Suite::cases(
            "large_job",
            &[32],
            cases![
                windows::memory_does_not_grow_with_the_team,
                windows::messages_grow_with_the_logarithm,
            ],
        )
        .with("FARSPAN_STATS", "1")
        .only_on(&["tcp"]),
        Suite::cases(
            "fences",
            &[2],
            cases![windows::a_barrier_on_a_window_fences_only_operations],
        )
        .with("FARSPAN_STATS", "1")
        .only_on(&["tcp"]),
        Suite::cases("stats", &[2], cases![footprint::one_put_each])
            .with("FARSPAN_STATS", "1")
            .judged_by(|job| {
                let outcome = job.run();
                outcome.assert_passed();
                assert!(
                    outcome
                        .stderr
                        .contains("farspan stats: rank=1 shm=1 rdma=0 server=0"),
                    "{outcome}"
                );
            }),
    ];
    #[cfg(feature = "mpi")]
    let suites = suites.into_iter().chain(communicators::suites());
    support::main(suites)
}

#[cfg(feature = "mpi")]
mod communicators;
