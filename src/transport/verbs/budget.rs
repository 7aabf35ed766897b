//! How many connections and buffers a rank may have, given the device and the locked-memory limit.

use std::io;
use std::sync::Arc;

use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::buffers::{RESERVE_BYTES, ReceivePool, SLOT_BYTES};
use super::device::Domain;
use super::error::LOCKED_MEMORY_REMEDY;
use super::queue::MESSAGE_DEPTH;
use super::stream::{CREDITS, MOST_ARRIVING, MOST_SIGNALLED};
use crate::boot::ConnectionBound;
use crate::transport::Environment;
use crate::{Link, Rdma};

/// The memory that a queue pair locks. An adapter's queues take up to 512 bytes a request.
const MESSAGE_PAIR_BYTES: usize = 24 << 10;
const ORIGIN_PAIR_BYTES: usize = 96 << 10;
const TARGET_PAIR_BYTES: usize = 16 << 10;
/// A direct connection needs one chunk for staging, or no transfer could go on.
const CHUNK_BYTES: usize = 64 << 10;
/// An entry of a completion queue, whose length devices round up to a power of two.
const COMPLETION_BYTES: usize = 2 * 64;
/// A rank may have this many connections of each kind to a node: for small and for bulk transfers.
const LANES: usize = 2;
/// The most slots in each pool of a data server, and of any other rank.
const SERVER_SLOTS: usize = 1024;
const CLIENT_SLOTS: usize = 256;

/// The sizes of what all message connections of a rank share.
pub(super) struct Pools {
    pub(super) connections: usize,
    /// For sending, and as many for receiving if those are shared.
    pub(super) slots: usize,
    pub(super) shares_receives: bool,
}

impl Pools {
    fn receives(&self) -> usize {
        match self.shares_receives {
            true => self.slots,
            false => self.connections * MOST_ARRIVING,
        }
    }

    /// Room for all that can be waiting, and for the requests of a few pairs that fail.
    pub(super) fn completions(&self) -> usize {
        let sends = self.slots + self.connections * MOST_SIGNALLED;
        self.receives() + sends + 8 * MESSAGE_DEPTH as usize
    }

    fn bytes(&self) -> usize {
        (self.slots + self.receives()) * SLOT_BYTES
            + self.connections * RESERVE_BYTES
            + self.completions() * COMPLETION_BYTES
    }
}

pub(super) struct Budget {
    pub(super) bound: ConnectionBound,
    /// The connections that the job could make without a bound.
    pub(super) possible: ConnectionBound,
    /// The lesser of the two, which is what room is set aside for.
    pub(super) planned: ConnectionBound,
    /// `None` if another transport carries the messages.
    pub(super) pools: Option<Pools>,
    /// The locked memory that is left for windows and buffers.
    pub(super) spare_bytes: usize,
}

impl Budget {
    /// `domains` starts with that of the rank's own port. No node has more than `rails` rails.
    pub(super) fn new(
        environment: &Environment,
        domains: &[Arc<Domain>],
        rails: usize,
    ) -> io::Result<Self> {
        let (topology, options) = (environment.topology, environment.options);
        let (port, limit) = (&domains[0].port, raise_locked_memory_limit());
        let has_messages = matches!(options.link, Link::Auto | Link::Verbs);
        let possible = possible_connections(environment, has_messages);
        let most_shared = ReceivePool::most_shared(&domains[0]);
        let most_slots = match possible.accepted {
            0 => CLIENT_SLOTS,
            _ => SERVER_SLOTS,
        };
        let most_slots = (limit / 16 / SLOT_BYTES).clamp(2, most_slots);
        let most_slots = most_slots.min(most_shared.unwrap_or(usize::MAX));

        // A direct connection takes a queue pair for each rail.
        let mut most =
            node_pairs(environment, domains, rails)?.min(options.node_connections()) / rails;
        loop {
            let bound = ConnectionBound::new(topology, options, most);
            let planned = ConnectionBound {
                opened: bound.opened.min(possible.opened),
                accepted: bound.accepted.min(possible.accepted),
            };
            let connections = planned.opened + planned.accepted;
            let pools = has_messages.then(|| Pools {
                connections,
                slots: (connections * CREDITS / 2).clamp(2, most_slots),
                shares_receives: most_shared.is_some(),
            });
            let needed = pools.as_ref().map_or(0, Pools::bytes)
                + planned.opened * (rails * ORIGIN_PAIR_BYTES + CHUNK_BYTES)
                + planned.accepted * (domains.len() * TARGET_PAIR_BYTES).max(MESSAGE_PAIR_BYTES);
            let completions = pools.as_ref().map_or(0, Pools::completions);
            if most > 0
                && (needed > limit / 2 || completions > port.device.attributes.max_cqe as usize)
            {
                most = most * 3 / 4;
                continue;
            }
            if needed > limit {
                return Err(io::Error::other(format!(
                    "connections over {port} need {} KiB of locked memory, but the limit is {} KiB; \
                     {LOCKED_MEMORY_REMEDY}",
                    needed >> 10,
                    limit >> 10,
                )));
            }
            return Ok(Self {
                bound,
                possible,
                planned,
                pools,
                // The program's MPI draws on the same limit, so windows never take all of it.
                spare_bytes: limit - needed.max(limit / 4),
            });
        }
    }
}

/// The queue pairs that this node may take. Half of a device's are left to the program's MPI, and
/// the nodes of one machine divide the rest by their ranks.
fn node_pairs(
    environment: &Environment,
    domains: &[Arc<Domain>],
    rails: usize,
) -> io::Result<usize> {
    let ports = domains.iter().map(|domain| &domain.port);
    let port = ports.min_by_key(|port| port.device.attributes.max_qp);
    let (port, topology) = (port.expect("a rank has a port"), environment.topology);
    let (pairs, ranks) = (
        port.device.attributes.max_qp as usize,
        topology.machine_ranks,
    );
    // A rank needs to open one connection, and may have to accept one.
    if pairs / 2 < 2 * rails * ranks {
        return Err(io::Error::other(format!(
            "{port} has {pairs} queue pairs, and {ranks} ranks need {}, of which half are left to MPI",
            4 * rails * ranks
        )));
    }
    Ok(pairs / 2 * topology.neighbours().len() / ranks)
}

/// What this rank would open and accept if every rank used every node.
fn possible_connections(environment: &Environment, has_messages: bool) -> ConnectionBound {
    let (topology, options) = (environment.topology, environment.options);
    let (ranks, neighbours) = (environment.boot.size(), topology.neighbours().len());
    let (index, remote_ranks) = (topology.local_index(topology.rank), ranks - neighbours);
    let servers = options.servers.unwrap_or(1).min(neighbours);
    let (messages, direct) = (
        usize::from(has_messages),
        usize::from(options.rdma != Rdma::Off),
    );
    let clients = usize::from(index < servers) * ranks.div_ceil(servers).min(remote_ranks);
    let origins = usize::from(index == 0) * remote_ranks;
    ConnectionBound {
        opened: LANES * (messages + direct) * (topology.nodes.len() - 1),
        accepted: LANES * (messages * clients + direct * origins),
    }
}

/// Raises the limit on locked memory to the hard one, and returns how many bytes can be locked.
fn raise_locked_memory_limit() -> usize {
    let mut limit = getrlimit(Resource::Memlock);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Memlock, limit);
    let exempt =
        capabilities(None).is_ok_and(|all| all.effective.contains(CapabilitySet::IPC_LOCK));
    let bytes = getrlimit(Resource::Memlock).current.filter(|_| !exempt);
    bytes.map_or(usize::MAX, |bytes| bytes as usize)
}
