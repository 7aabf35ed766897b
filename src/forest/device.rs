//! Channels for values in device memory.
//!
//! One kernel packs all of a round's messages, and one combines all that arrive. The rounds of a
//! host channel, with empty messages, do the signalling. A rank's window has three areas: two that
//! its neighbours reach in odd and even rounds, and one of its own.

use std::fmt;
use std::ops::Range;

use super::exchange::{RoundKind, Rounds};
use super::graph::Indexing;
use super::kernels::Fold as HostFold;
use super::{Combine, Forest, Protocol};
use crate::cuda::{DeviceBuffer, DeviceSlice, DeviceWindow, Gpu};
use crate::memory::device::Fold;
use crate::team::Call;
use crate::{Element, Error, Op, Result};

const OWN_AREA: usize = 2;

/// A [`Channel`](super::Channel) whose roots and leaves are in device memory, with the same rules and
/// the same bits. [`Forest::device_channel`] makes one.
///
/// Its calls are not ordered with any stream: first wait for the kernels that use its slices.
pub struct DeviceChannel<T> {
    rounds: Rounds,
    gpu: Gpu,
    window: DeviceWindow<T>,
    protocol: Protocol,
    block: usize,
    /// For each link, where its messages lie here and at the other end.
    places: Vec<[Places; 2]>,
    /// The length of an area, in elements.
    area: usize,
    /// The index of each leaf, and of each root, in the order of the messages.
    packed: [DeviceBuffer<usize>; 2],
    /// The roots that have leaves, where the arrivals of each start, and those arrivals.
    by_root: [DeviceBuffer<usize>; 3],
}

/// In elements: the length of a rank's areas, and where a link's leaves and its roots start in one.
type Places = [usize; 3];

fn side_number(side: Indexing) -> usize {
    usize::from(side == Indexing::Roots)
}

impl Forest {
    /// Collective. As [`channel`](Self::channel), for values on `gpu`, which this forest's team has opened.
    pub fn device_channel<T: Element>(
        &self,
        gpu: &Gpu,
        block: usize,
        protocol: Protocol,
    ) -> Result<DeviceChannel<T>> {
        let (graph, team) = (&self.graph, &self.graph.team);
        let rounds = Rounds::without_messages(graph, T::TYPE, block, protocol)?;
        let [leaves, roots] = [Indexing::Leaves, Indexing::Roots].map(|side| {
            let patterns = (0..graph.links.len()).map(|link| graph.pattern(link, side));
            patterns
                .flat_map(|pattern| pattern.indices())
                .collect::<Vec<_>>()
        });
        // Sizes saturate, and the allocation then refuses them on every member.
        let area = leaves.len().max(roots.len()).saturating_mul(block);
        let mut collective = team.begin(Call::named("device_channel areas"))?;
        let bytes = area.saturating_mul(3 * size_of::<T>());
        let (allocation, own) = collective.allocate_on(gpu.device, bytes)?;
        let window = DeviceWindow::new(allocation, own);

        let (mut told, mut next) = (vec![[0; 3]; team.size()], [area, 0, 0]);
        for link in &graph.links {
            told[link.rank] = next;
            next[1] += link.leaves.len() * block;
            next[2] += link.roots.len() * block;
        }
        let heard = collective.all_to_all(&told)?;

        let mut arrivals: Vec<usize> = (0..roots.len()).collect();
        arrivals.sort_by_key(|&arrival| roots[arrival]);
        let (mut targets, mut starts) = (Vec::new(), vec![0]);
        for same_root in arrivals.chunk_by(|&a, &b| roots[a] == roots[b]) {
            starts.push(starts[targets.len()] + same_root.len());
            targets.push(roots[same_root[0]]);
        }
        let upload = |list: &[usize]| {
            let buffer = gpu.buffer(list.len())?;
            gpu.upload(buffer.as_slice(), list).map(|()| buffer)
        };
        let lists = || {
            Ok((
                [upload(&leaves)?, upload(&roots)?],
                [upload(&targets)?, upload(&starts)?, upload(&arrivals)?],
            ))
        };
        let (packed, by_root) = collective.agree(lists())?;
        Ok(DeviceChannel {
            rounds,
            gpu: gpu.clone(),
            window,
            protocol,
            block,
            places: graph
                .links
                .iter()
                .map(|link| [told[link.rank], heard[link.rank]])
                .collect(),
            area,
            packed,
            by_root,
        })
    }
}

