//! Handing the engine over between its own thread and waiting threads, without losing a wake-up.

use super::primitives::{Mutex, lock};

/// The longest time for which events wait for a driver that does not return, in nanoseconds.
pub(super) const ALARM_TIME: u64 = 300_000;

/// Where the engine's thread sleeps.
pub(super) trait Sleeper {
    /// Sets whether events wake the thread. Those that come meanwhile stay pending.
    fn wake_on_events(&self, on: bool);

    /// Makes an event pending.
    fn notify(&self);

    /// Has the thread call `take_alarm` after `ALARM_TIME`, events or not, in place of any alarm
    /// that has yet to expire.
    fn set_alarm(&self);
}

/// What the engine's thread finds when its alarm has expired.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Alarm {
    /// The last driver has not returned after all, so events are on again and a round is due.
    Left,
    /// A driver runs the rounds, and another would only contend with it.
    Driven,
    /// A round is due for another reason.
    Due,
}

#[derive(Default)]
struct State {
    /// The threads that have taken over.
    drivers: usize,
    /// Events do not wake the thread. Without a driver, an alarm is set.
    is_muted: bool,
    /// The alarm is to bring a round even if there is a driver.
    is_round_owed: bool,
    /// About when the alarm expires, or 0 if the thread has taken it since it was set.
    alarm_expiry: u64,
    /// The handlers to poll in the next round. While there are any, an event is pending, or a
    /// driver has yet to hand back.
    due: Vec<u64>,
}

pub(super) struct Handover<S> {
    pub(super) sleeper: S,
    state: Mutex<State>,
}

impl<S: Sleeper> Handover<S> {
    pub(super) fn new(sleeper: S) -> Self {
        let state = Mutex::default();
        Self { sleeper, state }
    }

    /// The caller runs the rounds from now on, so events need not wake the engine's thread.
    pub(super) fn take_over(&self) {
        let mut state = lock(&self.state);
        state.drivers += 1;
        if !std::mem::replace(&mut state.is_muted, true) {
            self.sleeper.wake_on_events(false);
        }
    }

    pub(super) fn has_several_drivers(&self) -> bool {
        lock(&self.state).drivers > 1
    }

    /// If the caller `will_return` in a moment, events stay off until the alarm. That saves two
    /// system calls, which would add an eighth to a round trip.
    pub(super) fn hand_back(&self, will_return: bool, now: u64) {
        let mut state = lock(&self.state);
        state.drivers -= 1;
        if state.drivers > 0 {
            // Its rounds may have undone the arming of another driver, which is about to leave.
            if will_return {
                state.is_round_owed = true;
                self.keep_alarm_ahead(&mut state, now, ALARM_TIME / 4);
            }
            return;
        }
        if !state.due.is_empty() {
            self.sleeper.notify();
        }
        state.is_muted = will_return;
        match will_return {
            true => self.keep_alarm_ahead(&mut state, now, ALARM_TIME / 4),
            false => self.sleeper.wake_on_events(true),
        }
    }

    /// While drivers keep returning, the alarm is put off before it expires, so it wakes nobody.
    fn keep_alarm_ahead(&self, state: &mut State, now: u64, margin: u64) {
        if state.alarm_expiry < now + margin {
            state.alarm_expiry = now + ALARM_TIME;
            self.sleeper.set_alarm();
        }
    }

    /// Puts the alarm off now if `hand_back` would soon have to.
    pub(super) fn renew_alarm(&self, now: u64) {
        let mut state = lock(&self.state);
        if state.alarm_expiry > now {
            self.keep_alarm_ahead(&mut state, now, ALARM_TIME / 3);
        }
    }

    pub(super) fn take_alarm(&self) -> Alarm {
        let mut state = lock(&self.state);
        state.alarm_expiry = 0;
        let is_round_owed = std::mem::take(&mut state.is_round_owed);
        if state.drivers == 0 && std::mem::take(&mut state.is_muted) {
            self.sleeper.wake_on_events(true);
            Alarm::Left
        } else if state.drivers == 0 || is_round_owed {
            Alarm::Due
        } else {
            Alarm::Driven
        }
    }

    /// Has the handler of `token` polled soon. While a thread drives, that takes no system call.
    pub(super) fn schedule(&self, token: u64) {
        let mut state = lock(&self.state);
        if state.drivers == 0 && state.due.is_empty() {
            self.sleeper.notify();
        }
        state.due.push(token);
    }

    pub(super) fn has_due(&self) -> bool {
        !lock(&self.state).due.is_empty()
    }

    /// A round calls this after it has taken the pending events.
    pub(super) fn take_due(&self, into: &mut Vec<u64>) {
        into.append(&mut lock(&self.state).due);
    }
}
