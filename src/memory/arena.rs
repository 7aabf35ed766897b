//! The arena: one sparse, nameless file for each node, mapped once by each of its ranks.
//!
//! In order it holds a header, a block for each rank, the table of live allocations, a map of the
//! chunks in use, and the chunks. Zeroed memory is the initial state of all of them.
//!
//! Reading a hole gives it pages, so whatever reads all of a process, as valgrind's leak check and
//! `mlockall` do, would fill the machine. So a process reserves the arena's addresses, and makes them
//! accessible only up to the highest allocation that it has used.
//!
//! `ulimit -v` counts reserved addresses too. Under it nothing is reserved: a process maps each chunk
//! when it first needs it, and unmaps it once it is free, so the program's `malloc` gets the rest.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};
use rustix::fs::{self, FallocateFlags};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};

use super::doorbell::Doorbell;
use super::spin_lock::SpinLock;
use super::stripes::Stripes;
use super::table::{Slot, Table};
use super::{Key, Span};
use super::{Segment, limits, lock};
use crate::boot::{Boot, Topology, prepare_descriptors, random};
use crate::{Error, Result};

/// Ranks take the arena in multiples of this, and divide it further on their own.
pub(super) const CHUNK_BYTES: usize = 2 << 20;
/// `libc` has this constant only for glibc.
const MADV_COLLAPSE: libc::c_int = 25;
/// The most slots in the table. A rank has one in each row, and each of its allocations takes one.
const MAX_SLOTS: usize = 1 << 22;

#[repr(C)]
struct ArenaHeader {
    chunk_lock: SpinLock,
    slots_used: AtomicU32,
    /// How often chunks have been given back.
    returns: AtomicU64,
}

/// What a rank shares with its node besides its allocations.
#[repr(C)]
pub(crate) struct RankBlock {
    pub(crate) doorbell: Doorbell,
    pub(crate) fetch_add: super::combining::Record,
    pub(crate) stripes: Stripes,
    /// Heads the list of this rank's allocations that nobody holds any more.
    pub(super) released: AtomicU32,
}

impl RankBlock {
    /// The block of the node's `local_index`th rank, without the loads that `Arena::block` needs.
    ///
    /// # Safety
    /// An arena is mapped at `base` for `'a`, and its node has that rank.
    #[inline(always)]
    pub(crate) unsafe fn at<'a>(base: *mut u8, local_index: usize) -> &'a Self {
        // SAFETY: the blocks are accessible for the life of the arena, and are made of atomics.
        unsafe { &*base.add(BLOCKS_OFFSET).cast::<Self>().add(local_index) }
    }
}

const BLOCKS_OFFSET: usize = size_of::<ArenaHeader>().next_multiple_of(align_of::<RankBlock>());

/// The arena that a rank would make. A node takes the size and address of its first rank's.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ArenaParameters {
    bytes: usize,
    /// All ranks try to use this one, because C programs pass pointers to their neighbours.
    address: usize,
}

/// What a process has mapped under `ulimit -v`.
#[derive(Default)]
struct MappedChunks {
    is_mapped: Vec<bool>,
    /// The header's `returns` when free chunks were last unmapped.
    returns: u64,
}

pub(crate) struct Arena {
    base: *mut u8,
    bytes: usize,
    slot_count: usize,
    /// The slots in a row of the table.
    columns: u32,
    /// The mapping is accessible from its start up to here.
    accessible: AtomicUsize,
    /// `Some` on all ranks of a job in which any has a `ulimit -v`.
    chunks: Option<Mutex<MappedChunks>>,
    ranks: usize,
    file: Arc<OwnedFd>,
    #[cfg(feature = "cuda")]
    pub(crate) device_parts: super::device::DeviceParts,
}

// SAFETY: the mapping belongs to the process, not to a thread.
unsafe impl Send for Arena {}
// SAFETY: the mapping is reached only through atomics and raw pointers.
unsafe impl Sync for Arena {}

