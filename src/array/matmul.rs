//! Matrix multiplication in the manner of SRUMMA: each rank computes its own share of the product,
//! and gets the next panels of the factors while it multiplies the present ones.

use std::ops::Range;

use faer::{MatMut, MatRef};
use ndarray::{ArrayViewMut2, Ix2};

use super::grid::Indices;
use super::transfer::Selected;
use super::{GlobalArray, Share, Storage, invalid};
use crate::{Complex32, Complex64, Element, Result, Scope};

/// The most rows and columns of the product in one step, and the terms that it adds to each
/// element. They bound the scratch, and leave hundreds of operations for each element fetched.
const SIDE: usize = 4096;
const DEPTH: usize = 512;

mod sealed {
    pub trait Gemm: Sized + std::ops::MulAssign {
        /// `c += alpha * a * b` in row-major order, for packed `a` and `b` of `terms` columns and
        /// rows. The rows of `c` are `stride` apart.
        fn gemm(c: &mut [Self], stride: usize, alpha: Self, factors: [&[Self]; 2], terms: usize);
    }
}

/// An element type that [`GlobalArray::matmul`] takes: `f32`, `f64` or their complex forms.
pub trait Float: Element + sealed::Gemm {}

macro_rules! floats {
    ($($float:ty),*) => {$(
        impl Float for $float {}

        impl sealed::Gemm for $float {
            // Inlining leaves a type's kernels uncompiled unless a program multiplies that type.
            #[inline]
            fn gemm(c: &mut [Self], stride: usize, alpha: Self, [a, b]: [&[Self]; 2], terms: usize) {
                // faer is fastest on columns, so it gets the transposes, and computes `b' * a'`.
                let (rows, columns) = (a.len() / terms, b.len() / terms);
                let a = MatRef::from_column_major_slice(a, terms, rows);
                let b = MatRef::from_column_major_slice(b, columns, terms);
                let c = MatMut::from_column_major_slice_with_stride_mut(c, columns, rows, stride);
                faer::linalg::matmul::matmul(c, faer::Accum::Add, b, a, alpha, faer::Par::Seq);
            }
        }
    )*};
}

floats!(f32, f64, Complex32, Complex64);

/// `c[rows, columns] += a[rows, terms] * b[terms, columns]`, in local rows and columns.
struct PanelProduct {
    rows: Range<usize>,
    columns: Range<usize>,
    terms: Range<usize>,
}

impl PanelProduct {
    fn all(own: &Share, terms: usize, rank: usize) -> Vec<Self> {
        fn cut(len: usize, most: usize) -> impl Iterator<Item = Range<usize>> + Clone {
            let starts = (0..len).step_by(most);
            starts.map(move |start| start..len.min(start + most))
        }
        let panels = terms.div_ceil(DEPTH);
        let mut steps = Vec::new();
        for rows in cut(own.shape()[0], SIDE) {
            for columns in cut(own.shape()[1], SIDE) {
                // Ranks start at different panels, so as not to ask the same owners at once.
                let staggered = cut(terms, DEPTH).cycle().skip(rank % panels.max(1));
                steps.extend(staggered.take(panels).map(|terms| Self {
                    rows: rows.clone(),
                    columns: columns.clone(),
                    terms,
                }));
            }
        }
        steps
    }

    /// Starts to get the two panels, which are there when the scope ends.
    fn fetch<'env, T: Element>(
        &self,
        scope: &Scope<'env>,
        own: &Share,
        factors: [&Storage<T>; 2],
        panels: &'env mut [Vec<T>; 2],
    ) -> Result<()> {
        let terms = Indices::range(0..factors[0].grid.shape[1]);
        let axes = [[own.axes[0], terms], [terms, own.axes[1]]];
        let tiles = [[&self.rows, &self.terms], [&self.terms, &self.columns]];
        for (side, panel) in panels.iter_mut().enumerate() {
            let (shape, tile) = (tiles[side].map(Range::len), tiles[side].map(Range::clone));
            panel.resize(shape[0] * shape[1], T::default());
            let view = ArrayViewMut2::from_shape(shape, panel).expect("the panel holds the tile");
            factors[side].read(Some(scope), Selected::Tile(&axes[side], &tile), view)?;
        }
        Ok(())
    }

    /// `c` is the storage of `own`, ghost cells included.
    fn multiply<T: Float>(&self, c: &mut [T], own: &Share, alpha: T, [a, b]: &[Vec<T>; 2]) {
        let c = &mut c[own.position(&[self.rows.clone(), self.columns.clone()])..];
        T::gemm(c, own.padded()[1], alpha, [a, b], self.terms.len());
    }
}

/// # Matrices
impl<T: Float> GlobalArray<T, Ix2> {
    /// Collective. `self = alpha * a * b + beta * self`. With a `beta` of zero, the old elements
    /// do not matter even if they are NaN.
    ///
    /// The factors may have any distribution, as for the other [whole arrays](#whole-arrays). Each
    /// rank works on one thread, with scratch for at most 8 Mi elements.
    pub fn matmul(&mut self, alpha: T, a: &Self, b: &Self, beta: T) -> Result<()> {
        self.matmul_with_progress(alpha, a, b, beta, &mut |_| ())
    }

    /// [`matmul`](Self::matmul), which now and then tells `progress` what fraction of this rank's
    /// work is done.
    pub fn matmul_with_progress(
        &mut self,
        alpha: T,
        a: &Self,
        b: &Self,
        beta: T,
        progress: &mut dyn FnMut(f64),
    ) -> Result<()> {
        let (team, own) = (self.team().clone(), self.storage.own());
        let factors = [&a.storage, &b.storage];
        let call = self.storage.call("matmul", factors);
        self.storage.exclusively::<Ix2, _>(call, |local| {
            let (left, right, product) = (a.shape(), b.shape(), &local.storage.grid.shape[..]);
            if left[1] != right[0] || product != [left[0], right[1]] {
                return Err(invalid(format!(
                    "matmul: the shapes {left:?} and {right:?} do not multiply to {product:?}"
                )));
            }
            let steps = PanelProduct::all(&own, left[1], team.rank());
            let mut c = local.view_mut();
            if beta == T::default() {
                c.fill(beta);
            } else if beta != T::ONE {
                c.map_inplace(|element| *element *= beta);
            }
            let c = local
                .padded_mut()
                .into_slice()
                .expect("storage is row-major");
            let (mut present, mut next) = Default::default();
            // Turn `n` fetches for step `n`, and multiplies for the step before it.
            for turn in 0..=steps.len() {
                team.scope(|scope| {
                    if let Some(step) = steps.get(turn) {
                        step.fetch(scope, &own, factors, &mut next)?;
                    }
                    if turn > 0 {
                        steps[turn - 1].multiply(c, &own, alpha, &present);
                        progress(turn as f64 / steps.len() as f64);
                    }
                    Ok(())
                })?;
                std::mem::swap(&mut present, &mut next);
            }
            Ok(())
        })
    }
}
