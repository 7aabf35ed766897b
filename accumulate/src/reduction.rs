//! `out = left op right`, the step that collectives and star forests fold with.

use std::fmt;

use farspan_strided::cpu::{Compiled, InstructionSet};

use crate::loops::CombineRow;
use crate::rule::{And, Max, Min, OnBf16, OnF16, Or, Product, Rule, Scale, Sum, Xor};
use crate::{Complex32, Complex64, Element, ElementType, in_default_float_mode};

/// Evaluates `$value` with `$rule` naming the rule of an operation on a type, if there is one.
/// Bitwise rules work on `$bits`, whatever the integer.
macro_rules! with_rule {
    ($op:expr, $element:expr, $bits:ty, $rule:ident => $value:expr) => {{
        use ElementType::*;
        macro_rules! using {
            ($type:ty) => {{
                type $rule = $type;
                Some($value)
            }};
        }
        macro_rules! arithmetic {
            ($name:ident) => {
                match $element {
                    I8 | U8 => using!($name<u8>),
                    I16 | U16 => using!($name<u16>),
                    I32 | U32 => using!($name<u32>),
                    I64 | U64 => using!($name<u64>),
                    F16 => using!(OnF16<$name<f32>>),
                    Bf16 => using!(OnBf16<$name<f32>>),
                    F32 => using!($name<f32>),
                    F64 => using!($name<f64>),
                    C32 => using!($name<Complex32>),
                    C64 => using!($name<Complex64>),
                }
            };
        }
        macro_rules! ordered {
            ($name:ident) => {
                match $element {
                    I8 => using!($name<i8>),
                    I16 => using!($name<i16>),
                    I32 => using!($name<i32>),
                    I64 => using!($name<i64>),
                    U8 => using!($name<u8>),
                    U16 => using!($name<u16>),
                    U32 => using!($name<u32>),
                    U64 => using!($name<u64>),
                    F16 => using!(OnF16<$name<f32>>),
                    Bf16 => using!(OnBf16<$name<f32>>),
                    F32 => using!($name<f32>),
                    F64 => using!($name<f64>),
                    C32 | C64 => None,
                }
            };
        }
        match $op {
            Op::Sum => arithmetic!(Sum),
            Op::Product => arithmetic!(Product),
            Op::Min => ordered!(Min),
            Op::Max => ordered!(Max),
            Op::And | Op::Or | Op::Xor if !$element.is_integer() => None,
            Op::And => using!(And<$bits>),
            Op::Or => using!(Or<$bits>),
            Op::Xor => using!(Xor<$bits>),
        }
    }};
}

/// How a reduction combines two elements. The [crate's page](crate#arithmetic) says how each
/// type rounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum Op {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The lesser of two real numbers: NaN if either is, and `-0.0` rather than `+0.0`.
    Min,
    /// The greater of two real numbers: NaN if either is, and `+0.0` rather than `-0.0`.
    Max,
    /// Bitwise AND of integers.
    And,
    /// Bitwise OR of integers.
    Or,
    /// Bitwise exclusive OR of integers.
    Xor,
}

impl Op {
    /// A small number that names this operation in messages.
    #[inline]
    pub const fn code(self) -> u8 {
        self as u8
    }

    /// Whether this operation has a meaning for `element`.
    #[inline]
    pub const fn applies_to(self, element: ElementType) -> bool {
        match self {
            Self::Sum | Self::Product => true,
            Self::Min | Self::Max => !element.is_complex(),
            Self::And | Self::Or | Self::Xor => element.is_integer(),
        }
    }

    /// `left op right` with the bits that a [`Reduction`] gives, or `None` if the operation
    /// does not [apply to](Self::applies_to) `T`. It is meant for inner loops, and so computes in
    /// the floating-point mode of the thread.
    #[inline]
    pub fn combine<T: Element>(self, left: T, right: T) -> Option<T> {
        // Holding the operands as untyped bytes lets every arm compile for every `T`.
        let (left, right) = (Scale::new(left), Scale::new(right));
        with_rule!(self, T::TYPE, u64, R => combine_one::<R>(left, right)).map(Scale::get)
    }
}

#[inline(always)]
fn combine_one<R: Rule>(left: Scale, right: Scale) -> Scale {
    Scale::new(R::new(Scale::default()).one(left.get(), right.get()))
}

impl fmt::Display for Op {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Sum => "sum",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
            Self::And => "and",
            Self::Or => "or",
            Self::Xor => "xor",
        })
    }
}

/// An [`Op`] on arrays of an element type known at run time.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    row: Compiled<*const u8, usize>,
    uses_floats: bool,
}

impl Reduction {
    /// The kernel for `op` on `element`, or `None` if it does not [apply](Op::applies_to).
    pub fn new(op: Op, element: ElementType) -> Option<Self> {
        Self::on(InstructionSet::best(), op, element)
    }

    /// The CPU must have `set`.
    pub(crate) fn on(set: InstructionSet, op: Op, element: ElementType) -> Option<Self> {
        let row = with_rule!(op, element, u8, R => set.compile::<CombineRow<R>>())?;
        let uses_floats = !element.is_integer();
        Some(Self { row, uses_floats })
    }

    /// Sets `out[i] = left[i] op right[i]` over `bytes` bytes.
    ///
    /// `out` may be `left` or `right`. If it overlaps one in part, the values are unspecified.
    ///
    /// # Safety
    /// `left` and `right` are valid for reading and `out` for writing `bytes` bytes, a whole
    /// number of elements. None need be aligned.
    #[inline]
    pub unsafe fn combine(&self, left: *const u8, right: *const u8, out: *mut u8, bytes: usize) {
        let row = self.row;
        // SAFETY: the operands are valid, and the kernel was chosen for this CPU.
        in_default_float_mode(self.uses_floats, move || unsafe {
            row(left, right, out, bytes)
        })
    }
}
