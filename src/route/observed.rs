//! The detour that operations, waits and fences take while the race checker or the timeline is on.
//!
//! Under the race checker a ticket names a target rank and the checker's number of an operation,
//! because the checker must hear of the wait even for an operation that was over at once.

use std::fmt;
use std::time::Instant;

use farspan_strided::Vector;

use super::order::Coverage;
use super::{
    Action, Mode, Place, Rmw, Route, Router, Runtime, Shape, SignalOp, Target, Ticket, Transfer,
    shm,
};
use crate::Result;
use crate::memory::{AtomicKind, AtomicOp, Key, lock};
use crate::observe::race::{
    ByteSet, CheckedOperation, Effect, LONGEST_WORD, Role, SourceBuffer, SyncWord,
};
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
        self.access(effect_of(op), ByteSet::contiguous(self.offset, op.bytes()))
    }
}

#[inline(always)]
fn effect_of_action(action: Action) -> Effect {
    match action {
        Action::Put => Effect::PUT,
        Action::Get => Effect::GET,
        Action::Accumulate(update) => Effect::accumulate(update.encode().0),
    }
}

fn effect_of(op: &AtomicOp) -> Effect {
    match op.kind {
        AtomicKind::Fetch => Effect::FETCH,
        _ => Effect::ATOMIC,
    }
}

