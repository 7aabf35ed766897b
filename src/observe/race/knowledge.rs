//! What a rank knows to have taken effect: a vector clock with an entry for each lane.

use std::collections::BTreeMap;

use bytemuck::{Pod, Zeroable};

use crate::observe::message::{Reader, Writer};

/// Operations that take effect in the order of their numbers, as far as anyone can know.
///
/// One entry for each rank would not do: a fence covers one context and one target, and a signal
/// only the writes to its own target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Lane {
    pub(super) target: u32,
    pub(super) origin: u32,
    pub(super) context: u32,
    pub(super) class: u32,
}

impl Lane {
    const NOWHERE: u32 = u32::MAX;

    /// Counts the operations that `origin` has started. It tells a missing fence from other races.
    pub(super) fn started_by(origin: u32) -> Self {
        Self {
            origin,
            ..Self::first(Self::NOWHERE)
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
pub(super) struct Knowledge(BTreeMap<Lane, u64>);

impl Knowledge {
    pub(super) fn covers(&self, lane: Lane, number: u64) -> bool {
        self.0.get(&lane).map_or(0, |&known| known) >= number
    }

    pub(super) fn includes(&self, other: &Self) -> bool {
        other
            .0
            .iter()
            .all(|(&lane, &number)| self.covers(lane, number))
    }

    pub(super) fn raise(&mut self, lane: Lane, number: u64) {
        if !self.covers(lane, number) {
            self.0.insert(lane, number);
        }
    }

    pub(super) fn join(&mut self, other: &Self) {
        other
            .0
            .iter()
            .for_each(|(&lane, &number)| self.raise(lane, number));
    }

    /// Drops the entries about operations that every target has forgotten.
    pub(super) fn forget(&mut self, forgotten: &Self) {
        self.0.retain(|&lane, &mut number| {
            lane.target == Lane::NOWHERE || !forgotten.covers(lane, number)
        });
    }

    /// The part that `target` needs to judge an access.
    pub(super) fn for_target(&self, target: u32) -> Self {
        let accesses = self.0.range(Lane::first(target)..Lane::first(target + 1));
        let starts = self.0.range(Lane::first(Lane::NOWHERE)..);
        Self(
            accesses
                .chain(starts)
                .map(|(&lane, &number)| (lane, number))
                .collect(),
        )
    }

    /// The part about one origin's operations on one target.
    pub(super) fn between(&self, origin: u32, target: u32) -> Self {
        let first = |origin| Lane {
            origin,
            ..Lane::first(target)
        };
        let entries = self.0.range(first(origin)..first(origin + 1));
        Self(entries.map(|(&lane, &number)| (lane, number)).collect())
    }

    /// Takes out the part about the operations of `origin`.
    pub(super) fn without(mut self, origin: u32) -> Self {
        self.0.retain(|lane, _| lane.origin != origin);
        self
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn write(&self, to: &mut Writer) {
        to.put(self.0.len());
        for (&lane, &number) in &self.0 {
            to.put(lane).put(number);
        }
    }

    pub(super) fn read(from: &mut Reader) -> Self {
        Self(
            (0..from.take::<usize>())
                .map(|_| (from.take(), from.take()))
                .collect(),
        )
    }
}
