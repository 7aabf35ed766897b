//! Products of two shells, expanded in Hermite Gaussians once for all integrals.

use std::array;
use std::ops::Range;

use super::basis::{Primitive, Shell};
use super::hermite;
use super::molecule::{Vector, difference, norm_squared};

/// Products of two Gaussians with no coefficient above this are dropped.
const NEGLIGIBLE: f64 = 1e-15;

/// The powers of x, y and z in the functions of a shell.
const POWERS: [[usize; 3]; 4] = [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]];

/// The most products of functions in a pair of shells.
pub const MAX_PRODUCTS: usize = POWERS.len() * POWERS.len();

/// The share of one Hermite Gaussian in one product of functions.
pub struct Term {
    /// Counts through the pair's rows and columns in row-major order.
    pub product: u8,
    pub hermite: u8,
    pub coefficient: f64,
}

/// The product of two Gaussians, which is a Gaussian between them.
pub struct PrimitivePair {
    pub exponent: f64,
    pub centre: Vector,
    pub terms: Vec<Term>,
}

pub struct ShellPair {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub degree: usize,
    pub primitives: Vec<PrimitivePair>,
}

impl ShellPair {
    pub fn new(a: &Shell, b: &Shell) -> Self {
        let mut primitives = Vec::new();
        for of_a in &a.primitives {
            for of_b in &b.primitives {
                let pair = expand(a, of_a, b, of_b);
                if pair.terms.iter().any(|t| t.coefficient.abs() > NEGLIGIBLE) {
                    primitives.push(pair);
                }
            }
        }
        Self {
            rows: a.functions.clone(),
            columns: b.functions.clone(),
            degree: a.degree() + b.degree(),
            primitives,
        }
    }

    /// The row and column of each product, in the order of [`Term::product`].
    pub fn products(&self) -> impl Iterator<Item = (usize, usize)> {
        let rows = self.rows.clone();
        rows.flat_map(|row| self.columns.clone().map(move |column| (row, column)))
    }
}

fn expand(a: &Shell, of_a: &Primitive, b: &Shell, of_b: &Primitive) -> PrimitivePair {
    let exponent = of_a.exponent + of_b.exponent;
    let apart = difference(b.centre, a.centre);
    let decay = (-of_a.exponent * of_b.exponent / exponent * norm_squared(apart)).exp();
    let from_a = apart.map(|length| length * of_b.exponent / exponent);
    let from_b = difference(from_a, apart);
    let half = 0.5 / exponent;

    let mut terms = Vec::new();
    for (row, a_powers) in POWERS[..a.functions.len()].iter().enumerate() {
        for (column, b_powers) in POWERS[..b.functions.len()].iter().enumerate() {
            let scale = decay * of_a.coefficients[row.min(1)] * of_b.coefficients[column.min(1)];
            let [x, y, z] = array::from_fn(|axis| {
                let (pa, pb) = (from_a[axis], from_b[axis]);
                match (a_powers[axis], b_powers[axis]) {
                    (0, 0) => [1.0, 0.0, 0.0],
                    (_, 0) => [pa, half, 0.0],
                    (0, _) => [pb, half, 0.0],
                    _ => [pa * pb + half, (pa + pb) * half, half * half],
                }
            });
            for &[t, u, v] in &hermite::ORDERS[..hermite::PER_PAIR] {
                let coefficient = scale * x[t] * y[u] * z[v];
                if coefficient != 0.0 {
                    terms.push(Term {
                        product: (row * b.functions.len() + column) as u8,
                        hermite: hermite::index([t, u, v]) as u8,
                        coefficient,
                    });
                }
            }
        }
    }
    PrimitivePair {
        exponent,
        centre: array::from_fn(|axis| a.centre[axis] + from_a[axis]),
        terms,
    }
}
