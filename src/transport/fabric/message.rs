//! Ordered streams of bytes, made of messages that may arrive in any order.
//!
//! Each message says where in its stream it belongs. A sender stays within a window of what its
//! receiver has read, so a stream that nobody reads holds bounded memory, and no receive.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use smallvec::{SmallVec, smallvec};

use super::buffers::{Buffer, SMALL_BYTES};
use super::queue::EndpointId;
use super::worker::{Caller, Header, Kind, Wakeup, Worker};
use crate::memory::{Span, lock};
use crate::transport::{Endpoint, Interest, MessageEndpoint, Readiness};

/// Covers a round trip of 20 µs at 200 Gbit/s.
const WINDOW_BYTES: u64 = 512 << 10;
const SENDS_IN_FLIGHT: usize = 16;

/// The payload of a message that has not been read to its end.
enum Payload {
    InPlace(Buffer, Span<'static>),
    /// A request or a reply about a few words needs no allocation.
    Copied(SmallVec<[u8; 128]>),
}

impl Payload {
    fn bytes(&self) -> Span<'_> {
        match self {
            Self::InPlace(_, bytes) => *bytes,
            Self::Copied(bytes) => bytes[..].into(),
        }
    }
}

pub(super) struct Stream {
    pub(super) wakeup: Wakeup,
    /// Its endpoint is dropped, so what still comes is discarded.
    is_closed: bool,
    sent: u64,
    /// How much of that the other end is known to have read.
    acknowledged: u64,
    sends_in_flight: usize,
    /// Whether a send's completion matters to the caller of `arm`.
    wants_room: bool,
    /// By position.
    arrived: VecDeque<(u64, Payload)>,
    read: u64,
    /// How much of that the other end has been told of.
    reported: u64,
}

impl Stream {
    fn new(waker: Waker) -> Self {
        Self {
            wakeup: Wakeup::new(waker),
            is_closed: false,
            sent: 0,
            acknowledged: 0,
            sends_in_flight: 0,
            wants_room: false,
            arrived: VecDeque::new(),
            read: 0,
            reported: 0,
        }
    }

    /// Returns whether somebody may be waiting for that.
    pub(super) fn note_sent(&mut self) -> bool {
        self.sends_in_flight -= 1;
        self.wants_room
    }

    fn has_room(&self) -> bool {
        self.sends_in_flight < SENDS_IN_FLIGHT && self.sent - self.acknowledged < WINDOW_BYTES
    }

    fn has_bytes(&self) -> bool {
        (self.arrived.front()).is_some_and(|(position, _)| *position <= self.read)
    }
}

/// All streams that a process has had. An endpoint has its stream's index, so only what arrives
/// unasked takes a search.
#[derive(Default)]
pub(super) struct Streams {
    pub(super) all: Vec<Stream>,
    indices: BTreeMap<EndpointId, usize>,
}

impl Streams {
    fn add(&mut self, id: EndpointId, waker: Waker) -> usize {
        self.indices.insert(id, self.all.len());
        self.all.push(Stream::new(waker));
        self.all.len() - 1
    }

    pub(super) fn find(&mut self, id: EndpointId) -> Option<&mut Stream> {
        Some(&mut self.all[*self.indices.get(&id)?])
    }
}

impl Worker {
    /// Takes a message of [`Kind::Bytes`], of which `bytes` lie in `buffer`.
    #[inline(always)]
    pub(super) fn take_bytes(
        &mut self,
        (id, header): (EndpointId, Header),
        (buffer, bytes): (Buffer, Span<'static>),
        caller: &mut Caller,
    ) -> io::Result<Option<EndpointId>> {
        let [position, acknowledged] = header.words;
        if let Caller::Reader(reader, index, room) = caller
            && let stream = &mut self.streams.all[*index]
            && (id, position) == (*reader, stream.read)
            && bytes.len() <= room.len()
        {
            **room = room.slice(room.copy_from(bytes)..);
            stream.read += bytes.len() as u64;
            stream.acknowledged = stream.acknowledged.max(acknowledged);
            return self.renew_receive(buffer).map(|()| Some(id));
        }
        self.keep_bytes(id, header, buffer, bytes)
    }

    /// `take_bytes` for those that cannot be read yet.
    #[inline(never)]
    fn keep_bytes(
        &mut self,
        id: EndpointId,
        header: Header,
        mut buffer: Buffer,
        bytes: Span<'static>,
    ) -> io::Result<Option<EndpointId>> {
        let index = self.streams.indices.get(&id).copied().unwrap_or_else(|| {
            let index = self.streams.add(id, Waker::noop().clone());
            self.incoming.push_back((id, index));
            self.acceptor.wake();
            index
        });
        let (stream, [position, acknowledged]) = (&mut self.streams.all[index], header.words);
        stream.acknowledged = stream.acknowledged.max(acknowledged);
        if bytes.len() > 0 && !stream.is_closed {
            let queue = &mut self.queue;
            let spare = || queue.buffers.take_large(&mut queue.domain);
            let payload = match (bytes.len() > SMALL_BYTES).then(spare).flatten() {
                Some(spare) => Payload::InPlace(std::mem::replace(&mut buffer, spare), bytes),
                None => {
                    let mut copy = smallvec![0; bytes.len()];
                    Span::from(&mut copy[..]).copy_from(bytes);
                    Payload::Copied(copy)
                }
            };
            let at = stream.arrived.partition_point(|it| it.0 < position);
            stream.arrived.insert(at, (position, payload));
        }
        let has_news = stream.has_bytes() || stream.wants_room;
        self.renew_receive(buffer).map(|()| has_news.then_some(id))
    }

    /// Fills the start of `room` with bytes that have been kept, and returns the rest of it.
    #[inline(always)]
    fn read_stream<'a>(&mut self, index: usize, mut room: Span<'a>) -> Span<'a> {
        let stream = &mut self.streams.all[index];
        while stream.has_bytes() && room.len() > 0 {
            let (position, payload) = &stream.arrived[0];
            let rest = payload.bytes().slice((stream.read - position) as usize..);
            let count = room.copy_from(rest);
            (room, stream.read) = (room.slice(count..), stream.read + count as u64);
            if count == rest.len()
                && let Some((_, Payload::InPlace(buffer, _))) = stream.arrived.pop_front()
            {
                self.queue.buffers.give_back(buffer);
            }
        }
        room
    }
}

