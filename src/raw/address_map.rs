//! Finding the window behind an address, without a lock.
//!
//! The ranges lie in order in a table that a sequence lock protects: a reader copies a slot, and
//! trusts the copy if the version is even and has not changed meanwhile. Outgrown tables are
//! emptied but kept, so a reader never follows a dangling pointer.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex};

use crate::memory::{SeqLock, lock};

/// Addresses that lie in one aligned block of this many bytes share a hint.
pub const HINT_BYTES: usize = 1 << 16;

/// A range of an [`AddressMap`], and what it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping<V> {
    /// Its first address.
    pub start: usize,
    /// Its length.
    pub bytes: usize,
    /// Which member's part of the window it is.
    pub member: usize,
    /// The window, or whatever the map's user keeps with one.
    pub value: V,
}

impl<V> Mapping<V> {
    /// Whether `address` is in the range.
    #[inline(always)]
    pub fn contains(&self, address: usize) -> bool {
        address.wrapping_sub(self.start) < self.bytes
    }

    /// The same range, with another value.
    #[inline(always)]
    pub fn with<W>(&self, value: W) -> Mapping<W> {
        Mapping {
            start: self.start,
            bytes: self.bytes,
            member: self.member,
            value,
        }
    }
}

struct Slot {
    start: AtomicUsize,
    bytes: AtomicUsize,
    member: AtomicUsize,
    value: AtomicPtr<()>,
}

static EMPTY_SLOT: Slot = Slot::empty();

impl Slot {
    const fn empty() -> Self {
        Self {
            start: AtomicUsize::new(0),
            bytes: AtomicUsize::new(0),
            member: AtomicUsize::new(0),
            value: AtomicPtr::new(std::ptr::null_mut()),
        }
    }

    #[inline(always)]
    fn get(&self) -> Mapping<*const ()> {
        Mapping {
            start: self.start.load(Relaxed),
            bytes: self.bytes.load(Relaxed),
            member: self.member.load(Relaxed),
            value: self.value.load(Relaxed),
        }
    }

    fn set(&self, mapping: Mapping<*const ()>) {
        self.start.store(mapping.start, Relaxed);
        self.bytes.store(mapping.bytes, Relaxed);
        self.member.store(mapping.member, Relaxed);
        self.value.store(mapping.value.cast_mut(), Relaxed);
    }
}

struct SlotTable {
    slots: Box<[Slot]>,
    used: AtomicUsize,
}

/// What the pointers of a map point to.
struct Owned<T> {
    /// The last one is in use.
    tables: Vec<Arc<SlotTable>>,
    /// In the order of the slots.
    values: Vec<Arc<T>>,
}

/// Disjoint address ranges, which any thread may search while another changes them.
///
/// It remembers `HINTS` recent results by address. A look-up that one of them answers takes
/// constant time, and any other is a binary search.
pub struct AddressMap<T, const HINTS: usize = 1> {
    changes: SeqLock,
    hints: [AtomicPtr<Slot>; HINTS],
    table: AtomicPtr<SlotTable>,
    owned: Mutex<Owned<T>>,
}

impl<T, const HINTS: usize> AddressMap<T, HINTS> {
    /// An empty map.
    ///
    /// # Safety
    /// No reference from [`find`](Self::find) is used once its range has been removed. For a C
    /// library, that is the rule that a program does not free what it is still using.
    pub unsafe fn new() -> Self {
        Self {
            changes: SeqLock::default(),
            hints: [const { AtomicPtr::new((&raw const EMPTY_SLOT).cast_mut()) }; HINTS],
            table: AtomicPtr::default(),
            owned: Mutex::new(Owned {
                tables: Vec::new(),
                values: Vec::new(),
            }),
        }
    }

    /// The range that holds `address`.
    #[inline(always)]
    pub fn find(&self, address: usize) -> Option<Mapping<&T>> {
        let version = self.changes.version();
        // SAFETY: a hint is the static slot, or one of a table that lives as long as the map.
        let mut mapping = unsafe { &*self.hint(address).load(Acquire) }.get();
        if !(mapping.contains(address) && self.changes.is_unchanged_since(version)) {
            mapping = self.search(address)?;
        }
        // SAFETY: the slot was read whole, so it points to one of `values`, which stays there
        // until its range is removed.
        Some(mapping.with(unsafe { &*mapping.value.cast() }))
    }

    #[inline(always)]
    fn hint(&self, address: usize) -> &AtomicPtr<Slot> {
        &self.hints[address / HINT_BYTES % HINTS]
    }

    fn used_slots(&self) -> &[Slot] {
        // SAFETY: tables live as long as the map.
        let table = unsafe { self.table.load(Acquire).as_ref() };
        table.map_or(&[], |table| &table.slots[..table.used.load(Relaxed)])
    }

    #[cold]
    fn search(&self, address: usize) -> Option<Mapping<*const ()>> {
        loop {
            let version = self.changes.version();
            let slots = self.used_slots();
            let slot = slots[..starting_by(slots, address)].last();
            let slot = slot.unwrap_or(&EMPTY_SLOT);
            let mapping = slot.get();
            if self.changes.is_unchanged_since(version) {
                let hint = std::ptr::from_ref(slot).cast_mut();
                self.hint(address).store(hint, Release);
                return mapping.contains(address).then_some(mapping);
            }
            std::thread::yield_now();
        }
    }

