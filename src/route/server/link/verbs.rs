//! The verbs link: a byte stream as messages on a reliable queue pair.
//!
//! A TCP connection introduces the two ends, and stays open to show when one has gone. Each end
//! has `SLOTS` buffers for data; a message's number says how many of them its sender has emptied.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable, bytes_of};
use rustix::event::epoll::{self, EventData, EventFlags};

use super::{Alarm, Bytes, Listener, Pipe, Want};
use crate::boot::Secret;
use crate::route::rdma::{
    Access, Address, Capacity, Completions, Device, Need, Pinned, Queue, Verb, check, error_code,
    is_same_secret,
};

const SLOT_BYTES: usize = 4096;
const SLOTS: usize = 32;
/// An end with no data to send reports emptied buffers once there are this many.
const REPORTED_SLOTS: usize = SLOTS / 2;
const CAPACITY: Capacity = Capacity {
    sends: 2 * SLOTS,
    // Reports take a buffer too, until the next poll.
    receives: SLOTS + SLOTS / REPORTED_SLOTS,
    pieces: 1,
};
/// Sends report their completion this often.
const SIGNAL_INTERVAL: u64 = 8;
/// How often an end that only polls looks at its TCP connection.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Introduction {
    secret: Secret,
    /// 0, or the `errno` of a server that could make no queue pair.
    error: i32,
    address: Address,
}

/// A queue pair and its buffers.
struct Lane {
    /// First, so that the adapter lets go of the buffers before they are dropped.
    queue: Queue,
    /// Those for sending, then those for receiving.
    buffers: Pinned,
    /// Buffers at the other end that are known to be empty.
    credit: usize,
    /// Buffers at this end that were emptied since the last message.
    emptied: usize,
    /// Full buffers in order, each with its part that is still to be read.
    unread: VecDeque<(usize, Range<usize>)>,
    last_signalled: u64,
}

impl Lane {
    fn new(device: &Arc<Device>) -> io::Result<Self> {
        let completions = Completions::new(device, CAPACITY.sends + CAPACITY.receives)?;
        let bytes = (SLOTS + CAPACITY.receives) * SLOT_BYTES;
        let lane = Self {
            queue: Queue::new(&completions, CAPACITY)?,
            buffers: device.pin(bytes, Access::Local, Need::Essential)?,
            credit: SLOTS,
            emptied: 0,
            unread: VecDeque::new(),
            last_signalled: 0,
        };
        (SLOTS..SLOTS + CAPACITY.receives).try_for_each(|slot| lane.expect(slot))?;
        Ok(lane)
    }

    fn expect(&self, slot: usize) -> io::Result<()> {
        // SAFETY: the buffer is ours, and is not read again until it has arrived.
        unsafe {
            self.queue
                .expect(slot, self.buffers.piece(slot * SLOT_BYTES, SLOT_BYTES))
        }
    }

    fn poll(&mut self) -> io::Result<()> {
        let mut reports = smallvec::SmallVec::<[usize; 2]>::new();
        self.queue.poll(|arrival| {
            self.credit += arrival.number as usize;
            match arrival.len {
                0 => reports.push(arrival.tag),
                len => self.unread.push_back((arrival.tag, 0..len)),
            }
        })?;
        reports.into_iter().try_for_each(|slot| self.expect(slot))?;
        self.report()
    }

    fn can_send(&self) -> bool {
        self.credit > 0 && self.queue.in_flight() < SLOTS
    }

    /// Adds a message of the first `len` bytes of the next buffer to the chain.
    fn push(&mut self, len: usize) {
        let piece = self.buffers.piece(self.next_offset(), len);
        let verb = Verb::Send(std::mem::take(&mut self.emptied) as u32);
        self.queue.push(verb, piece, len <= self.queue.inline_bytes);
    }

    fn next_offset(&self) -> usize {
        self.queue.issued as usize % SLOTS * SLOT_BYTES
    }

    fn post(&mut self) -> io::Result<()> {
        let signalled = self.queue.issued - self.last_signalled >= SIGNAL_INTERVAL;
        if signalled {
            self.last_signalled = self.queue.issued;
        }
        // SAFETY: the buffers outlive the queue, and one is refilled only after its completion.
        unsafe { self.queue.post(signalled) }
    }

    fn report(&mut self) -> io::Result<()> {
        if self.emptied >= REPORTED_SLOTS && self.queue.in_flight() < CAPACITY.sends {
            self.push(0);
            self.post()?;
        }
        Ok(())
    }

