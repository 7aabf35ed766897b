//! The direct endpoint: RDMA writes and reads on reliable queue pairs to a node's first rank.
//!
//! It has one queue pair for each *rail*, a port that serves some of the node's ranks. A rank's
//! memory is all on one rail, so work on it stays in order.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::calls::{Call, Caller, LOOK_UP, Pending, take};
use super::completions::Completions;
use super::device::{Pinned, Remote};
use super::handshake::{Connected, Connecting};
use crate::boot::Lease;
use crate::memory::{Key, lock};
use crate::transport::{DirectEndpoint, Endpoint, Interest, Limits, Readiness, Verb, Work};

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

/// What all direct endpoints of a rank use.
pub(super) struct DirectShared {
    pub(super) caller: Arc<Caller>,
    pub(super) keys: Mutex<KeyCache>,
    /// Where reads go whose value is not wanted.
    pub(super) scratch: Pinned,
}

/// A request that has not been counted as complete.
struct Issued {
    rail: usize,
    number: u64,
    /// Otherwise the endpoint has added it.
    is_work: bool,
}

pub(super) struct VerbsDirect {
    link: Connecting<Connected>,
    completions: Arc<Completions>,
    /// The first rank of the node.
    rank: usize,
    /// The allocation of the last work, which needs no lock to find.
    last: Option<(Key, Remote)>,
    fetching: Option<(Key, Pending<Remote>)>,
    /// For each rail, the place of its last write, unless a read has followed it there.
    unread_writes: Vec<Option<Remote>>,
    issued: VecDeque<Issued>,
    completed: u64,
    shared: Arc<DirectShared>,
    waker: Waker,
}

impl VerbsDirect {
    pub(super) fn new(
        (link, completions): (Connecting<Connected>, Arc<Completions>),
        shared: Arc<DirectShared>,
        (rank, rails): (usize, usize),
        waker: Waker,
    ) -> Self {
        Self {
            link,
            completions,
            rank,
            last: None,
            fetching: None,
            unread_writes: vec![None; rails],
            issued: VecDeque::new(),
            completed: 0,
            shared,
            waker,
        }
    }

    /// Where the allocation `key` is, if that is known. If not, the waker tells when to ask again.
    fn locate(&mut self, key: Key) -> io::Result<Option<Remote>> {
        if let Some((_, remote)) = self.last.filter(|last| last.0 == key) {
            return Ok(Some(remote));
        }
        let mut keys = lock(&self.shared.keys);
        if let Some((fetched, pending)) = &self.fetching
            && let Some(remote) = take(pending)?
        {
            keys.insert(self.rank, *fetched, remote);
            self.fetching = None;
        }
        self.last = keys.get(self.rank, key).map(|remote| (key, remote));
        // If another lane has fetched it, this one's answer might come after the window is freed.
        self.fetching
            .take_if(|(fetched, _)| *fetched == key && self.last.is_some());
        if self.last.is_none() && self.fetching.is_none() {
            let (call, waker) = (Call::about(LOOK_UP, key), self.waker.clone());
            self.fetching = Some((key, self.shared.caller.ask(self.rank, call, &[], waker)));
        }
        Ok(self.last.map(|last| last.1))
    }

    /// Adds a request to the rail of `remote`, unless its queue is full.
    fn issue(&mut self, work: Option<Work>, remote: Remote) -> io::Result<bool> {
        let (rail, scratch) = (remote.rail as usize, [self.shared.scratch.piece(0, 1)]);
        let (verb, local) = work.map_or((Verb::Read, &scratch[..]), |it| (it.verb, it.local));
        let queue = self
            .link
            .advance()?
            .map(|link| &mut link.pairs.queues[rail]);
        let Some(queue) = queue.filter(|queue| !queue.is_full()) else {
            return Ok(false);
        };
        queue.push_rdma(verb, local, remote);
        self.unread_writes[rail] = (verb != Verb::Read).then_some(remote);
        self.issued.push_back(Issued {
            rail,
            number: queue.issued,
            is_work: work.is_some(),
        });
        // The caller flushes only if it has had work taken.
        if queue.chained() == CHAIN_REQUESTS || queue.is_full() || work.is_none() {
            self.flush()?;
        }
        Ok(true)
    }

    /// Takes all completions, and returns whether there were any.
    fn reap(&mut self) -> io::Result<bool> {
        let Some(link) = self.link.advance()? else {
            return Ok(false);
        };
        let (any, queues) = (link.reap(&self.completions)?, &link.pairs.queues);
        let is_done = |it: &mut Issued| it.number <= queues[it.rail].completed;
        while let Some(done) = self.issued.pop_front_if(is_done) {
            self.completed += u64::from(done.is_work);
        }
        Ok(any)
    }
}

impl Endpoint for VerbsDirect {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.completions.descriptor())
    }

    fn arm(&mut self, _: Interest) -> io::Result<Readiness> {
        if self.link.connected().is_some() {
            self.completions.arm()?;
            if self.reap()? {
                return Ok(Readiness::Now);
            }
        }
        Ok(Readiness::Event(Interest::Read))
    }

    fn lease(&self) -> Option<Lease> {
        self.link.connected().map(|link| link.lease)
    }
}

impl DirectEndpoint for VerbsDirect {
    fn limits(&mut self) -> io::Result<Option<Limits>> {
        // The pairs are of one device, so only what comes from the other ends can differ.
        let least = |link: &mut Connected| {
            let all = link.pairs.queues.iter().map(|queue| queue.limits);
            all.min_by_key(|limits| limits.work_bytes)
        };
        Ok(self.link.advance()?.and_then(least))
    }

    fn post(&mut self, work: Work) -> io::Result<bool> {
        let Some(mut remote) = self.locate(work.allocation)? else {
            return Ok(false);
        };
        remote.address += work.offset as u64;
        // A read's completion has to prove all earlier writes, so other rails read back their last.
        for rail in (0..self.unread_writes.len()).filter(|&rail| rail != remote.rail as usize) {
            if let Some(written) = self.unread_writes[rail].filter(|_| work.verb == Verb::Read)
                && !self.issue(None, written)?
            {
                return Ok(false);
            }
        }
        self.issue(Some(work), remote)
    }

    fn flush(&mut self) -> io::Result<()> {
        let mut queues = (self.link.advance()?.into_iter()).flat_map(|link| &mut link.pairs.queues);
        // A queue that has failed may refuse requests, and its completions say why.
        (queues.try_for_each(|queue| queue.post(true))).or_else(|error| self.reap().and(Err(error)))
    }

    fn poll(&mut self) -> io::Result<u64> {
        self.reap().map(|_| self.completed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_is_bounded_and_never_gives_an_earlier_allocation_s_key() {
        let key = |slot: u32, generation| bytemuck::cast::<_, Key>([slot, generation]);
        let remote = |key| Remote {
            address: 0,
            key,
            rail: 0,
        };
        let mut cache = KeyCache::default();
        cache.insert(0, key(5, 1), remote(10));
        assert!(cache.get(1, key(5, 1)).is_none() && cache.get(0, key(5, 3)).is_none());
        for slot in 0..3 * CACHED_KEYS as u32 {
            cache.insert(0, key(slot, 3), remote(slot));
            assert_eq!(cache.get(0, key(slot, 3)).unwrap().key, slot);
            assert!(cache.0.capacity() <= CACHED_KEYS);
        }
    }
}
