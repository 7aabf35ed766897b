//! Transports move bytes between nodes. Each declares what it can do, and knows nothing of what
//! the bytes mean. No method of a transport or an endpoint waits for another process.

#![cfg_attr(
    not(all(feature = "fabric", feature = "mpi", feature = "rdma")),
    allow(
        dead_code,
        reason = "parts of the interface serve transports that are not built"
    )
)]

mod endpoint;

use std::collections::VecDeque;
use std::io;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};
use std::task::Waker;

pub(crate) use endpoint::*;
#[cfg(feature = "fabric")]
pub(crate) use fabric::survey as survey_fabric;
#[cfg(feature = "test-transports")]
pub use hostile::conformance::run as conformance;

use crate::boot::{Boot, Control, Topology};
use crate::memory::{Arena, Key, Span, lock};
use crate::{Error, Link, Options, Rdma, Result};

/// Declares each transport's folder, and lists its `start` in `PROVIDERS`.
macro_rules! providers {
    ($($(#[$condition:meta])? $name:ident,)*) => {
        $($(#[$condition])? mod $name;)*
        const PROVIDERS: &[Start] = &[$($(#[$condition])? $name::start),*];
    };
}

// In order of preference.
providers! {
    #[cfg(feature = "test-transports")] hostile,
    #[cfg(feature = "fabric")] fabric,
    #[cfg(feature = "rdma")] verbs,
    #[cfg(feature = "mpi")] mpi,
    tcp,
}

/// Collective. Starts a transport on all ranks, or on none if the settings or the hardware rule it
/// out. It is an error, on all ranks, if the settings insist on it and it cannot start.
type Start = fn(&Environment) -> Result<Option<Arc<dyn Transport>>>;

/// What a transport may use.
pub(crate) struct Environment<'a> {
    pub(crate) boot: &'a Arc<dyn Boot>,
    pub(crate) topology: &'a Topology,
    pub(crate) control: &'a Arc<Control>,
    pub(crate) arena: &'a Arc<Arena>,
    pub(crate) options: &'a Options,
}

#[derive(Clone, Copy)]
pub(crate) struct Capabilities {
    /// The value of `FARSPAN_LINK` that selects it.
    pub(crate) link: Link,
    /// Whether a waker or a descriptor announces all events. Otherwise it has to be polled.
    pub(crate) can_sleep: bool,
    /// Whether two ranks are faster with one connection for both directions than with one each.
    /// Such a connection is never retired, so this needs room for all that the job can make.
    pub(crate) prefers_duplex: bool,
    /// `None` if it carries messages alone.
    pub(crate) direct: Option<DirectCapabilities>,
}

/// What holds for a transport's own reads and writes, on one endpoint. An order holds only among
/// work on one rank's memory, but a read that would see all writes proves them all.
#[derive(Clone, Copy)]
pub(crate) struct DirectCapabilities {
    /// Whether a write is placed in memory after earlier writes, and a read after earlier reads.
    pub(crate) places_in_order: bool,
    /// Whether a read sees all writes that were posted before it, complete or not.
    pub(crate) orders_read_after_write: bool,
    /// Whether a write's completion proves that the target's memory has it. If not, it proves that
    /// the write is in memory before any read is served that is posted afterwards.
    pub(crate) completion_is_visible: bool,
    /// Whether an aligned read or write of up to 8 bytes is one access to the target's memory. A
    /// copy that the target's kernel makes is not, since it may go byte by byte.
    pub(crate) keeps_words_whole: bool,
    /// Whether local pieces that are not inline must be registered.
    pub(crate) registers_local: bool,
    /// Whether each completion is an event of the [`SharedEndpoint`], asked for or not.
    pub(crate) completes_on_shared_endpoint: bool,
}

/// Whether a registration may take the locked memory that is kept for connections.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Essential,
    Optional,
    /// Private memory that must leave most of the rest to windows.
    Surplus,
}

/// Local memory that direct work may use. Dropping it ends the registration.
pub(crate) trait Registration: Send + Sync {
    /// What a [`Piece`] in it must carry.
    fn key(&self) -> u64;
}

fn unsupported<T>() -> io::Result<T> {
    Err(io::ErrorKind::Unsupported.into())
}

/// The methods from `connect_direct` on are called only if the capabilities have `direct`.
pub(crate) trait Transport: Send + Sync {
    fn capabilities(&self) -> Capabilities;

    /// The most endpoints of both kinds that this rank may have opened, if they take something
    /// scarce. A transport that has such a bound keeps those that it accepts under one by itself.
    fn most_opened(&self) -> Option<usize> {
        None
    }

    /// Starts to connect to `rank`, which listens. Until that is done the endpoint takes nothing.
    /// It calls `waker` for each event that its descriptor does not show.
    fn connect(&self, rank: usize, waker: Waker) -> io::Result<Box<dyn MessageEndpoint>>;

    /// The next connection from a rank of the job, and that rank. If there is none, and the
    /// transport can sleep, it calls `waker` when there is.
    fn accept(&self, waker: &Waker) -> io::Result<Option<(usize, Box<dyn MessageEndpoint>)>>;

    /// The endpoint that its others depend on, if it has one. It is asked for once.
    fn shared_endpoint(&self, _: Waker) -> Option<Box<dyn SharedEndpoint>> {
        None
    }

    /// Lets go of what it holds. No rank of the job has an endpoint any more. It may be called again.
    fn stop(&self) {}

    /// As `connect`, for reads and writes of the exposed allocations of `node`.
    fn connect_direct(&self, _node: usize, _waker: Waker) -> io::Result<Box<dyn DirectEndpoint>> {
        unsupported()
    }

    /// Pins `memory` for this rank's own direct work.
    fn register(&self, _memory: Span<'static>, _: Need) -> io::Result<Box<dyn Registration>> {
        unsupported()
    }

    /// Opens an allocation of this rank's to direct work from other nodes, or closes it again, as
    /// is done before it is freed. The outcome arrives later; an error carries an `errno`.
    fn expose(&self, _allocation: Key, _open: bool) -> io::Result<Receiver<io::Result<()>>> {
        unsupported()
    }

    /// For diagnosis: the device, port and address index that it has chosen.
    fn device(&self) -> Option<(String, u8, u8)> {
        None
    }

    /// For diagnosis: the libfabric provider, its domain, and the library's version.
    fn provider(&self) -> Option<String> {
        None
    }
}

/// Connections that have come in on another thread, with their ranks, until they are accepted.
struct Backlog<T>(Mutex<(Connections<T>, Option<Waker>)>);

type Connections<T> = VecDeque<(usize, T)>;

impl<T> Backlog<T> {
    fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new((VecDeque::new(), None))))
    }

    fn push(&self, rank: usize, connection: T) {
        let (waiting, waker) = &mut *lock(&self.0);
        waiting.push_back((rank, connection));
        waker.take().into_iter().for_each(Waker::wake);
    }

    fn pop(&self, next_waker: &Waker) -> Option<(usize, T)> {
        let (waiting, waker) = &mut *lock(&self.0);
        *waker = Some(next_waker.clone());
        waiting.pop_front()
    }
}

/// The transports of a job.
pub(crate) struct Transports {
    /// Carries requests to the data servers.
    pub(crate) messages: Arc<dyn Transport>,
    /// Carries the direct route. It may be the same one.
    pub(crate) direct: Option<Arc<dyn Transport>>,
}

impl Transports {
    /// Collective. Takes the first transport for each job that the settings allow.
    pub(crate) fn start(environment: &Environment) -> Result<Self> {
        let Options { link, rdma, .. } = *environment.options;
        let (mut started, mut options) = (Vec::new(), environment.options.clone());
        for start in PROVIDERS {
            let transport = start(&Environment {
                options: &options,
                ..*environment
            })?;
            // A later one would try the same adapters, and complain of those that it cannot drive.
            if (transport.as_ref()).is_some_and(|it| it.capabilities().direct.is_some()) {
                options.rdma = Rdma::Off;
            }
            started.extend(transport);
        }
        let first = |suits: &dyn Fn(Capabilities) -> bool| {
            let suits = |transport: &&Arc<dyn Transport>| suits(transport.capabilities());
            started.iter().find(suits).cloned()
        };
        let not_built = |setting: &str, feature: &str| {
            Error::Start(format!(
                "{setting} needs a build with `--features {feature}`"
            ))
        };
        let direct = first(&|has| rdma != Rdma::Off && has.direct.is_some());
        if rdma == Rdma::Require && direct.is_none() {
            return Err(not_built("FARSPAN_RDMA=require", "rdma"));
        }
        let messages = first(&|has| link == Link::Auto || link == has.link);
        let messages = messages.ok_or_else(|| match link {
            Link::Mpi => not_built("FARSPAN_LINK=mpi", "mpi"),
            Link::Fabric => not_built("FARSPAN_LINK=fabric", "fabric"),
            _ => not_built("FARSPAN_LINK=verbs", "rdma"),
        })?;
        Ok(Self { messages, direct })
    }

    /// Each transport once.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Arc<dyn Transport>> {
        let is_other = |direct: &&Arc<dyn Transport>| !Arc::ptr_eq(direct, &self.messages);
        std::iter::once(&self.messages).chain(self.direct.iter().filter(is_other))
    }
}
