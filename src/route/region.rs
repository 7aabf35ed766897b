//! One side of a transfer in a form that outlives the call, and moving any part of it.
//!
//! A transfer's packed form is its rows laid end to end. Positions here count its bytes.

use std::ops::Range;
use std::sync::Arc;

use farspan_strided::{self as strided, Places, Plan, Vector};

#[cfg(feature = "cuda")]
use super::device::Stage;
use super::transfer::check_shape;
use super::{Action, Rmw, Shape, Transfer};
use crate::memory::{Arena, Segment, Span, Updater};

/// A packed form may be cut at multiples of this without splitting an element or a word.
pub(super) const GRANULE: usize = 16;

/// Where the bytes of one side lie, relative to a base.
#[derive(Clone)]
pub(super) enum Rows {
    Contiguous(usize),
    /// The plan's other side is packed.
    Strided(Arc<Plan>),
    /// The pieces are not empty, and their total size does not overflow.
    Listed {
        piece_bytes: usize,
        offsets: Arc<[usize]>,
    },
}

impl Rows {
    /// The pieces of a [`Places::Listed`].
    fn listed(piece_bytes: usize, indices: &[usize], origin: usize, unit: usize) -> Self {
        let steps = indices.iter().map(|index| index.wrapping_sub(origin));
        // Without the product the loop becomes vector instructions.
        let offsets = match unit {
            1 => steps.collect(),
            _ => steps.map(|steps| steps.wrapping_mul(unit)).collect(),
        };
        Self::Listed {
            piece_bytes,
            offsets,
        }
    }
}

#[derive(Clone)]
pub(super) struct Side {
    pub(super) rows: Rows,
    pub(super) is_source: bool,
}

impl Side {
    #[inline(always)]
    pub(super) fn contiguous(bytes: usize, is_source: bool) -> Self {
        let rows = Rows::Contiguous(bytes);
        Self { rows, is_source }
    }

    /// The source or the destination of `plan`.
    pub(super) fn strided(plan: &Plan, is_source: bool) -> Self {
        // With the other side's strides gone, this one may collapse further.
        let plan = match is_source {
            true => plan.packing(),
            false => plan.unpacking(),
        };
        let rows = match plan.is_contiguous() {
            true => Rows::Contiguous(plan.bytes()),
            false => Rows::Strided(Arc::new(plan)),
        };
        Self { rows, is_source }
    }

    /// The source or the destination of `shape`, and how far its base is from the shape's. Of a
    /// vector it takes only `pieces`.
    #[inline(always)]
    pub(super) fn of(shape: Shape, is_source: bool, pieces: Range<usize>) -> (Self, usize) {
        let (rows, skipped) = match shape {
            _ if shape.bytes() == 0 => (Rows::Contiguous(0), 0),
            Shape::Contiguous(bytes) => (Rows::Contiguous(bytes), 0),
            Shape::Strided(plan) => return (Self::strided(plan, is_source), 0),
            Shape::Vector(vector) => {
                let piece_bytes = vector.piece_bytes();
                let places = if is_source {
                    vector.src()
                } else {
                    vector.dst()
                };
                match places {
                    Places::Packed => (
                        Rows::Contiguous(pieces.len() * piece_bytes),
                        pieces.start * piece_bytes,
                    ),
                    Places::Listed {
                        indices,
                        origin,
                        unit,
                    } => (Rows::listed(piece_bytes, &indices[pieces], origin, unit), 0),
                }
            }
        };
        (Self { rows, is_source }, skipped)
    }

    pub(super) fn bytes(&self) -> usize {
        match &self.rows {
            Rows::Contiguous(bytes) => *bytes,
            Rows::Strided(plan) => plan.bytes(),
            Rows::Listed {
                piece_bytes,
                offsets,
            } => piece_bytes * offsets.len(),
        }
    }

    /// The offset of the byte at `position`, and how many bytes from there on are consecutive.
    pub(super) fn run_at(&self, position: usize) -> (usize, usize) {
        assert!(position < self.bytes());
        match &self.rows {
            Rows::Contiguous(bytes) => (position, bytes - position),
            Rows::Strided(plan) => {
                let block = plan.walk(position..plan.bytes()).next();
                let block = block.expect("the range is not empty");
                let offset = match self.is_source {
                    true => block.src_offset,
                    false => block.dst_offset,
                };
                (offset as usize, block.row_bytes)
            }
            Rows::Listed {
                piece_bytes,
                offsets,
            } => {
                let (piece, inside) = (position / piece_bytes, position % piece_bytes);
                (offsets[piece].wrapping_add(inside), piece_bytes - inside)
            }
        }
    }

