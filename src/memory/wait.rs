//! The one way to wait: spin briefly, then yield, then sleep, doing the server's work meanwhile
//! and watching the time-out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Arena, RankBlock};
use crate::Result;
use crate::boot::{Boot, Topology};

/// Polls before the clock is first read.
const QUICK_POLLS: u32 = 64;
/// Idle time until a waiter offers its core to others, unless ranks outnumber cores.
const SPIN: Duration = Duration::from_micros(30);
/// Idle time until it sleeps.
const YIELD: Duration = Duration::from_micros(400);
/// How long a wait lasts before the onlooker hears of it, and hears again.
const NOTE_INTERVAL: Duration = Duration::from_millis(20);
/// How often a waiter moves the program's MPI messages, which costs about as much as a request.
const MPI_INTERVAL: Duration = Duration::from_micros(50);
const SHORTEST_NAP: Duration = Duration::from_micros(50);

/// Whether the end of a wait is announced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wakeup {
    /// A doorbell or a descriptor ends the sleep.
    Announced,
    /// It may be a plain store or an RDMA write, which wake nobody.
    Silent,
}

impl Wakeup {
    fn longest_nap(self) -> Duration {
        match self {
            // Short enough to keep the application's MPI messages moving.
            Self::Announced => Duration::from_millis(10),
            Self::Silent => Duration::from_millis(1),
        }
    }
}

pub(crate) enum Poll {
    Ready,
    /// Not ready, but something moved.
    Progress,
    Idle,
}

/// Something to wait for.
pub(crate) trait Awaited {
    fn poll(&mut self) -> Result<Poll>;

    /// Sleeps until `poll` may say something new, or for `at_most`.
    fn sleep(&mut self, at_most: Duration) -> Result<()>;

    /// Whether `sleep` ends early only because the rank's doorbell rang.
    fn has_doorbell(&self) -> bool {
        false
    }

    /// Whether `poll` may wait for another thread. It must not keep the server's work to itself
    /// then: that thread may be waiting for a node whose threads are in the same state.
    fn may_block(&self) -> bool {
        false
    }
}

/// The data server's work, which a waiting thread takes over to save the server's wake-up.
pub(crate) trait Chores: Send + Sync {
    fn take_over(&self);

    /// Returns whether there was anything to do.
    fn work(&self) -> bool;

    fn hand_back(&self);

    /// Whether there was work lately. Each call counts as time gone by.
    fn is_in_demand(&self) -> bool;
}

/// Whoever explains a time-out.
pub(crate) trait Onlooker: Send + Sync {
    /// The calling thread is waiting for `what`, or no longer waiting.
    fn note_wait(&self, what: Option<String>);

    /// Prints `cause` with the state of all ranks. If another thread of the job does that, it
    /// leaves that one the time to end the job.
    fn report(&self, cause: &str);
}

/// A wait that the onlooker knows of.
struct Noted<'a>(&'a dyn Onlooker);

impl Drop for Noted<'_> {
    fn drop(&mut self) {
        self.0.note_wait(None);
    }
}

/// The server's work, taken over by this thread. Nobody else does it, so the holder must not block.
pub(crate) struct Shift<'a>(&'a dyn Chores);

impl Shift<'_> {
    /// Ends it after doing what has just come in, which would wake the server's thread.
    pub(crate) fn finish(self) {
        self.0.work();
    }
}

impl Drop for Shift<'_> {
    fn drop(&mut self) {
        self.0.hand_back();
    }
}

struct Condition<'a, F> {
    block: &'a RankBlock,
    ready: F,
    met: bool,
}

impl<F: FnMut() -> bool> Awaited for Condition<'_, F> {
    fn poll(&mut self) -> Result<Poll> {
        Ok(if self.met || (self.ready)() {
            Poll::Ready
        } else {
            Poll::Idle
        })
    }

    fn sleep(&mut self, at_most: Duration) -> Result<()> {
        self.met = self.block.doorbell.sleep_unless(&mut self.ready, at_most);
        Ok(())
    }

    fn has_doorbell(&self) -> bool {
        true
    }
}

pub(crate) struct Waiter {
    boot: Arc<dyn Boot>,
    arena: Arc<Arena>,
    local_index: usize,
    crowded: bool,
    timeout: Option<Duration>,
    chores: Option<Arc<dyn Chores>>,
    onlooker: Option<Arc<dyn Onlooker>>,
}

impl Waiter {
    pub(crate) fn new(
        boot: Arc<dyn Boot>,
        arena: Arc<Arena>,
        topology: &Topology,
        timeout: Option<Duration>,
        chores: Option<Arc<dyn Chores>>,
        onlooker: Option<Arc<dyn Onlooker>>,
    ) -> Self {
        Self {
            boot,
            arena,
            local_index: topology.local_index(topology.rank),
            crowded: topology.crowded,
            timeout,
            chores,
            onlooker,
        }
    }

