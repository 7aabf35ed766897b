//! Combining packed values into their places. These loops are the only code made for each type.

use farspan_accumulate::Reduction;

use super::pattern::{Form, Pattern};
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

/// Takes the pattern, the elements in a block, the packed values and the destination.
type Kernel = unsafe fn(&Pattern, usize, *const u8, *mut u8);

/// A [`Combine`] on a known element type.
#[derive(Clone, Copy)]
pub(super) enum Fold {
    Replace,
    Kernel { kernel: Kernel, block: usize },
}

impl Fold {
    #[inline]
    pub fn new<T: Element>(combine: Combine, block: usize) -> Result<Self> {
        let Combine::With(op) = combine else {
            return Ok(Self::Replace);
        };
        // A closure for each operation makes it a constant in the loops.
        macro_rules! kernels {
            ($($name:ident),*) => {
                match op {
                    $(Op::$name if op.applies_to(T::TYPE) => |pattern, block, packed, values| {
                        // SAFETY: the promise of `apply`.
                        unsafe { fold::<T>(Op::$name, pattern, block, packed.cast(), values.cast()) }
                    },)*
                    _ => return Err(Error::Invalid(format!("{} has no {op}", T::TYPE))),
                }
            };
        }
        let kernel: Kernel = kernels!(Sum, Product, Min, Max, And, Or, Xor);
        Ok(Self::Kernel { kernel, block })
    }

    /// Combines in the pattern's order, so that repeated indices all count.
    ///
    /// # Safety
    /// As for [`Pattern::unpack`]. Both sides are aligned, and `unit` is the size of a block.
    pub unsafe fn apply(self, pattern: &Pattern, unit: usize, packed: *const u8, values: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Replace => pattern.unpack(unit, packed, values),
                Self::Kernel { kernel, block } => kernel(pattern, block, packed, values),
            }
        }
    }
}

#[inline(always)]
unsafe fn fold<T: Element>(
    op: Op,
    pattern: &Pattern,
    block: usize,
    packed: *const T,
    values: *mut T,
) {
    let mut cursor = Cursor {
        op,
        packed,
        values,
        wide: None,
    };
    // SAFETY: the promise of `Fold::apply`.
    unsafe {
        // Single elements get loops of their own, with no inner loop.
        match &pattern.form {
            Form::List(indices) if block == 1 => {
                for &index in indices {
                    cursor.one(index);
                }
            }
            Form::List(indices) => {
                for index in indices {
                    cursor.run(index * block, block);
                }
            }
            Form::Lines(lines) => {
                for &line in lines {
                    if line.width * block == 1 {
                        for run in 0..line.count {
                            cursor.one(line.start_of(run));
                        }
                    } else {
                        for run in 0..line.count {
                            cursor.run(line.start_of(run) * block, line.width * block);
                        }
                    }
                }
            }
        }
    }
}

/// Its methods use up the next packed elements, under the promise of [`Fold::apply`].
struct Cursor<T> {
    op: Op,
    packed: *const T,
    values: *mut T,
    wide: Option<Reduction>,
}

impl<T: Element> Cursor<T> {
    #[inline(always)]
    unsafe fn one(&mut self, index: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            let there = self.values.add(index);
            *there = self.op.combine(*there, *self.packed).expect(APPLIES);
            self.packed = self.packed.add(1);
        }
    }

    #[inline(always)]
    unsafe fn run(&mut self, start: usize, len: usize) {
        let (op, bytes) = (self.op, len * size_of::<T>());
        // SAFETY: the caller's promise.
        unsafe {
            if bytes < WIDE_BYTES {
                for index in start..start + len {
                    self.one(index);
                }
            } else {
                let there = self.values.add(start).cast();
                self.wide
                    .get_or_insert_with(|| Reduction::new(op, T::TYPE).expect(APPLIES))
                    .combine(there, self.packed.cast(), there, bytes);
                self.packed = self.packed.add(len);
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
    for (slot, owner) in slots.chunks_exact_mut(block).zip(owners) {
        for (value, root) in slot.iter_mut().zip(&mut roots[owner * block..]) {
            let updated = match combine {
                Combine::Replace => *value,
                Combine::With(op) => op.combine(*root, *value).expect(APPLIES),
            };
            *value = std::mem::replace(root, updated);
        }
    }
}
