//! The Hartree-Fock example against NWChem's energies.

mod support;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use support::{Job, Route};

const BENZENE: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/examples/scf/molecules/benzene.xyz"
);

fn check(file: Option<&str>, expected: f64, ranks: usize, route: Route) {
    let mut job = Job::of(support::example("scf"), ranks, route);
    job.command.args(file);
    let outcome = job.run();
    assert!(
        outcome.status.success() && outcome.stdout.contains(&format!(" {ranks} ranks")),
        "{outcome}"
    );
    let energy = outcome
        .stdout
        .lines()
        .last()
        .and_then(|line| line.strip_prefix("Total SCF energy = "));
    let energy: f64 = energy
        .and_then(|text| text.parse().ok())
        .unwrap_or(f64::NAN);
    assert!((energy - expected).abs() < 1e-6, "{outcome}");
}

fn main() -> ExitCode {
    let mut trials = Vec::new();
    for route in support::routes() {
        let molecules = [
            ("water", None, -74.963_023_129),
            ("benzene", Some(BENZENE), -227.890_603_520),
        ];
        for (name, file, energy) in molecules {
            // Benzene is slow without optimization, so only `--release` tries it everywhere.
            let counts = match route.name {
                _ if file.is_none() || !cfg!(debug_assertions) => &[1, 2, 3, 5][..],
                "mixed" => &[3],
                _ => continue,
            };
            for ranks in support::rank_counts(counts) {
                trials.push(Trial::test(
                    format!("{name}::{}::{ranks}", route.name),
                    move || {
                        check(file, energy, ranks, route);
                        Ok(())
                    },
                ));
            }
        }
    }
    support::run_trials(&Arguments::from_args(), trials)
}
