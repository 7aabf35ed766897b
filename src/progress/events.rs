//! The descriptors that the engine sleeps on.
//!
//! It uses epoll directly, because the hand-over needs what `mio` hides: level-triggered events,
//! and one event set inside another.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create};

use super::handover::Sleeper;
use crate::boot::prepare_descriptors;
use crate::memory::lock;

/// The longest time for which events wait for a driver that does not return.
const ALARM_TIME: Duration = Duration::from_micros(300);
/// The token of the notifier and of the inner set, which no handler has.
const NO_HANDLER: u64 = 0;
/// The token of the timer and of the alarm. Those of handlers are higher.
pub(super) const TIMER: u64 = 1;

/// The thread sleeps on `outer`, which watches `inner`, which watches everything but the alarm. So
/// one call switches all events off for the thread, and a driver still sees them.
pub(super) struct EventSets {
    outer: OwnedFd,
    pub(super) inner: OwnedFd,
    notifier: OwnedFd,
    timer: OwnedFd,
    alarm: OwnedFd,
    alarm_expiry: Mutex<Instant>,
}

fn start_timer(timer: &OwnedFd, delay: Duration) {
    // A delay of zero would switch the timer off.
    let it_value = delay
        .max(Duration::from_nanos(1))
        .try_into()
        .expect("it is short");
    let setting = Itimerspec {
        it_interval: Timespec::default(),
        it_value,
    };
    rustix::time::timerfd_settime(timer, TimerfdTimerFlags::empty(), &setting)
        .expect("the setting is valid");
}

impl EventSets {
    pub(super) fn new() -> io::Result<Self> {
        prepare_descriptors();
        let timer = || timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC);
        let sets = Self {
            outer: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            inner: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            notifier: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            timer: timer()?,
            alarm: timer()?,
            alarm_expiry: Mutex::new(Instant::now()),
        };
        // An edge-triggered descriptor need not be read to be cleared.
        let (token, edge) = (EventData::new_u64, EventFlags::IN | EventFlags::ET);
        epoll::add(&sets.outer, &sets.inner, token(NO_HANDLER), EventFlags::IN)?;
        epoll::add(&sets.outer, &sets.alarm, token(TIMER), edge)?;
        epoll::add(&sets.inner, &sets.notifier, token(NO_HANDLER), edge)?;
        epoll::add(&sets.inner, &sets.timer, token(TIMER), edge)?;
        Ok(sets)
    }

    /// Sleeps until there are events or the alarm expires, and says whether it was the alarm.
    pub(super) fn sleep(&self) -> bool {
        let mut events = [MaybeUninit::uninit(); 3];
        let woken = epoll::wait(&self.outer, &mut events, None);
        woken.is_ok_and(|(events, _)| events.iter().any(|event| event.data.u64() == TIMER))
    }

    /// Ends this and every later `sleep`, whatever drivers do.
    pub(super) fn keep_awake(&self) {
        let token = EventData::new_u64(NO_HANDLER);
        let _ = epoll::add(&self.outer, &self.notifier, token, EventFlags::IN);
        self.notify();
    }

    /// Adds the tokens of the pending events.
    pub(super) fn take(&self, tokens: &mut Vec<u64>) {
        let mut events = [MaybeUninit::uninit(); 32];
        if let Ok((events, _)) = epoll::wait(&self.inner, &mut events, Some(&Timespec::default())) {
            tokens.extend(events.iter().map(|event| event.data.u64()));
        }
    }

    /// Makes an event for `TIMER` at `deadline`, in place of any that is still to come.
    pub(super) fn set_timer(&self, deadline: Instant) {
        start_timer(&self.timer, deadline - Instant::now());
    }
}

impl Sleeper for EventSets {
    fn wake_on_events(&self, on: bool) {
        let flags = if on {
            EventFlags::IN
        } else {
            EventFlags::empty()
        };
        let token = EventData::new_u64(NO_HANDLER);
        epoll::modify(&self.outer, &self.inner, token, flags).expect("the inner set is watched");
    }

    fn notify(&self) {
        let _ = rustix::io::write(&self.notifier, &1_u64.to_ne_bytes());
    }

    /// While drivers keep returning, the alarm is put off before it expires, so it wakes nobody.
    fn set_alarm(&self) {
        let (mut expiry, now) = (lock(&self.alarm_expiry), Instant::now());
        if *expiry < now + ALARM_TIME / 4 {
            *expiry = now + ALARM_TIME;
            start_timer(&self.alarm, ALARM_TIME);
        }
    }
}
