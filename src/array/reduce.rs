//! Collective operations that make one value of a patch.

use std::cell::Cell;

use bytemuck::Pod;

use super::float::{Float, conjugate, is_complex, magnitude, plus, times, widen};
use super::grid::{Axes, MAX_AXES};
use super::patch::{check_shape, matrix_shape};
use super::rows::{Row, Sweep};
use super::{Patch, invalid};
use crate::team::Collective;
use crate::{Element, Op, Real, Result};

/// A way to measure a patch, by the magnitudes of its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Norm {
    /// The root of the sum of their squares, which for a matrix is the Frobenius norm.
    Euclidean,
    /// Their sum.
    Sum,
    /// The largest.
    Max,
    /// The largest sum of a column of a matrix. For a vector it is [`Sum`](Self::Sum).
    One,
    /// The largest sum of a row of a matrix. For a vector it is [`Max`](Self::Max).
    Infinity,
}

/// Independent partial results, which let a loop use vector instructions.
const LANES: usize = 16;
/// The most sums of rows or columns that a rank holds at a time.
const LINES: usize = 1 << 20;

/// Folds short runs, and then the runs in pairs, so that the error of a sum grows only with the
/// logarithm of the count.
struct Pairwise<S> {
    /// Entry `n` holds the result of 2ⁿ runs, if that bit of `runs` is set.
    levels: [S; 64],
    runs: u64,
}

impl<S: Element> Pairwise<S> {
    const RUN: usize = if size_of::<S>() > 2 {
        32 * LANES
    } else {
        LANES
    };

    fn new() -> Self {
        Self {
            levels: [S::default(); 64],
            runs: 0,
        }
    }

    /// Zero must be neutral for `op`.
    #[inline(always)]
    fn fold<T: Copy>(
        &mut self,
        (left, right): (&[Cell<T>], &[Cell<T>]),
        term: impl Fn(T, T) -> S,
        op: impl Fn(S, S) -> S,
    ) {
        for (left, right) in left.chunks(Self::RUN).zip(right.chunks(Self::RUN)) {
            let mut lanes = [S::default(); LANES];
            let mut add = |left: &[Cell<T>], right: &[Cell<T>]| {
                for ((lane, left), right) in lanes.iter_mut().zip(left).zip(right) {
                    *lane = op(*lane, term(left.get(), right.get()));
                }
            };
            let (left, right) = (left.as_chunks::<LANES>(), right.as_chunks::<LANES>());
            (left.0.iter().zip(right.0)).for_each(|(left, right)| add(left, right));
            add(left.1, right.1);
            for width in [8, 4, 2, 1] {
                (0..width).for_each(|lane| lanes[lane] = op(lanes[lane], lanes[lane + width]));
            }
            let full = self.runs.trailing_ones() as usize;
            self.levels[full] = self.levels[..full].iter().copied().fold(lanes[0], &op);
            self.runs += 1;
        }
    }

    fn finish(&self, op: impl Fn(S, S) -> S) -> S {
        let held = (0..64).filter(|level| self.runs >> level & 1 == 1);
        held.map(|level| self.levels[level]).fold(S::default(), op)
    }
}

/// The larger of two magnitudes, or NaN if either is.
#[inline(always)]
fn larger(left: f64, right: f64) -> f64 {
    if right > left || right.is_nan() {
        right
    } else {
        left
    }
}

impl<T: Element> Patch<'_, T> {
    /// Folds `term` of this rank's elements and those of `other`, or of each element and itself.
    fn fold_own<S: Element>(
        &self,
        other: Option<&Patch<T>>,
        term: impl Fn(T, T) -> S + Copy,
        op: impl Fn(S, S) -> S + Copy,
    ) -> Result<S> {
        let mut result = Pairwise::new();
        Sweep::READ.three(self, other, None, &mut |row: Row<T>| {
            result.fold((row.own, other.map_or(row.own, |_| row.second)), term, op);
        })?;
        Ok(result.finish(op))
    }

    fn sum_of_pairs(
        &self,
        name: &str,
        other: &Patch<T>,
        term: impl Fn(T, T) -> T + Copy,
    ) -> Result<T> {
        let mut collective = self.begin(name, &[other.operand()], ())?;
        check_shape(name, self.shape(), other.shape())?;
        collective.all_reduce(Op::Sum, self.fold_own(Some(other), term, plus)?)
    }

    fn reduce_with<U: Element, R: Pod>(
        &self,
        (name, other): (&str, Option<&Patch<U>>),
        identity: R,
        mut map: impl FnMut(&Row<T, U>, usize) -> R,
        mut combine: impl FnMut(R, R) -> R,
    ) -> Result<R> {
        let operand = other.map(Patch::operand);
        let begin = || self.begin(name, operand.as_slice(), size_of::<R>());
        // The team is not held while the closures run, since they may use it.
        drop(begin()?);
        check_shape(name, self.shape(), other.map_or(self.shape(), Patch::shape))?;
        let mut own = identity;
        Sweep::READ.three(self, other, None, &mut |row| {
            own = (0..row.own.len()).fold(own, |own, at| combine(own, map(&row, at)));
        })?;
        let all = begin()?.all_gather(own)?;
        Ok(all.into_iter().fold(identity, combine))
    }
}

