//! The control service: how one rank reaches another outside the data path.
//!
//! A process has at most one TCP listener and one thread for it. Transports set up their
//! connections through it, and the failure detector and the debugging tools run on it. It shares
//! no lock with the data path, so it answers while that is stuck and while the program computes.
//!
//! Every connection starts with a [`handshake`] in which both ends prove that they know the job's
//! secret. It is then either handed to a client, or kept for [`calls`].

mod addresses;
mod calls;
mod dial;
mod event_loop;
mod handshake;
#[cfg(fuzzing)]
pub(crate) mod harness;
mod socket;

use std::io;
use std::net::TcpStream;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use addresses::AddressBook;
pub use addresses::offered_addresses;
use bytemuck::{Pod, Zeroable};
use event_loop::{Command, EventLoop};

use super::{Admission, Boot, Lease, Permit, SilenceTimer, Topology, failure};
use crate::{Error, Link, Options, Result};

/// Names a client of the control service. Each client declares its own constant.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Service([u8; 8]);

impl Service {
    /// `name` has at most 8 bytes.
    pub(crate) const fn named(name: &str) -> Self {
        let mut bytes = [0; 8];
        let (used, _) = bytes.split_at_mut(name.len());
        used.copy_from_slice(name.as_bytes());
        Self(bytes)
    }
}

