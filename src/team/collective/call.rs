//! The identity of a collective call, which every post and message carries.
//!
//! The team and the call's sequence number need no field: each team has a workspace of its own,
//! and its posts and messages are numbered.

use std::any::TypeId;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use bytemuck::{Pod, Zeroable};
use farspan_accumulate::{Complex32, Complex64, Element, ElementType, Op, bf16, f16};

use crate::access::{Allocation, assert_storable};

const NAME_BYTES: usize = 20;
const OPS: [Op; 7] = [
    Op::Sum,
    Op::Product,
    Op::Min,
    Op::Max,
    Op::And,
    Op::Or,
    Op::Xor,
];

/// What [`Call::number`] holds.
const LENGTH: u8 = 1;
const WINDOW: u8 = 2;
const WIDTH: u8 = 3;

/// The [`Call::element`] of a type of the program's, whose size is then in [`Call::operands`].
const STRUCT: u8 = u8::MAX - 1;

/// The [`Call::phase`] of the meeting that ends a loan of a window.
const ENDING: u8 = u8::MAX;

/// Everything that the members of a collective must agree on.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Call {
    /// The method that the program called. The collectives that the library makes inside it have
    /// this name too, so no other method can take their place.
    name: [u8; NAME_BYTES],
    /// All ones if there is none, as for `element` and `op`.
    root: u32,
    number: u64,
    /// A hash of the other windows that it reads and of its patches, or 0.
    operands: u32,
    meaning: u8,
    element: u8,
    op: u8,
    /// How many exchanges of this call went before.
    phase: u8,
}

impl Call {
    #[inline]
    pub(crate) fn named(name: &str) -> Self {
        let mut call = Self {
            root: u32::MAX,
            element: u8::MAX,
            op: u8::MAX,
            ..Self::zeroed()
        };
        let length = name.len().min(NAME_BYTES);
        call.name[..length].copy_from_slice(&name.as_bytes()[..length]);
        call
    }

    /// A call on `len` elements.
    #[inline]
    pub(super) fn of<T: Pod>(name: &str, len: usize) -> Self {
        Self::named(name).with_len(len).with_type::<T>()
    }

    /// A call on `window`, which belongs to the calling team, that also reads `operands`.
    pub(crate) fn on(name: &str, window: &Allocation, operands: &[&Allocation]) -> Self {
        let mut call = Self::named(name);
        (call.meaning, call.number) = (WINDOW, window.identity());
        if !operands.is_empty() {
            let mut hasher = DefaultHasher::new();
            for other in operands {
                (other.context.group.members[0].world_rank, other.identity()).hash(&mut hasher);
            }
            call.operands = hasher.finish() as u32 | 1;
        }
        call
    }

    /// Members must also agree on `arguments`, such as the patches of a call on arrays.
    #[cfg(any(feature = "array", feature = "cuda"))]
    pub(crate) fn with_arguments(mut self, arguments: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        (self.operands, arguments).hash(&mut hasher);
        self.operands = hasher.finish() as u32 | 1;
        self
    }

    pub(super) fn with_len(mut self, len: usize) -> Self {
        (self.meaning, self.number) = (LENGTH, len as u64);
        self
    }

    pub(crate) fn with_width(mut self, width: usize) -> Self {
        (self.meaning, self.number) = (WIDTH, width as u64);
        self
    }

    pub(crate) fn with_root(mut self, root: usize) -> Self {
        self.root = root as u32;
        self
    }

    pub(crate) fn with_element(mut self, element: ElementType) -> Self {
        self.element = element.code();
        self
    }

    /// A number is known by its type. Names of other types may differ between the programs of one
    /// job, so those are known by their size.
    #[inline]
    pub(crate) fn with_type<T: Pod>(mut self) -> Self {
        const { assert_storable::<T>() };
        macro_rules! numbers {
            ($($number:ty),*) => {$(
                if TypeId::of::<T>() == TypeId::of::<$number>() {
                    return self.with_element(<$number>::TYPE);
                }
            )*};
        }
        numbers!(f64, f32, i32, i64, u32, u64, usize, isize, u8, i8, u16, i16);
        numbers!(f16, bf16, Complex32, Complex64);
        (self.element, self.operands) = (STRUCT, size_of::<T>() as u32);
        self
    }

    pub(crate) fn with_op(mut self, op: Op) -> Self {
        self.op = op.code();
        self
    }

    pub(super) fn next_phase(&mut self) {
        self.phase = self.phase.wrapping_add(1);
    }

    /// The meeting that ends this call, after the program's closure has run.
    pub(crate) fn ending(mut self) -> Self {
        self.phase = ENDING;
        self
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let op = OPS.iter().find(|op| self.op == op.code());
        let (number, operands) = (self.number, self.operands);
        let is_ending = self.phase == ENDING;
        let element = match ElementType::from_code(self.element) {
            _ if self.element == STRUCT => Some(format!("a type of {operands} bytes")),
            element => element.map(|element| element.to_string()),
        };
        let details = [
            op.map(Op::to_string),
            match (self.meaning, element) {
                (LENGTH, Some(element)) => Some(format!("{number} x {element}")),
                (LENGTH, None) => Some(format!("{number} bytes")),
                (WINDOW, _) => Some(format!("window {number:#x}")),
                (WIDTH, _) => Some(format!("width {number}")),
                (_, element) => element,
            },
            (self.meaning == WINDOW && operands != 0)
                .then(|| format!("patches and other arrays {operands:#x}")),
            (self.root != u32::MAX).then(|| format!("root {}", self.root)),
            (self.phase != 0 && !is_ending).then(|| format!("phase {}", self.phase + 1)),
        ];
        let details: Vec<_> = details.into_iter().flatten().collect();
        f.write_str(if is_ending { "the end of " } else { "" })?;
        f.write_str(String::from_utf8_lossy(&self.name).trim_end_matches('\0'))?;
        if !details.is_empty() {
            write!(f, "({})", details.join(", "))?;
        }
        Ok(())
    }
}
