//! The race checker.
//!
//! Each rank numbers its operations, and keeps a [`VectorClock`] of those, its own and others',
//! that it knows to have taken effect. It sends each access to its target, whose
//! [`AccessHistory`] reports a conflict with any earlier access that the origin's clock does not
//! cover. Clocks pass between ranks through [`sync`]: a rank releases its clock before it signals,
//! unlocks or enters a collective, and others acquire it afterwards.
//!
//! A target keeps its part of each origin's clock, which is sent again only after an acquire, a wait,
//! a fence or a change of context. It needs no clock to know that a context's blocking calls are in
//! order, so a run of them sends nothing but the accesses.
//!
//! Unless the order is OpenSHMEM's weak one, a clock that covers an access also covers all that the
//! access was ordered after. [`last_accesses`] relies on that.
//!
//! Accesses are sent in batches, but always before a clock that covers them is released. So a
//! target gets ordered accesses in their order. Wherever the checker is imprecise its clocks are
//! too far ahead, so it may miss a race but does not invent one.
//!
//! Within a node, batches and clocks go through the target's [`Mailbox`], and nobody waits for an
//! answer: a thread of the target checks them while the origin goes on. From other nodes they come
//! as queries, and the target first checks what is in its mailbox.

mod access;
mod bucket;
mod buffer;
mod byte_set;
mod clock;
mod hash;
mod history;
mod last_accesses;
mod mailbox;
#[cfg(feature = "mpi")]
pub(super) mod mpi;
mod origin;
mod outbox;
mod site;
mod sync;

pub(crate) use access::{Effect, Role};
pub(crate) use buffer::SourceBuffer;
pub(crate) use byte_set::ByteSet;
pub(super) use clock::{MOST_CONTEXTS, MOST_RANKS};
pub(super) use history::Report;
pub(super) use mailbox::Mailbox;
pub(crate) use origin::{CheckedOperation, OriginChecker, SyncWord};
pub(super) use site::Backtraces;
pub(crate) use sync::LONGEST_WORD;

use super::message::{Reader, Writer};
use access::RemoteAccess;
use clock::VectorClock;
use hash::WordMap;
use history::AccessHistory;

/// The first byte of each item of a batch.
mod item {
    /// An origin's clock of other ranks' operations, for all its accesses until the next.
    pub(super) const CLOCK: u8 = 0;
    pub(super) const ACCESS: u8 = 1;
    pub(super) const CHANGED_BUFFER: u8 = 2;
    pub(super) const RELEASE: u8 = 3;
    pub(super) const ACQUIRE: u8 = 4;
    /// As [`CLOCK`], of its own operations.
    pub(super) const OWN_CLOCK: u8 = 5;
}

/// The checker's state for a rank as the target of accesses.
pub(super) struct TargetChecker {
    history: AccessHistory,
    /// By origin, its latest [`item::CLOCK`] and [`item::OWN_CLOCK`].
    known: WordMap<[VectorClock; 2]>,
    mailbox: Mailbox,
    log: Vec<u8>,
}

impl TargetChecker {
    pub(super) fn new(mailbox: Mailbox, weak_order: bool) -> Self {
        Self {
            history: AccessHistory::new(weak_order),
            known: WordMap::default(),
            mailbox,
            log: Vec::new(),
        }
    }

    /// Checks the batches in the mailbox.
    pub(super) fn catch_up(&mut self) -> &mut Self {
        let mut log = std::mem::take(&mut self.log);
        self.mailbox.take_log(&mut log);
        let served = self.serve(&mut Reader(&log), &mut Writer::default());
        served.expect("a mailbox holds whole batches");
        log.clear();
        self.log = log;
        self
    }

    /// Processes batches, unless they are malformed. The answer is the clock that they acquire, if
    /// any, or a byte if a clock is too large to release.
    pub(super) fn serve(&mut self, batch: &mut Reader, answer: &mut Writer) -> Option<()> {
        let (nothing, mut clock): ([VectorClock; 2], VectorClock) = Default::default();
        while !batch.0.is_empty() {
            match batch.take::<u8>()? {
                item::CLOCK => self.known.entry(batch.take()?).or_default()[0].read(batch)?,
                item::OWN_CLOCK => self.known.entry(batch.take()?).or_default()[1].read(batch)?,
                item::ACCESS => {
                    let access = RemoteAccess::read(batch)?;
                    let known = self.known.get(&access.series.origin().into());
                    self.history.record(access, known.unwrap_or(&nothing));
                }
                item::CHANGED_BUFFER => {
                    let (access, [start, end]) = (RemoteAccess::read(batch)?, batch.take()?);
                    self.history.report_change(&access, start..end);
                }
                item::RELEASE => {
                    let (point, ()) = (batch.take()?, clock.read(batch)?);
                    if self.mailbox.release(point, &clock).is_err() {
                        answer.put(0_u8);
                    }
                }
                item::ACQUIRE => {
                    let point = batch.take()?;
                    clock.clear();
                    self.mailbox.sync(|sync| sync.acquire(point, &mut clock));
                    answer.list(&clock);
                }
                _ => return None,
            }
        }
        Some(())
    }

    pub(super) fn allocated(&mut self, allocation: u64, name: String, address: usize) {
        self.history.open(allocation, name, address);
    }

    pub(super) fn freed(&mut self, allocation: u64) {
        self.history.close(allocation);
        self.mailbox.sync(|sync| sync.forget_team(allocation));
    }

    /// Drops what every rank knows of.
    fn retire(&mut self, current: sync::SyncPoint, common: &VectorClock) {
        self.history.retire(common);
        self.mailbox.sync(|sync| sync.retire(current, common));
    }

    /// The reports that have not been printed yet.
    pub(super) fn reports(&mut self) -> &mut Vec<Report> {
        &mut self.history.reports
    }

    /// The races found here, the accesses that were forgotten too early, and the merges of clocks.
    pub(super) fn findings(&self) -> [u64; 3] {
        let merges = self.mailbox.sync(|sync| sync.table.merges);
        [self.history.races, self.history.forgotten, merges]
    }
}
