//! The detour that operations, waits and fences take while the race checker or the timeline is on.
//!
//! Under the race checker a ticket names a target rank and the checker's number of an operation,
//! because the checker must hear of the wait even for an operation that was over at once.

use std::fmt;
use std::time::Instant;

use farspan_strided::Vector;

use super::order::Coverage;
use super::{Action, Mode, Place, Rmw, Route, Router, Runtime, Shape, SignalOp, Ticket, Transfer};
use crate::Result;
use crate::memory::{AtomicKind, AtomicOp, Key, lock};
use crate::observe::race::{ByteSet, CheckedOperation, Effect, LONGEST_WORD, Role, SyncWord};
use crate::observe::{Activity, Observer, Traffic};

/// A number for the byte `offset` of the part `key`, which origin and owner can both work out.
fn word_position(key: Key, offset: usize) -> usize {
    ((key.slot as usize) << 40) + offset
}

impl Place<'_> {
    /// The `bytes` here, as something to synchronize through.
    pub(crate) fn word(&self, bytes: usize) -> SyncWord {
        let start = word_position(self.target.key(), self.offset);
        SyncWord {
            rank: self.target.member.world_rank,
            bytes: [start, start + bytes],
        }
    }

    fn access(&self, effect: Effect, region: ByteSet) -> (Effect, u64, ByteSet) {
        (effect, bytemuck::cast(self.target.key()), region)
    }

    fn atomic_access(&self, op: &AtomicOp) -> (Effect, u64, ByteSet) {
        self.access(effect_of(op), ByteSet::strided(self.offset, op.bytes(), []))
    }
}

fn effect_of(op: &AtomicOp) -> Effect {
    match op.kind {
        AtomicKind::Fetch => Effect::FETCH,
        _ => Effect::ATOMIC,
    }
}

/// The source or the destination of `shape`, which is not empty, with its pointer at `base`.
fn region(shape: Shape, is_source: bool, base: usize) -> ByteSet {
    match shape {
        Shape::Contiguous(bytes) => ByteSet::strided(base, bytes, []),
        Shape::Strided(plan) => {
            let levels = plan.levels().iter().map(|level| {
                (
                    level.count,
                    if is_source {
                        level.src_stride
                    } else {
                        level.dst_stride
                    },
                )
            });
            ByteSet::strided(base, plan.row_bytes(), levels)
        }
        Shape::Vector(vector) => {
            let offset = if is_source {
                Vector::src_offset
            } else {
                Vector::dst_offset
            };
            let starts = (0..vector.count()).map(|piece| base.wrapping_add(offset(vector, piece)));
            ByteSet::listed(starts.collect(), vector.piece_bytes())
        }
    }
}

impl fmt::Display for Shape<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Contiguous(bytes) => write!(f, "{bytes} B"),
            Self::Strided(plan) => plan.fmt(f),
            Self::Vector(vector) => {
                write!(f, "{} B x {} listed", vector.piece_bytes(), vector.count())
            }
        }
    }
}

/// A router whose operations the observer follows.
#[derive(Clone, Copy)]
pub(super) struct Observed<'a> {
    pub(super) router: &'a Router,
    pub(super) observer: &'a Observer,
    pub(super) context: u32,
}

