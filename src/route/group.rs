//! An ordered set of the job's ranks, and the tree of their nodes.

use std::collections::HashSet;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::Runtime;
use crate::boot::Topology;
use crate::memory::{Arena, Contents, Segment, lock};
use crate::{Error, Result};

/// What an operation needs to know about its target rank.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Member {
    pub(crate) world_rank: u32,
    pub(crate) node: u32,
    /// Its place among the ranks of its node, and so its column in that node's table.
    column: u16,
    is_local: bool,
}

impl Member {
    fn of(topology: &Topology, rank: usize) -> Self {
        Self {
            world_rank: rank as u32,
            node: topology.node_of[rank],
            column: topology.local_index(rank) as u16,
            is_local: topology.node_of[rank] as usize == topology.node(),
        }
    }

    #[inline(always)]
    pub(crate) fn column(&self) -> u16 {
        self.column
    }

    /// Whether it is on this node.
    #[inline(always)]
    pub(crate) fn is_local(&self) -> bool {
        self.is_local
    }
}

pub(crate) enum Members {
    Private(Box<[Member]>),
    Shared(
        NonNull<[Member]>,
        #[allow(dead_code, reason = "it keeps the list mapped")] Arc<Arena>,
    ),
}

// SAFETY: a shared list is only read.
unsafe impl Send for Members {}
// SAFETY: as above.
unsafe impl Sync for Members {}

impl std::ops::Deref for Members {
    type Target = [Member];

    #[inline(always)]
    fn deref(&self) -> &[Member] {
        match self {
            Self::Private(list) => list,
            // SAFETY: the node's first rank has filled it, and never changes or frees it.
            Self::Shared(list, _) => unsafe { list.as_ref() },
        }
    }
}

pub(crate) struct Group {
    pub(crate) members: Members,
    /// This process's place among them.
    pub(crate) rank: usize,
    /// The columns of the members on this node, in the group's order. The first is their leader.
    pub(crate) columns: Box<[u16]>,
    /// The members around this one whose columns are consecutive too. Usually that is all the node's.
    pub(crate) run: Range<usize>,
    pub(crate) tree: NodeTree,
}

/// This node's place in a binary tree of a group's nodes. Each is known by its leader.
pub(crate) struct NodeTree {
    /// This node's leader, its parent, and so on up to the root.
    pub(crate) path: Box<[Member]>,
    /// The world ranks of its parent and its two children.
    pub(crate) adjacent: [Option<u32>; 3],
}

impl NodeTree {
    fn new(members: &[Member]) -> Self {
        let mut seen = HashSet::new();
        let leaders: Vec<_> = members.iter().filter(|it| seen.insert(it.node)).collect();
        let own = leaders.iter().position(|leader| leader.is_local);
        let own = own.expect("a rank is in its own group");
        let parent = |&node: &usize| Some(node.checked_sub(1)? / 2);
        let path = std::iter::successors(Some(own), parent);
        let adjacent = [parent(&own), Some(2 * own + 1), Some(2 * own + 2)];
        Self {
            path: path.map(|node| *leaders[node]).collect(),
            adjacent: adjacent.map(|node| Some(leaders.get(node?)?.world_rank)),
        }
    }
}

impl Group {
    /// `world_ranks` are distinct, and include this rank.
    pub(crate) fn new(topology: &Topology, world_ranks: impl IntoIterator<Item = usize>) -> Self {
        let members = world_ranks.into_iter().map(|it| Member::of(topology, it));
        let members: Box<[Member]> = members.collect();
        Self::of(topology, Members::Private(members))
    }

    /// Collective over the job. All its ranks, whose list a node holds once.
    pub(crate) fn world(runtime: &Runtime) -> Result<Self> {
        let Runtime {
            boot,
            topology,
            arena,
            ..
        } = runtime;
        let first = topology.neighbours()[0] as usize;
        let len = boot.size() * usize::from(first == topology.rank);
        let list = |segment: &Segment, len| {
            arena.map_segment(segment);
            let start = arena.base().wrapping_add(segment.offset).cast::<Member>();
            NonNull::new(std::ptr::slice_from_raw_parts_mut(start, len)).expect("an address")
        };
        // All ranks allocate, which keeps their rows of the table in step.
        let own = lock(&runtime.heap).allocate(len * size_of::<Member>(), Contents::LazyZero, 1);
        let no_room = |_| {
            Error::Start("`ulimit -v` or `ulimit -f` leaves no room for the list of ranks".into())
        };
        let own = boot.agree(own.map_err(no_room))?;
        // SAFETY: the allocation is zeroed, which is a valid member, and no other rank knows it yet.
        let members = unsafe { list(&own, len).as_mut() };
        (members.iter_mut().zip(0..))
            .for_each(|(member, rank)| *member = Member::of(topology, rank));
        let shared = list(&boot.broadcast(first, own)?, boot.size());
        Ok(Self::of(topology, Members::Shared(shared, arena.clone())))
    }

    fn of(topology: &Topology, members: Members) -> Self {
        let rank = (members.iter()).position(|member| member.world_rank as usize == topology.rank);
        let rank = rank.expect("a rank is in its own group");
        let is_in_run = |&other: &usize| {
            let shifted = usize::from(members[rank].column) + other;
            members[other].is_local && usize::from(members[other].column) + rank == shifted
        };
        let before = (0..rank).rev().take_while(is_in_run).count();
        let after = (rank..members.len()).take_while(is_in_run).count();
        let local = members.iter().filter(|member| member.is_local);
        Self {
            rank,
            columns: local.map(Member::column).collect(),
            run: rank - before..rank + after,
            tree: NodeTree::new(&members),
            members,
        }
    }

    #[inline(always)]
    pub(crate) fn member(&self, rank: usize) -> Result<&Member> {
        match self.members.get(rank) {
            Some(member) => Ok(member),
            None => Err(Error::BadRank {
                rank,
                size: self.members.len(),
            }),
        }
    }

    pub(crate) fn is_on_one_node(&self) -> bool {
        self.columns.len() == self.members.len()
    }

    /// Whether this rank is the first member on its node.
    pub(crate) fn is_leader(&self) -> bool {
        self.members[self.rank].column == self.columns[0]
    }
}
