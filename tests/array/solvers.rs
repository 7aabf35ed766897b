//! The solvers, against faer's eigenvalues and the equations that define their results.

use farspan::array::ndarray::{Array2, Ix2, LinalgScalar};
use farspan::array::{Distribution, Float, GlobalArray, Norm, Patch, s};
use farspan::{Complex32, Complex64, Error, Result, Team};
use fastrand::Rng;

use crate::embedded::Embedded;
use crate::random::for_each_seed;
use crate::refusals::assert_refused;

pub trait Number: Float + LinalgScalar {
    const TOLERANCE: f64;
    fn new(value: Complex64) -> Self;
    fn wide(self) -> Complex64;
}

macro_rules! numbers {
    ($($type:ty: $tolerance:expr, $new:expr, $wide:expr;)*) => {$(
        impl Number for $type {
            const TOLERANCE: f64 = $tolerance;
            fn new(value: Complex64) -> Self {
                $new(value)
            }
            fn wide(self) -> Complex64 {
                $wide(self)
            }
        }
    )*};
}

numbers! {
    f32: 1e-4, |z: Complex64| z.re as f32, |x: f32| f64::from(x).into();
    f64: 1e-12, |z: Complex64| z.re, Complex64::from;
    Complex32: 1e-4, |z: Complex64| Self::new(z.re as f32, z.im as f32), |z: Self| Complex64::new(z.re.into(), z.im.into());
    Complex64: 1e-12, std::convert::identity, std::convert::identity;
}

type Model = Array2<Complex64>;

fn number<T: Number>(rng: &mut Rng) -> T {
    T::new(Complex64::new(rng.f64() - 0.5, rng.f64() - 0.5))
}

fn adjoint(matrix: &Model) -> Model {
    matrix.t().mapv(|z| z.conj())
}

fn model<T: Number>(patch: Patch<T>) -> Result<Model> {
    let values = patch.to_array()?.mapv(T::wide);
    let shape = [patch.shape()[0], patch.shape().get(1).copied().unwrap_or(1)];
    Ok(values.into_shape_with_order(shape).unwrap())
}

/// Collective. A patch that holds `values`.
fn holding<T: Number>(team: &Team, rng: &mut Rng, values: &Model) -> Result<Embedded<T>> {
    let mut matrix = Embedded::new(team, rng, values.shape(), number)?;
    matrix
        .assign(&values.mapv(T::new).into_dyn())
        .map(|()| matrix)
}

/// Checks `a b = c` on a random vector, which is quicker than on all columns.
#[track_caller]
fn assert_product<T: Number>(a: &Model, b: &Model, c: &dyn Fn(&Model) -> Model) {
    let rng = &mut Rng::with_seed(1);
    let x = Model::from_shape_simple_fn([b.ncols(), 1], || number(rng));
    let size = |matrix: &Model| matrix.iter().map(|z| z.norm_sqr()).sum::<f64>().sqrt();
    let (bx, cx) = (b.dot(&x), c(&x));
    let error = size(&(a.dot(&bx) - cx));
    assert!(
        error <= T::TOLERANCE * size(a) * size(&bx),
        "off by {error} in {:?}",
        b.shape()
    );
}

