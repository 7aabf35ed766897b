//! Collective allocation.

use std::collections::BTreeMap;

use bytemuck::{Pod, Zeroable};
use farspan_accumulate::ElementType;

use super::{Call, Collective, Team};
use crate::access::Allocation;
use crate::boot::say;
use crate::memory::{Contents, Segment, Shortage, lock};
use crate::{Context, Error, Mutexes, Rdma, Result, Window};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Demand {
    len: usize,
    /// What the node can still commit, as this member sees it.
    available: usize,
}

/// A member's part of a new allocation, or why it has none.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct NewPart {
    segment: Segment,
    /// 0, or a `Shortage`.
    shortage: u32,
    /// 0, or the `errno` for which it is not registered for RDMA.
    unregistered: i32,
}

impl NewPart {
    /// Allocates this rank's part for the team of `context`.
    pub(super) fn allocate(context: &Context, bytes: usize, contents: Contents) -> Self {
        let runtime = context.runtime();
        let allocated = lock(&runtime.heap).allocate(bytes, contents, Allocation::holders(context));
        match allocated {
            Ok(mut segment) => {
                // Registering would commit the pages.
                let exposed =
                    (contents != Contents::LazyZero).then(|| runtime.expose(&mut segment));
                let refusal = exposed.and_then(Result::err);
                Self {
                    segment,
                    shortage: 0,
                    unregistered: refusal
                        .map_or(0, |cause| cause.raw_os_error().unwrap_or(libc::EIO)),
                }
            }
            Err(shortage) => Self {
                segment: Segment::new(0, bytes, Zeroable::zeroed()),
                shortage: shortage as u32,
                unregistered: 0,
            },
        }
    }

    /// Allocates this rank's workspace for the new team of `context`.
    pub(super) fn workspace(context: &Context) -> Self {
        let bytes = super::Schedule::workspace_bytes(context);
        Self::allocate(context, bytes, Contents::LazyZero)
    }

    /// Fails, freeing the caller's own part, if any of `all` failed.
    pub(super) fn check(&self, all: &[Self], parent: &Context) -> Result<()> {
        let Some(rank) = all.iter().position(|outcome| outcome.shortage != 0) else {
            return self.check_registered(all, parent);
        };
        if self.shortage == 0 && self.segment.key != Zeroable::zeroed() {
            parent.runtime().free(self.segment.key.slot)?;
        }
        let cause = match all[rank].shortage as usize {
            code if code == Shortage::Slots as usize => {
                "its node has too many live allocations".to_owned()
            }
            code if code == Shortage::Pages as usize => {
                "its machine's free memory and cgroup limit do not allow it".to_owned()
            }
            _ => format!(
                "its node's shared address space ({} bytes on this node) is full; see `ulimit -v` and `ulimit -f`",
                lock(&parent.runtime().heap).arena_bytes()
            ),
        };
        let (rank, bytes) = (parent.world_rank(rank)?, all[rank].segment.bytes);
        Err(Error::OutOfMemory(format!(
            "rank {rank} cannot allocate {bytes} bytes: {cause}"
        )))
    }

    /// A part that is not registered is reached through its node's server, unless RDMA is required.
    fn check_registered(&self, all: &[Self], parent: &Context) -> Result<()> {
        static WARNING: std::sync::Once = std::sync::Once::new();
        let Some(rank) = all.iter().position(|outcome| outcome.unregistered != 0) else {
            return Ok(());
        };
        let cause = format!(
            "{} bytes of rank {} cannot be registered for RDMA: {}; raise the locked-memory limit \
             of the ranks: `ulimit -l unlimited`",
            all[rank].segment.bytes,
            parent.world_rank(rank)?,
            std::io::Error::from_raw_os_error(all[rank].unregistered),
        );
        if parent.runtime().options.rdma == Rdma::Require {
            parent.runtime().free(self.segment.key.slot)?;
            return Err(Error::OutOfMemory(format!(
                "FARSPAN_RDMA=require, but {cause}"
            )));
        }
        if parent.rank() == 0 {
            WARNING.call_once(|| {
                say(&format!(
                    "farspan: warning: some windows go without RDMA, because {cause}"
                ))
            });
        }
        Ok(())
    }

