//! A target's record of the accesses to its memory, which it compares as they come in.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

use super::access::{Access, Effect, is_blocking};
use super::knowledge::{Knowledge, Lane};
use crate::boot::say;

/// The memory for accesses. Past it, the older half is forgotten.
const MOST_BYTES: usize = 32 << 20;
/// What an entry takes in its tree, with the allocator's share.
const ENTRY_BYTES: usize = 320;
/// The reports that one rank prints.
const MOST_REPORTS: usize = 50;

struct Entry {
    access: Access,
    arrival: u64,
}

impl Entry {
    fn weight(&self) -> usize {
        ENTRY_BYTES + self.access.region.weight()
    }
}

/// Accesses of one effect and about one span, by first byte and then a hash of lane and region.
/// A repeated access replaces the earlier: whoever does not know that one does not know it either.
type Shelf = BTreeMap<(usize, u64), Entry>;

#[derive(Default)]
struct Allocation {
    name: String,
    /// Where its owner sees it.
    address: usize,
    /// By effect, and by a power of two that no span on the shelf exceeds.
    shelves: BTreeMap<(Effect, usize), Shelf>,
}

#[derive(Default)]
pub(super) struct Ledger {
    allocations: HashMap<u64, Allocation>,
    bytes: usize,
    arrivals: u64,
    reported: HashSet<(u64, String)>,
    pub(super) races: u64,
    /// Accesses that were forgotten while they could still have been part of a race.
    pub(super) forgotten: u64,
}

impl Ledger {
    pub(super) fn open(&mut self, allocation: u64, name: String, address: usize) {
        let shelves = BTreeMap::new();
        self.allocations.insert(
            allocation,
            Allocation {
                name,
                address,
                shelves,
            },
        );
    }

    pub(super) fn close(&mut self, allocation: u64) {
        let shelves = self
            .allocations
            .remove(&allocation)
            .unwrap_or_default()
            .shelves;
        let entries = shelves.values().flat_map(Shelf::values);
        self.bytes -= entries.map(Entry::weight).sum::<usize>();
    }

    /// Compares `access` with the earlier ones that its origin did not know to be over.
    pub(super) fn enter(&mut self, access: Access, known: [&Knowledge; 2]) {
        let knows = |lane, number| known.iter().any(|known| known.covers(lane, number));
        let Some(allocation) = self.allocations.get(&access.allocation) else {
            return;
        };
        let span = access.region.span();
        let rival = (allocation.shelves.iter())
            .filter(|((effect, _), _)| effect.conflicts_with(access.effect))
            .flat_map(|(&(_, longest), shelf)| {
                shelf.range(((span.start + 1).saturating_sub(longest), 0)..(span.end, 0))
            })
            .map(|(_, entry)| &entry.access)
            .filter(|earlier| !knows(earlier.lane, earlier.number))
            // A signal is no rival of its own payload.
            .filter(|earlier| (earlier.lane, earlier.number) != (access.lane, access.number))
            .find_map(|earlier| Some((earlier, earlier.region.overlap(&access.region)?)));
        if let Some((earlier, bytes)) = rival {
            let started = knows(Lane::started_by(earlier.lane.origin), earlier.number);
            let cause = explain(earlier, &access, started);
            let what = format!("{} conflicts with {}", access.title(), earlier.title());
            let details = format!("{earlier}\n    {access}\n    {cause}");
            self.report(&access, what, bytes, &details);
        }
        self.keep(access);
    }

    fn keep(&mut self, access: Access) {
        let Some(allocation) = self.allocations.get_mut(&access.allocation) else {
            return;
        };
        let span = access.region.span();
        let shelf = (access.effect, span.len().next_power_of_two());
        let hash =
            BuildHasherDefault::<DefaultHasher>::new().hash_one((access.lane, &access.region));
        self.arrivals += 1;
        let entry = Entry {
            access,
            arrival: self.arrivals,
        };
        self.bytes += entry.weight();
        let replaced = allocation
            .shelves
            .entry(shelf)
            .or_default()
            .insert((span.start, hash), entry);
        self.bytes -= replaced.as_ref().map_or(0, Entry::weight);
        while self.bytes > MOST_BYTES {
            let shelves = self
                .allocations
                .values()
                .flat_map(|one| one.shelves.values());
            let mut arrivals: Vec<u64> = shelves
                .flat_map(Shelf::values)
                .map(|entry| entry.arrival)
                .collect();
            let half = arrivals.len() / 2;
            let median = *arrivals.select_nth_unstable(half).1;
            self.forgotten += half as u64 + 1;
            self.discard(|entry| entry.arrival <= median);
        }
    }

