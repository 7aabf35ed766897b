//! Guessing whether a thread that hands the engine back will take it over again in a moment.

use std::ops::Range;
use std::time::{Duration, Instant};

/// A driver is expected back once it has mostly returned within `SHORT_GAP`, about this often.
const RETURNS: u32 = 8;
const SHORT_GAP: Duration = Duration::from_micros(50);
/// After work has had to wait for a driver, none is expected back for a time. That time doubles
/// while this keeps happening, until a two-hundredth is lost at most.
const CAUTION_TIME: Range<Duration> = Duration::from_millis(2)..Duration::from_millis(100);

pub(super) struct ReturnPredictor {
    handed_back: Instant,
    short_gaps: u32,
    cautious_until: Instant,
    caution: Duration,
}

impl ReturnPredictor {
    pub(super) fn new() -> Self {
        Self {
            handed_back: Instant::now(),
            short_gaps: 0,
            cautious_until: Instant::now(),
            caution: CAUTION_TIME.start,
        }
    }

    pub(super) fn note_take_over(&mut self) {
        self.short_gaps = match self.handed_back.elapsed() < SHORT_GAP {
            true => (self.short_gaps + 1).min(2 * RETURNS),
            false => self.short_gaps.saturating_sub(RETURNS / 2),
        };
    }

    /// Returns whether the driver is expected back.
    pub(super) fn note_hand_back(&mut self) -> bool {
        self.handed_back = Instant::now();
        self.short_gaps >= RETURNS && self.handed_back > self.cautious_until
    }

    pub(super) fn note_delayed_work(&mut self) {
        let is_repeated = self.cautious_until.elapsed() < 2 * self.caution;
        self.caution = if is_repeated {
            CAUTION_TIME.end.min(2 * self.caution)
        } else {
            CAUTION_TIME.start
        };
        self.cautious_until = Instant::now() + self.caution;
    }
}
