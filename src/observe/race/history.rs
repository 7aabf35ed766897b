//! A target's record of the accesses to its memory, which it compares as they come in.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use super::access::{Effect, RemoteAccess, is_blocking, is_in_program_order};
use super::bucket::{Bucket, HistoryEntry};
use super::clock::{Entry, Series, VectorClock};
use super::last_accesses::{LastAccesses, SHORT_BYTES};
use super::site::Site;

/// The memory for accesses. Past it, the older half is forgotten.
const MOST_BYTES: usize = 32 << 20;
/// What an entry takes in its bucket, with the indexes and their room to grow.
const ENTRY_BYTES: usize = 320;
/// The reports that one rank prints.
const MOST_REPORTS: usize = 50;

pub(in crate::observe) struct Report {
    pub(in crate::observe) heading: String,
    /// Each with its origin and its site there.
    pub(in crate::observe) accesses: Vec<(String, u32, Site)>,
    pub(in crate::observe) cause: String,
}

fn weight(entry: &HistoryEntry) -> usize {
    ENTRY_BYTES + entry.access.region.weight()
}

#[derive(Default)]
struct AllocationHistory {
    name: String,
    /// Where its owner sees it.
    address: usize,
    buckets: Vec<Bucket>,
    /// Whether its short accesses are in `last_accesses`. That starts with its first search.
    has_last_accesses: bool,
}

impl AllocationHistory {
    /// Whether any entry may conflict with `access`, which is about to be added.
    #[inline(always)]
    fn needs_search(
        &mut self,
        access: &RemoteAccess,
        last: &mut LastAccesses,
        knows: impl Fn(Entry) -> bool,
    ) -> bool {
        let may_conflict = |it: &Bucket| it.may_conflict_with(access.effect, access.series);
        let is_short = |it: &Bucket| 1 << it.key.1 <= SHORT_BYTES;
        if !self.has_last_accesses && !self.buckets.iter().any(may_conflict) {
            return false;
        }
        if !std::mem::replace(&mut self.has_last_accesses, true) {
            let short = self.buckets.iter().filter(|it| is_short(it));
            let mut entries: Vec<_> = short.flat_map(Bucket::entries).collect();
            entries.sort_unstable_by_key(|entry| entry.arrival);
            (entries.iter()).for_each(|entry| _ = last.note(&entry.access, |_| false));
        }
        let follows = access.region.span().len() <= SHORT_BYTES && last.note(access, knows);
        (self.buckets.iter()).any(|it| !(follows && is_short(it)) && may_conflict(it))
    }
}

#[derive(Default)]
pub(super) struct AccessHistory {
    allocations: BTreeMap<u64, AllocationHistory>,
    last_accesses: LastAccesses,
    /// Whoever knows of an operation then need not know of those that its context made before it.
    weak_order: bool,
    bytes: usize,
    arrivals: u64,
    reported: HashSet<(u64, String)>,
    pub(super) reports: Vec<Report>,
    pub(super) races: u64,
    /// Accesses that were forgotten while they could still have been part of a race.
    pub(super) forgotten: u64,
}

impl AccessHistory {
    pub(super) fn new(weak_order: bool) -> Self {
        Self {
            weak_order,
            ..Self::default()
        }
    }

    pub(super) fn open(&mut self, allocation: u64, name: String, address: usize) {
        let history = AllocationHistory {
            name,
            address,
            ..Default::default()
        };
        self.allocations.insert(allocation, history);
    }

    pub(super) fn close(&mut self, allocation: u64) {
        let buckets = self
            .allocations
            .remove(&allocation)
            .unwrap_or_default()
            .buckets;
        self.bytes -= buckets
            .iter()
            .flat_map(Bucket::entries)
            .map(weight)
            .sum::<usize>();
    }

    /// Compares `access` with the earlier ones that neither of its origin's clocks covers.
    #[inline(always)]
    pub(super) fn record(&mut self, mut access: RemoteAccess, known: &[VectorClock; 2]) {
        let Some(mut allocation) = self.allocations.get_mut(&access.allocation) else {
            return;
        };
        let knows = |Entry { series, number }| {
            !self.weak_order && known.iter().any(|known| known.covers(series, number))
        };
        if allocation.needs_search(&access, &mut self.last_accesses, knows) {
            access = self.compare(access, known);
            allocation = self
                .allocations
                .get_mut(&access.allocation)
                .expect("just found");
        }
        let (buckets, key) = (&mut allocation.buckets, Bucket::key_of(&access));
        let at = buckets
            .iter()
            .position(|it| it.key == key)
            .unwrap_or_else(|| {
                buckets.push(Bucket::new(key));
                buckets.len() - 1
            });
        self.arrivals += 1;
        let arrival = self.arrivals;
        let entry = HistoryEntry { access, arrival };
        let weight = weight(&entry);
        self.bytes += if buckets[at].insert(entry) { weight } else { 0 };
        while self.bytes > MOST_BYTES {
            self.forget_older_half();
        }
    }

