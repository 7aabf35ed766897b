//! Local memory that RDMA transfers use in place.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::Pod;

use super::{Context, assert_storable};
use crate::memory::{Contents, Segment, lock};
use crate::route::Runtime;
use crate::{Error, Result};

/// A local array that is registered with the RDMA adapter, so long puts from it and gets into it
/// copy nothing. [`Context::buffer`] makes one, and it dereferences to a slice.
///
/// No other rank can address it. Without RDMA it is as good as any other memory. A forked child
/// shares it, as it does a window.
pub struct Buffer<T> {
    segment: Segment,
    runtime: Arc<Runtime>,
    element: PhantomData<T>,
}

impl Context {
    /// A [`Buffer`] of `len` zeroed elements, aligned to a page. Local. Registering takes far longer
    /// than copying, so keep a buffer for many transfers.
    pub fn buffer<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        const { assert_storable::<T>() };
        let runtime = self.runtime().clone();
        runtime.check_running()?;
        let bytes = len.saturating_mul(size_of::<T>());
        let segment = lock(&runtime.heap).allocate(bytes, Contents::Zero, 1);
        let segment = segment.map_err(|_| {
            Error::OutOfMemory(format!(
                "rank {} cannot allocate a buffer of {len} x {}",
                runtime.topology.rank,
                std::any::type_name::<T>()
            ))
        })?;
        runtime.register(&segment);
        Ok(Buffer {
            segment,
            runtime,
            element: PhantomData,
        })
    }
}

impl<T> Buffer<T> {
    fn elements(&self) -> *mut [T] {
        let start = self.runtime.arena.base().wrapping_add(self.segment.offset);
        std::ptr::slice_from_raw_parts_mut(start.cast(), self.segment.bytes / size_of::<T>())
    }
}

impl<T> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the memory is this buffer's alone, and any bits are a valid element.
        unsafe { &*self.elements() }
    }
}

impl<T> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the memory is this buffer's alone, which is borrowed mutably.
        unsafe { &mut *self.elements() }
    }
}

impl<T> AsRef<[T]> for Buffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T> AsMut<[T]> for Buffer<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: std::fmt::Debug> std::fmt::Debug for Buffer<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.deref().fmt(formatter)
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        // Only what other nodes can reach has a registration that may fail to end.
        let _ = self.runtime.free(self.segment.key.slot);
    }
}
