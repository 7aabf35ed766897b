//! The control thread. It sleeps until a socket has news, a client has a command, or a timer is due.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use rustix::io::Errno;
use socket2::SockRef;

use super::addresses::AddressBook;
use super::calls::{CALLS, CallHandler, Callee, Caller};
use super::dial::{Dial, Dialer};
use super::handshake::{self, Hello, Unproven};
use super::socket::ControlSocket;
use super::{Callback, Service};
use crate::Options;
use crate::boot::{
    Admission, Backoff, ConnectionBound, Lease, Permit, SilenceTimer, Topology,
    prepare_descriptors, say,
};

const WAKER: Token = Token(0);
const LISTENER: Token = Token(1);

/// Connections that have not proved themselves, beyond one for each rank of the job.
const SPARE_UNPROVEN: usize = 128;
/// The limit on those connections, and on accepted ones for calls, in a job of any size.
const MOST_ACCEPTED: usize = 1024;
/// For so long an unproven connection is not dropped to make room, and the next ones wait in the
/// kernel. One that has begun its proof gets five times as long.
const UNPROVEN_TIME: Duration = Duration::from_millis(100);
const ACCEPTS_AT_ONCE: usize = 16;
/// How long a connection gets to prove itself.
const HANDSHAKE_TIME: Duration = Duration::from_secs(3);
/// Beyond this many, a connection for calls is closed when it falls idle. The rank that writes a
/// report calls every other.
const MOST_KEPT: usize = 256;
/// How often timers are checked while a connection is being opened.
const DIAL_INTERVAL: Duration = Duration::from_millis(50);

type ConnectionHandler = Box<dyn Fn(usize, TcpStream, Permit) + Send>;
type RepeatedCheck = Box<dyn FnMut() -> bool + Send>;

pub(super) enum Command {
    Connect(usize, Service, Callback<(TcpStream, Lease)>),
    Call(usize, Service, Vec<u8>, Callback<Vec<u8>>),
    OnConnection(Service, Arc<Admission>, ConnectionHandler),
    OnCall(Service, CallHandler),
    After(Duration, Box<dyn FnOnce() + Send>),
    Repeat(RepeatedCheck),
    Stop,
}

/// What the sockets of one token are for.
enum ControlTask {
    Connect(Dial, Callback<(TcpStream, Lease)>),
    /// The calls to a rank, and the dial until it has succeeded.
    Call(usize, Option<Dial>, Caller),
    Accept(Unproven),
    /// An authenticated connection that has not yet gone to its handler.
    Dispatch(Hello, ControlSocket),
    Answer(Callee, Permit),
    /// It has no socket, and runs at its alarm.
    Delayed(Box<dyn FnOnce() + Send>),
}

pub(super) struct EventLoop {
    poll: Poll,
    listener: Option<TcpListener>,
    dialer: Dialer,
    /// Tokens are never used again, so the order is that of age.
    tasks: BTreeMap<Token, ControlTask>,
    last_token: Token,
    /// The tokens of [`ControlTask::Accept`], by when they may be dropped to make room.
    unproven: BTreeSet<(Instant, Token)>,
    most_unproven: usize,
    /// By rank, the token of its [`ControlTask::Call`].
    callers: HashMap<usize, Token>,
    most_kept: usize,
    callees: Arc<Admission>,
    connection_handlers: HashMap<Service, (Arc<Admission>, ConnectionHandler)>,
    call_handlers: HashMap<Service, CallHandler>,
    checks: Vec<RepeatedCheck>,
    /// When to check the timers, if any is running.
    next_tick: Option<Instant>,
    /// The tasks to advance at times of their own.
    alarms: BTreeSet<(Instant, Token)>,
}