    /// Reports the first conflict. It takes `access` and gives it back, since a borrow would keep
    /// that out of registers in the caller.
    #[inline(never)]
    fn compare(&mut self, access: RemoteAccess, known: &[VectorClock; 2]) -> RemoteAccess {
        let knows = |series, number| known.iter().any(|known| known.covers(series, number));
        let test = |earlier: &RemoteAccess| {
            let is_ordered = is_in_program_order(earlier.series, access.series)
                || knows(earlier.series, earlier.number)
                // A signal does not conflict with its own payload.
                || (earlier.series, earlier.number) == (access.series, access.number);
            let bytes = (!is_ordered).then(|| earlier.region.overlap(&access.region))??;
            Some(Box::new((earlier.clone(), bytes)))
        };
        let allocation = self.allocations.get_mut(&access.allocation);
        let conflict = (allocation
            .map_or(&mut [][..], |it| &mut it.buckets)
            .iter_mut())
        .filter(|bucket| bucket.may_conflict_with(access.effect, access.series))
        .find_map(|bucket| bucket.find_near((access.region.span(), access.series), test));
        if let Some((earlier, bytes)) = conflict.map(|it| *it) {
            let started = knows(Series::started_by(earlier.series.origin()), earlier.number);
            let cause = explain(&earlier, &access, started);
            let what = format!("{} conflicts with {}", access.title(), earlier.title());
            self.report(&[&earlier, &access], what, bytes, cause);
        }
        access
    }

    #[cold]
    fn forget_older_half(&mut self) {
        let buckets = self.allocations.values().flat_map(|one| &one.buckets);
        let mut arrivals: Vec<u64> = buckets
            .flat_map(Bucket::entries)
            .map(|entry| entry.arrival)
            .collect();
        let half = arrivals.len() / 2;
        let median = *arrivals.select_nth_unstable(half).1;
        self.forgotten += half as u64 + 1;
        self.discard(|entry| entry.arrival <= median);
    }

    /// Drops the accesses that every rank knows to have taken effect.
    pub(super) fn retire(&mut self, common: &VectorClock) {
        self.discard(|entry| common.covers(entry.access.series, entry.access.number));
    }

    fn discard(&mut self, unwanted: impl Fn(&HistoryEntry) -> bool) {
        if self.bytes == 0 {
            return;
        }
        let mut keep = |entry: &HistoryEntry| {
            let goes = unwanted(entry);
            self.bytes -= if goes { weight(entry) } else { 0 };
            !goes
        };
        for allocation in self.allocations.values_mut() {
            allocation.buckets.retain_mut(|it| it.retain(&mut keep));
            allocation.has_last_accesses = false;
        }
        self.last_accesses.clear();
    }

    /// The origin of `access` changed its `buffer`, a range of addresses there, too early.
    pub(super) fn report_change(&mut self, access: &RemoteAccess, buffer: Range<usize>) {
        let what = format!(
            "rank {} changed the buffer of {}",
            access.series.origin(),
            access.title()
        );
        let cause = format!(
            "its buffer, at {:#x}..{:#x}, was changed or freed before a wait or a fence had handed \
             it back",
            buffer.start, buffer.end
        );
        self.report(&[access], what, access.region.span(), cause);
    }

    fn report(
        &mut self,
        accesses: &[&RemoteAccess],
        what: String,
        bytes: Range<usize>,
        cause: String,
    ) {
        let access = accesses[0];
        self.races += 1;
        // A race in a loop would otherwise crowd out the others.
        if self.reported.len() == MOST_REPORTS
            || !self.reported.insert((access.allocation, what.clone()))
        {
            return;
        }
        let place = match self.allocations.get(&access.allocation) {
            Some(AllocationHistory { name, address, .. }) => {
                format!(
                    "{name} on rank {}, at {:#x}",
                    access.series.target(),
                    address + bytes.start
                )
            }
            None => format!("a freed allocation on rank {}", access.series.target()),
        };
        let described = |it: &&RemoteAccess| (it.to_string(), it.series.origin(), it.site);
        self.reports.push(Report {
            heading: format!("farspan race: {what}, in bytes {bytes:?} of {place}"),
            accesses: accesses.iter().map(described).collect(),
            cause,
        });
    }
}

