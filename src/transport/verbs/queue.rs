//! Safe handles of completion queues and reliable queue pairs: connecting, posting and polling.

use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rustix::rand::{GetRandomFlags, getrandom};

use super::device::{Access, Domain, Pinned, Remote, VerbsObject};
use super::error::{check, failed};
use super::sys;
use crate::memory::Span;
use crate::transport::{Limits, Piece, Registration, Verb};

/// Asking for more would only spread the queue over more cache lines.
const WANTED_INLINE_BYTES: u32 = 256;
/// Marks the id of a receive.
const RECEIVE: u64 = 1 << 63;
/// How often a packet is sent again. Verbs allow 7, but to Soft-RoCE that means for ever.
const RETRIES: u8 = 6;

/// A completion queue, and the channel that announces its entries.
pub(super) struct Completions {
    queue: VerbsObject<sys::ibv_cq>,
    channel: VerbsObject<sys::ibv_comp_channel>,
    domain: Arc<Domain>,
}

impl Completions {
    pub(super) fn new(domain: &Arc<Domain>, entries: u32) -> io::Result<Arc<Self>> {
        crate::boot::prepare_descriptors();
        let context = domain.port.device.context.as_ptr();
        // SAFETY: `domain` keeps the context open, and the queue is dropped before its channel.
        let completions = unsafe {
            let channel = sys::ibv_create_comp_channel(context);
            let channel = VerbsObject::new(channel, sys::ibv_destroy_comp_channel)
                .map_err(failed("making a completion channel"))?;
            let queue =
                sys::ibv_create_cq(context, entries as i32, null_mut(), channel.as_ptr(), 0);
            Self {
                queue: VerbsObject::new(queue, sys::ibv_destroy_cq)
                    .map_err(failed("making a completion queue"))?,
                channel,
                domain: domain.clone(),
            }
        };
        rustix::io::ioctl_fionbio(completions.descriptor(), true)?;
        Ok(Arc::new(completions))
    }

    /// What becomes readable at the first completion after `arm`.
    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel lives.
        unsafe { BorrowedFd::borrow_raw((*self.channel.as_ptr()).fd) }
    }

    /// Clears the last event, and asks for one at the next completion. Earlier completions cause
    /// none, so poll once more before sleeping.
    pub(super) fn arm(&self) -> io::Result<()> {
        let mut queue = null_mut();
        // SAFETY: the channel and its only queue are live.
        let status = unsafe {
            if sys::ibv_get_cq_event(self.channel.as_ptr(), &mut queue, &mut null_mut()) == 0 {
                sys::ibv_ack_cq_events(queue, 1);
            }
            sys::ibv_req_notify_cq(self.queue.as_ptr(), 0)
        };
        check("arming a completion queue", status)
    }
}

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

/// What to ask of the device for a queue pair.
#[derive(Clone, Copy)]
pub(super) struct Capacity {
    pub(super) sends: u32,
    pub(super) receives: u32,
    /// The scatter entries of a request.
    pub(super) pieces: u32,
    /// Registered memory that lives as long as the queue pair.
    pub(super) buffer_bytes: usize,
}

impl Capacity {
    pub(super) const LEAST: Self = Self {
        sends: 1,
        receives: 0,
        pieces: 1,
        buffer_bytes: 0,
    };
}

/// The device's resources for one end of a connection.
pub(super) struct Resources {
    pair: VerbsObject<sys::ibv_qp>,
    buffer: Option<Pinned>,
    pub(super) completions: Arc<Completions>,
}

/// A message that has arrived.
pub(super) struct Arrival {
    /// Where it lies in the buffer.
    pub(super) bytes: Range<usize>,
    pub(super) immediate: u32,
}

/// One end of a reliable connection. Its requests are numbered from 1, and complete in order.
pub(super) struct QueuePair {
    pub(super) resources: Arc<Resources>,
    pub(super) address: Address,
    /// As granted. `work_bytes` is final once it is connected.
    pub(super) limits: Limits,
    depth: u64,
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

fn entry(memory: Span, key: u64) -> sys::ibv_sge {
    sys::ibv_sge {
        addr: memory.as_ptr().expose_provenance() as u64,
        length: memory.len() as u32,
        lkey: key as u32,
    }
}

impl QueuePair {
    /// One with a completion queue of its own, that the other end cannot read or write through.
    pub(super) fn new(domain: &Arc<Domain>, capacity: Capacity) -> io::Result<Self> {
        let completions = Completions::new(domain, capacity.sends + capacity.receives)?;
        Self::create(completions, capacity, Access::Local)
    }

