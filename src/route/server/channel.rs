//! An origin's connection to one server: sending requests, taking replies, and knowing which
//! writes have arrived.
//!
//! A write's payload is consumed before its call returns, so only replies refer to the program's
//! memory afterwards.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use bytemuck::bytes_of;

use super::link::{self, Want};
use super::protocol::{Hello, MAX_PIECE_BYTES, MAX_PIECES, Region, Reply, Request, Task, WordOp};
use super::wire::{DIRECT_BYTES, Wire};
use super::{Directory, Failure};
use crate::memory::{AtomicOp, Awaited, Key, Poll, Shift, Wakeup};
use crate::route::shape::{Side, for_each_batch};
use crate::route::{Action, FenceScope, Mode, Place, Runtime, Shape, Transfer};

/// The most unanswered requests. Past it a caller waits, so memory stays bounded.
const MAX_AWAITED: usize = 4096;
/// Replies that a server can always buffer, so that it goes on with the requests after them even
/// if the origin never reads.
const REPLY_ALLOWANCE: usize = DIRECT_BYTES / 2;
/// A server that is flooded by strangers may drop a new connection.
const CONNECT_ATTEMPTS: usize = 4;

/// Where a reply goes.
enum Sink {
    Nowhere,
    Word {
        into: *mut u8,
        bytes: usize,
    },
    Payload {
        base: *mut u8,
        side: Side,
        bytes: usize,
    },
}

struct Expected {
    operation: u64,
    request: u64,
    sink: Sink,
}

impl Sink {
    fn reply_bytes(&self) -> usize {
        size_of::<Reply>()
            + if let Self::Payload { bytes, .. } = self {
                *bytes
            } else {
                0
            }
    }
}

pub(crate) struct Channel {
    wire: Wire,
    node: usize,
    expected: VecDeque<Expected>,
    expected_bytes: usize,
    /// How much of the first expected payload is here, once its `Reply` is.
    received: Option<usize>,
    /// Requests are numbered from 1. This is the last one sent; the next three are no greater.
    requests: u64,
    /// The last request known to have taken effect.
    applied: u64,
    last_program_write: u64,
    last_write: u64,
    /// The first write that may need more calls from this side to arrive.
    unsettled: Option<u64>,
    /// Whether the program fenced its last write before the next. If so, a blocking write asks
    /// for its acknowledgement itself, and the fence only waits.
    fences_each_write: bool,
    writes_since_fence: u64,
}

// SAFETY: the pointers in `expected` are lent until their operations complete, on any thread.
unsafe impl Send for Channel {}

impl Channel {
    pub(crate) fn connect(runtime: &Runtime, node: usize) -> Result<Self, Failure> {
        let greet = || {
            let mut channel = Self::new(Wire::new(Directory::connect(runtime, node)?)?, node);
            channel.wire.outbox.append(bytes_of(&Hello {
                secret: runtime.topology.secret,
                rank: runtime.topology.rank as u64,
            }));
            channel.expect(0, Sink::Nowhere);
            Ok::<_, Failure>(
                channel
                    .drive(runtime, "a connection", |channel| {
                        channel.expected.is_empty()
                    })
                    .map(|()| channel),
            )
        };
        (1..CONNECT_ATTEMPTS).try_fold(greet()?, |greeted, _| {
            if greeted.is_ok() {
                Ok(greeted)
            } else {
                greet()
            }
        })?
    }