/// What would have ordered the two. `started`: the later one's rank knew of the earlier's start.
fn explain(earlier: &RemoteAccess, later: &RemoteAccess, started: bool) -> String {
    let (first, title) = (earlier.series, earlier.title());
    if first.shares_context_with(later.series) {
        format!("missing wait: {title} was still under way")
    } else if !started && first.origin() != later.series.origin() {
        "no barrier, collective, message, mutex, signal or atomic orders them".to_owned()
    } else if [Effect::GET, Effect::FETCH].contains(&earlier.effect) && !is_blocking(first.class())
    {
        format!("missing wait: {title} started first, but was not waited for in time")
    } else {
        format!("missing fence: {title} started first, but no fence or barrier had completed it")
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::super::ByteSet;
    use super::*;

    fn random_region(rng: &mut fastrand::Rng) -> ByteSet {
        match rng.usize(..8) {
            0..3 => ByteSet::contiguous(8 * rng.usize(..40), 8),
            3..6 => ByteSet::contiguous(rng.usize(..600), rng.usize(1..20)),
            6 => ByteSet::contiguous(rng.usize(..600), rng.usize(20..200)),
            _ => ByteSet::strided(rng.usize(..600), 4, [(rng.usize(2..6), 32)]),
        }
    }

    #[test]
    fn a_history_finds_the_races_that_a_list_of_all_accesses_does() {
        let mut outcomes = [0; 2];
        for seed in 0..300 {
            let (rng, weak_order) = (&mut fastrand::Rng::with_seed(seed), seed % 2 == 0);
            let mut history = AccessHistory::new(weak_order);
            // By number, a bit for each access that a chain of others orders before it.
            let mut earlier = [0_u128; 101];
            history.open(7, "the test's allocation".to_owned(), 0);
            // Some runs have one origin that seldom changes its series, or few words that repeat.
            let (origins, words) = (rng.u32(1..4), [0, 6][rng.usize(..2)]);
            let new_series = |rng: &mut fastrand::Rng| {
                Series::new(0, rng.u32(..origins), rng.u32(..2), rng.u32(..2))
            };
            let (mut series, mut all) = (new_series(rng), Vec::<RemoteAccess>::new());
            for number in 1..=100_u64 {
                series = if rng.u32(..12) < origins.pow(2) {
                    new_series(rng)
                } else {
                    series
                };
                let mut known = <[VectorClock; 2]>::default();
                for _ in 0..rng.u32(..8 * origins) {
                    known[rng.usize(..2)]
                        .raise(new_series(rng), number.saturating_sub(rng.u64(1..12)));
                }
                let covers =
                    |clock: &VectorClock, it: &RemoteAccess| clock.covers(it.series, it.number);
                if rng.usize(..30) == 0 {
                    history.retire(&known[0]);
                    all.retain(|it| !covers(&known[0], it));
                }
                let access = RemoteAccess {
                    series,
                    number,
                    effect: [Effect::PUT, Effect::GET, Effect::ATOMIC][rng.usize(..3)],
                    site: 0,
                    allocation: 7,
                    region: match words {
                        0 => random_region(rng),
                        _ => ByteSet::contiguous(8 * rng.usize(..words), 8),
                    },
                };
                let fields = |of: Series| (of.origin(), of.context());
                let (ordered, mut racing): (Vec<_>, Vec<_>) = all.iter().partition(|it| {
                    fields(it.series) == fields(series) && it.series.class() == 1
                        || known.iter().any(|clock| covers(clock, it))
                });
                racing.retain(|it| {
                    it.effect.conflicts_with(access.effect)
                        && it.region.overlap(&access.region).is_some()
                });
                let with_its_own =
                    |it: &&RemoteAccess| earlier[it.number as usize] | 1 << it.number;
                let chained = ordered.iter().map(with_its_own).fold(0, |all, it| all | it);
                earlier[number as usize] = chained;
                // These random clocks leave out what a real one knows through a chain.
                let is_sure = |it: &&RemoteAccess| weak_order || chained >> it.number & 1 == 0;
                let before = history.races;
                history.record(access.clone(), &known);
                let races = history.races > before;
                let is_right = match races {
                    true => !racing.is_empty(),
                    false => !racing.iter().any(is_sure),
                };
                assert!(is_right, "seed {seed}: {access}");
                outcomes[usize::from(races)] += 1;
                all.push(access);
            }
            history.close(7);
            assert_eq!(history.bytes, 0);
        }
        assert!(outcomes.iter().all(|&count| count > 3000), "{outcomes:?}");
    }

    #[test]
    fn a_full_history_forgets_its_oldest_accesses() {
        let (mut history, nothing) = (AccessHistory::default(), Default::default());
        history.open(7, "the test's allocation".to_owned(), 0);
        let mut enter = |number: u64, region| {
            let (series, effect) = (Series::zeroed(), Effect::PUT);
            let access = RemoteAccess {
                series,
                number,
                effect,
                site: 0,
                allocation: 7,
                region,
            };
            history.record(access, &nothing);
            assert!(history.bytes <= MOST_BYTES);
            (history.races, history.forgotten)
        };
        let byte = |number: u64| ByteSet::contiguous(number as usize, 1);
        let room = (MOST_BYTES / ENTRY_BYTES) as u64;
        (1..=room).for_each(|number| assert_eq!(enter(number, byte(number)), (0, 0)));
        let (_, forgotten) = enter(room + 1, byte(room + 1));
        assert_eq!(forgotten, room.div_ceil(2) + 1);
        assert_eq!(enter(room + 2, byte(forgotten)), (0, forgotten));
        assert_eq!(enter(room + 3, byte(forgotten + 1)), (1, forgotten));
        history.close(7);
        assert_eq!(history.bytes, 0);
    }
}
