//! A best-fit free list, for a rank's pages and for the small objects of a symmetric heap.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Free ranges, or gaps, merged where they touch. Equal calls give equal answers on every rank.
#[derive(Default)]
pub struct FreeList {
    /// Start to end.
    by_start: BTreeMap<usize, usize>,
    /// Length and start.
    by_length: BTreeSet<(usize, usize)>,
}

impl FreeList {
    /// Takes `bytes` at a multiple of `alignment` from a gap that is as short as possible.
    pub fn take(&mut self, bytes: usize, alignment: usize) -> Option<usize> {
        let fits = |&&(length, gap): &&(usize, usize)| {
            gap.next_multiple_of(alignment) - gap <= length - bytes
        };
        // Searching all the gaps that are a little too short would make aligned requests slow.
        let shortest = self.by_length.range((bytes, 0)..).next().filter(fits);
        let ample = || self.by_length.range((bytes + alignment, 0)..).next();
        let &(length, gap) = shortest.or_else(ample)?;
        let start = gap.next_multiple_of(alignment);
        self.cut(gap..gap + length, start..start + bytes);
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

    /// Takes `part` out of `gap`, which [`give`](Self::give) has just returned.
    pub fn cut(&mut self, gap: Range<usize>, part: Range<usize>) {
        self.remove(gap.clone());
        self.insert(gap.start..part.start);
        self.insert(part.end..gap.end);
    }

    fn remove(&mut self, gap: Range<usize>) {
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
