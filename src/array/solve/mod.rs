//! Linear systems and symmetric eigenproblems.
//!
//! Each solver copies its matrices into the layout of a [`Backend`], which has only four routines.
//! Scaling and all checks are done here, so that every backend accepts and refuses the same input.

#[cfg(feature = "scalapack")]
mod scalapack;
mod serial;

use ndarray::Ix2;

use super::float::{conjugate, epsilon, magnitude, narrow, scaled, widen};
use super::patch::{check_shape, square_side};
use super::{Distribution, Float, GlobalArray, Norm, Patch, PatchMut, invalid};
use crate::team::Call;
use crate::{Error, Result, Team, Window};

/// The right-hand sides that are solved only to estimate a matrix's condition.
const PROBES: usize = 4;
/// A matrix is refused if its condition times the rounding error is more than this.
const WORST_ERROR: f64 = 1.0 / 16.0;

/// Holds a matrix's transpose, so that each rank's elements are in column-major order.
struct Matrix<T>(GlobalArray<T, Ix2>);

impl<T: Float> Matrix<T> {
    fn patch(&self) -> Patch<'_, T> {
        self.0.t()
    }

    fn patch_mut(&mut self) -> PatchMut<'_, T> {
        self.0.as_patch_mut().t()
    }

    /// Collective. Replaces each element with `each(row, column, element)`.
    fn map(&mut self, each: &dyn Fn(usize, usize, T) -> T) -> Result<()> {
        let mut patch = self.patch_mut();
        patch.update(patch.0.call("map", &[]), &mut |this| {
            this.map_own_indexed(|index, own| each(index[0], index[1], own))
        })
    }
}

/// All methods are collective, and give every rank the same outcome. No matrix is empty.
trait Backend<T> {
    /// For a [`Matrix`]: its first axis is that of the columns.
    fn distribution(&self) -> Distribution;

    /// Adds the remedy to the error of a matrix that does not fit.
    fn explain(&self, error: Error) -> Error {
        error
    }

    /// Replaces the lower triangle of `a` with its Cholesky factor, or returns the first row whose
    /// pivot is not positive.
    fn cholesky(&self, a: &mut Matrix<T>) -> Result<Option<usize>>;

    /// Solves with the lower triangle of `l`, or with its adjoint.
    fn solve_triangular(&self, l: &Matrix<T>, is_adjoint: bool, b: &mut Matrix<T>) -> Result<()>;

    /// Solves by LU with partial pivoting, and destroys `a`. A zero pivot leaves infinities or NaNs.
    fn solve(&self, a: &mut Matrix<T>, b: &mut Matrix<T>) -> Result<()>;

    /// The ascending eigenvalues of `a`, which it destroys, unless the iteration fails.
    fn eigh(&self, a: &mut Matrix<T>, vectors: &mut Matrix<T>) -> Result<Option<Vec<f64>>>;
}

/// One call of a solver.
struct Solver<'a, T> {
    name: &'a str,
    team: &'a Team,
    backend: Box<dyn Backend<T> + 'a>,
    /// The side of its square matrices.
    order: usize,
}

/// The power of two that brings a finite, positive `value` near to 1. It scales without rounding.
fn normalizer(value: f64) -> f64 {
    (-value.log2().floor()).clamp(-1000.0, 1000.0).exp2()
}

/// Collective. Memory that a backend borrows, and that no call of the program's gets a handle to.
fn workspace(team: &Team, bytes: usize) -> Result<Window<u8>> {
    team.begin(Call::named("a solver's workspace"))?
        .allocate(bytes)
}

/// The same on every rank, evenly spread, and with a mean square of 1.
fn probe(row: usize, column: usize) -> f64 {
    let mut bits = (row * PROBES + column + 1) as u64;
    for _ in 0..3 {
        bits = bits.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        bits ^= bits >> 29;
    }
    bits as i64 as f64 / i64::MAX as f64 * 3_f64.sqrt()
}

