//! Collectives: shared memory within a node, and a hypercube of node leaders between nodes.
//!
//! Every collective is a series of steps. In a step each member of a node fills a buffer in its
//! workspace and posts it ([`node`]); the node's first member, its leader, exchanges messages with
//! the other leaders ([`cube`]); then the members read the outcome. Every post and message says
//! which [`Call`] it belongs to, and the first step of every collective involves the same peers in
//! the same order, so ranks in different calls always find each other out.

mod all_to_all;
mod api;
mod call;
mod cube;
mod node;
mod placement;
mod reduce;
mod rendezvous;
mod spread;
pub(crate) mod untyped;

use std::cell::Cell;
use std::sync::Arc;

use super::fabric::Fabric;
use crate::Result;
use crate::observe::{ObservedCollective, Observer};
use all_to_all::Inbox;
use call::Call;
use cube::Cube;
use node::{Node, Step};
use placement::Placement;

/// The most payload that one step moves. Longer vectors go in pieces, which stay in cache.
const BUFFER_BYTES: usize = 256 << 10;

/// The same for prefix sums between nodes, which fill the mailboxes of all links.
const SCAN_BUFFER_BYTES: usize = 32 << 10;

const CACHE_LINE: usize = 64;
const PAGE: usize = 4096;

/// One member's state for a team's collectives.
pub(crate) struct Engine {
    fabric: Fabric,
    by_node: Tiers,
    /// Runs of consecutive members on one node, where these differ from the nodes. Prefix sums
    /// need groups that follow the team's order.
    by_run: Option<Tiers>,
    inbox: Inbox,
    /// The observer's record of the collective under way.
    meeting: Cell<Option<ObservedCollective>>,
}

impl Engine {
    /// The size of each member's workspace. It grows with the logarithm of the team's size, and
    /// short collectives touch only a few of its pages.
    pub(crate) fn workspace_bytes(size: usize, nodes: usize) -> usize {
        let by_run = match nodes {
            1 => 0,
            _ => Tiers::bytes(size, SCAN_BUFFER_BYTES),
        };
        Inbox::BYTES + Tiers::bytes(nodes, BUFFER_BYTES) + by_run
    }

    /// Does not communicate.
    pub(crate) fn new(fabric: Fabric) -> Self {
        let placement = Placement::by_node(&fabric);
        let nodes = placement.groups();
        let by_run = (!placement.is_consecutive()).then(|| {
            let offset = Inbox::BYTES + Tiers::bytes(nodes, BUFFER_BYTES);
            Tiers::new(
                &fabric,
                Placement::by_run(&fabric),
                offset,
                SCAN_BUFFER_BYTES,
            )
        });
        Self {
            by_node: Tiers::new(&fabric, placement, Inbox::BYTES, BUFFER_BYTES),
            by_run,
            inbox: Inbox::new(&fabric),
            meeting: Cell::default(),
            fabric,
        }
    }

    /// Returns once every member has entered `call`, and publishes the stores made before it.
    pub(crate) fn sync(&mut self, call: &'static str) -> Result<()> {
        self.enter(Call::named(call)).sync()
    }

    /// Gathers every member's `mine`, all of one length, into `all` in team order.
    pub(crate) fn all_gather(
        &mut self,
        call: &'static str,
        mine: &[u8],
        all: &mut [u8],
    ) -> Result<()> {
        assert_eq!(all.len(), mine.len() * self.fabric.size());
        self.enter(Call::named(call).with_count(mine.len()))
            .gather(mine, all, &|member| member * mine.len())
    }

    /// Call after each collective.
    #[inline]
    pub(crate) fn leave(&self) -> Result<()> {
        self.fabric
            .observer()
            .map_or(Ok(()), |observer| self.depart(observer))
    }

    #[cold]
    fn depart(&self, observer: &Observer) -> Result<()> {
        let meeting = self.meeting.take().expect("a collective was entered");
        observer.depart(meeting, |mine| {
            let mut all = vec![0; self.fabric.size()];
            let check = self.unannounced(Call::named("race check"));
            check.gather(&[mine.into()], &mut all, &|member| member)?;
            Ok(all.contains(&1))
        })
    }

    fn enter(&self, call: Call) -> Collective<'_> {
        if let Some(observer) = self.fabric.observer() {
            self.meeting
                .set(Some(self.fabric.announce(observer, Arc::new(call))));
        }
        self.unannounced(call)
    }

    fn unannounced(&self, call: Call) -> Collective<'_> {
        Collective {
            call,
            engine: self,
            fabric: &self.fabric,
            tiers: &self.by_node,
        }
    }
}

/// The two levels of a team.
struct Tiers {
    placement: Placement,
    node: Node,
    cube: Cube,
}

impl Tiers {
    fn bytes(groups: usize, buffer_bytes: usize) -> usize {
        (Node::bytes(buffer_bytes) + Cube::bytes(groups, buffer_bytes)).next_multiple_of(PAGE)
    }

    fn new(fabric: &Fabric, placement: Placement, offset: usize, buffer_bytes: usize) -> Self {
        let cube_offset = offset + Node::bytes(buffer_bytes);
        Self {
            node: Node::new(fabric, placement.neighbours(), offset, buffer_bytes),
            cube: Cube::new(fabric, &placement, cube_offset, buffer_bytes),
            placement,
        }
    }
}

/// One member's part in one call. The algorithms are its methods.
#[derive(Clone, Copy)]
struct Collective<'a> {
    call: Call,
    engine: &'a Engine,
    fabric: &'a Fabric,
    tiers: &'a Tiers,
}

impl Collective<'_> {
    fn is_on_one_node(&self) -> bool {
        self.tiers.placement.groups() == 1
    }

    fn sync(&self) -> Result<()> {
        self.join(self.begin(0), || {
            self.combine_between_nodes(&mut [], false, None)
        })
    }

    /// Ends a step of the whole team. Where there are several nodes, each leader runs
    /// `between_nodes` once its members have posted, and before they go on.
    fn join(&self, step: Step, between_nodes: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.is_on_one_node() {
            self.meet(step)
        } else {
            self.meet_through_leader(step, between_nodes)
        }
    }

    /// Ends the job unless `member` is in the same call.
    fn check(&self, member: usize, theirs: &Call) {
        if *theirs != self.call {
            self.mismatch(member, theirs);
        }
    }

    #[cold]
    fn mismatch(&self, member: usize, theirs: &Call) -> ! {
        self.fabric.abort(&format!(
            "collective mismatch: rank {} called {}, but rank {} called {theirs}",
            self.fabric.world_rank(self.fabric.rank()),
            self.call,
            self.fabric.world_rank(member),
        ))
    }
}

/// A place in the workspace of a member on this node.
#[derive(Clone, Copy)]
struct Near(*mut u8);

// SAFETY: a workspace is shared memory that lives as long as the fabric, whichever thread uses it.
unsafe impl Send for Near {}

impl Near {
    fn new(fabric: &Fabric, member: usize, offset: usize) -> Self {
        let workspace = fabric.near(member).expect("the member is on this node");
        Self(workspace.wrapping_add(offset))
    }

    fn at(self, offset: usize) -> *mut u8 {
        self.0.wrapping_add(offset)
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
