//! Hearing of the program's MPI calls that order its ranks, through MPI's profiling interface.
//!
//! Defining the `MPI_` names would displace a profiler, cost every program, and miss Fortran, whose
//! bindings call the `PMPI_` names. So once there is a listener, the imports of each `PMPI_` name
//! are redirected to a wrapper, and those of its `MPI_` name unless a profiler has taken that. The
//! wrappers thus lie between any profiler and MPI, and send no messages.

mod wrappers;

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_int, c_void};
use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock};

use mpi::ffi::{self, MPI_Status};

use super::{Comm, imports};
use crate::boot::lock;

/// Which members of a collective hear from which.
#[derive(Clone, Copy)]
pub(crate) enum Flow {
    All,
    FromRoot(c_int),
    ToRoot(c_int),
}

/// The start of an operation. It may come again, and returns what is to run at the completion.
pub(crate) type Start = Arc<dyn Fn() -> Option<Completion> + Send + Sync>;
/// It gets the source and the tag of a message.
pub(crate) type Completion = Arc<dyn Fn(c_int, c_int) + Send + Sync>;

/// What an operation does, as far as order goes. A source may be `MPI_ANY_SOURCE`.
#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Send { to: c_int, tag: c_int },
    Receive { from: Option<c_int> },
    Collective(Flow),
}

/// Its last argument says whether the call blocks.
type Listener = fn(Comm, Operation, bool) -> Option<Start>;

static LISTENER: OnceLock<Listener> = OnceLock::new();

/// A request that the listener has to hear of.
struct Tracked {
    /// If it is persistent.
    start: Option<Start>,
    completion: Option<Completion>,
}

static REQUESTS: Mutex<BTreeMap<usize, Arc<Tracked>>> = Mutex::new(BTreeMap::new());

type Request = *mut ffi::MPI_Request;
type Status = *mut MPI_Status;

/// Has `listener` called before each operation of the libraries that are loaded by now. Only a
/// process's first listener counts.
pub(crate) fn listen(listener: Listener) -> io::Result<()> {
    LISTENER.get_or_init(|| listener);
    // SAFETY: zeroed information is valid and writable, its name ends in a null, and nothing new
    // is loaded. If this code is in the program itself, it stays anyway.
    unsafe {
        let mut own = std::mem::zeroed();
        if libc::dladdr(listen as *const c_void, &mut own) != 0 {
            libc::dlopen(
                own.dli_fname,
                libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE,
            );
        }
    }
    let mut redirected = BTreeMap::new();
    for &(name, wrapper, real) in wrappers::ALL {
        let [public, shifted] = ["MPI_", "PMPI_"].map(|it| CString::new(format!("{it}{name}")));
        let (public, shifted) = (public?, shifted?);
        let Some((function, library)) = locate(&shifted) else {
            continue;
        };
        real.store(function, Ordering::Release);
        redirected.insert(shifted, wrapper());
        if locate(&public).is_some_and(|found| found.1 == library) {
            redirected.insert(public, wrapper());
        }
    }
    // SAFETY: each wrapper has its function's signature, and this library now stays loaded.
    unsafe { imports::redirect(&|name| redirected.get(name).copied()) }
}

/// The address of a function, and that of the library that has it.
fn locate(name: &CStr) -> Option<(usize, *mut c_void)> {
    // SAFETY: the name ends in a null, and zeroed information is valid and writable.
    unsafe {
        let (function, mut found) = (
            libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()),
            std::mem::zeroed(),
        );
        (libc::dladdr(function, &mut found) != 0)
            .then(|| (function.expose_provenance(), found.dli_fbase))
    }
}

fn prepare(comm: Comm, operation: Operation, blocks: bool) -> Option<Start> {
    LISTENER.get().filter(|_| comm != Comm::null())?(comm, operation, blocks)
}

fn start(comm: Comm, operation: Operation) -> Option<Completion> {
    prepare(comm, operation, true)?()
}

fn receive(from: c_int) -> Operation {
    // SAFETY: this static is a constant.
    let from = Some(from).filter(|&from| from != unsafe { ffi::RSMPI_ANY_SOURCE });
    Operation::Receive { from }
}

/// Runs `call`, and then `then` if that has succeeded.
fn after(call: impl FnOnce() -> c_int, then: impl FnOnce()) -> c_int {
    let code = call();
    if code == ffi::MPI_SUCCESS as c_int {
        then();
    }
    code
}

fn blocking(comm: Comm, operation: Operation, call: impl FnOnce() -> c_int) -> c_int {
    let completion = start(comm, operation);
    after(call, || completion.iter().for_each(|it| it(0, 0)))
}

/// The program's statuses, or `room` for `count` if it ignores them.
fn statuses(given: Status, count: usize, room: &mut Vec<MPI_Status>) -> Status {
    // SAFETY: these statics are constants, and a zeroed status is valid.
    unsafe {
        if given != ffi::RSMPI_STATUS_IGNORE && given != ffi::RSMPI_STATUSES_IGNORE {
            return given;
        }
        room.resize(count.max(1), std::mem::zeroed());
    }
    room.as_mut_ptr()
}

