//! One context's queue pair to one node: puts and gets as RDMA writes and reads.
//!
//! All of an operation is posted before its call returns. Its rows are copied into the request, or
//! used in place if they are registered, or staged in chunks of the pool.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Zeroable;

use super::device::{Need, Piece, Pinned};
use super::line::{CONNECT, Doorway, Line};
use super::local::{CHUNK_BYTES, Lease};
use super::queue::{Capacity, Completions, Far, Queue, Verb};
use super::{Adapter, check, sleep_on};
use crate::memory::{Awaited, Key, Poll, Waiter, Wakeup};
use crate::route::{Action, Mode, Shape, Transfer};

const CAPACITY: Capacity = Capacity {
    sends: 128,
    receives: 0,
    pieces: 16,
};
/// Requests posted at once, of which only the last reports its completion.
const CHAIN_REQUESTS: usize = 32;
/// Full chunks in flight. 1 MiB covers a round trip of 20 µs at 400 Gbit/s.
const CHUNKS_IN_FLIGHT: usize = 16;
/// Below this a copy costs less than the round trip for which a put in place holds its buffer.
const IN_PLACE_BYTES: usize = 8 << 10;

/// Staged bytes of a get, to be copied out once `request` is complete.
struct Landing {
    request: u64,
    from: Piece,
    to: *mut u8,
}

/// How the rows of one operation travel.
struct Passage {
    is_get: bool,
    inline: bool,
    lease: Option<Lease>,
    /// Where the last request ends on the far side.
    far_end: Option<Far>,
    staged_bytes: usize,
}

pub(crate) struct Direct {
    /// First, so that the adapter lets go of the chunks before they are dropped.
    queue: Queue,
    line: Line,
    adapter: Arc<Adapter>,
    doorway: Doorway,
    /// The chunk that is being filled, its bytes in use, and the last request that uses them.
    chunk: Pinned,
    chunk_used: usize,
    chunk_request: u64,
    /// Full chunks with their last requests, oldest first.
    full: VecDeque<(Pinned, u64)>,
    landings: VecDeque<Landing>,
    /// Operations that still use the program's memory, with their last requests.
    borrowing: VecDeque<(u64, u64)>,
    /// A read is served only after all earlier writes are in memory.
    last_read: u64,
    /// The last write that the program will not wait for.
    last_copied_write: u64,
}

// SAFETY: the pointers in `landings` are lent until their operations complete, on any thread.
unsafe impl Send for Direct {}

impl Direct {
    pub(crate) fn connect(
        adapter: &Arc<Adapter>,
        waiter: &Waiter,
        node: usize,
    ) -> io::Result<Self> {
        let mut queue = Queue::new(
            &Completions::new(&adapter.device, CAPACITY.sends)?,
            CAPACITY,
        )?;
        let mut line = adapter.open_line(waiter, node)?;
        let answer = line.ask(waiter, CONNECT, Key::zeroed(), queue.address)?;
        check("making a queue pair there", answer.error)?;
        queue.connect(&answer.address)?;
        Ok(Self {
            queue,
            line,
            adapter: adapter.clone(),
            doorway: adapter.doorways[node].0,
            chunk: adapter.local.take_chunk(Need::Essential)?,
            chunk_used: 0,
            chunk_request: 0,
            full: VecDeque::new(),
            landings: VecDeque::new(),
            borrowing: VecDeque::new(),
            last_read: 0,
            last_copied_write: 0,
        })
    }

    /// Whether every request is complete, and every write in the target's memory.
    pub(crate) fn is_idle(&self) -> bool {
        self.last_read == self.queue.issued && self.queue.in_flight() == 0
    }

