//! The registered memory that messages are sent from and received into.

use std::io;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytemuck::Zeroable;

use super::completions::RECEIVE;
use super::device::{Access, Domain, Pinned, VerbsObject};
use super::error::{check, failed};
use super::queue::entry;
use super::sys;
use crate::memory::Span;
use crate::transport::Piece;

/// The longest message.
pub(super) const SLOT_BYTES: usize = 4096;
/// What each connection can send from while other connections have all slots.
pub(super) const RESERVE_BYTES: usize = 256;

/// Slots for incoming messages: those of a shared receive queue, or else of one queue pair.
pub(super) struct ReceivePool {
    /// First, so that it is dropped before the memory and its domain.
    shared: Option<VerbsObject<sys::ibv_srq>>,
    memory: Pinned,
    pub(super) slots: usize,
    /// The slots in which a message is waiting to be read.
    held: AtomicUsize,
}

fn create_shared_queue(domain: &Domain, slots: usize) -> io::Result<VerbsObject<sys::ibv_srq>> {
    let mut wanted = sys::ibv_srq_init_attr::zeroed();
    (wanted.attr.max_wr, wanted.attr.max_sge) = (slots as u32, 1);
    // SAFETY: both callers drop the queue while they still hold the domain.
    unsafe {
        let queue = sys::ibv_create_srq(domain.handle.as_ptr(), &mut wanted);
        VerbsObject::new(queue, sys::ibv_destroy_srq)
    }
}

impl ReceivePool {
    /// The most slots of a shared queue, if there can be one. The attributes are the kernel's, and
    /// the library's provider may be older, so it is tried.
    pub(super) fn most_shared(domain: &Domain) -> Option<usize> {
        let most = domain.port.device.attributes.max_srq_wr;
        (most > 1 && create_shared_queue(domain, 2).is_ok()).then_some(most as usize)
    }

    pub(super) fn new(
        domain: &Arc<Domain>,
        slots: usize,
        is_shared: bool,
    ) -> io::Result<Arc<Self>> {
        let shared = is_shared.then(|| create_shared_queue(domain, slots));
        let pool = Self {
            shared: (shared.transpose()).map_err(failed("making a shared receive queue"))?,
            memory: domain.allocate(slots * SLOT_BYTES, Access::Local)?,
            slots,
            held: AtomicUsize::new(0),
        };
        (0..slots).try_for_each(|slot| pool.post_shared(slot))?;
        Ok(Arc::new(pool))
    }

    pub(super) fn shared_queue(&self) -> Option<*mut sys::ibv_srq> {
        self.shared.as_ref().map(VerbsObject::as_ptr)
    }

    /// Has `post` post a receive into `slot`.
    pub(super) fn offer(
        &self,
        slot: usize,
        post: impl FnOnce(*mut sys::ibv_recv_wr) -> i32,
    ) -> io::Result<()> {
        let mut entry = entry(&self.memory.piece(slot * SLOT_BYTES, SLOT_BYTES));
        let mut request = sys::ibv_recv_wr {
            wr_id: RECEIVE | slot as u64,
            next: null_mut(),
            sg_list: &mut entry,
            num_sge: 1,
        };
        check("posting a receive", post(&mut request))
    }

    /// Offers `slot` to the shared queue, if there is one.
    pub(super) fn post_shared(&self, slot: usize) -> io::Result<()> {
        self.shared_queue().map_or(Ok(()), |queue| {
            // SAFETY: the request is for a slot of `memory`, which outlives the queue.
            self.offer(slot, |it| unsafe { sys::ibv_post_srq_recv(queue, it) })
        })
    }

    pub(super) fn message(&self, slot: usize, bytes: usize) -> Span<'_> {
        self.memory.piece(slot * SLOT_BYTES, bytes).memory
    }

    /// Whether one more message may wait in its slot, until `release`. Half of the slots never
    /// wait, so connections that are not read cannot hold up the others.
    pub(super) fn hold(&self) -> bool {
        let add = |held| (held < self.slots / 2).then_some(held + 1);
        self.held.fetch_update(Relaxed, Relaxed, add).is_ok()
    }

    pub(super) fn release(&self) {
        self.held.fetch_sub(1, Relaxed);
    }
}

/// The memory for outgoing messages that no connection has taken.
pub(super) struct SendPool {
    pub(super) slots: Vec<Piece>,
    pub(super) reserves: Vec<Piece>,
    all_slots: usize,
    _memory: Pinned,
}

impl SendPool {
    pub(super) fn new(domain: &Arc<Domain>, slots: usize, connections: usize) -> io::Result<Self> {
        let first_reserve = slots * SLOT_BYTES;
        let memory = domain.allocate(first_reserve + connections * RESERVE_BYTES, Access::Local)?;
        let slot = |at| memory.piece(at * SLOT_BYTES, SLOT_BYTES);
        let reserve = |at| memory.piece(first_reserve + at * RESERVE_BYTES, RESERVE_BYTES);
        Ok(Self {
            slots: (0..slots).map(slot).collect(),
            reserves: (0..connections).map(reserve).collect(),
            all_slots: slots,
            _memory: memory,
        })
    }

    pub(super) fn is_scarce(&self) -> bool {
        2 * self.slots.len() < self.all_slots
    }
}
