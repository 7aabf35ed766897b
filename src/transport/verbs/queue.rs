//! Safe handles of reliable queue pairs: making, connecting and posting.

use std::io;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::buffers::ReceivePool;
use super::completions::Completions;
use super::device::{Access, Remote, VerbsObject};
use super::error::{check, failed};
use super::sys;
use crate::transport::{Limits, Piece, Verb};

/// Asking for more would only spread the queue over more cache lines.
const WANTED_INLINE_BYTES: u32 = 256;
/// The requests in flight on a queue pair for reads and writes, and on one for messages.
pub(super) const DIRECT_DEPTH: u32 = 128;
pub(super) const MESSAGE_DEPTH: u32 = 32;
const WANTED_PIECES: u32 = 16;
/// How often a packet is sent again. Verbs allow 7, but to Soft-RoCE that means for ever.
const RETRIES: u8 = 6;
/// A message that finds no receive is sent again for ever, since a slow or stopped rank has not
/// failed. Once its queue pair is gone, `RETRIES` applies.
const RETRY_FOR_EVER: u8 = 7;
/// The code for 0.64 ms between those tries.
const NOT_READY_PAUSE: u8 = 12;

/// What the other end must know of a queue pair.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Address {
    gid: [u8; 16],
    queue_pair: u32,
    first_packet: u32,
    longest_message: u32,
    lid: u16,
    mtu: u8,
    /// The reads that it serves at a time.
    reads: u8,
}

/// What a queue pair is for.
pub(super) enum Role {
    /// It posts reads and writes.
    Origin,
    /// It serves them.
    Target,
    Messages(Arc<ReceivePool>),
}

/// One end of a reliable connection. Its requests are numbered from 1, and complete in order.
pub(super) struct QueuePair {
    /// First, so that it is dropped before what it was made from.
    pair: VerbsObject<sys::ibv_qp>,
    role: Role,
    completions: Arc<Completions>,
    pub(super) address: Address,
    /// As granted. `work_bytes` is final once it is connected.
    pub(super) limits: Limits,
    pub(super) depth: u64,
    /// The requests that are not posted yet, and their scatter entries.
    chain: Vec<sys::ibv_send_wr>,
    entries: Vec<sys::ibv_sge>,
    /// The number of the last request, posted or not.
    pub(super) issued: u64,
    /// The number of the last one that is known to be complete.
    pub(super) completed: u64,
}

// SAFETY: the pointers in `chain` are set and followed only during `post`.
unsafe impl Send for QueuePair {}

pub(super) fn entry(piece: &Piece) -> sys::ibv_sge {
    sys::ibv_sge {
        addr: piece.memory.as_ptr().expose_provenance() as u64,
        length: piece.memory.len() as u32,
        lkey: piece.key as u32,
    }
}

