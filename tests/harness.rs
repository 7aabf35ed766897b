//! Jobs in plain `#[test]` functions, as a user's crate has them.

use std::time::Duration;

use farspan::{Error, Op, Options};

#[test]
fn one_test_runs_jobs_of_several_shapes() {
    for (ranks, per_node, nodes) in [(1, 1, 1), (2, 2, 1), (3, 1, 3), (3, 2, 2)] {
        let options = Options::default().ranks(ranks).ranks_per_node(per_node);
        options.test(|world| {
            assert_eq!(
                (world.size(), world.node_of(ranks - 1)? + 1),
                (ranks, nodes)
            );
            let mut count = [1];
            world.all_reduce_in_place(Op::Sum, &mut count)?;
            assert_eq!(count, [ranks]);
            Ok(())
        });
    }
}

mod failures {
    use super::*;

    #[test]
    #[should_panic(expected = "only the last rank objects")]
    fn a_panic_in_a_later_job_fails_the_test() {
        Options::default().test(|_| Ok(()));
        Options::default().test(|world| {
            assert!(world.rank() == 0, "only the last rank objects");
            Ok(())
        });
    }

    #[test]
    #[should_panic(expected = "no luck")]
    fn an_error_fails_the_test() {
        Options::default().test(|_| Err(Error::other("no luck")));
    }

    #[test]
    #[should_panic(expected = "timed out after 1s")]
    fn a_job_that_never_ends_times_out() {
        Options::default()
            .ranks(1)
            .timeout(Duration::from_secs(1))
            .test(|_| {
                loop {
                    std::thread::park();
                }
            });
    }

    #[test]
    #[should_panic(expected = "not all 2 ranks reached the job")]
    fn ranks_that_run_nothing_do_not_pass() {
        let misnamed = std::thread::Builder::new().name("no_such_test".to_owned());
        let job = misnamed.spawn(|| Options::default().test(|_| Ok(())));
        std::panic::resume_unwind(job.unwrap().join().unwrap_err());
    }
}
