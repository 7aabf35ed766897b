//! Overlap, kinetic energy and nuclear attraction integrals.

use std::array;
use std::f64::consts::PI;

use super::basis::{Basis, Shell};
use super::hermite;
use super::matrix::Matrix;
use super::molecule::{Molecule, difference, norm_squared};
use super::shell_pair::{MAX_PRODUCTS, ShellPair};

/// The overlap matrix and the core Hamiltonian.
pub fn overlap_and_core(molecule: &Molecule, basis: &Basis) -> (Matrix, Matrix) {
    let mut overlap = Matrix::zeros(basis.functions());
    let mut core = overlap.clone();
    let shells: Vec<_> = basis.blocks.iter().flat_map(|b| &b.shells).collect();
    for (index, a) in shells.iter().enumerate() {
        for b in &shells[..=index] {
            let pair = ShellPair::new(a, b);
            for ((i, j), attraction) in pair.products().zip(attraction(molecule, &pair)) {
                let (shared, kinetic) =
                    overlap_and_kinetic(a, i - pair.rows.start, b, j - pair.columns.start);
                for (row, column) in [(i, j), (j, i)] {
                    overlap[row][column] = shared;
                    core[row][column] = kinetic + attraction;
                }
            }
        }
    }
    (overlap, core)
}

/// For function `i` of `a` and `j` of `b`, where 0 is s and 1 to 3 are p.
fn overlap_and_kinetic(a: &Shell, i: usize, b: &Shell, j: usize) -> (f64, f64) {
    let apart = difference(b.centre, a.centre);
    let (mut overlap, mut kinetic) = (0.0, 0.0);
    for of_a in &a.primitives {
        for of_b in &b.primitives {
            let exponent = of_a.exponent + of_b.exponent;
            let reduced = of_a.exponent * of_b.exponent / exponent;
            let scale = of_a.coefficients[i.min(1)]
                * of_b.coefficients[j.min(1)]
                * (PI / exponent).powf(1.5)
                * (-reduced * norm_squared(apart)).exp();
            // Both integrals factor into axes; these are the Obara-Saika relations for one.
            let [(sx, tx), (sy, ty), (sz, tz)] = array::from_fn(|axis| {
                let pa = apart[axis] * of_b.exponent / exponent;
                let pb = pa - apart[axis];
                let t = reduced * (1.0 - 2.0 * reduced * apart[axis] * apart[axis]);
                match (i == axis + 1, j == axis + 1) {
                    (false, false) => (1.0, t),
                    (true, false) => (pa, pa * (t + 2.0 * reduced)),
                    (false, true) => (pb, pb * (t + 2.0 * reduced)),
                    (true, true) => {
                        let s = pa * pb + 0.5 / exponent;
                        (s, s * (t + 2.0 * reduced) + 2.0 * reduced * pa * pb)
                    }
                }
            });
            overlap += scale * sx * sy * sz;
            kinetic += scale * (tx * sy * sz + sx * ty * sz + sx * sy * tz);
        }
    }
    (overlap, kinetic)
}

fn attraction(molecule: &Molecule, pair: &ShellPair) -> [f64; MAX_PRODUCTS] {
    let mut integrals = [0.0; MAX_PRODUCTS];
    let mut coulomb = [0.0; hermite::ALL];
    for primitive in &pair.primitives {
        let exponent = primitive.exponent;
        for atom in molecule.atoms() {
            let separation = difference(primitive.centre, atom.position);
            let scale = -2.0 * PI / exponent * atom.atomic_number as f64;
            hermite::coulomb(pair.degree, exponent, separation, scale, &mut coulomb);
            for term in &primitive.terms {
                integrals[term.product as usize] +=
                    term.coefficient * coulomb[term.hermite as usize];
            }
        }
    }
    integrals
}
