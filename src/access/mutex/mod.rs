//! Mutexes that any rank can lock.

mod queue;
mod word;

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use queue::{QueueWord, QueueWords};
pub use word::WordLock;

use super::{Allocation, Atomic, Context};
use crate::memory::lock;
use crate::progress::Wakeup;
use crate::route::{Mode, Place, Rmw};
use crate::{Error, Result};

/// The most mutexes of one set that a rank holds or awaits at a time.
const ENTRIES: usize = 1 << 16;
/// A rank's part holds its entries, two words each, and then the tail of each mutex that it owns.
const TAILS_OFFSET: usize = 16 * ENTRIES;

/// Fair mutexes, named by owner and index. [`Team::mutexes`](crate::Team::mutexes) makes them.
///
/// Ranks and threads get a mutex in the order in which they asked, and wait without network
/// traffic. A mutex is not reentrant.
pub struct Mutexes {
    pub(crate) allocation: Allocation,
    /// Entry 0 is kept apart: it is all that most ranks need, and this way costs one atomic.
    first_entry_taken: AtomicBool,
    /// The other entries that were used before, and the number of the next new one.
    entries: Mutex<(Vec<usize>, usize)>,
}

impl Mutexes {
    /// The bytes of a rank that owns `count` mutexes.
    pub(crate) fn bytes(count: usize) -> usize {
        count.saturating_mul(8).saturating_add(TAILS_OFFSET)
    }

    pub(crate) fn new(allocation: Allocation) -> Self {
        Self {
            allocation,
            first_entry_taken: AtomicBool::new(false),
            entries: Mutex::new((Vec::new(), 1)),
        }
    }

    /// How many mutexes `owner` has.
    pub fn count_at(&self, owner: usize) -> Result<usize> {
        Ok((self.allocation.target(owner)?.bytes() - TAILS_OFFSET) / 8)
    }

    fn take_entry<'a>(
        &'a self,
        context: &'a Context,
        owner: usize,
        index: usize,
    ) -> Result<QueueEntry<'a>> {
        let count = self.count_at(owner)?;
        if index >= count {
            return Err(Error::invalid(format!(
                "there is no mutex {index} on rank {owner}, which has {count}"
            )));
        }
        let full = || {
            Error::invalid(format!(
                "a rank can hold at most {ENTRIES} mutexes of a set at a time"
            ))
        };
        Ok(QueueEntry {
            mutexes: self,
            context,
            owner,
            index,
            local: self.unused_entry().ok_or_else(full)?,
        })
    }

    fn unused_entry(&self) -> Option<usize> {
        if !self.first_entry_taken.swap(true, Ordering::Acquire) {
            return Some(0);
        }
        let (spare, used) = &mut *lock(&self.entries);
        if spare.is_empty() && *used < ENTRIES {
            spare.push(*used);
            *used += 1;
        }
        spare.pop()
    }
}

impl std::fmt::Debug for Mutexes {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Mutexes({} ranks)", self.allocation.ranks())
    }
}

impl Context {
    /// Waits for mutex `index` of `owner`, a rank of the team that made `mutexes`. Not collective.
    pub fn lock<'a>(
        &'a self,
        mutexes: &'a Mutexes,
        owner: usize,
        index: usize,
    ) -> Result<MutexGuard<'a>> {
        let entry = mutexes.take_entry(self, owner, index)?;
        let attempt = || queue::lock(&entry, entry.number()).map(|()| true);
        self.locking(entry.place(QueueWord::Tail)?, attempt)?;
        Ok(MutexGuard(Some(entry)))
    }

    /// As [`lock`](Self::lock), but `None` at once if the mutex is held.
    pub fn try_lock<'a>(
        &'a self,
        mutexes: &'a Mutexes,
        owner: usize,
        index: usize,
    ) -> Result<Option<MutexGuard<'a>>> {
        let entry = mutexes.take_entry(self, owner, index)?;
        if self.locking(entry.place(QueueWord::Tail)?, || {
            queue::try_lock(&entry, entry.number())
        })? {
            return Ok(Some(MutexGuard(Some(entry))));
        }
        entry.free();
        Ok(None)
    }

    /// Runs an `attempt` on the lock whose queue ends at `tail`, which says whether it got it.
    fn locking(&self, tail: Place, attempt: impl Fn() -> Result<bool>) -> Result<bool> {
        match &self.runtime().observer {
            Some(observer) => self
                .runtime()
                .check_running()
                .and_then(|()| observer.locking(tail.word(1), &attempt)),
            None => attempt(),
        }
    }

    /// Completes the context's operations before that lock is given up.
    fn unlocking(&self, tail: Place) -> Result<()> {
        self.fence_all()?;
        if let Some(observer) = &self.runtime().observer {
            self.runtime().check_running()?;
            observer.unlocking(tail.word(1));
        }
        Ok(())
    }
}

