//! Counts of what a rank has sent where.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// How an operation reaches its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// Loads and stores in the node's shared memory.
    Shm,
    /// RDMA reads and writes.
    Rdma,
    /// A request to the data server of the target's node.
    Server,
}

impl Route {
    pub(super) fn name(self) -> &'static str {
        ["shm", "rdma", "server"][self as usize]
    }
}

impl fmt::Display for Route {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// What one rank has issued so far. All zero unless `FARSPAN_STATS` is on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The program's operations over shared memory.
    pub shm: u64,
    /// The program's operations over RDMA.
    pub rdma: u64,
    /// The program's operations through data servers.
    pub server: u64,
    /// Messages sent to data servers, those of collectives included.
    pub messages: u64,
    /// Round trips made only to learn that earlier writes have arrived.
    pub fences: u64,
    /// Bytes that the program's operations moved over RDMA.
    pub rdma_bytes: u64,
    /// Those of them that were copied through the pool of registered memory. A
    /// [`Buffer`](crate::Buffer) saves that copy.
    pub staged_bytes: u64,
    /// Connections that it has opened. This keeps growing in a job that needs more than
    /// `FARSPAN_CONNECTIONS` or the device allows.
    pub connections: u64,
}

impl fmt::Display for Stats {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            shm,
            rdma,
            server,
            messages,
            fences,
            rdma_bytes,
            staged_bytes,
            connections,
        } = self;
        write!(
            formatter,
            "shm={shm} rdma={rdma} server={server} messages={messages} fences={fences} \
             rdma_bytes={rdma_bytes} staged_bytes={staged_bytes} connections={connections}"
        )
    }
}

#[derive(Default)]
pub(crate) struct Counters {
    on: bool,
    operations: [AtomicU64; 3],
    messages: AtomicU64,
    fences: AtomicU64,
    rdma_bytes: AtomicU64,
    staged_bytes: AtomicU64,
    connections: AtomicU64,
}

impl Counters {
    pub(super) fn new(on: bool) -> Self {
        Self {
            on,
            ..Self::default()
        }
    }

    fn add(&self, counter: &AtomicU64, count: u64) {
        if self.on {
            counter.fetch_add(count, Relaxed);
        }
    }

    pub(super) fn operation(&self, route: Route) {
        self.add(&self.operations[route as usize], 1);
    }

    pub(super) fn messages(&self, count: u64) {
        self.add(&self.messages, count);
    }

    pub(super) fn connection(&self) {
        self.add(&self.connections, 1);
    }

    pub(super) fn fence(&self) {
        self.add(&self.fences, 1);
    }

    pub(super) fn rdma_bytes(&self, moved: usize, staged: usize) {
        self.add(&self.rdma_bytes, moved as u64);
        self.add(&self.staged_bytes, staged as u64);
    }

    pub(crate) fn read(&self) -> Stats {
        let [shm, rdma, server] = self.operations.each_ref().map(|count| count.load(Relaxed));
        Stats {
            shm,
            rdma,
            server,
            messages: self.messages.load(Relaxed),
            fences: self.fences.load(Relaxed),
            rdma_bytes: self.rdma_bytes.load(Relaxed),
            staged_bytes: self.staged_bytes.load(Relaxed),
            connections: self.connections.load(Relaxed),
        }
    }
}
