//! Arithmetic on elements of any type, and the types that linear algebra takes.

use bytemuck::cast;
use farspan_accumulate::ElementType::{C32, C64, F32, F64};

use crate::{Complex32, Complex64, Element, Op};

mod sealed {
    /// It has no methods or bounds, which would clash with those of a program's other traits.
    pub trait Sealed {
        /// `Self`. Only a program that multiplies or solves for a type compiles faer's code for it.
        type FaerScalar: faer::traits::ComplexField + bytemuck::Pod;
    }
}

/// An element type for products, norms and solvers: `f32`, `f64` or their complex forms.
pub trait Float: Element + sealed::Sealed {}

macro_rules! floats {
    ($($float:ty),*) => {$(
        impl Float for $float {}

        impl sealed::Sealed for $float {
            type FaerScalar = Self;
        }
    )*};
}

floats!(f32, f64, Complex32, Complex64);

#[inline(always)]
pub(super) fn plus<T: Element>(left: T, right: T) -> T {
    Op::Sum
        .combine(left, right)
        .expect("all elements have sums")
}

#[inline(always)]
pub(super) fn times<T: Element>(left: T, right: T) -> T {
    (Op::Product.combine(left, right)).expect("all elements have products")
}

pub(super) const fn is_complex<T: Float>() -> bool {
    matches!(T::TYPE, C32 | C64)
}

/// The distance from 1 to the next number.
pub(super) const fn epsilon<T: Float>() -> f64 {
    match T::TYPE {
        F32 | C32 => f32::EPSILON as f64,
        _ => f64::EPSILON,
    }
}

#[inline(always)]
pub(super) fn widen<T: Float>(value: T) -> Complex64 {
    match T::TYPE {
        F32 => f64::from(cast::<T, f32>(value)).into(),
        F64 => cast::<T, f64>(value).into(),
        C32 => cast(cast::<T, [f32; 2]>(value).map(f64::from)),
        _ => cast(value),
    }
}

/// A real type drops the imaginary part.
#[inline(always)]
pub(super) fn narrow<T: Float>(value: Complex64) -> T {
    match T::TYPE {
        F32 => cast(value.re as f32),
        F64 => cast(value.re),
        C32 => cast([value.re as f32, value.im as f32]),
        _ => cast(value),
    }
}

#[inline(always)]
pub(super) fn scaled<T: Float>(value: T, factor: f64) -> T {
    narrow(widen(value) * factor)
}

#[inline(always)]
pub(super) fn conjugate<T: Float>(value: T) -> T {
    match is_complex::<T>() {
        true => narrow(widen(value).conj()),
        false => value,
    }
}

#[inline(always)]
pub(super) fn magnitude<T: Float>(value: T) -> f64 {
    match widen(value) {
        value if !is_complex::<T>() => value.re.abs(),
        value => value.norm(),
    }
}
