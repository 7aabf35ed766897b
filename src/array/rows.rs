//! The loop under all element-wise operations. It visits a rank's own elements of one patch, and
//! the same indices of up to two more, as contiguous rows.
//!
//! Rows are read in place where they can be. Other operands are fetched tile by tile.

use std::cell::Cell;
use std::ops::Range;

use super::Patch;
use super::grid::{Axes, for_each_index, row_major};
use super::mapping::Mapping;
use super::patch::Block;
use super::tiles::{self, Indices, Tiling, lengths};
use crate::{Element, Result};

/// The scratch for a tile stays in the second-level cache.
const TILE_BYTES: usize = 256 << 10;
/// A tile's side along the axis that is contiguous in a transposed operand.
const TRANSPOSED_SIDE: usize = 128;

/// The elements are cells, because a closure may put to them. A put by another thread or rank is a
/// race, as it is beside a get: see "Why safe code stays safe" in docs/semantics.md.
pub(super) struct Row<'a, T, U = T, V = U> {
    pub(super) own: &'a [Cell<T>],
    /// Empty if there is no such operand.
    pub(super) second: &'a [Cell<U>],
    pub(super) third: &'a [Cell<V>],
    pub(super) place: RowPlace<'a>,
}

/// Where a row lies in its patch. It is known only to a sweep that is [`Sweep::indexed`].
pub(super) struct RowPlace<'a> {
    /// The axes of the patch, in the order that `tile` and `outer` have them.
    order: &'a [usize],
    tile: &'a [Indices],
    outer: &'a [usize],
}

