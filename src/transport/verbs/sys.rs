//! The part of libibverbs' C interface that farspan uses, loaded at run time.
//!
//! Names are those of `<infiniband/verbs.h>`. A field that starts with `_` stands for fields that we
//! do not use, and a struct that ends in `_rest` is only the start of one that the library makes.
//! `.ci/verbs-abi` reads this file, and checks each size, offset, constant and function in it.

#![allow(non_camel_case_types, unsafe_op_in_unsafe_fn)]

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use bytemuck::Zeroable;

pub const IBV_TRANSPORT_IB: c_int = 0;
pub const IBV_PORT_ACTIVE: u32 = 4;
pub const IBV_LINK_LAYER_ETHERNET: u8 = 2;
pub const IBV_QPF_GRH_REQUIRED: u8 = 1;
pub const IBV_GID_TYPE_ROCE_V2: u32 = 2;
pub const IBV_FORK_DISABLED: u32 = 0;
pub const IBV_ACCESS_LOCAL_WRITE: c_int = 1;
pub const IBV_ACCESS_REMOTE_WRITE: c_int = 2;
pub const IBV_ACCESS_REMOTE_READ: c_int = 4;
pub const IBV_QPT_RC: u32 = 2;
pub const IBV_QPS_INIT: u32 = 1;
pub const IBV_QPS_RTR: u32 = 2;
pub const IBV_QPS_RTS: u32 = 3;
pub const IBV_QP_STATE: c_int = 1;
pub const IBV_QP_ACCESS_FLAGS: c_int = 1 << 3;
pub const IBV_QP_PKEY_INDEX: c_int = 1 << 4;
pub const IBV_QP_PORT: c_int = 1 << 5;
pub const IBV_QP_AV: c_int = 1 << 7;
pub const IBV_QP_PATH_MTU: c_int = 1 << 8;
pub const IBV_QP_TIMEOUT: c_int = 1 << 9;
pub const IBV_QP_RETRY_CNT: c_int = 1 << 10;
pub const IBV_QP_RNR_RETRY: c_int = 1 << 11;
pub const IBV_QP_RQ_PSN: c_int = 1 << 12;
pub const IBV_QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
pub const IBV_QP_MIN_RNR_TIMER: c_int = 1 << 15;
pub const IBV_QP_SQ_PSN: c_int = 1 << 16;
pub const IBV_QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
pub const IBV_QP_DEST_QPN: c_int = 1 << 20;
pub const IBV_WR_RDMA_WRITE: u32 = 0;
pub const IBV_WR_SEND_WITH_IMM: u32 = 3;
pub const IBV_WR_RDMA_READ: u32 = 4;
pub const IBV_SEND_SIGNALED: u32 = 2;
pub const IBV_SEND_INLINE: u32 = 8;
pub const IBV_WC_SUCCESS: u32 = 0;

pub enum ibv_pd {}

#[repr(C)]
pub struct ibv_device {
    _operations: [usize; 2],
    _node_type: c_int,
    pub transport_type: c_int,
    _names_and_other_path: [u8; 384],
    pub ibdev_path: [u8; 256],
}

/// The provider's own functions, which the header's inline functions call.
#[repr(C)]
pub struct ibv_context_ops {
    _before: [usize; 11],
    pub poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    pub req_notify_cq: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int,
    _between: [usize; 7],
    pub post_srq_recv: Post<ibv_srq, ibv_recv_wr>,
    _after: [usize; 4],
    pub post_send: Post<ibv_qp, ibv_send_wr>,
    pub post_recv: Post<ibv_qp, ibv_recv_wr>,
    _rest: (),
}

type Post<Q, R> = unsafe extern "C" fn(*mut Q, *mut R, *mut *mut R) -> c_int;

#[repr(C)]
pub struct ibv_context {
    _device: usize,
    pub ops: ibv_context_ops,
    _rest: (),
}

