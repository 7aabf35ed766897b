//! A step's tile of a factor or of the result, as a batch of matrices, and their product.

use std::ops::Range;

use faer::{Accum, MatMut, MatRef, Par};

use super::plan::Space;
use crate::array::float::times;
use crate::array::grid::{Axes, nth_index};
use crate::array::patch::Block;
use crate::array::tiles::{Indices, lengths, volume};
use crate::array::{Float, Patch};

/// Each group of its axes has regular strides, and so is one axis of a matrix.
pub(super) struct Panel<T> {
    pub(super) block: Block<T>,
    shape: [usize; 2],
    strides: [isize; 2],
    pub(super) is_in_place: bool,
}

/// The stride of a `group` of axes, if they are as regular as one.
fn merged(tile: &[Indices], strides: &[isize], group: Range<usize>) -> Option<isize> {
    let mut axes = group.rev().filter(|&axis| tile[axis].len > 1).peekable();
    let stride = axes.peek().map_or(1, |&axis| strides[axis]);
    let outer =
        |next: isize, axis: usize| (strides[axis] == next).then(|| next * tile[axis].len as isize);
    axes.try_fold(stride, outer).map(|_| stride)
}

impl<T: Float> Panel<T> {
    /// Only contiguous rows or columns are multiplied at full speed.
    fn new(space: &Space, side: usize, tile: &[Indices], block: Block<T>) -> Option<Self> {
        let groups = space.matrix(side);
        let shape = groups.clone().map(|group| volume(&tile[group]));
        let [rows, columns] = groups.map(|group| merged(tile, &block.strides, group));
        let strides = [rows?, columns?];
        (strides.contains(&1) && strides[0] > 0 && strides[1] > 0).then_some(Self {
            block,
            shape,
            strides,
            is_in_place: true,
        })
    }

    pub(super) fn in_place(
        space: &Space,
        side: usize,
        patch: &Patch<T>,
        tile: &[Indices],
    ) -> Option<Self> {
        Self::new(space, side, tile, patch.reach(tile)?)
    }

    /// Room in `scratch`.
    pub(super) fn packed(
        space: &Space,
        side: usize,
        is_column_major: bool,
        tile: &[Indices],
        scratch: &mut Vec<T>,
    ) -> Self {
        let [mut outer, mut inner] = space.matrix(side);
        if is_column_major {
            std::mem::swap(&mut outer, &mut inner);
        }
        let (mut strides, mut len) = (Axes::from_elem(0, tile.len()), 1);
        for axis in space.batch.clone().chain(outer).chain(inner).rev() {
            strides[axis] = len as isize;
            len *= tile[axis].len;
        }
        if scratch.len() < len {
            *scratch = Vec::new();
            *scratch = bytemuck::zeroed_vec(len);
        }
        let first = scratch.as_mut_ptr();
        let panel = Self::new(space, side, tile, Block { first, strides });
        Self {
            is_in_place: false,
            ..panel.expect("a packed tile is regular")
        }
    }

    fn matrix(&self, batch: &[usize]) -> *mut T::FaerScalar {
        let axes = batch.iter().zip(&self.block.strides);
        let offset = axes.map(|(&at, stride)| at as isize * stride).sum();
        self.block.first.wrapping_offset(offset).cast()
    }

    /// `self = alpha * a * b + beta * self` for each matrix of the `batch`.
    ///
    /// # Safety
    /// The panels are those of one tile, their memory is live, and nothing else uses that of `self`.
    pub(super) unsafe fn multiply(
        &self,
        batch: &[Indices],
        [alpha, beta]: [T; 2],
        factors: &[Self; 2],
    ) {
        let (shape, alpha) = (lengths(batch), bytemuck::cast::<T, T::FaerScalar>(alpha));
        for index in (0..volume(batch)).map(|number| nth_index(&shape, number)) {
            let [mut a, mut b] = factors.each_ref().map(|factor| {
                let ([rows, columns], [down, across]) = (factor.shape, factor.strides);
                // SAFETY: the panel has a matrix with this shape and these strides.
                unsafe {
                    MatRef::from_raw_parts(factor.matrix(&index), rows, columns, down, across)
                }
            });
            let ([rows, columns], [down, across]) = (self.shape, self.strides);
            // SAFETY: the panel has a matrix with this shape and these strides, for this call alone.
            let mut c = unsafe {
                MatMut::from_raw_parts_mut(self.matrix(&index), rows, columns, down, across)
            };
            // faer is fastest on contiguous columns, so it may get the transposes instead.
            if across == 1 && columns > 1 {
                (c, a, b) = (c.transpose_mut(), b.transpose(), a.transpose());
            }
            if beta != T::default() && beta != T::ONE {
                for element in c
                    .as_mut()
                    .col_iter_mut()
                    .flat_map(|column| column.iter_mut())
                {
                    *element = bytemuck::cast(times(beta, bytemuck::cast(*element)));
                }
            }
            let mode = if beta == T::default() {
                Accum::Replace
            } else {
                Accum::Add
            };
            faer::linalg::matmul::matmul(c, mode, a, b, alpha, Par::Seq);
        }
    }
}
