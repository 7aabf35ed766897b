//! Tensor contractions, of which matrix products are a case.
//!
//! In the manner of SRUMMA, each rank computes a share of the result, and gets the next panels of the
//! factors while it multiplies the present ones. A small result with many terms is shared out by its
//! terms instead, and the ranks add up what they have.

mod panel;
mod pattern;
mod plan;

use std::ops::Range;

use panel::Panel;
pub(super) use pattern::Pattern;
use plan::{Space, Step, work};

use super::float::{plus, times};
use super::grid::{for_each_index, row_major};
use super::tiles::{self, Indices, Tile, lengths};
use super::transfer::PatchAction;
use super::{Float, Patch, PatchMut};
use crate::{Element, Op, Result, Scope};

/// The largest result of which every rank may hold a copy.
const SUMMED_ELEMENTS: usize = 1 << 20;
/// faer is fastest on factors in the result's order. From this many rows and columns on, that is
/// worth transposing a panel as it is fetched.
const REORDERED_SIDE: usize = 512;
/// What it costs to fetch an element, and to add one up over the ranks, in multiplications.
const FETCH_COST: f64 = 32.0;
const SUM_COST: f64 = 256.0;

/// A way to share out the work. The later ones are taken only if they are clearly faster.
#[derive(Clone, Copy, PartialEq)]
enum Sharing {
    /// Each rank computes the elements that it owns.
    ByResult,
    /// Each computes equally many elements, wherever they lie.
    Evenly,
    /// Each computes the terms that involve its own elements of the larger factor.
    ByFactor,
    /// Each computes equally many terms.
    ByTerms,
}

impl Sharing {
    const ALL: [Self; 4] = [Self::ByResult, Self::Evenly, Self::ByFactor, Self::ByTerms];

    /// Whether several ranks have terms of one element.
    fn sums(self) -> bool {
        matches!(self, Self::ByFactor | Self::ByTerms)
    }
}

struct Contraction<'a, T> {
    space: Space,
    /// The two factors and the result, with the axes of the space.
    patches: [Patch<'a, T>; 3],
    alpha: T,
    beta: T,
}