/// An address far from heaps, libraries and stacks, so that a large range after it is likely to be
/// and stay free in all processes. The stack shows how many bits this machine's addresses have.
fn random_address() -> io::Result<usize> {
    let local = 0_u8;
    let top = (&raw const local).addr().next_power_of_two();
    Ok((top / 4 + random::<usize>()? % (top / 8)) / CHUNK_BYTES * CHUNK_BYTES)
}

impl Arena {
    /// Collective over the job. Makes an arena in each node's shared file.
    pub(crate) fn share(boot: &(dyn Boot + 'static), topology: &Topology) -> Result<Self> {
        let first = topology.neighbours()[0] as usize;
        let (file, ranks) = (&topology.node_file, topology.neighbours().len());
        let propose = || {
            let bytes = limits::arena_bytes(ranks)? / CHUNK_BYTES * CHUNK_BYTES;
            if first == topology.rank {
                if bytes < (2 * ranks + 1) * CHUNK_BYTES {
                    return Err(io::Error::other(format!(
                        "`ulimit -v` or `ulimit -f` leaves it {bytes} bytes, too few for {ranks} \
                         ranks"
                    )));
                }
                fs::ftruncate(file, bytes as u64)?;
            }
            Ok(ArenaParameters {
                bytes,
                address: random_address()?,
            })
        };
        let mine = propose().map_err(Error::starting("creating the node's shared memory"));
        let parameters = boot.broadcast(first, boot.agree(mine)?)?;
        let is_limited = u8::from(limits::address_space_limit().is_some());
        let is_limited = boot.gather(is_limited)?.contains(&1);
        let largest_node = topology.nodes.iter().map(Vec::len).fold(1, usize::max);
        let arena = Self::new(file.clone(), parameters, is_limited, [ranks, largest_node]);
        boot.agree(arena.map_err(Error::starting("mapping the node's shared memory")))
    }

    fn new(
        file: Arc<OwnedFd>,
        ArenaParameters { bytes, address }: ArenaParameters,
        is_limited: bool,
        [ranks, largest_node]: [usize; 2],
    ) -> io::Result<Self> {
        let columns = u16::try_from(largest_node.next_power_of_two())
            .map_err(|_| io::Error::other("a node has more than 32768 ranks"))?;
        let mut arena = Self {
            base: std::ptr::without_provenance_mut(address),
            bytes,
            // The table counts against `ulimit -v` too.
            slot_count: MAX_SLOTS.min(bytes / if is_limited { 16384 } else { 4096 }),
            columns: columns.into(),
            accessible: AtomicUsize::new(0),
            // Until something is mapped, this makes dropping the arena unmap nothing.
            chunks: Some(Mutex::default()),
            ranks,
            file,
            #[cfg(feature = "cuda")]
            device_parts: Default::default(),
        };
        let tables = 0..arena.first_chunk() * CHUNK_BYTES;
        if is_limited {
            arena.base = arena.map_exactly(tables.clone()).or_else(|_| {
                arena.base = std::ptr::without_provenance_mut(random_address()?);
                arena.map_exactly(tables.clone())
            })?;
            *arena.accessible.get_mut() = tables.end;
        } else {
            arena.base = arena.map(0..bytes, ProtFlags::empty())?;
            arena.chunks = None;
            arena.make_accessible(tables)?;
        }
        Ok(arena)
    }

    /// Maps `range` of the file at its place after `base` if that is free, and else anywhere.
    fn map(&self, range: Range<usize>, access: ProtFlags) -> io::Result<*mut u8> {
        let (hint, bytes) = (self.base.wrapping_add(range.start).cast(), range.len());
        let flags = MapFlags::SHARED | MapFlags::NORESERVE;
        // SAFETY: without `MAP_FIXED` the kernel replaces no mapping, and the advice changes no data.
        unsafe {
            let start = mm::mmap(hint, bytes, access, flags, &self.file, range.start as u64)?;
            // A core dump would fill in every hole.
            let _ = mm::madvise(start, bytes, Advice::LinuxDontDump);
            Ok(start.cast())
        }
    }

    fn map_exactly(&self, range: Range<usize>) -> io::Result<*mut u8> {
        let start = self.map(range.clone(), ProtFlags::READ | ProtFlags::WRITE)?;
        if start == self.base.wrapping_add(range.start) {
            return Ok(start);
        }
        // SAFETY: the mapping is new, and nothing points into it.
        unsafe { mm::munmap(start.cast(), range.len())? };
        Err(io::Error::other("another mapping is in the way"))
    }

    #[cold]
    fn make_accessible(&self, range: Range<usize>) -> io::Result<()> {
        let Some(chunks) = &self.chunks else {
            let end = range.end.next_multiple_of(CHUNK_BYTES);
            let start = self.accessible.load(Acquire);
            // Linux accepts an empty `mprotect`, but QEMU's user-mode emulator does not.
            if end <= start {
                return Ok(());
            }
            let access = MprotectFlags::READ | MprotectFlags::WRITE;
            assert!(end <= self.bytes);
            // SAFETY: the range lies in the reserved mapping, and no access is taken away.
            unsafe { mm::mprotect(self.base.add(start).cast(), end - start, access)? };
            self.accessible.fetch_max(end, Release);
            return Ok(());
        };
        let wanted = range.start / CHUNK_BYTES..range.end.div_ceil(CHUNK_BYTES);
        let is_mapped = &mut lock(chunks).is_mapped;
        is_mapped.resize(is_mapped.len().max(wanted.end), false);
        for chunk in wanted {
            if !is_mapped[chunk] {
                self.map_exactly(chunk * CHUNK_BYTES..(chunk + 1) * CHUNK_BYTES)?;
                is_mapped[chunk] = true;
            }
        }
        Ok(())
    }

    /// Makes a live allocation of this node accessible to this process.
    ///
    /// A team checks [`mappable_bytes`](Self::mappable_bytes) before it allocates, so this fails
    /// only in a data server that is not a member, or if another thread has taken the room since.
    #[inline]
    pub(crate) fn map_segment(&self, segment: &Segment) {
        let (offset, bytes) = (segment.offset, segment.host_bytes());
        if offset + bytes > self.accessible.load(Acquire) {
            self.unmap_unused();
            if let Err(cause) = self.make_accessible(offset..offset + bytes) {
                panic!("cannot map {bytes} bytes of this node's windows: {cause}; see `ulimit -v`");
            }
        }
    }

    /// Where a trailer of `words` lies in an allocation of `bytes`.
    pub(super) fn trailer_range(bytes: usize, words: usize) -> Range<usize> {
        let start = bytes.saturating_add(7) / 8 * 8;
        start..start.saturating_add(8 * words)
    }

    /// The `words` that follow an allocation. No operation reaches them.
    ///
    /// # Safety
    /// `segment` was allocated with so many, and stays live while the result is in use.
    pub(crate) unsafe fn trailer(&self, segment: &Segment, words: usize) -> &[AtomicU64] {
        let range = Self::trailer_range(segment.host_bytes(), words);
        let offset = segment.offset + range.start;
        self.map_segment(&Segment::new(offset, range.len(), segment.key));
        // SAFETY: the words are aligned, within the allocation's pages, and now mapped.
        unsafe { std::slice::from_raw_parts(self.base.add(offset).cast(), words) }
    }

    /// Whether the job runs under `ulimit -v`. It is the same on all ranks.
    pub(crate) fn is_limited(&self) -> bool {
        self.chunks.is_some()
    }

    /// How many bytes of new allocations, by all ranks of the node, this process is sure to map.
    pub(crate) fn mappable_bytes(&self) -> usize {
        self.unmap_unused();
        // Each rank's part is rounded up to whole chunks.
        let left = limits::address_space_left().filter(|_| self.is_limited());
        left.map_or(usize::MAX, |left| {
            left.saturating_sub(self.ranks * CHUNK_BYTES)
        })
    }

    /// Under `ulimit -v`, gives the addresses of free chunks back to the program.
    #[inline]
    pub(crate) fn unmap_unused(&self) {
        if let Some(chunks) = &self.chunks {
            let (mut chunks, returns) = (lock(chunks), self.header().returns.load(Acquire));
            if std::mem::replace(&mut chunks.returns, returns) != returns {
                let in_use = self.chunks_in_use();
                self.unmap_chunks(&mut chunks, &|chunk| !in_use[chunk].load(Relaxed));
            }
        }
    }

    fn unmap_chunks(&self, chunks: &mut MappedChunks, is_unused: &dyn Fn(usize) -> bool) {
        for (chunk, is_mapped) in chunks.is_mapped.iter_mut().enumerate() {
            if *is_mapped && is_unused(chunk) {
                let start = self.base.wrapping_add(chunk * CHUNK_BYTES).cast();
                // SAFETY: this process has mapped the chunk, and no live allocation lies in it. If
                // one is made meanwhile, `map_segment` waits for the lock on `chunks`.
                *is_mapped = unsafe { mm::munmap(start, CHUNK_BYTES) }.is_err();
            }
        }
    }

    /// The host memory of the live allocation `key`, for a registration.
    pub(crate) fn span(&self, key: Key) -> Option<Span<'static>> {
        let segment = Some(self.table().find(key)?.0).filter(|it| !it.is_on_device())?;
        // SAFETY: `find` has mapped it, and its owner ends its registrations before it frees it.
        Some(unsafe { Span::new(self.base.add(segment.offset), segment.bytes, true) })
    }

