//! Matrix products and a tensor contraction, beside faer on one core.

use faer::{Accum, Mat, Par};
use farspan::array::ndarray::Ix4;
use farspan::array::{GlobalArray, s};
use farspan::{Result, Team};

use crate::{Matrix, time};

const ORDER: usize = 4096;
/// Four axes of this length have as many elements as a matrix.
const AXIS: usize = 64;
const THIN: [usize; 2] = [16, 1_000_000];
const ROUNDS: usize = 3;

/// Each case's name, and the case whose time, halved if it is on one core, it is set beside.
pub const CASES: [(&str, usize); 9] = [
    ("faer on one core", 0),
    ("faer on both cores apart", 0),
    ("matmul", 0),
    ("matmul, a transposed", 0),
    ("matmul, b transposed", 0),
    ("ijcd,abcd->ijab", 2),
    ("icjd,dacb->ijab", 2),
    ("thin: faer on one core", 7),
    ("thin: matmul", 7),
];

/// It is symmetric, so that transposes give the same product.
fn value(row: usize, column: usize) -> f64 {
    ((row + column + row * column) % 17) as f64 - 8.0
}

fn filled(world: &Team, shape: [usize; 2]) -> Result<Matrix> {
    let mut matrix = Matrix::new(world, shape)?;
    matrix.fill_with(|at| value(at[0], at[1])).map(|()| matrix)
}

fn gemm(acts: bool, into: &mut Mat<f64>, a: &Mat<f64>, b: &Mat<f64>) -> Result<()> {
    if acts {
        faer::linalg::matmul::matmul(into.as_mut(), Accum::Replace, a, b, 1.0, Par::Seq);
    }
    Ok(())
}

fn check(product: &Matrix, expected: &Mat<f64>) -> Result<()> {
    if product.team().rank() == 0 {
        let product = product.get(s![.., ..])?;
        assert!(product.indexed_iter().all(|(at, &x)| x == expected[at]));
    }
    Ok(())
}

/// Prints the seconds of each of `CASES`.
pub fn measure(world: &Team) -> Result<()> {
    let (serial, is_first) = (Mat::from_fn(ORDER, ORDER, value), world.rank() == 0);
    let (mut expected, mut c) = (Mat::zeros(ORDER, ORDER), Matrix::new(world, [ORDER; 2])?);
    let (a, b) = (filled(world, [ORDER; 2])?, filled(world, [ORDER; 2])?);
    let mut tensor = GlobalArray::<f64, Ix4>::new(world, [AXIS; 4])?;
    let (mut ones, mut contracted) = (tensor.zeros_like()?, tensor.zeros_like()?);
    tensor.fill_with(|at| value(at[0] * AXIS + at[1], at[2] * AXIS + at[3]))?;
    ones.fill(1.0)?;
    let total = tensor.sum()? * ORDER as f64;
    let [side, terms] = THIN;
    let (wide, tall) = (filled(world, [side, terms])?, filled(world, [terms, side])?);
    let thin_factors = [(side, terms), (terms, side)].map(|at| Mat::from_fn(at.0, at.1, value));
    let (mut thin_expected, mut thin) = (Mat::zeros(side, side), Matrix::new(world, [side; 2])?);

    let mut best = [f64::MAX; CASES.len()];
    for _ in 0..ROUNDS {
        let mut slots = best.iter_mut();
        let mut keep = |seconds: Result<f64>| {
            let best = slots.next().expect("a case");
            seconds.map(|seconds| *best = best.min(seconds))
        };
        keep(time(world, || {
            gemm(is_first, &mut expected, &serial, &serial)
        }))?;
        // Each core does a whole product, which is twice its share.
        keep(time(world, || gemm(true, &mut expected, &serial, &serial)).map(|both| both / 2.0))?;
        for (a, b) in [
            (a.as_patch(), b.as_patch()),
            (a.t(), b.as_patch()),
            (a.as_patch(), b.t()),
        ] {
            keep(time(world, || c.as_patch_mut().matmul(1.0, a, b, 0.0)))?;
            check(&c, &expected)?;
        }
        for (pattern, _) in &CASES[5..7] {
            keep(time(world, || {
                contracted.contract(pattern, 1.0, &tensor, &ones, 0.0)
            }))?;
            assert_eq!(contracted.sum()?, total);
        }
        let [left, right] = &thin_factors;
        keep(time(world, || {
            gemm(is_first, &mut thin_expected, left, right)
        }))?;
        keep(time(world, || thin.matmul(1.0, &wide, &tall, 0.0)))?;
        check(&thin, &thin_expected)?;
    }
    best.iter()
        .filter(|_| is_first)
        .for_each(|seconds| println!("{seconds}"));
    Ok(())
}
