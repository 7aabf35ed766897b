//! Collectives: shared memory within a node, and recursive doubling between the nodes' leaders.
//!
//! A call of the program's is a [`Collective`], which has one or more [`Phase`]s: a barrier, a
//! gather, a reduction. A phase is a series of steps. In a step each member of a node fills a
//! buffer in its workspace and posts it ([`node`]); the node's first member, its leader, exchanges
//! messages with the other leaders ([`doubling`]); then the members read the outcome.
//!
//! Every post and message says which [`Call`] it belongs to, and the first step of every phase
//! involves the same peers in the same order, so ranks in different calls always find each other.
//! All members then get an error: see [`failure`].

mod all_to_all;
mod api;
mod barrier;
mod call;
mod doubling;
mod failure;
mod gather;
mod node;
mod node_map;
mod phases;
mod reduce;
mod single_copy;
pub(crate) mod untyped;

use std::cell::{Cell, OnceCell};

use super::TeamState;
use crate::{Context, Result, Window};
use all_to_all::INBOX_BYTES;
pub(crate) use call::Call;
use doubling::Doubling;
pub(super) use failure::Misuse;
use node::{NodePosts, NodeStep};
use node_map::NodeMap;
pub(crate) use phases::Collective;

/// The most payload that one step moves. Longer vectors go in pieces, which stay in cache.
const BUFFER_BYTES: usize = 256 << 10;

/// The same for prefix sums between nodes, which fill the mailboxes of all partners.
const SCAN_BUFFER_BYTES: usize = 32 << 10;

const CACHE_LINE: usize = 64;
const PAGE: usize = 4096;

/// One member's partners in a team's collectives, and its counts of what it has exchanged.
pub(super) struct Schedule {
    by_node: Hierarchy,
    /// Runs of consecutive members on one node, where these differ from the nodes. Prefix sums
    /// need groups that follow the team's order.
    by_run: Option<Hierarchy>,
    /// The direct messages of all-to-alls that this member has received.
    inbox_arrivals: Cell<u64>,
    /// The number of the latest phase.
    sequence: u32,
    /// A member that was found to be in another call, and that call.
    dissenter: Cell<Option<(usize, Call)>>,
    /// Whether a member or the kernel has refused a [`single_copy`] broadcast.
    single_copy_refused: Cell<bool>,
    /// This process, from the first such broadcast on.
    process: OnceCell<single_copy::ProcessId>,
}

impl Schedule {
    /// The size of the workspace of each member of the team of `context`. It grows with the
    /// logarithm of the team's size, and short collectives touch only a few of its pages.
    pub(super) fn workspace_bytes(context: &Context) -> usize {
        let nodes = NodeMap::by_node(context).groups();
        let by_run = match nodes {
            1 => 0,
            _ => Hierarchy::bytes(context.size(), SCAN_BUFFER_BYTES),
        };
        INBOX_BYTES + Hierarchy::bytes(nodes, BUFFER_BYTES) + by_run
    }

    /// Does not communicate.
    pub(super) fn new(context: &Context) -> Self {
        let map = NodeMap::by_node(context);
        let by_run = (!map.is_consecutive()).then(|| {
            let offset = INBOX_BYTES + Hierarchy::bytes(map.groups(), BUFFER_BYTES);
            Hierarchy::new(context, NodeMap::by_run(context), offset, SCAN_BUFFER_BYTES)
        });
        Self {
            by_node: Hierarchy::new(context, map, INBOX_BYTES, BUFFER_BYTES),
            by_run,
            inbox_arrivals: Cell::new(0),
            sequence: 0,
            dissenter: Cell::new(None),
            single_copy_refused: Cell::new(false),
            process: OnceCell::new(),
        }
    }
}

/// The two levels of a team: within this rank's node, and between nodes.
struct Hierarchy {
    map: NodeMap,
    node: NodePosts,
    doubling: Doubling,
}

