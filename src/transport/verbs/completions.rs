//! A safe handle of a completion queue.

use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;

use smallvec::SmallVec;

use super::device::{Domain, VerbsObject};
use super::error::{check, failed};
use super::sys;

/// The most completions of one poll. Fewer mean that the queue is empty.
pub(super) const BATCH: usize = 16;
/// Marks the id of a receive. The rest of it is the slot.
pub(super) const RECEIVE: u64 = 1 << 63;

/// A completion queue, and the channel that announces its entries.
pub(super) struct Completions {
    queue: VerbsObject<sys::ibv_cq>,
    channel: VerbsObject<sys::ibv_comp_channel>,
    pub(super) domain: Arc<Domain>,
}

#[derive(Clone, Copy)]
pub(super) struct Completion {
    /// The number of its queue pair.
    pub(super) pair: u32,
    /// A request's number, unless it has a `slot`.
    pub(super) id: u64,
    status: u32,
    /// Of a message that has arrived; else 0.
    pub(super) bytes: u32,
    pub(super) immediate: u32,
}

impl Completion {
    /// The slot of a receive.
    pub(super) fn slot(&self) -> Option<usize> {
        (self.id & RECEIVE != 0).then_some((self.id & !RECEIVE) as usize)
    }
}

impl Completions {
    pub(super) fn new(domain: &Arc<Domain>, entries: usize) -> io::Result<Arc<Self>> {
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

    pub(super) fn as_ptr(&self) -> *mut sys::ibv_cq {
        self.queue.as_ptr()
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
            sys::ibv_req_notify_cq(self.as_ptr(), 0)
        };
        check("arming a completion queue", status)
    }

    #[inline]
    pub(super) fn poll(&self) -> io::Result<SmallVec<[Completion; BATCH]>> {
        let mut batch = [const { MaybeUninit::<sys::ibv_wc>::uninit() }; BATCH];
        // SAFETY: the queue is live, and `batch` has room for that many completions.
        let count =
            unsafe { sys::ibv_poll_cq(self.as_ptr(), BATCH as i32, batch.as_mut_ptr().cast()) };
        let count = usize::try_from(count)
            .map_err(|_| io::Error::other("polling a completion queue failed"))?;
        // SAFETY: the provider sets the id, the status and the pair of every completion, and the
        // length of a good receive. Every message has an immediate.
        let read = |entry: *const sys::ibv_wc| unsafe {
            let (id, status) = ((*entry).wr_id, (*entry).status);
            let (bytes, immediate) = match id & RECEIVE != 0 && status == sys::IBV_WC_SUCCESS {
                true => ((*entry).byte_len, u32::from_be((*entry).imm_data)),
                false => (0, 0),
            };
            Completion {
                pair: (*entry).qp_num,
                id,
                status,
                bytes,
                immediate,
            }
        };
        Ok(batch[..count].iter().map(|it| read(it.as_ptr())).collect())
    }

    /// Fails if `completion` reports a failure.
    pub(super) fn check(&self, completion: &Completion) -> io::Result<()> {
        let (status, port) = (completion.status, &self.domain.port);
        if status == sys::IBV_WC_SUCCESS {
            return Ok(());
        }
        // SAFETY: the library returns a static C string for any status.
        let meaning = unsafe { CStr::from_ptr(sys::ibv_wc_status_str(status)) };
        Err(io::Error::other(format!(
            "a request on {port} completed with status {status}, {meaning:?}"
        )))
    }
}
