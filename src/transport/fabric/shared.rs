//! The completion queue as the engine sees it: polling it serves other ranks, and wakes endpoints.

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::stall::StallDetector;
use super::worker::{Caller, Wakeup, Worker};
use crate::boot::clock::{self, MICROSECOND};
use crate::boot::is_readable;
use crate::memory::lock;
use crate::transport::{Endpoint, Interest, Readiness, SharedEndpoint};

/// Traffic that is no older than this counts as work.
const RECENT: u64 = 100 * MICROSECOND;
/// A descriptor does not show a provider's timers, such as that for a lost packet. So a sleep lasts
/// as long as the quiet before it, within these bounds, and has no end after the longer one.
const SHORTEST_SLEEP: Duration = Duration::from_millis(10);
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

pub(super) struct FabricShared {
    worker: Arc<Mutex<Worker>>,
    descriptor: Option<RawFd>,
    /// The worker's `last_traffic` at the last poll.
    seen: u64,
    deadline: Option<Instant>,
    stalls: StallDetector,
}

impl FabricShared {
    pub(super) fn new(shared: &Arc<Mutex<Worker>>, waker: Waker, stalls: StallDetector) -> Self {
        let mut worker = lock(shared);
        worker.sleeper = Wakeup::new(waker);
        Self {
            worker: shared.clone(),
            descriptor: worker.queue.domain.descriptor,
            seen: worker.last_traffic,
            deadline: None,
            stalls,
        }
    }
}

impl Endpoint for FabricShared {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: it is the completion queue's, which stays open for as long as the worker lives.
        (self.descriptor).map(|it| unsafe { BorrowedFd::borrow_raw(it) })
    }

    fn arm(&mut self, _: Interest) -> io::Result<Readiness> {
        let mut worker = lock(&self.worker);
        worker.check()?;
        self.deadline = None;
        worker.post_spent_receive()?;
        let quiet = Duration::from_nanos(clock::now() - worker.last_traffic);
        if worker.queue.has_backlog() {
            return Ok(Readiness::Poll);
        }
        if self.descriptor.is_none() {
            (worker.sleeper.is_armed, worker.sleeps_long) = (true, quiet > SHORTEST_SLEEP);
            return Ok(Readiness::Poll);
        }
        if !worker.queue.domain.try_wait()? {
            return Ok(Readiness::Now);
        }
        self.deadline = (quiet < LONGEST_SLEEP || worker.queue.unfinished > 0)
            .then(|| Instant::now() + quiet.clamp(SHORTEST_SLEEP, LONGEST_SLEEP));
        (worker.sleeper.is_armed, worker.sleeps_long) = (true, self.deadline.is_none());
        Ok(Readiness::Event(Interest::Read))
    }
}

impl SharedEndpoint for FabricShared {
    fn poll(&mut self) -> io::Result<bool> {
        let (mut worker, now) = (lock(&self.worker), clock::now());
        let was_armed = std::mem::take(&mut worker.sleeper.is_armed);
        // Another rank's read or write completes nothing here. Only the descriptor shows it.
        let has_event =
            now - worker.last_traffic > RECENT && self.descriptor().is_some_and(is_readable);
        worker.poll(&mut Caller::Nobody)?;
        if has_event {
            worker.last_traffic = now;
            if !was_armed && self.descriptor().is_some_and(is_readable) {
                // Otherwise the same event would show for as long as the caller spins.
                worker.queue.domain.try_wait()?;
            }
        }
        if let Some(cause) = self.stalls.check(&worker.queue, now) {
            return Err(worker.fail(cause));
        }
        let seen = std::mem::replace(&mut self.seen, worker.last_traffic);
        Ok(seen != self.seen && now < self.seen + RECENT)
    }

    fn deadline(&self) -> Option<Instant> {
        self.deadline
    }
}
