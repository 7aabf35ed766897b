//! The queue lock in eight bytes of the program's own on each rank, as OpenSHMEM has it.
//!
//! The first half is the queue's tail, on the home rank. The second is the rank's entry: its lowest
//! bit says that the lock was granted, and the others name the next entry.

use std::sync::atomic::{AtomicU32, Ordering};

use super::queue::{self, QueueWord, QueueWords};
use crate::access::BytesMut;
use crate::progress::Wakeup;
use crate::route::{Mode, Place, Rmw};
use crate::{Atomic, Context, Error, Result};

const GRANTED: u32 = 1;

/// A fair lock that a rank holds or awaits once at a time. Its bytes start and end as zeros.
pub struct WordLock<'a> {
    context: &'a Context,
    home: usize,
    word_of: &'a dyn Fn(usize) -> Result<Place<'a>>,
    entry: &'a AtomicU32,
}

impl<'a> WordLock<'a> {
    /// `word_of` gives the lock's eight bytes on a rank of `context`. All name the same `home`.
    pub fn new(
        context: &'a Context,
        home: usize,
        word_of: &'a dyn Fn(usize) -> Result<Place<'a>>,
    ) -> Result<Self> {
        let own = word_of(context.rank())?;
        own.check_word(8)?;
        let part = BytesMut::of(own.target).expect("a rank is on its own node");
        Ok(Self {
            context,
            home,
            word_of,
            entry: part.atomic_u32(own.offset + 4),
        })
    }

    fn number(&self) -> u64 {
        self.context.rank() as u64 + 1
    }

    /// Waits for the lock.
    pub fn lock(&self) -> Result<()> {
        let attempt = || queue::lock(self, self.number()).map(|()| true);
        self.context
            .locking((self.word_of)(self.home)?, attempt)
            .map(drop)
    }

    /// Takes the lock if it is free, and says whether it was.
    pub fn try_lock(&self) -> Result<bool> {
        let attempt = || queue::try_lock(self, self.number());
        self.context.locking((self.word_of)(self.home)?, attempt)
    }

    /// Completes the context's operations, and then unlocks.
    pub fn unlock(&self) -> Result<()> {
        self.context.unlocking((self.word_of)(self.home)?)?;
        queue::unlock(self, self.number())
    }

    fn apply(
        &self,
        cell: QueueWord,
        atomic: Atomic<u32>,
        previous: Option<&mut u32>,
    ) -> Result<()> {
        let (rank, half) = match cell {
            QueueWord::Tail => (self.home, 0),
            QueueWord::Next(entry) | QueueWord::Granted(entry) => (entry as usize - 1, 4),
        };
        let word = (self.word_of)(rank)?;
        let rmw = Rmw::new(word.target.at(word.offset + half), atomic.into())?;
        let rmw = match previous {
            Some(previous) => rmw.fetching(previous),
            None => rmw,
        };
        self.context.router.run_rmw(rmw, Mode::Internal)
    }

    fn fetch(&self, cell: QueueWord, atomic: Atomic<u32>) -> Result<u64> {
        let mut previous = 0;
        self.apply(cell, atomic, Some(&mut previous))?;
        if previous as usize > self.context.size() {
            return Err(Error::invalid(format!(
                "the lock holds {previous} on rank {}, but must start as 0 on every rank",
                self.home
            )));
        }
        Ok(previous.into())
    }
}

/// The bits of an entry that make up `cell`.
fn bits(cell: QueueWord) -> u32 {
    match cell {
        QueueWord::Granted(_) => GRANTED,
        _ => !GRANTED,
    }
}

impl QueueWords for WordLock<'_> {
    type Error = Error;

    fn swap(&self, cell: QueueWord, new: u64) -> Result<u64> {
        let previous = self.fetch(cell, Atomic::Set(new as u32))?;
        if previous == new {
            return Err(Error::invalid("this rank already holds or awaits the lock"));
        }
        Ok(previous)
    }

    fn compare_swap(&self, cell: QueueWord, expected: u64, new: u64) -> Result<u64> {
        let (expected, new) = (expected as u32, new as u32);
        match self.fetch(cell, Atomic::CompareSwap { expected, new })? {
            0 if expected != 0 => Err(Error::invalid("the lock is not held")),
            previous => Ok(previous),
        }
    }

    fn set(&self, cell: QueueWord, new: u64) -> Result<()> {
        let shifted = (new as u32) << bits(cell).trailing_zeros();
        self.apply(cell, Atomic::Or(shifted), None)
    }

    fn take(&self, cell: QueueWord) -> Result<u64> {
        let what = || format!("a lock whose queue is on rank {}", self.home);
        self.context
            .wait_local(Wakeup::Doorbell, &what, || self.is_set(cell))?;
        let taken = self.entry.fetch_and(!bits(cell), Ordering::SeqCst) & bits(cell);
        Ok((taken >> bits(cell).trailing_zeros()).into())
    }

    fn is_set(&self, cell: QueueWord) -> bool {
        self.entry.load(Ordering::Acquire) & bits(cell) != 0
    }
}
