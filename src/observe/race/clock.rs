//! A vector clock: for each series of operations, the last that is known to have taken effect.

use std::ops::{Deref, Range};

use bytemuck::{Pod, Zeroable};

use crate::observe::message::{Reader, Writer};

/// One origin's operations of one class, on one context and target. If one of them is known to
/// have taken effect, so are all before it.
///
/// One entry for each rank would not do: a fence covers one context and one target, and a signal
/// only the writes to its own target.
///
/// From its highest bits down it holds the target, the origin, the context and the class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Series(u64);

const CLASS_BITS: u32 = 3;
const CONTEXT_BITS: u32 = 21;
const RANK_BITS: u32 = 20;
pub(in crate::observe) const MOST_CONTEXTS: u32 = 1 << CONTEXT_BITS;
pub(in crate::observe) const MOST_RANKS: u32 = (1 << RANK_BITS) - 1;
const NO_TARGET: u32 = MOST_RANKS;

impl Series {
    #[inline]
    pub(super) fn new(target: u32, origin: u32, context: u32, class: u32) -> Self {
        let ranks = u64::from(target) << RANK_BITS | u64::from(origin);
        Self((ranks << CONTEXT_BITS | u64::from(context)) << CLASS_BITS | u64::from(class))
    }

    /// A series that counts the operations that `origin` has started, complete or not. A report
    /// uses it to tell a missing fence from other races.
    pub(super) fn started_by(origin: u32) -> Self {
        Self::new(NO_TARGET, origin, 0, 0)
    }

    fn field(self, lowest: u32, bits: u32) -> u32 {
        (self.0 >> lowest) as u32 & ((1 << bits) - 1)
    }

    pub(super) fn class(self) -> u32 {
        self.field(0, CLASS_BITS)
    }

    pub(super) fn context(self) -> u32 {
        self.field(CLASS_BITS, CONTEXT_BITS)
    }

    pub(super) fn origin(self) -> u32 {
        self.field(CLASS_BITS + CONTEXT_BITS, RANK_BITS)
    }

    pub(super) fn target(self) -> u32 {
        self.field(CLASS_BITS + CONTEXT_BITS + RANK_BITS, RANK_BITS)
    }

    pub(super) fn with_class(self, class: u32) -> Self {
        Self(self.0 >> CLASS_BITS << CLASS_BITS | u64::from(class))
    }