/// One process's end of the control service.
///
/// The ranks that can be reached are those that run a data server, and all ranks if a debugging
/// tool or a time-out is on. A connection or call that arrives before its handler is set waits
/// for it. Handlers and callbacks run on the control thread, and must not wait for other ranks.
pub(crate) struct Control {
    addresses: Arc<AddressBook>,
    commands: mpsc::Sender<Command>,
    /// Both are `None` in a job that has no use for the thread.
    waker: Option<mio::Waker>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Control {
    pub(crate) const REPEAT_INTERVAL: Duration = SilenceTimer::INTERVAL;

    /// Collective. Fails on every rank or on none.
    pub(crate) fn start(
        boot: &Arc<dyn Boot>,
        topology: &Topology,
        options: &Options,
    ) -> Result<Arc<Self>> {
        let has_tool = options.check_races || options.trace.is_some();
        let observed = boot.gather(u8::from(has_tool || options.timeout.is_some()))?;
        let observed = observed.contains(&1) && boot.size() > 1;
        let spans_nodes = topology.nodes.len() > 1;
        let serves = topology.local_index(topology.rank) < options.servers.unwrap_or(1);

        let (mut addresses, mut listener) = (AddressBook::default(), None);
        if observed || spans_nodes {
            let opened = addresses::listen(topology, options, observed || serves);
            let offer = boot.agree(opened.or_else(|cause| {
                // The MPI link needs no TCP, and a job can do without its hang report.
                if has_tool || (spans_nodes && options.link != Link::Mpi) {
                    return Err(cause);
                }
                if !topology.one_network && topology.local_index(topology.rank) == 0 {
                    failure::warn_unwatched(topology, topology.node(), &cause);
                }
                Ok(addresses::Offer::default())
            }))?;
            addresses = AddressBook::gather(&**boot, topology, &offer)?;
            listener = offer.listener;
        }

        let (commands, received) = mpsc::channel();
        let addresses = Arc::new(addresses);
        let spawn = || {
            let (mut event_loop, waker) =
                EventLoop::new(listener, addresses.clone(), topology, options)?;
            let boot = boot.clone();
            let run = move || {
                let served =
                    boot.without_unwinding("the control service", || event_loop.run(received));
                if let Err(cause) = served {
                    boot.abort(&format!("the control service failed: {cause}"));
                }
            };
            let thread = thread::Builder::new().name("farspan-control".to_owned());
            io::Result::Ok((waker, thread.spawn(run)?))
        };
        let needed = observed || spans_nodes || !topology.watched.is_empty();
        let spawned = needed.then(spawn).transpose();
        let spawned = spawned.map_err(Error::starting("starting the control thread"));
        let control = spawned.map(|spawned| {
            let (waker, thread) = spawned.unzip();
            Arc::new(Self {
                addresses,
                commands,
                waker,
                thread: Mutex::new(thread),
            })
        });
        boot.agree(control)
    }

    /// Whether `rank` has a listener.
    pub(crate) fn listens(&self, rank: usize) -> bool {
        self.addresses.port(rank).is_some()
    }

    /// Opens a connection to `rank`, without waiting. `done` gets a non-blocking, authenticated
    /// stream with `TCP_NODELAY`, of which no byte of payload has been read.
    ///
    /// It waits as long as it takes for a rank that is stopped or has no room, but fails once its host has
    /// been silent for `FARSPAN_PEER_TIMEOUT`.
    pub(crate) fn connect(
        &self,
        rank: usize,
        service: Service,
        done: impl FnOnce(io::Result<(TcpStream, Lease)>) + Send + 'static,
    ) {
        self.send(Command::Connect(rank, service, Callback::new(done)));
    }

    /// Hands each connection for `service` that `admission` has room for to `handler`, with the
    /// rank that opened it.
    pub(crate) fn on_connection(
        &self,
        service: Service,
        admission: Arc<Admission>,
        handler: impl Fn(usize, TcpStream, Permit) + Send + Sync + 'static,
    ) {
        self.send(Command::OnConnection(service, admission, Box::new(handler)));
    }

    /// Sends `message` to `rank`, which may be this one, without waiting. `done` gets the answer.
    /// Calls to one rank are handled in order. It fails when [`connect`](Self::connect) would.
    pub(crate) fn call(
        &self,
        rank: usize,
        service: Service,
        message: Vec<u8>,
        done: impl FnOnce(io::Result<Vec<u8>>) + Send + 'static,
    ) {
        self.send(Command::Call(rank, service, message, Callback::new(done)));
    }

    /// Has `handler` answer each call for `service`. It gets the calling rank and the message.
    pub(crate) fn on_call(
        &self,
        service: Service,
        handler: impl Fn(usize, &[u8]) -> Vec<u8> + Send + Sync + 'static,
    ) {
        self.send(Command::OnCall(service, Box::new(handler)));
    }

    /// Runs `task` on the control thread after `delay`, unless the service has stopped by then.
    #[cfg_attr(not(feature = "rdma"), allow(dead_code))]
    pub(crate) fn after(&self, delay: Duration, task: impl FnOnce() + Send + 'static) {
        self.send(Command::After(delay, Box::new(task)));
    }

    /// Runs `check` every `REPEAT_INTERVAL`, until it returns false.
    pub(crate) fn repeat(&self, check: impl FnMut() -> bool + Send + 'static) {
        self.send(Command::Repeat(Box::new(check)));
    }

    /// Joins the thread, drops the handlers, and fails what is unanswered. Later calls and
    /// connections fail at once, on the thread that asks for them.
    pub(crate) fn stop(&self) {
        self.send(Command::Stop);
        let thread = self.thread.lock().expect("no holder panics").take();
        // A callback on the control thread may drop the last reference to this value.
        if let Some(thread) = thread.filter(|it| it.thread().id() != thread::current().id()) {
            let _ = thread.join();
        }
    }

    fn send(&self, command: Command) {
        if let (Ok(()), Some(waker)) = (self.commands.send(command), &self.waker) {
            waker.wake().expect("an open eventfd takes a write");
        }
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.stop();
    }
}

/// A client's `done`. It runs exactly once: with an error, if it is dropped without an outcome.
struct Callback<T>(Option<Box<dyn FnOnce(io::Result<T>) + Send>>);

impl<T> Callback<T> {
    fn new(done: impl FnOnce(io::Result<T>) + Send + 'static) -> Self {
        Self(Some(Box::new(done)))
    }

    fn finish(mut self, outcome: io::Result<T>) {
        self.0.take().expect("only this method takes it")(outcome);
    }
}

impl<T> Drop for Callback<T> {
    fn drop(&mut self) {
        if let Some(done) = self.0.take() {
            done(Err(io::Error::other("the control service has stopped")));
        }
    }
}