    /// # Safety
    /// As for `Pipe::send`.
    unsafe fn send(&mut self, mut parts: [Bytes; 2]) -> io::Result<usize> {
        let (total, mut sent) = (parts[0].len + parts[1].len, 0);
        if !self.can_send() {
            self.poll()?;
        }
        while sent < total && self.can_send() {
            let buffer = self.buffers.piece(self.next_offset(), SLOT_BYTES).start;
            let mut filled = 0;
            for part in &mut parts {
                let len = part.len.min(SLOT_BYTES - filled);
                // SAFETY: the caller vouches for the part, and the buffer is free and has room.
                unsafe { farspan_strided::copy_bytes(part.start, buffer.add(filled), len) };
                (part.start, part.len) = (part.start.wrapping_add(len), part.len - len);
                filled += len;
            }
            self.push(filled);
            self.credit -= 1;
            sent += filled;
        }
        self.post().map(|()| sent)
    }

    /// # Safety
    /// As for `Pipe::receive`.
    unsafe fn receive(&mut self, into: Bytes) -> io::Result<usize> {
        if self.unread.is_empty() {
            self.poll()?;
        }
        let mut received = 0;
        while let Some((slot, rest)) = self.unread.front_mut().filter(|_| received < into.len) {
            let (slot, len) = (*slot, rest.len().min(into.len - received));
            let from = self
                .buffers
                .piece(slot * SLOT_BYTES + rest.start, len)
                .start;
            // SAFETY: the caller vouches for `into`, and the adapter is done with the buffer.
            unsafe { farspan_strided::copy_bytes(from, into.start.add(received), len) };
            received += len;
            rest.start += len;
            if rest.start == rest.end {
                self.unread.pop_front();
                self.expect(slot)?;
                self.emptied += 1;
            }
        }
        self.report().map(|()| received)
    }
}

struct VerbsPipe {
    /// First, so that the other end hears of a close before its messages fail.
    line: Box<dyn Pipe>,
    /// A server makes its own only for a rank of the job.
    lane: Option<Lane>,
    /// The other end's introduction, and how many of its bytes are here.
    theirs: (Introduction, usize),
    /// Watches the line and the completions.
    events: OwnedFd,
    looked: Instant,
    device: Arc<Device>,
    secret: Secret,
}

impl VerbsPipe {
    fn new(mut line: Box<dyn Pipe>, device: &Arc<Device>, secret: Secret) -> io::Result<Self> {
        let events = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        if let Alarm::On(socket, _) = line.alarm(Want::Read)? {
            // SAFETY: the line owns the descriptor.
            let socket = unsafe { BorrowedFd::borrow_raw(socket) };
            epoll::add(&events, socket, EventData::new_u64(0), EventFlags::IN)?;
        }
        Ok(Self {
            line,
            lane: None,
            theirs: (Introduction::zeroed(), 0),
            events,
            looked: Instant::now(),
            device: device.clone(),
            secret,
        })
    }

    /// Takes this end's lane, and tells the other end of it, or why there is none.
    fn introduce(&mut self, made: io::Result<Lane>) -> io::Result<()> {
        let made = made.and_then(|lane| {
            let channel = lane.queue.completions.descriptor();
            epoll::add(&self.events, channel, EventData::new_u64(0), EventFlags::IN)?;
            Ok(lane)
        });
        let mine = Introduction {
            secret: self.secret,
            error: made.as_ref().err().map_or(0, error_code),
            address: made
                .as_ref()
                .map_or(Address::zeroed(), |lane| lane.queue.address),
        };
        // SAFETY: both parts are ours.
        let sent = unsafe { self.line.send([bytes_of(&mine).into(), (&[][..]).into()]) };
        self.lane = Some(made?);
        // A new socket has room.
        let whole = sent? == size_of_val(&mine);
        whole.then_some(()).ok_or(io::ErrorKind::WriteZero.into())
    }

    /// Carries the introductions further, and returns whether they are over.
    fn is_connected(&mut self) -> io::Result<bool> {
        let (theirs, filled) = &mut self.theirs;
        let rest = &mut bytemuck::bytes_of_mut(theirs)[*filled..];
        let (start, len) = (rest.as_mut_ptr(), rest.len());
        if len == 0 {
            return Ok(true);
        }
        // SAFETY: the space is ours.
        let received = unsafe { self.line.receive(Bytes { start, len })? };
        *filled += received;
        if received < len {
            return Ok(false);
        }
        let theirs = *theirs;
        if !is_same_secret(&theirs.secret, &self.secret) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        check("making a queue pair there", theirs.error)?;
        match &mut self.lane {
            Some(lane) => lane.queue.connect(&theirs.address)?,
            None => {
                let connect = |mut lane: Lane| lane.queue.connect(&theirs.address).map(|()| lane);
                self.introduce(Lane::new(&self.device).and_then(connect))?;
            }
        }
        Ok(true)
    }

