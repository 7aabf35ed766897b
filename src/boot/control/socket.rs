//! A non-blocking socket of the control thread, with its buffers.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsRawFd;

use bytemuck::Pod;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};

pub(super) struct ControlSocket {
    /// `None` only while it is being handed to a client.
    stream: Option<TcpStream>,
    incoming: Vec<u8>,
    outgoing: VecDeque<u8>,
}

impl ControlSocket {
    pub(super) fn new(stream: TcpStream, registry: &Registry, token: Token) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        let interest = Interest::READABLE | Interest::WRITABLE;
        registry.register(&mut SourceFd(&stream.as_raw_fd()), token, interest)?;
        Ok(Self {
            stream: Some(stream),
            incoming: Vec::new(),
            outgoing: VecDeque::new(),
        })
    }

    pub(super) fn stream(&self) -> &TcpStream {
        self.stream.as_ref().expect("not yet handed over")
    }

    pub(super) fn hand_over(mut self, registry: &Registry) -> TcpStream {
        let _ = registry.deregister(&mut SourceFd(&self.stream().as_raw_fd()));
        self.stream.take().expect("not yet handed over")
    }

    /// Queues `parts`, and sends as much of the queue as the socket takes.
    pub(super) fn send(&mut self, parts: &[&[u8]]) -> io::Result<()> {
        parts.iter().for_each(|part| self.outgoing.extend(*part));
        while !self.outgoing.is_empty() {
            match self.stream().write(self.outgoing.as_slices().0) {
                Ok(count) => _ = self.outgoing.drain(..count),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(cause) => return Err(cause),
            }
        }
        // A long message must not keep its buffer for the rest of the job.
        self.outgoing = VecDeque::new();
        Ok(())
    }

    /// The next `count` bytes, once all have arrived. It reads nothing beyond them.
    pub(super) fn receive(&mut self, count: usize) -> io::Result<Option<Vec<u8>>> {
        let mut bytes = std::mem::take(&mut self.incoming);
        let missing = (count - bytes.len()) as u64;
        match self.stream().take(missing).read_to_end(&mut bytes) {
            Ok(_) if bytes.len() == count => Ok(Some(bytes)),
            Ok(_) => Err(io::Error::new(
                ErrorKind::UnexpectedEof,
                "the other end closed the connection",
            )),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {
                self.incoming = bytes;
                Ok(None)
            }
            Err(cause) => Err(cause),
        }
    }

    pub(super) fn receive_value<T: Pod>(&mut self) -> io::Result<Option<T>> {
        let bytes = self.receive(size_of::<T>())?;
        Ok(bytes.map(|bytes| bytemuck::pod_read_unaligned(&bytes)))
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        // A forked child may hold a copy, and closing ours would then tell the peer nothing.
        if let Some(stream) = &self.stream {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}
