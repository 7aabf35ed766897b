//! The server's side of one connection: checking and carrying out its requests.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use bytemuck::bytes_of;

use super::link::{Alarm, Pipe, Want};
use super::protocol::{Hello, Refusal, Region, Reply, Request, Task, WordOp};
use super::wire::Wire;
use crate::boot::Secret;
use crate::memory::{Arena, Key, RankBlock, Updater};
use crate::route::transfer::{check_shape, check_word};
use crate::route::{Action, shm};

/// Reads and bulk steps in one turn, after which the other connections get theirs.
const TURN_STEPS: usize = 16;

/// What a server serves.
pub(super) struct Host {
    pub(super) arena: Arc<Arena>,
    pub(super) secret: Secret,
    pub(super) delay: Option<Duration>,
}

impl Host {
    /// The first byte, length and owner of a live allocation.
    fn find(&self, key: Key) -> Result<(*mut u8, usize, &RankBlock), Refusal> {
        let (segment, owner) = self.arena.table().find(key).ok_or(Refusal::NoAllocation)?;
        Ok((
            self.arena.base().wrapping_add(segment.offset),
            segment.bytes,
            owner,
        ))
    }

    fn check_region(&self, region: &Region, action: Action) -> Result<(), Refusal> {
        let len = self.find(region.key)?.1;
        let checked = region
            .side
            .with_shape(|shape| check_shape(action, shape, region.offset, len));
        checked.map_err(|_| Refusal::OutOfBounds)
    }

    fn word(&self, word: &WordOp) -> Result<(*mut u8, &RankBlock), Refusal> {
        let (start, len, owner) = self.find(word.key)?;
        check_word(word.offset, word.op.bytes(), len).map_err(|_| Refusal::OutOfBounds)?;
        Ok((start.wrapping_add(word.offset), owner))
    }

    fn atomic(&self, word: &WordOp) -> Result<u64, Refusal> {
        let (address, owner) = self.word(word)?;
        // SAFETY: checked just now.
        Ok(unsafe { shm::atomic(&word.op, address, owner) })
    }

    /// Refuses a transfer before any of it is carried out.
    fn check(&self, task: &Task) -> Result<(), Refusal> {
        match task {
            Task::Write {
                region,
                update,
                signal,
            } => {
                self.check_region(
                    region,
                    update.as_ref().map_or(Action::Put, Action::Accumulate),
                )?;
                signal.iter().try_for_each(|word| self.word(word).map(drop))
            }
            Task::Read(region) => self.check_region(region, Action::Get),
            Task::Nothing | Task::Atomic(_) | Task::Release(_) => Ok(()),
        }
    }
}

enum Trouble {
    Refused(Refusal),
    Link(io::Error),
}

impl From<Refusal> for Trouble {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<io::Error> for Trouble {
    fn from(error: io::Error) -> Self {
        Self::Link(error)
    }
}

/// What one step achieved.
enum Step {
    /// It used up buffered input, which is bounded.
    Buffered,
    /// It moved data, and could go on for ever.
    Streamed,
    NeedsInput,
    NeedsOutput,
}

pub(super) struct Connection {
    wire: Wire,
    origin: Option<u64>,
    /// A checked request, and how much of its payload has moved.
    current: Option<(Request, usize)>,
    /// What the next turn needs; `None` if the last was merely cut short.
    want: Option<Want>,
}

impl Connection {
    pub(super) fn new(pipe: Box<dyn Pipe>) -> io::Result<Self> {
        Ok(Self {
            wire: Wire::new(pipe)?,
            origin: None,
            current: None,
            want: Some(Want::Read),
        })
    }

    /// The rank at the other end, once it has shown the job's secret.
    pub(super) fn origin(&self) -> Option<u64> {
        self.origin
    }

    /// Whether it has yet to show the job's secret.
    pub(super) fn is_stranger(&self) -> bool {
        self.origin.is_none() && !self.wire.pipe.is_trusted()
    }

    /// What tells that it is time for the next turn.
    pub(super) fn alarm(&mut self) -> io::Result<Alarm> {
        self.want
            .map_or(Ok(Alarm::None), |want| self.wire.pipe.alarm(want))
    }

    /// Does a bounded amount of work, and returns whether there was any. An error ends the
    /// connection.
    pub(super) fn turn(&mut self, host: &Host) -> io::Result<bool> {
        self.take_turn(host).map_err(|trouble| match trouble {
            Trouble::Link(error) => error,
            Trouble::Refused(refusal) => {
                // In the middle of a get's payload a reply would be taken for data.
                let replying = matches!(
                    self.current,
                    Some((
                        Request {
                            task: Task::Read(_),
                            ..
                        },
                        _
                    ))
                );
                let reply = Reply {
                    refusal: refusal as u64,
                    value: 0,
                };
                if !replying && self.wire.outbox.room() >= size_of::<Reply>() {
                    self.wire.outbox.append(bytes_of(&reply));
                    let _ = self.wire.flush();
                }
                let objection = reply.objection().unwrap_or_default();
                io::Error::other(format!("a request was refused: {objection}"))
            }
        })
    }

