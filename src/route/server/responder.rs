//! The target's half of a connection: it checks requests, carries them out, and replies.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farspan_accumulate::Update;

use super::framing::{Framing, Lending};
use super::protocol::{
    Flags, MAX_UNANSWERED_BYTES, Purpose, REPLY_BYTES, Received, Refusal, RemoteSide, ShortRead,
    ShortWrite, Task, WordOp, reply,
};
use crate::memory::{Arena, Key, RankBlock, Segment, Updater, ordering};
#[cfg(feature = "cuda")]
use crate::route::device::{DeviceAtomic, Stage};
use crate::route::region::{Payload, Region, Side};
use crate::route::release::Relay;
use crate::route::transfer::check_word;
use crate::route::{Action, shm};

/// A checked write whose payload is arriving.
struct IncomingWrite {
    key: Key,
    into: Payload,
    position: usize,
    update: Option<Update>,
    signal: Option<WordOp>,
    reply: Option<PendingReply>,
}

impl IncomingWrite {
    /// Stores as much of the payload as has come, and returns whether that was all.
    #[inline(always)]
    fn apply(
        &mut self,
        framing: &mut Framing,
        arena: &Arena,
        owner: &RankBlock,
    ) -> io::Result<bool> {
        let update = self.update.as_ref();
        let updater = || Some(Updater::new(&owner.stripes, arena.base(), update?));
        if !framing.absorb(&self.into, &mut self.position, updater)? {
            return Ok(false);
        }
        end_payload(self.position, &self.signal, owner);
        Ok(true)
    }
}

/// Follows the last of a write's `bytes`, and comes before its signal.
#[inline(always)]
fn end_payload(bytes: usize, signal: &Option<WordOp>, owner: &RankBlock) {
    ordering::after_operation();
    // Programs also wait on words that plain puts change.
    if signal.is_none() && bytes <= size_of::<u64>() {
        owner.doorbell.ring();
    }
}

struct PendingReply {
    /// The length of the request's header.
    header_bytes: usize,
    payload: Payload,
    /// The allocation that the payload lies in.
    key: Option<Key>,
}

impl PendingReply {
    /// Fills in a word's previous value, if the payload has room for one.
    #[inline(always)]
    fn with_previous(self, previous: u64) -> Self {
        let payload = match self.payload.bytes() {
            8 => Payload::copy_of(&previous.to_ne_bytes()),
            4 => Payload::copy_of(&(previous as u32).to_ne_bytes()),
            _ => Payload::NONE,
        };
        Self { payload, ..self }
    }
}

pub(super) struct Responder {
    arena: Arc<Arena>,
    relay: Arc<Relay>,
    delay: Option<Duration>,
    /// Under `FARSPAN_SERVER_DELAY`, when the next write may start.
    pub(super) paused_until: Option<Instant>,
    write: Option<IncomingWrite>,
    /// An atomic or a signal that a GPU is doing, which later requests must follow.
    #[cfg(feature = "cuda")]
    on_device: Option<(DeviceAtomic, Option<PendingReply>)>,
    /// Replies wait here rather than stop the input, which may hold replies for the other half.
    replies: VecDeque<PendingReply>,
    unanswered_bytes: usize,
    /// How much of the first reply's payload is sent, once the reply has started.
    sent: Option<usize>,
    pub(super) greeting: Option<Purpose>,
    pub(super) has_farewell: bool,
}

impl Responder {
    pub(super) fn new(arena: Arc<Arena>, relay: Arc<Relay>, delay: Option<Duration>) -> Self {
        Self {
            arena,
            relay,
            delay,
            paused_until: None,
            write: None,
            #[cfg(feature = "cuda")]
            on_device: None,
            replies: VecDeque::new(),
            unanswered_bytes: 0,
            sent: None,
            greeting: None,
            has_farewell: false,
        }
    }

    /// Whether a request has started, and is not done.
    pub(super) fn is_receiving(&self) -> bool {
        #[cfg(feature = "cuda")]
        if self.on_device.is_some() {
            return true;
        }
        self.write.is_some()
    }