    /// Starts a put or get, without its notice. Returns how many of its bytes were staged.
    ///
    /// # Safety
    /// As for `Router::submit`; the transfer has been checked, and the adapter takes it.
    pub(crate) unsafe fn transfer(
        &mut self,
        waiter: &Waiter,
        operation: u64,
        transfer: &Transfer,
        mode: Mode,
    ) -> io::Result<usize> {
        let (is_get, bytes) = (
            matches!(transfer.action, Action::Get),
            transfer.shape.bytes(),
        );
        let segment = transfer.remote.target.segment;
        let far = Far {
            address: self.doorway.arena + (segment.offset + transfer.remote.offset) as u64,
            key: segment
                .remote_key()
                .expect("the window is registered")
                .into(),
        };
        let sides = |src: isize, dst: isize| {
            let (local, remote) = if is_get { (dst, src) } else { (src, dst) };
            (transfer.local.wrapping_offset(local), far.offset(remote))
        };
        let listed = |vector: &farspan_strided::Vector, piece| {
            sides(
                vector.src_offset(piece) as isize,
                vector.dst_offset(piece) as isize,
            )
        };
        let first = match transfer.shape {
            Shape::Vector(vector) => listed(vector, 0).0,
            _ => transfer.local,
        };
        let lease = (bytes >= IN_PLACE_BYTES).then(|| self.adapter.local.lease(first));
        let mut passage = Passage {
            is_get,
            inline: !is_get && bytes <= self.queue.inline_bytes,
            lease: lease.flatten(),
            far_end: None,
            staged_bytes: 0,
        };
        // No word is then split between two chunks.
        self.chunk_used = self.chunk_used.next_multiple_of(64);
        let row_bytes = transfer.shape.row_bytes();
        // SAFETY: the caller's promise.
        let mut row =
            |(local, far)| unsafe { self.row(waiter, &mut passage, local, far, row_bytes) };
        match transfer.shape {
            Shape::Contiguous(_) => row(sides(0, 0))?,
            Shape::Vector(vector) => {
                (0..vector.count()).try_for_each(|at| row(listed(vector, at)))?
            }
            Shape::Strided(plan) => {
                for block in plan.walk(0..bytes) {
                    for at in 0..block.rows as isize {
                        let src = block.src_offset + at * block.src_stride;
                        row(sides(src, block.dst_offset + at * block.dst_stride))?;
                    }
                }
            }
        }
        self.post()?;
        let last = self.queue.issued;
        if is_get {
            self.last_read = last;
        }
        if is_get || passage.lease.is_some() {
            self.borrowing.push_back((operation, last));
            if mode == Mode::Blocking {
                self.wait(waiter, operation)?;
            }
        } else {
            self.last_copied_write = last;
        }
        Ok(passage.staged_bytes)
    }

    /// # Safety
    /// `local` is valid for `bytes` until the operation completes.
    unsafe fn row(
        &mut self,
        waiter: &Waiter,
        passage: &mut Passage,
        mut local: *mut u8,
        mut far: Far,
        mut bytes: usize,
    ) -> io::Result<()> {
        while bytes > 0 {
            self.make_room(waiter)?;
            let len = bytes.min(self.queue.longest_message);
            let in_place = match &passage.lease {
                Some(lease) => lease.piece(local, len),
                None => passage.inline.then_some(Piece {
                    start: local,
                    len,
                    key: 0,
                }),
            };
            let piece = in_place.map_or_else(|| self.stage(waiter, len), Ok)?;
            if passage.far_end != Some(far) || !self.queue.extend(piece) {
                let verb = if passage.is_get {
                    Verb::Read(far)
                } else {
                    Verb::Write(far)
                };
                self.queue.push(verb, piece, passage.inline);
            }
            if in_place.is_none() {
                self.chunk_request = self.queue.issued;
                passage.staged_bytes += piece.len;
                if passage.is_get {
                    let (request, from, to) = (self.queue.issued, piece, local);
                    self.landings.push_back(Landing { request, from, to });
                } else {
                    // SAFETY: the caller's promise, and the request is not posted yet.
                    unsafe { farspan_strided::copy_bytes(local, piece.start, piece.len) };
                }
            }
            (local, far) = (
                local.wrapping_add(piece.len),
                far.offset(piece.len as isize),
            );
            bytes -= piece.len;
            passage.far_end = Some(far);
        }
        Ok(())
    }

    fn post(&mut self) -> io::Result<()> {
        // SAFETY: chunks are kept until their requests complete. So is the program's memory, by the
        // promise to `transfer`, which posts its inline requests before it returns.
        unsafe { self.queue.post(true) }
    }

    /// Makes sure that one more request fits the chain and the queue.
    fn make_room(&mut self, waiter: &Waiter) -> io::Result<()> {
        let has_room = |direct: &Self| direct.queue.in_flight() < direct.queue.depth;
        if self.queue.chained() == CHAIN_REQUESTS || !has_room(self) {
            self.post()?;
        }
        self.until(waiter, "room to send", has_room)
    }

