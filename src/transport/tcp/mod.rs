//! TCP. The control service opens the connections, and has checked who is at their other end.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::task::Waker;
use std::time::Duration;

use super::{
    Backlog, Capabilities, Endpoint, Environment, Interest, MessageEndpoint, Readiness, Transport,
};
use crate::boot::{Control, Service, SilenceTimer};
use crate::memory::Span;
use crate::{Link, Result};

const SERVICE: Service = Service::named("tcp");

struct Tcp {
    control: Arc<Control>,
    accepted: Arc<Backlog<TcpStream>>,
    peer_timeout: Duration,
}

pub(super) fn start(environment: &Environment) -> Result<Option<Arc<dyn Transport>>> {
    let (control, accepted) = (environment.control.clone(), Backlog::new());
    let backlog = accepted.clone();
    control.on_connection(SERVICE, move |rank, stream| backlog.push(rank, stream));
    let peer_timeout = environment.options.silence_limit();
    Ok(Some(Arc::new(Tcp {
        control,
        accepted,
        peer_timeout,
    })))
}

impl Transport for Tcp {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            link: Link::Tcp,
            can_sleep: true,
            // Otherwise each message of an exchange draws an acknowledgement of its own.
            prefers_duplex: true,
            direct: None,
        }
    }

    fn connect(&self, rank: usize, waker: Waker) -> io::Result<Box<dyn MessageEndpoint>> {
        let (sender, receiver) = mpsc::channel();
        self.control.connect(rank, SERVICE, move |stream| {
            let _ = sender.send(stream);
            waker.wake();
        });
        Ok(Box::new(TcpEndpoint::Connecting(
            receiver,
            self.peer_timeout,
        )))
    }

    fn accept(&self, waker: &Waker) -> io::Result<Option<(usize, Box<dyn MessageEndpoint>)>> {
        let open = |(rank, stream)| {
            Ok((
                rank,
                Box::new(TcpEndpoint::open(stream, self.peer_timeout)?) as _,
            ))
        };
        self.accepted.pop(waker).map(open).transpose()
    }
}

enum TcpEndpoint {
    Connecting(Receiver<io::Result<TcpStream>>, Duration),
    Open(TcpStream, SilenceTimer),
}

impl TcpEndpoint {
    fn open(stream: TcpStream, peer_timeout: Duration) -> io::Result<Self> {
        SilenceTimer::start(&stream, peer_timeout).map(|timer| Self::Open(stream, timer))
    }

    /// Takes the connection if it has just been made.
    fn finish_connecting(&mut self) -> io::Result<()> {
        if let Self::Connecting(receiver, peer_timeout) = self {
            match receiver.try_recv() {
                Ok(stream) => *self = Self::open(stream?, *peer_timeout)?,
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Disconnected) => return Err(io::ErrorKind::NotConnected.into()),
            }
        }
        Ok(())
    }

    /// The count that `call` returns for the socket, or 0 if it should be tried later.
    fn transfer(&mut self, call: impl FnOnce(i32) -> isize) -> io::Result<usize> {
        self.finish_connecting()?;
        let Self::Open(stream, timer) = self else {
            return Ok(0);
        };
        match usize::try_from(call(stream.as_raw_fd())).map_err(|_| io::Error::last_os_error()) {
            Ok(0) => Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the other end closed it",
            )),
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                ) =>
            {
                timer.check(stream).map(|()| 0)
            }
            outcome => outcome,
        }
    }
}

impl Endpoint for TcpEndpoint {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Connecting(..) => None,
            Self::Open(stream, _) => Some(stream.as_fd()),
        }
    }

    fn arm(&mut self, interest: Interest) -> io::Result<Readiness> {
        self.finish_connecting()
            .map(|()| Readiness::Event(interest))
    }
}

impl MessageEndpoint for TcpEndpoint {
    fn send(&mut self, parts: [Span; 2]) -> io::Result<usize> {
        let mut parts = parts.map(|part| libc::iovec {
            iov_base: part.as_ptr().cast_mut().cast(),
            iov_len: part.len(),
        });
        // SAFETY: a zeroed message header is an empty one, and spans are readable.
        self.transfer(|socket| unsafe {
            if parts[1].iov_len == 0 {
                return libc::send(
                    socket,
                    parts[0].iov_base,
                    parts[0].iov_len,
                    libc::MSG_NOSIGNAL,
                );
            }
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), 2);
            libc::sendmsg(socket, &message, libc::MSG_NOSIGNAL)
        })
    }

    fn receive(&mut self, into: Span) -> io::Result<usize> {
        // SAFETY: `as_mut_ptr` returns memory that is writable for the span's length.
        self.transfer(|socket| unsafe {
            libc::recv(socket, into.as_mut_ptr().cast(), into.len(), 0)
        })
    }
}

impl Drop for TcpEndpoint {
    fn drop(&mut self) {
        // A forked child may hold a copy, and closing ours would then tell the peer nothing.
        if let Self::Open(stream, _) = self {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}
