//! Calls and their answers, on a connection that stays open. Each is a [`CallHeader`] and bytes.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable, bytes_of};

use super::socket::ControlSocket;
use super::{Callback, Service};
use crate::boot::{Lease, SilenceTimer, reset_on_close};

/// What a connection for calls asks for in its handshake. Each call names its own service.
pub(super) const CALLS: Service = Service::named("calls");

pub(super) type CallHandler = Box<dyn Fn(usize, &[u8]) -> Vec<u8> + Send>;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct CallHeader {
    service: Service,
    len: usize,
}

/// A connection that carries whole messages.
struct Framed {
    connection: ControlSocket,
    /// Of the message that is arriving.
    header: Option<CallHeader>,
}

impl Framed {
    fn new(connection: ControlSocket) -> Self {
        let header = None;
        Self { connection, header }
    }

    fn send(&mut self, service: Service, message: &[u8]) -> io::Result<()> {
        let len = message.len();
        (self.connection).send(&[bytes_of(&CallHeader { service, len }), message])
    }

    /// The next message, once it is whole and its service is `wanted`.
    fn receive(
        &mut self,
        wanted: impl Fn(&Service) -> bool,
    ) -> io::Result<Option<(Service, Vec<u8>)>> {
        if self.header.is_none() {
            self.header = self.connection.receive_value()?;
        }
        if let Some(CallHeader { service, len }) = self.header.filter(|it| wanted(&it.service))
            && let Some(message) = self.connection.receive(len)?
        {
            self.header = None;
            return Ok(Some((service, message)));
        }
        Ok(None)
    }
}

/// This rank's calls to one other rank.
#[derive(Default)]
pub(super) struct Caller {
    /// `None` while it is being opened.
    connection: Option<(Framed, SilenceTimer)>,
    unsent: Vec<(Service, Vec<u8>)>,
    unanswered: VecDeque<Callback<Vec<u8>>>,
    pub(super) lease: Option<Lease>,
    last_call: Option<Instant>,
}

impl Caller {
    pub(super) fn push(&mut self, service: Service, message: Vec<u8>, done: Callback<Vec<u8>>) {
        self.unsent.push((service, message));
        self.unanswered.push_back(done);
        self.last_call = Some(Instant::now());
    }

    pub(super) fn attach(&mut self, connection: ControlSocket, limit: Duration) -> io::Result<()> {
        let timer = SilenceTimer::start(connection.stream(), limit)?;
        self.connection = Some((Framed::new(connection), timer));
        Ok(())
    }

    pub(super) fn is_idle(&self) -> bool {
        self.unanswered.is_empty()
    }

    /// Whether its lease is over, if it is idle.
    pub(super) fn has_expired(&self) -> bool {
        match self.lease.zip(self.last_call) {
            Some((Lease::Long, last_call)) => last_call.elapsed() > Lease::LONG_IDLE,
            _ => self.lease == Some(Lease::Short),
        }
    }

    /// Closes an idle connection.
    pub(super) fn close(self) {
        if let Some((framed, _)) = self.connection {
            reset_on_close(framed.connection.stream());
        }
    }

    pub(super) fn advance(&mut self) -> io::Result<()> {
        let Some((framed, timer)) = &mut self.connection else {
            return Ok(());
        };
        framed.connection.send(&[])?;
        for (service, message) in self.unsent.drain(..) {
            framed.send(service, &message)?;
        }
        while let Some((_, answer)) = framed.receive(|_| true)? {
            let done = self.unanswered.pop_front();
            done.ok_or(io::ErrorKind::InvalidData)?.finish(Ok(answer));
        }
        timer.check(framed.connection.stream())
    }

    pub(super) fn fail(self, cause: &io::Error) {
        for done in self.unanswered {
            done.finish(Err(io::Error::new(cause.kind(), cause.to_string())));
        }
    }
}

/// Another rank's calls to this one.
pub(super) struct Callee {
    origin: usize,
    framed: Framed,
}

impl Callee {
    pub(super) fn new(origin: usize, connection: ControlSocket) -> Self {
        let framed = Framed::new(connection);
        Self { origin, framed }
    }

    pub(super) fn advance(&mut self, handlers: &HashMap<Service, CallHandler>) -> io::Result<()> {
        self.framed.connection.send(&[])?;
        while let Some((service, call)) = self.framed.receive(|it| handlers.contains_key(it))? {
            let answer = handlers[&service](self.origin, &call);
            self.framed.send(service, &answer)?;
        }
        Ok(())
    }
}
