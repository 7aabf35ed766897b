//! The `farspan` command.

mod bench;
mod doctor;
mod report;
mod units;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, exit};

use clap::{Parser, value_parser};
use farspan::Result;

/// Starts, checks, measures and explains farspan jobs.
#[derive(Parser)]
#[command(name = "farspan", version)]
enum Task {
    /// Start the ranks of a Rust or OpenSHMEM program on this machine.
    Run {
        /// How many ranks [default: FARSPAN_RANKS, or one for each core]
        #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
        ranks: Option<u32>,
        /// The program and its arguments.
        #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Check MPI, RDMA devices, interfaces and limits, and say which routes a job would use.
    ///
    /// Under mpirun or srun it checks every node of that job. The status is 1 if something is
    /// broken.
    Doctor {
        /// Only run a trial job, and print its routes.
        #[arg(long, hide = true)]
        trial: bool,
    },
    /// Measure latency and bandwidth by route and shape, alone or under mpirun or srun.
    Bench {
        /// Milliseconds to spend on each figure.
        #[arg(long, value_name = "MS", default_value_t = 40, value_parser = value_parser!(u64).range(1..=60_000))]
        time: u64,
    },
    /// Turn a trace from FARSPAN_TRACE into one self-contained HTML page.
    Report {
        /// The trace.
        trace: PathBuf,
        /// The page to write [default: the trace's name, ending in .html]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
}

fn run(ranks: Option<u32>, words: &[OsString]) -> Result<i32> {
    let ranks = match ranks {
        Some(ranks) => ranks as usize,
        None => farspan::raw::local_ranks(&farspan::Options::from_env()?),
    };
    farspan::raw::launch(ranks, || {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).env_remove("FARSPAN_RANKS");
        command
    })
}

fn main() {
    let status = match Task::parse() {
        Task::Run { ranks, command } => run(ranks, &command),
        Task::Doctor { trial: true } => doctor::trial().map(|()| 0),
        Task::Doctor { trial: false } => doctor::examine().map(|healthy| i32::from(!healthy)),
        Task::Bench { time } => bench::run(std::time::Duration::from_millis(time)).map(|()| 0),
        Task::Report { trace, output } => report::write(&trace, output).map(|()| 0),
    };
    exit(status.unwrap_or_else(|error| {
        eprintln!("farspan: {error}");
        1
    }))
}
