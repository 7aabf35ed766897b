//! The rounds of a channel, on bytes.
//!
//! In each round a rank signals every neighbour's [`Mailbox`], with a message or without, and then
//! waits for every neighbour's signal. The signal's tag is the [`RoundKind`] of the round.
//!
//! The program's slices are only touched during a call. Between calls all data is in the window.

use std::sync::Arc;

use farspan_accumulate::ElementType;

use super::Protocol;
use super::buffers::{self, LinkBuffers, Locality};
use super::graph::{Graph, Indexing};
use super::kernels::Fold;
use super::pattern::Pattern;
use crate::access::{Bytes, BytesMut, Mailbox};
use crate::{Atomic, Error, Layout, Part, Result, Scope, Signal, Window};

/// What a round does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RoundKind {
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    /// The first half of a fetch-and-op.
    Request,
    /// The second half.
    Reply,
}

impl RoundKind {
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

    pub fn source(self) -> Indexing {
        match self {
            Self::Broadcast => Indexing::Roots,
            Self::Reduce | Self::Gather | Self::Request => Indexing::Leaves,
            Self::Scatter | Self::Reply => Indexing::Slots,
        }
    }

    pub fn destination(self) -> Indexing {
        match self {
            Self::Broadcast | Self::Scatter | Self::Reply => Indexing::Leaves,
            Self::Reduce => Indexing::Roots,
            Self::Gather | Self::Request => Indexing::Slots,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum RoundState {
    Idle,
    /// The round has been sent but not received.
    Sent,
    Closed,
}

pub(super) struct Rounds {
    pub graph: Arc<Graph>,
    window: Window<u8>,
    /// By link.
    buffers: Vec<LinkBuffers>,
    any_off_node: bool,
    protocol: Protocol,
    element: ElementType,
    /// The bytes of one root or leaf.
    unit: usize,
    /// Counted from 1.
    round: u64,
    kind: RoundKind,
    state: RoundState,
}

impl Rounds {
    pub fn new(
        graph: &Arc<Graph>,
        element: ElementType,
        block: usize,
        protocol: Protocol,
    ) -> Result<Self> {
        let unit = block.saturating_mul(element.bytes());
        Self::with_unit(graph, (element, block, protocol), unit)
    }

    /// Rounds that only signal, for a channel that moves its values by itself.
    #[cfg(feature = "cuda")]
    pub fn without_messages(
        graph: &Arc<Graph>,
        element: ElementType,
        block: usize,
        protocol: Protocol,
    ) -> Result<Self> {
        Self::with_unit(graph, (element, block, protocol), 0)
    }

    fn with_unit(
        graph: &Arc<Graph>,
        terms: (ElementType, usize, Protocol),
        unit: usize,
    ) -> Result<Self> {
        let ((window, buffers), (element, _, protocol)) =
            (buffers::allocate(graph, terms, unit)?, terms);
        Ok(Self {
            graph: graph.clone(),
            window,
            any_off_node: buffers
                .iter()
                .any(|link| link.locality == Locality::OffNode),
            buffers,
            protocol,
            element,
            unit,
            round: 0,
            kind: RoundKind::Broadcast,
            state: RoundState::Idle,
        })
    }

    /// Checks that `values` holds every index of `side`.
    pub fn check(&self, kind: RoundKind, side: Indexing, values: &[u8]) -> Result<()> {
        // A division would cost more than a small round's other checks.
        let shift = self.element.bytes().trailing_zeros();
        (self.graph).check_len(kind.name(), side, values.len() >> shift, self.unit >> shift)
    }

    /// The number of the next round, once the neighbours are done with the one two before it.
    pub fn next_round(&mut self) -> Result<u64> {
        if self.state != RoundState::Idle {
            self.recover()?;
        }
        Ok(self.round + 1)
    }

    /// Starts a round. `values` is not used after the call.
    pub fn begin(&mut self, kind: RoundKind, values: &[u8]) -> Result<()> {
        self.send(kind, values, true)
    }

    /// Finishes the round.
    pub fn end(&mut self, fold: Fold, values: &mut [u8]) -> Result<()> {
        self.check(self.kind, self.kind.destination(), values)?;
        let received = self.receive(fold, None, values.into());
        self.settle(received, RoundState::Idle)
    }

    /// A whole round. With both slices at hand, the rank's edges to itself can skip the staging.
    pub fn run(
        &mut self,
        kind: RoundKind,
        fold: Fold,
        source: &[u8],
        values: &mut [u8],
    ) -> Result<()> {
        self.check(kind, kind.destination(), values)?;
        self.send(kind, source, false)?;
        let received = self.receive(fold, Some(source.into()), values.into());
        self.settle(received, RoundState::Idle)
    }

    /// Whether every neighbour has begun this round.
    pub fn test(&self) -> Result<bool> {
        self.graph.team.flush()?;
        Ok((self.neighbours()).all(|mailbox| mailbox.has_arrived(&self.window, self.round)))
    }

    /// Closes the channel if the neighbours are owed the second half of a fetch-and-op.
    pub fn abandon(&mut self) {
        if self.state == RoundState::Sent && self.kind == RoundKind::Request {
            self.close();
        }
    }

    /// Tells the neighbours that no more rounds will come, so that they fail rather than hang.
    pub fn close(&mut self) {
        if std::mem::replace(&mut self.state, RoundState::Closed) == RoundState::Closed {
            return;
        }
        for mailbox in self.neighbours() {
            // If this fails, so has the connection or the job, which is reported elsewhere.
            let _ = mailbox.close(&self.window);
        }
    }

    /// Moves on to the `next` state, or closes the channel after an error.
    fn settle(&mut self, outcome: Result<()>, next: RoundState) -> Result<()> {
        match outcome {
            Ok(()) => self.state = next,
            Err(_) => self.close(),
        }
        outcome
    }

    fn neighbours(&self) -> impl Iterator<Item = &Mailbox> {
        let others = self
            .buffers
            .iter()
            .filter(|link| link.locality != Locality::Own);
        others.map(|link| &link.mailbox)
    }

    fn links(&self, side: Indexing) -> impl Iterator<Item = (&LinkBuffers, &Pattern)> {
        let links = self.buffers.iter().enumerate();
        links.map(move |(index, link)| (link, self.graph.pattern(index, side)))
    }

    /// The staging buffer of `link`, for the message of `pattern`.
    fn staging(&self, link: &LinkBuffers, pattern: &Pattern) -> BytesMut<'_> {
        (self.window.own_bytes()).at(link.staging, pattern.len() * self.unit)
    }

    fn own_room(&self, link: &LinkBuffers) -> BytesMut<'_> {
        link.mailbox.own_room(&self.window, self.round)
    }

    fn peer_room(&self, link: &LinkBuffers) -> BytesMut<'_> {
        let room = link.mailbox.peer_room(&self.window, self.round);
        room.expect("the neighbour is on this node")
    }

