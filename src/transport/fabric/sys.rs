//! The part of libfabric's C interface that farspan uses, loaded at run time.
//!
//! Names are those of the headers in `<rdma/>`. A field that starts with `_` stands for fields that
//! we do not use. The library makes the `fi_info` and `fid` structs and the tables, so only their
//! starts are here, which are the same in every version from 1.15 on.

#![allow(non_camel_case_types)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::sync::OnceLock;

use bytemuck::Zeroable;
use libc::iovec;

use crate::boot::prepare_descriptors;

pub const FI_MSG: u64 = 1 << 1;
pub const FI_RMA: u64 = 1 << 2;
pub const FI_READ: u64 = 1 << 8;
pub const FI_WRITE: u64 = 1 << 9;
pub const FI_RECV: u64 = 1 << 10;
pub const FI_SEND: u64 = 1 << 11;
pub const FI_REMOTE_READ: u64 = 1 << 12;
pub const FI_REMOTE_WRITE: u64 = 1 << 13;
pub const FI_COMPLETION: u64 = 1 << 24;
pub const FI_INJECT_COMPLETE: u64 = 1 << 26;
pub const FI_DELIVERY_COMPLETE: u64 = 1 << 28;
pub const FI_REMOTE_COMM: u64 = 1 << 52;
pub const FI_CONTEXT2: u64 = 1 << 52;
pub const FI_ASYNC_IOV: u64 = 1 << 57;
pub const FI_CONTEXT: u64 = 1 << 59;
pub const FI_ORDER_RAR: u64 = 1;
pub const FI_ORDER_RAW: u64 = 1 << 1;
pub const FI_ORDER_WAW: u64 = 1 << 4;
pub const FI_ORDER_RMA_RAR: u64 = 1 << 32;
pub const FI_ORDER_RMA_RAW: u64 = 1 << 33;
pub const FI_ORDER_RMA_WAW: u64 = 1 << 35;
pub const FI_MR_LOCAL: c_int = 1 << 2;
pub const FI_MR_VIRT_ADDR: c_int = 1 << 4;
pub const FI_MR_ALLOCATED: c_int = 1 << 5;
pub const FI_MR_PROV_KEY: c_int = 1 << 6;
pub const FI_MR_ENDPOINT: c_int = 1 << 9;
pub const FI_SOCKADDR: u32 = 1;
pub const FI_SOCKADDR_IN6: u32 = 3;
pub const FI_EP_RDM: u32 = 3;
pub const FI_THREAD_DOMAIN: u32 = 3;
pub const FI_PROGRESS_AUTO: u32 = 1;
pub const FI_RM_ENABLED: u32 = 2;
pub const FI_CQ_FORMAT_MSG: u32 = 2;
pub const FI_WAIT_NONE: u32 = 0;
pub const FI_WAIT_FD: u32 = 3;
pub const FI_GETWAIT: c_int = 5;
pub const FI_ENABLE: c_int = 6;
pub const FI_EAGAIN: c_int = libc::EAGAIN;
pub const FI_EAVAIL: c_int = 259;
/// Lower codes are those of `errno`.
const FI_ERRNO_OFFSET: c_int = 256;

const OLDEST_VERSION: u32 = 1 << 16 | 15;
/// Before this version of the interface, `efa` leaves the adapter's RDMA unused by default.
const NEWEST_INTERFACE: u32 = 1 << 16 | 18;

#[repr(C)]
pub struct fi_info {
    pub next: *mut fi_info,
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    pub src_addrlen: usize,
    _dest_addrlen: usize,
    pub src_addr: *const u8,
    _dest_addr_to_handle: [usize; 2],
    pub tx_attr: *mut fi_tx_attr,
    pub rx_attr: *mut fi_rx_attr,
    pub ep_attr: *mut fi_ep_attr,
    pub domain_attr: *mut fi_domain_attr,
    pub fabric_attr: *mut fi_fabric_attr,
}

#[repr(C)]
pub struct fi_tx_attr {
    _caps_to_mode: [u64; 2],
    pub op_flags: u64,
    pub msg_order: u64,
    _comp_order: u64,
    pub inject_size: usize,
    pub size: usize,
    pub iov_limit: usize,
}

#[repr(C)]
pub struct fi_rx_attr {
    _caps_to_op_flags: [u64; 3],
    pub msg_order: u64,
    _comp_order_to_total_buffered_recv: [u64; 2],
    pub size: usize,
}

#[repr(C)]
pub struct fi_ep_attr {
    pub r#type: u32,
    _protocol: [u32; 2],
    pub max_msg_size: usize,
    _msg_prefix_size: usize,
    pub max_order_raw_size: usize,
    _max_order_war_size: usize,
    pub max_order_waw_size: usize,
}

