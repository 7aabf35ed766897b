//! The Hartree-Fock and coupled-cluster examples against NWChem's energies.

mod support;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use support::{Job, Route};

const BENZENE: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/examples/scf/molecules/benzene.xyz"
);

/// Each method's energy, in the order in which they are printed.
type Energies = [(&'static str, f64); 3];

const WATER_ENERGIES: Energies = [
    ("SCF", -74.963_023_129),
    ("MP2", -74.998_568_775),
    ("CCSD", -75.012_461_683),
];
const BENZENE_ENERGIES: Energies = [
    ("SCF", -227.890_603_520),
    ("MP2", -228.241_938_666),
    ("CCSD", -228.315_626_429),
];

fn check(example: &str, file: Option<&str>, expected: Energies, ranks: usize, route: Route) {
    let mut job = Job::of(support::example(example), ranks, route);
    job.command.args(file);
    let outcome = job.run();
    assert!(
        outcome.status.success() && outcome.stdout.contains(&format!(" {ranks} ranks")),
        "{outcome}"
    );
    let totals = outcome
        .stdout
        .lines()
        .filter_map(|line| line.strip_prefix("Total "));
    let totals: Vec<_> = totals
        .filter_map(|line| line.split_once(" energy = "))
        .collect();
    assert_eq!(
        totals.len(),
        if example == "scf" { 1 } else { 3 },
        "{outcome}"
    );
    for ((method, energy), expected) in totals.into_iter().zip(expected) {
        let error = energy.parse().unwrap_or(f64::NAN) - expected.1;
        assert!(method == expected.0 && error.abs() < 1e-7, "{outcome}");
    }
}

fn main() -> ExitCode {
    let mut trials = Vec::new();
    for route in support::routes() {
        let cases = [
            ("water", "scf", None, WATER_ENERGIES),
            ("benzene", "scf", Some(BENZENE), BENZENE_ENERGIES),
            ("ccsd_water", "ccsd", None, WATER_ENERGIES),
            ("ccsd_benzene", "ccsd", Some(BENZENE), BENZENE_ENERGIES),
        ];
        for (name, example, file, energies) in cases {
            // Benzene is slow without optimization, so only `--release` tries it everywhere.
            let counts = match (name, route.name) {
                _ if !cfg!(debug_assertions) => &[1, 2, 3, 5][..],
                ("water", _) => &[1, 2, 3, 5],
                ("ccsd_water", _) | ("benzene", "mixed") => &[3],
                _ => continue,
            };
            for ranks in support::rank_counts(counts) {
                trials.push(Trial::test(
                    format!("{name}::{}::{ranks}", route.name),
                    move || {
                        check(example, file, energies, ranks, route);
                        Ok(())
                    },
                ));
            }
        }
    }
    support::run_trials(&Arguments::from_args(), trials)
}
