//! Driving a transport whose endpoints all depend on one queue.

use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use super::{Engine, Handler, Source, Watched};
use crate::memory::lock;
use crate::transport::{Interest, SharedEndpoint, Transport};

struct SharedHandler<F> {
    /// `None` once it has failed.
    link: Mutex<Option<Watched<dyn SharedEndpoint>>>,
    fail: F,
}

impl Engine {
    /// Polls the shared endpoint of `transport`, if it has one, in every round, and tells `fail` if
    /// that fails. A job has at most one such transport, which may be its only one.
    pub(crate) fn drive_shared(
        self: &Arc<Self>,
        transport: &dyn Transport,
        is_only_transport: bool,
        fail: impl Fn(io::Error) + Send + Sync + 'static,
    ) {
        let source = Source::new(self);
        let waker = source.waker();
        if let Some(endpoint) = transport.shared_endpoint(waker.clone()) {
            let link = Mutex::default();
            let handler = Arc::new(SharedHandler { link, fail });
            source.set_handler(handler.clone());
            let direct = transport.capabilities().direct;
            let has_all = direct.is_none_or(|it| it.completes_on_shared_endpoint);
            (self.has_one_queue).store(is_only_transport && has_all, Ordering::Relaxed);
            self.shared.store(source.token(), Ordering::Relaxed);
            *lock(&handler.link) = Some(Watched::new(endpoint, source));
            waker.wake();
        }
    }
}

impl<F: Fn(io::Error) + Send + Sync> Handler for SharedHandler<F> {
    fn poll(&self) -> bool {
        let mut slot = lock(&self.link);
        let step = |link: &mut Watched<dyn SharedEndpoint>| {
            let worked = link.endpoint.poll()?;
            if worked {
                link.note_traffic();
            }
            // Arming takes system calls, so a driver leaves it until it hands back.
            if !Engine::is_driving() {
                link.arm(Interest::Read)?;
                (link.endpoint.deadline()).inspect(|&deadline| link.source.poll_by(deadline));
            }
            Ok(worked)
        };
        (slot.as_mut().map_or(Ok(false), step)).unwrap_or_else(|cause| {
            *slot = None;
            (self.fail)(cause);
            true
        })
    }
}
