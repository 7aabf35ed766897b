//! A stream of bytes that takes and gives them in random parts, and holds some back until `flush`.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::{Fuse, Hostile};
use crate::memory::{Span, lock};
use crate::transport::{Endpoint, Interest, LongPart, MessageEndpoint, Readiness};

/// The most that one call moves.
const MOST_BYTES: usize = 256 << 10;

pub(super) struct HostileMessages {
    inner: Box<dyn MessageEndpoint>,
    can_sleep: bool,
    rng: Rng,
    fuse: Fuse,
    /// What `send` has taken and the inner endpoint has not, and when it may go on.
    held: Vec<u8>,
    held_until: Instant,
    /// The last byte that was taken with the promise of more.
    corked: Option<u8>,
}

impl HostileMessages {
    pub(super) fn new(transport: &Hostile, inner: Box<dyn MessageEndpoint>) -> Self {
        Self {
            inner,
            can_sleep: transport.capabilities.can_sleep,
            rng: lock(&transport.rng).fork(),
            fuse: transport.cut_messages,
            held: Vec::new(),
            held_until: Instant::now(),
            corked: None,
        }
    }

    /// How many of `offered` bytes to move. Short parts split headers.
    fn portion(&mut self, offered: usize) -> usize {
        offered.min(match self.rng.u8(..8) {
            0 => 0,
            1 => self.rng.usize(1..40),
            2 => self.rng.usize(1..=offered.min(MOST_BYTES)),
            _ => MOST_BYTES,
        })
    }
}

impl Endpoint for HostileMessages {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.inner.descriptor().filter(|_| self.can_sleep)
    }

    fn lease(&self) -> Option<crate::boot::Lease> {
        self.inner.lease()
    }

    fn retire(&mut self) {
        self.inner.retire();
    }

    fn arm(&mut self, interest: Interest) -> io::Result<Readiness> {
        // The descriptor is level-triggered, so it also shows what was refused for no reason, and
        // that held bytes can go on.
        let interest = if self.held.is_empty() {
            interest
        } else {
            Interest::ReadWrite
        };
        let readiness = self.inner.arm(interest)?;
        Ok(if self.can_sleep {
            readiness
        } else {
            Readiness::Poll
        })
    }
}

impl MessageEndpoint for HostileMessages {
    fn send(&mut self, parts: [Span; 2]) -> io::Result<usize> {
        self.send_part(parts, LongPart::default())
    }

    fn send_part(&mut self, parts: [Span; 2], part: LongPart) -> io::Result<usize> {
        let offered = parts[0].len() + parts[1].len();
        assert_ne!(offered, 0, "an empty send");
        if !self.flush()? {
            return Ok(0);
        }
        self.fuse.burn()?;
        self.held = vec![0; self.portion(offered)];
        let (taken, into) = (self.held.len(), Span::from(&mut self.held[..]));
        into.slice(into.copy_from(parts[0])..).copy_from(parts[1]);
        // A kernel would send the last bytes after a while. Here they wait for ever.
        self.held.splice(..0, self.corked.take());
        self.corked = self.held.pop_if(|_| part.has_more);
        match self.rng.u8(..64) {
            0 => self.held_until = Instant::now() + Duration::from_micros(self.rng.u64(..2000)),
            1..32 => _ = self.flush()?,
            _ => {}
        }
        Ok(taken)
    }

    fn receive(&mut self, into: Span) -> io::Result<usize> {
        assert_ne!(into.len(), 0, "an empty receive");
        match self.portion(into.len()) {
            0 => Ok(0),
            count => self.inner.receive(into.slice(..count)),
        }
    }

    fn flush(&mut self) -> io::Result<bool> {
        if !self.held.is_empty() && self.held_until <= Instant::now() {
            let sent = self.inner.send([self.held[..].into(), [][..].into()])?;
            self.held.drain(..sent);
        }
        Ok(self.inner.flush()? && self.held.is_empty())
    }
}