impl<T: Element> DeviceChannel<T> {
    /// Combines each root into all its leaves.
    pub fn broadcast(
        &mut self,
        combine: impl Into<Combine>,
        roots: DeviceSlice<T>,
        leaves: DeviceSlice<T>,
    ) -> Result<()> {
        self.check(RoundKind::Broadcast, Indexing::Leaves, leaves)?;
        self.begin_broadcast(combine, roots)?.end(leaves)
    }

    /// Combines each leaf into its root. With [`Combine::Replace`], the last leaf wins.
    pub fn reduce(
        &mut self,
        combine: impl Into<Combine>,
        leaves: DeviceSlice<T>,
        roots: DeviceSlice<T>,
    ) -> Result<()> {
        self.check(RoundKind::Reduce, Indexing::Roots, roots)?;
        self.begin_reduce(combine, leaves)?.end(roots)
    }

    /// Begins a [`broadcast`](Self::broadcast), whose end takes the leaves.
    pub fn begin_broadcast(
        &mut self,
        combine: impl Into<Combine>,
        roots: DeviceSlice<T>,
    ) -> Result<DeviceInFlight<'_, T>> {
        self.begin(RoundKind::Broadcast, combine.into(), roots)
    }

    /// Begins a [`reduce`](Self::reduce), whose end takes the roots.
    pub fn begin_reduce(
        &mut self,
        combine: impl Into<Combine>,
        leaves: DeviceSlice<T>,
    ) -> Result<DeviceInFlight<'_, T>> {
        self.begin(RoundKind::Reduce, combine.into(), leaves)
    }

    fn check(&self, kind: RoundKind, side: Indexing, values: DeviceSlice<T>) -> Result<()> {
        self.gpu.check_own(values)?;
        self.rounds
            .graph
            .check_len(kind.name(), side, values.len(), self.block)
    }

    fn begin(
        &mut self,
        kind: RoundKind,
        combine: Combine,
        values: DeviceSlice<T>,
    ) -> Result<DeviceInFlight<'_, T>> {
        let op = match combine {
            Combine::With(op) if !op.applies_to(T::TYPE) => {
                return Err(Error::Invalid(format!("{} has no {op}", T::TYPE)));
            }
            Combine::With(op) => Some(op),
            Combine::Replace => None,
        };
        self.check(kind, kind.source(), values)?;
        let shared_area = (self.rounds.next_round()? % 2) as usize;
        self.send(kind, shared_area, values)
            .inspect_err(|_| self.rounds.close())?;
        // The messages have been waited for, so they take effect before this signal.
        self.rounds.begin(kind, &[])?;
        Ok(DeviceInFlight {
            channel: self,
            kind,
            op,
            shared_area,
        })
    }

    /// For each link with values on `side`: its rank, and their message in `areas` here and there.
    fn messages(
        &self,
        side: Indexing,
        areas: [usize; 2],
    ) -> impl Iterator<Item = (usize, [Range<usize>; 2])> {
        let (graph, column) = (&self.rounds.graph, side_number(side));
        (self.places.iter().enumerate()).filter_map(move |(link, [here, there])| {
            let len = graph.pattern(link, side).len() * self.block;
            let starts = [
                areas[0] * here[0] + here[1 + column],
                areas[1] * there[0] + there[2 - column],
            ];
            (len != 0).then(|| {
                (
                    graph.links[link].rank,
                    starts.map(|start| start..start + len),
                )
            })
        })
    }

    fn area_ptr(&self, area: usize) -> u64 {
        self.window.local().device_ptr() + (area * self.area * size_of::<T>()) as u64
    }

    /// # Safety
    /// `ends`, the source and the destination, hold all the blocks that the lists name.
    unsafe fn fold(
        &self,
        op: Option<Op>,
        [src, dst]: [u64; 2],
        entries: usize,
        lists: [u64; 3],
    ) -> Result<()> {
        let (queue, block, element) = (self.gpu.device.queue()?, self.block, T::TYPE);
        // SAFETY: the lists are this channel's, and the blocks are valid until the wait below.
        unsafe {
            queue.fold(&Fold {
                src,
                dst,
                entries,
                block,
                element,
                op,
                lists,
            })?
        };
        self.gpu.team().runtime().complete(queue)
    }

    fn send(&self, kind: RoundKind, shared_area: usize, values: DeviceSlice<T>) -> Result<()> {
        let is_put = self.protocol == Protocol::Put;
        let list = self.packed[side_number(kind.source())].as_slice();
        let ends = [
            values.device_ptr(),
            self.area_ptr(if is_put { OWN_AREA } else { shared_area }),
        ];
        // SAFETY: `check` has shown that `values` has every index, and an area holds all messages.
        unsafe { self.fold(None, ends, list.len(), [0, 0, list.device_ptr()])? };
        self.rounds.graph.team.scope(|scope| {
            for (rank, [here, there]) in self
                .messages(kind.source(), [OWN_AREA, shared_area])
                .filter(|_| is_put)
            {
                scope.put(
                    self.window.at(rank, there)?,
                    self.window.local().slice(here)?,
                )?;
            }
            Ok(())
        })
    }

    fn receive(
        &self,
        side: Indexing,
        op: Option<Op>,
        shared_area: usize,
        values: DeviceSlice<T>,
    ) -> Result<()> {
        let is_get = self.protocol == Protocol::Get;
        self.rounds.graph.team.scope(|scope| {
            for (rank, [here, there]) in self
                .messages(side, [OWN_AREA, shared_area])
                .filter(|_| is_get)
            {
                scope.get(
                    self.window.at(rank, there)?,
                    self.window.local().slice(here)?,
                )?;
            }
            Ok(())
        })?;
        let (targets, lists) = match side {
            Indexing::Roots => (
                &self.by_root[0],
                self.by_root
                    .each_ref()
                    .map(|list| list.as_slice().device_ptr()),
            ),
            _ => (
                &self.packed[0],
                [self.packed[0].as_slice().device_ptr(), 0, 0],
            ),
        };
        let ends = [
            self.area_ptr(if is_get { OWN_AREA } else { shared_area }),
            values.device_ptr(),
        ];
        // SAFETY: an area holds all messages, and `check` has shown that `values` has every index.
        unsafe { self.fold(op, ends, targets.as_slice().len(), lists) }
    }
}

