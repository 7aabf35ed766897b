//! The types that can be accumulated and reduced, as Rust types and as values.

use std::fmt::{self, Debug, Display};

use crate::{Complex32, Complex64, bf16, f16};

mod sealed {
    pub trait Sealed {}
}

/// A plain number: an integer of up to 64 bits, a float or a complex float.
///
/// `usize` and `isize` count as the fixed-width integers of their size. The trait is sealed.
pub trait Element:
    sealed::Sealed + bytemuck::Pod + Default + PartialEq + Debug + Send + Sync + 'static
{
    /// This type as a value.
    const TYPE: ElementType;
    /// The scale that makes an accumulate a plain sum.
    const ONE: Self;
}

/// An [`Element`] that has bitwise operations.
pub trait Integer: Element + Ord {}

/// An [`Element`] that has an order: an integer or a float.
pub trait Real: Element + PartialOrd {}

macro_rules! elements {
    ($($variant:ident = $code:literal: $type:ident, $one:expr $(, $marker:ident)*;)*) => {
        /// An [`Element`] type as a value. It prints as the name of the Rust type.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum ElementType {
            $(#[doc = concat!("`", stringify!($type), "`")] $variant = $code,)*
        }

        impl ElementType {
            /// Every type, in the order of their codes.
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),*];

            /// The size of one element.
            #[inline]
            pub const fn bytes(self) -> usize {
                match self { $(Self::$variant => size_of::<$type>(),)* }
            }

            /// The alignment of the Rust type. For a complex type it is that of one part.
            #[inline]
            pub const fn alignment(self) -> usize {
                match self { $(Self::$variant => align_of::<$type>(),)* }
            }

            /// The type that has this [`code`](Self::code), if any.
            #[inline]
            pub const fn from_code(code: u8) -> Option<Self> {
                match code { $($code => Some(Self::$variant),)* _ => None }
            }
        }

        impl Display for ElementType {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(match self { $(Self::$variant => stringify!($type),)* })
            }
        }

        $(element!($type, $variant, $one $(, $marker)*);)*
    };
}

macro_rules! element {
    ($type:ident, $variant:ident, $one:expr $(, $marker:ident)*) => {
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const TYPE: ElementType = ElementType::$variant;
            const ONE: Self = $one;
        }
        $(impl $marker for $type {})*
    };
}

elements! {
    I8 = 0: i8, 1, Real, Integer;
    I16 = 1: i16, 1, Real, Integer;
    I32 = 2: i32, 1, Real, Integer;
    I64 = 3: i64, 1, Real, Integer;
    U8 = 4: u8, 1, Real, Integer;
    U16 = 5: u16, 1, Real, Integer;
    U32 = 6: u32, 1, Real, Integer;
    U64 = 7: u64, 1, Real, Integer;
    F16 = 8: f16, f16::ONE, Real;
    Bf16 = 9: bf16, bf16::ONE, Real;
    F32 = 10: f32, 1.0, Real;
    F64 = 11: f64, 1.0, Real;
    C32 = 12: Complex32, Complex32::new(1.0, 0.0);
    C64 = 13: Complex64, Complex64::new(1.0, 0.0);
}

#[cfg(target_pointer_width = "64")]
element!(isize, I64, 1, Real, Integer);
#[cfg(target_pointer_width = "64")]
element!(usize, U64, 1, Real, Integer);

impl ElementType {
    /// A number below 128 that names this type in messages.
    #[inline]
    pub const fn code(self) -> u8 {
        self as u8
    }

    #[doc(hidden)]
    #[inline]
    pub const fn is_integer(self) -> bool {
        self.code() <= Self::U64.code()
    }

    #[inline]
    pub(crate) const fn is_complex(self) -> bool {
        matches!(self, Self::C32 | Self::C64)
    }
}
