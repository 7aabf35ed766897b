//! Operations that have a side in device memory.
//!
//! Between two sides that one GPU reaches, an operation is a kernel ([`local`]). Any other side, and
//! the network, meets device memory in pinned buffers ([`stage`]). An operation on a stream of the
//! program's ([`stream`]) is that kernel too, or else waits for the CPU to do it ([`proxy`]).

mod local;
mod proxy;
mod stage;
mod stream;

use std::ops::Range;
use std::sync::Arc;

use farspan_accumulate::Update;
pub(super) use local::{rmw, transfer};
pub(super) use proxy::Proxy;
pub(super) use stage::{DeviceAtomic, Stage};
pub use stream::DeviceStream;

use super::{Action, Place, Runtime, Shape, Target, Transfer};
use crate::memory::Segment;
use crate::memory::device::{Device, DeviceMemory, Managed, Queue, find_allocation};
use crate::progress::{Poll, Wakeup};
use crate::{Error, Result};

impl Shape<'_> {
    /// Puts all of it on `queue`.
    ///
    /// # Safety
    /// As for the kernels of [`Queue`], on both sides from the bases `ends`.
    unsafe fn enqueue(
        &self,
        queue: &Queue,
        ends @ [src, dst]: [u64; 2],
        update: Option<&Update>,
    ) -> Result<()> {
        let whole = |plan: &farspan_strided::Plan| {
            // SAFETY: the plan has the rows of the shape.
            unsafe { queue.move_rows((plan, 0..plan.bytes()), ends, update) }
        };
        match *self {
            _ if self.bytes() == 0 => Ok(()),
            Self::Contiguous(bytes) => whole(&farspan_strided::Plan::contiguous(bytes)),
            // Neighbouring threads should write neighbouring rows.
            Self::Strided(plan) => {
                whole(plan.sorted_by(|it| it.dst_stride).as_ref().unwrap_or(plan))
            }
            Self::Vector(vector) => {
                let piece = |piece| {
                    let from = src.wrapping_add(vector.src_offset(piece) as u64);
                    let to = dst.wrapping_add(vector.dst_offset(piece) as u64);
                    (vector.piece_bytes(), [from, to])
                };
                // SAFETY: these are the pieces of the shape.
                unsafe { queue.move_pieces((0..vector.count()).map(piece), update) }
            }
        }
    }
}

impl<'a> Action<'a> {
    fn update(self) -> Option<&'a Update> {
        match self {
            Self::Accumulate(update) => Some(update),
            _ => None,
        }
    }
}

impl Target<'_> {
    /// What the table has about it. It is on this node.
    pub(crate) fn segment(&self) -> Segment {
        assert!(self.member.is_local());
        Segment::new(self.offset, self.bytes, self.key()).on_device(self.is_on_device())
    }
}

impl Place<'_> {
    /// The memory that it is in, and its address, if it is in device memory on this node.
    pub(crate) fn on_device(&self, runtime: &Runtime) -> Result<Option<(Arc<DeviceMemory>, u64)>> {
        if !self.target.is_on_device() || !self.target.member.is_local() {
            return Ok(None);
        }
        let (arena, segment) = (&runtime.arena, self.target.segment());
        let memory = arena.device_parts.find(arena, &segment, None)?;
        let address = memory.address.wrapping_add(self.offset as u64);
        Ok(Some((memory, address)))
    }
}

impl Transfer<'_, '_> {
    /// The GPU that has the local side, if that is not in host memory. It fails if that side leaves
    /// its allocation or is misaligned, since a kernel's fault would end all work on the GPU.
    #[cold]
    pub(super) fn find_device(&self) -> Result<Option<&'static Device>> {
        let (base, is_get) = (self.local.addr(), matches!(self.action, Action::Get));
        let alignment = (self.action.update()).map_or(1, |update| update.element().alignment());
        let mut known: Option<(&Device, Range<usize>)> = None;
        let mut find = |first: usize, below: usize, above: usize, strides: usize| {
            if known.as_ref().is_none_or(|known| !known.1.contains(&first)) {
                known = find_allocation(first, Managed::Host)?;
            }
            let Some((device, Range { start, end })) = known else {
                return Ok(None);
            };
            if first - start < below || end - first < above {
                return Err(Error::invalid(format!(
                    "the local side reaches from {below} bytes below {first:#x} to {above} above, \
                     but its device allocation is {start:#x}..{end:#x}"
                )));
            } else if !(first | strides).is_multiple_of(alignment) {
                return Err(Error::invalid(format!(
                    "the source at {first:#x} is in device memory, so it and its strides must be \
                     aligned to {alignment} bytes"
                )));
            }
            Ok(Some(device))
        };
        match self.shape {
            shape if shape.bytes() == 0 => Ok(None),
            Shape::Contiguous(bytes) => find(base, 0, bytes, 0),
            Shape::Strided(plan) => {
                let reach = if is_get {
                    plan.dst_reach()
                } else {
                    plan.src_reach()
                };
                let strides = plan.levels().iter().map(|level| level.src_stride as usize);
                find(
                    base,
                    reach.below,
                    reach.above,
                    strides.fold(0, |all, one| all | one),
                )
            }
            Shape::Vector(vector) => {
                let mut devices = (0..vector.count()).map(|piece| {
                    let offset = if is_get {
                        vector.dst_offset(piece)
                    } else {
                        vector.src_offset(piece)
                    };
                    find(base.wrapping_add(offset), 0, vector.piece_bytes(), 0)
                });
                let first = devices.next().expect("the shape is not empty")?;
                for device in devices {
                    if device?.map(Device::ordinal) != first.map(Device::ordinal) {
                        return Err(Error::invalid(
                            "the local pieces must all be in host memory, or all on one GPU",
                        ));
                    }
                }
                Ok(first)
            }
        }
    }
}

impl Runtime {
    /// Waits until `is_over`, which asks `device` about its work.
    fn wait_for_device(
        &self,
        device: &Device,
        mut is_over: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        let what = || format!("work on GPU {}", device.ordinal());
        let mut poll = |_| Ok(if is_over()? { Poll::Ready } else { Poll::Idle });
        self.waiter.wait(Wakeup::Silent, &what, &mut poll)
    }

    /// Waits for the work that is on `queue`.
    pub(crate) fn complete(&self, queue: Queue) -> Result<()> {
        let (device, event) = (queue.device, queue.record()?);
        drop(queue);
        self.wait_for_device(device, || event.is_complete())
    }

    /// Runs `call`, which may wait for all of the process's streams, under `FARSPAN_TIMEOUT`.
    pub(crate) fn waiting_for_streams<R>(&self, call: impl FnOnce() -> R) -> R {
        // A stream may be waiting for what only the engine's thread can deliver.
        self.waiter.hand_back();
        (self.boot).timed(self.options.timeout, "all streams of its GPU", call)
    }

    /// Waits for all of the process's work on the GPUs that have the job's windows.
    pub(crate) fn synchronize_devices(&self) -> Result<()> {
        let devices = self.arena.device_parts.devices();
        (devices.into_iter())
            .try_for_each(|device| self.waiting_for_streams(|| device.synchronize()))
    }

    /// Does this process's share in freeing device windows.
    pub(crate) fn collect_device_parts(&self) -> Result<()> {
        self.waiting_for_streams(|| self.arena.device_parts.collect(&self.arena, &self.heap))
    }
}
