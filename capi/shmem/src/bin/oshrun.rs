//! `oshrun`: starts the PEs of an OpenSHMEM program on this machine.

use std::ffi::OsString;
use std::process::{Command, exit};

const USAGE: &str = "usage: oshrun [-n PES] [-x NAME=VALUE]... PROGRAM [ARGUMENT]...

Starts PROGRAM on this machine. For several machines, start it with mpirun or srun.

  -n, -np PES     how many PEs to start (default: FARSPAN_RANKS, or one for each core)
  -x NAME=VALUE   set a variable for the PEs, which inherit all others";

fn run(mut words: impl Iterator<Item = OsString>) -> Result<i32, String> {
    let (mut count, mut variables) = (std::env::var_os("FARSPAN_RANKS"), Vec::new());
    count.take_if(|count| count.is_empty());
    let program = loop {
        let word = words.next().ok_or(format!("no program given\n{USAGE}"))?;
        let mut value = || {
            words
                .next()
                .ok_or(format!("{} needs a value", word.display()))
        };
        match &*word.to_string_lossy() {
            "-n" | "-np" | "--np" => count = Some(value()?),
            "-x" => variables.push(value()?.to_string_lossy().into_owned()),
            "--" => break value()?,
            "-h" | "--help" => {
                println!("{USAGE}");
                return Ok(0);
            }
            "-V" | "--version" => {
                println!("oshrun (farspan) {}", env!("CARGO_PKG_VERSION"));
                return Ok(0);
            }
            option if option.starts_with('-') => {
                return Err(format!("unknown option {option}\n{USAGE}"));
            }
            _ => break word,
        }
    };
    let count = match count {
        Some(text) => text
            .to_str()
            .and_then(|text| text.parse().ok())
            .ok_or(format!("{text:?} is not a number of PEs"))?,
        None => std::thread::available_parallelism().map_err(|error| error.to_string())?,
    };
    let arguments: Vec<OsString> = words.collect();
    let command = || {
        let mut command = Command::new(&program);
        let variables = variables.iter().filter_map(|pair| pair.split_once('='));
        command
            .args(&arguments)
            .envs(variables)
            .env_remove("FARSPAN_RANKS");
        command
    };
    farspan::raw::launch(count.get(), command).map_err(|error| error.to_string())
}

fn main() {
    exit(run(std::env::args_os().skip(1)).unwrap_or_else(|message| {
        eprintln!("farspan: oshrun: {message}");
        2
    }))
}
