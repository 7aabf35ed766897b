//! The three forms of a transfer, and moving all or part of one.

use std::ops::Range;

use farspan_strided::{self as strided, Places, Plan, Vector};

use crate::memory::Updater;

/// Which bytes move, relative to a source and a destination pointer.
#[derive(Clone, Copy)]
pub enum Shape<'a> {
    /// This many bytes.
    Contiguous(usize),
    /// Rows at regular strides.
    Strided(&'a Plan),
    /// Pieces at listed places.
    Vector(&'a Vector<'a>),
}

/// The pieces that make up `bytes` of the packed form: their count, and one side's offset and places.
fn part<'a>(
    vector: &Vector<'a>,
    bytes: &Range<usize>,
    side: Places<'a>,
) -> (usize, usize, Places<'a>) {
    let pieces = bytes.start / vector.piece_bytes()..bytes.end / vector.piece_bytes();
    match side {
        Places::Packed => (pieces.len(), bytes.start, side),
        Places::Listed {
            indices,
            origin,
            unit,
        } => (
            pieces.len(),
            0,
            Places::Listed {
                indices: &indices[pieces],
                origin,
                unit,
            },
        ),
    }
}

fn joined<'a>(vector: &Vector, count: usize, src: Places<'a>, dst: Places<'a>) -> Vector<'a> {
    Vector::new(vector.piece_bytes(), count, src, dst).expect("part of a valid list is valid")
}

impl<'a> Shape<'a> {
    /// The shape of `plan`, which is contiguous if the plan has collapsed to one row.
    #[inline(always)]
    pub fn of(plan: &'a Plan) -> Self {
        if plan.is_contiguous() {
            Self::Contiguous(plan.bytes())
        } else {
            Self::Strided(plan)
        }
    }

    /// The bytes that move.
    #[inline(always)]
    pub fn bytes(&self) -> usize {
        match self {
            Self::Contiguous(bytes) => *bytes,
            Self::Strided(plan) => plan.bytes(),
            Self::Vector(vector) => vector.bytes(),
        }
    }

    /// The length of each row or piece.
    #[inline(always)]
    pub fn row_bytes(&self) -> usize {
        match self {
            Self::Contiguous(bytes) => *bytes,
            Self::Strided(plan) => plan.row_bytes(),
            Self::Vector(vector) => vector.piece_bytes(),
        }
    }

    /// A stream may be cut at multiples of this: no element, small word or list piece is split.
    pub(super) fn granule(&self) -> usize {
        match self {
            Self::Vector(vector) => vector.piece_bytes(),
            _ => 16,
        }
    }

    /// # Safety
    /// Both sides of the shape are valid.
    #[inline(always)]
    pub(super) unsafe fn copy(&self, src: *const u8, dst: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Contiguous(bytes) => strided::copy_bytes(src, dst, *bytes),
                Self::Strided(plan) => strided::copy(plan, src, dst),
                Self::Vector(vector) => strided::copy_vector(vector, src, dst),
            }
        }
    }

    /// # Safety
    /// Both sides are valid and hold whole elements, and the destination is in the arena.
    #[inline(always)]
    pub(super) unsafe fn accumulate(&self, mut updater: Updater, src: *const u8, dst: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Contiguous(bytes) => updater.row(src, dst, *bytes),
                Self::Strided(plan) => updater.plan(plan, src, dst),
                Self::Vector(vector) => updater.vector(vector, src, dst),
            }
        }
    }

    /// Copies `bytes` of the packed form, cut at granules, from the source side to `packed`.
    ///
    /// # Safety
    /// The source side is valid, and `packed` has room.
    pub(super) unsafe fn pack(&self, bytes: Range<usize>, src: *const u8, packed: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Contiguous(_) => {
                    strided::copy_bytes(src.add(bytes.start), packed, bytes.len())
                }
                Self::Strided(plan) => strided::pack(plan, bytes, src, packed),
                Self::Vector(vector) => {
                    let (count, skip, places) = part(vector, &bytes, vector.src());
                    let vector = joined(vector, count, places, Places::Packed);
                    strided::copy_vector(&vector, src.wrapping_add(skip), packed);
                }
            }
        }
    }

    /// Copies or accumulates `bytes` of the packed form, cut at granules, into the destination.
    ///
    /// # Safety
    /// As for `copy` or `accumulate`, with `packed` holding just those bytes, which are not none.
    /// The source side of a plan is packed.
    pub(super) unsafe fn unpack(
        &self,
        bytes: Range<usize>,
        packed: *const u8,
        dst: *mut u8,
        updater: Option<Updater>,
    ) {
        let whole = |shape: Shape, dst, updater| match updater {
            // SAFETY: the caller's promise.
            Some(updater) => unsafe { shape.accumulate(updater, packed, dst) },
            // SAFETY: the caller's promise.
            None => unsafe { shape.copy(packed, dst) },
        };
        match (self, updater) {
            (Self::Contiguous(_), updater) => {
                whole(
                    Shape::Contiguous(bytes.len()),
                    dst.wrapping_add(bytes.start),
                    updater,
                );
            }
            (Self::Vector(vector), updater) => {
                let (count, skip, places) = part(vector, &bytes, vector.dst());
                let vector = joined(vector, count, Places::Packed, places);
                whole(Shape::Vector(&vector), dst.wrapping_add(skip), updater);
            }
            // SAFETY: the caller's promise.
            (Self::Strided(plan), None) => unsafe { strided::unpack(plan, bytes, packed, dst) },
            (Self::Strided(plan), Some(mut updater)) => {
                for mut block in plan.walk(bytes.clone()) {
                    block.src_offset -= bytes.start as isize;
                    // SAFETY: the caller's promise; granules are whole elements.
                    unsafe { updater.block(&block, packed, dst) };
                }
            }
        }
    }
}

