//! Pulay's direct inversion in the iterative subspace (DIIS).

use std::collections::VecDeque;

use super::eigen::Eigen;
use super::matrix::Matrix;

pub const HISTORY: usize = 8;
/// Residuals count as linearly dependent when their correlations have an eigenvalue below this.
const DEPENDENT: f64 = 1e-10;

struct Trial {
    fock: Matrix,
    residual: Matrix,
}

#[derive(Default)]
pub struct Diis {
    trials: VecDeque<Trial>,
}

impl Diis {
    /// Records a Fock matrix, and returns the mix of recent ones that has the least residual.
    pub fn extrapolate(&mut self, fock: Matrix, residual: Matrix) -> Matrix {
        if residual.norm() == 0.0 {
            return fock;
        }
        let mut mix = Matrix::zeros(fock.order());
        if self.trials.len() == HISTORY {
            self.trials.pop_front();
        }
        self.trials.push_back(Trial { fock, residual });
        let weights = loop {
            let residual = |at: usize| &self.trials[at].residual;
            let products = Matrix::from_fn(self.trials.len(), |i, j| residual(i).dot(residual(j)));
            match weights(&products) {
                Some(weights) => break weights,
                None => self.trials.pop_front(),
            };
        };
        for (weight, trial) in weights.into_iter().zip(&self.trials) {
            mix.add_scaled(weight, &trial.fock);
        }
        mix
    }
}

/// The weights of the best mix, which sum to one, for residuals with these dot `products`. There
/// are none if the residuals are linearly dependent.
pub fn weights(products: &Matrix) -> Option<Vec<f64>> {
    // Residuals span many orders of magnitude, so compare their directions only.
    let norms: Vec<_> = (0..products.order())
        .map(|i| products[i][i].sqrt())
        .collect();
    let correlations = Eigen::new(Matrix::from_fn(norms.len(), |i, j| {
        products[i][j] / (norms[i] * norms[j])
    }));
    if correlations.values[0] < DEPENDENT {
        return None;
    }
    let inverse = correlations.map(|_, value| 1.0 / value);
    let weight = |i: usize| {
        let row = inverse[i].iter().zip(&norms);
        row.map(|(element, norm)| element / norm).sum::<f64>() / norms[i]
    };
    let total: f64 = (0..norms.len()).map(weight).sum();
    Some((0..norms.len()).map(|i| weight(i) / total).collect())
}
