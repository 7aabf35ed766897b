//! Windows of bytes, and the addresses by which C programs know their parts.

use std::sync::atomic::AtomicU64;

use farspan_accumulate::ElementType;

use super::{Allocation, Contents, Target};
use crate::{Element, Result, Team, Window};

/// Collective. `bytes` on this rank, aligned to a page. Sizes may differ or be zero.
pub fn allocate(team: &Team, bytes: usize, contents: Contents) -> Result<Allocation> {
    team.allocate_untyped("allocate", bytes, ElementType::U8, contents)
}

/// Collective. As [`Team::allocate`], for a table of the library's own with an entry for each rank.
/// Only the pages that are used take memory.
pub fn allocate_sparse<T: Element>(team: &Team, len: usize) -> Result<Window<T>> {
    let allocation = team.allocate_untyped("allocate", len, T::TYPE, Contents::LazyZero);
    allocation.map(Window::new)
}

/// This rank's word at `index` of `window`, for loads and stores that the tools do not see.
pub fn own_word(window: &Window<u64>, index: usize) -> &AtomicU64 {
    window.own_bytes().atomic_u64(8 * index)
}

/// Collective. As [`Team::free`].
pub fn free(team: &Team, allocation: Allocation) -> Result<()> {
    team.free_untyped(allocation)
}

/// Gives every rank's part of every window an address. One rank's parts never overlap.
///
/// On this node it is where this process can load and store the part. For a rank on another node
/// it is where that rank can.
pub struct PartAddresses {
    /// By world rank: the address of its node's shared memory.
    bases: Box<[usize]>,
}

impl PartAddresses {
    /// Collective over the job, whose world this is.
    pub fn gather(world: &Team) -> Result<Self> {
        let own = world.runtime().arena.base().expose_provenance();
        let mut bases = vec![0; world.size()].into_boxed_slice();
        world.fcollect(&[own], &mut bases)?;
        for (rank, base) in bases.iter_mut().enumerate() {
            if world.node_of(rank)? == world.node_of(world.rank())? {
                *base = own;
            }
        }
        Ok(Self { bases })
    }

    /// The address of `part`, which is 0 if it is empty.
    pub fn of(&self, part: Target) -> usize {
        match part.bytes() {
            0 => 0,
            _ => self.bases[part.world_rank()] + part.segment.offset,
        }
    }
}
