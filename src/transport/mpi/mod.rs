//! MPI messages, for fabrics that only MPI knows. It has to be polled.
//!
//! An origin opens connection `n` by sending `n` with tag 1. What it sends then has tag `2n`, and
//! what it receives `2n + 1`.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use mpi::ffi;

use super::{Capabilities, Endpoint, Environment, Interest, MessageEndpoint, Readiness, Transport};
use crate::boot::mpi::check;
use crate::memory::{Span, lock};
use crate::{Error, Link, Result};

const MESSAGE_BYTES: usize = 64 << 10;
const SENDS_IN_FLIGHT: usize = 4;
/// Tag 0 is that of `Comm::include`, whose messages Open MPI lets any receive match.
const OPEN_TAG: c_int = 1;
/// How long a closing connection waits for its last messages to leave.
const CLOSE_TIME: Duration = Duration::from_secs(2);

/// The job's communicator, which outlives the transport's `stop`.
#[derive(Clone, Copy)]
struct SharedComm(ffi::MPI_Comm);

// SAFETY: one exists only under `MPI_THREAD_MULTIPLE`.
unsafe impl Send for SharedComm {}
// SAFETY: under `MPI_THREAD_MULTIPLE` threads may use a communicator at the same time.
unsafe impl Sync for SharedComm {}

/// A send or a receive, and the buffer that MPI is using for it.
struct MpiRequest {
    /// `None` once it is complete.
    handle: Option<ffi::MPI_Request>,
    is_receive: bool,
    bytes: Vec<u8>,
}

// SAFETY: under `MPI_THREAD_MULTIPLE` any thread may complete a request.
unsafe impl Send for MpiRequest {}

impl MpiRequest {
    /// Sends `bytes`, or receives into them from `peer` or else from anyone. Sends are synchronous,
    /// because only a matched message is sure to need no more calls from this side.
    fn start(
        comm: SharedComm,
        is_receive: bool,
        peer: Option<c_int>,
        tag: c_int,
        mut bytes: Vec<u8>,
    ) -> io::Result<Self> {
        let (buffer, count) = (bytes.as_mut_ptr().cast(), bytes.len() as c_int);
        // SAFETY: the communicator is live, and `drop` frees the bytes only once MPI is done.
        unsafe {
            let (mut handle, byte) = (ffi::RSMPI_REQUEST_NULL, ffi::RSMPI_UINT8_T);
            let peer = peer.unwrap_or(ffi::RSMPI_ANY_SOURCE);
            match is_receive {
                true => check(
                    "MPI_Irecv",
                    ffi::MPI_Irecv(buffer, count, byte, peer, tag, comm.0, &mut handle),
                ),
                false => check(
                    "MPI_Issend",
                    ffi::MPI_Issend(buffer, count, byte, peer, tag, comm.0, &mut handle),
                ),
            }?;
            Ok(Self {
                handle: Some(handle),
                is_receive,
                bytes,
            })
        }
    }

    /// Once it is complete, the source and the length of a received message. It says so just once.
    fn test(&mut self) -> io::Result<Option<(c_int, usize)>> {
        let (mut is_complete, mut count) = (0, 0);
        let handle = self.handle.as_mut().expect("the request is under way");
        // SAFETY: the request is live, and a status is plain numbers.
        unsafe {
            let mut status = std::mem::zeroed();
            check(
                "MPI_Test",
                ffi::MPI_Test(handle, &mut is_complete, &mut status),
            )?;
            if is_complete == 0 {
                return Ok(None);
            }
            self.handle = None;
            if self.is_receive {
                check(
                    "MPI_Get_count",
                    ffi::MPI_Get_count(&status, ffi::RSMPI_UINT8_T, &mut count),
                )?;
            }
            Ok(Some((status.MPI_SOURCE, count as usize)))
        }
    }
}

impl Drop for MpiRequest {
    fn drop(&mut self) {
        if let Some(handle) = self.handle.as_mut().filter(|_| self.is_receive) {
            // SAFETY: the request is live. If this fails, the buffer is leaked below.
            unsafe { ffi::MPI_Cancel(handle) };
        }
        let deadline = Instant::now() + CLOSE_TIME;
        while self.handle.is_some() && matches!(self.test(), Ok(None)) && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_micros(50));
        }
        if self.handle.is_some() {
            std::mem::take(&mut self.bytes).leak();
        }
    }
}

struct MpiTransport {
    comm: SharedComm,
    /// Two for each node at most, so tags stay far below MPI's limit.
    opened: AtomicI32,
    next_opening: Mutex<Option<MpiRequest>>,
}

