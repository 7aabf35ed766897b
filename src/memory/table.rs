//! The table of a node's live allocations. It lies in the arena, so the server can check requests.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use bytemuck::{Pod, Zeroable};

use super::primitives::{AtomicU32, AtomicU64};
use super::{Arena, RankBlock};

/// Names an allocation in its node's table. A slot's generation changes when it is reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Key {
    pub(crate) slot: u32,
    generation: u32,
}

/// One rank's part of an allocation.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Segment {
    /// Where it starts in its node's arena. For device memory, that has only a record of it.
    pub(crate) offset: usize,
    pub(crate) bytes: usize,
    pub(crate) key: Key,
    flags: u64,
}

/// Other nodes can reach the segment without a server.
const EXPOSED: u64 = 1;
/// The memory kind. No length has this bit, so a slot keeps the two together.
const ON_DEVICE: u64 = 1 << 63;
/// What a segment in device memory takes of the arena.
pub(super) const RECORD_BYTES: usize = 128;

impl Segment {
    pub(crate) fn new(offset: usize, bytes: usize, key: Key) -> Self {
        Self {
            offset,
            bytes,
            key,
            flags: 0,
        }
    }

    pub(crate) fn is_exposed(&self) -> bool {
        self.flags & EXPOSED != 0
    }

    pub(crate) fn set_exposed(&mut self) {
        self.flags |= EXPOSED;
    }

    #[inline(always)]
    pub(crate) fn is_on_device(&self) -> bool {
        cfg!(feature = "cuda") && self.flags & ON_DEVICE != 0
    }

    /// Its length in the arena.
    #[inline(always)]
    pub(super) fn host_bytes(&self) -> usize {
        match self.is_on_device() {
            true => RECORD_BYTES,
            false => self.bytes,
        }
    }
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Slot {
    /// Odd while the allocation is live.
    generation: AtomicU32,
    owner: AtomicU32,
    holders: AtomicU32,
    /// In its owner's `released` list: the next slot plus one, or 0.
    next: AtomicU32,
    offset: AtomicU64,
    bytes: AtomicU64,
}

pub(crate) struct Table<'a> {
    pub(super) arena: &'a Arena,
    pub(super) slots: &'a [Slot],
    pub(super) used: &'a AtomicU32,
    pub(super) blocks: &'a [RankBlock],
}

impl<'a> Table<'a> {
    pub(super) fn unused_slot(&self) -> Option<u32> {
        let bump = |used| ((used as usize) < self.slots.len()).then_some(used + 1);
        self.used.fetch_update(Relaxed, Relaxed, bump).ok()
    }

    pub(super) fn publish(
        &self,
        slot: u32,
        owner: usize,
        place: Range<usize>,
        holders: u32,
    ) -> Segment {
        let entry = &self.slots[slot as usize];
        entry.owner.store(owner as u32, Release);
        entry.holders.store(holders, Release);
        entry.offset.store(place.start as u64, Release);
        entry.bytes.store(place.len() as u64, Release);
        let generation = entry.generation.fetch_add(1, Release).wrapping_add(1);
        Segment::new(place.start, place.len(), Key { slot, generation })
    }

    /// Makes `record`, which no other rank knows yet, stand for `bytes` of device memory.
    #[cfg(feature = "cuda")]
    pub(super) fn move_to_device(&self, record: Segment, bytes: usize) -> Segment {
        let entry = &self.slots[record.key.slot as usize];
        entry.bytes.store(bytes as u64 | ON_DEVICE, Release);
        self.entry(record.key).expect("the record is live").0
    }

    /// The key of the live allocation in `slot`.
    pub(crate) fn key(&self, slot: u32) -> Key {
        let generation = self.slots[slot as usize].generation.load(Acquire);
        Key { slot, generation }
    }

    pub(super) fn retire(&self, slot: u32) {
        self.slots[slot as usize].generation.fetch_add(1, AcqRel);
    }

    /// The live allocation that `key` names, and its owner. Its memory is accessible afterwards.
    pub(crate) fn find(&self, key: Key) -> Option<(Segment, &'a RankBlock)> {
        (self.entry(key)).inspect(|(segment, _)| self.arena.map_segment(segment))
    }

    fn entry(&self, key: Key) -> Option<(Segment, &'a RankBlock)> {
        let entry = self.slots[..self.used.load(Relaxed) as usize].get(key.slot as usize)?;
        let live = || key.generation % 2 == 1 && entry.generation.load(Acquire) == key.generation;
        live().then_some(())?;
        let (offset, bytes) = (entry.offset.load(Acquire), entry.bytes.load(Acquire));
        let segment = Segment {
            flags: bytes & ON_DEVICE,
            ..Segment::new(offset as usize, (bytes & !ON_DEVICE) as usize, key)
        };
        let owner = self.blocks.get(entry.owner.load(Acquire) as usize)?;
        // The second look shows that the fields belong together.
        live().then_some((segment, owner))
    }

    /// Takes one holder off an allocation, and says whether that was the last. Its owner frees it
    /// at its next allocation or barrier.
    pub(crate) fn release(&self, key: Key) -> Option<bool> {
        let (_, owner) = self.entry(key)?;
        let entry = &self.slots[key.slot as usize];
        let last = entry
            .holders
            .fetch_update(AcqRel, Acquire, |count| count.checked_sub(1))
            .ok()?
            == 1;
        if last {
            let push = |head| {
                entry.next.store(head, Relaxed);
                Some(key.slot + 1)
            };
            let _ = owner.released.fetch_update(Release, Relaxed, push);
        }
        Some(last)
    }

    /// Empties `owner`'s list of allocations that nobody holds.
    pub(super) fn take_released(&self, owner: usize) -> Vec<u32> {
        let first = self.blocks[owner].released.swap(0, Acquire).checked_sub(1);
        let next = |&slot: &u32| self.slots[slot as usize].next.load(Relaxed).checked_sub(1);
        std::iter::successors(first, next).collect()
    }
}

impl RankBlock {
    #[inline]
    pub(crate) fn has_released(&self) -> bool {
        self.released.load(Relaxed) != 0
    }
}
