//! Patches as operands: borrowed parts of an array, with axes of their own.

use std::hash::Hash;

use ndarray::{ArrayD, Dimension, SliceArg, SliceInfoElem};

use super::grid::{Axes, row_major};
use super::mapping::{Mapping, check_axes};
use super::tiles::{self, Indices, Tile, lengths};
use super::transfer::{PatchAction, Selected, zeros};
use super::{GlobalArray, Storage, invalid};
use crate::access::Allocation;
use crate::team::{Call, Collective};
use crate::{Element, Result, Scope, Team};

/// Some elements of a [`GlobalArray`], to read: a slice, a transpose, a diagonal, or any chain of
/// them. It has 0 to 7 axes. Making one moves no data, and is not collective.
///
/// Its reductions and solvers are collective over the array's team, as [`PatchMut`] describes.
/// A `&GlobalArray` converts into a patch of all its elements.
#[derive(Clone)]
pub struct Patch<'a, T> {
    pub(super) storage: &'a Storage<T>,
    pub(super) mapping: Mapping,
}

/// Some elements of a [`GlobalArray`], to change in collective operations. Making one moves no
/// data, and is not collective.
///
/// # Collective operations
/// All members of the array's team call them, with the same patches. They first complete all
/// operations of all members, and every rank sees the result on return. Ghost cells are left alone,
/// and integers wrap. Each rank applies a closure to the elements that it owns, in any order.
///
/// An operand may have any distribution. It may even belong to a larger team, whose other members
/// must then have finished writing it. Nothing may write it during the call.
///
/// ```no_run
/// # use farspan::array::{GlobalArray, s};
/// # farspan::run(|world| {
/// let a = GlobalArray::<f64, _>::new(world, [80, 50])?;
/// let mut c = GlobalArray::new(world, [100, 100])?;
/// c.patch_mut(s![..50, 50..])?.matmul(1.0, a.t(), &a, 0.0)?;
/// c.as_patch_mut().diagonal()?.map(|x| x + 1.0)
/// # })?;
/// # Ok::<(), farspan::Error>(())
/// ```
pub struct PatchMut<'a, T>(pub(super) Patch<'a, T>);

/// The methods that both kinds of patch have. `$patch` leads from one to its [`Patch`].
macro_rules! selections {
    ($($patch:tt)*) => {
        /// The length of each axis.
        pub fn shape(&self) -> &[usize] {
            &self $($patch)*.mapping.shape
        }

        /// A patch of this patch, written with [`s!`](ndarray::s).
        pub fn patch(mut self, patch: impl AsRef<[SliceInfoElem]>) -> Result<Self> {
            self $($patch)*.mapping = self $($patch)*.mapping.sliced(patch.as_ref())?;
            Ok(self)
        }

        /// With the axes in reverse order, which transposes a matrix.
        #[must_use]
        pub fn t(mut self) -> Self {
            let order: Axes<usize> = (0..self.shape().len()).rev().collect();
            self $($patch)*.mapping = self $($patch)*.mapping.permuted(&order);
            self
        }

        /// With the axes in this order: axis `n` of the result is axis `order[n]` of this patch.
        pub fn permuted(mut self, order: impl AsRef<[usize]>) -> Result<Self> {
            let order = order.as_ref();
            check_order(order, self.shape())?;
            self $($patch)*.mapping = self $($patch)*.mapping.permuted(order);
            Ok(self)
        }

        /// The elements `[i, i]` of a matrix, as one axis.
        pub fn diagonal(mut self) -> Result<Self> {
            let [rows, columns] = matrix_shape("diagonal", self.shape())?;
            let mapping = &mut self $($patch)*.mapping;
            *mapping = mapping.relabel(&[rows.min(columns)], |_| Some(0));
            Ok(self)
        }
    };
}

fn check_order(order: &[usize], shape: &[usize]) -> Result<()> {
    if order.len() == shape.len() && (0..shape.len()).all(|axis| order.contains(&axis)) {
        return Ok(());
    }
    Err(invalid(format!(
        "the order {order:?} does not list each axis of the shape {shape:?} once"
    )))
}

pub(super) fn matrix_shape(call: &str, shape: &[usize]) -> Result<[usize; 2]> {
    let refuse = |_| invalid(format!("{call} needs a matrix, not the shape {shape:?}"));
    shape.try_into().map_err(refuse)
}

/// The side of a square matrix.
pub(super) fn square_side(call: &str, shape: &[usize]) -> Result<usize> {
    match *shape {
        [rows, columns] if rows == columns => Ok(rows),
        _ => Err(invalid(format!(
            "{call} needs a square matrix, not the shape {shape:?}"
        ))),
    }
}

pub(super) fn check_shape(call: &str, wanted: &[usize], other: &[usize]) -> Result<()> {
    if wanted == other {
        return Ok(());
    }
    Err(invalid(format!(
        "{call}: the other array must have the shape {wanted:?}, but has {other:?}"
    )))
}