/// Returns the Hermitian matrix and its eigenvalues.
fn check<T: Number>(team: &Team, rng: &mut Rng, order: usize) -> Result<(Model, Vec<f64>)> {
    let random =
        |rng: &mut Rng| Model::from_shape_simple_fn([order; 2], || number::<T>(rng).wide());
    let [general, hermitian, definite] = [(); 3].map(|()| random(rng));
    let hermitian = &hermitian + adjoint(&hermitian);
    let shift = Model::eye(order).mapv(|z| z * (1.0 + 2.0 * (order as f64).sqrt()));
    let definite = &definite + adjoint(&definite) + shift;
    let (a, h) = (
        holding::<T>(team, rng, &general)?,
        holding::<T>(team, rng, &hermitian)?,
    );
    let mut d = holding::<T>(team, rng, &definite)?;

    for (matrix, values, is_definite) in [(&a, &general, false), (&d, &definite, true)] {
        let shape = &[order, rng.usize(..5)][..rng.usize(1..=2)];
        let mut x = Embedded::new(team, rng, shape, number::<T>)?;
        let sides = model(x.patch())?;
        match is_definite {
            true => x.patch_mut().solve_cholesky(matrix.patch())?,
            false => x.patch_mut().solve(matrix.patch())?,
        }
        assert_product::<T>(values, &model(x.patch())?, &|x| sides.dot(x));
        let solution = x.patch().to_array()?;
        x.expected().assign(&solution);
        x.check();
    }

    let (standard, identity) = (h.patch().eigh()?, Model::eye(order));
    for ((values, vectors), metric) in [
        (&standard, &identity),
        (&h.patch().eigh_generalized(d.patch())?, &definite),
    ] {
        assert!(values.len() == order && values.is_sorted());
        let vectors = model(vectors.as_patch())?;
        let scaled = Model::from_shape_fn([order; 2], |(row, column)| {
            vectors[[row, column]] * values[column]
        });
        assert_product::<T>(&hermitian, &vectors, &|x| metric.dot(&scaled.dot(x)));
        assert_product::<T>(&identity, &identity, &|x| {
            adjoint(&vectors).dot(&metric.dot(&vectors.dot(x)))
        });
    }
    a.check();
    h.check();
    d.check();

    d.patch_mut().cholesky()?;
    let factor = model(d.patch())?;
    assert!(
        factor
            .indexed_iter()
            .all(|((row, column), z)| column <= row || *z == 0.0.into())
    );
    assert_product::<T>(&factor, &adjoint(&factor), &|x| definite.dot(x));
    team.barrier().map(|()| (hermitian, standard.0))
}

pub fn solutions_satisfy_their_equations(world: &Team) -> Result<()> {
    let rng = &mut Rng::with_seed(world.size() as u64);
    // The largest has several of ScaLAPACK's blocks on a rank.
    for order in [0, 1, if cfg!(feature = "scalapack") { 210 } else { 40 }] {
        check::<f64>(world, rng, order)?;
    }
    check::<Complex32>(
        world,
        rng,
        if cfg!(feature = "scalapack") { 131 } else { 9 },
    )?;
    // Each type costs faer's code once more, so the other two are built only where they differ.
    #[cfg(feature = "scalapack")]
    for order in [2, 70] {
        check::<f32>(world, rng, order)?;
        check::<Complex64>(world, rng, order)?;
    }
    for_each_seed(world, 4, |team, rng| {
        let order = rng.usize(2..20);
        let (matrix, values) = check::<f64>(team, rng, order)?;
        let matrix = faer::Mat::from_fn(order, order, |row, column| matrix[[row, column]].re);
        let expected = matrix.self_adjoint_eigenvalues(faer::Side::Lower).unwrap();
        assert!(
            values
                .iter()
                .zip(expected)
                .all(|(ours, theirs)| (ours - theirs).abs() < 1e-12)
        );
        Ok(())
    })
}

type Matrix = GlobalArray<f64, Ix2>;

fn matrix(team: &Team, order: usize, value: &dyn Fn(f64, f64) -> f64) -> Result<Matrix> {
    let mut matrix = Matrix::new(team, [order; 2])?;
    matrix
        .fill_with(|at| value(at[0] as f64, at[1] as f64))
        .map(|()| matrix)
}

/// Collective. Every rank has the same error.
#[track_caller]
fn agreed<R>(team: &Team, outcome: Result<R>) -> Error {
    let error = outcome.err().expect("an error");
    let text = error.to_string().into_bytes();
    assert_eq!(team.collect(&text).unwrap(), text.repeat(team.size()));
    error
}

