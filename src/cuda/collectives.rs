//! Collectives on device windows. The data moves by one-sided transfers, between meetings of the team.

use std::collections::BTreeMap;
use std::ops::Range;

use bytemuck::Pod;
use farspan_accumulate::{Element, Op};

use super::{DeviceSlice, DeviceWindow, Gpu, WORKSPACE_BYTES};
use crate::access::StreamBarrier;
use crate::memory::device::Fold;
use crate::team::{Call, Collective};
use crate::{Error, Result};

/// # Collectives
///
/// Every member makes the same call, with the same windows of this team and the same ranges, or all
/// get an [`Error::Mismatch`]. A call first completes the members' earlier operations, apart from
/// those on streams. When it returns, its results are in place on every member, and all its
/// elements are reusable. If any member's GPU fails in it, every member gets that error.
impl Gpu {
    /// Waits for all of this process's work on the GPU, and then for all members: every rank then
    /// sees what any member's kernels, streams and contexts wrote before.
    pub fn barrier(&self) -> Result<()> {
        let mut collective = self.team.begin(Call::named("Gpu::barrier"))?;
        collective.agree(
            self.synchronize()
                .and_then(|()| self.team.runtime().quiesce()),
        )
    }

    /// Copies the elements `range` of member `root` to the same place on all others.
    pub fn broadcast<T: Pod>(
        &self,
        root: usize,
        window: &DeviceWindow<T>,
        range: Range<usize>,
    ) -> Result<()> {
        let (team, rank) = (&self.team, self.team.rank());
        let call = self.call("Gpu::broadcast", [(window, &range)])?;
        // The data enters each node once, at its first member, or at the root.
        let mut leaders = BTreeMap::from([(team.node_of(root)?, root)]);
        for member in 0..team.size() {
            leaders.entry(team.node_of(member)?).or_insert(member);
        }
        let leader = leaders[&team.node_of(rank)?];
        let mut leaders: Vec<_> = leaders.into_values().collect();
        leaders.sort_by_key(|&member| member != root);
        let place = leaders.iter().position(|&member| member == rank);
        let fetch = |source: Option<usize>| {
            let get = |source| {
                team.get(
                    window.at(source, range.clone())?,
                    window.local().slice(range.clone())?,
                )
            };
            source.map_or(Ok(()), get)
        };
        let mut collective = self.enter(call.with_root(root))?;
        for have in (0..)
            .map(|round| 1 << round)
            .take_while(|&have| have < leaders.len())
        {
            let place = place.filter(|place| (have..2 * have).contains(place));
            collective.agree(fetch(place.map(|place| leaders[place - have])))?;
        }
        collective.agree(fetch((leader != rank).then_some(leader)))
    }

    /// Fills `all` of `dst` with every member's `mine` of `src`, in team order. The two may not overlap.
    pub fn fcollect<T: Pod>(
        &self,
        src: &DeviceWindow<T>,
        mine: Range<usize>,
        dst: &DeviceWindow<T>,
        all: Range<usize>,
    ) -> Result<()> {
        let call = self.call("Gpu::fcollect", [(src, &mine), (dst, &all)])?;
        if mine.len().checked_mul(self.team.size()) != Some(all.len()) {
            return Err(Error::invalid(format!(
                "Gpu::fcollect: {} members give {} elements each, but the result holds {}",
                self.team.size(),
                mine.len(),
                all.len()
            )));
        }
        self.gather_blocks(call, (src, mine), dst.local().slice(all)?)
    }

    /// Both ranges hold one block for each member, and may not overlap. Block `n` of `outgoing` goes
    /// to member `n`, and block `n` of `incoming` comes from it.
    pub fn all_to_all<T: Pod>(
        &self,
        src: &DeviceWindow<T>,
        outgoing: Range<usize>,
        dst: &DeviceWindow<T>,
        incoming: Range<usize>,
    ) -> Result<()> {
        let call = self.call("Gpu::all_to_all", [(src, &outgoing), (dst, &incoming)])?;
        let block = outgoing.len() / self.team.size();
        if outgoing.len() != incoming.len() || block * self.team.size() != outgoing.len() {
            return Err(Error::invalid(format!(
                "Gpu::all_to_all: {} and {} elements do not make equal blocks for {} members",
                outgoing.len(),
                incoming.len(),
                self.team.size()
            )));
        }
        let start = outgoing.start + self.team.rank() * block;
        self.gather_blocks(
            call,
            (src, start..start + block),
            dst.local().slice(incoming)?,
        )
    }

