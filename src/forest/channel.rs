//! The typed operations, and their handles.

use std::fmt;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};

use super::exchange::{RoundKind, Rounds};
use super::graph::{Graph, Indexing};
use super::kernels::{self, Fold};
use super::{Combine, Protocol};
use crate::{Element, Result};

/// The buffers and signals for one operation at a time on a [`Forest`](super::Forest). For several
/// in flight, make several channels.
///
/// Every operation is collective over neighbours: they make the same operations on a channel in
/// the same order, and no other rank is waited for. A `begin_` method does not wait for them, and
/// its slice is reusable on return. The results are in place when [`InFlight::end`], or a method
/// without `begin_`, returns.
///
/// Slices hold one block for each root, leaf or slot. They may be longer, and elements that no
/// edge names are left alone. Values reach a root in the order of their leaves' ranks and then
/// indices, so every run gives the same bits.
///
/// A call that is refused for its arguments has changed nothing. Any other error closes the
/// channel, as dropping it does, and a neighbour that still waits for this rank gets an error.
pub struct Channel<T> {
    exchange: Rounds,
    block: usize,
    /// The slots of a fetch-and-op, once there has been one.
    requests: Vec<T>,
}

impl<T: Element> Channel<T> {
    pub(super) fn new(graph: &Arc<Graph>, block: usize, protocol: Protocol) -> Result<Self> {
        Ok(Self {
            exchange: Rounds::new(graph, T::TYPE, block, protocol)?,
            block,
            requests: Vec::new(),
        })
    }

    /// Combines each root into all its leaves.
    pub fn broadcast(
        &mut self,
        combine: impl Into<Combine>,
        roots: &[T],
        leaves: &mut [T],
    ) -> Result<()> {
        self.run(RoundKind::Broadcast, combine.into(), roots, leaves)
    }

    /// Combines each leaf into its root. With [`Combine::Replace`], the last leaf wins.
    pub fn reduce(
        &mut self,
        combine: impl Into<Combine>,
        leaves: &[T],
        roots: &mut [T],
    ) -> Result<()> {
        self.run(RoundKind::Reduce, combine.into(), leaves, roots)
    }

    /// Copies each leaf into a slot of its own at its root's owner. The slots are ordered by root,
    /// then by the leaf's rank and index: see [`Forest::degrees`](super::Forest::degrees).
    pub fn gather(&mut self, leaves: &[T], slots: &mut [T]) -> Result<()> {
        self.run(RoundKind::Gather, Combine::Replace, leaves, slots)
    }

    /// Copies each slot into its leaf: the reverse of [`gather`](Self::gather).
    pub fn scatter(&mut self, slots: &[T], leaves: &mut [T]) -> Result<()> {
        self.run(RoundKind::Scatter, Combine::Replace, slots, leaves)
    }

    /// A [`reduce`](Self::reduce) that also gives each leaf, in `fetched`, what its root was just
    /// before that leaf was combined into it.
    pub fn fetch_and_op(
        &mut self,
        combine: impl Into<Combine>,
        leaves: &[T],
        roots: &mut [T],
        fetched: &mut [T],
    ) -> Result<()> {
        self.check_fetch(roots, fetched)?;
        self.begin_fetch_and_op(combine, leaves)?
            .end(roots, fetched)
    }

