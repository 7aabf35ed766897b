//! Opening a connection: it needs a permit at this end, and then one at the other.

use std::io;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use bytemuck::{Pod, Zeroable, bytes_of};

use super::calls::{
    CONNECT_DIRECT, CONNECT_MESSAGES, Call, Caller, DISCONNECT_DIRECT, DISCONNECT_MESSAGES,
    Pending, read_all, split, take,
};
use super::completions::{BATCH, Completions};
use super::device::Domain;
use super::message::StreamHandle;
use super::queue::{DIRECT_DEPTH, QueuePair, Role};
use super::worker::SharedWorker;
use crate::boot::{Admission, Backoff, Lease, Permit};
use crate::memory::lock;

/// The start of the answer to a call that connects.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub(super) struct Grant {
    /// Names the connection in a call that disconnects.
    pub(super) number: u64,
    pub(super) lease: u8,
}

/// One end of a connection. The queue pairs are dropped before their permit.
pub(super) struct Pairs {
    pub(super) queues: Vec<QueuePair>,
    pub(super) permit: Permit,
}

impl Pairs {
    /// `head`, followed by their addresses.
    pub(super) fn describe(&self, head: impl Pod) -> Vec<u8> {
        let addresses: Vec<_> = self.queues.iter().map(|queue| queue.address).collect();
        [bytes_of(&head), bytemuck::cast_slice(&addresses)].concat()
    }

    /// Connects each to the one at its place in the other end's `addresses`.
    pub(super) fn connect(&mut self, addresses: &[u8], patience: Duration) -> io::Result<()> {
        let others = read_all(addresses)?;
        if others.len() != self.queues.len() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        (self.queues.iter_mut().zip(&others)).try_for_each(|(it, to)| it.connect(to, patience))
    }

    /// Makes a stream of the one pair for messages. Only the `opener` has its waker yet.
    pub(super) fn into_stream(
        mut self,
        worker: SharedWorker,
        lease: Lease,
        opener: Option<Waker>,
    ) -> io::Result<StreamHandle> {
        let (link, is_opener) = ((self.queues.remove(0), self.permit), opener.is_some());
        let waker = opener.unwrap_or_else(|| Waker::noop().clone());
        let id = worker.with(|it| it.insert(link, is_opener, waker))?;
        Ok(StreamHandle { worker, id, lease })
    }
}

/// The end that has accepted. Dropping this makes its `call`.
struct OtherEnd {
    caller: Arc<Caller>,
    rank: usize,
    call: Option<Call>,
}

impl Drop for OtherEnd {
    fn drop(&mut self) {
        if let Some(call) = self.call {
            // It fails only if the job is ending.
            (self.caller).ask::<()>(self.rank, call, &[], Waker::noop().clone());
        }
    }
}

/// A connection that this rank has opened. Dropping it frees both ends.
pub(super) struct Connected {
    pub(super) pairs: Pairs,
    pub(super) lease: Lease,
    other_end: OtherEnd,
}

impl Connected {
    /// Takes all `completions`, which are those of its pairs, and returns whether there were any.
    pub(super) fn reap(&mut self, completions: &Completions) -> io::Result<bool> {
        let mut any = false;
        loop {
            let batch = completions.poll()?;
            for done in &batch {
                completions.check(done)?;
                let mut queues = self.pairs.queues.iter_mut();
                let queue = queues.find(|queue| queue.number() == done.pair);
                (queue.expect("no other pair has this queue").completed, any) = (done.id, true);
            }
            if batch.len() < BATCH {
                return Ok(any);
            }
        }
    }
}

/// A connection whose handshake may still be under way.
pub(super) enum Connecting<T> {
    Waiting {
        outcome: Pending<T>,
        /// The handshake only borrows them, so that they are freed at once when this is dropped.
        _pairs: Arc<Mutex<Option<Pairs>>>,
    },
    Done(T),
}

