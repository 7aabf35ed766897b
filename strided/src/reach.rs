use crate::{LayoutError, MAX_EXTENT};

/// What one side of a transfer touches: `[first - below, first + above)`, where `first` is the
/// address of its first element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reach {
    /// How far negative strides lead below the first element.
    pub below: usize,
    /// The distance from the first element to the end of the highest one.
    pub above: usize,
}

impl Reach {
    /// Checks that all of it lies in a buffer of `len` bytes when the first element is at byte
    /// `offset`. An empty transfer may start at the end of the buffer, but not past it.
    #[inline]
    pub fn check(self, offset: usize, len: usize) -> Result<(), LayoutError> {
        let Self { below, above } = self;
        if offset > len || above > len - offset {
            return Err(LayoutError::OutOfBounds { offset, above, len });
        }
        if below > offset {
            return Err(LayoutError::BeforeStart { offset, below });
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn contiguous(len: usize) -> Self {
        Self {
            below: 0,
            above: len,
        }
    }

    /// The reach of `count` (at least one) repetitions, `stride` apart. Keeps `below + above`
    /// within `MAX_EXTENT`.
    #[inline]
    pub(crate) fn repeated(self, count: usize, stride: isize) -> Result<Self, LayoutError> {
        let Self { below, above } = self;
        match (count - 1).checked_mul(stride.unsigned_abs()) {
            Some(growth) if growth <= MAX_EXTENT - below - above => Ok(if stride < 0 {
                Self {
                    below: below + growth,
                    above,
                }
            } else {
                Self {
                    below,
                    above: above + growth,
                }
            }),
            _ => Err(LayoutError::ExtentOverflow { count, stride }),
        }
    }
}
