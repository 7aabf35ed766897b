//! Starting and ending the library.

use std::ffi::{c_char, c_int};
use std::sync::Once;

use farspan::Result;
use farspan::raw::mpi::{self, Comm};

use crate::argument::Text;
use crate::export::abort;
use crate::library::Library;

fn initialize(parent: Option<Comm>) -> Result<()> {
    static HOOK: Once = Once::new();
    Library::initialize(parent)?;
    let mut hooked = Ok(());
    // SAFETY: `ARMCI_Init` counts as an MPI call, so the program lets this thread make one.
    HOOK.call_once(|| hooked = unsafe { mpi::before_finalize(finalize_with_mpi) });
    hooked
}

fn finalize_both() -> Result<()> {
    Library::finalize(usize::MAX)?;
    // SAFETY: the program has asked for `MPI_Finalize`, and the library's communicators are gone.
    unsafe { mpi::finalize() }
}

/// A program that leaves out `ARMCI_Finalize` must go on serving the others until all are done.
fn finalize_with_mpi() {
    if let Err(error) = Library::finalize(usize::MAX) {
        abort(&format!("MPI_Finalize: {error}"), 1);
    }
}

fn give_up(message: String, code: c_int) -> Result<()> {
    abort(&message, code)
}

type Arguments = *mut *mut *mut c_char;

exports! { "P":
    fn ARMCI_Init() -> c_int = initialize(None);
    fn ARMCI_Init_args(_argc: *mut c_int, _argv: Arguments) -> c_int = initialize(None);
    fn ARMCI_Init_thread(_level: c_int) -> c_int = initialize(None);
    fn ARMCI_Init_thread_comm(_level: c_int, comm: Comm) -> c_int = initialize(Some(comm));
    // Global Arrays goes on only if this is not zero.
    fn ARMCI_Init_mpi_comm(comm: Comm) -> c_int = initialize(Some(comm)).map(|()| 1);
    fn ARMCI_Initialized() -> c_int = Ok(c_int::from(Library::get().is_ok()));
    fn ARMCI_Finalize() -> c_int = Library::finalize(1);
    // The system takes back everything that a job holds, however it ends.
    fn ARMCI_Cleanup() = Ok(());
    fn ARMCI_Error(message: Text, code: c_int)
        = give_up(format!("ARMCI_Error: {} (code {code})", message.read().unwrap_or_default()), code);
}

exports! { "p":
    fn armci_msg_init(_argc: *mut c_int, _argv: Arguments) = mpi::initialize().map(drop);
    fn armci_msg_finalize() = finalize_both();
    fn armci_msg_abort(code: c_int) = give_up(format!("armci_msg_abort({code})"), code);
}
