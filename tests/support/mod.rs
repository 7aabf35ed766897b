//! Runs multi-rank tests on every route, with real processes.
//!
//! A test program calls [`main`] with its suites. Each suite becomes one trial for each number of
//! ranks and each route, and a trial starts the same program again as a job.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `FARSPAN_TEST_ROUTES` | Comma-separated names from [`ROUTES`]. Default: `shm,tcp,mixed`. |
//! | `FARSPAN_TEST_LAUNCHER` | A command such as `mpirun -n`, which gets the number of ranks and the program. |
//! | `FARSPAN_TEST_RANKS` | Comma-separated numbers: runs each suite only on the nearest of its own. |
//! | `FARSPAN_TEST_CASE` | Runs only the cases, or whole programs, whose names contain this. There must be one. |
//! | `FARSPAN_TEST_SECONDS` | The time-out of a job. Default: 120. |

#![allow(dead_code, reason = "each test program uses a part")]

mod job;
pub mod layouts;
pub mod seccomp;

use std::process::ExitCode;

use farspan::Team;
#[allow(unused_imports)]
pub use job::{Job, Outcome, Running, example};
use libtest_mimic::{Arguments, Trial};

/// A way to connect the ranks, as the settings that select it.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub name: &'static str,
    pub settings: &'static [(&'static str, &'static str)],
}

const fn route(name: &'static str, settings: &'static [(&'static str, &'static str)]) -> Route {
    Route { name, settings }
}

const ALONE: (&str, &str) = ("FARSPAN_RANKS_PER_NODE", "1");
const PAIRS: (&str, &str) = ("FARSPAN_RANKS_PER_NODE", "2");
const NO_RDMA: (&str, &str) = ("FARSPAN_RDMA", "off");
const RDMA: (&str, &str) = ("FARSPAN_RDMA", "require");
const TCP: (&str, &str) = ("FARSPAN_LINK", "tcp");
const FABRIC: (&str, &str) = ("FARSPAN_LINK", "fabric");

/// `mixed` has nodes of two ranks, and so uneven nodes on an odd number. `hosts` leaves the nodes
/// to the launcher. On `bounded` a rank opens one connection at a time, and a server accepts one.
/// The hostile routes need `FARSPAN_TEST_HOSTILE`: see `tests/transport/hostile`.
pub const ROUTES: &[Route] = &[
    route("shm", &[NO_RDMA]),
    route("tcp", &[ALONE, NO_RDMA, TCP]),
    route("mixed", &[PAIRS, NO_RDMA, TCP]),
    route(
        "bounded",
        &[PAIRS, NO_RDMA, TCP, ("FARSPAN_CONNECTIONS", "2")],
    ),
    route("mpi-link", &[PAIRS, NO_RDMA, ("FARSPAN_LINK", "mpi")]),
    route("hosts", &[]),
    route("hostile", &[ALONE]),
    route("hostile-mixed", &[PAIRS]),
    route("rdma", &[ALONE, RDMA]),
    route("rdma-mixed", &[PAIRS, RDMA]),
    route("rdma-tcp", &[ALONE, RDMA, TCP]),
    route("fabric", &[ALONE, RDMA, FABRIC]),
    route("fabric-mixed", &[PAIRS, RDMA, FABRIC]),
];

/// The routes that this run was asked to cover.
pub fn routes() -> Vec<Route> {
    let names = std::env::var("FARSPAN_TEST_ROUTES").unwrap_or("shm,tcp,mixed".to_owned());
    let find = |name| {
        *ROUTES
            .iter()
            .find(|route| route.name == name)
            .unwrap_or_else(|| panic!("no route {name}"))
    };
    names.split(',').map(find).collect()
}

/// The numbers of ranks, out of those `offered`, that this run was asked to cover.
pub fn rank_counts(offered: &[usize]) -> Vec<usize> {
    let Ok(wanted) = std::env::var("FARSPAN_TEST_RANKS") else {
        return offered.to_vec();
    };
    let nearest = |wanted: &str| {
        let wanted: usize = wanted.parse().expect("a number of ranks");
        *offered
            .iter()
            .rev()
            .min_by_key(|ranks| ranks.abs_diff(wanted))
            .expect("a suite has ranks")
    };
    let mut counts: Vec<usize> = wanted.split(',').map(nearest).collect();
    counts.dedup();
    counts
}

