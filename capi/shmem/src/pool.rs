//! The free space of the pools that small objects share.
//!
//! It deals in positions, not addresses, so that every PE makes the same choices.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

#[derive(Default)]
pub struct FreeSpace {
    /// Start to end.
    by_start: BTreeMap<usize, usize>,
    /// Length and start.
    by_length: BTreeSet<(usize, usize)>,
}

impl FreeSpace {
    /// Takes `bytes` from the shortest gap that is sure to hold them at `alignment`, given that
    /// every gap is aligned to `granule`.
    pub fn take(&mut self, bytes: usize, alignment: usize, granule: usize) -> Option<usize> {
        let &(length, gap) = self
            .by_length
            .range((bytes + alignment - granule, 0)..)
            .next()?;
        self.remove(gap..gap + length);
        let start = gap.next_multiple_of(alignment);
        self.insert(gap..start);
        self.insert(start + bytes..gap + length);
        Some(start)
    }

    /// Frees `range`, and returns the gap that it is now part of.
    pub fn give(&mut self, mut range: Range<usize>) -> Range<usize> {
        if let Some((&start, &end)) = self.by_start.range(..range.start).next_back()
            && end == range.start
        {
            self.remove(start..end);
            range.start = start;
        }
        if let Some(&end) = self.by_start.get(&range.end) {
            self.remove(range.end..end);
            range.end = end;
        }
        self.insert(range.clone());
        range
    }

    /// Forgets a whole gap.
    pub fn remove(&mut self, gap: Range<usize>) {
        self.by_start.remove(&gap.start);
        self.by_length.remove(&(gap.len(), gap.start));
    }

    /// How many gaps are exactly `bytes` long.
    pub fn count(&self, bytes: usize) -> usize {
        self.by_length.range((bytes, 0)..(bytes + 1, 0)).count()
    }

    fn insert(&mut self, gap: Range<usize>) {
        if !gap.is_empty() {
            self.by_start.insert(gap.start, gap.end);
            self.by_length.insert((gap.len(), gap.start));
        }
    }
}
