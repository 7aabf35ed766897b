//! Restricted Hartree-Fock in the STO-3G basis, for hydrogen to neon.
//!
//! ```text
//! cargo run --release --example scf [-- FILE.xyz]
//! ```
//!
//! The file gives a neutral, closed-shell molecule in ångström. Without one, it is water.
//! `FARSPAN_RANKS` sets the number of processes. The communication is in `fock.rs`.

mod chemistry;
mod fock;

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;

use chemistry::{Basis, Molecule, Solver, Tasks};
use farspan::Team;
use fock::FockBuilder;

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
    Ok(farspan::run(|world| solve(world, &molecule))?)
}

/// All ranks build the Fock matrix; rank 0 turns it into the next density.
fn solve(world: &Team, molecule: &Molecule) -> farspan::Result<()> {
    let basis = Basis::sto_3g(molecule);
    let tasks = Tasks::new(&basis);
    let mut builder = FockBuilder::new(world, basis.functions())?;
    let mut solver = None;
    if world.rank() == 0 {
        solver = Some(Solver::new(molecule, &basis).map_err(farspan::Error::other)?);
        println!(
            "RHF/STO-3G: {} atoms, {} electrons, {} basis functions, {} tasks, {} ranks",
            molecule.atoms().len(),
            molecule.electrons(),
            basis.functions(),
            tasks.count(),
            world.size()
        );
    }
    let mut converged = [0_u8];
    while converged == [0] {
        let sum = builder.build(&tasks, solver.as_ref().map(Solver::density))?;
        if let Some((solver, sum)) = solver.as_mut().zip(sum) {
            let iteration = solver.step(&sum).map_err(farspan::Error::other)?;
            println!("{iteration}");
            if iteration.converged {
                println!("Total SCF energy = {:.9}", iteration.energy);
                converged = [1];
            }
        }
        world.broadcast(0, &mut converged)?;
    }
    Ok(())
}
