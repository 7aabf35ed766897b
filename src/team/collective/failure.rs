//! How every member learns that a collective cannot complete, and why.
//!
//! The rank that finds the fault leaves a report in its workspace, and writes its own rank into a
//! word at the members 1, 2, 4 and so on after it. Every wait of a collective also watches that
//! word. A member that sees it set gets the report, passes the word on in the same way, and fails.
//! The members' counts of steps and messages then differ, so all later collectives fail too.

use super::{CACHE_LINE, Call, INBOX_BYTES, PAGE};
use crate::team::TeamState;
use crate::{Atomic, Error, Result};

/// The words take the last cache line of the page of the posts, which no payload reaches.
const WORDS_OFFSET: usize = INBOX_BYTES + PAGE - CACHE_LINE;
/// The report shares the page of the inbox's counter. It is text, padded with zeros.
const REPORT: std::ops::Range<usize> = CACHE_LINE..PAGE;

/// Each fault has a word of its own. Its low half is the rank that found the fault, plus one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::team) enum Misuse {
    /// Members were in different calls. No member can complete that phase, whose number is the
    /// word's high half, but a slow one must still complete the phase before it.
    DifferentCalls,
    /// A member has given a call up: it was interrupted, or another of its threads was in one too.
    /// Some members may complete theirs.
    Abandoned,
}

impl TeamState {
    /// By [`Misuse`].
    #[inline(always)]
    fn words(&self) -> [u64; 2] {
        let words = self.workspace.own_bytes().at(WORDS_OFFSET, 16);
        [words.load(0), words.load(8)]
    }

    /// What another member has found, if it stops the phase numbered `sequence`.
    #[inline(always)]
    pub(super) fn reported(&self, sequence: u32) -> Option<Misuse> {
        match self.words() {
            [0, 0] => None,
            [word, _] if word != 0 && word >> 32 == sequence.into() => Some(Misuse::DifferentCalls),
            [_, abandoned] => (abandoned != 0).then_some(Misuse::Abandoned),
        }
    }

    /// Fails if this rank has found or heard of a fault before.
    #[inline]
    pub(super) fn check_intact(&self) -> Result<()> {
        (self.failure.get()).map_or(Ok(()), |(_, report)| Err(Error::Mismatch(report.clone())))
    }

    /// Tells all members of a fault that this rank has found in the phase numbered `sequence`.
    #[cold]
    pub(super) fn report(&self, misuse: Misuse, sequence: u32, report: String) -> Error {
        let rank = self.workspace.allocation.context.rank();
        self.fail(
            misuse,
            u64::from(sequence) << 32 | (rank as u64 + 1),
            || {
                let room = self.workspace.own_bytes().slice(REPORT);
                room.slice(..report.len()).copy_from(report.as_bytes());
                report
            },
        )
    }

    /// Passes on what was [`reported`](Self::reported) while this rank was in `call`.
    #[cold]
    pub(super) fn relay(&self, misuse: Misuse, call: Call) -> Error {
        let context = &self.workspace.allocation.context;
        let word = self.words()[misuse as usize];
        self.fail(misuse, word, || {
            let mut text = vec![0; REPORT.len()];
            let report = self.workspace.at(word as u32 as usize - 1, REPORT);
            let report = match report.and_then(|report| context.get(report, &mut text)) {
                Ok(()) => String::from_utf8_lossy(&text).replace('\0', ""),
                Err(error) => {
                    format!("another rank found it, but cannot be asked for the calls ({error})")
                }
            };
            let rank = context.group.members[context.rank()].world_rank;
            let mine = format!("rank {rank} called {call}");
            match report.contains(&mine) {
                true => report,
                false => format!("{report}; {mine}"),
            }
        })
    }

    /// Only a rank's first fault counts, so that its report never changes once others may read it.
    fn fail(&self, misuse: Misuse, word: u64, report: impl FnOnce() -> String) -> Error {
        let (_, report) = self.failure.get_or_init(|| {
            let (context, report) = (&self.workspace.allocation.context, report());
            // At distance 0, another thread of this rank's may be waiting.
            let powers = std::iter::successors(Some(1), |distance| Some(2 * distance));
            for distance in powers
                .take_while(|&distance| distance < context.size())
                .chain([0])
            {
                let rank = (context.rank() + distance) % context.size();
                let there = (self.workspace.cast()).at(rank, WORDS_OFFSET / 8 + misuse as usize);
                // If this fails, so has the connection, which ends that member's wait too.
                let _ = there.and_then(|there| context.atomic(there, Atomic::Set(word)));
            }
            (misuse, report)
        });
        Error::Mismatch(report.clone())
    }
}