/// A receive or a probe that `call` completes, unless it clears `flag`.
///
/// # Safety
/// As for the call, of which `status` and `flag`, unless that is null, are the results.
unsafe fn received(
    (comm, from): (Comm, c_int),
    (status, flag): (Status, *mut c_int),
    call: impl FnOnce(Status) -> c_int,
) -> c_int {
    let mut room = Vec::new();
    let status = statuses(status, 1, &mut room);
    // SAFETY: the call has written both.
    after(
        || call(status),
        || unsafe {
            if flag.as_ref().is_none_or(|&flag| flag != 0)
                && let Some(completion) = start(comm, receive(from))
            {
                completion((*status).MPI_SOURCE, (*status).MPI_TAG);
            }
        },
    )
}

/// Open MPI's handles are pointers, and MPICH's are integers.
///
/// # Safety
/// `request` is valid.
unsafe fn key(request: Request) -> usize {
    let mut key = 0_usize;
    const { assert!(size_of::<ffi::MPI_Request>() <= size_of::<usize>()) };
    // SAFETY: the handle fits the key.
    unsafe { (&raw mut key).cast::<ffi::MPI_Request>().write(*request) };
    key
}

/// An operation for which `call` makes `request`.
///
/// # Safety
/// As for the call.
unsafe fn requested(
    (comm, operation): (Comm, Operation),
    (request, is_persistent): (Request, bool),
    call: impl FnOnce() -> c_int,
) -> c_int {
    let start = prepare(comm, operation, false);
    let completion = start
        .as_ref()
        .filter(|_| !is_persistent)
        .and_then(|it| it());
    let start = start.filter(|_| is_persistent);
    after(call, || {
        if start.is_some() || completion.is_some() {
            // SAFETY: the call has written it.
            let key = unsafe { key(request) };
            lock(&REQUESTS).insert(key, Arc::new(Tracked { start, completion }));
        }
    })
}

/// Those of `count` requests that are tracked, by index, with their keys.
///
/// # Safety
/// There are that many.
unsafe fn tracked(requests: Request, count: c_int) -> BTreeMap<c_int, (usize, Arc<Tracked>)> {
    let all = lock(&REQUESTS);
    let find = |index| {
        // SAFETY: the index is below `count`.
        let key = unsafe { key(requests.add(index as usize)) };
        Some((index, (key, all.get(&key)?.clone())))
    };
    (0..count)
        .filter(|_| !all.is_empty())
        .filter_map(find)
        .collect()
}

/// # Safety
/// As for `MPI_Startall`.
unsafe fn restart(requests: Request, count: c_int) {
    // SAFETY: there are that many.
    for (key, request) in unsafe { tracked(requests, count) }.into_values() {
        let start = request.start.clone();
        let completion = start.as_ref().and_then(|start| start());
        lock(&REQUESTS).insert(key, Arc::new(Tracked { start, completion }));
    }
}

/// Which requests a wait or a test has completed.
enum Completed {
    /// All, unless the flag is there and cleared.
    All(*mut c_int),
    /// The one at this index, unless that is `MPI_UNDEFINED`.
    One(*mut c_int),
    /// This many, at these indices.
    Some(*mut c_int, *mut c_int),
}

/// A wait or a test.
///
/// # Safety
/// As for the call, of which `given` and `completed` are the results.
unsafe fn completing(
    (requests, count): (Request, c_int),
    (given, completed): (Status, Completed),
    call: impl FnOnce(Status) -> c_int,
) -> c_int {
    // SAFETY: there are that many. MPI clears the handles of those that it completes.
    let (tracked, mut room) = (unsafe { tracked(requests, count) }, Vec::new());
    if tracked.is_empty() {
        return call(given);
    }
    let statuses = statuses(given, count as usize, &mut room);
    // SAFETY: the call has written the results, and a status for each request that it names.
    after(
        || call(statuses),
        || unsafe {
            let indices: Vec<c_int> = match completed {
                Completed::All(flag) if flag.as_ref() == Some(&0) => Vec::new(),
                Completed::All(_) => (0..count).collect(),
                Completed::One(index) => vec![*index],
                Completed::Some(count, indices) => {
                    (0..*count).map(|at| *indices.add(at as usize)).collect()
                }
            };
            for (at, index) in indices.iter().enumerate() {
                let Some((key, request)) = tracked.get(index) else {
                    continue;
                };
                let status = &*statuses.add(at);
                (request.completion.iter()).for_each(|it| it(status.MPI_SOURCE, status.MPI_TAG));
                // Another thread may have been given the same handle by now.
                let mut all = lock(&REQUESTS);
                if request.start.is_none()
                    && all.get(key).is_some_and(|it| Arc::ptr_eq(it, request))
                {
                    all.remove(key);
                }
            }
        },
    )
}
