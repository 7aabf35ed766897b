use std::fmt;
use std::ops::Range;

use arrayvec::ArrayVec;

use crate::error::checked_size;
use crate::{LayoutError, MAX_DIMS, MAX_EXTENT, Reach};

/// One side of a transfer, in elements, outermost dimension first.
///
/// Element `[i, j, ..]` lies at `offset + i * strides[0] + j * strides[1] + ..`. Strides may be
/// zero or negative. A layout without dimensions is one element; one with a zero count is empty.
#[derive(Clone, PartialEq, Eq)]
pub struct Layout {
    offset: usize,
    len: usize,
    reach: Reach,
    shape: ArrayVec<usize, MAX_DIMS>,
    strides: ArrayVec<isize, MAX_DIMS>,
}

impl Layout {
    /// Fails if a size overflows, if an element would lie before index 0, or unless `shape` and
    /// `strides` have one length of at most [`MAX_DIMS`].
    #[inline]
    pub fn new(
        offset: usize,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
    ) -> Result<Self, LayoutError> {
        let (shape, strides) = (shape.as_ref(), strides.as_ref());
        check_dims(shape)?;
        if shape.len() != strides.len() {
            return Err(LayoutError::StridesLength {
                shape: shape.len(),
                strides: strides.len(),
            });
        }
        let mut len = usize::from(!shape.contains(&0));
        let mut reach = Reach::contiguous(len);
        if len != 0 {
            for (&count, &stride) in shape.iter().zip(strides) {
                len = checked_size(count, len)?;
                reach = reach.repeated(count, stride)?;
            }
        }
        let Reach { below, above } = reach;
        if below > offset {
            return Err(LayoutError::BeforeStart { offset, below });
        }
        if offset > MAX_EXTENT - above {
            return Err(LayoutError::OffsetOverflow { offset, above });
        }
        let (shape, strides) = (
            shape.iter().copied().collect(),
            strides.iter().copied().collect(),
        );
        Ok(Self {
            offset,
            len,
            reach,
            shape,
            strides,
        })
    }

    /// A row-major layout without gaps.
    #[inline]
    pub fn packed(offset: usize, shape: impl AsRef<[usize]>) -> Result<Self, LayoutError> {
        let shape = shape.as_ref();
        check_dims(shape)?;
        let mut strides = [0; MAX_DIMS];
        let strides = &mut strides[..shape.len()];
        let mut inner = usize::from(!shape.contains(&0));
        for (stride, &count) in strides.iter_mut().zip(shape).rev() {
            *stride = inner as isize;
            inner = checked_size(count, inner)?;
        }
        Self::new(offset, shape, strides)
    }

    /// The index of the first element.
    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The count of each dimension.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The distance between neighbours in each dimension.
    #[inline]
    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The smallest range of indices that holds every element; `offset..offset` if empty.
    #[inline]
    pub fn span(&self) -> Range<usize> {
        self.offset - self.reach.below..self.offset + self.reach.above
    }

    /// Checks that the span lies within a buffer of `len` elements.
    #[inline]
    pub fn check_within(&self, len: usize) -> Result<(), LayoutError> {
        self.reach.check(self.offset, len)
    }

    /// The count and stride of each dimension, innermost first.
    #[inline]
    pub(crate) fn dims(&self) -> impl Iterator<Item = (usize, isize)> {
        self.shape
            .iter()
            .zip(&self.strides)
            .rev()
            .map(|(&count, &stride)| (count, stride))
    }

    /// The index, count and stride of each dimension that repeats, innermost first.
    #[inline]
    pub(crate) fn repeating_dims(&self) -> impl Iterator<Item = (usize, usize, isize)> {
        let dims = self.shape.iter().zip(&self.strides).enumerate().rev();
        dims.map(|(dim, (&count, &stride))| (dim, count, stride))
            .filter(|dim| dim.1 != 1)
    }

    /// Whether each element of a layout that is not empty directly follows the one before.
    #[inline]
    pub(crate) fn is_contiguous(&self) -> bool {
        self.repeating_dims()
            .try_fold(1, |inner, (_, count, stride)| {
                (stride == inner).then(|| inner * count as isize)
            })
            .is_some()
    }
}

#[inline]
fn check_dims(shape: &[usize]) -> Result<(), LayoutError> {
    match shape.len() {
        0..=MAX_DIMS => Ok(()),
        dims => Err(LayoutError::TooManyDims { dims }),
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Layout")
            .field("offset", &self.offset)
            .field("shape", &self.shape)
            .field("strides", &self.strides)
            .finish()
    }
}