impl Hierarchy {
    fn bytes(groups: usize, buffer_bytes: usize) -> usize {
        (NodePosts::bytes(buffer_bytes) + Doubling::bytes(groups, buffer_bytes))
            .next_multiple_of(PAGE)
    }

    /// It takes the workspace from `offset` on.
    fn new(context: &Context, map: NodeMap, offset: usize, buffer_bytes: usize) -> Self {
        Self {
            node: NodePosts::new(context.rank(), map.neighbours(), offset, buffer_bytes),
            doubling: Doubling::new(&map, offset + NodePosts::bytes(buffer_bytes), buffer_bytes),
            map,
        }
    }
}

/// One member's part in one exchange of the whole team. The algorithms are its methods.
#[derive(Clone, Copy)]
struct Phase<'a> {
    call: Call,
    context: &'a Context,
    /// It starts zeroed, and is equally long on all members.
    workspace: &'a Window<u8>,
    state: &'a TeamState,
    schedule: &'a Schedule,
    levels: &'a Hierarchy,
}

impl Phase<'_> {
    fn is_on_one_node(&self) -> bool {
        self.levels.map.groups() == 1
    }

    fn world_rank(&self, member: usize) -> usize {
        self.context.group.members[member].world_rank as usize
    }

    /// Returns once every member has entered the phase, and publishes the stores made before it.
    fn sync(&self) -> Result<()> {
        self.join(self.begin(0), || {
            self.combine_between_nodes([].as_mut_slice().into(), false, None)
        })
    }

    /// Ends a step of the whole team. Where there are several nodes, each leader runs
    /// `between_nodes` once its members have posted, and before they go on.
    fn join(&self, step: NodeStep, between_nodes: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.is_on_one_node() {
            self.meet(step)
        } else {
            self.meet_through_leader(step, between_nodes)
        }
    }

    /// Whether `member` is in the same call. If not, the phase is failing.
    #[inline(always)]
    fn agrees(&self, member: usize, theirs: Call) -> bool {
        let is_same = bytemuck::bytes_of(&theirs) == bytemuck::bytes_of(&self.call);
        if !is_same {
            self.schedule.dissenter.set(Some((member, theirs)));
        }
        is_same
    }

    /// Whether a wait must end, although what it waits for has not come.
    #[inline(always)]
    fn is_failing(&self) -> bool {
        let Schedule {
            dissenter,
            sequence,
            ..
        } = self.schedule;
        dissenter.get().is_some() || self.state.reported(*sequence).is_some()
    }

    /// Call after every wait.
    #[inline(always)]
    fn check_failure(&self) -> Result<()> {
        match self.is_failing() {
            true => self.fail(),
            false => Ok(()),
        }
    }

    #[cold]
    fn fail(&self) -> Result<()> {
        let sequence = self.schedule.sequence;
        let Some((member, theirs)) = self.schedule.dissenter.get() else {
            let reported = self.state.reported(sequence);
            return reported.map_or(Ok(()), |misuse| Err(self.state.relay(misuse, self.call)));
        };
        let report = format!(
            "rank {} called {}, but rank {} called {theirs}",
            self.world_rank(self.context.rank()),
            self.call,
            self.world_rank(member),
        );
        Err(self.state.report(Misuse::DifferentCalls, sequence, report))
    }

    /// Waits until `ready`, or fails if the phase cannot complete.
    #[inline]
    fn wait_until(&self, what: &dyn Fn() -> String, mut ready: impl FnMut() -> bool) -> Result<()> {
        (self.context).wait_internal(what, || ready() || self.is_failing())?;
        self.check_failure()
    }
}

/// Cuts `0..bytes` into pieces of at most `piece`. An empty vector is one empty piece, so that its
/// call is still compared with the others'.
fn pieces(bytes: usize, piece: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    let mut next = Some(0);
    std::iter::from_fn(move || {
        let start = next?;
        let end = bytes.min(start + piece);
        next = (end < bytes).then_some(end);
        Some(start..end)
    })
}
