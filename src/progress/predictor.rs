//! Guessing whether a thread that hands the engine back will take it over again in a moment.
//!
//! It keeps a score of what expecting that has saved or would have, in hand-overs of about 2 µs.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::boot::clock;

/// Requests that come in a gap this short wait about as long as a thread takes to wake.
const SHORT_GAP: Duration = Duration::from_micros(50);
/// After a longer one the alarm may wake the engine's thread for nothing.
const LONG_GAP_COST: i32 = 4;
/// If the alarm finds work, that has had to wait for it.
const DELAY_COST: i32 = 64;
/// The bounds let the guess follow a program from phase to phase.
const SCORES: RangeInclusive<i32> = -128..=256;

pub(super) struct ReturnPredictor {
    handed_back: Duration,
    score: i32,
}

impl ReturnPredictor {
    pub(super) fn new() -> Self {
        Self {
            handed_back: clock::now(),
            score: -LONG_GAP_COST,
        }
    }

    fn add(&mut self, gain: i32) {
        self.score = (self.score + gain).clamp(*SCORES.start(), *SCORES.end());
    }

    pub(super) fn note_take_over(&mut self) {
        let is_short = clock::now() < self.handed_back + SHORT_GAP;
        self.add(if is_short { 1 } else { -LONG_GAP_COST });
    }

    /// Returns whether the driver is expected back.
    pub(super) fn note_hand_back(&mut self, now: Duration) -> bool {
        self.handed_back = now;
        self.score > 0
    }

    pub(super) fn note_delayed_work(&mut self) {
        self.add(-DELAY_COST);
    }
}
