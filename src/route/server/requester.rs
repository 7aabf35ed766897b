//! The origin's half of a connection: it encodes requests, and takes their replies.

use std::collections::VecDeque;
use std::io;

use super::buffers::ByteQueue;
use super::framing::{Framing, Lending};
use super::protocol::{Flags, MAX_UNANSWERED_BYTES, Refusal, ShortWrite, Task, reply};
use crate::route::region::Payload;
use crate::route::request::{Completion, Request};

struct ExpectedReply {
    number: u64,
    /// The length of the request's header, which the server keeps until it has replied.
    header_bytes: usize,
    /// Where the reply's payload goes.
    into: Payload,
}

#[derive(Default)]
pub(super) struct Requester {
    expected: VecDeque<ExpectedReply>,
    unanswered_bytes: usize,
    applied: u64,
    /// A request has started, so nothing else may be sent until its end.
    pub(super) is_sending: bool,
    /// How much of the first expected payload is here, once the start of its reply is.
    received: Option<usize>,
}

impl Requester {
    pub(super) fn completion(&self) -> Completion {
        Completion {
            applied: self.applied,
            promised: self
                .expected
                .back()
                .map_or(self.applied, |last| last.number),
            unanswered: self.expected.front().map(|first| first.number),
        }
    }

    pub(super) fn is_receiving(&self) -> bool {
        self.received.is_some()
    }

    /// Whether the next request has to wait for replies.
    pub(super) fn is_far_ahead(&self) -> bool {
        !self.is_sending && self.unanswered_bytes >= MAX_UNANSWERED_BYTES
    }

    /// Encodes as much of `request` as there is room for, and returns whether that was all.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        framing: &mut Framing,
        request: &mut Request,
    ) -> io::Result<bool> {
        let lending = match request.terms.lends_source(request.local.bytes()) {
            true => Lending::Source,
            false => Lending::Nothing,
        };
        let Request {
            task,
            local,
            posted,
            ..
        } = request;
        let is_write = matches!(task, Task::Write { .. });
        let into = Some(&*local).filter(|local| !is_write && local.is_in_place());
        let wants_reply = request.terms.acknowledged || into.is_some();
        let header_bytes = task.encoded_bytes();
        if posted.is_none() {
            if !framing.make_room(header_bytes)? {
                return Ok(false);
            }
            let flags = Flags {
                wants_reply,
                fetches: into.is_some(),
                has_all_replies: self.expected.is_empty(),
            };
            task.encode(
                flags,
                #[inline(always)]
                |part| framing.outbox.append(part),
            );
        }
        let position = posted.get_or_insert(0);
        self.is_sending = is_write && !framing.emit(local, position, lending)?;
        if wants_reply && !self.is_sending {
            let into = into.cloned().unwrap_or(Payload::NONE);
            self.expect(request.number, header_bytes, into);
        }
        Ok(!self.is_sending)
    }

    /// Encodes all of `write` if the outbox has room for that, and returns whether it has.
    #[inline(always)]
    pub(super) fn post_short(
        &mut self,
        outbox: &mut ByteQueue,
        write: &ShortWrite,
        (number, wants_reply): (u64, bool),
    ) -> io::Result<bool> {
        let task = write.task();
        let header_bytes = task.encoded_bytes();
        let bytes = header_bytes + write.payload.len();
        if !outbox.has_room(bytes)? {
            return Ok(false);
        }
        let flags = Flags {
            wants_reply,
            fetches: false,
            has_all_replies: self.expected.is_empty(),
        };
        task.encode(
            flags,
            #[inline(always)]
            |part| outbox.append(part),
        );
        outbox.fill(write.payload.len(), |it| _ = it.copy_from(write.payload));
        if wants_reply {
            self.expect(number, header_bytes, Payload::NONE);
        }
        Ok(true)
    }

    #[inline(always)]
    fn expect(&mut self, number: u64, header_bytes: usize, into: Payload) {
        self.expected.push_back(ExpectedReply {
            number,
            header_bytes,
            into,
        });
        self.unanswered_bytes += header_bytes;
    }

    /// Takes as much of the next reply as has come, and returns whether that was all.
    #[inline(always)]
    pub(super) fn take_reply(&mut self, framing: &mut Framing) -> io::Result<bool> {
        if self.received.is_none() {
            let start_bytes =
                reply(self.expected.front().map_or(0, |next| next.into.bytes())).len();
            loop {
                if let Some(refusal) = Refusal::in_reply(framing.inbox.bytes()) {
                    return Err(io::Error::other(format!(
                        "its server refused a request: {refusal}"
                    )));
                } else if framing.inbox.bytes().len() >= start_bytes {
                    break framing.inbox.consume(start_bytes);
                } else if !framing.receive()? {
                    return Ok(false);
                }
            }
        }
        let expected = self.expected.front();
        let expected = expected.ok_or_else(|| io::Error::other("it sent a reply to no request"))?;
        let position = self.received.get_or_insert(0);
        if !framing.absorb(&expected.into, position, || None)? {
            return Ok(false);
        }
        (self.applied, self.received) = (expected.number, None);
        self.unanswered_bytes -= expected.header_bytes;
        self.expected.pop_front();
        Ok(true)
    }
}