    /// Whether a reply has started, so that nothing else may be sent until its end.
    pub(super) fn is_sending(&self) -> bool {
        self.sent.is_some()
    }

    pub(super) fn has_replies(&self) -> bool {
        !self.replies.is_empty()
    }

    /// Carries out as much of the next request as has come, and returns whether that was all. If the
    /// other half `is_between_requests`, a short one may have its reply added to the outbox at once.
    #[inline(always)]
    pub(super) fn take_request(
        &mut self,
        framing: &mut Framing,
        is_between_requests: bool,
    ) -> io::Result<bool> {
        if self.is_receiving() {
            return self.take_any_request(framing);
        }
        let can_reply = is_between_requests && !self.has_replies();
        let short = match ShortRead::decode(framing.inbox.bytes()) {
            Some(read) => self.take_short_read(read, framing, can_reply),
            None => self.take_short_write(framing, can_reply),
        };
        short.map_or_else(|| self.take_any_request(framing), |()| Ok(true))
    }

    /// Answers `read` if it is from host memory, and the outbox can take its reply. Otherwise, or if
    /// it is to be refused, this changes nothing.
    fn take_short_read(
        &self,
        read: ShortRead,
        framing: &mut Framing,
        can_reply: bool,
    ) -> Option<()> {
        (can_reply && framing.outbox.has_room(REPLY_BYTES + read.bytes).ok()?).then_some(())?;
        let (arena, side) = (&*self.arena, Side::contiguous(read.bytes, true));
        let (segment, _) = find_on_host(arena, read.key)?;
        let region = Region::requested(arena, &segment, read.offset, side, Action::Get)?;

        ordering::before_read();
        framing.outbox.append(reply(0));
        framing.outbox.fill(read.bytes, |into| region.pack(0, into));
        framing.take_request(ShortRead::ENCODED_BYTES, read.flags);
        Some(())
    }

    /// The same for the next request, if that is a [`ShortWrite`] to one allocation.
    fn take_short_write(&self, framing: &mut Framing, can_reply: bool) -> Option<()> {
        let (write, flags, header_bytes) = ShortWrite::decode(framing.inbox.bytes())?;
        let is_answerable =
            !flags.wants_reply || can_reply && framing.outbox.has_room(REPLY_BYTES).ok()?;
        (self.delay.is_none() && is_answerable).then_some(())?;
        let (arena, update) = (&*self.arena, write.update.as_ref());
        let (segment, owner) = find_on_host(arena, write.key)?;
        if let Some(WordOp { key, offset, op }) = write.signal {
            (key == write.key).then_some(())?;
            check_word(offset, op.bytes(), segment.bytes).ok()?;
        }
        let action = update.map_or(Action::Put, Action::Accumulate);
        let region = Region::requested(arena, &segment, write.offset, write.side(), action)?;

        let bytes = write.payload.len();
        if bytes > 0 {
            let updater = update.map(|update| Updater::new(&owner.stripes, arena.base(), update));
            region.store(0, write.payload, updater);
        }
        end_payload(bytes, &write.signal, owner);
        if let Some(WordOp { offset, op, .. }) = &write.signal {
            shm::requested_atomic(arena, (&segment, owner), *offset, op).expect("it was checked");
        }
        framing.take_request(header_bytes + bytes, flags);
        if flags.wants_reply {
            framing.outbox.append(reply(0));
        }
        Some(())
    }

