//! Handles. One holds a ticket and a flag, so none can run out, and any bits are harmless.

use farspan::raw::{self, Mode, Ticket};
use farspan::{Context, Result};

use crate::argument::Pointer;

const AGGREGATE: u64 = 1 << 63;
/// Stands for [`Ticket::ALL`], and for any other ticket that would need the flag's bit.
const ALL: u64 = !AGGREGATE;

/// A pointer to an `armci_hdl_t`. Null is the implicit handle, which stands for all operations.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Handle(Pointer<u64>);

impl std::fmt::Debug for Handle {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}

impl Handle {
    /// Its ticket, and whether it is an aggregate handle.
    #[inline(always)]
    fn read(self) -> Result<(Ticket, bool)> {
        if self.0.is_null() {
            return Ok((Ticket::ALL, false));
        }
        let bits = self.0.read("the handle")?;
        let ticket = match bits & ALL {
            ALL => Ticket::ALL,
            bits => Ticket(bits),
        };
        Ok((ticket, bits & AGGREGATE != 0))
    }

    /// It fails for the implicit handle.
    #[inline(always)]
    pub fn write(self, ticket: Ticket, is_aggregate: bool) -> Result<()> {
        let flag = if is_aggregate { AGGREGATE } else { 0 };
        self.0.write("the handle", flag | ticket.0.min(ALL))
    }

    #[inline(always)]
    fn update(self, change: impl FnOnce(Ticket) -> Ticket) -> Result<()> {
        if self.0.is_null() {
            return Ok(());
        }
        let (ticket, is_aggregate) = self.read()?;
        self.write(change(ticket), is_aggregate)
    }

    pub fn set_aggregate(self, is_aggregate: bool) -> Result<()> {
        self.write(self.read()?.0, is_aggregate)
    }

    #[inline(always)]
    pub fn wait(self, context: &Context) -> Result<()> {
        raw::wait(context, self.read()?.0)?;
        self.update(|_| Ticket::DONE)
    }

    /// Whether a wait would return at once.
    pub fn test(self, context: &Context) -> Result<bool> {
        let complete = raw::test(context, self.read()?.0)?;
        if complete {
            self.update(|_| Ticket::DONE)?;
        }
        Ok(complete)
    }
}

/// How a call that starts an operation returns.
pub trait Completion: Copy {
    fn mode(self) -> Result<Mode>;

    /// Takes charge of an operation that has been started, in any mode.
    fn follow(self, context: &Context, ticket: Ticket) -> Result<()>;
}

/// The call returns once its buffer is reusable.
#[derive(Clone, Copy)]
pub struct Blocking;

impl Completion for Blocking {
    #[inline(always)]
    fn mode(self) -> Result<Mode> {
        Ok(Mode::Blocking)
    }

    #[inline(always)]
    fn follow(self, context: &Context, ticket: Ticket) -> Result<()> {
        raw::wait(context, ticket)
    }
}

/// The call takes a value, so no buffer of the program's stays in use.
#[derive(Clone, Copy)]
pub struct Copied<C>(pub C);

impl<C: Completion> Completion for Copied<C> {
    #[inline(always)]
    fn mode(self) -> Result<Mode> {
        self.0.mode()
    }

    #[inline(always)]
    fn follow(self, context: &Context, ticket: Ticket) -> Result<()> {
        raw::mark_copied(context, ticket);
        self.0.follow(context, ticket)
    }
}

impl Completion for Handle {
    #[inline(always)]
    fn mode(self) -> Result<Mode> {
        Ok(match self.read()? {
            (_, true) => Mode::Aggregate,
            (_, false) => Mode::NonBlocking,
        })
    }

    /// A handle that is used again without a wait stands for its earlier operations too.
    #[inline(always)]
    fn follow(self, _: &Context, started: Ticket) -> Result<()> {
        if started == Ticket::DONE {
            return Ok(());
        }
        self.update(|earlier| earlier.and(started))
    }
}
