//! How a handler tells the engine when to poll it.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Wake, Waker};
use std::time::Instant;

use rustix::event::epoll::EventFlags;

use super::events::EventSets;
use super::{Engine, Handler};
use crate::memory::lock;
use crate::transport::{Endpoint, Interest, Readiness};

struct Token {
    engine: Arc<Engine>,
    number: u64,
}

impl Wake for Token {
    fn wake(self: Arc<Self>) {
        self.engine.handover.schedule(self.number);
    }
}

/// A handler's place in the engine, which it loses when this is dropped.
pub(crate) struct Source(Arc<Token>);

impl Source {
    /// Its events are lost until it has a handler.
    pub(crate) fn new(engine: &Arc<Engine>) -> Self {
        Self(Arc::new(Token {
            engine: engine.clone(),
            number: engine.next_token.fetch_add(1, Ordering::Relaxed),
        }))
    }

    pub(super) fn token(&self) -> u64 {
        self.0.number
    }

    fn events(&self) -> &EventSets {
        &self.0.engine.handover.sleeper
    }

    pub(crate) fn set_handler(&self, handler: Arc<dyn Handler>) {
        let _replaced = lock(&self.0.engine.handlers).insert(self.0.number, handler);
    }

    /// Has the handler polled as soon as possible. Any thread may call it.
    pub(crate) fn waker(&self) -> Waker {
        self.0.clone().into()
    }

    /// Has the handler polled by `deadline`, and perhaps sooner.
    pub(crate) fn poll_by(&self, deadline: Instant) {
        self.0.engine.defer(self.0.number, Some(deadline));
    }

    /// Has the handler polled again, soon if the engine has had work lately.
    pub(crate) fn keep_polling(&self) {
        self.0.engine.defer(self.0.number, None);
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        let _removed = lock(&self.0.engine.handlers).remove(&self.0.number);
    }
}

fn events_of(interest: Interest) -> EventFlags {
    match interest {
        Interest::Read => EventFlags::IN,
        Interest::ReadWrite => EventFlags::IN | EventFlags::OUT,
    }
}

/// An endpoint whose events make the engine poll a handler.
pub(crate) struct Watched<E: Endpoint + ?Sized> {
    pub(crate) endpoint: Box<E>,
    pub(crate) source: Source,
    /// How the event set watches the descriptor.
    events: Option<EventFlags>,
}

impl<E: Endpoint + ?Sized> Watched<E> {
    pub(crate) fn new(endpoint: Box<E>, source: Source) -> Self {
        Self {
            endpoint,
            source,
            events: None,
        }
    }

    /// Has the handler polled once the endpoint can do what `interest` says.
    #[inline]
    pub(crate) fn arm(&mut self, interest: Interest) -> io::Result<()> {
        match self.endpoint.arm(interest)? {
            Readiness::Event(interest) if self.events == Some(events_of(interest)) => Ok(()),
            readiness => self.follow(readiness),
        }
    }

    fn follow(&mut self, readiness: Readiness) -> io::Result<()> {
        match readiness {
            Readiness::Now => self.source.waker().wake(),
            Readiness::Poll => self.source.keep_polling(),
            Readiness::Event(interest) if let Some(named) = self.named_descriptor() => {
                let events = events_of(interest);
                (self.source.events()).watch(named, events, self.events.is_some())?;
                self.events = Some(events);
            }
            Readiness::Event(_) => {}
        }
        Ok(())
    }

    fn named_descriptor(&self) -> Option<(BorrowedFd<'_>, u64)> {
        Some((self.endpoint.descriptor()?, self.source.token()))
    }

    /// Says that the endpoint has just moved something, so that the engine may poll it directly.
    pub(crate) fn note_traffic(&self) {
        if !self.source.events().is_detached(self.source.token())
            && let Some((events, named)) = self.events.zip(self.named_descriptor())
        {
            self.source.events().note_traffic(named, events);
        }
    }

    /// Ignores the descriptor until the next `arm`.
    pub(crate) fn disarm(&mut self) {
        if let Some((_, named)) = self.events.take().zip(self.named_descriptor()) {
            self.source.events().unwatch(named);
        }
    }
}

impl<E: Endpoint + ?Sized> Drop for Watched<E> {
    fn drop(&mut self) {
        // Closing would leave the descriptor in the event set if a forked child held a copy.
        self.disarm();
    }
}
