//! Typed memory that other ranks can reach, and naming elements of it.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::selection::Checked;
use super::{Allocation, Selection};
use crate::route::{Place, Target};
use crate::{Error, Result};

/// Windows start at pages, and count their elements by dividing. Collectives compare 32 bits of a size.
pub(crate) const fn assert_storable<T>() {
    assert!(
        size_of::<T>() != 0 && align_of::<T>() <= 4096,
        "an element needs a size, and an alignment of at most 4096"
    );
    assert!(size_of::<T>() >> 32 == 0, "an element has less than 4 GiB");
}

/// An array on each member of a team, which all members can read and write.
///
/// Its elements are numbers, or any [`Pod`] type of the program's. Only numbers accumulate.
///
/// [`Team::allocate`](crate::Team::allocate) makes one. Dropping it is not collective: it completes
/// this rank's operations, and the memory is freed once every member has dropped its window.
#[repr(transparent)]
pub struct Window<T> {
    pub(crate) allocation: Allocation,
    element: PhantomData<T>,
}

impl<T: Pod> Window<T> {
    pub(crate) fn new(allocation: Allocation) -> Self {
        const { assert_storable::<T>() };
        Self {
            allocation,
            element: PhantomData,
        }
    }

    /// Names elements on `rank`, a rank of the window's team. Local: it only checks the bounds.
    #[inline(always)]
    pub fn at<'a>(
        &'a self,
        rank: usize,
        selection: impl Into<Selection<'a>>,
    ) -> Result<Remote<'a, T>> {
        let target = self.allocation.target(rank)?;
        let outside = |cause| Error::OutOfBounds {
            rank: target.world_rank(),
            cause,
        };
        let elements = selection
            .into()
            .check(target.bytes() / size_of::<T>(), outside)?;
        Ok(Remote {
            target,
            elements,
            element: PhantomData,
        })
    }

    /// The number of elements on `rank`.
    pub fn len_at(&self, rank: usize) -> Result<usize> {
        Ok(self.allocation.target(rank)?.bytes() / size_of::<T>())
    }

    /// The number of elements on this rank.
    pub fn local_len(&self) -> usize {
        self.allocation.own().bytes() / size_of::<T>()
    }

    /// The elements on `rank`, if it shares this rank's memory.
    ///
    /// A reference made from the pointer is sound only while no rank writes those elements and,
    /// for a mutable one, none reads them. [`Team::with_local`](crate::Team::with_local) is the
    /// safe way.
    pub fn as_ptr(&self, rank: usize) -> Option<*mut [T]> {
        let target = self.allocation.target(rank).ok()?;
        Some(std::ptr::slice_from_raw_parts_mut(
            target.mapped()?.cast(),
            target.bytes() / size_of::<T>(),
        ))
    }
}

impl<T: Pod> std::fmt::Debug for Window<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            formatter,
            "Window({} x {} here, {} ranks)",
            self.local_len(),
            std::any::type_name::<T>(),
            self.allocation.ranks()
        )
    }
}

/// Elements of a window on one rank, within its bounds: the remote side of an operation.
#[derive(Clone, Copy)]
pub struct Remote<'a, T> {
    target: Target<'a>,
    pub(super) elements: Checked<'a>,
    element: PhantomData<T>,
}

impl<'a, T: Pod> Remote<'a, T> {
    /// The number of elements.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.elements.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    pub(super) fn base(&self) -> Place<'a> {
        self.target.at(self.elements.base() * size_of::<T>())
    }

    /// The place of the only element.
    #[inline(always)]
    pub(super) fn single(&self) -> Result<Place<'a>> {
        match self.elements {
            _ if self.len() != 1 => Err(Error::LengthMismatch {
                local: 1,
                remote: self.len(),
            }),
            Checked::Listed(blocks) => Ok(self.target.at(blocks.starts[0] * size_of::<T>())),
            _ => Ok(self.base()),
        }
    }
}

impl<T: Pod> std::fmt::Debug for Remote<'_, T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            formatter,
            "Remote({:?} on world rank {})",
            self.elements,
            self.target.world_rank()
        )
    }
}
