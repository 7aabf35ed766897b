//! Things in progress that own what the typed API borrows, for callers that have no scopes.

use std::mem::MaybeUninit;
use std::sync::Arc;

use super::{Action, Mode, Place, Shape, Ticket, Transfer};
use crate::progress::Wakeup;
use crate::{Context, MutexGuard, Mutexes, Result};

/// A transfer that keeps its buffer, a `B`, alive. Dropping it waits for the transfer.
pub struct Request<B> {
    context: Context,
    ticket: Ticket,
    /// `None` only once it has been given back.
    buffer: Option<B>,
}

impl Request<Vec<u8>> {
    /// Starts a transfer between all of `buffer` and as many bytes at `remote`.
    pub fn contiguous(
        context: &Context,
        action: Action,
        remote: Place,
        mut buffer: Vec<u8>,
        mode: Mode,
    ) -> Result<Self> {
        let (local, shape) = (buffer.as_mut_ptr(), Shape::Contiguous(buffer.len()));
        // SAFETY: the request owns the vector, and neither lends nor drops it while it is in use.
        let transfer = unsafe { Transfer::from_raw(action, remote, local, shape, None) }?;
        Self::submit(context, transfer, buffer, mode)
    }
}

impl<B> Request<B> {
    /// Starts `transfer`, whose local side is valid for as long as `buffer` lives.
    pub fn submit(
        context: &Context,
        transfer: Transfer<'_, 'static>,
        buffer: B,
        mode: Mode,
    ) -> Result<Self> {
        Ok(Self {
            ticket: super::submit(context, transfer, mode)?,
            context: context.clone(),
            buffer: Some(buffer),
        })
    }

    /// Whether it is complete: a get has its data, and a write no longer reads the buffer.
    pub fn test(&self) -> Result<bool> {
        super::test(&self.context, self.ticket)
    }

    /// Waits until it is complete. If the wait is interrupted, the transfer goes on.
    pub fn wait(&self) -> Result<()> {
        (self.context.router).wait_until(Wakeup::Interruptible, "a transfer", || self.test())
    }

    /// Waits until it is complete, and gives the buffer back.
    pub fn into_buffer(mut self) -> Result<B> {
        super::wait(&self.context, self.ticket)?;
        self.ticket = Ticket::DONE;
        Ok(self.buffer.take().expect("it is given back only here"))
    }
}

impl<B> Drop for Request<B> {
    fn drop(&mut self) {
        // A failed transfer no longer uses its buffer either, and the next fence reports it.
        let _ = super::wait(&self.context, self.ticket);
    }
}

/// A held mutex that keeps its set alive. Dropping it unlocks.
pub struct OwnedMutexGuard {
    /// It borrows the set, and is initialized until it is unlocked or dropped. As a plain field, its
    /// references would have to outlive any call that takes this by value.
    guard: MaybeUninit<MutexGuard<'static>>,
    /// `None` once the guard is gone.
    mutexes: Option<Arc<Mutexes>>,
}

impl Drop for OwnedMutexGuard {
    fn drop(&mut self) {
        self.release(drop);
    }
}

impl OwnedMutexGuard {
    /// [`Context::lock`] on the default context if it `waits`, and else
    /// [`Context::try_lock`].
    pub fn acquire(
        mutexes: Arc<Mutexes>,
        owner: usize,
        index: usize,
        waits: bool,
    ) -> Result<Option<Self>> {
        // SAFETY: only the guard keeps this reference, and it is dropped before the `Arc` beside it.
        let set = unsafe { &*Arc::as_ptr(&mutexes) };
        let context = &set.allocation.context;
        let guard = match waits {
            true => Some(context.lock(set, owner, index)?),
            false => context.try_lock(set, owner, index)?,
        };
        Ok(guard.map(|guard| Self {
            guard: MaybeUninit::new(guard),
            mutexes: Some(mutexes),
        }))
    }

    /// As [`MutexGuard::unlock`].
    pub fn unlock(mut self) -> Result<()> {
        self.release(MutexGuard::unlock).unwrap_or(Ok(()))
    }

    fn release<R>(&mut self, end: impl FnOnce(MutexGuard<'static>) -> R) -> Option<R> {
        let _mutexes = self.mutexes.take()?;
        // SAFETY: the guard is there for as long as the set is, which outlives `end`.
        Some(end(unsafe { self.guard.assume_init_read() }))
    }
}
