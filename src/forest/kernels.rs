//! Packing values by a pattern, and copying or combining packed values into their places.
//!
//! The two buffers are checked once against the pattern's extent, and the loops then check nothing.
//! The combining loops are the only code that is made for each element type.

use farspan_accumulate::{Reduction, in_default_float_mode};
use farspan_strided::{Level, Places, Plan, Vector, copy, copy_bytes, copy_vector};

use super::pattern::{Pattern, PatternForm};
use crate::access::{Bytes, BytesMut};
use crate::{Element, Error, Op, Result};

/// Runs of at least this many bytes go to the vector kernels.
const WIDE_BYTES: usize = 128;

/// What an arriving value does to the one that is there. An [`Op`] converts into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Combine {
    /// It takes its place.
    Replace,
    /// The result is `there op arriving`, element by element.
    With(Op),
}

impl From<Op> for Combine {
    fn from(op: Op) -> Self {
        Self::With(op)
    }
}

impl Pattern {
    /// Panics unless the buffers hold every index and the whole message, in blocks of `unit` bytes.
    #[inline(always)]
    fn check(&self, unit: usize, values: usize, packed: usize) {
        assert!(self.extent().saturating_mul(unit) <= values);
        assert!(self.len().saturating_mul(unit) <= packed);
    }

    /// Copies the pattern's blocks of `unit` bytes to the start of `packed`.
    pub fn pack(&self, unit: usize, values: Bytes, packed: BytesMut) {
        self.copy::<true>(unit, values, packed);
    }

    /// Copies from the pattern's places if `PACK`, and else to them.
    fn copy<const PACK: bool>(&self, unit: usize, from: Bytes, to: BytesMut) {
        /// Turns a pair for the values and the message into one for source and destination, or back.
        fn directed<const PACK: bool, S>(values: S, packed: S) -> (S, S) {
            if PACK {
                (values, packed)
            } else {
                (packed, values)
            }
        }
        let (values, packed) = directed::<PACK, Bytes>(from, to.into());
        self.check(unit, values.len(), packed.len());
        let (values, mut packed) = (values.as_ptr(), packed.as_ptr());
        let lines = match self.form() {
            PatternForm::Lines(lines) => lines,
            PatternForm::List(indices) => {
                let listed = Places::Listed {
                    indices,
                    origin: 0,
                    unit,
                };
                let (src, dst) = directed::<PACK, _>(listed, Places::Packed);
                let vector = Vector::new(unit, self.len(), src, dst).expect("it fits a buffer");
                // SAFETY: `check` has shown that every listed block and the message are in bounds.
                return unsafe { copy_vector(&vector, from.as_ptr(), to.as_ptr()) };
            }
        };
        for line in lines {
            let row = line.width * unit;
            let (src, dst) = directed::<PACK, _>(values.wrapping_add(line.start * unit), packed);
            if line.count == 1 {
                // SAFETY: `check` has shown that every line and the message are in bounds.
                unsafe { copy_bytes(src, dst, row) };
            } else {
                let (src_stride, dst_stride) =
                    directed::<PACK, _>(line.stride * unit as isize, row as isize);
                let level = Level {
                    count: line.count,
                    src_stride,
                    dst_stride,
                };
                let plan = Plan::new(row, [level]).expect("it fits a buffer");
                // SAFETY: `check` has shown that every line and the message are in bounds.
                unsafe { copy(&plan, src, dst) };
            }
            packed = packed.wrapping_add(row * line.count);
        }
    }
}

/// A [`Combine`] on a known element type.
#[derive(Clone, Copy)]
pub(super) enum Fold {
    Replace,
    /// It takes the arguments of [`Fold::apply`].
    Kernel(fn(&Pattern, usize, Bytes, BytesMut)),
}

