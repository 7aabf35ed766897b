//! Opening a connection to a rank, by whichever of its node's addresses really leads to it.
//!
//! The addresses are tried in the node's order, a little apart. The first in that order whose
//! listener proves itself is chosen, and is used for every later connection to that node.

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::{Registry, Token};
use rustix::io::Errno;
use socket2::SockRef;

use super::Service;
use super::addresses::{AddressBook, NodeAddress};
use super::handshake::{self, Hello, Transcript};
use super::socket::ControlSocket;
use crate::boot::{Backoff, Lease, Secret, SilenceTimer, prepare_descriptors, say};

/// The time between the starts of two attempts.
const STAGGER: Duration = Duration::from_millis(100);
/// How long a working address waits for a preferred one. A lost first packet is repeated after one
/// second, and must not leave the job on a slow network.
const PREFERENCE: Duration = Duration::from_millis(1500);
/// How often an address is tried whose listener hangs up. A rank's own listener does so when it is
/// flooded, or when the caller was stopped during the handshake.
const TRIES: u32 = 16;

/// How long a try waits for the listener's kernel to answer. That drops packets while its queue of
/// connections is full, and TCP would repeat them too few times to get through.
const TRY_TIME: Duration = Duration::from_millis(1500);

/// What this process needs to open connections, and what it has learnt from them.
pub(super) struct Dialer {
    pub(super) rank: usize,
    pub(super) backoff: Backoff,
    pub(super) secret: Secret,
    pub(super) peer_timeout: Duration,
    pub(super) book: Arc<AddressBook>,
    /// By node, the address that has led to it.
    pub(super) paths: HashMap<usize, NodeAddress>,
    /// Subnets in which an address gave no answer. They are tried last for other nodes, or every
    /// first contact would wait for them.
    pub(super) silent_subnets: HashSet<u128>,
}

impl Dialer {
    pub(super) fn dial(&self, rank: usize, service: Service) -> io::Result<Dial> {
        let no_listener = || io::Error::other(format!("rank {rank} has no TCP listener"));
        let port = self.book.port(rank).ok_or_else(no_listener)?;
        let mut addresses = match self.paths.get(&self.book.node(rank)) {
            Some(&known) => vec![known],
            None => self.book.addresses(rank).to_vec(),
        };
        addresses.sort_by_key(|address| {
            // An address that this host has too, such as that of `docker0`, leads back here.
            let is_own = self.book.offers(self.rank, address.ip());
            (is_own, self.silent_subnets.contains(&address.subnet()))
        });
        let attempt = |address| Attempt {
            address,
            port,
            tries: 0,
            silence: Duration::ZERO,
            backoff: self.backoff,
            started: Instant::now(),
            state: AttemptState::Untried,
        };
        Ok(Dial {
            hello: Hello {
                origin: self.rank as u32,
                target: rank as u32,
                service,
            },
            attempts: addresses.into_iter().map(attempt).collect(),
            started: Instant::now(),
            first_proof: None,
            warned: false,
        })
    }
}

/// One connection that is being opened.
pub(super) struct Dial {
    hello: Hello,
    attempts: Vec<Attempt>,
    started: Instant,
    first_proof: Option<Instant>,
    warned: bool,
}

struct Attempt {
    address: NodeAddress,
    port: u16,
    /// The tries that it has hung up on, and the time of those that got no answer, since the
    /// listener last gave a verdict.
    tries: u32,
    silence: Duration,
    backoff: Backoff,
    started: Instant,
    state: AttemptState,
}

enum AttemptState {
    Untried,
    Connecting(ControlSocket),
    Greeted(ControlSocket, SilenceTimer, Transcript),
    /// The listener has proved itself.
    Proven(ControlSocket, SilenceTimer, Transcript),
    /// This end has sent its own proof. Only one attempt does, so the listener keeps only one.
    Chosen(ControlSocket, SilenceTimer),
    Accepted(ControlSocket, Lease),
    /// The listener may have had no room, and is tried again at this time.
    Paused(Instant),
    Failed(io::Error),
}

