//! Non-blocking operations, whose buffers stay borrowed until they complete.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::{Mutex, PoisonError};

use bytemuck::Pod;
use farspan_accumulate::{Element, Integer, Update};

use super::buffer::{Lend, with_transfer};
use super::transfer::signal_op;
use super::{Atomic, Context, Destination, Remote, Source, Word};
use crate::memory::lock;
use crate::progress::Wakeup;
use crate::route::{Action, Mode, Rmw, SignalOp, Ticket, Tickets, Transfer};
use crate::{Result, Signal};

/// Starts non-blocking operations: see [`Context::scope`].
///
/// No method is collective. A buffer is reusable once [`Pending::wait`] hands it back or the scope
/// ends; a write then arrives without further calls, and every rank sees it after a fence or a
/// barrier. Until then operations are unordered. They finish whatever the program does meanwhile.
/// A call returns at once, unless 4,096 requests to its node are waiting for room in one queue.
#[derive(Debug)]
pub struct Scope<'env> {
    context: &'env Context,
    /// Those of its operations that were not complete at once.
    tickets: Mutex<Tickets>,
    /// Invariant, so that a buffer cannot be borrowed for less than the whole scope.
    borrows: PhantomData<fn(&'env ()) -> &'env ()>,
}

impl Context {
    /// Runs `body`, which may start non-blocking operations, and then waits for those alone,
    /// however `body` ends. So a handle may be ignored, or even forgotten.
    ///
    /// ```no_run
    /// # farspan::run(|world| {
    /// let window = world.allocate::<f64>(8)?;
    /// let mut values = [0.0; 4];
    /// world.scope(|scope| {
    ///     let pending = scope.get(window.at(0, ..4)?, &mut values)?;
    ///     let values = pending.wait()?; // hands the borrow back
    ///     scope.accumulate(window.at(0, 4..)?, 0.5, values)?;
    ///     Ok(())
    /// })
    /// # })?;
    /// # Ok::<(), farspan::Error>(())
    /// ```
    pub fn scope<'env, R>(&'env self, body: impl FnOnce(&Scope<'env>) -> Result<R>) -> Result<R> {
        let mut scope = Scope::new(self);
        let outcome = body(&scope);
        let drained = scope.drain();
        outcome.and_then(|value| drained.map(|()| value))
    }

    /// Waits until `test` is true of one of `handles`, and returns its index.
    pub(super) fn first_complete<H>(
        &self,
        handles: &[H],
        test: fn(&H) -> Result<bool>,
    ) -> Result<usize> {
        let mut first = 0;
        let is_over = || {
            for (index, handle) in handles.iter().enumerate() {
                if test(handle)? {
                    first = index;
                    return Ok(true);
                }
            }
            Ok(false)
        };
        (self.router).wait_until(Wakeup::Doorbell, "any of several transfers", is_over)?;
        Ok(first)
    }
}

/// It has something to wait for only while a panic unwinds.
impl Drop for Scope<'_> {
    fn drop(&mut self) {
        // A failed connection lets go of its buffers too.
        let _ = self.drain();
    }
}

impl<'env> Scope<'env> {
    #[inline(always)]
    pub(super) fn new(context: &'env Context) -> Self {
        Self {
            context,
            tickets: Mutex::default(),
            borrows: PhantomData,
        }
    }

    /// Relieves the scope of waiting for its operations so far.
    ///
    /// # Safety
    /// What was lent to them stays valid, and is not otherwise used, until the tickets are complete.
    #[inline(always)]
    pub(super) unsafe fn take_tickets(&mut self) -> Tickets {
        std::mem::take((self.tickets.get_mut()).unwrap_or_else(PoisonError::into_inner))
    }

    #[inline(always)]
    fn drain(&mut self) -> Result<()> {
        if (self.tickets.get_mut()).is_ok_and(|tickets| tickets.len() == 0) {
            return Ok(());
        }
        // SAFETY: the tickets are waited for at once, while the buffers are still borrowed.
        self.context
            .router
            .wait_for(&unsafe { self.take_tickets() })
    }

    /// Has the end of the scope wait for `ticket`.
    #[inline(always)]
    fn track(&self, ticket: Ticket) -> Ticket {
        if ticket != Ticket::DONE {
            lock(&self.tickets).add(ticket);
        }
        ticket
    }

