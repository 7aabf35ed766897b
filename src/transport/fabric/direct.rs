//! The direct endpoint: reads and writes of the regions that a node's first rank has registered.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use bytemuck::{Zeroable, bytes_of, bytes_of_mut, cast};

use super::domain::{Call, Region, Remote};
use super::queue::{EndpointId, Purpose};
use super::worker::{Caller, Header, Kind, Wakeup, Worker, unless_failed};
use crate::boot::clock::{self, MICROSECOND};
use crate::memory::{Key, Span, lock};
use crate::transport::{DirectEndpoint, Endpoint, Interest, Limits, Readiness, Verb, Work};

const MAX_WORK: usize = 128;
/// A small operation to the same node may have to wait for this much.
const BYTES_IN_FLIGHT: usize = 4 << 20;
/// A target that polls waits an eighth of its idle time between polls, so this keeps it within 30 µs.
const NOTICE_INTERVAL: u64 = 250 * MICROSECOND;
const MAX_FETCHED_KEYS: usize = 1 << 15;

pub(super) struct Keys {
    /// The regions of this node, in its first rank.
    pub(super) exposed: HashMap<Key, Region>,
    /// Those of other nodes, by first rank and slot. An entry goes when its slot is reused.
    pub(super) fetched: HashMap<(u32, u32), (Key, Remote)>,
}

struct Posted {
    is_complete: bool,
    bytes: usize,
    /// The local addresses that a read fills.
    filled: Range<usize>,
}

pub(super) struct DirectState {
    pub(super) wakeup: Wakeup,
    /// The work after `completed`. Providers complete it in any order.
    posted: VecDeque<Posted>,
    completed: u64,
    bytes_in_flight: usize,
    is_fetching: bool,
    /// A completion or a key has come since the endpoint last looked.
    has_news: bool,
    pub(super) failure: Option<String>,
}

impl DirectState {
    #[inline]
    pub(super) fn complete(&mut self, work: u64) {
        self.posted[(work - self.completed - 1) as usize].is_complete = true;
        while let Some(done) = self.posted.pop_front_if(|it| it.is_complete) {
            self.completed += 1;
            self.bytes_in_flight -= done.bytes;
            self.has_news = true;
        }
    }
}

impl Worker {
    pub(super) fn answer_look_up(&mut self, id: EndpointId, header: Header) -> io::Result<()> {
        let region = self.keys.exposed.get(&cast(header.words[0])).copied();
        let answer = region.as_ref().map_or(&[][..], |it| bytes_of(&it.remote));
        self.tell((id, Kind::Found), header.words, answer)
    }

    pub(super) fn take_key(&mut self, id: EndpointId, header: Header, answer: Span) -> EndpointId {
        let (key, mut remote): (Key, _) = (cast(header.words[0]), Remote::zeroed());
        let is_exposed = Span::from(bytes_of_mut(&mut remote)).copy_from(answer) > 0;
        if self.keys.fetched.len() == MAX_FETCHED_KEYS {
            self.keys.fetched.clear();
        }
        if is_exposed {
            self.keys.fetched.insert((id.rank, key.slot), (key, remote));
        }
        if let Some(state) = self.direct.get_mut(&id) {
            (state.is_fetching, state.has_news) = (false, true);
            let missing = || format!("the allocation {key:?} is not registered");
            state.failure = state.failure.take().or((!is_exposed).then(missing));
        }
        id
    }

    /// The state of a direct endpoint, unless it has failed.
    #[inline(always)]
    fn direct_state(&mut self, id: EndpointId) -> io::Result<&mut DirectState> {
        self.check()?;
        let state = self.direct.get_mut(&id).expect("its endpoint removes it");
        unless_failed(&state.failure).map(|()| state)
    }
}

pub(super) struct FabricDirect {
    worker: Arc<Mutex<Worker>>,
    id: EndpointId,
    limits: Limits,
    depth: usize,
    /// The allocation of the last work, which needs no hashing to find.
    last: Option<(Key, Remote)>,
    /// When the target was last told to poll, if it has to be.
    last_notice: Option<u64>,
}

