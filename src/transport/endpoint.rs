//! One end of a connection. Posting never waits: an endpoint takes the work, or says that it is
//! full. After an error it is only dropped, and from then on it touches none of its work's memory.

use std::io;
use std::os::fd::BorrowedFd;
use std::task::Waker;
use std::time::Instant;

use crate::boot::Lease;
use crate::memory::{Key, Span};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Interest {
    /// Incoming bytes, or completions.
    Read,
    /// Those, or room to post.
    ReadWrite,
}

/// How to learn that an endpoint can do more.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Readiness {
    /// It can already.
    Now,
    /// Its waker is called, or its descriptor, if it has one, becomes ready in this way and stays
    /// so until the next `arm`, or until there is nothing to do.
    Event(Interest),
    /// Only by trying again.
    Poll,
}

pub(crate) trait Endpoint: Send {
    /// Once it has a descriptor, it keeps that one.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Called before the caller stops polling. It need not be called while the caller spins.
    fn arm(&mut self, interest: Interest) -> io::Result<Readiness>;

    /// Of an endpoint that this rank has opened, what the other end has granted. `None` while it is
    /// connecting, which includes trying again after refusals.
    fn lease(&self) -> Option<Lease> {
        Some(Lease::Unlimited)
    }

    /// Says that all its work has taken effect and been answered, and that the other end expects no
    /// more. It is dropped next, which must give its place at the other end back.
    fn retire(&mut self) {}
}

/// What the sender of a long message allows.
#[derive(Clone, Copy, Default)]
pub(crate) struct LongPart {
    /// The second span may be read at any time until the other end has received it.
    pub(crate) is_lent: bool,
    /// More of the message will be offered as soon as there is room, so the last bytes may wait for it.
    pub(crate) has_more: bool,
}

/// An ordered, reliable stream of bytes in both directions.
pub(crate) trait MessageEndpoint: Endpoint {
    /// Takes what it can of `parts`, in order, and returns how many bytes that was. They are not
    /// read after the call, and not both empty.
    fn send(&mut self, parts: [Span; 2]) -> io::Result<usize>;

    /// As `send`, for a part of a long message. A transport may take the liberties of `part` or not.
    fn send_part(&mut self, parts: [Span; 2], _: LongPart) -> io::Result<usize> {
        self.send(parts)
    }

    /// Discards what it has yet to send, because lent memory is about to be given back. It is
    /// dropped next. A receiver on the same kernel may still read the pages that have reached it.
    fn abandon(&mut self) {}

    /// Whether a part that is lent costs it less.
    fn sends_by_reference(&self) -> bool {
        false
    }

    /// Fills the start of `into`, which is not empty, and returns how many bytes came. If the other
    /// end has closed in good order, and the transport can tell, the error is `UnexpectedEof`.
    fn receive(&mut self, into: Span) -> io::Result<usize>;

    /// Moves along what `send` has taken, and says whether all of it arrives without further calls.
    /// Until it does, `arm` covers those bytes too, whatever its interest.
    fn flush(&mut self) -> io::Result<bool> {
        Ok(true)
    }

    /// Gives an accepted endpoint a waker of its own. Until then it may call that of `accept`.
    fn set_waker(&mut self, _: Waker) {}
}

/// What all endpoints of a connectionless transport have in common. Their wakers are called, and
/// other ranks' direct work is served, only as long as this is polled whenever it is ready.
pub(crate) trait SharedEndpoint: Endpoint {
    /// Does a bounded amount of work, and returns whether there has just been traffic.
    fn poll(&mut self) -> io::Result<bool>;

    /// After `arm`: when to poll it even if no event comes.
    fn deadline(&self) -> Option<Instant>;
}

/// What one piece of direct work may hold. It comes from the devices at both ends.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// A write of one piece up to this long may be inline.
    pub(crate) inline_bytes: usize,
    /// The most scatter entries of a write, and of a read. At least 1.
    pub(crate) write_pieces: usize,
    pub(crate) read_pieces: usize,
    pub(crate) work_bytes: usize,
}

/// Local memory of direct work.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    /// It stays valid until the work is complete or the endpoint is dropped. If the work is inline,
    /// only until the next `flush` returns.
    pub(crate) memory: Span<'static>,
    /// From its [`Registration`](super::Registration), if it needs one.
    pub(crate) key: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verb {
    Read,
    Write,
    InlineWrite,
}

/// A read or write of consecutive remote bytes.
#[derive(Clone, Copy)]
pub(crate) struct Work<'a> {
    pub(crate) verb: Verb,
    /// None is empty.
    pub(crate) local: &'a [Piece],
    /// An exposed allocation of the endpoint's node.
    pub(crate) allocation: Key,
    pub(crate) offset: usize,
}

/// Reads and writes that need no CPU at the target. Work is numbered from 1 as it is taken.
pub(crate) trait DirectEndpoint: Endpoint {
    /// `None` until it is connected.
    fn limits(&mut self) -> io::Result<Option<Limits>>;

    /// Takes `work`, or returns false because the queue is full or the allocation's remote key has
    /// yet to arrive. Then a completion or the waker tells when to try again.
    fn post(&mut self, work: Work) -> io::Result<bool>;

    /// Starts all that has been posted. Its completion then shows in `poll` without further posts.
    fn flush(&mut self) -> io::Result<()>;

    /// The highest number up to which all work is complete.
    fn poll(&mut self) -> io::Result<u64>;
}
