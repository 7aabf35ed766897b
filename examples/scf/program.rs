//! The command line and the Hartree-Fock run, which the `ccsd` example has too.

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;

use farspan::{Result, Team};

use crate::chemistry::{Basis, Matrix, Molecule, Solution, Solver, SolverError, Tasks};
use crate::fock::FockBuilder;

type Calculation = fn(&Team, &Molecule) -> Result<()>;

/// Runs `calculation` on all ranks, for the molecule that the command line names.
pub fn main(name: &str, calculation: Calculation) -> ExitCode {
    match run(&format!("usage: {name} [FILE.xyz]"), calculation) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{name}: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(usage: &str, calculation: Calculation) -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let molecule = match arguments.as_slice() {
        [] => Molecule::water(),
        [flag] if flag == "-h" || flag == "--help" => {
            println!("{usage}");
            return Ok(());
        }
        [path] => Molecule::read(Path::new(path))?,
        _ => return Err(usage.into()),
    };
    Ok(farspan::run(|world| calculation(world, &molecule))?)
}

/// Collective. Rank 0 runs the solver and gets its solution, and all ranks build its Fock matrices.
pub fn hartree_fock(
    world: &Team,
    molecule: &Molecule,
    basis: &Basis,
    tolerance: f64,
) -> Result<Option<Solution>> {
    let tasks = Tasks::new(basis);
    let mut builder = FockBuilder::new(world, basis.functions())?;
    // Rank 0 says whether another build follows.
    let announce = |follows: bool| {
        let mut follows = [u8::from(follows)];
        world.broadcast(0, &mut follows).map(|()| follows == [1])
    };
    if world.rank() > 0 {
        while announce(false)? {
            builder.build(&tasks, None)?;
        }
        return Ok(None);
    }
    println!(
        "RHF/STO-3G: {} atoms, {} electrons, {} basis functions, {} tasks, {} ranks",
        molecule.atoms().len(),
        molecule.electrons(),
        basis.functions(),
        tasks.count(),
        world.size()
    );
    let build = &mut |density: &Matrix| {
        let sum = announce(true).and_then(|_| builder.build(&tasks, Some(density)));
        let sum = sum.map_err(|error| SolverError::Build(error.into()))?;
        Ok(sum.expect("rank 0 gets the sum"))
    };
    let solution = Solver::new(molecule, basis, build)
        .and_then(|solver| solver.solve(tolerance, &mut |iteration| println!("{iteration}")))
        .map_err(farspan::Error::other)?;
    println!("Total SCF energy = {:.9}", solution.energy);
    announce(false).map(|_| Some(solution))
}
