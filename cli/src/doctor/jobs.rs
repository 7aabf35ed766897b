//! Trial jobs, and what they show of the launchers and routes.

use std::io::{self, ErrorKind, Write, stdout};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use farspan::{Error, Layout, Operation, Result, Route, Team};
use rustix::process::{Pid, Signal, kill_process};

use super::Findings;
use super::Verdict::{Broken, Note};
use crate::bench::{link_name, peer};
use crate::units::counted;

const TRIAL_TIME: Duration = Duration::from_secs(60);
/// The lines of a failed trial that are shown.
const QUOTED_LINES: usize = 8;

/// Collective. Checks that each rank reaches the next, and describes the routes of rank 0.
pub(super) fn routes(world: &Team) -> Result<Vec<String>> {
    const LEN: usize = 4096;
    let (window, me) = (world.allocate::<u64>(LEN)?, world.rank() as u64);
    let next = window.at((world.rank() + 1) % world.size(), ..)?;
    let mut values = vec![me + 1; LEN];
    world.put(next, &values)?;
    world.accumulate(next, 2, &values)?;
    world.get(next, &mut values)?;
    if values.iter().any(|&value| value != 3 * (me + 1)) {
        return Err(Error::other(format!(
            "wrong numbers came back from {next:?}"
        )));
    }
    world.barrier()?;

    let nodes = (0..world.size()).try_fold(0, |last, rank| {
        world.node_of(rank).map(|node| node.max(last))
    })? + 1;
    let mut lines = vec![format!(
        "{} on {}",
        counted(world.size(), "rank"),
        counted(nodes, "node")
    )];
    let column = Layout::new(0, [LEN / 2], [2])?;
    for (near, place) in [(true, "within a node"), (false, "between nodes")] {
        let Some(peer) = peer(world, near)? else {
            continue;
        };
        let route = |operation, remote: farspan::Remote<u64>| {
            world
                .explain(operation, remote, &values[..remote.len()])
                .map(|explained| explained.route)
        };
        let long = route(Operation::Put, window.at(peer, ..)?)?;
        let short = route(Operation::Put, window.at(peer, &column)?)?;
        let updates = route(Operation::Accumulate, window.at(peer, ..)?)?;
        let name = |route| match route {
            Route::Server => format!("server over {}", link_name(world)),
            _ => route.to_string(),
        };
        lines.push(if [short, updates] == [long; 2] {
            format!("{place}: {} for everything", name(long))
        } else {
            let [long, short, updates] = [long, short, updates].map(name);
            format!("{place}: {long} for puts and gets, {short} for short rows, {updates} for accumulates and atomics")
        });
    }
    Ok(lines)
}

/// What a trial's ranks run.
pub fn trial() -> Result<()> {
    farspan::run(|world| match routes(world)? {
        lines if world.rank() == 0 => Ok(writeln!(stdout(), "{}", lines.join("; "))?),
        _ => Ok(()),
    })
}

/// What a trial printed.
struct Outcome {
    /// Its routes, if it passed.
    routes: Option<String>,
    complaints: String,
}

/// Runs a trial of two ranks, through `launcher` if there is one.
fn attempt(launcher: Option<&str>, settings: &[(&str, &str)]) -> io::Result<Outcome> {
    let program = std::env::current_exe()?;
    let mut command = Command::new(launcher.map_or(program.as_os_str(), AsRef::as_ref));
    if launcher.is_some() {
        command.args(["-n", "2"]).arg(&program);
        // A machine with one core can still show that MPI works.
        command.env("OMPI_MCA_rmaps_base_oversubscribe", "1");
    }
    command
        .args(["doctor", "--trial"])
        .env("FARSPAN_RANKS", "2")
        .envs(settings.iter().copied());
    // A trial must not replace the user's trace.
    command
        .env_remove("FARSPAN_TRACE")
        .env_remove("FARSPAN_STATS");
    let job = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let (process, (sender, finished)) = (Pid::from_child(&job), mpsc::channel());
    std::thread::spawn(move || sender.send(job.wait_with_output()));
    let output = finished.recv_timeout(TRIAL_TIME).unwrap_or_else(|_| {
        kill_process(process, Signal::TERM)?;
        Err(io::Error::other(format!(
            "it did not finish in {TRIAL_TIME:?}"
        )))
    })?;
    let (printed, errors) = (
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr),
    );
    let mut complaints: Vec<&str> = errors
        .lines()
        .filter(|line| line.contains(char::is_alphanumeric))
        .collect();
    complaints.dedup();
    complaints.truncate(QUOTED_LINES);
    Ok(Outcome {
        routes: output.status.success().then(|| printed.trim().to_owned()),
        complaints: complaints.join("\n"),
    })
}

