//! Host memory that a GPU's kernels read and write in place. There is a fixed amount of it, because
//! pinning more would wait for the program's streams.

use std::collections::VecDeque;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use super::driver::cuda;
use super::{Device, Event, Queue, WaitCondition};
use crate::Result;
use crate::memory::{Span, lock};

/// A kernel takes about as long to fill one over PCIe as to be launched and waited for.
pub(crate) const BUFFER_BYTES: usize = 512 << 10;
/// In each direction.
const BUFFERS: usize = 16;
const HANDOFFS: usize = 4096;
const HOST_ALLOC_PORTABLE_AND_MAPPED: u32 = 3;

/// Free buffers, oldest first, each with the last work that uses it.
type Pool = Mutex<VecDeque<(usize, Option<Arc<Event>>)>>;

pub(super) struct PinnedMemory {
    /// Outbound and inbound. Outbound data waits for its receiver, who needs an inbound buffer. With
    /// one pool, two processes that send to each other could leave none for that.
    pools: [Pool; 2],
    /// Each with the value that it last had.
    handoffs: Mutex<Vec<(usize, u64)>>,
}

impl PinnedMemory {
    /// It is never freed. Kernels reach it at the addresses that the CPU uses.
    pub(super) fn allocate(_current: &Queue) -> Result<Self> {
        let (mut start, buffer_bytes) = (null_mut(), 2 * BUFFERS * BUFFER_BYTES);
        let bytes = buffer_bytes + HANDOFFS * size_of::<[u64; 2]>();
        // SAFETY: the context is current, the result is writable, and the new memory has `bytes`.
        unsafe {
            cuda!(cuMemHostAlloc(
                &mut start,
                bytes,
                HOST_ALLOC_PORTABLE_AND_MAPPED
            ))?;
            start
                .byte_add(buffer_bytes)
                .write_bytes(0, bytes - buffer_bytes);
        }
        let start = start.expose_provenance();
        let buffer = |number| (start + number * BUFFER_BYTES, None);
        let handoff = |number| (start + buffer_bytes + number * size_of::<[u64; 2]>(), 0);
        Ok(Self {
            pools: [0..BUFFERS, BUFFERS..2 * BUFFERS]
                .map(|all| Mutex::new(all.map(buffer).collect())),
            handoffs: Mutex::new((0..HANDOFFS).map(handoff).collect()),
        })
    }
}

/// A buffer of `BUFFER_BYTES`. Once dropped, it is reused after its `last_use`.
pub(crate) struct Pinned {
    pool: &'static Pool,
    address: usize,
    pub(crate) last_use: Option<Arc<Event>>,
}

impl Device {
    /// A buffer for data that leaves the GPU, if one is free. One that `is_extra` only deepens a
    /// pipeline, and leaves half of the buffers to other transfers.
    pub(crate) fn outbound_buffer(&'static self, is_extra: bool) -> Result<Option<Pinned>> {
        take(
            &self.resources().pinned.pools[0],
            usize::from(is_extra) * BUFFERS / 2,
        )
    }

    /// A buffer, if one is free, that is held for no longer than the GPU needs it.
    pub(crate) fn inbound_buffer(&'static self) -> Result<Option<Pinned>> {
        take(&self.resources().pinned.pools[1], 0)
    }

    /// A handoff, if one is free.
    pub(crate) fn handoff(&'static self) -> Option<Handoff> {
        let (address, last) = lock(&self.resources().pinned.handoffs).pop()?;
        Some(Handoff {
            device: self,
            address,
            value: last + 1,
        })
    }
}

fn take(pool: &'static Pool, reserve: usize) -> Result<Option<Pinned>> {
    let mut free = lock(pool);
    let Some((address, last_use)) = free.front().filter(|_| free.len() > reserve).cloned() else {
        return Ok(None);
    };
    if !last_use.map_or(Ok(true), |event| event.is_complete())? {
        return Ok(None);
    }
    free.pop_front();
    Ok(Some(Pinned {
        pool,
        address,
        last_use: None,
    }))
}

impl Pinned {
    pub(crate) fn address(&self) -> u64 {
        self.address as u64
    }

    pub(crate) fn span(&self) -> Span<'_> {
        let start = std::ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: the buffer is this one's alone, and is never freed.
        unsafe { Span::new(start, BUFFER_BYTES, true) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        lock(self.pool).push_back((self.address, self.last_use.take()));
    }
}

/// Two words by which a stream stops for work of the CPU's: the stream sets the first, and waits for
/// the second. Their values only grow, so a stream that is late still gets past them.
pub(crate) struct Handoff {
    pub(crate) device: &'static Device,
    address: usize,
    value: u64,
}

impl Handoff {
    fn words(&self) -> &[AtomicU64; 2] {
        // SAFETY: the words are aligned, and are never freed.
        unsafe { &*std::ptr::with_exposed_provenance(self.address) }
    }

    /// Has the stream stop here, until [`resume`](Self::resume).
    pub(crate) fn enqueue(&self, queue: &Queue) -> Result<()> {
        let (reached, value) = (self.address as u64, self.value);
        // SAFETY: both words are pinned and aligned, and are never freed.
        unsafe {
            cuda!(cuStreamWriteValue64_v2(queue.stream, reached, value, 0))?;
            queue.wait_for_word(reached + 8, WaitCondition::AtLeast(value))
        }
    }

    /// Whether the stream's earlier work is complete.
    pub(crate) fn is_reached(&self) -> bool {
        self.words()[0].load(SeqCst) == self.value
    }

    pub(crate) fn resume(self) {
        self.words()[1].store(self.value, SeqCst);
        lock(&self.device.resources().pinned.handoffs).push((self.address, self.value));
    }
}
