//! The progress engine: an event loop that any thread can run.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_setaffinity};

use super::events::{EventSets, TIMER};
use super::handover::{Alarm, Handover};
use super::predictor::ReturnPredictor;
use crate::boot::Boot;
use crate::boot::clock::{self, MICROSECOND};
use crate::memory::lock;

/// The longest gap between two polls of a transport that cannot sleep.
const LONGEST_POLL_GAP: Duration = Duration::from_millis(4);
/// A driver runs a round at every so many polls. A round costs a system call more than a direct
/// poll of the one connection that it is waiting on.
const POLLS_PER_ROUND: u32 = 4;
/// The same where all traffic comes on one queue, so that a poll of any connection finds it.
const POLLS_PER_SHARED_ROUND: u32 = 8;
/// A count of polls that has the next one run a round.
const ROUND_IS_DUE: u32 = POLLS_PER_SHARED_ROUND + 1;
/// A driver that leaves runs a round first if there has been none for this long. Otherwise a series
/// of short waits could keep the engine to itself without ever running one.
const ROUND_INTERVAL: u64 = 40 * MICROSECOND;

/// On a core of its own, the engine's thread polls until it has had no work for this long. That
/// covers many round trips, so a rank that sends one request after another never has to wake it.
const POLL_TIME: Duration = Duration::from_micros(200);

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

/// The handlers that have asked for a poll by some time. Any earlier round polls them too.
struct Deferred {
    tokens: Vec<u64>,
    /// When the timer expires, if it is set.
    expiry: Option<Instant>,
    /// When `has_worked` was last found set.
    last_work: Instant,
}

