//! The state that all of a process's endpoints share, under one lock. Whichever of them reads the
//! completion queue hands each completion to the endpoint that it belongs to.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io;
use std::task::Waker;

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};

use super::buffers::{Buffer, LARGE_BYTES};
use super::direct::{DirectState, Keys};
use super::domain::{Call, Remote};
use super::message::{Stream, Streams};
use super::queue::{ANY_RANK, Completion, EndpointId, Purpose, Queue};
use crate::boot::clock;
use crate::memory::Span;
use crate::transport::Piece;

/// The receives that are posted for all peers together.
pub(super) const RECEIVES: usize = 32;

/// The start of every message.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    /// Tells this job's messages from any others that reach the endpoint.
    job: u64,
    rank: u32,
    /// The sender's number for its endpoint, times 4, plus the [`Kind`].
    endpoint_and_kind: u32,
    pub(super) words: [u64; 2],
}

pub(super) const HEADER_BYTES: usize = size_of::<Header>();

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// The words are the position of the following bytes in their stream, and how many bytes of the
    /// opposite direction have been read.
    Bytes,
    /// The first word is an allocation's `Key`.
    LookUp,
    /// The answer: the same word, and then the `Remote` if the allocation is exposed.
    Found,
    /// Tells a process that has to poll for reads and writes that some are coming.
    Notice,
}

/// The waker of an endpoint, which is called once after each `arm`.
pub(super) struct Wakeup {
    pub(super) waker: Waker,
    pub(super) is_armed: bool,
}

impl Wakeup {
    pub(super) fn new(waker: Waker) -> Self {
        let is_armed = false;
        Self { waker, is_armed }
    }

    pub(super) fn wake(&mut self) {
        if std::mem::take(&mut self.is_armed) {
            self.waker.wake_by_ref();
        }
    }
}

/// The endpoint that polls. It is not woken, since it is about to look.
pub(super) enum Caller<'a, 'b> {
    Nobody,
    Direct(EndpointId),
    /// With its stream's index, and the room that is left for the stream's next bytes.
    Reader(EndpointId, usize, &'a mut Span<'b>),
}

#[inline(always)]
pub(super) fn unless_failed(failure: &Option<String>) -> io::Result<()> {
    (failure.as_deref()).map_or(
        Ok(()),
        #[cold]
        |cause| Err(io::Error::other(cause)),
    )
}

pub(super) struct Worker {
    pub(super) queue: Queue,
    pub(super) job: u64,
    rank: u32,
    pub(super) streams: Streams,
    pub(super) direct: BTreeMap<EndpointId, DirectState>,
    pub(super) keys: Keys,
    /// Streams that `accept` has yet to take, and whom to tell of more.
    pub(super) incoming: VecDeque<(EndpointId, usize)>,
    pub(super) acceptor: Wakeup,
    /// The shared endpoint's. While it is armed, no thread is looking at the completion queue.
    pub(super) sleeper: Wakeup,
    /// It would not look again in time for a new operation.
    pub(super) sleeps_long: bool,
    /// When an operation was last submitted, or completed without its endpoint looking.
    pub(super) last_traffic: u64,
    /// The buffer of the last message, whose receive is posted again only after that is answered.
    spent: Option<Buffer>,
    last_number: u32,
    /// Why the endpoint is closed.
    failure: Option<String>,
}

impl Worker {
    pub(super) fn new(mut queue: Queue, job: u64, rank: usize) -> io::Result<Self> {
        let count = RECEIVES.min(queue.domain.provider.receive_depth);
        let receives = queue.buffers.make(&mut queue.domain, count, LARGE_BYTES)?;
        let mut worker = Self {
            queue,
            job,
            rank: rank as u32,
            streams: Streams::default(),
            direct: BTreeMap::new(),
            keys: Keys {
                exposed: HashMap::new(),
                fetched: HashMap::new(),
            },
            incoming: VecDeque::new(),
            acceptor: Wakeup::new(Waker::noop().clone()),
            sleeper: Wakeup::new(Waker::noop().clone()),
            sleeps_long: false,
            last_traffic: clock::now(),
            spent: None,
            last_number: 0,
            failure: None,
        };
        (receives.into_iter()).try_for_each(|buffer| worker.post_receive(buffer))?;
        Ok(worker)
    }

