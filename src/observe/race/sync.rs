//! The clocks that ranks have released at the words of this rank's memory, and in the collectives
//! of the teams that it leads.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::clock::VectorClock;

/// The most entries in all words together. Past it, their clocks are merged into one.
const MOST_ENTRIES: usize = 1 << 18;
/// What a word with no entries costs, in entries.
const WORD_WEIGHT: usize = 8;
pub(crate) const LONGEST_WORD: usize = 8;

#[derive(Default)]
pub(super) struct SyncClocks {
    /// By the start and end of their bytes in the arena.
    words: BTreeMap<[usize; 2], VectorClock>,
    /// The size of `words`, in entries.
    weight: usize,
    /// The merged clocks of words that there was no room for. An acquire of any word gets it.
    merged: VectorClock,
    /// By team, its latest even and odd collective: no member gets further ahead than one.
    collectives: HashMap<u64, [(u64, VectorClock); 2]>,
    /// The clocks released at flags, which this rank may have read with a load that the checker
    /// does not see.
    pub(super) at_flags: Option<VectorClock>,
}

impl SyncClocks {
    pub(super) fn release_at(&mut self, word: [usize; 2], clock: &VectorClock) {
        let released = self.words.entry(word).or_insert_with(|| {
            self.weight += WORD_WEIGHT;
            VectorClock::default()
        });
        self.weight -= released.len();
        released.join(clock);
        self.weight += released.len();
        if self.weight > MOST_ENTRIES {
            (std::mem::take(&mut self.words).values())
                .for_each(|released| self.merged.join(released));
            self.weight = 0;
        }
    }

    pub(super) fn acquire_at(&self, bytes: Range<usize>) -> VectorClock {
        let mut found = self.merged.clone();
        (self
            .words
            .range([bytes.start.saturating_sub(LONGEST_WORD), 0]..[bytes.end, 0]))
        .filter(|([_, end], _)| *end > bytes.start)
        .for_each(|(_, released)| found.join(released));
        found
    }

    /// The clock that the members release in a team's collective `number`.
    pub(super) fn collective(&mut self, team: u64, number: u64) -> &mut VectorClock {
        let latest = &mut self.collectives.entry(team).or_default()[number as usize % 2];
        if latest.0 != number {
            *latest = (number, VectorClock::default());
        }
        &mut latest.1
    }

    pub(super) fn forget_team(&mut self, team: u64) {
        self.collectives.remove(&team);
    }

    /// Drops the clocks that `common`, which every rank has acquired, includes.
    pub(super) fn retire(&mut self, common: &VectorClock) {
        self.words.retain(|_, released| !common.includes(released));
        self.weight = self
            .words
            .values()
            .map(|released| WORD_WEIGHT + released.len())
            .sum();
    }
}
