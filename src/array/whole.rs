//! Collective operations on whole arrays. Each rank computes the elements that it owns, and gets
//! what it needs of other arrays, so their distributions do not matter.

use std::ops::Range;

use ndarray::Dimension;

use super::grid::{Axes, Grid, Indices, for_each_tile, lengths, row_major};
use super::pieces::Pieces;
use super::transfer::Action;
use super::{GlobalArray, Share, Storage, invalid};
use crate::{Element, Layout, Op, Result};

/// The scratch for a tile stays in the second-level cache.
const TILE_BYTES: usize = 256 << 10;

/// Selects a `tile` of the given indices of each axis, for a buffer with these `strides`.
pub(super) fn select<'a>(
    grid: &'a Grid,
    axes: &[Indices],
    tile: &[Range<usize>],
    strides: &[isize],
) -> Pieces<'a> {
    let mut pieces = Pieces::new(grid);
    for (axis, indices) in axes.iter().enumerate() {
        indices.for_each_span(tile[axis].clone(), strides[axis], |span| {
            pieces.add(axis, span);
        });
    }
    pieces
}

fn check_shape(call: &str, wanted: &[usize], other: &[usize]) -> Result<()> {
    if wanted == other {
        return Ok(());
    }
    Err(invalid(format!(
        "{call}: the other array must have the shape {wanted:?}, but has {other:?}"
    )))
}

#[inline(always)]
fn combine<T: Element>(op: Op, left: T, right: T) -> T {
    op.combine(left, right)
        .expect("all elements have sums and products")
}

/// Adds in pairs, so that the error grows only with the logarithm of the count.
fn sum<T: Element>(mut terms: &mut [T]) -> T {
    while terms.len() > 1 {
        let (kept, folded) = terms.split_at_mut(terms.len().div_ceil(2));
        for (left, right) in kept.iter_mut().zip(folded) {
            *left = combine(Op::Sum, *left, *right);
        }
        terms = kept;
    }
    terms.first().copied().unwrap_or_default()
}

impl<T: Element> Storage<T> {
    /// Gets the elements that are a `tile` of `share`, packed.
    fn fetch(&self, share: &Share, tile: &[Range<usize>], into: &mut Vec<T>) -> Result<()> {
        let shape = lengths(tile);
        into.resize(shape.iter().product(), T::default());
        let pieces = select(&self.grid, &share.axes, tile, &row_major(&shape));
        // SAFETY: the buffer holds the tile.
        unsafe { self.transfer(Action::Get, &pieces, into.as_mut_ptr()) }
    }

    fn copy_from(&mut self, call: &str, source: &Self, transposed: bool) -> Result<()> {
        fn turn<V>(mut axes: Axes<V>, transposed: bool) -> Axes<V> {
            if transposed {
                axes.reverse();
            }
            axes
        }
        check_shape(
            call,
            &turn(self.grid.shape.clone(), transposed),
            &source.grid.shape,
        )?;
        let own = self.own();
        let first = self.base().wrapping_add(own.position(&own.whole()));
        let pieces = select(
            &source.grid,
            &turn(own.axes.clone(), transposed),
            &turn(own.whole(), transposed),
            &turn(own.strides(), transposed),
        );
        // SAFETY: the pieces land in this rank's share, which nothing else reaches meanwhile.
        self.exclusively(|_| unsafe { source.transfer(Action::Get, &pieces, first) })
    }

    fn add(&mut self, scale: T, other: &Self) -> Result<()> {
        check_shape("add", &self.grid.shape, &other.grid.shape)?;
        self.exclusively(|this| {
            let (own, mut terms) = (this.own(), Vec::new());
            for_each_tile(own.shape(), TILE_BYTES / size_of::<T>(), &mut |tile| {
                other.fetch(&own, tile, &mut terms)?;
                let layout = Layout::new(own.position(tile), lengths(tile), own.strides())?;
                let sums = this.window.at(this.team.rank(), &layout)?;
                this.team.accumulate(sums, scale, &terms)
            })
        })
    }

    fn dot(&self, other: &Self) -> Result<T> {
        check_shape("dot", &self.grid.shape, &other.grid.shape)?;
        self.team.barrier_on(&self.readers)?;
        let own = self.own();
        let (mut products, mut factors, mut sums) = (Vec::new(), Vec::new(), Vec::new());
        for_each_tile(own.shape(), TILE_BYTES / size_of::<T>(), &mut |tile| {
            self.fetch(&own, tile, &mut products)?;
            other.fetch(&own, tile, &mut factors)?;
            for (product, factor) in products.iter_mut().zip(&factors) {
                *product = combine(Op::Product, *product, *factor);
            }
            sums.push(sum(&mut products));
            Ok(())
        })?;
        let mut total = [sum(&mut sums)];
        self.team.all_reduce_in_place(Op::Sum, &mut total)?;
        Ok(total[0])
    }
}

/// # Whole arrays
///
/// These methods are collective over the team of `self`, and leave ghost cells alone. Another
/// array may have any distribution. It may even belong to a larger team, whose other members must
/// then have finished writing it. Integers wrap.
impl<T: Element, D: Dimension> GlobalArray<T, D> {
    /// Sets every element to `value`.
    pub fn fill(&mut self, value: T) -> Result<()> {
        self.with_local(|local| {
            local.view_mut().fill(value);
            Ok(())
        })
    }

    /// Multiplies every element by `factor`.
    pub fn scale(&mut self, factor: T) -> Result<()> {
        self.with_local(|local| {
            let scale = |element: &mut T| *element = combine(Op::Product, factor, *element);
            local.view_mut().map_inplace(scale);
            Ok(())
        })
    }

    /// `self += scale * other`, for an array of the same shape.
    pub fn add(&mut self, scale: T, other: &Self) -> Result<()> {
        self.storage.add(scale, &other.storage)
    }

    /// The sum of the products of the two arrays' elements, with the same bits on every rank.
    /// Complex numbers are not conjugated.
    pub fn dot(&self, other: &Self) -> Result<T> {
        self.storage.dot(&other.storage)
    }

    /// Copies an array of the same shape.
    pub fn copy_from(&mut self, source: &Self) -> Result<()> {
        self.storage.copy_from("copy_from", &source.storage, false)
    }

    /// Copies an array with its axes reversed: `self[i, j] = source[j, i]` for a matrix.
    pub fn transpose_from(&mut self, source: &Self) -> Result<()> {
        self.storage
            .copy_from("transpose_from", &source.storage, true)
    }
}