    pub(super) fn new_endpoint(&mut self, rank: usize) -> EndpointId {
        self.last_number += 2;
        let (rank, number) = (rank as u32, self.last_number);
        EndpointId { rank, number }
    }

    #[inline(always)]
    pub(super) fn check(&self) -> io::Result<()> {
        unless_failed(&self.failure)
    }

    /// Closes the provider's endpoint, so that every endpoint of ours fails with the first `cause`.
    pub(super) fn fail(&mut self, cause: impl ToString) -> io::Error {
        self.queue.domain.close();
        let streams = self.streams.all.iter_mut().map(|it| &mut it.wakeup);
        let direct = self.direct.values_mut().map(|it| &mut it.wakeup);
        streams.chain(direct).for_each(Wakeup::wake);
        self.sleeper.wake();
        io::Error::other(self.failure.get_or_insert(cause.to_string()).clone())
    }

    /// As [`Queue::submit`].
    ///
    /// # Safety
    /// The memory of `arguments` stays valid until the operation is complete or `fail` is called.
    #[inline(always)]
    pub(super) unsafe fn submit(
        &mut self,
        rank: u32,
        arguments: (Call, &[Piece], Remote),
        purpose: Purpose,
    ) -> io::Result<()> {
        self.check()?;
        // SAFETY: `fail` closes the domain.
        unsafe { self.queue.submit(rank, arguments, purpose) }.map_err(|it| self.fail(it))?;
        if self.queue.has_backlog() || self.sleeps_long {
            self.sleeper.wake();
        }
        self.last_traffic = clock::now();
        Ok(())
    }

    /// Has the receive of `buffer` posted again, at the next poll at the latest.
    #[inline(always)]
    pub(super) fn renew_receive(&mut self, buffer: Buffer) -> io::Result<()> {
        self.post_spent_receive()?;
        self.spent = Some(buffer);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn post_spent_receive(&mut self) -> io::Result<()> {
        (self.spent.take()).map_or(Ok(()), |buffer| self.post_receive(buffer))
    }

    fn post_receive(&mut self, buffer: Buffer) -> io::Result<()> {
        let bytes = LARGE_BYTES.min(self.queue.domain.provider.message_bytes);
        let arguments = (Call::Receive, &[buffer.piece(bytes)][..], Remote::zeroed());
        // SAFETY: the operation holds the buffer, whose memory outlives the domain.
        unsafe { self.submit(ANY_RANK, arguments, Purpose::Receive(buffer)) }
    }

    /// Sends a message with what fits of `parts`, and returns how many of their bytes that was.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        (to, kind): (EndpointId, Kind),
        words: [u64; 2],
        [first, second]: [Span; 2],
    ) -> io::Result<usize> {
        let Queue {
            domain, buffers, ..
        } = &mut self.queue;
        let wanted = HEADER_BYTES + first.len() + second.len();
        let large = (wanted > super::buffers::SMALL_BYTES).then(|| buffers.take_large(domain));
        let mut buffer = (large.flatten()).map_or_else(|| buffers.take_small(domain), Ok)?;
        let room = buffer.memory().len().min(domain.provider.message_bytes);
        let header = Header {
            job: self.job,
            rank: self.rank,
            endpoint_and_kind: to.number << 2 | kind as u32,
            words,
        };
        buffer.bytes()[..HEADER_BYTES].copy_from_slice(bytes_of(&header));
        let append = |filled, part| filled + buffer.memory().slice(filled..room).copy_from(part);
        let mut bytes = append(HEADER_BYTES, first);
        if second.len() > 0 {
            bytes = append(bytes, second);
        }
        let arguments = (Call::Send, &[buffer.piece(bytes)][..], Remote::zeroed());
        let stream = (kind == Kind::Bytes && bytes > HEADER_BYTES).then_some(to.number);
        // SAFETY: the operation holds the buffer, whose memory outlives the domain.
        unsafe { self.submit(to.rank, arguments, Purpose::Send(buffer, stream)) }?;
        Ok(bytes - HEADER_BYTES)
    }

    /// Sends a message that is a header and a few `bytes`.
    pub(super) fn tell(
        &mut self,
        about: (EndpointId, Kind),
        words: [u64; 2],
        bytes: &[u8],
    ) -> io::Result<()> {
        (self.send(about, words, [bytes.into(), (&[][..]).into()])).map(drop)
    }