impl EventLoop {
    pub(super) fn new(
        listener: Option<TcpListener>,
        book: Arc<AddressBook>,
        topology: &Topology,
        options: &Options,
    ) -> io::Result<(Self, Waker)> {
        prepare_descriptors();
        let poll = Poll::new()?;
        let waker = Waker::new(poll.registry(), WAKER)?;
        if let Some(listener) = &listener {
            let source = &mut SourceFd(&listener.as_raw_fd());
            (poll.registry()).register(source, LISTENER, Interest::READABLE)?;
        }
        let ranks = topology.node_of.len();
        let bound = ConnectionBound::new(topology, options, usize::MAX);
        let most_accepted = (bound.accepted / 16).clamp(8, MOST_ACCEPTED);
        let event_loop = Self {
            poll,
            listener,
            dialer: Dialer {
                rank: topology.rank,
                backoff: Backoff::new(ranks),
                secret: topology.secret,
                peer_timeout: options.silence_limit(),
                book,
                paths: HashMap::new(),
                silent_subnets: HashSet::new(),
            },
            tasks: BTreeMap::new(),
            last_token: LISTENER,
            unproven: BTreeSet::new(),
            most_unproven: most_accepted.min(SPARE_UNPROVEN + ranks),
            callers: HashMap::new(),
            most_kept: MOST_KEPT.min(bound.opened.div_ceil(2)),
            callees: Admission::new(most_accepted, ranks),
            connection_handlers: HashMap::new(),
            call_handlers: HashMap::new(),
            checks: Vec::new(),
            next_tick: None,
            alarms: BTreeSet::new(),
        };
        Ok((event_loop, waker))
    }

    pub(super) fn run(&mut self, commands: mpsc::Receiver<Command>) -> io::Result<()> {
        let (mut events, mut may_accept) = (Events::with_capacity(256), false);
        loop {
            let times = self.alarms.first().map(|it| it.0).into_iter();
            let due = times.chain(self.next_tick).min();
            let until_due = due.map(|it| it.saturating_duration_since(Instant::now()));
            let until_room = may_accept.then(|| self.time_until_room());
            let timeout = until_room.into_iter().chain(until_due).min();
            match self.poll.poll(&mut events, timeout) {
                Err(cause) if cause.kind() != ErrorKind::Interrupted => return Err(cause),
                _ => {}
            }
            for event in &events {
                may_accept |= event.token() == LISTENER;
                self.advance(event.token());
            }
            // A few at a time, so that a flood of connections cannot hold up everything else.
            for _ in 0..ACCEPTS_AT_ONCE {
                may_accept = may_accept && (!self.time_until_room().is_zero() || self.accept());
            }
            for command in commands.try_iter() {
                if !self.obey(command) {
                    self.close_listener();
                    return Ok(());
                }
            }
            let now = Instant::now();
            while let Some(&(_, token)) = self.alarms.first().filter(|it| it.0 <= now) {
                self.alarms.pop_first();
                self.advance(token);
            }
            if self.next_tick.is_some_and(|tick| tick <= now) {
                self.tick();
            }
        }
    }

    /// Returns whether to go on.
    fn obey(&mut self, command: Command) -> bool {
        match command {
            Command::Connect(rank, service, done) => match self.dialer.dial(rank, service) {
                Ok(dial) => {
                    let token = self.new_token();
                    self.drive(token, ControlTask::Connect(dial, done));
                }
                Err(cause) => done.finish(Err(cause)),
            },
            Command::Call(rank, service, message, done) => self.call(rank, service, message, done),
            Command::OnConnection(service, admission, handler) => {
                self.connection_handlers
                    .insert(service, (admission, handler));
                self.advance_all(|task| matches!(task, ControlTask::Dispatch(..)));
            }
            Command::OnCall(service, handler) => {
                self.call_handlers.insert(service, handler);
                self.advance_all(|task| matches!(task, ControlTask::Answer(..)));
            }
            Command::After(delay, task) => {
                let token = self.new_token();
                self.alarms.insert((Instant::now() + delay, token));
                self.tasks.insert(token, ControlTask::Delayed(task));
            }
            Command::Repeat(check) => {
                self.checks.push(check);
                self.tick_within(SilenceTimer::INTERVAL);
            }
            Command::Stop => return false,
        }
        true
    }

    fn call(&mut self, rank: usize, service: Service, message: Vec<u8>, done: Callback<Vec<u8>>) {
        if rank == self.dialer.rank {
            let answer = self
                .call_handlers
                .get(&service)
                .map(|it| it(rank, &message));
            return done.finish(answer.ok_or_else(|| io::Error::other("no handler is set")));
        }
        let kept = self.callers.get(&rank);
        let (token, dial, mut caller) = match kept.and_then(|it| self.tasks.remove_entry(it)) {
            Some((token, ControlTask::Call(_, dial, caller))) => (token, dial, caller),
            _ => match self.dialer.dial(rank, CALLS) {
                Ok(dial) => (self.new_token(), Some(dial), Caller::default()),
                Err(cause) => return done.finish(Err(cause)),
            },
        };
        caller.push(service, message, done);
        self.callers.insert(rank, token);
        self.drive(token, ControlTask::Call(rank, dial, caller));
    }

