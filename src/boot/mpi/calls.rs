//! Checked wrappers of the MPI calls that start-up and the C libraries need.
//!
//! A program may have set `MPI_ERRORS_RETURN`, which our communicators inherit, so every return
//! code is checked. Every call that waits for other ranks is under `FARSPAN_TIMEOUT`.

use std::ffi::{c_int, c_void};
use std::io;
use std::ptr::null_mut;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use mpi::ffi;

use crate::boot::{name_ranks, process, watchdog};
use crate::{Error, Options, Result};

/// Turns the `code` that the MPI function `name` returned into an error with MPI's own text.
pub(crate) fn check(name: &str, code: c_int) -> io::Result<()> {
    if code == ffi::MPI_SUCCESS as c_int {
        return Ok(());
    }
    let (mut text, mut length) = (vec![0_u8; ffi::MPI_MAX_ERROR_STRING as usize + 1], 0);
    // SAFETY: the buffer holds MPI's longest text. If the call fails, the text stays empty.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut length) };
    let text = String::from_utf8_lossy(&text[..length as usize]);
    Err(io::Error::other(format!(
        "{name} failed with code {code}: {text}"
    )))
}

/// Calls an MPI function and checks its code.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        check(stringify!($function), ffi::$function($($argument),*))
    };
}

/// As `call`, for a function whose last argument receives an `int`, which is returned.
macro_rules! query {
    ($function:ident($($argument:expr),*)) => {{
        let mut answer: c_int = 0;
        call!($function($($argument,)* &mut answer)).map(|()| answer)
    }};
}

pub(in crate::boot) fn is_initialized() -> bool {
    // SAFETY: MPI allows this query at any time, on any thread.
    unsafe { query!(MPI_Initialized()) }.is_ok_and(|flag| flag != 0)
}

pub(super) fn is_running() -> bool {
    // SAFETY: MPI allows this query at any time, on any thread.
    is_initialized() && unsafe { query!(MPI_Finalized()) }.is_ok_and(|flag| flag == 0)
}

/// Starts MPI and has the process call `at_exit` when it exits, unless another thread has just
/// started it. The `mpi` crate's lock keeps that apart. Returns whether this call did.
pub(super) fn start(at_exit: extern "C" fn()) -> Result<bool> {
    let universe = mpi::initialize_with_threading(mpi::Threading::Multiple);
    if universe.map(std::mem::forget).is_none() {
        return Ok(false);
    } else if !is_running() {
        return Err(Error::Start("MPI_Init_thread failed".to_owned()));
    }
    // SAFETY: the library that holds `at_exit` is never unloaded.
    unsafe { libc::atexit(at_exit) };
    Ok(true)
}

/// Collective. Ends MPI unless the program has.
pub fn finalize() -> Result<()> {
    if is_running() {
        // SAFETY: MPI is running.
        let finalize = || unsafe { call!(MPI_Finalize()) };
        watchdog::start_or_end(*TIMEOUT, None, "call MPI_Finalize", &|| {}, finalize)?;
    }
    Ok(())
}

/// Has `MPI_Finalize` begin by calling `hook`, while MPI still works in full.
pub fn before_finalize(hook: fn()) -> Result<()> {
    type Value = *mut c_void;
    unsafe extern "C" fn on_delete(_: ffi::MPI_Comm, _: c_int, hook: Value, _: Value) -> c_int {
        // SAFETY: MPI passes the attribute's value, which is the function stored below.
        unsafe { std::mem::transmute::<Value, fn()>(hook)() };
        0
    }
    unsafe extern "C" fn on_copy(
        _: ffi::MPI_Comm,
        _: c_int,
        _: Value,
        _: Value,
        _: Value,
        is_copied: *mut c_int,
    ) -> c_int {
        // SAFETY: MPI passes a valid `int` for the answer.
        unsafe { *is_copied = 0 };
        0
    }
    Comm::world()?;
    // SAFETY: MPI is running, and the two callbacks have the signatures that it prescribes.
    unsafe {
        let (mut key, value) = (0, hook as Value);
        let (copy, delete) = (Some(on_copy as _), Some(on_delete as _));
        call!(MPI_Comm_create_keyval(copy, delete, &mut key, null_mut()))?;
        call!(MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, value))?;
        Ok(call!(MPI_Comm_free_keyval(&mut key))?)
    }
}