/// One attempt's place in the queue of one mutex.
#[derive(Debug)]
struct QueueEntry<'a> {
    mutexes: &'a Mutexes,
    context: &'a Context,
    owner: usize,
    index: usize,
    local: usize,
}

impl QueueEntry<'_> {
    fn number(&self) -> u64 {
        (self.mutexes.allocation.context.rank() * ENTRIES + self.local + 1) as u64
    }

    fn free(self) {
        match self.local {
            0 => self
                .mutexes
                .first_entry_taken
                .store(false, Ordering::Release),
            other => lock(&self.mutexes.entries).0.push(other),
        }
    }

    fn place(&self, cell: QueueWord) -> Result<Place<'_>> {
        let in_entry = |entry: u64, word| {
            (
                (entry as usize - 1) / ENTRIES,
                (entry as usize - 1) % ENTRIES * 16 + word,
            )
        };
        let (rank, offset) = match cell {
            QueueWord::Tail => (self.owner, TAILS_OFFSET + 8 * self.index),
            QueueWord::Next(entry) => in_entry(entry, 0),
            QueueWord::Granted(entry) => in_entry(entry, 8),
        };
        Ok(self.mutexes.allocation.target(rank)?.at(offset))
    }

    fn own(&self, cell: QueueWord) -> &AtomicU64 {
        let offset = 16 * self.local
            + if matches!(cell, QueueWord::Next(_)) {
                0
            } else {
                8
            };
        self.mutexes.allocation.own_bytes().atomic_u64(offset)
    }

    fn fetch(&self, cell: QueueWord, atomic: Atomic<u64>) -> Result<u64> {
        let mut previous = 0_u64;
        let rmw = Rmw::new(self.place(cell)?, atomic.into())?.fetching(&mut previous);
        self.context.router.run_rmw(rmw, Mode::Internal)?;
        Ok(previous)
    }
}

impl QueueWords for QueueEntry<'_> {
    type Error = Error;

    fn swap(&self, cell: QueueWord, new: u64) -> Result<u64> {
        self.fetch(cell, Atomic::Set(new))
    }

    fn compare_swap(&self, cell: QueueWord, expected: u64, new: u64) -> Result<u64> {
        self.fetch(cell, Atomic::CompareSwap { expected, new })
    }

    fn set(&self, cell: QueueWord, new: u64) -> Result<()> {
        let rmw = Rmw::new(self.place(cell)?, Atomic::Set(new).into())?;
        self.context.router.run_rmw(rmw, Mode::Internal)
    }

    fn take(&self, cell: QueueWord) -> Result<u64> {
        let what = || format!("mutex {} of rank {}", self.index, self.owner);
        self.context
            .wait_local(Wakeup::Doorbell, &what, || self.is_set(cell))?;
        Ok(self.own(cell).swap(0, Ordering::SeqCst))
    }

    fn is_set(&self, cell: QueueWord) -> bool {
        self.own(cell).load(Ordering::Acquire) != 0
    }
}

/// A held mutex. Dropping it unlocks, and ends the job if that fails.
#[derive(Debug)]
#[must_use = "the mutex is unlocked at once unless the guard is kept"]
pub struct MutexGuard<'a>(Option<QueueEntry<'a>>);

impl MutexGuard<'_> {
    /// Completes the operations of the locking context on all ranks, so that the next holder sees
    /// them, and then unlocks. Not collective.
    pub fn unlock(mut self) -> Result<()> {
        self.release()
    }

    fn release(&mut self) -> Result<()> {
        let Some(entry) = self.0.take() else {
            return Ok(());
        };
        entry.context.unlocking(entry.place(QueueWord::Tail)?)?;
        queue::unlock(&entry, entry.number())?;
        entry.free();
        Ok(())
    }
}

impl Drop for MutexGuard<'_> {
    fn drop(&mut self) {
        let Some(context) = self.0.as_ref().map(|entry| entry.context) else {
            return;
        };
        match self.release() {
            Ok(()) | Err(Error::Ended) => {}
            // The other ranks would wait for ever.
            Err(error) => context.abort(&format!("cannot unlock a mutex: {error}")),
        }
    }
}