pub(super) struct FabricMessages {
    worker: Arc<Mutex<Worker>>,
    id: EndpointId,
    index: usize,
}

impl FabricMessages {
    /// The other end learns of the stream with its first bytes.
    pub(super) fn connect(shared: &Arc<Mutex<Worker>>, rank: usize, waker: Waker) -> Self {
        let mut worker = lock(shared);
        let id = worker.new_endpoint(rank);
        let (worker, index) = (shared.clone(), worker.streams.add(id, waker));
        Self { worker, id, index }
    }

    pub(super) fn accept(shared: &Arc<Mutex<Worker>>, waker: &Waker) -> Option<(usize, Self)> {
        let mut worker = lock(shared);
        worker.acceptor.waker.clone_from(waker);
        worker.acceptor.is_armed = true;
        let (id, index) = worker.incoming.pop_front()?;
        worker.streams.all[index].wakeup = Wakeup::new(waker.clone());
        let worker = shared.clone();
        Some((id.rank as usize, Self { worker, id, index }))
    }
}

impl Endpoint for FabricMessages {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn arm(&mut self, interest: Interest) -> io::Result<Readiness> {
        let mut worker = lock(&self.worker);
        worker.check()?;
        let stream = &mut worker.streams.all[self.index];
        stream.wants_room = interest == Interest::ReadWrite;
        if stream.has_bytes() || stream.wants_room && stream.has_room() {
            return Ok(Readiness::Now);
        }
        stream.wakeup.is_armed = true;
        Ok(Readiness::Event(interest))
    }
}

impl MessageEndpoint for FabricMessages {
    fn send(&mut self, parts: [Span; 2]) -> io::Result<usize> {
        let (mut worker, [mut first, mut second]) = (lock(&self.worker), parts);
        let mut total = 0;
        if !worker.streams.all[self.index].has_room() {
            // It may take bytes too, for which this endpoint has to be woken.
            worker.poll(&mut Caller::Nobody)?;
        }
        while let stream = &mut worker.streams.all[self.index]
            && stream.has_room()
            && first.len() + second.len() > 0
        {
            let words = [stream.sent, stream.read];
            let count = worker.send((self.id, Kind::Bytes), words, [first, second])?;
            let stream = &mut worker.streams.all[self.index];
            (stream.sent, stream.reported) = (stream.sent + count as u64, stream.read);
            stream.sends_in_flight += 1;
            second = second.slice(count.saturating_sub(first.len())..);
            first = first.slice(count.min(first.len())..);
            total += count;
        }
        Ok(total)
    }

    fn receive(&mut self, into: Span) -> io::Result<usize> {
        let mut worker = lock(&self.worker);
        let mut room = worker.read_stream(self.index, into);
        let filled = into.len() - room.len();
        // After a long message the next is likely to be there.
        if filled == 0 || (SMALL_BYTES..into.len()).contains(&filled) {
            worker.poll(&mut Caller::Reader(self.id, self.index, &mut room))?;
            room = worker.read_stream(self.index, room);
        }
        let stream = &mut worker.streams.all[self.index];
        if stream.read - stream.reported >= WINDOW_BYTES / 2 {
            stream.reported = stream.read;
            let words = [stream.sent, stream.read];
            worker.tell((self.id, Kind::Bytes), words, &[])?;
        }
        Ok(into.len() - room.len())
    }

    fn set_waker(&mut self, waker: Waker) {
        lock(&self.worker).streams.all[self.index].wakeup.waker = waker;
    }
}

impl Drop for FabricMessages {
    fn drop(&mut self) {
        let mut worker = lock(&self.worker);
        let stream = &mut worker.streams.all[self.index];
        (stream.is_closed, stream.wakeup) = (true, Wakeup::new(Waker::noop().clone()));
        for (_, payload) in std::mem::take(&mut stream.arrived) {
            if let Payload::InPlace(buffer, _) = payload {
                worker.queue.buffers.give_back(buffer);
            }
        }
    }
}
