//! This rank's own device memory, as the local side of transfers.

use std::marker::PhantomData;

use bytemuck::Pod;

use crate::access::selection::Checked;
use crate::access::{Context, Selection, assert_storable};
use crate::memory::Span;
use crate::memory::device::{Device, DeviceMemory, Managed, find_allocation};
use crate::route::Shape;
use crate::{Error, Result};

/// Consecutive elements in this rank's device memory. It is a [`Source`](crate::Source) and a
/// [`Destination`](crate::Destination), alone or in a [`Part`](crate::Part).
///
/// The CPU never holds a reference to the elements, so slices can be copied and may overlap. Where
/// the two sides of one transfer overlap, the values there are unspecified.
pub struct DeviceSlice<'a, T> {
    pub(crate) device: &'static Device,
    address: u64,
    len: usize,
    elements: PhantomData<&'a [T]>,
}

impl<T> Clone for DeviceSlice<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for DeviceSlice<'_, T> {}

impl<T> DeviceSlice<'_, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The `CUdeviceptr` of the first element, for the program's own kernels.
    pub fn device_ptr(&self) -> u64 {
        self.address
    }
}

impl<'a, T: Pod> DeviceSlice<'a, T> {
    /// `memory` has `len` elements.
    pub(super) fn of(memory: &'a DeviceMemory, len: usize) -> Self {
        Self {
            device: memory.device,
            address: memory.address,
            len,
            elements: PhantomData,
        }
    }

    /// Memory that the program has allocated, as with `cudaMalloc`. It fails unless the elements
    /// are aligned, and lie in one allocation of device or managed memory.
    ///
    /// # Safety
    /// The memory stays mapped, and the CPU holds no reference to it, until `'a` has ended and all
    /// streams have passed the operations that use it.
    pub unsafe fn from_raw(device_ptr: u64, len: usize) -> Result<Self> {
        const { assert_storable::<T>() };
        let (first, bytes) = (device_ptr as usize, len.saturating_mul(size_of::<T>()));
        let fault = match find_allocation(first, Managed::Device)? {
            None => "it is not device memory".to_owned(),
            Some(_) if !first.is_multiple_of(align_of::<T>()) => "it is misaligned".to_owned(),
            Some((_, whole)) if whole.end - first < bytes => {
                format!("its allocation ends at {:#x}", whole.end)
            }
            Some((device, _)) => {
                return Ok(Self {
                    device,
                    address: device_ptr,
                    len,
                    elements: PhantomData,
                });
            }
        };
        Err(Error::invalid(format!(
            "{device_ptr:#x} cannot hold {len} x {}: {fault}",
            std::any::type_name::<T>()
        )))
    }

    /// Copies all of `host` into it, or else fills `host` from it.
    pub(crate) fn copy_with_host(
        self,
        context: &Context,
        host: Span,
        downloads: bool,
    ) -> Result<()> {
        let (local, remote) = (host.len() / size_of::<T>(), self.len);
        if local != remote {
            return Err(Error::LengthMismatch { local, remote });
        }
        let side = (self.device, self.address, Shape::Contiguous(host.len()));
        // SAFETY: the slice is valid on its GPU, and as long as `host`.
        unsafe { context.runtime().copy_with_device(side, host, downloads) }
    }

    /// Some of the elements: an index or a range.
    pub fn slice<'s>(self, range: impl Into<Selection<'s>>) -> Result<Self> {
        let Checked::Run { start, len } = range.into().check(self.len, Error::Layout)? else {
            return Err(Error::invalid(
                "a device slice is an index or a range: use `Part` for a layout or list",
            ));
        };
        let address = self.address + (start * size_of::<T>()) as u64;
        Ok(Self {
            address,
            len,
            ..self
        })
    }
}

impl<T> std::fmt::Debug for DeviceSlice<'_, T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (len, element, gpu) = (self.len, std::any::type_name::<T>(), self.device.ordinal());
        write!(
            formatter,
            "DeviceSlice({len} x {element} at {:#x} on GPU {gpu})",
            self.address
        )
    }
}

/// An array in device memory that no other rank can address.
/// [`Gpu::buffer`](crate::cuda::Gpu::buffer) makes one.
///
/// Dropping it waits for the GPU's work, as `cudaFree` does. If a stream may be waiting for a
/// signal, it does not, and the memory is freed by the GPU's next allocation or barrier.
pub struct DeviceBuffer<T> {
    memory: DeviceMemory,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> DeviceBuffer<T> {
    /// It is zeroed once the GPU has been waited for.
    pub(crate) fn new(device: &'static Device, len: usize) -> Result<Self> {
        const { assert_storable::<T>() };
        Ok(Self {
            memory: DeviceMemory::allocate(device, len.saturating_mul(size_of::<T>()))?,
            len,
            element: PhantomData,
        })
    }

    /// All its elements.
    pub fn as_slice(&self) -> DeviceSlice<'_, T> {
        DeviceSlice::of(&self.memory, self.len)
    }
}

impl<T: Pod> std::fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "DeviceBuffer({:?})", self.as_slice())
    }
}
