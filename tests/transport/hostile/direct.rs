//! Direct reads and writes, carried out by a thread of the endpoint's, in parts and in any order
//! that the declared capabilities allow.
//!
//! Local memory is touched as late as it may be. If a completion need not prove that a write is
//! visible, the write is reported complete and then held back, until a read forces it out or some
//! milliseconds have passed.

use std::collections::HashSet;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::task::Waker;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::{Fuse, Hostile, Registered, target};
use crate::boot::Control;
use crate::memory::{Key, Span, lock};
use crate::transport::{
    DirectCapabilities, DirectEndpoint, Endpoint, Interest, Limits, Piece, Readiness, Verb, Work,
};

/// The queue is full at this much unfinished work, though writes in it may have been reported.
const MOST_HELD: usize = 128;

/// Work that has been taken, and has not wholly reached or left the target's memory.
struct Posted {
    number: u64,
    verb: Verb,
    local: Vec<Piece>,
    allocation: Key,
    offset: usize,
    /// A write's bytes, once they have been fetched from local memory.
    bytes: Option<Vec<u8>>,
    /// What is left to do, as ranges of the work's bytes.
    parts: Vec<Range<usize>>,
    /// A read has to see the writes up to this number.
    sees: u64,
    not_before: Instant,
}

impl Posted {
    fn is_read(&self) -> bool {
        self.verb == Verb::Read
    }

    fn fetch(&mut self) {
        let copy = |piece: &Piece| {
            let mut bytes = vec![0; piece.memory.len()];
            Span::from(&mut bytes[..]).copy_from(piece.memory);
            bytes
        };
        let local = &self.local;
        (self.bytes).get_or_insert_with(|| local.iter().map(copy).collect::<Vec<_>>().concat());
    }

    fn scatter(&self, mut skip: usize, mut bytes: &[u8]) {
        for Piece { memory, .. } in &self.local {
            let skipped = skip.min(memory.len());
            skip -= skipped;
            bytes = &bytes[memory.slice(skipped..).copy_from(bytes.into())..];
        }
    }
}

struct WorkQueue {
    declared: DirectCapabilities,
    registered: Arc<Registered>,
    rng: Rng,
    /// By ascending number.
    work: Vec<Posted>,
    /// The numbers of the last work that was posted, flushed, and reported by `poll`.
    posted: u64,
    flushed: u64,
    reported: u64,
    connected: bool,
    dropped: bool,
    failure: Option<String>,
}

impl WorkQueue {
    fn is_complete(&self, work: &Posted) -> bool {
        !self.declared.completion_is_visible && work.bytes.is_some()
    }

    fn completed(&self) -> u64 {
        let unfinished = self.work.iter().find(|work| !self.is_complete(work));
        unfinished.map_or(self.posted, |work| work.number - 1)
    }

    fn check_registered(&self, verb: Verb, local: &[Piece]) -> io::Result<()> {
        let is_needed = self.declared.registers_local && verb != Verb::InlineWrite;
        require(
            !is_needed || local.iter().all(|piece| self.registered.covers(piece)),
            "its local memory is not registered",
        )
    }

    /// Picks work that the declared order lets go on, or else says how long to wait.
    fn pick(&mut self) -> Result<usize, Duration> {
        let started = &self.work[..self.work.partition_point(|it| it.number <= self.flushed)];
        let reads = || started.iter().filter(|work| work.is_read());
        let first_read = reads().next().map(|read| read.number);
        let first_write = started.iter().find(|it| !it.is_read()).map(|it| it.number);
        let is_free = |work: &Posted| {
            let is_first = [first_read, first_write].contains(&Some(work.number));
            let awaits_write = work.is_read() && first_write.is_some_and(|it| it <= work.sees);
            (is_first || !self.declared.places_in_order) && !awaits_write
        };
        let (now, awaited) = (Instant::now(), reads().map(|it| it.sees).max());
        let wait = |work: &Posted| match !work.is_read() && Some(work.number) <= awaited {
            true => Duration::ZERO,
            false => work.not_before.saturating_duration_since(now),
        };
        let free = (0..).zip(started).filter(|(_, work)| is_free(work));
        let waits: Vec<(usize, Duration)> = free.map(|(at, work)| (at, wait(work))).collect();
        let due: Vec<_> = waits.iter().filter(|it| it.1.is_zero()).collect();
        let soonest = waits.iter().map(|it| it.1).min().unwrap_or(Duration::MAX);
        self.rng.choice(due).map(|it| it.0).ok_or(soonest)
    }