    /// Lets the provider make progress, and takes a batch of completions.
    pub(super) fn poll(&mut self, caller: &mut Caller) -> io::Result<()> {
        self.check()?;
        self.post_spent_receive()?;
        let mut step = || {
            if let Some((completion, cause)) = self.queue.poll()? {
                self.complete_in_error(completion, cause)?;
            }
            while let Some(completion) = self.queue.next_completion() {
                self.complete(completion, caller)?;
            }
            if self.queue.has_backlog() {
                self.queue.retry()?;
            }
            // Reading the queue may have cleared what was to wake the sleeper.
            let sleeps_on_descriptor =
                self.sleeper.is_armed && self.queue.domain.descriptor.is_some();
            if sleeps_on_descriptor && !self.queue.domain.try_wait()? {
                self.sleeper.wake();
            }
            Ok(())
        };
        let outcome: io::Result<()> = step();
        outcome.map_err(|cause| self.fail(cause))
    }

    /// A read or a write fails its own endpoint, and a message all of them.
    #[cold]
    fn complete_in_error(&mut self, completion: Completion, cause: String) -> io::Result<()> {
        let rank = completion.rank;
        let lost = match completion.purpose {
            Purpose::Receive(_) => format!("a message was lost: {cause}"),
            Purpose::Send(..) => format!("sending to rank {rank}: {cause}"),
            Purpose::Work(number, _) => {
                if let Some(state) = self.direct.get_mut(&EndpointId { rank, number }) {
                    state.failure.get_or_insert(cause);
                }
                return self.complete(completion, &mut Caller::Nobody);
            }
        };
        Err(io::Error::other(lost))
    }

    #[inline(always)]
    fn complete(&mut self, completion: Completion, caller: &mut Caller) -> io::Result<()> {
        let Completion { rank, purpose, len } = completion;
        let moved = match purpose {
            Purpose::Receive(buffer) => self.take_message(buffer, len, caller)?,
            Purpose::Send(buffer, stream) => {
                self.queue.buffers.give_back(buffer);
                let id = stream.map(|number| EndpointId { rank, number });
                id.filter(|id| self.streams.find(*id).is_some_and(Stream::note_sent))
            }
            Purpose::Work(number, work) => {
                let id = EndpointId { rank, number };
                let state = self.direct.get_mut(&id);
                state.map(|it| it.complete(work)).map(|()| id)
            }
        };
        if let Caller::Direct(id) | Caller::Reader(id, ..) = caller
            && moved == Some(*id)
        {
            return Ok(());
        }
        self.last_traffic = clock::now();
        if let Some(id) = moved {
            let stream = self.streams.find(id).map(|it| &mut it.wakeup);
            let direct = self.direct.get_mut(&id).map(|it| &mut it.wakeup);
            stream.or(direct).into_iter().for_each(Wakeup::wake);
        }
        Ok(())
    }

    /// Renews the receive, and returns the endpoint that has news.
    #[inline(always)]
    fn take_message(
        &mut self,
        mut buffer: Buffer,
        len: usize,
        caller: &mut Caller,
    ) -> io::Result<Option<EndpointId>> {
        let header = (buffer.bytes()[..len].get(..HEADER_BYTES)).map(pod_read_unaligned::<Header>);
        let is_ours = |it: &Header| it.job == self.job && (it.rank as usize) < self.queue.ranks();
        let Some(header) = header.filter(is_ours) else {
            return self.renew_receive(buffer).map(|()| None);
        };
        let (rank, number) = (header.rank, header.endpoint_and_kind >> 2 ^ 1);
        let (id, rest) = (
            EndpointId { rank, number },
            buffer.memory().slice(HEADER_BYTES..len),
        );
        let kinds = [Kind::Bytes, Kind::LookUp, Kind::Found, Kind::Notice];
        let moved = match kinds[header.endpoint_and_kind as usize % 4] {
            Kind::Bytes => return self.take_bytes((id, header), (buffer, rest), caller),
            Kind::LookUp => self.answer_look_up(id, header).map(|()| None)?,
            Kind::Found => Some(self.take_key(id, header, rest)),
            Kind::Notice => None,
        };
        self.renew_receive(buffer).map(|()| moved)
    }
}
