//! The progress engine: an event loop that any thread can run.
//!
//! It uses epoll directly, because the hand-over needs what `mio` hides: level-triggered events,
//! and one event set inside another.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use super::handover::{Handover, Sleeper};
use crate::boot::{Boot, prepare_descriptors};
use crate::memory::lock;

/// The longest gap between two polls of a transport that cannot sleep.
const LONGEST_POLL_GAP: Duration = Duration::from_millis(4);
/// The token of the engine's own descriptors.
const NO_HANDLER: u64 = 0;
const TIMER: u64 = 1;

thread_local! {
    /// Whether this thread has taken over an engine. It waits for one job at a time.
    static IS_DRIVING: Cell<bool> = const { Cell::new(false) };
}

/// Something that the engine moves along.
pub(crate) trait Handler: Send + Sync {
    /// Does a bounded amount of work without waiting, and tells its [`Source`](super::Source) when
    /// to call it again. Returns whether there was any work.
    fn poll(&self) -> bool;
}

/// The thread sleeps on `outer`, which watches `inner`, which watches everything else. So one call
/// switches all events off for the thread, and a driver still sees them.
pub(super) struct EventSets {
    outer: OwnedFd,
    pub(super) inner: OwnedFd,
    notifier: OwnedFd,
    timer: OwnedFd,
}

