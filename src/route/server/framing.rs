//! A message endpoint with a bounded buffer each way, and streaming payloads through it.

use std::io;
use std::sync::Arc;

use super::buffers::{BufferPool, ByteQueue};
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
    let run = (region.bytes() - position >= UNBUFFERED_BYTES).then(|| region.run_at(position));
    run.filter(|run| run.len() >= UNBUFFERED_BYTES)
}

pub(super) struct Framing {
    pub(super) link: Watched<dyn MessageEndpoint>,
    pub(super) inbox: ByteQueue,
    pub(super) outbox: ByteQueue,
    /// What is left of this step. A short send or receive ends it, since the next would move nothing.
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
    pub(super) fn send(&mut self, more: Span, mut part: LongPart) -> io::Result<usize> {
        part.has_more |= more.len() > self.may_send;
        let more = more.slice(..more.len().min(self.may_send));
        let queued = self.outbox.bytes().len();
        if self.may_send == 0 || queued + more.len() == 0 {
            return Ok(0);
        }
        let sent = (self.link.endpoint).send_part([self.outbox.bytes().into(), more], part)?;
        let is_short = sent < queued + more.len();
        self.may_send = if is_short {
            0
        } else {
            self.may_send.saturating_sub(sent)
        };
        self.messages += u64::from(sent > 0);
        self.moved |= sent > 0;
        self.outbox.consume(sent.min(queued));
        Ok(sent.saturating_sub(queued))
    }

    /// Sends what it can of the outbox.
    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.send((&[][..]).into(), LongPart::default()).map(drop)
    }

    /// Whether the outbox has room for `bytes`, if need be after sending some of it. The caller
    /// adds them, now or as soon as it can.
    #[inline]
    pub(super) fn make_room(&mut self, bytes: usize) -> io::Result<bool> {
        self.outbox.reserve()?;
        if self.outbox.room() < bytes {
            let (is_lent, has_more) = (false, true);
            self.send((&[][..]).into(), LongPart { is_lent, has_more })?;
        }
        Ok(self.outbox.room() >= bytes)
    }

    /// Moves `position` through `payload` as far as it can, and returns whether it is at the end.
    /// The last part may stay in the outbox. If `is_lent`, the payload may be read until it arrives.
    pub(super) fn emit(
        &mut self,
        payload: &Payload,
        position: &mut usize,
        is_lent: bool,
    ) -> io::Result<bool> {
        #[cfg(feature = "cuda")]
        if let Payload::Staged(stage) = payload {
            return self.emit_staged(stage, position);
        }
        let total = payload.bytes();
        while *position < total {
            let rest = total - *position;
            let moved = match payload
                .region()
                .and_then(|region| long_run(region, *position))
            {
                Some(run) => {
                    let has_more = run.len() < rest;
                    self.send(run, LongPart { is_lent, has_more })?
                }
                None => {
                    self.make_room(rest.min(UNBUFFERED_BYTES))?;
                    let bytes = portion(rest, self.outbox.room());
                    (self.outbox).fill(bytes, |room| payload.pack(*position, room));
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
        let is_short = received < offered;
        self.may_receive = if is_short {
            0
        } else {
            self.may_receive.saturating_sub(received)
        };
        self.moved |= received > 0;
    }

    /// Reads into the inbox, and returns whether anything came.
    pub(super) fn receive(&mut self) -> io::Result<bool> {
        if self.may_receive == 0 {
            return Ok(false);
        }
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
