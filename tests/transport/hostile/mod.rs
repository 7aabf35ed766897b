//! A transport that does the worst that its declared capabilities allow: it delays, reorders,
//! splits and refuses work, and fails work that breaks its limits. Messages go through TCP, and
//! direct work through calls of a control service of its own, whose thread plays the adapter.
//!
//! It is compiled into the library only with the feature `test-transports`, and starts only if
//! `FARSPAN_TEST_HOSTILE` is set. That is a list with commas, of `seed=N` and any of these:
//!
//! | Word | Effect |
//! |---|---|
//! | `in-order`, `read-after-write`, `visible`, `register` | Declares that direct capability |
//! | `tear` | Does not declare that it keeps words whole, and splits them |
//! | `sleep`, `duplex` | Declares that it can sleep, and that it prefers one connection to two |
//! | `cut-messages=N`, `cut-direct=N` | Each endpoint of rank 0 fails at its Nth send or post |
//!
//! The seed fixes each endpoint's choices, but not the timing of the threads that meet them.

mod direct;
mod messages;
mod target;

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use fastrand::Rng;

use crate::boot::{Boot, Control};
use crate::memory::{Key, Span, lock};
use crate::transport::{
    Capabilities, DirectCapabilities, DirectEndpoint, Environment, MessageEndpoint, Need, Piece,
    Registration, Transport, tcp,
};
use crate::{Link, Result};

pub(in crate::transport) fn start(environment: &Environment) -> Result<Option<Arc<dyn Transport>>> {
    let Ok(words) = std::env::var("FARSPAN_TEST_HOSTILE") else {
        return Ok(None);
    };
    let mut words: HashMap<&str, u64> = (words.split(','))
        .map(|word| word.split_once('=').unwrap_or((word, "1")))
        .map(|(name, value)| (name, value.parse().expect("a number")))
        .collect();
    let mut has = |name| words.remove(name).is_some();
    let capabilities = Capabilities {
        link: Link::Tcp,
        can_sleep: has("sleep"),
        prefers_duplex: has("duplex"),
        direct: Some(DirectCapabilities {
            places_in_order: has("in-order"),
            orders_read_after_write: has("read-after-write"),
            completion_is_visible: has("visible"),
            keeps_words_whole: !has("tear"),
            registers_local: has("register"),
            completes_on_shared_endpoint: false,
        }),
    };
    let Environment { boot, topology, .. } = *environment;
    let [cut_messages, cut_direct] = ["cut-messages", "cut-direct"]
        .map(|name| Fuse(words.remove(name).filter(|_| topology.rank == 0)));
    let seed = words.remove("seed").expect("a seed");
    assert!(words.is_empty(), "FARSPAN_TEST_HOSTILE has {words:?}");

    let control = &Control::start(boot, topology, environment.options)?;
    target::serve(control, environment.arena.clone());
    let inner = tcp::start(&Environment {
        control,
        ..*environment
    })?;
    Ok(Some(Arc::new(Hostile {
        inner: inner.expect("settings that allow TCP"),
        capabilities,
        cut_messages,
        cut_direct,
        rng: Mutex::new(Rng::with_seed(seed << 16 | topology.rank as u64)),
        registered: Arc::default(),
        first_ranks: topology.nodes.iter().map(|it| it[0] as usize).collect(),
        node: topology.node(),
        control: control.clone(),
        boot: boot.clone(),
    })))
}

struct Hostile {
    inner: Arc<dyn Transport>,
    capabilities: Capabilities,
    cut_messages: Fuse,
    cut_direct: Fuse,
    rng: Mutex<Rng>,
    registered: Arc<Registered>,
    first_ranks: Vec<usize>,
    node: usize,
    control: Arc<Control>,
    boot: Arc<dyn Boot>,
}

impl Hostile {
    /// A transport that cannot sleep owes no wake-ups, so it gives none.
    fn waker<'a>(&self, waker: &'a Waker) -> &'a Waker {
        match self.capabilities.can_sleep {
            true => waker,
            false => Waker::noop(),
        }
    }

    fn wrap(&self, inner: Box<dyn MessageEndpoint>) -> Box<dyn MessageEndpoint> {
        Box::new(messages::HostileMessages::new(self, inner))
    }
}

impl Transport for Hostile {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            prefers_duplex: self.capabilities.prefers_duplex && self.most_opened().is_none(),
            ..self.capabilities
        }
    }

    fn most_opened(&self) -> Option<usize> {
        self.inner.most_opened()
    }

    fn connect(&self, rank: usize, waker: Waker) -> io::Result<Box<dyn MessageEndpoint>> {
        Ok(self.wrap(self.inner.connect(rank, self.waker(&waker).clone())?))
    }

    fn accept(&self, waker: &Waker) -> io::Result<Option<(usize, Box<dyn MessageEndpoint>)>> {
        let accepted = self.inner.accept(self.waker(waker))?;
        Ok(accepted.map(|(rank, inner)| (rank, self.wrap(inner))))
    }

    fn stop(&self) {
        self.inner.stop();
        self.control.stop();
    }

    fn connect_direct(&self, node: usize, waker: Waker) -> io::Result<Box<dyn DirectEndpoint>> {
        let (rank, waker) = (self.first_ranks[node], self.waker(&waker).clone());
        Ok(Box::new(direct::HostileDirect::connect(self, rank, waker)?))
    }

    fn register(&self, memory: Span<'static>, need: Need) -> io::Result<Box<dyn Registration>> {
        let mut rng = lock(&self.rng);
        if need != Need::Essential && rng.u8(..4) == 0 {
            return Err(rustix::io::Errno::NOMEM.into());
        }
        let key = rng.u64(..);
        lock(&self.registered.0).insert(key, addresses(memory));
        Ok(Box::new(HostileRegistration(self.registered.clone(), key)))
    }

    fn expose(&self, allocation: Key, open: bool) -> io::Result<Receiver<io::Result<()>>> {
        let rank = self.first_ranks[self.node];
        Ok(target::expose(&self.control, rank, allocation, open))
    }
}

/// How many more uses an endpoint has before it is cut, if it ever is.
#[derive(Clone, Copy)]
struct Fuse(Option<u64>);

impl Fuse {
    fn burn(&mut self) -> io::Result<()> {
        self.0 = self.0.map(|left| left.saturating_sub(1));
        match self.0 {
            Some(0) => Err(io::Error::other("the hostile transport was cut")),
            _ => Ok(()),
        }
    }
}

fn addresses(memory: Span) -> Range<usize> {
    memory.as_ptr().addr()..memory.as_ptr().addr() + memory.len()
}

/// The addresses of each live registration, by its key.
#[derive(Default)]
struct Registered(Mutex<HashMap<u64, Range<usize>>>);

impl Registered {
    fn covers(&self, piece: &Piece) -> bool {
        let wanted = addresses(piece.memory);
        let covers = |it: &Range<usize>| it.start <= wanted.start && wanted.end <= it.end;
        lock(&self.0).get(&piece.key).is_some_and(covers)
    }
}

struct HostileRegistration(Arc<Registered>, u64);

impl Registration for HostileRegistration {
    fn key(&self) -> u64 {
        self.1
    }
}

impl Drop for HostileRegistration {
    fn drop(&mut self) {
        lock(&self.0.0).remove(&self.1);
    }
}
