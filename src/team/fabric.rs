//! What the collectives need from the floors below: a workspace on every member, and ways to
//! write to it and to wait.

use crate::access::Allocation;
use crate::memory::{Shift, Wakeup};
use crate::observe::{CallName, ObservedCollective, Observer, TeamName};
use crate::route::{SignalOp, Transfer};
use crate::{Result, Signal};

/// Members are numbered in team order. Workspaces start zeroed and are equally long.
pub(crate) struct Fabric(pub(super) Allocation);

impl Fabric {
    #[inline]
    pub(crate) fn rank(&self) -> usize {
        self.0.context.rank()
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.0.ranks()
    }

    pub(crate) fn world_rank(&self, member: usize) -> usize {
        self.0.context.group.members[member].world_rank as usize
    }

    pub(crate) fn node_of(&self, member: usize) -> usize {
        self.0.context.group.members[member].node as usize
    }

    /// The workspace of `member`, if it is on this node.
    #[inline]
    pub(crate) fn near(&self, member: usize) -> Option<*mut u8> {
        self.0.target(member).ok()?.mapped()
    }

    /// A signalled put into the workspace of `member`. Those to one member arrive in order.
    /// The shift is for a wait that follows at once.
    pub(crate) fn send(
        &self,
        member: usize,
        offset: usize,
        bytes: &[u8],
        signal_offset: usize,
        signal: Signal,
    ) -> Result<Option<Shift<'_>>> {
        let target = self.0.target(member)?;
        let signal = SignalOp {
            word: target.at(signal_offset),
            op: signal.into(),
        };
        let transfer = Transfer::put(target.at(offset), bytes, Some(signal))?;
        self.0.context.router.announce(transfer)
    }

    /// Call after a direct store that `member`, on this node, may be waiting for.
    #[inline]
    pub(crate) fn wake(&self, member: usize) {
        if let Some(block) = self.0.context.group.members[member].block() {
            block.doorbell.ring();
        }
    }

    #[inline]
    pub(crate) fn wait(
        &self,
        what: &dyn Fn() -> String,
        ready: impl FnMut() -> bool,
    ) -> Result<()> {
        self.wait_on_shift(None, what, ready)
    }

    #[inline]
    pub(crate) fn wait_on_shift(
        &self,
        shift: Option<Shift>,
        what: &dyn Fn() -> String,
        ready: impl FnMut() -> bool,
    ) -> Result<()> {
        let waiter = &self.0.context.runtime().waiter;
        waiter.until(shift, Wakeup::Announced, what, ready)
    }

    #[inline]
    pub(crate) fn observer(&self) -> Option<&Observer> {
        self.0.context.runtime().observer.as_deref()
    }

    /// Tells `observer` that this member is entering `call`.
    #[cold]
    pub(crate) fn announce(&self, observer: &Observer, call: CallName) -> ObservedCollective {
        let team = TeamName {
            leader: self.world_rank(0) as u64,
            key: self.0.identity(),
        };
        let members = || {
            (0..self.size())
                .map(|member| self.world_rank(member) as u32)
                .collect()
        };
        observer.arrive(
            (team, call),
            bytemuck::cast(self.0.own().segment.key),
            self.size(),
            &members,
        )
    }

    /// Whether ranks outnumber cores on this machine.
    #[inline]
    pub(crate) fn crowded(&self) -> bool {
        self.0.context.runtime().topology.crowded
    }

    pub(crate) fn abort(&self, message: &str) -> ! {
        self.0.context.abort(message)
    }
}
