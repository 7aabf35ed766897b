//! Safe handles of a device, its protection domain, and the memory that is registered with it.

use std::ffi::CStr;
use std::io;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytemuck::Zeroable;
use memmap2::{Advice, MmapOptions, MmapRaw};

use super::error::{check, failed};
use super::port::Port;
use super::sys;
use crate::memory::Span;
use crate::transport::{Need, Piece, Registration};

/// An object that libibverbs has made, and the function that destroys it.
pub(super) struct VerbsObject<T> {
    object: NonNull<T>,
    destroy: unsafe fn(*mut T) -> i32,
}

// SAFETY: any thread may use or destroy an object of libibverbs.
unsafe impl<T> Send for VerbsObject<T> {}
// SAFETY: the fields that we read never change. Not every provider locks its queues, so each is
// posted to, polled and armed only under the lock of its endpoint or worker.
unsafe impl<T> Sync for VerbsObject<T> {}

impl<T> VerbsObject<T> {
    /// # Safety
    /// `object` has just been returned by libibverbs: it is null with `errno` set, or for `destroy`
    /// to destroy. What it was made from outlives the handle.
    pub(super) unsafe fn new(
        object: *mut T,
        destroy: unsafe fn(*mut T) -> i32,
    ) -> io::Result<Self> {
        let object = NonNull::new(object).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { object, destroy })
    }

    pub(super) fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for VerbsObject<T> {
    fn drop(&mut self) {
        // SAFETY: the handle is the object's only owner.
        unsafe { (self.destroy)(self.as_ptr()) };
    }
}

/// An open InfiniBand or RoCE device.
pub(super) struct Device {
    pub(super) context: VerbsObject<sys::ibv_context>,
    pub(super) attributes: sys::ibv_device_attr,
    /// Its folder in sysfs.
    pub(super) folder: PathBuf,
}

impl Device {
    /// Tries to open each device. The error is the reason why libibverbs cannot be loaded.
    pub(super) fn open_all() -> Result<Vec<(String, io::Result<Self>)>, &'static str> {
        crate::boot::prepare_descriptors();
        sys::load()?;
        let mut count = 0;
        // SAFETY: the list holds `count` devices with C strings for names, and is freed after their
        // last use; an open device does not need it. A kernel without RDMA gives null.
        unsafe {
            let list = sys::ibv_get_device_list(&mut count);
            if list.is_null() {
                return Ok(Vec::new());
            }
            let open = |&device| {
                let name = CStr::from_ptr(sys::ibv_get_device_name(device));
                (name.to_string_lossy().into_owned(), Self::open(device))
            };
            let listed = std::slice::from_raw_parts(list, count as usize);
            let devices = listed.iter().map(open).collect();
            sys::ibv_free_device_list(list);
            Ok(devices)
        }
    }

    /// # Safety
    /// `device` is in a list that has not been freed.
    unsafe fn open(device: *mut sys::ibv_device) -> io::Result<Self> {
        let mut attributes = Zeroable::zeroed();
        // SAFETY: the list keeps `device` alive, and the query fills only `attributes`.
        unsafe {
            if (*device).transport_type != sys::IBV_TRANSPORT_IB {
                return Err(io::Error::other("it is neither InfiniBand nor RoCE"));
            }
            let context = VerbsObject::new(sys::ibv_open_device(device), sys::ibv_close_device);
            let context = context.map_err(failed("opening the device"))?;
            let status = sys::ibv_query_device(context.as_ptr(), &mut attributes);
            check("querying the device", status)?;
            let folder = CStr::from_bytes_until_nul(&(*device).ibdev_path).unwrap_or_default();
            Ok(Self {
                context,
                attributes,
                folder: folder.to_string_lossy().into_owned().into(),
            })
        }
    }

    pub(super) fn query_port(&self, port: u8) -> io::Result<sys::ibv_port_attr> {
        let mut attributes = Zeroable::zeroed();
        // SAFETY: the context is open, and the query fills only `attributes`.
        let status = unsafe { sys::ibv_query_port(self.context.as_ptr(), port, &mut attributes) };
        check("querying the port", status).map(|()| attributes)
    }

    pub(super) fn query_partition(&self, port: u8, index: u16) -> Option<u16> {
        let (context, mut key) = (self.context.as_ptr(), 0);
        // SAFETY: the context is open, and the query fills only `key`.
        let status = unsafe { sys::ibv_query_pkey(context, port, index.into(), &mut key) };
        (status == 0).then_some(u16::from_be(key))
    }

    /// A GID of `port` and its type, which a library before rdma-core 32 does not tell.
    pub(super) fn query_gid(&self, port: u8, index: u8) -> Option<([u8; 16], Option<u32>)> {
        let (context, with_type) = (self.context.as_ptr(), sys::load().ok()?._ibv_query_gid_ex);
        let mut entry = sys::ibv_gid_entry::zeroed();
        let bytes = size_of_val(&entry);
        // SAFETY: the context is open, and the queries fill only `entry`.
        let status = unsafe {
            match with_type {
                Some(query) => query(context, port.into(), index.into(), &mut entry, 0, bytes),
                None => sys::ibv_query_gid(context, port, index.into(), &mut entry.gid),
            }
        };
        // The older call reports an unused index as a GID that ends in zeros.
        let is_used = status == 0 && entry.gid.raw[8..] != [0; 8];
        is_used.then_some((entry.gid.raw, with_type.map(|_| entry.gid_type)))
    }
}

