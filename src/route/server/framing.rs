//! A message endpoint with a bounded buffer each way, and streaming payloads through it.

use std::io;
use std::sync::Arc;

use super::buffers::{BufferPool, ByteQueue};
use super::protocol::Flags;
use crate::memory::{Span, Updater};
use crate::progress::Watched;
use crate::route::region::{GRANULE, Payload, Region};
use crate::transport::{LongPart, MessageEndpoint};

/// From here on, consecutive bytes go between the endpoint and their place without a copy.
pub(in crate::route) const UNBUFFERED_BYTES: usize = 32 << 10;
/// After such bytes only this much is read into the inbox, since the next message is likely to be alike.
const HEAD_BYTES: usize = 1 << 10;

/// How much of the `rest` of a payload to move through `available` bytes of a buffer.
pub(super) fn portion(rest: usize, available: usize) -> usize {
    if rest <= available {
        rest
    } else {
        available - available % GRANULE
    }
}

/// The bytes of `region` from `position` on, if they are worth moving without a copy.
fn long_run(region: &Region, position: usize) -> Option<Span<'static>> {
    let run = (region.bytes() >= UNBUFFERED_BYTES).then(|| region.run_at(position));
    run.filter(|run| run.len() >= UNBUFFERED_BYTES || region.is_contiguous())
}

/// What the endpoint may go on reading until the other end has received it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lending {
    Nothing,
    Source,
    /// The source, and the outbox too, since the origin says when it has a reply.
    Reply,
}

/// What is left of a step's `budget` once `moved` of `offered` bytes have moved. A short send or
/// receive ends the step, since the next would move nothing.
fn spend(budget: usize, moved: usize, offered: usize) -> usize {
    match moved < offered {
        true => 0,
        false => budget.saturating_sub(moved),
    }
}

pub(super) struct Framing {
    pub(super) link: Watched<dyn MessageEndpoint>,
    pub(super) inbox: ByteQueue,
    pub(super) outbox: ByteQueue,
    /// What is left of this step.
    may_send: usize,
    may_receive: usize,
    /// The last bytes that came went straight to their place.
    was_unbuffered: bool,
    /// Whether a request has advanced in this step, so that whoever awaits it must be woken.
    pub(super) moved: bool,
    /// A payload waits for a GPU, which gives no event, so the connection has to be polled.
    pub(super) awaits_device: bool,
    /// Messages handed to the endpoint since this was last reset.
    pub(super) messages: u64,
}

impl Framing {
    pub(super) fn new(
        link: Watched<dyn MessageEndpoint>,
        buffers: Arc<BufferPool>,
        step_bytes: usize,
    ) -> Self {
        Self {
            link,
            inbox: ByteQueue::new(buffers.clone()),
            outbox: ByteQueue::new(buffers),
            may_send: step_bytes,
            may_receive: step_bytes,
            was_unbuffered: false,
            moved: false,
            awaits_device: false,
            messages: 0,
        }
    }

    /// Starts the next step, in which `step_bytes` may move each way, and returns whether anything
    /// moved in this one.
    pub(super) fn end_step(&mut self, step_bytes: usize) -> bool {
        (self.may_send, self.may_receive) = (step_bytes, step_bytes);
        self.inbox.release_if_idle();
        self.outbox.release_if_idle();
        std::mem::take(&mut self.moved)
    }

    /// Offers the outbox and then `more` to the endpoint, and returns how much of `more` it took.
    #[inline(always)]
    pub(super) fn send(&mut self, more: Span, mut part: LongPart) -> io::Result<usize> {
        part.has_more |= more.len() > self.may_send;
        let more = more.slice(..more.len().min(self.may_send));
        let queued = self.outbox.bytes().len();
        if self.may_send == 0 || queued + more.len() == 0 {
            return Ok(0);
        }
        let sent = (self.link.endpoint).send_part([self.outbox.bytes().into(), more], part)?;
        self.count_sent(sent, queued + more.len());
        self.outbox.consume(sent.min(queued));
        Ok(sent.saturating_sub(queued))
    }

    fn count_sent(&mut self, sent: usize, offered: usize) {
        self.may_send = spend(self.may_send, sent, offered);
        self.messages += u64::from(sent > 0);
        self.moved |= sent > 0;
    }

    /// Sends what it can of a well-filled outbox by reference, if the endpoint gains by that. The
    /// outbox ends within a reply or with one, so the origin will say when it has all of this.
    fn lend_outbox(&mut self, has_more: bool) -> io::Result<()> {
        let (bytes, endpoint) = (self.outbox.bytes(), &mut self.link.endpoint);
        let is_worth = bytes.len() >= UNBUFFERED_BYTES && endpoint.sends_by_reference();
        if !is_worth || self.may_send == 0 || !self.outbox.can_lend() {
            return Ok(());
        }
        let (is_lent, offered) = (true, bytes.len());
        let parts = [bytes[..0].into(), bytes.into()];
        let sent = endpoint.send_part(parts, LongPart { is_lent, has_more })?;
        self.count_sent(sent, offered);
        match sent {
            0 => Ok(()),
            _ => self.outbox.consume_lent(sent),
        }
    }