#[repr(C)]
pub struct ibv_mr {
    _place: [usize; 4],
    _handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

#[repr(C)]
pub struct ibv_comp_channel {
    _context: usize,
    pub fd: c_int,
    _rest: (),
}

#[repr(C)]
pub struct ibv_cq {
    pub context: *mut ibv_context,
    _rest: (),
}

#[repr(C)]
pub struct ibv_srq {
    pub context: *mut ibv_context,
    _rest: (),
}

#[repr(C)]
pub struct ibv_qp {
    pub context: *mut ibv_context,
    _owners: [usize; 5],
    _handle: u32,
    pub qp_num: u32,
    _rest: (),
}

#[derive(Zeroable)]
#[repr(C)]
pub struct ibv_device_attr {
    _identity: [u64; 12],
    pub vendor_id: u32,
    _part_and_version: [u32; 2],
    pub max_qp: c_int,
    pub max_qp_wr: c_int,
    _flags: u32,
    pub max_sge: c_int,
    pub max_sge_rd: c_int,
    _max_cq: c_int,
    pub max_cqe: c_int,
    _most_objects: [c_int; 2],
    pub max_qp_rd_atom: c_int,
    _other_reads: [c_int; 2],
    pub max_qp_init_rd_atom: c_int,
    _other_limits: [c_int; 14],
    pub max_srq_wr: c_int,
    _max_srq_sge: c_int,
    _keys_and_delay: [u8; 3],
    pub phys_port_cnt: u8,
}

#[derive(Clone, Zeroable)]
#[repr(C)]
pub struct ibv_port_attr {
    pub state: u32,
    _max_mtu: u32,
    pub active_mtu: u32,
    pub gid_tbl_len: c_int,
    _capabilities: u32,
    pub max_msg_sz: u32,
    _counters: [u32; 2],
    pub pkey_tbl_len: u16,
    pub lid: u16,
    _subnet: [u8; 7],
    pub active_width: u8,
    pub active_speed: u8,
    _physical_state: u8,
    pub link_layer: u8,
    pub flags: u8,
    _more_capabilities: u16,
}

#[derive(Zeroable)]
#[repr(C, align(8))]
pub struct ibv_gid {
    pub raw: [u8; 16],
}

#[derive(Zeroable)]
#[repr(C)]
pub struct ibv_gid_entry {
    pub gid: ibv_gid,
    _place: [u32; 2],
    pub gid_type: u32,
    _interface: u32,
}

#[derive(Zeroable)]
#[repr(C)]
pub struct ibv_srq_attr {
    pub max_wr: u32,
    pub max_sge: u32,
    _limit: u32,
}

#[derive(Zeroable)]
#[repr(C)]
pub struct ibv_srq_init_attr {
    _context: usize,
    pub attr: ibv_srq_attr,
}

#[derive(Zeroable)]
#[repr(C)]
pub struct ibv_qp_cap {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

#[derive(Zeroable)]
#[repr(C)]
pub struct ibv_qp_init_attr {
    _context: usize,
    pub send_cq: *mut ibv_cq,
    pub recv_cq: *mut ibv_cq,
    pub srq: *mut ibv_srq,
    pub cap: ibv_qp_cap,
    pub qp_type: u32,
    _signal_all: c_int,
}

#[derive(Zeroable)]
#[repr(C)]
pub struct ibv_global_route {
    pub dgid: ibv_gid,
    _flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

#[derive(Zeroable)]
#[repr(C)]
pub struct ibv_ah_attr {
    pub grh: ibv_global_route,
    pub dlid: u16,
    pub sl: u8,
    _path_bits_and_rate: [u8; 2],
    pub is_global: u8,
    pub port_num: u8,
}

#[derive(Zeroable)]
#[repr(C)]
pub struct ibv_qp_attr {
    pub qp_state: u32,
    _current_state: u32,
    pub path_mtu: u32,
    _migration_and_qkey: [u32; 2],
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub dest_qp_num: u32,
    pub qp_access_flags: c_int,
    _capacity: ibv_qp_cap,
    pub ah_attr: ibv_ah_attr,
    _other_path: ibv_ah_attr,
    pub pkey_index: u16,
    _other_partition_and_draining: [u8; 4],
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    _other_port_and_rate: [u8; 9],
}

#[repr(C)]
pub struct ibv_sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

#[derive(Zeroable)]
#[repr(C)]
pub struct ibv_send_wr {
    pub wr_id: u64,
    pub next: *mut ibv_send_wr,
    pub sg_list: *mut ibv_sge,
    pub num_sge: c_int,
    pub opcode: u32,
    pub send_flags: u32,
    pub imm_data: u32,
    pub remote_addr: u64,
    pub rkey: u32,
    _other_operations: [u64; 9],
}

#[repr(C)]
pub struct ibv_recv_wr {
    pub wr_id: u64,
    pub next: *mut ibv_recv_wr,
    pub sg_list: *mut ibv_sge,
    pub num_sge: c_int,
}

#[derive(Zeroable)]
#[repr(C)]
pub struct ibv_wc {
    pub wr_id: u64,
    pub status: u32,
    _opcode_and_vendor_error: [u32; 2],
    pub byte_len: u32,
    pub imm_data: u32,
    pub qp_num: u32,
    _source: [u32; 4],
}

/// Declares the functions that every libibverbs has, each as a plain function that needs `load` first.
macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($type),*) $(-> $result)?,)*
            /// Since rdma-core 32.
            pub _ibv_query_gid_ex: Option<QueryGidEntry>,
            /// Since rdma-core 35.
            pub ibv_is_fork_initialized: Option<unsafe extern "C" fn() -> u32>,
        }

        fn open() -> Result<Library, libloading::Error> {
            // SAFETY: the library's initializers have no preconditions, and the types are those of the
            // symbols' default versions, which `dlsym` gives. The older versions use other structs.
            unsafe {
                // Never unloaded, since its providers and MPI's use of it outlive any job.
                let library = std::mem::ManuallyDrop::new(libloading::Library::new("libibverbs.so.1")?);
                Ok(Library {
                    $($name: *library.get(stringify!($name).as_bytes())?,)*
                    _ibv_query_gid_ex: library.get(b"_ibv_query_gid_ex").ok().map(|f| *f),
                    ibv_is_fork_initialized: library.get(b"ibv_is_fork_initialized").ok().map(|f| *f),
                })
            }
        }

        $(pub unsafe fn $name($($argument: $type),*) $(-> $result)? {
            (load().expect("libibverbs is loaded").$name)($($argument),*)
        })*
    };
}