impl EventSets {
    fn new() -> io::Result<Self> {
        prepare_descriptors();
        let timer_flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let sets = Self {
            outer: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            inner: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            notifier: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            timer: rustix::time::timerfd_create(TimerfdClockId::Monotonic, timer_flags)?,
        };
        // An edge-triggered descriptor need not be read to be cleared.
        let (token, edge) = (EventData::new_u64, EventFlags::IN | EventFlags::ET);
        epoll::add(&sets.outer, &sets.inner, token(NO_HANDLER), EventFlags::IN)?;
        epoll::add(&sets.inner, &sets.notifier, token(NO_HANDLER), edge)?;
        epoll::add(&sets.inner, &sets.timer, token(TIMER), edge)?;
        Ok(sets)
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
}

/// The handlers that have asked for a poll by some time. Any earlier round polls them too.
struct Deferred {
    tokens: Vec<u64>,
    /// When the timer expires, if it is set.
    expiry: Option<Instant>,
    last_work: Instant,
}

pub(crate) struct Engine {
    pub(super) handover: Handover<EventSets>,
    pub(super) handlers: Mutex<BTreeMap<u64, Arc<dyn Handler>>>,
    pub(super) next_token: AtomicU64,
    deferred: Mutex<Deferred>,
    /// Held for the length of a round, which keeps its tokens here.
    round: Mutex<Vec<u64>>,
    stopping: AtomicBool,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Engine {
    /// The thread calls `after_work` whenever it has done some. It runs until `stop`.
    pub(crate) fn start(
        boot: Arc<dyn Boot>,
        after_work: impl Fn() + Send + 'static,
    ) -> io::Result<Arc<Self>> {
        let engine = Arc::new(Self {
            handover: Handover::new(EventSets::new()?),
            handlers: Mutex::default(),
            next_token: AtomicU64::new(TIMER + 1),
            deferred: Mutex::new(Deferred {
                tokens: Vec::new(),
                expiry: None,
                last_work: Instant::now(),
            }),
            round: Mutex::default(),
            stopping: AtomicBool::new(false),
            thread: Mutex::default(),
        });
        let running = engine.clone();
        let run = std::panic::AssertUnwindSafe(move || running.run(after_work));
        // Without this thread the job could only hang.
        let body = move || {
            std::panic::catch_unwind(run)
                .unwrap_or_else(|_| boot.abort("the progress thread panicked"))
        };
        let thread = std::thread::Builder::new().name("farspan-engine".to_owned());
        *lock(&engine.thread) = Some(thread.spawn(body)?);
        Ok(engine)
    }

    fn run(&self, after_work: impl Fn()) {
        while !self.stopping.load(Ordering::Acquire) {
            let outer = &self.handover.sleeper.outer;
            let _ = epoll::wait(outer, &mut [MaybeUninit::uninit()], None);
            if self.run_round(&mut lock(&self.round)) {
                after_work();
            }
        }
    }

    /// Polls each handler that is due, and returns whether any had work.
    fn run_round(&self, tokens: &mut Vec<u64>) -> bool {
        let (inner, mut events) = (&self.handover.sleeper.inner, [MaybeUninit::uninit(); 32]);
        if let Ok((events, _)) = epoll::wait(inner, &mut events, Some(&Timespec::default())) {
            tokens.extend(events.iter().map(|event| event.data.u64()));
        }
        self.handover.take_due(tokens);
        let mut deferred = lock(&self.deferred);
        deferred.expiry.take_if(|_| tokens.contains(&TIMER));
        tokens.append(&mut deferred.tokens);
        drop(deferred);
        tokens.sort_unstable();
        tokens.dedup();

        let mut worked = false;
        for token in tokens.drain(..) {
            let handler = lock(&self.handlers).get(&token).cloned();
            worked |= handler.is_some_and(|handler| handler.poll());
        }
        if worked {
            self.note_work();
        }
        worked
    }

    /// A transport that cannot sleep is polled often after this, and ever less often without it.
    pub(crate) fn note_work(&self) {
        lock(&self.deferred).last_work = Instant::now();
    }

    /// Has the handler of `token` polled by `deadline`, or else at the pace of recent work.
    pub(super) fn defer(&self, token: u64, deadline: Option<Instant>) {
        let mut deferred = lock(&self.deferred);
        let deadline = deadline.unwrap_or_else(|| {
            let now = Instant::now();
            now + ((now - deferred.last_work) / 8).min(LONGEST_POLL_GAP)
        });
        if !deferred.tokens.contains(&token) {
            deferred.tokens.push(token);
        }
        if deferred.expiry.is_none_or(|expiry| deadline < expiry) {
            deferred.expiry = Some(deadline);
            // A delay of zero would switch the timer off.
            let delay = deadline - Instant::now() + Duration::from_nanos(1);
            let setting = Itimerspec {
                it_interval: Timespec::default(),
                it_value: delay.try_into().expect("the delay is short"),
            };
            let timer = &self.handover.sleeper.timer;
            rustix::time::timerfd_settime(timer, TimerfdTimerFlags::empty(), &setting)
                .expect("the setting is valid");
        }
    }

    /// Takes the engine over from its thread, which saves that thread's wake-ups.
    pub(crate) fn drive(&self) -> Driver<'_> {
        if !IS_DRIVING.replace(true) {
            self.handover.take_over();
        }
        Driver(self)
    }

    /// Joins the thread, and drops the handlers.
    pub(crate) fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        // The notifier is readable from now on, so no driver can take this event from the thread.
        let sets = &self.handover.sleeper;
        let token = EventData::new_u64(NO_HANDLER);
        let _ = epoll::add(&sets.outer, &sets.notifier, token, EventFlags::IN);
        sets.notify();
        lock(&self.thread).take().map(JoinHandle::join);
        let handlers = std::mem::take(&mut *lock(&self.handlers));
        drop(handlers);
    }
}

/// The calling thread drives the engine until it drops this or any other of its drivers, so a wait
/// that goes to sleep hands back for its callers too. Until then it must not block.
pub(crate) struct Driver<'a>(&'a Engine);

impl Driver<'_> {
    /// Runs a round, and returns whether there was any work.
    pub(crate) fn poll(&self) -> bool {
        let Ok(mut tokens) = self.0.round.try_lock() else {
            // The thread that is running a round may need this core.
            std::thread::yield_now();
            return false;
        };
        self.0.run_round(&mut tokens)
    }
}

impl Drop for Driver<'_> {
    fn drop(&mut self) {
        if IS_DRIVING.replace(false) {
            self.0.handover.hand_back();
        }
    }
}