    pub(super) fn create(
        completions: Arc<Completions>,
        capacity: Capacity,
        access: Access,
    ) -> io::Result<Self> {
        let domain = completions.domain.clone();
        let (port, most) = (&domain.port, &domain.port.device.attributes);
        let limited = |wanted: u32, most: i32| wanted.min(most as u32).max(1);
        let allocate = || domain.allocate(capacity.buffer_bytes, Access::Local);
        let buffer = (capacity.buffer_bytes > 0).then(allocate).transpose()?;
        let mut first_packet = [0; 4];
        getrandom(&mut first_packet, GetRandomFlags::empty())?;

        let mut wanted = sys::ibv_qp_init_attr::zeroed();
        (wanted.send_cq, wanted.recv_cq) = (completions.queue.as_ptr(), completions.queue.as_ptr());
        wanted.qp_type = sys::IBV_QPT_RC;
        // Some devices tell their inline limit only by refusing more. Others grant less than asked.
        let mut inline_bytes = WANTED_INLINE_BYTES;
        let pair = loop {
            wanted.cap = sys::ibv_qp_cap {
                max_send_wr: limited(capacity.sends, most.max_qp_wr),
                max_recv_wr: capacity.receives.max(1),
                max_send_sge: limited(capacity.pieces, most.max_sge),
                max_recv_sge: 1,
                max_inline_data: inline_bytes,
            };
            // SAFETY: `Resources` drops the pair before the completion queue and its domain.
            let pair = unsafe {
                let pair = sys::ibv_create_qp(domain.handle.as_ptr(), &mut wanted);
                VerbsObject::new(pair, sys::ibv_destroy_qp)
            };
            if pair.is_ok() || inline_bytes == 0 {
                break pair.map_err(failed("making a queue pair"))?;
            }
            inline_bytes -= 32;
        };
        let granted = wanted.cap;
        let pieces = granted.max_send_sge.min(capacity.pieces);
        let queue = Self {
            address: Address {
                gid: port.gid.bytes,
                // SAFETY: the pair was made just now.
                queue_pair: unsafe { (*pair.as_ptr()).qp_num },
                first_packet: u32::from_ne_bytes(first_packet) >> 8,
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
            depth: granted.max_send_wr.min(capacity.sends).into(),
            resources: Arc::new(Resources {
                pair,
                buffer,
                completions,
            }),
            chain: Vec::new(),
            entries: Vec::new(),
            issued: 0,
            completed: 0,
        };
        let mut next = sys::ibv_qp_attr::zeroed();
        (next.qp_access_flags, next.port_num) = (access as i32, port.number);
        let changed = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS;
        queue.enter(sys::IBV_QPS_INIT, next, changed)?;
        Ok(queue)
    }

    fn enter(&self, state: u32, mut next: sys::ibv_qp_attr, changed: i32) -> io::Result<()> {
        next.qp_state = state;
        let pair = self.resources.pair.as_ptr();
        // SAFETY: the pair is live, and the attributes hold no pointers.
        let status = unsafe { sys::ibv_modify_qp(pair, &mut next, changed | sys::IBV_QP_STATE) };
        check("connecting a queue pair", status)
    }

    /// A packet that is not answered is given up after about `patience`, or 7 seconds if sooner.
    pub(super) fn connect(&mut self, other: &Address, patience: Duration) -> io::Result<()> {
        let (port, own) = (&self.resources.completions.domain.port, &self.address);
        let mut next = sys::ibv_qp_attr::zeroed();
        next.path_mtu = own.mtu.min(other.mtu).into();
        (next.dest_qp_num, next.rq_psn) = (other.queue_pair, other.first_packet);
        (next.max_dest_rd_atomic, next.min_rnr_timer) = (own.reads, 12);
        let path = &mut next.ah_attr;
        (path.port_num, path.dlid) = (port.number, other.lid);
        path.is_global = port.needs_global_header(&other.gid).into();
        (path.grh.dgid.raw, path.grh.sgid_index) = (other.gid, port.gid.index);
        path.grh.hop_limit = u8::MAX;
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
        (next.retry_cnt, next.rnr_retry, next.sq_psn) = (RETRIES, RETRIES, own.first_packet);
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

    pub(super) fn buffer(&self, bytes: Range<usize>) -> Span<'_> {
        self.pinned().span().slice(bytes)
    }

    fn pinned(&self) -> &Pinned {
        self.resources.buffer.as_ref().expect("it has a buffer")
    }

    fn buffer_entry(&self, bytes: Range<usize>) -> sys::ibv_sge {
        entry(self.buffer(bytes), self.pinned().region.key())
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
        let entries = local.iter().map(|piece| entry(piece.memory, piece.key));
        self.entries.extend(entries);
        let opcode = match verb {
            Verb::Read => sys::IBV_WR_RDMA_READ,
            Verb::Write | Verb::InlineWrite => sys::IBV_WR_RDMA_WRITE,
        };
        let request = self.push(opcode, local.len(), verb == Verb::InlineWrite);
        (request.remote_addr, request.rkey) = (remote.address, remote.key as u32);
    }

    /// Adds a read of one byte into the buffer.
    pub(super) fn push_probe(&mut self, remote: Remote) {
        self.entries.push(self.buffer_entry(0..1));
        let request = self.push(sys::IBV_WR_RDMA_READ, 1, false);
        (request.remote_addr, request.rkey) = (remote.address, remote.key as u32);
    }

    /// Adds a message of these `bytes` of the buffer, and a number that goes with it.
    pub(super) fn push_message(&mut self, bytes: Range<usize>, immediate: u32) {
        let len = bytes.len();
        // To some adapters an entry of length 0 means 2 GiB.
        if len > 0 {
            self.entries.push(self.buffer_entry(bytes));
        }
        let inline = (1..=self.limits.inline_bytes).contains(&len);
        self.push(sys::IBV_WR_SEND_WITH_IMM, len.min(1), inline)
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
        // SAFETY: the chain was linked just now. Each entry lies in the buffer, which outlives the
        // pair, or in a `Piece`, which is valid until its work is complete or the pair is dropped.
        let status = unsafe { sys::ibv_post_send(self.resources.pair.as_ptr(), next) };
        self.chain.clear();
        self.entries.clear();
        // A queue that has failed may refuse requests, and its completions say why.
        check("posting a request", status).or_else(|error| self.poll(drop).and(Err(error)))
    }

    /// Offers these `bytes` of the buffer for the next message that has no place yet.
    pub(super) fn post_receive(&self, bytes: Range<usize>) -> io::Result<()> {
        let (wr_id, mut entry) = (RECEIVE | bytes.start as u64, self.buffer_entry(bytes));
        let mut request = sys::ibv_recv_wr {
            wr_id,
            next: null_mut(),
            sg_list: &mut entry,
            num_sge: 1,
        };
        // SAFETY: the entry lies in the buffer, which outlives the pair.
        let status = unsafe { sys::ibv_post_recv(self.resources.pair.as_ptr(), &mut request) };
        check("posting a receive", status)
    }

    /// Takes all completions that are there.
    pub(super) fn poll(&mut self, mut arrive: impl FnMut(Arrival)) -> io::Result<()> {
        const BATCH: usize = 16;
        let mut batch = [const { MaybeUninit::<sys::ibv_wc>::uninit() }; BATCH];
        let queue = self.resources.completions.queue.as_ptr();
        loop {
            // SAFETY: the queue is live, and `batch` has room for that many completions.
            let count = unsafe { sys::ibv_poll_cq(queue, BATCH as i32, batch.as_mut_ptr().cast()) };
            let count = usize::try_from(count)
                .map_err(|_| io::Error::other("polling a completion queue failed"))?;
            for completion in batch[..count].iter().map(MaybeUninit::as_ptr) {
                // SAFETY: the provider sets the id and the status of every completion.
                let (id, status) = unsafe { ((*completion).wr_id, (*completion).status) };
                if status != sys::IBV_WC_SUCCESS {
                    return Err(self.failure(status));
                } else if id & RECEIVE == 0 {
                    self.completed = id;
                    continue;
                }
                // SAFETY: it sets these for a good receive, and every message has an immediate.
                let (len, immediate) = unsafe { ((*completion).byte_len, (*completion).imm_data) };
                let start = (id & !RECEIVE) as usize;
                arrive(Arrival {
                    bytes: start..start + len as usize,
                    immediate: u32::from_be(immediate),
                });
            }
            if count < BATCH {
                return Ok(());
            }
        }
    }

    #[cold]
    fn failure(&self, status: u32) -> io::Error {
        // SAFETY: the library returns a static C string for any status.
        let meaning = unsafe { CStr::from_ptr(sys::ibv_wc_status_str(status)) };
        let port = &self.resources.completions.domain.port;
        io::Error::other(format!(
            "a request on {port} completed with status {status}, {meaning:?}"
        ))
    }
}