    /// At least one and at most `bytes` of the pool, for the next request.
    fn stage(&mut self, waiter: &Waiter, bytes: usize) -> io::Result<Piece> {
        let is_free = |direct: &Self| direct.chunk_request <= direct.queue.completed;
        if self.chunk_used == CHUNK_BYTES {
            self.post()?;
            self.reap()?;
            self.until(waiter, "room to send", |direct| {
                direct.full.len() < CHUNKS_IN_FLIGHT
            })?;
            while !is_free(self) {
                if let Ok(next) = self.adapter.local.take_chunk(Need::Optional) {
                    let full = std::mem::replace(&mut self.chunk, next);
                    self.full
                        .push_back((full, std::mem::take(&mut self.chunk_request)));
                } else {
                    // No more memory can be locked, so the pipeline is as deep as it gets.
                    let oldest = self.full.front().map_or(self.chunk_request, |full| full.1);
                    self.until(waiter, "room to send", |direct| {
                        direct.queue.completed >= oldest
                    })?;
                }
            }
        }
        if is_free(self) {
            self.chunk_used = 0;
        }
        let piece = self
            .chunk
            .piece(self.chunk_used, bytes.min(CHUNK_BYTES - self.chunk_used));
        self.chunk_used += piece.len;
        Ok(piece)
    }

    /// Finishes what only waited for completions, and returns whether any had come.
    fn reap(&mut self) -> io::Result<bool> {
        let any = self.queue.poll(drop)?;
        let done = self.queue.completed;
        while let Some(Landing { from, to, .. }) =
            self.landings.pop_front_if(|next| next.request <= done)
        {
            // SAFETY: the adapter is done with the chunk, and `to` is lent until now.
            unsafe { farspan_strided::copy_bytes(from.start, to, from.len) };
        }
        while let Some((chunk, _)) = self.full.pop_front_if(|next| next.1 <= done) {
            self.adapter.local.return_chunk(chunk);
        }
        while self.borrowing.pop_front_if(|next| next.1 <= done).is_some() {}
        Ok(any)
    }

    fn until(
        &mut self,
        waiter: &Waiter,
        what: &str,
        done: impl Fn(&Self) -> bool,
    ) -> io::Result<()> {
        if done(self) {
            return Ok(());
        }
        let node = self.line.node.clone();
        let describe = || format!("{what} over RDMA from {node}");
        let mut driver = Driver {
            direct: self,
            done: &done,
        };
        waiter
            .wait(Wakeup::Announced, &describe, &mut driver)
            .map_err(io::Error::other)
    }

    fn is_complete(&self, operation: u64) -> bool {
        self.borrowing
            .front()
            .is_none_or(|first| first.0 > operation)
    }

    pub(crate) fn test(&mut self, operation: u64) -> io::Result<bool> {
        if !self.is_complete(operation) {
            self.reap()?;
        }
        Ok(self.is_complete(operation))
    }

    /// Waits until the operations up to this one are done with the program's memory.
    pub(crate) fn wait(&mut self, waiter: &Waiter, operation: u64) -> io::Result<()> {
        self.until(waiter, "a transfer", |direct| direct.is_complete(operation))
    }

    /// Waits until the target's adapter has the writes that nobody will wait for. If one failed
    /// unseen, a rank that awaits the answer to it would hang.
    pub(crate) fn settle(&mut self, waiter: &Waiter) -> io::Result<()> {
        self.until(waiter, "an acknowledgement", |direct| {
            direct.queue.completed >= direct.last_copied_write
        })
    }

    /// Posts a read after the last write, unless there is one, and returns whether it did. A
    /// write's own completion shows only that the adapter has it, not that memory does.
    pub(crate) fn start_fence(&mut self, waiter: &Waiter) -> io::Result<bool> {
        let needed = self.last_read < self.queue.issued;
        if needed {
            self.read_marker(waiter)?;
        }
        Ok(needed)
    }

    pub(super) fn read_marker(&mut self, waiter: &Waiter) -> io::Result<()> {
        self.make_room(waiter)?;
        let piece = self.stage(waiter, 1)?;
        self.queue
            .push(Verb::Read(self.doorway.marker), piece, false);
        (self.last_read, self.chunk_request) = (self.queue.issued, self.queue.issued);
        self.post()
    }

    /// Waits for what `start_fence` has started.
    pub(crate) fn finish_fence(&mut self, waiter: &Waiter) -> io::Result<()> {
        self.until(waiter, "a fence", Self::is_idle)
    }
}

struct Driver<'a> {
    direct: &'a mut Direct,
    done: &'a dyn Fn(&Direct) -> bool,
}

impl Awaited for Driver<'_> {
    fn poll(&mut self) -> crate::Result<Poll> {
        let moved = self.direct.reap()?;
        Ok(match (self.done)(self.direct) {
            true => Poll::Ready,
            false if moved => Poll::Progress,
            false => Poll::Idle,
        })
    }

    fn sleep(&mut self, at_most: Duration) -> crate::Result<()> {
        self.direct.queue.completions.arm()?;
        if !self.direct.reap()? {
            sleep_on(self.direct.queue.completions.descriptor(), at_most)?;
        }
        Ok(())
    }
}
