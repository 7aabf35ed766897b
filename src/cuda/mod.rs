//! Windows in the memory of NVIDIA GPUs. A program needs only the driver, which is loaded by the
//! first [`Gpu::new`].
//!
//! ```no_run
//! use farspan::cuda::Gpu;
//! use farspan::{Compare, Signal};
//!
//! farspan::run(|world| {
//!     let gpu = Gpu::new(world)?;
//!     let (halo, arrived) = (gpu.allocate::<f32>(1024)?, gpu.allocate::<u64>(1)?);
//!     let (edge, next) = (gpu.buffer::<f32>(1024)?, (world.rank() + 1) % world.size());
//!     gpu.upload(edge.as_slice(), &[1.0; 1024])?;
//!
//!     let stream = gpu.stream()?;
//!     stream.put_signal(halo.at(next, ..)?, edge.as_slice(), arrived.at(next, 0)?, Signal::Set(1))?;
//!     stream.wait_until(&arrived, 0, Compare::Ge, 1)?;
//!     // A kernel on `stream.as_raw()` can now read `halo.local().device_ptr()`.
//!     stream.synchronize()?;
//!     assert_eq!(world.get_value(halo.at(world.rank(), 7)?)?, 1.0);
//!     Ok(())
//! })?;
//! # Ok::<(), farspan::Error>(())
//! ```
//!
//! Only the methods of [`Stream`] are ordered with a stream's work. Before any other call uses what a
//! kernel of the program's reads or writes, wait for that kernel, as with a CUDA-aware MPI.

mod allocate;
mod collectives;

use std::ffi::c_void;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::access::StreamBarrier;
pub use crate::access::{DeviceBuffer, DeviceLocal, DeviceSlice, DeviceWindow, Stream};
use crate::memory::device::Device;
use crate::route::DeviceStream;
use crate::team::Call;
use crate::{Error, Result, Team};

/// The barrier's words, and after a gap the room in which reductions are done.
const WORKSPACE_BYTES: usize = 8 << 20;

/// A team, each of whose members has opened a GPU. Several ranks may share one.
///
/// It uses the GPU's primary context, as CUDA's runtime does. A clone is the same, and dropping one
/// is not collective.
#[derive(Clone)]
pub struct Gpu {
    team: Team,
    pub(crate) device: &'static Device,
    workspace: Arc<DeviceWindow<u8>>,
    barrier: Arc<StreamBarrier>,
}

impl Gpu {
    /// Collective. Opens the GPU of the calling thread's current CUDA context. Without one, the
    /// ranks of a host take the GPUs that they see in turn.
    ///
    /// If any member has no driver or no GPU, every member gets an [`Error::Device`] that says so.
    pub fn new(team: &Team) -> Result<Self> {
        let in_turn = || Ok(team.runtime().topology.machine_index % Device::count()?.max(1));
        Self::open(
            team,
            Device::current_ordinal().and_then(|current| current.map_or_else(in_turn, Ok)),
        )
    }

    /// Collective. As [`new`](Self::new), with the GPU that CUDA calls `ordinal` in this process.
    pub fn with_ordinal(team: &Team, ordinal: usize) -> Result<Self> {
        Self::open(team, Ok(ordinal))
    }

    fn open(team: &Team, ordinal: Result<usize>) -> Result<Self> {
        let mut collective = team.begin(Call::named("Gpu::new"))?;
        let device = collective.agree(ordinal.and_then(Device::open))?;
        let (allocation, own) = collective.allocate_on(device, WORKSPACE_BYTES)?;
        let workspace = DeviceWindow::new(allocation, own);
        Ok(Self {
            team: team.clone(),
            device,
            barrier: Arc::new(StreamBarrier::new(workspace.cast())),
            workspace: Arc::new(workspace),
        })
    }

    /// The team.
    pub fn team(&self) -> &Team {
        &self.team
    }

    /// What CUDA calls this rank's GPU.
    pub fn ordinal(&self) -> usize {
        self.device.ordinal()
    }

    /// Waits for all of this process's work on the GPU, on all streams. Local.
    pub fn synchronize(&self) -> Result<()> {
        self.team.flush()?;
        (self.team.runtime()).waiting_for_streams(|| self.device.synchronize())
    }

    /// A [`DeviceBuffer`] of `len` zeroed elements. Local. It does a
    /// [`synchronize`](Self::synchronize).
    pub fn buffer<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        self.synchronize()?;
        let buffer = DeviceBuffer::new(self.device, len)?;
        self.team
            .runtime()
            .complete(self.device.queue()?)
            .map(|()| buffer)
    }

    /// Copies `from` into `to`, which is equally long. Local, and complete on return.
    pub fn upload<T: Pod>(&self, to: DeviceSlice<T>, from: &[T]) -> Result<()> {
        to.copy_with_host(&self.team, cast_slice::<T, u8>(from).into(), false)
    }

    /// Copies `from` into `into`, which is equally long. Local, and complete on return.
    pub fn download<T: Pod>(&self, from: DeviceSlice<T>, into: &mut [T]) -> Result<()> {
        from.copy_with_host(&self.team, cast_slice_mut::<T, u8>(into).into(), true)
    }

    /// A new CUDA stream, which does not wait for the default one. Local.
    pub fn stream(&self) -> Result<Stream> {
        let handle = self.device.queue()?.create_stream(0)?;
        // SAFETY: the stream is new, and is destroyed only with the result.
        let stream = unsafe { DeviceStream::new(&self.team.router, self.device, handle) }?;
        Ok(Stream::new(stream, &self.barrier, true))
    }

    /// The program's own `CUstream` or `cudaStream_t`; null is the default stream. Local. It fails
    /// for a stream of another context.
    ///
    /// # Safety
    /// The stream is not destroyed before the result is dropped.
    pub unsafe fn stream_from_raw(&self, stream: *mut c_void) -> Result<Stream> {
        // SAFETY: the stream outlives the result.
        let stream = unsafe { DeviceStream::new(&self.team.router, self.device, stream) }?;
        Ok(Stream::new(stream, &self.barrier, false))
    }

    /// Fails unless `slice` is on this rank's GPU.
    pub(crate) fn check_own<T>(&self, slice: DeviceSlice<T>) -> Result<()> {
        if std::ptr::eq(slice.device, self.device) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{slice:?} is not on GPU {}",
            self.ordinal()
        )))
    }
}

impl std::fmt::Debug for Gpu {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Gpu({} of {:?})", self.ordinal(), self.team)
    }
}