    /// Begins a [`broadcast`](Self::broadcast), whose end takes the leaves.
    pub fn begin_broadcast(
        &mut self,
        combine: impl Into<Combine>,
        roots: &[T],
    ) -> Result<InFlight<'_, T>> {
        self.begin(RoundKind::Broadcast, combine.into(), roots)
    }

    /// Begins a [`reduce`](Self::reduce), whose end takes the roots.
    pub fn begin_reduce(
        &mut self,
        combine: impl Into<Combine>,
        leaves: &[T],
    ) -> Result<InFlight<'_, T>> {
        self.begin(RoundKind::Reduce, combine.into(), leaves)
    }

    /// Begins a [`gather`](Self::gather), whose end takes the slots.
    pub fn begin_gather(&mut self, leaves: &[T]) -> Result<InFlight<'_, T>> {
        self.begin(RoundKind::Gather, Combine::Replace, leaves)
    }

    /// Begins a [`scatter`](Self::scatter), whose end takes the leaves.
    pub fn begin_scatter(&mut self, slots: &[T]) -> Result<InFlight<'_, T>> {
        self.begin(RoundKind::Scatter, Combine::Replace, slots)
    }

    /// Begins a [`fetch_and_op`](Self::fetch_and_op).
    pub fn begin_fetch_and_op(
        &mut self,
        combine: impl Into<Combine>,
        leaves: &[T],
    ) -> Result<Fetching<'_, T>> {
        let combine = combine.into();
        let channel = self.begin(RoundKind::Request, combine, leaves)?.channel;
        Ok(Fetching { channel, combine })
    }

    fn run(&mut self, kind: RoundKind, combine: Combine, from: &[T], into: &mut [T]) -> Result<()> {
        let fold = Fold::new::<T>(combine)?;
        self.exchange
            .run(kind, fold, cast_slice(from), cast_slice_mut(into))
    }

    fn begin(&mut self, kind: RoundKind, combine: Combine, from: &[T]) -> Result<InFlight<'_, T>> {
        let fold = Fold::new::<T>(combine)?;
        self.exchange.begin(kind, cast_slice(from))?;
        Ok(InFlight {
            channel: self,
            fold,
        })
    }

    fn check_fetch(&self, roots: &[T], fetched: &[T]) -> Result<()> {
        let check = |side, values| {
            self.exchange
                .check(RoundKind::Request, side, cast_slice(values))
        };
        check(Indexing::Roots, roots).and_then(|()| check(Indexing::Leaves, fetched))
    }
}

/// An operation that has begun. If it is dropped or forgotten, the neighbours still get their
/// values; this rank's are discarded by the channel's next operation, which first waits for them.
#[must_use = "the results arrive only in `end`"]
pub struct InFlight<'a, T> {
    channel: &'a mut Channel<T>,
    fold: Fold,
}

impl<T: Element> InFlight<'_, T> {
    /// Whether all neighbours have begun the operation, so that [`end`](Self::end) needs nothing
    /// more from them. Local.
    pub fn test(&self) -> Result<bool> {
        self.channel.exchange.test()
    }

    /// Waits until the neighbours have begun the operation, and combines their values into
    /// `destination`. Operations on different channels may end in any order.
    pub fn end(self, destination: &mut [T]) -> Result<()> {
        self.channel
            .exchange
            .end(self.fold, cast_slice_mut(destination))
    }
}

/// A fetch-and-op that has begun. Dropping it closes the channel, because the neighbours can get
/// no answer.
#[must_use = "the neighbours get their answers only in `end`"]
pub struct Fetching<'a, T> {
    channel: &'a mut Channel<T>,
    combine: Combine,
}

impl<T: Element> Fetching<'_, T> {
    /// Updates `roots`, answers the neighbours, and fills `fetched` with their answers.
    ///
    /// It waits for the neighbours' ends, so they end their fetch-and-ops in the same order. A
    /// slice that is too short closes the channel, as dropping the handle does.
    pub fn end(self, roots: &mut [T], fetched: &mut [T]) -> Result<()> {
        self.channel.check_fetch(roots, fetched)?;
        let Channel {
            exchange,
            block,
            requests,
        } = &mut *self.channel;
        requests.resize(exchange.graph.slots * *block, T::default());
        exchange.end(Fold::Replace, cast_slice_mut(requests))?;
        let owners = &exchange.graph.slot_order().owners;
        kernels::fetch(self.combine, *block, owners, requests, roots);
        let (answers, fetched) = (cast_slice(requests), cast_slice_mut(fetched));
        exchange.run(RoundKind::Reply, Fold::Replace, answers, fetched)
    }
}

impl<T> Drop for Fetching<'_, T> {
    fn drop(&mut self) {
        self.channel.exchange.abandon();
    }
}

impl<T: Element> fmt::Debug for Channel<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Channel(blocks of {} {})", self.block, T::TYPE)
    }
}

impl<T: Element> fmt::Debug for InFlight<'_, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "InFlight({:?})", self.channel)
    }
}

impl<T: Element> fmt::Debug for Fetching<'_, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Fetching({:?})", self.channel)
    }
}