/// What every rank runs, in a `farspan::run` of its own.
pub type Case = fn(&Team) -> farspan::Result<()>;

/// Pairs functions with their names, for [`Suite::cases`].
#[macro_export]
macro_rules! cases {
    ($($case:path),* $(,)?) => { &[$((stringify!($case), $case as $crate::support::Case)),*] };
}

enum Body {
    Cases(&'static [(&'static str, Case)]),
    Program(fn()),
}

/// What runs as one job.
pub struct Suite {
    name: &'static str,
    ranks: &'static [usize],
    body: Body,
    settings: Vec<(&'static str, &'static str)>,
    judge: fn(Job),
    only_on: Option<&'static [&'static str]>,
}

impl Suite {
    /// Cases that must all pass, on each number of `ranks`.
    pub fn cases(
        name: &'static str,
        ranks: &'static [usize],
        cases: &'static [(&'static str, Case)],
    ) -> Self {
        Self {
            name,
            ranks,
            body: Body::Cases(cases),
            settings: Vec::new(),
            only_on: None,
            judge: |job| job.run().assert_passed(),
        }
    }

    /// A whole program, which starts farspan itself and calls [`assert_world`].
    pub fn program(name: &'static str, ranks: &'static [usize], program: fn()) -> Self {
        Self {
            body: Body::Program(program),
            ..Self::cases(name, ranks, &[])
        }
    }

    /// Sets a variable for the job.
    pub fn with(mut self, name: &'static str, value: &'static str) -> Self {
        self.settings.push((name, value));
        self
    }

    /// Has `judge` run the job and assert on what happens, for a job that should not simply pass.
    pub fn judged_by(self, judge: fn(Job)) -> Self {
        Self { judge, ..self }
    }

    fn is_wanted(&self) -> bool {
        match self.body {
            Body::Cases(cases) => cases.iter().any(|(name, _)| is_wanted(name)),
            Body::Program(_) => is_wanted(self.name),
        }
    }

    /// Runs on these routes in place of the default ones. It runs on no others.
    pub fn only_on(self, routes: &'static [&'static str]) -> Self {
        let only_on = Some(routes);
        Self { only_on, ..self }
    }

    fn trials(&self) -> Vec<Trial> {
        let mut routes = routes();
        if let Some(names) = self.only_on {
            if std::env::var_os("FARSPAN_TEST_ROUTES").is_none() {
                routes = ROUTES.to_vec();
            }
            routes.retain(|route| names.contains(&route.name));
        }
        let mut trials = Vec::new();
        for ranks in rank_counts(self.ranks) {
            for &route in &routes {
                let mut job = Job::new(self.name, ranks, route);
                job.command.envs(self.settings.iter().copied());
                let judge = self.judge;
                trials.push(Trial::test(
                    format!("{}::{}::{ranks}", self.name, route.name),
                    move || {
                        judge(job);
                        Ok(())
                    },
                ));
            }
        }
        trials
    }

    fn run_as_rank(&self) {
        match self.body {
            Body::Program(program) => program(),
            Body::Cases(cases) => {
                for (name, case) in cases.iter().filter(|(name, _)| is_wanted(name)) {
                    let announced = |world: &Team| {
                        assert_world(world);
                        if world.rank() == 0 {
                            println!("case {name}");
                        }
                        case(world)
                    };
                    farspan::run(announced).expect("the job starts");
                }
            }
        }
        println!("{}", job::FINISHED);
    }
}

/// Asserts that the job has the ranks, and the nodes, that its trial asked for.
pub fn assert_world(world: &Team) {
    let number = |name| {
        std::env::var(name)
            .ok()
            .map(|text| text.parse::<usize>().expect("a number"))
    };
    assert_eq!(
        Some(world.size()),
        number(job::SIZE_VARIABLE),
        "the world's size"
    );
    assert!(is_hostile() || !route_name().starts_with("hostile"));
    let nodes = 1
        + (0..world.size())
            .map(|rank| world.node_of(rank).unwrap())
            .max()
            .unwrap();
    match (route_name().as_str(), number("FARSPAN_RANKS_PER_NODE")) {
        ("hosts", None) => assert_eq!(nodes, world.size().min(2), "the hosts"),
        (_, per_node) => assert_eq!(
            nodes,
            world.size().div_ceil(per_node.unwrap_or(usize::MAX)),
            "the nodes"
        ),
    }
}

