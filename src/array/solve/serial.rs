//! The solvers' routines on rank 0, with faer.

use std::mem::MaybeUninit;

use faer::dyn_stack::{MemStack, StackReq};
use faer::linalg::cholesky::llt::factor as llt;
use faer::linalg::lu::partial_pivoting as lu;
use faer::linalg::{evd, triangular_solve};
use faer::{ColMut, MatMut, Par};

use super::{Backend, Matrix};
use crate::array::float::widen;
use crate::array::{Distribution, Float};
use crate::{Error, Result, Team};

pub(super) struct Serial<'a>(pub(super) &'a Team);

/// # Safety
/// This is rank 0, and no other rank uses the matrix until the team meets.
unsafe fn whole<'a, T: Float>(matrix: &Matrix<T>) -> MatMut<'a, T::FaerScalar> {
    let (first, shape) = (matrix.0.raw_local().as_mut_ptr(), matrix.0.shape());
    // SAFETY: rank 0 has all elements, in column-major order.
    unsafe { MatMut::from_raw_parts_mut(first.cast(), shape[1], shape[0], 1, shape[1] as isize) }
}

fn explain(error: Error) -> Error {
    match error {
        Error::OutOfMemory(sizes) => Error::OutOfMemory(format!(
            "rank 0 must hold the solver's whole matrices, but {sizes}; the feature `scalapack` \
             spreads them over a job that MPI starts"
        )),
        other => other,
    }
}

impl Serial<'_> {
    /// Collective. Runs `work` on rank 0, and tells all ranks the number that it returns.
    fn run(
        &self,
        scratch: StackReq,
        work: &mut dyn FnMut(&mut MemStack) -> usize,
    ) -> Result<usize> {
        let is_first = self.0.rank() == 0;
        // A window is checked against the memory that is left, with the same outcome on all ranks.
        let bytes = if is_first {
            scratch.unaligned_bytes_required()
        } else {
            0
        };
        let mut window = super::workspace(self.0, bytes).map_err(explain)?;
        let mut outcome = [0];
        self.0.with_local(&mut window, |bytes| {
            // SAFETY: the window is dropped unread, so faer may leave anything in it.
            let bytes = unsafe { &mut *(std::ptr::from_mut(bytes) as *mut [MaybeUninit<u8>]) };
            if is_first {
                outcome = [work(MemStack::new(bytes))];
            }
        })?;
        self.0.broadcast(0, &mut outcome).map(|()| outcome[0])
    }
}

/// Each routine is compiled only for a program that calls a solver with that element type.
impl<T: Float> Backend<T> for Serial<'_> {
    fn distribution(&self) -> Distribution {
        Distribution::blocks().parts([1, 1])
    }

    fn explain(&self, error: Error) -> Error {
        explain(error)
    }

    fn cholesky(&self, a: &mut Matrix<T>) -> Result<Option<usize>> {
        let (order, tuning) = (a.0.shape()[0], Default::default);
        let scratch = llt::cholesky_in_place_scratch::<T::FaerScalar>(order, Par::Seq, tuning());
        let failed = self.run(scratch, &mut |stack| {
            // SAFETY: `run` keeps the other ranks waiting.
            let a = unsafe { whole(a) };
            match llt::cholesky_in_place(a, Default::default(), Par::Seq, stack, tuning()) {
                Ok(_) => 0,
                Err(llt::LltError::NonPositivePivot { index }) => index + 1,
            }
        })?;
        Ok(failed.checked_sub(1))
    }

    fn solve_triangular(&self, l: &Matrix<T>, is_adjoint: bool, b: &mut Matrix<T>) -> Result<()> {
        let solved = self.run(StackReq::EMPTY, &mut |_| {
            // SAFETY: `run` keeps the other ranks waiting.
            let (l, b) = unsafe { (whole(l), whole(b)) };
            match is_adjoint {
                true => triangular_solve::solve_upper_triangular_in_place_with_conj(
                    l.transpose(),
                    faer::Conj::Yes,
                    b,
                    Par::Seq,
                ),
                false => triangular_solve::solve_lower_triangular_in_place(l.as_ref(), b, Par::Seq),
            }
            0
        });
        solved.map(drop)
    }

    fn solve(&self, a: &mut Matrix<T>, b: &mut Matrix<T>) -> Result<()> {
        let (order, sides, tuning) = (a.0.shape()[0], b.0.shape()[0], Default::default);
        let scratch = StackReq::or(
            lu::factor::lu_in_place_scratch::<usize, T::FaerScalar>(
                order,
                order,
                Par::Seq,
                tuning(),
            ),
            lu::solve::solve_in_place_scratch::<usize, T::FaerScalar>(order, sides, Par::Seq),
        );
        let solved = self.run(scratch, &mut |stack| {
            // SAFETY: `run` keeps the other ranks waiting.
            let (mut a, b) = unsafe { (whole(a), whole(b)) };
            let (forward, back) = (&mut vec![0_usize; order], &mut vec![0; order]);
            let (_, rows) =
                lu::factor::lu_in_place(a.as_mut(), forward, back, Par::Seq, stack, tuning());
            lu::solve::solve_in_place(a.as_ref(), a.as_ref(), rows, b, Par::Seq, stack);
            0
        });
        solved.map(drop)
    }

    fn eigh(&self, a: &mut Matrix<T>, vectors: &mut Matrix<T>) -> Result<Option<Vec<f64>>> {
        let (order, tuning) = (a.0.shape()[0], Default::default);
        let wanted = evd::ComputeEigenvectors::Yes;
        let scratch =
            evd::self_adjoint_evd_scratch::<T::FaerScalar>(order, wanted, Par::Seq, tuning());
        let mut values = vec![T::default(); order];
        let converged = self.run(scratch, &mut |stack| {
            // SAFETY: `run` keeps the other ranks waiting.
            let (a, vectors) = unsafe { (whole(a), Some(whole(vectors))) };
            let values =
                ColMut::from_slice_mut(bytemuck::cast_slice_mut(&mut values)).as_diagonal_mut();
            let outcome =
                evd::self_adjoint_evd(a.as_ref(), values, vectors, Par::Seq, stack, tuning());
            outcome.is_ok().into()
        })?;
        self.0.broadcast(0, &mut values)?;
        Ok((converged == 1).then(|| values.into_iter().map(|value| widen(value).re).collect()))
    }
}
