//! The table of a node's live allocations. It lies in the arena, so the server can check requests.
//!
//! It has a column for each rank of the node. All parts of a window lie in the same row, on every
//! node, and have the same generation. So an origin works out any part's key without a table.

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

impl Key {
    /// The key in `column` of the row that this one starts.
    #[inline(always)]
    pub(crate) fn in_column(self, column: u16) -> Self {
        let slot = self.slot + u32::from(column);
        Self { slot, ..self }
    }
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
pub(crate) const RECORD_BYTES: usize = 128;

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

    pub(crate) fn on_device(mut self, is_on_device: bool) -> Self {
        self.flags |= u64::from(is_on_device) * ON_DEVICE;
        self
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

/// No rank, in a slot's `adjacent` and `reply_to`.
const NOBODY: u32 = u32::MAX;

#[derive(Default)]
#[repr(C)]
pub(crate) struct Slot {
    /// Odd while the allocation is live.
    generation: AtomicU32,
    /// In its owner's `released` list: the next slot plus one, or 0.
    next: AtomicU32,
    offset: AtomicU64,
    bytes: AtomicU64,
    /// The column of the window's next part on this node plus one, or 0.
    sibling: AtomicU32,
    /// The rest is used in a window's first part on the node. This counts the releases that are
    /// still to come, and after those the answers from adjacent nodes.
    holders: AtomicU32,
    /// The world ranks that have the first parts on the adjacent nodes of the team's tree.
    adjacent: [AtomicU32; 3],
    /// The world rank that has said that nobody holds the window.
    reply_to: AtomicU32,
}

impl Slot {
    /// The offset and length of an allocation that the caller holds, so that neither changes.
    #[inline(always)]
    pub(crate) fn extent(&self) -> (usize, usize) {
        let kind = if cfg!(feature = "cuda") { ON_DEVICE } else { 0 };
        let (offset, bytes) = (self.offset.load(Relaxed), self.bytes.load(Relaxed));
        (offset as usize, (bytes & !kind) as usize)
    }
}

/// What a node does next about a window that nobody holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FreeStep {
    /// Tells these world ranks, of which there is at least one.
    Forward([Option<u32>; 3]),
    /// Waits for more answers.
    Wait,
    /// Answers this world rank, since all others have answered.
    Answer(u32),
}

pub(crate) struct Table<'a> {
    pub(super) arena: &'a Arena,
    pub(super) slots: &'a [Slot],
    /// The length of a row. It is a power of two, and the same on all nodes.
    pub(super) columns: u32,
    /// No slot from here on has ever been used.
    pub(super) used: &'a AtomicU32,
    pub(super) blocks: &'a [RankBlock],
}

impl<'a> Table<'a> {
    /// The first key of `row` for a rank's `number`th allocation, unless the table ends before.
    pub(super) fn row_key(&self, row: usize, number: u64) -> Option<Key> {
        (row < self.slots.len() / self.columns as usize).then(|| Key {
            slot: row as u32 * self.columns,
            generation: (2 * number + 1) as u32,
        })
    }

    /// The first key of the row that `key` is in, and its column there.
    pub(crate) fn split(&self, key: Key) -> (Key, u16) {
        let column = key.slot & (self.columns - 1);
        let slot = key.slot - column;
        (Key { slot, ..key }, column as u16)
    }