#[repr(C)]
pub struct fi_domain_attr {
    _domain: usize,
    pub name: *const c_char,
    pub threading: u32,
    _control_progress: u32,
    pub data_progress: u32,
    pub resource_mgmt: u32,
    pub av_type: u32,
    pub mr_mode: c_int,
    pub mr_key_size: usize,
}

#[repr(C)]
pub struct fi_fabric_attr {
    _fabric: usize,
    pub name: *const c_char,
    pub prov_name: *const c_char,
}

#[repr(C)]
pub struct fid {
    _fclass_to_context: [usize; 2],
    pub ops: *const fi_ops,
}

#[repr(C)]
pub struct fi_ops {
    _size: usize,
    pub close: unsafe extern "C" fn(*mut fid) -> c_int,
    pub bind: unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int,
    pub control: Option<unsafe extern "C" fn(*mut fid, c_int, *mut c_void) -> c_int>,
}

/// The function by which a `Parent` makes a `Child`.
pub type Open<Parent, Attributes, Child> =
    unsafe extern "C" fn(*mut Parent, *mut Attributes, *mut *mut Child, usize) -> c_int;

#[repr(C)]
pub struct fid_fabric {
    _fid: fid,
    pub ops: *const fi_ops_fabric,
}

#[repr(C)]
pub struct fi_ops_fabric {
    _size: usize,
    pub domain: Open<fid_fabric, fi_info, fid_domain>,
    _passive_ep_to_wait_open: [usize; 3],
    pub trywait: Option<unsafe extern "C" fn(*mut fid_fabric, *mut *mut fid, c_int) -> c_int>,
}

#[repr(C)]
pub struct fid_domain {
    _fid: fid,
    pub ops: *const fi_ops_domain,
    pub mr: *const fi_ops_mr,
}

#[repr(C)]
pub struct fi_ops_domain {
    _size: usize,
    pub av_open: Open<fid_domain, fi_av_attr, fid_av>,
    pub cq_open: Open<fid_domain, fi_cq_attr, fid_cq>,
    pub endpoint: Open<fid_domain, fi_info, fid_ep>,
}

#[repr(C)]
pub struct fi_ops_mr {
    _size: usize,
    pub reg: unsafe extern "C" fn(
        domain: *mut fid,
        buf: *const u8,
        len: usize,
        access: u64,
        offset: u64,
        requested_key: u64,
        flags: u64,
        mr: *mut *mut fid_mr,
        context: usize,
    ) -> c_int,
}

#[repr(C)]
pub struct fid_mr {
    _fid: fid,
    pub mem_desc: u64,
    pub key: u64,
}

#[derive(Default)]
#[repr(C)]
pub struct fi_av_attr {
    pub r#type: u32,
    pub _rx_ctx_bits: c_int,
    pub count: usize,
    pub _ep_per_node_to_flags: [usize; 4],
}

#[repr(C)]
pub struct fid_av {
    _fid: fid,
    pub ops: *const fi_ops_av,
}

#[repr(C)]
pub struct fi_ops_av {
    _size: usize,
    pub insert: unsafe extern "C" fn(*mut fid_av, *const u8, usize, *mut u64, u64, usize) -> c_int,
}

#[derive(Default)]
#[repr(C)]
pub struct fi_cq_attr {
    pub size: usize,
    pub _flags: u64,
    pub format: u32,
    pub wait_obj: u32,
    pub _signaling_vector_to_wait_set: [usize; 2],
}

#[repr(C)]
pub struct fid_cq {
    _fid: fid,
    pub ops: *const fi_ops_cq,
}

#[repr(C)]
pub struct fi_ops_cq {
    _size: usize,
    pub read: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_msg_entry, usize) -> isize,
    _readfrom: usize,
    pub readerr: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize,
    _sread_to_signal: [usize; 3],
    pub strerror:
        unsafe extern "C" fn(*mut fid_cq, c_int, usize, *mut c_char, usize) -> *const c_char,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct fi_cq_msg_entry {
    pub op_context: usize,
    _flags: u64,
    pub len: usize,
}

#[derive(Default)]
#[repr(C)]
pub struct fi_cq_err_entry {
    pub op_context: usize,
    _flags_to_olen: [u64; 6],
    pub err: c_int,
    pub prov_errno: c_int,
    pub err_data: usize,
    _err_data_size_to_src_addr: [usize; 2],
}

#[repr(C)]
pub struct fid_ep {
    _fid: fid,
    _ops: usize,
    pub cm: *const fi_ops_cm,
    pub msg: *const fi_ops_msg,
    pub rma: *const fi_ops_rma,
}

#[repr(C)]
pub struct fi_ops_cm {
    _size_to_setname: [usize; 2],
    pub getname: unsafe extern "C" fn(*mut fid, *mut u8, *mut usize) -> c_int,
}