    #[inline(always)]
    fn start<T: Pod, B: Lend<T> + 'env>(
        &self,
        action: Action,
        remote: Remote<T>,
        buffer: B,
        signal: Option<SignalOp>,
        mode: Mode,
    ) -> Result<Pending<'_, B>> {
        let mut buffer = MaybeUninit::new(buffer);
        // SAFETY: `buffer` was initialized just above.
        let local = unsafe { buffer.assume_init_mut() }.lend();
        let ticket = with_transfer(
            action,
            remote,
            local,
            signal,
            #[inline(always)]
            // SAFETY: the buffer is borrowed for `'env`, which outlasts the scope's last wait, and
            // only `Pending::wait` hands it back sooner.
            |transfer| self.context.router.submit(unsafe { transfer.lend() }, mode),
        )?;
        Ok(Pending {
            context: self.context,
            ticket: self.track(ticket),
            buffer,
        })
    }

    /// Starts a [`Context::put`].
    #[inline(always)]
    pub fn put<T: Pod, B: Source<T> + 'env>(
        &self,
        to: Remote<T>,
        from: B,
    ) -> Result<Pending<'_, B>> {
        self.start(Action::Put, to, from, None, Mode::NonBlocking)
    }

    /// Starts a [`Context::get`].
    #[inline(always)]
    pub fn get<T: Pod, B: Destination<T> + 'env>(
        &self,
        from: Remote<T>,
        into: B,
    ) -> Result<Pending<'_, B>> {
        self.start(Action::Get, from, into, None, Mode::NonBlocking)
    }

    /// Starts a [`Context::accumulate`].
    #[inline(always)]
    pub fn accumulate<T: Element, B: Source<T> + 'env>(
        &self,
        to: Remote<T>,
        scale: T,
        from: B,
    ) -> Result<Pending<'_, B>> {
        self.start(
            Action::Accumulate(&Update::add(scale)),
            to,
            from,
            None,
            Mode::NonBlocking,
        )
    }

    /// Starts a [`Context::accumulate_xor`].
    #[inline(always)]
    pub fn accumulate_xor<T: Integer, B: Source<T> + 'env>(
        &self,
        to: Remote<T>,
        from: B,
    ) -> Result<Pending<'_, B>> {
        self.start(
            Action::Accumulate(&Update::xor::<T>()),
            to,
            from,
            None,
            Mode::NonBlocking,
        )
    }

    /// Starts a [`Context::put_value`]. The value is copied at once.
    #[inline(always)]
    pub fn put_value<T: Element>(&self, to: Remote<T>, value: T) -> Result<Pending<'_, ()>> {
        let transfer = Transfer::put(to.single()?, bytemuck::bytes_of(&value), None)?;
        // SAFETY: an element has at most 16 bytes, and such a put is copied when it is submitted.
        let ticket = (self.context.router).submit(unsafe { transfer.lend() }, Mode::NonBlocking)?;
        self.context.router.mark_copied(ticket);
        Ok(self.pending(ticket, ()))
    }

    /// Starts a [`Context::put_signal`].
    #[inline(always)]
    pub fn put_signal<T: Pod, B: Source<T> + 'env>(
        &self,
        to: Remote<T>,
        from: B,
        word: Remote<u64>,
        signal: Signal,
    ) -> Result<Pending<'_, B>> {
        self.start(
            Action::Put,
            to,
            from,
            signal_op(word, signal)?,
            Mode::NonBlocking,
        )
    }

    /// Starts a [`Context::accumulate_signal`].
    #[inline(always)]
    pub fn accumulate_signal<T: Element, B: Source<T> + 'env>(
        &self,
        to: Remote<T>,
        scale: T,
        from: B,
        word: Remote<u64>,
        signal: Signal,
    ) -> Result<Pending<'_, B>> {
        self.start(
            Action::Accumulate(&Update::add(scale)),
            to,
            from,
            signal_op(word, signal)?,
            Mode::NonBlocking,
        )
    }

    /// Starts a [`Context::atomic`].
    #[inline(always)]
    pub fn atomic<T: Word>(&self, word: Remote<T>, atomic: Atomic<T>) -> Result<Pending<'_, ()>> {
        let rmw = Rmw::new(word.single()?, atomic.into())?;
        let ticket = self.context.router.submit_rmw(rmw, Mode::NonBlocking)?;
        Ok(self.pending(ticket, ()))
    }

    /// Starts a [`Context::fetch_atomic`], whose result goes to `previous`.
    #[inline(always)]
    pub fn fetch_atomic<T: Word>(
        &self,
        word: Remote<T>,
        atomic: Atomic<T>,
        previous: &'env mut T,
    ) -> Result<Pending<'_, &'env mut T>> {
        let mut pending = self.pending(Ticket::DONE, previous);
        let rmw = Rmw::new(word.single()?, atomic.into())?;
        // SAFETY: the handle was made with `previous`, which is borrowed for `'env`. That outlasts
        // the scope's last wait, and only `Pending::wait` hands it back sooner.
        let rmw = unsafe { rmw.fetching::<T>(pending.buffer.assume_init_mut()).lend() };
        pending.ticket = self.track(self.context.router.submit_rmw(rmw, Mode::NonBlocking)?);
        Ok(pending)
    }

    #[inline(always)]
    fn pending<B>(&self, ticket: Ticket, buffer: B) -> Pending<'_, B> {
        Pending {
            context: self.context,
            ticket: self.track(ticket),
            buffer: MaybeUninit::new(buffer),
        }
    }

    /// A handle that gathers many small transfers into one message for each node.
    pub fn aggregate(&self) -> Aggregate<'_, 'env> {
        Aggregate {
            scope: self,
            tickets: Tickets::default(),
        }
    }

    /// Waits for one of `handles`, removes it, and returns its former index and its buffer.
    /// `None` if there are none.
    pub fn wait_any<B>(&self, handles: &mut Vec<Pending<'_, B>>) -> Result<Option<(usize, B)>> {
        if handles.is_empty() {
            return Ok(None);
        }
        let index = self.context.first_complete(handles, Pending::test)?;
        Ok(Some((index, handles.remove(index).wait()?)))
    }

    /// Waits for the context's operations on `rank`, as if for each of their handles.
    pub fn wait_rank(&self, rank: usize) -> Result<()> {
        self.context
            .router
            .wait_member(self.context.group.member(rank)?)
    }

    /// Waits for all the context's operations, as if for each of their handles.
    #[inline]
    pub fn wait_all(&self) -> Result<()> {
        self.context.router.wait(Ticket::ALL)
    }
}

