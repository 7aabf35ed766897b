//! Rank numbers and two-sided messages. Like classic ARMCI's, they need only MPI to be running.

use std::ffi::c_int;
use std::sync::LazyLock;
use std::time::Instant;

use farspan::Result;

use crate::argument;
use crate::comm::Comm;
use crate::library::Library;
use crate::transfer::Address;

fn comm() -> Result<Comm> {
    Library::get().map_or_else(|_| Comm::world(), |library| library.world.comm())
}

/// This rank's number, and how many there are. Any thread may ask while ARMCI runs.
fn standing() -> Result<(c_int, c_int)> {
    let (rank, size) = match Library::get() {
        Ok(library) => (library.team().rank(), library.team().size()),
        Err(_) => Comm::world().map(|comm| (comm.rank(), comm.size()))?,
    };
    Ok((rank as c_int, size as c_int))
}

unsafe fn send(tag: c_int, buffer: Address, bytes: c_int, target: c_int) -> Result<()> {
    let comm = comm()?;
    argument::size("tag", tag)?;
    // SAFETY: the caller's promise.
    let data = unsafe { argument::array("buffer", buffer, argument::size("bytes", bytes)?)? };
    comm.send(data, argument::rank(target, comm.size())?, tag);
    Ok(())
}

/// Returns the sender.
unsafe fn receive(
    tag: c_int,
    buffer: Address,
    room: c_int,
    bytes: *mut c_int,
    source: Option<c_int>,
) -> Result<c_int> {
    let comm = comm()?;
    let source = source
        .map(|source| argument::rank(source, comm.size()))
        .transpose()?;
    // SAFETY: the caller's promise.
    unsafe {
        let room = argument::array_mut("buffer", buffer, argument::size("room", room)?)?;
        let (sender, received) = comm.receive(room, source, tag)?;
        if let Some(bytes) = bytes.as_mut() {
            *bytes = received;
        }
        Ok(sender)
    }
}

fn seconds() -> f64 {
    static FIRST_CALL: LazyLock<Instant> = LazyLock::new(Instant::now);
    FIRST_CALL.elapsed().as_secs_f64()
}

exports! { "p":
    fn armci_msg_me() -> c_int = Ok(standing()?.0);
    fn armci_msg_nproc() -> c_int = Ok(standing()?.1);
    fn armci_timer() -> f64 = Ok(seconds());
    fn armci_msg_barrier() = match Library::get() {
        Ok(library) => library.team().barrier(),
        Err(_) => Comm::world().map(Comm::barrier),
    };

    fn armci_msg_snd(tag: c_int, buffer: Address, bytes: c_int, target: c_int)
        = send(tag, buffer, bytes, target);
    fn armci_msg_rcv(tag: c_int, buffer: Address, room: c_int, bytes: *mut c_int, source: c_int)
        = receive(tag, buffer, room, bytes, Some(source)).map(drop);
    fn armci_msg_rcvany(tag: c_int, buffer: Address, room: c_int, bytes: *mut c_int) -> c_int
        = receive(tag, buffer, room, bytes, None);
}