/// An operation of a [`DeviceChannel`] that has begun. It behaves as an [`InFlight`](super::InFlight) does.
#[must_use = "the results arrive only in `end`"]
pub struct DeviceInFlight<'a, T> {
    channel: &'a mut DeviceChannel<T>,
    kind: RoundKind,
    op: Option<Op>,
    shared_area: usize,
}

impl<T: Element> DeviceInFlight<'_, T> {
    /// Whether all neighbours have begun the operation. Local.
    pub fn test(&self) -> Result<bool> {
        self.channel.rounds.test()
    }

    /// Waits until the neighbours have begun the operation, and combines their values into
    /// `destination`.
    pub fn end(self, destination: DeviceSlice<T>) -> Result<()> {
        let (channel, side) = (self.channel, self.kind.destination());
        channel.check(self.kind, side, destination)?;
        channel.rounds.end(HostFold::Replace, &mut [])?;
        (channel.receive(side, self.op, self.shared_area, destination))
            .inspect_err(|_| channel.rounds.close())
    }
}

impl<T: Element> fmt::Debug for DeviceChannel<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "DeviceChannel(blocks of {} {})",
            self.block,
            T::TYPE
        )
    }
}

impl<T: Element> fmt::Debug for DeviceInFlight<'_, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "DeviceInFlight({:?})", self.channel)
    }
}
