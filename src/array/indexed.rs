//! Operations on single elements, and on lists of them.

use std::mem::MaybeUninit;
use std::ops::Range;

use ndarray::Dimension;

use super::grid::Grid;
use super::transfer::PendingPieces;
use super::{GlobalArray, PendingPatch, Storage};
use crate::access::BytesMut;
use crate::{Element, Error, Part, Pending, Remote, Result, Scope, Word};

type IndexList<'a, 'b> = &'a mut dyn Iterator<Item = &'b [usize]>;

/// Starts the transfer of some of an owner's elements, which have these places among the values.
type Starter<'a, 'scope, 'env, T> =
    dyn FnMut(Remote<T>, &'env [usize]) -> Result<Pending<'scope, ()>> + 'a;

/// A list of indices, sorted by owner. Each owner's entries keep their order.
struct Sorted {
    /// In the owners' storage.
    positions: Vec<usize>,
    /// Where each of them is in the caller's list.
    slots: Vec<usize>,
    /// The owners, and their ranges of `positions`.
    owners: Vec<(usize, Range<usize>)>,
}

impl Sorted {
    fn new(grid: &Grid, ranks: usize, indices: IndexList) -> Result<Self> {
        let located = indices.map(|index| grid.locate(index));
        let located = located.collect::<Result<Vec<_>>>()?;
        let mut next = vec![0; ranks];
        located.iter().for_each(|&(rank, _)| next[rank] += 1);
        let (mut owners, mut start) = (Vec::new(), 0);
        for (rank, next) in next.iter_mut().enumerate().filter(|entry| *entry.1 > 0) {
            let count = std::mem::replace(next, start);
            owners.push((rank, start..start + count));
            start += count;
        }
        let (mut positions, mut slots) = (vec![0; located.len()], vec![0; located.len()]);
        for (slot, &(rank, position)) in located.iter().enumerate() {
            (positions[next[rank]], slots[next[rank]]) = (position, slot);
            next[rank] += 1;
        }
        Ok(Self {
            positions,
            slots,
            owners,
        })
    }
}

impl<T: Element> Storage<T> {
    /// Has `start` begin each owner's transfer, with the places of its elements among `len` values.
    fn for_each_owner<'scope, 'env>(
        &self,
        indices: IndexList,
        len: usize,
        start: &mut Starter<'_, 'scope, 'env, T>,
    ) -> Result<PendingPieces<'scope>> {
        let sorted = Sorted::new(&self.grid, self.team.size(), indices)?;
        let (local, remote) = (len, sorted.slots.len());
        if local != remote {
            return Err(Error::LengthMismatch { local, remote });
        }
        let start = |(rank, range): &(usize, Range<usize>)| {
            // SAFETY: a transfer is done with its lists once it has started, for a request keeps a
            // copy, and the handles that `start` returns hold no buffer.
            let slots = unsafe { &*std::ptr::from_ref(&sorted.slots[range.clone()]) };
            start(
                self.window.at(*rank, &sorted.positions[range.clone()])?,
                slots,
            )
        };
        sorted.owners.iter().map(start).collect()
    }

    fn gather<'scope, 'env>(
        &self,
        scope: &'scope Scope<'env>,
        indices: IndexList,
        into: &'env mut [T],
    ) -> Result<PendingPatch<'scope, &'env mut [T]>> {
        let (len, mut view) = (into.len(), MaybeUninit::new(into));
        // SAFETY: `view` was initialized just above. The elements are borrowed for `'env`, and only
        // a wait for all the transfers hands them back sooner.
        let into: &'env mut [T] = unsafe { &mut *std::ptr::from_mut(*view.assume_init_mut()) };
        let into = BytesMut::from(bytemuck::cast_slice_mut::<T, u8>(into));
        let pending = self.for_each_owner(indices, len, &mut |from, slots| {
            Ok(scope.get(from, Part::new(into, slots))?.without_buffer())
        })?;
        Ok(PendingPatch { pending, view })
    }

    fn scatter<'scope, 'env>(
        &self,
        scope: &'scope Scope<'env>,
        indices: IndexList,
        scale: Option<T>,
        values: &'env [T],
    ) -> Result<PendingPatch<'scope, &'env [T]>> {
        let _writing = self.loans.start_write()?;
        let pending = self.for_each_owner(indices, values.len(), &mut |to, slots| {
            let from = Part::new(values, slots);
            Ok(match scale {
                None => scope.put(to, from)?.without_buffer(),
                Some(scale) => scope.accumulate(to, scale, from)?.without_buffer(),
            })
        })?;
        let view = MaybeUninit::new(values);
        Ok(PendingPatch { pending, view })
    }
}

