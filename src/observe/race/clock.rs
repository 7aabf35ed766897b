//! A vector clock: for each series of operations, the last that is known to have taken effect.

use std::collections::BTreeMap;

use bytemuck::{Pod, Zeroable};

use crate::observe::message::{Reader, Writer};

/// One origin's operations of one class, on one context and target. If one of them is known to
/// have taken effect, so are all before it.
///
/// One entry for each rank would not do: a fence covers one context and one target, and a signal
/// only the writes to its own target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Series {
    pub(super) target: u32,
    pub(super) origin: u32,
    pub(super) context: u32,
    pub(super) class: u32,
}

impl Series {
    const NO_TARGET: u32 = u32::MAX;

    /// A series that counts the operations that `origin` has started, complete or not. A report
    /// uses it to tell a missing fence from other races.
    pub(super) fn started_by(origin: u32) -> Self {
        Self {
            origin,
            ..Self::first(Self::NO_TARGET)
        }
    }

    fn first(target: u32) -> Self {
        Self {
            target,
            ..Self::zeroed()
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct VectorClock(BTreeMap<Series, u64>);

impl VectorClock {
    pub(super) fn covers(&self, series: Series, number: u64) -> bool {
        self.0.get(&series).map_or(0, |&known| known) >= number
    }

    pub(super) fn includes(&self, other: &Self) -> bool {
        other
            .0
            .iter()
            .all(|(&series, &number)| self.covers(series, number))
    }

    pub(super) fn raise(&mut self, series: Series, number: u64) {
        if !self.covers(series, number) {
            self.0.insert(series, number);
        }
    }

    pub(super) fn join(&mut self, other: &Self) {
        other
            .0
            .iter()
            .for_each(|(&series, &number)| self.raise(series, number));
    }

    /// Drops the entries about operations that every target has forgotten.
    pub(super) fn forget(&mut self, forgotten: &Self) {
        self.0.retain(|&series, &mut number| {
            series.target == Series::NO_TARGET || !forgotten.covers(series, number)
        });
    }

    /// The part that `target` needs to judge an access.
    pub(super) fn for_target(&self, target: u32) -> Self {
        let accesses = self
            .0
            .range(Series::first(target)..Series::first(target + 1));
        let starts = self.0.range(Series::first(Series::NO_TARGET)..);
        Self(
            accesses
                .chain(starts)
                .map(|(&series, &number)| (series, number))
                .collect(),
        )
    }

    /// The part about one origin's operations on one target.
    pub(super) fn between(&self, origin: u32, target: u32) -> Self {
        let first = |origin| Series {
            origin,
            ..Series::first(target)
        };
        let entries = self.0.range(first(origin)..first(origin + 1));
        Self(entries.map(|(&series, &number)| (series, number)).collect())
    }

    /// Takes out the part about the operations of `origin`.
    pub(super) fn without(mut self, origin: u32) -> Self {
        self.0.retain(|series, _| series.origin != origin);
        self
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn write(&self, to: &mut Writer) {
        to.put(self.0.len());
        for (&series, &number) in &self.0 {
            to.put(series).put(number);
        }
    }

    pub(super) fn read(from: &mut Reader) -> Option<Self> {
        let entries = (0..from.take::<usize>()?).map(|_| from.take().zip(from.take()));
        entries.collect::<Option<_>>().map(Self)
    }
}