    pub(super) fn join(context: &Context, outcomes: impl IntoIterator<Item = Self>) -> Allocation {
        Allocation::new(
            context,
            outcomes
                .into_iter()
                .map(|outcome| outcome.segment)
                .collect(),
        )
    }
}

impl Team {
    /// Collective. A window of `len` zeroed elements on this rank. Lengths may differ or be zero.
    ///
    /// If a node cannot hold its members' requests, every member gets [`Error::OutOfMemory`].
    pub fn allocate<T: Pod>(&self, len: usize) -> Result<Window<T>> {
        self.begin(Call::named("allocate").with_type::<T>())?
            .allocate(len)
    }

    /// Collective. Mutexes, of which this rank owns `count`. Counts may differ or be zero.
    pub fn mutexes(&self, count: usize) -> Result<Mutexes> {
        self.allocate_untyped(
            "mutexes",
            Mutexes::bytes(count),
            ElementType::U8,
            Contents::LazyZero,
        )
        .map(Mutexes::new)
    }

    pub(crate) fn allocate_untyped(
        &self,
        name: &'static str,
        len: usize,
        element: ElementType,
        contents: Contents,
    ) -> Result<Allocation> {
        self.begin(Call::named(name).with_element(element))?
            .allocate_untyped(len, element.bytes(), contents)
    }
}

impl Collective<'_> {
    /// [`Team::allocate`], as a part of this call.
    pub fn allocate<T: Pod>(&mut self, len: usize) -> Result<Window<T>> {
        self.allocate_untyped(len, size_of::<T>(), Contents::Zero)
            .map(Window::new)
    }

    fn allocate_untyped(
        &mut self,
        len: usize,
        unit: usize,
        contents: Contents,
    ) -> Result<Allocation> {
        let (team, runtime) = (self.team, self.team.runtime());
        let bytes = len.saturating_mul(unit);
        // Everyone measures before anyone commits, so all come to the same verdict.
        let demand = |wanted| {
            let available = lock(&runtime.heap).available(wanted);
            Demand { len, available }
        };
        let demands = self.all_gather(demand(bytes))?;
        // All members are here, so all windows that they dropped before have been released.
        runtime.reclaim()?;
        if check_room(team, &demands, unit).is_err() {
            lock(&runtime.heap).trim_cache(0);
            self.sync()?;
            check_room(team, &self.all_gather(demand(usize::MAX))?, unit)?;
        }
        let mine = NewPart::allocate(team, bytes, contents);
        if let Some(observer) = runtime.observer.as_ref().filter(|_| mine.shortage == 0) {
            let name = (contents == Contents::LazyZero).then_some("the library's memory");
            observer.allocated(
                &mine.segment,
                name,
                runtime.arena.base().addr() + mine.segment.offset,
            );
        }
        let all = self.all_gather(mine)?;
        mine.check(&all, team)?;
        Ok(NewPart::join(team, all))
    }
}

/// Fails if the members of a node ask for more elements of `unit` bytes than it has room for.
fn check_room(team: &Team, demands: &[Demand], unit: usize) -> Result<()> {
    let bytes = |demand: &Demand| demand.len as u128 * unit as u128;
    let members = || team.group.members.iter().zip(demands);
    let mut nodes = BTreeMap::new();
    for (member, demand) in members() {
        let (wanted, available) = nodes.entry(member.node).or_insert((0_u128, usize::MAX));
        *wanted = wanted.saturating_add(bytes(demand));
        *available = demand.available.min(*available);
    }
    let Some((node, (wanted, available))) = nodes
        .into_iter()
        .find(|(_, (wanted, available))| *wanted > *available as u128)
    else {
        return Ok(());
    };
    let (member, largest) = members()
        .filter(|(member, _)| member.node == node)
        .max_by_key(|(_, demand)| demand.len)
        .expect("a node has members");
    Err(Error::OutOfMemory(format!(
        "{} was asked for {wanted} bytes, {} of them by rank {}, but its free memory, cgroup limit and `ulimit -v` allow {available}",
        team.runtime().topology.name_node(node as usize),
        bytes(largest),
        member.world_rank,
    )))
}