    fn new(wire: Wire, node: usize) -> Self {
        Self {
            wire,
            node,
            expected: VecDeque::new(),
            expected_bytes: 0,
            received: None,
            requests: 0,
            applied: 0,
            last_program_write: 0,
            last_write: 0,
            unsettled: None,
            fences_each_write: false,
            writes_since_fence: 0,
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.applied == self.requests
    }

    /// # Safety
    /// As for `Router::submit`; the transfer has been checked.
    pub(crate) unsafe fn transfer(
        &mut self,
        runtime: &Runtime,
        operation: u64,
        transfer: &Transfer,
        mode: Mode,
    ) -> Result<(), Failure> {
        let is_get = matches!(transfer.action, Action::Get);
        let mut send = |shape: Shape, src: usize, dst: usize, last: bool| {
            let (local, remote) = if is_get { (dst, src) } else { (src, dst) };
            let base = transfer.local.wrapping_add(local);
            let (key, offset) = (
                transfer.remote.target.segment.key,
                transfer.remote.offset + remote,
            );
            let region = Region {
                key,
                offset,
                side: Side::of(shape, is_get),
            };
            let update = match transfer.action {
                Action::Get => {
                    let sink = Sink::Payload {
                        base,
                        side: Side::of(shape, false),
                        bytes: shape.bytes(),
                    };
                    return self.send(runtime, operation, Task::Read(region), Some(sink));
                }
                Action::Put => None,
                Action::Accumulate(update) => Some(*update),
            };
            let signal = transfer
                .signal
                .filter(|_| last)
                .map(|signal| word_op(&signal.word, &signal.op));
            self.send_write(
                runtime,
                operation,
                Task::Write {
                    region,
                    update,
                    signal,
                },
                mode,
            )?;
            // SAFETY: the caller vouches for the local side.
            unsafe { self.send_payload(runtime, shape, base) }?;
            self.unsettled.get_or_insert(operation);
            Ok(())
        };
        match transfer.shape {
            shape if shape.bytes() == 0 => send(Shape::Contiguous(0), 0, 0, true),
            Shape::Vector(vector) => for_each_batch(vector, MAX_PIECES, MAX_PIECE_BYTES, send),
            shape => send(shape, 0, 0, true),
        }
    }

    /// # Safety
    /// As for `Router::atomic`.
    pub(crate) unsafe fn atomic(
        &mut self,
        runtime: &Runtime,
        operation: u64,
        word: &Place,
        op: &AtomicOp,
        previous: *mut u8,
        mode: Mode,
    ) -> Result<(), Failure> {
        let task = Task::Atomic(word_op(word, op));
        if previous.is_null() {
            self.send_write(runtime, operation, task, mode)?;
        } else {
            self.send(
                runtime,
                operation,
                task,
                Some(Sink::Word {
                    into: previous,
                    bytes: op.bytes(),
                }),
            )?;
        }
        self.unsettled.get_or_insert(operation);
        Ok(())
    }

    /// # Safety
    /// `last` is valid until the operation completes.
    pub(crate) unsafe fn release(
        &mut self,
        runtime: &Runtime,
        operation: u64,
        key: Key,
        last: *mut u64,
    ) -> Result<(), Failure> {
        self.send(
            runtime,
            operation,
            Task::Release(key),
            Some(Sink::Word {
                into: last.cast(),
                bytes: 8,
            }),
        )
    }

    fn send_write(
        &mut self,
        runtime: &Runtime,
        operation: u64,
        task: Task,
        mode: Mode,
    ) -> Result<(), Failure> {
        if mode != Mode::Internal {
            self.writes_since_fence += 1;
            self.fences_each_write &= self.writes_since_fence == 1;
        }
        let acknowledged = mode == Mode::Blocking && self.fences_each_write;
        self.send(
            runtime,
            operation,
            task,
            acknowledged.then_some(Sink::Nowhere),
        )?;
        self.last_write = self.requests;
        if mode != Mode::Internal {
            self.last_program_write = self.requests;
        }
        Ok(())
    }

    /// Queues a request, which gets a reply if it has a `sink`.
    fn send(
        &mut self,
        runtime: &Runtime,
        operation: u64,
        task: Task,
        sink: Option<Sink>,
    ) -> Result<(), Failure> {
        let request = Request {
            task,
            wants_reply: sink.is_some(),
        };
        let bytes = request.encoded_bytes();
        self.drive(runtime, "room to send", |channel| {
            channel.wire.outbox.room() >= bytes && channel.expected.len() < MAX_AWAITED
        })?;
        request.encode(|part| self.wire.outbox.append(part));
        self.requests += 1;
        if let Some(sink) = sink {
            self.expect(operation, sink);
        }
        Ok(())
    }

    fn expect(&mut self, operation: u64, sink: Sink) {
        self.expected_bytes += sink.reply_bytes();
        self.expected.push_back(Expected {
            operation,
            request: self.requests,
            sink,
        });
    }

    /// # Safety
    /// The source side of `shape` is valid at `base`.
    unsafe fn send_payload(
        &mut self,
        runtime: &Runtime,
        shape: Shape,
        base: *mut u8,
    ) -> Result<(), Failure> {
        // With the target's strides gone, the local side may collapse further.
        let packing = if let Shape::Strided(plan) = shape {
            Some(plan.packing())
        } else {
            None
        };
        let shape = packing.as_ref().map_or(shape, Shape::of);
        let mut done = 0;
        self.run(
            runtime,
            "room to send",
            &mut |channel| {
                // SAFETY: the caller's promise.
                let moved =
                    done < shape.bytes() && unsafe { channel.wire.emit(shape, base, &mut done)? };
                Ok(if done == shape.bytes() {
                    Poll::Ready
                } else {
                    progress(moved || channel.take_replies()?)
                })
            },
            true,
        )
    }

    /// Takes whatever replies have come, and returns whether anything had.
    fn take_replies(&mut self) -> Result<bool, Failure> {
        let mut moved = false;
        while let Some(expected) = self.expected.front() {
            let Some(done) = &mut self.received else {
                let Some(reply) = self.wire.inbox.take::<Reply>() else {
                    if !self.wire.receive()? {
                        break;
                    }
                    moved = true;
                    continue;
                };
                if let Some(objection) = reply.objection() {
                    return Err(io::Error::other(format!(
                        "its server refused a request: {objection}"
                    )));
                }
                if let Sink::Word { into, bytes } = expected.sink {
                    // SAFETY: lent for this purpose until now.
                    unsafe { crate::memory::deliver(reply.value, into, bytes) };
                }
                self.received = Some(0);
                continue;
            };
            match &expected.sink {
                Sink::Payload { base, side, bytes } if *done < *bytes => {
                    // SAFETY: lent for this purpose until the operation completes.
                    let absorb =
                        |shape: Shape| unsafe { self.wire.absorb(shape, *base, done, None) };
                    if !side.with_shape(absorb)? {
                        break;
                    }
                }
                sink => {
                    self.expected_bytes -= sink.reply_bytes();
                    self.applied = expected.request;
                    self.received = None;
                    self.expected.pop_front();
                }
            }
            moved = true;
        }
        Ok(moved)
    }

    /// Sends and receives what it can, and returns whether anything moved.
    fn pump(&mut self, done: impl Fn(&Self) -> bool) -> Result<Poll, Failure> {
        let sent = self.wire.flush()?;
        self.update_settled()?;
        let received = !done(self) && self.take_replies()?;
        self.update_settled()?;
        Ok(if done(self) {
            Poll::Ready
        } else {
            progress(sent || received)
        })
    }

    fn update_settled(&mut self) -> Result<(), Failure> {
        let unobstructed = self.wire.outbox.is_empty() && self.expected_bytes <= REPLY_ALLOWANCE;
        if self.unsettled.is_some()
            && (self.is_idle() || unobstructed && self.wire.pipe.is_drained()?)
        {
            self.unsettled = None;
        }
        Ok(())
    }

    fn drive(
        &mut self,
        runtime: &Runtime,
        what: &str,
        done: impl Fn(&Self) -> bool,
    ) -> Result<(), Failure> {
        if done(self) {
            Ok(())
        } else {
            self.run(runtime, what, &mut |channel| channel.pump(&done), false)
        }
    }

    /// Repeats `step` until it is ready.
    fn run(
        &mut self,
        runtime: &Runtime,
        what: &str,
        step: Step,
        sending: bool,
    ) -> Result<(), Failure> {
        let node = self.node;
        let mut outcome = Ok(());
        let shift = (!sending).then(|| self.shift_for_asking(runtime)).flatten();
        if !matches!(step(self)?, Poll::Ready) {
            let describe = || format!("{what} from {}", runtime.topology.name_node(node));
            let mut driver = Driver {
                channel: self,
                step,
                sending,
            };
            outcome = runtime
                .waiter
                .wait_on_shift(shift, Wakeup::Announced, &describe, &mut driver)
                .map_err(io::Error::other);
        }
        self.count_messages(runtime);
        outcome
    }

    /// Sending takes long enough for another node's request to come meanwhile. Doing that request
    /// here is cheaper than having it wake the server's thread.
    fn shift_for_asking<'a>(&self, runtime: &'a Runtime) -> Option<Shift<'a>> {
        if self.wire.outbox.is_empty() || self.expected.back()?.request != self.requests {
            return None;
        }
        runtime.waiter.start_shift_on_demand()
    }

    fn count_messages(&mut self, runtime: &Runtime) {
        runtime
            .counters
            .messages(std::mem::take(&mut self.wire.messages));
    }

    /// Sends what it can now.
    pub(crate) fn push(&mut self, runtime: &Runtime) -> Result<(), Failure> {
        let shift = self.shift_for_asking(runtime);
        self.wire.flush()?;
        if let Some(shift) = shift {
            shift.finish();
        }
        self.count_messages(runtime);
        Ok(())
    }

    fn is_complete(&self, operation: u64) -> bool {
        let mut lent = self
            .expected
            .iter()
            .filter(|expected| !matches!(expected.sink, Sink::Nowhere));
        self.unsettled.is_none_or(|first| first > operation)
            && lent.next().is_none_or(|first| first.operation > operation)
    }

    pub(crate) fn test(&mut self, runtime: &Runtime, operation: u64) -> Result<bool, Failure> {
        if !self.is_complete(operation) {
            self.pump(|channel| channel.is_complete(operation))?;
            self.count_messages(runtime);
        }
        Ok(self.is_complete(operation))
    }

    /// Waits until the operations up to this one need nothing more from this side.
    pub(crate) fn wait(&mut self, runtime: &Runtime, operation: u64) -> Result<(), Failure> {
        self.drive(runtime, "a transfer", |channel| {
            channel.is_complete(operation)
        })
    }

    /// Waits until all writes arrive without further calls.
    pub(crate) fn settle(&mut self, runtime: &Runtime) -> Result<(), Failure> {
        self.drive(runtime, "room to send", |channel| {
            channel.unsettled.is_none()
        })
    }

    fn last_write(&self, scope: FenceScope) -> u64 {
        if scope == FenceScope::Program {
            self.last_program_write
        } else {
            self.last_write
        }
    }

    pub(crate) fn start_fence(
        &mut self,
        runtime: &Runtime,
        scope: FenceScope,
    ) -> Result<(), Failure> {
        if self.writes_since_fence > 0 {
            self.fences_each_write = std::mem::take(&mut self.writes_since_fence) == 1;
        }
        let answered = self
            .expected
            .back()
            .map_or(self.applied, |expected| expected.request);
        if self.last_write(scope) > answered {
            runtime.counters.fence();
            self.send(runtime, 0, Task::Nothing, Some(Sink::Nowhere))?;
        }
        self.push(runtime)
    }

    pub(crate) fn fence(&mut self, runtime: &Runtime, scope: FenceScope) -> Result<(), Failure> {
        self.start_fence(runtime, scope)?;
        self.drive(runtime, "a fence's acknowledgement", |channel| {
            channel.expected.is_empty()
        })
    }
}

fn word_op(word: &Place, op: &AtomicOp) -> WordOp {
    WordOp {
        key: word.target.segment.key,
        offset: word.offset,
        op: *op,
    }
}

fn progress(moved: bool) -> Poll {
    if moved { Poll::Progress } else { Poll::Idle }
}

type Step<'a> = &'a mut dyn FnMut(&mut Channel) -> Result<Poll, Failure>;

struct Driver<'a, 'b> {
    channel: &'a mut Channel,
    step: Step<'b>,
    /// A payload is waiting for room, whether or not the outbox is empty.
    sending: bool,
}

impl Awaited for Driver<'_, '_> {
    fn poll(&mut self) -> crate::Result<Poll> {
        Ok((self.step)(self.channel)?)
    }

    fn sleep(&mut self, at_most: Duration) -> crate::Result<()> {
        let wire = &mut self.channel.wire;
        let want = if self.sending || !wire.outbox.is_empty() {
            Want::Either
        } else {
            Want::Read
        };
        Ok(link::sleep(wire.pipe.alarm(want)?, at_most)?)
    }
}