/// Asks MPI, if it is running, to end every rank.
pub(super) fn abort(status: c_int) {
    if is_running() {
        // Launchers stop forwarding output at an abort, and may lose the message before it.
        std::thread::sleep(Duration::from_millis(50));
        // SAFETY: MPI is running. If the call fails, the caller still ends this process.
        unsafe { ffi::MPI_Abort(ffi::RSMPI_COMM_WORLD, status) };
    }
}

/// Ends every rank, running no exit handlers: they might wait for other ranks.
pub fn end_job(status: c_int) -> ! {
    process::exit(status, || abort(status))
}

/// Whether `colour` is `MPI_UNDEFINED`.
pub fn is_undefined(colour: c_int) -> bool {
    // SAFETY: this static is a constant.
    colour == unsafe { ffi::RSMPI_UNDEFINED }
}

/// The thread level of an MPI that is running.
pub(super) fn thread_level() -> Result<mpi::Threading> {
    // SAFETY: MPI allows this query on any thread.
    Ok(unsafe { query!(MPI_Query_thread()) }?.into())
}

/// Whether this thread initialized the MPI that is running.
pub(super) fn is_main_thread() -> Result<bool> {
    // SAFETY: MPI allows this query on any thread.
    Ok(unsafe { query!(MPI_Is_thread_main()) }? != 0)
}

/// The time-out for MPI calls that are made outside a job's own start and end.
pub(super) static TIMEOUT: LazyLock<Option<Duration>> =
    LazyLock::new(|| Options::from_env().ok()?.timeout);

/// Runs a `call` that waits for other ranks. `what` completes the sentence "waiting for ...".
fn timed<R>(what: &(dyn Fn() -> String + Sync), call: impl FnOnce() -> R) -> R {
    let rank = TIMEOUT.and_then(|_| Comm::world().and_then(Comm::rank).ok());
    watchdog::run(*TIMEOUT, rank, what, &|| abort(1), call)
}

/// A communicator, or `MPI_COMM_NULL`. Its methods need a live one, and a thread that MPI's thread
/// level allows to call. Lengths fit an `int`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(transparent)]
pub struct Comm(pub(crate) ffi::MPI_Comm);

// SAFETY: the handle is a plain value that MPI accepts from any thread of the process.
unsafe impl Send for Comm {}
// SAFETY: the handle is never changed through a shared reference.
unsafe impl Sync for Comm {}

impl Comm {
    /// `MPI_COMM_NULL`.
    pub(crate) fn null() -> Self {
        // SAFETY: this static is a constant.
        Self(unsafe { ffi::RSMPI_COMM_NULL })
    }

    /// `MPI_COMM_WORLD`, if MPI is running.
    pub(crate) fn world() -> Result<Self> {
        let stopped = || Error::invalid("MPI is not initialized, or already finalized");
        // SAFETY: this static is a constant.
        let world = Self(unsafe { ffi::RSMPI_COMM_WORLD });
        is_running().then_some(world).ok_or_else(stopped)
    }

    /// The caller's rank.
    pub fn rank(self) -> Result<usize> {
        // SAFETY: the communicator is live.
        Ok(unsafe { query!(MPI_Comm_rank(self.0)) }? as usize)
    }

    /// The number of ranks.
    pub fn size(self) -> Result<usize> {
        // SAFETY: the communicator is live.
        Ok(unsafe { query!(MPI_Comm_size(self.0)) }? as usize)
    }

    pub(crate) fn is_intercommunicator(self) -> Result<bool> {
        // SAFETY: the communicator is live.
        Ok(unsafe { query!(MPI_Comm_test_inter(self.0)) }? != 0)
    }

