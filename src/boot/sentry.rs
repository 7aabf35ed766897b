//! Noticing a dead rank or a lost host, whatever the link and whatever the ranks are doing.
//!
//! Not every launcher ends a job when a rank dies: `srun` by default does not. So each rank
//! watches the process of the next one on its host. And in a job that spans hosts, each node's
//! first rank keeps an idle TCP connection to the next node's. It is never accepted and carries no
//! data: the two kernels keep it alive between them.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rustix::process::{Pid, test_kill_process};
use socket2::Socket;

use super::network::{self, Pulse};
use super::{Boot, GRACE, Topology, say};
use crate::{Error, Options, Result};

/// Start-up waits no longer than this for a network that the job may not even use.
const CONNECT_TIME: Duration = Duration::from_secs(10);
/// Connections that the kernel holds for the listener: one is wanted, and strangers get the rest.
const BACKLOG: i32 = 8;

/// Dropping it looks like this node's death to a sentry that is still watching.
#[derive(Default)]
pub(crate) struct Sentry {
    _listener: Option<Socket>,
    /// The thread stops when the sender is dropped.
    watcher: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Sentry {
    /// Collective.
    pub(crate) fn post(
        boot: &Arc<dyn Boot>,
        topology: &Topology,
        options: &Options,
    ) -> Result<Self> {
        let (listener, line) = if topology.one_network {
            (None, None)
        } else {
            Line::open(&**boot, topology, options)?
        };
        let ward = topology.ward;
        let watcher = (ward.is_some() || line.is_some()).then(|| watch(boot.clone(), ward, line));
        let watcher = watcher.transpose();
        Ok(Self {
            _listener: listener,
            watcher: boot.agree(watcher.map_err(Error::starting("starting a thread")))?,
        })
    }

    /// Stops watching. All ranks must have done so before any exits.
    pub(crate) fn relieve(&mut self) {
        if let Some((sender, thread)) = self.watcher.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

impl Drop for Sentry {
    fn drop(&mut self) {
        self.relieve();
    }
}

fn watch(
    boot: Arc<dyn Boot>,
    ward: Option<(usize, Pid)>,
    mut line: Option<Line>,
) -> io::Result<(Sender<()>, JoinHandle<()>)> {
    let (sender, relieved) = mpsc::channel();
    let body = move || {
        let stays_on_duty = |time| relieved.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
        while stays_on_duty(Pulse::INTERVAL) {
            let death = ward
                .filter(|&(_, process)| test_kill_process(process) == Err(rustix::io::Errno::SRCH))
                .map(|(rank, _)| format!("rank {rank} has died"));
            if let Some(news) = death.or_else(|| line.as_mut()?.failure())
                && stays_on_duty(GRACE)
            {
                boot.abort(&news);
            }
        }
    };
    let thread = std::thread::Builder::new().name("farspan-sentry".to_owned());
    Ok((sender, thread.spawn(body)?))
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Post {
    address: [u8; 16],
    /// 0 if the rank does not listen.
    port: u32,
}

/// The idle connection to the next node.
struct Line {
    socket: Socket,
    pulse: Pulse,
    peer: String,
}

impl Line {
    /// Collective. A node's first rank gets a listener for the previous node, and a line.
    fn open(
        boot: &(dyn Boot + 'static),
        topology: &Topology,
        options: &Options,
    ) -> Result<(Option<Socket>, Option<Self>)> {
        let leads = topology.local_index(topology.rank) == 0;
        // The verbs and MPI links can do without TCP, so a job starts unwatched rather than not.
        let unwatched = |node, cause: &dyn std::fmt::Display| {
            let node = topology.name_node(node);
            say(&format!(
                "farspan: warning: a loss of {node} may go unnoticed: {cause}"
            ));
        };
        let listening = leads
            .then(|| network::listen(topology, options, BACKLOG))
            .and_then(|listening| {
                let warn = |cause: &Error| unwatched(topology.node(), cause);
                listening.inspect_err(warn).ok()
            });
        let post = |&(_, address, port): &_| Post { address, port };
        let posts = boot.gather(listening.as_ref().map_or(Post::zeroed(), post))?;

        let next = (topology.node() + 1) % topology.nodes.len();
        let Post { address, port } = posts[topology.nodes[next][0] as usize];
        let connect = || {
            let socket = network::connect(address, port, options.patience().min(CONNECT_TIME))?;
            Ok::<_, io::Error>(Self {
                pulse: Pulse::start(&socket, options.patience())?,
                socket,
                peer: topology.name_node(next),
            })
        };
        let line = (leads && port != 0)
            .then(connect)
            .and_then(|line| line.inspect_err(|cause| unwatched(next, cause)).ok());
        Ok((listening.map(|listening| listening.0), line))
    }

    fn failure(&mut self) -> Option<String> {
        // The end of the listener's process resets the connection.
        let reset = self.socket.take_error().unwrap_or_else(Some);
        let cause = reset.or_else(|| self.pulse.check(&self.socket).err())?;
        Some(format!("the connection to {} failed: {cause}", self.peer))
    }
}
