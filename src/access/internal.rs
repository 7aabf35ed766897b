//! The library's own messages and waits. Statistics, tools and a program's fences ignore them.

use super::buffer::{Lend, with_transfer};
use super::transfer::signal_op;
use super::{Bytes, Context, Remote};
use crate::progress::Wakeup;
use crate::route::{Action, Mode, Transfer};
use crate::{Result, Signal};

/// A put with a signal. Those to one rank arrive in order.
pub(crate) struct InternalPut<'a> {
    pub to: Remote<'a, u8>,
    pub from: Bytes<'a>,
    pub word: Remote<'a, u64>,
    pub signal: Signal,
}

impl InternalPut<'_> {
    #[inline(always)]
    fn with_transfer(mut self, run: impl FnOnce(Transfer) -> Result<()>) -> Result<()> {
        let signal = signal_op(self.word, self.signal)?;
        with_transfer(Action::Put, self.to, self.from.lend(), signal, run)
    }
}

impl Context {
    pub(crate) fn put_internal(&self, put: InternalPut) -> Result<()> {
        put.with_transfer(|transfer| self.router.run(transfer, Mode::Internal))
    }

    /// [`put_internal`](Self::put_internal), then [`wait_internal`](Self::wait_internal) for the
    /// target's answer, which this thread receives itself rather than have another woken for it.
    #[inline(always)]
    pub(crate) fn exchange_internal(
        &self,
        put: InternalPut,
        what: &dyn Fn() -> String,
        ready: impl FnMut() -> bool,
    ) -> Result<()> {
        let _driver = self.runtime().waiter.drive();
        put.with_transfer(
            #[inline(always)]
            |transfer| self.router.exchange(transfer),
        )?;
        self.wait_internal(what, ready)
    }

    /// Waits until `ready`, which reads local memory. Whoever changes that wakes this rank: by a
    /// signal, an atomic, or [`wake`](Self::wake).
    #[inline]
    pub(crate) fn wait_internal(
        &self,
        what: &dyn Fn() -> String,
        ready: impl FnMut() -> bool,
    ) -> Result<()> {
        (self.runtime().waiter).until(Wakeup::Members, what, ready)
    }

    /// Sends the writes that are held back, as must be done before waiting for another rank.
    #[inline]
    pub(crate) fn flush(&self) -> Result<()> {
        self.router.flush()
    }

    /// Call after a direct store that `rank`, on this node, may be waiting for.
    #[inline]
    pub(crate) fn wake(&self, rank: usize) {
        let member = &self.group.members[rank];
        if member.is_local() {
            let block = self.runtime().arena.block(member.column().into());
            block.doorbell.ring();
        }
    }
}
