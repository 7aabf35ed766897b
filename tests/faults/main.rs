//! Deaths, cuts, strangers, floods, limits and leaks.
//!
//! `FARSPAN_TEST_FAULTS` names the groups to run, with commas between them. By default they are
//! those that need neither root nor much memory. Only `deaths` follows `FARSPAN_TEST_ROUTES` and
//! `FARSPAN_TEST_LAUNCHER`, and under such a launcher it is the only group.

mod check;
mod confined;
mod deaths;
mod heavy;
mod hosts;
mod launcher;
mod links;
mod networks;
mod pressure;
mod sharing;
#[path = "../support/mod.rs"]
mod support;
mod threads;

use std::env::{var, var_os};

use check::Check;
use libtest_mimic::Arguments;

type Group = (&'static str, fn() -> Vec<Check>);

const GROUPS: &[Group] = &[
    ("deaths", deaths::checks),
    ("launcher", launcher::checks),
    ("links", links::checks),
    ("pressure", pressure::checks),
    ("sharing", sharing::checks),
    ("threads", threads::checks),
    ("confined", confined::checks),
    ("hosts", hosts::checks),
    ("networks", networks::checks),
    ("heavy", heavy::checks),
];

fn main() -> std::process::ExitCode {
    if var_os("FARSPAN_TEST_SUITE").is_some() {
        return support::main(GROUPS.iter().flat_map(|group| group.1()).map(Check::suite));
    }
    let foreign_launcher = var("FARSPAN_TEST_LAUNCHER").is_ok_and(|words| !words.is_empty());
    let default = match foreign_launcher {
        true => "deaths",
        false => "deaths,launcher,links,pressure,sharing,threads",
    };
    let names = var("FARSPAN_TEST_FAULTS").unwrap_or(default.to_owned());
    assert!(
        !foreign_launcher || names == default,
        "only {default} can run"
    );
    let checks = names.split(',').flat_map(|name| {
        let group = GROUPS.iter().find(|group| group.0 == name);
        group.unwrap_or_else(|| panic!("no group {name}")).1()
    });
    let mut arguments = Arguments::from_args();
    if names.contains("heavy") {
        arguments.test_threads = Some(1);
    } else if !foreign_launcher {
        // Most of them spend their time asleep.
        arguments.test_threads.get_or_insert(4);
    }
    support::run_trials(&arguments, checks.flat_map(Check::trials).collect())
}
