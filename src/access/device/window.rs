//! Windows in device memory.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use super::DeviceSlice;
use crate::Result;
use crate::access::{Allocation, Remote, Selection, Window};
use crate::memory::device::DeviceMemory;

/// An array in the device memory of each member of a team, which all members can read and write.
/// [`Gpu::allocate`](crate::cuda::Gpu::allocate) makes one.
///
/// [`at`](Self::at) gives the same [`Remote`] as a [`Window`] does, so every transfer, signal and
/// atomic of a [`Context`](crate::Context) or [`Scope`](crate::Scope) works on it.
///
/// Dropping it is not collective, and waits for no stream. Once every member has dropped it, the
/// team's next [`Gpu::allocate`](crate::cuda::Gpu::allocate) frees the memory.
pub struct DeviceWindow<T> {
    /// Its methods that lend memory would find none on the host, so it is never handed out.
    window: Arc<Window<u8>>,
    own: Arc<DeviceMemory>,
    element: PhantomData<T>,
}

impl<T: Pod> DeviceWindow<T> {
    /// `own` is the memory of this rank's part.
    pub(crate) fn new(allocation: Allocation, own: Arc<DeviceMemory>) -> Self {
        Self {
            window: Arc::new(Window::new(allocation)),
            own,
            element: PhantomData,
        }
    }

    pub(crate) fn allocation(&self) -> &Allocation {
        &self.window.allocation
    }

    /// Names elements on `rank`, a rank of the window's team. Local: it only checks the bounds.
    #[inline]
    pub fn at<'a>(
        &'a self,
        rank: usize,
        selection: impl Into<Selection<'a>>,
    ) -> Result<Remote<'a, T>> {
        self.window.cast().at(rank, selection)
    }

    /// The number of elements on `rank`.
    pub fn len_at(&self, rank: usize) -> Result<usize> {
        self.window.cast::<T>().len_at(rank)
    }

    /// This rank's own elements.
    pub fn local(&self) -> DeviceSlice<'_, T> {
        DeviceSlice::of(&self.own, self.window.cast::<T>().local_len())
    }

    /// The same memory as elements of another type, as [`Window::cast`] gives. Local.
    pub fn cast<U: Pod>(&self) -> DeviceWindow<U> {
        DeviceWindow {
            window: self.window.clone(),
            own: self.own.clone(),
            element: PhantomData,
        }
    }

    /// The `CUdeviceptr` at which this rank's kernels reach the elements on `rank`, if that is on
    /// this node and has any.
    pub fn device_ptr(&self, rank: usize) -> Option<u64> {
        self.allocation().device_ptr(rank)
    }
}

impl Allocation {
    /// [`DeviceWindow::device_ptr`], which is `None` for host memory.
    pub fn device_ptr(&self, rank: usize) -> Option<u64> {
        let part = self.target(rank).ok().filter(|part| part.bytes() != 0)?;
        Some(part.at(0).on_device(self.context.runtime()).ok()??.1)
    }
}

impl<T> Drop for DeviceWindow<T> {
    fn drop(&mut self) {
        let runtime = self.window.allocation.context.runtime();
        runtime.drop_after_streams(self.window.clone());
    }
}

impl<T: Pod> std::fmt::Debug for DeviceWindow<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let ranks = self.allocation().ranks();
        write!(
            formatter,
            "DeviceWindow({:?} here, {ranks} ranks)",
            self.local()
        )
    }
}
