//! The calls to MPI: its life, the communicators that programs see, and two-sided messages.
//!
//! MPI's default error handler ends the job, so return codes carry no news.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use farspan::Result;
use farspan::mpi::ffi;

/// The answer of an MPI function that has one `int` result.
fn ask(query: impl FnOnce(*mut c_int) -> c_int) -> c_int {
    let mut answer = 0;
    query(&raw mut answer);
    answer
}

fn is_initialized() -> bool {
    // SAFETY: allowed at any time.
    ask(|flag| unsafe { ffi::MPI_Initialized(flag) }) != 0
}

fn is_running() -> bool {
    // SAFETY: allowed at any time.
    is_initialized() && ask(|flag| unsafe { ffi::MPI_Finalized(flag) }) == 0
}

/// Starts MPI unless the program has, and says whether it did.
pub fn initialize() -> bool {
    let starts = !is_initialized();
    if starts {
        // SAFETY: MPI has not been started, and accepts null arguments.
        ask(|level| unsafe {
            ffi::MPI_Init_thread(null_mut(), null_mut(), ffi::RSMPI_THREAD_MULTIPLE, level)
        });
    }
    starts
}

/// Ends MPI unless the program has.
pub fn finalize() {
    if is_running() {
        // SAFETY: MPI is running.
        unsafe { ffi::MPI_Finalize() };
    }
}

/// Has `MPI_Finalize` begin by calling `hook`. MPI is running.
pub fn before_finalize(hook: fn()) {
    unsafe extern "C" fn run(
        _: ffi::MPI_Comm,
        _: c_int,
        hook: *mut c_void,
        _: *mut c_void,
    ) -> c_int {
        // SAFETY: the attribute's value is the function stored below.
        unsafe { std::mem::transmute::<*mut c_void, fn()>(hook)() };
        0
    }
    // SAFETY: MPI deletes the attributes of `MPI_COMM_SELF` while it still works in full.
    unsafe {
        let mut key =
            ask(|key| ffi::MPI_Comm_create_keyval(Some(keep), Some(run), key, null_mut()));
        ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, hook as *mut c_void);
        ffi::MPI_Comm_free_keyval(&mut key);
    }
}

/// An attribute's copy function that does not copy.
unsafe extern "C" fn keep(
    _: ffi::MPI_Comm,
    _: c_int,
    _: *mut c_void,
    _: *mut c_void,
    _: *mut c_void,
    copied: *mut c_int,
) -> c_int {
    // SAFETY: MPI passes a place for the answer.
    unsafe { *copied = 0 };
    0
}

/// Ends every rank, running no exit handlers: they might wait for other ranks.
pub fn end_job(status: c_int) -> ! {
    // SAFETY: a null stream means every open one, and MPI is called only while it runs.
    unsafe {
        libc::fflush(null_mut());
        if is_running() {
            // Launchers stop forwarding output at an abort, and may lose the message before it.
            std::thread::sleep(std::time::Duration::from_millis(50));
            ffi::MPI_Abort(ffi::RSMPI_COMM_WORLD, status);
        }
        libc::_exit(status)
    }
}

/// A communicator, or `MPI_COMM_NULL`. Its methods need a live one.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(transparent)]
pub struct Comm(pub ffi::MPI_Comm);

// SAFETY: the handle is a plain value; keeping to MPI's thread level is the program's part.
unsafe impl Send for Comm {}
// SAFETY: as above.
unsafe impl Sync for Comm {}

impl Comm {
    pub fn null() -> Self {
        // SAFETY: a constant.
        Self(unsafe { ffi::RSMPI_COMM_NULL })
    }

    pub fn world() -> Result<Self> {
        if !is_running() {
            return Err(invalid!("MPI is not initialized, or already finalized"));
        }
        // SAFETY: a constant.
        Ok(Self(unsafe { ffi::RSMPI_COMM_WORLD }))
    }

    pub fn rank(self) -> usize {
        // SAFETY: the communicator is live.
        ask(|rank| unsafe { ffi::MPI_Comm_rank(self.0, rank) }) as usize
    }

