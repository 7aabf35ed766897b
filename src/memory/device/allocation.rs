//! An allocation in device memory, this process's own or another's.

use cudarc::driver::sys::CUipcMemHandle;

use super::driver::cuda;
use super::gpu::{Device, Queue, Uuid};
use crate::memory::lock;
use crate::{Error, Result};

/// The driver packs smaller allocations into blocks of this size, and shares only whole blocks.
const SHARED_BLOCK_BYTES: usize = 2 << 20;
const IPC_LAZY_ENABLE_PEER_ACCESS: u32 = 1;

pub(crate) type IpcHandle = [u64; 8];

/// Device memory that this process can address. Dropping it never waits for a signal, and the memory
/// outlasts all work that is already on a stream.
pub(crate) struct DeviceMemory {
    /// The GPU whose kernels reach it.
    pub(crate) device: &'static Device,
    /// 0 if it is empty.
    pub(crate) address: u64,
    is_imported: bool,
    has_atomics: bool,
}

impl DeviceMemory {
    fn empty(device: &'static Device) -> Self {
        Self {
            device,
            address: 0,
            is_imported: false,
            has_atomics: true,
        }
    }

    /// Memory that is zeroed by work on the library's stream, which the caller waits for.
    pub(crate) fn allocate(device: &'static Device, bytes: usize) -> Result<Self> {
        let (queue, mut memory) = (device.queue()?, Self::empty(device));
        if bytes == 0 {
            return Ok(memory);
        }
        let (mut free, mut total, mut address) = (0, 0, 0);
        // SAFETY: the context is current, the results are writable, and the new memory has `bytes`.
        unsafe {
            cuda!(cuMemGetInfo_v2(&mut free, &mut total))?;
            let refusal = |cause: String| {
                Error::OutOfMemory(format!(
                    "GPU {} was asked for {bytes} bytes, but has {free} of {total} free{cause}",
                    device.ordinal()
                ))
            };
            if bytes > total {
                return Err(refusal(String::new()));
            }
            cuda!(cuMemAlloc_v2(&mut address, bytes)).map_err(|error| match error {
                Error::OutOfMemory(cause) => refusal(format!(": {cause}")),
                error => error,
            })?;
            memory.address = address;
            cuda!(cuMemsetD8Async(address, 0, bytes, queue.stream))?;
        }
        Ok(memory)
    }

    /// As [`allocate`](Self::allocate), with the handle by which other processes import it.
    pub(crate) fn allocate_shared(
        device: &'static Device,
        bytes: usize,
    ) -> Result<(Self, IpcHandle)> {
        let bytes = bytes.checked_next_multiple_of(SHARED_BLOCK_BYTES);
        let (memory, mut handle) = (Self::allocate(device, bytes.unwrap_or(usize::MAX))?, [0; 8]);
        if memory.address != 0 {
            let _current = device.queue()?;
            // SAFETY: the address starts an allocation, and a `CUipcMemHandle` is 64 bytes.
            unsafe {
                cuda!(cuIpcGetMemHandle(
                    handle.as_mut_ptr().cast(),
                    memory.address
                ))?
            };
        }
        Ok((memory, handle))
    }

    /// Maps another process's memory, which is on the GPU `owner`.
    ///
    /// # Safety
    /// That process frees it only after this mapping is released.
    pub(super) unsafe fn import(
        device: &'static Device,
        owner: Uuid,
        handle: IpcHandle,
    ) -> Result<Self> {
        let (_current, mut address) = (device.queue()?, 0);
        let has_atomics = device.has_atomics_on(owner)?;
        let handle = CUipcMemHandle {
            reserved: bytemuck::cast(handle),
        };
        // SAFETY: the context is current, and the handle is another process's and live.
        unsafe {
            cuda!(cuIpcOpenMemHandle_v2(
                &mut address,
                handle,
                IPC_LAZY_ENABLE_PEER_ACCESS
            ))
        }
        .map_err(|cause| {
            Error::Device(format!(
                "GPU {} cannot map the memory of another rank on its node: {cause}. If their \
                     GPUs have no peer access, set FARSPAN_RANKS_PER_NODE=1",
                device.ordinal()
            ))
        })?;
        Ok(Self {
            device,
            address,
            is_imported: true,
            has_atomics,
        })
    }

    /// Fails if updates through this mapping could be lost.
    pub(crate) fn check_atomics(&self) -> Result<()> {
        if self.has_atomics {
            return Ok(());
        }
        Err(Error::Device(format!(
            "GPU {} has no atomics on the memory of the target's GPU, or cannot see that GPU to \
             find out. Make all of a node's GPUs visible to its ranks. If no NVLink joins them, set \
             FARSPAN_RANKS_PER_NODE=1",
            self.device.ordinal()
        )))
    }

    fn take_garbage(&mut self) -> Option<Garbage> {
        let (address, is_imported) = (std::mem::take(&mut self.address), self.is_imported);
        (address != 0).then_some(Garbage {
            address,
            is_imported,
        })
    }

    /// Waits for all of the process's work on the GPU, and then frees or unmaps it.
    pub(super) fn release(mut self) -> Result<()> {
        let Some(garbage) = self.take_garbage() else {
            return Ok(());
        };
        self.device.synchronize()?;
        garbage.release(&self.device.queue()?)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if let Some(garbage) = self.take_garbage() {
            lock(&self.device.garbage).push(garbage);
            // A rank that is on its way to report an error must not hang here.
            if !self.device.may_be_waiting() && !std::thread::panicking() {
                // A failed kernel is reported again by the next call.
                let _ = self.device.synchronize();
            }
        }
    }
}

/// Memory that only the work already on streams may still use.
pub(super) struct Garbage {
    address: u64,
    is_imported: bool,
}

impl Garbage {
    /// The caller has waited for that work.
    pub(super) fn release(self, _current: &Queue) -> Result<()> {
        // SAFETY: the address is of this kind, nothing uses it any more, and it is released once.
        unsafe {
            match self.is_imported {
                true => cuda!(cuIpcCloseMemHandle(self.address)),
                false => cuda!(cuMemFree_v2(self.address)),
            }
        }
    }
}
