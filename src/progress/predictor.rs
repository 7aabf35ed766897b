//! Guessing whether a thread that hands the engine back will take it over again in a moment.
//!
//! It keeps a score of what expecting that has saved or would have, in hand-overs of about 2 µs.
//! Threads that race may lose an update, which can only make a guess worse.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::Relaxed};

use crate::boot::clock::{self, MICROSECOND};

/// Requests that come in a gap this short wait about as long as a thread takes to wake.
const SHORT_GAP: u64 = 50 * MICROSECOND;
/// After a longer one the alarm may wake the engine's thread for nothing.
const LONG_GAP_COST: i32 = 4;
/// If the alarm finds work, that has had to wait for it.
const DELAY_COST: i32 = 64;
/// The bounds let the guess follow a program from phase to phase.
const SCORES: RangeInclusive<i32> = -128..=256;

#[derive(Default)]
pub(super) struct ReturnPredictor {
    handed_back: AtomicU64,
    score: AtomicI32,
}

impl ReturnPredictor {
    fn add(&self, gain: i32) {
        let score = self.score.load(Relaxed) + gain;
        (self.score).store(score.clamp(*SCORES.start(), *SCORES.end()), Relaxed);
    }

    pub(super) fn note_take_over(&self) {
        let is_short = clock::now() < self.handed_back.load(Relaxed) + SHORT_GAP;
        self.add(if is_short { 1 } else { -LONG_GAP_COST });
    }

    /// Returns whether the driver is expected back.
    pub(super) fn note_hand_back(&self, now: u64) -> bool {
        self.handed_back.store(now, Relaxed);
        self.score.load(Relaxed) > 0
    }

    pub(super) fn note_delayed_work(&self) {
        self.add(-DELAY_COST);
    }
}
