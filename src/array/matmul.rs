//! Matrix multiplication in the manner of SRUMMA: each rank computes its own share of the product,
//! and gets the next panels of the factors while it multiplies the present ones.

use std::ops::Range;

use ndarray::{ArrayView2, ArrayViewMut2, Axis, Ix2, s};

use super::grid::Indices;
use super::transfer::{Action, Flight};
use super::whole::select;
use super::{GlobalArray, Share, Storage, invalid};
use crate::{Complex32, Complex64, Element, Result, Scope};

/// The most rows and columns of the product in one step, and the terms that it adds to each
/// element. They bound the scratch, and leave hundreds of operations for each element fetched.
const SIDE: usize = 4096;
const DEPTH: usize = 512;
/// While panels are under way, they are moved along after every so many rows.
const ROWS_BETWEEN_TESTS: usize = 192;

mod sealed {
    use ndarray::{ArrayView2, ArrayViewMut2};

    pub trait Gemm: Sized + std::ops::MulAssign {
        /// `c += alpha * a * b`
        fn gemm(c: ArrayViewMut2<Self>, alpha: Self, a: ArrayView2<Self>, b: ArrayView2<Self>);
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
            fn gemm(c: ArrayViewMut2<Self>, alpha: Self, a: ArrayView2<Self>, b: ArrayView2<Self>) {
                gemm(c, alpha, a, b);
            }
        }
    )*};
}

floats!(f32, f64, Complex32, Complex64);

fn gemm<T: faer::traits::ComplexField>(
    mut c: ArrayViewMut2<T>,
    alpha: T,
    a: ArrayView2<T>,
    b: ArrayView2<T>,
) {
    // faer is fastest on columns, so it gets the transposes, and computes `b' * a'`.
    let [a, b] = [a.view(), b.view()].map(|view| {
        let ((rows, columns), strides) = (view.dim(), view.strides());
        // SAFETY: the same elements, borrowed until this function returns.
        unsafe {
            faer::MatRef::from_raw_parts(view.as_ptr(), columns, rows, strides[1], strides[0])
        }
    });
    let ((rows, columns), strides) = (c.dim(), [c.strides()[0], c.strides()[1]]);
    // SAFETY: as above.
    let c = unsafe {
        faer::MatMut::from_raw_parts_mut(c.as_mut_ptr(), columns, rows, strides[1], strides[0])
    };
    faer::linalg::matmul::matmul(c, faer::Accum::Add, b, a, alpha, faer::Par::Seq);
}

/// `c[rows, columns] += a[rows, terms] * b[terms, columns]`, in local rows and columns.
struct Step {
    rows: Range<usize>,
    columns: Range<usize>,
    terms: Range<usize>,
}

impl Step {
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

    /// Starts to get the two panels.
    ///
    /// # Safety
    /// `panels` are left alone until the scope ends.
    unsafe fn fetch<'scope, T: Element>(
        &self,
        scope: &'scope Scope<'_>,
        own: &Share,
        [a, b]: [&Storage<T>; 2],
        [a_panel, b_panel]: &mut [Vec<T>; 2],
    ) -> Result<[Flight<'scope>; 2]> {
        let terms = Indices::range(0..a.grid.shape[1]);
        let start = |factor: &Storage<T>, axes, tile: [&Range<usize>; 2], panel: &mut Vec<T>| {
            panel.resize(tile[0].len() * tile[1].len(), T::default());
            let strides = [tile[1].len() as isize, 1];
            let pieces = select(&factor.grid, axes, &tile.map(Range::clone), &strides);
            // SAFETY: the panel holds the tile, and the caller vouches for the borrow.
            unsafe { factor.start(scope, Action::Get, &pieces, panel.as_mut_ptr()) }
        };
        let (a_axes, b_axes) = ([own.axes[0], terms], [terms, own.axes[1]]);
        Ok([
            start(a, &a_axes, [&self.rows, &self.terms], a_panel)?,
            start(b, &b_axes, [&self.terms, &self.columns], b_panel)?,
        ])
    }

    fn multiply<T: Float>(
        &self,
        c: &mut ArrayViewMut2<T>,
        alpha: T,
        [a, b]: &[Vec<T>; 2],
        next: &[Flight; 2],
    ) -> Result<()> {
        let panel = |shape, values| ArrayView2::from_shape(shape, values).expect("a whole panel");
        let mut a = panel((self.rows.len(), self.terms.len()), &a[..]);
        let b = panel((self.terms.len(), self.columns.len()), &b[..]);
        let mut c = c.slice_mut(s![self.rows.clone(), self.columns.clone()]);
        while !c.is_empty() {
            let arrived = next[0].test()? & next[1].test()?;
            let rows = c
                .nrows()
                .min(if arrived { SIDE } else { ROWS_BETWEEN_TESTS });
            let (c_parts, a_parts) = (c.split_at(Axis(0), rows), a.split_at(Axis(0), rows));
            T::gemm(c_parts.0, alpha, a_parts.0, b);
            (c, a) = (c_parts.1, a_parts.1);
        }
        Ok(())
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
        let (left, right, product) = (a.shape(), b.shape(), self.shape());
        if left[1] != right[0] || product != [left[0], right[1]] {
            return Err(invalid(format!(
                "matmul: the shapes {left:?} and {right:?} do not multiply to {product:?}"
            )));
        }
        let (team, own) = (self.team().clone(), self.storage.own());
        let steps = Step::all(&own, left[1], team.rank());
        let factors = [&a.storage, &b.storage];
        self.with_local(|local| {
            let mut c = local.view_mut();
            if beta == T::default() {
                c.fill(beta);
            } else if beta != T::ONE {
                c.map_inplace(|element| *element *= beta);
            }
            let (mut present, mut next) = Default::default();
            // Turn `n` fetches for step `n`, and multiplies for the step before it.
            for turn in 0..=steps.len() {
                team.scope(|scope| {
                    let flights = match steps.get(turn) {
                        // SAFETY: `next` is used again only after the scope.
                        Some(step) => unsafe { step.fetch(scope, &own, factors, &mut next) }?,
                        None => Default::default(),
                    };
                    if turn > 0 {
                        steps[turn - 1].multiply(&mut c, alpha, &present, &flights)?;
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
