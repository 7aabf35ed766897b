//! The one way to wait: spin briefly, then yield, then sleep on the rank's doorbell. Until it
//! sleeps, a waiting thread drives the engine.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::{Driver, Engine};
use crate::boot::Boot;
use crate::boot::clock::{self, MICROSECOND, MILLISECOND};
use crate::memory::{Arena, Doorbell};
use crate::observe::Observer;
use crate::{Error, Result};

/// Polls before the clock is first read.
const QUICK_POLLS: u32 = 64;
/// Idle time until a waiter offers its core to others, unless ranks outnumber cores.
const SPIN: u64 = 30 * MICROSECOND;
/// How long it spins between two offers, each of which delays whatever comes meanwhile.
const YIELD_INTERVAL: u64 = 30 * MICROSECOND;
/// Idle time until it sleeps.
const YIELD: u64 = 400 * MICROSECOND;
/// A poll counts as idle time for this long at most. A provider that serves another rank's read or
/// write in it has no other way to show that.
const LONG_POLL: u64 = 10 * MICROSECOND;
/// How long a wait lasts before the observer is told of it, and told again.
const NOTE_INTERVAL: u64 = 20 * MILLISECOND;
/// How often a waiter moves the program's MPI messages, which costs about as much as a request.
const MPI_INTERVAL: u64 = 50 * MICROSECOND;
/// The same while it is serving other ranks.
const BUSY_MPI_INTERVAL: u64 = 500 * MICROSECOND;
const SHORTEST_NAP: u64 = 50 * MICROSECOND;
/// How long a wait lasts before it asks whether it is interrupted, and asks again.
const INTERRUPT_INTERVAL: u64 = 10 * MILLISECOND;

static INTERRUPT_CHECK: OnceLock<fn() -> bool> = OnceLock::new();

/// Has every thread that waits in the library call `check` about every 10 ms. It must not call the
/// library's operations. Only a process's first `check` counts.
///
/// If it returns true, a wait for a word or for a request that owns its buffer fails with
/// [`std::io::ErrorKind::Interrupted`], and may be repeated. A collective that waits for its members
/// fails in the same way, and all the team's later ones with [`Error::Mismatch`]. Any other wait has
/// a borrowed buffer in use or other ranks depending on it, so it ends the job with a message.
pub fn set_interrupt_check(check: fn() -> bool) {
    INTERRUPT_CHECK.get_or_init(|| check);
}

/// Whether the rank's doorbell rings when a wait is over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wakeup {
    Doorbell,
    /// The same, where the caller polls the connection that will end the wait.
    Connection,
    /// As `Doorbell`, for a collective's wait, which may fail when it is interrupted.
    Members,
    /// A plain store or an RDMA write may end the wait, and those wake nobody.
    Silent,
    /// As `Silent`, for a wait that may fail when it is interrupted.
    Interruptible,
    /// As `Silent`, for a library thread's wait for the program, which may take any time.
    Untimed,
}

impl Wakeup {
    fn longest_nap(self) -> u64 {
        match self {
            // Short enough to keep the application's MPI messages moving.
            Self::Doorbell | Self::Connection | Self::Members => 10 * MILLISECOND,
            Self::Silent | Self::Interruptible | Self::Untimed => MILLISECOND,
        }
    }
}

#[derive(PartialEq, Eq)]
pub(crate) enum Poll {
    Ready,
    /// Not ready, but something moved, so the time-out starts anew.
    Progress,
    Idle,
}

/// Polls what is awaited, without waiting itself. It is not called again once it has said `Ready`.
/// Its argument is true before the thread sleeps: what it polls must then be left to the engine.
type PollFn<'a> = &'a mut dyn FnMut(bool) -> Result<Poll>;

/// A wait that the observer knows of.
struct NotedWait<'a>(&'a Observer);

impl Drop for NotedWait<'_> {
    fn drop(&mut self) {
        self.0.note_wait(None);
    }
}

pub(crate) struct Waiter {
    pub(crate) boot: Arc<dyn Boot>,
    pub(crate) arena: Arc<Arena>,
    pub(crate) local_index: usize,
    /// Whether ranks outnumber cores.
    pub(crate) crowded: bool,
    pub(crate) timeout: Option<Duration>,
    /// `None` in a job of one node.
    pub(crate) engine: Option<Arc<Engine>>,
    pub(crate) observer: Option<Arc<Observer>>,
}