pub fn bad_matrices_fail_alike_on_every_rank(world: &Team) -> Result<()> {
    let mut x = GlobalArray::new(world, [12])?;
    x.fill(1.0)?;
    // All are symmetric. Rounding leaves the last two a small pivot where there should be none.
    let singular: [&dyn Fn(f64, f64) -> f64; 4] = [
        &|i, j| i * j,
        &|_, _| 1.0,
        &|i, j| if i == j { 1.1 } else { -0.1 },
        &|i, j| (i - j).cos(),
    ];
    let good = matrix(world, 12, &|i, j| f64::from(i == j))?;
    for value in singular {
        let a = matrix(world, 12, value)?;
        assert!(matches!(agreed(world, x.solve(&a)), Error::Singular(_)));
        assert!(matches!(
            agreed(world, x.solve_cholesky(&a)),
            Error::Indefinite(_)
        ));
    }
    let mut indefinite = matrix(world, 12, &|i, j| f64::from(i == j) * (6.5 - i))?;
    assert!(matches!(
        agreed(world, good.eigh_generalized(&indefinite)),
        Error::Indefinite(_)
    ));
    assert_refused(indefinite.cholesky(), "no positive pivot in row 7");
    assert_eq!(indefinite.sum()?, 12.0);

    let lower = matrix(world, 12, &|i, j| f64::from(i >= j))?;
    assert_refused(lower.eigh(), "not symmetric");
    assert_refused(x.solve_cholesky(&lower), "not symmetric");
    let dwarfed = |i: f64, j: f64| f64::from(i >= j) + f64::from(i + j == 0.0) * 1e20;
    assert_refused(
        x.solve_cholesky(&matrix(world, 12, &dwarfed)?),
        "not symmetric",
    );
    assert_refused(
        x.solve(&matrix(world, 12, &|i, _| 1.0 / i)?),
        "a NaN or an infinity",
    );
    assert_refused(x.solve(good.patch(s![..5, ..])?), "needs a square matrix");
    assert_refused(x.solve(good.patch(s![..5, ..5])?), "of 5 rows");
    assert_refused(
        good.eigh_generalized(good.patch(s![..5, ..5])?),
        "the shape [12, 12]",
    );
    let huge = x.patch(s![0])?.broadcast([1 << 22; 2])?;
    assert!(matches!(agreed(world, huge.eigh()), Error::OutOfMemory(_)));
    assert_eq!(x.get(s![..])?.to_vec(), [1.0; 12]);
    world.barrier()
}

pub fn badly_scaled_matrices_are_solved(world: &Team) -> Result<()> {
    let scale = |i: f64| 10_f64.powf(20.0 * (i - 3.0));
    let a = matrix(world, 6, &|i, j| {
        scale(i) * scale(j) * (1.0 + f64::from(i == j))
    })?;
    for is_definite in [false, true] {
        let mut x = GlobalArray::distributed(world, [6], &Distribution::cyclic([1]))?;
        x.fill_with(|at| 7.0 * scale(at[0] as f64))?;
        match is_definite {
            true => x.solve_cholesky(&a)?,
            false => x.solve(&a)?,
        }
        let mut errors = x.zeros_like()?;
        errors.fill_with(|at| scale(at[0] as f64))?;
        errors.zip(&x, |scale, x| scale * x - 1.0)?;
        assert!(errors.norm(Norm::Max)? < 1e-12, "{}", x.get(s![..])?);
    }
    // Many small eigenvalues are no worse than one.
    let mut pairs = GlobalArray::<f32, _>::new(world, [256, 256])?;
    pairs.fill_with(|at| [1.0, 0.9999, 0.0][(at[0] ^ at[1]).min(2)])?;
    pairs.cholesky()?;
    for size in [1e-200, 1e200] {
        let (values, _) = matrix(world, 5, &|_, _| size)?.eigh()?;
        assert!((values[4] / size - 5.0).abs() < 1e-12, "{values:?}");
    }
    Ok(())
}
