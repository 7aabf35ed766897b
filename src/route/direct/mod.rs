//! The direct route: puts and gets as a transport's own writes and reads, which need no CPU at the
//! target. What it does follows from the transport's capabilities.

mod registry;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(super) use registry::Registry;
use registry::{CHUNK_BYTES, Chunk};
use smallvec::SmallVec;

use super::region::{GRANULE, Region};
use super::request::{Channel, Completion, Request};
use super::server::protocol::{RemoteSide, Task};
use super::stats::Counters;
use crate::boot::Lease;
use crate::memory::{Key, Span};
use crate::progress::{Source, Watched};
use crate::transport::{DirectEndpoint, Interest, Limits, Need, Piece, Verb, Work};

/// Below this a copy costs less than the round trip for which a put in place holds its buffer.
pub(crate) const IN_PLACE_BYTES: usize = 8 << 10;
/// The endpoint is flushed after this much work, so that the first starts early.
const BATCH_WORK: u64 = 32;
/// Chunks in flight. 1 MiB covers a round trip of 20 µs at 400 Gbit/s.
const MAX_CHUNKS: usize = 16;
/// How soon the completion of a write that nobody awaits is looked at. It may hold an error.
const CHECK_TIME: Duration = Duration::from_millis(10);

/// Staged bytes of a get, to be copied to `position` of `to` once `work` is complete.
struct StagedRead {
    work: u64,
    from: Span<'static>,
    to: Region,
    position: usize,
}

/// A request's number, and the number of the work whose completion settles something about it.
#[derive(Clone, Copy)]
struct Milestone {
    request: u64,
    work: u64,
}

pub(super) struct DirectChannel {
    /// First, so that the endpoint lets go of the chunks before they are dropped.
    link: Watched<dyn DirectEndpoint>,
    registry: Arc<Registry>,
    counters: Arc<Counters>,
    /// The last work that was posted, flushed, and found complete.
    posted: u64,
    flushed: u64,
    completed: u64,
    /// Each with the last work that uses it. The last is being filled, and has `chunk_used` bytes.
    chunks: VecDeque<(Chunk, u64)>,
    chunk_used: usize,
    staged_reads: VecDeque<StagedRead>,
    /// The registration key of the current request's local side, if that is used in place.
    local_key: Option<u64>,
    /// When requests are complete, for those that are not as soon as they are posted.
    unanswered: VecDeque<Milestone>,
    /// When requests, and all before them, are known to have taken effect.
    proofs: VecDeque<Milestone>,
    applied: u64,
    /// The work of the last write, and a byte that it wrote. A fence reads that back.
    last_write: Option<(u64, Key, usize)>,
    moved: bool,
    /// Whether it has been able to start a request.
    is_connected: bool,
}

impl DirectChannel {
    pub(super) fn new(
        link: Watched<dyn DirectEndpoint>,
        registry: Arc<Registry>,
        counters: Arc<Counters>,
    ) -> Self {
        Self {
            link,
            registry,
            counters,
            posted: 0,
            flushed: 0,
            completed: 0,
            chunks: VecDeque::new(),
            chunk_used: 0,
            staged_reads: VecDeque::new(),
            local_key: None,
            unanswered: VecDeque::new(),
            proofs: VecDeque::new(),
            applied: 0,
            last_write: None,
            moved: false,
            is_connected: false,
        }
    }

    /// Registered space for `bytes` or a whole chunk, or `None` until more work is complete.
    #[inline(always)]
    fn stage(&mut self, bytes: usize) -> io::Result<Option<Piece>> {
        let bytes = bytes.min(CHUNK_BYTES);
        let has_room = !self.chunks.is_empty() && self.chunk_used + bytes <= CHUNK_BYTES;
        if !has_room && !self.add_chunk()? {
            return Ok(None);
        }
        Ok((self.chunks.back()).map(|(chunk, _)| chunk.piece(self.chunk_used, bytes)))
    }

    fn add_chunk(&mut self) -> io::Result<bool> {
        self.flush_endpoint()?;
        let chunk = match self.chunks.len() {
            0 => Some(self.registry.take_chunk(Need::Essential)?),
            MAX_CHUNKS => None,
            // If no more memory can be locked, the pipeline is as deep as it gets.
            _ => self.registry.take_chunk(Need::Optional).ok(),
        };
        let Some(chunk) = chunk else { return Ok(false) };
        self.chunks.push_back((chunk, 0));
        self.chunk_used = 0;
        Ok(true)
    }

