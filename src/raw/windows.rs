//! Windows of bytes, and the addresses by which C programs know their parts.

use std::sync::atomic::AtomicU64;

use farspan_accumulate::ElementType;

use super::{Allocation, Contents};
use crate::team::{Call, Demand};
use crate::{Element, Result, Team, Window};

/// Collective. `bytes` on this rank, aligned to a page. Sizes may differ or be zero.
pub fn allocate(team: &Team, bytes: usize, contents: Contents) -> Result<Allocation> {
    team.allocate_untyped("allocate", bytes, ElementType::U8, contents)
}

/// Collective. As [`allocate`], and [`Allocation::address_at`] then says where each member has its
/// part. Every node keeps a word for each member.
pub fn allocate_with_addresses(
    team: &Team,
    bytes: usize,
    contents: Contents,
) -> Result<Allocation> {
    let call = Call::named("allocate").with_element(ElementType::U8);
    team.begin(call)?.allocate_untyped(Demand {
        lists_addresses: true,
        ..Demand::new(bytes, 1, contents)
    })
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