/// One side of a shape, the other being packed, in a form that can outlive a call.
pub(super) enum Side {
    Contiguous(usize),
    Strided(Box<Plan>),
    Listed {
        piece_bytes: usize,
        offsets: Vec<usize>,
        is_source: bool,
    },
}

impl Side {
    /// `plan` has one side packed.
    pub(super) fn strided(plan: Plan) -> Self {
        if plan.is_contiguous() {
            Self::Contiguous(plan.bytes())
        } else {
            Self::Strided(Box::new(plan))
        }
    }

    /// The source of `shape`, or else its destination.
    pub(super) fn of(shape: Shape, is_source: bool) -> Self {
        match shape {
            Shape::Contiguous(bytes) => Self::Contiguous(bytes),
            Shape::Strided(plan) => Self::strided(if is_source {
                plan.packing()
            } else {
                plan.unpacking()
            }),
            Shape::Vector(vector) => {
                let offset = if is_source {
                    Vector::src_offset
                } else {
                    Vector::dst_offset
                };
                let offsets = (0..vector.count())
                    .map(|piece| offset(vector, piece))
                    .collect();
                Self::Listed {
                    piece_bytes: vector.piece_bytes(),
                    offsets,
                    is_source,
                }
            }
        }
    }

    pub(super) fn with_shape<R>(&self, run: impl FnOnce(Shape) -> R) -> R {
        match self {
            Self::Contiguous(bytes) => run(Shape::Contiguous(*bytes)),
            Self::Strided(plan) => run(Shape::Strided(plan)),
            Self::Listed {
                piece_bytes,
                offsets,
                is_source,
            } => {
                let listed = Places::Listed {
                    indices: offsets,
                    origin: 0,
                    unit: 1,
                };
                let (src, dst) = if *is_source {
                    (listed, Places::Packed)
                } else {
                    (Places::Packed, listed)
                };
                let vector = Vector::new(*piece_bytes, offsets.len(), src, dst);
                run(Shape::Vector(
                    &vector.expect("lists are short, and so are their pieces"),
                ))
            }
        }
    }
}

/// Cuts `vector` into transfers of at most `most` pieces, each with its source and destination
/// offset. Pieces longer than `longest` go one by one, as contiguous transfers.
pub(super) fn for_each_batch<E>(
    vector: &Vector,
    most: usize,
    longest: usize,
    mut each: impl FnMut(Shape, usize, usize, bool) -> Result<(), E>,
) -> Result<(), E> {
    let piece = vector.piece_bytes();
    if piece > longest {
        let last = vector.count() - 1;
        return (0..=last).try_for_each(|at| {
            each(
                Shape::Contiguous(piece),
                vector.src_offset(at),
                vector.dst_offset(at),
                at == last,
            )
        });
    }
    (0..vector.bytes())
        .step_by(most * piece)
        .try_for_each(|start| {
            let bytes = start..vector.bytes().min(start + most * piece);
            let (count, src_skip, src) = part(vector, &bytes, vector.src());
            let (_, dst_skip, dst) = part(vector, &bytes, vector.dst());
            each(
                Shape::Vector(&joined(vector, count, src, dst)),
                src_skip,
                dst_skip,
                bytes.end == vector.bytes(),
            )
        })
}