    pub fn size(self) -> usize {
        // SAFETY: the communicator is live.
        ask(|size| unsafe { ffi::MPI_Comm_size(self.0, size) }) as usize
    }

    /// Collective.
    pub fn duplicate(self) -> Self {
        let mut new = Self::null();
        // SAFETY: the communicator is live.
        unsafe { ffi::MPI_Comm_dup(self.0, &mut new.0) };
        new
    }

    /// Collective over `ranks` alone, which are distinct ranks of this one and include the caller.
    pub fn include(self, ranks: &[c_int]) -> Self {
        let mut new = Self::null();
        // SAFETY: the communicator is live, and the list has the length given.
        unsafe {
            let (mut all, mut some) = (ffi::RSMPI_GROUP_NULL, ffi::RSMPI_GROUP_NULL);
            ffi::MPI_Comm_group(self.0, &mut all);
            ffi::MPI_Group_incl(all, ranks.len() as c_int, ranks.as_ptr(), &mut some);
            ffi::MPI_Comm_create_group(self.0, some, 0, &mut new.0);
            ffi::MPI_Group_free(&mut some);
            ffi::MPI_Group_free(&mut all);
        }
        new
    }

    /// Collective. No copy of the handle is used afterwards.
    pub fn free(mut self) {
        // SAFETY: the communicator is live.
        unsafe { ffi::MPI_Comm_free(&mut self.0) };
    }

    /// Collective.
    pub fn barrier(self) {
        // SAFETY: the communicator is live.
        unsafe { ffi::MPI_Barrier(self.0) };
    }

    /// Collective. Fills `all` with every rank's `mine`.
    pub fn all_gather(self, mine: &[u8], all: &mut [u8]) {
        assert_eq!(all.len(), mine.len() * self.size());
        let (count, from, into) = (mine.len() as c_int, mine.as_ptr(), all.as_mut_ptr());
        // SAFETY: the communicator is live, and both buffers have the lengths given.
        unsafe {
            let byte = ffi::RSMPI_UINT8_T;
            ffi::MPI_Allgather(from.cast(), count, byte, into.cast(), count, byte, self.0);
        }
    }

    /// Collective. From rank 0. The length fits an `int`, here and below.
    pub fn broadcast(self, data: &mut [u8]) {
        let (count, data) = (data.len() as c_int, data.as_mut_ptr().cast());
        // SAFETY: the communicator is live, and the buffer has the length given.
        unsafe { ffi::MPI_Bcast(data, count, ffi::RSMPI_UINT8_T, 0, self.0) };
    }

    pub fn send(self, data: &[u8], to: usize, tag: c_int) {
        let (count, data) = (data.len() as c_int, data.as_ptr().cast());
        // SAFETY: the communicator is live, and the buffer has the length given.
        unsafe { ffi::MPI_Send(data, count, ffi::RSMPI_UINT8_T, to as c_int, tag, self.0) };
    }

    /// Receives from one rank or from any, and returns the sender and the length.
    pub fn receive(
        self,
        room: &mut [u8],
        from: Option<usize>,
        tag: c_int,
    ) -> Result<(c_int, c_int)> {
        // SAFETY: the communicator is live, a zeroed status is valid, and the message fits.
        unsafe {
            let (byte, mut message) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_MESSAGE_NULL);
            let mut status: ffi::MPI_Status = std::mem::zeroed();
            let from = from.map_or(ffi::RSMPI_ANY_SOURCE, |from| from as c_int);
            ffi::MPI_Mprobe(from, tag, self.0, &mut message, &mut status);
            let bytes = ask(|count| ffi::MPI_Get_count(&status, byte, count));
            let sender = status.MPI_SOURCE;
            if bytes as usize > room.len() {
                return Err(invalid!("the message from rank {sender} has {bytes} bytes"));
            }
            ffi::MPI_Mrecv(
                room.as_mut_ptr().cast(),
                bytes,
                byte,
                &mut message,
                &mut status,
            );
            Ok((sender, bytes))
        }
    }
}

/// Whether `colour` is `MPI_UNDEFINED`.
pub fn is_undefined(colour: c_int) -> bool {
    // SAFETY: a constant.
    colour == unsafe { ffi::RSMPI_UNDEFINED }
}
