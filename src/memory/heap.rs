//! One rank's allocations in the arena.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::arena::CHUNK_BYTES;
use super::rows::{RowUse, Rows};
use super::{Arena, FreeList, Key, Segment, limits};

/// Freed memory that keeps its pages for the next allocation, at most.
const CACHE_BYTES: usize = 8 << 20;
const CACHE_BLOCKS: usize = 64;
/// How long a reading of the available memory serves small requests.
const READING_LIFE: Duration = Duration::from_millis(100);

/// What new memory holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// Zeros, in pages that are committed at once.
    Zero,
    /// Anything, in pages that are committed at once.
    Any,
    /// Zeros, in pages that are committed when first touched. For small, mostly unused areas.
    LazyZero,
}

/// What an allocation lacked.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Shortage {
    AddressSpace = 1,
    Slots,
    Pages,
    /// Another thread has taken the row that was asked for.
    Row,
}

struct MemoryReading {
    taken: Instant,
    available: usize,
    committed_since: usize,
}

struct LivePages {
    pages: Range<usize>,
    committed: bool,
    row: usize,
}

pub(crate) struct Heap {
    arena: Arc<Arena>,
    owner: usize,
    /// This rank commits at most one in this many of the available bytes between two readings.
    share: usize,
    live: HashMap<u32, LivePages>,
    /// The slots of the live allocations that have pages, by where those start.
    by_start: BTreeMap<usize, u32>,
    rows: Rows,
    /// The unused ranges in this rank's chunks. They have no pages.
    holes: FreeList,
    /// Oldest first.
    cache: Vec<Range<usize>>,
    reading: Option<MemoryReading>,
}

impl Heap {
    pub(crate) fn new(arena: Arc<Arena>, owner: usize, machine_ranks: usize) -> Self {
        let (live, by_start, rows, holes, cache) = Default::default();
        Self {
            arena,
            owner,
            share: 8 * machine_ranks,
            live,
            by_start,
            rows,
            holes,
            cache,
            reading: None,
        }
    }

    /// The bytes that the node's ranks can still allocate together, as far as this one can tell.
    pub(crate) fn available(&mut self, wanted: usize) -> usize {
        self.arena.mappable_bytes().min(self.free_memory(wanted))
    }

    /// The memory that the node can still commit, measured afresh unless `wanted` is far below it.
    fn free_memory(&mut self, wanted: usize) -> usize {
        let reading = self.reading.take().filter(|reading| {
            reading.committed_since.saturating_add(wanted) < reading.available / self.share
                && reading.taken.elapsed() < READING_LIFE
        });
        let measure = || MemoryReading {
            taken: Instant::now(),
            available: limits::available_memory(),
            committed_since: 0,
        };
        self.reading
            .insert(reading.unwrap_or_else(measure))
            .available
    }

    pub(crate) fn arena_bytes(&self) -> usize {
        self.arena.bytes()
    }

    /// What this rank could give to [`allocate_in`](Self::allocate_in), from the row `from` on.
    pub(crate) fn propose(&self, from: usize) -> RowUse {
        self.rows.propose(from)
    }

    /// Allocates `bytes`, page-aligned, which `holders` may release.
    pub(crate) fn allocate(
        &mut self,
        bytes: usize,
        contents: Contents,
        holders: u32,
    ) -> Result<Segment, Shortage> {
        self.allocate_in(self.propose(0), (bytes, 0), contents, holders)
    }

    /// As `allocate`, in a given row, and followed by a [trailer](Arena::trailer) of zeroed `words`.
    pub(crate) fn allocate_in(
        &mut self,
        row_use @ RowUse { row, number }: RowUse,
        (bytes, words): (usize, usize),
        contents: Contents,
        holders: u32,
    ) -> Result<Segment, Shortage> {
        let id = self.arena.table().row_key(row, number);
        let key = id.ok_or(Shortage::Slots)?.in_column(self.owner as u16);
        if !self.rows.take(row_use) {
            return Err(Shortage::Row);
        }
        let trailer = Arena::trailer_range(bytes, words);
        let pages =
            (self.take_pages(trailer.end, contents)).inspect_err(|_| self.rows.give(row))?;
        if contents == Contents::Any {
            (self.arena).zero(pages.start + trailer.start..pages.start + trailer.end);
        }
        let place = pages.start..pages.start + bytes;
        if !pages.is_empty() {
            self.by_start.insert(pages.start, key.slot);
        }
        let live = LivePages {
            pages,
            committed: contents != Contents::LazyZero,
            row,
        };
        self.live.insert(key.slot, live);
        Ok(self.arena.table().publish(key, place, holders))
    }