impl RowPlace<'_> {
    /// The axis that the row runs along, unless the patch has none.
    pub(super) fn axis(&self) -> Option<usize> {
        self.order.last().copied()
    }

    /// The index of its first element.
    pub(super) fn start(&self) -> Axes<usize> {
        let mut index = Axes::from(self.order);
        for (at, indices) in self.tile.iter().enumerate() {
            index[self.order[at]] = indices.at(self.outer.get(at).copied().unwrap_or(0));
        }
        index
    }

    /// Its indices along its axis.
    pub(super) fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        self.tile
            .last()
            .into_iter()
            .flat_map(|indices| indices.runs())
    }

    /// Changes the `index` of one of its elements to that of the element `at`.
    #[inline]
    pub(super) fn move_to(&self, index: &mut [usize], at: usize) {
        if let Some((&axis, indices)) = self.order.last().zip(self.tile.last()) {
            index[axis] = indices.at(at);
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Sweep {
    writes: bool,
    indexed: bool,
    repeats: bool,
}

impl Sweep {
    pub(super) const READ: Self = Self {
        writes: false,
        indexed: false,
        repeats: true,
    };
    /// For use while the first patch is borrowed mutably on all ranks.
    pub(super) const WRITE: Self = Self {
        writes: true,
        ..Self::READ
    };

    /// Rows then run along one axis, rather than through as many as are contiguous.
    pub(super) const fn indexed(mut self) -> Self {
        self.indexed = true;
        self
    }

    /// An operand that is the same all along a row then gives only that one element.
    pub(super) const fn without_repeats(mut self) -> Self {
        self.repeats = false;
        self
    }

    pub(super) fn one<T: Element>(
        self,
        own: &Patch<T>,
        each: &mut dyn FnMut(Row<T>),
    ) -> Result<()> {
        self.three(own, None, None, each)
    }

    /// The patches have the same shape.
    pub(super) fn three<T: Element, U: Element, V: Element>(
        self,
        own: &Patch<T>,
        second: Option<&Patch<U>>,
        third: Option<&Patch<V>>,
        each: &mut dyn FnMut(Row<T, U, V>),
    ) -> Result<()> {
        let order = own.mapping.storage_order();
        let owned = own.with(own.mapping.permuted(&order)).owned();
        let mut own = Reader::new(Some(own), &order);
        let (mut second, mut third) = (Reader::new(second, &order), Reader::new(third, &order));
        let most = TILE_BYTES / size_of::<T>().max(size_of::<U>()).max(size_of::<V>());
        for owned in owned {
            let is_plain =
                own.is_plain(&owned) && second.is_plain(&owned) && third.is_plain(&owned);
            let sides = match is_plain && !self.indexed {
                true => lengths(&owned),
                false => tile_sides(&owned, [second.mapping(), third.mapping()], most),
            };
            for tile in Tiling::new(&owned, &sides).tiles() {
                let strides = [
                    own.load(&tile, true)?,
                    second.load(&tile, false)?,
                    third.load(&tile, false)?,
                ];
                let rows = Rows::new(&tile, &strides, !self.indexed);
                rows.for_each(&mut |outer, offsets| {
                    let row = |side: usize| match rows.steps[side] {
                        0 if side > 0 && !self.repeats => (offsets[side], 1, 1),
                        step => (offsets[side], step, rows.len),
                    };
                    let (order, tile) = (&order[..], &tile[..]);
                    // SAFETY: each row lies in the tile that its reader has just loaded.
                    unsafe {
                        each(Row {
                            own: own.row(row(0)),
                            second: second.row(row(1)),
                            third: third.row(row(2)),
                            place: RowPlace { order, tile, outer },
                        });
                        if self.writes {
                            own.store(row(0));
                        }
                    }
                });
            }
        }
        Ok(())
    }
}

/// Tiles are runs of rows, but near to square if an operand is contiguous along another axis.
fn tile_sides(tile: &[Indices], operands: [Option<&Mapping>; 2], most: usize) -> Axes<usize> {
    let mut shape = lengths(tile);
    let inner = shape.iter().rposition(|&len| len > 1);
    let mut fastest = (operands.iter().flatten())
        .filter(|at| inner.is_some_and(|inner| !at.repeats(inner)))
        .flat_map(|at| at.fastest_axis(tile));
    let Some(axis) = fastest.find(|&axis| Some(axis) != inner) else {
        return tiles::sides(&shape, most);
    };
    let side = std::mem::replace(&mut shape[axis], 1).min(TRANSPOSED_SIDE);
    let mut sides = tiles::sides(&shape, most / side);
    sides[axis] = side;
    sides
}

/// The rows of a tile, in three blocks at once.
struct Rows {
    shape: Axes<usize>,
    strides: Axes<[isize; 3]>,
    len: usize,
    /// Within a row.
    steps: [isize; 3],
}

impl Rows {
    fn new(tile: &[Indices], blocks: &[Axes<isize>; 3], merges: bool) -> Self {
        let (mut shape, mut strides) = (Axes::new(), Axes::<[isize; 3]>::new());
        for (axis, &Indices { len, .. }) in tile.iter().enumerate() {
            let inner = blocks.each_ref().map(|strides| strides[axis]);
            match shape.last_mut().zip(strides.last_mut()) {
                _ if merges && len == 1 => (),
                Some((count, outer)) if merges && *outer == inner.map(|at| at * len as isize) => {
                    (*count, *outer) = (*count * len, inner);
                }
                _ => {
                    shape.push(len);
                    strides.push(inner);
                }
            }
        }
        Self {
            len: shape.pop().unwrap_or(1),
            steps: strides.pop().unwrap_or([1; 3]),
            shape,
            strides,
        }
    }

    /// Hands `each` the index of every row, and its offset in each block.
    fn for_each(&self, each: &mut dyn FnMut(&[usize], [isize; 3])) {
        let visited = for_each_index(&self.shape, |outer| {
            let offset = |side: usize| {
                let axes = outer.iter().zip(&self.strides);
                axes.map(|(&at, strides)| at as isize * strides[side]).sum()
            };
            each(outer, [0, 1, 2].map(offset));
            Ok(())
        });
        visited.expect("no visit fails");
    }
}

/// A row's offset in its block, the step within it, and its length.
type RowSpan = (isize, isize, usize);

/// One patch of a sweep, if there is one, and the scratch for it.
struct Reader<'a, T> {
    patch: Option<Patch<'a, T>>,
    /// Of the tile that was loaded last.
    first: *mut T,
    tile: Vec<T>,
    /// A copy of a row that is not contiguous.
    row: Vec<T>,
}

impl<'a, T: Element> Reader<'a, T> {
    fn new(patch: Option<&Patch<'a, T>>, order: &[usize]) -> Self {
        Self {
            patch: patch.map(|patch| patch.with(patch.mapping.permuted(order))),
            first: std::ptr::null_mut(),
            tile: Vec::new(),
            row: Vec::new(),
        }
    }

    fn mapping(&self) -> Option<&Mapping> {
        self.patch.as_ref().map(|patch| &patch.mapping)
    }

    /// Whether the tile's rows are contiguous where they are.
    fn is_plain(&self, tile: &[Indices]) -> bool {
        let is_plain = |patch: &Patch<T>| patch.reach(tile).is_some_and(|at| step(tile, &at) == 1);
        self.patch.as_ref().is_none_or(is_plain)
    }

    /// Returns the strides of the tile.
    fn load(&mut self, tile: &[Indices], is_owned: bool) -> Result<Axes<isize>> {
        let Some(patch) = &self.patch else {
            return Ok(Axes::from_elem(0, tile.len()));
        };
        // A transfer transposes faster than rows can be picked out.
        let suits = |block: &Block<T>| is_owned || matches!(step(tile, block), 0 | 1);
        if let Some(block) = patch.reach(tile).filter(suits) {
            self.first = block.first;
            return Ok(block.strides);
        }
        assert!(!is_owned, "a rank reaches the tiles that it owns");
        self.tile.resize(tiles::volume(tile), T::default());
        patch.get_tile(tile, &mut self.tile)?;
        self.first = self.tile.as_mut_ptr();
        Ok(row_major(&lengths(tile)))
    }

    /// # Safety
    /// The row lies in the tile that was loaded last.
    #[inline]
    unsafe fn row(&mut self, (offset, step, len): RowSpan) -> &[Cell<T>] {
        if self.patch.is_none() {
            return &[];
        }
        let first = self.first.wrapping_offset(offset);
        if step == 1 {
            // SAFETY: these elements are in a window or in `self.tile`, and a cell allows writes.
            return unsafe { std::slice::from_raw_parts(first.cast(), len) };
        }
        self.row.clear();
        // SAFETY: these elements are in a window or in `self.tile`.
        let element = |at: isize| unsafe { first.offset(at * step).read() };
        match step {
            0 => self.row.resize(len, element(0)),
            _ => self.row.extend((0..len as isize).map(element)),
        }
        Cell::from_mut(&mut self.row[..]).as_slice_of_cells()
    }

    /// Writes back a row that was copied.
    ///
    /// # Safety
    /// It is the span of the latest [`row`](Self::row).
    #[inline]
    unsafe fn store(&self, (offset, step, _): RowSpan) {
        if step != 1 {
            for (at, &value) in (0..).zip(&self.row) {
                // SAFETY: `row` has just read this element.
                unsafe { self.first.offset(offset + at * step).write(value) };
            }
        }
    }
}

/// The stride of the innermost axis that has several indices.
fn step<T>(tile: &[Indices], block: &Block<T>) -> isize {
    let inner = tile.iter().rposition(|indices| indices.len > 1);
    inner.map_or(1, |axis| block.strides[axis])
}
