//! The documented arithmetic, one element at a time, sharing no code with the kernels.

use bytemuck::{bytes_of, pod_read_unaligned as read};

use crate::{Complex32, Complex64, Element, ElementType, Op, bf16, f16};

pub trait Reference: Element {
    fn axpy(dst: Self, scale: Self, src: Self) -> Self;
    fn reduce(op: Op, left: Self, right: Self) -> Option<Self>;
    /// Replaces every NaN by the same one.
    fn canonical(self) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Reference for $type {
            fn axpy(dst: Self, scale: Self, src: Self) -> Self {
                dst.wrapping_add(scale.wrapping_mul(src))
            }
            fn reduce(op: Op, left: Self, right: Self) -> Option<Self> {
                Some(match op {
                    Op::Sum => left.wrapping_add(right),
                    Op::Product => left.wrapping_mul(right),
                    Op::Min => left.min(right),
                    Op::Max => left.max(right),
                    Op::And => left & right,
                    Op::Or => left | right,
                    Op::Xor => left ^ right,
                })
            }
            fn canonical(self) -> Self {
                self
            }
        }
    )*};
}
integers!(i8, i16, i32, i64, u8, u16, u32, u64);

macro_rules! floats {
    ($($type:ty: $widen:expr, $narrow:expr;)*) => {$(
        impl Reference for $type {
            fn axpy(dst: Self, scale: Self, src: Self) -> Self {
                $narrow($widen(dst) + $widen(scale) * $widen(src))
            }
            fn reduce(op: Op, left: Self, right: Self) -> Option<Self> {
                match op {
                    Op::Sum => Some($narrow($widen(left) + $widen(right))),
                    Op::Product => Some($narrow($widen(left) * $widen(right))),
                    Op::Min | Op::Max if left.is_nan() || right.is_nan() => Some(Self::NAN),
                    Op::Min => Some(std::cmp::min_by(left, right, Self::total_cmp)),
                    Op::Max => Some(std::cmp::max_by(left, right, Self::total_cmp)),
                    Op::And | Op::Or | Op::Xor => None,
                }
            }
            fn canonical(self) -> Self {
                if self.is_nan() { Self::NAN } else { self }
            }
        }
    )*};
}
floats! {
    f16: f16::to_f32_const, f16::from_f32_const;
    bf16: bf16::to_f32_const, bf16::from_f32_const;
    f32: std::convert::identity, std::convert::identity;
    f64: std::convert::identity, std::convert::identity;
}

macro_rules! complex {
    ($($type:ty),*) => {$(
        impl Reference for $type {
            fn axpy(dst: Self, scale: Self, src: Self) -> Self {
                dst + scale * src
            }
            fn reduce(op: Op, left: Self, right: Self) -> Option<Self> {
                match op {
                    Op::Sum => Some(left + right),
                    Op::Product => Some(left * right),
                    _ => None,
                }
            }
            fn canonical(self) -> Self {
                Self::new(self.re.canonical(), self.im.canonical())
            }
        }
    )*};
}
complex!(Complex32, Complex64);

/// A [`Reference`] on bytes, so that each test is compiled once for all types.
#[derive(Clone, Copy)]
pub struct Model {
    pub element: ElementType,
    /// Takes the destination, the scale and the source.
    pub axpy: fn(&mut [u8], &[u8], &[u8]),
    pub reduce: Reduce,
    /// [`Op::combine`], which is under test.
    pub combine: Reduce,
    pub canonical: fn(&mut [u8]),
}

type Reduce = fn(Op, &[u8], &[u8]) -> Option<Vec<u8>>;

impl Model {
    fn of<T: Reference>() -> Self {
        Self {
            element: T::TYPE,
            axpy: |dst, scale, src| {
                dst.copy_from_slice(bytes_of(&T::axpy(read(dst), read(scale), read(src))));
            },
            reduce: |op, a, b| Some(bytes_of(&T::reduce(op, read(a), read(b))?).to_vec()),
            combine: |op, a, b| Some(bytes_of(&op.combine::<T>(read(a), read(b))?).to_vec()),
            canonical: |all| {
                for one in all.chunks_exact_mut(size_of::<T>()) {
                    one.copy_from_slice(bytes_of(&read::<T>(one).canonical()));
                }
            },
        }
    }

    pub fn all() -> [Self; ElementType::ALL.len()] {
        macro_rules! models {
            ($($type:ty),*) => { [$(Self::of::<$type>()),*] };
        }
        models!(
            i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64, Complex32, Complex64
        )
    }
}