/// Whether a rank's count of messages is that of its operations: the transport splits none, and no
/// connection is retired.
pub fn counts_messages() -> bool {
    let quirks = std::env::var("FARSPAN_TEST_VERBS").unwrap_or_default();
    let is_short = quirks.contains("pairs=") || quirks.contains("short-srq");
    !is_hostile() && !is_short && std::env::var_os("FARSPAN_CONNECTIONS").is_none()
}

/// Whether the transport refuses and splits work at random.
pub fn is_hostile() -> bool {
    std::env::var_os("FARSPAN_TEST_HOSTILE").is_some()
}

/// Whether the transport has no event to sleep on, so that an idle job still polls it.
pub fn is_polled() -> bool {
    let setting = |name| std::env::var(name).unwrap_or_default();
    match &*setting("FARSPAN_LINK") {
        "mpi" => true,
        "fabric" => ["efa", "opx", "shm"].contains(&&*setting("FI_PROVIDER")),
        _ => is_hostile() && !setting("FARSPAN_TEST_HOSTILE").contains("sleep"),
    }
}

/// The name of the route that this rank's job runs on.
pub fn route_name() -> String {
    std::env::var(job::ROUTE_VARIABLE).expect("a rank of a trial")
}

/// The `main` of a test program.
pub fn main(suites: impl IntoIterator<Item = Suite>) -> ExitCode {
    let mut suites = suites.into_iter();
    if let Ok(name) = std::env::var(job::SUITE_VARIABLE) {
        suites
            .find(|suite| suite.name == name)
            .expect("a known suite")
            .run_as_rank();
        return ExitCode::SUCCESS;
    }
    let trials = suites
        .filter(Suite::is_wanted)
        .flat_map(|suite| suite.trials());
    run_all(&Arguments::from_args(), trials.collect())
}

fn is_wanted(case: &str) -> bool {
    case.contains(&std::env::var("FARSPAN_TEST_CASE").unwrap_or_default())
}

/// The `main` of a test program that makes its own trials.
pub fn run_trials(arguments: &Arguments, mut trials: Vec<Trial>) -> ExitCode {
    trials.retain(|trial| is_wanted(trial.name()));
    run_all(arguments, trials)
}

/// A mistyped name must not pass by running nothing.
fn run_all(arguments: &Arguments, trials: Vec<Trial>) -> ExitCode {
    // This panics at an unknown name, also in a program that picks its own routes.
    routes();
    assert!(
        std::env::var_os(job::ROUTE_VARIABLE).is_none(),
        "choose routes with FARSPAN_TEST_ROUTES"
    );
    assert!(
        !trials.is_empty(),
        "no case on these routes has {:?} (FARSPAN_TEST_CASE) in its name",
        std::env::var("FARSPAN_TEST_CASE").unwrap_or_default()
    );
    libtest_mimic::run(arguments, trials).exit_code()
}

/// A figure of this process from `/proc/self/status`, such as `VmRSS`.
pub fn status_kib(name: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").expect("the status");
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(name))
        .expect("a known figure");
    line.trim_matches(|letter: char| !letter.is_ascii_digit())
        .parse()
        .expect("a number")
}

/// What `/proc` says of the progress engine's thread, if this process has one.
pub fn engine_status() -> Option<String> {
    let tasks = std::fs::read_dir("/proc/self/task").expect("the threads");
    (tasks.flatten())
        .flat_map(|task| std::fs::read_to_string(task.path().join("status")))
        .find(|status| status.starts_with("Name:\tfarspan-engine"))
}

/// Awaits `future`. It polls again only when woken, so a lost wake-up hangs.
pub fn block_on<F: Future>(future: F) -> F::Output {
    use std::sync::{Arc, mpsc};
    use std::task::{Context, Poll, Wake};

    struct Alarm(mpsc::Sender<()>);
    impl Wake for Alarm {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let (mut future, (sender, woken)) = (std::pin::pin!(future), mpsc::channel());
    let waker = Arc::new(Alarm(sender)).into();
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => woken.recv().unwrap(),
        }
    }
}
