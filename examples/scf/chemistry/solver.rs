//! The self-consistent field iteration, apart from the Fock build.

use std::fmt;

use super::basis::Basis;
use super::diis::Diis;
use super::eigen::Eigen;
use super::matrix::Matrix;
use super::molecule::Molecule;
use super::newton;
use super::one_electron::overlap_and_core;

/// After this many iterations, extrapolation gives way to Newton's method.
const DIIS_ITERATIONS: usize = 30;
const MAX_ITERATIONS: usize = 200;
/// In hartree. With a smaller gap above the occupied orbitals, as in a stretched bond, a solution
/// is often only a saddle point, and is searched for a way down.
const SAFE_GAP: f64 = 0.5;
const MIN_OVERLAP_EIGENVALUE: f64 = 1e-8;

#[derive(Debug)]
pub enum SolverError {
    DependentBasis { eigenvalue: f64 },
    NotConverged(Iteration),
    Build(Box<dyn std::error::Error + Send + Sync>),
}

impl fmt::Display for SolverError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DependentBasis { eigenvalue } => write!(
                formatter,
                "the atoms are so close that the basis is linearly dependent \
                 (overlap eigenvalue {eigenvalue:.1e}); are the coordinates in ångström?"
            ),
            Self::Build(error) => error.fmt(formatter),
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

/// The sum of all tasks' Fock tiles, for a symmetric density of both spins.
pub type Build<'a> = &'a mut dyn FnMut(&Matrix) -> Result<Matrix, SolverError>;

/// The converged wave function, in the basis of the atoms' functions.
#[allow(dead_code, reason = "the ccsd example goes on from it")]
pub struct Solution {
    pub energy: f64,
    /// One in each row, the occupied ones first.
    pub orbitals: Matrix,
    /// The kinetic energy and the attraction of the nuclei.
    pub core: Matrix,
}

/// A density and what follows from it, in the orthonormal basis.
#[derive(Clone)]
pub(super) struct State {
    density: Matrix,
    pub(super) fock: Matrix,
    pub(super) energy: f64,
}

impl State {
    fn residual(&self) -> Matrix {
        let product = &self.fock * &self.density;
        Matrix::from_fn(product.order(), |i, j| product[i][j] - product[j][i])
    }

    /// The occupied orbitals and then the empty ones, each set diagonalizing the Fock matrix.
    pub(super) fn orbitals(&self) -> Matrix {
        let (density, fock, order) = (&self.density, &self.fock, self.fock.order());
        let occupied = Matrix::from_fn(order, |i, j| 0.5 * density[i][j]);
        let empty = Matrix::from_fn(order, |i, j| f64::from(i == j) - occupied[i][j]);
        let mut apart = sandwich(&occupied, fock);
        apart.add_scaled(1.0, &sandwich(&empty, fock));
        apart.add_scaled(-2.0 * fock.norm(), &occupied);
        Eigen::new(apart).vectors
    }
}

/// Finds the lowest closed-shell state: by extrapolation where that works, and else by descent.
pub struct Solver<'a> {
    build: Build<'a>,
    core: Matrix,
    /// The inverse square root of the overlap, which leads to an orthonormal basis.
    inverse_root: Matrix,
    nuclear_repulsion: f64,
    pub(super) occupied: usize,
    guess: Matrix,
}

impl<'a> Solver<'a> {
    pub fn new(molecule: &Molecule, basis: &Basis, build: Build<'a>) -> Result<Self, SolverError> {
        let (overlap, core) = overlap_and_core(molecule, basis);
        let overlap = Eigen::new(overlap);
        let eigenvalue = overlap.values[0];
        if eigenvalue < MIN_OVERLAP_EIGENVALUE {
            return Err(SolverError::DependentBasis { eigenvalue });
        }
        let root = overlap.map(|_, value| value.sqrt());
        Ok(Self {
            build,
            core,
            inverse_root: overlap.map(|_, value| 1.0 / value.sqrt()),
            nuclear_repulsion: molecule.nuclear_repulsion(),
            occupied: molecule.electrons() / 2,
            guess: sandwich(&root, &atomic_densities(molecule, basis)),
        })
    }

    /// The two-electron part of the Fock matrix, which is linear in the density.
    pub(super) fn repulsion(&mut self, density: &Matrix) -> Result<Matrix, SolverError> {
        let sum = (self.build)(&sandwich(&self.inverse_root, density))?;
        let both = Matrix::from_fn(sum.order(), |i, j| sum[i][j] + sum[j][i]);
        Ok(sandwich(&self.inverse_root, &both))
    }

    fn state(&mut self, density: Matrix) -> Result<State, SolverError> {
        let (core, mut fock) = (
            sandwich(&self.inverse_root, &self.core),
            self.repulsion(&density)?,
        );
        fock.add_scaled(1.0, &core);
        Ok(State {
            energy: 0.5 * (density.dot(&core) + density.dot(&fock)) + self.nuclear_repulsion,
            density,
            fock,
        })
    }

    /// The state in which the lowest eigenvectors of `matrix` are occupied.
    pub(super) fn fill_lowest(&mut self, matrix: Matrix) -> Result<State, SolverError> {
        let occupation = |index, _| if index < self.occupied { 2.0 } else { 0.0 };
        self.state(Eigen::new(matrix).map(occupation))
    }

    fn has_safe_gap(&self, state: &State) -> bool {
        let orbitals = state.orbitals();
        let fock = &(&orbitals * &state.fock) * &orbitals.transposed();
        let (last, first) = (self.occupied - 1, self.occupied);
        first == fock.order() || fock[first][first] - fock[last][last] > SAFE_GAP
    }

    /// Iterates until the residual is below `tolerance`. The error of the energy goes with its square.
    pub fn solve(
        mut self,
        tolerance: f64,
        report: &mut dyn FnMut(Iteration),
    ) -> Result<Solution, SolverError> {
        let mut number = 0;
        let mut has_converged = |state: &State| {
            number += 1;
            let iteration = Iteration {
                number,
                energy: state.energy,
                residual: state.residual().norm(),
            };
            report(iteration);
            match number < MAX_ITERATIONS && iteration.residual.is_finite() {
                true => Ok(iteration.residual < tolerance),
                false => Err(SolverError::NotConverged(iteration)),
            }
        };
        // The guess does not come from orbitals, so its residual says nothing.
        let guess = self.state(self.guess.clone())?;
        has_converged(&guess)?;
        let mut state = self.fill_lowest(guess.fock)?;
        let (mut diis, mut lowest) = (Diis::default(), state.clone());
        let mut is_converged = has_converged(&state)?;
        for _ in 2..DIIS_ITERATIONS {
            if is_converged {
                break;
            }
            state = self.fill_lowest(diis.extrapolate(state.fock.clone(), state.residual()))?;
            is_converged = has_converged(&state)?;
            if state.energy < lowest.energy + newton::NOISE {
                lowest = state.clone();
            }
        }
        if !is_converged || lowest.energy < state.energy {
            (state, is_converged) = (lowest, false);
        }
        while !(is_converged && self.has_safe_gap(&state)) {
            let Some(lower) = newton::descend(&mut self, &state, is_converged)? else {
                break;
            };
            state = lower;
            is_converged = has_converged(&state)?;
        }
        Ok(Solution {
            energy: state.energy,
            orbitals: &state.orbitals() * &self.inverse_root,
            core: self.core,
        })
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
