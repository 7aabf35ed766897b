//! One context's dealings with one other node: its fence state across the routes that lead there.

use super::server::{Channel, Failure};
use super::{Action, Coverage, Mode, Place, Runtime, Ticket, Transfer};
use crate::memory::{AtomicOp, Key};
use crate::{Error, Result};

pub(super) struct Peer {
    node: usize,
    /// Operations are numbered from 1, whichever route they take.
    issued: u64,
    server: Option<Channel>,
    /// Why the node cannot be reached. Operations may have been lost, so this never clears.
    failure: Option<String>,
}

impl Peer {
    pub(super) fn new(node: usize) -> Self {
        Self {
            node,
            issued: 0,
            server: None,
            failure: None,
        }
    }

    /// Whether a fence has nothing to do or to report.
    pub(super) fn is_idle(&self) -> bool {
        self.failure.is_none() && self.server.as_ref().is_none_or(Channel::is_idle)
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
    /// As for `Stream::submit`; the transfer has been checked.
    pub(super) unsafe fn transfer(
        &mut self,
        runtime: &Runtime,
        transfer: &Transfer,
        mode: Mode,
    ) -> Result<Ticket> {
        let urgent = matches!(transfer.action, Action::Get) || transfer.notice.is_some();
        // SAFETY: the caller's promise.
        self.request(runtime, mode, urgent, |channel, number| unsafe {
            channel.transfer(runtime, number, transfer, mode)
        })
    }

    /// # Safety
    /// As for `Stream::atomic`; the word has been checked.
    pub(super) unsafe fn atomic(
        &mut self,
        runtime: &Runtime,
        word: &Place,
        op: &AtomicOp,
        previous: *mut u8,
        mode: Mode,
    ) -> Result<Ticket> {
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
        Ok(!unfinished)
    }

    pub(super) fn wait(&mut self, runtime: &Runtime, ticket: Ticket) -> Result<()> {
        let number = self.number(ticket);
        self.on_open(runtime, |channel| channel.wait(runtime, number))
    }

    pub(super) fn flush(&mut self, runtime: &Runtime) -> Result<()> {
        self.on_open(runtime, |channel| channel.settle(runtime))
    }

    /// Sends what `fence` would send, without waiting.
    pub(super) fn start_fence(&mut self, runtime: &Runtime, coverage: Coverage) -> Result<()> {
        self.on_open(runtime, |channel| channel.start_fence(runtime, coverage))
    }

    pub(super) fn fence(&mut self, runtime: &Runtime, coverage: Coverage) -> Result<()> {
        self.on_open(runtime, |channel| channel.fence(runtime, coverage))
    }

    pub(super) fn disconnect(&mut self) {
        self.server = None;
    }
}
