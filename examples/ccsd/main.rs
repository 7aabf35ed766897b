//! MP2 and CCSD with all electrons correlated, after the Hartree-Fock run of the `scf` example.
//!
//! ```text
//! cargo run --release --example ccsd [-- FILE.xyz]
//! ```
//!
//! Integrals and amplitudes are distributed arrays, and each term of the equations is one
//! contraction of their patches. `FARSPAN_RANKS` sets the number of processes.

mod amplitudes;
#[path = "../scf/chemistry/mod.rs"]
mod chemistry;
mod equations;
#[path = "../scf/fock.rs"]
mod fock;
mod integrals;
#[path = "../scf/program.rs"]
mod program;

use std::process::ExitCode;

use amplitudes::{Amplitudes, Diis};
use chemistry::{Basis, Molecule};
use equations::Equations;
use farspan::{Error, Result, Team};
use integrals::Integrals;

/// Unlike the Hartree-Fock energy, these energies err in proportion to the residuals.
const TOLERANCE: f64 = 1e-8;
const MAX_ITERATIONS: usize = 200;

fn main() -> ExitCode {
    program::main("ccsd", solve)
}

fn solve(world: &Team, molecule: &Molecule) -> Result<()> {
    let say = |line: String| {
        if world.rank() == 0 {
            println!("{line}");
        }
    };
    let basis = Basis::sto_3g(molecule);
    // A molecule that is too large fails here, before any long work.
    let mut integrals = Integrals::new(world, basis.functions(), molecule.electrons() / 2)?;
    let solution = program::hartree_fock(world, molecule, &basis, TOLERANCE)?;
    integrals.compute(&basis, solution.as_ref())?;
    let reference = solution.map_or(f64::NAN, |solution| solution.energy);

    let mut amplitudes = Amplitudes::new(world, integrals.sizes())?;
    let mut equations = Equations::new(integrals, &amplitudes)?;
    let mut diis = Diis::default();
    for iteration in 1..=MAX_ITERATIONS {
        let change = equations.change(&amplitudes)?;
        let residual = change.dot(&change)?.sqrt();
        amplitudes.add(1.0, &change)?;
        let energy = reference + equations.energy(&amplitudes)?;
        // From amplitudes of zero, the first step gives those of perturbation theory.
        if iteration == 1 {
            say(format!("Total MP2 energy = {energy:.9}"));
        }
        say(format!(
            "iteration {iteration:3}   energy {energy:16.9}   residual {residual:.1e}"
        ));
        if residual < TOLERANCE {
            say(format!("Total CCSD energy = {energy:.9}"));
            return Ok(());
        }
        if !residual.is_finite() {
            break;
        }
        amplitudes = diis.extrapolate(amplitudes, change)?;
    }
    Err(Error::other(
        "the CCSD equations do not converge, as happens when bonds are broken",
    ))
}
