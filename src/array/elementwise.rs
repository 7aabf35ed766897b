//! Collective operations that change each element of a patch on its own.

use farspan_accumulate::Update;

use super::float::times;
use super::patch::check_shape;
use super::rows::{Row, Sweep};
use super::transfer::PatchAction;
use super::{Patch, PatchMut};
use crate::{Element, Result};

/// The parts of these operations that run inside [`PatchMut::update`].
impl<T: Element> Patch<'_, T> {
    pub(super) fn map_own(&self, mut each: impl FnMut(T) -> T) -> Result<()> {
        Sweep::WRITE.one(self, &mut |row| {
            row.own.iter().for_each(|own| own.set(each(own.get())));
        })
    }

    pub(super) fn map_own_indexed(&self, mut each: impl FnMut(&[usize], T) -> T) -> Result<()> {
        Sweep::WRITE.indexed().one(self, &mut |row| {
            let index = &mut row.place.start()[..];
            for (at, own) in row.own.iter().enumerate() {
                row.place.move_to(index, at);
                own.set(each(index, own.get()));
            }
        })
    }

    pub(super) fn zip_own<U: Element>(
        &self,
        other: &Patch<U>,
        mut each: impl FnMut(T, U) -> T,
    ) -> Result<()> {
        let sweep = Sweep::WRITE.without_repeats();
        sweep.three(self, Some(other), None, &mut |row: Row<T, U>| {
            if let [only] = row.second {
                let only = only.get();
                return (row.own.iter()).for_each(|own| own.set(each(own.get(), only)));
            }
            for (own, other) in row.own.iter().zip(row.second) {
                own.set(each(own.get(), other.get()));
            }
        })
    }

    pub(super) fn copy_own(&self, source: &Patch<T>) -> Result<()> {
        if (0..self.shape().len()).any(|axis| source.mapping.repeats(axis)) {
            return self.zip_own(source, |_, value| value);
        }
        self.team().scope(|scope| {
            self.owned().try_for_each(|tile| {
                let own = self.reach(&tile).expect("a rank reaches its own tiles");
                // SAFETY: every rank has borrowed these elements mutably, and writes only its own.
                unsafe { source.start(scope, PatchAction::Get, &tile, &own) }
            })
        })
    }
}

/// # Element by element
///
/// These are [collective](PatchMut#collective-operations). Operands have the shape of this patch:
/// see [`Patch::broadcast`] for smaller ones.
impl<T: Element> PatchMut<'_, T> {
    /// Sets every element to `value`.
    pub fn fill(&mut self, value: T) -> Result<()> {
        let call = self.0.call("fill", &[]);
        let bytes = bytemuck::bytes_of(&value);
        self.update(
            call,
            &mut |this| match bytes.iter().all(|&byte| byte == 0) {
                // This becomes `memset`, which need not read the cache lines that it fills.
                true => this.map_own(|_| T::zeroed()),
                false => this.map_own(move |_| value),
            },
        )
    }

    /// Sets every element to `value(index)`, where the index counts within the patch.
    pub fn fill_with(&mut self, mut value: impl FnMut(&[usize]) -> T) -> Result<()> {
        let call = self.0.call("fill_with", &[]);
        self.update(call, &mut |this| {
            this.map_own_indexed(|index, _| value(index))
        })
    }

    /// Multiplies every element by `factor`.
    pub fn scale(&mut self, factor: T) -> Result<()> {
        let call = self.0.call("scale", &[]);
        self.update(call, &mut |this| {
            this.map_own(move |own| times(factor, own))
        })
    }

    /// `self += scale * other`.
    pub fn add<'a>(&mut self, scale: T, other: impl Into<Patch<'a, T>>) -> Result<()> {
        let (other, update) = (other.into(), Update::add(scale));
        self.update(self.0.call("add", &[other.operand()]), &mut |this| {
            check_shape("add", this.shape(), other.shape())?;
            Sweep::WRITE.three(this, Some(&other), None, &mut |row: Row<T>| {
                let (from, to) = (
                    row.second.as_ptr().cast(),
                    row.own.as_ptr().cast_mut().cast(),
                );
                // SAFETY: the rows are equally long, and cells may be written.
                unsafe { update.apply(from, to, size_of_val(row.own)) }
            })
        })
    }

    /// Copies the elements of `source`.
    pub fn copy_from<'a>(&mut self, source: impl Into<Patch<'a, T>>) -> Result<()> {
        self.copy_as("copy_from", &source.into())
    }

    pub(super) fn copy_as(&mut self, name: &str, source: &Patch<T>) -> Result<()> {
        self.update(self.0.call(name, &[source.operand()]), &mut |this| {
            check_shape(name, this.shape(), source.shape())?;
            this.copy_own(source)
        })
    }

    /// Replaces every element `x` with `each(x)`.
    pub fn map(&mut self, mut each: impl FnMut(T) -> T) -> Result<()> {
        self.update(self.0.call("map", &[]), &mut |this| this.map_own(&mut each))
    }

    /// Replaces every element `x` with `each(x, y)`, where `other` has `y` at the same index.
    pub fn zip<'a, U: Element>(
        &mut self,
        other: impl Into<Patch<'a, U>>,
        mut each: impl FnMut(T, U) -> T,
    ) -> Result<()> {
        let other = other.into();
        self.update(self.0.call("zip", &[other.operand()]), &mut |this| {
            check_shape("zip", this.shape(), other.shape())?;
            this.zip_own(&other, &mut each)
        })
    }

    /// As [`zip`](Self::zip), with two operands.
    pub fn zip2<'a, U: Element, V: Element>(
        &mut self,
        first: impl Into<Patch<'a, U>>,
        second: impl Into<Patch<'a, V>>,
        mut each: impl FnMut(T, U, V) -> T,
    ) -> Result<()> {
        let (first, second) = (first.into(), second.into());
        let call = self.0.call("zip2", &[first.operand(), second.operand()]);
        self.update(call, &mut |this| {
            check_shape("zip2", this.shape(), first.shape())?;
            check_shape("zip2", this.shape(), second.shape())?;
            Sweep::WRITE.three(this, Some(&first), Some(&second), &mut |row| {
                for ((own, first), second) in row.own.iter().zip(row.second).zip(row.third) {
                    own.set(each(own.get(), first.get(), second.get()));
                }
            })
        })
    }
}