    fn take_turn(&mut self, host: &Host) -> Result<bool, Trouble> {
        let (mut worked, mut steps) = (false, 0);
        loop {
            let (moved, want) = match self.step(host)? {
                Step::Buffered => {
                    worked = true;
                    continue;
                }
                Step::Streamed => (true, Want::Either),
                Step::NeedsOutput => (self.wire.flush()?, Want::Write),
                Step::NeedsInput => {
                    let flushed = self.wire.flush()?;
                    let received = self.current.is_none() && self.wire.receive()?;
                    let all_sent = self.wire.outbox.is_empty();
                    worked |= flushed;
                    (received, if all_sent { Want::Read } else { Want::Either })
                }
            };
            worked |= moved;
            steps += 1;
            if !moved || steps == TURN_STEPS {
                self.want = (!moved).then_some(want);
                return Ok(worked);
            }
        }
    }

    fn step(&mut self, host: &Host) -> Result<Step, Trouble> {
        if self.wire.outbox.room() < size_of::<Reply>() {
            return Ok(Step::NeedsOutput);
        }
        if self.origin.is_none() {
            return self.admit(host);
        }
        if self.current.is_some() {
            return self.proceed(host);
        }
        let Some((request, length)) = Request::decode(self.wire.inbox.bytes())? else {
            return Ok(Step::NeedsInput);
        };
        self.wire.inbox.consume(length);
        host.check(&request.task)?;
        match (&request.task, host.delay) {
            (Task::Read(_), _) => self.reply(0),
            (Task::Write { .. } | Task::Atomic(_), Some(delay)) => std::thread::sleep(delay),
            _ => {}
        }
        self.current = Some((request, 0));
        Ok(Step::Buffered)
    }

    fn admit(&mut self, host: &Host) -> Result<Step, Trouble> {
        let Some(hello) = self.wire.inbox.take::<Hello>() else {
            return Ok(Step::NeedsInput);
        };
        // Every byte is compared, so the time taken tells nothing.
        let difference = hello
            .secret
            .iter()
            .zip(host.secret)
            .fold(0, |bits, (one, other)| bits | one ^ other);
        if std::hint::black_box(difference) != 0 {
            return Err(Trouble::Link(io::ErrorKind::PermissionDenied.into()));
        }
        self.origin = Some(hello.rank);
        self.reply(0);
        Ok(Step::Buffered)
    }

    fn reply(&mut self, value: u64) {
        self.wire
            .outbox
            .append(bytes_of(&Reply { refusal: 0, value }));
    }

    /// Carries the current request further. The allocation is looked up anew each time, so no
    /// pointer outlives a step.
    fn proceed(&mut self, host: &Host) -> Result<Step, Trouble> {
        let (request, done) = self.current.as_mut().expect("there is a request");
        let value = match &request.task {
            Task::Nothing => 0,
            Task::Atomic(word) => host.atomic(word)?,
            Task::Release(key) => host
                .arena
                .table()
                .release(*key)
                .ok_or(Refusal::NoAllocation)?
                .into(),
            Task::Read(region) => {
                let base = host.find(region.key)?.0.wrapping_add(region.offset);
                let (moved, total) = region.side.with_shape(|shape| {
                    // SAFETY: the region was checked against this allocation, which is still live.
                    let moved = unsafe { self.wire.emit(shape, base, done)? };
                    Ok::<_, io::Error>((moved, shape.bytes()))
                })?;
                if *done < total {
                    return Ok(if moved {
                        Step::Streamed
                    } else {
                        Step::NeedsOutput
                    });
                }
                self.current = None;
                return Ok(if total < super::wire::DIRECT_BYTES {
                    Step::Buffered
                } else {
                    Step::Streamed
                });
            }
            Task::Write {
                region,
                update,
                signal,
            } => {
                let (start, _, owner) = host.find(region.key)?;
                let updater = update
                    .as_ref()
                    .map(|update| Updater::new(&owner.stripes, host.arena.base(), update));
                let (moved, total) = region.side.with_shape(|shape| {
                    let base = start.wrapping_add(region.offset);
                    // SAFETY: as for a read.
                    let moved = *done < shape.bytes()
                        && unsafe { self.wire.absorb(shape, base, done, updater)? };
                    Ok::<_, io::Error>((moved, shape.bytes()))
                })?;
                if *done < total {
                    return Ok(if moved {
                        Step::Streamed
                    } else {
                        Step::NeedsInput
                    });
                }
                fence(Ordering::Release);
                match signal {
                    Some(word) => drop(host.atomic(word)?),
                    // Programs also wait on words that plain puts change.
                    None if total <= size_of::<u64>() => owner.doorbell.ring(),
                    None => {}
                }
                0
            }
        };
        if request.wants_reply {
            self.reply(value);
        }
        self.current = None;
        Ok(Step::Buffered)
    }
}