    /// What `other` calls the rank that this one's messages call `peer`, or each such rank.
    pub(crate) fn peers_in(self, other: Self, peer: Option<c_int>) -> Result<Vec<Option<u32>>> {
        // SAFETY: both communicators are live, each group is made before it is used, and the lists
        // are equally long and hold only ranks of the group.
        unsafe {
            let (mut ours, mut theirs) = (ffi::RSMPI_GROUP_NULL, ffi::RSMPI_GROUP_NULL);
            match self.is_intercommunicator()? {
                true => call!(MPI_Comm_remote_group(self.0, &mut ours))?,
                false => call!(MPI_Comm_group(self.0, &mut ours))?,
            }
            call!(MPI_Comm_group(other.0, &mut theirs))?;
            let all = 0..query!(MPI_Group_size(ours))?;
            let ranks: Vec<_> = match peer {
                Some(peer) => all.contains(&peer).then_some(peer).into_iter().collect(),
                None => all.collect(),
            };
            let (count, mut found) = (ranks.len() as c_int, ranks.clone());
            call!(MPI_Group_translate_ranks(
                ours,
                count,
                ranks.as_ptr(),
                theirs,
                found.as_mut_ptr()
            ))?;
            call!(MPI_Group_free(&mut ours))?;
            call!(MPI_Group_free(&mut theirs))?;
            Ok(found
                .into_iter()
                .map(|rank| (!is_undefined(rank)).then_some(rank as u32))
                .collect())
        }
    }

    /// Collective. A new communicator of the same ranks.
    pub fn duplicate(self) -> Result<Self> {
        let mut new = Self::null();
        // SAFETY: the communicator is live.
        let duplicate = || unsafe { call!(MPI_Comm_dup(self.0, &mut new.0)) };
        timed(&|| "MPI_Comm_dup".into(), duplicate)?;
        Ok(new)
    }

    /// Collective over `ranks` alone, which are distinct ranks of this one and include the caller.
    pub fn include(self, ranks: &[c_int]) -> Result<Self> {
        let mut new = Self::null();
        let what = || {
            let ranks = name_ranks(ranks.iter().map(|&rank| rank as usize));
            format!("a group of {ranks}: all must list the same ranks in the same order")
        };
        // SAFETY: the communicator is live, each group is made before it is used, and the list has
        // the length given.
        timed(&what, || unsafe {
            let (mut all, mut some) = (ffi::RSMPI_GROUP_NULL, ffi::RSMPI_GROUP_NULL);
            let count = ranks.len() as c_int;
            call!(MPI_Comm_group(self.0, &mut all))?;
            call!(MPI_Group_incl(all, count, ranks.as_ptr(), &mut some))?;
            call!(MPI_Comm_create_group(self.0, some, 0, &mut new.0))?;
            call!(MPI_Group_free(&mut some))?;
            call!(MPI_Group_free(&mut all))
        })?;
        Ok(new)
    }

    /// Collective.
    ///
    /// # Safety
    /// The library made this communicator, and no copy of the handle is used afterwards.
    pub unsafe fn free(mut self) -> Result<()> {
        // SAFETY: the communicator is live.
        let free = || unsafe { call!(MPI_Comm_free(&mut self.0)) };
        Ok(timed(&|| "MPI_Comm_free".into(), free)?)
    }

    /// Collective.
    pub fn barrier(self) -> Result<()> {
        // SAFETY: the communicator is live.
        let barrier = || unsafe { call!(MPI_Barrier(self.0)) };
        Ok(timed(&|| "MPI_Barrier".into(), barrier)?)
    }

    /// Collective. Fills `all` with every rank's `mine`.
    pub fn all_gather(self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        assert_eq!(all.len(), mine.len() * self.size()?);
        let (count, from, into) = (mine.len() as c_int, mine.as_ptr(), all.as_mut_ptr());
        // SAFETY: the communicator is live, and both buffers have the lengths given.
        Ok(timed(&|| "MPI_Allgather".into(), || unsafe {
            let (byte, from, into) = (ffi::RSMPI_UINT8_T, from.cast(), into.cast());
            call!(MPI_Allgather(from, count, byte, into, count, byte, self.0))
        })?)
    }