pub(crate) struct Engine {
    boot: Arc<dyn Boot>,
    pub(super) handover: Handover<EventSets>,
    pub(super) handlers: Mutex<BTreeMap<u64, Arc<dyn Handler>>>,
    pub(super) next_token: AtomicU64,
    deferred: Mutex<Deferred>,
    predictor: ReturnPredictor,
    /// When a leaving driver last found `has_run_round` set, or ran a round.
    last_round: AtomicU64,
    /// Hints that spare each poll a reading of the clock.
    has_worked: AtomicBool,
    has_run_round: AtomicBool,
    /// The token of the handler that last had work. That of an only queue takes its place once it is
    /// idle, since a connection that polls for itself gets its bytes sooner than one that is woken.
    busiest: AtomicU64,
    /// The token of the handler that every round polls, or `TIMER`. Only a thread that is no driver
    /// arms it: the engine's own, or one that is handing back.
    pub(super) shared: AtomicU64,
    /// Whether all of the job's messages and completions come on the queue of `shared`.
    pub(super) has_one_queue: AtomicBool,
    /// Held for the length of a round, which keeps its tokens here.
    round: Mutex<Vec<u64>>,
    stopping: AtomicBool,
    /// It grows only under the lock of `handlers`, and not once the engine is stopping.
    polls_under_way: AtomicU64,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Engine {
    /// The thread calls `after_work` whenever it has done some. It runs until `stop`, on
    /// `free_cores` if there are any, and else where the caller does.
    pub(crate) fn start(
        boot: Arc<dyn Boot>,
        free_cores: Option<CpuSet>,
        after_work: impl Fn() + Send + 'static,
    ) -> io::Result<Arc<Self>> {
        let engine = Arc::new(Self {
            boot: boot.clone(),
            handover: Handover::new(EventSets::new()?),
            handlers: Mutex::default(),
            next_token: AtomicU64::new(TIMER + 1),
            deferred: Mutex::new(Deferred {
                tokens: Vec::new(),
                expiry: None,
                last_work: Instant::now(),
            }),
            predictor: ReturnPredictor::default(),
            last_round: AtomicU64::new(0),
            has_worked: AtomicBool::new(false),
            has_run_round: AtomicBool::new(false),
            busiest: AtomicU64::new(TIMER),
            shared: AtomicU64::new(TIMER),
            has_one_queue: AtomicBool::new(false),
            round: Mutex::default(),
            stopping: AtomicBool::new(false),
            polls_under_way: AtomicU64::new(0),
            thread: Mutex::default(),
        });
        let running = engine.clone();
        // Without this thread the job could only hang.
        let body = move || {
            let has_core = free_cores.is_some_and(|cores| sched_setaffinity(None, &cores).is_ok());
            boot.without_unwinding("the progress thread", || running.run(has_core, after_work));
        };
        let thread = std::thread::Builder::new().name("farspan-engine".to_owned());
        *lock(&engine.thread) = Some(thread.spawn(body)?);
        Ok(engine)
    }

    fn run(&self, has_core: bool, after_work: impl Fn()) {
        while !self.stopping.load(Ordering::Acquire) {
            let alarm = (self.handover.sleeper.sleep()).then(|| self.handover.take_alarm());
            if alarm != Some(Alarm::Driven) && self.run_round(&mut lock(&self.round)) {
                after_work();
                if alarm == Some(Alarm::Left) {
                    self.predictor.note_delayed_work();
                }
                if has_core {
                    self.poll_while_busy(&after_work);
                }
            }
        }
    }

    /// The engine's thread drives as a waiting one would, and leaves that to any that comes.
    fn poll_while_busy(&self, after_work: impl Fn()) {
        IS_DRIVING.set(true);
        self.handover.take_over();
        let (mut driver, mut last_work) = (self.drive(), Instant::now());
        while last_work.elapsed() < POLL_TIME
            && !self.handover.has_several_drivers()
            && !self.stopping.load(Ordering::Acquire)
        {
            if driver.poll(false) {
                after_work();
                last_work = Instant::now();
            }
        }
        if self.leave(false, clock::now()) {
            after_work();
        }
    }

    /// Hands back, unless a wait within one of this thread's rounds has. Returns whether it had work.
    fn leave(&self, will_return: bool, now: u64) -> bool {
        if !IS_DRIVING.replace(false) {
            return false;
        }
        // If it is to return and does not, the alarm brings a round.
        let shared = self.shared_token().filter(|_| !will_return);
        let worked = shared.is_some_and(|token| self.poll_handler(token));
        self.handover.hand_back(will_return, now);
        worked
    }

    /// Polls each handler that is due, and returns whether any had work.
    fn run_round(&self, tokens: &mut Vec<u64>) -> bool {
        self.handover.sleeper.take(tokens);
        self.handover.take_due(tokens);
        let mut deferred = lock(&self.deferred);
        deferred.expiry.take_if(|_| tokens.contains(&TIMER));
        tokens.append(&mut deferred.tokens);
        drop(deferred);
        self.has_run_round.store(true, Ordering::Relaxed);
        let Some(shared) = self.shared_token() else {
            return self.poll_handlers(tokens);
        };
        tokens.retain(|&token| token != shared);
        self.poll_handlers(tokens) | self.poll_handler(shared) | self.poll_woken(tokens)
    }

    /// Polls the handlers of `tokens` once each, and returns whether any had work.
    fn poll_handlers(&self, tokens: &mut Vec<u64>) -> bool {
        tokens.sort_unstable();
        tokens.dedup();
        let handled = tokens.drain(..).filter(|&token| token > TIMER);
        let worked = handled.filter(|&token| self.poll_handler(token));
        worked.count() > 0
    }

    /// Polls the handlers that a poll of the shared queue has woken. Their messages would otherwise
    /// wait for a round.
    fn poll_woken(&self, tokens: &mut Vec<u64>) -> bool {
        self.handover.take_due(tokens);
        !tokens.is_empty() && self.poll_handlers(tokens)
    }

    fn shared_token(&self) -> Option<u64> {
        Some(self.shared.load(Ordering::Relaxed)).filter(|&token| token != TIMER)
    }

    fn only_queue_token(&self) -> Option<u64> {
        (self.shared_token()).filter(|_| self.has_one_queue.load(Ordering::Relaxed))
    }

    /// Whether the calling thread has taken the engine over.
    pub(super) fn is_driving() -> bool {
        IS_DRIVING.get()
    }

    fn poll_handler(&self, token: u64) -> bool {
        let handlers = lock(&self.handlers);
        let handler = handlers.get(&token);
        let Some(handler) = handler
            .filter(|_| !self.stopping.load(Ordering::Relaxed))
            .cloned()
        else {
            return false;
        };
        self.polls_under_way.fetch_add(1, Ordering::Relaxed);
        drop(handlers);
        let poll = move || handler.poll();
        let worked = self.boot.without_unwinding("the progress engine", poll);
        self.polls_under_way.fetch_sub(1, Ordering::Release);
        if worked {
            if self.only_queue_token() != Some(token) {
                self.busiest.store(token, Ordering::Relaxed);
            }
            self.has_worked.store(true, Ordering::Relaxed);
        }
        worked
    }

    /// Has the handler of `token` polled by `deadline`, or else at the pace of recent work.
    pub(super) fn defer(&self, token: u64, deadline: Option<Instant>) {
        let mut deferred = lock(&self.deferred);
        let deadline = deadline.unwrap_or_else(|| {
            let now = Instant::now();
            if self.has_worked.swap(false, Ordering::Relaxed) {
                deferred.last_work = now;
            }
            now + ((now - deferred.last_work) / 8).min(LONGEST_POLL_GAP)
        });
        if !deferred.tokens.contains(&token) {
            deferred.tokens.push(token);
        }
        if deferred.expiry.is_none_or(|expiry| deadline < expiry) {
            deferred.expiry = Some(deadline);
            self.handover.sleeper.set_timer(deadline);
        }
    }

    /// Whether events leave the engine's thread asleep. That may change at any time.
    #[inline]
    pub(crate) fn is_muted(&self) -> bool {
        self.handover.sleeper.is_muted()
    }

    /// Takes the engine over from its thread, which saves that thread's wake-ups.
    #[inline]
    pub(crate) fn drive(&self) -> Driver<'_> {
        let has_taken_over = !IS_DRIVING.replace(true);
        if has_taken_over {
            self.handover.take_over();
            self.predictor.note_take_over();
        }
        Driver {
            engine: self,
            polls: 0,
            has_taken_over,
        }
    }

