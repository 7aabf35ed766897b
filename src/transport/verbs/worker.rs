//! All streams of a process, and the one completion queue and the buffers that they share.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::budget::Pools;
use super::buffers::{ReceivePool, SendPool};
use super::completions::{BATCH, Completion, Completions};
use super::device::Domain;
use super::queue::{QueuePair, Role};
use super::stream::{MOST_ARRIVING, Stream, StreamResources};
use crate::boot::Permit;
use crate::memory::{Span, lock};
use crate::transport::Interest;

/// Names a stream. A queue pair's number would not do, since a stream can outlast its pair.
pub(super) type StreamId = u64;

/// Fields are dropped in order, so the queue pairs go before the memory that they send from.
pub(super) struct Worker {
    streams: HashMap<StreamId, Stream>,
    /// Links to destroy once the lock is released, since that takes a device long.
    closed: Vec<StreamResources>,
    by_pair: HashMap<u32, StreamId>,
    next_id: StreamId,
    sends: SendPool,
    /// `None` if the device has no shared receive queues.
    receives: Option<Arc<ReceivePool>>,
    pub(super) completions: Arc<Completions>,
}

/// It has no worker if another transport carries the messages, or the job has ended.
#[derive(Clone, Default)]
pub(super) struct SharedWorker(Arc<Mutex<Option<Worker>>>);

impl SharedWorker {
    pub(super) fn new(domain: &Arc<Domain>, pools: &Pools) -> io::Result<Self> {
        let shared = || ReceivePool::new(domain, pools.slots, true);
        Ok(Self(Arc::new(Mutex::new(Some(Worker {
            streams: HashMap::new(),
            closed: Vec::new(),
            by_pair: HashMap::new(),
            next_id: 0,
            sends: SendPool::new(domain, pools.slots, pools.connections)?,
            receives: pools.shares_receives.then(shared).transpose()?,
            completions: Completions::new(domain, pools.completions())?,
        })))))
    }

    pub(super) fn with<R>(&self, step: impl FnOnce(&mut Worker) -> io::Result<R>) -> io::Result<R> {
        let mut guard = lock(&self.0);
        let worker = guard.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        let (outcome, closed) = (step(worker), std::mem::take(&mut worker.closed));
        drop(guard);
        for link in closed {
            link.destroy(|reserve, slots| {
                if let Some(worker) = &mut *lock(&self.0) {
                    worker.sends.reserves.push(reserve);
                    worker.sends.slots.extend(slots);
                }
            });
        }
        outcome
    }

    /// A queue pair that can receive as soon as it is connected.
    pub(super) fn queue_pair(&self) -> io::Result<QueuePair> {
        let (completions, shared) =
            self.with(|worker| Ok((worker.completions.clone(), worker.receives.clone())))?;
        let own = || ReceivePool::new(&completions.domain, MOST_ARRIVING, false);
        QueuePair::new(&completions, Role::Messages(shared.map_or_else(own, Ok)?))
    }

    pub(super) fn stop(&self) {
        let _worker = lock(&self.0).take();
    }
}

impl Worker {
    /// Makes a stream of `queue`, to which the other end has not sent anything yet.
    pub(super) fn insert(
        &mut self,
        (queue, permit): (QueuePair, Permit),
        is_opener: bool,
        waker: Waker,
    ) -> io::Result<StreamId> {
        // A failed pair of the same number may have left completions.
        self.drain()?;
        self.next_id += 1;
        self.by_pair.insert(queue.number(), self.next_id);
        let stream = Stream::new((queue, permit), is_opener, waker, &mut self.sends);
        self.streams.insert(self.next_id, stream);
        self.post(self.next_id).map(|()| self.next_id)
    }

    /// The stream of an endpoint, and the pool that it sends from.
    pub(super) fn stream(&mut self, id: StreamId) -> (&mut Stream, &mut SendPool) {
        let stream = self.streams.get_mut(&id);
        (stream.expect("it outlasts its endpoint"), &mut self.sends)
    }

