//! The control calls that connect queue pairs, expose allocations and fetch their remote keys.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use bytemuck::{Pod, Zeroable, bytes_of, try_pod_read_unaligned};

use super::device::{Access, Domain, Pinned, Region, Remote};
use super::message::VerbsMessages;
use super::queue::{Address, Capacity, Completions, QueuePair, Resources};
use crate::boot::{Control, Service};
use crate::memory::{Arena, Key, lock};
use crate::transport::{Environment, Need};

const SERVICE: Service = Service::named("verbs");

/// Make a queue pair for a message endpoint, connect it to `address`, and answer with its own.
pub(super) const CONNECT_MESSAGES: u32 = 0;
/// The same, for one that only serves reads and writes.
pub(super) const CONNECT_DIRECT: u32 = 1;
/// Register `allocation` for other nodes.
pub(super) const EXPOSE: u32 = 2;
/// End that registration.
pub(super) const REVOKE: u32 = 3;
/// Answer with the [`Remote`] of `allocation`. The zero key names a byte for the trial read.
pub(super) const LOOK_UP: u32 = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Call {
    task: u32,
    allocation: Key,
    address: Address,
}

/// An answer ends in one of these, which tells what comes before it.
const SUCCESS: u8 = 0;
const ERRNO: u8 = 1;
const ERROR_TEXT: u8 = 2;

fn encode(outcome: io::Result<Vec<u8>>) -> Vec<u8> {
    match outcome.map_err(|error| (error.raw_os_error(), error)) {
        Ok(value) => [&value[..], &[SUCCESS]].concat(),
        Err((Some(code), _)) => [bytes_of(&code), &[ERRNO]].concat(),
        Err((None, error)) => [error.to_string().as_bytes(), &[ERROR_TEXT]].concat(),
    }
}

fn read<T: Pod>(bytes: &[u8]) -> io::Result<T> {
    try_pod_read_unaligned(bytes).map_err(|_| io::ErrorKind::InvalidData.into())
}

fn decode<T: Pod>(answer: Vec<u8>) -> io::Result<T> {
    match &answer[..] {
        [value @ .., SUCCESS] => read(value),
        [code @ .., ERRNO] => Err(io::Error::from_raw_os_error(read(code)?)),
        [text @ .., ERROR_TEXT] => {
            let text = String::from_utf8_lossy(text);
            Err(io::Error::other(format!("at the other end, {text}")))
        }
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

/// Where the outcome of a call arrives.
pub(super) type Pending<T> = Receiver<io::Result<T>>;

/// The outcome, if it has arrived.
pub(super) fn take<T>(pending: &Pending<T>) -> io::Result<Option<T>> {
    match pending.try_recv() {
        Err(TryRecvError::Empty) => Ok(None),
        outcome => outcome.map_err(io::Error::other)?.map(Some),
    }
}

/// A queue pair whose handshake may still be under way.
pub(super) enum Connecting {
    Waiting(Pending<QueuePair>),
    Done(QueuePair),
}

impl Connecting {
    /// As `connected`, after looking for the end of the handshake.
    pub(super) fn advance(&mut self) -> io::Result<Option<&mut QueuePair>> {
        if let Self::Waiting(pending) = self
            && let Some(queue) = take(pending)?
        {
            *self = Self::Done(queue);
        }
        match self {
            Self::Waiting(_) => Ok(None),
            Self::Done(queue) => Ok(Some(queue)),
        }
    }

    pub(super) fn connected(&self) -> Option<&QueuePair> {
        match self {
            Self::Waiting(_) => None,
            Self::Done(queue) => Some(queue),
        }
    }

    pub(super) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.connected()?.resources.completions.descriptor())
    }
}

/// What a rank holds for other ranks, until the job ends.
#[derive(Default)]
pub(super) struct Held {
    /// A queue pair that the other end may still send to outlives its endpoint. Otherwise that end
    /// would take an orderly close for a failure.
    pub(super) queue_pairs: Vec<Arc<Resources>>,
    exposed: HashMap<Key, Region>,
    /// Message connections that `accept` has yet to take, with their ranks, and whom to tell of more.
    pub(super) incoming: VecDeque<(usize, QueuePair)>,
    pub(super) acceptor: Option<Waker>,
}

/// Makes this rank's calls, and answers those of others.
pub(super) struct ConnectionManager {
    pub(super) domain: Arc<Domain>,
    pub(super) held: Mutex<Held>,
    /// Queue pairs that only serve reads and writes complete nothing, so they all share this.
    unused_completions: Arc<Completions>,
    trial_byte: Pinned,
    patience: Duration,
    control: Arc<Control>,
    arena: Arc<Arena>,
}