impl<'a, T: Float> Solver<'a, T> {
    /// Collective over the team of `this`. `a` is the square matrix, and `other` any other operand.
    fn new(name: &'a str, this: &Patch<'a, T>, a: &Patch<T>, other: &Patch<T>) -> Result<Self> {
        drop(this.begin(name, &[a.operand(), other.operand()], ())?);
        let (order, team) = (square_side(name, a.shape())?, this.team());
        let backend: Box<dyn Backend<T>> = Box::new(serial::Serial(team));
        #[cfg(feature = "scalapack")]
        let backend = match scalapack::ProcessGrid::new(team)? {
            Some(grid) => Box::new(grid),
            None => backend,
        };
        Ok(Self {
            name,
            team,
            backend,
            order,
        })
    }

    fn zeros(&self, columns: usize) -> Result<Matrix<T>> {
        let distribution = self.backend.distribution();
        let array = GlobalArray::made_by(
            "a solver's matrix",
            self.team,
            Ix2(columns, self.order),
            &distribution,
        );
        array
            .map(Matrix)
            .map_err(|error| self.backend.explain(error))
    }

    /// A copy of `a`, and its largest magnitude.
    fn copy(&self, what: &str, a: &Patch<T>) -> Result<(Matrix<T>, f64)> {
        let mut copy = self.zeros(self.order)?;
        copy.patch_mut().copy_from(a)?;
        match copy.0.norm(Norm::Max)? {
            largest if largest.is_finite() => Ok((copy, largest)),
            _ => Err(invalid(format!(
                "{}: {what} holds a NaN or an infinity",
                self.name
            ))),
        }
    }

    /// Fails unless `a` equals its adjoint but for the rounding of its `largest` element.
    fn check_hermitian(&self, what: &str, a: &Matrix<T>, largest: f64) -> Result<()> {
        let difference = |own: T, mirrored: T| (widen(own) - widen(mirrored).conj()).l1_norm();
        match a.0.zip_reduce(a.0.t(), 0.0, difference, f64::max)? {
            worst if worst <= largest * epsilon::<T>().sqrt() => Ok(()),
            worst => Err(invalid(format!(
                "{}: {what} is not symmetric, or for complex numbers Hermitian: elements differ \
                 from their mirror images by {:.1e} of its scale",
                self.name,
                worst / largest
            ))),
        }
    }

