//! The element types and the accumulate and reduction kernels of farspan.
//!
//! An [`Update`] is `dst += scale * src` or `dst ^= src`, and a [`Reduction`] is
//! `out = left op right`. Both carry their element type as a value, so they can cross a C
//! interface or a network. The kernels take raw pointers, need no alignment and take no locks.
//!
//! ```
//! use farspan_accumulate::Update;
//!
//! let src = [1.0_f64, 2.0, 3.0];
//! let mut dst = [10.0_f64; 3];
//! // SAFETY: both arrays hold 24 bytes.
//! unsafe { Update::add(0.5_f64).apply(src.as_ptr().cast(), dst.as_mut_ptr().cast(), 24) };
//! assert_eq!(dst, [10.5, 11.0, 11.5]);
//! ```
//!
//! # Arithmetic
//!
//! Each kernel has an AVX-512, an AVX2 and a portable version, chosen at run time (see
//! [`instruction_set`]). All give the same bits, except for the sign and payload of a NaN. On x86-64 and
//! AArch64 they round to nearest and keep subnormals, whatever mode the thread is in.
//!
//! | Type | Rule |
//! |---|---|
//! | Integers | Sums and products wrap. |
//! | `f32`, `f64` | The product is rounded, then the sum: there is no fused multiply-add. |
//! | [`f16`](struct@f16), [`bf16`] | The operands are widened to `f32` and the whole expression is computed there. The result is then rounded to nearest, ties to even. Subnormals are kept. |
//! | Complex | `(a + bi)(c + di)` is `(ac - bd) + (ad + bc)i`, each step rounded. As zero times infinity is NaN, an infinite part makes the other part NaN even when the scale is one. |
//!
//! [`Op::Min`] and [`Op::Max`] give NaN if either operand is NaN, and put `-0.0` below `+0.0`.

mod element;
mod float_mode;
mod loops;
mod reduction;
mod rule;
#[cfg(test)]
mod tests;
mod update;

pub use element::{Element, ElementType, Integer, Real};
#[doc(hidden)]
pub use float_mode::in_default_float_mode;
pub use half::{bf16, f16};
pub use num_complex::{Complex, Complex32, Complex64};
pub use reduction::{Op, Reduction};
pub use update::Update;

/// The version of the kernels that this CPU runs: `"avx512"`, `"avx2"` or `"portable"`.
///
/// On CPUs that slow down for AVX-512, accumulates of `f32` and `f64` take AVX2 instead.
pub fn instruction_set() -> &'static str {
    farspan_strided::cpu::InstructionSet::best().name()
}