impl FabricDirect {
    pub(super) fn connect(shared: &Arc<Mutex<Worker>>, rank: usize, waker: Waker) -> Self {
        let mut worker = lock(shared);
        let id = worker.new_endpoint(rank);
        let state = DirectState {
            wakeup: Wakeup::new(waker),
            posted: VecDeque::new(),
            completed: 0,
            bytes_in_flight: 0,
            is_fetching: false,
            has_news: false,
            failure: None,
        };
        worker.direct.insert(id, state);
        let domain = &worker.queue.domain;
        // Such a target sees neither a completion nor an event for what it serves.
        let needs_notice = domain.provider.needs_polling && domain.descriptor.is_none();
        Self {
            worker: shared.clone(),
            id,
            limits: domain.provider.limits,
            // A peer that has stopped must leave room for others.
            depth: (domain.provider.transmit_depth / 4).clamp(1, MAX_WORK),
            last: None,
            last_notice: needs_notice.then(clock::now),
        }
    }
}

impl Endpoint for FabricDirect {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn arm(&mut self, _: Interest) -> io::Result<Readiness> {
        let mut worker = lock(&self.worker);
        let state = worker.direct_state(self.id)?;
        if state.has_news {
            return Ok(Readiness::Now);
        }
        state.wakeup.is_armed = true;
        Ok(Readiness::Event(Interest::Read))
    }
}

impl DirectEndpoint for FabricDirect {
    fn limits(&mut self) -> io::Result<Option<Limits>> {
        Ok(Some(self.limits))
    }

    fn post(&mut self, work: Work) -> io::Result<bool> {
        let (mut worker, id, key) = (lock(&self.worker), self.id, work.allocation);
        let is_wanted = |entry: &(Key, Remote)| entry.0 == key;
        let fetched = || worker.keys.fetched.get(&(id.rank, key.slot)).copied();
        self.last = (self.last.filter(is_wanted).or_else(fetched)).filter(is_wanted);
        let state = worker.direct_state(id)?;
        let Some((_, mut remote)) = self.last else {
            if !std::mem::replace(&mut state.is_fetching, true) {
                worker.tell((id, Kind::LookUp), [cast(key), 0], &[])?;
            }
            return Ok(false);
        };

        let spans = || work.local.iter().map(|piece| piece.memory);
        let (call, filled) = match work.verb {
            Verb::Read => {
                let start = spans().map(|it| it.as_ptr().addr()).min();
                let end = spans().map(|it| it.as_ptr().addr() + it.len()).max();
                (Call::Read, start.unwrap_or(0)..end.unwrap_or(0))
            }
            Verb::Write | Verb::InlineWrite => (Call::Write, 0..0),
        };
        // libfabric orders reads at their target, and says nothing of when their bytes land here.
        let collides = |it: &Posted| it.filled.start < filled.end && filled.start < it.filled.end;
        if state.posted.len() == self.depth
            || state.bytes_in_flight >= BYTES_IN_FLIGHT
            || call == Call::Read && state.posted.iter().any(collides)
        {
            return Ok(false);
        }
        let bytes = spans().map(|it| it.len()).sum();
        state.bytes_in_flight += bytes;
        state.posted.push_back(Posted {
            is_complete: false,
            bytes,
            filled,
        });
        let purpose = Purpose::Work(id.number, state.completed + state.posted.len() as u64);
        remote.address += work.offset as u64;
        // SAFETY: a piece is valid until its work is complete or `drop`, which then calls `fail`.
        unsafe { worker.submit(id.rank, (call, work.local, remote), purpose) }?;
        if let Some(last) = &mut self.last_notice
            && worker.last_traffic > *last + NOTICE_INTERVAL
        {
            *last = worker.last_traffic;
            worker.tell((id, Kind::Notice), [0; 2], &[])?;
        }
        Ok(true)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn poll(&mut self) -> io::Result<u64> {
        let mut worker = lock(&self.worker);
        let state = worker.direct_state(self.id)?;
        if !state.has_news && (state.is_fetching || !state.posted.is_empty()) {
            worker.poll(&mut Caller::Direct(self.id))?;
        }
        let state = worker.direct_state(self.id)?;
        state.has_news = false;
        Ok(state.completed)
    }
}

impl Drop for FabricDirect {
    fn drop(&mut self) {
        let mut worker = lock(&self.worker);
        let state = worker
            .direct
            .remove(&self.id)
            .expect("only this removes it");
        // libfabric cannot take back a read or a write, short of closing its endpoint.
        if !state.posted.is_empty() {
            let cause = state.failure.as_deref().unwrap_or("it was left unfinished");
            worker.fail(format!(
                "a transfer with rank {} failed: {cause}",
                self.id.rank
            ));
        }
    }
}
