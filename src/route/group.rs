//! An ordered set of the job's ranks.

use std::ptr::NonNull;

use super::Runtime;
use crate::memory::RankBlock;
use crate::{Error, Result};

/// What an operation needs to know about its target rank.
pub(crate) struct Member {
    pub(crate) world_rank: u32,
    pub(crate) node: u32,
    /// Its block in the arena, if it is on this node.
    block: Option<NonNull<RankBlock>>,
}

// SAFETY: a `RankBlock` is made of atomics.
unsafe impl Send for Member {}
// SAFETY: a shared member gives only shared access to those atomics.
unsafe impl Sync for Member {}

impl Member {
    /// A copy of a member on another node. It has no block, so it needs no group.
    #[cfg(feature = "cuda")]
    pub(super) fn off_node(&self) -> Self {
        assert!(self.block.is_none());
        Self { ..*self }
    }

    /// Its block in the arena, if it is on this node.
    #[inline(always)]
    pub(crate) fn block(&self) -> Option<&RankBlock> {
        // SAFETY: members with a block live only in a `Group`, which keeps the arena mapped.
        self.block.map(|block| unsafe { block.as_ref() })
    }
}

pub(crate) struct Group {
    pub(crate) members: Box<[Member]>,
    /// This process's place among them.
    pub(crate) rank: usize,
    _arena: std::sync::Arc<crate::memory::Arena>,
}

impl Group {
    /// `world_ranks` are distinct, and include this rank.
    pub(crate) fn new(runtime: &Runtime, world_ranks: impl IntoIterator<Item = usize>) -> Self {
        let topology = &runtime.topology;
        let member = |rank: usize| {
            let node = topology.node_of[rank];
            let on_node = node as usize == topology.node();
            let block = on_node.then(|| runtime.arena.block(topology.local_index(rank)).into());
            Member {
                world_rank: rank as u32,
                node,
                block,
            }
        };
        let members: Box<[Member]> = world_ranks.into_iter().map(member).collect();
        let rank = members
            .iter()
            .position(|member| member.world_rank as usize == topology.rank);
        Self {
            rank: rank.expect("a rank is in its own group"),
            members,
            _arena: runtime.arena.clone(),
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
}
