//! Device memory by its address, and operations on a stream.

use super::Allocation;
use crate::cuda::{Gpu, Stream};
use crate::memory::device::{driver_may_be_loaded, find_allocation};
pub use crate::route::DeviceStream;
use crate::team::Call;
use crate::{Context, Result};

/// If this is false, every pointer is into host memory. It costs two loads.
#[inline(always)]
pub fn may_have_device_memory() -> bool {
    driver_may_be_loaded()
}

/// The number of the GPU that has `address`, unless that is in host memory.
#[inline]
pub fn gpu_of(address: usize) -> Result<Option<usize>> {
    Ok(find_allocation(address)?.map(|(device, _)| device.ordinal()))
}

/// Collective. As [`Gpu::allocate`], for bytes.
pub fn allocate_on_device(gpu: &Gpu, bytes: usize) -> Result<Allocation> {
    let mut collective = gpu.team().begin(Call::named("Gpu::allocate"))?;
    Ok(collective.allocate_on(gpu.device, bytes)?.0)
}

/// Collective. As [`Gpu::free`].
pub fn free_on_device(gpu: &Gpu, allocation: Allocation) -> Result<()> {
    gpu.free_after(gpu.team().call_on("Gpu::free", &allocation)?, allocation)
}

/// The untyped form of `stream`.
pub fn untyped_stream(stream: &Stream) -> &DeviceStream {
    &stream.stream
}

/// Runs `use_bytes` on `bytes` at `start`, or on a copy in host memory if they are in device memory.
/// If it `writes`, the copy is then stored back.
///
/// # Safety
/// If they are in device memory, it is not freed meanwhile.
#[inline(always)]
pub unsafe fn in_host_memory(
    context: &Context,
    (start, bytes): (*mut u8, usize),
    writes: bool,
    use_bytes: impl FnOnce(*mut u8) -> Result<()>,
) -> Result<()> {
    if !may_have_device_memory() || bytes == 0 || gpu_of(start.addr())?.is_none() {
        return use_bytes(start);
    }
    // SAFETY: the memory outlives this call, and no stream gets to use it.
    let slice = unsafe { crate::cuda::DeviceSlice::<u8>::from_raw(start.addr() as u64, bytes) }?;
    let mut copy = vec![0; bytes];
    slice.copy_with_host(context, copy.as_mut_slice().into(), true)?;
    use_bytes(copy.as_mut_ptr())?;
    match writes {
        true => slice.copy_with_host(context, copy.as_slice().into(), false),
        false => Ok(()),
    }
}
