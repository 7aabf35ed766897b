//! One context's dealings with one other node: its fence state across the routes that lead there.
//!
//! Each route keeps its own operations in order. Before an operation takes one route, the writes to
//! its target on the other are completed.

use super::rdma::Direct;
use super::server::{Channel, Failure};
use super::{Action, FenceScope, Mode, Place, Runtime, SignalOp, Target, Ticket, Transfer};
use crate::memory::{AtomicOp, Key, Shift};
use crate::{Error, Result};

/// A set of the node's ranks. Some share a bit, which costs at worst a needless fence.
#[derive(Clone, Copy, Default)]
struct Ranks(u64);

impl Ranks {
    fn bit(target: Target) -> u64 {
        1 << (target.world_rank() % 64)
    }

    fn add(&mut self, target: Target) {
        self.0 |= Self::bit(target);
    }

    /// Empties the set if it has `target`, and returns whether it had.
    fn take_if_has(&mut self, target: Target) -> bool {
        let has = self.0 & Self::bit(target) != 0;
        self.0 = if has { 0 } else { self.0 };
        has
    }
}

pub(super) struct Peer {
    node: usize,
    /// Operations are numbered from 1, whichever route they take.
    issued: u64,
    server: Option<Channel>,
    direct: Option<Box<Direct>>,
    /// The targets of the program's writes on each route since its last fence.
    written_by_server: Ranks,
    written_directly: Ranks,
    /// Why the node cannot be reached. Operations may have been lost, so this never clears.
    failure: Option<String>,
}

impl Peer {
    pub(super) fn new(node: usize) -> Self {
        Self {
            node,
            issued: 0,
            server: None,
            direct: None,
            written_by_server: Ranks::default(),
            written_directly: Ranks::default(),
            failure: None,
        }
    }

    /// Whether a fence has nothing to do or to report.
    pub(super) fn is_idle(&self) -> bool {
        self.failure.is_none()
            && self.server.as_ref().is_none_or(Channel::is_idle)
            && self.direct.as_deref().is_none_or(Direct::is_idle)
    }

    /// Runs `step` unless the peer has failed. A failure drops the routes, and with them every
    /// pointer to the program's buffers.
    fn attempt<R>(
        &mut self,
        runtime: &Runtime,
        step: impl FnOnce(&mut Self) -> Result<R, Failure>,
    ) -> Result<R> {
        let cause = match &self.failure {
            Some(cause) => cause.clone(),
            None => match step(self) {
                Ok(result) => return Ok(result),
                Err(cause) => cause.to_string(),
            },
        };
        self.disconnect();
        self.failure = Some(cause.clone());
        Err(Error::Link {
            peer: runtime.topology.name_node(self.node),
            cause,
        })
    }

    /// Runs `step` on the server's channel, if there is one.
    fn on_open<R: Default>(
        &mut self,
        runtime: &Runtime,
        step: impl FnOnce(&mut Channel) -> Result<R, Failure>,
    ) -> Result<R> {
        self.attempt(runtime, |peer| {
            peer.server.as_mut().map_or_else(|| Ok(R::default()), step)
        })
    }

    /// Runs `step` on the queue pair, if there is one.
    fn on_direct<R: Default>(
        &mut self,
        runtime: &Runtime,
        step: impl FnOnce(&mut Direct) -> Result<R, Failure>,
    ) -> Result<R> {
        self.attempt(runtime, |peer| {
            peer.direct
                .as_deref_mut()
                .map_or_else(|| Ok(R::default()), step)
        })
    }

    /// Keeps a request of the program's from overtaking its direct writes to `target`.
    fn switch_to_server(
        &mut self,
        runtime: &Runtime,
        target: Target,
        mode: Mode,
        writes: bool,
    ) -> Result<()> {
        if mode == Mode::Internal {
            return Ok(());
        }
        if writes {
            self.written_by_server.add(target);
        }
        if self.written_directly.take_if_has(target) {
            self.start_direct_fence(runtime)?;
            self.finish_direct_fence(runtime)?;
        }
        Ok(())
    }

