//! Handles. One holds a ticket and a flag, so none can run out, and any bits are harmless.

use std::ffi::c_int;

use farspan::Result;
use farspan::raw::{self, Mode, Ticket};

use crate::argument;
use crate::library::Library;

const AGGREGATE: u64 = 1 << 63;
/// Stands for [`Ticket::ALL`], and for any other ticket that would need the flag's bit.
const ALL: u64 = !AGGREGATE;

/// A pointer to an `armci_hdl_t`, which is aligned only for `int`. Null is the implicit handle.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Handle(*mut u64);

impl std::fmt::Debug for Handle {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}

impl Handle {
    #[inline(always)]
    unsafe fn read(self) -> u64 {
        if self.0.is_null() {
            return ALL;
        }
        // SAFETY: the caller's promise.
        unsafe { self.0.read_unaligned() }
    }

    #[inline(always)]
    unsafe fn update(self, change: impl FnOnce(u64) -> u64) {
        if !self.0.is_null() {
            // SAFETY: the caller's promise.
            unsafe { self.0.write_unaligned(change(self.0.read_unaligned())) }
        }
    }
}

#[inline(always)]
fn ticket(bits: u64) -> Ticket {
    match bits & ALL {
        ALL => Ticket::ALL,
        bits => Ticket(bits),
    }
}

/// How a call that starts an operation returns.
pub trait Completion: Copy {
    unsafe fn mode(self) -> Mode;

    /// Takes charge of an operation that has been started, in any mode.
    unsafe fn follow(self, library: &Library, ticket: Ticket) -> Result<()>;
}

/// The call returns once its buffer is reusable.
#[derive(Clone, Copy)]
pub struct Blocking;

impl Completion for Blocking {
    #[inline(always)]
    unsafe fn mode(self) -> Mode {
        Mode::Blocking
    }

    #[inline(always)]
    unsafe fn follow(self, library: &Library, ticket: Ticket) -> Result<()> {
        raw::wait(library.team(), ticket)
    }
}

/// The call takes a value, so no buffer of the program's stays in use.
#[derive(Clone, Copy)]
pub struct Copied<C>(pub C);

impl<C: Completion> Completion for Copied<C> {
    #[inline(always)]
    unsafe fn mode(self) -> Mode {
        // SAFETY: the caller's promise.
        unsafe { self.0.mode() }
    }

    #[inline(always)]
    unsafe fn follow(self, library: &Library, ticket: Ticket) -> Result<()> {
        raw::mark_copied(library.team(), ticket);
        // SAFETY: the caller's promise.
        unsafe { self.0.follow(library, ticket) }
    }
}

impl Completion for Handle {
    #[inline(always)]
    unsafe fn mode(self) -> Mode {
        // SAFETY: the caller's promise.
        match unsafe { self.read() } & AGGREGATE {
            0 => Mode::NonBlocking,
            _ => Mode::Aggregate,
        }
    }

    /// A handle that is used again without a wait stands for its earlier operations too.
    #[inline(always)]
    unsafe fn follow(self, _: &Library, started: Ticket) -> Result<()> {
        if started != Ticket::DONE {
            // SAFETY: the caller's promise.
            unsafe { self.update(|bits| bits & AGGREGATE | ticket(bits).and(started).0.min(ALL)) };
        }
        Ok(())
    }
}

#[inline(always)]
unsafe fn wait(handle: Handle) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        raw::wait(Library::get()?.team(), ticket(handle.read()))?;
        handle.update(|bits| bits & AGGREGATE);
    }
    Ok(())
}

unsafe fn is_complete(handle: Handle) -> Result<bool> {
    // SAFETY: the caller's promise.
    unsafe {
        let complete = raw::test(Library::get()?.team(), ticket(handle.read()))?;
        if complete {
            handle.update(|bits| bits & AGGREGATE);
        }
        Ok(complete)
    }
}

unsafe fn edit(handle: Handle, change: impl FnOnce(u64) -> u64) -> Result<()> {
    argument::not_null("the handle", handle.0)?;
    // SAFETY: the caller's promise.
    unsafe { handle.update(change) };
    Ok(())
}

exports! { "P":
    fn ARMCI_INIT_HANDLE(handle: Handle) = edit(handle, |_| Ticket::DONE.0);
    fn ARMCI_SET_AGGREGATE_HANDLE(handle: Handle) = edit(handle, |bits| bits | AGGREGATE);
    fn ARMCI_UNSET_AGGREGATE_HANDLE(handle: Handle) = edit(handle, |bits| bits & !AGGREGATE);

    fn ARMCI_Wait(handle: Handle) -> c_int = wait(handle);
    fn ARMCI_Test(handle: Handle) -> c_int = Ok(c_int::from(!is_complete(handle)?));
    fn ARMCI_WaitAll() -> c_int = raw::wait(Library::get()?.team(), Ticket::ALL);
    fn ARMCI_WaitProc(target: c_int) -> c_int = {
        let library = Library::get()?;
        raw::wait_rank(library.team(), library.rank(target)?)
    };
    fn ARMCIX_Progress() = raw::test(Library::get()?.team(), Ticket::ALL).map(drop);
}
