//! What each kernel does to one pair of elements, written once for every instruction set.
//!
//! Rust never contracts a product and a sum into a fused multiply-add, so the vector code that
//! the compiler makes of these rules gives the bits of the scalar code.

use std::marker::PhantomData;

use bytemuck::Pod;

use crate::{Complex, f16};

/// The bytes of a scale of any element type, in a form that travels in two registers.
#[derive(Clone, Copy, Default)]
pub(crate) struct Scale(pub u64, pub u64);

impl Scale {
    #[inline(always)]
    pub fn new<T: Pod>(value: T) -> Self {
        let mut words = [0_u64; 2];
        bytemuck::bytes_of_mut(&mut words)[..size_of::<T>()]
            .copy_from_slice(bytemuck::bytes_of(&value));
        Self(words[0], words[1])
    }

    #[inline(always)]
    pub fn get<T: Pod>(self) -> T {
        bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&[self.0, self.1])[..size_of::<T>()])
    }
}

/// A function of two elements. For an update, `left` is the destination and `right` the source.
pub(crate) trait Rule: Copy {
    type Item: Pod;

    fn new(scale: Scale) -> Self;

    fn one(self, left: Self::Item, right: Self::Item) -> Self::Item;

    /// For a rule on `f16`, what it does between widening and rounding, which a CPU may do for it.
    #[cfg_attr(
        not(target_arch = "x86_64"),
        allow(dead_code, reason = "only F16C uses it")
    )]
    #[inline(always)]
    fn on_widened_f16(self) -> Option<impl Rule<Item = f32>> {
        None::<Sum<f32>>
    }
}

pub(crate) trait Ring: Pod {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

pub(crate) trait Ordered: Pod {
    fn lesser(self, other: Self) -> Self;
    fn greater(self, other: Self) -> Self;
}

macro_rules! operations {
    ($trait:ident for $($type:ty),*: $methods:tt) => {
        $(operations!(@one $trait, $type, $methods);)*
    };
    (@one $trait:ident, $type:ty, { $($name:ident($a:ident, $b:ident) = $value:expr;)* }) => {
        impl $trait for $type {
            $(#[inline(always)]
            fn $name(self, $b: Self) -> Self {
                let $a = self;
                $value
            })*
        }
    };
}

// Signed integers wrap to the same bits as unsigned ones, and share their kernels.
operations!(Ring for u8, u16, u32, u64: {
    plus(a, b) = a.wrapping_add(b);
    times(a, b) = a.wrapping_mul(b);
});
operations!(Ring for f32, f64: {
    plus(a, b) = a + b;
    times(a, b) = a * b;
});
// Adding a negated product rounds like subtracting it, and gives both parts the same form.
operations!(Ring for Complex<f32>, Complex<f64>: {
    plus(a, b) = Complex::new(a.re + b.re, a.im + b.im);
    times(a, b) = Complex::new(a.re * b.re + -a.im * b.im, a.re * b.im + a.im * b.re);
});
operations!(Ordered for i8, i16, i32, i64, u8, u16, u32, u64: {
    lesser(a, b) = a.min(b);
    greater(a, b) = a.max(b);
});

// The two choices differ only for NaN and for zeros of unlike sign, where the OR of their bits is
// a NaN or `-0.0`. The standard `min` leaves the sign of zero to the CPU, and drops NaN.
operations!(Ordered for f32, f64: {
    lesser(a, b) = Self::from_bits(
        (if a < b { a } else { b }).to_bits() | (if b < a { b } else { a }).to_bits()
    );
    greater(a, b) = -(-a).lesser(-b);
});

macro_rules! unscaled_rules {
    ($($name:ident<T: $bound:path>($left:ident, $right:ident) = $value:expr;)*) => {$(
        #[derive(Clone, Copy)]
        pub(crate) struct $name<T>(PhantomData<T>);

        impl<T: Pod + $bound> Rule for $name<T> {
            type Item = T;

            #[inline(always)]
            fn new(_: Scale) -> Self {
                Self(PhantomData)
            }

            #[inline(always)]
            fn one(self, $left: T, $right: T) -> T {
                $value
            }
        }
    )*};
}

unscaled_rules! {
    Sum<T: Ring>(left, right) = left.plus(right);
    Product<T: Ring>(left, right) = left.times(right);
    Min<T: Ordered>(left, right) = left.lesser(right);
    Max<T: Ordered>(left, right) = left.greater(right);
    And<T: std::ops::BitAnd<Output = T>>(left, right) = left & right;
    Or<T: std::ops::BitOr<Output = T>>(left, right) = left | right;
    Xor<T: std::ops::BitXor<Output = T>>(left, right) = left ^ right;
}

/// `left + scale * right`.
#[derive(Clone, Copy)]
pub(crate) struct Axpy<T>(T);

impl<T: Ring> Rule for Axpy<T> {
    type Item = T;

    #[inline(always)]
    fn new(scale: Scale) -> Self {
        Self(scale.get())
    }

    #[inline(always)]
    fn one(self, left: T, right: T) -> T {
        left.plus(self.0.times(right))
    }
}

/// An `f32` rule applied to `bf16`.
#[derive(Clone, Copy)]
pub(crate) struct OnBf16<R>(R);

#[inline(always)]
fn widen_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

impl<R: Rule<Item = f32>> Rule for OnBf16<R> {
    type Item = u16;

    #[inline(always)]
    fn new(scale: Scale) -> Self {
        Self(R::new(Scale::new(widen_bf16(scale.get()))))
    }

    #[inline(always)]
    fn one(self, left: u16, right: u16) -> u16 {
        let bits = self.0.one(widen_bf16(left), widen_bf16(right)).to_bits();
        // A NaN made from widened operands has a zero low half, so rounding leaves it a NaN.
        (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16
    }
}

/// An `f32` rule applied to `f16`.
#[derive(Clone, Copy)]
pub(crate) struct OnF16<R>(R);

impl<R: Rule<Item = f32>> Rule for OnF16<R> {
    type Item = f16;

    #[inline(always)]
    fn new(scale: Scale) -> Self {
        Self(R::new(Scale::new(scale.get::<f16>().to_f32_const())))
    }

    #[inline]
    fn one(self, left: f16, right: f16) -> f16 {
        f16::from_f32(self.0.one(left.to_f32(), right.to_f32()))
    }

    #[inline(always)]
    fn on_widened_f16(self) -> Option<impl Rule<Item = f32>> {
        Some(self.0)
    }
}
