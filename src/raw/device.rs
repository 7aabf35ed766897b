//! Device memory by its address, and operations on a stream.

use farspan_strided::{Plan, Reach};

use super::{Allocation, Shape, copy};
use crate::cuda::{DeviceSlice, Gpu, Stream};
use crate::memory::device::{Managed, driver_may_be_loaded, find_allocation};
pub use crate::route::DeviceStream;
use crate::team::Call;
use crate::{Context, Result};

/// If this is false, every pointer is into host memory. It costs two loads.
#[inline(always)]
pub fn may_have_device_memory() -> bool {
    driver_may_be_loaded()
}

/// The number of the GPU that has `address`, unless the CPU reaches that.
#[inline(always)]
pub fn gpu_of(address: usize) -> Result<Option<usize>> {
    if !may_have_device_memory() {
        return Ok(None);
    }
    Ok(find_allocation(address, Managed::Host)?.map(|(device, _)| device.ordinal()))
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

/// As [`copy`], where the destination may be in device memory. Its gaps are not written.
///
/// # Safety
/// As for [`copy`].
pub unsafe fn copy_to_any(
    context: &Context,
    plan: &Plan,
    src: *const u8,
    dst: *mut u8,
) -> Result<()> {
    if plan.bytes() == 0 || gpu_of(dst.addr())?.is_none() {
        // SAFETY: both sides are valid, and in host memory.
        unsafe { copy(plan, src, dst) };
        return Ok(());
    }
    let (Reach { below, above }, mut packed) = (plan.dst_reach(), vec![0; plan.bytes()]);
    let address = dst.addr() as u64;
    // SAFETY: `packed` has the plan's bytes, and `from_raw` checks that the GPU has all rows.
    unsafe {
        let rows = DeviceSlice::<u8>::from_raw(address.wrapping_sub(below as u64), below + above)?;
        copy(&plan.packing(), src, packed.as_mut_ptr());
        let side = (rows.device, address, Shape::Strided(plan));
        (context.runtime()).copy_with_device(side, packed.as_slice().into(), false)
    }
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
    if bytes == 0 || gpu_of(start.addr())?.is_none() {
        return use_bytes(start);
    }
    // SAFETY: the memory outlives this call, and no stream gets to use it.
    let slice = unsafe { DeviceSlice::<u8>::from_raw(start.addr() as u64, bytes) }?;
    let mut copy = vec![0; bytes];
    slice.copy_with_host(context, copy.as_mut_slice().into(), true)?;
    use_bytes(copy.as_mut_ptr())?;
    match writes {
        true => slice.copy_with_host(context, copy.as_slice().into(), false),
        false => Ok(()),
    }
}
