//! What a process holds in a job of several nodes: its engine, its transports, and its peers.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use super::direct::{DirectChannel, Registry};
use super::peer::{Peer, Requests};
use super::pool::Pool;
use super::release::Relay;
use super::request::Channel;
use super::select::{CROSSOVER_BYTES, Lane, Selector};
use super::server::protocol::Purpose;
use super::server::{self, BufferPool, Connection};
use super::stats::Counters;
use crate::boot::{Boot, GRACE, Topology};
use crate::memory::{Arena, lock};
use crate::progress::{Engine, Handler, Source, Watched};
use crate::transport::{Environment, Transport, Transports};
use crate::{Error, Result};

/// A mutex that the engine cannot hog while it streams: whoever is next holds `turn`.
struct PeerLock {
    turn: Mutex<()>,
    /// Whether somebody holds `turn`. Only fairness depends on it.
    is_contended: AtomicBool,
    peer: Mutex<Peer>,
}

impl PeerLock {
    fn new(node: usize) -> Box<Self> {
        Box::new(Self {
            turn: Mutex::new(()),
            is_contended: AtomicBool::new(false),
            peer: Mutex::new(Peer::new(node)),
        })
    }

    #[inline(always)]
    fn lock(&self) -> MutexGuard<'_, Peer> {
        let is_free = !self.is_contended.load(Ordering::Relaxed);
        let at_once = is_free.then(|| self.peer.try_lock().ok()).flatten();
        at_once.unwrap_or_else(|| self.lock_in_turn())
    }

    #[cold]
    fn lock_in_turn(&self) -> MutexGuard<'_, Peer> {
        let _turn = lock(&self.turn);
        self.is_contended.store(true, Ordering::Relaxed);
        let peer = lock(&self.peer);
        self.is_contended.store(false, Ordering::Relaxed);
        peer
    }
}

pub(super) struct Network {
    pub(super) engine: Arc<Engine>,
    pub(super) messages: Arc<dyn Transport>,
    /// `None` without the direct route.
    pub(super) registry: Option<Arc<Registry>>,
    pub(super) selector: Selector,
    pub(super) topology: Arc<Topology>,
    pub(super) arena: Arc<Arena>,
    pub(super) counters: Arc<Counters>,
    pub(super) relay: Arc<Relay>,
    pub(super) server_delay: Option<Duration>,
    /// For how many more steps bulk connections leave frequent turns to small operations.
    pub(super) short_steps: Arc<AtomicU32>,
    pub(super) buffers: Arc<BufferPool>,
    /// For messages and for direct work, if their transports have bounds. They may be the same.
    pools: [Option<Arc<Pool>>; 2],
    boot: Arc<dyn Boot>,
    servers: usize,
    local_index: usize,
    /// By node, made on first use.
    peers: Box<[OnceLock<Box<PeerLock>>]>,
    /// All ranks have completed their work, so other ranks may close their connections.
    pub(super) is_ending: AtomicBool,
    has_failed: AtomicBool,
    /// Whether a peer was closed before all its requests had taken effect.
    pub(super) has_lost_requests: AtomicBool,
}

/// Moves one lane along for the engine.
struct LaneHandler {
    network: Arc<Network>,
    node: usize,
    lane: Lane,
    can_sleep: bool,
}

impl Handler for LaneHandler {
    fn poll(&self) -> bool {
        let step = |peer: &mut Peer| {
            let moves = peer.moves;
            peer.poll(&self.network, self.lane)?;
            peer.arm(self.lane, self.can_sleep)?;
            Ok(peer.moves != moves)
        };
        self.network.with_peer(self.node, step).unwrap_or(false)
    }
}