pub(super) fn mpi_library(findings: &mut Findings) {
    findings.section("MPI");
    #[cfg(feature = "mpi")]
    {
        let version = farspan::mpi::environment::library_version().unwrap_or_default();
        let name = version.split([',', '\n']).next().unwrap_or_default();
        findings.fine(format!(
            "built with {}",
            name.split_whitespace().collect::<Vec<_>>().join(" ")
        ));
    }
    #[cfg(not(feature = "mpi"))]
    findings.mend(
        Note,
        "this build has no MPI, so its jobs cannot span hosts",
        "install an MPI and libclang-dev, and build with `--features mpi`",
    );
}

pub(super) fn mpi_launcher(findings: &mut Findings) {
    if !cfg!(feature = "mpi") {
        return;
    }
    // Only the launcher is on trial here.
    let plain = [("FARSPAN_RDMA", "off"), ("FARSPAN_LINK", "auto")];
    match attempt(Some("mpirun"), &plain) {
        Ok(Outcome { routes: Some(_), .. }) => findings.fine("`mpirun -n 2` starts a job"),
        Ok(Outcome { complaints, .. }) if complaints.contains("run as root") => findings.mend(
            Note,
            "mpirun refuses to run as root",
            "run as another user, or set OMPI_ALLOW_RUN_AS_ROOT=1 and OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
        ),
        Ok(Outcome { complaints, .. }) => findings.mend(
            Broken,
            format!("`mpirun -n 2` fails:\n{complaints}"),
            "put the mpirun of the MPI named above first on PATH, or build with the MPICC of this one",
        ),
        Err(error) if error.kind() == ErrorKind::NotFound => findings.mend(
            Note,
            "there is no mpirun on PATH",
            "load your MPI's module or install its programs, or start jobs with srun",
        ),
        Err(error) => findings.add(Broken, format!("`mpirun -n 2` fails: {error}")),
    }
}

pub(super) fn local_routes(findings: &mut Findings, has_port: bool) {
    findings.section(
        "Routes, from trial jobs on this host; run `mpirun farspan doctor` for a cluster's",
    );
    // The MPI link exists only in a job that MPI started.
    let uses_mpi =
        std::env::var("FARSPAN_LINK").is_ok_and(|link| link.trim().eq_ignore_ascii_case("mpi"));
    let launcher = (uses_mpi && cfg!(feature = "mpi")).then_some("mpirun");
    for per_node in ["2", "1"] {
        match attempt(launcher, &[("FARSPAN_RANKS_PER_NODE", per_node)]) {
            Ok(Outcome {
                routes: Some(routes),
                complaints,
            }) => {
                let unused = has_port && per_node == "1" && !routes.contains("rdma");
                findings.fine(routes);
                if !complaints.is_empty() {
                    findings.add(Note, complaints);
                } else if unused {
                    findings.mend(
                        Note,
                        "an RDMA port is active but unused",
                        "FARSPAN_RDMA=require says why",
                    );
                }
            }
            Ok(Outcome { complaints, .. }) => {
                return findings.add(Broken, format!("a job fails:\n{complaints}"));
            }
            Err(error) => return findings.add(Broken, format!("a job fails: {error}")),
        }
    }
}
