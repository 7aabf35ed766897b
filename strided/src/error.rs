use crate::{MAX_DIMS, MAX_EXTENT};

/// Why a description of memory was refused.
///
/// Positions are in elements when they come from a [`Layout`](crate::Layout), else in bytes.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its fields")]
pub enum LayoutError {
    #[error("a layout has {dims} dimensions, but at most {MAX_DIMS} are supported")]
    TooManyDims { dims: usize },
    #[error("the shape has {shape} dimensions, but there are {strides} strides")]
    StridesLength { shape: usize, strides: usize },
    #[error("size overflow: {count} times {size} is more than {MAX_EXTENT}")]
    SizeOverflow { count: usize, size: usize },
    #[error("extent overflow: a count of {count} with stride {stride} reaches past {MAX_EXTENT}")]
    ExtentOverflow { count: usize, stride: isize },
    #[error("offset overflow: {offset} plus an extent of {above} is more than {MAX_EXTENT}")]
    OffsetOverflow { offset: usize, above: usize },
    #[error("out of bounds: negative strides reach {below} back from offset {offset}")]
    BeforeStart { offset: usize, below: usize },
    #[error("out of bounds: an extent of {above} from offset {offset} exceeds the length {len}")]
    OutOfBounds {
        offset: usize,
        above: usize,
        len: usize,
    },
    #[error("the source has {src} elements, but the destination has {dst}")]
    LengthsDiffer { src: usize, dst: usize },
    #[error(
        "the shapes differ and neither side is contiguous: \
         source dimension {dim} has count {src}, where the destination has {dst}"
    )]
    ShapesDiffer { dim: usize, src: usize, dst: usize },
    #[error("a transfer of {count} pieces has a list of {listed} places")]
    ListLength { count: usize, listed: usize },
    #[error("out of bounds: piece {piece}, at index {index}, does not fit within {len} bytes")]
    PieceOutOfBounds {
        piece: usize,
        index: usize,
        len: usize,
    },
}

/// `count * size`, if that is a size which memory can have.
#[inline]
pub(crate) fn checked_size(count: usize, size: usize) -> Result<usize, LayoutError> {
    match count.checked_mul(size) {
        Some(total) if total <= MAX_EXTENT => Ok(total),
        _ => Err(LayoutError::SizeOverflow { count, size }),
    }
}
