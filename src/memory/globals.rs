//! Moving memory that the program already has, such as its globals, into the arena.
//!
//! A range is copied, and the copy is mapped in its place. In a statically linked program this
//! library's own statics lie in that range, so nothing here writes one between the two steps.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::{Mutex, MutexGuard, Once};

use rustix::fs::{SeekFrom, seek};
use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};

use super::{Arena, Contents, Heap, Segment, lock};
use crate::boot::say;
use crate::{Error, Result};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A range that is mapped from an arena's file. It stays so after its job.
struct SharedRange {
    pages: Range<usize>,
    file: File,
    offset: u64,
}

static SHARED_RANGES: Mutex<Vec<SharedRange>> = Mutex::new(Vec::new());

/// Moves each of `ranges`, which are whole pages, into an allocation that is never freed. Each
/// has a trailer of a word for each of the job's `ranks`, since their lengths may differ.
///
/// # Safety
/// The ranges are readable and writable for the rest of the process, and no other thread writes
/// them during the call.
pub(crate) unsafe fn share_globals(
    arena: &Arena,
    heap: &mut Heap,
    ranges: &[Range<usize>],
    ranks: usize,
) -> Result<Vec<Segment>> {
    let share_one = |pages: &Range<usize>| {
        keep_forks_private();
        let bytes = pages.len();
        let no_room = |_| {
            Error::Start(format!(
                "the node's shared memory ({} bytes) has no room for {bytes} bytes of globals; see \
                 `ulimit -v` and `ulimit -f`",
                arena.bytes()
            ))
        };
        let segment = heap
            .allocate_in(
                heap.propose(0),
                (bytes, ranks),
                Contents::LazyZero,
                u32::MAX,
            )
            .map_err(no_room)?;
        let failed = || Error::starting::<io::Error>("sharing the program's globals");
        let file = File::from(arena.duplicate_file().map_err(failed())?);
        let (start, offset) = (
            with_exposed_provenance_mut::<u8>(pages.start),
            segment.offset as u64,
        );
        // SAFETY: the segment is new, and what replaces the range has the same contents.
        unsafe {
            copy_onto_zeros(start, arena.base().add(segment.offset), bytes);
            let flags = MapFlags::SHARED | MapFlags::FIXED;
            mm::mmap(start.cast(), bytes, READ_WRITE, flags, &file, offset)
                .map_err(|cause| failed()(cause.into()))?;
        }
        let mut shared = lock(&SHARED_RANGES);
        shared.retain(|earlier| earlier.pages != *pages);
        shared.push(SharedRange {
            pages: pages.clone(),
            file,
            offset,
        });
        Ok(segment)
    };
    ranges.iter().map(share_one).collect()
}

/// Skips zeros, so that a huge array which the program has not touched takes no pages. It is not
/// `memcpy`, which AddressSanitizer would stop at the gaps between globals.
///
/// # Safety
/// Both are aligned to 8 and valid for `bytes`, a multiple of 8.
unsafe fn copy_onto_zeros(from: *const u8, to: *mut u8, bytes: usize) {
    for word in 0..bytes / 8 {
        // SAFETY: the word lies within `bytes`, for which both pointers are valid and aligned.
        unsafe {
            let value = from.cast::<u64>().add(word).read_volatile();
            if value != 0 {
                to.cast::<u64>().add(word).write(value);
            }
        }
    }
}

/// Private copies of the shared ranges, made just before a fork: afterwards the parent would be
/// changing what the child copies.
struct ForkCopies {
    shared: MutexGuard<'static, Vec<SharedRange>>,
    copies: Vec<(Range<usize>, io::Result<*mut u8>)>,
}

thread_local! {
    /// It has no destructor, so that exit handlers, which run after those, can still fork.
    static FORK: ManuallyDrop<Cell<Option<ForkCopies>>> = const { ManuallyDrop::new(Cell::new(None)) };
}

/// Makes every forked child get a private copy of the shared ranges.
///
/// `share_globals` does this too. But fork handlers that were registered earlier would act on the
/// parent's memory, so a library calls it when it is loaded.
pub fn keep_forks_private() {
    static REGISTERED: Once = Once::new();
    // SAFETY: the handlers live as long as this library.
    REGISTERED.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
}

impl SharedRange {
    fn private_copy(&self) -> io::Result<*mut u8> {
        let (bytes, flags) = (self.pages.len(), MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: a new mapping.
        let copy =
            unsafe { mm::mmap_anonymous(null_mut(), bytes, READ_WRITE, flags)? }.cast::<u8>();
        let (mut next, end) = (self.offset, self.offset + bytes as u64);
        // Reading a hole through the mapping would give it pages.
        while let Ok(data) = seek(&self.file, SeekFrom::Data(next))
            && data < end
        {
            next = seek(&self.file, SeekFrom::Hole(data))?.min(end);
            let skip = (data - self.offset) as usize;
            let from = with_exposed_provenance_mut(self.pages.start + skip);
            // SAFETY: whole pages within both mappings.
            unsafe { copy_onto_zeros(from, copy.add(skip), (next - data) as usize) };
        }
        Ok(copy)
    }
}

extern "C" fn before_fork() {
    let shared = lock(&SHARED_RANGES);
    let copy = |range: &SharedRange| (range.pages.clone(), range.private_copy());
    let copies = shared.iter().map(copy).collect();
    FORK.with(|fork| fork.set(Some(ForkCopies { shared, copies })));
}

extern "C" fn in_parent() {
    for (pages, copy) in FORK
        .with(|fork| fork.take())
        .iter()
        .flat_map(|fork| &fork.copies)
    {
        if let Ok(copy) = copy {
            // SAFETY: the copy is ours, and only the child uses it.
            let _ = unsafe { mm::munmap(copy.cast(), pages.len()) };
        }
    }
}

extern "C" fn in_child() {
    let Some(mut fork) = FORK.with(|fork| fork.take()) else {
        return;
    };
    for (pages, copy) in fork.copies {
        let (start, bytes) = (with_exposed_provenance_mut(pages.start), pages.len());
        // SAFETY: the copy holds what the range held at the fork, and this is the only thread.
        let replace = |copy: *mut u8| unsafe {
            Ok(mm::mremap_fixed(
                copy.cast(),
                bytes,
                bytes,
                MremapFlags::MAYMOVE,
                start,
            )?)
        };
        if let Err(cause) = copy.and_then(replace) {
            say(&format!(
                "farspan: cannot give a forked child its own globals: {cause}"
            ));
            // SAFETY: `_exit` has no precondition.
            unsafe { libc::_exit(1) };
        }
    }
    fork.shared.clear();
}
