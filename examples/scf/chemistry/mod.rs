//! The chemistry of the example. Nothing here communicates.
//!
//! [`Tasks`] cuts the costly part of an iteration, the Fock build, into numbered pieces that
//! can run anywhere and in any order. [`Solver`] does the rest on whole matrices.
//! Lengths are in bohr and energies in hartree.

mod basis;
pub mod diis;
mod eigen;
mod hermite;
mod matrix;
mod molecule;
mod newton;
mod one_electron;
pub mod shell_pair;
mod solver;
mod tasks;
#[cfg(test)]
mod tests;
pub mod two_electron;
mod xyz;

pub use basis::Basis;
pub use matrix::Matrix;
pub use molecule::Molecule;
pub use solver::{Solution, Solver, SolverError};
pub use tasks::{Task, Tasks};
