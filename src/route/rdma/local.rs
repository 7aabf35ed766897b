//! The local side of transfers: the rank's own allocations, which the adapter can use in place, and
//! the pool that all other memory goes through.
//!
//! Memory that the library does not own is never registered: the program could unmap it unseen.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};

use super::device::{Access, Device, Need, Piece, Pinned, Region};
use crate::memory::lock;

/// Small enough to stay in cache between the copy and the transfer, and to start the first early.
pub(super) const CHUNK_BYTES: usize = 64 << 10;
/// The most idle chunks that stay registered.
const IDLE_CHUNKS: usize = 64;

struct Owned {
    bytes: usize,
    /// Made at the first use; `None` inside if that failed.
    region: OnceLock<Option<Region>>,
}

/// A registered allocation.
pub(super) struct Lease {
    addresses: Range<usize>,
    key: u32,
}

impl Lease {
    pub(super) fn piece(&self, start: *mut u8, len: usize) -> Option<Piece> {
        let inside =
            self.addresses.start <= start.addr() && start.addr() + len <= self.addresses.end;
        inside.then_some(Piece {
            start,
            len,
            key: self.key,
        })
    }
}

pub(super) struct LocalMemory {
    device: Arc<Device>,
    /// By first address.
    owned: RwLock<BTreeMap<usize, Owned>>,
    idle: Mutex<Vec<Pinned>>,
}

impl LocalMemory {
    pub(super) fn new(device: Arc<Device>) -> Self {
        let (owned, idle) = Default::default();
        Self {
            device,
            owned,
            idle,
        }
    }

    fn change<R>(&self, change: impl FnOnce(&mut BTreeMap<usize, Owned>) -> R) -> R {
        change(&mut self.owned.write().unwrap_or_else(PoisonError::into_inner))
    }

    /// # Safety
    /// The memory keeps its pages until `remove` or `clear`.
    pub(super) unsafe fn add(&self, start: *mut u8, bytes: usize) {
        let region = OnceLock::new();
        self.change(|owned| owned.insert(start.addr(), Owned { bytes, region }));
    }

    pub(super) fn remove(&self, start: *mut u8) {
        self.change(|owned| owned.remove(&start.addr()));
    }

    pub(super) fn clear(&self) {
        self.change(BTreeMap::clear);
        lock(&self.idle).clear();
    }

    /// The allocation around `address`, which is good for as long as that is.
    pub(super) fn lease(&self, address: *mut u8) -> Option<Lease> {
        let owned = self.owned.read().unwrap_or_else(PoisonError::into_inner);
        let (&first, Owned { bytes, region }) = owned.range(..=address.addr()).next_back()?;
        let addresses = Some(first..first + bytes).filter(|all| all.contains(&address.addr()))?;
        let start = address.with_addr(first);
        // SAFETY: promised to `add`.
        let register = || unsafe {
            self.device
                .register(start, *bytes, Access::Local, Need::Optional)
                .ok()
        };
        let key = region.get_or_init(register).as_ref()?.local_key();
        Some(Lease { addresses, key })
    }

    pub(super) fn take_chunk(&self, need: Need) -> io::Result<Pinned> {
        let idle = lock(&self.idle).pop();
        idle.map_or_else(|| self.device.pin(CHUNK_BYTES, Access::Local, need), Ok)
    }

    pub(super) fn return_chunk(&self, chunk: Pinned) {
        let mut idle = lock(&self.idle);
        if idle.len() < IDLE_CHUNKS {
            idle.push(chunk);
        }
    }
}
