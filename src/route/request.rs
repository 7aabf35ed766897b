//! An operation on another node, from its submission until its lane has posted all of it.

use std::io;
use std::ops::Range;

use super::region::{Payload, Region, Side};
use super::select::LANES;
use super::server::UNBUFFERED_BYTES;
use super::server::protocol::{MAX_PIECES, PADDED_FROM, RemoteSide, ShortWrite, Task, WordOp};
use super::{Action, Rmw, Shape, Transfer};
use crate::boot::Lease;
use crate::progress::Source;

/// When a request that has been posted to a data server is sent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Urgency {
    /// When it is waited for, with the rest of its aggregate.
    Gathered,
    /// After a moment in which the rest of a burst can join it.
    Soon,
    Now,
}

/// What the order rules ask of a request.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    /// For each lane, the request that must have taken effect before this one starts.
    pub(super) after: [u64; LANES],
    /// Whether the target is to confirm this request and the lane's earlier ones.
    pub(super) acknowledged: bool,
    pub(super) urgency: Urgency,
}

impl Terms {
    pub(super) const NONE: Self = Self {
        after: [0; LANES],
        acknowledged: false,
        urgency: Urgency::Now,
    };

    /// Whether a source of `bytes` stays in use until the target's reply, so that it need not be copied.
    #[inline(always)]
    pub(super) fn lends_source(&self, bytes: usize) -> bool {
        self.acknowledged && bytes >= UNBUFFERED_BYTES
    }
}

impl<'a> ShortWrite<'a> {
    /// `transfer`, if it is one from host memory.
    #[inline(always)]
    pub(super) fn of(transfer: &Transfer<'_, 'a>) -> Option<Self> {
        let payload = (transfer.contiguous_source()).filter(|it| it.len() < PADDED_FROM)?;
        Some(Self {
            key: transfer.remote.target.key(),
            offset: transfer.remote.offset,
            update: match transfer.action {
                Action::Accumulate(update) => Some(*update),
                _ => None,
            },
            signal: (transfer.signal).map(|signal| WordOp::new(&signal.word, signal.op)),
            payload,
        })
    }
}

pub(super) struct Request {
    /// What the target is to do.
    pub(super) task: Task,
    /// The source of a write, or the destination of what is fetched.
    pub(super) local: Payload,
    /// The cursor: how much of the payload has been posted, once the request has started.
    pub(super) posted: Option<usize>,
    /// The ticket's number. Those of one node count from 1, whichever lanes they take.
    pub(super) number: u64,
    pub(super) terms: Terms,
}

impl Request {
    #[inline(always)]
    pub(super) fn new(task: Task, local: Payload) -> Self {
        Self {
            task,
            local,
            posted: None,
            number: 0,
            terms: Terms::NONE,
        }
    }

    /// Has the target confirm the lane's requests up to `number`.
    pub(super) fn fence(number: u64) -> Self {
        let mut fence = Self::new(Task::Nothing, Payload::NONE);
        (fence.number, fence.terms.acknowledged) = (number, true);
        fence
    }

    /// A fence after which the connection is closed.
    pub(super) fn farewell(number: u64) -> Self {
        let task = Task::Farewell;
        Self {
            task,
            ..Self::fence(number)
        }
    }

    pub(super) fn atomic(rmw: &Rmw<'_, 'static>) -> Self {
        let local = Region::fetched(rmw).map_or(Payload::NONE, Payload::InPlace);
        Self::new(Task::Atomic(WordOp::new(&rmw.word, rmw.op)), local)
    }

    /// Hands `issue` the requests for `transfer`. The last one carries `signal`.
    #[inline(always)]
    pub(super) fn all_of<R>(
        transfer: &Transfer<'_, 'static>,
        signal: Option<WordOp>,
        issue: impl FnOnce(&mut [Self]) -> R,
    ) -> R {
        match transfer.shape {
            // The target has no time to spare for a transposition, so the origin does it.
            Shape::Strided(plan) if let Some(sorted) = transfer.in_remote_order(plan) => {
                let shape = Shape::of(&sorted);
                let sorted = Transfer { shape, ..*transfer };
                issue(&mut [Self::transfer(&sorted, 0..1, signal)])
            }
            Shape::Vector(list) if list.bytes() > 0 => {
                issue(&mut Self::batches(transfer, list.count(), signal))
            }
            _ => issue(&mut [Self::transfer(transfer, 0..1, signal)]),
        }
    }

