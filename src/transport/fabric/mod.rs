//! Slingshot, EFA, Omni-Path and whatever else libfabric drives.
//!
//! A process has one connectionless `FI_EP_RDM` endpoint, which all its streams and direct
//! endpoints share. From the bottom up: [`sys`], [`provider`], [`domain`], [`queue`], [`worker`],
//! and then [`message`], [`direct`] and [`shared`].

mod buffers;
mod direct;
mod domain;
mod message;
mod provider;
mod queue;
mod shared;
mod stall;
mod start;
mod sys;
mod worker;

use std::io;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use bytemuck::{Pod, Zeroable, bytes_of, try_pod_read_unaligned};
use direct::FabricDirect;
use domain::Region;
use message::FabricMessages;
use shared::FabricShared;
use stall::StallDetector;
pub(super) use start::start;
pub(crate) use start::survey;
use sys::{FI_READ, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_WRITE};
use worker::Worker;

use super::{
    Capabilities, DirectCapabilities, DirectEndpoint, Environment, MessageEndpoint, Need,
    Registration, SharedEndpoint, Transport,
};
use crate::Link;
use crate::boot::{Control, Service};
use crate::memory::{Arena, Key, Span, lock};

/// A call is an [`Exposure`], whose answer is an `errno` or 0. An empty one only asks for an answer.
const SERVICE: Service = Service::named("fabric");

/// Asks a node's first rank to register one of the node's allocations, or to end that.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Exposure {
    allocation: Key,
    open: u32,
}

impl Exposure {
    fn apply(self, worker: &Mutex<Worker>, arena: &Arena) -> Result<(), i32> {
        let mut worker = lock(worker);
        if self.open != 0 {
            let memory = arena.span(self.allocation).ok_or(libc::EINVAL)?;
            let region = (worker.queue.domain).register(memory, FI_REMOTE_READ | FI_REMOTE_WRITE);
            let region = region.map_err(sys::CallError::errno)?;
            worker.keys.exposed.insert(self.allocation, region);
        } else if let Some(region) = worker.keys.exposed.remove(&self.allocation) {
            worker.queue.domain.deregister(region);
            arena.evict_from_caches(self.allocation);
        }
        Ok(())
    }
}

struct Fabric {
    worker: Arc<Mutex<Worker>>,
    direct: DirectCapabilities,
    control: Arc<Control>,
    /// Each node's first rank, which has the node's registrations.
    first_ranks: Vec<u32>,
    node: usize,
    peer_timeout: Duration,
}

impl Fabric {
    fn new(environment: &Environment, worker: Worker) -> Self {
        let direct = worker.queue.domain.provider.capabilities;
        let (worker, topology) = (Arc::new(Mutex::new(worker)), environment.topology);
        // Weak, so that a job which goes on without libfabric lets go of the device.
        let (weak, arena) = (Arc::downgrade(&worker), environment.arena.clone());
        environment.control.on_call(SERVICE, move |_, call| {
            let exposure = try_pod_read_unaligned::<Exposure>(call).ok();
            let outcome = exposure.zip(weak.upgrade());
            let outcome = outcome.map_or(Err(libc::ENOTCONN), |(it, to)| it.apply(&to, &arena));
            bytes_of(&outcome.err().unwrap_or(0)).to_vec()
        });
        Self {
            worker,
            direct,
            control: environment.control.clone(),
            first_ranks: topology.nodes.iter().map(|ranks| ranks[0]).collect(),
            node: topology.node(),
            peer_timeout: environment.options.silence_limit(),
        }
    }
}

struct LocalRegion(Arc<Mutex<Worker>>, Region);

impl Registration for LocalRegion {
    fn key(&self) -> u64 {
        self.1.descriptor
    }
}

impl Drop for LocalRegion {
    fn drop(&mut self) {
        lock(&self.0).queue.domain.deregister(self.1);
    }
}

impl Transport for Fabric {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            link: Link::Fabric,
            // If the provider has to be polled, the shared endpoint alone says so.
            can_sleep: true,
            prefers_duplex: false,
            direct: Some(self.direct),
        }
    }

    fn connect(&self, rank: usize, waker: Waker) -> io::Result<Box<dyn MessageEndpoint>> {
        Ok(Box::new(FabricMessages::connect(&self.worker, rank, waker)))
    }

    fn accept(&self, waker: &Waker) -> io::Result<Option<(usize, Box<dyn MessageEndpoint>)>> {
        let accepted = FabricMessages::accept(&self.worker, waker);
        Ok(accepted.map(|(rank, endpoint)| (rank, Box::new(endpoint) as _)))
    }

    fn shared_endpoint(&self, waker: Waker) -> Option<Box<dyn SharedEndpoint>> {
        let stalls = StallDetector::new(self.control.clone(), self.peer_timeout);
        Some(Box::new(FabricShared::new(&self.worker, waker, stalls)))
    }

    fn stop(&self) {
        lock(&self.worker).fail("the job has ended");
    }

    fn connect_direct(&self, node: usize, waker: Waker) -> io::Result<Box<dyn DirectEndpoint>> {
        let rank = self.first_ranks[node] as usize;
        Ok(Box::new(FabricDirect::connect(&self.worker, rank, waker)))
    }

    fn register(&self, memory: Span<'static>, _: Need) -> io::Result<Box<dyn Registration>> {
        let region = (lock(&self.worker).queue.domain).register(memory, FI_READ | FI_WRITE)?;
        Ok(Box::new(LocalRegion(self.worker.clone(), region)))
    }

    fn expose(&self, allocation: Key, open: bool) -> io::Result<Receiver<io::Result<()>>> {
        let (open, (outcome, pending)) = (open.into(), mpsc::channel());
        let done = move |answer: io::Result<Vec<u8>>| {
            let _ = outcome.send(answer.and_then(|code| match try_pod_read_unaligned(&code) {
                Ok(0) => Ok(()),
                Ok(errno) => Err(io::Error::from_raw_os_error(errno)),
                Err(_) => Err(io::ErrorKind::InvalidData.into()),
            }));
        };
        let call = bytes_of(&Exposure { allocation, open }).to_vec();
        (self.control).call(self.first_ranks[self.node] as usize, SERVICE, call, done);
        Ok(pending)
    }

    fn provider(&self) -> Option<String> {
        Some(lock(&self.worker).queue.domain.provider.to_string())
    }
}