    fn change<R>(&self, edit: impl FnOnce(&mut Owned<T>) -> R) -> R {
        let mut owned = lock(&self.owned);
        self.changes.change(|| {
            let outcome = edit(&mut owned);
            if let Some(table) = owned.tables.last() {
                table.used.store(owned.values.len(), Relaxed);
                self.table.store(Arc::as_ptr(table).cast_mut(), Release);
            }
            outcome
        })
    }

    /// Adds a range that is not empty and overlaps no other.
    pub fn insert(&self, mapping: Mapping<Arc<T>>) {
        self.change(|Owned { tables, values }| {
            let used = values.len();
            if tables.last().is_none_or(|table| table.slots.len() == used) {
                let slots: Box<[Slot]> = (0..2 * used.max(4)).map(|_| Slot::empty()).collect();
                for (old, new) in self.used_slots().iter().zip(&slots) {
                    new.set(old.get());
                    old.set(EMPTY_SLOT.get());
                }
                let used = AtomicUsize::new(0);
                tables.push(Arc::new(SlotTable { slots, used }));
            }
            let slots = &tables[tables.len() - 1].slots[..=used];
            let at = starting_by(&slots[..used], mapping.start);
            for pair in slots[at..].windows(2).rev() {
                pair[1].set(pair[0].get());
            }
            slots[at].set(mapping.with(Arc::as_ptr(&mapping.value).cast()));
            values.insert(at, mapping.value);
        });
    }

    /// The starts of the ranges whose values are `wanted`, in order.
    pub fn starts_where(&self, wanted: impl Fn(&T) -> bool) -> Vec<usize> {
        let owned = lock(&self.owned);
        let ranges = self.used_slots().iter().zip(&owned.values);
        let ranges = ranges.filter(|(_, value)| wanted(value));
        ranges.map(|(slot, _)| slot.start.load(Relaxed)).collect()
    }

    /// Takes out the range that starts at `start`, if there is one.
    pub fn remove(&self, start: usize) -> Option<Arc<T>> {
        self.change(|owned| {
            let slots = self.used_slots();
            let at = slots.binary_search_by_key(&start, |slot| slot.start.load(Relaxed));
            let at = at.ok()?;
            for pair in slots[at..].windows(2) {
                pair[0].set(pair[1].get());
            }
            slots[slots.len() - 1].set(EMPTY_SLOT.get());
            Some(owned.values.remove(at))
        })
    }
}

/// How many of `slots` start at `address` or before.
#[inline]
fn starting_by(slots: &[Slot], address: usize) -> usize {
    slots.partition_point(|slot| slot.start.load(Relaxed) <= address)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    type Map = AddressMap<usize, 4>;
    const SPACING: usize = HINT_BYTES / 3;

    fn new_map() -> Map {
        // SAFETY: `find` below copies the value out, and no thread looks for a changing range.
        unsafe { Map::new() }
    }

    fn range(number: usize) -> Mapping<usize> {
        Mapping {
            start: SPACING * number,
            bytes: 1 + number * 997 % SPACING,
            member: number + 1,
            value: number,
        }
    }

    fn insert(map: &Map, number: usize) {
        map.insert(range(number).with(Arc::new(number)));
    }

    fn find(map: &Map, address: usize) -> Option<Mapping<usize>> {
        map.find(address).map(|found| found.with(*found.value))
    }

    #[test]
    fn finds_what_a_list_finds() {
        let (map, mut live) = (new_map(), [false; 211]);
        for step in 0..5000_usize {
            let number = (step * step / 7 + step * 37) % live.len();
            let Mapping { start, bytes, .. } = range(number);
            let removed = map.remove(start).and_then(Arc::into_inner);
            assert_eq!(removed, live[number].then_some(number));
            live[number] ^= true;
            if live[number] {
                insert(&map, number);
            }
            let anywhere = step * 10_007 % (live.len() * SPACING);
            for address in [start, start + bytes - 1, start + bytes, anywhere, start] {
                let mut listed = (0..live.len()).filter(|&number| live[number]).map(range);
                let wanted = listed.find(|range| range.contains(address));
                assert_eq!(find(&map, address), wanted, "step {step}");
            }
        }
    }

    #[test]
    fn readers_find_steady_ranges_among_changing_ones() {
        let (map, done) = (new_map(), AtomicBool::new(false));
        insert(&map, 301);
        insert(&map, 601);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..10 {
                    (0..400).rev().for_each(|half| insert(&map, 2 * half));
                    (0..400).for_each(|half| drop(map.remove(range(2 * half).start)));
                }
                done.store(true, Relaxed);
            });
            while !done.load(Relaxed) {
                for steady in [301, 301, 601].map(range) {
                    assert_eq!(find(&map, steady.start + 1), Some(steady));
                }
            }
        });
    }
}
