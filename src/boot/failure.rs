//! The failure detector: it ends the job when a rank has died or a host is lost, whatever the
//! transport and whatever the ranks are doing.
//!
//! Not every launcher ends a job when a rank dies: `srun` by default does not. So each rank
//! watches the process of the next one on its host. And in a job that spans hosts, each node's
//! first rank keeps an idle TCP connection to the next node's. It carries no data: the two kernels
//! keep it alive between them. Both checks run on the control thread.

use std::io::{self, ErrorKind, Read};
use std::net::TcpStream;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use super::{Admission, Boot, Control, GRACE, Service, SilenceTimer, Topology, say};
use crate::{Options, Result};

const LIVENESS: Service = Service::named("liveness");
/// Start-up waits no longer than this for a network that the job may not even use.
const CONNECT_TIME: Duration = Duration::from_secs(10);

/// Watches for as long as it lives. Every rank drops it before any stops its control service,
/// which would look like a death.
pub(crate) struct FailureDetector {
    _alive: Arc<()>,
}

impl FailureDetector {
    /// Collective.
    pub(crate) fn start(
        boot: &Arc<dyn Boot>,
        control: &Control,
        topology: &Topology,
        options: &Options,
    ) -> Result<Self> {
        let mut next_node = None;
        if !topology.one_network && topology.local_index(topology.rank) == 0 {
            let held = Mutex::new(Vec::new());
            control.on_connection(LIVENESS, Admission::new(1, 1), move |_, stream, _| {
                held.lock().expect("no holder panics").push(stream);
            });
            next_node = WatchedNode::connect(control, topology, options);
        }
        let (alive, ranks) = (Arc::new(()), topology.watched.clone());
        if !ranks.is_empty() || next_node.is_some() {
            let (boot, alive, mut failure) = (boot.clone(), Arc::downgrade(&alive), None);
            control.repeat(move || {
                if alive.strong_count() == 0 {
                    return false;
                }
                match &failure {
                    None => {
                        failure = (ranks.iter().find(|(_, process)| process.has_died()))
                            .map(|(rank, _)| format!("rank {rank} has died"))
                            .or_else(|| next_node.as_mut()?.failure())
                            .map(|cause| (cause, Instant::now()));
                    }
                    Some((cause, noticed)) if noticed.elapsed() > GRACE => boot.abort(cause),
                    Some(_) => {}
                }
                true
            });
        }
        // No rank runs the program, which may stop it, while another still connects to it.
        if !topology.one_network {
            boot.gather(0_u8)?;
        }
        Ok(Self { _alive: alive })
    }
}

/// The MPI link can do without TCP, so a job starts unwatched rather than not at all.
pub(super) fn warn_unwatched(topology: &Topology, node: usize, cause: &dyn std::fmt::Display) {
    let node = topology.name_node(node);
    say(&format!(
        "farspan: warning: a loss of {node} may go unnoticed: {cause}"
    ));
}

/// The idle connection to the next node.
struct WatchedNode {
    stream: TcpStream,
    timer: SilenceTimer,
    name: String,
}

impl WatchedNode {
    fn connect(control: &Control, topology: &Topology, options: &Options) -> Option<Self> {
        let node = (topology.node() + 1) % topology.nodes.len();
        // A rank without a listener has given the warning itself.
        let rank = Some(topology.nodes[node][0] as usize).filter(|&rank| control.listens(rank))?;
        let (sender, connected) = mpsc::channel();
        control.connect(rank, LIVENESS, move |stream| _ = sender.send(stream));
        let too_slow = |_| io::Error::other(format!("no answer from it for {CONNECT_TIME:?}"));
        let stream = connected.recv_timeout(CONNECT_TIME).map_err(too_slow);
        let watched = stream.flatten().and_then(|(stream, _)| {
            Ok(Self {
                timer: SilenceTimer::start(&stream, options.silence_limit())?,
                stream,
                name: topology.name_node(node),
            })
        });
        (watched.inspect_err(|cause| warn_unwatched(topology, node, cause))).ok()
    }

    fn failure(&mut self) -> Option<String> {
        let cause = match self.stream.read(&mut [0]) {
            Ok(_) => io::Error::other("the other end closed it"),
            Err(cause) if cause.kind() != ErrorKind::WouldBlock => cause,
            Err(_) => self.timer.check(&self.stream).err()?,
        };
        Some(format!("the connection to {} failed: {cause}", self.name))
    }
}
