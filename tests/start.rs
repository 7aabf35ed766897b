//! What a program gets from the environment that it is started in, without an MPI launcher.

mod support;

use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use farspan::raw::Boot;
use libtest_mimic::{Arguments, Trial};
use support::{Job, Outcome};

const PROGRAM: &str = "FARSPAN_TEST_PROGRAM";

/// A bootstrap of the caller's own: the ranks exchange files in a directory.
struct Files {
    directory: PathBuf,
    rank: usize,
    round: AtomicUsize,
}

impl Boot for Files {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        3
    }

    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> farspan::Result<()> {
        let round = self.round.fetch_add(1, Ordering::Relaxed);
        let path = |rank| self.directory.join(format!("{round}-{rank}"));
        std::fs::write(path(self.rank), mine)?;
        for (rank, mut part) in all.chunks_mut(mine.len()).enumerate() {
            while !std::fs::metadata(path(rank)).is_ok_and(|file| file.len() == mine.len() as u64) {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            std::io::copy(&mut std::fs::File::open(path(rank))?, &mut part)?;
        }
        Ok(())
    }

    fn abort_job(&self, _status: i32) {
        let _ = rustix::process::kill_current_process_group(rustix::process::Signal::KILL);
    }
}

/// Starts three processes without the built-in launcher, and runs a job on them.
fn own_bootstrap() -> farspan::Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let Ok(rank) = arguments[1].parse() else {
        let directory = std::env::temp_dir().join(format!("farspan-{}", fastrand::u64(..)));
        std::fs::DirBuilder::new().mode(0o700).create(&directory)?;
        let start = |rank| {
            Command::new(&arguments[0])
                .arg(rank)
                .arg(&directory)
                .spawn()
        };
        for rank in ["0", "1", "2"].map(start) {
            assert!(rank?.wait()?.success());
        }
        return Ok(std::fs::remove_dir_all(directory)?);
    };
    let files = Files {
        directory: PathBuf::from(&arguments[2]),
        rank,
        round: AtomicUsize::new(0),
    };
    let options = farspan::Options::from_env()?;
    // SAFETY: the files hold each rank's bytes as it wrote them.
    let job = unsafe { farspan::raw::Job::start_with(options, Arc::new(files)) }?;
    let world = job.world();
    let counter = world.allocate::<u64>(1)?;
    world.fetch_add(counter.at(2, 0)?, 1)?;
    world.barrier()?;
    let (count, nodes) = (world.get_value(counter.at(2, 0)?)?, world.node_of(2)? + 1);
    assert_eq!(world.rank(), rank);
    println!("{} ranks on {nodes} nodes counted {count}", world.size());
    job.finish()
}

fn program(name: &str) -> farspan::Result<()> {
    if name == "own_bootstrap" {
        return own_bootstrap();
    }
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
            ("FARSPAN_LINK", "udp", "auto, tcp, verbs, mpi, fabric"),
            ("FARSPAN_RDMA", "yes", "auto, off, require"),
            ("FARSPAN_RANKS", "0", "from 1"),
            ("FARSPAN_RANKS", "1000000", "from 1 to 4096"),
            ("FARSPAN_TIMEOUT", "-1", "seconds"),
        ] {
            run("plain", &[(name, value)]).assert_failed(&[name, value, advice]);
        }
        run("plain", &[("FARSPAN_LINK", "mpi")]).assert_failed(&["FARSPAN_LINK=mpi needs"]);
    }),
    ("a_misspelt_setting_gets_one_warning", || {
        let settings = [
            ("FARSPAN_RANKS", "3"),
            ("FARSPAN_RANK_PER_NODE", "1"),
            ("farspan_timeout", "60"),
            ("FARSPAN_ROOT", "/opt/farspan"),
        ];
        let outcome = run("plain", &settings);
        let mut warnings: Vec<&str> = outcome.stderr.lines().collect();
        warnings.sort_unstable();
        let expected = [
            ("FARSPAN_RANK_PER_NODE", "FARSPAN_RANKS_PER_NODE"),
            ("farspan_timeout", "FARSPAN_TIMEOUT"),
        ];
        let warning = |(wrong, right)| {
            format!(
                "farspan: warning: {wrong} is not a setting, and is ignored: did you mean {right}?"
            )
        };
        assert!(outcome.status.success(), "{outcome}");
        assert_eq!(warnings, expected.map(warning));
    }),
    ("no_documented_setting_gets_a_warning", || {
        let rows = include_str!("../docs/settings.md").lines();
        let names = rows.filter_map(|row| row.strip_prefix("| `FARSPAN_")?.split('`').next());
        // A blank value leaves the default.
        let names: Vec<String> = names.map(|name| format!("FARSPAN_{name}")).collect();
        let mut settings: Vec<(&str, &str)> = names.iter().map(|name| (&name[..], " ")).collect();
        settings.retain(|setting| setting.0 != "FARSPAN_TRACE");
        settings.push(("FARSPAN_RANKS", "2"));
        assert!(settings.len() > 10);
        let outcome = run("plain", &settings);
        assert!(
            outcome.status.success() && outcome.stderr.is_empty(),
            "{outcome}"
        );
    }),
    ("a_mistyped_case_or_route_fails", || {
        for name in [
            "FARSPAN_TEST_CASE",
            "FARSPAN_TEST_ROUTES",
            "FARSPAN_TEST_ROUTE",
        ] {
            let mut tests = Command::new(std::env::current_exe().unwrap());
            let output = tests.arg("--list").env(name, "no_such").output().unwrap();
            let message = String::from_utf8_lossy(&output.stderr).to_lowercase();
            assert!(!output.status.success(), "{name}");
            assert!(
                message.contains("no case") || message.contains("route"),
                "{message}"
            );
        }
    }),
    ("a_caller_can_supply_the_bootstrap", || {
        passes("own_bootstrap", &[], "3 ranks on 1 nodes counted 3", 3);
        let uneven = [("FARSPAN_RANKS_PER_NODE", "2")];
        passes("own_bootstrap", &uneven, "3 ranks on 2 nodes counted 3", 3);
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
    support::run_trials(&Arguments::from_args(), CASES.iter().map(trial).collect())
}
