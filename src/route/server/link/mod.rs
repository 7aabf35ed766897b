//! Links: ordered, reliable byte streams that never block.

#[cfg(feature = "mpi")]
mod mpi;
mod tcp;
#[cfg(feature = "rdma")]
mod verbs;

use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rustix::event::{PollFd, PollFlags, poll};

use crate::boot::{Boot, Topology};
use crate::route::Runtime;
use crate::route::rdma::Adapter;
use crate::{Link, Options, Result};

/// Memory that another rank may be writing, so no slice can stand for it.
#[derive(Clone, Copy)]
pub(super) struct Bytes {
    pub(super) start: *mut u8,
    pub(super) len: usize,
}

impl From<&[u8]> for Bytes {
    fn from(bytes: &[u8]) -> Self {
        Self {
            start: bytes.as_ptr().cast_mut(),
            len: bytes.len(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Want {
    Read,
    Write,
    Either,
}

/// How to learn that a pipe can do more.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Alarm {
    /// This descriptor, the same for the pipe's whole life, becomes ready.
    On(RawFd, Want),
    /// It can already.
    #[cfg(feature = "rdma")]
    Now,
    /// Only by trying again.
    None,
}

/// One end of a connection.
pub(super) trait Pipe: Send {
    /// Takes what it can of `parts`, in order, and returns how many bytes that was.
    ///
    /// # Safety
    /// The parts are readable during the call.
    unsafe fn send(&mut self, parts: [Bytes; 2]) -> io::Result<usize>;

    /// Returns how many bytes came. A connection that the other end has closed in good order gives
    /// `UnexpectedEof`; at a server, any other error from a pipe ends the job.
    ///
    /// # Safety
    /// `into` is writable during the call, and not empty.
    unsafe fn receive(&mut self, into: Bytes) -> io::Result<usize>;

    /// Whether all that `send` took arrives without further calls.
    fn is_drained(&mut self) -> io::Result<bool> {
        Ok(true)
    }

    /// Whether the other end has shown the job's secret to the link itself.
    fn is_trusted(&self) -> bool {
        false
    }

    fn alarm(&mut self, want: Want) -> io::Result<Alarm>;
}

pub(super) trait Listener: Send {
    fn accept(&mut self) -> io::Result<Option<Box<dyn Pipe>>>;

    /// What becomes readable when a connection waits, unless the listener has to be polled.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Whether others than the job's ranks can connect. If so, the server drops connections that
    /// are slow to show the secret, and their origins must learn of that.
    fn is_open_to_strangers(&self) -> bool {
        true
    }
}

/// Where a server listens.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Endpoint {
    /// IPv6, or IPv4 mapped into it.
    address: [u8; 16],
    port: u32,
    rank: u32,
}

/// The link that a job uses.
pub(super) enum Kind {
    Tcp,
    #[cfg(feature = "rdma")]
    Verbs(Arc<Adapter>),
    #[cfg(feature = "mpi")]
    Mpi,
}

impl Kind {
    /// A job that asks for verbs has an adapter.
    #[cfg_attr(not(all(feature = "mpi", feature = "rdma")), allow(unused_variables))]
    pub(super) fn choose(
        boot: &dyn Boot,
        adapter: Option<&Arc<Adapter>>,
        options: &Options,
    ) -> Result<Self> {
        match options.link {
            #[cfg(feature = "rdma")]
            Link::Auto | Link::Verbs => Ok(adapter.cloned().map_or(Self::Tcp, Self::Verbs)),
            #[cfg(not(feature = "rdma"))]
            Link::Auto | Link::Verbs => Ok(Self::Tcp),
            Link::Tcp => Ok(Self::Tcp),
            #[cfg(feature = "mpi")]
            Link::Mpi => mpi::communicator(boot).map(|_| Self::Mpi),
            #[cfg(not(feature = "mpi"))]
            Link::Mpi => Err(crate::Error::Start(
                "FARSPAN_LINK=mpi needs a build with `--features mpi`".to_owned(),
            )),
        }
    }
}

pub(super) fn listen(
    boot: &dyn Boot,
    kind: &Kind,
    topology: &Topology,
    options: &Options,
) -> Result<(Box<dyn Listener>, Endpoint)> {
    let endpoint = Endpoint {
        rank: boot.rank() as u32,
        ..Endpoint::zeroed()
    };
    match kind {
        Kind::Tcp => tcp::listen(topology, options, endpoint),
        #[cfg(feature = "rdma")]
        Kind::Verbs(adapter) => {
            let (lines, endpoint) = tcp::listen(topology, options, endpoint)?;
            Ok((
                verbs::listen(lines, &adapter.device, topology.secret),
                endpoint,
            ))
        }
        #[cfg(feature = "mpi")]
        Kind::Mpi => Ok((mpi::listen(boot)?, endpoint)),
    }
}

pub(super) fn connect(
    runtime: &Runtime,
    kind: &Kind,
    endpoint: &Endpoint,
) -> io::Result<Box<dyn Pipe>> {
    match kind {
        Kind::Tcp => tcp::connect(endpoint, &runtime.options),
        #[cfg(feature = "rdma")]
        Kind::Verbs(adapter) => {
            let line = || tcp::connect(endpoint, &runtime.options);
            verbs::connect(line, &adapter.device, runtime.topology.secret)
        }
        #[cfg(feature = "mpi")]
        Kind::Mpi => mpi::connect(&*runtime.boot, endpoint.rank),
    }
}

/// Sleeps until `alarm`, or for `at_most`.
pub(super) fn sleep(alarm: Alarm, at_most: Duration) -> io::Result<()> {
    let Alarm::On(descriptor, want) = alarm else {
        if alarm == Alarm::None {
            std::thread::sleep(at_most.min(Duration::from_micros(200)));
        }
        return Ok(());
    };
    let flags = match want {
        Want::Read => PollFlags::IN,
        Want::Write => PollFlags::OUT,
        Want::Either => PollFlags::IN | PollFlags::OUT,
    };
    // SAFETY: the caller's pipe owns the descriptor.
    let mut watched = [PollFd::from_borrowed_fd(
        unsafe { BorrowedFd::borrow_raw(descriptor) },
        flags,
    )];
    match poll(&mut watched, at_most.try_into().ok().as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
