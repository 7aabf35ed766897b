//! TCP. The control service opens the connections, and has checked who is at their other end.

mod splice;

use std::io;
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::task::Waker;
use std::time::Duration;

use rustix::event::PollFlags;
use splice::Splicer;

use super::{
    Backlog, Capabilities, Endpoint, Environment, Interest, LongPart, MessageEndpoint, Readiness,
    Transport,
};
use crate::boot::{
    Admission, ConnectionBound, Control, Lease, Permit, Service, SilenceTimer, is_ready,
    reset_on_close,
};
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
    common: Arc<Common>,
}

/// What all endpoints use.
struct Common {
    peer_timeout: Duration,
    splicer: Splicer,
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
        common: Arc::new(Common {
            peer_timeout: options.silence_limit(),
            splicer: Splicer::default(),
        }),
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
            self.common.clone(),
        )))
    }

    fn accept(&self, waker: &Waker) -> io::Result<Option<(usize, Box<dyn MessageEndpoint>)>> {
        let Some((rank, (stream, permit))) = self.accepted.pop(waker) else {
            return Ok(None);
        };
        let endpoint = TcpEndpoint::open(stream, permit.lease, Some(permit), &self.common)?;
        Ok(Some((rank, Box::new(endpoint))))
    }
}

enum TcpEndpoint {
    Connecting(Receiver<io::Result<(TcpStream, Lease)>>, Arc<Common>),
    Open(Socket),
}

struct Socket {
    stream: TcpStream,
    timer: SilenceTimer,
    lease: Lease,
    /// It did not take all the pages that it was last offered.
    was_full: bool,
    common: Arc<Common>,
    _permit: Option<Permit>,
}

impl TcpEndpoint {
    fn open(
        stream: TcpStream,
        lease: Lease,
        permit: Option<Permit>,
        common: &Arc<Common>,
    ) -> io::Result<Self> {
        Ok(Self::Open(Socket {
            timer: SilenceTimer::start(&stream, common.peer_timeout)?,
            stream,
            lease,
            was_full: false,
            common: common.clone(),
            _permit: permit,
        }))
    }

    /// `None` until the connection is made.
    #[inline]
    fn socket(&mut self) -> io::Result<Option<&mut Socket>> {
        if matches!(self, Self::Connecting(..)) {
            self.finish_connecting()?;
        }
        Ok(match self {
            Self::Connecting(..) => None,
            Self::Open(socket) => Some(socket),
        })
    }

    #[cold]
    fn finish_connecting(&mut self) -> io::Result<()> {
        if let Self::Connecting(receiver, common) = self {
            match receiver.try_recv() {
                Ok(outcome) => {
                    let (stream, lease) = outcome?;
                    *self = Self::open(stream, lease, None, common)?;
                }
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Disconnected) => return Err(io::ErrorKind::NotConnected.into()),
            }
        }
        Ok(())
    }
}

fn io_vector(bytes: Span) -> libc::iovec {
    libc::iovec {
        iov_base: bytes.as_ptr().cast_mut().cast(),
        iov_len: bytes.len(),
    }
}

