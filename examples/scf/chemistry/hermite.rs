//! Coulomb integrals over Hermite Gaussians, the core of the McMurchie-Davidson scheme.
//!
//! A Hermite Gaussian is a derivative of a Gaussian, of orders (t, u, v) along the three axes.
//! They are numbered by rising degree t + u + v, so those up to any degree form a prefix.

use std::f64::consts::PI;
use std::sync::LazyLock;

use super::molecule::{Vector, norm_squared};

/// Four p functions make degree 4.
const MAX_DEGREE: usize = 4;
pub const ALL: usize = count(MAX_DEGREE);
/// How many Hermite Gaussians the product of two functions can need.
pub const PER_PAIR: usize = count(2);

/// How many Hermite Gaussians have at most this degree.
pub const fn count(degree: usize) -> usize {
    (degree + 1) * (degree + 2) * (degree + 3) / 6
}

pub const fn index([t, u, v]: [usize; 3]) -> usize {
    let degree = t + u + v;
    degree * (degree + 1) * (degree + 2) / 6 + (u + v) * (u + v + 1) / 2 + v
}

/// The inverse of [`index`].
pub const ORDERS: [[usize; 3]; ALL] = {
    let mut table = [[0; 3]; ALL];
    let base = MAX_DEGREE + 1;
    let mut digits = 0;
    while digits < base.pow(3) {
        let orders = [digits % base, digits / base % base, digits / base / base];
        if index(orders) < ALL {
            table[index(orders)] = orders;
        }
        digits += 1;
    }
    table
};

/// The index of the Hermite Gaussian whose orders are the sums of two others'.
pub static SUM: [[usize; PER_PAIR]; PER_PAIR] = {
    let mut table = [[0; PER_PAIR]; PER_PAIR];
    let mut cell = 0;
    while cell < PER_PAIR * PER_PAIR {
        let (row, column) = (cell / PER_PAIR, cell % PER_PAIR);
        let (a, b) = (ORDERS[row], ORDERS[column]);
        table[row][column] = index([a[0] + b[0], a[1] + b[1], a[2] + b[2]]);
        cell += 1;
    }
    table
};

/// For each index: an axis with an order n > 0, the indices with orders n - 1 and n - 2 on
/// that axis, and the factor n - 1.
static RECURRENCE: [(usize, usize, usize, f64); ALL] = {
    let mut table = [(0, 0, 0, 0.0); ALL];
    let mut target = 1;
    while target < ALL {
        let mut orders = ORDERS[target];
        let mut axis = 0;
        while orders[axis] == 0 {
            axis += 1;
        }
        orders[axis] -= 1;
        let (one_lower, factor) = (index(orders), orders[axis] as f64);
        orders[axis] = orders[axis].saturating_sub(1);
        table[target] = (axis, one_lower, index(orders), factor);
        target += 1;
    }
    table
};

/// Fills `integrals` up to `degree` with `scale` times the derivatives of F0(exponent r²)
/// at r = `separation`.
#[inline(always)]
pub fn coulomb(
    degree: usize,
    exponent: f64,
    separation: Vector,
    mut scale: f64,
    integrals: &mut [f64; ALL],
) {
    let mut seeds = boys(degree, exponent * norm_squared(separation));
    for seed in &mut seeds[..=degree] {
        *seed *= scale;
        scale *= -2.0 * exponent;
    }
    integrals[0] = seeds[degree];
    for reached in 1..=degree {
        // Going down lets each level overwrite the one that it is made from.
        for target in (1..count(reached)).rev() {
            let (axis, one_lower, two_lower, factor) = RECURRENCE[target];
            integrals[target] =
                separation[axis] * integrals[one_lower] + factor * integrals[two_lower];
        }
        integrals[0] = seeds[degree - reached];
    }
}

/// From here on, exp(-x) is lost in rounding and the asymptotic form is exact.
const GRID_END: usize = 40;
const GRID_DENSITY: usize = 16;
const TAYLOR_FACTORS: [f64; 6] = [1.0, 1.0, 1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0];
const GRID_ORDERS: usize = MAX_DEGREE + TAYLOR_FACTORS.len();

static GRID: LazyLock<Vec<[f64; GRID_ORDERS]>> = LazyLock::new(|| {
    (0..=GRID_END * GRID_DENSITY)
        .map(|point| {
            let x = point as f64 / GRID_DENSITY as f64;
            let mut row = [boys_series(GRID_ORDERS - 1, x); GRID_ORDERS];
            for n in (0..GRID_ORDERS - 1).rev() {
                row[n] = (2.0 * x * row[n + 1] + (-x).exp()) / (2 * n + 1) as f64;
            }
            row
        })
        .collect()
});

/// The Boys functions F0 to F`degree`: Fn(x) integrates t^2n exp(-x t²) from 0 to 1.
#[inline(always)]
fn boys(degree: usize, x: f64) -> [f64; MAX_DEGREE + 1] {
    let mut values = [0.0; MAX_DEGREE + 1];
    if x < GRID_END as f64 {
        let point = (x * GRID_DENSITY as f64 + 0.5) as u32;
        let step = f64::from(point) / GRID_DENSITY as f64 - x;
        let row = &GRID[point as usize];
        for n in 0..=degree {
            for (k, factor) in TAYLOR_FACTORS.iter().enumerate().rev() {
                values[n] = values[n] * step + row[n + k] * factor;
            }
        }
    } else {
        let inverse = 1.0 / x;
        values[0] = 0.5 * (PI * inverse).sqrt();
        for n in 1..=degree {
            values[n] = values[n - 1] * (n as f64 - 0.5) * inverse;
        }
    }
    values
}

fn boys_series(n: usize, x: f64) -> f64 {
    let mut denominator = (2 * n + 1) as f64;
    let mut term = 1.0 / denominator;
    let mut sum = 0.0;
    while term > sum * f64::EPSILON {
        sum += term;
        denominator += 2.0;
        term *= 2.0 * x / denominator;
    }
    sum * (-x).exp()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn boys_functions_match_their_series() {
        for x in (0..500).map(|step| f64::from(step) * 0.1237) {
            for (n, value) in boys(MAX_DEGREE, x).into_iter().enumerate() {
                let ratio = value / boys_series(n, x);
                assert!((ratio - 1.0).abs() < 1e-11, "F{n}({x}) is off by {ratio}");
            }
        }
    }
}