impl ConnectionManager {
    pub(super) fn start(environment: &Environment, domain: Arc<Domain>) -> io::Result<Arc<Self>> {
        let manager = Arc::new(Self {
            held: Mutex::default(),
            unused_completions: Completions::new(&domain, 1)?,
            trial_byte: domain.allocate(1, Access::Remote)?,
            domain,
            patience: environment.options.silence_limit(),
            control: environment.control.clone(),
            arena: environment.arena.clone(),
        });
        // Weak, so that a job which goes on without verbs lets go of the device.
        let weak = Arc::downgrade(&manager);
        environment.control.on_call(SERVICE, move |rank, call| {
            let manager = weak.upgrade().ok_or(io::ErrorKind::NotConnected.into());
            encode(manager.and_then(|manager| manager.answer(rank, read(call)?)))
        });
        Ok(manager)
    }

    /// Calls `rank`. On the control thread, `finish` makes the outcome of the answer.
    fn call<A: Pod, T: Send + 'static>(
        &self,
        rank: usize,
        call: Call,
        waker: Waker,
        finish: impl FnOnce(A) -> io::Result<T> + Send + 'static,
    ) -> Pending<T> {
        let (outcome, pending) = mpsc::channel();
        let done = move |answer: io::Result<_>| {
            // The endpoint that asked may be gone.
            let _ = outcome.send(answer.and_then(decode).and_then(finish));
            waker.wake();
        };
        self.control
            .call(rank, SERVICE, bytes_of(&call).to_vec(), done);
        pending
    }

    /// The handshake of both kinds of endpoint.
    pub(super) fn connect(
        &self,
        rank: usize,
        task: u32,
        mut queue: QueuePair,
        waker: Waker,
    ) -> Pending<QueuePair> {
        let (allocation, address, patience) = (Key::zeroed(), queue.address, self.patience);
        let finish = move |other| queue.connect(&other, patience).map(|()| queue);
        self.call(
            rank,
            Call {
                task,
                allocation,
                address,
            },
            waker,
            finish,
        )
    }

    /// Has `rank`, the first of its node, do `task` for one of the node's allocations.
    pub(super) fn ask<A: Pod + Send>(
        &self,
        rank: usize,
        task: u32,
        allocation: Key,
        waker: Waker,
    ) -> Pending<A> {
        let address = Address::zeroed();
        self.call(
            rank,
            Call {
                task,
                allocation,
                address,
            },
            waker,
            Ok,
        )
    }

    fn answer(&self, rank: usize, call: Call) -> io::Result<Vec<u8>> {
        let key = call.allocation;
        match call.task {
            CONNECT_MESSAGES | CONNECT_DIRECT => return self.accept(rank, call),
            EXPOSE => {
                let memory = self.arena.span(key).ok_or(rustix::io::Errno::INVAL)?;
                let region = self
                    .domain
                    .register(memory, Access::Remote, Need::Optional)?;
                lock(&self.held).exposed.insert(key, region);
            }
            REVOKE => {
                // Unpinning is slow, so it is done outside the lock.
                let region = lock(&self.held).exposed.remove(&key);
                drop(region);
            }
            _ => return self.look_up(key).map(|remote| bytes_of(&remote).to_vec()),
        }
        Ok(Vec::new())
    }

    fn accept(&self, rank: usize, call: Call) -> io::Result<Vec<u8>> {
        let mut queue = match call.task {
            CONNECT_MESSAGES => VerbsMessages::queue_pair(&self.domain)?,
            _ => QueuePair::create(
                self.unused_completions.clone(),
                Capacity::LEAST,
                Access::Remote,
            )?,
        };
        queue.connect(&call.address, self.patience)?;
        let (answer, mut held) = (bytes_of(&queue.address).to_vec(), lock(&self.held));
        held.queue_pairs.push(queue.resources.clone());
        if call.task == CONNECT_MESSAGES {
            held.incoming.push_back((rank, queue));
            held.acceptor.iter().for_each(Waker::wake_by_ref);
        }
        Ok(answer)
    }

    fn look_up(&self, key: Key) -> io::Result<Remote> {
        if key == Key::zeroed() {
            return Ok(self.trial_byte.region.remote);
        }
        let remote = lock(&self.held).exposed.get(&key).map(|it| it.remote);
        remote.ok_or_else(|| io::Error::other(format!("the allocation {key:?} is not registered")))
    }
}

#[test]
fn an_answer_of_the_wrong_length_is_an_error() {
    for answer in [vec![], vec![1, SUCCESS], vec![1, ERRNO]] {
        let error = decode::<u64>(answer).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }
}