    /// The slots of the row that `id` starts.
    pub(crate) fn row(&self, id: Key) -> &'a [Slot] {
        &self.slots[id.slot as usize..][..self.blocks.len()]
    }

    pub(super) fn publish(&self, key: Key, place: Range<usize>, holders: u32) -> Segment {
        let entry = &self.slots[key.slot as usize];
        self.used.fetch_max(key.slot + 1, Relaxed);
        self.link(key, None, [None; 3]);
        entry.reply_to.store(NOBODY, Release);
        entry.holders.store(holders, Release);
        entry.offset.store(place.start as u64, Release);
        entry.bytes.store(place.len() as u64, Release);
        entry.generation.store(key.generation, Release);
        Segment::new(place.start, place.len(), key)
    }

    /// Makes the allocation `key`, which no other rank uses yet, a part of a window.
    pub(crate) fn link(&self, key: Key, sibling: Option<u16>, adjacent: [Option<u32>; 3]) {
        let entry = &self.slots[key.slot as usize];
        let sibling = sibling.map_or(0, |column| u32::from(column) + 1);
        entry.sibling.store(sibling, Release);
        for (word, rank) in entry.adjacent.iter().zip(adjacent) {
            word.store(rank.unwrap_or(NOBODY), Release);
        }
    }

    /// Makes `record`, which no other rank uses yet, stand for `bytes` of device memory.
    #[cfg(feature = "cuda")]
    pub(super) fn move_to_device(&self, record: Key, bytes: usize) -> Segment {
        let entry = &self.slots[record.slot as usize];
        entry.bytes.store(bytes as u64 | ON_DEVICE, Release);
        self.entry(record).expect("the record is live").0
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
        let segment = Segment::new(offset as usize, (bytes & !ON_DEVICE) as usize, key)
            .on_device(bytes & ON_DEVICE != 0);
        let owner = self.blocks.get(usize::from(self.split(key).1))?;
        // The second look shows that the fields belong together.
        live().then_some((segment, owner))
    }

    fn live_slot(&self, key: Key) -> Option<&'a Slot> {
        self.entry(key).map(|_| &self.slots[key.slot as usize])
    }

    /// Takes one holder off an allocation, and says whether that was the last.
    pub(crate) fn release(&self, key: Key) -> Option<bool> {
        let holders = &self.live_slot(key)?.holders;
        let before = holders.fetch_update(AcqRel, Acquire, |count| count.checked_sub(1));
        Some(before.ok()? == 1)
    }

    /// Whether the allocation `key` is live and awaits a release or an answer.
    pub(crate) fn is_held(&self, key: Key) -> bool {
        (self.live_slot(key)).is_some_and(|entry| entry.holders.load(Acquire) != 0)
    }

    /// Notes that the world rank `from` knows that nobody holds the window whose first part here is
    /// `key`. The first such call brings the news, and each later one is an answer.
    pub(crate) fn note_free(&self, key: Key, from: u32) -> Option<FreeStep> {
        let entry = self.live_slot(key).filter(|_| from != NOBODY)?;
        let reply_to = entry.reply_to.load(Acquire);
        if reply_to != NOBODY {
            return Some(match self.release(key)? {
                true => FreeStep::Answer(reply_to),
                false => FreeStep::Wait,
            });
        }
        let others = (entry.adjacent.each_ref())
            .map(|word| Some(word.load(Acquire)).filter(|&rank| rank != NOBODY && rank != from));
        let count = others.iter().flatten().count() as u32;
        (entry.holders.compare_exchange(0, count, AcqRel, Acquire)).ok()?;
        entry.reply_to.store(from, Release);
        Some(match count {
            0 => FreeStep::Answer(from),
            _ => FreeStep::Forward(others),
        })
    }

    /// Gives the part `first`, and its window's others on this node, to their owners. Each frees its
    /// own at its next allocation or barrier.
    pub(crate) fn hand_back(&self, first: Key) {
        let (id, first) = self.split(first);
        let mut next = Some(u32::from(first));
        while let Some(column) = next {
            let slot = id.slot + column;
            let entry = &self.slots[slot as usize];
            // The owner may reuse the slot as soon as it is in the list.
            next = entry.sibling.load(Acquire).checked_sub(1);
            let push = |head| {
                entry.next.store(head, Relaxed);
                Some(slot + 1)
            };
            let released = &self.blocks[column as usize].released;
            let _ = released.fetch_update(Release, Relaxed, push);
        }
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