impl<T: Float> Contraction<'_, T> {
    /// This rank's part of the space, unless the work cannot be shared out in that way.
    fn share(&self, sharing: Sharing) -> Option<Vec<Tile>> {
        let (space, team) = (&self.space, self.patches[2].team());
        let everything = tiles::whole(&space.shape);
        let [a, b, c] = [0, 1, 2].map(|side| space.elements(side, &everything));
        let larger = &self.patches[usize::from(b > a)];
        let even = |axes| Vec::from_iter(space.even_share(axes, team.rank(), team.size()));
        match sharing {
            Sharing::ByResult => Some(self.patches[2].owned().collect()),
            Sharing::Evenly => Some(even(space.terms.start)),
            _ if c > SUMMED_ELEMENTS => None,
            Sharing::ByFactor => {
                (larger.operand().0.belongs_to(team)).then(|| larger.owned().collect())
            }
            Sharing::ByTerms => Some(even(space.terms.end)),
        }
    }

    fn cost(&self, sharing: Sharing, share: &[Tile]) -> f64 {
        let fetched = |tile: &Tile, side: usize| {
            let patch = &self.patches[side];
            match patch.mapping.locate(&patch.storage.grid, tile) {
                Some(stored) if stored.rank == patch.team().rank() => 0.0,
                _ => self.space.elements(side, tile) as f64,
            }
        };
        let cost = |tile: &Tile| {
            work(tile) + FETCH_COST * (0..3).map(|side| fetched(tile, side)).sum::<f64>()
        };
        let summed = self.space.result_shape().iter().product::<usize>() as f64;
        share.iter().map(cost).sum::<f64>()
            + if sharing.sums() {
                SUM_COST * summed
            } else {
                0.0
            }
    }

    /// Collective. The sharing whose slowest rank is fastest, and this rank's share in it.
    fn choose(&self) -> Result<(Sharing, Vec<Tile>)> {
        let mut shares = Sharing::ALL.map(|sharing| self.share(sharing));
        let mut costs: [f64; 4] = std::array::from_fn(|at| {
            let cost = |share: &Vec<Tile>| self.cost(Sharing::ALL[at], share);
            shares[at].as_ref().map_or(f64::INFINITY, cost)
        });
        (self.patches[2].team()).all_reduce_in_place(Op::Max, &mut costs)?;
        let better = |best: usize, at: usize| {
            if costs[at] < 0.8 * costs[best] {
                at
            } else {
                best
            }
        };
        let best = (1..costs.len()).fold(0, better);
        Ok((Sharing::ALL[best], shares[best].take().unwrap_or_default()))
    }

    fn is_column_major(&self, side: usize, tile: &[Indices]) -> bool {
        let fastest = self.patches[side].mapping.fastest_axis(tile);
        fastest.is_some_and(|axis| self.space.matrix(side)[0].contains(&axis))
    }

    /// The panel of a `side`, which has its elements once the scope has ended.
    ///
    /// # Safety
    /// Nothing uses `scratch` until then.
    unsafe fn fetch(
        &self,
        scope: &Scope,
        side: usize,
        tile: &[Indices],
        scratch: &mut Vec<T>,
    ) -> Result<Panel<T>> {
        let patch = &self.patches[side];
        let reuses = |axes: &Range<usize>| tiles::volume(&tile[axes.clone()]) >= REORDERED_SIDE;
        let is_wide = reuses(&self.space.rows) && reuses(&self.space.columns);
        let is_column_major = self.is_column_major(if is_wide { 2 } else { side }, tile);
        if is_column_major == self.is_column_major(side, tile)
            && let Some(panel) = Panel::in_place(&self.space, side, patch, tile)
        {
            return Ok(panel);
        }
        let panel = Panel::packed(&self.space, side, is_column_major, tile, scratch);
        if side < 2 || self.beta != T::default() {
            // SAFETY: the panel lies in `scratch`, and has the tile's elements.
            unsafe { patch.start(scope, PatchAction::Get, tile, &panel.block) }?;
        }
        Ok(panel)
    }

    /// Computes a `share`, into the result or else into this rank's `sums` of all its elements.
    fn compute(
        &self,
        share: &[Tile],
        mut sums: Option<&mut [T]>,
        progress: &mut dyn FnMut(f64),
    ) -> Result<()> {
        let (space, result) = (&self.space, &self.patches[2]);
        let (team, is_summed) = (result.team(), sums.is_some());
        let steps = share.iter().flat_map(|tile| {
            let is_in_place = !is_summed && Panel::in_place(space, 2, result, tile).is_some();
            space.steps(tile, is_in_place, team.rank())
        });
        let (all, mut done) = (share.iter().map(|tile| work(tile)).sum::<f64>(), 0.0);
        let (mut spare, mut in_use): ([Vec<T>; 2], [Vec<T>; 2]) = Default::default();
        let (mut scratch, mut product) = (Vec::new(), None);
        let mut present: Option<(Step, [Panel<T>; 2])> = None;
        // Each turn fetches for one step, and multiplies for the step before it.
        for next in steps.map(Some).chain([None]) {
            let is_done = next.is_none();
            if let Some((Step { tile, .. }, _)) = present.as_ref().filter(|at| at.0.is_first) {
                product = Some(match is_summed {
                    true => {
                        Panel::packed(space, 2, self.is_column_major(2, tile), tile, &mut scratch)
                    }
                    false => {
                        // SAFETY: the scope ends at once.
                        team.scope(|scope| unsafe { self.fetch(scope, 2, tile, &mut scratch) })?
                    }
                });
            }
            let fetched = team.scope(|scope| {
                let fetched = next.map(|step| {
                    // SAFETY: the present panels lie in `in_use`, not in `spare`.
                    let mut fetch =
                        |side| unsafe { self.fetch(scope, side, &step.tile, &mut spare[side]) };
                    let panels = [fetch(0)?, fetch(1)?];
                    Ok::<_, crate::Error>((step, panels))
                });
                if let Some(((step, factors), product)) = present.as_ref().zip(product.as_ref()) {
                    let beta = match (step.is_first, is_summed) {
                        (false, _) => T::ONE,
                        (true, true) => T::default(),
                        (true, false) => self.beta,
                    };
                    let batch = &step.tile[space.batch.clone()];
                    // SAFETY: the factors arrived in the last turn, and no other rank has this tile
                    // of the result in its share, or else it lies in `scratch`.
                    unsafe { product.multiply(batch, [self.alpha, beta], factors) };
                    done += work(&step.tile);
                    progress(if is_done { 1.0 } else { (done / all).min(1.0) });
                }
                fetched.transpose()
            })?;
            let finished = std::mem::replace(&mut present, fetched).filter(|at| at.0.is_last);
            if let Some(((Step { tile, .. }, _), product)) = finished.zip(product.as_ref()) {
                match &mut sums {
                    Some(sums) => self.add_to(sums, &tile, &scratch, &product.block.strides)?,
                    None if product.is_in_place => (),
                    // SAFETY: the panel lies in `scratch`, and the scope ends at once.
                    None => team.scope(|scope| unsafe {
                        result.start(scope, PatchAction::Put, &tile, &product.block)
                    })?,
                }
            }
            std::mem::swap(&mut spare, &mut in_use);
        }
        Ok(())
    }

    /// Adds the `values` of a tile of the result to `sums`, which is row-major.
    fn add_to(
        &self,
        sums: &mut [T],
        tile: &[Indices],
        values: &[T],
        strides: &[isize],
    ) -> Result<()> {
        let shape = self.space.result_shape();
        for_each_index(&lengths(&tile[..shape.len()]), |index| {
            let (mut to, mut from) = (0, 0);
            for (axis, &at) in index.iter().enumerate() {
                to = to * shape[axis] + tile[axis].at(at);
                from += at * strides[axis] as usize;
            }
            sums[to] = plus(sums[to], values[from]);
            Ok(())
        })
    }

    fn run(&self, progress: &mut dyn FnMut(f64)) -> Result<()> {
        let (shape, beta) = (self.space.result_shape(), self.beta);
        let result = &self.patches[2];
        let result = result.with(
            result
                .mapping
                .relabel(shape, |axis| (axis < shape.len()).then_some(axis)),
        );
        if self.space.shape.contains(&0) {
            return result.map_own(|own| blend(T::default(), beta, own));
        }
        let (sharing, share) = self.choose()?;
        if !sharing.sums() {
            return self.compute(&share, None, progress);
        }
        let (mut sums, strides) = (vec![T::default(); shape.iter().product()], row_major(shape));
        self.compute(&share, Some(&mut sums), progress)?;
        result.team().all_reduce_in_place(Op::Sum, &mut sums)?;
        result.map_own_indexed(|index, own| {
            let axes = index.iter().zip(&strides);
            let position: usize = axes.map(|(at, &stride)| at * stride as usize).sum();
            blend(sums[position], beta, own)
        })
    }
}

