//! The data-server route: requests to a thread on the target's node.

mod channel;
mod connection;
#[cfg(test)]
mod fuzz;
mod link;
mod protocol;
mod service;
mod wire;

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;

use bytemuck::Zeroable;
pub(super) use channel::Channel;
use link::{Endpoint, Kind, Listener, Pipe};
use service::Service;

use super::Runtime;
use super::rdma::Adapter;
use crate::boot::{Boot, Topology};
use crate::memory::{Arena, Chores};
use crate::{Error, Options, Result};

/// Why a connection is of no further use.
pub(super) type Failure = io::Error;

/// Where this rank finds each node's server.
pub(super) struct Directory {
    kind: Kind,
    /// By node; empty in a job of one node.
    endpoints: Vec<Endpoint>,
}

impl Directory {
    fn connect(runtime: &Runtime, node: usize) -> io::Result<Box<dyn Pipe>> {
        link::connect(
            runtime,
            &runtime.directory.kind,
            &runtime.directory.endpoints[node],
        )
    }
}

/// A server thread of this process. Dropping it stops the thread.
pub(super) struct Server {
    service: Arc<Service>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    /// Collective. In a job of several nodes, the first ranks of each node start one server each.
    pub(super) fn start_all(
        boot: &Arc<dyn Boot>,
        topology: &Topology,
        arena: &Arc<Arena>,
        adapter: Option<&Arc<Adapter>>,
        options: &Options,
    ) -> Result<(Option<Self>, Directory)> {
        let kind = boot.agree(Kind::choose(&**boot, adapter, options))?;
        if topology.nodes.len() == 1 {
            return Ok((
                None,
                Directory {
                    kind,
                    endpoints: Vec::new(),
                },
            ));
        }
        let servers = options.servers.unwrap_or(1);
        let start = || -> Result<_> {
            let (listener, endpoint) = link::listen(&**boot, &kind, topology, options)?;
            let server = Self::start(listener, boot, topology, arena, options);
            Ok((
                server.map_err(Error::starting("starting the data server"))?,
                endpoint,
            ))
        };
        let started = boot.agree(
            (topology.local_index(topology.rank) < servers)
                .then(start)
                .transpose(),
        )?;
        let all = boot.gather(
            started
                .as_ref()
                .map_or(Endpoint::zeroed(), |started| started.1),
        )?;
        // An origin always uses the same server of a node, which keeps its requests in order.
        let mine = |ranks: &Vec<u32>| all[ranks[topology.rank % servers.min(ranks.len())] as usize];
        let directory = Directory {
            kind,
            endpoints: topology.nodes.iter().map(mine).collect(),
        };
        Ok((started.map(|started| started.0), directory))
    }

    fn start(
        listener: Box<dyn Listener>,
        boot: &Arc<dyn Boot>,
        topology: &Topology,
        arena: &Arc<Arena>,
        options: &Options,
    ) -> io::Result<Self> {
        let host = connection::Host {
            arena: arena.clone(),
            secret: topology.secret,
            delay: options.server_delay,
        };
        let service = Arc::new(Service::new(
            listener,
            host,
            topology.local_index(topology.rank),
            boot.clone(),
        )?);
        let serving = service.clone();
        let thread = std::thread::Builder::new()
            .name("farspan-server".to_owned())
            .spawn(move || serving.run())?;
        Ok(Self {
            service,
            thread: Some(thread),
        })
    }

    pub(super) fn chores(&self) -> Arc<dyn Chores> {
        self.service.clone()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.service.stop();
        self.thread.take().map(JoinHandle::join);
    }
}
