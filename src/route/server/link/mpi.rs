//! The MPI link, for fabrics that only MPI knows. It has to be polled.
//!
//! An origin opens connection `n` by sending `n` with tag 0. Its requests then have tag `2n`, its
//! replies `2n + 1`, and an empty request closes it.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use mpi::ffi;

use super::{Alarm, Bytes, Listener, Pipe, Want};
use crate::boot::Boot;
use crate::{Error, Result};

const MESSAGE_BYTES: usize = 64 << 10;
const SENDS_IN_FLIGHT: usize = 4;
const OPEN_TAG: c_int = 0;
/// Keeps tags below 2^20, which every MPI in use allows.
const CONNECTION_NUMBERS: u32 = (1 << 19) - 1;
/// How long a closing connection waits for its last messages to leave.
const CLOSE_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub(super) struct Communicator(ffi::MPI_Comm);

// SAFETY: one exists only under `MPI_THREAD_MULTIPLE`.
unsafe impl Send for Communicator {}

pub(super) fn communicator(boot: &dyn Boot) -> Result<Communicator> {
    let lacking = |what| Error::Start(format!("FARSPAN_LINK=mpi needs {what}"));
    let mpi = boot
        .mpi()
        .ok_or_else(|| lacking("a job that mpirun or srun started"))?;
    let shared = mpi.shared_communicator().map(Communicator);
    shared.ok_or_else(|| lacking("MPI initialized with MPI_THREAD_MULTIPLE"))
}

impl Communicator {
    /// The sender and bytes of the next message from `source` with `tag`, if one is here.
    fn take(self, source: c_int, tag: c_int) -> Option<(c_int, Vec<u8>)> {
        let (mut found, mut count) = (0, 0);
        let (mut message, mut status) = (
            MaybeUninit::uninit(),
            MaybeUninit::<ffi::MPI_Status>::uninit(),
        );
        // SAFETY: the communicator outlives the links; a found message fills both results, and the
        // buffer has its length.
        unsafe {
            ffi::MPI_Improbe(
                source,
                tag,
                self.0,
                &mut found,
                message.as_mut_ptr(),
                status.as_mut_ptr(),
            );
            (found != 0).then(|| {
                ffi::MPI_Get_count(status.as_ptr(), ffi::RSMPI_UINT8_T, &mut count);
                let mut bytes = vec![0_u8; count as usize];
                let into = bytes.as_mut_ptr().cast();
                ffi::MPI_Mrecv(
                    into,
                    count,
                    ffi::RSMPI_UINT8_T,
                    message.as_mut_ptr(),
                    ffi::RSMPI_STATUS_IGNORE,
                );
                (status.assume_init().MPI_SOURCE, bytes)
            })
        }
    }
}

/// A message on its way, or one that is expected.
struct Pending {
    request: ffi::MPI_Request,
    bytes: Vec<u8>,
}

impl Pending {
    /// The length of the message, once it is complete.
    fn test(&mut self) -> Option<usize> {
        let (mut complete, mut count) = (0, 0);
        // SAFETY: the request is live, and a status is plain numbers.
        unsafe {
            let mut status = std::mem::zeroed();
            ffi::MPI_Test(&mut self.request, &mut complete, &mut status);
            (complete != 0).then(|| {
                ffi::MPI_Get_count(&status, ffi::RSMPI_UINT8_T, &mut count);
                count as usize
            })
        }
    }
}

struct MpiPipe {
    communicator: Communicator,
    peer: c_int,
    send_tag: c_int,
    sending: VecDeque<Pending>,
    incoming: Pending,
    /// The part of `incoming` that is still to be read; `None` while MPI owns the buffer.
    unread: Option<std::ops::Range<usize>>,
}

// SAFETY: under `MPI_THREAD_MULTIPLE` any thread may complete a request.
unsafe impl Send for MpiPipe {}

impl MpiPipe {
    fn new(communicator: Communicator, peer: c_int, send_tag: c_int) -> Self {
        let incoming = Pending {
            // SAFETY: a constant.
            request: unsafe { ffi::RSMPI_REQUEST_NULL },
            bytes: vec![0; MESSAGE_BYTES],
        };
        let mut pipe = Self {
            communicator,
            peer,
            send_tag,
            sending: VecDeque::new(),
            incoming,
            unread: None,
        };
        pipe.expect();
        pipe
    }

    fn expect(&mut self) {
        let Pending { request, bytes } = &mut self.incoming;
        let (into, count, tag) = (
            bytes.as_mut_ptr().cast(),
            MESSAGE_BYTES as c_int,
            self.send_tag ^ 1,
        );
        // SAFETY: the buffer is left alone until the request completes.
        unsafe {
            ffi::MPI_Irecv(
                into,
                count,
                ffi::RSMPI_UINT8_T,
                self.peer,
                tag,
                self.communicator.0,
                request,
            )
        };
        self.unread = None;
    }