impl QueuePair {
    pub(super) fn new(completions: &Arc<Completions>, role: Role) -> io::Result<Self> {
        let domain = &completions.domain;
        let (port, most) = (&domain.port, &domain.port.device.attributes);
        let limited = |wanted: u32, most: i32| wanted.min(most as u32).max(1);
        let (sends, pieces, mut inline_bytes, access) = match role {
            Role::Origin => (
                DIRECT_DEPTH,
                WANTED_PIECES,
                WANTED_INLINE_BYTES,
                Access::Local,
            ),
            Role::Target => (1, 1, 0, Access::Remote),
            Role::Messages(_) => (MESSAGE_DEPTH, 1, WANTED_INLINE_BYTES, Access::Local),
        };
        let (shared, receives) = match &role {
            Role::Messages(pool) => (pool.shared_queue(), pool.slots as u32),
            _ => (None, 1),
        };
        let first_packet = crate::boot::random::<u32>()? >> 8;

        let mut wanted = sys::ibv_qp_init_attr::zeroed();
        (wanted.send_cq, wanted.recv_cq) = (completions.as_ptr(), completions.as_ptr());
        (wanted.srq, wanted.qp_type) = (shared.unwrap_or(null_mut()), sys::IBV_QPT_RC);
        // Some devices tell their inline limit only by refusing more. Others grant less than asked.
        let pair = loop {
            wanted.cap = sys::ibv_qp_cap {
                max_send_wr: limited(sends, most.max_qp_wr),
                max_recv_wr: shared.map_or(receives, |_| 0),
                max_send_sge: limited(pieces, most.max_sge),
                max_recv_sge: shared.is_none().into(),
                max_inline_data: inline_bytes,
            };
            // SAFETY: the pair is dropped before the completion queue, the domain and the role.
            let pair = unsafe {
                let pair = sys::ibv_create_qp(domain.handle.as_ptr(), &mut wanted);
                VerbsObject::new(pair, sys::ibv_destroy_qp)
            };
            if pair.is_ok() || inline_bytes == 0 {
                break pair.map_err(failed("making a queue pair (see FARSPAN_CONNECTIONS)"))?;
            }
            inline_bytes -= 32;
        };
        let granted = wanted.cap;
        let pieces = granted.max_send_sge.min(pieces);
        let queue = Self {
            address: Address {
                gid: port.gid.bytes,
                // SAFETY: the pair was made just now.
                queue_pair: unsafe { (*pair.as_ptr()).qp_num },
                first_packet,
                longest_message: port.attributes.max_msg_sz,
                lid: port.attributes.lid,
                mtu: port.attributes.active_mtu as u8,
                reads: limited(128, most.max_qp_rd_atom) as u8,
            },
            limits: Limits {
                inline_bytes: granted.max_inline_data as usize,
                write_pieces: pieces as usize,
                read_pieces: limited(pieces, most.max_sge_rd) as usize,
                work_bytes: 0,
            },
            depth: granted.max_send_wr.min(sends).into(),
            pair,
            role,
            completions: completions.clone(),
            chain: Vec::new(),
            entries: Vec::new(),
            issued: 0,
            completed: 0,
        };
        let mut next = sys::ibv_qp_attr::zeroed();
        (next.qp_access_flags, next.port_num) = (access as i32, port.number);
        next.pkey_index = port.partition_index;
        let changed = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS;
        queue.enter(sys::IBV_QPS_INIT, next, changed)?;
        if shared.is_none()
            && let Role::Messages(pool) = &queue.role
        {
            (0..pool.slots).try_for_each(|slot| queue.post_receive(slot))?;
        }
        Ok(queue)
    }

    /// How its completions name it.
    pub(super) fn number(&self) -> u32 {
        self.address.queue_pair
    }

    /// Of a pair for messages.
    pub(super) fn receives(&self) -> &Arc<ReceivePool> {
        match &self.role {
            Role::Messages(pool) => pool,
            _ => unreachable!("only messages are received"),
        }
    }

    fn enter(&self, state: u32, mut next: sys::ibv_qp_attr, changed: i32) -> io::Result<()> {
        next.qp_state = state;
        let pair = self.pair.as_ptr();
        // SAFETY: the pair is live, and the attributes hold no pointers.
        let status = unsafe { sys::ibv_modify_qp(pair, &mut next, changed | sys::IBV_QP_STATE) };
        check("connecting a queue pair", status)
    }

    /// A packet that is not answered is given up after about `patience`, or 7 seconds if sooner.
    pub(super) fn connect(&mut self, other: &Address, patience: Duration) -> io::Result<()> {
        let (port, own) = (&self.completions.domain.port, &self.address);
        let mut next = sys::ibv_qp_attr::zeroed();
        next.path_mtu = own.mtu.min(other.mtu).into();
        (next.dest_qp_num, next.rq_psn) = (other.queue_pair, other.first_packet);
        (next.max_dest_rd_atomic, next.min_rnr_timer) = (own.reads, NOT_READY_PAUSE);
        let path = &mut next.ah_attr;
        (path.port_num, path.dlid, path.sl) = (port.number, other.lid, port.service_level);
        path.is_global = port.needs_global_header(&other.gid).into();
        (path.grh.dgid.raw, path.grh.sgid_index) = (other.gid, port.gid.index);
        (path.grh.hop_limit, path.grh.traffic_class) = (u8::MAX, port.traffic_class);
        let changed = sys::IBV_QP_AV
            | sys::IBV_QP_PATH_MTU
            | sys::IBV_QP_DEST_QPN
            | sys::IBV_QP_RQ_PSN
            | sys::IBV_QP_MAX_DEST_RD_ATOMIC
            | sys::IBV_QP_MIN_RNR_TIMER;
        self.enter(sys::IBV_QPS_RTR, next, changed)?;

        let mut next = sys::ibv_qp_attr::zeroed();
        // A try takes 4096 ns times a power of two. Past a second, a lost packet costs too much.
        let ticks = patience.as_nanos() / u128::from(RETRIES + 1) / 4096;
        next.timeout = ticks.max(2).ilog2().min(18) as u8;
        (next.retry_cnt, next.rnr_retry) = (RETRIES, RETRY_FOR_EVER);
        next.sq_psn = own.first_packet;
        let own_reads = port.device.attributes.max_qp_init_rd_atom;
        next.max_rd_atomic = own_reads.min(other.reads.into()) as u8;
        let changed = sys::IBV_QP_TIMEOUT
            | sys::IBV_QP_RETRY_CNT
            | sys::IBV_QP_RNR_RETRY
            | sys::IBV_QP_SQ_PSN
            | sys::IBV_QP_MAX_QP_RD_ATOMIC;
        self.enter(sys::IBV_QPS_RTS, next, changed)?;
        self.limits.work_bytes = own.longest_message.min(other.longest_message) as usize;
        Ok(())
    }

