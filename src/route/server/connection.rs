//! Both halves of a connection on one endpoint, and when its buffered messages are sent.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::framing::Framing;
use super::protocol::{Flags, Purpose, REPLY, REPLY_BYTES, Refusal, ShortWrite, Task};
use super::requester::Requester;
use super::responder::Responder;
use crate::boot::Lease;
use crate::progress::{Source, Watched};
use crate::route::network::Network;
use crate::route::request::{Channel, Completion, Request, Terms, Urgency};
use crate::route::stats::Counters;
use crate::transport::{Interest, MessageEndpoint};

/// How long a small request waits for the rest of its burst.
const BURST_TIME: Duration = Duration::from_micros(300);
/// A longer burst leaves in parts, so that its target works on one while the next is being made.
const BURST_BYTES: usize = 8 << 10;
/// How long an aggregate that nobody waits for goes on gathering.
const GATHERING_TIME: Duration = Duration::from_millis(100);
/// The most that moves each way in one step, after which other connections get their turn. Long
/// steps stream a quarter faster, but a small operation may have to wait for one.
const LONG_STEP_BYTES: usize = 1 << 20;
const SHORT_STEP_BYTES: usize = 128 << 10;
/// Bulk connections take this many short steps after a small operation, since more may follow.
const SHORT_STEPS: u32 = 16;

pub(in crate::route) struct Connection {
    framing: Framing,
    requester: Requester,
    responder: Responder,
    /// That of the most urgent message in the outbox.
    urgency: Option<Urgency>,
    /// When the outbox is sent if nothing in it is urgent.
    deadline: Option<Instant>,
    /// The engine has been told of `deadline` since it last polled.
    is_timed: bool,
    /// The last request was not posted whole for lack of room.
    needs_room: bool,
    /// Whether what is being sent holds a request. The statistics do not count replies.
    has_request: bool,
    /// The other end may send requests at any time.
    is_serving: bool,
    /// What the endpoint has taken arrives without further calls.
    is_flushed: bool,
    is_bulk: bool,
    /// Only a hint, so updates may race.
    short_steps: Arc<AtomicU32>,
    counters: Arc<Counters>,
}

impl Connection {
    /// The end that has accepted.
    pub(super) fn new(network: &Network, link: Watched<dyn MessageEndpoint>) -> Self {
        Self {
            framing: Framing::new(link, network.buffers.clone(), LONG_STEP_BYTES),
            requester: Requester::default(),
            responder: Responder::new(
                network.arena.clone(),
                network.relay.clone(),
                network.server_delay,
            ),
            urgency: None,
            deadline: None,
            is_timed: false,
            needs_room: false,
            has_request: false,
            is_serving: true,
            is_flushed: true,
            is_bulk: false,
            short_steps: network.short_steps.clone(),
            counters: network.counters.clone(),
        }
    }

    /// The end that connects.
    pub(in crate::route) fn open(
        network: &Network,
        link: Watched<dyn MessageEndpoint>,
        purpose: Purpose,
    ) -> io::Result<Self> {
        let mut connection = Self::new(network, link);
        connection.framing.outbox.reserve()?;
        Task::Greeting(purpose).encode(Flags::default(), |part| {
            connection.framing.outbox.append(part)
        });
        // Otherwise the greeting goes with the first request.
        connection.urgency =
            matches!(purpose, Purpose::Shared | Purpose::CallBack).then_some(Urgency::Now);
        connection.is_serving = purpose == Purpose::Shared;
        connection.is_bulk = purpose == Purpose::Bulk;
        Ok(connection)
    }

    /// Whether `cause` is no more than the origin closing the connection.
    pub(super) fn may_end_with(&self, cause: &io::Error) -> bool {
        cause.kind() == io::ErrorKind::UnexpectedEof
            || cause.kind() == io::ErrorKind::ConnectionReset && self.responder.has_farewell
    }

    pub(super) fn take_greeting(&mut self) -> Option<Purpose> {
        (self.responder.greeting.take()).inspect(|&purpose| self.is_bulk = purpose == Purpose::Bulk)
    }

    /// Takes one message, and returns whether all of it had come.
    fn take_message(&mut self) -> io::Result<bool> {
        let Self {
            framing,
            requester,
            responder,
            ..
        } = self;
        let between_messages = !requester.is_receiving() && !responder.is_receiving();
        if between_messages && framing.inbox.bytes().is_empty() && !framing.receive()? {
            return Ok(false);
        }
        if requester.is_receiving() || between_messages && framing.inbox.bytes()[0] == REPLY {
            // The requests that were held back behind this reply's can go now.
            self.urgency = self.urgency.map(|held| {
                if held == Urgency::Soon {
                    Urgency::Now
                } else {
                    held
                }
            });
            return requester.take_reply(framing);
        }
        let queued = framing.outbox.bytes().len();
        let is_whole = responder.take_request(framing, !requester.is_sending)?;
        if framing.outbox.bytes().len() > queued {
            self.urgency = Some(Urgency::Now);
        }
        self.send_replies().map(|()| is_whole)
    }

    #[inline(always)]
    fn send_replies(&mut self) -> io::Result<()> {
        if self.responder.has_replies() && !self.requester.is_sending {
            self.urgency = Some(Urgency::Now);
            self.responder.send_replies(&mut self.framing)?;
        }
        Ok(())
    }

