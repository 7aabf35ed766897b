//! Noticing a fabric that has failed while the control service's network has not.
//!
//! Some providers retry for ever. Operations also stand still while their target is stopped, which
//! is no failure, so the target's control service is asked whether its process is running.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use super::SERVICE;
use super::queue::Queue;
use crate::boot::Control;
use crate::boot::clock::{self, MILLISECOND};

const INTERVAL: u64 = 250 * MILLISECOND;

struct Stall {
    /// The peer's count of finished operations, which has not changed since this began.
    finished: u64,
    /// When it began, or was last seen to have a question open.
    since: u64,
    asked: u32,
    answered: Arc<AtomicU32>,
}

pub(super) struct StallDetector {
    control: Arc<Control>,
    limit: Duration,
    checked: u64,
    stalls: BTreeMap<u32, Stall>,
}

impl StallDetector {
    pub(super) fn new(control: Arc<Control>, limit: Duration) -> Self {
        Self {
            control,
            limit,
            checked: clock::now(),
            stalls: BTreeMap::new(),
        }
    }

    /// The cause, if a peer has answered twice, half the limit apart, and has finished nothing.
    #[inline]
    pub(super) fn check(&mut self, queue: &Queue, now: u64) -> Option<String> {
        (now >= self.checked + INTERVAL).then(|| self.check_peers(queue, now))?
    }

    #[cold]
    fn check_peers(&mut self, queue: &Queue, now: u64) -> Option<String> {
        self.checked = now;
        let mut earlier = std::mem::take(&mut self.stalls);
        for (rank, finished) in queue.busy_peers() {
            let known = earlier.remove(&rank).filter(|it| it.finished == finished);
            let stall = self.stalls.entry(rank).or_insert(known.unwrap_or(Stall {
                finished,
                since: now,
                asked: 0,
                answered: Arc::default(),
            }));
            let answered = stall.answered.load(Ordering::Relaxed);
            if answered == 2 {
                return Some(format!(
                    "rank {rank} is running, but nothing has reached it through {} for {:?} \
                     (FARSPAN_PEER_TIMEOUT)",
                    queue.domain.provider, self.limit
                ));
            } else if answered < stall.asked {
                stall.since = now;
            } else if Duration::from_nanos(now - stall.since) > self.limit / 2
                && self.control.listens(rank as usize)
            {
                (stall.asked, stall.since) = (stall.asked + 1, now);
                let answered = stall.answered.clone();
                // A lost host gives no answer, and is for the failure detector to report.
                let count = move |answer: std::io::Result<_>| {
                    answered.fetch_add(answer.is_ok().into(), Ordering::Relaxed);
                };
                self.control.call(rank as usize, SERVICE, Vec::new(), count);
            }
        }
        None
    }
}
