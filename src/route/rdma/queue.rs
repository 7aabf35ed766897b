//! Reliable queue pairs: connecting them, posting chains of requests, and taking completions.

use std::ffi::CStr;
use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use super::sys as ffi;
use bytemuck::{Pod, Zeroable};
use rustix::rand::{GetRandomFlags, getrandom};

use super::device::{Device, Piece};
use super::{check, made};

/// Larger requests would only spread the queue over more cache lines.
const MOST_INLINE_BYTES: u32 = 256;
/// Marks the number of a receive.
const RECEIVE: u64 = 1 << 63;
/// A packet is sent again this often. Verbs allow 7, but to Soft-RoCE that means for ever.
const RETRIES: u8 = 6;

/// A completion queue, and the channel that announces its entries.
pub(crate) struct Completions {
    queue: *mut ffi::ibv_cq,
    channel: NonNull<ffi::ibv_comp_channel>,
    device: Arc<Device>,
}

// SAFETY: verbs may be called from any thread.
unsafe impl Send for Completions {}
// SAFETY: as above.
unsafe impl Sync for Completions {}

impl Completions {
    pub(crate) fn new(device: &Arc<Device>, entries: usize) -> io::Result<Arc<Self>> {
        let context = device.port.context.as_ptr();
        // SAFETY: the context is open.
        let channel = unsafe { ffi::ibv_create_comp_channel(context) };
        let mut completions = Self {
            queue: null_mut(),
            channel: made("making a completion channel", channel)?,
            device: device.clone(),
        };
        // SAFETY: so is the channel.
        let queue = unsafe { ffi::ibv_create_cq(context, entries as i32, null_mut(), channel, 0) };
        completions.queue = made("making a completion queue", queue)?.as_ptr();
        rustix::fs::fcntl_setfl(completions.descriptor(), rustix::fs::OFlags::NONBLOCK)?;
        Ok(Arc::new(completions))
    }

    /// What becomes readable at the first completion after `arm`.
    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns it.
        unsafe { BorrowedFd::borrow_raw(self.channel.as_ref().fd) }
    }

    /// Asks for an event at the next completion, and returns whether the last one had come.
    /// Earlier completions cause none, so poll once more before sleeping.
    pub(crate) fn arm(&self) -> io::Result<bool> {
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: channel and queue are live, and an event is acknowledged at once.
        unsafe {
            let came = ffi::ibv_get_cq_event(self.channel.as_ptr(), &mut queue, &mut context) == 0;
            if came {
                ffi::ibv_ack_cq_events(queue, 1);
            }
            let status = ffi::ibv_req_notify_cq(self.queue, 0);
            check("arming a completion queue", status).map(|()| came)
        }
    }
}

impl Drop for Completions {
    fn drop(&mut self) {
        // SAFETY: queue pairs keep their completions alive.
        unsafe {
            if !self.queue.is_null() {
                ffi::ibv_destroy_cq(self.queue);
            }
            ffi::ibv_destroy_comp_channel(self.channel.as_ptr());
        }
    }
}

/// What the other end must know of a queue pair.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Address {
    gid: [u8; 16],
    queue: u32,
    first_packet: u32,
    longest_message: u32,
    lid: u16,
    mtu: u8,
    /// The reads that it serves at a time.
    reads: u8,
}

/// What a queue pair is to hold. The device may grant less.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Capacity {
    pub(crate) sends: usize,
    pub(crate) receives: usize,
    /// In one request.
    pub(crate) pieces: usize,
}

impl Capacity {
    /// A queue pair that only serves the other end's reads and writes, as no other one does.
    pub(super) const TARGET: Self = Self {
        sends: 0,
        receives: 0,
        pieces: 1,
    };
}

/// A place in another process.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Far {
    pub(super) address: u64,
    pub(super) key: u64,
}