    /// Takes one connection from the listener. Returns whether there may be more.
    fn accept(&mut self) -> bool {
        prepare_descriptors();
        let Some(accepted) = self.listener.as_ref().map(TcpListener::accept) else {
            return false;
        };
        let stream = match accepted.map_err(|cause| Errno::from_io_error(&cause)) {
            Ok((stream, _)) => stream,
            Err(Some(Errno::AGAIN | Errno::INVAL)) => return false,
            Err(Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM)) => {
                return self.make_room();
            }
            // That connection has failed already.
            Err(_) => return true,
        };
        let (rank, token) = (self.dialer.rank, self.new_token());
        // The listener may be bound to all addresses while `FARSPAN_INTERFACE` allows only some.
        if (stream.local_addr()).is_ok_and(|local| self.dialer.book.offers(rank, local.ip()))
            && let Ok(connection) = ControlSocket::new(stream, self.poll.registry(), token)
        {
            if self.unproven.len() >= self.most_unproven {
                self.evict();
            }
            let unproven = Unproven {
                connection,
                since: Instant::now(),
                transcript: None,
            };
            self.drive(token, ControlTask::Accept(unproven));
        }
        true
    }

    /// Called when `accept` gets no descriptor. Returns whether to try again.
    fn make_room(&mut self) -> bool {
        // The kernel reports the lack even if no connection is waiting.
        let waiting = self.listener.as_ref().is_some_and(|listener| {
            use rustix::event::{PollFd, PollFlags, Timespec, poll};
            let watched = &mut [PollFd::new(listener, PollFlags::IN)];
            poll(watched, Some(&Timespec::default())) != Ok(0)
        });
        if waiting && !self.evict() {
            let rank = self.dialer.rank;
            say(&format!(
                "farspan: rank {rank}: cannot accept a connection: too many open files (see `ulimit -n`)"
            ));
            // This fails the callers, where leaving them in the kernel's queue would hang them.
            self.close_listener();
        }
        waiting
    }

    /// How long it takes at most until one more unproven connection can be taken.
    fn time_until_room(&self) -> Duration {
        let first = self.unproven.first();
        let first = first.filter(|_| self.unproven.len() >= self.most_unproven);
        first.map_or(Duration::ZERO, |it| it.0 - Instant::now())
    }

    /// Drops the unproven connection that has the least time left.
    fn evict(&mut self) -> bool {
        (self.unproven.pop_first()).is_some_and(|(_, token)| self.tasks.remove(&token).is_some())
    }

    fn close_listener(&mut self) {
        // A forked child may hold a copy, which would go on queueing connections.
        if let Some(listener) = self.listener.take() {
            let _ = SockRef::from(&listener).shutdown(Shutdown::Both);
        }
    }

    fn new_token(&mut self) -> Token {
        self.last_token.0 += 1;
        self.last_token
    }

    fn advance(&mut self, token: Token) {
        if let Some(task) = self.tasks.remove(&token) {
            self.drive(token, task);
        }
    }

    fn advance_all(&mut self, wanted: impl Fn(&ControlTask) -> bool) {
        let tasks = self.tasks.iter().filter(|(_, task)| wanted(task));
        let tokens: Vec<Token> = tasks.map(|(&token, _)| token).collect();
        tokens.into_iter().for_each(|token| self.advance(token));
    }

    /// Takes `task` as far as it can go, and keeps it if it is unfinished.
    fn drive(&mut self, token: Token, task: ControlTask) {
        if let Some(task) = self.step(token, task) {
            if let Some(until) = task.paused_until() {
                self.alarms.insert((until, token));
            } else if let Some(interval) = task.tick_interval() {
                self.tick_within(interval);
            }
            self.tasks.insert(token, task);
        }
    }

    fn step(&mut self, token: Token, task: ControlTask) -> Option<ControlTask> {
        let (dialer, registry) = (&mut self.dialer, self.poll.registry());
        match task {
            ControlTask::Connect(mut dial, done) => {
                let Some(outcome) = dial.advance(dialer, registry, token).transpose() else {
                    return Some(ControlTask::Connect(dial, done));
                };
                done.finish(
                    outcome.map(|(connection, lease)| (connection.hand_over(registry), lease)),
                );
                None
            }
            ControlTask::Call(rank, mut dial, mut caller) => {
                let mut advance = || {
                    if let Some(dialing) = &mut dial
                        && let Some((connection, lease)) =
                            dialing.advance(dialer, registry, token)?
                    {
                        (dial, caller.lease) = (None, Some(lease));
                        caller.attach(connection, dialer.peer_timeout)?;
                    }
                    caller.advance()
                };
                let is_surplus = self.callers.len() > self.most_kept;
                match advance() {
                    Err(cause) => caller.fail(&cause),
                    Ok(()) if caller.is_idle() && (is_surplus || caller.has_expired()) => {
                        caller.close();
                    }
                    Ok(()) => return Some(ControlTask::Call(rank, dial, caller)),
                }
                self.callers.remove(&rank);
                None
            }
            ControlTask::Accept(mut unproven) => {
                let is_overdue = unproven.since.elapsed() > HANDSHAKE_TIME;
                let entry = |it: &Unproven| {
                    let factor = if it.transcript.is_some() { 5 } else { 1 };
                    (it.since + UNPROVEN_TIME * factor, token)
                };
                self.unproven.remove(&entry(&unproven));
                match unproven.advance(dialer.rank, &dialer.secret).ok()? {
                    Some(hello) => {
                        self.step(token, ControlTask::Dispatch(hello, unproven.connection))
                    }
                    None if is_overdue => None,
                    None => {
                        self.unproven.insert(entry(&unproven));
                        Some(ControlTask::Accept(unproven))
                    }
                }
            }
            ControlTask::Dispatch(hello, mut connection) if hello.service == CALLS => {
                let permit = admit(&self.callees, &mut connection)?;
                let callee = Callee::new(hello.origin as usize, connection);
                self.step(token, ControlTask::Answer(callee, permit))
            }
            ControlTask::Dispatch(hello, mut connection) => {
                let Some((admission, handler)) = self.connection_handlers.get(&hello.service)
                else {
                    return Some(ControlTask::Dispatch(hello, connection));
                };
                let permit = admit(admission, &mut connection)?;
                handler(
                    hello.origin as usize,
                    connection.hand_over(registry),
                    permit,
                );
                None
            }
            ControlTask::Answer(mut callee, permit) => {
                // The caller learns of a failure too, and reports it.
                callee.advance(&self.call_handlers).ok()?;
                Some(ControlTask::Answer(callee, permit))
            }
            ControlTask::Delayed(task) => {
                task();
                None
            }
        }
    }

    fn tick_within(&mut self, interval: Duration) {
        let due = Instant::now() + interval;
        self.next_tick = Some(self.next_tick.map_or(due, |tick| tick.min(due)));
    }

    fn tick(&mut self) {
        self.next_tick = None;
        self.advance_all(|task| task.tick_interval().is_some());
        self.checks.retain_mut(|check| check());
        if !self.checks.is_empty() {
            self.tick_within(SilenceTimer::INTERVAL);
        }
    }
}

/// Ends a handshake, by granting a lease or refusing.
fn admit(admission: &Arc<Admission>, connection: &mut ControlSocket) -> Option<Permit> {
    let permit = admission.admit();
    handshake::send_verdict(connection, permit.as_ref().map(|it| it.lease)).ok()?;
    permit
}

impl ControlTask {
    fn paused_until(&self) -> Option<Instant> {
        match self {
            Self::Connect(dial, _) | Self::Call(_, Some(dial), _) => dial.paused_until(),
            _ => None,
        }
    }

    /// How often it must be advanced without an event, if it has a timer running.
    fn tick_interval(&self) -> Option<Duration> {
        match self {
            _ if self.paused_until().is_some() => None,
            Self::Connect(..) | Self::Call(_, Some(_), _) => Some(DIAL_INTERVAL),
            Self::Call(_, None, caller) => {
                let has_timer = !caller.is_idle() || caller.lease == Some(Lease::Long);
                has_timer.then_some(SilenceTimer::INTERVAL)
            }
            Self::Accept(_) => Some(SilenceTimer::INTERVAL),
            Self::Dispatch(..) | Self::Answer(..) | Self::Delayed(_) => None,
        }
    }
}
