//! The queue lock of Mellor-Crummey and Scott, on remote words. It is fair, and a waiter reads
//! only its own memory.

/// A word of the protocol. Entries are numbered from 1, so that 0 is nobody.
#[derive(Clone, Copy, Debug)]
pub(crate) enum QueueWord {
    /// The last entry in the queue.
    Tail,
    /// The entry after this one.
    Next(u64),
    /// Not 0 once the lock has been handed to this entry.
    Granted(u64),
}

/// Atomics on the words, wherever they are.
pub(crate) trait QueueWords {
    type Error;

    fn swap(&self, cell: QueueWord, new: u64) -> Result<u64, Self::Error>;

    fn compare_swap(&self, cell: QueueWord, expected: u64, new: u64) -> Result<u64, Self::Error>;

    fn set(&self, cell: QueueWord, new: u64) -> Result<(), Self::Error>;

    /// Waits until a cell of the caller's own entry is not 0, clears it, and returns what it was.
    fn take(&self, cell: QueueWord) -> Result<u64, Self::Error>;

    fn is_set(&self, cell: QueueWord) -> bool;
}

pub(crate) fn lock<C: QueueWords>(cells: &C, entry: u64) -> Result<(), C::Error> {
    let previous = cells.swap(QueueWord::Tail, entry)?;
    if previous != 0 {
        cells.set(QueueWord::Next(previous), entry)?;
        cells.take(QueueWord::Granted(entry))?;
    }
    Ok(())
}

pub(crate) fn try_lock<C: QueueWords>(cells: &C, entry: u64) -> Result<bool, C::Error> {
    Ok(cells.compare_swap(QueueWord::Tail, 0, entry)? == 0)
}

/// Afterwards the entry's cells are clear, and nobody will write them.
pub(crate) fn unlock<C: QueueWords>(cells: &C, entry: u64) -> Result<(), C::Error> {
    if !cells.is_set(QueueWord::Next(entry))
        && cells.compare_swap(QueueWord::Tail, entry, 0)? == entry
    {
        return Ok(());
    }
    // A successor has joined the queue, though it may not have said so yet.
    let next = cells.take(QueueWord::Next(entry))?;
    cells.set(QueueWord::Granted(next), 1)
}
