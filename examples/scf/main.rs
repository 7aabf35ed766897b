//! Restricted Hartree-Fock in the STO-3G basis, for hydrogen to neon.
//!
//! ```text
//! cargo run --release --example scf [-- FILE.xyz]
//! ```
//!
//! The file gives a neutral, closed-shell molecule in ångström. Without one, it is water.

mod chemistry;
mod fock;

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;

use chemistry::{Basis, Molecule, Solver, Tasks};

const USAGE: &str = "usage: scf [FILE.xyz]";

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("scf: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let molecule = match arguments.as_slice() {
        [] => Molecule::water(),
        [flag] if flag == "-h" || flag == "--help" => {
            println!("{USAGE}");
            return Ok(());
        }
        [path] => Molecule::read(Path::new(path))?,
        _ => return Err(USAGE.into()),
    };
    let basis = Basis::sto_3g(&molecule);
    let tasks = Tasks::new(&basis);
    let mut solver = Solver::new(&molecule, &basis)?;
    println!(
        "RHF/STO-3G: {} atoms, {} electrons, {} basis functions, {} tasks",
        molecule.atoms().len(),
        molecule.electrons(),
        basis.functions(),
        tasks.count()
    );
    loop {
        let contributions = fock::build(&tasks, solver.density());
        let iteration = solver.step(&contributions)?;
        println!("{iteration}");
        if iteration.converged {
            println!("Total SCF energy = {:.9}", iteration.energy);
            return Ok(());
        }
    }
}