impl Network {
    pub(super) fn start(
        environment: &Environment,
        transports: &Transports,
        topology: &Arc<Topology>,
        counters: &Arc<Counters>,
    ) -> io::Result<Arc<Self>> {
        let Environment {
            boot,
            arena,
            options,
            ..
        } = *environment;
        let (local_index, memory) = (topology.local_index(topology.rank), arena.clone());
        // If the rank is asleep in a wait, its core is free to poll for what comes next.
        let wake_rank = move || memory.block(local_index).doorbell.ring();
        let registry =
            (transports.direct.clone()).map(|direct| Registry::new(direct, arena.clone()));
        let new_pool =
            |it: &Arc<dyn Transport>| Some(Pool::new(it.most_opened()?, environment.control));
        let pools: Vec<_> = transports.iter().map(new_pool).collect();
        let network = Arc::new(Self {
            engine: Engine::start(boot.clone(), topology.free_cores, wake_rank)?,
            messages: transports.messages.clone(),
            selector: Selector {
                direct: registry.as_ref().map(|registry| registry.capabilities),
                crossover: options.rdma_crossover.unwrap_or(CROSSOVER_BYTES),
            },
            registry: registry.map(Arc::new),
            topology: topology.clone(),
            arena: arena.clone(),
            counters: counters.clone(),
            relay: Arc::default(),
            server_delay: options.server_delay,
            short_steps: Arc::default(),
            buffers: Arc::default(),
            pools: [pools[0].clone(), pools[pools.len() - 1].clone()],
            boot: boot.clone(),
            servers: options.servers.unwrap_or(1),
            local_index,
            peers: topology.nodes.iter().map(|_| OnceLock::new()).collect(),
            is_ending: AtomicBool::new(false),
            has_failed: AtomicBool::new(false),
            has_lost_requests: AtomicBool::new(false),
        });
        let has_one_transport = transports.iter().count() == 1;
        for transport in transports.iter() {
            let failing = network.clone();
            let fail = move |cause| failing.fail_soon(format!("the network failed: {cause}"));
            network
                .engine
                .drive_shared(&**transport, has_one_transport, fail);
        }
        if local_index < network.servers {
            Relay::start(&network);
            server::listen(&network);
        }
        Ok(network)
    }

    /// The rank that serves `origin` on `node`. It is always the same, which keeps requests in order.
    fn server_for(&self, origin: usize, node: usize) -> usize {
        let ranks = &self.topology.nodes[node];
        ranks[origin % self.servers.min(ranks.len())] as usize
    }

    /// Has the events of `source` move a lane along.
    fn attach(self: &Arc<Self>, source: &Source, node: usize, lane: Lane) {
        let direct = self.registry.as_ref().filter(|_| lane.is_direct());
        let transport = direct.map_or(&self.messages, |registry| &registry.transport);
        let (network, can_sleep) = (self.clone(), transport.capabilities().can_sleep);
        source.set_handler(Arc::new(LaneHandler {
            network,
            node,
            lane,
            can_sleep,
        }));
    }

    /// A source whose events move a lane along.
    pub(super) fn new_source(self: &Arc<Self>, node: usize, lane: Lane) -> Source {
        let source = Source::new(&self.engine);
        self.attach(&source, node, lane);
        source
    }

    pub(super) fn pool(&self, lane: Lane) -> Option<&Arc<Pool>> {
        self.pools[usize::from(lane.is_direct())].as_ref()
    }

    /// Starts to connect a lane. Also returns whether that only asks the other end to connect.
    pub(super) fn connect(
        &self,
        source: Source,
        node: usize,
        lane: Lane,
    ) -> io::Result<(Box<dyn Channel>, bool)> {
        self.counters.connection();
        if let Some(registry) = self.registry.as_ref().filter(|_| lane.is_direct()) {
            let endpoint = registry.transport.connect_direct(node, source.waker())?;
            let link = Watched::new(endpoint, source);
            let channel = DirectChannel::new(link, registry.clone(), self.counters.clone());
            return Ok((Box::new(channel), false));
        }
        let (rank, server) = (
            self.topology.rank,
            self.server_for(self.topology.rank, node),
        );
        // Two ranks that serve each other share one connection, which the lower one opens.
        let shares = self.messages.capabilities().prefers_duplex
            && self.server_for(server, self.topology.node()) == rank;
        let purpose = match shares {
            _ if lane.is_bulk() => Purpose::Bulk,
            false => Purpose::Small,
            true if rank < server => Purpose::Shared,
            true => Purpose::CallBack,
        };
        let link = Watched::new(self.messages.connect(server, source.waker())?, source);
        let connection = Connection::open(self, link, purpose)?;
        Ok((Box::new(connection), purpose == Purpose::CallBack))
    }

