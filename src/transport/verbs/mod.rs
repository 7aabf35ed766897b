//! InfiniBand and RoCE, through libibverbs: RDMA reads and writes, and messages as sends.
//!
//! | Files | Job |
//! |---|---|
//! | `sys`, `device`, `completions`, `queue`, `buffers` | The library, and safe handles of its objects |
//! | `port`, `nearness`, `budget`, `start` | What a rank uses, and how much of it |
//! | `calls`, `handshake` | Asking another rank for a connection or a registration |
//! | `target`, `exposure` | Answering that |
//! | `direct` | The endpoint for reads and writes |
//! | `stream`, `worker`, `message` | The endpoints for messages |

mod budget;
mod buffers;
mod calls;
mod completions;
mod device;
mod direct;
mod error;
mod exposure;
mod handshake;
mod message;
mod nearness;
mod port;
mod queue;
mod start;
mod stream;
mod sys;
mod target;
mod worker;

use std::io;
use std::sync::Arc;
use std::task::Waker;

use calls::{Call, EXPOSE, Pending, REVOKE};
use device::{Access, Domain};
use direct::{DirectShared, KeyCache, VerbsDirect};
use handshake::Connector;
use message::{VerbsMessages, VerbsShared};
pub(super) use start::start;
use target::Target;

use super::{
    Capabilities, DirectCapabilities, DirectEndpoint, MessageEndpoint, Need, Registration,
    SharedEndpoint, Transport,
};
use crate::Link;
use crate::memory::{Key, Span, lock};

struct Verbs {
    /// That of the rank's own port.
    domain: Arc<Domain>,
    connector: Connector,
    target: Arc<Target>,
    direct: Arc<DirectShared>,
    /// Each node's first rank, which has the node's registrations, and its number of rails.
    nodes: Vec<(u32, u8)>,
    node: usize,
    most_opened: usize,
    /// Whether every port of the job [moves data by itself](port::Port::is_adapter).
    are_all_adapters: bool,
}

impl Verbs {
    fn first_rank_and_rails(&self, node: usize) -> (usize, usize) {
        let (rank, rails) = self.nodes[node];
        (rank as usize, rails.into())
    }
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
                keeps_words_whole: self.are_all_adapters,
                registers_local: true,
                completes_on_shared_endpoint: false,
            }),
        }
    }

    fn most_opened(&self) -> Option<usize> {
        Some(self.most_opened)
    }

    fn connect(&self, rank: usize, waker: Waker) -> io::Result<Box<dyn MessageEndpoint>> {
        let link = (self.connector).connect_messages(&self.target.worker, rank, waker);
        Ok(Box::new(VerbsMessages(link)))
    }

    fn accept(&self, waker: &Waker) -> io::Result<Option<(usize, Box<dyn MessageEndpoint>)>> {
        Ok(self.target.backlog.pop(waker).map(|(rank, mut endpoint)| {
            endpoint.set_waker(waker.clone());
            (rank, Box::new(endpoint) as _)
        }))
    }

    fn shared_endpoint(&self, _: Waker) -> Option<Box<dyn SharedEndpoint>> {
        Some(Box::new(VerbsShared::new(&self.target.worker)?))
    }

    fn stop(&self) {
        self.target.stop();
        *lock(&self.direct.keys) = KeyCache::default();
    }

    fn connect_direct(&self, node: usize, waker: Waker) -> io::Result<Box<dyn DirectEndpoint>> {
        let (to, shared) = (self.first_rank_and_rails(node), self.direct.clone());
        let link = (self.connector).connect_direct(&self.domain, to, waker.clone())?;
        Ok(Box::new(VerbsDirect::new(link, shared, to, waker)))
    }

    fn register(&self, memory: Span<'static>, need: Need) -> io::Result<Box<dyn Registration>> {
        Ok(Box::new(self.domain.register(
            memory,
            Access::Local,
            need,
        )?))
    }

    fn expose(&self, allocation: Key, open: bool) -> io::Result<Pending<()>> {
        let call = Call::about(if open { EXPOSE } else { REVOKE }, allocation);
        let (rank, _) = self.first_rank_and_rails(self.node);
        let (cores, waker) = (nearness::own_cores(), Waker::noop().clone());
        Ok((self.direct.caller).ask(rank, call, bytemuck::cast_slice(&cores), waker))
    }

    fn device(&self) -> Option<(String, u8, u8)> {
        let port = &self.domain.port;
        Some((port.device_name.clone(), port.number, port.gid.index))
    }
}
