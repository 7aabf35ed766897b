//! What a program gets from the environment that it is started in, without an MPI launcher.

mod support;

use std::process::{Command, ExitCode};

use libtest_mimic::{Arguments, Trial};
use support::{Job, Outcome};

const PROGRAM: &str = "FARSPAN_TEST_PROGRAM";

fn program(name: &str) -> farspan::Result<()> {
    println!("before: {:?}", std::env::args().skip(1).collect::<Vec<_>>());
    let rank = farspan::run(|world| {
        println!("rank {} of {}", world.rank(), world.size());
        match name {
            "spawns" if world.rank() == 0 => {
                let child = Command::new(std::env::current_exe()?)
                    .env(PROGRAM, "plain")
                    .env("FARSPAN_RANKS", "3")
                    .status()?;
                assert!(child.success());
            }
            "nests" => println!("{}", farspan::run(|_| Ok(())).unwrap_err()),
            "fans_out" => {
                let window = world.allocate::<u64>(1)?;
                (0..world.size())
                    .try_for_each(|rank| world.accumulate(window.at(rank, 0)?, 1, &[1]))?;
                world.barrier()?;
                assert_eq!(world.get_value(window.at(0, 0)?)?, 5);
            }
            "is_huge" => {
                const LEN: usize = (4 << 30) + 5;
                let window = world.allocate::<u8>(if world.rank() == 1 { LEN } else { 0 })?;
                let ends = farspan::Layout::new(4, [2], [1 << 32])?;
                world.accumulate(window.at(1, &ends)?, 1, &[1, 2])?;
                world.barrier()?;
                assert_eq!(
                    (
                        world.get_value(window.at(1, 4)?)?,
                        world.get_value(window.at(1, LEN - 1)?)?
                    ),
                    (2, 4)
                );
            }
            _ => {}
        }
        Ok(world.rank())
    })?;
    if name == "fails_late" && rank == 1 {
        std::process::exit(7);
    }
    Ok(())
}

fn run(name: &str, settings: &[(&str, &str)]) -> Outcome {
    let mut job = Job::of(std::env::current_exe().unwrap(), 2, support::ROUTES[0]);
    job.command
        .env(PROGRAM, name)
        .envs(settings.iter().copied())
        .args(["a b", "-c"]);
    job.run()
}

fn passes(name: &str, settings: &[(&str, &str)], phrase: &str, times: usize) {
    let outcome = run(name, settings);
    assert!(
        outcome.status.success() && outcome.stdout.matches(phrase).count() == times,
        "{outcome}"
    );
}

const CASES: &[(&str, fn())] = &[
    ("ranks_and_supervisor_get_the_arguments", || {
        passes("plain", &[], r#"before: ["a b", "-c"]"#, 3)
    }),
    ("one_rank_needs_no_supervisor", || {
        passes("plain", &[("FARSPAN_RANKS", "1")], "before", 1)
    }),
    ("a_ranks_child_starts_its_own_job", || {
        passes("spawns", &[], " of 3", 3)
    }),
    ("jobs_do_not_nest", || {
        passes("nests", &[], "already in a job", 2)
    }),
    ("nodes_may_have_several_servers", || {
        let settings = [
            ("FARSPAN_RANKS", "5"),
            ("FARSPAN_RANKS_PER_NODE", "2"),
            ("FARSPAN_SERVERS", "2"),
        ];
        passes("fans_out", &settings, " of 5", 5);
    }),
    ("windows_may_exceed_4_gib", || {
        passes("is_huge", &[("FARSPAN_RANKS_PER_NODE", "1")], " of 2", 2)
    }),
    ("a_status_after_the_job_counts", || {
        assert_eq!(run("fails_late", &[]).status.code(), Some(7))
    }),
    ("bad_settings_list_the_good_values", || {
        for (name, value, advice) in [
            ("FARSPAN_LINK", "udp", "auto, tcp, verbs, mpi"),
            ("FARSPAN_RDMA", "yes", "auto, off, require"),
            ("FARSPAN_RANKS", "0", "from 1"),
            ("FARSPAN_RANKS", "1000000", "from 1 to 4096"),
            ("FARSPAN_TIMEOUT", "-1", "seconds"),
        ] {
            run("plain", &[(name, value)]).assert_failed(&[name, value, advice]);
        }
        run("plain", &[("FARSPAN_LINK", "mpi")]).assert_failed(&["FARSPAN_LINK=mpi needs"]);
    }),
    #[cfg(not(feature = "mpi"))]
    ("mpirun_without_the_feature_says_how_to_build", || {
        for variable in ["OMPI_COMM_WORLD_SIZE", "PMI_RANK", "SLURM_STEP_NUM_TASKS"] {
            run("plain", &[(variable, "2")]).assert_failed(&[variable, "--features mpi"]);
        }
    }),
];

fn main() -> ExitCode {
    if let Ok(name) = std::env::var(PROGRAM) {
        return program(&name)
            .inspect_err(|error| eprintln!("{error}"))
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let trial = |&(name, case): &(&str, fn())| {
        Trial::test(name, move || {
            case();
            Ok(())
        })
    };
    libtest_mimic::run(&Arguments::from_args(), CASES.iter().map(trial).collect()).exit_code()
}