#[repr(C)]
pub struct fi_ops_msg {
    _size_to_recvv: [usize; 3],
    pub recvmsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg, u64) -> isize,
    _send_to_sendv: [usize; 2],
    pub sendmsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg, u64) -> isize,
}

#[repr(C)]
pub struct fi_ops_rma {
    _size_to_readv: [usize; 3],
    pub readmsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg_rma, u64) -> isize,
    _write_to_writev: [usize; 2],
    pub writemsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg_rma, u64) -> isize,
}

#[repr(C)]
pub struct fi_msg {
    pub msg_iov: *const iovec,
    pub desc: *const u64,
    pub iov_count: usize,
    pub addr: u64,
    pub context: usize,
    pub data: u64,
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct fi_rma_iov {
    pub addr: u64,
    pub len: usize,
    pub key: u64,
}

#[repr(C)]
pub struct fi_msg_rma {
    pub msg_iov: *const iovec,
    pub desc: *const u64,
    pub iov_count: usize,
    pub addr: u64,
    pub rma_iov: *const fi_rma_iov,
    pub rma_iov_count: usize,
    pub context: usize,
    pub data: u64,
}

pub struct Library {
    pub version: u32,
    pub fi_getinfo:
        unsafe extern "C" fn(u32, usize, usize, u64, *const fi_info, *mut *mut fi_info) -> c_int,
    pub fi_dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub fi_freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub fi_fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, usize) -> c_int,
    fi_strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Library {
    /// The version of the interface to ask for.
    pub fn interface(&self) -> u32 {
        self.version.min(NEWEST_INTERFACE)
    }

    pub fn name(&self) -> String {
        format!("libfabric {}.{}", self.version >> 16, self.version & 0xffff)
    }
}

/// Runs `load`, and then undoes its changes to signal handlers. libfabric may link the PSM library,
/// which takes these signals as it is loaded, and turns a crash or a `SIGTERM` into a plain exit.
fn keeping_signal_handlers<T>(load: impl FnOnce() -> T) -> T {
    use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM};
    // SAFETY: a zeroed `sigaction` is valid, and a null action changes nothing.
    let actions = [SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM].map(|signal| unsafe {
        let mut action = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        (signal, action)
    });
    let loaded = load();
    for (signal, action) in actions {
        // SAFETY: the action is the one that the signal had a moment ago.
        unsafe { libc::sigaction(signal, &action, std::ptr::null_mut()) };
    }
    loaded
}

fn open() -> Result<Library, libloading::Error> {
    prepare_descriptors();
    // SAFETY: the library is never unloaded, and each symbol has its field's type in `<rdma/fabric.h>`.
    // If the program's MPI has loaded a libfabric already, this name yields that one.
    unsafe {
        let library = keeping_signal_handlers(|| libloading::Library::new("libfabric.so.1"))?;
        let library = std::mem::ManuallyDrop::new(library);
        Ok(Library {
            version: library.get::<unsafe extern "C" fn() -> u32>(b"fi_version")?(),
            fi_getinfo: *library.get(b"fi_getinfo")?,
            fi_dupinfo: *library.get(b"fi_dupinfo")?,
            fi_freeinfo: *library.get(b"fi_freeinfo")?,
            fi_fabric: *library.get(b"fi_fabric")?,
            fi_strerror: *library.get(b"fi_strerror")?,
        })
    }
}

pub fn load() -> io::Result<&'static Library> {
    static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
    let loaded = LIBRARY.get_or_init(|| match open() {
        Ok(library) if library.version >= OLDEST_VERSION => Ok(library),
        Ok(library) => Err(format!("{} is older than 1.15", library.name())),
        Err(cause) => Err(format!("libfabric cannot be loaded: {cause}")),
    });
    (loaded.as_ref()).map_err(|cause| io::Error::other(cause.clone()))
}

/// # Safety
/// `text` is null or a C string.
pub unsafe fn string(text: *const c_char) -> String {
    // SAFETY: it is a C string unless it is null.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    text.unwrap_or_default().to_string_lossy().into_owned()
}

/// A call that has failed, with libfabric's positive code.
#[derive(Clone, Copy)]
pub struct CallError(pub &'static str, pub c_int);

impl CallError {
    /// The nearest `errno`.
    pub fn errno(self) -> c_int {
        if self.1 < FI_ERRNO_OFFSET {
            self.1
        } else {
            libc::EINVAL
        }
    }
}

impl From<CallError> for io::Error {
    fn from(CallError(call, code): CallError) -> Self {
        // SAFETY: `fi_strerror` returns a C string for any code.
        let text = load().map(|library| unsafe { string((library.fi_strerror)(code)) });
        Self::other(format!("{call}: {}", text.unwrap_or_default()))
    }
}

pub fn check(call: &'static str, status: c_int) -> Result<(), CallError> {
    match status {
        ..0 => Err(CallError(call, -status)),
        _ => Ok(()),
    }
}