    /// Collective. Gives all ranks the `data` of rank 0.
    pub fn broadcast(self, data: &mut [u8]) -> Result<()> {
        let (count, data) = (data.len() as c_int, data.as_mut_ptr().cast());
        // SAFETY: the communicator is live, and the buffer has the length given.
        let broadcast = || unsafe { call!(MPI_Bcast(data, count, ffi::RSMPI_UINT8_T, 0, self.0)) };
        Ok(timed(&|| "MPI_Bcast".into(), broadcast)?)
    }

    /// Collective. The least of all ranks' values. It sleeps where a blocking call would spin,
    /// because other ranks may have long work of their own to finish first.
    pub(super) fn minimum(self, mine: i32) -> Result<i32> {
        let (mut least, started) = (mine, Instant::now());
        let (from, into) = ((&raw const mine).cast(), (&raw mut least).cast());
        // SAFETY: the communicator is live, and both numbers outlive the request.
        unsafe {
            let (kind, op) = (ffi::RSMPI_INT32_T, ffi::RSMPI_MIN);
            let (request, status) = (&mut { ffi::RSMPI_REQUEST_NULL }, ffi::RSMPI_STATUS_IGNORE);
            call!(MPI_Iallreduce(from, into, 1, kind, op, self.0, request))?;
            let mut is_complete = 0;
            while is_complete == 0 {
                std::thread::sleep((started.elapsed() / 8).min(Duration::from_millis(1)));
                call!(MPI_Test(request, &mut is_complete, status))?;
            }
        }
        Ok(least)
    }

    /// Returns once `data` is reusable.
    pub fn send(self, data: &[u8], to: usize, tag: c_int) -> Result<()> {
        let what = || format!("rank {to} to receive a message with tag {tag}");
        let (count, data, to) = (data.len() as c_int, data.as_ptr().cast(), to as c_int);
        // SAFETY: the communicator is live, and the buffer has the length given.
        let send = || unsafe { call!(MPI_Send(data, count, ffi::RSMPI_UINT8_T, to, tag, self.0)) };
        Ok(timed(&what, send)?)
    }

    /// Receives from one rank or from any, and returns the sender and the length.
    pub fn receive(
        self,
        room: &mut [u8],
        from: Option<usize>,
        tag: c_int,
    ) -> Result<(c_int, c_int)> {
        let sender = || from.map_or("any rank".to_owned(), |from| format!("rank {from}"));
        let what = || format!("a message with tag {tag} from {}", sender());
        // SAFETY: the communicator is live, a zeroed status is valid, and the message is received
        // only if it fits.
        timed(&what, || unsafe {
            let (byte, mut message) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_MESSAGE_NULL);
            let mut status: ffi::MPI_Status = std::mem::zeroed();
            let from = from.map_or(ffi::RSMPI_ANY_SOURCE, |from| from as c_int);
            call!(MPI_Mprobe(from, tag, self.0, &mut message, &mut status))?;
            let (sender, bytes) = (status.MPI_SOURCE, query!(MPI_Get_count(&status, byte))?);
            if bytes as usize > room.len() {
                let cause = format!("the message from rank {sender} has {bytes} bytes");
                return Err(Error::Invalid(cause));
            }
            let into = room.as_mut_ptr().cast();
            call!(MPI_Mrecv(into, bytes, byte, &mut message, &mut status))?;
            Ok((sender, bytes))
        })
    }

    /// Lets MPI move pending messages, which it does only inside one of its calls.
    pub(super) fn progress(self) -> Result<()> {
        // SAFETY: the communicator is live, and a probe receives nothing.
        unsafe {
            let (source, status) = (ffi::RSMPI_ANY_SOURCE, ffi::RSMPI_STATUS_IGNORE);
            Ok(call!(MPI_Iprobe(source, 0, self.0, &mut 0, status))?)
        }
    }
}