impl<T> Connecting<T> {
    /// As `connected`, after looking for the end of the handshake.
    pub(super) fn advance(&mut self) -> io::Result<Option<&mut T>> {
        if let Self::Waiting { outcome, .. } = self
            && let Some(connection) = take(outcome)?
        {
            *self = Self::Done(connection);
        }
        match self {
            Self::Waiting { .. } => Ok(None),
            Self::Done(connection) => Ok(Some(connection)),
        }
    }

    pub(super) fn connected(&self) -> Option<&T> {
        match self {
            Self::Waiting { .. } => None,
            Self::Done(connection) => Some(connection),
        }
    }
}

#[derive(Clone)]
pub(super) struct Connector {
    pub(super) caller: Arc<Caller>,
    /// The route layer keeps to the same bound, but cannot count streams that are still closing.
    pub(super) admission: Arc<Admission>,
    pub(super) backoff: Backoff,
    pub(super) patience: Duration,
}

impl Connector {
    pub(super) fn connect_messages(
        &self,
        worker: &SharedWorker,
        rank: usize,
        waker: Waker,
    ) -> Connecting<StreamHandle> {
        let (maker, worker, own_waker) = (worker.clone(), worker.clone(), waker.clone());
        let finish = move |mut connected: Connected| {
            let stream = (connected.pairs).into_stream(worker, connected.lease, Some(own_waker))?;
            // A stream closes itself, after its last bytes.
            connected.other_end.call = None;
            Ok(stream)
        };
        let create = move || Ok(vec![maker.queue_pair()?]);
        let tasks = [CONNECT_MESSAGES, DISCONNECT_MESSAGES];
        self.connect(rank, tasks, create, finish, waker)
    }

    /// Also returns the connection's own completion queue.
    pub(super) fn connect_direct(
        &self,
        domain: &Arc<Domain>,
        (rank, rails): (usize, usize),
        waker: Waker,
    ) -> io::Result<(Connecting<Connected>, Arc<Completions>)> {
        let completions = Completions::new(domain, rails * DIRECT_DEPTH as usize)?;
        let own = completions.clone();
        let create = move || {
            (0..rails)
                .map(|_| QueuePair::new(&own, Role::Origin))
                .collect()
        };
        let tasks = [CONNECT_DIRECT, DISCONNECT_DIRECT];
        Ok((self.connect(rank, tasks, create, Ok, waker), completions))
    }

    fn connect<T: Send + 'static>(
        &self,
        rank: usize,
        [connect, disconnect]: [u32; 2],
        create: impl Fn() -> io::Result<Vec<QueuePair>> + Send + 'static,
        finish: impl FnOnce(Connected) -> io::Result<T> + Send + 'static,
        waker: Waker,
    ) -> Connecting<T> {
        let pairs = Arc::new(Mutex::new(None::<Pairs>));
        let (borrowed, admission) = (Arc::downgrade(&pairs), self.admission.clone());
        let compose = move || {
            let pairs = borrowed.upgrade().ok_or(io::ErrorKind::NotConnected)?;
            let mut pairs = lock(&pairs);
            if pairs.is_none()
                && let Some(permit) = admission.admit()
            {
                let queues = create()?;
                *pairs = Some(Pairs { queues, permit });
            }
            Ok((pairs.as_ref()).map(|it| it.describe(Call::numbered(connect, 0))))
        };
        let (borrowed, caller, patience) =
            (Arc::downgrade(&pairs), self.caller.clone(), self.patience);
        let granted = move |answer: &[u8]| {
            let (Grant { number, lease }, addresses) = split(answer)?;
            let call = Some(Call::numbered(disconnect, number));
            let other_end = OtherEnd { caller, rank, call };
            let pairs = borrowed.upgrade().and_then(|pairs| lock(&pairs).take());
            let mut pairs = pairs.ok_or(io::ErrorKind::NotConnected)?;
            pairs.connect(addresses, patience)?;
            finish(Connected {
                pairs,
                lease: Lease::decode(lease).ok_or(io::ErrorKind::InvalidData)?,
                other_end,
            })
        };
        Connecting::Waiting {
            outcome: (self.caller).call(rank, self.backoff, compose, granted, waker),
            _pairs: pairs,
        }
    }
}