    /// The request for `transfer`. Of an address list it takes only `pieces`.
    #[inline(always)]
    pub(super) fn transfer(
        transfer: &Transfer<'_, 'static>,
        pieces: Range<usize>,
        signal: Option<WordOp>,
    ) -> Self {
        let is_get = matches!(transfer.action, Action::Get);
        let (side, skipped) = Side::of(transfer.shape, is_get, pieces.clone());
        let remote = RemoteSide {
            key: transfer.remote.target.key(),
            offset: transfer.remote.offset + skipped,
            side,
        };
        let local = Payload::local(transfer, pieces);
        let update = match transfer.action {
            Action::Get => return Self::new(Task::Read(remote), local),
            Action::Put => None,
            Action::Accumulate(update) => Some(*update),
        };
        Self::new(
            Task::Write {
                remote,
                update,
                signal,
            },
            local.copied_if_small(),
        )
    }

    /// The requests for a long address list. The last one carries `signal`.
    fn batches(
        transfer: &Transfer<'_, 'static>,
        count: usize,
        signal: Option<WordOp>,
    ) -> Vec<Self> {
        let batch = |first| {
            let end = count.min(first + MAX_PIECES);
            Self::transfer(transfer, first..end, signal.filter(|_| end == count))
        };
        (0..count).step_by(MAX_PIECES).map(batch).collect()
    }
}

/// How far a channel has come, in the numbers of requests.
#[derive(Clone, Copy, Default)]
pub(super) struct Completion {
    /// All requests up to this one have taken effect at the target.
    pub(super) applied: u64,
    /// `applied` will come this far without another fence.
    pub(super) promised: u64,
    /// The first posted request that is complete only once the target has replied.
    pub(super) unanswered: Option<u64>,
}

/// A connection that carries the requests of one lane, by one route. No method waits, and each does
/// a bounded amount of work. After an error it is dropped, and lets go of the program's memory.
pub(super) trait Channel: Send {
    /// Takes what has arrived or completed.
    fn poll(&mut self) -> io::Result<()>;

    /// Moves the cursor of `request` as far as there is room, and returns whether it is at the end.
    /// If not, a request that has started is offered again before any other.
    fn post(&mut self, request: &mut Request) -> io::Result<bool>;

    /// As `post`, between two requests, for a write that it takes whole or not at all.
    fn post_short(&mut self, _: &ShortWrite, _number: u64, _: &Terms) -> io::Result<bool> {
        Ok(false)
    }

    /// Sends what is due, or all that is posted if `is_awaited`. Returns whether anything has moved
    /// since the last call.
    fn flush(&mut self, is_awaited: bool) -> io::Result<bool>;

    /// It knows nothing of the requests that the lane's earlier channels have carried.
    fn completion(&self) -> Completion;

    /// Whether the other end sends its own requests on it too.
    fn is_serving(&self) -> bool {
        false
    }

    /// Whether it holds all that is posted back for a burst, and the engine knows until when.
    fn is_gathering(&self) -> bool {
        false
    }

    fn source(&self) -> &Source;

    /// See [`Endpoint::lease`](crate::transport::Endpoint::lease).
    fn lease(&self) -> Option<Lease>;

    /// See [`Endpoint::retire`](crate::transport::Endpoint::retire).
    fn retire(&mut self);

    /// See [`MessageEndpoint::abandon`](crate::transport::MessageEndpoint::abandon).
    fn abandon(&mut self) {}

    /// Leaves the channel to the engine. Unless `is_needed`, a channel that has nothing to do of its
    /// own accord may spare itself the events.
    fn arm(&mut self, is_needed: bool) -> io::Result<()>;

    /// As `arm` where the channel is not needed, but has had an event that may still be pending.
    fn arm_after_event(&mut self) -> io::Result<()> {
        self.arm(true)
    }
}
