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
use crate::boot::{Admission, ConnectionBound, Control, Lease, Permit, Service, SilenceTimer};
use crate::memory::Span;
use crate::{Link, Result};

const SERVICE: Service = Service::named("tcp");

/// A rank may have this many connections to a node: for small and for bulk transfers.
const LANES: usize = 2;

struct Tcp {
    control: Arc<Control>,
    accepted: Arc<Backlog<(TcpStream, Permit)>>,
    /// `None` if every rank has room for all the connections that the job can make.
    most_opened: Option<usize>,
    peer_timeout: Duration,
}

pub(super) fn start(environment: &Environment) -> Result<Option<Arc<dyn Transport>>> {
    let (control, accepted) = (environment.control.clone(), Backlog::new());
    let Environment {
        boot,
        topology,
        options,
        ..
    } = *environment;
    let bound = ConnectionBound::new(topology, options, usize::MAX);
    let possible = LANES * (topology.node_of.len() - topology.neighbours().len());
    let is_ample = LANES * (topology.nodes.len() - 1) <= bound.opened && possible <= bound.accepted;
    let is_bounded = topology.nodes.len() > 1 && boot.gather(u8::from(is_ample))?.contains(&0);
    let (admission, backlog) = (Admission::new(bound.accepted, possible), accepted.clone());
    control.on_connection(SERVICE, admission, move |rank, stream, permit| {
        backlog.push(rank, (stream, permit));
    });
    Ok(Some(Arc::new(Tcp {
        control,
        accepted,
        most_opened: is_bounded.then_some(bound.opened),
        peer_timeout: options.silence_limit(),
    })))
}

impl Transport for Tcp {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            link: Link::Tcp,
            can_sleep: true,
            // Otherwise each message of an exchange draws an acknowledgement of its own.
            prefers_duplex: self.most_opened.is_none(),
            direct: None,
        }
    }

    fn most_opened(&self) -> Option<usize> {
        self.most_opened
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
        let Some((rank, (stream, permit))) = self.accepted.pop(waker) else {
            return Ok(None);
        };
        let endpoint = TcpEndpoint::open(stream, permit.lease, Some(permit), self.peer_timeout)?;
        Ok(Some((rank, Box::new(endpoint))))
    }
}

enum TcpEndpoint {
    Connecting(Receiver<io::Result<(TcpStream, Lease)>>, Duration),
    Open {
        stream: TcpStream,
        timer: SilenceTimer,
        lease: Lease,
        _permit: Option<Permit>,
    },
}

impl TcpEndpoint {
    fn open(
        stream: TcpStream,
        lease: Lease,
        permit: Option<Permit>,
        peer_timeout: Duration,
    ) -> io::Result<Self> {
        Ok(Self::Open {
            timer: SilenceTimer::start(&stream, peer_timeout)?,
            stream,
            lease,
            _permit: permit,
        })
    }

    /// Takes the connection if it has just been made.
    fn finish_connecting(&mut self) -> io::Result<()> {
        if let Self::Connecting(receiver, peer_timeout) = self {
            match receiver.try_recv() {
                Ok(outcome) => {
                    let (stream, lease) = outcome?;
                    *self = Self::open(stream, lease, None, *peer_timeout)?;
                }
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Disconnected) => return Err(io::ErrorKind::NotConnected.into()),
            }
        }
        Ok(())
    }

    /// The count that `call` returns for the socket, or 0 if it should be tried later.
    fn transfer(&mut self, call: impl FnOnce(i32) -> isize) -> io::Result<usize> {
        self.finish_connecting()?;
        let Self::Open { stream, timer, .. } = self else {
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
            Self::Open { stream, .. } => Some(stream.as_fd()),
        }
    }

    fn arm(&mut self, interest: Interest) -> io::Result<Readiness> {
        self.finish_connecting()
            .map(|()| Readiness::Event(interest))
    }

    fn lease(&self) -> Option<Lease> {
        match self {
            Self::Connecting(..) => None,
            Self::Open { lease, .. } => Some(*lease),
        }
    }

    fn retire(&mut self) {
        // After an orderly close its port would be taken for a minute, and ports would run out.
        if let Self::Open { stream, .. } = self {
            let _ = socket2::SockRef::from(&*stream).set_linger(Some(Duration::ZERO));
        }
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
        if let Self::Open { stream, .. } = self {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}
