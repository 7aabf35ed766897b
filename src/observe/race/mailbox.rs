//! The part of a rank's checker that lies in the arena, so that its node reaches it with no message:
//! a log of the batches that it has yet to check, and its [`SyncClocks`].

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::clock::{Entry, VectorClock};
use super::sync::{Overflow, SyncClocks, SyncPoint, SyncTable};
use crate::memory::{Arena, Segment, SpinLock};

/// A batch that does not fit is sent as a message, and its target then empties the log.
const LOG_BYTES: usize = 1 << 20;

/// It is valid when zeroed. The entries of the clocks follow it.
#[repr(C)]
struct Shared {
    lock: SpinLock,
    /// Whether there is anything at [`SyncPoint::FLAGS`] that its owner has not acquired.
    has_flags: AtomicBool,
    guarded: Guarded,
}

#[repr(C)]
struct Guarded {
    logged: usize,
    table: SyncTable,
    log: [u8; LOG_BYTES],
}

#[derive(Clone)]
pub(in crate::observe) struct Mailbox {
    shared: *mut Shared,
    entries: usize,
    _mapping: Arc<dyn Send + Sync>,
}

// SAFETY: the memory belongs to the process, and is reached only under its lock or atomically.
unsafe impl Send for Mailbox {}
// SAFETY: as above.
unsafe impl Sync for Mailbox {}

impl Mailbox {
    /// The size of one in a job of `ranks`, most of which is never touched. A clock may have a few
    /// entries for each pair of ranks.
    pub(in crate::observe) fn bytes(ranks: usize) -> usize {
        let entries = (32 * ranks).saturating_mul(ranks).clamp(1 << 18, 1 << 24);
        size_of::<Shared>() + entries * size_of::<Entry>()
    }

    /// # Safety
    /// `segment` is an allocation of this node that started zeroed, is used only as a mailbox, and
    /// is never freed.
    pub(in crate::observe) unsafe fn new(arena: &Arc<Arena>, segment: &Segment) -> Self {
        arena.map_segment(segment);
        Self::at(
            arena.base().wrapping_add(segment.offset),
            segment.bytes,
            arena.clone(),
        )
    }

    /// One that no other process reaches.
    #[cfg(any(test, fuzzing))]
    pub(in crate::observe) fn private() -> Self {
        let mut memory = memmap2::MmapMut::map_anon(Self::bytes(1)).expect("memory");
        Self::at(memory.as_mut_ptr(), memory.len(), Arc::new(memory))
    }

    fn at(start: *mut u8, bytes: usize, mapping: Arc<dyn Send + Sync>) -> Self {
        Self {
            shared: start.cast(),
            entries: (bytes - size_of::<Shared>()) / size_of::<Entry>(),
            _mapping: mapping,
        }
    }

    #[inline]
    fn has_flags(&self) -> &AtomicBool {
        // SAFETY: the memory is mapped, and this field is only ever shared.
        unsafe { &(*self.shared).has_flags }
    }

    /// `step` never waits.
    #[inline]
    fn locked<R>(&self, step: impl FnOnce(&mut Guarded, &mut [Entry]) -> R) -> R {
        // SAFETY: the memory is mapped and page-aligned, any bits are valid for the guarded parts,
        // and every process borrows them only while it holds the lock.
        unsafe {
            let lock = &(*self.shared).lock;
            lock.lock();
            let entries = std::slice::from_raw_parts_mut(self.shared.add(1).cast(), self.entries);
            let result = step(&mut (*self.shared).guarded, entries);
            lock.unlock();
            result
        }
    }

    /// Adds `batch` to the log, and returns whether there was room.
    #[inline]
    pub(super) fn append(&self, batch: &[u8]) -> bool {
        self.locked(|Guarded { logged, log, .. }, _| {
            let room = log.get_mut(*logged..*logged + batch.len());
            let appended = room.map(|room| room.copy_from_slice(batch)).is_some();
            *logged += if appended { batch.len() } else { 0 };
            appended
        })
    }

    /// Moves the log into `batches`.
    pub(super) fn take_log(&self, batches: &mut Vec<u8>) {
        self.locked(|Guarded { logged, log, .. }, _| {
            batches.extend_from_slice(&log[..std::mem::take(logged)]);
        });
    }

    #[inline]
    pub(super) fn sync<R>(&self, step: impl FnOnce(&mut SyncClocks) -> R) -> R {
        self.locked(|Guarded { table, .. }, entries| step(&mut SyncClocks { table, entries }))
    }

    /// Releases the join of `clocks`.
    #[inline]
    pub(super) fn release(&self, point: SyncPoint, clocks: [&[Entry]; 2]) -> Result<(), Overflow> {
        self.sync(|sync| {
            let mut clocks = clocks.into_iter().filter(|clock| !clock.is_empty());
            clocks.try_for_each(|clock| sync.release(point, clock))
        })?;
        if point == SyncPoint::FLAGS {
            self.has_flags().store(true, Ordering::Release);
        }
        Ok(())
    }

    /// What has been released at flags, if there is anything new.
    #[inline]
    pub(super) fn acquire_flags(&self) -> Option<VectorClock> {
        let has_flags = self.has_flags();
        (has_flags.load(Ordering::Relaxed) && has_flags.swap(false, Ordering::Acquire)).then(|| {
            let mut found = VectorClock::default();
            self.sync(|sync| sync.acquire(SyncPoint::FLAGS, &mut found));
            found
        })
    }
}