    /// Completes the writes that may be complete before they are placed.
    fn complete_early(&mut self) -> io::Result<()> {
        for index in 0..self.work.len() {
            let work = &self.work[index];
            if !work.is_read() && work.number <= self.flushed && work.bytes.is_none() {
                self.check_registered(work.verb, &work.local)?;
                self.work[index].fetch();
            }
        }
        Ok(())
    }
}

fn require(holds: bool, otherwise: &str) -> io::Result<()> {
    let fault = || io::Error::other(format!("the hostile transport failed work: {otherwise}"));
    holds.then_some(()).ok_or_else(fault)
}

/// What the endpoint shares with its thread.
struct FakeAdapter {
    queue: Mutex<WorkQueue>,
    changed: Condvar,
    waker: Waker,
    control: Arc<Control>,
    rank: usize,
}

impl FakeAdapter {
    fn working_queue(&self) -> io::Result<MutexGuard<'_, WorkQueue>> {
        let queue = lock(&self.queue);
        match queue.failure.clone() {
            Some(cause) => Err(io::Error::other(cause)),
            None => Ok(queue),
        }
    }

    fn run(&self) -> io::Result<()> {
        let mut queue = lock(&self.queue);
        queue.connected = true;
        loop {
            if !queue.declared.completion_is_visible {
                queue.complete_early()?;
            }
            if !queue.dropped {
                self.waker.wake_by_ref();
            } else if queue.work.is_empty() {
                return Ok(());
            }
            let index = match queue.pick() {
                Ok(index) => index,
                Err(wait) => {
                    queue = self.changed.wait_timeout(queue, wait).unwrap().0;
                    continue;
                }
            };
            let work = &queue.work[index];
            if !queue.is_complete(work) {
                queue.check_registered(work.verb, &work.local)?;
            }
            let work = &mut queue.work[index];
            if !work.is_read() {
                work.fetch();
            }
            let (number, part) = (work.number, work.parts.pop().expect("unfinished work"));
            let place = (work.allocation, work.offset + part.start, part.len());
            let bytes = work.bytes.as_ref().map(|it| it[part.clone()].to_vec());
            drop(queue);
            let answer = target::access(&self.control, self.rank, place, bytes.as_deref());

            queue = lock(&self.queue);
            // If the endpoint was dropped meanwhile, unfinished work has gone with it.
            if let Some(index) = queue.work.iter().position(|work| work.number == number) {
                let answer = answer?;
                if queue.work[index].is_read() {
                    queue.work[index].scatter(part.start, &answer);
                }
                if queue.work[index].parts.is_empty() {
                    queue.work.remove(index);
                }
            }
        }
    }
}

pub(super) struct HostileDirect {
    adapter: Arc<FakeAdapter>,
    limits: Limits,
    depth: u64,
    can_sleep: bool,
    fuse: Fuse,
    /// The allocations whose remote keys have "arrived".
    known: HashSet<Key>,
}

impl HostileDirect {
    pub(super) fn connect(transport: &Hostile, rank: usize, waker: Waker) -> io::Result<Self> {
        let mut rng = lock(&transport.rng).fork();
        let mut one_of = |choices: &[usize]| *rng.choice(choices).expect("a choice");
        let limits = Limits {
            inline_bytes: one_of(&[0, 16, 220]),
            write_pieces: one_of(&[1, 3, 30]),
            read_pieces: one_of(&[1, 2, 30]),
            work_bytes: one_of(&[64 << 10, 1 << 30]),
        };
        let depth = one_of(&[4, 64]) as u64;
        let queue = WorkQueue {
            declared: transport.capabilities.direct.expect("always declared"),
            registered: transport.registered.clone(),
            rng,
            work: Vec::new(),
            posted: 0,
            flushed: 0,
            reported: 0,
            connected: false,
            dropped: false,
            failure: None,
        };
        let adapter = Arc::new(FakeAdapter {
            queue: Mutex::new(queue),
            changed: Condvar::new(),
            waker,
            control: transport.control.clone(),
            rank,
        });
        let (running, boot) = (adapter.clone(), transport.boot.clone());
        std::thread::Builder::new().spawn(move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| running.run()));
            let outcome = outcome.unwrap_or_else(|_| boot.abort("the hostile transport panicked"));
            let Err(cause) = outcome else { return };
            let mut queue = lock(&running.queue);
            if queue.dropped {
                boot.abort(&format!("a write was lost after its completion: {cause}"));
            }
            queue.failure = Some(cause.to_string());
            running.waker.wake_by_ref();
        })?;
        Ok(Self {
            adapter,
            limits,
            depth,
            can_sleep: transport.capabilities.can_sleep,
            fuse: transport.cut_direct,
            known: HashSet::new(),
        })
    }
}

