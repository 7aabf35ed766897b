//! Remembering, for recently used pages of this node, whose window they are in and where it ends.
//!
//! Finding the window behind an address takes several times as long as a short copy, and longer the
//! more windows there are. One word of this cache answers the same checks.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use farspan_strided::copy_bytes;

use super::{AtomicOp, Target, Update};
use crate::memory::{RankBlock, deliver, ordering};
use crate::{Context, Element};

/// Every window's part starts at a multiple of this, so no such page holds two of them.
const PAGE: usize = 4096;
const ENTRIES: usize = 8192;
/// An entry is the [`key`] of the part's end, or of this far from the page's start if that is less.
const REACH: usize = PAGE + PageCache::LONGEST;
const ADDRESS_BITS: u32 = 48;
/// The highest rank that fits is left out, so that no key is near `usize::MAX`.
const RANKS: usize = (1 << (usize::BITS - ADDRESS_BITS)) - 1;

/// One number for an address of up to `ADDRESS_BITS` and a world rank below `RANKS`.
#[inline(always)]
fn key(address: usize, rank: usize) -> usize {
    rank << ADDRESS_BITS | address
}

/// Returns false unless each condition holds. With the hint, each becomes a compare and a branch
/// that is not taken; without it the compiler combines them in twice the instructions.
macro_rules! require {
    ($($condition:expr),+) => {$(
        if !$condition {
            std::hint::cold_path();
            return false;
        }
    )+};
}

/// A direct-mapped cache that any thread may use. An entry of 0 ends before all keys, and so is empty.
pub struct PageCache([AtomicUsize; ENTRIES]);

impl PageCache {
    /// Longer transfers gain nothing.
    pub const LONGEST: usize = 2 * PAGE;

    /// An empty cache.
    ///
    /// # Safety
    /// [`forget`](Self::forget) is called for each remembered part before it is freed, and
    /// [`clear`](Self::clear) before its job ends. No transfer to a part runs beside either.
    pub const unsafe fn new() -> Self {
        Self([const { AtomicUsize::new(0) }; ENTRIES])
    }

    #[inline(always)]
    fn entry(&self, address: usize) -> &AtomicUsize {
        &self.0[address / PAGE % ENTRIES]
    }

    /// Remembers the page of `address`, if that is in `part` on this node, and no tool has to see
    /// the operations of `context`.
    #[inline(always)]
    pub fn remember(&self, context: &Context, part: Target, address: usize) {
        let Some(start) = part.mapped().filter(|_| context.router.is_plain(&part)) else {
            return;
        };
        let (page, end) = (address / PAGE * PAGE, start.addr() + part.bytes());
        let rank = part.world_rank();
        if (start.addr()..end).contains(&page) && end >> ADDRESS_BITS == 0 && rank < RANKS {
            (self.entry(address)).store(key(end.min(page + REACH), rank), Relaxed);
        }
    }

    /// Forgets the pages of `part`.
    pub fn forget(&self, part: Target) {
        if let Some(start) = part.mapped() {
            let pages = (0..part.bytes()).step_by(PAGE).take(ENTRIES);
            pages.for_each(|offset| self.entry(start.addr() + offset).store(0, Relaxed));
        }
    }

    /// Forgets all pages.
    pub fn clear(&self) {
        self.0.iter().for_each(|entry| entry.store(0, Relaxed));
    }

    /// Whether a short transfer is known to lie within a live part of the world rank `rank`, and to
    /// have its local side in host memory.
    #[inline(always)]
    fn covers(&self, remote: *const u8, bytes: usize, rank: usize) -> bool {
        #[cfg(feature = "cuda")]
        require!(!super::may_have_device_memory());
        let address = remote.addr();
        require!((1..=Self::LONGEST).contains(&bytes));
        require!(address >> ADDRESS_BITS == 0, rank < RANKS);
        // The keys of other pages and ranks that share the entry lie `ENTRIES` pages away or more.
        let end = self.entry(address).load(Relaxed);
        require!(end.wrapping_sub(key(address, rank) + bytes) < REACH);
        true
    }

    /// Carries out a short put if its page is remembered, and says whether it is.
    ///
    /// # Safety
    /// `from` is null, or readable for `bytes`.
    #[inline(always)]
    pub unsafe fn put(&self, from: *const u8, to: *mut u8, bytes: usize, rank: usize) -> bool {
        require!(!from.is_null(), self.covers(to, bytes, rank));
        // SAFETY: `from` is not null, and `to` lies in a live part that this process has mapped.
        unsafe { copy_bytes(from, to, bytes) };
        ordering::after_operation();
        true
    }

    /// Carries out a short get if its page is remembered, and says whether it is.
    ///
    /// # Safety
    /// `to` is null, or writable for `bytes`.
    #[inline(always)]
    pub unsafe fn get(&self, from: *const u8, to: *mut u8, bytes: usize, rank: usize) -> bool {
        require!(!to.is_null(), self.covers(from, bytes, rank));
        ordering::before_read();
        // SAFETY: `to` is not null, and `from` lies in a live part that this process has mapped.
        unsafe { copy_bytes(from, to, bytes) };
        ordering::after_operation();
        true
    }

    /// Carries out a short, aligned accumulate if its page is remembered and it needs just one
    /// lock, and says whether it has.
    ///
    /// # Safety
    /// `from` is null, or readable for `bytes`. `world` is the world of the remembered parts.
    #[inline(always)]
    pub unsafe fn accumulate<T: Element>(
        &self,
        world: &Context,
        scale: T,
        from: *const u8,
        to: *mut u8,
        bytes: usize,
        rank: usize,
    ) -> bool {
        require!(!from.is_null(), self.covers(to, bytes, rank));
        require!(to.addr().is_multiple_of(T::TYPE.alignment()));
        require!(bytes.is_multiple_of(size_of::<T>()));
        // SAFETY: `to` is whole elements in a live part of `rank`, which is on this node.
        require!(unsafe {
            let (arena, owner) = owner(world, rank);
            (owner.stripes).try_row(arena.addr(), &Update::add(scale), from, to, bytes)
        });
        ordering::after_operation();
        true
    }

    /// Updates `word` by `op` if its page is remembered and it is aligned, and says whether it has.
    ///
    /// # Safety
    /// `previous` is null, or writable for the word's width. `world` is as for `accumulate`.
    #[inline(always)]
    pub unsafe fn atomic(
        &self,
        world: &Context,
        op: AtomicOp,
        word: *mut u8,
        previous: *mut u8,
        rank: usize,
    ) -> bool {
        require!(!previous.is_null(), self.covers(word, op.bytes(), rank));
        require!(word.addr().is_multiple_of(op.bytes()));
        // SAFETY: `previous` is not null, and the word is aligned and in a live part of `rank`,
        // which is on this node.
        unsafe { deliver(op.apply(word, owner(world, rank).1), previous, op.bytes()) };
        true
    }
}

/// The arena of `world`, and the block of its member `rank`.
///
/// # Safety
/// That member is on this node.
#[inline(always)]
unsafe fn owner(world: &Context, rank: usize) -> (*mut u8, &RankBlock) {
    let (arena, member) = (world.runtime().arena.base(), &world.group.members[rank]);
    // SAFETY: the context keeps its arena mapped, and a local member's column is its local index.
    (arena, unsafe {
        RankBlock::at(arena, member.column().into())
    })
}