    #[inline(never)]
    fn take_any_request(&mut self, framing: &mut Framing) -> io::Result<bool> {
        while !self.is_receiving() {
            let Some(received) = Task::decode(framing.inbox.bytes())? else {
                if framing.receive()? {
                    continue;
                }
                return Ok(false);
            };
            if self.is_paused(&received.task) {
                return Ok(false);
            }
            framing.take_request(received.header_bytes, received.flags);
            self.start(received, framing)?;
            if !self.is_receiving() {
                return Ok(true);
            }
        }
        if self.write.is_some() && !self.resume_write(framing)? {
            return Ok(false);
        }
        #[cfg(feature = "cuda")]
        if let Some((atomic, reply)) = &mut self.on_device {
            let Some(previous) = atomic.poll().map_err(io::Error::other)? else {
                framing.awaits_device = true;
                return Ok(false);
            };
            let reply = reply.take().map(|reply| reply.with_previous(previous));
            (self.on_device, framing.moved) = (None, true);
            self.queue(reply);
        }
        Ok(true)
    }

    fn is_paused(&mut self, task: &Task) -> bool {
        let writes = matches!(task, Task::Write { .. } | Task::Atomic(_));
        let Some(delay) = self.delay.filter(|_| writes) else {
            return false;
        };
        let until = self.paused_until.unwrap_or_else(|| Instant::now() + delay);
        self.paused_until = Some(until).filter(|&until| Instant::now() < until);
        self.paused_until.is_some()
    }

    /// Refuses a request before any of it is carried out, or else does as much of it as it can.
    #[inline(always)]
    fn start(&mut self, received: Received, framing: &mut Framing) -> io::Result<()> {
        let Received {
            task,
            flags:
                Flags {
                    wants_reply,
                    fetches,
                    ..
                },
            header_bytes,
        } = received;
        // An origin stops at the limit, so it overshoots by one header at most.
        if wants_reply && self.unanswered_bytes >= MAX_UNANSWERED_BYTES {
            return Err(Refusal::Malformed.into());
        }
        let reply = |payload, key| {
            let payload = if fetches { payload } else { Payload::NONE };
            wants_reply.then_some(PendingReply {
                header_bytes,
                payload,
                key,
            })
        };
        let reply = match task {
            Task::Nothing => reply(Payload::NONE, None),
            Task::Farewell => {
                self.has_farewell = true;
                reply(Payload::NONE, None)
            }
            Task::Greeting(purpose) => {
                self.greeting = Some(purpose);
                None
            }
            Task::Atomic(word) => {
                let room = Payload::copy_of(&[0; 8][..word.op.bytes()]);
                self.atomic(&word, reply(room, None))?
            }
            Task::Release(key) => {
                let was_last = self
                    .arena
                    .table()
                    .release(key)
                    .ok_or(Refusal::NoAllocation)?;
                reply(Payload::copy_of(&[was_last.into()]), None)
            }
            Task::Free { key, from } => {
                let step = self.arena.table().note_free(key, from);
                self.relay.push(key, step.ok_or(Refusal::NoAllocation)?);
                reply(Payload::NONE, None)
            }
            Task::Read(remote) => {
                ordering::before_read();
                let key = remote.key;
                reply(self.payload(remote, Action::Get)?.0, Some(key))
            }
            Task::Write {
                remote,
                update,
                signal,
            } => {
                signal.iter().try_for_each(|word| self.check_word(word))?;
                let action = update.as_ref().map_or(Action::Put, Action::Accumulate);
                let (key, (into, owner)) = (remote.key, self.payload(remote, action)?);
                let mut write = IncomingWrite {
                    key,
                    into,
                    position: 0,
                    update,
                    signal,
                    reply: reply(Payload::NONE, None),
                };
                if write.apply(framing, &self.arena, owner)? {
                    return self.finish_write(signal, write.reply);
                }
                self.write = Some(write);
                None
            }
        };
        self.queue(reply);
        Ok(())
    }

    /// Goes on with the write that has started, and returns whether it is done.
    fn resume_write(&mut self, framing: &mut Framing) -> io::Result<bool> {
        let write = self.write.as_mut().expect("a write has started");
        let owner = find(&self.arena, write.key)?.1;
        if !write.apply(framing, &self.arena, owner)? {
            return Ok(false);
        }
        let IncomingWrite { signal, reply, .. } = self.write.take().expect("a write has started");
        self.finish_write(signal, reply).map(|()| true)
    }