    /// Makes a registration cache of this process forget the pages of the live allocation `key`.
    /// Such caches watch `madvise`, but miss the hole that frees the pages, and would go on using them.
    pub(crate) fn evict_from_caches(&self, key: Key) {
        if let Some(span) = self.span(key) {
            let skipped = span.as_ptr().addr() % rustix::param::page_size();
            let (start, bytes) = (
                span.as_mut_ptr().wrapping_sub(skipped),
                span.len() + skipped,
            );
            // SAFETY: these pages are a shared mapping of the file, whose data this advice keeps.
            // The call is libc's, since some caches hook it there.
            unsafe { libc::madvise(start.cast(), bytes, libc::MADV_DONTNEED) };
        }
    }

    /// Whether `address` lies in the range that the node's allocations are mapped in.
    pub(crate) fn spans(&self, address: usize) -> bool {
        address.wrapping_sub(self.base.addr()) < self.bytes
    }

    #[inline]
    pub(crate) fn base(&self) -> *mut u8 {
        self.base
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn duplicate_file(&self) -> io::Result<OwnedFd> {
        prepare_descriptors();
        self.file.try_clone()
    }

    /// The offsets of the rank blocks, the slots, and the map of the chunks in use.
    #[inline]
    fn table_offsets(&self) -> [usize; 3] {
        let slots = BLOCKS_OFFSET + self.ranks * size_of::<RankBlock>();
        [
            BLOCKS_OFFSET,
            slots,
            slots + self.slot_count * size_of::<Slot>(),
        ]
    }

    /// The first chunk after the tables.
    fn first_chunk(&self) -> usize {
        (self.table_offsets()[2] + self.bytes / CHUNK_BYTES).div_ceil(CHUNK_BYTES)
    }

    #[inline]
    fn shared_values<T>(&self, offset: usize, count: usize) -> &[T] {
        debug_assert!(offset.is_multiple_of(align_of::<T>()));
        debug_assert!(offset + count * size_of::<T>() <= self.accessible.load(Relaxed));
        // SAFETY: the tables are accessible for the life of the arena, and each `T` in them is made
        // of atomics and valid when zeroed.
        unsafe { std::slice::from_raw_parts(self.base.add(offset).cast(), count) }
    }

    fn header(&self) -> &ArenaHeader {
        &self.shared_values(0, 1)[0]
    }

    fn blocks(&self) -> &[RankBlock] {
        self.shared_values(self.table_offsets()[0], self.ranks)
    }

    fn chunks_in_use(&self) -> &[AtomicBool] {
        self.shared_values(self.table_offsets()[2], self.bytes / CHUNK_BYTES)
    }

    /// The block of the node's `local_index`th rank.
    pub(crate) fn block(&self, local_index: usize) -> &RankBlock {
        &self.blocks()[local_index]
    }

    pub(crate) fn table(&self) -> Table<'_> {
        Table {
            arena: self,
            slots: self.shared_values(self.table_offsets()[1], self.slot_count),
            columns: self.columns,
            used: &self.header().slots_used,
            blocks: self.blocks(),
        }
    }