    /// The transfer between these pieces of this side and their packed form.
    fn vector<'a>(&self, piece_bytes: usize, offsets: &'a [usize]) -> Vector<'a> {
        let listed = Places::Listed {
            indices: offsets,
            origin: 0,
            unit: 1,
        };
        let (src, dst) = match self.is_source {
            true => (listed, Places::Packed),
            false => (Places::Packed, listed),
        };
        Vector::new(piece_bytes, offsets.len(), src, dst).expect("the size does not overflow")
    }

    /// Cuts `range`, of a side that is not strided, into shapes. `each` gets their offsets in the
    /// side and in the range.
    pub(super) fn for_each_shape(
        &self,
        range: Range<usize>,
        mut each: impl FnMut(Shape, usize, usize),
    ) {
        let mut position = range.start;
        while position < range.end {
            let (left, packed) = (range.end - position, position - range.start);
            position += match &self.rows {
                &Rows::Listed {
                    piece_bytes,
                    ref offsets,
                } if position.is_multiple_of(piece_bytes) && left >= piece_bytes => {
                    let whole = &offsets[position / piece_bytes..][..left / piece_bytes];
                    each(Shape::Vector(&self.vector(piece_bytes, whole)), 0, packed);
                    whole.len() * piece_bytes
                }
                _ => {
                    let (offset, len) = self.run_at(position);
                    each(Shape::Contiguous(len.min(left)), offset, packed);
                    len.min(left)
                }
            };
        }
    }
}

/// A side at an address where it is valid: readable if it is a source, else writable. That holds
/// until its request is complete, which is when the last copy of it is dropped.
#[derive(Clone)]
pub(super) struct Region {
    base: *mut u8,
    side: Side,
}

// SAFETY: the memory is lent to the request, whichever thread moves that along.
unsafe impl Send for Region {}

impl Region {
    /// The place for the value that `rmw` fetches, if it does.
    pub(super) fn fetched(rmw: &Rmw<'_, 'static>) -> Option<Self> {
        let (base, side) = (rmw.previous, Side::contiguous(rmw.op.bytes(), false));
        (!base.is_null()).then_some(Self { base, side })
    }

    /// # Safety
    /// `bytes` stay borrowed until the request that gets the region is complete.
    pub(super) unsafe fn of(bytes: Span, is_source: bool) -> Self {
        let base = match is_source {
            true => bytes.as_ptr().cast_mut(),
            false => bytes.as_mut_ptr(),
        };
        let side = Side::contiguous(bytes.len(), is_source);
        Self { base, side }
    }

    /// Whether `side`, from `offset` on, is within `segment` and aligned for `action`.
    #[inline(always)]
    pub(super) fn fits(segment: &Segment, offset: usize, side: &Side, action: Action) -> bool {
        assert_eq!(side.is_source, matches!(action, Action::Get));
        let check = |shape: Shape| check_shape(action, shape, offset, segment.bytes).is_ok();
        match &side.rows {
            Rows::Contiguous(bytes) => check(Shape::Contiguous(*bytes)),
            Rows::Strided(plan) => check(Shape::Strided(plan)),
            Rows::Listed {
                piece_bytes,
                offsets,
            } => check(Shape::Vector(&side.vector(*piece_bytes, offsets))),
        }
    }

    /// What is asked of the live allocation `segment` in host memory, if that [`fits`](Self::fits).
    /// The caller stops using it once the allocation is no longer live.
    #[inline(always)]
    pub(super) fn requested(
        arena: &Arena,
        segment: &Segment,
        offset: usize,
        side: Side,
        action: Action,
    ) -> Option<Self> {
        assert!(!segment.is_on_device());
        Self::fits(segment, offset, &side, action).then_some(())?;
        let base = arena
            .base()
            .wrapping_add(segment.offset)
            .wrapping_add(offset);
        Some(Self { base, side })
    }

    pub(super) fn bytes(&self) -> usize {
        self.side.bytes()
    }

    pub(super) fn is_contiguous(&self) -> bool {
        matches!(self.side.rows, Rows::Contiguous(_))
    }

    /// The addresses that it lies within.
    pub(super) fn addresses(&self) -> Range<usize> {
        let base = self.base.addr();
        match &self.side.rows {
            Rows::Contiguous(bytes) => base..base + bytes,
            Rows::Strided(plan) => {
                let reach = match self.side.is_source {
                    true => plan.src_reach(),
                    false => plan.dst_reach(),
                };
                base - reach.below..base + reach.above
            }
            Rows::Listed {
                piece_bytes,
                offsets,
            } => {
                let starts = || offsets.iter().map(|&offset| base.wrapping_add(offset));
                starts().min().unwrap_or(base)..starts().max().unwrap_or(base) + piece_bytes
            }
        }
    }

