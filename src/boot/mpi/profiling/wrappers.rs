//! The wrapped MPI functions. A parameter that is only passed on has a letter for its name.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering};

use mpi::ffi;

use super::Flow::{All, FromRoot, ToRoot};
use super::Operation::{Collective, Send};
use super::{Comm, Completed, REQUESTS, Request, Status};
use super::{blocking, completing, key, receive, received, requested, restart};
use crate::boot::lock;

type Pointer = *mut c_void;
type Int = c_int;
type Type = ffi::MPI_Datatype;
type Op = ffi::MPI_Op;
/// A name, the address of its wrapper, and where that looks for MPI's own function.
type Wrapped = (&'static str, fn() -> usize, &'static AtomicUsize);

/// Each entry has the names of functions with one signature, and what their wrapper does around
/// `call`, which calls MPI's own function. If there is a status, `call` takes the one to pass.
macro_rules! wrappers {
    ($call:ident; $([$($name:ident),+] $parameters:tt => $body:expr;)*) => {
        pub(super) static ALL: &[Wrapped] = &[$($(wrappers!(@one $call $name $parameters $body),)+)*];
    };
    (@one $call:ident $name:ident ($($argument:ident: $type:ty),* $(; $status:ident)?) $body:expr) => {{
        static REAL: AtomicUsize = AtomicUsize::new(0);
        unsafe extern "C" fn wrapper($($argument: $type,)* $($status: Status)?) -> c_int {
            // SAFETY: `REAL` was set before any call came here, and the program has passed what MPI
            // asks for.
            unsafe {
                type Real = unsafe extern "C" fn($($type,)* $($status: Status)?) -> c_int;
                let real = std::mem::transmute::<usize, Real>(REAL.load(Ordering::Acquire));
                let $call = |$($status)?| real($($argument,)* $($status)?);
                $body
            }
        }
        (stringify!($name), || (wrapper as *const ()).expose_provenance(), &REAL)
    }};
}