pub(super) fn start(environment: &Environment) -> Result<Option<Arc<dyn Transport>>> {
    if environment.options.link != Link::Mpi {
        return Ok(None);
    }
    let lacking = |what| Error::Start(format!("FARSPAN_LINK=mpi needs {what}"));
    let mpi = (environment.boot.mpi()).ok_or_else(|| lacking("a job that mpirun or srun started"));
    let comm = mpi.and_then(|mpi| {
        (mpi.shared_communicator())
            .ok_or_else(|| lacking("MPI initialized with MPI_THREAD_MULTIPLE"))
    });
    Ok(Some(Arc::new(MpiTransport {
        comm: SharedComm(environment.boot.agree(comm)?),
        opened: AtomicI32::new(0),
        next_opening: Mutex::default(),
    })))
}

impl Transport for MpiTransport {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            link: Link::Mpi,
            can_sleep: false,
            prefers_duplex: false,
            direct: None,
        }
    }

    fn connect(&self, rank: usize, _: Waker) -> io::Result<Box<dyn MessageEndpoint>> {
        let number = self.opened.fetch_add(1, Ordering::Relaxed) + 1;
        let mut endpoint = MpiEndpoint::new(self.comm, rank as c_int, 2 * number)?;
        endpoint.post(OPEN_TAG, number.to_ne_bytes().to_vec())?;
        Ok(Box::new(endpoint))
    }

    fn accept(&self, _: &Waker) -> io::Result<Option<(usize, Box<dyn MessageEndpoint>)>> {
        let mut slot = lock(&self.next_opening);
        let expect =
            || MpiRequest::start(self.comm, true, None, OPEN_TAG, vec![0; size_of::<c_int>()]);
        let mut opening = slot.take().map_or_else(expect, Ok)?;
        let Some((rank, _)) = opening.test()? else {
            *slot = Some(opening);
            return Ok(None);
        };
        let number: c_int = bytemuck::pod_read_unaligned(&opening.bytes);
        let endpoint = MpiEndpoint::new(self.comm, rank, 2 * number + 1)?;
        Ok(Some((rank as usize, Box::new(endpoint))))
    }

    fn stop(&self) {
        *lock(&self.next_opening) = None;
    }
}

struct MpiEndpoint {
    comm: SharedComm,
    peer: c_int,
    send_tag: c_int,
    sending: VecDeque<MpiRequest>,
    incoming: MpiRequest,
    /// The part of `incoming` that has arrived and is still to be read.
    unread: Range<usize>,
}

impl MpiEndpoint {
    fn new(comm: SharedComm, peer: c_int, send_tag: c_int) -> io::Result<Self> {
        let incoming =
            MpiRequest::start(comm, true, Some(peer), send_tag ^ 1, vec![0; MESSAGE_BYTES])?;
        Ok(Self {
            comm,
            peer,
            send_tag,
            sending: VecDeque::new(),
            incoming,
            unread: 0..0,
        })
    }

    fn post(&mut self, tag: c_int, bytes: Vec<u8>) -> io::Result<()> {
        let request = MpiRequest::start(self.comm, false, Some(self.peer), tag, bytes)?;
        self.sending.push_back(request);
        Ok(())
    }
}

impl Endpoint for MpiEndpoint {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn arm(&mut self, _: Interest) -> io::Result<Readiness> {
        Ok(Readiness::Poll)
    }
}

impl MessageEndpoint for MpiEndpoint {
    fn send(&mut self, [first, second]: [Span; 2]) -> io::Result<usize> {
        if !self.flush()? && self.sending.len() >= SENDS_IN_FLIGHT {
            return Ok(0);
        }
        let mut bytes = vec![0; MESSAGE_BYTES.min(first.len() + second.len())];
        let filled = Span::from(&mut bytes[..]).copy_from(first);
        let length = filled + Span::from(&mut bytes[filled..]).copy_from(second);
        self.post(self.send_tag, bytes).map(|()| length)
    }

    fn receive(&mut self, into: Span) -> io::Result<usize> {
        if self.unread.is_empty() {
            let Some((_, length)) = self.incoming.test()? else {
                return Ok(0);
            };
            self.unread = 0..length;
        }
        let taken = into.copy_from(self.incoming.bytes[self.unread.clone()].into());
        self.unread.start += taken;
        if self.unread.is_empty() {
            let bytes = std::mem::take(&mut self.incoming.bytes);
            self.incoming =
                MpiRequest::start(self.comm, true, Some(self.peer), self.send_tag ^ 1, bytes)?;
        }
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<bool> {
        while let Some(oldest) = self.sending.front_mut()
            && oldest.test()?.is_some()
        {
            self.sending.pop_front();
        }
        Ok(self.sending.is_empty())
    }
}
