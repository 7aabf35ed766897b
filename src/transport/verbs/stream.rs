//! One end of a stream of bytes, as sends on a reliable queue pair.
//!
//! A sender needs a credit for each message with data, which bounds what a receiver holds unread.
//! Immediates return the credits. Each end's last message is marked, and a queue pair is destroyed
//! only after both marks, since a message that arrived later would take a shared receive with it.
//!
//! The end that has accepted sends nothing before the opener's first message, which brings its
//! credits. Until then the opener's pair may be connected but not yet have a stream.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::task::Waker;

use super::buffers::{RESERVE_BYTES, ReceivePool, SendPool};
use super::completions::Completion;
use super::queue::QueuePair;
use crate::boot::Permit;
use crate::memory::Span;
use crate::transport::{Interest, Piece};

pub(super) const CREDITS: usize = 32;
/// An end with no data to send returns credits in an empty message once it owes this many.
const CREDIT_BATCH: usize = CREDITS / 2;
/// The most messages on their way to one end: those with data, with credits alone, and the last.
pub(super) const MOST_ARRIVING: usize = CREDITS + CREDITS / CREDIT_BATCH + 1;
/// The most completions of a stream's sends that wait to be polled, beyond one for each slot.
pub(super) const MOST_SIGNALLED: usize = 8;
/// In an immediate: no message follows.
const LAST: u32 = 1 << 31;

/// The part of a stream that takes resources of the device.
pub(super) struct StreamResources {
    pub(super) queue: QueuePair,
    permit: Permit,
    reserve: Piece,
    /// The request that has to complete before `reserve` is free.
    reserve_user: u64,
    /// The slots of the pool that it has taken, each with its request.
    slots: VecDeque<(u64, Piece)>,
    last_signalled: u64,
    has_sent_last: bool,
}

impl StreamResources {
    /// Destroys the queue pair. Only then can nothing read the memory that it has sent from, which
    /// `recycle` gets, and only after that may another connection take its place.
    pub(super) fn destroy(self, recycle: impl FnOnce(Piece, Vec<Piece>)) {
        drop(self.queue);
        recycle(self.reserve, self.slots.iter().map(|it| it.1).collect());
        drop(self.permit);
    }

    fn has_reserve(&self) -> bool {
        self.reserve_user <= self.queue.completed
    }

    /// Memory for the next message, when `bytes` are left to send. A stream whose receiver is
    /// stopped keeps its slots, so the others must be able to go on without any.
    fn take_memory(&mut self, pool: &mut SendPool, bytes: usize) -> Option<Piece> {
        let request = self.queue.issued + 1;
        if self.has_reserve() && bytes <= self.queue.limits.inline_bytes.min(RESERVE_BYTES) {
            // It ends the chain, and posting copies it.
            Some(self.reserve)
        } else if let Some(slot) = pool.slots.pop() {
            self.slots.push_back((request, slot));
            Some(slot)
        } else {
            self.has_reserve().then(|| {
                self.reserve_user = request;
                self.reserve
            })
        }
    }

    /// Posts the chain. A completion may wake a thread, so few requests ask for one.
    fn post(&mut self, pool: &SendPool) -> io::Result<()> {
        if self.queue.chained() == 0 {
            return Ok(());
        }
        let slot_user = self.slots.back().filter(|_| pool.is_scarce());
        let signalled = self.queue.issued - self.last_signalled >= self.queue.depth / 4
            || self.reserve_user.max(slot_user.map_or(0, |it| it.0)) > self.last_signalled
            || self.has_sent_last;
        if signalled {
            self.last_signalled = self.queue.issued;
        }
        self.queue.post(signalled)
    }
}

/// A message that has not been read to its end.
enum Unread {
    InSlot { slot: usize, bytes: usize },
    Copied(Vec<u8>),
}

/// Why no more bytes come.
enum End {
    Closed,
    Failed(String),
}

pub(super) struct Stream {
    /// `None` once both ends have sent their last message, or it has failed.
    link: Option<StreamResources>,
    receives: Arc<ReceivePool>,
    credits: usize,
    /// The messages that were read since credits were last returned.
    owed: usize,
    /// Whether the other end is known to have its stream.
    may_post: bool,
    unread: VecDeque<Unread>,
    /// How much of the first of those has been read.
    position: usize,
    end: Option<End>,
    /// Nobody will read or send any more.
    pub(super) is_dropped: bool,
    pub(super) waker: Waker,
    pub(super) armed: Option<Interest>,
}

impl Stream {
    pub(super) fn new(
        (queue, permit): (QueuePair, Permit),
        is_opener: bool,
        waker: Waker,
        pool: &mut SendPool,
    ) -> Self {
        let credits = if is_opener { CREDITS } else { 0 };
        Self {
            receives: queue.receives().clone(),
            link: Some(StreamResources {
                queue,
                permit,
                reserve: pool.reserves.pop().expect("there is one for each permit"),
                reserve_user: 0,
                slots: VecDeque::new(),
                last_signalled: 0,
                has_sent_last: false,
            }),
            credits,
            owed: credits,
            may_post: is_opener,
            unread: VecDeque::new(),
            position: 0,
            end: None,
            is_dropped: false,
            waker,
            armed: None,
        }
    }

    pub(super) fn has_link(&self) -> bool {
        self.link.is_some()
    }

    pub(super) fn has_unread(&self) -> bool {
        !self.unread.is_empty()
    }