    /// The right-hand sides `b` as a matrix.
    fn sides<'b>(&self, b: &Patch<'b, T>) -> Result<Patch<'b, T>> {
        match *b.shape() {
            [rows] if rows == self.order => Ok(b.with(b.mapping.relabel(&[rows, 1], Some))),
            [rows, _] if rows == self.order => Ok(b.clone()),
            ref shape => Err(invalid(format!(
                "{}: the right-hand side must be a vector or matrix of {} rows, but has the shape \
                 {shape:?}",
                self.name, self.order
            ))),
        }
    }

    /// The Cholesky factor of `a`, in the lower triangle.
    fn cholesky(&self, what: &str, a: &Patch<T>) -> Result<Matrix<T>> {
        let refuse = |fault: String| Error::Indefinite(format!("{}: {what} {fault}", self.name));
        let (mut factor, _) = self.copy(what, a)?;
        // Symmetry and condition are judged with the diagonal scaled to just below 1.
        let scale = |&own: &T| match magnitude(own) {
            0.0 => 1.0,
            size => normalizer(size.sqrt()) / 2.0,
        };
        let scales = Vec::from_iter(factor.patch().diagonal()?.to_array()?.iter().map(scale));
        factor.map(&|row, column, own| scaled(scaled(own, scales[row]), scales[column]))?;
        self.check_hermitian(what, &factor, factor.0.norm(Norm::Max)?)?;
        if let Some(row) = self.backend.cholesky(&mut factor)? {
            return Err(refuse(format!("has no positive pivot in row {row}")));
        }
        // One step of inverse iteration estimates the largest eigenvalue of the inverse.
        let (mut probes, mut norms) = (self.zeros(PROBES)?, [0.0; 2]);
        probes.map(&|row, column, _| narrow(probe(row, column).into()))?;
        for (norm, is_adjoint) in norms.iter_mut().zip([false, true]) {
            (self.backend).solve_triangular(&factor, is_adjoint, &mut probes)?;
            *norm = probes.0.norm(Norm::Euclidean)?;
        }
        if let Some(fault) = ill_conditioned::<T>((norms[1] / norms[0]).powi(2)) {
            return Err(refuse(fault));
        }
        factor.map(&|row, _, own| scaled(own, scales[row].recip()))?;
        Ok(factor)
    }

    /// Solves `a x = b` into the first columns of the result.
    fn solve(&self, a: &Patch<T>, b: &Patch<T>) -> Result<Matrix<T>> {
        let refuse = |fault: String| Error::Singular(format!("{}: the matrix {fault}", self.name));
        let ((mut a, _), sides) = (self.copy("the matrix", a)?, b.shape()[1]);
        // Rows and columns of very different sizes do not make a matrix singular.
        let mut equilibrate = |axis: usize, line: &str| {
            let maxima = a.patch().line_maxima(axis)?;
            if let Some(index) = maxima.iter().position(|&largest| largest == 0.0) {
                return Err(refuse(format!("has only zeros in {line} {index}")));
            }
            let scales: Vec<f64> = maxima.into_iter().map(normalizer).collect();
            a.map(&|row, column, own| scaled(own, scales[[row, column][axis]]))?;
            Ok(scales)
        };
        let (rows, columns) = (equilibrate(0, "row")?, equilibrate(1, "column")?);
        let mut x = self.zeros(sides + PROBES)?;
        x.patch_mut().split_at(1, sides)?.0.copy_from(b)?;
        x.map(&|row, column, own| match column.checked_sub(sides) {
            None => scaled(own, rows[row]),
            Some(column) => narrow(probe(row, column).into()),
        })?;
        let size = a.0.norm(Norm::Euclidean)? / ((self.order * PROBES) as f64).sqrt();
        self.backend.solve(&mut a, &mut x)?;
        let probes = x.patch_mut().split_at(1, sides)?.1;
        if let Some(fault) = ill_conditioned::<T>(size * probes.0.norm(Norm::Euclidean)?) {
            return Err(refuse(fault));
        }
        x.map(&|row, _, own| scaled(own, columns[row])).map(|()| x)
    }

    fn eigh(&self, a: &Patch<T>, b: Option<&Patch<T>>) -> Result<(Vec<f64>, GlobalArray<T, Ix2>)> {
        check_shape(self.name, a.shape(), b.map_or(a.shape(), Patch::shape))?;
        let new = || GlobalArray::new(self.team, [self.order; 2]);
        if self.order == 0 {
            return Ok((Vec::new(), new()?));
        }
        let (mut a, mut largest) = self.copy("the matrix", a)?;
        self.check_hermitian("the matrix", &a, largest)?;
        let factor = b
            .map(|b| self.cholesky("the second matrix", b))
            .transpose()?;
        let mut vectors = self.zeros(self.order)?;
        // With b = L L', the problem is that of inv(L) a inv(L)', whose vectors are L' x.
        if let Some(factor) = &factor {
            self.backend.solve_triangular(factor, false, &mut a)?;
            vectors.0.zip(a.0.t(), |_, mirrored| conjugate(mirrored))?;
            std::mem::swap(&mut a, &mut vectors);
            self.backend.solve_triangular(factor, false, &mut a)?;
            largest = a.0.norm(Norm::Max)?;
        }
        let fail = |fault: &str| invalid(format!("{}: the eigenvalues {fault}", self.name));
        if !largest.is_finite() {
            return Err(fail("overflow"));
        }
        // The iterations square elements, which must neither overflow nor vanish.
        let scale = if largest > 0.0 {
            normalizer(largest)
        } else {
            1.0
        };
        a.0.map(|own| scaled(own, scale))?;
        let values = self.backend.eigh(&mut a, &mut vectors)?;
        let values = values.ok_or_else(|| fail("did not converge"))?;
        drop(a);
        if let Some(factor) = factor {
            self.backend.solve_triangular(&factor, true, &mut vectors)?;
        }
        let mut result = new()?;
        result.transpose_from(&vectors.0)?;
        Ok((values.iter().map(|value| value / scale).collect(), result))
    }
}

/// What is wrong with a matrix whose condition has this estimate.
fn ill_conditioned<T: Float>(condition: f64) -> Option<String> {
    match condition {
        _ if condition * epsilon::<T>() <= WORST_ERROR => None,
        _ if condition.is_finite() => Some(format!(
            "has a condition number of about {condition:.0e}, which is too large for {}",
            T::TYPE
        )),
        _ => Some("has a pivot of zero".to_owned()),
    }
}