    /// Takes over the server's work, if it is in this process, for a wait that is about to start.
    pub(crate) fn start_shift(&self) -> Option<Shift<'_>> {
        let chores = self.chores.as_deref()?;
        chores.take_over();
        Some(Shift(chores))
    }

    /// As `start_shift`, but it spares the system calls while no requests are coming.
    pub(crate) fn start_shift_on_demand(&self) -> Option<Shift<'_>> {
        self.chores
            .as_ref()
            .filter(|chores| chores.is_in_demand())?;
        self.start_shift()
    }

    /// Waits until `ready`, which reads this node's memory. It is not called again once true.
    #[inline]
    pub(crate) fn until(
        &self,
        shift: Option<Shift>,
        wakeup: Wakeup,
        what: &dyn Fn() -> String,
        mut ready: impl FnMut() -> bool,
    ) -> Result<()> {
        let quick_polls = if self.crowded || self.chores.is_some() {
            1
        } else {
            QUICK_POLLS
        };
        for _ in 0..quick_polls {
            if ready() {
                return Ok(());
            }
            std::hint::spin_loop();
        }
        let block = self.arena.block(self.local_index);
        self.wait_on_shift(
            shift,
            wakeup,
            what,
            &mut Condition {
                block,
                ready,
                met: false,
            },
        )
    }

    /// Waits for `awaited`. `what` completes the sentence "waiting for ...".
    pub(crate) fn wait(
        &self,
        wakeup: Wakeup,
        what: &dyn Fn() -> String,
        awaited: &mut dyn Awaited,
    ) -> Result<()> {
        self.wait_on_shift(None, wakeup, what, awaited)
    }

    /// As `wait`, on a shift that may have started already.
    pub(crate) fn wait_on_shift<'a>(
        &'a self,
        mut shift: Option<Shift<'a>>,
        wakeup: Wakeup,
        what: &dyn Fn() -> String,
        awaited: &mut dyn Awaited,
    ) -> Result<()> {
        let chores = self.chores.as_ref().filter(|_| !awaited.may_block());
        let mut last_progress = Instant::now();
        let (mut last_work, mut last_mpi) = (last_progress, last_progress);
        let (mut noted, mut last_note) = (None, last_progress);
        let started_early = shift.is_some();
        loop {
            let progress = match awaited.poll()? {
                Poll::Ready => {
                    // A peer that is ahead has sent its next message by now.
                    if let Some(shift) = shift.filter(|_| started_early) {
                        shift.finish();
                    }
                    return Ok(());
                }
                Poll::Progress => true,
                Poll::Idle => false,
            };
            let now = Instant::now();
            if progress {
                (last_progress, last_work) = (now, now);
            }
            let idle = now - last_work;
            if let Some(chores) = chores.filter(|_| idle < YIELD) {
                shift = shift.or_else(|| self.start_shift());
                if chores.work() {
                    last_work = Instant::now();
                }
            }

            if let Some(onlooker) = self.onlooker.as_deref()
                && now - last_note > NOTE_INTERVAL
            {
                last_note = now;
                noted
                    .get_or_insert_with(|| Noted(onlooker))
                    .0
                    .note_wait(Some(what()));
            }
            if self
                .timeout
                .is_some_and(|limit| now - last_progress > limit)
            {
                self.time_out(what);
            }
            if now - last_progress.max(last_mpi) > MPI_INTERVAL {
                last_mpi = now;
                self.boot.progress();
            }

            if last_work >= now {
                continue;
            } else if idle < SPIN && !self.crowded {
                std::hint::spin_loop();
            } else if idle < YIELD {
                std::thread::yield_now();
            } else {
                shift = None;
                let nap = (idle / 8).clamp(SHORTEST_NAP, wakeup.longest_nap());
                awaited.sleep(nap)?;
                // Whoever rang is likely to do so again, and a sleeper costs it a system call.
                if awaited.has_doorbell() && now.elapsed() < nap {
                    last_work = Instant::now();
                }
            }
        }
    }

    #[cold]
    fn time_out(&self, what: &dyn Fn() -> String) -> ! {
        let limit = self.timeout.unwrap_or_default();
        let (rank, what) = (self.boot.rank(), what());
        let onlooker = self
            .onlooker
            .as_ref()
            .expect("a job with a time-out has one");
        onlooker.note_wait(Some(what.clone()));
        onlooker.report(&format!(
            "farspan: rank {rank}: timed out after {limit:?} (FARSPAN_TIMEOUT) waiting for {what}"
        ));
        self.boot.exit(1)
    }
}
