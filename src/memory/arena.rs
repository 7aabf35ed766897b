//! The arena: one sparse, nameless file for each node, mapped once by each of its ranks.
//!
//! In order it holds a header, a block for each rank, the table of live allocations, a map of the
//! chunks in use, and the chunks. Zeroed memory is the initial state of all of them.
//!
//! Reading a hole gives it pages, so whatever reads all of a process, as valgrind's leak check and
//! `mlockall` do, would fill the machine. The mapping is inaccessible beyond the highest chunk ever
//! taken.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use bytemuck::{Pod, Zeroable};
use rustix::fs::{self, FallocateFlags, MemfdFlags};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};

use super::doorbell::Doorbell;
use super::headroom;
use super::spin_lock::SpinLock;
use super::stripes::Stripes;
use super::table::{Slot, Table};
use crate::boot::{Boot, Topology};
use crate::{Error, Result};

/// Ranks take the arena in multiples of this, and divide it further on their own.
pub(super) const CHUNK_BYTES: usize = 2 << 20;
/// The most allocations alive on a node, counting each rank's part as one.
const MAX_SLOTS: usize = 1 << 22;

#[repr(C)]
struct Header {
    chunk_lock: SpinLock,
    slots_used: AtomicU32,
    tag: AtomicU64,
    /// The end of the highest chunk ever taken.
    high_water: AtomicUsize,
}

/// What a rank shares with its node besides its allocations.
#[repr(C)]
pub(crate) struct RankBlock {
    pub(crate) doorbell: Doorbell,
    pub(crate) stripes: Stripes,
    /// Heads the list of this rank's allocations that nobody holds any more.
    pub(super) released: AtomicU32,
}

/// How a node's first rank tells the others where the arena is.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Whereabouts {
    process: u32,
    descriptor: i32,
    bytes: u64,
    address: u64,
    tag: u64,
}

pub(crate) struct Arena {
    base: *mut u8,
    bytes: usize,
    /// How much of the mapping is accessible.
    exposed: AtomicUsize,
    ranks: usize,
    file: OwnedFd,
}

// SAFETY: the mapping is reached only through atomics and raw pointers.
unsafe impl Send for Arena {}
// SAFETY: as above.
unsafe impl Sync for Arena {}