    fn signal(&self) -> u64 {
        Mailbox::signal(self.round, self.kind as u8)
    }

    /// Waits until the neighbour has begun this round.
    fn await_signal(&self, mailbox: &Mailbox) -> Result<()> {
        let (rank, name) = (mailbox.peer, self.kind.name());
        Err(Error::Invalid(
            match mailbox.receive(&self.window, self.round)? {
                Some(kind) if kind == self.kind as u8 => return Ok(()),
                Some(kind) => format!(
                    "{name}: rank {rank} began a {} on this channel instead",
                    RoundKind::NAMES[kind as usize]
                ),
                None => format!(
                    "{name}: rank {rank} will not take part: it dropped the channel or an unfinished \
                 fetch-and-op, or had an error on it"
                ),
            },
        ))
    }

    /// Gets past a round whose handle was dropped or forgotten, ignoring its messages.
    #[cold]
    fn recover(&mut self) -> Result<()> {
        self.abandon();
        if self.state == RoundState::Closed {
            return Err(Error::Invalid(
                "the channel is closed, after an error or a fetch-and-op that was not ended".into(),
            ));
        }
        let waited = self
            .neighbours()
            .try_for_each(|mailbox| self.await_signal(mailbox));
        self.settle(waited, RoundState::Idle)
    }

    fn send(&mut self, kind: RoundKind, values: &[u8], stage_own: bool) -> Result<()> {
        self.check(kind, kind.source(), values)?;
        (self.round, self.kind) = (self.next_round()?, kind);
        let sent = if self.any_off_node {
            // Messages to other nodes go first, to travel while those within the node are copied.
            self.graph.team.scope(|scope| {
                self.send_off_node(scope, values)?;
                self.send_on_node(values, stage_own)
            })
        } else {
            self.send_on_node(values, stage_own)
        };
        self.settle(sent, RoundState::Sent)
    }

