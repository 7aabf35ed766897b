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
    /// Held, before `lock`, while the logs change places and the full one is read.
    reading: SpinLock,
    doorbell: Doorbell,
    /// Whether there is anything at [`SyncPoint::FLAGS`] that its owner has not acquired.
    has_flags: AtomicBool,
    guarded: Guarded,
    /// Origins fill one while the target copies the other.
    logs: [[u8; LOG_BYTES]; 2],
}

#[repr(C)]
struct Guarded {
    /// Its lowest bit says which log is being filled.
    turn: usize,
    logged: usize,
    table: SyncTable,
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
        let is_long = || self.locked(|guarded, _, _| guarded.logged >= WAKING_BYTES);
        (self.doorbell()).sleep_unless(|| is_over() || is_long(), limit);
    }

    pub(in crate::observe) fn wake(&self) {
        self.doorbell().ring();
    }

    /// `step` never waits. It gets the log that is being filled.
    #[inline(always)]
    fn locked<R>(&self, step: impl FnOnce(&mut Guarded, &mut [u8], &mut [Entry]) -> R) -> R {
        // SAFETY: the memory is mapped and page-aligned, any bits are valid for the guarded parts
        // and that log, and every process borrows them only while it holds the lock.
        unsafe {
            let lock = &(*self.shared).lock;
            lock.lock();
            let entries = std::slice::from_raw_parts_mut(self.shared.add(1).cast(), self.entries);
            let guarded = &mut (*self.shared).guarded;
            let log = &mut (*self.shared).logs[guarded.turn % 2];
            let result = step(guarded, log, entries);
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
        let (before, result) = self.locked(
            #[inline(always)]
            |Guarded { logged, table, .. }, log, entries| {
                let before = *logged;
                log[before..].get_mut(..batch.len())?.copy_from_slice(batch);
                *logged += batch.len();
                Some((before, step(&mut SyncClocks { table, entries })))
            },
        )?;
        if before < WAKING_BYTES && before + batch.len() >= WAKING_BYTES {
            self.wake();
        }
        Some(result)
    }

    /// Moves the log into `batches`.
    pub(super) fn take_log(&self, batches: &mut Vec<u8>) {
        let turn = |Guarded { turn, logged, .. }: &mut Guarded, _: &mut _, _: &mut _| {
            (std::mem::replace(turn, *turn ^ 1), std::mem::take(logged))
        };
        // SAFETY: the memory is mapped. Nobody else borrows the full log until the next turn, which
        // needs `reading`.
        unsafe {
            (*self.shared).reading.lock();
            let (full, bytes) = self.locked(turn);
            batches.extend_from_slice(&(&(*self.shared).logs[full % 2])[..bytes]);
            (*self.shared).reading.unlock();
        }
    }

    #[inline]
    pub(super) fn sync<R>(&self, step: impl FnOnce(&mut SyncClocks) -> R) -> R {
        self.locked(|Guarded { table, .. }, _, entries| step(&mut SyncClocks { table, entries }))
    }

    pub(super) fn release(&self, point: SyncPoint, clock: &[Entry]) -> Result<(), Overflow> {
        let outcome = self.append_and_release(&[], point, &[clock, &[]]);
        outcome.expect("an empty batch fits")
    }

    /// If the log has room for `batch`, adds it and releases the join of `clocks`.
    #[inline(always)]
    pub(super) fn append_and_release(
        &self,
        batch: &[u8],
        point: SyncPoint,
        clocks: &[&[Entry]; 2],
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

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    #[test]
    fn a_log_keeps_every_batch_in_order_while_it_is_read() {
        const BATCHES: u32 = 3000;
        const TIME_OUT: Duration = Duration::from_secs(120);
        let (mailbox, done) = (Mailbox::private(), AtomicBool::new(false));
        let batch = |number: u32| number.to_ne_bytes().repeat(number as usize % 1000);
        let (mut taken, started) = (Vec::new(), Instant::now());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for number in 0..BATCHES {
                    while mailbox.append(&batch(number), |_| ()).is_none() {
                        std::thread::yield_now();
                    }
                }
                done.store(true, Ordering::Release);
                mailbox.wake();
            });
            // The batches fill the log several times, so they get through only if it wakes its reader.
            let is_done = || done.load(Ordering::Acquire);
            while !is_done() {
                mailbox.sleep(TIME_OUT, is_done);
                mailbox.take_log(&mut taken);
            }
        });
        mailbox.take_log(&mut taken);
        assert!(started.elapsed() < TIME_OUT, "the reader was not woken");
        assert!(taken == (0..BATCHES).flat_map(batch).collect::<Vec<_>>());
    }
}
