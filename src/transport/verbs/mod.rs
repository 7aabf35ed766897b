//! InfiniBand and RoCE, through libibverbs: RDMA reads and writes, and messages as sends.

mod device;
mod direct;
mod error;
mod message;
mod port;
mod queue;
mod setup;
mod start;
mod sys;

use std::io;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use device::Access;
use direct::{KeyCache, VerbsDirect};
use message::VerbsMessages;
use setup::{CONNECT_MESSAGES, Connecting, ConnectionManager, EXPOSE, Pending, REVOKE};
pub(super) use start::start;

use super::{
    Capabilities, DirectCapabilities, DirectEndpoint, MessageEndpoint, Need, Registration,
    Transport,
};
use crate::Link;
use crate::memory::{Key, Span, lock};

struct Verbs {
    manager: Arc<ConnectionManager>,
    keys: Arc<Mutex<KeyCache>>,
    /// Each node's first rank, which has the node's registrations and the queue pairs that use them.
    first_ranks: Vec<u32>,
    node: usize,
}

impl Transport for Verbs {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            link: Link::Verbs,
            can_sleep: true,
            prefers_duplex: false,
            direct: Some(DirectCapabilities {
                places_in_order: true,
                orders_read_after_write: true,
                completion_is_visible: false,
                registers_local: true,
            }),
        }
    }

    fn connect(&self, rank: usize, waker: Waker) -> io::Result<Box<dyn MessageEndpoint>> {
        let queue = VerbsMessages::queue_pair(&self.manager.domain)?;
        lock(&self.manager.held)
            .queue_pairs
            .push(queue.resources.clone());
        let pending = self.manager.connect(rank, CONNECT_MESSAGES, queue, waker);
        Ok(Box::new(VerbsMessages::new(Connecting::Waiting(pending))))
    }

    fn accept(&self, waker: &Waker) -> io::Result<Option<(usize, Box<dyn MessageEndpoint>)>> {
        let mut held = lock(&self.manager.held);
        let Some((rank, queue)) = held.incoming.pop_front() else {
            held.acceptor = Some(waker.clone());
            return Ok(None);
        };
        Ok(Some((
            rank,
            Box::new(VerbsMessages::new(Connecting::Done(queue))),
        )))
    }

    fn stop(&self) {
        *lock(&self.manager.held) = Default::default();
        *lock(&self.keys) = KeyCache::default();
    }

    fn connect_direct(&self, node: usize, waker: Waker) -> io::Result<Box<dyn DirectEndpoint>> {
        let (manager, rank) = (self.manager.clone(), self.first_ranks[node] as usize);
        Ok(Box::new(VerbsDirect::connect(
            manager,
            self.keys.clone(),
            rank,
            waker,
        )?))
    }

    fn register(&self, memory: Span<'static>, need: Need) -> io::Result<Box<dyn Registration>> {
        Ok(Box::new(self.manager.domain.register(
            memory,
            Access::Local,
            need,
        )?))
    }

    fn expose(&self, allocation: Key, open: bool) -> io::Result<Pending<()>> {
        let (rank, task) = (
            self.first_ranks[self.node],
            if open { EXPOSE } else { REVOKE },
        );
        Ok(self
            .manager
            .ask(rank as usize, task, allocation, Waker::noop().clone()))
    }

    fn device(&self) -> Option<(String, u8, u8)> {
        let port = &self.manager.domain.port;
        Some((port.device_name.clone(), port.number, port.gid.index))
    }
}
