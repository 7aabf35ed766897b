//! The signal protocols, on bytes.
//!
//! In each round a rank signals every neighbour, with a message or without, and then waits for
//! every neighbour's signal. The signal for round `n + 1` thus acknowledges round `n`, whose
//! mailbox round `n + 2` reuses. So sending never waits, and no message is spent on acknowledging.
//!
//! The program's slices are only touched during a call. Between calls all data is in the window.

use std::sync::Arc;

use farspan_accumulate::ElementType;

use super::Protocol;
use super::fold::Fold;
use super::graph::{Graph, Side};
use super::pattern::Pattern;
use super::ports::{self, Distance, Port};
use crate::{Atomic, Compare, Error, Layout, Part, Result, Scope, Signal, Window};

/// A signal is the round above these bits, and its [`Kind`] in them.
const KIND_BITS: u32 = 8;
/// Set in a signal once its writer will start no more rounds. It ends any wait.
const CLOSED: u64 = 1 << 63;

/// What a round does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    /// The first half of a fetch-and-op.
    Request,
    /// The second half.
    Reply,
}

impl Kind {
    const NAMES: [&str; 6] = [
        "broadcast",
        "reduce",
        "gather",
        "scatter",
        "fetch-and-op",
        "fetch-and-op",
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }

    pub fn source(self) -> Side {
        match self {
            Self::Broadcast => Side::Roots,
            Self::Reduce | Self::Gather | Self::Request => Side::Leaves,
            Self::Scatter | Self::Reply => Side::Slots,
        }
    }