/// A non-blocking operation, and the buffer that it has borrowed. Dropping it is harmless: the
/// scope completes the operation.
#[derive(Debug)]
pub struct Pending<'scope, B> {
    context: &'scope Context,
    ticket: Ticket,
    /// Hidden from the compiler's aliasing rules while the route writes through it.
    buffer: MaybeUninit<B>,
}

impl<'scope, B> Pending<'scope, B> {
    /// A handle that can be stored beside those of other kinds of buffer. The buffer stays
    /// borrowed until the scope ends.
    #[inline]
    pub fn without_buffer(self) -> Pending<'scope, ()> {
        Pending {
            context: self.context,
            ticket: self.ticket,
            buffer: MaybeUninit::new(()),
        }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    #[inline]
    pub fn test(&self) -> Result<bool> {
        self.context.router.test(self.ticket)
    }

    /// Waits until the buffer is reusable, which for a get means filled, and hands it back.
    #[inline]
    pub fn wait(self) -> Result<B> {
        self.context.router.wait(self.ticket)?;
        // SAFETY: it was initialized when the operation started, which is now done with it.
        Ok(unsafe { self.buffer.assume_init() })
    }
}

/// Gathers small transfers until [`wait`](Self::wait), or until a message is full.
///
/// Its buffers stay borrowed for the whole scope; otherwise it behaves as [`Scope`] does.
#[derive(Debug)]
pub struct Aggregate<'scope, 'env> {
    scope: &'scope Scope<'env>,
    tickets: Tickets,
}

impl<'env> Aggregate<'_, 'env> {
    #[inline(always)]
    fn add<T: Pod>(
        &mut self,
        action: Action,
        remote: Remote<T>,
        buffer: impl Lend<T> + 'env,
    ) -> Result<()> {
        let pending = self
            .scope
            .start(action, remote, buffer, None, Mode::Aggregate)?;
        self.tickets.add(pending.ticket);
        Ok(())
    }

    /// Adds a [`Context::put`].
    pub fn put<T: Pod>(&mut self, to: Remote<T>, from: impl Source<T> + 'env) -> Result<()> {
        self.add(Action::Put, to, from)
    }

    /// Adds a [`Context::get`].
    pub fn get<T: Pod>(&mut self, from: Remote<T>, into: impl Destination<T> + 'env) -> Result<()> {
        self.add(Action::Get, from, into)
    }

    /// Adds a [`Context::accumulate`].
    pub fn accumulate<T: Element>(
        &mut self,
        to: Remote<T>,
        scale: T,
        from: impl Source<T> + 'env,
    ) -> Result<()> {
        self.add(Action::Accumulate(&Update::add(scale)), to, from)
    }

    /// Sends what it has gathered, and says whether all of it is complete.
    pub fn test(&self) -> Result<bool> {
        self.scope.context.router.test_all(&self.tickets, None)
    }

    /// Sends what it has gathered, and waits for all of it.
    pub fn wait(self) -> Result<()> {
        self.scope.context.router.wait_for(&self.tickets)
    }
}