/// The source or the destination of `shape`, which is not empty, with its pointer at `base`.
#[inline(always)]
fn region(shape: Shape, is_source: bool, base: usize) -> ByteSet {
    match shape {
        Shape::Contiguous(bytes) => ByteSet::contiguous(base, bytes),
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
    /// Whether an operation is a blocking one in this node's host memory that only the checker
    /// follows. Those are so quick that they get a path without the other cases' branches.
    #[inline(always)]
    fn is_in_place(self, target: Target, mode: Mode) -> bool {
        mode == Mode::Blocking
            && target.host_owner().is_some()
            && self.observer.timeline().is_none()
    }

    /// Runs `start`, which starts `transfer`, or does the same itself.
    #[inline(always)]
    pub(super) fn transfer(
        self,
        transfer: &Transfer,
        (route, mode): (Route, Mode),
        start: &dyn Fn() -> Result<Ticket>,
    ) -> Result<Ticket> {
        // A put is the quickest call, so it gets a copy of that path to itself.
        let in_place = || match transfer.action {
            Action::Put => self.contiguous_in_place(transfer, || Action::Put),
            _ => self.contiguous_in_place(transfer, || transfer.action),
        };
        if self.is_in_place(transfer.remote.target, mode) && in_place() {
            return Ok(Ticket::DONE);
        }
        self.any_transfer(transfer, (route, mode), start)
    }

    /// Checks and carries out `transfer` if it is one row with no signal, and says whether it is.
    #[inline(never)]
    fn contiguous_in_place<'a>(
        &self,
        transfer: &Transfer<'a, '_>,
        action: impl Fn() -> Action<'a>,
    ) -> bool {
        let Shape::Contiguous(bytes @ 1..) = transfer.shape else {
            return false;
        };
        if transfer.signal.is_some() || transfer.is_from_device() {
            return false;
        }
        // Read again after the lock, these would no longer be known to the compiler.
        let (action, shape, signal) = (action(), Shape::Contiguous(bytes), None);
        let transfer = &Transfer {
            action,
            shape,
            signal,
            ..*transfer
        };
        self.observer.check(
            #[inline(always)]
            |origin| origin.start(self.describe(transfer, Mode::Blocking)),
        );
        shm::transfer(transfer)
    }

    #[inline(never)]
    fn any_transfer(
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
        let name = || match (action, transfer.signal) {
            (Action::Put, Some(_)) => "put with signal",
            (_, Some(_)) => "accumulate with signal",
            _ => effect_of_action(action).name(),
        };
        let traffic = || Traffic {
            name: name(),
            target: remote.target.world_rank(),
            bytes: shape.bytes(),
            route: route.name(),
            shape: &shape,
            blocking: mode == Mode::Blocking,
        };
        self.operation(traffic, || self.describe(transfer, mode), start)
    }

    #[inline(always)]
    fn describe(self, transfer: &Transfer, mode: Mode) -> CheckedOperation {
        let Transfer {
            remote,
            local,
            shape,
            signal,
            ..
        } = *transfer;
        let effect = effect_of_action(transfer.action);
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
            payload: payload.map(|region| remote.access(effect, region)),
            signal: signal.map(|signal| signal.word.atomic_access(&signal.op)),
            buffer: lends.then(|| {
                let addresses = region(shape, true, local.expose_provenance());
                // SAFETY: it is the transfer's local side, in host memory, and the checker takes
                // the operation before the transfer starts.
                unsafe { SourceBuffer::new(addresses) }
            }),
            releases_at,
            // Only ARMCI's flags are narrow, and it has no call that waits for one.
            is_flag: signal.is_some_and(|signal| !signal.op.wide),
        }
    }

    /// Runs `start`, which starts `rmw`, or does the same itself.
    #[inline(always)]
    pub(super) fn atomic(
        self,
        rmw: &Rmw,
        (route, mode): (Route, Mode),
        start: &dyn Fn() -> Result<Ticket>,
    ) -> Result<Ticket> {
        if self.is_in_place(rmw.word.target, mode) {
            self.atomic_in_place(rmw);
            return Ok(Ticket::DONE);
        }
        self.any_atomic(rmw, (route, mode), start)
    }

    #[inline(never)]
    fn atomic_in_place(&self, rmw: &Rmw) {
        self.observer.check(
            #[inline(always)]
            |origin| {
                origin.start(self.describe_atomic(rmw, true));
                shm::rmw(rmw);
                if !rmw.previous.is_null() {
                    origin.acquire(rmw.word.word(rmw.op.bytes()));
                }
            },
        );
    }

    #[inline(always)]
    fn describe_atomic(
        self,
        Rmw {
            word, op, previous, ..
        }: &Rmw,
        blocking: bool,
    ) -> CheckedOperation {
        let is_checked = !word.target.is_on_device();
        CheckedOperation {
            context: self.context,
            target: word.target.member.world_rank,
            role: if previous.is_null() {
                Role::Signal
            } else {
                Role::Read
            },
            blocking,
            payload: is_checked.then(|| word.atomic_access(op)),
            signal: None,
            buffer: None,
            releases_at: (is_checked && op.kind != AtomicKind::Fetch)
                .then(|| word.word(op.bytes())),
            is_flag: false,
        }
    }

    #[inline(never)]
    fn any_atomic(
        self,
        rmw @ Rmw {
            word, op, previous, ..
        }: &Rmw,
        (route, mode): (Route, Mode),
        start: &dyn Fn() -> Result<Ticket>,
    ) -> Result<Ticket> {
        let (blocking, bytes) = (mode == Mode::Blocking, op.bytes());
        let shape = Shape::Contiguous(bytes);
        let traffic = || Traffic {
            name: effect_of(op).name(),
            target: word.target.world_rank(),
            bytes,
            route: route.name(),
            shape: &shape,
            blocking,
        };
        let ticket = self.operation(traffic, || self.describe_atomic(rmw, blocking), start)?;
        if !previous.is_null() && !word.target.is_on_device() && self.observer.is_checking() {
            // What the word tells can be collected only once it has been read.
            let node = Coverage::Node(word.target.member.node as usize);
            self.router.outstanding.wait(&self.router.runtime, node)?;
            self.observer
                .check(|origin| origin.acquire(word.word(bytes)));
        }
        Ok(ticket)
    }

    fn operation<'t>(
        self,
        traffic: impl FnOnce() -> Traffic<'t>,
        describe: impl FnOnce() -> CheckedOperation,
        start: &dyn Fn() -> Result<Ticket>,
    ) -> Result<Ticket> {
        let checked = self.observer.check(|origin| {
            let operation = describe();
            let (target, blocking) = (operation.target as usize, operation.blocking);
            let number = origin.start(operation);
            (!blocking).then(|| Ticket::new(target, number))
        });
        let timeline = self.observer.timeline().map(|it| (it, Instant::now()));
        let ticket = start()?;
        if let Some((timeline, since)) = timeline {
            timeline.operation(since, traffic());
        }
        Ok(checked.flatten().unwrap_or(ticket))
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