    fn send_on_node(&self, values: &[u8], stage_own: bool) -> Result<()> {
        let mut own = None;
        for (link, pattern) in self.links(self.kind.source()) {
            let message = match (link.locality, self.protocol) {
                (Locality::OnNode, Protocol::Put) => self.peer_room(link),
                (Locality::OnNode, Protocol::Get) => self.own_room(link),
                (Locality::Own, _) if stage_own => {
                    own = Some((link, pattern));
                    continue;
                }
                _ => continue,
            };
            pattern.pack(self.unit, values.into(), message);
            let word = link.mailbox.remote_word(&self.window, self.round)?;
            self.graph.team.atomic(word, Atomic::Set(self.signal()))?;
        }
        if let Some((link, pattern)) = own {
            pattern.pack(self.unit, values.into(), self.staging(link, pattern));
        }
        Ok(())
    }

    fn send_off_node<'a>(&'a self, scope: &Scope<'a>, values: &'a [u8]) -> Result<()> {
        let (unit, signal) = (self.unit, Signal::Set(self.signal()));
        for (link, pattern) in self.links(self.kind.source()) {
            if link.locality != Locality::OffNode {
                continue;
            }
            let word = link.mailbox.remote_word(&self.window, self.round)?;
            let room = |bytes| link.mailbox.remote_room(&self.window, self.round, 0..bytes);
            let message: Bytes = if self.protocol == Protocol::Get {
                pattern.pack(unit, values.into(), self.own_room(link));
                values[..0].into()
            } else if let Some(run) = pattern.run(unit) {
                values[run].into()
            } else if let Some(line) = pattern.line() {
                let (shape, stride) =
                    ([line.count, line.width * unit], line.stride * unit as isize);
                let layout = Layout::new(line.start * unit, shape, [stride, 1])?;
                let rows = Part::new(values, &layout);
                (self.graph.team).put_signal(room(layout.len())?, rows, word, signal)?;
                continue;
            } else {
                pattern.pack(unit, values.into(), self.staging(link, pattern));
                self.staging(link, pattern).into()
            };
            scope.put_signal(room(message.len())?, message, word, signal)?;
        }
        Ok(())
    }

    /// Folds the messages in rank order, so that results do not depend on timing. `source` is
    /// given if the rank's message to itself has not been staged.
    fn receive(&self, fold: Fold, source: Option<Bytes>, values: BytesMut) -> Result<()> {
        let unit = self.unit;
        if self.any_off_node && self.protocol == Protocol::Get {
            self.get_off_node(fold, values)?;
        }
        for (index, (link, pattern)) in self.links(self.kind.destination()).enumerate() {
            let message = match (link.locality, self.protocol, source) {
                (Locality::Own, _, Some(source)) => {
                    let from = self.graph.pattern(index, self.kind.source());
                    if let Some(run) = from.run(unit) {
                        source.slice(run)
                    } else if let (Fold::Replace, Some(run)) = (fold, pattern.run(unit)) {
                        from.pack(unit, source, values.slice(run));
                        continue;
                    } else {
                        from.pack(unit, source, self.staging(link, pattern));
                        self.staging(link, pattern).into()
                    }
                }
                (Locality::OffNode, Protocol::Get, _) if self.in_place(fold, pattern).is_some() => {
                    continue;
                }
                (Locality::Own, ..) | (Locality::OffNode, Protocol::Get, _) => {
                    self.staging(link, pattern).into()
                }
                (Locality::OnNode, Protocol::Get, _) => {
                    self.await_signal(&link.mailbox)?;
                    self.peer_room(link).into()
                }
                (_, Protocol::Put, _) => {
                    self.await_signal(&link.mailbox)?;
                    self.own_room(link).into()
                }
            };
            fold.apply(pattern, unit, message, values);
        }
        Ok(())
    }

    /// Where a get can deliver its message without staging. Links may share roots, whose order
    /// matters, but never leaves or slots.
    fn in_place(&self, fold: Fold, pattern: &Pattern) -> Option<std::ops::Range<usize>> {
        let disjoint = matches!(fold, Fold::Replace) && self.kind.destination() != Indexing::Roots;
        pattern.run(self.unit).filter(|_| disjoint)
    }

    /// Fetches the messages of all neighbours on other nodes, in flight together.
    fn get_off_node(&self, fold: Fold, values: BytesMut) -> Result<()> {
        self.graph.team.scope(|scope| {
            for (link, pattern) in self.links(self.kind.destination()) {
                if link.locality != Locality::OffNode {
                    continue;
                }
                self.await_signal(&link.mailbox)?;
                let into = match self.in_place(fold, pattern) {
                    Some(run) => values.slice(run),
                    None => self.staging(link, pattern),
                };
                scope.get(
                    link.mailbox
                        .remote_room(&self.window, self.round, 0..into.len())?,
                    into,
                )?;
            }
            Ok(())
        })
    }
}

impl Drop for Rounds {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.close();
        }
    }
}
