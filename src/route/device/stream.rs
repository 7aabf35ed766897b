//! Operations in the order of a CUDA stream.

use std::ffi::c_void;
use std::sync::Arc;

use super::stage::needs_atomics;
use crate::memory::device::{Device, DeviceMemory, Queue, WaitCondition};
use crate::route::request::Request;
use crate::route::select::Lane;
use crate::route::server::protocol::WordOp;
use crate::route::{Action, Mode, Place, Rmw, Router, SignalOp, Transfer};
use crate::{Compare, Error, Result};

/// A stream of the program's, and the context whose operations are put on it. When the stream has
/// passed an operation, that has taken effect at its target.
///
/// Device memory outlasts the work on streams, so an operation may outlive the borrows of its sides.
pub struct DeviceStream {
    router: Arc<Router>,
    device: &'static Device,
    handle: usize,
}

impl DeviceStream {
    /// It fails if the stream is not on `device`.
    ///
    /// # Safety
    /// `handle` is a `CUstream` that outlives this.
    pub(crate) unsafe fn new(
        router: &Arc<Router>,
        device: &'static Device,
        handle: *mut c_void,
    ) -> Result<Self> {
        let stream = Self {
            router: router.clone(),
            device,
            handle: handle.expose_provenance(),
        };
        stream.queue().map(|_| stream)
    }

    pub(crate) fn handle(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.handle)
    }

    pub(crate) fn queue(&self) -> Result<Queue> {
        // SAFETY: the stream outlives `self`.
        unsafe { self.device.queue_on(self.handle()) }
    }

    /// The address of `place`, unless it is on another node. Its memory has to be held until the
    /// work is on the stream, since another thread may be ending the job.
    fn address(
        &self,
        place: &Place,
        what: &str,
        needs_atomics: bool,
    ) -> Result<Option<(Arc<DeviceMemory>, u64)>> {
        if !place.target.is_on_device() {
            return Err(Error::invalid(format!(
                "on a stream, {what} must be in a device window"
            )));
        }
        let Some((memory, address)) = place.on_device(&self.router.runtime)? else {
            return Ok(None);
        };
        self.check_device(Some(memory.device), what)?;
        if needs_atomics {
            memory.check_atomics()?;
        }
        Ok(Some((memory, address)))
    }

    fn check_device(&self, found: Option<&Device>, what: &str) -> Result<()> {
        let (ordinal, found) = (self.device.ordinal(), found.map(Device::ordinal));
        if found == Some(ordinal) {
            return Ok(());
        }
        let found = found.map_or("in host memory".to_owned(), |other| {
            format!("for GPU {other}")
        });
        Err(Error::invalid(format!(
            "the stream is on GPU {ordinal}, but {what} is {found}"
        )))
    }

    fn admit(&self, place: &Place) -> Result<()> {
        let route = place.target.route_through_cpu();
        self.router.admit(place.target, route, Mode::NonBlocking)
    }

    /// Puts `transfer` on the stream. Its local side is lent until the stream has passed it.
    pub fn submit(&self, transfer: Transfer<'_, 'static>) -> Result<()> {
        let Transfer {
            action,
            remote,
            shape,
            signal,
            ..
        } = transfer;
        if shape.bytes() == 0 {
            return signal.map_or(Ok(()), |signal| self.signal(signal));
        }
        self.admit(&remote)?;
        self.check_device(transfer.device, "the local side")?;
        let address = self.address(&remote, "the remote side", action.update().is_some())?;
        let word = signal
            .map(|signal| self.address(&signal.word, "a signal", needs_atomics(&signal.op, false)));
        let (word, queue) = (word.transpose()?.flatten(), self.queue()?);
        let Some((_held, address)) = address else {
            let lane = self
                .router
                .runtime
                .network()
                .selector
                .select(&transfer, Mode::NonBlocking);
            let signal = signal.map(|signal| WordOp::new(&signal.word, signal.op));
            return Request::all_of(&transfer, signal, |requests| {
                self.router
                    .defer(queue, remote.target.member, lane, requests)
            });
        };
        let local = transfer.local.addr() as u64;
        let ends = match action {
            Action::Get => [address, local],
            _ => [local, address],
        };
        // SAFETY: both sides and the signal of a `Transfer` are valid and aligned, this GPU reaches
        // them, the local side is lent, and a window's memory outlasts the work on streams.
        unsafe {
            shape.enqueue(&queue, ends, action.update())?;
            (signal.zip(word)).map_or(Ok(()), |(signal, word)| queue.atomic(&signal.op, word.1, 0))
        }
    }

    /// Puts a signal without a payload on the stream.
    pub fn signal(&self, SignalOp { word, op }: SignalOp) -> Result<()> {
        let rmw = Rmw::new(word, op)?;
        self.admit(&word)?;
        match (
            self.address(&word, "a signal", needs_atomics(&op, false))?,
            self.queue()?,
        ) {
            // SAFETY: the word of an `Rmw` is valid and aligned, and outlasts the work on streams.
            (Some((_held, address)), queue) => unsafe { queue.atomic(&op, address, 0) },
            (None, queue) => {
                let requests = &mut [Request::atomic(&rmw)];
                self.router
                    .defer(queue, word.target.member, Lane::Small, requests)
            }
        }
    }

    /// Has the stream wait until `word compare value`, for a word on this node.
    pub fn wait_until(&self, word: Place, compare: Compare, value: u64) -> Result<()> {
        self.router.check_target(word.target)?;
        word.check_word(size_of::<u64>())?;
        const LIMIT: u64 = i64::MAX as u64;
        let condition = match (compare, value) {
            (Compare::Eq, _) => WaitCondition::Equal(value),
            (Compare::Ne, 0) => WaitCondition::NotZero,
            (Compare::Ge, ..=LIMIT) => WaitCondition::AtLeast(value),
            (Compare::Gt, ..LIMIT) => WaitCondition::AtLeast(value + 1),
            _ => {
                return Err(Error::invalid(format!(
                    "a stream cannot wait for {compare:?} {value}: CUDA has Eq, Ne with 0, and Ge \
                     and Gt below 2^63"
                )));
            }
        };
        let address = self.address(&word, "a signal", false)?;
        let (_held, address) = address.expect("it is on this node");
        // SAFETY: the word is valid and aligned, and outlasts the work on streams.
        unsafe { self.queue()?.wait_for_word(address, condition) }
    }

    /// Waits until the stream has passed all that is on it.
    pub fn synchronize(&self) -> Result<()> {
        // What the stream waits for may be the answer to a write that is still held back.
        self.router.flush()?;
        let queue = self.queue()?;
        queue.check_not_capturing("a wait for the stream")?;
        self.router.runtime.complete(queue)
    }
}
