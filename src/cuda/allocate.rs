//! Collective allocation of device memory, and freeing it.

use std::sync::Arc;

use bytemuck::Pod;

use super::{DeviceWindow, Gpu};
use crate::access::Allocation;
use crate::memory::Contents;
use crate::memory::device::{Device, DeviceMemory};
use crate::team::{Call, Collective, Demand};
use crate::{Error, Result};

impl Gpu {
    /// Collective. A window of `len` zeroed elements in this rank's device memory. Lengths may
    /// differ or be zero, and each part takes a multiple of 2 MiB. It does a
    /// [`synchronize`](Self::synchronize).
    ///
    /// If a GPU cannot hold its part, every member gets [`Error::OutOfMemory`].
    pub fn allocate<T: Pod>(&self, len: usize) -> Result<DeviceWindow<T>> {
        let mut collective = self
            .team
            .begin(Call::named("Gpu::allocate").with_type::<T>())?;
        let (allocation, own) =
            collective.allocate_on(self.device, len.saturating_mul(size_of::<T>()))?;
        Ok(DeviceWindow::new(allocation, own))
    }

    /// Collective. Does a [`synchronize`](Self::synchronize), drops `window`, and frees the team's
    /// device windows that all members have dropped.
    pub fn free<T: Pod>(&self, window: DeviceWindow<T>) -> Result<()> {
        let call = self.team.call_on("Gpu::free", window.allocation())?;
        self.free_after(call, window)
    }

    pub(crate) fn free_after<W>(&self, call: Call, window: W) -> Result<()> {
        let mut collective = self.team.begin(call)?;
        collective.agree(self.synchronize())?;
        drop(window);
        collective.free_dropped(self.device)
    }
}

impl Collective<'_> {
    /// Fails on every member, with the first one's cause, if `outcome` has failed on any.
    pub(crate) fn agree<T>(&mut self, outcome: Result<T>) -> Result<T> {
        let rank = self.team.world_rank(self.team.rank())?;
        let text = outcome.as_ref().err().map(|error| match error {
            Error::OutOfMemory(cause) => format!("Mon rank {rank}, {cause}"),
            Error::Device(cause) => format!("Don rank {rank}, {cause}"),
            other => format!("Don rank {rank}, {other}"),
        });
        // The first letter is the kind of error.
        match self
            .first_text(text.as_deref())?
            .as_ref()
            .map(|text| text.split_at(1))
        {
            None => outcome,
            Some(("M", cause)) => Err(Error::OutOfMemory(cause.to_owned())),
            Some((_, cause)) => Err(Error::Device(cause.to_owned())),
        }
    }

    /// Frees the device windows that all members have dropped before this call.
    fn free_dropped(&mut self, device: &'static Device) -> Result<()> {
        let runtime = self.team.runtime();
        self.agree(runtime.waiting_for_streams(|| device.synchronize()))?;
        // The owners mark their parts, then the others unmap them, and then the owners free them.
        self.agree(runtime.reclaim())?;
        self.agree(runtime.collect_device_parts())?;
        self.agree(runtime.collect_device_parts())
    }

    /// A zeroed device window, and the memory of this rank's part.
    pub(crate) fn allocate_on(
        &mut self,
        device: &'static Device,
        bytes: usize,
    ) -> Result<(Allocation, Arc<DeviceMemory>)> {
        self.free_dropped(device)?;
        let (team, runtime) = (self.team, self.team.runtime());
        let (arena, parts) = (&*runtime.arena, &runtime.arena.device_parts);
        let mine = DeviceMemory::allocate_shared(device, bytes);
        let zeroed = mine.and_then(|mine| runtime.complete(device.queue()?).map(|()| mine));
        let (own, handle) = self.agree(zeroed)?;
        let own = Arc::new(own);
        let allocation = self.allocate_untyped(Demand {
            move_to_device: Some(&|key| parts.adopt(arena, (key, bytes), (own.clone(), handle))),
            ..Demand::new(bytes, 1, Contents::Zero)
        })?;
        // Mapping waits for streams, so it is done now rather than in a transfer.
        let map = |rank| {
            let part = allocation.target(rank)?;
            let is_mappable = part.member.is_local() && part.bytes() != 0;
            let mapped = is_mappable.then(|| parts.find(arena, &part.segment(), Some(device)));
            mapped.transpose().map(drop)
        };
        self.agree((0..team.size()).try_for_each(map))?;
        Ok((allocation, own))
    }
}