impl Fold {
    #[inline]
    pub fn new<T: Element>(combine: Combine) -> Result<Self> {
        let Combine::With(op) = combine else {
            return Ok(Self::Replace);
        };
        // A closure for each operation makes it a constant in the loops.
        macro_rules! kernels {
            ($($name:ident),*) => {
                match op {
                    $(Op::$name if op.applies_to(T::TYPE) => |pattern, unit, packed, values| {
                        in_default_float_mode(!T::TYPE.is_integer(), move || {
                            fold::<T>(Op::$name, pattern, unit, packed, values)
                        })
                    },)*
                    _ => return Err(Error::Invalid(format!("{} has no {op}", T::TYPE))),
                }
            };
        }
        Ok(Self::Kernel(kernels!(Sum, Product, Min, Max, And, Or, Xor)))
    }

    /// Combines blocks of `unit` bytes in the pattern's order, so that repeated indices all count.
    pub fn apply(self, pattern: &Pattern, unit: usize, packed: Bytes, values: BytesMut) {
        match self {
            Self::Replace => pattern.copy::<false>(unit, packed, values),
            Self::Kernel(kernel) => kernel(pattern, unit, packed, values),
        }
    }
}

#[inline(always)]
fn fold<T: Element>(op: Op, pattern: &Pattern, unit: usize, packed: Bytes, values: BytesMut) {
    pattern.check(unit, values.len(), packed.len());
    let (block, values) = (unit / size_of::<T>(), values.as_ptr().cast::<T>());
    let (mut packed, mut wide) = (packed.as_ptr().cast::<T>(), None);
    // Combines the next `len` packed elements into the values from `start` on.
    macro_rules! run {
        ($start:expr, $len:expr) => {{
            let (there, len): (_, usize) = (values.wrapping_add($start), $len);
            // SAFETY: the runs are those of the pattern, which `check` has shown to be in bounds,
            // and together they are as long as the message.
            unsafe {
                if len * size_of::<T>() < WIDE_BYTES {
                    for at in 0..len {
                        let old = there.add(at).read_unaligned();
                        let new = packed.add(at).read_unaligned();
                        there
                            .add(at)
                            .write_unaligned(op.combine(old, new).expect(APPLIES));
                    }
                } else {
                    wide.get_or_insert_with(|| Reduction::new(op, T::TYPE).expect(APPLIES))
                        .combine(
                            there.cast(),
                            packed.cast(),
                            there.cast(),
                            len * size_of::<T>(),
                        );
                }
                packed = packed.add(len);
            }
        }};
    }
    // Single elements get loops of their own, with no inner loop.
    match pattern.form() {
        PatternForm::List(indices) if block == 1 => {
            for &index in indices {
                run!(index, 1);
            }
        }
        PatternForm::List(indices) => {
            for index in indices {
                run!(index * block, block);
            }
        }
        PatternForm::Lines(lines) => {
            for &line in lines {
                if line.width * block == 1 {
                    for run in 0..line.count {
                        run!(line.start_of(run), 1);
                    }
                } else {
                    for run in 0..line.count {
                        run!(line.start_of(run) * block, line.width * block);
                    }
                }
            }
        }
    }
}

const APPLIES: &str = "`Fold::new` has checked the operation";

/// Combines each block of `slots` into the root that `owners` names, and leaves in its place what
/// that root was before. [`Fold::new`] has accepted `combine`.
pub(super) fn fetch<T: Element>(
    combine: Combine,
    block: usize,
    owners: &[usize],
    slots: &mut [T],
    roots: &mut [T],
) {
    in_default_float_mode(!T::TYPE.is_integer(), move || {
        for (slot, owner) in slots.chunks_exact_mut(block).zip(owners) {
            for (value, root) in slot.iter_mut().zip(&mut roots[owner * block..]) {
                let updated = match combine {
                    Combine::Replace => *value,
                    Combine::With(op) => op.combine(*root, *value).expect(APPLIES),
                };
                *value = std::mem::replace(root, updated);
            }
        }
    });
}