    /// Takes a batch of completions, and returns how many. The stream that is `reading` is not woken.
    pub(super) fn poll(&mut self, reading: Option<StreamId>) -> io::Result<usize> {
        let batch = self.completions.poll()?;
        (batch.iter()).try_for_each(|done| self.complete(done, reading))?;
        Ok(batch.len())
    }

    /// This ends, since senders run out of credits while no stream is read.
    fn drain(&mut self) -> io::Result<()> {
        while self.poll(None)? == BATCH {}
        Ok(())
    }

    fn complete(&mut self, done: &Completion, reading: Option<StreamId>) -> io::Result<()> {
        let (id, checked) = (self.by_pair.get(&done.pair), self.completions.check(done));
        if let Some((slot, pool)) = done.slot().zip(self.receives.as_ref())
            && (id.is_none() || checked.is_err())
        {
            pool.post_shared(slot)?;
        }
        let Some(&id) = id else { return Ok(()) };
        let (stream, pool) = self.stream(id);
        let outcome = checked.and_then(|()| stream.complete(done, pool));
        if let Err(cause) = outcome.and_then(|()| stream.post(pool)) {
            self.close(id, Some(cause));
        } else if stream.is_finished() {
            self.close(id, None);
        } else if reading != Some(id) && stream.armed.is_some_and(|it| stream.is_ready(it, pool)) {
            stream.armed = None;
            stream.waker.wake_by_ref();
        }
        Ok(())
    }

    /// Ends a stream at once, if it is still there.
    pub(super) fn close(&mut self, id: StreamId, failure: Option<io::Error>) {
        let Some(stream) = self.streams.get_mut(&id) else {
            return;
        };
        if let Some(link) = stream.close(failure) {
            self.by_pair.remove(&link.queue.number());
            self.closed.push(link);
        }
        match stream.is_dropped {
            true => drop(self.streams.remove(&id)),
            // Armed or not, since requests that nobody waits for may have been lost.
            false => stream.waker.wake_by_ref(),
        }
    }

    fn post(&mut self, id: StreamId) -> io::Result<()> {
        let (stream, pool) = self.stream(id);
        let Err(cause) = stream.post(pool) else {
            return Ok(());
        };
        // A queue that has failed may refuse requests, and its completions say why.
        self.drain()?;
        self.close(id, Some(cause));
        Ok(())
    }

    pub(super) fn send(&mut self, id: StreamId, parts: [Span; 2]) -> io::Result<usize> {
        let (stream, pool) = self.stream(id);
        if pool.is_scarce() || !stream.can_send(pool) {
            self.poll(None)?;
        }
        let (stream, pool) = self.stream(id);
        stream.check_open()?;
        let sent = stream.push(parts, pool);
        self.post(id).map(|()| sent)
    }

    pub(super) fn receive(&mut self, id: StreamId, into: Span) -> io::Result<usize> {
        if !self.stream(id).0.has_unread() {
            self.poll(Some(id))?;
        }
        let (stream, _) = self.stream(id);
        match stream.read(into)? {
            0 => stream.check_open().map(|()| 0),
            received => self.post(id).map(|()| received),
        }
    }

    /// Whether the stream can do what `interest` says. If not, it is woken once it can.
    pub(super) fn arm(&mut self, id: StreamId, interest: Interest) -> bool {
        let (stream, pool) = self.stream(id);
        let is_ready = stream.is_ready(interest, pool);
        stream.armed = (!is_ready).then_some(interest);
        is_ready
    }

    /// The stream's endpoint is gone. What it has sent still arrives.
    pub(super) fn release(&mut self, id: StreamId) -> io::Result<()> {
        let (stream, _) = self.stream(id);
        (stream.is_dropped, stream.armed) = (true, None);
        while stream.has_unread() {
            stream.finish_message()?;
        }
        if stream.has_link() {
            return self.post(id);
        }
        self.close(id, None);
        Ok(())
    }
}