    /// Takes the first run of free chunks that holds `bytes`, and makes it accessible.
    pub(super) fn take_chunks(&self, bytes: usize) -> Option<Range<usize>> {
        let (in_use, wanted) = (self.chunks_in_use(), bytes.div_ceil(CHUNK_BYTES));
        self.header().chunk_lock.lock();
        let mut run = 0;
        let last = (self.first_chunk()..in_use.len()).find(|&chunk| {
            run = usize::from(!in_use[chunk].load(Relaxed)) * (run + 1);
            run == wanted
        });
        let taken = last.map_or(0..0, |last| last + 1 - wanted..last + 1);
        (taken.clone()).for_each(|chunk| in_use[chunk].store(true, Relaxed));
        self.header().chunk_lock.unlock();
        let taken = last.map(|_| taken.start * CHUNK_BYTES..taken.end * CHUNK_BYTES)?;
        self.unmap_unused();
        if self.make_accessible(taken.clone()).is_err() {
            self.return_chunks(taken);
            return None;
        }
        Some(taken)
    }

    pub(super) fn return_chunks(&self, range: Range<usize>) {
        let chunks = &self.chunks_in_use()[range.start / CHUNK_BYTES..range.end / CHUNK_BYTES];
        self.header().chunk_lock.lock();
        (chunks.iter()).for_each(|in_use| in_use.store(false, Relaxed));
        self.header().chunk_lock.unlock();
        self.header().returns.fetch_add(1, Release);
        self.unmap_unused();
    }