    #[inline(always)]
    fn finish_write(
        &mut self,
        signal: Option<WordOp>,
        reply: Option<PendingReply>,
    ) -> io::Result<()> {
        let reply = match signal {
            Some(word) => self.atomic(&word, reply)?,
            None => reply,
        };
        self.queue(reply);
        Ok(())
    }

    #[inline(always)]
    fn queue(&mut self, reply: Option<PendingReply>) {
        if let Some(reply) = reply {
            self.unanswered_bytes += reply.header_bytes;
            self.replies.push_back(reply);
        }
    }

    /// The place of `remote`, and its owner.
    #[inline(always)]
    fn payload(&self, remote: RemoteSide, action: Action) -> io::Result<(Payload, &RankBlock)> {
        let (arena, RemoteSide { key, offset, side }) = (&self.arena, remote);
        let (segment, owner) = find(arena, key)?;
        #[cfg(feature = "cuda")]
        if segment.is_on_device() {
            // An empty part has no memory to map, and a signal may still follow.
            if side.bytes() == 0 {
                return Ok((Payload::NONE, owner));
            }
            let stage = Stage::requested(arena, &segment, (offset, side), action);
            let stage = stage.map_err(io::Error::other)?;
            return Ok((Payload::Staged(stage.ok_or(Refusal::OutOfBounds)?), owner));
        }
        let region = Region::requested(arena, &segment, offset, side, action);
        Ok((Payload::InPlace(region.ok_or(Refusal::OutOfBounds)?), owner))
    }

    fn check_word(&self, word: &WordOp) -> Result<(), Refusal> {
        let segment = find(&self.arena, word.key)?.0;
        check_word(word.offset, word.op.bytes(), segment.bytes).map_err(|_| Refusal::OutOfBounds)
    }

    /// Applies `word` and returns its finished `reply`, unless a GPU has to do that first.
    #[inline(always)]
    fn atomic(
        &mut self,
        word: &WordOp,
        reply: Option<PendingReply>,
    ) -> io::Result<Option<PendingReply>> {
        let (segment, owner) = find(&self.arena, word.key)?;
        #[cfg(feature = "cuda")]
        if segment.is_on_device() {
            let fetches = reply.as_ref().is_some_and(|it| it.payload.bytes() != 0);
            let atomic = DeviceAtomic::new(&self.arena, (&segment, word.offset), word.op, fetches);
            self.on_device = Some((atomic.map_err(io::Error::other)?, reply));
            return Ok(None);
        }
        let previous = shm::requested_atomic(&self.arena, (&segment, owner), word.offset, &word.op);
        let previous = previous.ok_or(Refusal::OutOfBounds)?;
        Ok(reply.map(|reply| reply.with_previous(previous)))
    }

    /// Encodes as many replies as there is room for.
    pub(super) fn send_replies(&mut self, framing: &mut Framing) -> io::Result<()> {
        while let Some(next) = self.replies.front() {
            // A read that has waited must not touch an allocation that was freed meanwhile.
            next.key.map(|key| find(&self.arena, key)).transpose()?;
            if self.sent.is_none() {
                let start = reply(next.payload.bytes());
                if !framing.make_room(start.len())? {
                    break;
                }
                framing.outbox.append(start);
            }
            // A read may take effect at any time until its origin has the reply.
            let position = self.sent.get_or_insert(0);
            if !framing.emit(&next.payload, position, Lending::Reply)? {
                break;
            }
            self.sent = None;
            self.unanswered_bytes -= next.header_bytes;
            self.replies.pop_front();
        }
        Ok(())
    }
}

#[inline(always)]
fn find_on_host(arena: &Arena, key: Key) -> Option<(Segment, &RankBlock)> {
    find(arena, key).ok().filter(|it| !it.0.is_on_device())
}

/// A live allocation and its owner.
fn find(arena: &Arena, key: Key) -> Result<(Segment, &RankBlock), Refusal> {
    arena.table().find(key).ok_or(Refusal::NoAllocation)
}
