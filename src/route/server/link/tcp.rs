//! The TCP link.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use socket2::Socket;

use super::{Alarm, Bytes, Endpoint, Listener, Pipe, Want};
use crate::boot::{SilenceTimer, network};
use crate::boot::{Topology, keep_descriptors_spare};
use crate::{Options, Result};

struct TcpPipe {
    socket: Socket,
    pulse: SilenceTimer,
    /// The last read emptied the socket, so the one that follows at once would find nothing.
    just_emptied: bool,
}

impl TcpPipe {
    fn boxed(socket: Socket, patience: Duration) -> io::Result<Box<dyn Pipe>> {
        keep_descriptors_spare(&socket);
        socket.set_tcp_nodelay(true)?;
        let pulse = SilenceTimer::start(&socket, patience)?;
        Ok(Box::new(Self {
            socket,
            pulse,
            just_emptied: false,
        }))
    }

    /// The count that a socket call returned, or 0 if it should be tried later.
    fn transferred(&mut self, result: isize) -> io::Result<usize> {
        usize::try_from(result).or_else(|_| {
            let error = io::Error::last_os_error();
            match error.kind() {
                io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted => {
                    self.pulse.check(&self.socket).map(|()| 0)
                }
                _ => Err(error),
            }
        })
    }
}

impl Pipe for TcpPipe {
    unsafe fn send(&mut self, parts: [Bytes; 2]) -> io::Result<usize> {
        let mut parts = parts.map(|part| libc::iovec {
            iov_base: part.start.cast(),
            iov_len: part.len,
        });
        // SAFETY: a zeroed message header is an empty one, and the caller vouches for the parts.
        let sent = unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), 2);
            libc::sendmsg(
                self.socket.as_raw_fd(),
                &message,
                libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL,
            )
        };
        self.transferred(sent)
    }

    unsafe fn receive(&mut self, into: Bytes) -> io::Result<usize> {
        if std::mem::take(&mut self.just_emptied) {
            return Ok(0);
        }
        // SAFETY: the caller vouches for the memory.
        match unsafe {
            libc::recv(
                self.socket.as_raw_fd(),
                into.start.cast(),
                into.len,
                libc::MSG_DONTWAIT,
            )
        } {
            0 => Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the other end closed it",
            )),
            result => {
                self.just_emptied = (1..into.len as isize).contains(&result);
                self.transferred(result)
            }
        }
    }

    fn alarm(&mut self, want: Want) -> io::Result<Alarm> {
        Ok(Alarm::On(self.socket.as_raw_fd(), want))
    }
}

impl Drop for TcpPipe {
    fn drop(&mut self) {
        // A forked child may hold a copy, and closing ours would then tell the peer nothing.
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
    }
}

struct TcpListener {
    socket: Socket,
    patience: Duration,
}

impl Listener for TcpListener {
    fn accept(&mut self) -> io::Result<Option<Box<dyn Pipe>>> {
        let scarce = [libc::EMFILE, libc::ENFILE, libc::ENOBUFS, libc::ENOMEM].map(Some);
        crate::boot::prepare_descriptors();
        match self.socket.accept() {
            Ok((socket, _)) => Ok(TcpPipe::boxed(socket, self.patience).ok()),
            Err(error) if scarce.contains(&error.raw_os_error()) => Err(error),
            // Nobody is there, or the connection has failed already.
            Err(_) => Ok(None),
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }
}

pub(super) fn listen(
    topology: &Topology,
    options: &Options,
    endpoint: Endpoint,
) -> Result<(Box<dyn Listener>, Endpoint)> {
    let (socket, address, port) = network::listen(topology, options, i32::MAX)?;
    let listener = TcpListener {
        socket,
        patience: options.patience(),
    };
    let endpoint = Endpoint {
        address,
        port,
        ..endpoint
    };
    Ok((Box::new(listener), endpoint))
}

pub(super) fn connect(endpoint: &Endpoint, options: &Options) -> io::Result<Box<dyn Pipe>> {
    let patience = options.patience();
    let socket = network::connect(endpoint.address, endpoint.port, patience)?;
    TcpPipe::boxed(socket, patience)
}
