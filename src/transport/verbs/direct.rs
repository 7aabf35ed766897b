//! The direct endpoint: RDMA writes and reads on a reliable queue pair to a node's first rank.

use std::collections::HashMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::device::Remote;
use super::queue::{Capacity, QueuePair};
use super::setup::{CONNECT_DIRECT, Connecting, ConnectionManager, LOOK_UP, Pending, take};
use crate::memory::{Key, lock};
use crate::transport::{DirectEndpoint, Endpoint, Interest, Limits, Readiness, Work};

const CAPACITY: Capacity = Capacity {
    sends: 128,
    pieces: 16,
    ..Capacity::LEAST
};
/// Requests posted at once, of which only the last reports its completion.
const CHAIN_REQUESTS: usize = 32;
/// The most that a table of 2^16 entries holds. It takes 2.6 MiB.
const CACHED_KEYS: usize = 7 << 13;

/// The remote keys that this rank has fetched, by the rank that has the registration and the slot.
///
/// Nobody is told when an allocation is freed. Its key is never asked for again, and its entry goes
/// when the slot's next allocation is fetched.
#[derive(Default)]
pub(super) struct KeyCache(HashMap<(usize, u32), (Key, Remote)>);

impl KeyCache {
    fn get(&self, rank: usize, key: Key) -> Option<Remote> {
        let &(cached, remote) = self.0.get(&(rank, key.slot))?;
        (cached == key).then_some(remote)
    }

    fn insert(&mut self, rank: usize, key: Key, remote: Remote) {
        if self.0.len() == CACHED_KEYS {
            self.0.clear();
        }
        self.0.insert((rank, key.slot), (key, remote));
    }
}

pub(super) struct VerbsDirect {
    queue: Connecting,
    /// The first rank of the node.
    rank: usize,
    /// The allocation of the last work, which needs no lock to find.
    last: Option<(Key, Remote)>,
    fetching: Option<(Key, Pending<Remote>)>,
    keys: Arc<Mutex<KeyCache>>,
    /// What `poll` last returned.
    reported: u64,
    manager: Arc<ConnectionManager>,
    waker: Waker,
}

impl VerbsDirect {
    pub(super) fn connect(
        manager: Arc<ConnectionManager>,
        keys: Arc<Mutex<KeyCache>>,
        rank: usize,
        waker: Waker,
    ) -> io::Result<Self> {
        let queue = QueuePair::new(&manager.domain, CAPACITY)?;
        Ok(Self {
            queue: Connecting::Waiting(manager.connect(rank, CONNECT_DIRECT, queue, waker.clone())),
            rank,
            last: None,
            fetching: None,
            keys,
            reported: 0,
            manager,
            waker,
        })
    }

    /// Where the allocation `key` is, if that is known. If not, the waker tells when to ask again.
    fn locate(&mut self, key: Key) -> io::Result<Option<Remote>> {
        if let Some((_, remote)) = self.last.filter(|last| last.0 == key) {
            return Ok(Some(remote));
        }
        let mut keys = lock(&self.keys);
        if let Some((fetched, pending)) = &self.fetching
            && let Some(remote) = take(pending)?
        {
            keys.insert(self.rank, *fetched, remote);
            self.fetching = None;
        }
        self.last = keys.get(self.rank, key).map(|remote| (key, remote));
        if self.last.is_none() && self.fetching.is_none() {
            let pending = self
                .manager
                .ask(self.rank, LOOK_UP, key, self.waker.clone());
            self.fetching = Some((key, pending));
        }
        Ok(self.last.map(|last| last.1))
    }
}

impl Endpoint for VerbsDirect {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.queue.descriptor()
    }

    fn arm(&mut self, _: Interest) -> io::Result<Readiness> {
        if let Connecting::Done(queue) = &mut self.queue {
            queue.resources.completions.arm()?;
            queue.poll(drop)?;
            if queue.completed > self.reported {
                return Ok(Readiness::Now);
            }
        }
        Ok(Readiness::Event(Interest::Read))
    }
}

impl DirectEndpoint for VerbsDirect {
    fn limits(&mut self) -> io::Result<Option<Limits>> {
        Ok(self.queue.advance()?.map(|queue| queue.limits))
    }

    fn post(&mut self, work: Work) -> io::Result<bool> {
        let (Some(mut remote), Some(queue)) =
            (self.locate(work.allocation)?, self.queue.advance()?)
        else {
            return Ok(false);
        };
        if queue.is_full() {
            return Ok(false);
        }
        remote.address += work.offset as u64;
        queue.push_rdma(work.verb, work.local, remote);
        if queue.chained() == CHAIN_REQUESTS || queue.is_full() {
            queue.post(true)?;
        }
        Ok(true)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.queue
            .advance()?
            .map_or(Ok(()), |queue| queue.post(true))
    }

    fn poll(&mut self) -> io::Result<u64> {
        if let Some(queue) = self.queue.advance()? {
            queue.poll(drop)?;
            self.reported = queue.completed;
        }
        Ok(self.reported)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_is_bounded_and_never_gives_an_earlier_allocation_s_key() {
        let key = |slot: u32, generation| bytemuck::cast::<_, Key>([slot, generation]);
        let (mut cache, remote) = (KeyCache::default(), |key| Remote { address: 0, key });
        cache.insert(0, key(5, 1), remote(10));
        assert!(cache.get(1, key(5, 1)).is_none() && cache.get(0, key(5, 3)).is_none());
        for slot in 0..3 * CACHED_KEYS as u32 {
            cache.insert(0, key(slot, 3), remote(slot.into()));
            assert_eq!(cache.get(0, key(slot, 3)).unwrap().key, u64::from(slot));
            assert!(cache.0.capacity() <= CACHED_KEYS);
        }
    }
}
