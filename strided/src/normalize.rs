//! The one validator of transfers, which also reduces them to the fewest levels.

use crate::error::checked_size;
use crate::levels::Draft;
use crate::{LayoutError, Level, MAX_DIMS, Reach};

/// All of a plan but its levels. It is kept apart from them so that it can stay in registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sizes {
    pub(crate) row_bytes: usize,
    pub(crate) bytes: usize,
    pub(crate) src_reach: Reach,
    pub(crate) dst_reach: Reach,
}

impl Sizes {
    #[inline]
    pub(crate) fn contiguous(bytes: usize) -> Self {
        let reach = Reach::contiguous(bytes);
        Self {
            row_bytes: bytes,
            bytes,
            src_reach: reach,
            dst_reach: reach,
        }
    }

    /// Adds an outermost level of at least two repetitions to a transfer that is not empty.
    #[inline(always)]
    fn repeat(&mut self, level: Level, kept: &mut Draft) -> Result<(), LayoutError> {
        let Level {
            count,
            src_stride,
            dst_stride,
        } = level;
        self.bytes = checked_size(count, self.bytes)?;
        self.src_reach = self.src_reach.repeated(count, src_stride)?;
        self.dst_reach = self.dst_reach.repeated(count, dst_stride)?;
        // A stride that equals a wrapped product has just failed the check of its reach.
        let continues = |count: usize, inner_src: isize, inner_dst: isize| {
            inner_src.wrapping_mul(count as isize) == src_stride
                && inner_dst.wrapping_mul(count as isize) == dst_stride
        };
        match kept.last_mut() {
            None if continues(self.row_bytes, 1, 1) => self.row_bytes = self.bytes,
            Some(inner) if continues(inner.count, inner.src_stride, inner.dst_stride) => {
                inner.count *= count;
            }
            _ => {
                let too_many = |_| LayoutError::TooManyDims { dims: MAX_DIMS + 1 };
                kept.try_push(level).map_err(too_many)?;
            }
        }
        Ok(())
    }
}

/// Checks `levels`, given innermost first, and leaves those that remain in the empty `kept`.
#[inline(always)]
pub(crate) fn normalize(
    row_bytes: usize,
    levels: impl IntoIterator<Item = Level>,
    kept: &mut Draft,
) -> Result<Sizes, LayoutError> {
    let mut levels = levels.into_iter();
    let mut sizes = Sizes::contiguous(row_bytes);
    let mut fault = checked_size(1, row_bytes).err();
    while fault.is_none() && row_bytes != 0 {
        match levels.next() {
            None => return Ok(sizes),
            Some(Level { count: 0, .. }) => break,
            Some(Level { count: 1, .. }) => {}
            Some(level) => fault = sizes.repeat(level, kept).err(),
        }
    }
    if let Some(fault) = fault {
        unless_empty(fault, levels)?;
    }
    kept.clear();
    Ok(Sizes::contiguous(0))
}

/// Fails with `fault`, unless a count of 0 among the `rest` of the levels empties the transfer.
#[inline(always)]
fn unless_empty(
    mut fault: LayoutError,
    rest: impl Iterator<Item = Level>,
) -> Result<(), LayoutError> {
    std::hint::cold_path();
    for level in rest {
        match (level.count, &mut fault) {
            (0, _) => return Ok(()),
            (2.., LayoutError::TooManyDims { dims }) => *dims += 1,
            _ => {}
        }
    }
    Err(fault)
}
