//! How an origin's batches and clocks reach other ranks: through their mailboxes within a node, and
//! else as queries.

use std::sync::Arc;
use std::time::Duration;

use super::access::RemoteAccess;
use super::clock::{Entry, VectorClock};
use super::sync::SyncPoint;
use super::{Mailbox, item};
use crate::observe::message::{Reader, Writer};
use crate::observe::{Observers, Query};

/// Unsent accesses take at most about this much.
const BATCH_BYTES: usize = 256 << 10;
/// A batch goes to a mailbox once it has this much, so that it stays in the cache.
const LOCAL_BATCH_BYTES: usize = 2 << 10;
/// An emptied batch keeps at most this much memory.
const KEPT_BYTES: usize = 4 * LOCAL_BATCH_BYTES;

/// What an origin holds for one rank.
#[derive(Default)]
struct Recipient {
    /// If it is on this node.
    mailbox: Option<Mailbox>,
    batch: Writer,
}

impl Recipient {
    /// Call once the batch is in the mailbox.
    #[inline(always)]
    fn clear(&mut self) {
        self.batch.0.clear();
        if self.batch.0.capacity() > KEPT_BYTES {
            self.batch = Writer::default();
        }
    }

    /// Moves the batch to the mailbox, if there is one and it has room.
    fn append(&mut self) -> bool {
        let append = |mailbox: &Mailbox| mailbox.append(&self.batch.0, |_| ());
        (self.mailbox.as_ref().and_then(append))
            .map(|()| self.clear())
            .is_some()
    }

    fn take_query(&mut self) -> Writer {
        let mut query = std::mem::take(&mut self.batch);
        query.0.insert(0, Query::Check as u8);
        query
    }
}

pub(super) struct Outbox {
    observers: Arc<Observers>,
    timeout: Option<Duration>,
    pub(super) own_mailbox: Mailbox,
    /// By rank.
    recipients: Vec<Recipient>,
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
        let recipient = |mailbox| Recipient {
            mailbox,
            ..Recipient::default()
        };
        let own = mailboxes[observers.rank as usize].clone();
        Self {
            own_mailbox: own.expect("a rank is on its own node"),
            observers,
            timeout,
            recipients: mailboxes.into_iter().map(recipient).collect(),
            targets: Vec::new(),
            bytes: 0,
        }
    }

    /// Adds an item to the batch for `target`.
    #[inline(always)]
    pub(super) fn add(&mut self, target: u32, kind: u8, write: impl FnOnce(&mut Writer)) {
        let batch = &mut self.recipients[target as usize].batch;
        let before = batch.0.len();
        if before == 0 {
            self.targets.push(target);
        }
        write(batch.put(kind));
        self.bytes += batch.0.len() - before;
    }

    #[inline(always)]
    pub(super) fn add_access(&mut self, access: &RemoteAccess) {
        self.add(
            access.series.target(),
            item::ACCESS,
            #[inline(always)]
            |batch| access.write(batch),
        );
    }

    /// Call after adding to the batch for `target`. Sends what has grown too long.
    #[inline(always)]
    pub(super) fn limit(&mut self, target: u32) {
        let recipient = &mut self.recipients[target as usize];
        let bytes = recipient.batch.0.len();
        if bytes >= LOCAL_BATCH_BYTES && recipient.append() {
            self.targets.retain(|&other| other != target);
            self.bytes -= bytes;
        } else if self.bytes > BATCH_BYTES {
            self.flush();
        }
    }

    /// Returns once each batch is in its target's mailbox, or has been checked.
    pub(super) fn flush(&mut self) {
        let mut queries = Vec::new();
        for target in self.targets.drain(..) {
            let recipient = &mut self.recipients[target as usize];
            if !recipient.append() {
                queries.push((target, recipient.take_query()));
            }
        }
        self.bytes = 0;
        if !queries.is_empty() {
            self.observers.ask_or_abort(queries, self.timeout);
        }
    }

    /// Sends the batch for `rank` with one more item, and returns the answer.
    #[cold]
    fn ask(&mut self, rank: u32, kind: u8, write: impl FnOnce(&mut Writer)) -> Vec<u8> {
        self.targets.retain(|&target| target != rank);
        let mut query = self.recipients[rank as usize].take_query();
        write(query.put(kind));
        (self.observers.ask_or_abort([(rank, query)], self.timeout)).remove(0)
    }

    /// Flushes, and releases the join of `clocks`, of which the first is the origin's.
    #[inline(always)]
    pub(super) fn release(&mut self, rank: u32, point: SyncPoint, clocks: &[&[Entry]; 2]) {
        // That rank's own batch goes with the clock, under one lock or in one query.
        if self.targets != [rank] {
            self.targets.retain(|&target| target != rank);
            self.flush();
        }
        self.targets.clear();
        self.bytes = 0;
        let recipient = &mut self.recipients[rank as usize];
        let fits = if let Some(mailbox) = &recipient.mailbox
            && let Some(outcome) = mailbox.append_and_release(&recipient.batch.0, point, clocks)
        {
            recipient.clear();
            outcome.is_ok()
        } else {
            let write = |query: &mut Writer| {
                let mut released = VectorClock::default();
                clocks.iter().for_each(|clock| released.join(clock));
                query.put(point).list(&released);
            };
            self.ask(rank, item::RELEASE, write).is_empty()
        };
        if !fits {
            self.observers.abort(&format!(
                "the race checker has no room at rank {rank} for a clock of {} entries: check the \
                 program on fewer ranks or contexts",
                clocks[0].len()
            ));
        }
    }

    /// Whether `rank` is on this node, and `clock` includes what has been released at `point`.
    #[inline(always)]
    pub(super) fn has_nothing_new(&self, rank: u32, point: SyncPoint, clock: &VectorClock) -> bool {
        let mailbox = self.recipients[rank as usize].mailbox.as_ref();
        mailbox
            .is_some_and(|it| it.sync(|sync| sync.all(point, |released| clock.includes(released))))
    }

    /// Replaces `found` with what has been released at `point`.
    #[inline]
    pub(super) fn acquire(&mut self, rank: u32, point: SyncPoint, found: &mut VectorClock) {
        found.clear();
        if let Some(mailbox) = &self.recipients[rank as usize].mailbox {
            return mailbox.sync(|sync| sync.acquire(point, found));
        }
        let answer = self.ask(rank, item::ACQUIRE, |query| _ = query.put(point));
        if found.read(&mut Reader(&answer)).is_none() {
            (self.observers).abort(&format!("rank {rank} sent a malformed answer"));
        }
    }
}