/// # Reductions
///
/// These are [collective](super::PatchMut#collective-operations), and give every rank the same bits.
impl<T: Element> Patch<'_, T> {
    /// The sum of the elements.
    pub fn sum(&self) -> Result<T> {
        let mut collective = self.begin("sum", &[], ())?;
        collective.all_reduce(Op::Sum, self.fold_own(None, |own, _| own, plus)?)
    }

    /// The sum of the products with the elements of `other`. Complex numbers are not conjugated.
    pub fn dot<'a>(&self, other: impl Into<Patch<'a, T>>) -> Result<T> {
        self.sum_of_pairs("dot", &other.into(), times)
    }

    /// Combines `map(x)` of all elements `x`, in any order and grouping. `identity` must change
    /// nothing that it is combined with.
    pub fn reduce<R: Pod>(
        &self,
        identity: R,
        mut map: impl FnMut(T) -> R,
        combine: impl FnMut(R, R) -> R,
    ) -> Result<R> {
        let map = |row: &Row<T>, at: usize| map(row.own[at].get());
        self.reduce_with(("reduce", None), identity, map, combine)
    }

    /// As [`reduce`](Self::reduce), but `map` also gets the element of `other` at the same index.
    pub fn zip_reduce<'a, U: Element, R: Pod>(
        &self,
        other: impl Into<Patch<'a, U>>,
        identity: R,
        mut map: impl FnMut(T, U) -> R,
        combine: impl FnMut(R, R) -> R,
    ) -> Result<R> {
        let map = |row: &Row<T, U>, at: usize| map(row.own[at].get(), row.second[at].get());
        self.reduce_with(("zip_reduce", Some(&other.into())), identity, map, combine)
    }
}

impl<T: Real> Patch<'_, T> {
    /// Collective. The largest element and its index in the patch; of equal ones, the first in
    /// row-major order. A NaN counts as larger than any number. An empty patch is an error.
    pub fn max_element(&self) -> Result<(T, Vec<usize>)> {
        self.select("max_element", |value, best| value <= best)
    }

    /// Collective. As [`max_element`](Self::max_element), for the smallest. A NaN is chosen here too.
    pub fn min_element(&self) -> Result<(T, Vec<usize>)> {
        self.select("min_element", |value, best| value >= best)
    }

    /// `is_no_better` is false if either is NaN.
    fn select(&self, name: &str, is_no_better: impl Fn(T, T) -> bool) -> Result<(T, Vec<usize>)> {
        let is_number = |value: T| is_no_better(value, value);
        let beats = |value: T, best: T| !is_no_better(value, best) & is_number(best);
        let mut collective = self.begin(name, &[], ())?;
        let mut best: Option<(T, Axes<usize>)> = None;
        let offer = |best: &mut Option<(T, Axes<usize>)>, value: T, index: &[usize]| {
            let wins = |(old, at): &(T, Axes<usize>)| {
                beats(value, *old) || (!beats(*old, value) && index < &at[..])
            };
            if best.as_ref().is_none_or(wins) {
                *best = Some((value, index.into()));
            }
        };
        Sweep::READ.indexed().one(self, &mut |row| {
            let (mut value, mut position) = (row.own[0].get(), 0);
            for (number, run) in row.own.chunks(4 * LANES).enumerate() {
                // This test uses vector instructions, and most runs fail it.
                if run
                    .iter()
                    .fold(false, |any, own| any | beats(own.get(), value))
                {
                    for (at, own) in run.iter().enumerate() {
                        if beats(own.get(), value) {
                            (value, position) = (own.get(), number * 4 * LANES + at);
                        }
                    }
                }
            }
            let mut index = row.place.start();
            row.place.move_to(&mut index, position);
            offer(&mut best, value, &index);
        })?;
        // Whether there is one, its bits, and its index.
        let (mut mine, axes) = ([0_usize; 2 + MAX_AXES], self.shape().len());
        if let Some((value, index)) = best.take() {
            mine[0] = 1;
            bytemuck::cast_slice_mut(&mut mine[1..2])[0] = value;
            mine[2..][..axes].copy_from_slice(&index);
        }
        for theirs in collective.all_gather(mine)?.iter().filter(|at| at[0] == 1) {
            let value = bytemuck::cast_slice(&theirs[1..2])[0];
            offer(&mut best, value, &theirs[2..][..axes]);
        }
        let empty = || invalid(format!("{name}: the shape {:?} is empty", self.shape()));
        best.map(|(value, index)| (value, index.to_vec()))
            .ok_or_else(empty)
    }
}

