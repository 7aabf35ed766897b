//! Where knowledge changes hands: at the words of a rank's memory, and in its teams' collectives.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::knowledge::Knowledge;

/// The most entries in all words together. Past it, the words are no longer told apart.
const MOST_ENTRIES: usize = 1 << 18;
/// What a word with no entries costs, in entries.
const WORD_WEIGHT: usize = 8;
pub(crate) const LONGEST_WORD: usize = 8;

#[derive(Default)]
pub(super) struct Exchange {
    /// By the start and end of their bytes in the arena.
    words: BTreeMap<[usize; 2], Knowledge>,
    weight: usize,
    /// What was left at words that have been crowded out. Every word yields it.
    blurred: Knowledge,
    /// By team, its latest even and odd collective: no member gets further ahead than one.
    meetings: HashMap<u64, [(u64, Knowledge); 2]>,
    /// What this rank may have learned by reading its own memory, unobserved.
    pub(super) overheard: Option<Knowledge>,
}

impl Exchange {
    pub(super) fn leave_at(&mut self, word: [usize; 2], knowledge: &Knowledge) {
        let left = self.words.entry(word).or_insert_with(|| {
            self.weight += WORD_WEIGHT;
            Knowledge::default()
        });
        self.weight -= left.len();
        left.join(knowledge);
        self.weight += left.len();
        if self.weight > MOST_ENTRIES {
            (std::mem::take(&mut self.words).values()).for_each(|left| self.blurred.join(left));
            self.weight = 0;
        }
    }

    pub(super) fn collect_at(&self, bytes: Range<usize>) -> Knowledge {
        let mut found = self.blurred.clone();
        (self
            .words
            .range([bytes.start.saturating_sub(LONGEST_WORD), 0]..[bytes.end, 0]))
        .filter(|([_, end], _)| *end > bytes.start)
        .for_each(|(_, left)| found.join(left));
        found
    }

    /// What the members bring to a team's collective `number`.
    pub(super) fn meeting(&mut self, team: u64, number: u64) -> &mut Knowledge {
        let latest = &mut self.meetings.entry(team).or_default()[number as usize % 2];
        if latest.0 != number {
            *latest = (number, Knowledge::default());
        }
        &mut latest.1
    }

    pub(super) fn disband(&mut self, team: u64) {
        self.meetings.remove(&team);
    }

    /// Drops what every rank knows.
    pub(super) fn retire(&mut self, common: &Knowledge) {
        self.words.retain(|_, left| !common.includes(left));
        self.weight = self
            .words
            .values()
            .map(|left| WORD_WEIGHT + left.len())
            .sum();
    }
}