impl Socket {
    /// The `count` that a system call has just returned, or 0 if that should be tried later.
    #[inline]
    fn count(&mut self, count: isize) -> io::Result<usize> {
        match count {
            1.. => Ok(count as usize),
            0 => Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the other end closed it",
            )),
            _ => match io::Error::last_os_error().raw_os_error() {
                Some(libc::EAGAIN | libc::EINTR) => self.try_later(),
                _ => Err(io::Error::last_os_error()),
            },
        }
    }

    fn try_later(&mut self) -> io::Result<usize> {
        self.timer.check(&self.stream).map(|()| 0)
    }

    fn copy(&mut self, parts: [Span; 2], has_more: bool) -> io::Result<usize> {
        let (socket, mut parts) = (self.stream.as_raw_fd(), parts.map(io_vector));
        // A buffer is seldom a whole number of segments, and its rest would cost a packet of its own.
        let flags = libc::MSG_NOSIGNAL | if has_more { libc::MSG_MORE } else { 0 };
        // SAFETY: a zeroed message header is an empty one, and spans are readable.
        let sent = unsafe {
            if parts[1].iov_len == 0 {
                libc::send(socket, parts[0].iov_base, parts[0].iov_len, flags)
            } else {
                let mut message: libc::msghdr = std::mem::zeroed();
                (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), 2);
                libc::sendmsg(socket, &message, flags)
            }
        };
        self.count(sent)
    }

    /// Copies the first span, and sends the pages of the second.
    fn lend(&mut self, [copied, lent]: [Span; 2], has_more: bool) -> io::Result<usize> {
        // Offering pages in vain costs far more than asking.
        if self.was_full && !is_ready(&self.stream, PollFlags::OUT) {
            return self.try_later();
        }
        let nothing = copied.slice(..0);
        if copied.len() > 0 {
            let sent = self.copy([copied, nothing], true)?;
            if sent < copied.len() {
                return Ok(sent);
            }
        }
        let spliced = (self.common.splicer).send(self.stream.as_fd(), lent, has_more);
        let sent = spliced.unwrap_or_else(|| self.copy([lent, nothing], has_more))?;
        self.was_full = sent < lent.len();
        Ok(copied.len() + sent)
    }
}

impl Endpoint for TcpEndpoint {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Connecting(..) => None,
            Self::Open(socket) => Some(socket.stream.as_fd()),
        }
    }

    fn arm(&mut self, interest: Interest) -> io::Result<Readiness> {
        self.socket().map(|_| Readiness::Event(interest))
    }

    fn lease(&self) -> Option<Lease> {
        match self {
            Self::Connecting(..) => None,
            Self::Open(socket) => Some(socket.lease),
        }
    }

    fn retire(&mut self) {
        self.descriptor().into_iter().for_each(reset_on_close);
    }
}

impl MessageEndpoint for TcpEndpoint {
    fn send(&mut self, parts: [Span; 2]) -> io::Result<usize> {
        self.send_part(parts, LongPart::default())
    }

    fn send_part(&mut self, parts: [Span; 2], part: LongPart) -> io::Result<usize> {
        match self.socket()? {
            None => Ok(0),
            Some(socket) if part.is_lent => socket.lend(parts, part.has_more),
            Some(socket) => socket.copy(parts, part.has_more),
        }
    }

    fn abandon(&mut self) {
        // Unlike closing, this resets the connection even if a forked child has a copy.
        let _ = self.descriptor().map(rustix::net::connect_unspec);
    }

    fn sends_by_reference(&self) -> bool {
        true
    }

    fn receive(&mut self, into: Span) -> io::Result<usize> {
        let Some(socket) = self.socket()? else {
            return Ok(0);
        };
        let descriptor = socket.stream.as_raw_fd();
        // SAFETY: `as_mut_ptr` returns memory that is writable for the span's length.
        socket.count(unsafe { libc::recv(descriptor, into.as_mut_ptr().cast(), into.len(), 0) })
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // A forked child may hold a copy, and closing ours would then tell the peer nothing.
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::TcpListener;

    use super::*;

    /// A sender that does not block, and its receiver.
    pub(super) fn connection() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        sender.set_nonblocking(true).unwrap();
        (sender, listener.accept().unwrap().0)
    }

    #[test]
    fn what_is_abandoned_is_not_sent() {
        let ((sender, mut receiver), bytes) = (connection(), vec![1; 1 << 20]);
        let common = Arc::new(Common {
            peer_timeout: Duration::from_secs(60),
            splicer: Splicer::default(),
        });
        let mut endpoint = TcpEndpoint::open(sender, Lease::Unlimited, None, &common).unwrap();
        let (is_lent, has_more) = (true, false);
        let parts = [bytes[..0].into(), bytes[..].into()];
        let send = || endpoint.send_part(parts, LongPart { is_lent, has_more });
        let counts = std::iter::repeat_with(send).map(io::Result::unwrap);
        let taken: usize = counts.take_while(|&count| count > 0).sum();
        endpoint.abandon();
        drop(endpoint);
        let mut received = Vec::new();
        receiver.read_to_end(&mut received).unwrap_err();
        assert!(received.len() < taken);
    }
}
