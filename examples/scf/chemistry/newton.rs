//! Steps that always lower the energy, by its first and second derivatives.
//!
//! A step mixes each occupied orbital with each empty one, and is a list of those angles. A product
//! with the matrix of second derivatives, the Hessian, takes one Fock build.

use super::eigen::Eigen;
use super::matrix::Matrix;
use super::solver::{Solver, SolverError, State};

/// Energies that differ by less than this, in hartree, are equal but for rounding.
pub const NOISE: f64 = 1e-10;
/// The norm of the longest step.
const LONGEST_STEP: f64 = 0.5;
/// A curvature below this marks a saddle point.
const NEGATIVE: f64 = -1e-5;
const MAX_VECTORS: usize = 40;

type Product<'a> = &'a mut dyn FnMut(&[f64]) -> Result<Vec<f64>, SolverError>;

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add_scaled(sums: &mut [f64], scale: f64, values: &[f64]) {
    (sums.iter_mut().zip(values)).for_each(|(sum, value)| *sum += scale * value);
}

/// Davidson's method: the lowest eigenvalue of a symmetric matrix with about this `diagonal`, and
/// its vector.
fn lowest_eigenpair(
    product: Product,
    diagonal: &[f64],
    mut trial: Vec<f64>,
    tolerance: f64,
) -> Result<(f64, Vec<f64>), SolverError> {
    let (mut basis, mut images) = (Vec::<Vec<f64>>::new(), Vec::new());
    let mut lowest = (0.0, trial.clone());
    while basis.len() < MAX_VECTORS {
        let length = dot(&trial, &trial).sqrt();
        // The second pass removes what rounding has left in the first.
        for known in basis.iter().chain(&basis) {
            let overlap = dot(known, &trial);
            add_scaled(&mut trial, -overlap, known);
        }
        let new = dot(&trial, &trial).sqrt();
        if new <= 1e-10 * length {
            break;
        }
        basis.push(trial.iter().map(|value| value / new).collect());
        images.push(product(&basis[basis.len() - 1])?);
        let within = |i: usize, j: usize| dot(&basis[i.min(j)], &images[i.max(j)]);
        let Eigen { values, vectors } = Eigen::new(Matrix::from_fn(basis.len(), within));
        let (mut vector, mut residual) = (vec![0.0; trial.len()], vec![0.0; trial.len()]);
        for (at, &weight) in vectors[0].iter().enumerate() {
            add_scaled(&mut vector, weight, &basis[at]);
            add_scaled(&mut residual, weight, &images[at]);
        }
        add_scaled(&mut residual, -values[0], &vector);
        lowest = (values[0], vector);
        if dot(&residual, &residual).sqrt() <= tolerance {
            break;
        }
        let corrections = residual.iter().zip(diagonal);
        trial = (corrections.map(|(at, diagonal)| at / (diagonal - values[0]).abs().max(0.1)))
            .collect();
    }
    Ok(lowest)
}

/// A state of lower energy. There is none only if `state` is stationary and a minimum.
pub fn descend(
    solver: &mut Solver,
    state: &State,
    is_stationary: bool,
) -> Result<Option<State>, SolverError> {
    let (orbitals, occupied, order) = (state.orbitals(), solver.occupied, state.fock.order());
    let pairs: Vec<_> = (0..occupied)
        .flat_map(|i| (occupied..order).map(move |a| (i, a)))
        .collect();
    let between_orbitals = |matrix: &Matrix| &(&orbitals * matrix) * &orbitals.transposed();
    // The first-order change of the projector onto the occupied orbitals.
    let change = |angles: &[f64]| {
        let mut mixing = Matrix::zeros(order);
        for (&(i, a), &angle) in pairs.iter().zip(angles) {
            (mixing[i][a], mixing[a][i]) = (angle, angle);
        }
        &(&orbitals.transposed() * &mixing) * &orbitals
    };
    let fock = between_orbitals(&state.fock);
    let gradient: Vec<_> = pairs.iter().map(|&(i, a)| 4.0 * fock[i][a]).collect();
    let gaps: Vec<_> = pairs
        .iter()
        .map(|&(i, a)| 4.0 * (fock[a][a] - fock[i][i]))
        .collect();
    let mut hessian = |angles: &[f64]| {
        let response = between_orbitals(&solver.repulsion(&change(angles))?);
        let row =
            |(at, &(i, a)): (usize, &(usize, usize))| gaps[at] * angles[at] + 8.0 * response[i][a];
        Ok(pairs.iter().enumerate().map(row).collect::<Vec<_>>())
    };
    let (direction, mut length) = if is_stationary {
        // A start without any symmetry finds a way down that breaks one.
        let start = (0..gaps.len()).map(|at| (1.0 + at as f64).sin() / (gaps[at].powi(2) + 0.1));
        match lowest_eigenpair(&mut hessian, &gaps, start.collect(), 1e-4)? {
            (..NEGATIVE, direction) => (direction, LONGEST_STEP),
            _ => return Ok(None),
        }
    } else {
        // Bordering the Hessian with the gradient gives Newton's step near a minimum, and a way
        // down everywhere else.
        let bordered = &mut |vector: &[f64]| {
            let (angles, border) = vector.split_at(gaps.len());
            let mut image = match dot(angles, angles) {
                0.0 => angles.to_vec(),
                _ => hessian(angles)?,
            };
            add_scaled(&mut image, border[0], &gradient);
            image.push(dot(&gradient, angles));
            Ok(image)
        };
        let start = [vec![0.0; gaps.len()], vec![1.0]].concat();
        let tolerance = 0.01 * dot(&gradient, &gradient).sqrt();
        let (_, mut step) =
            lowest_eigenpair(bordered, &[&gaps[..], &[0.0]].concat(), start, tolerance)?;
        let border = step.pop().expect("it has a border");
        let longest = LONGEST_STEP / dot(&step, &step).sqrt();
        (step, longest.min(1.0 / border.abs()))
    };
    if dot(&gradient, &direction) > 0.0 {
        length = -length;
    }
    let filled = Matrix::from_fn(order, |i, j| -f64::from(i == j && i < occupied));
    let filled = &(&orbitals.transposed() * &filled) * &orbitals;
    let allowance = if is_stationary { -NOISE } else { NOISE };
    for _ in 0..10 {
        let mut moved = filled.clone();
        moved.add_scaled(-length, &change(&direction));
        let next = solver.fill_lowest(moved)?;
        if next.energy < state.energy + allowance {
            return Ok(Some(next));
        }
        length /= 2.0;
    }
    Ok((!is_stationary).then(|| state.clone()))
}