impl Observed<'_> {
    /// Runs `start`, which starts `transfer`.
    pub(super) fn transfer(
        self,
        transfer: &Transfer,
        (route, mode): (Route, Mode),
        start: &dyn Fn() -> Result<Ticket>,
    ) -> Result<Ticket> {
        let Transfer {
            action,
            remote,
            shape,
            ..
        } = *transfer;
        let effect = match action {
            Action::Put => Effect::PUT,
            Action::Get => Effect::GET,
            Action::Accumulate(update) => Effect::accumulate(update.encode().0),
        };
        let name = match (action, transfer.signal) {
            (Action::Put, Some(_)) => "put with signal",
            (_, Some(_)) => "accumulate with signal",
            _ => effect.name(),
        };
        let traffic = Traffic {
            name,
            target: remote.target.world_rank(),
            bytes: shape.bytes(),
            route: route.name(),
            shape: &shape,
            blocking: mode == Mode::Blocking,
        };
        self.operation(traffic, &|| self.describe(transfer, effect, mode), start)
    }

    fn describe(self, transfer: &Transfer, effect: Effect, mode: Mode) -> CheckedOperation {
        let Transfer {
            remote,
            local,
            shape,
            signal,
            ..
        } = *transfer;
        let (is_get, blocking) = (effect == Effect::GET, mode == Mode::Blocking);
        // Streams order device memory in ways that the checker cannot see.
        let is_checked = shape.bytes() != 0 && !remote.target.is_on_device();
        let payload = is_checked.then(|| region(shape, is_get, remote.offset));
        let signal = signal.filter(|signal| !signal.word.target.is_on_device());
        let releases_at = match (signal, shape) {
            (Some(SignalOp { word, op }), _) => Some(word.word(op.bytes())),
            // Programs wait for flags that plain puts set.
            (None, Shape::Contiguous(bytes @ 1..=LONGEST_WORD))
                if effect == Effect::PUT && is_checked =>
            {
                Some(remote.word(bytes))
            }
            _ => None,
        };
        let lends = is_checked && !is_get && !blocking && !transfer.is_from_device();
        CheckedOperation {
            context: self.context,
            target: remote.target.member.world_rank,
            role: match releases_at {
                _ if is_get => Role::Read,
                Some(_) => Role::Signal,
                None => Role::Write,
            },
            blocking,
            accesses: [
                payload.map(|region| remote.access(effect, region)),
                signal.map(|signal| signal.word.atomic_access(&signal.op)),
            ],
            buffer: lends.then(|| region(shape, true, local.expose_provenance())),
            releases_at,
            // Only ARMCI's flags are narrow, and it has no call that waits for one.
            is_flag: signal.is_some_and(|signal| !signal.op.wide),
        }
    }

    /// Runs `start`, which starts an atomic.
    pub(super) fn atomic(
        self,
        Rmw {
            word, op, previous, ..
        }: &Rmw,
        (route, mode): (Route, Mode),
        start: &dyn Fn() -> Result<Ticket>,
    ) -> Result<Ticket> {
        let (blocking, bytes, fetches) = (mode == Mode::Blocking, op.bytes(), !previous.is_null());
        let is_checked = !word.target.is_on_device();
        let describe = || CheckedOperation {
            context: self.context,
            target: word.target.member.world_rank,
            role: if fetches { Role::Read } else { Role::Signal },
            blocking,
            accesses: [is_checked.then(|| word.atomic_access(op)), None],
            buffer: None,
            releases_at: (is_checked && op.kind != AtomicKind::Fetch).then(|| word.word(bytes)),
            is_flag: false,
        };
        let traffic = Traffic {
            name: effect_of(op).name(),
            target: word.target.world_rank(),
            bytes,
            route: route.name(),
            shape: &Shape::Contiguous(bytes),
            blocking,
        };
        let ticket = self.operation(traffic, &describe, start)?;
        if fetches && is_checked && self.observer.is_checking() {
            // What the word tells can be collected only once it has been read.
            let node = Coverage::Node(word.target.member.node as usize);
            self.router.outstanding.wait(&self.router.runtime, node)?;
            self.observer
                .check(|origin| origin.acquire(word.word(bytes)));
        }
        Ok(ticket)
    }

    fn operation(
        self,
        traffic: Traffic,
        describe: &dyn Fn() -> CheckedOperation,
        start: &dyn Fn() -> Result<Ticket>,
    ) -> Result<Ticket> {
        let number = self.observer.check(|origin| origin.start(describe()));
        let (target, blocking) = (traffic.target, traffic.blocking);
        let timeline = self.observer.timeline().map(|it| (it, Instant::now()));
        let ticket = start()?;
        if let Some((timeline, since)) = timeline {
            timeline.operation(since, traffic);
        }
        Ok(number
            .filter(|_| !blocking)
            .map_or(ticket, |number| Ticket::new(target, number)))
    }

    /// The rank that one of the checker's tickets is about, unless it is about all.
    fn target(self, ticket: Ticket) -> Option<u32> {
        (ticket.node() < self.router.runtime.topology.node_of.len()).then(|| ticket.node() as u32)
    }

    /// The operations on other nodes that `ticket` stands for.
    pub(super) fn translate(self, ticket: Ticket) -> Coverage {
        if !self.observer.is_checking() {
            return Coverage::Ticket(ticket);
        }
        let node =
            |rank| Coverage::Node(self.router.runtime.topology.node_of[rank as usize] as usize);
        self.target(ticket).map_or(Coverage::All, node)
    }

    /// The buffers of `ticket` are reusable.
    pub(super) fn completed(self, ticket: Ticket) {
        self.observer.check(|origin| match self.target(ticket) {
            None => origin.waited(self.context, None, u64::MAX),
            target => origin.waited(self.context, target, ticket.number(origin.issued())),
        });
    }

    /// See [`Router::mark_copied`].
    pub(super) fn mark_copied(self, ticket: Ticket) {
        if let Some(target) = self.target(ticket) {
            (self.observer).check(|origin| {
                origin.unwatch_buffer(self.context, target, ticket.number(origin.issued()))
            });
        }
    }

    /// Runs `wait`, which waits for the operations on `target`, or else for `ticket`.
    pub(super) fn wait(
        self,
        ticket: Ticket,
        target: Option<u32>,
        wait: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.timed("wait", target, wait)?;
        match target {
            None => self.completed(ticket),
            _ => {
                _ = self
                    .observer
                    .check(|origin| origin.waited(self.context, target, u64::MAX))
            }
        }
        Ok(())
    }

    /// Runs `fence`, which completes the operations on `target`, or else on all.
    pub(super) fn fence(
        self,
        target: Option<u32>,
        fence: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.timed("fence", target, fence)?;
        self.observer
            .check(|origin| origin.fenced(self.context, target));
        Ok(())
    }

    fn timed(
        self,
        name: &str,
        target: Option<u32>,
        run: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // A wait with nothing under way would only clutter the timeline.
        let timeline = self
            .observer
            .timeline()
            .filter(|_| self.router.outstanding.is_busy());
        let (timeline, outcome) = (timeline.map(|it| (it, Instant::now())), run());
        if let Some((timeline, since)) = timeline {
            timeline.wait(
                since,
                Activity::Completion,
                name,
                target.map(|rank| rank as usize),
            );
        }
        outcome
    }
}

impl Runtime {
    /// Call once this rank has acted on the value of its own `bytes` at `address`.
    #[inline]
    pub(crate) fn saw(&self, address: usize, bytes: usize) {
        if let Some(observer) = &self.observer {
            self.acquire(observer, address, bytes);
        }
    }

    #[cold]
    fn acquire(&self, observer: &Observer, address: usize, bytes: usize) {
        if !observer.is_checking() {
            return;
        }
        let mut globals = self.options.globals.iter().zip(&self.globals);
        let offset = match globals.find(|(range, _)| range.contains(&address)) {
            Some((range, segment)) => segment.offset + (address - range.start),
            None => address - self.arena.base().addr(),
        };
        let Some((key, offset)) = lock(&self.heap).holding(offset) else {
            return;
        };
        let start = word_position(key, offset);
        let (rank, bytes) = (self.topology.rank as u32, [start, start + bytes]);
        observer.check(|origin| origin.acquire(SyncWord { rank, bytes }));
    }
}
