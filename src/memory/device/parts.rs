//! The parts of this node's device windows that this process has allocated or mapped.
//!
//! In the node's table, such a part is an ordinary allocation that holds a [`Record`]. So it is
//! named, held and released as a host window's part is. CUDA wants every mapping closed before the
//! memory is freed, and both wait for the GPU's streams. So a released part is only marked, and
//! each process does its share in [`DeviceParts::collect`].

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use super::allocation::IpcHandle;
use super::{Device, DeviceMemory};
use crate::memory::{Arena, Heap, Key, RECORD_BYTES, Segment, lock};
use crate::{Error, Result};

/// What a part's owner tells its node. It is valid when zeroed.
#[repr(C)]
struct Record {
    handle: [AtomicU64; 8],
    gpu: [AtomicU64; 2],
    /// The processes that have mapped it. One counts itself before it looks at `is_released`.
    importers: AtomicU32,
    is_released: AtomicBool,
}

impl Arena {
    /// The record of a part that is live, or that this process still has mapped.
    fn record(&self, segment: &Segment) -> &Record {
        const { assert!(size_of::<Record>() <= RECORD_BYTES) };
        assert!(segment.is_on_device());
        // SAFETY: the segment's page is mapped, and holds a record, which is made of atomics.
        unsafe { &*self.base().add(segment.offset).cast() }
    }
}

struct Part {
    segment: Segment,
    memory: Arc<DeviceMemory>,
    is_own: bool,
}

#[derive(Default)]
pub(crate) struct DeviceParts {
    parts: Mutex<HashMap<Key, Part>>,
    /// As a data server, this process has mapped a part of a team that it is not in.
    serves_other_teams: AtomicBool,
    /// The job is ending, and owners will free their parts whoever has them mapped.
    is_closed: AtomicBool,
}

impl Drop for DeviceParts {
    /// Parts are left only if the job has not ended, and then neighbours may go on using them.
    fn drop(&mut self) {
        let parts = std::mem::take(&mut *lock(&self.parts)).into_values();
        parts.filter(|part| part.is_own).for_each(std::mem::forget);
    }
}

impl DeviceParts {
    /// Makes `key`, this rank's part of a new window, stand for `bytes` of `memory`.
    pub(crate) fn adopt(
        &self,
        arena: &Arena,
        (key, bytes): (Key, usize),
        (memory, handle): (Arc<DeviceMemory>, IpcHandle),
    ) {
        let segment = arena.table().move_to_device(key, bytes);
        let record = arena.record(&segment);
        let words = record.handle.iter().chain(&record.gpu);
        (words.zip(handle.into_iter().chain(memory.device.uuid)))
            .for_each(|(word, value)| word.store(value, SeqCst));
        let part = Part {
            segment,
            memory,
            is_own: true,
        };
        lock(&self.parts).insert(segment.key, part);
    }

    /// The memory of a part on this node that is not empty. If it is not mapped yet, it is mapped
    /// for `device`, or else for a data server.
    pub(crate) fn find(
        &self,
        arena: &Arena,
        segment: &Segment,
        device: Option<&'static Device>,
    ) -> Result<Arc<DeviceMemory>> {
        let (mut parts, record) = (lock(&self.parts), arena.record(segment));
        let check_live = || match record.is_released.load(SeqCst) {
            true => Err(Error::invalid("the device window has been freed")),
            false => Ok(()),
        };
        if let Some(part) = parts.get(&segment.key) {
            return check_live().map(|()| part.memory.clone());
        }
        if self.is_closed.load(SeqCst) {
            return Err(Error::Ended);
        }
        record.importers.fetch_add(1, SeqCst);
        let import = || {
            check_live()?;
            let owner = record.gpu.each_ref().map(|word| word.load(SeqCst));
            let handle = record.handle.each_ref().map(|word| word.load(SeqCst));
            self.serves_other_teams.fetch_or(device.is_none(), SeqCst);
            let device = device.map_or_else(|| Device::serving(owner), Ok)?;
            // SAFETY: the owner frees the memory only once `importers` is 0, or all ranks have closed.
            unsafe { DeviceMemory::import(device, owner, handle) }
        };
        let memory = Arc::new(import().inspect_err(|_| _ = record.importers.fetch_sub(1, SeqCst))?);
        let part = Part {
            segment: *segment,
            memory: memory.clone(),
            is_own: false,
        };
        parts.insert(segment.key, part);
        Ok(memory)
    }

    /// Marks this rank's allocation `key` as one that no rank will touch again, if it is a part.
    pub(crate) fn release(&self, arena: &Arena, key: Key) -> bool {
        let mark = |part: &Part| arena.record(&part.segment).is_released.store(true, SeqCst);
        lock(&self.parts).get(&key).map(mark).is_some()
    }

    /// The GPUs on which this process has parts.
    pub(crate) fn devices(&self) -> Vec<&'static Device> {
        let parts = lock(&self.parts);
        let by_ordinal = |part: &Part| (part.memory.device.ordinal(), part.memory.device);
        let devices: HashMap<_, _> = parts.values().map(by_ordinal).collect();
        devices.into_values().collect()
    }

    /// Whether this process may have mappings that none of its own calls on a GPU will close, and
    /// can close them now without waiting for a signal.
    #[inline]
    pub(crate) fn should_collect(&self) -> bool {
        self.serves_other_teams.load(SeqCst)
            && !self.devices().iter().any(|device| device.may_be_waiting())
    }

    /// Unmaps the released parts of others, and frees this rank's that nobody has mapped. If there
    /// are any, it waits for all of the process's work on their GPU.
    pub(crate) fn collect(&self, arena: &Arena, heap: &Mutex<Heap>) -> Result<()> {
        self.remove(arena, heap, |part, record| {
            record.is_released.load(SeqCst) && !(part.is_own && record.importers.load(SeqCst) != 0)
        })
    }

    /// At the end of a job: unmaps all parts of others, or frees all of this rank's.
    pub(crate) fn clear(&self, arena: &Arena, heap: &Mutex<Heap>, own: bool) -> Result<()> {
        self.is_closed.store(true, SeqCst);
        self.remove(arena, heap, |part, _| part.is_own == own)
    }

    fn remove(
        &self,
        arena: &Arena,
        heap: &Mutex<Heap>,
        is_due: impl Fn(&Part, &Record) -> bool,
    ) -> Result<()> {
        let is_due = |_: &Key, part: &mut Part| is_due(part, arena.record(&part.segment));
        // The data server needs the lock while the GPU is being waited for.
        let due: Vec<_> = lock(&self.parts).extract_if(is_due).collect();
        for (key, part) in due {
            // The data server may have sent its last reply, but not yet dropped the request.
            while !part.is_own && Arc::strong_count(&part.memory) > 1 {
                std::thread::yield_now();
            }
            let record = arena.record(&part.segment);
            // At the job's end, a neighbour's thread may still be closing its mapping.
            if part.is_own && self.is_closed.load(SeqCst) && record.importers.load(SeqCst) != 0 {
                std::mem::forget(part.memory);
                continue;
            }
            // A window that outlives its job keeps its own part.
            Arc::into_inner(part.memory).map_or(Ok(()), DeviceMemory::release)?;
            if !part.is_own {
                record.importers.fetch_sub(1, SeqCst);
            } else if record.is_released.load(SeqCst) {
                lock(heap).free(key.slot);
            }
        }
        Ok(())
    }
}
