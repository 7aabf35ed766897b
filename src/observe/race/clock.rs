//! A vector clock: for each series of operations, the last that is known to have taken effect.

use std::ops::Deref;

use bytemuck::{Pod, Zeroable};
use smallvec::SmallVec;

use crate::observe::message::{Reader, Writer};

/// One origin's operations of one class, on one context and target. If one of them is known to
/// have taken effect, so are all before it.
///
/// One entry for each rank would not do: a fence covers one context and one target, and a signal
/// only the writes to its own target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Series {
    pub(super) class: u32,
    pub(super) context: u32,
    pub(super) origin: u32,
    pub(super) target: u32,
}

impl Series {
    const NO_TARGET: u32 = u32::MAX;

    /// A series that counts the operations that `origin` has started, complete or not. A report
    /// uses it to tell a missing fence from other races.
    pub(super) fn started_by(origin: u32) -> Self {
        Self {
            origin,
            target: Self::NO_TARGET,
            ..Self::zeroed()
        }
    }

    /// It sorts by target, and then by origin.
    #[inline]
    pub(super) fn key(&self) -> u128 {
        let fields = [self.target, self.origin, self.context, self.class];
        (fields.into_iter()).fold(0, |key, field| key << 32 | u128::from(field))
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Entry {
    pub(super) series: Series,
    pub(super) number: u64,
}

/// Raises each entry of the clock `known` to that of the clock `news`, and returns how many series
/// of `news` it lacks.
#[inline]
pub(super) fn raise_shared(known: &mut [Entry], news: &[Entry]) -> usize {
    let (mut at, mut lacking) = (0, 0);
    for entry in news {
        at += seek(&known[at..], entry.series);
        match known.get_mut(at) {
            Some(old) if old.series == entry.series => old.number = old.number.max(entry.number),
            _ => lacking += 1,
        }
    }
    lacking
}

/// Where `series` belongs. It is quickest near the start, where a walk through two clocks finds it.
#[inline(always)]
fn seek(entries: &[Entry], series: Series) -> usize {
    const NEAR: usize = 4;
    let is_before = |entry: &Entry| entry.series.key() < series.key();
    match entries
        .iter()
        .take(NEAR)
        .take_while(|it| is_before(it))
        .count()
    {
        NEAR => NEAR + entries[NEAR..].partition_point(is_before),
        near => near,
    }
}

/// Its entries are sorted by [`Series::key`]. It is flat, so that it can be copied to the arena.
#[derive(Clone, Default)]
pub(super) struct VectorClock(SmallVec<[Entry; 4]>);

impl Deref for VectorClock {
    type Target = [Entry];

    #[inline]
    fn deref(&self) -> &[Entry] {
        &self.0
    }
}

impl VectorClock {
    #[inline]
    pub(super) fn covers(&self, series: Series, number: u64) -> bool {
        let found = self.get(seek(self, series));
        number == 0 || found.is_some_and(|it| it.series == series && it.number >= number)
    }

    pub(super) fn includes(&self, other: &[Entry]) -> bool {
        let mut rest = &**self;
        other.iter().all(|entry| {
            rest = &rest[seek(rest, entry.series)..];
            (rest.first()).is_some_and(|it| it.series == entry.series && it.number >= entry.number)
        })
    }

    #[inline(always)]
    pub(super) fn raise(&mut self, series: Series, number: u64) {
        if number != 0 {
            self.raise_above_zero(series, number);
        }
    }

    fn raise_above_zero(&mut self, series: Series, number: u64) {
        let at = seek(self, series);
        match self.0.get_mut(at) {
            Some(old) if old.series == series => old.number = old.number.max(number),
            Some(_) => self.0.insert(at, Entry { series, number }),
            None => self.0.push(Entry { series, number }),
        }
    }

    pub(super) fn join(&mut self, other: &[Entry]) {
        if self.is_empty() {
            self.0.extend_from_slice(other);
        } else if raise_shared(&mut self.0, other) > 0 {
            // The sort is stable and finds the two runs, so each raised entry comes first and stays.
            self.0.extend_from_slice(other);
            self.0.sort_by_key(|entry| entry.series.key());
            self.0.dedup_by_key(|entry| entry.series);
        }
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    /// Drops the entries about operations that every target has forgotten.
    pub(super) fn forget(&mut self, forgotten: &Self) {
        self.0.retain(|&mut Entry { series, number }| {
            series.target == Series::NO_TARGET || !forgotten.covers(series, number)
        });
    }

    /// The entries from `first` on, for as long as they are `alike`.
    #[inline]
    fn run(&self, first: Series, alike: impl Fn(&Series) -> bool) -> &[Entry] {
        let rest = &self[seek(self, first)..];
        &rest[..rest.iter().take_while(|it| alike(&it.series)).count()]
    }

    /// The part about one origin's operations on one target.
    #[inline]
    pub(super) fn between(&self, origin: u32, target: u32) -> &[Entry] {
        let first = Series {
            target,
            ..Series::started_by(origin)
        };
        self.run(first, |it| (it.origin, it.target) == (origin, target))
    }

    /// Writes the part about other origins that `target` needs to judge an access of `origin`.
    pub(super) fn write_for(&self, origin: u32, target: u32, to: &mut Writer) {
        let runs = [target, Series::NO_TARGET].map(|target| {
            let first = Series {
                target,
                ..Series::zeroed()
            };
            self.run(first, |it| it.target == target)
        });
        let entries = (runs.into_iter().flatten()).filter(|it| it.series.origin != origin);
        to.put(entries.clone().count());
        entries.for_each(|&entry| _ = to.put(entry));
    }

    /// Replaces it with what [`Writer::list`] has written of a clock.
    pub(super) fn read(&mut self, from: &mut Reader) -> Option<()> {
        self.0.clear();
        for _ in 0..from.take::<usize>()? {
            self.0.push(from.take()?);
        }
        let ascends = |one: &Entry, next: &Entry| one.series.key() < next.series.key();
        self.is_sorted_by(ascends).then_some(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn clocks_agree_with_maps() {
        let mut rng = fastrand::Rng::with_seed(25);
        let mut random = || {
            let (mut clock, mut map) = (VectorClock::default(), BTreeMap::new());
            for _ in 0..rng.usize(..30) {
                let series: Series = bytemuck::cast([2, 2, 2, 3].map(|most| rng.u32(..most)));
                let (number, known) = (rng.u64(1..4), map.entry(series.key()).or_default());
                *known = number.max(*known);
                clock.raise(series, number);
            }
            (clock, map)
        };
        for _ in 0..2000 {
            let ((mut one, mut map), (other, others)) = (random(), random());
            let before = map.clone();
            for (key, number) in others {
                let known = map.entry(key).or_default();
                *known = number.max(*known);
            }
            assert_eq!(one.includes(&other), map == before);
            one.join(&other);
            assert!(one.iter().map(|it| (it.series.key(), it.number)).eq(map));
            assert!(one.iter().all(|it| !one.covers(it.series, it.number + 1)));
            assert!(other.iter().all(|it| one.covers(it.series, it.number)));
        }
    }
}