/// # Index lists
///
/// An index has one entry for each axis, as in `[row, column]`. None of these methods is
/// collective. A list takes one transfer for each owner, and all are in flight together.
impl<T: Element, D: Dimension> GlobalArray<T, D> {
    /// The elements at `indices`.
    pub fn gather(&self, indices: &[impl AsRef<[usize]>]) -> Result<Vec<T>> {
        let mut values = vec![T::default(); indices.len()];
        let into = &mut values[..];
        (self.team()).scope(|scope| self.start_gather(scope, indices, into).map(drop))?;
        Ok(values)
    }

    /// Stores one value at each index; the last, where an index repeats. It completes as
    /// [`put`](Self::put) does.
    pub fn scatter(&self, indices: &[impl AsRef<[usize]>], values: &[T]) -> Result<()> {
        (self.team()).scope(|scope| self.start_scatter(scope, indices, values).map(drop))
    }

    /// Adds `scale` times one value at each index, as often as it is listed; otherwise as
    /// [`accumulate`](Self::accumulate).
    pub fn scatter_accumulate(
        &self,
        indices: &[impl AsRef<[usize]>],
        scale: T,
        values: &[T],
    ) -> Result<()> {
        self.team().scope(|scope| {
            self.start_scatter_accumulate(scope, indices, scale, values)
                .map(drop)
        })
    }

    /// Starts a [`gather`](Self::gather) on the context of `scope`. `indices` is reusable at once.
    /// `into` holds the data once the handle has been waited for, or the scope has ended.
    pub fn start_gather<'scope, 'env>(
        &self,
        scope: &'scope Scope<'env>,
        indices: &[impl AsRef<[usize]>],
        into: &'env mut [T],
    ) -> Result<PendingPatch<'scope, &'env mut [T]>> {
        let indices = &mut indices.iter().map(AsRef::as_ref);
        self.storage.gather(scope, indices, into)
    }

    /// Starts a [`scatter`](Self::scatter), which completes as the other writes of a [`Scope`] do.
    /// `indices` is reusable at once.
    pub fn start_scatter<'scope, 'env>(
        &self,
        scope: &'scope Scope<'env>,
        indices: &[impl AsRef<[usize]>],
        values: &'env [T],
    ) -> Result<PendingPatch<'scope, &'env [T]>> {
        let indices = &mut indices.iter().map(AsRef::as_ref);
        self.storage.scatter(scope, indices, None, values)
    }

    /// Starts a [`scatter_accumulate`](Self::scatter_accumulate), which completes as the other
    /// writes of a [`Scope`] do. `indices` is reusable at once.
    pub fn start_scatter_accumulate<'scope, 'env>(
        &self,
        scope: &'scope Scope<'env>,
        indices: &[impl AsRef<[usize]>],
        scale: T,
        values: &'env [T],
    ) -> Result<PendingPatch<'scope, &'env [T]>> {
        let indices = &mut indices.iter().map(AsRef::as_ref);
        self.storage.scatter(scope, indices, Some(scale), values)
    }

    /// Adds `increment` to an element, and returns what it was before. Every rank sees the change
    /// on return. It is atomic against other calls of this method, but not against accumulates.
    pub fn read_increment(&self, index: impl AsRef<[usize]>, increment: T) -> Result<T>
    where
        T: Word,
    {
        let (rank, position) = self.storage.grid.locate(index.as_ref())?;
        let word = self.storage.window.at(rank, position)?;
        let _writing = self.storage.loans.start_write()?;
        self.team().fetch_add(word, increment)
    }
}