    pub(super) fn check_open(&self) -> io::Result<()> {
        match &self.end {
            None => Ok(()),
            Some(End::Closed) => Err(io::ErrorKind::UnexpectedEof.into()),
            Some(End::Failed(cause)) => Err(io::Error::other(cause.clone())),
        }
    }

    pub(super) fn can_send(&self, pool: &SendPool) -> bool {
        let has_room = |link: &StreamResources| {
            !link.queue.is_full() && (link.has_reserve() || !pool.slots.is_empty())
        };
        self.credits > 0 && self.link.as_ref().is_some_and(has_room)
    }

    pub(super) fn is_ready(&self, interest: Interest, pool: &SendPool) -> bool {
        let may_send = interest == Interest::ReadWrite && self.can_send(pool);
        self.has_unread() || self.end.is_some() || may_send
    }

    /// Chains as much of `parts` as there is room for. `post` has to follow at once.
    pub(super) fn push(&mut self, mut parts: [Span; 2], pool: &mut SendPool) -> usize {
        let (total, mut sent) = (parts[0].len() + parts[1].len(), 0);
        while sent < total
            && self.credits > 0
            && let Some(link) = self.link.as_mut().filter(|link| !link.queue.is_full())
            && let Some(mut piece) = link.take_memory(pool, total - sent)
        {
            let mut filled = 0;
            for part in &mut parts {
                let copied = piece.memory.slice(filled..).copy_from(*part);
                (*part, filled) = (part.slice(copied..), filled + copied);
            }
            piece.memory = piece.memory.slice(..filled);
            (link.queue).push_message(Some(piece), std::mem::take(&mut self.owed) as u32);
            (self.credits, sent) = (self.credits - 1, sent + filled);
        }
        sent
    }

    /// Posts the chain, and an empty message if the last is due or too many credits are owed.
    pub(super) fn post(&mut self, pool: &SendPool) -> io::Result<()> {
        let Some(link) = (self.link.as_mut()).filter(|it| self.may_post && !it.has_sent_last)
        else {
            return Ok(());
        };
        let is_over = self.is_dropped || self.end.is_some();
        if (is_over || self.owed >= CREDIT_BATCH) && !link.queue.is_full() {
            let credits = std::mem::take(&mut self.owed) as u32;
            (link.queue).push_message(None, if is_over { LAST } else { credits });
            link.has_sent_last = is_over;
        }
        link.post(pool)
    }

    pub(super) fn read(&mut self, into: Span) -> io::Result<usize> {
        let mut filled = 0;
        while filled < into.len()
            && let Some(first) = self.unread.front()
        {
            let message = match first {
                &Unread::InSlot { slot, bytes } => self.receives.message(slot, bytes),
                Unread::Copied(bytes) => bytes[..].into(),
            };
            let copied = (into.slice(filled..)).copy_from(message.slice(self.position..));
            (filled, self.position) = (filled + copied, self.position + copied);
            if self.position == message.len() {
                self.finish_message()?;
            }
        }
        Ok(filled)
    }

    /// Lets go of the first unread message.
    pub(super) fn finish_message(&mut self) -> io::Result<()> {
        (self.owed, self.position) = (self.owed + 1, 0);
        if let Some(Unread::InSlot { slot, .. }) = self.unread.pop_front() {
            self.receives.release();
            self.post_receive(slot)?;
        }
        Ok(())
    }

    pub(super) fn post_receive(&self, slot: usize) -> io::Result<()> {
        match (self.receives.shared_queue(), &self.link) {
            (None, Some(link)) => link.queue.post_receive(slot),
            _ => self.receives.post_shared(slot),
        }
    }

    /// Takes a completion that reports no failure.
    pub(super) fn complete(&mut self, done: &Completion, pool: &mut SendPool) -> io::Result<()> {
        let Some(slot) = done.slot() else {
            let link = self
                .link
                .as_mut()
                .expect("completions are found by the link");
            link.queue.completed = done.id;
            while let Some((_, slot)) = link.slots.pop_front_if(|it| it.0 <= done.id) {
                pool.slots.push(slot);
            }
            return Ok(());
        };
        self.may_post = true;
        match done.immediate {
            LAST => self.end = Some(End::Closed),
            credits => self.credits += credits as usize,
        }
        let bytes = done.bytes as usize;
        if bytes > 0 && !self.is_dropped {
            if self.receives.hold() {
                self.unread.push_back(Unread::InSlot { slot, bytes });
                return Ok(());
            }
            let mut copy = vec![0; bytes];
            Span::from(&mut copy[..]).copy_from(self.receives.message(slot, bytes));
            self.unread.push_back(Unread::Copied(copy));
        }
        self.post_receive(slot)
    }

    /// Whether both ends' last messages have arrived.
    pub(super) fn is_finished(&self) -> bool {
        let is_done = |link: &StreamResources| link.has_sent_last && link.queue.in_flight() == 0;
        self.end.is_some() && self.link.as_ref().is_some_and(is_done)
    }

    /// Ends the stream, and gives up its link. After the other end's last message a `failure` is
    /// none: that end may be gone before an acknowledgement that was lost is sent again.
    pub(super) fn close(&mut self, failure: Option<io::Error>) -> Option<StreamResources> {
        let end = failure.map_or(End::Closed, |cause| End::Failed(cause.to_string()));
        self.end.get_or_insert(end);
        self.link.take()
    }
}