    /// Sends what it can of the outbox.
    #[inline(always)]
    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.send((&[][..]).into(), LongPart::default()).map(drop)
    }

    /// Whether the outbox has room for `bytes`, if need be after sending some of it. The caller
    /// adds them, now or as soon as it can.
    #[inline(always)]
    pub(super) fn make_room(&mut self, bytes: usize) -> io::Result<bool> {
        if !self.outbox.has_room(bytes)? {
            let (is_lent, has_more) = (false, true);
            self.send((&[][..]).into(), LongPart { is_lent, has_more })?;
        }
        Ok(self.outbox.room() >= bytes)
    }

    /// Moves `position` through `payload` as far as it can, and returns whether it is at the end.
    /// The last part may stay in the outbox.
    #[inline(always)]
    pub(super) fn emit(
        &mut self,
        payload: &Payload,
        position: &mut usize,
        lending: Lending,
    ) -> io::Result<bool> {
        match payload {
            Payload::Copied(_, len) if position == len => Ok(true),
            Payload::Copied(bytes, len) => {
                let has_room = self.make_room(GRANULE)?;
                if has_room {
                    self.outbox.append_start(bytes, *len);
                    *position = *len;
                }
                Ok(has_room)
            }
            Payload::InPlace(region) => self.emit_region(region, position, lending),
            #[cfg(feature = "cuda")]
            Payload::Staged(stage) => self.emit_staged(stage, position),
        }
    }

    fn emit_region(
        &mut self,
        region: &Region,
        position: &mut usize,
        lending: Lending,
    ) -> io::Result<bool> {
        let (total, is_lent) = (region.bytes(), lending != Lending::Nothing);
        while *position < total {
            let rest = total - *position;
            let moved = match long_run(region, *position) {
                Some(run) => {
                    let has_more = run.len() < rest;
                    self.send(run, LongPart { is_lent, has_more })?
                }
                None => {
                    self.make_room(rest.min(UNBUFFERED_BYTES))?;
                    let bytes = portion(rest, self.outbox.room());
                    (self.outbox).fill(bytes, |room| region.pack(*position, room));
                    if lending == Lending::Reply && total >= UNBUFFERED_BYTES {
                        self.lend_outbox(bytes < rest)?;
                    }
                    bytes
                }
            };
            if moved == 0 {
                return Ok(false);
            }
            *position += moved;
        }
        Ok(true)
    }

    fn count_received(&mut self, received: usize, offered: usize) {
        self.may_receive = spend(self.may_receive, received, offered);
        self.moved |= received > 0;
    }

    /// Takes the first `bytes` of a request off the inbox.
    #[inline(always)]
    pub(super) fn take_request(&mut self, bytes: usize, flags: Flags) {
        self.inbox.consume(bytes);
        if flags.has_all_replies {
            self.outbox.take_back();
        }
    }

    /// Reads into the inbox, and returns whether anything came.
    #[inline(always)]
    pub(super) fn receive(&mut self) -> io::Result<bool> {
        match self.may_receive {
            0 => Ok(false),
            _ => self.fill_inbox(),
        }
    }

    #[inline(always)]
    fn fill_inbox(&mut self) -> io::Result<bool> {
        let room = match self.was_unbuffered {
            true => self.inbox.room().min(HEAD_BYTES),
            false => self.inbox.room(),
        };
        let received = (self.inbox).read(room, |into| self.link.endpoint.receive(into))?;
        self.was_unbuffered &= received == 0;
        self.count_received(received, room);
        Ok(received > 0)
    }

    /// Moves `position` through the destination `into` as far as bytes have come, and returns
    /// whether all are in place. With `updater` they are accumulated.
    #[inline(always)]
    pub(super) fn absorb<'a>(
        &mut self,
        into: &Payload,
        position: &mut usize,
        updater: impl Fn() -> Option<Updater<'a>>,
    ) -> io::Result<bool> {
        let region = match into {
            Payload::Copied(..) => return Ok(true),
            Payload::InPlace(region) => region,
            #[cfg(feature = "cuda")]
            Payload::Staged(stage) => return self.absorb_staged(stage, position),
        };
        while *position < region.bytes() {
            let (rest, buffered) = (region.bytes() - *position, self.inbox.bytes());
            let run = long_run(region, *position).filter(|_| updater().is_none());
            self.was_unbuffered |= run.is_some();
            // Emptying the inbox lets the next read of a long run do without it.
            let bytes = run.map_or(portion(rest, buffered.len()), |_| buffered.len().min(rest));
            if bytes > 0 {
                region.store(*position, buffered[..bytes].into(), updater());
                self.inbox.consume(bytes);
                *position += bytes;
            } else if let Some(run) = run.filter(|_| self.may_receive > 0) {
                let run = run.slice(..run.len().min(self.may_receive));
                let received = self.link.endpoint.receive(run)?;
                self.count_received(received, run.len());
                *position += received;
            } else if !self.receive()? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