    pub(super) fn in_flight(&self) -> u64 {
        self.issued - self.completed
    }

    pub(super) fn is_full(&self) -> bool {
        self.in_flight() >= self.depth
    }

    /// How many requests are not posted yet.
    pub(super) fn chained(&self) -> usize {
        self.chain.len()
    }

    /// Adds a request to the chain, for the last `entries` scatter entries.
    fn push(&mut self, opcode: u32, entries: usize, inline: bool) -> &mut sys::ibv_send_wr {
        // The irdma provider of rdma-core 37 to 43 copies only an inline request's first entry.
        assert!(!self.is_full() && (!inline || entries <= 1));
        self.issued += 1;
        let request = self.chain.push_mut(Zeroable::zeroed());
        (request.wr_id, request.opcode, request.num_sge) = (self.issued, opcode, entries as i32);
        request.send_flags = if inline { sys::IBV_SEND_INLINE } else { 0 };
        request
    }

    pub(super) fn push_rdma(&mut self, verb: Verb, local: &[Piece], remote: Remote) {
        self.entries.extend(local.iter().map(entry));
        let opcode = match verb {
            Verb::Read => sys::IBV_WR_RDMA_READ,
            Verb::Write | Verb::InlineWrite => sys::IBV_WR_RDMA_WRITE,
        };
        let request = self.push(opcode, local.len(), verb == Verb::InlineWrite);
        (request.remote_addr, request.rkey) = (remote.address, remote.key);
    }

    /// Adds a message, and a number that goes with it. An empty one has no entry, since to some
    /// adapters a length of 0 means 2 GiB.
    pub(super) fn push_message(&mut self, bytes: Option<Piece>, immediate: u32) {
        self.entries.extend(bytes.iter().map(entry));
        let inline = bytes.is_some_and(|it| it.memory.len() <= self.limits.inline_bytes);
        self.push(sys::IBV_WR_SEND_WITH_IMM, bytes.iter().len(), inline)
            .imm_data = immediate.to_be();
    }

    /// Posts the chain. If `signalled`, its last request reports its completion.
    pub(super) fn post(&mut self, signalled: bool) -> io::Result<()> {
        let Some(last) = self.chain.last_mut() else {
            return Ok(());
        };
        if signalled {
            last.send_flags |= sys::IBV_SEND_SIGNALED;
        }
        let (mut next, mut entries) = (null_mut(), self.entries.as_mut_ptr_range().end);
        for request in self.chain.iter_mut().rev() {
            entries = entries.wrapping_sub(request.num_sge as usize);
            (request.next, request.sg_list) = (next, entries);
            next = request;
        }
        // SAFETY: the chain was linked just now. Each entry is a `Piece`, which is valid until its
        // work is complete or the pair is dropped.
        let status = unsafe { sys::ibv_post_send(self.pair.as_ptr(), next) };
        self.chain.clear();
        self.entries.clear();
        check("posting a request", status)
    }

    /// Offers a slot of its own pool, which has no shared queue, for a message.
    pub(super) fn post_receive(&self, slot: usize) -> io::Result<()> {
        // SAFETY: the request is for a slot of the pool, which the role keeps until the pair is gone.
        let post = |request| unsafe { sys::ibv_post_recv(self.pair.as_ptr(), request) };
        self.receives().offer(slot, post)
    }
}
