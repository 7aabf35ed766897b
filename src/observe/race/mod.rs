//! The race checker.
//!
//! Each rank numbers its operations, and keeps a [`VectorClock`] of those, its own and others',
//! that it knows to have taken effect. It sends each access to its target together with that
//! clock. The target's [`AccessHistory`] reports a conflict with any earlier access that the clock
//! does not cover. Clocks pass between ranks through [`SyncClocks`]: a rank releases its clock
//! before it signals, unlocks or enters a collective, and others acquire it afterwards.
//!
//! Accesses are sent in batches, but always before a clock that covers them is released. So a
//! target gets ordered accesses in their order. Wherever the checker is imprecise its clocks are
//! too far ahead, so it may miss a race but does not invent one.

mod access;
mod buffer;
mod byte_set;
mod clock;
mod history;
mod origin;
mod sync;

pub(crate) use access::{Effect, Role};
pub(crate) use byte_set::ByteSet;
pub(crate) use origin::{CheckedOperation, OriginChecker, SyncWord};
pub(crate) use sync::LONGEST_WORD;

use super::message::{Reader, Writer};
use access::RemoteAccess;
use clock::VectorClock;
use history::AccessHistory;
use sync::SyncClocks;

/// The first byte of each item of a batch.
mod item {
    /// The origin's clock of other ranks' operations, for the accesses that follow.
    pub(super) const CLOCK: u8 = 0;
    pub(super) const ACCESS: u8 = 1;
    pub(super) const CHANGED_BUFFER: u8 = 2;
    pub(super) const RELEASE_AT_WORD: u8 = 3;
    pub(super) const RELEASE_AT_FLAG: u8 = 4;
    pub(super) const RELEASE_AT_COLLECTIVE: u8 = 5;
    pub(super) const ACQUIRE_AT_WORD: u8 = 6;
    pub(super) const ACQUIRE_AT_COLLECTIVE: u8 = 7;
}

/// The checker's state for a rank as the target of accesses.
#[derive(Default)]
pub(super) struct TargetChecker {
    history: AccessHistory,
    sync: SyncClocks,
}

impl TargetChecker {
    /// Processes a batch, unless it is malformed. The answer is the clock that it acquires, if any.
    pub(super) fn serve(&mut self, batch: &mut Reader, answer: &mut Writer) -> Option<()> {
        let mut known = VectorClock::default();
        while !batch.0.is_empty() {
            match batch.take::<u8>()? {
                item::CLOCK => known = VectorClock::read(batch)?,
                item::ACCESS => {
                    let (access, own) = (RemoteAccess::read(batch)?, VectorClock::read(batch)?);
                    self.history.record(access, [&known, &own]);
                }
                item::CHANGED_BUFFER => {
                    let (access, [start, end]) = (RemoteAccess::read(batch)?, batch.take()?);
                    self.history.report_change(&access, start..end);
                }
                kind @ (item::RELEASE_AT_WORD | item::RELEASE_AT_FLAG) => {
                    let (word, released) = (batch.take()?, VectorClock::read(batch)?);
                    self.sync.release_at(word, &released);
                    if kind == item::RELEASE_AT_FLAG {
                        self.sync.at_flags.get_or_insert_default().join(&released);
                    }
                }
                item::RELEASE_AT_COLLECTIVE => {
                    let [team, number] = batch.take()?;
                    self.sync
                        .collective(team, number)
                        .join(&VectorClock::read(batch)?);
                }
                item::ACQUIRE_AT_WORD => {
                    let [start, end] = batch.take()?;
                    (start <= end).then_some(())?;
                    self.sync.acquire_at(start..end).write(answer);
                }
                item::ACQUIRE_AT_COLLECTIVE => {
                    let [team, number] = batch.take()?;
                    self.sync.collective(team, number).write(answer);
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
        self.sync.forget_team(allocation);
    }

    /// The races found here, and the accesses that were forgotten too early.
    pub(super) fn findings(&self) -> [u64; 2] {
        [self.history.races, self.history.forgotten]
    }
}
