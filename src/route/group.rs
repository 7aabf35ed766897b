//! An ordered set of the job's ranks, and the tree of their nodes.

use std::collections::HashSet;
use std::ops::Range;

use crate::boot::Topology;
use crate::{Error, Result};

/// What an operation needs to know about its target rank.
#[derive(Clone, Copy)]
pub(crate) struct Member {
    pub(crate) world_rank: u32,
    pub(crate) node: u32,
    /// Its place among the ranks of its node, and so its column in that node's table.
    column: u16,
    is_local: bool,
}

impl Member {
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

pub(crate) struct Group {
    pub(crate) members: Box<[Member]>,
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
        let member = |rank: usize| Member {
            world_rank: rank as u32,
            node: topology.node_of[rank],
            column: topology.local_index(rank) as u16,
            is_local: topology.node_of[rank] as usize == topology.node(),
        };
        let members: Box<[Member]> = world_ranks.into_iter().map(member).collect();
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
