//! The queue lock of Mellor-Crummey and Scott, on remote words. It is fair, and a waiter reads
//! only its own memory.

/// A word of the protocol. Seats are numbered from 1, so that 0 is nobody.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Cell {
    /// The last seat in the queue.
    Tail,
    /// The seat after this one.
    Next(u64),
    /// Not 0 once the lock has been handed to this seat.
    Granted(u64),
}

/// Atomics on the words, wherever they are.
pub(crate) trait Cells {
    type Error;

    fn swap(&self, cell: Cell, new: u64) -> Result<u64, Self::Error>;

    fn compare_swap(&self, cell: Cell, expected: u64, new: u64) -> Result<u64, Self::Error>;

    fn set(&self, cell: Cell, new: u64) -> Result<(), Self::Error>;

    /// Waits until a cell of the caller's own seat is not 0, clears it, and returns what it was.
    fn take(&self, cell: Cell) -> Result<u64, Self::Error>;

    fn is_set(&self, cell: Cell) -> bool;
}

pub(crate) fn lock<C: Cells>(cells: &C, seat: u64) -> Result<(), C::Error> {
    let previous = cells.swap(Cell::Tail, seat)?;
    if previous != 0 {
        cells.set(Cell::Next(previous), seat)?;
        cells.take(Cell::Granted(seat))?;
    }
    Ok(())
}

pub(crate) fn try_lock<C: Cells>(cells: &C, seat: u64) -> Result<bool, C::Error> {
    Ok(cells.compare_swap(Cell::Tail, 0, seat)? == 0)
}

/// Afterwards the seat's cells are clear, and nobody will write them.
pub(crate) fn unlock<C: Cells>(cells: &C, seat: u64) -> Result<(), C::Error> {
    if !cells.is_set(Cell::Next(seat)) && cells.compare_swap(Cell::Tail, seat, 0)? == seat {
        return Ok(());
    }
    // A successor has joined the queue, though it may not have said so yet.
    let next = cells.take(Cell::Next(seat))?;
    cells.set(Cell::Granted(next), 1)
}