    /// Drops the accesses that every rank knows to be over.
    pub(super) fn retire(&mut self, common: &Knowledge) {
        self.discard(|entry| common.covers(entry.access.lane, entry.access.number));
    }

    fn discard(&mut self, unwanted: impl Fn(&Entry) -> bool) {
        if self.bytes == 0 {
            return;
        }
        for allocation in self.allocations.values_mut() {
            allocation.shelves.retain(|_, shelf| {
                let gone = shelf.extract_if(.., |_, entry| unwanted(entry));
                self.bytes -= gone.map(|(_, entry)| entry.weight()).sum::<usize>();
                !shelf.is_empty()
            });
        }
    }

    /// The origin of `access` changed its `buffer`, a range of addresses there, too early.
    pub(super) fn report_change(&mut self, access: &Access, buffer: Range<usize>) {
        let what = format!(
            "rank {} changed the buffer of {}",
            access.lane.origin,
            access.title()
        );
        let details = format!(
            "{access}\n    its buffer, at {:#x}..{:#x}, was changed or freed before a wait or a \
             fence had handed it back",
            buffer.start, buffer.end
        );
        self.report(access, what, access.region.span(), &details);
    }

    fn report(&mut self, access: &Access, what: String, bytes: Range<usize>, details: &str) {
        self.races += 1;
        // A race in a loop would otherwise crowd out the others.
        if self.reported.len() == MOST_REPORTS
            || !self.reported.insert((access.allocation, what.clone()))
        {
            return;
        }
        let place = match self.allocations.get(&access.allocation) {
            Some(Allocation { name, address, .. }) => {
                format!(
                    "{name} on rank {}, at {:#x}",
                    access.lane.target,
                    address + bytes.start
                )
            }
            None => format!("a freed allocation on rank {}", access.lane.target),
        };
        say(&format!(
            "farspan race: {what}, in bytes {bytes:?} of {place}\n    {details}"
        ));
    }
}

/// What would have ordered the two. `started`: the later one's rank knew of the earlier's start.
fn explain(earlier: &Access, later: &Access, started: bool) -> String {
    let (first, title) = (earlier.lane, earlier.title());
    if (first.origin, first.context) == (later.lane.origin, later.lane.context) {
        format!("missing wait: {title} was still under way")
    } else if !started && first.origin != later.lane.origin {
        "no barrier, collective, mutex, signal or atomic of farspan's orders them".to_owned()
    } else if [Effect::GET, Effect::FETCH].contains(&earlier.effect) && !is_blocking(first.class) {
        format!("missing wait: {title} started first, but was not waited for in time")
    } else {
        format!("missing fence: {title} started first, but no fence or barrier had completed it")
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::super::Region;
    use super::*;

    #[test]
    fn a_full_ledger_forgets_its_oldest_accesses() {
        let (mut ledger, nothing) = (Ledger::default(), Knowledge::default());
        ledger.open(7, "the test's allocation".to_owned(), 0);
        let mut enter = |number: u64, region| {
            let (lane, effect) = (Lane::zeroed(), Effect::PUT);
            let access = Access {
                lane,
                number,
                effect,
                allocation: 7,
                region,
            };
            ledger.enter(access, [&nothing; 2]);
            assert!(ledger.bytes <= MOST_BYTES);
            (ledger.races, ledger.forgotten)
        };
        let byte = |number: u64| Region::strided(number as usize, 1, []);
        let room = (MOST_BYTES / ENTRY_BYTES) as u64;
        (1..=room).for_each(|number| assert_eq!(enter(number, byte(number)), (0, 0)));
        let (_, forgotten) = enter(room + 1, byte(room + 1));
        assert_eq!(forgotten, room.div_ceil(2) + 1);
        assert_eq!(enter(room + 2, byte(forgotten)), (0, forgotten));
        assert_eq!(enter(room + 3, byte(forgotten + 1)), (1, forgotten));
        ledger.close(7);
        assert_eq!(ledger.bytes, 0);
    }
}