    /// Opens the small lane to `node`, whose server has asked for that, or else takes `offered`.
    pub(super) fn share_connection(self: &Arc<Self>, node: usize, offered: Option<Connection>) {
        // A failure is the peer's from now on.
        let _ = self.with_peer(node, |peer| {
            if let Some(connection) = offered {
                self.attach(connection.source(), node, Lane::Small);
                peer.share(Box::new(connection))?;
            }
            peer.open(self, Lane::Small)?;
            peer.advance(self, Lane::Small, true)?;
            peer.arm(Lane::Small, true)
        });
    }

    /// The nodes that this process has used.
    pub(super) fn used_nodes(&self) -> impl Iterator<Item = usize> {
        (0..self.peers.len()).filter(|&node| self.peers[node].get().is_some())
    }

    /// Runs `step` on a peer unless that has failed, and wakes whoever may be waiting for it.
    #[inline]
    pub(super) fn with_peer<R>(
        &self,
        node: usize,
        step: impl FnOnce(&mut Peer) -> io::Result<R>,
    ) -> Result<R> {
        let mut peer = self.peers[node].get_or_init(|| PeerLock::new(node)).lock();
        if let Some(cause) = &peer.failure {
            return Err(self.link_error(node, cause));
        }
        let moves = peer.moves;
        match (self.boot).without_unwinding("a connection", || step(&mut peer)) {
            Ok(outcome) if peer.moves == moves => Ok(outcome),
            Ok(outcome) => {
                self.unlock_and_wake(peer);
                Ok(outcome)
            }
            Err(cause) => Err(self.fail_peer(node, peer, cause)),
        }
    }

    #[inline(always)]
    fn unlock_and_wake(&self, mut peer: MutexGuard<Peer>) {
        let due = (!peer.wakers.is_empty()).then(|| peer.take_due_wakers());
        drop(peer);
        // This wakes them, now that the peer is unlocked.
        drop(due);
        self.arena.block(self.local_index).doorbell.ring();
    }

    #[cold]
    fn fail_peer(&self, node: usize, mut peer: MutexGuard<Peer>, cause: io::Error) -> Error {
        let error = self.link_error(node, &cause.to_string());
        // A process that has merely exited is for the launcher to report.
        let all_arrived = peer.has_reached(&peer.quiescence(Requests::All));
        (self.has_lost_requests).fetch_or(!all_arrived, Ordering::AcqRel);
        if cause.kind() != io::ErrorKind::UnexpectedEof || !all_arrived {
            self.fail_soon(error.to_string());
        }
        peer.close(cause.to_string());
        self.unlock_and_wake(peer);
        error
    }

    #[cold]
    pub(super) fn link_error(&self, node: usize, cause: &str) -> Error {
        if self.is_ending.load(Ordering::Acquire) {
            return Error::Ended;
        }
        let (peer, cause) = (self.topology.name_node(node), cause.to_owned());
        Error::Link { peer, cause }
    }

    /// Ends the job after a moment in which a better cause can be reported. Requests have been
    /// lost, and a rank may be waiting for their effect without ever using the connection again.
    pub(super) fn fail_soon(&self, message: String) {
        if self.is_ending.load(Ordering::Acquire) || self.has_failed.swap(true, Ordering::AcqRel) {
            return;
        }
        let (boot, text) = (self.boot.clone(), message.clone());
        let abort = move || {
            std::thread::sleep(GRACE);
            boot.abort(&text)
        };
        if std::thread::Builder::new()
            .name("farspan-abort".to_owned())
            .spawn(abort)
            .is_err()
        {
            self.boot.abort(&message);
        }
    }

    /// Stops the engine and closes all connections, once no rank has a request under way.
    pub(super) fn stop(&self) {
        self.is_ending.store(true, Ordering::Release);
        // A thread that is about to use a node for the first time must find it closed too.
        for node in 0..self.peers.len() {
            let _ = self.with_peer(node, |_| Err::<(), _>(io::ErrorKind::NotConnected.into()));
        }
        // It waits for polls under way, in which a waker may be waiting for a peer.
        self.engine.stop();
        self.registry.iter().for_each(|registry| registry.clear());
    }
}
