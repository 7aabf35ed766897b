//! The part of a rank's checker that lies in the arena, so that its node reaches it with no message:
//! a log of the batches that it has yet to check, and its [`SyncClocks`].

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::clock::Entry;
use super::sync::{Overflow, SyncClocks, SyncPoint, SyncTable};
use crate::memory::{Arena, Doorbell, Segment, SpinLock};

/// A batch that does not fit is sent as a message, and its target then empties the log.
const LOG_BYTES: usize = 1 << 20;
/// The target is woken to check this much, which leaves the origins room to go on meanwhile.
const WAKING_BYTES: usize = LOG_BYTES / 4;

/// It is valid when zeroed. The entries of the clocks follow it.
#[repr(C)]
struct Shared {
    lock: SpinLock,
    doorbell: Doorbell,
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

    fn doorbell(&self) -> &Doorbell {
        // SAFETY: the memory is mapped, and this field is only ever shared.
        unsafe { &(*self.shared).doorbell }
    }

    /// Sleeps for at most `limit`, until the log is long or [`wake`](Self::wake) is called, unless
    /// `is_over`.
    pub(in crate::observe) fn sleep(&self, limit: Duration, is_over: impl FnOnce() -> bool) {
        let is_long = || self.locked(|guarded, _| guarded.logged >= WAKING_BYTES);
        (self.doorbell()).sleep_unless(|| is_over() || is_long(), limit);
    }

    pub(in crate::observe) fn wake(&self) {
        self.doorbell().ring();
    }

    /// `step` never waits.
    #[inline(always)]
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

    /// If the log has room for `batch`, adds it and runs `step` under the same lock.
    #[inline(always)]
    pub(super) fn append<R>(
        &self,
        batch: &[u8],
        step: impl FnOnce(&mut SyncClocks) -> R,
    ) -> Option<R> {
        let (logged, result) = self.locked(
            #[inline(always)]
            |Guarded { logged, log, table }, entries| {
                log.get_mut(*logged..*logged + batch.len())?
                    .copy_from_slice(batch);
                *logged += batch.len();
                Some((*logged, step(&mut SyncClocks { table, entries })))
            },
        )?;
        if (logged - batch.len() + 1..=logged).contains(&WAKING_BYTES) {
            self.wake();
        }
        Some(result)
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

    pub(super) fn release(&self, point: SyncPoint, clock: &[Entry]) -> Result<(), Overflow> {
        let outcome = self.append_and_release(&[], point, [clock, &[]]);
        outcome.expect("an empty batch fits")
    }

    /// If the log has room for `batch`, adds it and releases the join of `clocks`.
    #[inline(always)]
    pub(super) fn append_and_release(
        &self,
        batch: &[u8],
        point: SyncPoint,
        clocks: [&[Entry]; 2],
    ) -> Option<Result<(), Overflow>> {
        let outcome = self.append(
            batch,
            #[inline(always)]
            |sync| sync.release(point, clocks),
        )?;
        if point == SyncPoint::FLAGS {
            self.has_flags().store(true, Ordering::Release);
        }
        Some(outcome)
    }

    /// Whether anything has been released at flags since the last call.
    #[inline(always)]
    pub(super) fn has_new_flags(&self) -> bool {
        let has_flags = self.has_flags();
        has_flags.load(Ordering::Relaxed) && has_flags.swap(false, Ordering::Acquire)
    }
}