    /// Whether the two differ at most in their class.
    pub(super) fn shares_context_with(self, other: Self) -> bool {
        self.with_class(0) == other.with_class(0)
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
#[inline(always)]
pub(super) fn raise_shared(mut known: &mut [Entry], news: &[Entry]) -> usize {
    let mut lacking = 0;
    for entry in news {
        let at = seek(known, entry.series);
        known = &mut known[at..];
        if known.first().is_some_and(|old| old.series == entry.series) {
            known[0].number = known[0].number.max(entry.number);
            known = &mut known[1..];
        } else {
            lacking += 1;
        }
    }
    lacking
}

/// Inserts the series of `news` that the first `len` entries of `room` lack, which fills `room`.
pub(super) fn insert_lacking(room: &mut [Entry], mut len: usize, news: &[Entry]) {
    let mut free = room.len();
    for entry in news.iter().rev() {
        while len > 0 && room[len - 1].series > entry.series {
            (len, free) = (len - 1, free - 1);
            room[free] = room[len];
        }
        if len == 0 || room[len - 1].series != entry.series {
            free -= 1;
            room[free] = *entry;
        }
    }
}

/// Where `series` belongs. It is quickest at the start, where a walk through two clocks finds it.
#[inline(always)]
fn seek(entries: &[Entry], series: Series) -> usize {
    let is_before = |at| entries.get(at).is_some_and(|it: &Entry| it.series < series);
    match (0..3).find(|&at| !is_before(at)) {
        Some(near) => near,
        None => entries.partition_point(|it| it.series < series),
    }
}

/// Its entries are sorted by series. It is flat, so that it can be copied to the arena.
#[derive(Clone, Default)]
pub(super) struct VectorClock(Vec<Entry>);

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

    #[inline]
    pub(super) fn includes(&self, other: &[Entry]) -> bool {
        let mut rest = &**self;
        other.iter().all(|entry| {
            rest = &rest[seek(rest, entry.series)..];
            let found = rest.split_off_first();
            found.is_some_and(|it| it.series == entry.series && it.number >= entry.number)
        })
    }

    #[inline]
    pub(super) fn raise(&mut self, series: Series, number: u64) {
        if number != 0 {
            match self.last() {
                Some(last) if last.series >= series => self.join(&[Entry { series, number }]),
                _ => self.0.push(Entry { series, number }),
            }
        }
    }

    pub(super) fn join(&mut self, other: &[Entry]) {
        let len = self.len();
        if len == 0 {
            self.0.extend_from_slice(other);
        } else if let lacking @ 1.. = raise_shared(&mut self.0, other) {
            self.0.resize(len + lacking, Entry::zeroed());
            insert_lacking(&mut self.0, len, other);
        }
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    /// Drops the entries about operations that every target has forgotten.
    pub(super) fn forget(&mut self, forgotten: &Self) {
        self.0.retain(|&Entry { series, number }| {
            series.target() == NO_TARGET || !forgotten.covers(series, number)
        });
    }

    /// The part about the operations of `origins` on one target.
    #[inline]
    pub(super) fn between(&self, origins: Range<u32>, target: u32) -> &[Entry] {
        let seek = |origin| seek(self, Series::new(target, origin, 0, 0));
        &self[seek(origins.start)..seek(origins.end)]
    }

    /// Writes the part about other origins that `target` needs to judge an access of `origin`.
    pub(super) fn write_for(&self, origin: u32, target: u32, to: &mut Writer) {
        let runs = [target, NO_TARGET].map(|target| self.between(0..MOST_RANKS, target));
        let entries = (runs.into_iter().flatten()).filter(|it| it.series.origin() != origin);
        to.put(entries.clone().count());
        entries.for_each(|&entry| _ = to.put(entry));
    }

    /// Replaces it with what [`Writer::list`] has written of a clock.
    #[inline]
    pub(super) fn read(&mut self, from: &mut Reader) -> Option<()> {
        self.0.clear();
        for _ in 0..from.take::<usize>()? {
            self.0.push(from.take()?);
        }
        let ascends = |one: &Entry, next: &Entry| one.series < next.series;
        self.is_sorted_by(ascends).then_some(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn a_series_keeps_its_largest_fields_apart() {
        let most = [MOST_RANKS - 1, MOST_RANKS - 1, MOST_CONTEXTS - 1, 5];
        for chosen in 0..16 {
            let fields = [0, 1, 2, 3].map(|at| most[at] * (chosen >> at & 1));
            let it = Series::new(fields[0], fields[1], fields[2], fields[3]);
            assert_eq!([it.target(), it.origin(), it.context(), it.class()], fields);
            assert!(it < Series::started_by(0));
        }
    }

    #[test]
    fn clocks_agree_with_maps() {
        let mut rng = fastrand::Rng::with_seed(25);
        let mut random = || {
            let (mut clock, mut map) = (VectorClock::default(), BTreeMap::new());
            for _ in 0..rng.usize(..30) {
                let [target, origin, context, class] = [3, 2, 2, 2].map(|most| rng.u32(..most));
                let series = Series::new(target, origin, context, class);
                let (number, known) = (rng.u64(1..4), map.entry(series).or_default());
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
            assert!(one.iter().map(|it| (it.series, it.number)).eq(map));
            assert!(one.iter().all(|it| !one.covers(it.series, it.number + 1)));
            assert!(other.iter().all(|it| one.covers(it.series, it.number)));
        }
    }
}
