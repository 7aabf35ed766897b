//! Electron repulsion integrals.

use std::f64::consts::PI;

use super::hermite;
use super::molecule::difference;
use super::shell_pair::{MAX_PRODUCTS, ShellPair};

/// Integrals (ij|kl), indexed by the product ij and then by the product kl.
pub type Quartet = [[f64; MAX_PRODUCTS]; MAX_PRODUCTS];

pub fn repulsion(bra: &ShellPair, ket: &ShellPair) -> Quartet {
    // Constant degrees let the compiler unroll the recurrences.
    let kernels = [
        [kernel::<0, 0>, kernel::<0, 1>, kernel::<0, 2>],
        [kernel::<1, 0>, kernel::<1, 1>, kernel::<1, 2>],
        [kernel::<2, 0>, kernel::<2, 1>, kernel::<2, 2>],
    ];
    kernels[bra.degree][ket.degree](bra, ket)
}

/// The Schwarz bound: no integral of two pairs exceeds the product of their bounds.
pub fn schwarz_bound(pair: &ShellPair) -> f64 {
    let integrals = repulsion(pair, pair);
    let diagonal = (0..MAX_PRODUCTS).map(|product| integrals[product][product]);
    diagonal.fold(0.0, f64::max).sqrt()
}

fn kernel<const BRA: usize, const KET: usize>(bra: &ShellPair, ket: &ShellPair) -> Quartet {
    let prefactor = 2.0 * PI * PI * PI.sqrt();
    let mut integrals = [[0.0; MAX_PRODUCTS]; MAX_PRODUCTS];
    let mut coulomb = [0.0; hermite::ALL];
    for p in &bra.primitives {
        // Between each product of the ket, fully contracted, and each Hermite Gaussian of `p`.
        let mut partial = [[0.0; hermite::PER_PAIR]; MAX_PRODUCTS];
        for q in &ket.primitives {
            let (product, sum) = (p.exponent * q.exponent, p.exponent + q.exponent);
            let scale = prefactor / (product * sum.sqrt());
            let separation = difference(p.centre, q.centre);
            hermite::coulomb(BRA + KET, product / sum, separation, scale, &mut coulomb);
            for term in &q.terms {
                // Moving the ket shortens the separation, so its first derivatives change sign.
                let coefficient = match term.hermite {
                    1..=3 => -term.coefficient,
                    _ => term.coefficient,
                };
                let sums = &hermite::SUM[term.hermite as usize];
                let row = &mut partial[term.product as usize];
                for index in 0..hermite::count(BRA) {
                    row[index] += coefficient * coulomb[sums[index]];
                }
            }
        }
        // A shell of degree 1 has four functions.
        let partial = &partial[..4_usize.pow(KET as u32)];
        for term in &p.terms {
            for (integral, row) in integrals[term.product as usize].iter_mut().zip(partial) {
                *integral += term.coefficient * row[term.hermite as usize];
            }
        }
    }
    integrals
}
