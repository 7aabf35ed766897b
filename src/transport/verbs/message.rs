//! The message endpoints, and the completion queue under them as the engine sees it.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use super::completions::{BATCH, Completions};
use super::handshake::Connecting;
use super::worker::{SharedWorker, StreamId, Worker};
use crate::boot::Lease;
use crate::memory::Span;
use crate::transport::{Endpoint, Interest, MessageEndpoint, Readiness, SharedEndpoint};

/// Dropping it closes the stream at both ends.
pub(super) struct StreamHandle {
    pub(super) worker: SharedWorker,
    pub(super) id: StreamId,
    pub(super) lease: Lease,
}

impl Drop for StreamHandle {
    fn drop(&mut self) {
        // A worker that has stopped has no streams, and the engine reports one that has failed.
        let _ = self.worker.with(|worker| worker.release(self.id));
    }
}

pub(super) struct VerbsMessages(pub(super) Connecting<StreamHandle>);

impl VerbsMessages {
    /// Gives the default while it is connecting.
    fn with<R: Default>(
        &mut self,
        step: impl FnOnce(&mut Worker, StreamId) -> io::Result<R>,
    ) -> io::Result<R> {
        match self.0.advance()? {
            Some(stream) => stream.worker.with(|worker| step(worker, stream.id)),
            None => Ok(R::default()),
        }
    }
}

fn readiness(is_ready: bool) -> Readiness {
    match is_ready {
        true => Readiness::Now,
        false => Readiness::Event(Interest::Read),
    }
}

impl Endpoint for VerbsMessages {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn arm(&mut self, interest: Interest) -> io::Result<Readiness> {
        self.with(|worker, id| Ok(worker.arm(id, interest)))
            .map(readiness)
    }

    fn lease(&self) -> Option<Lease> {
        self.0.connected().map(|stream| stream.lease)
    }
}

impl MessageEndpoint for VerbsMessages {
    fn send(&mut self, parts: [Span; 2]) -> io::Result<usize> {
        self.with(|worker, id| worker.send(id, parts))
    }

    fn receive(&mut self, into: Span) -> io::Result<usize> {
        self.with(|worker, id| worker.receive(id, into))
    }

    fn set_waker(&mut self, waker: Waker) {
        // The next call reports an error too.
        let _ = self.with(|worker, id| {
            worker.stream(id).0.waker = waker;
            Ok(())
        });
    }
}

pub(super) struct VerbsShared {
    worker: SharedWorker,
    completions: Arc<Completions>,
}

impl VerbsShared {
    pub(super) fn new(worker: &SharedWorker) -> Option<Self> {
        Some(Self {
            completions: worker.with(|it| Ok(it.completions.clone())).ok()?,
            worker: worker.clone(),
        })
    }
}

impl Endpoint for VerbsShared {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.completions.descriptor())
    }

    fn arm(&mut self, _: Interest) -> io::Result<Readiness> {
        self.worker.with(|worker| {
            self.completions.arm()?;
            Ok(readiness(worker.poll(None)? == BATCH))
        })
    }
}

impl SharedEndpoint for VerbsShared {
    fn poll(&mut self) -> io::Result<bool> {
        self.worker.with(|worker| Ok(worker.poll(None)? > 0))
    }

    fn deadline(&self) -> Option<Instant> {
        None
    }
}
