//! The same-node route for device memory. As on the host, the work is done when the call returns.

use super::{DeviceAtomic, Stage};
use crate::Result;
use crate::memory::device::Device;
use crate::memory::{Span, Updater, ordering};
use crate::progress::{Poll, Wakeup};
use crate::route::region::{Payload, Region, Side};
use crate::route::{Action, Rmw, Runtime, Shape, Transfer, shm};

/// Carries out a transfer whose target is on this node.
pub(in crate::route) fn transfer(
    runtime: &Runtime,
    transfer: &Transfer<'_, 'static>,
) -> Result<()> {
    // The signal is checked first, so that a refused operation changes nothing.
    let signal = (transfer.signal)
        .map(|signal| Rmw::new(signal.word, signal.op))
        .transpose()?;
    let on_device = signal
        .as_ref()
        .map(|signal| device_atomic(runtime, signal))
        .transpose()?;
    let payload = Transfer {
        signal: None,
        ..*transfer
    };
    if payload.shape.bytes() != 0 && !shm::transfer(&payload) {
        move_payload(runtime, &payload)?;
    }
    match (signal, on_device.flatten()) {
        (_, Some(atomic)) => run_atomic(runtime, atomic).map(drop),
        (Some(signal), None) => {
            assert!(shm::rmw(&signal));
            Ok(())
        }
        (None, _) => Ok(()),
    }
}

fn move_payload(runtime: &Runtime, transfer: &Transfer<'_, 'static>) -> Result<()> {
    let (is_get, update) = (
        matches!(transfer.action, Action::Get),
        transfer.action.update(),
    );
    let remote = transfer.remote.on_device(runtime)?;
    if let Some((memory, address)) = &remote {
        update.map_or(Ok(()), |_| memory.check_atomics())?;
        if transfer
            .device
            .is_some_and(|device| std::ptr::eq(device, memory.device))
        {
            let (queue, local) = (memory.device.queue()?, transfer.local.addr() as u64);
            let ends = if is_get {
                [*address, local]
            } else {
                [local, *address]
            };
            // SAFETY: both sides of a `Transfer` are valid, and aligned if it accumulates. This GPU
            // reaches both, and its work is waited for below.
            let launched = unsafe { transfer.shape.enqueue(&queue, ends, update) };
            return runtime.complete(queue).and(launched);
        }
    }
    let pieces = match transfer.shape {
        Shape::Vector(vector) => 0..vector.count(),
        _ => 0..1,
    };
    let (side, skipped) = Side::of(transfer.shape, is_get, pieces.clone());
    let (segment, offset) = (
        &transfer.remote.target.segment(),
        transfer.remote.offset + skipped,
    );
    let (arena, action) = (&runtime.arena, transfer.action);
    let remote = match remote {
        Some(_) => Stage::requested(arena, segment, (offset, side), action)?.map(Payload::Staged),
        None => Region::requested(arena, segment, offset, side, action).map(Payload::InPlace),
    };
    let (local, remote) = (
        Payload::local(transfer, pieces),
        remote.expect("a transfer is valid"),
    );
    let owner = arena.block(transfer.remote.target.member.column().into());
    let updater = || Some(Updater::new(&owner.stripes, arena.base(), update?));
    // As between host windows, a load must not overtake an earlier store, nor a store a later one.
    ordering::before_read();
    let (from, to) = if is_get {
        (remote, local)
    } else {
        (local, remote)
    };
    runtime
        .pump(&from, &to, updater)
        .inspect(|()| ordering::after_operation())
}

/// Carries out an atomic on device memory on this node.
pub(in crate::route) fn rmw(runtime: &Runtime, rmw: &Rmw) -> Result<()> {
    let atomic = device_atomic(runtime, rmw)?.expect("the word is in device memory");
    run_atomic(runtime, atomic).map(|previous| rmw.deliver(previous))
}

fn device_atomic(runtime: &Runtime, rmw: &Rmw) -> Result<Option<DeviceAtomic>> {
    let (segment, fetches) = (&rmw.word.target.segment(), !rmw.previous.is_null());
    let new = || DeviceAtomic::new(&runtime.arena, (segment, rmw.word.offset), rmw.op, fetches);
    segment.is_on_device().then(new).transpose()
}

fn run_atomic(runtime: &Runtime, mut atomic: DeviceAtomic) -> Result<u64> {
    let mut previous = None;
    runtime.wait_for_device(atomic.device(), || {
        previous = atomic.poll()?;
        Ok(previous.is_some())
    })?;
    Ok(previous.expect("the wait is over"))
}

impl Runtime {
    /// Moves all of `from` into `to`, or accumulates it if `to` is in the arena and has an `updater`.
    fn pump<'a>(
        &self,
        from: &Payload,
        to: &Payload,
        updater: impl Fn() -> Option<Updater<'a>>,
    ) -> Result<()> {
        let (bytes, mut position) = (from.bytes(), 0);
        let store = |position, packed: Span| match (to, updater()) {
            (Payload::Staged(to), _) => {
                to.write(position, packed.len(), |room| _ = room.copy_from(packed))
            }
            (Payload::InPlace(to), updater) => {
                to.store(position, packed, updater);
                Ok(packed.len())
            }
            (Payload::Copied(..), _) => unreachable!("a destination is no copy"),
        };
        let mut poll = |_| {
            let start = position;
            while position < bytes {
                let moved = match (from, to) {
                    (Payload::Staged(from), _) => from
                        .read(position, |packed| store(position, packed))?
                        .unwrap_or(Ok(0))?,
                    (_, Payload::Staged(to)) => {
                        to.write(position, bytes - position, |room| from.pack(position, room))?
                    }
                    _ => unreachable!("one side is in device memory"),
                };
                if moved == 0 {
                    break;
                }
                position += moved;
            }
            let is_complete = match to {
                Payload::Staged(to) => to.flush().and_then(|()| to.is_complete())?,
                _ => true,
            };
            Ok(match position {
                _ if position == bytes && is_complete => Poll::Ready,
                _ if position > start => Poll::Progress,
                _ => Poll::Idle,
            })
        };
        (self.waiter).wait(
            Wakeup::Silent,
            &|| "a copy to or from its GPU".to_owned(),
            &mut poll,
        )
    }

    /// Copies `host` to the destination of `shape` at `address`, or from its source there if `host`
    /// is writable and `downloads`. The shape is no vector, and as long as `host`.
    ///
    /// # Safety
    /// That side is valid on `device`.
    pub(crate) unsafe fn copy_with_device(
        &self,
        (device, address, shape): (&'static Device, u64, Shape),
        host: Span,
        downloads: bool,
    ) -> Result<()> {
        assert_eq!(shape.bytes(), host.len());
        let (side, skipped) = Side::of(shape, downloads, 0..1);
        let address = address.wrapping_add(skipped as u64);
        // SAFETY: both are valid during this call, and are dropped before it returns.
        let (stage, region) = unsafe {
            (
                Stage::new(device, (address, side), None, None),
                Region::of(host, !downloads),
            )
        };
        let (stage, region) = (Payload::Staged(stage), Payload::InPlace(region));
        let (from, to) = if downloads {
            (stage, region)
        } else {
            (region, stage)
        };
        self.pump(&from, &to, || None)
    }
}
