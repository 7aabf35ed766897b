//! The collective operations of patches, on whole arrays.

use bytemuck::Pod;
use ndarray::{Dimension, Ix2};

use super::{Float, GlobalArray, Norm, Patch};
use crate::{Element, Real, Result};

/// Defines methods that call those of a patch of all elements.
macro_rules! forward {
    ($($self:ident $name:ident[$($generics:tt)*]($($argument:ident: $type:ty),*) -> $output:ty;)*) => {
        $(forward!(@$self $name[$($generics)*]($($argument: $type),*) -> $output);)*
    };
    (@mut $name:ident[$($generics:tt)*]($($argument:ident: $type:ty),*) -> $output:ty) => {
        #[doc = concat!("Collective. [`PatchMut::", stringify!($name), "`](super::PatchMut::",
            stringify!($name), ") on the whole array.")]
        pub fn $name<$($generics)*>(&mut self, $($argument: $type),*) -> Result<$output> {
            self.as_patch_mut().$name($($argument),*)
        }
    };
    (@ref $name:ident[$($generics:tt)*]($($argument:ident: $type:ty),*) -> $output:ty) => {
        #[doc = concat!("Collective. [`Patch::", stringify!($name), "`] on the whole array.")]
        pub fn $name<$($generics)*>(&self, $($argument: $type),*) -> Result<$output> {
            self.as_patch().$name($($argument),*)
        }
    };
}

/// # Whole arrays
///
/// These methods are [collective](super::PatchMut#collective-operations) over the team of `self`.
/// Where one takes only whole arrays, that of [`as_patch_mut`](Self::as_patch_mut) takes patches.
impl<T: Element, D: Dimension> GlobalArray<T, D> {
    /// Sets every element to `value`.
    pub fn fill(&mut self, value: T) -> Result<()> {
        self.as_patch_mut().fill(value)
    }

    /// Multiplies every element by `factor`.
    pub fn scale(&mut self, factor: T) -> Result<()> {
        self.as_patch_mut().scale(factor)
    }

    /// `self += scale * other`, for an array of the same shape.
    pub fn add(&mut self, scale: T, other: &Self) -> Result<()> {
        self.as_patch_mut().add(scale, other)
    }

    /// The sum of the products of the two arrays' elements, with the same bits on every rank.
    /// Complex numbers are not conjugated.
    pub fn dot(&self, other: &Self) -> Result<T> {
        self.as_patch().dot(other)
    }

    /// Copies an array of the same shape.
    pub fn copy_from(&mut self, source: &Self) -> Result<()> {
        self.as_patch_mut().copy_from(source)
    }

    /// Copies an array with its axes reversed: `self[i, j] = source[j, i]` for a matrix.
    pub fn transpose_from(&mut self, source: &Self) -> Result<()> {
        (self.as_patch_mut().t()).copy_as("transpose_from", &source.as_patch())
    }

    forward! {
        mut fill_with[](value: impl FnMut(&[usize]) -> T) -> ();
        mut map[](each: impl FnMut(T) -> T) -> ();
        mut zip['a, U: Element](other: impl Into<Patch<'a, U>>, each: impl FnMut(T, U) -> T) -> ();
        mut zip2['a, U: Element, V: Element](
            first: impl Into<Patch<'a, U>>,
            second: impl Into<Patch<'a, V>>,
            each: impl FnMut(T, U, V) -> T
        ) -> ();
        mut scale_rows['a](factors: impl Into<Patch<'a, T>>) -> ();
        mut scale_columns['a](factors: impl Into<Patch<'a, T>>) -> ();
        mut permute['a](pattern: &str, alpha: T, a: impl Into<Patch<'a, T>>, beta: T) -> ();
        ref sum[]() -> T;
        ref reduce[R: Pod](identity: R, map: impl FnMut(T) -> R, combine: impl FnMut(R, R) -> R) -> R;
        ref zip_reduce['a, U: Element, R: Pod](
            other: impl Into<Patch<'a, U>>,
            identity: R,
            map: impl FnMut(T, U) -> R,
            combine: impl FnMut(R, R) -> R
        ) -> R;
    }
}

impl<T: Real, D: Dimension> GlobalArray<T, D> {
    forward! {
        ref max_element[]() -> (T, Vec<usize>);
        ref min_element[]() -> (T, Vec<usize>);
    }
}

impl<T: Float, D: Dimension> GlobalArray<T, D> {
    forward! {
        mut contract['a](
            pattern: &str,
            alpha: T,
            a: impl Into<Patch<'a, T>>,
            b: impl Into<Patch<'a, T>>,
            beta: T
        ) -> ();
        mut symmetrize[]() -> ();
        mut cholesky[]() -> ();
        mut solve['a](a: impl Into<Patch<'a, T>>) -> ();
        mut solve_cholesky['a](a: impl Into<Patch<'a, T>>) -> ();
        ref dot_conjugated['a](other: impl Into<Patch<'a, T>>) -> T;
        ref norm[](norm: Norm) -> f64;
        ref eigh[]() -> (Vec<f64>, GlobalArray<T, Ix2>);
        ref eigh_generalized['a](b: impl Into<Patch<'a, T>>) -> (Vec<f64>, GlobalArray<T, Ix2>);
    }
}

/// # Matrices
impl<T: Float> GlobalArray<T, Ix2> {
    /// Collective. `self = alpha * a * b + beta * self`. With a `beta` of zero, the old elements
    /// do not matter even if they are NaN.
    ///
    /// [`PatchMut::matmul`](super::PatchMut::matmul) also takes transposes, patches and vectors.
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
        (self.as_patch_mut()).matmul_with_progress([alpha, beta], [a.into(), b.into()], progress)
    }
}
