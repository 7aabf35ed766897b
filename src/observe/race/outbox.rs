//! How an origin's batches and clocks reach other ranks: through their mailboxes within a node, and
//! else as queries.

use std::sync::Arc;
use std::time::Duration;

use super::clock::VectorClock;
use super::sync::SyncPoint;
use super::{Mailbox, item};
use crate::observe::message::{Reader, Writer};
use crate::observe::{Observers, Query};

/// Unsent accesses take at most about this much.
const BATCH_BYTES: usize = 256 << 10;
/// An emptied batch keeps at most this much memory.
const KEPT_BYTES: usize = 4 << 10;

pub(super) struct Outbox {
    observers: Arc<Observers>,
    timeout: Option<Duration>,
    /// By rank, for the ranks of this node.
    mailboxes: Vec<Option<Mailbox>>,
    /// By rank. Each is empty or a query.
    batches: Vec<Writer>,
    /// The ranks whose batches are not empty.
    targets: Vec<u32>,
    bytes: usize,
}

impl Outbox {
    pub(super) fn new(
        observers: Arc<Observers>,
        mailboxes: Vec<Option<Mailbox>>,
        timeout: Option<Duration>,
    ) -> Self {
        Self {
            observers,
            timeout,
            batches: mailboxes.iter().map(|_| Writer::default()).collect(),
            mailboxes,
            targets: Vec::new(),
            bytes: 0,
        }
    }

    #[inline]
    pub(super) fn own_mailbox(&self) -> &Mailbox {
        let own = &self.mailboxes[self.observers.rank as usize];
        own.as_ref().expect("a rank is on its own node")
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes > BATCH_BYTES
    }

    /// Adds an item to the batch for `target`. The origin's `clock` must not have learnt of other
    /// ranks since the last flush.
    #[inline]
    pub(super) fn add(
        &mut self,
        target: u32,
        clock: &VectorClock,
        kind: u8,
        write: impl FnOnce(&mut Writer),
    ) {
        let batch = &mut self.batches[target as usize];
        let before = batch.0.len();
        if before == 0 {
            self.targets.push(target);
            batch.put([Query::Check as u8, item::CLOCK]);
            clock.write_for(self.observers.rank, target, batch);
        }
        write(batch.put(kind));
        self.bytes += batch.0.len() - before;
    }

    /// Returns once each batch is in its target's mailbox, or has been checked.
    #[inline]
    pub(super) fn flush(&mut self) {
        let mut queries = Vec::new();
        for target in self.targets.drain(..) {
            let (mailbox, batch) = (
                &self.mailboxes[target as usize],
                &mut self.batches[target as usize],
            );
            if mailbox.as_ref().is_some_and(|it| it.append(&batch.0[1..])) {
                batch.0.clear();
                batch.0.shrink_to(KEPT_BYTES);
            } else {
                queries.push((target, std::mem::take(batch)));
            }
        }
        self.bytes = 0;
        if !queries.is_empty() {
            self.observers.ask_or_abort(queries, self.timeout);
        }
    }

    /// Sends the batch for `rank`, which is not empty, and returns the answer.
    fn ask(&mut self, rank: u32) -> Vec<u8> {
        self.targets.retain(|&target| target != rank);
        let batch = std::mem::take(&mut self.batches[rank as usize]);
        (self.observers.ask_or_abort([(rank, batch)], self.timeout)).remove(0)
    }

    /// Flushes, and releases the join of `clocks`, of which the first is the origin's.
    #[inline]
    pub(super) fn release(&mut self, rank: u32, point: SyncPoint, clocks: [&VectorClock; 2]) {
        if self.mailboxes[rank as usize].is_none() {
            // That rank's own batch goes in the same query as the clock.
            self.targets.retain(|&target| target != rank);
        }
        self.flush();
        let fits = if let Some(mailbox) = &self.mailboxes[rank as usize] {
            mailbox.release(point, clocks.map(|clock| &**clock)).is_ok()
        } else {
            let mut released = clocks[0].clone();
            released.join(clocks[1]);
            self.add(rank, clocks[0], item::RELEASE, |batch| {
                _ = batch.put(point).list(&released)
            });
            self.ask(rank).is_empty()
        };
        if !fits {
            self.observers.abort(&format!(
                "the race checker has no room at rank {rank} for a clock of {} entries: check the \
                 program on fewer ranks or contexts",
                clocks[0].len()
            ));
        }
    }

    /// Replaces `found` with what has been released at `point`.
    #[inline]
    pub(super) fn acquire(
        &mut self,
        rank: u32,
        point: SyncPoint,
        clock: &VectorClock,
        found: &mut VectorClock,
    ) {
        found.clear();
        if let Some(mailbox) = &self.mailboxes[rank as usize] {
            return mailbox.sync(|sync| sync.acquire(point, found));
        }
        self.add(rank, clock, item::ACQUIRE, |batch| _ = batch.put(point));
        if found.read(&mut Reader(&self.ask(rank))).is_none() {
            (self.observers).abort(&format!("rank {rank} sent a malformed answer"));
        }
    }
}
