//! The unknowns of the equations, and their extrapolation.

use std::collections::VecDeque;

use farspan::array::GlobalArray;
use farspan::array::ndarray::{Ix2, Ix4};
use farspan::{Result, Team};

use crate::chemistry::{Matrix, diis};

pub struct Amplitudes {
    /// By occupied orbital, and empty one.
    pub singles: GlobalArray<f64, Ix2>,
    /// By two occupied orbitals, and the empty ones that their electrons go to.
    pub doubles: GlobalArray<f64, Ix4>,
}

impl Amplitudes {
    pub fn new(team: &Team, [occupied, empty]: [usize; 2]) -> Result<Self> {
        Ok(Self {
            singles: GlobalArray::new(team, [occupied, empty])?,
            doubles: GlobalArray::new(team, [occupied, occupied, empty, empty])?,
        })
    }

    pub fn zeros_like(&self) -> Result<Self> {
        Ok(Self {
            singles: self.singles.zeros_like()?,
            doubles: self.doubles.zeros_like()?,
        })
    }

    pub fn add(&mut self, scale: f64, other: &Self) -> Result<()> {
        self.singles.add(scale, &other.singles)?;
        self.doubles.add(scale, &other.doubles)
    }

    pub fn dot(&self, other: &Self) -> Result<f64> {
        Ok(self.singles.dot(&other.singles)? + self.doubles.dot(&other.doubles)?)
    }
}

struct Trial {
    amplitudes: Amplitudes,
    change: Amplitudes,
    /// Of its change with its own, and then with those before it, from the latest back.
    products: Vec<f64>,
}

/// Pulay's extrapolation, as in the Hartree-Fock run.
#[derive(Default)]
pub struct Diis {
    /// The latest first.
    trials: VecDeque<Trial>,
}

impl Diis {
    /// Records amplitudes and the change that led to them, and returns the best mix of recent ones.
    pub fn extrapolate(
        &mut self,
        amplitudes: Amplitudes,
        change: Amplitudes,
    ) -> Result<Amplitudes> {
        let (trials, mut mix) = (&mut self.trials, amplitudes.zeros_like()?);
        trials.truncate(diis::HISTORY - 1);
        let changes = [&change]
            .into_iter()
            .chain(trials.iter().map(|trial| &trial.change));
        let products = changes
            .map(|other| change.dot(other))
            .collect::<Result<_>>()?;
        trials.push_front(Trial {
            amplitudes,
            change,
            products,
        });
        // A dot product has the same bits on every rank, so all drop the same trials.
        let weights = loop {
            let product = |i: usize, j: usize| trials[i.min(j)].products[i.abs_diff(j)];
            match diis::weights(&Matrix::from_fn(trials.len(), product)) {
                Some(weights) => break weights,
                None => trials.pop_back(),
            };
        };
        for (weight, trial) in weights.into_iter().zip(trials) {
            mix.add(weight, &trial.amplitudes)?;
        }
        Ok(mix)
    }
}
