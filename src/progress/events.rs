//! The descriptors that the engine sleeps on.
//!
//! It uses epoll directly, because the hand-over needs what `mio` hides: level-triggered events,
//! and one event set inside another.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create};

use super::handover::{ALARM_TIME, Sleeper};
use crate::boot::{prepare_descriptors, say};
use crate::memory::lock;

/// Taking a descriptor out of the set and putting it back costs what this many messages save.
const STREAK: u32 = 16;
/// The token of the notifier and of the inner set, which no handler has.
const NO_HANDLER: u64 = 0;
/// The token of the timer and of the alarm. Those of handlers are higher.
pub(super) const TIMER: u64 = 1;

/// The thread sleeps on `outer`, which watches `inner`, which watches everything but the alarm. So
/// one call switches all events off for the thread, and a driver still sees them.
pub(super) struct EventSets {
    outer: OwnedFd,
    inner: OwnedFd,
    notifier: OwnedFd,
    timer: OwnedFd,
    alarm: OwnedFd,
    /// Whether events are off. It changes under the lock of `busiest`.
    is_muted: AtomicBool,
    busiest: Mutex<Busiest>,
    /// The token of `busiest` while that is detached. It spares each message the lock.
    detached_token: AtomicU64,
}

/// The descriptor that last had traffic. Being in the set adds a tenth to its round trips, so it is
/// taken out while it alone has traffic and events are off. Every round then reports its token.
#[derive(Default)]
struct Busiest {
    token: u64,
    /// How often it has had traffic since another had, or events were on.
    streak: u32,
    /// It stays open until `unwatch`.
    detached: Option<(RawFd, EventFlags)>,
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
            is_muted: AtomicBool::new(false),
            busiest: Mutex::default(),
            detached_token: AtomicU64::new(NO_HANDLER),
        };
        // An edge-triggered descriptor need not be read to be cleared.
        let (token, edge) = (EventData::new_u64, EventFlags::IN | EventFlags::ET);
        epoll::add(&sets.outer, &sets.inner, token(NO_HANDLER), EventFlags::IN)?;
        epoll::add(&sets.outer, &sets.alarm, token(TIMER), edge)?;
        epoll::add(&sets.inner, &sets.notifier, token(NO_HANDLER), edge)?;
        epoll::add(&sets.inner, &sets.timer, token(TIMER), edge)?;
        Ok(sets)
    }

    /// Reports `token` while `descriptor` has one of `events`, until `unwatch`.
    pub(super) fn watch(
        &self,
        (descriptor, token): (BorrowedFd, u64),
        events: EventFlags,
        is_watched: bool,
    ) -> io::Result<()> {
        let (mut busiest, data) = (lock(&self.busiest), EventData::new_u64(token));
        let is_busiest = busiest.token == token;
        match busiest.detached.as_mut().filter(|_| is_busiest) {
            Some((_, wanted)) => *wanted = events,
            None if is_watched => epoll::modify(&self.inner, descriptor, data, events)?,
            None => epoll::add(&self.inner, descriptor, data, events)?,
        }
        Ok(())
    }

    pub(super) fn unwatch(&self, (descriptor, token): (BorrowedFd, u64)) {
        let mut busiest = lock(&self.busiest);
        if busiest.token == token {
            (busiest.streak, busiest.detached) = (0, None);
            self.detached_token.store(NO_HANDLER, Relaxed);
        }
        let _ = epoll::delete(&self.inner, descriptor);
    }

    #[inline]
    pub(super) fn is_muted(&self) -> bool {
        self.is_muted.load(Relaxed)
    }

    /// Whether the descriptor of `token` is out of the set, so that its traffic changes nothing.
    #[inline]
    pub(super) fn is_detached(&self, token: u64) -> bool {
        self.detached_token.load(Relaxed) == token
    }

    /// Says that `descriptor`, which is watched for `events`, has just had traffic.
    pub(super) fn note_traffic(&self, (descriptor, token): (BorrowedFd, u64), events: EventFlags) {
        let mut busiest = lock(&self.busiest);
        if busiest.token != token {
            self.reattach(&mut busiest);
            busiest.token = token;
        }
        if self.is_muted() && busiest.detached.is_none() {
            busiest.streak += 1;
            if busiest.streak == STREAK && epoll::delete(&self.inner, descriptor).is_ok() {
                busiest.detached = Some((descriptor.as_raw_fd(), events));
                self.detached_token.store(token, Relaxed);
            }
        }
    }

    /// Events are level-triggered, so whatever has come meanwhile makes one.
    fn reattach(&self, busiest: &mut Busiest) {
        busiest.streak = 0;
        if let Some((descriptor, events)) = busiest.detached.take() {
            self.detached_token.store(NO_HANDLER, Relaxed);
            // SAFETY: its owner calls `unwatch` before it closes it, and that waits for our lock.
            let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
            let data = EventData::new_u64(busiest.token);
            if let Err(cause) = epoll::add(&self.inner, descriptor, data, events) {
                // Unwinding would free buffers that requests still use.
                say(&format!("farspan: cannot watch a connection: {cause}"));
                std::process::abort();
            }
        }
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
        let busiest = lock(&self.busiest);
        tokens.extend(busiest.detached.map(|_| busiest.token));
    }

    /// Makes an event for `TIMER` at `deadline`, in place of any that is still to come.
    pub(super) fn set_timer(&self, deadline: Instant) {
        start_timer(&self.timer, deadline - Instant::now());
    }
}

impl Sleeper for EventSets {
    fn wake_on_events(&self, on: bool) {
        let mut busiest = lock(&self.busiest);
        self.is_muted.store(!on, Relaxed);
        let flags = if on {
            self.reattach(&mut busiest);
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

    fn set_alarm(&self) {
        start_timer(&self.alarm, Duration::from_nanos(ALARM_TIME));
    }
}