impl<T: Element> Patch<'_, T> {
    selections!();

    /// Repeated to fill `shape`, by NumPy's rules: axes are added in front, and those of length 1
    /// are stretched.
    pub fn broadcast(self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let (old, new) = (self.shape(), shape.as_ref());
        check_axes(new)?;
        let fits = |(&old, &new): (&usize, &usize)| old == new || old == 1;
        let len = (new.iter()).fold(1, |len: usize, side| len.saturating_mul(*side.max(&1)));
        if new.len() < old.len()
            || !old.iter().rev().zip(new.iter().rev()).all(fits)
            || len > isize::MAX as usize / size_of::<T>()
        {
            return Err(invalid(format!(
                "the shape {old:?} cannot be broadcast to {new:?}"
            )));
        }
        let target = |axis| Some(axis + new.len() - old.len()).filter(|&at| new[at] == old[axis]);
        Ok(self.with(self.mapping.relabel(new, target)))
    }

    /// A copy of the elements, as [`GlobalArray::get`] makes. Not collective.
    pub fn to_array(&self) -> Result<ArrayD<T>> {
        let mut copy = zeros(self.shape())?;
        let values = copy.as_slice_mut().expect("a new array is row-major");
        self.get_tile(&tiles::whole(self.shape()), values)?;
        Ok(copy)
    }
}

impl<T: Element> PatchMut<'_, T> {
    selections!(.0);

    /// The same elements, to read.
    pub fn as_patch(&self) -> Patch<'_, T> {
        self.0.clone()
    }

    /// The same elements for a shorter time, so that this patch outlives a selection from them.
    pub fn reborrow(&mut self) -> PatchMut<'_, T> {
        PatchMut(self.0.clone())
    }

    /// The parts before `index` of `axis`, and from it on. One can then be an operand of the other.
    pub fn split_at(self, axis: usize, index: usize) -> Result<(Self, Self)> {
        let shape = self.shape();
        let Some(&len) = shape.get(axis).filter(|&&len| index <= len) else {
            return Err(invalid(format!(
                "the shape {shape:?} cannot be split at index {index} of axis {axis}"
            )));
        };
        let part = |range| Self(self.0.with(self.0.mapping.narrowed(axis, range)));
        Ok((part(0..index), part(index..len)))
    }

    /// Collective. Runs `body` between two meetings of `call`, while every member has borrowed
    /// these elements mutably. Arguments are checked in it, when all are known to have the same.
    pub(super) fn update(
        &mut self,
        call: Call,
        body: &mut dyn FnMut(&Patch<T>) -> Result<()>,
    ) -> Result<()> {
        self.0.team().exclusively(call, || body(&self.0))?
    }
}

/// An operand, as far as the members must agree on it.
pub(super) type Operand<'a> = (&'a Allocation, &'a Mapping);

/// A tile in this process's memory, which other ranks may share.
#[derive(Clone)]
pub(super) struct Block<T> {
    pub(super) first: *mut T,
    pub(super) strides: Axes<isize>,
}

