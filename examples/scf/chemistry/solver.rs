//! The self-consistent field iteration, apart from the Fock build.

use std::fmt;

use super::basis::Basis;
use super::diis::Diis;
use super::eigen::Eigen;
use super::matrix::Matrix;
use super::molecule::Molecule;
use super::one_electron::overlap_and_core;

pub(super) const MAX_ITERATIONS: usize = 100;
/// The error of the energy goes with the square of the residual.
const RESIDUAL_TOLERANCE: f64 = 1e-6;
/// How much refilling the orbitals from the lowest up may still gain, in hartree.
const AUFBAU_TOLERANCE: f64 = 1e-8;
const MIN_OVERLAP_EIGENVALUE: f64 = 1e-8;

#[derive(Debug)]
pub enum SolverError {
    DependentBasis { eigenvalue: f64 },
    NotConverged(Iteration),
}

impl fmt::Display for SolverError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DependentBasis { eigenvalue } => write!(
                formatter,
                "the atoms are so close that the basis is linearly dependent \
                 (overlap eigenvalue {eigenvalue:.1e}); are the coordinates in ångström?"
            ),
            Self::NotConverged(last) => write!(
                formatter,
                "no convergence to a closed-shell ground state after {} iterations \
                 (energy {:.9}, residual {:.1e})",
                last.number, last.energy, last.residual
            ),
        }
    }
}

impl std::error::Error for SolverError {}

/// The outcome of one step, which displays as a line of progress.
#[derive(Clone, Copy, Debug)]
pub struct Iteration {
    /// Counts from 1.
    pub number: usize,
    /// The total energy, with the repulsion of the nuclei. That of the first iteration belongs
    /// to the guess, which is no wave function, so it can lie below the final one.
    pub energy: f64,
    /// The norm of the commutator of the Fock and density matrices.
    pub residual: f64,
    pub converged: bool,
}

impl fmt::Display for Iteration {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "iteration {:3}   energy {:16.9}   residual {:.1e}",
            self.number, self.energy, self.residual
        )
    }
}

/// Turns the result of each Fock build into the density for the next.
pub struct Solver {
    core: Matrix,
    /// The square root of the overlap and its inverse, which lead to an orthonormal basis.
    overlap_root: Matrix,
    inverse_root: Matrix,
    nuclear_repulsion: f64,
    occupied: usize,
    density: Matrix,
    diis: Diis,
    iterations: usize,
}

impl Solver {
    pub fn new(molecule: &Molecule, basis: &Basis) -> Result<Self, SolverError> {
        let (overlap, core) = overlap_and_core(molecule, basis);
        let overlap = Eigen::new(overlap);
        let eigenvalue = overlap.values[0];
        if eigenvalue < MIN_OVERLAP_EIGENVALUE {
            return Err(SolverError::DependentBasis { eigenvalue });
        }
        Ok(Self {
            core,
            overlap_root: overlap.map(|_, value| value.sqrt()),
            inverse_root: overlap.map(|_, value| 1.0 / value.sqrt()),
            nuclear_repulsion: molecule.nuclear_repulsion(),
            occupied: molecule.electrons() / 2,
            density: atomic_densities(molecule, basis),
            diis: Diis::default(),
            iterations: 0,
        })
    }

    /// The density of both spins, for the next Fock build.
    pub fn density(&self) -> &Matrix {
        &self.density
    }

    /// Takes the sum of all tasks' Fock tiles for the current density, and improves the density.
    pub fn step(&mut self, contributions: &Matrix) -> Result<Iteration, SolverError> {
        let order = self.core.order();
        let fock = Matrix::from_fn(order, |i, j| {
            self.core[i][j] + (contributions[i][j] + contributions[j][i])
        });
        let electronic = 0.5 * (self.density.dot(&self.core) + self.density.dot(&fock));

        let fock = sandwich(&self.inverse_root, &fock);
        let density = sandwich(&self.overlap_root, &self.density);
        let product = &fock * &density;
        let residual = Matrix::from_fn(order, |i, j| product[i][j] - product[j][i]);

        self.iterations += 1;
        // The guess does not come from orbitals, so its residual says nothing.
        let is_guess = self.iterations == 1;
        let norm = residual.norm();
        let iteration = Iteration {
            number: self.iterations,
            energy: electronic + self.nuclear_repulsion,
            residual: norm,
            converged: !is_guess
                && norm < RESIDUAL_TOLERANCE
                && self.fills_lowest_orbitals(&fock, &density),
        };
        if iteration.converged {
            return Ok(iteration);
        }
        if self.iterations >= MAX_ITERATIONS || !norm.is_finite() {
            return Err(SolverError::NotConverged(iteration));
        }

        let orbitals = Eigen::new(if is_guess {
            fock
        } else {
            self.diis.extrapolate(fock, residual)
        });
        let density = orbitals.map(|index, _| if index < self.occupied { 2.0 } else { 0.0 });
        self.density = sandwich(&self.inverse_root, &density);
        Ok(iteration)
    }

    /// A density that leaves a lower orbital empty commutes with its Fock matrix too.
    fn fills_lowest_orbitals(&self, fock: &Matrix, density: &Matrix) -> bool {
        let energies = Eigen::new(fock.clone()).values;
        let lowest: f64 = energies[..self.occupied].iter().sum();
        density.dot(fock) - 2.0 * lowest < AUFBAU_TOLERANCE
    }
}

fn sandwich(outer: &Matrix, inner: &Matrix) -> Matrix {
    &(outer * inner) * outer
}

/// The initial guess: spherical, neutral atoms. Starting from the core Hamiltonian instead
/// would lead N2, among others, to an excited state.
fn atomic_densities(molecule: &Molecule, basis: &Basis) -> Matrix {
    let mut density = Matrix::zeros(basis.functions());
    for (atom, block) in molecule.atoms().iter().zip(&basis.blocks) {
        let electrons = atom.atomic_number as f64;
        let in_1s = electrons.min(2.0);
        let in_2s = (electrons - in_1s).min(2.0);
        let in_2p = (electrons - in_1s - in_2s) / 3.0;
        let occupations = [in_1s, in_2s, in_2p, in_2p, in_2p];
        for (function, occupation) in block.functions.clone().zip(occupations) {
            density[function][function] = occupation;
        }
    }
    density
}
