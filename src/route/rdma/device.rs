//! An open device, and memory that is registered with it.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::sys as ffi;
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::made;
use super::port::Port;

pub(super) const LOCKED_MEMORY_REMEDY: &str =
    "raise the locked-memory limit of the ranks: `ulimit -l unlimited`";

pub(crate) struct Device {
    pub(super) domain: NonNull<ffi::ibv_pd>,
    /// How long an unanswered packet may be tried.
    pub(super) patience: Duration,
    /// Locked memory that is left for what the job can do without.
    spare_bytes: AtomicUsize,
    pub(super) port: Port,
}

// SAFETY: verbs may be called from any thread.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// How many bytes this process may lock, once it has taken all that its hard limit allows.
fn locked_memory_limit() -> usize {
    let mut limit = getrlimit(Resource::Memlock);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Memlock, limit);
    let exempt =
        capabilities(None).is_ok_and(|all| all.effective.contains(CapabilitySet::IPC_LOCK));
    let bytes = getrlimit(Resource::Memlock).current.filter(|_| !exempt);
    bytes.map_or(usize::MAX, |bytes| bytes as usize)
}

impl Device {
    /// Fails unless `needed` bytes can be locked for connections.
    pub(super) fn open(port: Port, needed: usize, patience: Duration) -> io::Result<Arc<Self>> {
        let limit = locked_memory_limit();
        if limit < needed {
            return Err(io::Error::other(format!(
                "connections over {} need {} KiB of locked memory, but the limit is {} KiB; \
                 {LOCKED_MEMORY_REMEDY}",
                port.name,
                needed >> 10,
                limit >> 10,
            )));
        }
        // SAFETY: the context is open.
        let domain = unsafe { ffi::ibv_alloc_pd(port.context.as_ptr()) };
        Ok(Arc::new(Self {
            domain: made("making a protection domain", domain)?,
            patience,
            // Further contexts make further connections, which cannot do without their buffers.
            spare_bytes: AtomicUsize::new(limit - needed.max(limit / 4)),
            port,
        }))
    }

    /// Pins the pages that are mapped at `start` now.
    ///
    /// # Safety
    /// They stay mapped there until the region is dropped.
    pub(super) unsafe fn register(
        self: &Arc<Self>,
        start: *mut u8,
        bytes: usize,
        access: Access,
        need: Need,
    ) -> io::Result<Region> {
        let charge = if need == Need::Optional {
            bytes.next_multiple_of(rustix::param::page_size())
        } else {
            0
        };
        let take = |spare: usize| spare.checked_sub(charge);
        if self
            .spare_bytes
            .fetch_update(Relaxed, Relaxed, take)
            .is_err()
        {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        let mut allowed = ffi::IBV_ACCESS_LOCAL_WRITE;
        if access == Access::Remote {
            allowed |= ffi::IBV_ACCESS_REMOTE_READ | ffi::IBV_ACCESS_REMOTE_WRITE;
        }
        // SAFETY: the caller's promise.
        let region = unsafe { ffi::ibv_reg_mr(self.domain.as_ptr(), start.cast(), bytes, allowed) };
        let region = NonNull::new(region).ok_or_else(io::Error::last_os_error);
        if region.is_err() {
            self.spare_bytes.fetch_add(charge, Relaxed);
        }
        region.map(|region| Region {
            region,
            charge,
            device: self.clone(),
        })
    }

    /// New registered memory.
    pub(crate) fn pin(
        self: &Arc<Self>,
        bytes: usize,
        access: Access,
        need: Need,
    ) -> io::Result<Pinned> {
        let memory = MmapRaw::from(MmapOptions::new().len(bytes).map_anon()?);
        // A child that shared these pages could make a write of ours move them.
        memory.advise(Advice::DontFork)?;
        // SAFETY: `Pinned` drops the region first.
        let region = unsafe { self.register(memory.as_mut_ptr(), bytes, access, need) };
        let region = region.map_err(|cause| super::failed("registering a buffer", cause))?;
        Ok(Pinned { region, memory })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: whatever was made in the domain keeps the device alive.
        unsafe { ffi::ibv_dealloc_pd(self.domain.as_ptr()) };
    }
}

/// Who may read and write a region.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Local,
    Remote,
}

/// Whether a registration may take the locked memory that is kept for connections.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Essential,
    Optional,
}

/// Registered memory. Dropping it revokes its keys.
pub(super) struct Region {
    region: NonNull<ffi::ibv_mr>,
    charge: usize,
    device: Arc<Device>,
}

// SAFETY: verbs may be called from any thread.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    pub(super) fn local_key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { self.region.as_ref() }.lkey
    }

    pub(super) fn remote_key(&self) -> u32 {
        // SAFETY: the region is live.
        unsafe { self.region.as_ref() }.rkey
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the region is live, and not used again.
        unsafe { ffi::ibv_dereg_mr(self.region.as_ptr()) };
        self.device.spare_bytes.fetch_add(self.charge, Relaxed);
    }
}

/// A stretch of registered memory.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    pub(super) key: u32,
}

/// Registered memory of the library's own.
pub(crate) struct Pinned {
    pub(super) region: Region,
    memory: MmapRaw,
}

impl Pinned {
    pub(crate) fn piece(&self, offset: usize, len: usize) -> Piece {
        assert!(offset + len <= self.memory.len());
        Piece {
            start: self.memory.as_mut_ptr().wrapping_add(offset),
            len,
            key: self.region.local_key(),
        }
    }
}
