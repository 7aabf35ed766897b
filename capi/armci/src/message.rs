//! Rank numbers and two-sided messages. Like classic ARMCI's, they need only MPI to be running.

use std::ffi::c_int;
use std::sync::LazyLock;
use std::time::Instant;

use farspan::Result;
use farspan::raw::mpi::Comm;

use crate::argument::{self, Pointer};
use crate::group::mpi_world;
use crate::library::Library;

fn comm() -> Result<Comm> {
    Library::get().map_or_else(|_| mpi_world(), |library| library.groups.world.comm())
}

/// This rank's number, and how many there are. Any thread may ask while ARMCI runs.
fn standing() -> Result<(c_int, c_int)> {
    let (rank, size) = match Library::get() {
        Ok(library) => (library.team().rank(), library.team().size()),
        Err(_) => (mpi_world()?.rank()?, mpi_world()?.size()?),
    };
    Ok((rank as c_int, size as c_int))
}

pub fn send(tag: c_int, data: &[u8], target: c_int) -> Result<()> {
    let comm = comm()?;
    argument::size("tag", tag)?;
    comm.send(data, argument::rank(target, comm.size()?)?, tag)
}

/// Returns the sender, and stores the length in `bytes` unless that is null.
pub fn receive(
    tag: c_int,
    room: &mut [u8],
    bytes: Pointer<c_int>,
    source: Option<c_int>,
) -> Result<c_int> {
    let comm = comm()?;
    let source = source
        .map(|source| argument::rank(source, comm.size()?))
        .transpose()?;
    let (sender, received) = comm.receive(room, source, tag)?;
    if !bytes.is_null() {
        bytes.write("bytes", received)?;
    }
    Ok(sender)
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
        Err(_) => mpi_world()?.barrier(),
    };
}