use AttemptState::*;

impl Dial {
    /// Goes on as far as it can. Its sockets report their events under `token`.
    pub(super) fn advance(
        &mut self,
        dialer: &mut Dialer,
        registry: &Registry,
        token: Token,
    ) -> io::Result<Option<(ControlSocket, Lease)>> {
        let mut may_start = true;
        for attempt in &mut self.attempts {
            if may_start || !matches!(attempt.state, Untried) {
                attempt.advance(self.hello, dialer, registry, token);
            }
            may_start &= match attempt.state {
                Connecting(..) | Greeted(..) => attempt.started.elapsed() > STAGGER,
                Paused(_) | Failed(_) => true,
                _ => false,
            };
        }
        self.choose(dialer);

        let rank = self.hello.target;
        if self.attempts.iter().all(|it| matches!(it.state, Failed(_))) {
            let message = format!("cannot reach rank {rank}: {}", self.describe());
            return Err(io::Error::other(message));
        }
        // A listener that says nothing is either a stopped rank or not the rank at all.
        let is_known = dialer.paths.contains_key(&dialer.book.node(rank as usize));
        if !is_known && !self.warned && self.started.elapsed() > 2 * dialer.peer_timeout {
            self.warned = true;
            say(&format!(
                "farspan: warning: rank {} is still waiting to reach rank {rank}, which may be \
                 stopped: {}",
                dialer.rank,
                self.describe()
            ));
        }
        let accepted = |attempt: &mut Attempt| matches!(attempt.state, Accepted(..));
        Ok(match self.attempts.pop_if(accepted).map(|it| it.state) {
            Some(Accepted(connection, lease)) => Some((connection, lease)),
            _ => None,
        })
    }

    /// If it is only waiting for its next try, when that is due.
    pub(super) fn paused_until(&self) -> Option<Instant> {
        match self.attempts[..] {
            [
                Attempt {
                    state: Paused(until),
                    ..
                },
            ] => Some(until),
            _ => None,
        }
    }

    /// Keeps only the best attempt whose listener has proved itself, unless a better one may yet.
    fn choose(&mut self, dialer: &mut Dialer) {
        let is_proven = |attempt: &Attempt| matches!(attempt.state, Proven(..));
        let Some(best) = self.attempts.iter().position(is_proven) else {
            return;
        };
        let waited = self.first_proof.get_or_insert_with(Instant::now).elapsed();
        let better = self.attempts[..best].iter();
        let mut unanswered = better
            .filter(|it| !matches!(it.state, Failed(_)))
            .peekable();
        if unanswered.peek().is_some() && waited < PREFERENCE {
            return;
        }
        (dialer.silent_subnets).extend(unanswered.map(|attempt| attempt.address.subnet()));

        let mut chosen = self.attempts.swap_remove(best);
        let node = dialer.book.node(self.hello.target as usize);
        dialer.paths.insert(node, chosen.address);
        if let Proven(mut connection, timer, transcript) = chosen.state {
            // If this fails the socket has an error, which the next step reads.
            let _ = handshake::prove(&mut connection, &transcript, &dialer.secret);
            chosen.state = Chosen(connection, timer);
        }
        self.attempts = vec![chosen];
    }

    /// Each address and what came of it.
    fn describe(&self) -> String {
        let mut hint = "FARSPAN_INTERFACE picks the network, and FARSPAN_PORTS the ports";
        let mut describe = |attempt: &Attempt| {
            let outcome = match &attempt.state {
                Failed(cause) => {
                    if let Some(Errno::MFILE | Errno::NFILE) = Errno::from_io_error(cause) {
                        hint = "see `ulimit -n`";
                    }
                    cause.to_string()
                }
                Untried | Connecting(_) | Paused(_) => "no answer yet".to_owned(),
                _ => "connected, but no reply".to_owned(),
            };
            format!("{}: {outcome}", attempt.destination())
        };
        let tried: Vec<String> = self.attempts.iter().map(&mut describe).collect();
        format!("tried {} ({hint})", tried.join("; "))
    }
}

