//! Combining the fetch-adds that a node's ranks make on one word of another node.
//!
//! A rank publishes its fetch-add in its record. While `IN_FLIGHT` others are sending theirs for
//! the same word, it waits. The next rank that sends claims all that wait, adds their operands to
//! its own, and hands each its share of the result. Nobody holds a lock, and nobody waits unless
//! fetch-adds queue up.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use super::doorbell::Doorbell;
use super::primitives::{AtomicU32, AtomicU64, fence};

const BUCKETS: usize = 16;

// The low bits of a record's state. The others count its fetch-adds, so that a claim cannot succeed
// on a later one than it has looked at.
const IDLE: u64 = 0;
const PREPARING: u64 = 1;
const WAITING: u64 = 2;
const SENDING: u64 = 3;
const CLAIMED: u64 = 4;
const ANSWERED: u64 = 5;
const FAILED: u64 = 6;
const STAGE: u64 = 7;

/// Names a word of the job, and its width.
pub(crate) type WordId = [u64; 3];

/// One for each rank. Zeroed memory is a valid record.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Record {
    /// The fetch-adds under way on the words that hash here, whichever ranks make them. While there
    /// are few, nobody has to read the other records.
    users: [AtomicU32; BUCKETS],
    state: AtomicU64,
    word: [AtomicU64; 3],
    /// The operand, and then the answer.
    value: AtomicU64,
}

impl Record {
    /// Its state, if that is at `stage` for `word`.
    fn find(&self, stage: u64, word: &WordId) -> Option<u64> {
        let is_same = || std::iter::zip(&self.word, word).all(|(a, &b)| a.load(Relaxed) == b);
        Some(self.state.load(Acquire)).filter(|state| state & STAGE == stage && is_same())
    }

    fn change(&self, from: u64, stage: u64) -> bool {
        (self
            .state
            .compare_exchange(from, from & !STAGE | stage, AcqRel, Acquire))
        .is_ok()
    }
}

/// What one rank sees of its node.
pub(crate) trait CombiningRank {
    type Error;
    const IN_FLIGHT: usize;

    /// This rank's place, and the number of ranks.
    fn place(&self) -> (usize, usize);

    fn record(&self, rank: usize) -> (&Record, &Doorbell);

    /// Waits on this rank's doorbell until `ready`. Its argument says that the wait has been long,
    /// so that the senders may have been stopped.
    fn wait(&self, ready: impl FnMut(bool) -> bool);

    /// Adds `operand` to the word, and returns its previous value.
    fn send(&self, operand: u64) -> Result<u64, Self::Error>;

    /// The error for a fetch-add that failed in another rank's request.
    fn failure(&self) -> Self::Error;

    /// As `send`, in a request of this rank's or of a neighbour's.
    fn fetch_add(&self, word: WordId, operand: u64) -> Result<u64, Self::Error> {
        let (rank, ranks) = self.place();
        let own = self.record(rank).0;
        let idle = own.state.load(Relaxed) & !STAGE | IDLE;
        let count = idle.wrapping_add(STAGE + 1);
        if (own
            .state
            .compare_exchange(idle, count | PREPARING, Acquire, Relaxed))
        .is_err()
        {
            // Another thread of this rank has the record.
            return self.send(operand);
        }
        std::iter::zip(&own.word, word).for_each(|(part, value)| part.store(value, Relaxed));
        own.value.store(operand, Relaxed);

        let mix = |hash: u64, part: u64| (hash ^ part).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let hash = (word.into_iter().fold(0, mix) >> 32) as usize;
        let users = &self.record(hash / BUCKETS % ranks).0.users[hash % BUCKETS];
        let all = || (0..ranks).map(|rank| self.record(rank));
        let is_contended = users.fetch_add(1, AcqRel) as usize >= Self::IN_FLIGHT;
        let mut sends = !is_contended;
        (own.state).store(count | if sends { SENDING } else { WAITING }, Release);
        if is_contended {
            // With the fence below, this rank sees that a sender has finished, or that sees it wait.
            fence(SeqCst);
            let senders = || all().filter_map(|it| it.0.find(SENDING, &word)).count();
            self.wait(|is_overdue| {
                let stage = own.state.load(Acquire) & STAGE;
                sends = stage == WAITING
                    && (is_overdue || senders() < Self::IN_FLIGHT)
                    && own.change(count | WAITING, SENDING);
                sends || stage >= ANSWERED
            });
        }

        let outcome = if sends {
            let mut sum = operand;
            let mut claimed = Vec::new();
            for (record, doorbell) in all().take_while(|_| is_contended) {
                if let Some(state) = record.find(WAITING, &word)
                    && record.change(state, CLAIMED)
                {
                    claimed.push((record, doorbell, state & !STAGE, sum));
                    sum = sum.wrapping_add(record.value.load(Relaxed));
                }
            }
            let outcome = self.send(sum);
            for (record, doorbell, count, before) in claimed {
                let stage = outcome.as_ref().map_or(FAILED, |previous| {
                    record.value.store(previous.wrapping_add(before), Relaxed);
                    ANSWERED
                });
                record.state.store(count | stage, Release);
                doorbell.ring();
            }
            outcome
        } else if own.state.load(Relaxed) & STAGE == ANSWERED {
            Ok(own.value.load(Relaxed))
        } else {
            Err(self.failure())
        };

        own.state.store(count | IDLE, Release);
        if users.fetch_sub(1, AcqRel) > 1 && sends {
            fence(SeqCst);
            // The rank that is woken sends for all that wait, or finds a sender that will wake one.
            let first = all().find(|it| it.0.find(WAITING, &word).is_some());
            first.inspect(|(_, doorbell)| doorbell.ring());
        }
        outcome
    }
}
