//! Handles, fences and notifications.

use std::ffi::c_int;
use std::sync::atomic::{Ordering, fence};

use farspan::raw::{self, Ticket};
use farspan::{Result, Team};

use crate::argument::{Address, Pointer};
use crate::handle::Handle;
use crate::library::Library;

#[inline(always)]
fn world() -> Result<&'static Team> {
    Ok(Library::get()?.team())
}

#[inline(always)]
fn rank(rank: c_int) -> Result<usize> {
    Library::get()?.rank(rank)
}

fn order_own_accesses() -> Result<()> {
    fence(Ordering::SeqCst);
    Ok(())
}

exports! { "P":
    fn ARMCI_INIT_HANDLE(handle: Handle) = handle.write(Ticket::DONE, false);
    fn ARMCI_SET_AGGREGATE_HANDLE(handle: Handle) = handle.set_aggregate(true);
    fn ARMCI_UNSET_AGGREGATE_HANDLE(handle: Handle) = handle.set_aggregate(false);

    fn ARMCI_Wait(handle: Handle) -> c_int = handle.wait(world()?);
    fn ARMCI_Test(handle: Handle) -> c_int = Ok(c_int::from(!handle.test(world()?)?));
    fn ARMCI_WaitAll() -> c_int = raw::wait(world()?, Ticket::ALL);
    fn ARMCI_WaitProc(target: c_int) -> c_int = raw::wait_rank(world()?, rank(target)?);
    fn ARMCIX_Progress() = raw::test(world()?, Ticket::ALL).map(drop);

    fn ARMCI_Fence(target: c_int) = {
        let library = Library::get()?;
        library.team().fence(library.rank(target)?)
    };
    fn ARMCI_AllFence() = world()?.fence_all();
    fn ARMCI_Barrier() = world()?.barrier();
    fn ARMCI_Access_begin(_address: Address) = order_own_accesses();
    fn ARMCI_Access_end(_address: Address) = order_own_accesses();
}

// C sees the counts wrap around.
exports! { "p":
    fn armci_notify(target: c_int) -> c_int
        = Ok(Library::get()?.notifications.send(world()?, rank(target)?)? as c_int);
    fn armci_notify_wait(source: c_int, awaited: Pointer<c_int>) -> c_int = {
        let (wanted, received) = Library::get()?.notifications.wait(world()?, rank(source)?)?;
        if !awaited.is_null() {
            awaited.write("awaited", wanted as c_int)?;
        }
        Ok(received as c_int)
    };
}
