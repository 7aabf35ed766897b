//! Collective operations on whole arrays. Each rank computes the elements that it owns, and gets
//! what it needs of other arrays, so their distributions do not matter.

use std::ops::Range;

use ndarray::{ArrayViewMut, Dimension, IxDyn};

use super::grid::{for_each_tile, lengths};
use super::transfer::Selected;
use super::{GlobalArray, Share, Storage, invalid};
use crate::{Element, Layout, Op, Result};

/// The scratch for a tile stays in the second-level cache.
const TILE_BYTES: usize = 256 << 10;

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
        let view = ArrayViewMut::from_shape(&shape[..], into).expect("the buffer holds the tile");
        self.read(None, Selected::Tile(&share.axes, tile), view)
            .map(drop)
    }

    // Shapes are checked after the members have met, when all are known to name the same arrays.
    fn copy_from(&mut self, name: &str, source: &Self, transposed: bool) -> Result<()> {
        self.exclusively::<IxDyn, _>(self.call(name, [source]), |local| {
            let (mut shape, own) = (local.storage.grid.shape.clone(), local.share());
            let (mut tile, mut axes, mut view) = (own.whole(), own.axes, local.view_mut());
            if transposed {
                shape.reverse();
                tile.reverse();
                axes.reverse();
                view = view.reversed_axes();
            }
            check_shape(name, &shape, &source.grid.shape)?;
            source
                .read(None, Selected::Tile(&axes, &tile), view)
                .map(drop)
        })
    }

    fn add(&mut self, scale: T, other: &Self) -> Result<()> {
        self.exclusively::<IxDyn, _>(self.call("add", [other]), |local| {
            let (this, own, mut terms) = (local.storage, local.share(), Vec::new());
            check_shape("add", &this.grid.shape, &other.grid.shape)?;
            for_each_tile(own.shape(), TILE_BYTES / size_of::<T>(), &mut |tile| {
                other.fetch(&own, tile, &mut terms)?;
                let layout = Layout::new(own.position(tile), lengths(tile), own.strides())?;
                let sums = this.window.at(this.team.rank(), &layout)?;
                this.team.accumulate(sums, scale, &terms)
            })
        })
    }

    fn dot(&self, other: &Self) -> Result<T> {
        let mut collective = self.team.begin(self.call("dot", [other]))?;
        collective.quiesce()?;
        check_shape("dot", &self.grid.shape, &other.grid.shape)?;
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
        collective.all_reduce(Op::Sum, sum(&mut sums))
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
        let call = self.storage.call("fill", []);
        self.storage.exclusively::<D, _>(call, |local| {
            local.view_mut().fill(value);
            Ok(())
        })
    }

    /// Multiplies every element by `factor`.
    pub fn scale(&mut self, factor: T) -> Result<()> {
        let call = self.storage.call("scale", []);
        self.storage.exclusively::<D, _>(call, |local| {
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
