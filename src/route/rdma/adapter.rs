//! A rank's use of RDMA: agreeing on it, registering allocations, and which transfers it takes.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use super::sys as ffi;
use bytemuck::Zeroable;

use super::device::Device;
use super::keeper::Keeper;
use super::line::{Doorway, Line, REGISTER, REVOKE};
use super::local::LocalMemory;
use super::port::{Lack, Port};
use super::queue::Address;
use super::{Direct, check};
use crate::boot::{Boot, Secret, Topology, say};
use crate::memory::{Arena, Segment, Waiter, lock};
use crate::route::{Action, Mode, Transfer};
use crate::{Error, Link, Options, Rdma, Result};

/// An adapter takes about 150 ns for a request, and the server's copies about 0.15 ns for a byte.
const CROSSOVER_BYTES: usize = 1024;
/// So few requests take less time than a server needs to notice one.
const FEW_ROWS: usize = 8;
/// Up to here the server's copies cost less than the round trip between a direct put and its signal.
const SIGNALLED_BYTES: usize = 32 << 10;
/// What one end of a context's connections to a node locks, at most, with the adapter's own queues.
const CONNECTION_BYTES: usize = 512 << 10;

/// This rank's allocations that are registered, or may be.
struct Ledger {
    /// To the keeper of this rank's node.
    line: Line,
    by_slot: HashMap<u32, Segment>,
}

pub(crate) struct Adapter {
    pub(in crate::route) device: Arc<Device>,
    pub(super) local: LocalMemory,
    /// Each node's keeper and name. Empty if only the verbs link is in use.
    pub(super) doorways: Vec<(Doorway, String)>,
    /// `None` without the direct route, and after the job.
    ledger: Mutex<Option<Ledger>>,
    keeper: Mutex<Option<Keeper>>,
    /// For waits on keepers, which need none of the server's work.
    waiter: Waiter,
    crossover: usize,
    secret: Secret,
    arena: Arc<Arena>,
}

fn open(port: Result<Port, Lack>, topology: &Topology, options: &Options) -> Result<Arc<Device>> {
    let port = port.map_err(|lack| match lack {
        Lack::Device if let Err(cause) = ffi::load() => Error::Start(format!(
            "there is no RDMA device without libibverbs, of the package rdma-core or libibverbs1 ({cause})"
        )),
        Lack::Device => Error::Start(
            "there is no RDMA device; `ibv_devinfo` must list one, which needs its kernel driver, \
             its libibverbs provider and /dev/infiniband"
                .to_owned(),
        ),
        Lack::UsablePort(faults) => Error::Start(faults),
    })?;
    // SAFETY: no preconditions. If it comes too late, MPI has registered memory and seen to forks.
    unsafe {
        let status = ffi::load().ok().and_then(|all| all.ibv_is_fork_initialized);
        if status.is_none_or(|status| status() == ffi::IBV_FORK_DISABLED) {
            ffi::ibv_fork_init();
        }
    }
    let serves = topology.local_index(topology.rank) < options.servers.unwrap_or(1);
    let clients = usize::from(serves) * (topology.node_of.len() - topology.neighbours().len());
    let needed = (topology.nodes.len() - 1 + clients) * CONNECTION_BYTES;
    Device::open(port, needed, options.patience()).map_err(|cause| Error::Start(cause.to_string()))
}

impl Adapter {
    /// Collective. All ranks get an adapter, or none does.
    pub(crate) fn start(
        boot: &Arc<dyn Boot>,
        topology: &Topology,
        arena: &Arc<Arena>,
        waiter: Waiter,
        options: &Options,
    ) -> Result<Option<Arc<Self>>> {
        let direct = options.rdma != Rdma::Off && topology.nodes.len() > 1;
        let insisting = match (options.rdma, options.link) {
            (Rdma::Require, _) => Some("FARSPAN_RDMA=require"),
            (_, Link::Verbs) => Some("FARSPAN_LINK=verbs"),
            _ if direct => None,
            _ => return Ok(None),
        };
        let port = boot.agree(Port::choose(options))?;
        let has_device = u8::from(!matches!(port, Err(Lack::Device)));
        let any_device = boot.gather(has_device)?.contains(&1);
        let started = boot
            .agree(open(port, topology, options))
            .and_then(|device| {
                let adapter = Self {
                    local: LocalMemory::new(device.clone()),
                    device,
                    doorways: Vec::new(),
                    ledger: Mutex::default(),
                    keeper: Mutex::default(),
                    waiter,
                    crossover: options.rdma_crossover.unwrap_or(CROSSOVER_BYTES),
                    secret: topology.secret,
                    arena: arena.clone(),
                };
                if direct {
                    adapter.join(boot, topology, options)
                } else {
                    Ok(Arc::new(adapter))
                }
            });
        match (started, insisting) {
            (Err(Error::Start(cause)), Some(setting)) => {
                Err(Error::Start(format!("{setting}, but {cause}")))
            }
            (Err(Error::Start(cause)), None) => {
                if any_device && topology.rank == 0 {
                    say(&format!(
                        "farspan: warning: not using RDMA, because {cause} (FARSPAN_RDMA=off \
                         silences this)"
                    ));
                }
                Ok(None)
            }
            (started, _) => started.map(Some),
        }
    }