/// A protection domain. Fields are dropped in order, so here and below an object comes before those
/// that it was made from.
pub(super) struct Domain {
    pub(super) handle: VerbsObject<sys::ibv_pd>,
    pub(super) port: Port,
    /// The locked memory that is left for optional registrations, in all domains of the process.
    spare_bytes: Arc<AtomicUsize>,
    /// Whether the kernel or libibverbs keeps a fork from moving registered pages.
    is_fork_safe: bool,
}

/// Who may read and write a region.
#[derive(Clone, Copy)]
#[repr(i32)]
pub(super) enum Access {
    Local = 0,
    Remote = sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE,
}

impl Domain {
    pub(super) fn new(port: Port, spare_bytes: Arc<AtomicUsize>) -> io::Result<Arc<Self>> {
        let fork_status = sys::load().ok().and_then(|all| all.ibv_is_fork_initialized);
        // SAFETY: the calls about forks have no preconditions, and `port` keeps the context open.
        let (is_fork_safe, handle) = unsafe {
            // It is too late for this if MPI has registered memory.
            let is_fork_safe = fork_status.is_some_and(|it| it() != sys::IBV_FORK_DISABLED)
                || sys::ibv_fork_init() == 0;
            let handle = sys::ibv_alloc_pd(port.device.context.as_ptr());
            (is_fork_safe, VerbsObject::new(handle, sys::ibv_dealloc_pd))
        };
        Ok(Arc::new(Self {
            handle: handle.map_err(failed("making a protection domain"))?,
            port,
            spare_bytes,
            is_fork_safe,
        }))
    }

    /// Pins `memory`. An error is a bare `errno`.
    pub(super) fn register(
        self: &Arc<Self>,
        memory: Span<'static>,
        access: Access,
        need: Need,
    ) -> io::Result<Region> {
        let charge = match need {
            Need::Essential => 0,
            _ => memory.len().next_multiple_of(rustix::param::page_size()),
        };
        let share = if need == Need::Surplus { 8 } else { 1 };
        let take = |spare: usize| (charge <= spare / share).then(|| spare - charge);
        let taken = self.spare_bytes.fetch_update(Relaxed, Relaxed, take);
        taken.map_err(|_| rustix::io::Errno::NOMEM)?;
        let charge = Charge(self.clone(), charge);
        let (start, access) = (
            memory.as_mut_ptr(),
            access as i32 | sys::IBV_ACCESS_LOCAL_WRITE,
        );
        // SAFETY: a static span stays mapped while a registration of it lives, and `charge` keeps
        // the domain alive. The advice changes no data.
        unsafe {
            // If a child shared these pages, a write of ours could move them away from the adapter.
            if need == Need::Surplus && !self.is_fork_safe {
                rustix::mm::madvise(
                    start.cast(),
                    memory.len(),
                    rustix::mm::Advice::LinuxDontFork,
                )?;
            }
            let region = sys::ibv_reg_mr(self.handle.as_ptr(), start.cast(), memory.len(), access);
            let handle = VerbsObject::new(region, sys::ibv_dereg_mr)?;
            Ok(Region {
                local_key: (*region).lkey,
                remote: Remote {
                    address: start.addr() as u64,
                    key: (*region).rkey,
                    rail: 0,
                },
                _handle: handle,
                _charge: charge,
            })
        }
    }

    /// New registered memory that connections cannot do without.
    pub(super) fn allocate(self: &Arc<Self>, bytes: usize, access: Access) -> io::Result<Pinned> {
        let memory = MmapRaw::from(MmapOptions::new().len(bytes).map_anon()?);
        // If a child shared these pages, a write of ours could move them away from the adapter.
        memory.advise(Advice::DontFork)?;
        // SAFETY: the span is used only by the region, which `Pinned` drops before the mapping.
        let span = unsafe { Span::new(memory.as_mut_ptr(), bytes, true) };
        let region = self.register(span, access, Need::Essential);
        Ok(Pinned {
            region: region.map_err(failed("registering a buffer"))?,
            span,
            _memory: memory,
        })
    }
}

/// Bytes taken from a domain's spare locked memory, until this is dropped.
struct Charge(Arc<Domain>, usize);

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.spare_bytes.fetch_add(self.1, Relaxed);
    }
}

/// Where a region starts in its process, and the key that opens it to other nodes.
#[derive(Clone, Copy, bytemuck::Pod, Zeroable)]
#[repr(C)]
pub(super) struct Remote {
    pub(super) address: u64,
    pub(super) key: u32,
    /// Which of its node's ports serves it.
    pub(super) rail: u32,
}

/// Registered memory. Dropping it revokes its keys.
pub(super) struct Region {
    local_key: u32,
    pub(super) remote: Remote,
    _handle: VerbsObject<sys::ibv_mr>,
    _charge: Charge,
}

impl Registration for Region {
    fn key(&self) -> u64 {
        self.local_key.into()
    }
}

/// Registered memory of the transport's own.
pub(super) struct Pinned {
    pub(super) region: Region,
    span: Span<'static>,
    _memory: MmapRaw,
}

impl Pinned {
    /// The caller keeps this memory for as long as it uses the piece.
    pub(super) fn piece(&self, start: usize, bytes: usize) -> Piece {
        Piece {
            memory: self.span.slice(start..start + bytes),
            key: self.region.key(),
        }
    }
}
