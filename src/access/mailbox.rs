//! The mailbox protocol, by which two ranks exchange numbered messages through a window.
//!
//! Each end has two slots, which odd and even messages use in turn. A slot is a signal word, which
//! the other end sets to the number of a message once that is in place, and room for the message.
//!
//! Neither end sends message `n + 2` before it has received `n + 1`, or sends `n + 1` while it
//! still reads the other's `n`. So each message acknowledges the one whose slot comes next:
//! sending never waits, and no message is spent on acknowledging.

use std::ops::Range;

use super::{Atomic, Bytes, BytesMut, Compare, InternalPut, Remote, Window};
use crate::{Result, Signal};

/// A signal holds the message's number above these bits, and the sender's tag in them.
const TAG_BITS: u32 = 8;
/// Set in a signal once its writer will send no more. It ends any wait.
const CLOSED: u64 = 1 << 63;

/// Where the slots of two ranks lie in a window, in bytes. Messages are numbered from 1.
#[derive(Clone, Copy)]
pub(crate) struct Mailbox {
    /// The other end, as a rank of the window's team.
    pub peer: usize,
    /// The first slot in this rank's part.
    pub here: usize,
    /// The first slot in the peer's part.
    pub there: usize,
    /// From a slot's signal to its message.
    pub header_bytes: usize,
    /// A multiple of 8, header included.
    pub slot_bytes: usize,
}

impl Mailbox {
    /// The signal that delivers message `number`.
    #[inline(always)]
    pub fn signal(number: u64, tag: u8) -> u64 {
        number << TAG_BITS | u64::from(tag)
    }

    #[inline(always)]
    fn slot(&self, first: usize, number: u64) -> usize {
        first + (number % 2) as usize * self.slot_bytes
    }

    #[inline(always)]
    fn message(&self, first: usize, number: u64) -> Range<usize> {
        let slot = self.slot(first, number);
        slot + self.header_bytes..slot + self.slot_bytes
    }

    /// The room for message `number` at this end.
    #[inline(always)]
    pub fn own_room<'a>(&self, window: &'a Window<u8>, number: u64) -> BytesMut<'a> {
        window.own_bytes().slice(self.message(self.here, number))
    }

    /// The room for it at the other end, if that is on this node.
    #[inline(always)]
    pub fn peer_room<'a>(&self, window: &'a Window<u8>, number: u64) -> Option<BytesMut<'a>> {
        let part = window.bytes_at(self.peer)?;
        Some(part.slice(self.message(self.there, number)))
    }

    /// Some `bytes` of the room at the other end, for a put or a get.
    #[inline(always)]
    pub fn remote_room<'a>(
        &self,
        window: &'a Window<u8>,
        number: u64,
        bytes: Range<usize>,
    ) -> Result<Remote<'a, u8>> {
        let room = self.message(self.there, number);
        assert!(bytes.end <= room.len());
        window.at(self.peer, room.start + bytes.start..room.start + bytes.end)
    }

    /// The word at the other end that takes the [`signal`](Self::signal) of message `number`.
    #[inline(always)]
    pub fn remote_word<'a>(&self, window: &'a Window<u8>, number: u64) -> Result<Remote<'a, u64>> {
        (window.cast()).at(self.peer, self.slot(self.there, number) / 8)
    }

    /// The put that writes `from` at `offset` of message `number`, and delivers the message.
    #[inline(always)]
    pub fn put<'a>(
        &self,
        window: &'a Window<u8>,
        number: u64,
        offset: usize,
        from: Bytes<'a>,
    ) -> Result<InternalPut<'a>> {
        Ok(InternalPut {
            to: self.remote_room(window, number, offset..offset + from.len())?,
            from,
            word: self.remote_word(window, number)?,
            signal: Signal::Set(Self::signal(number, 0)),
        })
    }

    /// Whether message `number` has arrived, or the peer has closed the mailbox.
    #[inline(always)]
    pub fn has_arrived(&self, window: &Window<u8>, number: u64) -> bool {
        let signal: u64 = window.own_bytes().load(self.slot(self.here, number));
        signal >= Self::signal(number, 0)
    }

    /// Waits for message `number` as a program would for a signal, so that the tools see it.
    /// Returns its tag, or `None` if the peer closed the mailbox instead.
    #[inline]
    pub fn receive(&self, window: &Window<u8>, number: u64) -> Result<Option<u8>> {
        let (word, least) = (self.slot(self.here, number) / 8, Self::signal(number, 0));
        let context = &window.allocation.context;
        let signal = context.wait_until(window.cast(), word, Compare::Ge, least)?;
        Ok((signal & !CLOSED >= least).then_some(signal as u8))
    }

    /// Tells the peer that no more messages will come, so that it fails rather than hangs.
    pub fn close(&self, window: &Window<u8>) -> Result<()> {
        // A slot may hold a signal that is still unread, so only a bit is set.
        (0..2).try_for_each(|number| {
            let word = self.remote_word(window, number)?;
            (window.allocation.context).atomic(word, Atomic::Or(CLOSED))
        })
    }
}