type QueryGidEntry =
    unsafe extern "C" fn(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;

functions! {
    ibv_fork_init() -> c_int;
    ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(list: *mut *mut ibv_device);
    ibv_get_device_name(device: *mut ibv_device) -> *const c_char;
    ibv_open_device(device: *mut ibv_device) -> *mut ibv_context;
    ibv_close_device(context: *mut ibv_context) -> c_int;
    ibv_query_device(context: *mut ibv_context, into: *mut ibv_device_attr) -> c_int;
    // Unlike the header's macro of this name, the symbol fills no field after `flags`.
    ibv_query_port(context: *mut ibv_context, port: u8, into: *mut ibv_port_attr) -> c_int;
    ibv_query_gid(context: *mut ibv_context, port: u8, index: c_int, into: *mut ibv_gid) -> c_int;
    ibv_query_pkey(context: *mut ibv_context, port: u8, index: c_int, into: *mut u16) -> c_int;
    ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(domain: *mut ibv_pd) -> c_int;
    ibv_reg_mr(domain: *mut ibv_pd, start: *mut c_void, bytes: usize, access: c_int) -> *mut ibv_mr;
    ibv_dereg_mr(region: *mut ibv_mr) -> c_int;
    ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int;
    ibv_create_cq(context: *mut ibv_context, entries: c_int, user: *mut c_void,
        channel: *mut ibv_comp_channel, vector: c_int) -> *mut ibv_cq;
    ibv_destroy_cq(queue: *mut ibv_cq) -> c_int;
    ibv_get_cq_event(channel: *mut ibv_comp_channel, queue: *mut *mut ibv_cq, user: *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(queue: *mut ibv_cq, count: u32);
    ibv_create_srq(domain: *mut ibv_pd, attributes: *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_destroy_srq(queue: *mut ibv_srq) -> c_int;
    ibv_create_qp(domain: *mut ibv_pd, attributes: *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(pair: *mut ibv_qp, attributes: *mut ibv_qp_attr, mask: c_int) -> c_int;
    ibv_destroy_qp(pair: *mut ibv_qp) -> c_int;
    ibv_wc_status_str(status: u32) -> *const c_char;
}

/// Loads the library, once. The error is the loader's message.
pub fn load() -> Result<&'static Library, &'static str> {
    static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
    let loaded = LIBRARY.get_or_init(|| open().map_err(|cause| cause.to_string()));
    loaded.as_ref().map_err(String::as_str)
}

pub unsafe fn ibv_poll_cq(queue: *mut ibv_cq, most: c_int, into: *mut ibv_wc) -> c_int {
    ((*(*queue).context).ops.poll_cq)(queue, most, into)
}

pub unsafe fn ibv_req_notify_cq(queue: *mut ibv_cq, solicited_only: c_int) -> c_int {
    ((*(*queue).context).ops.req_notify_cq)(queue, solicited_only)
}

pub unsafe fn ibv_post_send(pair: *mut ibv_qp, first: *mut ibv_send_wr) -> c_int {
    ((*(*pair).context).ops.post_send)(pair, first, &mut std::ptr::null_mut())
}

pub unsafe fn ibv_post_srq_recv(queue: *mut ibv_srq, first: *mut ibv_recv_wr) -> c_int {
    ((*(*queue).context).ops.post_srq_recv)(queue, first, &mut std::ptr::null_mut())
}

pub unsafe fn ibv_post_recv(pair: *mut ibv_qp, first: *mut ibv_recv_wr) -> c_int {
    ((*(*pair).context).ops.post_recv)(pair, first, &mut std::ptr::null_mut())
}