    /// Gives back the chunks whose work is complete. The last is started anew instead, if it may be kept.
    fn return_chunks(&mut self) {
        while let Some((chunk, _)) = (self.chunks.front()).filter(|it| it.1 <= self.completed) {
            if self.chunks.len() == 1 && chunk.may_be_kept() {
                self.chunk_used = 0;
                return;
            }
            let (chunk, _) = self.chunks.pop_front().expect("it has one");
            self.registry.return_chunk(chunk);
        }
    }

    /// Offers `work` to the endpoint. `staged` bytes of it are what `stage` has just returned.
    #[inline(always)]
    fn post_work(&mut self, work: Work, staged: usize) -> io::Result<bool> {
        if !self.link.endpoint.post(work)? {
            return Ok(false);
        }
        (self.posted, self.moved) = (self.posted + 1, true);
        if let Some((_, last_work)) = self.chunks.back_mut().filter(|_| staged > 0) {
            *last_work = self.posted;
            self.chunk_used += staged.next_multiple_of(GRANULE);
        }
        if work.verb != Verb::Read {
            self.last_write = Some((self.posted, work.allocation, work.offset));
        }
        if self.posted - self.flushed >= BATCH_WORK {
            self.flush_endpoint()?;
        }
        Ok(true)
    }

    fn flush_endpoint(&mut self) -> io::Result<()> {
        if std::mem::replace(&mut self.flushed, self.posted) == self.posted {
            return Ok(());
        }
        self.link.endpoint.flush()
    }

    /// Posts the consecutive remote bytes from `position` on, or some of them, and returns how many.
    fn post_run(
        &mut self,
        request: &Request,
        remote: &RemoteSide,
        position: usize,
        limits: Limits,
    ) -> io::Result<usize> {
        let (is_read, local) = (remote.side.is_source, &request.local);
        let (offset, run) = remote.side.run_at(position);
        let bytes = run.min(limits.work_bytes);
        let verb = match is_read {
            true => Verb::Read,
            false if local.bytes() <= limits.inline_bytes && self.local_key.is_none() => {
                Verb::InlineWrite
            }
            false => Verb::Write,
        };
        let (gathered, staging);
        let (pieces, staged) = match local.region().zip(self.local_key) {
            Some((region, key)) => {
                let most = if is_read {
                    limits.read_pieces
                } else {
                    limits.write_pieces
                };
                gathered = gather(region, key, position..position + bytes, most, is_read);
                (&gathered[..], 0)
            }
            None => {
                let Some(piece) = self.stage(bytes)? else {
                    return Ok(0);
                };
                staging = [piece];
                (&staging[..], piece.memory.len())
            }
        };
        if staged > 0 && !is_read {
            local.pack(position, pieces[0].memory);
        }
        let (allocation, offset) = (remote.key, remote.offset.wrapping_add(offset));
        if !self.post_work(
            Work {
                verb,
                local: pieces,
                allocation,
                offset,
            },
            staged,
        )? {
            return Ok(0);
        }
        if let Some(to) = local.region().filter(|_| staged > 0 && is_read) {
            let (work, from, to) = (self.posted, pieces[0].memory, to.clone());
            self.staged_reads.push_back(StagedRead {
                work,
                from,
                to,
                position,
            });
        }
        let bytes = pieces.iter().map(|piece| piece.memory.len()).sum();
        self.counters
            .rdma_bytes(bytes, if verb == Verb::InlineWrite { 0 } else { staged });
        Ok(bytes)
    }

    /// Posts as much of a put or get as there is room for, and returns whether that was all.
    fn post_transfer(&mut self, request: &mut Request, limits: Limits) -> io::Result<bool> {
        let (Task::Read(remote) | Task::Write { remote, .. }) = &request.task else {
            return Ok(true);
        };
        let (is_read, total) = (remote.side.is_source, remote.side.bytes());
        if request.posted.is_none() {
            let region = request.local.region().filter(|_| total >= IN_PLACE_BYTES);
            self.local_key = region.and_then(|region| self.registry.local_key(region.addresses()));
        }
        while let position = *request.posted.get_or_insert(0)
            && position < total
        {
            let sees_all_writes = self.read_would_see_all_writes();
            let bytes = self.post_run(request, remote, position, limits)?;
            if bytes == 0 {
                return Ok(false);
            }
            request.posted = Some(position + bytes);
            if position + bytes == total {
                let milestone = Milestone {
                    request: request.number,
                    work: self.posted,
                };
                if is_read || self.local_key.is_some() {
                    self.unanswered.push_back(milestone);
                }
                if self.registry.capabilities.completion_is_visible || is_read && sees_all_writes {
                    self.proofs.push_back(milestone);
                }
            }
        }
        Ok(true)
    }

