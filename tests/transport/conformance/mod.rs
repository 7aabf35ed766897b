//! What every transport must do, checked through the traits alone: no route or engine runs.
//!
//! Each rank is a node, and works on the next one while the previous one works on it. The code
//! needs the library's private items, so the feature `test-transports` compiles it into the library.

mod bounds;
mod control;
mod direct;
mod messages;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use crate::boot::{self, Boot, Control, Topology};
use crate::memory::Arena;
use crate::transport::{
    Endpoint, Environment, Interest, Readiness, SharedEndpoint, Transport, Transports,
};
use crate::{Link, Options, Result};

/// No wait of a test is near this long, so one that reaches it has lost its wake-up.
const LIMIT: Duration = Duration::from_secs(100);

/// Runs the whole suite as one of `ranks` ranks. The settings must select a transport for `link`,
/// if that is given, and one for direct work exactly if `has_direct`.
pub fn run(ranks: usize, link: Option<Link>, has_direct: Option<bool>) -> Result<()> {
    let options = &Options::from_env()?;
    let boot = &boot::join(options)?;
    let topology = &Topology::discover(&**boot, options)?;
    assert_eq!((boot.size(), topology.nodes.len()), (ranks, ranks));
    let environment = Environment {
        boot,
        topology,
        arena: &Arc::new(Arena::share(&**boot, topology)?),
        control: &Control::start(boot, topology, options)?,
        options,
    };
    let transports = Transports::start(&environment)?;
    assert!(link.is_none_or(|link| link == transports.messages.capabilities().link));
    assert!(has_direct.is_none_or(|wanted| wanted == transports.direct.is_some()));

    let ring = Ring {
        boot: &**boot,
        rank: boot.rank(),
        next: (boot.rank() + 1) % ranks,
        previous: (boot.rank() + ranks - 1) % ranks,
    };
    let drivers: Vec<_> = transports.iter().filter_map(Driver::start).collect();
    let check_drivers = || assert!(!drivers.iter().any(|it| it.thread.is_finished()));
    // The other cases need several connections at a time.
    let has_one_connection =
        options.node_connections() <= 2 && transports.messages.most_opened() == Some(1);
    match has_one_connection {
        true => bounds::run(ring, &transports)?,
        false => messages::run(ring, &*transports.messages)?,
    }
    match transports.direct.as_ref().filter(|_| !has_one_connection) {
        Some(transport) => direct::run(ring, &**transport, environment.arena, &check_drivers)?,
        None => check_drivers(),
    }
    ring.barrier();
    drivers.into_iter().for_each(Driver::stop);
    control::run(ring, environment.control)?;
    transports.iter().for_each(|transport| transport.stop());
    boot.leave();
    Ok(())
}

/// A thread that polls a shared endpoint, as the engine would, but never at its deadline.
struct Driver {
    thread: JoinHandle<io::Result<()>>,
    is_over: Arc<AtomicBool>,
    waker: Waker,
}

impl Driver {
    fn start(transport: &Arc<dyn Transport>) -> Option<Self> {
        let (sleep, is_over) = (Sleep::new(false), Arc::new(AtomicBool::new(false)));
        let (waker, seen_over) = (sleep.waker(), is_over.clone());
        let mut endpoint = transport.shared_endpoint(sleep.waker())?;
        let thread = std::thread::spawn(move || {
            let step = |it: &mut (dyn SharedEndpoint + 'static)| {
                (it.poll()).map(|_| seen_over.load(Ordering::SeqCst).then_some(()))
            };
            sleep.until(&mut *endpoint, Interest::Read, step)
        });
        Some(Self {
            thread,
            is_over,
            waker,
        })
    }

    /// A refused write may have broken the connection under a message, so an error is no fault.
    fn stop(self) {
        self.is_over.store(true, Ordering::SeqCst);
        self.waker.wake();
        let _ = self.thread.join().expect("the shared endpoint's thread");
    }
}

#[derive(Clone, Copy)]
struct Ring<'a> {
    boot: &'a (dyn Boot + 'static),
    rank: usize,
    next: usize,
    previous: usize,
}

impl Ring<'_> {
    fn barrier(self) {
        self.boot.gather(0_u8).expect("a barrier");
    }
}

/// The bytes that `seed` stands for.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

/// Sleeps exactly as a transport says that one may, so a wake-up that it loses fails the test.
struct Sleep {
    woken: OwnedFd,
    can_sleep: bool,
}

impl Wake for Sleep {
    fn wake(self: Arc<Self>) {
        rustix::io::write(&self.woken, &1_u64.to_ne_bytes()).expect("an eventfd");
    }
}

impl Sleep {
    fn new(can_sleep: bool) -> Arc<Self> {
        let woken = eventfd(0, EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC).expect("an eventfd");
        Arc::new(Self { woken, can_sleep })
    }

    fn waker(self: &Arc<Self>) -> Waker {
        self.clone().into()
    }

    fn until_woken(&self, also: Option<PollFd>) {
        let mut watched = vec![PollFd::new(&self.woken, PollFlags::IN)];
        watched.extend(also);
        let limit = LIMIT.try_into().expect("a time");
        assert_ne!(poll(&mut watched, Some(&limit)), Ok(0), "a lost wake-up");
        let _ = rustix::io::read(&self.woken, &mut [0; 8]);
    }

    fn briefly() {
        std::thread::sleep(Duration::from_micros(100));
    }

    /// Repeats `step` until it gives a value.
    fn until<E: Endpoint + ?Sized, T>(
        &self,
        endpoint: &mut E,
        interest: Interest,
        mut step: impl FnMut(&mut E) -> io::Result<Option<T>>,
    ) -> io::Result<T> {
        let started = Instant::now();
        loop {
            if let Some(value) = step(endpoint)? {
                return Ok(value);
            }
            assert!(started.elapsed() < LIMIT, "no progress");
            match endpoint.arm(interest)? {
                Readiness::Now => std::thread::yield_now(),
                Readiness::Poll => {
                    assert!(!self.can_sleep, "it declares that it can sleep");
                    Self::briefly();
                }
                Readiness::Event(interest) => {
                    let flags = match interest {
                        Interest::Read => PollFlags::IN,
                        Interest::ReadWrite => PollFlags::IN | PollFlags::OUT,
                    };
                    let descriptor = endpoint.descriptor();
                    self.until_woken(descriptor.map(|it| PollFd::from_borrowed_fd(it, flags)));
                }
            }
        }
    }
}