    /// Keeps a direct operation from overtaking the writes to `target` that the server has yet to do.
    fn switch_to_direct(&mut self, runtime: &Runtime, target: Target, writes: bool) -> Result<()> {
        if writes {
            self.written_directly.add(target);
        }
        if self.written_by_server.take_if_has(target) {
            self.on_open(runtime, |channel| {
                channel.fence(runtime, FenceScope::Program)
            })?;
        }
        Ok(())
    }

    fn start_direct_fence(&mut self, runtime: &Runtime) -> Result<()> {
        if self.on_direct(runtime, |direct| direct.start_fence(&runtime.waiter))? {
            runtime.counters.fence();
        }
        Ok(())
    }

    fn finish_direct_fence(&mut self, runtime: &Runtime) -> Result<()> {
        self.on_direct(runtime, |direct| direct.finish_fence(&runtime.waiter))
    }

    /// # Safety
    /// As for `transfer`, and the adapter takes it.
    unsafe fn transfer_directly(
        &mut self,
        runtime: &Runtime,
        transfer: &Transfer,
        mode: Mode,
    ) -> Result<Ticket> {
        let is_put = matches!(transfer.action, Action::Put);
        self.switch_to_direct(runtime, transfer.remote.target, is_put)?;
        let staged = self.attempt(runtime, |peer| {
            let (adapter, waiter) = (runtime.adapter.as_ref(), &runtime.waiter);
            let connect =
                || Direct::connect(adapter.expect("it took the transfer"), waiter, peer.node);
            let direct = match &mut peer.direct {
                Some(direct) => direct,
                none => none.insert(Box::new(connect()?)),
            };
            peer.issued += 1;
            // SAFETY: the caller's promise.
            unsafe { direct.transfer(waiter, peer.issued, transfer, mode) }
        })?;
        runtime.counters.rdma_bytes(transfer.shape.bytes(), staged);
        if let Some(SignalOp { word, op }) = &transfer.signal {
            // Signals are atomics, which only a CPU does.
            self.switch_to_server(runtime, word.target, mode, true)?;
            // SAFETY: nothing is fetched.
            return self.request(runtime, mode, true, |channel, number| unsafe {
                channel.atomic(runtime, number, word, op, std::ptr::null_mut(), mode)
            });
        }
        Ok(if mode == Mode::Blocking {
            Ticket::DONE
        } else {
            Ticket::new(self.node, self.issued)
        })
    }

    /// Numbers an operation and has `send` hand it to the server.
    fn request(
        &mut self,
        runtime: &Runtime,
        mode: Mode,
        urgent: bool,
        send: impl FnOnce(&mut Channel, u64) -> Result<(), Failure>,
    ) -> Result<Ticket> {
        runtime.check_running()?;
        self.attempt(runtime, |peer| {
            let channel = match &mut peer.server {
                Some(channel) => channel,
                none => none.insert(Channel::connect(runtime, peer.node)?),
            };
            peer.issued += 1;
            send(channel, peer.issued)?;
            match mode {
                Mode::Blocking | Mode::Internal => {
                    return channel.wait(runtime, peer.issued).map(|()| Ticket::DONE);
                }
                Mode::NonBlocking if urgent => channel.push(runtime)?,
                Mode::NonBlocking | Mode::Aggregate => {}
            }
            Ok(Ticket::new(peer.node, peer.issued))
        })
    }

    /// # Safety
    /// As for `Router::submit`; the transfer has been checked.
    pub(super) unsafe fn transfer(
        &mut self,
        runtime: &Runtime,
        transfer: &Transfer,
        mode: Mode,
    ) -> Result<Ticket> {
        if runtime.goes_directly(transfer, mode) {
            runtime.check_running()?;
            // SAFETY: the caller's promise.
            return unsafe { self.transfer_directly(runtime, transfer, mode) };
        }
        let is_get = matches!(transfer.action, Action::Get);
        self.switch_to_server(runtime, transfer.remote.target, mode, !is_get)?;
        let urgent = is_get || transfer.signal.is_some();
        // SAFETY: the caller's promise.
        self.request(runtime, mode, urgent, |channel, number| unsafe {
            channel.transfer(runtime, number, transfer, mode)
        })
    }