impl Endpoint for HostileDirect {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn arm(&mut self, _: Interest) -> io::Result<Readiness> {
        let queue = self.adapter.working_queue()?;
        Ok(match self.can_sleep {
            true if queue.completed() > queue.reported => Readiness::Now,
            true => Readiness::Event(Interest::Read),
            false => Readiness::Poll,
        })
    }
}

impl DirectEndpoint for HostileDirect {
    fn limits(&mut self) -> io::Result<Option<Limits>> {
        Ok(Some(self.limits).filter(|_| lock(&self.adapter.queue).connected))
    }

    fn post(&mut self, work: Work) -> io::Result<bool> {
        let (queue, limits) = (&mut *self.adapter.working_queue()?, self.limits);
        let len: usize = work.local.iter().map(|piece| piece.memory.len()).sum();
        let (most_pieces, most_bytes) = match work.verb {
            Verb::Read => (limits.read_pieces, limits.work_bytes),
            Verb::Write => (limits.write_pieces, limits.work_bytes),
            Verb::InlineWrite => (1, limits.inline_bytes),
        };
        let has_empty = work.local.iter().any(|piece| piece.memory.len() == 0);
        require(queue.connected, "the endpoint is not connected")?;
        require(len > 0 && !has_empty, "it has an empty piece")?;
        require(work.local.len() <= most_pieces, "it has too many pieces")?;
        require(len <= most_bytes, "it has too many bytes")?;
        queue.check_registered(work.verb, work.local)?;
        self.fuse.burn()?;
        if queue.posted - queue.reported == self.depth || queue.work.len() == MOST_HELD {
            return Ok(false);
        }
        if self.known.insert(work.allocation) || queue.rng.u8(..16) == 0 {
            self.adapter.waker.wake_by_ref();
            return Ok(false);
        }

        // Adapters do not tear aligned words, so their parts end at multiples of 16 remote bytes.
        let unit = if queue.declared.keeps_words_whole {
            16
        } else {
            1
        };
        let cut = (work.offset + queue.rng.usize(..len)).next_multiple_of(unit) - work.offset;
        let mut parts = vec![0..len; 1];
        if (1..len).contains(&cut) && queue.rng.u8(..4) == 0 {
            parts = vec![0..cut, cut..len];
            queue.rng.shuffle(&mut parts);
        }
        let is_held = work.verb != Verb::Read && !queue.declared.completion_is_visible;
        let delay = match queue.rng.u8(..16) {
            0..8 if is_held => queue.rng.u64(..20_000),
            0 | 1 => queue.rng.u64(..2000),
            _ => 0,
        };
        queue.posted += 1;
        queue.work.push(Posted {
            number: queue.posted,
            verb: work.verb,
            local: work.local.to_vec(),
            allocation: work.allocation,
            offset: work.offset,
            bytes: None,
            parts,
            sees: match queue.declared.orders_read_after_write {
                true => queue.posted,
                false => queue.reported,
            },
            not_before: Instant::now() + Duration::from_micros(delay),
        });
        Ok(true)
    }

    fn flush(&mut self) -> io::Result<()> {
        let mut queue = self.adapter.working_queue()?;
        if queue.flushed < queue.posted {
            queue.flushed = queue.posted;
            let inline = (queue.work.iter_mut()).filter(|work| work.verb == Verb::InlineWrite);
            inline.for_each(Posted::fetch);
            self.adapter.changed.notify_one();
        }
        Ok(())
    }

    fn poll(&mut self) -> io::Result<u64> {
        let mut queue = self.adapter.working_queue()?;
        queue.reported = queue.completed();
        Ok(queue.reported)
    }
}

impl Drop for HostileDirect {
    fn drop(&mut self) {
        // Writes that were reported complete still arrive. All else is lost.
        let queue = &mut *lock(&self.adapter.queue);
        queue.work.retain(|work| work.number <= queue.reported);
        queue.dropped = true;
        self.adapter.changed.notify_one();
    }
}
