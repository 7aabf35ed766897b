//! Operations on single elements, and on lists of them.

use std::ops::Range;

use ndarray::Dimension;

use super::grid::Grid;
use super::{GlobalArray, Storage};
use crate::{Element, Error, Result, Word};

type IndexList<'a, 'b> = &'a mut dyn Iterator<Item = &'b [usize]>;

/// A list of indices, sorted by owner. Each owner's entries keep their order.
struct Sorted {
    /// In the owners' storage.
    positions: Vec<usize>,
    /// Where each entry of the caller's list went.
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
        let mut positions = vec![0; located.len()];
        let place = |&(rank, position): &(usize, usize)| {
            positions[next[rank]] = position;
            next[rank] += 1;
            next[rank] - 1
        };
        Ok(Self {
            slots: located.iter().map(place).collect(),
            positions,
            owners,
        })
    }
}

impl<T: Element> Storage<T> {
    fn gather(&self, indices: IndexList) -> Result<Vec<T>> {
        let sorted = Sorted::new(&self.grid, self.team.size(), indices)?;
        let mut packed = vec![T::default(); sorted.slots.len()];
        let mut rest = &mut packed[..];
        self.team.scope(|scope| {
            for (rank, range) in &sorted.owners {
                let into = rest
                    .split_off_mut(..range.len())
                    .expect("the ranges add up");
                scope.get(
                    self.window.at(*rank, &sorted.positions[range.clone()])?,
                    into,
                )?;
            }
            Ok(())
        })?;
        Ok(sorted.slots.iter().map(|&slot| packed[slot]).collect())
    }

    fn scatter(&self, indices: IndexList, scale: Option<T>, values: &[T]) -> Result<()> {
        let sorted = Sorted::new(&self.grid, self.team.size(), indices)?;
        let (local, remote) = (values.len(), sorted.slots.len());
        if local != remote {
            return Err(Error::LengthMismatch { local, remote });
        }
        let mut packed = vec![T::default(); values.len()];
        for (&slot, &value) in sorted.slots.iter().zip(values) {
            packed[slot] = value;
        }
        self.team.scope(|scope| {
            for (rank, range) in &sorted.owners {
                let to = self.window.at(*rank, &sorted.positions[range.clone()])?;
                match scale {
                    None => scope.put(to, &packed[range.clone()])?,
                    Some(scale) => scope.accumulate(to, scale, &packed[range.clone()])?,
                };
            }
            Ok(())
        })
    }
}

/// # Index lists
///
/// An index has one entry for each axis, as in `[row, column]`. None of these methods is
/// collective. A list takes one transfer for each owner, and all are in flight together.
impl<T: Element, D: Dimension> GlobalArray<T, D> {
    /// The elements at `indices`.
    pub fn gather(&self, indices: &[impl AsRef<[usize]>]) -> Result<Vec<T>> {
        self.storage.gather(&mut indices.iter().map(AsRef::as_ref))
    }

    /// Stores one value at each index; the last, where an index repeats. It completes as
    /// [`put`](Self::put) does.
    pub fn scatter(&self, indices: &[impl AsRef<[usize]>], values: &[T]) -> Result<()> {
        let indices = &mut indices.iter().map(AsRef::as_ref);
        self.storage.scatter(indices, None, values)
    }

    /// Adds `scale` times one value at each index, as often as it is listed; otherwise as
    /// [`accumulate`](Self::accumulate).
    pub fn scatter_accumulate(
        &self,
        indices: &[impl AsRef<[usize]>],
        scale: T,
        values: &[T],
    ) -> Result<()> {
        let indices = &mut indices.iter().map(AsRef::as_ref);
        self.storage.scatter(indices, Some(scale), values)
    }

    /// Adds `increment` to an element, and returns what it was before. Every rank sees the change
    /// on return. It is atomic against other calls of this method, but not against accumulates.
    pub fn read_increment(&self, index: impl AsRef<[usize]>, increment: T) -> Result<T>
    where
        T: Word,
    {
        let (rank, position) = self.storage.grid.locate(index.as_ref())?;
        let word = self.storage.window.at(rank, position)?;
        self.team().fetch_add(word, increment)
    }
}