/// # Solvers
///
/// These are [collective](PatchMut#collective-operations). By default rank 0 does the work with
/// `faer`, and all get [`Error::OutOfMemory`] if the matrices do not fit there. With the feature
/// `scalapack`, in a job that MPI started, ScaLAPACK does it on all members.
///
/// After an error nothing has changed. A matrix with a NaN or an infinity is refused, and so is one
/// that should be symmetric, or for complex numbers Hermitian, and differs by more than rounding.
impl<T: Float> PatchMut<'_, T> {
    /// Replaces this vector or matrix `b` with the solution of `a x = b`, by LU factorization.
    ///
    /// It is [`Error::Singular`] if `a` is so near to a singular matrix, even with its rows and
    /// columns scaled, that rounding could change the first digits of `x`.
    pub fn solve<'a>(&mut self, a: impl Into<Patch<'a, T>>) -> Result<()> {
        self.solve_with("solve", &a.into(), &|solver, a, b| solver.solve(a, b))
    }

    /// As [`solve`](Self::solve), for a symmetric positive definite `a`, in half the operations.
    /// Any other symmetric matrix is [`Error::Indefinite`].
    pub fn solve_cholesky<'a>(&mut self, a: impl Into<Patch<'a, T>>) -> Result<()> {
        self.solve_with("solve_cholesky", &a.into(), &|solver, a, b| {
            let factor = solver.cholesky("the matrix", a)?;
            let mut x = solver.zeros(b.shape()[1].max(1))?;
            x.patch_mut().split_at(1, b.shape()[1])?.0.copy_from(b)?;
            solver.backend.solve_triangular(&factor, false, &mut x)?;
            solver.backend.solve_triangular(&factor, true, &mut x)?;
            Ok(x)
        })
    }

    fn solve_with(&mut self, name: &str, a: &Patch<T>, solve: Method<T>) -> Result<()> {
        let solver = Solver::new(name, &self.0, a, a)?;
        let b = solver.sides(&self.0)?;
        if solver.order == 0 {
            return Ok(());
        }
        let mut x = solve(&solver, a, &b)?;
        let (x, _) = x.patch_mut().split_at(1, b.shape()[1])?;
        PatchMut(b).copy_from(&x)
    }

    /// Replaces this symmetric positive definite matrix with the lower triangular `L` that times
    /// its adjoint gives it. Any other symmetric matrix is [`Error::Indefinite`].
    pub fn cholesky(&mut self) -> Result<()> {
        let this = self.0.clone();
        let solver = Solver::new("cholesky", &this, &this, &this)?;
        if solver.order == 0 {
            return Ok(());
        }
        let mut factor = solver.cholesky("the matrix", &this)?;
        factor.map(&|row, column, own| if column <= row { own } else { T::default() })?;
        self.copy_from(factor.patch())
    }
}

/// Solves `a x = b` into the first columns of its result.
type Method<'a, T> = &'a dyn Fn(&Solver<T>, &Patch<T>, &Patch<T>) -> Result<Matrix<T>>;

impl<T: Float> Patch<'_, T> {
    /// Collective, as the other [solvers](PatchMut#solvers). The eigenvalues of this symmetric or
    /// Hermitian matrix, ascending, and a new array with the orthonormal eigenvectors as its columns.
    pub fn eigh(&self) -> Result<(Vec<f64>, GlobalArray<T, Ix2>)> {
        Solver::new("eigh", self, self, self)?.eigh(self, None)
    }

    /// Collective. As [`eigh`](Self::eigh), for `self x = value b x`. The vectors are orthonormal
    /// under `b`, and it is [`Error::Indefinite`] unless that is positive definite.
    pub fn eigh_generalized<'a>(
        &self,
        b: impl Into<Patch<'a, T>>,
    ) -> Result<(Vec<f64>, GlobalArray<T, Ix2>)> {
        let b = b.into();
        Solver::new("eigh_generalized", self, self, &b)?.eigh(self, Some(&b))
    }
}