impl Far {
    pub(super) fn offset(self, bytes: isize) -> Self {
        let address = self.address.wrapping_add_signed(bytes as i64);
        Self { address, ..self }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Verb {
    Write(Far),
    Read(Far),
    /// A message, and a number that goes with it.
    Send(u32),
}

/// A message that has arrived.
pub(crate) struct Arrival {
    /// As given to `expect`.
    pub(crate) tag: usize,
    pub(crate) len: usize,
    pub(crate) number: u32,
}

/// One end of a reliable connection. Its requests are numbered from 1, and complete in order.
pub(crate) struct Queue {
    pair: NonNull<ffi::ibv_qp>,
    pub(crate) completions: Arc<Completions>,
    pub(crate) address: Address,
    /// The most requests in flight.
    pub(super) depth: usize,
    /// A write or message up to this long can be copied into its request.
    pub(crate) inline_bytes: usize,
    pub(super) longest_message: usize,
    write_pieces: usize,
    read_pieces: usize,
    /// The requests that are not posted yet, their pieces, and the length of the last.
    chain: Vec<ffi::ibv_send_wr>,
    pieces: Vec<ffi::ibv_sge>,
    last_bytes: usize,
    /// The number of the last request, posted or not.
    pub(crate) issued: u64,
    /// The last one known to be complete.
    pub(crate) completed: u64,
}

// SAFETY: verbs may be called from any thread.
unsafe impl Send for Queue {}

impl From<Piece> for ffi::ibv_sge {
    fn from(piece: Piece) -> Self {
        Self {
            addr: piece.start.expose_provenance() as u64,
            length: piece.len as u32,
            lkey: piece.key,
        }
    }
}

impl Queue {
    pub(crate) fn new(completions: &Arc<Completions>, capacity: Capacity) -> io::Result<Self> {
        let (device, port) = (&completions.device, &completions.device.port);
        let limited = |wanted: usize, most: i32| wanted.min(most as usize).max(1);
        let depth = limited(capacity.sends, port.device.max_qp_wr);
        let write_pieces = limited(capacity.pieces, port.device.max_sge);
        let mut first_packet = [0; 4];
        getrandom(&mut first_packet, GetRandomFlags::empty())?;

        // SAFETY: zeros are the defaults.
        let mut wanted: ffi::ibv_qp_init_attr = unsafe { zeroed() };
        (wanted.send_cq, wanted.recv_cq) = (completions.queue, completions.queue);
        wanted.qp_type = ffi::IBV_QPT_RC;
        // A device tells its inline limit only by refusing more.
        let mut inline_bytes = MOST_INLINE_BYTES;
        let pair = loop {
            wanted.cap = ffi::ibv_qp_cap {
                max_send_wr: depth as u32,
                max_recv_wr: capacity.receives.max(1) as u32,
                max_send_sge: write_pieces as u32,
                max_recv_sge: 1,
                max_inline_data: inline_bytes,
            };
            // SAFETY: the domain and the completion queue are live.
            let pair = unsafe { ffi::ibv_create_qp(device.domain.as_ptr(), &mut wanted) };
            if !pair.is_null() || inline_bytes == 0 {
                break made("making a queue pair", pair)?;
            }
            inline_bytes = inline_bytes.saturating_sub(32);
        };
        let queue = Self {
            pair,
            completions: completions.clone(),
            address: Address {
                gid: port.gid.bytes,
                // SAFETY: made just now.
                queue: unsafe { pair.as_ref() }.qp_num,
                first_packet: u32::from_ne_bytes(first_packet) >> 8,
                longest_message: port.attributes.max_msg_sz,
                lid: port.attributes.lid,
                mtu: port.attributes.active_mtu as u8,
                reads: limited(128, port.device.max_qp_rd_atom) as u8,
            },
            depth,
            inline_bytes: inline_bytes as usize,
            longest_message: 0,
            write_pieces,
            read_pieces: limited(write_pieces, port.device.max_sge_rd),
            chain: Vec::new(),
            pieces: Vec::new(),
            last_bytes: 0,
            issued: 0,
            completed: 0,
        };
        let changed = ffi::IBV_QP_PKEY_INDEX | ffi::IBV_QP_PORT | ffi::IBV_QP_ACCESS_FLAGS;
        queue.enter(ffi::IBV_QPS_INIT, changed, |attributes| {
            let access = ffi::IBV_ACCESS_REMOTE_READ | ffi::IBV_ACCESS_REMOTE_WRITE;
            if capacity == Capacity::TARGET {
                attributes.qp_access_flags = access;
            }
            attributes.port_num = port.number;
        })?;
        Ok(queue)
    }

    fn enter(
        &self,
        state: u32,
        changed: i32,
        fill: impl FnOnce(&mut ffi::ibv_qp_attr),
    ) -> io::Result<()> {
        // SAFETY: the attributes are plain numbers, and the queue pair is live.
        let status = unsafe {
            let mut attributes: ffi::ibv_qp_attr = zeroed();
            attributes.qp_state = state;
            fill(&mut attributes);
            let changed = changed | ffi::IBV_QP_STATE;
            ffi::ibv_modify_qp(self.pair.as_ptr(), &mut attributes, changed)
        };
        check("connecting a queue pair", status)
    }

    pub(crate) fn connect(&mut self, other: &Address) -> io::Result<()> {
        let device = &self.completions.device;
        let (port, own) = (&device.port, &self.address);
        let changed = ffi::IBV_QP_AV
            | ffi::IBV_QP_PATH_MTU
            | ffi::IBV_QP_DEST_QPN
            | ffi::IBV_QP_RQ_PSN
            | ffi::IBV_QP_MAX_DEST_RD_ATOMIC
            | ffi::IBV_QP_MIN_RNR_TIMER;
        self.enter(ffi::IBV_QPS_RTR, changed, |attributes| {
            attributes.path_mtu = own.mtu.min(other.mtu).into();
            (attributes.dest_qp_num, attributes.rq_psn) = (other.queue, other.first_packet);
            attributes.max_dest_rd_atomic = own.reads;
            attributes.min_rnr_timer = 12;
            let path = &mut attributes.ah_attr;
            (path.port_num, path.dlid) = (port.number, other.lid);
            path.is_global = port.needs_global_header(&other.gid).into();
            (path.grh.dgid.raw, path.grh.sgid_index) = (other.gid, port.gid.index);
            path.grh.hop_limit = u8::MAX;
        })?;
        let changed = ffi::IBV_QP_TIMEOUT
            | ffi::IBV_QP_RETRY_CNT
            | ffi::IBV_QP_RNR_RETRY
            | ffi::IBV_QP_SQ_PSN
            | ffi::IBV_QP_MAX_QP_RD_ATOMIC;
        self.enter(ffi::IBV_QPS_RTS, changed, |attributes| {
            // A try takes 4096 ns times a power of two. Past a second, a lost packet costs too much.
            let ticks = device.patience.as_nanos() / u128::from(RETRIES + 1) / 4096;
            attributes.timeout = ticks.max(2).ilog2().min(18) as u8;
            (attributes.retry_cnt, attributes.rnr_retry) = (RETRIES, RETRIES);
            attributes.sq_psn = own.first_packet;
            let reads = port.device.max_qp_init_rd_atom.min(other.reads.into());
            attributes.max_rd_atomic = reads as u8;
        })?;
        self.longest_message = own.longest_message.min(other.longest_message) as usize;
        Ok(())
    }

    pub(crate) fn in_flight(&self) -> usize {
        (self.issued - self.completed) as usize
    }

    /// How many requests are not posted yet.
    pub(super) fn chained(&self) -> usize {
        self.chain.len()
    }

    /// Adds a request to the chain. Fewer than `depth` are in flight.
    pub(crate) fn push(&mut self, verb: Verb, piece: Piece, inline: bool) {
        // SAFETY: zeros are the defaults.
        let mut request: ffi::ibv_send_wr = unsafe { zeroed() };
        self.issued += 1;
        request.wr_id = self.issued;
        request.send_flags = if inline { ffi::IBV_SEND_INLINE } else { 0 };
        request.opcode = match verb {
            Verb::Write(_) => ffi::IBV_WR_RDMA_WRITE,
            Verb::Read(_) => ffi::IBV_WR_RDMA_READ,
            Verb::Send(_) => ffi::IBV_WR_SEND_WITH_IMM,
        };
        match verb {
            Verb::Write(far) | Verb::Read(far) => {
                (request.remote_addr, request.rkey) = (far.address, far.key as u32)
            }
            Verb::Send(number) => request.imm_data = number.to_be(),
        }
        // To some adapters a piece of length 0 means 2 GiB.
        request.num_sge = (piece.len > 0).into();
        self.pieces
            .extend((piece.len > 0).then(|| ffi::ibv_sge::from(piece)));
        self.last_bytes = piece.len;
        self.chain.push(request);
    }

    /// Adds `piece` to the chain's last request, a write or read that it continues on the far side,
    /// and returns whether that had room.
    pub(super) fn extend(&mut self, piece: Piece) -> bool {
        let (Some(request), Some(last)) = (self.chain.last_mut(), self.pieces.last_mut()) else {
            return false;
        };
        let is_read = request.opcode == ffi::IBV_WR_RDMA_READ;
        let most = if is_read {
            self.read_pieces
        } else {
            self.write_pieces
        };
        let next = ffi::ibv_sge::from(piece);
        if self.last_bytes + piece.len > self.longest_message {
            return false;
        } else if (last.addr + u64::from(last.length), last.lkey) == (next.addr, next.lkey) {
            last.length += next.length;
        } else if is_read && next.addr < last.addr + u64::from(last.length) {
            // Pieces that may overlap are filled in order only by separate requests.
            return false;
        } else if (request.num_sge as usize) < most {
            request.num_sge += 1;
            self.pieces.push(next);
        } else {
            return false;
        }
        self.last_bytes += piece.len;
        true
    }

    /// Posts the chain. If `signalled`, its last request reports its completion.
    ///
    /// # Safety
    /// Its pieces stay valid until their requests complete or the queue is dropped; those of an
    /// inline request, until this returns.
    pub(crate) unsafe fn post(&mut self, signalled: bool) -> io::Result<()> {
        let Some(last) = self.chain.last_mut() else {
            return Ok(());
        };
        if signalled {
            last.send_flags |= ffi::IBV_SEND_SIGNALED;
        }
        let (mut next, mut pieces) = (null_mut(), self.pieces.as_mut_ptr_range().end);
        for request in self.chain.iter_mut().rev() {
            pieces = pieces.wrapping_sub(request.num_sge as usize);
            (request.next, request.sg_list) = (next, pieces);
            next = request;
        }
        // SAFETY: the caller's promise, and the chain is linked.
        let status = unsafe { ffi::ibv_post_send(self.pair.as_ptr(), next) };
        self.chain.clear();
        self.pieces.clear();
        // A queue that has failed may refuse requests, and its completions say why.
        check("posting a request", status).or_else(|error| self.poll(drop).and(Err(error)))
    }

    /// Offers `piece` for the next message that has no place yet.
    ///
    /// # Safety
    /// It is valid, and left alone, until that message arrives or the queue is dropped.
    pub(crate) unsafe fn expect(&self, tag: usize, piece: Piece) -> io::Result<()> {
        let mut piece = piece.into();
        let mut request = ffi::ibv_recv_wr {
            wr_id: RECEIVE | tag as u64,
            next: null_mut(),
            sg_list: &mut piece,
            num_sge: 1,
        };
        // SAFETY: the caller's promise.
        let status = unsafe { ffi::ibv_post_recv(self.pair.as_ptr(), &mut request) };
        check("posting a receive", status)
    }

    /// Takes the completions that are there, and returns whether there were any.
    pub(crate) fn poll(&mut self, mut arrive: impl FnMut(Arrival)) -> io::Result<bool> {
        const BATCH: usize = 16;
        let mut entries = [const { MaybeUninit::<ffi::ibv_wc>::uninit() }; BATCH];
        let mut any = false;
        loop {
            let (queue, into) = (self.completions.queue, entries.as_mut_ptr().cast());
            // SAFETY: the queue is live, and there is room for the entries.
            let count = unsafe { ffi::ibv_poll_cq(queue, BATCH as i32, into) };
            let count = usize::try_from(count)
                .map_err(|_| io::Error::other("polling a completion queue failed"))?;
            for entry in entries[..count].iter().map(MaybeUninit::as_ptr) {
                // SAFETY: number and status are always set, and the rest for a good receive.
                unsafe {
                    if (*entry).status != ffi::IBV_WC_SUCCESS {
                        return Err(self.failure((*entry).status));
                    } else if (*entry).wr_id & RECEIVE == 0 {
                        self.completed = (*entry).wr_id;
                        continue;
                    }
                    arrive(Arrival {
                        tag: ((*entry).wr_id & !RECEIVE) as usize,
                        len: (*entry).byte_len as usize,
                        number: u32::from_be((*entry).imm_data),
                    });
                }
            }
            any |= count > 0;
            if count < BATCH {
                return Ok(any);
            }
        }
    }

    #[cold]
    fn failure(&self, status: u32) -> io::Error {
        // SAFETY: it returns a static string for any status.
        let meaning = unsafe { CStr::from_ptr(ffi::ibv_wc_status_str(status)) };
        io::Error::other(format!(
            "a request on {} completed with status {status}, \"{}\"",
            self.completions.device.port.name,
            meaning.to_string_lossy()
        ))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the queue pair is live. Afterwards the adapter touches none of its pieces.
        unsafe { ffi::ibv_destroy_qp(self.pair.as_ptr()) };
    }
}
