use std::fmt;

use crate::error::checked_size;
use crate::levels::{Draft, Levels};
use crate::normalize::{Sizes, normalize};
use crate::{Layout, LayoutError, Level, MAX_EXTENT, Reach};

/// A validated, normalized transfer in bytes: a contiguous row, repeated by levels.
///
/// Offsets are relative to a source and a destination pointer that address the first element.
///
/// 1. Every level repeats at least twice, and none continues the one inside it on both sides.
/// 2. The size, and the extent of each side, are at most `isize::MAX`.
/// 3. An empty plan has a row of no bytes and no levels.
#[derive(Clone, Debug, PartialEq, Eq)]
#[repr(C)] // In a `Result`, the error then shares no bytes with the levels.
pub struct Plan {
    sizes: Sizes,
    levels: Levels,
}

impl Plan {
    /// Validates and normalizes `levels`, given innermost first. Any numbers are safe to pass.
    ///
    /// Fails if a size overflows or more than [`MAX_DIMS`](crate::MAX_DIMS) levels remain. The
    /// strides of a level with count 1 are ignored, as is all of a transfer with a count of 0.
    #[inline(always)]
    pub fn new(
        row_bytes: usize,
        levels: impl IntoIterator<Item = Level>,
    ) -> Result<Self, LayoutError> {
        let mut draft = Draft::new();
        let sizes = normalize(row_bytes, levels, &mut draft)?;
        Ok(Self {
            sizes,
            levels: Levels::new(&draft),
        })
    }

    /// A single row.
    ///
    /// # Panics
    /// If `bytes` exceeds `isize::MAX`, as no buffer does. [`Plan::new`] takes unchecked numbers.
    #[inline]
    pub fn contiguous(bytes: usize) -> Self {
        assert!(bytes <= MAX_EXTENT, "no buffer holds {bytes} bytes");
        Self {
            sizes: Sizes::contiguous(bytes),
            levels: Levels::NONE,
        }
    }

    /// The transfer from `src` to `dst`. Their offsets are not part of the plan.
    ///
    /// The shapes must be equal apart from dimensions of count 1, unless one side is contiguous
    /// and has as many elements as the other.
    #[inline(always)]
    pub fn between(src: &Layout, dst: &Layout, element_bytes: usize) -> Result<Self, LayoutError> {
        if src.len() != dst.len() {
            return Err(LayoutError::LengthsDiffer {
                src: src.len(),
                dst: dst.len(),
            });
        }
        check_span(src, element_bytes)?;
        check_span(dst, element_bytes)?;
        let mut draft = Draft::new();
        let sizes = if src.shape().iter().eq(dst.shape()) {
            let dims = src
                .dims()
                .zip(dst.dims())
                .map(|((count, src), (_, dst))| (count, src, dst));
            normalize(element_bytes, in_bytes(dims, element_bytes), &mut draft)?
        } else {
            reshape(src, dst, element_bytes, &mut draft)?
        };
        Ok(Self {
            sizes,
            levels: Levels::new(&draft),
        })
    }

    /// The transfer from `src` into a packed buffer.
    #[inline(always)]
    pub fn gathering(src: &Layout, element_bytes: usize) -> Result<Self, LayoutError> {
        check_span(src, element_bytes)?;
        let dims = src
            .repeating_dims()
            .map(|(_, count, stride)| (count, stride));
        Self::new(
            element_bytes,
            in_bytes(beside_packed(1, dims), element_bytes),
        )
    }

    /// The transfer from a packed buffer into `dst`.
    #[inline(always)]
    pub fn scattering(dst: &Layout, element_bytes: usize) -> Result<Self, LayoutError> {
        check_span(dst, element_bytes)?;
        let dims = dst
            .repeating_dims()
            .map(|(_, count, stride)| (count, stride));
        Self::new(
            element_bytes,
            in_bytes(beside_packed(1, dims).map(swapped), element_bytes),
        )
    }

    /// The transfer from this plan's source into a packed buffer.
    #[inline]
    pub fn packing(&self) -> Self {
        let dims = self
            .levels
            .iter()
            .map(|level| (level.count, level.src_stride));
        Self::new(
            self.sizes.row_bytes,
            in_bytes(beside_packed(self.sizes.row_bytes, dims), 1),
        )
        .expect("a packed side is as long as the plan's size, which is valid")
    }

    /// The transfer from a packed buffer into this plan's destination.
    #[inline]
    pub fn unpacking(&self) -> Self {
        let dims = self
            .levels
            .iter()
            .map(|level| (level.count, level.dst_stride));
        Self::new(
            self.sizes.row_bytes,
            in_bytes(beside_packed(self.sizes.row_bytes, dims).map(swapped), 1),
        )
        .expect("a packed side is as long as the plan's size, which is valid")
    }

