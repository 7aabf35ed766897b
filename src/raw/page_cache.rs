//! Remembering, for recently used pages of this node, whose window they are in and where it ends.
//!
//! Finding the window behind an address takes several times as long as a short copy, and longer the
//! more windows there are. One word of this cache answers the same checks.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use farspan_strided::copy_bytes;

use super::Target;
use crate::Context;
use crate::memory::ordering;

/// Every window's part starts at a multiple of this, so no such page holds two of them.
const PAGE: usize = 4096;
const ENTRIES: usize = 8192;
/// From its lowest bit, an entry holds: the bytes from the page's start to the part's end, up to
/// `FIELD_MAX`; the part's world rank; and the bits of the address that its index leaves out.
const FIELD_BITS: u32 = 20;
const FIELD_MAX: usize = (1 << FIELD_BITS) - 1;
/// Longer transfers gain nothing.
const LONGEST: usize = 64;

/// A direct-mapped cache that any thread may use. An entry of 0 has no room, and so is empty.
pub struct PageCache([AtomicU64; ENTRIES]);

impl PageCache {
    /// An empty cache.
    ///
    /// # Safety
    /// [`forget`](Self::forget) is called for each remembered part before it is freed, and
    /// [`clear`](Self::clear) before its job ends. No transfer to a part runs beside either.
    pub const unsafe fn new() -> Self {
        Self([const { AtomicU64::new(0) }; ENTRIES])
    }

    #[inline(always)]
    fn entry(&self, address: usize) -> &AtomicU64 {
        &self.0[address / PAGE % ENTRIES]
    }

    /// Remembers the page of `address`, if that is in `part` on this node, a transfer of `bytes`
    /// could use it, and no tool has to see the operations of `context`.
    #[inline(always)]
    pub fn remember(&self, context: &Context, part: Target, address: usize, bytes: usize) {
        let Some(start) = part.mapped().filter(|_| bytes <= LONGEST) else {
            return;
        };
        let page_offset = (address / PAGE * PAGE).wrapping_sub(start.addr());
        let (tag, rank) = (address / PAGE / ENTRIES, part.world_rank());
        let fits = rank <= FIELD_MAX && tag >> (u64::BITS - 2 * FIELD_BITS) == 0;
        if page_offset < part.bytes() && fits && context.router.is_plain(&part) {
            let room = (part.bytes() - page_offset).min(FIELD_MAX);
            let entry = (tag << FIELD_BITS | rank) << FIELD_BITS | room;
            self.entry(address).store(entry as u64, Relaxed);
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
        if super::may_have_device_memory() {
            return false;
        }
        let (address, entry) = (
            remote.addr(),
            self.entry(remote.addr()).load(Relaxed) as usize,
        );
        (1..=LONGEST).contains(&bytes)
            && entry >> (2 * FIELD_BITS) == address / PAGE / ENTRIES
            && entry >> FIELD_BITS & FIELD_MAX == rank
            && address % PAGE + bytes <= entry & FIELD_MAX
    }

    /// Carries out a short put if its page is remembered, and says whether it is.
    ///
    /// # Safety
    /// `from` is null, or readable for `bytes`.
    #[inline(always)]
    pub unsafe fn put(&self, from: *const u8, to: *mut u8, bytes: usize, rank: usize) -> bool {
        let is_hit = !from.is_null() && self.covers(to, bytes, rank);
        if is_hit {
            // SAFETY: `from` is not null, and `to` lies in a live part that this process has mapped.
            unsafe { copy_bytes(from, to, bytes) };
            ordering::after_operation();
        }
        is_hit
    }

    /// Carries out a short get if its page is remembered, and says whether it is.
    ///
    /// # Safety
    /// `to` is null, or writable for `bytes`.
    #[inline(always)]
    pub unsafe fn get(&self, from: *const u8, to: *mut u8, bytes: usize, rank: usize) -> bool {
        let is_hit = !to.is_null() && self.covers(from, bytes, rank);
        if is_hit {
            ordering::before_read();
            // SAFETY: `to` is not null, and `from` lies in a live part that this process has mapped.
            unsafe { copy_bytes(from, to, bytes) };
            ordering::after_operation();
        }
        is_hit
    }
}