    /// Fails if the other end has gone. Nothing else comes on the line.
    fn look_at_line(&mut self) -> io::Result<()> {
        self.looked = Instant::now();
        let mut byte = 0_u8;
        let (start, len) = (&raw mut byte, 1);
        // SAFETY: the byte is ours.
        unsafe { self.line.receive(Bytes { start, len }) }.map(drop)
    }

    /// Runs `step` on the lane, once that is connected.
    fn on_lane<R: Default>(
        &mut self,
        step: impl FnOnce(&mut Lane) -> io::Result<R>,
    ) -> io::Result<R> {
        if !self.is_connected()? {
            return Ok(R::default());
        }
        let outcome = step(self.lane.as_mut().expect("a connected end has a lane"));
        // Messages to an end that has merely left fail too.
        outcome.or_else(|error| self.look_at_line().and(Err(error)))
    }

    /// As `look_at_line`, but a reader first gets what came before the close.
    fn check_other_end(&mut self, want: Want) -> io::Result<()> {
        let has_unread = |lane: &mut Lane| lane.poll().map(|()| !lane.unread.is_empty());
        if self.theirs.1 == size_of::<Introduction>()
            && let Err(gone) = self.look_at_line()
            && (want == Want::Write || !self.on_lane(has_unread).unwrap_or(false))
        {
            return Err(gone);
        }
        Ok(())
    }

    fn count(&mut self, moved: usize, want: Want) -> io::Result<usize> {
        if moved == 0 && self.looked.elapsed() > LOOK_INTERVAL {
            self.check_other_end(want)?;
        }
        Ok(moved)
    }
}

impl Pipe for VerbsPipe {
    unsafe fn send(&mut self, parts: [Bytes; 2]) -> io::Result<usize> {
        // SAFETY: the caller's promise.
        let sent = self.on_lane(|lane| unsafe { lane.send(parts) })?;
        self.count(sent, Want::Either)
    }

    unsafe fn receive(&mut self, into: Bytes) -> io::Result<usize> {
        // SAFETY: the caller's promise.
        let received = self.on_lane(|lane| unsafe { lane.receive(into) })?;
        self.count(received, Want::Read)
    }

    fn is_trusted(&self) -> bool {
        self.lane.is_some()
    }

    fn alarm(&mut self, want: Want) -> io::Result<Alarm> {
        // Asked first: a lane that came into being further down would never be armed.
        if !self.is_connected()? {
            return Ok(Alarm::On(self.events.as_raw_fd(), Want::Read));
        }
        let arm = |lane: &mut Lane| lane.queue.completions.arm();
        // If no completion ended the last sleep, the line may have.
        if !self.on_lane(arm)? {
            self.check_other_end(want)?;
        }
        let is_ready = self.on_lane(|lane| {
            lane.poll()?;
            let can_read = want != Want::Write && !lane.unread.is_empty();
            Ok(can_read || want != Want::Read && lane.can_send())
        })?;
        Ok(if is_ready {
            Alarm::Now
        } else {
            Alarm::On(self.events.as_raw_fd(), Want::Read)
        })
    }
}

struct VerbsListener {
    lines: Box<dyn Listener>,
    device: Arc<Device>,
    secret: Secret,
}

impl Listener for VerbsListener {
    fn accept(&mut self) -> io::Result<Option<Box<dyn Pipe>>> {
        let pipe = |line| Ok(Box::new(VerbsPipe::new(line, &self.device, self.secret)?) as _);
        self.lines.accept()?.map(pipe).transpose()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.lines.descriptor()
    }
}

/// Makes each connection that `lines` accepts a verbs one.
pub(super) fn listen(
    lines: Box<dyn Listener>,
    device: &Arc<Device>,
    secret: Secret,
) -> Box<dyn Listener> {
    let device = device.clone();
    Box::new(VerbsListener {
        lines,
        device,
        secret,
    })
}

pub(super) fn connect(
    open_line: impl FnOnce() -> io::Result<Box<dyn Pipe>>,
    device: &Arc<Device>,
    secret: Secret,
) -> io::Result<Box<dyn Pipe>> {
    // First, because a server gives a new line little time to show the secret.
    let lane = Lane::new(device)?;
    let mut pipe = VerbsPipe::new(open_line()?, device, secret)?;
    pipe.introduce(Ok(lane))?;
    Ok(Box::new(pipe))
}