impl Waiter {
    /// Takes the engine over ahead of a send that a wait follows. Sending takes long enough for the
    /// awaited message to come meanwhile, and that would wake the engine's thread.
    pub(crate) fn drive(&self) -> Option<Driver<'_>> {
        self.engine.as_deref().map(Engine::drive)
    }

    /// Waits until `ready`, which reads this node's memory. It is not called again once true.
    #[inline]
    pub(crate) fn until(
        &self,
        wakeup: Wakeup,
        what: &dyn Fn() -> String,
        mut ready: impl FnMut() -> bool,
    ) -> Result<()> {
        let spins = !self.crowded && self.engine.is_none();
        for _ in 0..if spins { QUICK_POLLS } else { 1 } {
            if ready() {
                return Ok(());
            }
            std::hint::spin_loop();
        }
        let mut poll = |_| Ok(if ready() { Poll::Ready } else { Poll::Idle });
        self.wait(wakeup, what, &mut poll)
    }

    /// Waits for `awaited`, which has not come yet. `what` completes the sentence "waiting for ...".
    pub(crate) fn wait(
        &self,
        wakeup: Wakeup,
        what: &dyn Fn() -> String,
        awaited: PollFn,
    ) -> Result<()> {
        (self.boot).without_unwinding("a wait", || self.poll_until_ready(wakeup, what, awaited))
    }

    fn poll_until_ready(
        &self,
        wakeup: Wakeup,
        what: &dyn Fn() -> String,
        awaited: PollFn,
    ) -> Result<()> {
        let mut now = clock::now();
        let (mut last_progress, mut last_work, mut last_mpi) = (now, now, now);
        let (mut last_note, mut last_check, mut last_yield) = (now, now, now);
        let (mut noted, mut driver, mut rings) = (None, None, None);
        loop {
            let mut has_worked = false;
            if now - last_work < YIELD {
                let has_own_connection = wakeup == Wakeup::Connection;
                if driver.is_none() {
                    driver = self.drive();
                    let awaits_reply = driver.as_mut().filter(|_| has_own_connection);
                    awaits_reply.into_iter().for_each(|it| it.await_reply(now));
                }
                has_worked = (driver.as_mut()).is_some_and(|it| it.poll(has_own_connection));
            }
            let poll = awaited(false)?;
            if poll == Poll::Ready {
                return Ok(());
            }
            let last_poll = std::mem::replace(&mut now, clock::now());
            if driver.is_some() && !self.crowded {
                last_work += (now - last_poll).saturating_sub(LONG_POLL);
            }
            if poll == Poll::Progress {
                last_progress = now;
            }
            if poll == Poll::Progress || has_worked {
                last_work = now;
            }
            let idle = now - last_work;

            if let Some(observer) = self.observer.as_deref()
                && now - last_note > NOTE_INTERVAL
            {
                last_note = now;
                noted.get_or_insert_with(|| NotedWait(observer));
                observer.note_wait(Some(what()));
            }
            if let Some(check) = INTERRUPT_CHECK.get()
                && now - last_check > INTERRUPT_INTERVAL
            {
                // The check may take long, so the engine's thread drives meanwhile.
                if awaited(true)? == Poll::Ready {
                    return Ok(());
                }
                self.hand_back();
                (driver, last_check) = (None, now);
                if self.boot.without_unwinding("an interrupt check", check) {
                    return Err(self.interrupt(wakeup, what()));
                }
            }
            if let Some(limit) = self.timeout
                && u128::from(now - last_progress) > limit.as_nanos()
                && wakeup != Wakeup::Untimed
            {
                self.time_out(limit, what());
            }
            let mpi_is_due = match idle > MPI_INTERVAL {
                true => now - last_mpi > MPI_INTERVAL,
                false => now - last_progress.max(last_mpi) > BUSY_MPI_INTERVAL,
            };
            if mpi_is_due {
                last_mpi = now;
                self.boot.progress();
            }

            if poll == Poll::Progress || has_worked {
                continue;
            } else if idle < YIELD {
                if self.crowded || idle >= SPIN && now - last_yield > YIELD_INTERVAL {
                    last_yield = now;
                    std::thread::yield_now();
                } else if driver.is_none() {
                    std::hint::spin_loop();
                }
            } else {
                self.hand_back();
                driver = None;
                let nap = (idle / 8).clamp(SHORTEST_NAP, wakeup.longest_nap());
                let rings = rings.get_or_insert_with(|| self.doorbell().rings());
                match self.sleep(Duration::from_nanos(nap), awaited)? {
                    Poll::Ready => return Ok(()),
                    Poll::Progress => (last_progress, last_work) = (now, now),
                    Poll::Idle => {}
                }
                // Whoever rang is likely to do so again, and a sleeper costs it a system call.
                now = clock::now();
                if std::mem::replace(rings, self.doorbell().rings()) != *rings {
                    last_work = now;
                }
            }
        }
    }

    /// Sleeps until the doorbell rings, unless a last poll finds something.
    fn sleep(&self, at_most: Duration, awaited: PollFn) -> Result<Poll> {
        let mut last = Ok(Poll::Idle);
        let has_news = || {
            last = awaited(true);
            !matches!(last, Ok(Poll::Idle))
        };
        self.doorbell().sleep_unless(has_news, at_most);
        last
    }

    fn doorbell(&self) -> &Doorbell {
        &self.arena.block(self.local_index).doorbell
    }

    /// A caller may hold a driver even if this wait has never made one.
    pub(crate) fn hand_back(&self) {
        self.engine.iter().for_each(|engine| engine.hand_back());
    }

    #[cold]
    fn interrupt(&self, wakeup: Wakeup, what: String) -> Error {
        let message = format!("interrupted while waiting for {what}");
        if !matches!(wakeup, Wakeup::Interruptible | Wakeup::Members) {
            self.boot.abort(&message);
        }
        std::io::Error::new(std::io::ErrorKind::Interrupted, message).into()
    }

    #[cold]
    fn time_out(&self, limit: Duration, what: String) -> ! {
        self.hand_back();
        let observer = self.observer.as_ref().expect("a time-out has an observer");
        observer.note_wait(Some(what.clone()));
        observer.report(&format!(
            "farspan: rank {}: timed out after {limit:?} (FARSPAN_TIMEOUT) waiting for {what}",
            self.boot.rank()
        ));
        self.boot.exit(1)
    }
}