    /// Collective. Starts the keepers, and shows that each node can read from the next: an active
    /// port says nothing of where it leads.
    fn join(
        mut self,
        boot: &Arc<dyn Boot>,
        topology: &Topology,
        options: &Options,
    ) -> Result<Arc<Self>> {
        let keeps = topology.local_index(topology.rank) == 0;
        let start = || Keeper::start(boot, topology, &self.arena, &self.device, options);
        let (keeper, doorway) = boot.agree(keeps.then(start).transpose())?.unzip();
        self.keeper = Mutex::new(keeper);
        let all = boot.gather(doorway.unwrap_or(Doorway::zeroed()))?;
        let of_node =
            |(node, ranks): (usize, &Vec<u32>)| (all[ranks[0] as usize], topology.name_node(node));
        self.doorways = topology.nodes.iter().enumerate().map(of_node).collect();

        let adapter = Arc::new(self);
        let (waiter, next) = (
            &adapter.waiter,
            (topology.node() + 1) % topology.nodes.len(),
        );
        let try_next = || {
            let mut direct = Direct::connect(&adapter, waiter, next)?;
            direct.read_marker(waiter)?;
            direct.finish_fence(waiter)
        };
        let reaching = format!("reading from {} by RDMA", adapter.doorways[next].1);
        boot.agree(
            keeps
                .then(try_next)
                .transpose()
                .map_err(Error::starting(&reaching)),
        )?;
        let line = adapter.open_line(waiter, topology.node());
        let line = boot.agree(line.map_err(Error::starting("reaching the node's RDMA keeper")))?;
        let by_slot = HashMap::new();
        *lock(&adapter.ledger) = Some(Ledger { line, by_slot });
        Ok(adapter)
    }

    /// The device, port number and GID index in use.
    pub(crate) fn port(&self) -> (String, u8, u8) {
        let port = &self.device.port;
        let device = port.name.rsplit_once(':').unwrap_or_default().0;
        (device.to_owned(), port.number, port.gid.index)
    }

    pub(super) fn open_line(&self, waiter: &Waiter, node: usize) -> io::Result<Line> {
        let (doorway, name) = &self.doorways[node];
        Line::open(waiter, doorway, name, self.secret, self.device.patience)
    }

    /// Whether `transfer`, to another node, goes by the direct route.
    #[inline]
    pub(crate) fn takes(&self, transfer: &Transfer, mode: Mode) -> bool {
        let (bytes, row_bytes) = (transfer.shape.bytes(), transfer.shape.row_bytes());
        let suits = match mode {
            // An aggregate's small operations are many short rows.
            Mode::Aggregate => row_bytes >= self.crossover,
            Mode::Blocking | Mode::NonBlocking => {
                row_bytes >= self.crossover || bytes <= FEW_ROWS * row_bytes
            }
            Mode::Internal => false,
        };
        let shortest = if transfer.signal.is_some() {
            SIGNALLED_BYTES
        } else {
            0
        };
        suits
            && bytes > shortest
            && !matches!(transfer.action, Action::Accumulate(_))
            && transfer.remote.target.segment.remote_key().is_some()
    }

    fn start_of(&self, segment: &Segment) -> *mut u8 {
        self.arena.base().wrapping_add(segment.offset)
    }

    /// Lets this rank's transfers use its allocation `segment` in place. It is registered for that
    /// now if `at_once`, else at the first use. If that fails, they are staged.
    pub(crate) fn offer(&self, segment: &Segment, at_once: bool) {
        if let Some(ledger) = lock(&self.ledger).as_mut().filter(|_| segment.bytes > 0) {
            ledger.by_slot.insert(segment.key.slot, *segment);
            // SAFETY: the runtime calls `withdraw` before it frees an allocation.
            unsafe { self.local.add(self.start_of(segment), segment.bytes) };
            at_once.then(|| self.local.lease(self.start_of(segment)));
        }
    }

    /// As `offer`, and registers `segment` for other nodes too. On an error it is only offered.
    pub(crate) fn expose(&self, segment: &mut Segment) -> io::Result<()> {
        self.offer(segment, false);
        let mut ledger = lock(&self.ledger);
        let Some(Ledger { line, by_slot }) = ledger.as_mut().filter(|_| segment.bytes > 0) else {
            return Ok(());
        };
        let answer = line.ask(&self.waiter, REGISTER, segment.key, Address::zeroed())?;
        if answer.error != 0 {
            return Err(io::Error::from_raw_os_error(answer.error));
        }
        segment.set_remote_key(answer.remote_key);
        by_slot.insert(segment.key.slot, *segment);
        Ok(())
    }

    /// Ends all registrations of the allocation in `slot`. Only then may its pages be freed.
    pub(crate) fn withdraw(&self, slot: u32) -> io::Result<()> {
        let mut ledger = lock(&self.ledger);
        let Some(Ledger { line, by_slot }) = ledger.as_mut() else {
            return Ok(());
        };
        let Some(segment) = by_slot.remove(&slot) else {
            return Ok(());
        };
        self.local.remove(self.start_of(&segment));
        if segment.remote_key().is_some() {
            let answer = line.ask(&self.waiter, REVOKE, segment.key, Address::zeroed())?;
            check("revoking a registration", answer.error)?;
        }
        Ok(())
    }

    /// Unlocks everything, once no rank has a connection left.
    pub(crate) fn stop(&self) {
        *lock(&self.ledger) = None;
        *lock(&self.keeper) = None;
        self.local.clear();
    }
}
