//! The buffers of connections. Where there are many connections, only the busy ones have any.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use memmap2::MmapMut;

use crate::memory::{Span, lock};

/// Small enough that packing, sending and applying overlap in cache.
const BUFFER_BYTES: usize = 64 << 10;
/// While no more buffers than this are taken, connections keep theirs, which saves them a lock.
const KEPT_BUFFERS: usize = 256;
const SPARE_BUFFERS: usize = 64;
/// The most that one connection has lent to its endpoint.
const LENT_BUFFERS: usize = 8;

#[derive(Default)]
pub(in crate::route) struct BufferPool {
    spare: Mutex<Vec<MmapMut>>,
    taken: AtomicUsize,
}

impl BufferPool {
    fn take(&self) -> io::Result<MmapMut> {
        let spare = lock(&self.spare).pop();
        let memory = spare.map_or_else(|| MmapMut::map_anon(BUFFER_BYTES), Ok)?;
        self.taken.fetch_add(1, Relaxed);
        Ok(memory)
    }

    fn give_back(&self, memory: MmapMut) {
        self.taken.fetch_sub(1, Relaxed);
        let mut spare = lock(&self.spare);
        if spare.len() < SPARE_BUFFERS {
            spare.push(memory);
        }
    }
}

/// A queue of bytes. It restarts whenever it empties, so small traffic touches one page.
pub(super) struct ByteQueue {
    memory: Option<MmapMut>,
    filled: Range<usize>,
    /// Earlier buffers, which the other end may still be reading.
    lent: Vec<MmapMut>,
    pool: Arc<BufferPool>,
}

impl ByteQueue {
    pub(super) fn new(pool: Arc<BufferPool>) -> Self {
        Self {
            memory: None,
            filled: 0..0,
            lent: Vec::new(),
            pool,
        }
    }

    /// Comes before anything is added in a step.
    #[inline(always)]
    pub(super) fn reserve(&mut self) -> io::Result<()> {
        if self.memory.is_none() {
            self.memory = Some(self.pool.take()?);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn release_if_idle(&mut self) {
        if self.filled.is_empty() && self.pool.taken.load(Relaxed) > KEPT_BUFFERS {
            self.release();
        }
    }

    fn release(&mut self) {
        if let Some(memory) = self.memory.take() {
            self.pool.give_back(memory);
        }
    }

    /// Whether there is a buffer to take the place of this one.
    pub(super) fn can_lend(&self) -> bool {
        self.lent.len() < LENT_BUFFERS && self.pool.taken.load(Relaxed) < KEPT_BUFFERS
    }

    /// As `consume`, but those bytes stay as they are until `take_back`.
    pub(super) fn consume_lent(&mut self, bytes: usize) -> io::Result<()> {
        let rest = std::mem::take(&mut self.filled);
        let lent = self.memory.take().expect("it has bytes");
        let outcome = (self.reserve()).map(|()| self.append(&lent[rest][bytes..]));
        self.lent.push(lent);
        outcome
    }

    /// Says that the other end has received all that was lent.
    #[inline]
    pub(super) fn take_back(&mut self) {
        while let Some(memory) = self.lent.pop() {
            self.pool.give_back(memory);
        }
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.memory.as_deref().unwrap_or_default()[self.filled.clone()]
    }

    pub(super) fn room(&self) -> usize {
        BUFFER_BYTES - self.filled.len()
    }

    /// Reserves a buffer, and returns whether `bytes` can be added to it.
    #[inline(always)]
    pub(super) fn has_room(&mut self, bytes: usize) -> io::Result<bool> {
        self.reserve().map(|()| self.room() >= bytes)
    }

    /// Space after the content for `bytes`, for which there is room.
    #[inline(always)]
    fn spare(&mut self, bytes: usize) -> &mut [u8] {
        let memory = self.memory.as_mut().expect("it is reserved");
        if self.filled.end + bytes > BUFFER_BYTES {
            memory.copy_within(self.filled.clone(), 0);
            self.filled = 0..self.filled.len();
        }
        &mut memory[self.filled.end..][..bytes]
    }

    #[inline(always)]
    pub(super) fn append(&mut self, bytes: &[u8]) {
        self.spare(bytes.len()).copy_from_slice(bytes);
        self.filled.end += bytes.len();
    }

    /// Appends `len` of `bytes`, with room for all of them. A fixed length is quicker to copy.
    #[inline(always)]
    pub(super) fn append_start<const N: usize>(&mut self, bytes: &[u8; N], len: usize) {
        self.spare(N).copy_from_slice(bytes);
        self.filled.end += len;
    }

    /// Appends the `bytes` that `write` gives, for which there is room.
    #[inline(always)]
    pub(super) fn fill(&mut self, bytes: usize, write: impl FnOnce(Span)) {
        write(self.spare(bytes).into());
        self.filled.end += bytes;
    }

    /// Offers `bytes` of its room to `source`, which returns how much of that it has filled.
    #[inline(always)]
    pub(super) fn read(
        &mut self,
        bytes: usize,
        source: impl FnOnce(Span) -> io::Result<usize>,
    ) -> io::Result<usize> {
        self.reserve()?;
        let bytes = source(self.spare(bytes).into())?;
        self.filled.end += bytes;
        Ok(bytes)
    }

    pub(super) fn consume(&mut self, bytes: usize) {
        self.filled.start += bytes;
        if self.filled.is_empty() {
            self.filled = 0..0;
        }
    }
}

impl Drop for ByteQueue {
    fn drop(&mut self) {
        self.release();
        // The kernel may still refer to their pages, so they are unmapped rather than used again.
        self.pool.taken.fetch_sub(self.lent.len(), Relaxed);
    }
}
