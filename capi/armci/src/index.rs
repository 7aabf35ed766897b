//! One rank's address ranges in order, which threads search without a lock.
//!
//! Readers copy a slot, and trust the copy if the version is even and has not moved meanwhile.
//! Outgrown tables are emptied but kept, so a reader never follows a dangling pointer.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize, fence};

/// A range of addresses, and what it is part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub start: usize,
    pub bytes: usize,
    pub block: *const (),
    /// The rank's place in the group of the block.
    pub member: usize,
}

impl Entry {
    const EMPTY: Self = Self {
        start: 0,
        bytes: 0,
        block: std::ptr::null(),
        member: 0,
    };

    #[inline(always)]
    pub fn contains(&self, address: usize) -> bool {
        address.wrapping_sub(self.start) < self.bytes
    }
}

struct Slot {
    start: AtomicUsize,
    bytes: AtomicUsize,
    block: AtomicPtr<()>,
    member: AtomicUsize,
}

static NO_SLOT: Slot = Slot::new();

impl Slot {
    const fn new() -> Self {
        Self {
            start: AtomicUsize::new(0),
            bytes: AtomicUsize::new(0),
            block: AtomicPtr::new(std::ptr::null_mut()),
            member: AtomicUsize::new(0),
        }
    }

    #[inline(always)]
    fn get(&self) -> Entry {
        Entry {
            start: self.start.load(Relaxed),
            bytes: self.bytes.load(Relaxed),
            block: self.block.load(Relaxed),
            member: self.member.load(Relaxed),
        }
    }

    fn set(&self, entry: Entry) {
        self.start.store(entry.start, Relaxed);
        self.bytes.store(entry.bytes, Relaxed);
        self.block.store(entry.block.cast_mut(), Relaxed);
        self.member.store(entry.member, Relaxed);
    }
}

struct Table {
    slots: Box<[Slot]>,
    used: AtomicUsize,
    outgrown: *mut Table,
}

pub struct Index {
    /// Odd during a change.
    version: AtomicUsize,
    last_hit: AtomicPtr<Slot>,
    table: AtomicPtr<Table>,
}

impl Index {
    pub fn new() -> Self {
        Self {
            version: AtomicUsize::new(0),
            last_hit: AtomicPtr::new((&raw const NO_SLOT).cast_mut()),
            table: AtomicPtr::default(),
        }
    }

    #[inline]
    fn table(&self) -> Option<&Table> {
        // SAFETY: tables live as long as the index.
        unsafe { self.table.load(Acquire).as_ref() }
    }

    #[inline]
    fn used(&self) -> &[Slot] {
        self.table()
            .map_or(&[], |table| &table.slots[..table.used.load(Relaxed)])
    }

    #[inline(always)]
    fn is_unchanged_since(&self, version: usize) -> bool {
        fence(Acquire);
        self.version.load(Relaxed) == version & !1
    }

    /// The range of the latest successful search, if it holds `address`.
    #[inline(always)]
    pub fn recall(&self, address: usize) -> Option<Entry> {
        let version = self.version.load(Acquire);
        // SAFETY: a static, or a slot of a table that lives as long as the index.
        let entry = unsafe { &*self.last_hit.load(Acquire) }.get();
        (entry.contains(address) && self.is_unchanged_since(version)).then_some(entry)
    }

    /// The range that holds `address`.
    #[inline]
    pub fn search(&self, address: usize) -> Option<Entry> {
        loop {
            let version = self.version.load(Acquire);
            let slots = self.used();
            let slot = slots[..starting_by(slots, address)]
                .last()
                .unwrap_or(&NO_SLOT);
            let entry = slot.get();
            if self.is_unchanged_since(version) {
                self.last_hit.store((&raw const *slot).cast_mut(), Release);
                return entry.contains(address).then_some(entry);
            }
            std::thread::yield_now();
        }
    }

    fn change(&self, edit: impl FnOnce()) {
        while self.version.fetch_or(1, Acquire) & 1 != 0 {
            std::thread::yield_now();
        }
        fence(Release);
        edit();
        self.version.fetch_add(1, Release);
    }