    /// This rank's allocation that has the arena's byte `offset`, and the byte's place in it.
    pub(crate) fn holding(&self, offset: usize) -> Option<(Key, usize)> {
        let (start, &slot) = self.by_start.range(..=offset).next_back()?;
        (offset < self.live[&slot].pages.end)
            .then(|| (self.arena.table().key(slot), offset - start))
    }

    fn take_pages(&mut self, bytes: usize, contents: Contents) -> Result<Range<usize>, Shortage> {
        if bytes == 0 {
            return Ok(0..0);
        }
        let rounded = bytes.checked_next_multiple_of(rustix::param::page_size());
        let bytes = rounded
            .filter(|&bytes| bytes <= self.arena.bytes())
            .ok_or(Shortage::AddressSpace)?;
        let fits = |pages: &Range<usize>| (bytes..=bytes + bytes / 4).contains(&pages.len());
        if let Some(at) = self
            .cache
            .iter()
            .rposition(fits)
            .filter(|_| contents != Contents::LazyZero)
        {
            let pages = self.cache.remove(at);
            if contents == Contents::Zero {
                self.arena.zero(pages.start..pages.start + bytes);
            }
            return Ok(pages);
        }
        let pages = self.take_hole(bytes).ok_or(Shortage::AddressSpace)?;
        if contents != Contents::LazyZero && !self.commit(pages.clone()) {
            self.discard(pages);
            return Err(Shortage::Pages);
        }
        Ok(pages)
    }

    /// Commits `pages` a part at a time while the rest still fits, because other teams, nodes and
    /// programs may be taking the same memory, and the kernel kills rather than refuses.
    fn commit(&mut self, mut pages: Range<usize>) -> bool {
        while !pages.is_empty() {
            let available = self.free_memory(pages.len());
            let part = (available / self.share + 1).next_multiple_of(CHUNK_BYTES / 4);
            let part = pages.start..pages.end.min(pages.start + part);
            if pages.len() > available || self.arena.commit(part.clone()).is_err() {
                return false;
            }
            pages.start = part.end;
            self.reading
                .iter_mut()
                .for_each(|reading| reading.committed_since += part.len());
        }
        true
    }

    fn take_hole(&mut self, bytes: usize) -> Option<Range<usize>> {
        let start = self.holes.take(bytes, 1).or_else(|| {
            self.holes.give(self.arena.take_chunks(bytes)?);
            self.holes.take(bytes, 1)
        })?;
        Some(start..start + bytes)
    }

    /// The slots of this rank's allocations that all their holders have released.
    pub(crate) fn take_released(&mut self) -> Vec<u32> {
        self.arena.table().take_released(self.owner)
    }

    /// Frees an allocation that no rank will touch again.
    pub(crate) fn free(&mut self, slot: u32) {
        let block = self
            .live
            .remove(&slot)
            .expect("an allocation is freed once");
        if !block.pages.is_empty() {
            self.by_start.remove(&block.pages.start);
        }
        self.arena.table().retire(slot);
        self.rows.give(block.row);
        if block.committed && (1..=CACHE_BYTES).contains(&block.pages.len()) {
            self.cache.push(block.pages);
            self.trim_cache(CACHE_BYTES);
        } else if !block.pages.is_empty() {
            self.discard(block.pages);
        }
    }

    /// Gives cached pages back to the system until at most `bytes` remain.
    pub(crate) fn trim_cache(&mut self, bytes: usize) {
        while self.cache.len() > CACHE_BLOCKS
            || self.cache.iter().map(Range::len).sum::<usize>() > bytes
        {
            let oldest = self.cache.remove(0);
            self.discard(oldest);
        }
    }

    fn discard(&mut self, pages: Range<usize>) {
        // Holes must read as zeros, so a range that keeps its pages is never used again.
        if self.arena.decommit(pages.clone()).is_err() {
            return;
        }
        self.reading = self
            .reading
            .take()
            .filter(|reading| pages.len() < reading.available / 64);
        let hole = self.holes.give(pages);
        let chunks = hole.start.next_multiple_of(CHUNK_BYTES)..hole.end / CHUNK_BYTES * CHUNK_BYTES;
        if !chunks.is_empty() {
            self.holes.cut(hole, chunks.clone());
            self.arena.return_chunks(chunks);
        }
    }
}