    /// The length of a row, which is contiguous on both sides.
    #[inline]
    pub fn row_bytes(&self) -> usize {
        self.sizes.row_bytes
    }

    /// The levels, innermost first.
    #[inline]
    pub fn levels(&self) -> &[Level] {
        &self.levels
    }

    /// The size of the whole transfer.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.sizes.bytes
    }

    /// The number of rows; 0 if the plan is empty.
    #[inline]
    pub fn rows(&self) -> usize {
        let innermost = usize::from(self.sizes.bytes != 0);
        self.levels
            .iter()
            .fold(innermost, |rows, level| rows * level.count)
    }

    /// Whether there is at most one row.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.levels.is_empty()
    }

    /// The bytes that are read, relative to the source pointer.
    #[inline]
    pub fn src_reach(&self) -> Reach {
        self.sizes.src_reach
    }

    /// The bytes that are written, relative to the destination pointer.
    #[inline]
    pub fn dst_reach(&self) -> Reach {
        self.sizes.dst_reach
    }

    /// Whether every destination stride is a multiple of `align`.
    #[inline]
    pub fn dst_is_aligned(&self, align: usize) -> bool {
        self.levels
            .iter()
            .all(|level| level.dst_stride.unsigned_abs().is_multiple_of(align))
    }

    /// Whether provably no byte is written twice: each stride clears all the smaller ones.
    /// Levels that interleave without touching give `false`.
    pub fn dst_is_disjoint(&self) -> bool {
        let mut levels: Draft = self.levels.iter().copied().collect();
        levels.sort_unstable_by_key(|level| level.dst_stride.unsigned_abs());
        levels
            .iter()
            .try_fold(self.sizes.row_bytes, |extent, level| {
                let stride = level.dst_stride.unsigned_abs();
                (stride >= extent).then(|| extent + stride * (level.count - 1))
            })
            .is_some()
    }
}

/// Normalizes a transfer between layouts of one length whose shapes are not written alike.
fn reshape(
    src: &Layout,
    dst: &Layout,
    element_bytes: usize,
    kept: &mut Draft,
) -> Result<Sizes, LayoutError> {
    if src.is_empty() {
        return Ok(Sizes::contiguous(0));
    }
    if dst.is_contiguous() {
        let dims = beside_packed(1, src.dims());
        return normalize(element_bytes, in_bytes(dims, element_bytes), kept);
    }
    if src.is_contiguous() {
        let dims = beside_packed(1, dst.dims()).map(swapped);
        return normalize(element_bytes, in_bytes(dims, element_bytes), kept);
    }
    let pairs = || src.repeating_dims().zip(dst.repeating_dims());
    if let Some(((dim, src, _), (_, dst, _))) = pairs().find(|(src, dst)| src.1 != dst.1) {
        return Err(LayoutError::ShapesDiffer { dim, src, dst });
    }
    let dims = pairs().map(|((_, count, src), (_, _, dst))| (count, src, dst));
    normalize(element_bytes, in_bytes(dims, element_bytes), kept)
}

/// A count, a source stride and a destination stride.
type Dim = (usize, isize, isize);

/// Checks that the size and every position of `layout` can be given in bytes. The arithmetic in
/// [`beside_packed`] and [`in_bytes`] then wraps only in strides that are ignored.
#[inline]
fn check_span(layout: &Layout, element_bytes: usize) -> Result<(), LayoutError> {
    checked_size(layout.span().end.max(layout.len()), element_bytes).map(drop)
}

/// Gives each source count and stride the stride of a destination packed with rows of `row`.
#[inline]
fn beside_packed(
    row: usize,
    dims: impl Iterator<Item = (usize, isize)>,
) -> impl Iterator<Item = Dim> {
    let mut inner = row;
    dims.map(move |(count, stride)| {
        let packed = inner as isize;
        inner = inner.wrapping_mul(count);
        (count, stride, packed)
    })
}

#[inline]
fn swapped((count, src, dst): Dim) -> Dim {
    (count, dst, src)
}

#[inline]
fn in_bytes(dims: impl Iterator<Item = Dim>, unit: usize) -> impl Iterator<Item = Level> {
    dims.map(move |(count, src, dst)| Level {
        count,
        src_stride: src.wrapping_mul(unit as isize),
        dst_stride: dst.wrapping_mul(unit as isize),
    })
}

/// The row and the counts, innermost first, as in `64 B x 1024 x 8`.
impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} B", self.sizes.row_bytes)?;
        self.levels
            .iter()
            .try_for_each(|level| write!(f, " x {}", level.count))
    }
}