wrappers! { call;
    [Send, Ssend, Bsend, Rsend](a: Pointer, b: Int, c: Type, to: Int, tag: Int, comm: Comm)
        => blocking(comm, Send { to, tag }, call);
    [Isend, Issend, Ibsend, Irsend](a: Pointer, b: Int, c: Type, to: Int, tag: Int, comm: Comm, request: Request)
        => requested((comm, Send { to, tag }), (request, false), call);
    [Send_init, Ssend_init, Bsend_init, Rsend_init](a: Pointer, b: Int, c: Type, to: Int, tag: Int, comm: Comm, request: Request)
        => requested((comm, Send { to, tag }), (request, true), call);
    [Recv](a: Pointer, b: Int, c: Type, from: Int, d: Int, comm: Comm; status)
        => received((comm, from), (status, null_mut()), call);
    [Irecv](a: Pointer, b: Int, c: Type, from: Int, d: Int, comm: Comm, request: Request)
        => requested((comm, receive(from)), (request, false), call);
    [Recv_init](a: Pointer, b: Int, c: Type, from: Int, d: Int, comm: Comm, request: Request)
        => requested((comm, receive(from)), (request, true), call);
    [Sendrecv](a: Pointer, b: Int, c: Type, to: Int, tag: Int, d: Pointer, e: Int, f: Type, from: Int, g: Int, comm: Comm; status)
        => blocking(comm, Send { to, tag }, || received((comm, from), (status, null_mut()), call));
    [Sendrecv_replace](a: Pointer, b: Int, c: Type, to: Int, tag: Int, from: Int, d: Int, comm: Comm; status)
        => blocking(comm, Send { to, tag }, || received((comm, from), (status, null_mut()), call));
    [Probe](from: Int, a: Int, comm: Comm; status)
        => received((comm, from), (status, null_mut()), call);
    [Iprobe](from: Int, a: Int, comm: Comm, flag: *mut Int; status)
        => received((comm, from), (status, flag), call);
    [Mprobe](from: Int, a: Int, comm: Comm, b: Pointer; status)
        => received((comm, from), (status, null_mut()), call);
    [Improbe](from: Int, a: Int, comm: Comm, flag: *mut Int, b: Pointer; status)
        => received((comm, from), (status, flag), call);

    [Start](request: Request) => { restart(request, 1); call() };
    [Startall](count: Int, requests: Request) => { restart(requests, count); call() };
    [Request_free](request: Request) => { lock(&REQUESTS).remove(&key(request)); call() };
    [Wait](request: Request; status)
        => completing((request, 1), (status, Completed::All(null_mut())), call);
    [Test](request: Request, flag: *mut Int; status)
        => completing((request, 1), (status, Completed::All(flag)), call);
    [Waitall](count: Int, requests: Request; status)
        => completing((requests, count), (status, Completed::All(null_mut())), call);
    [Testall](count: Int, requests: Request, flag: *mut Int; status)
        => completing((requests, count), (status, Completed::All(flag)), call);
    [Waitany](count: Int, requests: Request, index: *mut Int; status)
        => completing((requests, count), (status, Completed::One(index)), call);
    [Testany](count: Int, requests: Request, index: *mut Int, a: Pointer; status)
        => completing((requests, count), (status, Completed::One(index)), call);
    [Waitsome, Testsome](count: Int, requests: Request, done: *mut Int, indices: *mut Int; status)
        => completing((requests, count), (status, Completed::Some(done, indices)), call);

    [Barrier](comm: Comm) => blocking(comm, Collective(All), call);
    [Ibarrier](comm: Comm, request: Request) => requested((comm, Collective(All)), (request, false), call);
    [Bcast](a: Pointer, b: Int, c: Type, root: Int, comm: Comm) => blocking(comm, Collective(FromRoot(root)), call);
    [Ibcast](a: Pointer, b: Int, c: Type, root: Int, comm: Comm, request: Request)
        => requested((comm, Collective(FromRoot(root))), (request, false), call);
    [Reduce](a: Pointer, b: Pointer, c: Int, d: Type, e: Op, root: Int, comm: Comm)
        => blocking(comm, Collective(ToRoot(root)), call);
    [Ireduce](a: Pointer, b: Pointer, c: Int, d: Type, e: Op, root: Int, comm: Comm, request: Request)
        => requested((comm, Collective(ToRoot(root))), (request, false), call);
    [Allreduce, Reduce_scatter_block, Scan, Exscan](a: Pointer, b: Pointer, c: Int, d: Type, e: Op, comm: Comm)
        => blocking(comm, Collective(All), call);
    [Iallreduce, Ireduce_scatter_block, Iscan, Iexscan](a: Pointer, b: Pointer, c: Int, d: Type, e: Op, comm: Comm, request: Request)
        => requested((comm, Collective(All)), (request, false), call);
    [Reduce_scatter](a: Pointer, b: Pointer, c: Pointer, d: Type, e: Op, comm: Comm)
        => blocking(comm, Collective(All), call);
    [Ireduce_scatter](a: Pointer, b: Pointer, c: Pointer, d: Type, e: Op, comm: Comm, request: Request)
        => requested((comm, Collective(All)), (request, false), call);
    [Gather](a: Pointer, b: Int, c: Type, d: Pointer, e: Int, f: Type, root: Int, comm: Comm)
        => blocking(comm, Collective(ToRoot(root)), call);
    [Igather](a: Pointer, b: Int, c: Type, d: Pointer, e: Int, f: Type, root: Int, comm: Comm, request: Request)
        => requested((comm, Collective(ToRoot(root))), (request, false), call);
    [Gatherv](a: Pointer, b: Int, c: Type, d: Pointer, e: Pointer, f: Pointer, g: Type, root: Int, comm: Comm)
        => blocking(comm, Collective(ToRoot(root)), call);
    [Igatherv](a: Pointer, b: Int, c: Type, d: Pointer, e: Pointer, f: Pointer, g: Type, root: Int, comm: Comm, request: Request)
        => requested((comm, Collective(ToRoot(root))), (request, false), call);
    [Scatter](a: Pointer, b: Int, c: Type, d: Pointer, e: Int, f: Type, root: Int, comm: Comm)
        => blocking(comm, Collective(FromRoot(root)), call);
    [Iscatter](a: Pointer, b: Int, c: Type, d: Pointer, e: Int, f: Type, root: Int, comm: Comm, request: Request)
        => requested((comm, Collective(FromRoot(root))), (request, false), call);
    [Scatterv](a: Pointer, b: Pointer, c: Pointer, d: Type, e: Pointer, f: Int, g: Type, root: Int, comm: Comm)
        => blocking(comm, Collective(FromRoot(root)), call);
    [Iscatterv](a: Pointer, b: Pointer, c: Pointer, d: Type, e: Pointer, f: Int, g: Type, root: Int, comm: Comm, request: Request)
        => requested((comm, Collective(FromRoot(root))), (request, false), call);
    [Allgather, Alltoall](a: Pointer, b: Int, c: Type, d: Pointer, e: Int, f: Type, comm: Comm)
        => blocking(comm, Collective(All), call);
    [Iallgather, Ialltoall](a: Pointer, b: Int, c: Type, d: Pointer, e: Int, f: Type, comm: Comm, request: Request)
        => requested((comm, Collective(All)), (request, false), call);
    [Allgatherv](a: Pointer, b: Int, c: Type, d: Pointer, e: Pointer, f: Pointer, g: Type, comm: Comm)
        => blocking(comm, Collective(All), call);
    [Iallgatherv](a: Pointer, b: Int, c: Type, d: Pointer, e: Pointer, f: Pointer, g: Type, comm: Comm, request: Request)
        => requested((comm, Collective(All)), (request, false), call);
    [Alltoallv](a: Pointer, b: Pointer, c: Pointer, d: Type, e: Pointer, f: Pointer, g: Pointer, h: Type, comm: Comm)
        => blocking(comm, Collective(All), call);
    [Ialltoallv](a: Pointer, b: Pointer, c: Pointer, d: Type, e: Pointer, f: Pointer, g: Pointer, h: Type, comm: Comm, request: Request)
        => requested((comm, Collective(All)), (request, false), call);
    [Alltoallw](a: Pointer, b: Pointer, c: Pointer, d: Pointer, e: Pointer, f: Pointer, g: Pointer, h: Pointer, comm: Comm)
        => blocking(comm, Collective(All), call);
    [Ialltoallw](a: Pointer, b: Pointer, c: Pointer, d: Pointer, e: Pointer, f: Pointer, g: Pointer, h: Pointer, comm: Comm, request: Request)
        => requested((comm, Collective(All)), (request, false), call);
}
