//! Handing the progress engine over between its thread and waiting threads.

use std::sync::atomic::Ordering::SeqCst;

use loom::sync::atomic::AtomicU64;
use loom::sync::{Condvar, Mutex};

use crate::explore;
use crate::handover::{ALARM_TIME, Alarm, Handover, Sleeper};

#[derive(Default)]
struct Events {
    /// Whether events leave the engine's thread asleep.
    muted: bool,
    notified: bool,
    alarm: bool,
    /// The handlers whose descriptors are ready.
    ready: Vec<u64>,
    /// Whether all work is done, so that the engine's thread may end.
    stopping: bool,
}

/// The two event sets. Sleeping has no time limit, so a lost wake-up is a deadlock.
#[derive(Default)]
struct Kernel(Mutex<Events>, Condvar);

impl Kernel {
    fn change<R>(&self, change: impl FnOnce(&mut Events) -> R) -> R {
        let result = change(&mut self.0.lock().unwrap());
        self.1.notify_all();
        result
    }

    /// Returns whether the alarm has expired, which it may do at once, or `None` to stop.
    fn sleep(&self) -> Option<bool> {
        let mut events = self.0.lock().unwrap();
        while !events.stopping
            && !events.alarm
            && (events.muted || (!events.notified && events.ready.is_empty()))
        {
            events = self.1.wait(events).unwrap();
        }
        let alarm = std::mem::take(&mut events.alarm);
        (!events.stopping).then_some(alarm)
    }
}

impl Sleeper for Kernel {
    fn wake_on_events(&self, on: bool) {
        self.change(|events| events.muted = !on);
    }

    fn notify(&self) {
        self.change(|events| events.notified = true);
    }

    fn set_alarm(&self) {
        self.change(|events| events.alarm = true);
    }
}

struct Engine {
    handover: Handover<Kernel>,
    /// The sum of the tokens that have been polled.
    polled: AtomicU64,
}

impl Default for Engine {
    fn default() -> Self {
        Self {
            handover: Handover::new(Kernel::default()),
            polled: AtomicU64::new(0),
        }
    }
}

impl Engine {
    /// The tokens are 1 and 2, and the handler of 1 may schedule 2.
    fn round(&self, chains: bool) {
        let kernel = &self.handover.sleeper;
        let mut tokens = kernel.change(|events| {
            events.notified = false;
            std::mem::take(&mut events.ready)
        });
        self.handover.take_due(&mut tokens);
        for token in tokens {
            if chains && token == 1 {
                self.handover.schedule(2);
            }
            if self.polled.fetch_add(token, SeqCst) + token == 3 {
                kernel.change(|events| events.stopping = true);
            }
        }
    }

    fn run_thread(&self, chains: bool) {
        while let Some(alarm) = self.handover.sleeper.sleep() {
            if !alarm || self.handover.take_alarm() != Alarm::Driven {
                self.round(chains);
            }
        }
    }

    /// A wait that ends after one round, whatever work is left.
    fn drive(&self, chains: bool) {
        self.handover.take_over();
        self.round(chains);
        self.handover.hand_back(false, 0);
    }

    fn check(&self) {
        assert_eq!(self.polled.load(SeqCst), 3, "each is polled once");
        let muted = self.handover.sleeper.change(|events| events.muted);
        assert!(!muted, "the thread has the engine back");
    }
}

#[test]
fn a_wake_during_a_hand_over_is_not_lost() {
    let body = |engine: &Engine, number| match number {
        0 => engine.run_thread(false),
        1 => engine.drive(false),
        _ => (1..=2).for_each(|token| engine.handover.schedule(token)),
    };
    explore(3, body, Engine::check);
}

#[test]
fn work_that_a_driver_leaves_goes_to_the_thread() {
    let body = |engine: &Engine, number| match number {
        0 => engine.run_thread(true),
        1 => engine.drive(true),
        _ => (engine.handover.sleeper).change(|events| events.ready.push(1)),
    };
    explore(3, body, Engine::check);
}

#[test]
fn the_last_of_two_drivers_hands_back() {
    let body = |engine: &Engine, number| match number {
        0 => engine.run_thread(false),
        token => {
            engine.drive(false);
            engine.handover.schedule(token);
        }
    };
    explore(3, body, Engine::check);
}

#[test]
fn the_alarm_stands_in_for_a_driver_that_does_not_return() {
    return_once_at::<0>();
    return_once_at::<{ ALARM_TIME - 1 }>();
}

fn return_once_at<const RETURN: u64>() {
    // The second hand-back relies on the first one's alarm, or on its renewal, unless that is taken.
    let body = |engine: &Engine, number| match number {
        0 => engine.run_thread(true),
        1 => [0, RETURN].into_iter().for_each(|now| {
            engine.handover.take_over();
            engine.handover.renew_alarm(now);
            engine.round(true);
            engine.handover.hand_back(true, now);
        }),
        _ => (engine.handover.sleeper).change(|events| events.ready.push(1)),
    };
    explore(3, body, |engine| assert_eq!(engine.polled.load(SeqCst), 3));
}

#[test]
fn a_driver_that_leaves_beside_another_is_owed_a_round() {
    let body = |engine: &Engine, number| match number {
        0 => engine.run_thread(false),
        _ => {
            // The first driver stays, and runs no round.
            (0..2).for_each(|_| engine.handover.take_over());
            (engine.handover.sleeper).change(|events| events.ready.extend([1, 2]));
            engine.handover.hand_back(true, 0);
        }
    };
    explore(2, body, |engine| assert_eq!(engine.polled.load(SeqCst), 3));
}