    /// The consecutive bytes from `position` on.
    pub(super) fn run_at(&self, position: usize) -> Span<'static> {
        let (offset, len) = self.side.run_at(position);
        // SAFETY: the run is part of the region, which is valid until its request is complete.
        unsafe { Span::new(self.base.wrapping_add(offset), len, !self.side.is_source) }
    }

    /// The positions of `packed`, which starts at `position` and ends within the region.
    fn range(&self, position: usize, packed: Span, is_source: bool) -> Range<usize> {
        assert!(self.side.is_source == is_source && position + packed.len() <= self.bytes());
        position..position + packed.len()
    }

    /// Fills `packed` from `position` on.
    pub(super) fn pack(&self, position: usize, packed: Span) {
        let (range, into) = (self.range(position, packed, true), packed.as_mut_ptr());
        // SAFETY: the region is a readable source, and `packed` is as long as the range within it.
        unsafe {
            match &self.side.rows {
                Rows::Contiguous(_) => {
                    strided::copy_bytes(self.base.add(position), into, range.len())
                }
                Rows::Strided(plan) => strided::pack(plan, range, self.base, into),
                _ => self.side.for_each_shape(range, |shape, offset, at| {
                    shape.copy(self.base.wrapping_add(offset), into.add(at))
                }),
            }
        }
    }

    /// Stores `packed` from `position` on.
    pub(super) fn unpack(&self, position: usize, packed: Span) {
        let (range, from) = (self.range(position, packed, false), packed.as_ptr());
        // SAFETY: the region is a writable destination, and `packed` is as long as the range.
        unsafe {
            match &self.side.rows {
                Rows::Contiguous(_) => {
                    strided::copy_bytes(from, self.base.add(position), range.len())
                }
                Rows::Strided(plan) => strided::unpack(plan, range, from, self.base),
                _ => self.side.for_each_shape(range, |shape, offset, at| {
                    shape.copy(from.add(at), self.base.wrapping_add(offset))
                }),
            }
        }
    }

    /// Accumulates `packed` from `position` on if there is an `updater`, and else stores it.
    #[inline(always)]
    pub(super) fn store(&self, position: usize, packed: Span, updater: Option<Updater>) {
        match updater {
            Some(mut updater) => self.accumulate(position, packed, &mut updater),
            None => self.unpack(position, packed),
        }
    }

    /// Accumulates `packed` from `position` on, into a region that was `requested` for that.
    fn accumulate(&self, position: usize, packed: Span, updater: &mut Updater) {
        let (range, from) = (self.range(position, packed, false), packed.as_ptr());
        let is_cut_well = |at: usize| at.is_multiple_of(GRANULE) || at == self.bytes();
        assert!(is_cut_well(range.start) && is_cut_well(range.end));
        // SAFETY: `requested` has found whole, aligned elements in the arena, the range splits none
        // of them, and `packed` is as long as the range.
        unsafe {
            match &self.side.rows {
                Rows::Strided(plan) => plan.walk(range).for_each(|mut block| {
                    block.src_offset -= position as isize;
                    updater.block(&block, from, self.base);
                }),
                _ => self.side.for_each_shape(range, |shape, offset, at| {
                    shape.accumulate(updater, from.add(at), self.base.wrapping_add(offset))
                }),
            }
        }
    }
}

/// The data of a request or a reply.
#[derive(Clone)]
pub(super) enum Payload {
    /// The first so many of these bytes.
    Copied([u8; GRANULE], usize),
    InPlace(Region),
    /// In device memory.
    #[cfg(feature = "cuda")]
    Staged(Stage),
}

impl Payload {
    pub(super) const NONE: Self = Self::Copied([0; GRANULE], 0);

    pub(super) fn copy_of(value: &[u8]) -> Self {
        let mut bytes = [0; GRANULE];
        bytes[..value.len()].copy_from_slice(value);
        Self::Copied(bytes, value.len())
    }

    /// The local side of `transfer`. Of a vector it takes only `pieces`.
    #[inline(always)]
    pub(super) fn local(transfer: &Transfer<'_, 'static>, pieces: Range<usize>) -> Self {
        let is_source = !matches!(transfer.action, Action::Get);
        let (side, skipped) = Side::of(transfer.shape, is_source, pieces);
        let base = transfer.local.wrapping_add(skipped);
        #[cfg(feature = "cuda")]
        if let Some(device) = transfer.device {
            // SAFETY: the transfer's local side is valid on its GPU until the request is complete.
            return Self::Staged(unsafe {
                Stage::new(device, (base.addr() as u64, side), None, None)
            });
        }
        Self::InPlace(Region { base, side })
    }

    /// A source in host memory that is a single element at most is copied, and not read again.
    #[inline(always)]
    pub(super) fn copied_if_small(self) -> Self {
        let (mut bytes, len) = ([0; GRANULE], self.bytes());
        let Some((region, copy)) = self.region().zip(bytes.get_mut(..len)) else {
            return self;
        };
        region.pack(0, copy.into());
        Self::Copied(bytes, len)
    }

    pub(super) fn is_in_place(&self) -> bool {
        !matches!(self, Self::Copied(..))
    }

    pub(super) fn bytes(&self) -> usize {
        match self {
            Self::Copied(_, len) => *len,
            Self::InPlace(region) => region.bytes(),
            #[cfg(feature = "cuda")]
            Self::Staged(stage) => stage.bytes(),
        }
    }

    /// Its place, if that is in host memory.
    pub(super) fn region(&self) -> Option<&Region> {
        match self {
            Self::InPlace(region) => Some(region),
            _ => None,
        }
    }

    /// Fills `packed` from `position` on, out of host memory.
    pub(super) fn pack(&self, position: usize, packed: Span) {
        match self {
            Self::Copied(bytes, _) => drop(packed.copy_from(bytes[position..].into())),
            Self::InPlace(region) => region.pack(position, packed),
            #[cfg(feature = "cuda")]
            Self::Staged(_) => unreachable!("the CPU cannot read device memory"),
        }
    }
}