    /// # Safety
    /// As for `Router::announce`; the transfer has been checked, and is for the server.
    pub(super) unsafe fn announce<'a>(
        &mut self,
        runtime: &'a Runtime,
        transfer: &Transfer,
    ) -> Result<Option<Shift<'a>>> {
        let mut shift = None;
        self.request(runtime, Mode::Internal, true, |channel, number| {
            // SAFETY: the caller's promise.
            unsafe { channel.transfer(runtime, number, transfer, Mode::Internal) }?;
            let started = runtime.waiter.start_shift();
            // If the link has no room, `request` goes on to wait, and may sleep.
            shift = channel.test(runtime, number)?.then_some(started).flatten();
            Ok(())
        })?;
        Ok(shift)
    }

    /// # Safety
    /// As for `Router::atomic`; the word has been checked.
    pub(super) unsafe fn atomic(
        &mut self,
        runtime: &Runtime,
        word: &Place,
        op: &AtomicOp,
        previous: *mut u8,
        mode: Mode,
    ) -> Result<Ticket> {
        self.switch_to_server(runtime, word.target, mode, true)?;
        // SAFETY: the caller's promise.
        self.request(
            runtime,
            mode,
            !previous.is_null(),
            |channel, number| unsafe { channel.atomic(runtime, number, word, op, previous, mode) },
        )
    }

    pub(super) fn release(&mut self, runtime: &Runtime, key: Key) -> Result<bool> {
        let mut last = 0;
        // SAFETY: the request blocks until `last` is written or the channel is dropped.
        self.request(runtime, Mode::Internal, true, |channel, number| unsafe {
            channel.release(runtime, number, key, &raw mut last)
        })?;
        Ok(last != 0)
    }

    pub(super) fn latest(&self) -> Ticket {
        Ticket::new(self.node, self.issued)
    }

    fn number(&self, ticket: Ticket) -> u64 {
        if ticket == Ticket::ALL {
            self.issued
        } else {
            ticket.sequence(self.issued)
        }
    }

    pub(super) fn test(&mut self, runtime: &Runtime, ticket: Ticket) -> Result<bool> {
        let number = self.number(ticket);
        let unfinished = self.on_open(runtime, |channel| Ok(!channel.test(runtime, number)?))?;
        let in_flight = self.on_direct(runtime, |direct| Ok(!direct.test(number)?))?;
        Ok(!unfinished && !in_flight)
    }

    pub(super) fn wait(&mut self, runtime: &Runtime, ticket: Ticket) -> Result<()> {
        let number = self.number(ticket);
        self.on_open(runtime, |channel| channel.wait(runtime, number))?;
        self.on_direct(runtime, |direct| direct.wait(&runtime.waiter, number))
    }

    pub(super) fn flush(&mut self, runtime: &Runtime) -> Result<()> {
        self.on_open(runtime, |channel| channel.settle(runtime))?;
        self.on_direct(runtime, |direct| direct.settle(&runtime.waiter))
    }

    /// Sends what `fence` would send, without waiting.
    pub(super) fn start_fence(&mut self, runtime: &Runtime, scope: FenceScope) -> Result<()> {
        self.start_direct_fence(runtime)?;
        self.on_open(runtime, |channel| channel.start_fence(runtime, scope))
    }

    pub(super) fn fence(&mut self, runtime: &Runtime, scope: FenceScope) -> Result<()> {
        self.start_direct_fence(runtime)?;
        self.on_open(runtime, |channel| channel.fence(runtime, scope))?;
        (self.written_by_server, self.written_directly) = Default::default();
        self.finish_direct_fence(runtime)
    }

    pub(super) fn disconnect(&mut self) {
        (self.server, self.direct) = (None, None);
    }
}