    pub fn destination(self) -> Side {
        match self {
            Self::Broadcast | Self::Scatter | Self::Reply => Side::Leaves,
            Self::Reduce => Side::Roots,
            Self::Gather | Self::Request => Side::Slots,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Idle,
    /// The round has been sent but not received.
    Sent,
    Closed,
}

pub(super) struct Exchange {
    pub graph: Arc<Graph>,
    window: Window<u8>,
    /// By link.
    ports: Vec<Port>,
    any_far: bool,
    protocol: Protocol,
    element: ElementType,
    /// The bytes of one root or leaf.
    unit: usize,
    /// Counted from 1.
    round: u64,
    kind: Kind,
    state: State,
}

impl Exchange {
    pub fn new(
        graph: &Arc<Graph>,
        element: ElementType,
        block: usize,
        protocol: Protocol,
    ) -> Result<Self> {
        let (window, ports) = ports::open(graph, element, block, protocol)?;
        Ok(Self {
            graph: graph.clone(),
            window,
            any_far: ports.iter().any(|port| port.distance == Distance::Far),
            ports,
            protocol,
            element,
            unit: block.saturating_mul(element.bytes()),
            round: 0,
            kind: Kind::Broadcast,
            state: State::Idle,
        })
    }

    /// Checks that `values` holds every index of `side`.
    pub fn check(&self, kind: Kind, side: Side, values: &[u8]) -> Result<()> {
        let extent = self.graph.extent(side);
        if values.len() >= extent.saturating_mul(self.unit) {
            return Ok(());
        }
        let name = match side {
            Side::Roots => "roots",
            Side::Leaves => "leaves",
            Side::Slots => "slots",
        };
        Err(Error::Invalid(format!(
            "{}: the slice of {} elements is too short for {extent} {name} in blocks of {}",
            kind.name(),
            values.len() / self.element.bytes(),
            self.unit / self.element.bytes()
        )))
    }

    /// Starts a round. `values` is not used after the call.
    pub fn begin(&mut self, kind: Kind, values: &[u8]) -> Result<()> {
        self.send(kind, values, true)
    }

    /// Finishes the round.
    ///
    /// # Safety
    /// `fold` is for the channel's element type and block, and `values` is aligned for it.
    pub unsafe fn end(&mut self, fold: Fold, values: &mut [u8]) -> Result<()> {
        self.check(self.kind, self.kind.destination(), values)?;
        // SAFETY: the caller's promise, and the check.
        let received = unsafe { self.receive(fold, None, values.as_mut_ptr()) };
        self.settle(received, State::Idle)
    }

    /// A whole round. With both slices at hand, the rank's edges to itself can skip the staging.
    ///
    /// # Safety
    /// As for [`end`](Self::end), and `source` is aligned too.
    pub unsafe fn run(
        &mut self,
        kind: Kind,
        fold: Fold,
        source: &[u8],
        values: &mut [u8],
    ) -> Result<()> {
        self.check(kind, kind.destination(), values)?;
        self.send(kind, source, false)?;
        // SAFETY: the caller's promise; `send` has checked the source.
        let received = unsafe { self.receive(fold, Some(source), values.as_mut_ptr()) };
        self.settle(received, State::Idle)
    }

    /// Whether every neighbour has begun this round.
    pub fn test(&self) -> Result<bool> {
        let (team, least) = (&self.graph.team, self.round << KIND_BITS);
        for port in self.neighbours() {
            let signal = port.here(self.round).signal;
            let watch = team.watch(self.window.cast::<u64>(), signal, Compare::Ge, least)?;
            if !watch.test_all()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Closes the channel if the neighbours are owed the second half of a fetch-and-op.
    pub fn abandon(&mut self) {
        if self.state == State::Sent && self.kind == Kind::Request {
            self.close();
        }
    }

    /// Tells the neighbours that no more rounds will come, so that they fail rather than hang.
    fn close(&mut self) {
        if std::mem::replace(&mut self.state, State::Closed) == State::Closed {
            return;
        }
        for port in self.neighbours() {
            for mailbox in [port.there(0), port.there(1)] {
                // It may hold an unread signal, so only a bit is set. If that fails, so has the
                // connection or the job, which is reported elsewhere.
                let word = self.window.cast::<u64>().at(port.rank, mailbox.signal);
                let _ = word.and_then(|word| self.graph.team.atomic(word, Atomic::Or(CLOSED)));
            }
        }
    }

    fn settle(&mut self, outcome: Result<()>, next: State) -> Result<()> {
        match outcome {
            Ok(()) => self.state = next,
            Err(_) => self.close(),
        }
        outcome
    }

    fn neighbours(&self) -> impl Iterator<Item = &Port> {
        let ports = self.ports.iter();
        ports.filter(|port| port.distance != Distance::Own)
    }

    fn links(&self, side: Side) -> impl Iterator<Item = (&Port, &Pattern)> {
        let ports = self.ports.iter().enumerate();
        ports.map(move |(link, port)| (port, self.graph.pattern(link, side)))
    }

    fn local(&self, offset: usize) -> *mut u8 {
        let own = self.window.as_ptr(self.graph.team.rank());
        let own = own.expect("a rank shares its own memory");
        own.cast::<u8>().wrapping_add(offset)
    }

    fn signal(&self) -> u64 {
        self.round << KIND_BITS | self.kind as u64
    }

    /// Waits until the neighbour has begun this round.
    fn await_signal(&self, port: &Port) -> Result<()> {
        let (word, least) = (port.here(self.round).signal, self.round << KIND_BITS);
        let team = &self.graph.team;
        let seen = team.wait_until(self.window.cast::<u64>(), word, Compare::Ge, least)? & !CLOSED;
        if seen == self.signal() {
            return Ok(());
        }
        let (rank, name) = (port.rank, self.kind.name());
        Err(Error::Invalid(match seen.checked_sub(least) {
            Some(kind) => format!(
                "{name}: rank {rank} began a {} on this channel instead",
                Kind::NAMES[kind as usize]
            ),
            None => format!(
                "{name}: rank {rank} will not take part: it dropped the channel or an unfinished \
                 fetch-and-op, or had an error on it"
            ),
        }))
    }

    /// Gets past a round whose handle was dropped or forgotten, ignoring its messages.
    #[cold]
    fn recover(&mut self) -> Result<()> {
        self.abandon();
        if self.state == State::Closed {
            return Err(Error::Invalid(
                "the channel is closed, after an error or a fetch-and-op that was not ended".into(),
            ));
        }
        let waited = self
            .neighbours()
            .try_for_each(|port| self.await_signal(port));
        self.settle(waited, State::Idle)
    }

    fn send(&mut self, kind: Kind, values: &[u8], stage_own: bool) -> Result<()> {
        self.check(kind, kind.source(), values)?;
        if self.state != State::Idle {
            self.recover()?;
        }
        (self.round, self.kind) = (self.round + 1, kind);
        let sent = if self.any_far {
            // Far messages go first, to travel while the near ones are copied.
            self.graph.team.scope(|scope| {
                self.send_far(scope, values)?;
                self.send_near(values, stage_own)
            })
        } else {
            self.send_near(values, stage_own)
        };
        self.settle(sent, State::Sent)
    }

    /// `values` has been checked.
    fn send_near(&self, values: &[u8], stage_own: bool) -> Result<()> {
        let mut own = None;
        for (port, pattern) in self.links(self.kind.source()) {
            let there = port.there(self.round);
            let message = match (port.distance, self.protocol) {
                (Distance::Near(window), Protocol::Put) => window.wrapping_add(there.message),
                (Distance::Near(_), Protocol::Get) => self.local(port.here(self.round).message),
                (Distance::Own, _) if stage_own => {
                    own = Some((port, pattern));
                    continue;
                }
                _ => continue,
            };
            // SAFETY: the mailbox holds any message of this link, and its last has been read.
            unsafe { pattern.pack(self.unit, values.as_ptr(), message) };
            let word = self.window.cast::<u64>().at(port.rank, there.signal)?;
            self.graph.team.atomic(word, Atomic::Set(self.signal()))?;
        }
        if let Some((port, pattern)) = own {
            // SAFETY: the staging holds any message of this link.
            unsafe { pattern.pack(self.unit, values.as_ptr(), self.local(port.staging)) };
        }
        Ok(())
    }

    /// `values` has been checked.
    fn send_far<'a>(&'a self, scope: &Scope<'a>, values: &'a [u8]) -> Result<()> {
        let (unit, signal) = (self.unit, Signal::Set(self.signal()));
        for (port, pattern) in self.links(self.kind.source()) {
            if port.distance != Distance::Far {
                continue;
            }
            let there = port.there(self.round);
            let word = self.window.cast::<u64>().at(port.rank, there.signal)?;
            let mailbox = |bytes| (self.window).at(port.rank, there.message..there.message + bytes);
            let bytes = pattern.len * unit;
            let message = if self.protocol == Protocol::Get {
                let here = self.local(port.here(self.round).message);
                // SAFETY: as in `send_near`.
                unsafe { pattern.pack(unit, values.as_ptr(), here) };
                &[]
            } else if let Some(run) = pattern.run(unit) {
                &values[run]
            } else if let Some(line) = pattern.line() {
                let (shape, stride) =
                    ([line.count, line.width * unit], line.stride * unit as isize);
                let layout = Layout::new(line.start * unit, shape, [stride, 1])?;
                let rows = Part::new(values, &layout);
                (self.graph.team).put_signal(mailbox(bytes)?, rows, word, signal)?;
                continue;
            } else {
                let staging = self.local(port.staging);
                // SAFETY: the staging holds any message of this link, and nothing else uses it
                // until the scope has ended.
                unsafe {
                    pattern.pack(unit, values.as_ptr(), staging);
                    std::slice::from_raw_parts(staging, bytes)
                }
            };
            scope.put_signal(mailbox(message.len())?, message, word, signal)?;
        }
        Ok(())
    }

    /// Folds the messages in rank order, so that results do not depend on timing. `source` is
    /// given if the rank's message to itself has not been staged.
    ///
    /// # Safety
    /// As for [`run`](Self::run); both sides have been checked.
    unsafe fn receive(&self, fold: Fold, source: Option<&[u8]>, values: *mut u8) -> Result<()> {
        let unit = self.unit;
        let gets = self.any_far && self.protocol == Protocol::Get;
        if gets {
            // SAFETY: the caller's promise.
            unsafe { self.get_far(fold, values) }?;
        }
        for (link, (port, pattern)) in self.links(self.kind.destination()).enumerate() {
            let message = match (port.distance, self.protocol, source) {
                (Distance::Own, _, Some(source)) => {
                    let from = self.graph.pattern(link, self.kind.source());
                    if let Some(run) = from.run(unit) {
                        source[run].as_ptr()
                    } else if let (Fold::Replace, Some(run)) = (fold, pattern.run(unit)) {
                        // SAFETY: the run is as long as the message.
                        unsafe { from.pack(unit, source.as_ptr(), values.add(run.start)) };
                        continue;
                    } else {
                        // SAFETY: the staging holds any message of this link.
                        unsafe { from.pack(unit, source.as_ptr(), self.local(port.staging)) };
                        self.local(port.staging)
                    }
                }
                (Distance::Far, Protocol::Get, _) if self.in_place(fold, pattern).is_some() => {
                    continue;
                }
                (Distance::Own, ..) | (Distance::Far, Protocol::Get, _) => self.local(port.staging),
                (Distance::Near(window), Protocol::Get, _) => {
                    self.await_signal(port)?;
                    window.wrapping_add(port.there(self.round).message)
                }
                (_, Protocol::Put, _) => {
                    self.await_signal(port)?;
                    self.local(port.here(self.round).message)
                }
            };
            // SAFETY: the message is whole and aligned, and stays so until this rank signals again.
            unsafe { fold.apply(pattern, unit, message, values) };
        }
        Ok(())
    }

    /// Where a get can deliver its message without staging. Links may share roots, whose order
    /// matters, but never leaves or slots.
    fn in_place(&self, fold: Fold, pattern: &Pattern) -> Option<usize> {
        let disjoint = matches!(fold, Fold::Replace) && self.kind.destination() != Side::Roots;
        pattern
            .run(self.unit)
            .filter(|_| disjoint)
            .map(|run| run.start)
    }

    /// Fetches the messages of all far neighbours, in flight together.
    ///
    /// # Safety
    /// As for [`receive`](Self::receive).
    unsafe fn get_far(&self, fold: Fold, values: *mut u8) -> Result<()> {
        self.graph.team.scope(|scope| {
            for (port, pattern) in self.links(self.kind.destination()) {
                if port.distance != Distance::Far {
                    continue;
                }
                self.await_signal(port)?;
                let (start, bytes) = (port.there(self.round).message, pattern.len * self.unit);
                let into = match self.in_place(fold, pattern) {
                    Some(offset) => values.wrapping_add(offset),
                    None => self.local(port.staging),
                };
                // SAFETY: both places hold the message, and are this link's alone.
                let into = unsafe { std::slice::from_raw_parts_mut(into, bytes) };
                scope.get(self.window.at(port.rank, start..start + bytes)?, into)?;
            }
            Ok(())
        })
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.close();
        }
    }
}
