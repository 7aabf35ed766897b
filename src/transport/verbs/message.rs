//! The message endpoint: a stream of bytes as sends on a reliable queue pair.
//!
//! Each end has `SLOTS` buffers for incoming data, and a sender needs a credit for each that it
//! fills. A message's immediate returns the credits for the slots that its sender has emptied.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::device::Domain;
use super::queue::{Capacity, QueuePair};
use super::setup::Connecting;
use crate::memory::Span;
use crate::transport::{Endpoint, Interest, MessageEndpoint, Readiness};

const SLOT_BYTES: usize = 4096;
const SLOTS: usize = 32;
/// An end with no data to send returns credits in an empty message once it owes this many.
const CREDIT_BATCH: usize = SLOTS / 2;
/// Empty messages take a slot too, until the next poll.
const RECEIVES: usize = SLOTS + SLOTS / CREDIT_BATCH;
/// Sends report their completion this often.
const SIGNAL_INTERVAL: u64 = 8;
/// The buffer holds the slots for sending, then those for receiving.
pub(super) const CAPACITY: Capacity = Capacity {
    sends: 2 * SLOTS as u32,
    receives: RECEIVES as u32,
    pieces: 1,
    buffer_bytes: (SLOTS + RECEIVES) * SLOT_BYTES,
};

/// The bytes of the slot that holds `offset`.
fn slot_at(offset: usize) -> Range<usize> {
    let start = offset - offset % SLOT_BYTES;
    start..start + SLOT_BYTES
}

pub(super) struct VerbsMessages {
    queue: Connecting,
    /// Slots at the other end that are known to be empty.
    credits: usize,
    /// Slots at this end that were emptied since the last message.
    owed: usize,
    /// What is still to be read of each full slot, in order.
    unread: VecDeque<Range<usize>>,
    last_signalled: u64,
}

impl VerbsMessages {
    /// A queue pair that is ready to receive as soon as it is connected.
    pub(super) fn queue_pair(domain: &Arc<Domain>) -> io::Result<QueuePair> {
        let queue = QueuePair::new(domain, CAPACITY)?;
        let mut slots = (SLOTS..SLOTS + RECEIVES).map(|slot| slot_at(slot * SLOT_BYTES));
        slots.try_for_each(|slot| queue.post_receive(slot))?;
        Ok(queue)
    }

    pub(super) fn new(queue: Connecting) -> Self {
        Self {
            queue,
            credits: SLOTS,
            owed: 0,
            unread: VecDeque::new(),
            last_signalled: 0,
        }
    }

    fn poll(&mut self) -> io::Result<()> {
        let Some(queue) = self.queue.advance()? else {
            return Ok(());
        };
        let mut empty = smallvec::SmallVec::<[usize; 2]>::new();
        queue.poll(|arrival| {
            self.credits += arrival.immediate as usize;
            match arrival.bytes.len() {
                0 => empty.push(arrival.bytes.start),
                _ => self.unread.push_back(arrival.bytes),
            }
        })?;
        for start in empty {
            queue.post_receive(slot_at(start))?;
        }
        self.post()
    }

    /// A slot for sending is free again once the request that used it is complete.
    fn can_send(&self) -> bool {
        let has_slot = |queue: &QueuePair| queue.in_flight() < SLOTS as u64 && !queue.is_full();
        self.credits > 0 && self.queue.connected().is_some_and(has_slot)
    }

    /// Posts the messages that are ready, and one for the credits if too many are owed.
    fn post(&mut self) -> io::Result<()> {
        let Some(queue) = self.queue.advance()? else {
            return Ok(());
        };
        if self.owed >= CREDIT_BATCH && !queue.is_full() {
            queue.push_message(0..0, std::mem::take(&mut self.owed) as u32);
        }
        let signalled = queue.issued - self.last_signalled >= SIGNAL_INTERVAL;
        if signalled {
            self.last_signalled = queue.issued;
        }
        queue.post(signalled)
    }
}

impl Endpoint for VerbsMessages {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.queue.descriptor()
    }

    fn arm(&mut self, interest: Interest) -> io::Result<Readiness> {
        if let Some(queue) = self.queue.connected() {
            queue.resources.completions.arm()?;
            self.poll()?;
        }
        let is_ready =
            !self.unread.is_empty() || interest == Interest::ReadWrite && self.can_send();
        Ok(if is_ready {
            Readiness::Now
        } else {
            Readiness::Event(Interest::Read)
        })
    }
}

impl MessageEndpoint for VerbsMessages {
    fn send(&mut self, mut parts: [Span; 2]) -> io::Result<usize> {
        let (total, mut sent) = (parts[0].len() + parts[1].len(), 0);
        if !self.can_send() {
            self.poll()?;
        }
        while sent < total
            && self.can_send()
            && let Some(queue) = self.queue.advance()?
        {
            let slot = slot_at(queue.issued as usize % SLOTS * SLOT_BYTES);
            let mut end = slot.start;
            for part in &mut parts {
                let copied = queue.buffer(end..slot.end).copy_from(*part);
                (*part, end) = (part.slice(copied..), end + copied);
            }
            queue.push_message(slot.start..end, std::mem::take(&mut self.owed) as u32);
            self.credits -= 1;
            sent += end - slot.start;
        }
        self.post().map(|()| sent)
    }

    fn receive(&mut self, into: Span) -> io::Result<usize> {
        if self.unread.is_empty() {
            self.poll()?;
        }
        let mut received = 0;
        while received < into.len()
            && let (Some(rest), Some(queue)) = (self.unread.front_mut(), self.queue.connected())
        {
            let copied = into.slice(received..).copy_from(queue.buffer(rest.clone()));
            received += copied;
            if copied < rest.len() {
                rest.start += copied;
            } else {
                queue.post_receive(slot_at(rest.start))?;
                self.unread.pop_front();
                self.owed += 1;
            }
        }
        self.post().map(|()| received)
    }
}