    /// Ends all drivers of this thread, which is about to sleep.
    pub(super) fn hand_back(&self) {
        if IS_DRIVING.get() {
            let now = clock::now();
            self.predictor.note_hand_back(now);
            self.leave(false, now);
        }
    }

    /// Joins the thread, and drops the handlers.
    pub(crate) fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        self.handover.sleeper.keep_awake();
        lock(&self.thread).take().map(JoinHandle::join);
        // A thread of the program's may still be driving, and the transports stop next.
        drop(lock(&self.handlers));
        while self.polls_under_way.load(Ordering::Acquire) > 0 {
            std::thread::yield_now();
        }
        let handlers = std::mem::take(&mut *lock(&self.handlers));
        drop(handlers);
    }
}

/// The calling thread drives the engine until it drops the driver that took it over, or goes to
/// sleep in a wait. It must not block in any other way.
pub(crate) struct Driver<'a> {
    engine: &'a Engine,
    polls: u32,
    has_taken_over: bool,
}

impl Driver<'_> {
    /// Does some of the engine's work, and returns whether there was any. Unless the caller polls a
    /// connection of its own, the one that last had work is the likeliest to have more.
    pub(crate) fn poll(&mut self, has_own_connection: bool) -> bool {
        let engine = self.engine;
        let only_queue = engine.only_queue_token();
        self.polls += 1;
        if self.polls < only_queue.map_or(POLLS_PER_ROUND, |_| POLLS_PER_SHARED_ROUND) {
            let busiest = engine.busiest.load(Ordering::Relaxed);
            let mut worked = !has_own_connection && engine.poll_handler(busiest);
            if engine.shared_token().is_some()
                && engine.handover.has_due()
                && let Ok(mut tokens) = engine.round.try_lock()
            {
                worked |= engine.poll_woken(&mut tokens);
            }
            // Others may have been waiting meanwhile, so a round comes next.
            self.polls = if worked { ROUND_IS_DUE } else { self.polls };
            return worked;
        }
        if let Some(shared) = only_queue.filter(|_| self.polls < ROUND_IS_DUE) {
            // The busiest has been idle since the last round, and may not even poll the queue.
            engine.busiest.store(shared, Ordering::Relaxed);
        }
        self.polls = 0;
        let Ok(mut tokens) = engine.round.try_lock() else {
            // The thread that is running a round may need this core.
            std::thread::yield_now();
            return false;
        };
        engine.run_round(&mut tokens)
    }

    /// Brings forward a round or a renewal of the alarm that will soon be due. At the start of a wait
    /// for a reply they cost nothing, whereas on leaving they would delay the caller's next request.
    pub(super) fn await_reply(&mut self, now: u64) {
        self.engine.handover.renew_alarm(now);
        if now > self.engine.last_round.load(Ordering::Relaxed) + ROUND_INTERVAL / 2 {
            self.polls = ROUND_IS_DUE;
        }
    }

    fn hand_back(&mut self) {
        let (engine, now) = (self.engine, clock::now());
        if engine.has_run_round.load(Ordering::Relaxed) {
            engine.last_round.store(now, Ordering::Relaxed);
        } else if now > engine.last_round.load(Ordering::Relaxed) + ROUND_INTERVAL {
            engine.last_round.store(now, Ordering::Relaxed);
            self.polls = ROUND_IS_DUE;
            self.poll(true);
        }
        engine.has_run_round.store(false, Ordering::Relaxed);
        engine.leave(engine.predictor.note_hand_back(now), now);
    }
}

impl Drop for Driver<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.has_taken_over && IS_DRIVING.get() {
            self.hand_back();
        }
    }
}