    /// Replaces the elements `range` of every member by their combination over all members, in team
    /// order. So all get the same bits, wherever they run.
    pub fn all_reduce<T: Element>(
        &self,
        op: Op,
        window: &DeviceWindow<T>,
        range: Range<usize>,
    ) -> Result<()> {
        let call = self
            .call("Gpu::all_reduce", [(window, &range)])?
            .with_op(op);
        if !op.applies_to(T::TYPE) {
            return Err(Error::invalid(format!(
                "Gpu::all_reduce: {} has no {op}",
                T::TYPE
            )));
        }
        let mut collective = self.enter(call)?;
        // Each member reduces a share, and hands the result to all.
        let share = range.len().div_ceil(self.team.size());
        let start = range.end.min(range.start + self.team.rank() * share);
        collective.agree(self.reduce_share(op, window, start..range.end.min(start + share)))
    }
}

impl Gpu {
    /// The identity of a call on `operands`. It fails on every member alike, unless all have these
    /// elements and they do not overlap.
    fn call<T: Pod, const N: usize>(
        &self,
        name: &str,
        operands: [(&DeviceWindow<T>, &Range<usize>); N],
    ) -> Result<Call> {
        for (window, range) in operands {
            self.team.call_on(name, window.allocation())?;
            self.check_own(window.local())?;
            (0..self.team.size()).try_for_each(|rank| window.at(rank, range.clone()).map(drop))?;
        }
        let (windows, ranges) = (
            operands.map(|it| it.0.allocation()),
            operands.map(|it| it.1),
        );
        if let ([src, dst], [from, to]) = (&windows[..], &ranges[..])
            && src.identity() == dst.identity()
            && from.start.max(to.start) < from.end.min(to.end)
        {
            return Err(Error::invalid(format!(
                "{name}: the source {from:?} overlaps the destination {to:?}"
            )));
        }
        Ok(Call::on(name, windows[0], &windows[1..])
            .with_type::<T>()
            .with_arguments(ranges))
    }

    fn enter(&self, call: Call) -> Result<Collective<'_>> {
        let mut collective = self.team.begin(call)?;
        collective.quiesce().map(|()| collective)
    }

    /// The members, from this one on, so that not all turn to the same at once.
    fn in_turn(&self) -> impl Iterator<Item = usize> {
        (self.team.rank()..self.team.size()).chain(0..self.team.rank())
    }

    /// Fills `all` with `block` of every member.
    fn gather_blocks<T: Pod>(
        &self,
        call: Call,
        (src, block): (&DeviceWindow<T>, Range<usize>),
        all: DeviceSlice<T>,
    ) -> Result<()> {
        let mut collective = self.enter(call)?;
        collective.agree(self.team.scope(|scope| {
            self.in_turn().try_for_each(|member| {
                let into = all.slice(member * block.len()..(member + 1) * block.len())?;
                scope.get(src.at(member, block.clone())?, into).map(drop)
            })
        }))
    }

    fn reduce_share<T: Element>(
        &self,
        op: Op,
        window: &DeviceWindow<T>,
        share: Range<usize>,
    ) -> Result<()> {
        const FIRST_BYTE: usize = (8 * StreamBarrier::WORDS).next_power_of_two();
        let (team, workspace) = (&self.team, self.workspace.cast::<T>());
        let piece_len = (WORKSPACE_BYTES - FIRST_BYTE) / 2 / size_of::<T>();
        for start in share.clone().step_by(piece_len) {
            let piece = start..share.end.min(start + piece_len);
            let room = |first| workspace.local().slice(first..first + piece.len());
            let first = FIRST_BYTE / size_of::<T>();
            let (result, fetched) = (room(first)?, room(first + piece_len)?);
            team.get(window.at(0, piece.clone())?, result)?;
            for member in 1..team.size() {
                // It is held until the fold is over, since another thread may be ending the job.
                let part = window
                    .allocation()
                    .target(member)?
                    .at(start * size_of::<T>());
                let mapped = part.on_device(team.runtime())?;
                let src = match &mapped {
                    Some((_, address)) => *address,
                    None => team
                        .get(window.at(member, piece.clone())?, fetched)
                        .map(|()| fetched.device_ptr())?,
                };
                let (queue, dst) = (self.device.queue()?, result.device_ptr());
                let fold = Fold {
                    src,
                    dst,
                    entries: piece.len(),
                    block: 1,
                    element: T::TYPE,
                    op: Some(op),
                    lists: [0; 3],
                };
                // SAFETY: both sides hold the piece, in windows that are mapped for this GPU.
                unsafe { queue.fold(&fold)? };
                team.runtime().complete(queue)?;
            }
            team.scope(|scope| {
                self.in_turn().try_for_each(|member| {
                    scope
                        .put(window.at(member, piece.clone())?, result)
                        .map(drop)
                })
            })?;
        }
        team.fence_all()
    }
}