    /// Clears a `range` of this rank's chunks that is in no allocation.
    pub(super) fn zero(&self, range: Range<usize>) {
        // SAFETY: a rank's own chunks are accessible, and nobody else knows of this range.
        unsafe { self.base.add(range.start).write_bytes(0, range.len()) };
    }

    /// Backs `range` with pages now, near the calling core, so that touching it cannot fail.
    pub(super) fn commit(&self, range: Range<usize>) -> io::Result<()> {
        let allocate = |start: usize, bytes: usize| {
            let flags = FallocateFlags::empty();
            rustix::io::retry_on_intr(|| {
                fs::fallocate(&self.file, flags, start as u64, bytes as u64)
            })
        };
        let advise = |start: usize, bytes: usize, advice| {
            // SAFETY: the range is mapped, and neither advice below changes any data.
            unsafe { libc::madvise(self.base.add(start).cast(), bytes, advice) == 0 }
        };
        let (mut start, mut has_huge_pages) = (range.start, true);
        // A chunk at a time: a signal undoes a whole call, so a profiler's timer could starve a long one.
        while start < range.end {
            let bytes = (CHUNK_BYTES - start % CHUNK_BYTES).min(range.end - start);
            if bytes == CHUNK_BYTES && has_huge_pages {
                // Most systems give shared memory no huge pages unasked. This asks for one, which
                // Linux 6.1 and later grant if the chunk has a page. A refusal is slow, so one is enough.
                allocate(start, 1)?;
                has_huge_pages = advise(start, bytes, MADV_COLLAPSE);
            }
            allocate(start, bytes)?;
            // This only saves a fault for each page.
            advise(start, bytes, libc::MADV_POPULATE_WRITE);
            start += bytes;
        }
        Ok(())
    }

    /// Gives the pages of `range` back to the system; they read as zeros afterwards.
    pub(super) fn decommit(&self, range: Range<usize>) -> io::Result<()> {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let free = || fs::fallocate(&self.file, punch, range.start as u64, range.len() as u64);
        Ok(rustix::io::retry_on_intr(free)?)
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        let mut mapped = self.bytes;
        if let Some(chunks) = &self.chunks {
            self.unmap_chunks(&mut lock(chunks), &|_| true);
            mapped = self.accessible.load(Relaxed);
        }
        // SAFETY: the range is this arena's mapping, and whatever points into it keeps the arena alive.
        let _ = unsafe { mm::munmap(self.base.cast(), mapped) };
    }
}
