//! The three forms of a transfer, and the kernel for each.

use farspan_strided::{self as strided, Plan, Vector};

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

    /// # Safety
    /// Both sides of the shape are valid.
    #[inline(always)]
    pub(super) unsafe fn copy(&self, src: *const u8, dst: *mut u8) {
        // SAFETY: each kernel touches just the two sides of its shape.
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
    pub(super) unsafe fn accumulate(&self, updater: &mut Updater, src: *const u8, dst: *mut u8) {
        // SAFETY: each kernel touches just the two sides of its shape.
        unsafe {
            match self {
                Self::Contiguous(bytes) => updater.row(src, dst, *bytes),
                Self::Strided(plan) => updater.plan(plan, src, dst),
                Self::Vector(vector) => updater.vector(vector, src, dst),
            }
        }
    }
}
