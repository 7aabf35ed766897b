//! Fences, atomics and notifications.

use std::ffi::{c_int, c_long};
use std::sync::atomic::{AtomicI32, Ordering, fence};

use farspan::raw::{self, Allocation, AtomicOp, Contents, Mode};
use farspan::{Atomic, Result, Team};

use crate::argument;
use crate::library::Library;
use crate::transfer::Address;

#[inline(always)]
unsafe fn read_modify_write(
    op: c_int,
    local: Address,
    remote: Address,
    value: c_int,
    target: c_int,
) -> Result<()> {
    let library = Library::get()?;
    let word = library.memory.place(remote, target)?;
    argument::not_null("local", local)?;
    // SAFETY: the caller's promise.
    unsafe {
        // A call in each arm makes the operation a constant.
        macro_rules! apply {
            ($atomic:expr) => {
                raw::atomic(
                    library.team(),
                    raw::Rmw::from_raw(word, AtomicOp::from($atomic), local)?,
                    Mode::Blocking,
                )
                .map(drop)
            };
        }
        match op {
            0 => apply!(Atomic::Add(value)),
            1 => apply!(Atomic::Add(c_long::from(value))),
            2 => apply!(Atomic::Set(local.cast::<c_int>().read_unaligned())),
            3 => apply!(Atomic::Set(local.cast::<c_long>().read_unaligned())),
            _ => Err(invalid!("there is no read-modify-write operation {op}")),
        }
    }
}

/// What a rank counts for each other rank. The counts wrap.
#[repr(C)]
struct Counts {
    /// First, because the other rank adds to it.
    received: AtomicI32,
    awaited: AtomicI32,
    sent: AtomicI32,
}

/// The [`Counts`] of every pair. Only those in use take memory.
pub struct Notifications(Allocation);

impl Notifications {
    /// Collective.
    pub fn new(world: &Team) -> Result<Self> {
        raw::allocate(
            world,
            world.size() * size_of::<Counts>(),
            Contents::LazyZero,
        )
        .map(Self)
    }

    fn counts(&self, rank: usize) -> &Counts {
        // SAFETY: the part has counts for every rank, which are atomics and start as zeros.
        &(unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.ranks()) })[rank]
    }
}

fn advance(count: &AtomicI32) -> c_int {
    count.fetch_add(1, Ordering::Relaxed).wrapping_add(1)
}

fn notify(target: c_int) -> Result<c_int> {
    let library = Library::get()?;
    let (world, target) = (library.team(), library.rank(target)?);
    // Only an operation that has been waited for is sure to take effect before a later one.
    raw::wait_rank(world, target)?;
    let received = library
        .notifications
        .0
        .target(target)?
        .at(world.rank() * size_of::<Counts>());
    let count = raw::Rmw::new(received, Atomic::Add(1).into())?;
    raw::atomic(world, count, Mode::Blocking)?;
    Ok(advance(&library.notifications.counts(target).sent))
}

fn await_notification(source: c_int, awaited: &mut c_int) -> Result<c_int> {
    let library = Library::get()?;
    let counts = library.notifications.counts(library.rank(source)?);
    let (wanted, mut received) = (advance(&counts.awaited), 0);
    let what = || format!("notification {wanted} from rank {source}");
    raw::wait_local(library.team(), &what, || {
        received = counts.received.load(Ordering::Acquire);
        received.wrapping_sub(wanted) >= 0
    })?;
    raw::saw(library.team(), &counts.received);
    *awaited = wanted;
    Ok(received)
}

fn order_own_accesses() -> Result<()> {
    fence(Ordering::SeqCst);
    Ok(())
}

exports! { "P":
    fn ARMCI_Fence(target: c_int) = {
        let library = Library::get()?;
        library.team().fence(library.rank(target)?)
    };
    fn ARMCI_AllFence() = Library::get()?.team().fence_all();
    fn ARMCI_Barrier() = Library::get()?.team().barrier();
    fn ARMCI_Access_begin(_address: Address) = order_own_accesses();
    fn ARMCI_Access_end(_address: Address) = order_own_accesses();
    fn ARMCI_Rmw(op: c_int, local: Address, remote: Address, value: c_int, target: c_int) -> c_int
        = read_modify_write(op, local, remote, value, target);
}

exports! { "p":
    fn armci_notify(target: c_int) -> c_int = notify(target);
    fn armci_notify_wait(source: c_int, awaited: *mut c_int) -> c_int
        = await_notification(source, awaited.as_mut().unwrap_or(&mut 0));
}
