use std::ops::Range;

use crate::LayoutError;
use crate::error::checked_size;
use crate::kernels::{Bits, Bounds, summarize};

/// Where the pieces of one side of a [`Vector`] lie, relative to a base pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Places<'a> {
    /// End to end.
    Packed,
    /// Piece `i` lies at byte `(indices[i] - origin) * unit`, in wrapping arithmetic. Element
    /// indices and arrays of C pointers both fit without being copied.
    Listed {
        /// One entry for each piece.
        indices: &'a [usize],
        /// The index that stands for the base pointer.
        origin: usize,
        /// The bytes between consecutive indices.
        unit: usize,
    },
}

/// A transfer of pieces of equal length, applied in list order: where they overlap, the last wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vector<'a> {
    piece_bytes: usize,
    count: usize,
    src: Places<'a>,
    dst: Places<'a>,
    /// Of a listed destination, if it has been worked out ahead.
    dst_summary: Option<(Bounds, Bits)>,
}

impl<'a> Vector<'a> {
    /// Fails if the size overflows, or a list does not have `count` entries.
    #[inline]
    pub fn new(
        piece_bytes: usize,
        count: usize,
        src: Places<'a>,
        dst: Places<'a>,
    ) -> Result<Self, LayoutError> {
        checked_size(count, piece_bytes)?;
        for places in [src, dst] {
            if let Places::Listed { indices, .. } = places
                && indices.len() != count
            {
                return Err(LayoutError::ListLength {
                    count,
                    listed: indices.len(),
                });
            }
        }
        Ok(Self {
            piece_bytes,
            count,
            src,
            dst,
            dst_summary: None,
        })
    }

    /// The same, after one pass that answers all later checks of its destination. An accumulate
    /// makes three.
    #[doc(hidden)]
    #[inline]
    pub fn with_dst_summary(mut self) -> Self {
        if let Places::Listed {
            indices, origin, ..
        } = self.dst
        {
            self.dst_summary = Some(summarize(indices, origin));
        }
        self
    }

    /// The length of each piece.
    #[inline]
    pub fn piece_bytes(&self) -> usize {
        self.piece_bytes
    }

    /// The number of pieces.
    #[inline]
    pub fn count(&self) -> usize {
        self.count
    }

    /// The size of the whole transfer.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.piece_bytes * self.count
    }

    /// Where the pieces come from.
    #[inline]
    pub fn src(&self) -> Places<'a> {
        self.src
    }

    /// Where the pieces go.
    #[inline]
    pub fn dst(&self) -> Places<'a> {
        self.dst
    }

    /// The wrapping distance in bytes from the source pointer to a piece below [`Self::count`].
    #[inline]
    pub fn src_offset(&self, piece: usize) -> usize {
        self.offset(self.src, piece)
    }

    /// The wrapping distance in bytes from the destination pointer to a piece below
    /// [`Self::count`].
    #[inline]
    pub fn dst_offset(&self, piece: usize) -> usize {
        self.offset(self.dst, piece)
    }

    /// Checks that every piece comes from the first `len` bytes, and returns the span that is
    /// read. An empty transfer passes with `0..0`.
    #[inline]
    pub fn check_src(&self, len: usize) -> Result<Range<usize>, LayoutError> {
        self.check(self.src, None, len)
    }

    /// Checks that every piece goes to the first `len` bytes, and returns the span that is
    /// written. An empty transfer passes with `0..0`.
    #[inline]
    pub fn check_dst(&self, len: usize) -> Result<Range<usize>, LayoutError> {
        self.check(self.dst, self.dst_summary.map(|it| it.0), len)
    }

    /// Whether every destination offset is a multiple of `align`.
    #[inline]
    pub fn dst_is_aligned(&self, align: usize) -> bool {
        match self.dst {
            _ if self.bytes() == 0 => true,
            Places::Packed => self.count == 1 || self.piece_bytes.is_multiple_of(align),
            Places::Listed { unit, .. } if unit.is_multiple_of(align) => true,
            Places::Listed {
                indices,
                origin,
                unit,
            } if align.is_power_of_two() => {
                let Bits(bits) =
                    (self.dst_summary).map_or_else(|| summarize(indices, origin), |it| it.1);
                bits.wrapping_mul(unit) & (align - 1) == 0
            }
            Places::Listed {
                indices,
                origin,
                unit,
            } => offsets(indices, origin, unit).all(|offset| offset.is_multiple_of(align)),
        }
    }

    /// Calls `f` with the source and destination offset of each piece, in order. An empty
    /// transfer has none.
    #[inline(always)]
    pub fn for_each_piece(&self, mut f: impl FnMut(usize, usize)) {
        use Places::{Listed, Packed};
        let Self {
            piece_bytes,
            count,
            src,
            dst,
            ..
        } = *self;
        if piece_bytes == 0 {
            return;
        }
        match (src, dst) {
            (Packed, Packed) => {
                for piece in 0..count {
                    f(piece * piece_bytes, piece * piece_bytes);
                }
            }
            (
                Packed,
                Listed {
                    indices,
                    origin,
                    unit,
                },
            ) => {
                for (piece, to) in offsets(indices, origin, unit).enumerate() {
                    f(piece * piece_bytes, to);
                }
            }
            (
                Listed {
                    indices,
                    origin,
                    unit,
                },
                Packed,
            ) => {
                for (piece, from) in offsets(indices, origin, unit).enumerate() {
                    f(from, piece * piece_bytes);
                }
            }
            (
                Listed {
                    indices,
                    origin,
                    unit,
                },
                Listed {
                    indices: to,
                    origin: at,
                    unit: step,
                },
            ) => {
                for (from, to) in offsets(indices, origin, unit).zip(offsets(to, at, step)) {
                    f(from, to);
                }
            }
        }
    }

    #[inline]
    fn offset(&self, places: Places<'_>, piece: usize) -> usize {
        match places {
            Places::Packed => piece.wrapping_mul(self.piece_bytes),
            Places::Listed {
                indices,
                origin,
                unit,
            } => indices[piece].wrapping_sub(origin).wrapping_mul(unit),
        }
    }

    fn check(
        &self,
        places: Places<'_>,
        bounds: Option<Bounds>,
        len: usize,
    ) -> Result<Range<usize>, LayoutError> {
        if self.bytes() == 0 {
            return Ok(0..0);
        }
        let Places::Listed {
            indices,
            origin,
            unit,
        } = places
        else {
            if self.bytes() <= len {
                return Ok(0..self.bytes());
            }
            let piece = len / self.piece_bytes;
            return Err(LayoutError::PieceOutOfBounds {
                piece,
                index: piece,
                len,
            });
        };
        let end_of = |steps: usize| {
            let end = steps.checked_mul(unit)?.checked_add(self.piece_bytes)?;
            (end <= len).then_some(end)
        };
        let Bounds(lowest, highest) = bounds.unwrap_or_else(|| summarize(indices, origin));
        if let Some(end) = end_of(highest) {
            return Ok(lowest * unit..end);
        }
        let piece = indices
            .iter()
            .position(|index| end_of(index.wrapping_sub(origin)).is_none())
            .expect("the highest piece does not fit");
        Err(LayoutError::PieceOutOfBounds {
            piece,
            index: indices[piece],
            len,
        })
    }
}

#[inline(always)]
fn offsets(indices: &[usize], origin: usize, unit: usize) -> impl Iterator<Item = usize> {
    indices
        .iter()
        .map(move |index| index.wrapping_sub(origin).wrapping_mul(unit))
}
