//! Agreeing at start-up whether the job uses verbs.

use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use bytemuck::Zeroable;
use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::Verbs;
use super::device::Domain;
use super::error::LOCKED_MEMORY_REMEDY;
use super::message;
use super::port::{NoPort, Port};
use super::queue::{Capacity, QueuePair};
use super::setup::{CONNECT_DIRECT, ConnectionManager, LOOK_UP};
use crate::boot::say;
use crate::memory::Key;
use crate::transport::{Environment, Transport};
use crate::{Error, Link, Rdma, Result};

/// The memory that one end of a connection locks. An adapter's queues take up to 512 bytes a request.
const MESSAGE_END_BYTES: usize = message::CAPACITY.buffer_bytes + (56 << 10);
/// This includes one chunk for staging, without which no transfer could go on.
const DIRECT_ORIGIN_BYTES: usize = 160 << 10;
const DIRECT_TARGET_BYTES: usize = 16 << 10;
/// A rank may have this many connections of each kind to a node: for small and for bulk transfers.
const CONNECTIONS: usize = 2;

/// Collective. All ranks get the transport, or none does.
pub(in crate::transport) fn start(environment: &Environment) -> Result<Option<Arc<dyn Transport>>> {
    let Environment {
        boot,
        topology,
        options,
        ..
    } = environment;
    let insisting = match (options.rdma, options.link) {
        (Rdma::Require, _) => Some("FARSPAN_RDMA=require"),
        (_, Link::Verbs) => Some("FARSPAN_LINK=verbs"),
        (Rdma::Auto, _) if topology.nodes.len() > 1 => None,
        _ => return Ok(None),
    };
    let port = boot.agree(Port::choose(options))?;
    let has_device = !matches!(
        port,
        Err(NoPort {
            has_device: false,
            ..
        })
    );
    let any_device = boot.gather(u8::from(has_device))?.contains(&1);
    let opened = port
        .map_err(|none| none.cause)
        .and_then(|port| open(environment, port).map_err(|cause| cause.to_string()));
    let started = boot.agree(opened.map_err(Error::Start)).and_then(|verbs| {
        boot.agree(try_next_node(environment, &verbs))
            .map(|()| verbs)
    });
    match (started, insisting) {
        (Err(Error::Start(cause)), Some(setting)) => {
            Err(Error::Start(format!("{setting}, but {cause}")))
        }
        (Err(Error::Start(cause)), None) => {
            if any_device && topology.rank == 0 {
                say(&format!(
                    "farspan: warning: not using RDMA, because {cause} (FARSPAN_RDMA=off silences this)"
                ));
            }
            Ok(None)
        }
        (started, _) => Ok(Some(Arc::new(started?))),
    }
}

fn open(environment: &Environment, port: Port) -> io::Result<Verbs> {
    let (needed, limit) = (connection_bytes(environment), raise_locked_memory_limit());
    if limit < needed {
        return Err(io::Error::other(format!(
            "connections over {port} need {} KiB of locked memory, but the limit is {} KiB; \
             {LOCKED_MEMORY_REMEDY}",
            needed >> 10,
            limit >> 10,
        )));
    }
    // The program's MPI draws on the same limit, so windows never take all of it.
    let domain = Domain::new(port, limit - needed.max(limit / 4))?;
    let topology = environment.topology;
    Ok(Verbs {
        manager: ConnectionManager::start(environment, domain)?,
        keys: Arc::default(),
        first_ranks: topology.nodes.iter().map(|ranks| ranks[0]).collect(),
        node: topology.node(),
    })
}

/// The memory that this rank locks if every rank of the job makes every connection that it may.
fn connection_bytes(environment: &Environment) -> usize {
    let Environment {
        topology, options, ..
    } = environment;
    let index = topology.local_index(topology.rank);
    let other_nodes = topology.nodes.len() - 1;
    let remote_ranks = topology.node_of.len() - topology.neighbours().len();
    let mut bytes = 0;
    if matches!(options.link, Link::Auto | Link::Verbs) {
        let clients = usize::from(index < options.servers.unwrap_or(1)) * remote_ranks;
        bytes += (other_nodes + clients) * MESSAGE_END_BYTES;
    }
    if options.rdma != Rdma::Off {
        let origins = usize::from(index == 0) * remote_ranks;
        bytes += other_nodes * DIRECT_ORIGIN_BYTES + origins * DIRECT_TARGET_BYTES;
    }
    CONNECTIONS * bytes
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

/// Each node's first rank reads a byte from the next node, since an active port may lead nowhere.
fn try_next_node(environment: &Environment, verbs: &Verbs) -> Result<()> {
    let topology = environment.topology;
    let next = (verbs.node + 1) % topology.nodes.len();
    if next == verbs.node || topology.local_index(topology.rank) != 0 {
        return Ok(());
    }
    let (manager, rank) = (&verbs.manager, verbs.first_ranks[next] as usize);
    let read = || -> io::Result<()> {
        let capacity = Capacity {
            buffer_bytes: 1,
            ..Capacity::LEAST
        };
        let queue = QueuePair::new(&manager.domain, capacity)?;
        let queue = manager.connect(rank, CONNECT_DIRECT, queue, Waker::noop().clone());
        let byte = manager.ask(rank, LOOK_UP, Key::zeroed(), Waker::noop().clone());
        let mut queue = queue.recv().map_err(io::Error::other)??;
        queue.push_probe(byte.recv().map_err(io::Error::other)??);
        queue.post(true)?;
        // The adapter ends the read in an error if nothing answers.
        while queue.in_flight() > 0 {
            std::thread::sleep(Duration::from_micros(200));
            queue.poll(drop)?;
        }
        Ok(())
    };
    let doing = format!("reading from {} by RDMA", topology.name_node(next));
    read().map_err(Error::starting(&doing))
}