    /// Notes the `urgency` of a request that has just been added to the outbox.
    #[inline(always)]
    fn raise_urgency(&mut self, mut urgency: Urgency) {
        if urgency == Urgency::Soon && self.framing.outbox.bytes().len() >= BURST_BYTES {
            urgency = Urgency::Now;
        }
        if Some(urgency) > self.urgency {
            self.urgency = Some(urgency);
            self.is_timed = false;
            self.deadline = match urgency {
                Urgency::Gathered => Some(Instant::now() + GATHERING_TIME),
                Urgency::Soon => Some(Instant::now() + BURST_TIME),
                Urgency::Now => None,
            };
        }
    }

    /// Tells the origin why its request was refused, if that can be done between two messages.
    fn report(&mut self, error: io::Error) -> io::Error {
        let Some(&refusal) = error
            .get_ref()
            .and_then(|inner| inner.downcast_ref::<Refusal>())
        else {
            return error;
        };
        let is_sending = self.requester.is_sending || self.responder.is_sending();
        if !is_sending && self.framing.make_room(REPLY_BYTES).unwrap_or(false) {
            self.framing.outbox.append(&refusal.reply());
            let _ = self.framing.flush();
        }
        io::Error::other(format!("a request was refused: {refusal}"))
    }
}

impl Channel for Connection {
    fn poll(&mut self) -> io::Result<()> {
        while self.take_message().map_err(|error| self.report(error))? {}
        self.is_timed = false;
        if self
            .deadline
            .is_some_and(|deadline| deadline <= Instant::now())
        {
            self.urgency = Some(Urgency::Now);
        }
        self.send_replies()
    }

    fn post(&mut self, request: &mut Request) -> io::Result<bool> {
        // Replies go first, as their origin is waiting for them.
        self.send_replies()?;
        self.needs_room = false;
        if self.requester.is_far_ahead()
            || self.responder.has_replies() && !self.requester.is_sending
        {
            self.urgency = Some(Urgency::Now);
            return Ok(false);
        }
        let was_answered = self.requester.completion().unanswered.is_none();
        self.has_request = true;
        self.needs_room = !self.requester.post(&mut self.framing, request)?;
        // The first get of a burst goes at once, so that it overlaps with the program's work.
        let is_first_get = was_answered && self.requester.completion().unanswered.is_some();
        self.raise_urgency(match request.terms.urgency {
            _ if self.needs_room => Urgency::Now,
            Urgency::Soon if is_first_get => Urgency::Now,
            urgency => urgency,
        });
        Ok(!self.needs_room)
    }

    fn post_short(&mut self, write: &ShortWrite, number: u64, terms: &Terms) -> io::Result<bool> {
        let (outbox, reply) = (&mut self.framing.outbox, (number, terms.acknowledged));
        let is_posted = !self.responder.has_replies()
            && !self.requester.is_far_ahead()
            && self.requester.post_short(outbox, write, reply)?;
        if is_posted {
            (self.has_request, self.needs_room) = (true, false);
            self.raise_urgency(terms.urgency);
        }
        Ok(is_posted)
    }

    fn flush(&mut self, is_awaited: bool) -> io::Result<bool> {
        self.send_replies()?;
        if self
            .urgency
            .is_some_and(|urgency| is_awaited || urgency == Urgency::Now)
        {
            self.framing.flush()?;
            self.urgency = (!self.framing.outbox.bytes().is_empty()).then_some(Urgency::Now);
            self.deadline = None;
        }
        self.is_flushed = self.framing.link.endpoint.flush()?;
        let messages = std::mem::take(&mut self.framing.messages);
        if self.has_request {
            self.counters.messages(messages);
            self.has_request = self.urgency.is_some();
        }
        let short_steps = self.short_steps.load(Relaxed);
        let is_short = self.is_bulk && short_steps > 0;
        let moved = self.framing.end_step(if is_short {
            SHORT_STEP_BYTES
        } else {
            LONG_STEP_BYTES
        });
        if moved {
            self.framing.link.note_traffic();
            let left = if self.is_bulk {
                short_steps.saturating_sub(1)
            } else {
                SHORT_STEPS
            };
            self.short_steps.store(left, Relaxed);
        }
        Ok(moved)
    }

    fn completion(&self) -> Completion {
        self.requester.completion()
    }

    fn is_serving(&self) -> bool {
        self.is_serving
    }

    fn is_gathering(&self) -> bool {
        self.is_timed && self.urgency.is_some_and(|urgency| urgency < Urgency::Now)
    }

    fn source(&self) -> &Source {
        &self.framing.link.source
    }

    fn lease(&self) -> Option<Lease> {
        self.framing.link.endpoint.lease()
    }

    fn retire(&mut self) {
        self.framing.link.endpoint.retire();
    }

    fn abandon(&mut self) {
        self.framing.link.endpoint.abandon();
    }

    fn arm(&mut self, is_needed: bool) -> io::Result<()> {
        let link = &mut self.framing.link;
        if let Some(deadline) = self.deadline.filter(|_| !self.is_timed) {
            link.source.poll_by(deadline);
            self.is_timed = true;
        }
        if let Some(until) = self.responder.paused_until {
            link.disarm();
            link.source.poll_by(until);
        } else if std::mem::take(&mut self.framing.awaits_device) {
            link.disarm();
            link.source.keep_polling();
        } else if self.urgency == Some(Urgency::Now)
            || self.needs_room
            || self.responder.has_replies()
        {
            link.arm(Interest::ReadWrite)?;
        } else if is_needed || self.is_serving || !self.is_flushed {
            link.arm(Interest::Read)?;
        }
        Ok(())
    }
}