impl<T: Float> Patch<'_, T> {
    /// Collective. As [`dot`](Self::dot), with the elements of `self` conjugated.
    pub fn dot_conjugated<'a>(&self, other: impl Into<Patch<'a, T>>) -> Result<T> {
        let term = |own, other| times(conjugate(own), other);
        self.sum_of_pairs("dot_conjugated", &other.into(), term)
    }

    /// Collective. It is computed in `f64`, and is NaN if an element is. Squares that are too large
    /// or small for the type do no harm.
    pub fn norm(&self, norm: Norm) -> Result<f64> {
        let collective = &mut self.begin("norm", &[], norm)?;
        match (norm, self.shape().len()) {
            (Norm::Euclidean, _) => self.euclidean(collective),
            (Norm::Sum, _) | (Norm::One, 1) => {
                let own = self.fold_own(None, |own, _| magnitude(own), plus)?;
                collective.all_reduce(Op::Sum, own)
            }
            (Norm::Max, _) | (Norm::Infinity, 1) => self.largest(collective),
            (Norm::One | Norm::Infinity, _) => {
                let axis = usize::from(norm == Norm::One);
                let len = matrix_shape(&format!("Norm::{norm:?}"), self.shape())?[axis];
                (0..len).step_by(LINES).try_fold(0.0, |largest, start| {
                    let some =
                        self.with(self.mapping.narrowed(axis, start..len.min(start + LINES)));
                    let sums = some.fold_lines(collective, axis, Op::Sum, plus)?;
                    Ok(sums.into_iter().fold(largest, larger))
                })
            }
        }
    }

    fn largest(&self, collective: &mut Collective) -> Result<f64> {
        collective.all_reduce(
            Op::Max,
            self.fold_own(None, |own, _| magnitude(own), larger)?,
        )
    }

    fn euclidean(&self, collective: &mut Collective) -> Result<f64> {
        let root = |collective: &mut Collective, scale: f64| -> Result<f64> {
            let own = self.fold_own(None, |own, _| square(own, scale), plus)?;
            Ok(collective.all_reduce(Op::Sum, own)?.sqrt() / scale)
        };
        match root(collective, 1.0)? {
            ..1e-130 => root(collective, 2_f64.powi(600)),
            f64::INFINITY => root(collective, 2_f64.powi(-600)),
            root => Ok(root),
        }
    }

    /// Collective. The largest magnitude at each index of `axis` of a matrix.
    pub(super) fn line_maxima(&self, axis: usize) -> Result<Vec<f64>> {
        self.fold_lines(&mut self.begin("norm", &[], axis)?, axis, Op::Max, larger)
    }

    /// For each index of `axis` of a matrix, folds the magnitudes there by `op`, which `fold` does.
    fn fold_lines(
        &self,
        collective: &mut Collective,
        axis: usize,
        op: Op,
        fold: impl Fn(f64, f64) -> f64 + Copy,
    ) -> Result<Vec<f64>> {
        let mut lines = vec![0.0; self.shape()[axis]];
        Sweep::READ.indexed().one(self, &mut |row| {
            if row.place.axis() != Some(axis) {
                let (line, mut result) = (&mut lines[row.place.start()[axis]], Pairwise::new());
                result.fold((row.own, row.own), |own, _| magnitude(own), fold);
                return *line = fold(*line, result.finish(fold));
            }
            let mut rest = row.own;
            for run in row.place.runs() {
                let own = rest
                    .split_off(..run.len())
                    .expect("the runs add up to the row");
                for (line, own) in lines[run].iter_mut().zip(own) {
                    *line = fold(*line, magnitude(own.get()));
                }
            }
        })?;
        collective
            .all_reduce_in_place(op, &mut lines)
            .map(|()| lines)
    }
}

/// The square of the magnitude of `scale * value`.
#[inline(always)]
fn square<T: Float>(value: T, scale: f64) -> f64 {
    match widen(value) * scale {
        value if is_complex::<T>() => value.norm_sqr(),
        value => value.re * value.re,
    }
}