    /// Synchronous, because only a matched message is sure to need no more calls from this side.
    fn post(&mut self, tag: c_int, bytes: Vec<u8>) {
        let (from, count) = (bytes.as_ptr().cast(), bytes.len() as c_int);
        // SAFETY: the bytes are kept until the request completes.
        unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            ffi::MPI_Issend(
                from,
                count,
                ffi::RSMPI_UINT8_T,
                self.peer,
                tag,
                self.communicator.0,
                &mut request,
            );
            self.sending.push_back(Pending { request, bytes });
        }
    }

    fn in_flight(&mut self) -> usize {
        while self.sending.front_mut().and_then(Pending::test).is_some() {
            self.sending.pop_front();
        }
        self.sending.len()
    }
}

impl Pipe for MpiPipe {
    unsafe fn send(&mut self, parts: [Bytes; 2]) -> io::Result<usize> {
        if self.in_flight() >= SENDS_IN_FLIGHT {
            return Ok(0);
        }
        let length = MESSAGE_BYTES.min(parts[0].len + parts[1].len);
        let mut bytes = Vec::<u8>::with_capacity(length);
        for part in parts {
            let taken = part.len.min(length - bytes.len());
            // SAFETY: the caller vouches for the part, and the vector has room.
            unsafe {
                bytes
                    .as_mut_ptr()
                    .add(bytes.len())
                    .copy_from_nonoverlapping(part.start, taken);
                bytes.set_len(bytes.len() + taken);
            }
        }
        self.post(self.send_tag, bytes);
        Ok(length)
    }

    unsafe fn receive(&mut self, into: Bytes) -> io::Result<usize> {
        self.unread = self
            .unread
            .take()
            .or_else(|| self.incoming.test().map(|length| 0..length));
        let Some(unread) = &mut self.unread else {
            return Ok(0);
        };
        let taken = into.len.min(unread.len());
        if taken == 0 {
            return Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the other end closed it",
            ));
        }
        // SAFETY: the caller vouches for `into`, and MPI is done with the buffer.
        unsafe {
            into.start
                .copy_from_nonoverlapping(self.incoming.bytes[unread.clone()].as_ptr(), taken)
        };
        unread.start += taken;
        if unread.start == unread.end {
            self.expect();
        }
        Ok(taken)
    }

    fn is_drained(&mut self) -> io::Result<bool> {
        Ok(self.in_flight() == 0)
    }

    fn alarm(&mut self, _: Want) -> io::Result<Alarm> {
        Ok(Alarm::None)
    }
}

impl Drop for MpiPipe {
    fn drop(&mut self) {
        if self.send_tag % 2 == 0 {
            self.post(self.send_tag, Vec::new());
        }
        let deadline = Instant::now() + CLOSE_TIME;
        while self.in_flight() > 0 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(50));
        }
        // MPI may still read these.
        self.sending.drain(..).for_each(std::mem::forget);
        if self.unread.is_none() {
            // SAFETY: the request is live, and waiting makes MPI let go of the buffer.
            unsafe {
                ffi::MPI_Cancel(&mut self.incoming.request);
                ffi::MPI_Wait(&mut self.incoming.request, ffi::RSMPI_STATUS_IGNORE);
            }
        }
    }
}

impl Listener for Communicator {
    fn accept(&mut self) -> io::Result<Option<Box<dyn Pipe>>> {
        // SAFETY: a constant.
        let opened = self.take(unsafe { ffi::RSMPI_ANY_SOURCE }, OPEN_TAG);
        let reply_tag = |number: &[u8]| 2 * bytemuck::pod_read_unaligned::<c_int>(number) + 1;
        Ok(opened
            .map(|(peer, number)| Box::new(MpiPipe::new(*self, peer, reply_tag(&number))) as _))
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn is_open_to_strangers(&self) -> bool {
        false
    }
}

pub(super) fn listen(boot: &dyn Boot) -> Result<Box<dyn Listener>> {
    Ok(Box::new(communicator(boot)?))
}

pub(super) fn connect(boot: &dyn Boot, rank: u32) -> io::Result<Box<dyn Pipe>> {
    static OPENED: AtomicU32 = AtomicU32::new(0);
    let number = (OPENED.fetch_add(1, Ordering::Relaxed) % CONNECTION_NUMBERS + 1) as c_int;
    let mut pipe = MpiPipe::new(
        communicator(boot).map_err(io::Error::other)?,
        rank as c_int,
        2 * number,
    );
    pipe.post(OPEN_TAG, number.to_ne_bytes().to_vec());
    Ok(Box::new(pipe))
}