    fn read_would_see_all_writes(&self) -> bool {
        self.registry.capabilities.orders_read_after_write
            || self
                .last_write
                .is_none_or(|(work, ..)| work <= self.completed)
    }

    /// Arranges to learn that the requests up to `request` have taken effect, if it can yet.
    fn post_proof(&mut self, request: u64) -> io::Result<bool> {
        let lacks_proof = self.completion().promised < request;
        if let Some((_, allocation, offset)) = self.last_write.filter(|_| lacks_proof) {
            let staged = if self.read_would_see_all_writes() {
                self.stage(1)?
            } else {
                None
            };
            let Some(piece) = staged else {
                return Ok(false);
            };
            if !self.post_work(
                Work {
                    verb: Verb::Read,
                    local: &[piece],
                    allocation,
                    offset,
                },
                1,
            )? {
                return Ok(false);
            }
            self.proofs.push_back(Milestone {
                request,
                work: self.posted,
            });
        }
        // No event would come for work that is complete already.
        if self.posted > self.completed {
            let work = self.posted;
            self.unanswered.push_back(Milestone { request, work });
        }
        Ok(true)
    }
}

/// The scatter entries, `most` at most, for the start of `positions` of a registered region.
fn gather(
    region: &Region,
    key: u64,
    mut positions: std::ops::Range<usize>,
    most: usize,
    is_read: bool,
) -> SmallVec<[Piece; 16]> {
    let mut pieces = SmallVec::<[Piece; 16]>::new();
    while !positions.is_empty() {
        let run = region.run_at(positions.start);
        let memory = run.slice(..run.len().min(positions.len()));
        let last = pieces.last().map(|last| last.memory);
        // Entries that may overlap are filled in order only by separate reads.
        let may_overlap =
            last.is_some_and(|last| memory.as_ptr().addr() < last.as_ptr().addr() + last.len());
        if let Some(joined) = last.and_then(|last| last.join(memory)) {
            pieces.pop();
            pieces.push(Piece {
                memory: joined,
                key,
            });
        } else if pieces.len() == most || is_read && may_overlap {
            break;
        } else {
            pieces.push(Piece { memory, key });
        }
        positions.start += memory.len();
    }
    pieces
}

impl Channel for DirectChannel {
    fn poll(&mut self) -> io::Result<()> {
        let done = self.link.endpoint.poll()?;
        self.moved |= std::mem::replace(&mut self.completed, done) != done;
        while let Some(read) = self.staged_reads.pop_front_if(|read| read.work <= done) {
            read.to.unpack(read.position, read.from);
        }
        self.return_chunks();
        while self
            .unanswered
            .pop_front_if(|next| next.work <= done)
            .is_some()
        {}
        while let Some(proof) = self.proofs.pop_front_if(|next| next.work <= done) {
            self.applied = proof.request;
        }
        Ok(())
    }

    fn post(&mut self, request: &mut Request) -> io::Result<bool> {
        let Some(limits) = self.link.endpoint.limits()? else {
            return Ok(false);
        };
        self.is_connected = true;
        Ok(self.post_transfer(request, limits)?
            && (!request.terms.acknowledged || self.post_proof(request.number)?))
    }

    fn flush(&mut self, _: bool) -> io::Result<bool> {
        self.flush_endpoint()?;
        Ok(std::mem::take(&mut self.moved))
    }

    fn completion(&self) -> Completion {
        Completion {
            applied: self.applied,
            promised: self.proofs.back().map_or(self.applied, |last| last.request),
            unanswered: self.unanswered.front().map(|first| first.request),
        }
    }

    fn source(&self) -> &Source {
        &self.link.source
    }

    fn lease(&self) -> Option<Lease> {
        self.link.endpoint.lease().filter(|_| self.is_connected)
    }

    fn retire(&mut self) {
        (self.chunks.drain(..)).for_each(|(chunk, _)| self.registry.return_chunk(chunk));
        self.link.endpoint.retire();
    }

    fn arm_after_event(&mut self) -> io::Result<()> {
        // Arming would clear the event, but ask for the next, and so on after every completion.
        self.link.disarm();
        self.arm(false)
    }

    fn arm(&mut self, is_needed: bool) -> io::Result<()> {
        let in_flight = self.completed < self.posted;
        if is_needed || in_flight && !self.registry.transport.capabilities().can_sleep {
            return self.link.arm(Interest::Read);
        }
        // An event for each small put would cost more than the put.
        if in_flight {
            self.link.source.poll_by(Instant::now() + CHECK_TIME);
        }
        Ok(())
    }
}
