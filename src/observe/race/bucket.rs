//! The accesses of one effect and about one length to one allocation, indexed by where they start.
//!
//! The allocation is cut into cells that are as long as the longest of them. So an access of about
//! that length or less finds all that it may overlap with a hash look-up or two. The indexes are
//! brought up to date by the search that needs them, since many buckets are never searched.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry::{Occupied, Vacant};
use std::ops::Range;

use super::access::{Effect, RemoteAccess, is_in_program_order};
use super::clock::Series;
use super::hash::{WordMap, mix};

/// A search through more cells than this visits only those that are in use.
const FEW_CELLS: u64 = 4;

pub(super) struct HistoryEntry {
    pub(super) access: RemoteAccess,
    pub(super) arrival: u64,
}

impl HistoryEntry {
    /// A hash of its series and region. It has 64 bits, so a bucket takes equal ones for a repeat.
    #[inline(always)]
    fn identity(&self) -> u64 {
        let RemoteAccess { series, region, .. } = &self.access;
        // After one round, the high bits of two series could cancel out against those of two starts.
        region.mixed_into(mix(mix(0, bytemuck::cast(*series)), 0))
    }
}

struct Cell {
    /// The index of its last entry.
    last: u32,
    /// Whether all its entries are of `series`. In a program without races that is usual, and a
    /// search by the same context then need not fetch them.
    is_uniform: bool,
    series: Series,
}

/// An effect, and the logarithm of a cell's length.
pub(super) type BucketKey = (Effect, u32);

pub(super) struct Bucket {
    pub(super) key: BucketKey,
    entries: Vec<HistoryEntry>,
    /// The series of all entries, if they have the same.
    only_series: Option<Series>,
    by_identity: WordMap<u32>,
    by_cell: WordMap<Cell>,
    /// For each entry that `by_cell` knows of, the previous one in its cell.
    previous: Vec<Option<u32>>,
    /// The most bytes by which one of those reaches beyond its cell. Aligned words have none.
    overhang: usize,
    /// The cells of the first `sorted` entries.
    sorted_cells: BTreeSet<u64>,
    sorted: usize,
}

impl Bucket {
    #[inline]
    pub(super) fn key_of(access: &RemoteAccess) -> BucketKey {
        let longest = access.region.span().len().next_power_of_two();
        (access.effect, longest.trailing_zeros())
    }

    pub(super) fn new(key: BucketKey) -> Self {
        let (entries, by_identity, by_cell, previous, sorted_cells) = Default::default();
        Self {
            key,
            entries,
            only_series: None,
            by_identity,
            by_cell,
            previous,
            overhang: 0,
            sorted_cells,
            sorted: 0,
        }
    }

    pub(super) fn entries(&self) -> &[HistoryEntry] {
        &self.entries
    }

    /// Returns whether it is new. A repeated access replaces the earlier one: a clock that does not
    /// cover the earlier one does not cover the repeat either.
    #[inline(always)]
    pub(super) fn insert(&mut self, entry: HistoryEntry) -> bool {
        let RemoteAccess {
            series,
            number,
            site,
            ..
        } = entry.access;
        match self.by_identity.entry(entry.identity()) {
            Occupied(index) => {
                let old = &mut self.entries[*index.get() as usize];
                (old.access.number, old.access.site, old.arrival) = (number, site, entry.arrival);
                false
            }
            Vacant(place) => {
                place.insert(self.entries.len() as u32);
                let is_only = self.entries.is_empty() || self.only_series == Some(series);
                self.only_series = is_only.then_some(series);
                self.entries.push(entry);
                true
            }
        }
    }

    /// Whether any entry may conflict with such an access, wherever that is.
    #[inline]
    pub(super) fn may_conflict_with(&self, effect: Effect, series: Series) -> bool {
        !(self.only_series).is_some_and(|only| is_in_program_order(only, series))
            && self.key.0.conflicts_with(effect)
            && !self.entries.is_empty()
    }

    /// The first answer of `test`, which gets at least the accesses whose spans overlap `span`,
    /// unless they are in program order with `series`.
    pub(super) fn find_near<T>(
        &mut self,
        (span, series): (Range<usize>, Series),
        test: impl Fn(&RemoteAccess) -> Option<T>,
    ) -> Option<T> {
        let shift = self.key.1;
        let cell_of = |byte: usize| (byte >> shift) as u64;
        for index in self.previous.len()..self.entries.len() {
            let RemoteAccess {
                series, ref region, ..
            } = self.entries[index].access;
            let (Range { start, end }, last) = (region.span(), index as u32);
            let cell_end = ((start >> shift) + 1) << shift;
            self.overhang = self.overhang.max(end.saturating_sub(cell_end));
            let new = Cell {
                last,
                is_uniform: true,
                series,
            };
            let cell = self.by_cell.entry(cell_of(start)).or_insert(new);
            cell.is_uniform &= cell.series == series;
            self.previous
                .push(Some(std::mem::replace(&mut cell.last, last)).filter(|&it| it != last));
        }
        let mut cells =
            cell_of(span.start.saturating_sub(self.overhang))..cell_of(span.end - 1) + 1;
        let search = |cell| {
            let cell = self.by_cell.get(&cell)?;
            let is_ordered = cell.is_uniform && is_in_program_order(cell.series, series);
            let last = (!is_ordered).then_some(cell.last);
            std::iter::successors(last, |&index| self.previous[index as usize])
                .find_map(|index| test(&self.entries[index as usize].access))
        };
        if cells.end - cells.start <= FEW_CELLS {
            return cells.find_map(search);
        }
        let unsorted = &self.entries[std::mem::replace(&mut self.sorted, self.entries.len())..];
        let starts = unsorted.iter().map(|it| it.access.region.span().start);
        self.sorted_cells.extend(starts.map(cell_of));
        self.sorted_cells.range(cells).copied().find_map(search)
    }

    /// Calls `keep` once for each entry, and returns whether there was any. It keeps room for as
    /// many, since the next phase of a program is mostly like the last.
    pub(super) fn retain(&mut self, keep: impl FnMut(&HistoryEntry) -> bool) -> bool {
        let before = self.entries.len();
        self.entries.retain(keep);
        if self.entries.len() < before {
            let old = std::mem::replace(self, Self::new(self.key));
            (self.entries, self.by_identity, self.by_cell) =
                (old.entries, old.by_identity, old.by_cell);
            self.by_cell.clear();
            self.by_identity.clear();
            for entry in Vec::from_iter(self.entries.drain(..)) {
                self.insert(entry);
            }
        }
        self.by_cell.shrink_to(2 * before);
        self.by_identity.shrink_to(2 * before);
        self.entries.shrink_to(2 * before);
        before > 0
    }
}

#[cfg(test)]
mod tests {
    use super::super::ByteSet;
    use super::*;

    #[test]
    fn accesses_of_distant_ranks_are_not_taken_for_repeats() {
        let entry = |origin, start| HistoryEntry {
            access: RemoteAccess {
                series: Series::new(0, origin, 0, 1),
                number: 1,
                effect: Effect::PUT,
                site: 0,
                allocation: 7,
                region: ByteSet::contiguous(start, 1),
            },
            arrival: 0,
        };
        let hash = |origin| mix(0, bytemuck::cast(entry(origin, 0).access.series));
        let start = (hash(0) ^ hash(2048)) as usize;
        assert!(start < 1 << 29);
        assert_ne!(entry(0, 0).identity(), entry(2048, start).identity());
    }
}