    fn table_with_room(&self) -> &Table {
        let used = self.used();
        if let Some(table) = self.table().filter(|table| used.len() < table.slots.len()) {
            return table;
        }
        let slots: Box<[Slot]> = (0..2 * used.len().max(4)).map(|_| Slot::new()).collect();
        for (old, new) in used.iter().zip(&slots) {
            new.set(old.get());
            old.set(Entry::EMPTY);
        }
        let table = Box::new(Table {
            slots,
            used: used.len().into(),
            outgrown: self.table.load(Relaxed),
        });
        self.table.store(Box::into_raw(table), Release);
        self.table().expect("a table was just stored")
    }

    /// Adds a range that is not empty and overlaps no other.
    pub fn insert(&self, entry: Entry) {
        self.change(|| {
            self.table_with_room().used.fetch_add(1, Relaxed);
            let slots = self.used();
            let at = starting_by(&slots[..slots.len() - 1], entry.start);
            for pair in slots[at..].windows(2).rev() {
                pair[1].set(pair[0].get());
            }
            slots[at].set(entry);
        });
    }

    /// Takes out the range at `start`, which is there.
    pub fn remove(&self, start: usize) {
        self.change(|| {
            let slots = self.used();
            for pair in slots[starting_by(slots, start) - 1..].windows(2) {
                pair[0].set(pair[1].get());
            }
            slots[slots.len() - 1].set(Entry::EMPTY);
            let table = self.table().expect("an index with a range has a table");
            table.used.store(slots.len() - 1, Relaxed);
        });
    }
}

/// How many of `slots` start at `address` or before.
#[inline]
fn starting_by(slots: &[Slot], address: usize) -> usize {
    slots.partition_point(|slot| slot.start.load(Relaxed) <= address)
}

impl Drop for Index {
    fn drop(&mut self) {
        let mut table = *self.table.get_mut();
        while !table.is_null() {
            // SAFETY: each table is a box that only this chain points to.
            table = unsafe { Box::from_raw(table) }.outgrown;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    fn range(number: usize) -> Entry {
        Entry {
            start: 100 * number,
            bytes: 1 + number % 100,
            block: std::ptr::without_provenance(number),
            member: number,
        }
    }

    fn find(index: &Index, address: usize) -> Option<Entry> {
        index.recall(address).or_else(|| index.search(address))
    }

    #[test]
    fn finds_what_a_list_finds() {
        let (index, mut live) = (Index::new(), [false; 211]);
        for step in 0..5000_usize {
            let number = (step * step / 7 + step * 37) % live.len();
            let entry = range(number);
            live[number] ^= true;
            if live[number] {
                index.insert(entry);
            } else {
                index.remove(entry.start);
            }
            let end = entry.start + entry.bytes;
            for address in [entry.start, end - 1, end, step * 101 % 21_000, entry.start] {
                let listed = (0..live.len()).filter(|&number| live[number]).map(range);
                let wanted = listed.into_iter().find(|entry| entry.contains(address));
                assert_eq!(find(&index, address), wanted, "step {step}");
            }
        }
    }

    #[test]
    fn readers_find_steady_ranges_among_changing_ones() {
        let (index, done) = (Index::new(), AtomicBool::new(false));
        let steady = [range(301), range(601)];
        steady.into_iter().for_each(|entry| index.insert(entry));
        let (index, done) = (&index, &done);
        std::thread::scope(|scope| {
            scope.spawn(move || {
                for _ in 0..10 {
                    (0..400)
                        .rev()
                        .for_each(|half| index.insert(range(2 * half)));
                    (0..400).for_each(|half| index.remove(range(2 * half).start));
                }
                done.store(true, Relaxed);
            });
            while !done.load(Relaxed) {
                for entry in [steady[0], steady[0], steady[1]] {
                    assert_eq!(find(index, entry.start + 1), Some(entry));
                }
            }
        });
    }
}