/// `new + beta * old`, in which a `beta` of zero hides even a NaN.
#[inline(always)]
fn blend<T: Element>(new: T, beta: T, old: T) -> T {
    match beta {
        _ if beta == T::default() => new,
        _ if beta == T::ONE => plus(new, old),
        _ => plus(new, times(beta, old)),
    }
}

impl<T: Float> Patch<'_, T> {
    /// Collective, inside [`PatchMut::update`].
    pub(super) fn contract_own(
        &self,
        pattern: &Pattern,
        [alpha, beta]: [T; 2],
        [a, b]: [&Patch<T>; 2],
        progress: &mut dyn FnMut(f64),
    ) -> Result<()> {
        let (space, [first, second, result]) =
            Space::new(pattern, [&a.mapping, &b.mapping, &self.mapping]);
        let contraction = Contraction {
            space,
            patches: [a.with(first), b.with(second), self.with(result)],
            alpha,
            beta,
        };
        contraction.run(progress)
    }
}

/// # Tensors
///
/// These are [collective](PatchMut#collective-operations). A pattern gives each axis a letter, as in
/// NumPy's `einsum`. A letter that an operand repeats selects a diagonal. With a `beta` of zero, the
/// old elements do not matter even if they are NaN.
impl<T: Element> PatchMut<'_, T> {
    /// `self = alpha * a + beta * self`, with the axes of `a` reordered by a pattern such as
    /// `"ijab->abij"`.
    pub fn permute<'a>(
        &mut self,
        pattern: &str,
        alpha: T,
        a: impl Into<Patch<'a, T>>,
        beta: T,
    ) -> Result<()> {
        let a = a.into();
        let call = self
            .0
            .call("permute", &[a.operand()])
            .with_arguments(pattern);
        self.update(call, &mut |this| {
            let terms = Pattern::new("permute", pattern, &[a.shape(), this.shape()])?.terms;
            let target = |axis: usize| terms[1].iter().position(|&at| at == terms[0][axis]);
            let a = a.with(a.mapping.relabel(this.shape(), target));
            match alpha == T::ONE && beta == T::default() {
                true => this.copy_own(&a),
                false => this.zip_own(&a, move |own, a| blend(times(alpha, a), beta, own)),
            }
        })
    }

    /// `self = alpha * a * b + beta * self`, summed over the indices that the result lacks in a
    /// pattern such as `"ijcd,abcd->ijab"`.
    ///
    /// Each rank works on one thread, with scratch for at most 8 Mi elements. The same operands,
    /// distributions and nodes give the same bits.
    pub fn contract<'a>(
        &mut self,
        pattern: &str,
        alpha: T,
        a: impl Into<Patch<'a, T>>,
        b: impl Into<Patch<'a, T>>,
        beta: T,
    ) -> Result<()>
    where
        T: Float,
    {
        let (a, b) = (a.into(), b.into());
        let call = self.0.call("contract", &[a.operand(), b.operand()]);
        self.update(call.with_arguments(pattern), &mut |this| {
            let pattern = Pattern::new("contract", pattern, &[a.shape(), b.shape(), this.shape()])?;
            this.contract_own(&pattern, [alpha, beta], [&a, &b], &mut |_| ())
        })
    }
}