impl Arena {
    /// Collective over the job. Each node's first rank makes an arena, and the others open it.
    pub(crate) fn share(boot: &(dyn Boot + 'static), topology: &Topology) -> Result<Self> {
        let (first, ranks) = (
            topology.neighbours()[0] as usize,
            topology.neighbours().len(),
        );
        let made = (first == topology.rank)
            .then(|| Self::create(ranks))
            .transpose();
        let made =
            boot.agree(made.map_err(Error::starting("creating the node's shared memory")))?;
        let places = boot.gather(made.as_ref().map_or(Whereabouts::zeroed(), |made| made.1))?;
        let arena = made.map_or_else(|| Self::open(&places[first], ranks), |made| Ok(made.0));
        boot.agree(arena.map_err(Error::starting("mapping the node's shared memory")))
    }

    fn create(ranks: usize) -> io::Result<(Self, Whereabouts)> {
        let bytes = headroom::arena_bytes(ranks)? / CHUNK_BYTES * CHUNK_BYTES;
        if bytes < (2 * ranks + 1) * CHUNK_BYTES {
            return Err(io::Error::other(format!(
                "`ulimit -v` or `ulimit -f` leaves it {bytes} bytes, too few for {ranks} ranks"
            )));
        }
        let file = fs::memfd_create("farspan", MemfdFlags::CLOEXEC)?;
        fs::fchmod(&file, fs::Mode::RUSR | fs::Mode::WUSR)?;
        fs::ftruncate(&file, bytes as u64)?;
        let mut tag = 0_u64;
        rustix::rand::getrandom(
            bytemuck::bytes_of_mut(&mut tag),
            rustix::rand::GetRandomFlags::empty(),
        )?;
        // Far from heaps and libraries, so the other ranks are likely to have this range free too.
        let address = (0x2000_0000_0000 + tag % 0x1000_0000_0000) & !(CHUNK_BYTES as u64 - 1);
        let arena = Self::map(file, bytes, address, ranks)?;
        arena.header().tag.store(tag, Relaxed);
        let process = std::fs::read_link("/proc/self")?.to_string_lossy().parse();
        let place = Whereabouts {
            process: process.map_err(io::Error::other)?,
            descriptor: arena.file.as_raw_fd(),
            bytes: bytes as u64,
            address: arena.base.addr() as u64,
            tag,
        };
        Ok((arena, place))
    }

    fn open(place: &Whereabouts, ranks: usize) -> io::Result<Self> {
        let path = format!("/proc/{}/fd/{}", place.process, place.descriptor);
        let named = |cause: io::Error| io::Error::other(format!("{path}: {cause}"));
        let file = std::fs::File::options()
            .read(true)
            .write(true)
            .open(&path)
            .map_err(named)?;
        let right_size = file.metadata()?.len() == place.bytes;
        let arena = Self::map(file.into(), place.bytes as usize, place.address, ranks)?;
        if right_size && arena.header().tag.load(Relaxed) == place.tag {
            return Ok(arena);
        }
        Err(named(io::Error::other(
            "this is another file; do the ranks see different /proc?",
        )))
    }

    /// Maps at `address` if that is free: C programs pass pointers to their neighbours.
    fn map(file: OwnedFd, bytes: usize, address: u64, ranks: usize) -> io::Result<Self> {
        let hint = std::ptr::without_provenance_mut(address as usize);
        let flags = MapFlags::SHARED | MapFlags::NORESERVE;
        // SAFETY: without `MAP_FIXED` the kernel replaces no mapping, and the advice changes no data.
        let base = unsafe {
            let base = mm::mmap(hint, bytes, ProtFlags::empty(), flags, &file, 0)?;
            // A core dump would fill in every hole.
            let _ = mm::madvise(base, bytes, Advice::LinuxDontDump);
            base.cast()
        };
        let arena = Self {
            base,
            bytes,
            exposed: AtomicUsize::new(0),
            ranks,
            file,
        };
        arena.expose(arena.chunks_in_use().1.next_multiple_of(CHUNK_BYTES))?;
        Ok(arena)
    }

    #[cold]
    fn expose(&self, end: usize) -> io::Result<()> {
        let access = MprotectFlags::READ | MprotectFlags::WRITE;
        let start = self.exposed.load(Relaxed).min(end);
        // SAFETY: inside the mapping, and no access is taken away.
        unsafe { mm::mprotect(self.base.add(start).cast(), end - start, access)? };
        self.exposed.fetch_max(end, Release);
        Ok(())
    }

    /// Makes all of the node's allocations so far accessible to this process.
    #[inline]
    pub(crate) fn catch_up(&self) {
        let end = self.header().high_water.load(Relaxed);
        if end > self.exposed.load(Acquire) {
            self.expose(end).expect("moving a boundary needs no memory");
        }
    }

    #[inline]
    pub(crate) fn base(&self) -> *mut u8 {
        self.base
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn file(&self) -> &OwnedFd {
        &self.file
    }

    /// `count` shared values at `offset`, and the offset after them.
    fn region<T>(&self, offset: usize, count: usize) -> (&[T], usize) {
        let start = offset.next_multiple_of(align_of::<T>());
        let end = start + count * size_of::<T>();
        assert!(end <= self.bytes);
        // SAFETY: aligned and mapped; each `T` used here is made of atomics and valid when zeroed.
        (
            unsafe { std::slice::from_raw_parts(self.base.add(start).cast(), count) },
            end,
        )
    }

    fn header(&self) -> &Header {
        &self.region(0, 1).0[0]
    }

    fn blocks(&self) -> (&[RankBlock], usize) {
        self.region(size_of::<Header>(), self.ranks)
    }

    fn slots(&self) -> (&[Slot], usize) {
        self.region(self.blocks().1, (self.bytes / 4096).min(MAX_SLOTS))
    }

    fn chunks_in_use(&self) -> (&[AtomicBool], usize) {
        self.region(self.slots().1, self.bytes / CHUNK_BYTES)
    }

    /// The block of the node's `local_index`th rank.
    pub(crate) fn block(&self, local_index: usize) -> &RankBlock {
        &self.blocks().0[local_index]
    }

    /// The memory of what has been entered in it so far is accessible.
    pub(crate) fn table(&self) -> Table<'_> {
        self.catch_up();
        Table {
            slots: self.slots().0,
            used: &self.header().slots_used,
            blocks: self.blocks().0,
        }
    }

    /// Takes the first run of free chunks that holds `bytes`.
    pub(super) fn take_chunks(&self, bytes: usize) -> Option<Range<usize>> {
        let (in_use, data) = self.chunks_in_use();
        let wanted = bytes.div_ceil(CHUNK_BYTES);
        self.header().chunk_lock.lock();
        let mut run = 0;
        let last = (data.div_ceil(CHUNK_BYTES)..in_use.len()).find(|&chunk| {
            run = if in_use[chunk].load(Relaxed) {
                0
            } else {
                run + 1
            };
            run == wanted
        });
        let taken = last.map(|last| last + 1 - wanted..last + 1);
        taken
            .clone()
            .into_iter()
            .flatten()
            .for_each(|chunk| in_use[chunk].store(true, Relaxed));
        self.header().chunk_lock.unlock();
        let taken = taken.map(|chunks| chunks.start * CHUNK_BYTES..chunks.end * CHUNK_BYTES)?;
        self.header().high_water.fetch_max(taken.end, Relaxed);
        self.catch_up();
        Some(taken)
    }

    pub(super) fn return_chunks(&self, range: Range<usize>) {
        let chunks = &self.chunks_in_use().0[range.start / CHUNK_BYTES..range.end / CHUNK_BYTES];
        self.header().chunk_lock.lock();
        chunks
            .iter()
            .for_each(|in_use| in_use.store(false, Relaxed));
        self.header().chunk_lock.unlock();
    }

    /// Backs `range` with pages now, near the calling core, so that touching it cannot fail.
    pub(super) fn commit(&self, range: Range<usize>) -> io::Result<()> {
        // A signal undoes a whole call, so a profiler's timer could starve one long call.
        const STEP: usize = 4 << 20;
        for start in range.clone().step_by(STEP) {
            let bytes = STEP.min(range.end - start);
            let allocate = || {
                fs::fallocate(
                    &self.file,
                    FallocateFlags::empty(),
                    start as u64,
                    bytes as u64,
                )
            };
            rustix::io::retry_on_intr(allocate)?;
            // SAFETY: inside the mapping, and no data changes. It only saves a fault for each page.
            let _ = unsafe {
                mm::madvise(
                    self.base.add(start).cast(),
                    bytes,
                    Advice::LinuxPopulateWrite,
                )
            };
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
        // SAFETY: whatever points into the mapping keeps the arena alive.
        let _ = unsafe { mm::munmap(self.base.cast(), self.bytes) };
    }
}