impl Attempt {
    fn destination(&self) -> SocketAddr {
        SocketAddr::new(self.address.ip(), self.port)
    }

    fn advance(&mut self, hello: Hello, dialer: &Dialer, registry: &Registry, token: Token) {
        loop {
            let before = std::mem::discriminant(&self.state);
            let stepped = self.step(hello, dialer, registry, token);
            self.state = match stepped {
                Ok(state) if std::mem::discriminant(&state) == before => return self.state = state,
                Ok(state) => state,
                Err(cause) if self.tries < TRIES && is_hang_up(&cause) => {
                    self.tries += 1;
                    self.pause()
                }
                Err(cause) if Errno::from_io_error(&cause) == Some(Errno::TIMEDOUT) => {
                    self.silence += self.started.elapsed().min(2 * TRY_TIME);
                    self.pause()
                }
                Err(cause) => Failed(cause),
            };
        }
    }

    fn pause(&mut self) -> AttemptState {
        Paused(Instant::now() + self.backoff.pause())
    }

    /// Takes the state, and returns the next one, or the same if there is no news.
    fn step(
        &mut self,
        hello: Hello,
        dialer: &Dialer,
        registry: &Registry,
        token: Token,
    ) -> io::Result<AttemptState> {
        let (limit, destination) = (dialer.peer_timeout, self.destination());
        let limit_tries = |connection: &ControlSocket, time| {
            SockRef::from(connection.stream()).set_tcp_user_timeout(time)
        };
        Ok(match std::mem::replace(&mut self.state, Untried) {
            Untried => {
                self.started = Instant::now();
                prepare_descriptors();
                let stream = mio::net::TcpStream::connect(destination)?;
                let connection = ControlSocket::new(stream.into(), registry, token)?;
                limit_tries(&connection, Some(TRY_TIME))?;
                Connecting(connection)
            }
            Connecting(mut connection) => {
                let is_overdue = self.silence + self.started.elapsed() > limit;
                if let Some(cause) = connection.stream().take_error()? {
                    return Err(cause);
                } else if connection.stream().peer_addr().is_ok() && self.silence <= limit {
                    let timer = SilenceTimer::start(connection.stream(), limit)?;
                    let transcript = handshake::greet(&mut connection, hello, &dialer.secret)?;
                    Greeted(connection, timer, transcript)
                } else if is_overdue {
                    let cause = format!("no answer for {limit:?} (FARSPAN_PEER_TIMEOUT)");
                    return Err(io::Error::new(ErrorKind::TimedOut, cause));
                } else {
                    Connecting(connection)
                }
            }
            Greeted(mut connection, mut timer, mut transcript) => {
                if handshake::check_listener(&mut connection, &mut transcript, &dialer.secret)? {
                    limit_tries(&connection, None)?;
                    Proven(connection, timer, transcript)
                } else {
                    timer.check(connection.stream())?;
                    Greeted(connection, timer, transcript)
                }
            }
            Chosen(mut connection, mut timer) => match handshake::receive_verdict(&mut connection)?
            {
                Some(Some(lease)) => Accepted(connection, lease),
                Some(None) => {
                    (self.tries, self.silence) = (0, Duration::ZERO);
                    self.pause()
                }
                None => {
                    timer.check(connection.stream())?;
                    Chosen(connection, timer)
                }
            },
            Paused(until) if until <= Instant::now() => Untried,
            settled @ (Proven(..) | Accepted(..) | Paused(_) | Failed(_)) => settled,
        })
    }
}

fn is_hang_up(cause: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(cause.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
}