impl<'a, T: Element> Patch<'a, T> {
    pub(super) fn team(&self) -> &'a Team {
        &self.storage.team
    }

    pub(super) fn with(&self, mapping: Mapping) -> Self {
        Self {
            storage: self.storage,
            mapping,
        }
    }

    pub(super) fn operand(&self) -> Operand<'_> {
        (&self.storage.window.allocation, &self.mapping)
    }

    /// The identity of the collective method `name` of this patch.
    pub(super) fn call(&self, name: &str, operands: &[Operand]) -> Call {
        fn call(name: &str, (window, mapping): Operand, operands: &[Operand]) -> Call {
            let (windows, mappings): (Axes<_>, Axes<_>) = operands.iter().copied().unzip();
            Call::on(name, window, &windows).with_arguments((mapping, mappings))
        }
        call(name, self.operand(), operands)
    }

    /// Begins a collective method that changes nothing. It must end with another meeting.
    pub(super) fn begin(
        &self,
        name: &str,
        operands: &[Operand],
        arguments: impl Hash,
    ) -> Result<Collective<'a>> {
        let call = self.call(name, operands).with_arguments(arguments);
        let mut collective = self.team().begin(call)?;
        collective.quiesce().map(|()| collective)
    }

    /// Tiles that cover this rank's elements. [`reach`](Self::reach) finds each.
    pub(super) fn owned(&self) -> impl Iterator<Item = Tile> + use<T> {
        (self.mapping).owned(&self.storage.grid, self.team().rank())
    }

    /// The tile in place, if one rank that shares this one's memory has it at regular strides.
    pub(super) fn reach(&self, tile: &[Indices]) -> Option<Block<T>> {
        let stored = self.mapping.locate(&self.storage.grid, tile)?;
        // The race checker and the timeline see only what is transferred.
        if stored.rank != self.team().rank() && self.team().runtime().observer.is_some() {
            return None;
        }
        let storage = self.storage.window.as_ptr(stored.rank)?;
        Some(Block {
            first: storage.cast::<T>().wrapping_add(stored.position),
            strides: stored.strides,
        })
    }

    /// Starts to move a tile to or from `block`; along a broadcast axis, only its first index.
    ///
    /// # Safety
    /// `block` has the elements that are moved, and nothing else uses them until the scope ends.
    pub(super) unsafe fn start(
        &self,
        scope: &Scope,
        action: PatchAction<T>,
        tile: &[Indices],
        block: &Block<T>,
    ) -> Result<()> {
        let is_diagonal = |&axis: &usize| self.mapping.followers(axis).count() > 1;
        let mut long = (0..tile.len()).filter(|&axis| tile[axis].len > 1);
        let Some(axis) = long.find(is_diagonal) else {
            let selected = Selected::Tile(&self.mapping, tile);
            let view = (
                block.first.cast_const(),
                &lengths(tile)[..],
                &block.strides[..],
            );
            // SAFETY: the block is this call's alone until the scope ends.
            return unsafe { self.storage.transfer(Some(scope), action, selected, view) }.map(drop);
        };
        let (mut part, mut rest) = (Tile::from(tile), block.clone());
        (0..tile[axis].len).try_for_each(|at| {
            part[axis] = tile[axis].part(at..at + 1);
            rest.first = (block.first).wrapping_offset(at as isize * block.strides[axis]);
            // SAFETY: each part has other elements of the block.
            unsafe { self.start(scope, action, &part, &rest) }
        })
    }

    fn move_packed(
        &self,
        action: PatchAction<T>,
        tile: &[Indices],
        values: *mut [T],
    ) -> Result<()> {
        assert_eq!(values.len(), tiles::volume(tile));
        if values.is_empty() {
            return Ok(());
        }
        let block = Block {
            first: values.cast(),
            strides: row_major(&lengths(tile)),
        };
        // SAFETY: both callers have borrowed `values`, which holds the tile, as the action needs.
        (self.team()).scope(|scope| unsafe { self.start(scope, action, tile, &block) })
    }

    /// Gets a tile in row-major order.
    pub(super) fn get_tile(&self, tile: &[Indices], values: &mut [T]) -> Result<()> {
        self.move_packed(PatchAction::Get, tile, values)?;
        let repeats = |&axis: &usize| self.mapping.repeats(axis) && tiles::volume(tile) > 0;
        for axis in (0..tile.len()).rev().filter(repeats) {
            let inner = tiles::volume(&tile[axis + 1..]);
            for copies in values.chunks_mut(inner * tile[axis].len) {
                let (first, rest) = copies.split_at_mut(inner);
                (rest.chunks_mut(inner)).for_each(|copy| copy.copy_from_slice(first));
            }
        }
        Ok(())
    }

    /// Puts a tile from row-major order.
    pub(super) fn put_tile(&self, tile: &[Indices], values: &[T]) -> Result<()> {
        self.move_packed(
            PatchAction::Put,
            tile,
            std::ptr::from_ref(values).cast_mut(),
        )
    }
}

impl<T: Element> Storage<T> {
    pub(super) fn whole(&self) -> Patch<'_, T> {
        Patch {
            storage: self,
            mapping: Mapping::whole(&self.grid.shape),
        }
    }
}

/// # Patches as operands
///
/// None of these methods is collective, or moves any data.
impl<T: Element, D: Dimension> GlobalArray<T, D> {
    /// The elements that `patch` selects, to read.
    pub fn patch(&self, patch: impl SliceArg<D>) -> Result<Patch<'_, T>> {
        self.as_patch().patch(patch)
    }

    /// The elements that `patch` selects, to change.
    pub fn patch_mut(&mut self, patch: impl SliceArg<D>) -> Result<PatchMut<'_, T>> {
        self.as_patch_mut().patch(patch)
    }

    /// All elements, to read.
    pub fn as_patch(&self) -> Patch<'_, T> {
        self.storage.whole()
    }

    /// All elements, to change.
    pub fn as_patch_mut(&mut self) -> PatchMut<'_, T> {
        PatchMut(self.storage.whole())
    }

    /// All elements with the axes in reverse order, which transposes a matrix.
    pub fn t(&self) -> Patch<'_, T> {
        self.as_patch().t()
    }
}

impl<'a, T: Element, D: Dimension> From<&'a GlobalArray<T, D>> for Patch<'a, T> {
    fn from(array: &'a GlobalArray<T, D>) -> Self {
        array.as_patch()
    }
}

impl<'a, T: Element> From<&Patch<'a, T>> for Patch<'a, T> {
    fn from(patch: &Patch<'a, T>) -> Self {
        patch.clone()
    }
}

impl<'a, T: Element> From<&'a PatchMut<'_, T>> for Patch<'a, T> {
    fn from(patch: &'a PatchMut<'_, T>) -> Self {
        patch.as_patch()
    }
}

impl<'a, T: Element, D: Dimension> From<&'a mut GlobalArray<T, D>> for PatchMut<'a, T> {
    fn from(array: &'a mut GlobalArray<T, D>) -> Self {
        array.as_patch_mut()
    }
}

impl<T: Element> std::fmt::Debug for Patch<'_, T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (shape, array) = (self.shape(), &self.storage.grid.shape);
        write!(formatter, "Patch({shape:?} in {array:?} of {})", T::TYPE)
    }
}

impl<T: Element> std::fmt::Debug for PatchMut<'_, T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}
