//! The clocks that ranks have released at one rank: at the words of its memory, in the collectives
//! that it leads, and with messages to it. They are a hash table in its [mailbox](super::mailbox).

use bytemuck::{Pod, Zeroable};

use super::clock::{Entry, VectorClock, insert_lacking, raise_shared};

pub(crate) const LONGEST_WORD: usize = 8;
/// The most points with a clock. Past it, or past the room for entries, their clocks become one.
const SLOTS: usize = 1 << 15;
const POSITIONS: usize = 2 * SLOTS;

/// Where a clock is released and acquired.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct SyncPoint {
    kind: u64,
    name: [u64; 2],
}

impl SyncPoint {
    const WORD: u64 = 0;
    const COLLECTIVE: u64 = 1;
    /// For the clocks that there was no room for. An acquire at any point but a collective gets it.
    const MERGED: Self = Self::new(2, [0; 2]);
    /// For flags, which their owner reads with loads that the checker does not see.
    pub(super) const FLAGS: Self = Self::new(3, [0; 2]);

    const fn new(kind: u64, name: [u64; 2]) -> Self {
        Self { kind, name }
    }

    /// Its start and end among its rank's bytes. An acquire gets the clocks of all words that it overlaps.
    pub(super) fn word(bytes: [usize; 2]) -> Self {
        Self::new(Self::WORD, bytes.map(|at| at as u64))
    }

    /// It takes the place of the last but one, since no member gets further ahead than that.
    pub(super) fn collective(team: u64, number: u64) -> Self {
        Self::new(Self::COLLECTIVE, [team, number])
    }

    #[cfg(feature = "mpi")]
    pub(super) fn mpi_message(sender: u32, tag: i32) -> Self {
        Self::new(4, [sender.into(), tag as u64])
    }

    /// A few points take turns. One without a `number` has the clocks of all such collectives.
    #[cfg(feature = "mpi")]
    pub(super) fn mpi_collective(members: u64, number: Option<u64>) -> Self {
        Self::new(5, [members, number.map_or(u64::MAX, |number| number % 4)])
    }

    /// Whether it is a word that can overlap another without being the same.
    #[inline(always)]
    fn is_odd_word(self) -> bool {
        let ([start, end], longest) = (self.name, LONGEST_WORD as u64);
        self.kind == Self::WORD && (start % longest != 0 || end.wrapping_sub(start) != longest)
    }

    #[inline(always)]
    fn shares_slot_with(self, other: Self) -> bool {
        let compared = if other.kind == Self::COLLECTIVE {
            1
        } else {
            !0
        };
        self.kind == other.kind
            && self.name[0] == other.name[0]
            && (self.name[1] ^ other.name[1]) & compared == 0
    }

    /// Where the search for it starts. Words that start in the same 8 bytes have the same.
    #[inline]
    fn first_position(self) -> usize {
        let key = match self.kind {
            Self::WORD => self.name[0] / LONGEST_WORD as u64,
            Self::COLLECTIVE => self.name[0],
            kind => self.name[0].rotate_left(24) ^ self.name[1] ^ kind << 60,
        };
        (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - POSITIONS.ilog2())) as usize
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Slot {
    point: SyncPoint,
    position: u32,
    /// Its clock's entries.
    first: u32,
    len: u32,
    capacity: u32,
}

/// It is empty when zeroed.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct SyncTable {
    slots_used: usize,
    entries_used: usize,
    /// How often it has been full.
    pub(super) merges: u64,
    /// Not 0 if it may have a word that is not aligned, or not of the longest kind.
    has_odd_words: u64,
    /// By position, a slot's number plus 1.
    index: [u16; POSITIONS],
    slots: [Slot; SLOTS],
}

/// A clock is too large for the table even on its own.
#[derive(Debug)]
pub(super) struct Overflow;

pub(super) struct SyncClocks<'a> {
    pub(super) table: &'a mut SyncTable,
    pub(super) entries: &'a mut [Entry],
}

impl SyncClocks<'_> {
    /// The slots at the positions from that of `point` to the next free one.
    #[inline]
    fn candidates(&self, point: SyncPoint) -> impl Iterator<Item = usize> {
        let number = |position: usize| self.table.index[position % POSITIONS].checked_sub(1);
        (point.first_position()..)
            .map_while(number)
            .map(usize::from)
    }

    #[inline(always)]
    fn find(&self, point: SyncPoint) -> Option<usize> {
        (self.candidates(point)).find(|&slot| self.table.slots[slot].point.shares_slot_with(point))
    }

    fn clock(&self, slot: &Slot) -> &[Entry] {
        &self.entries[slot.first as usize..][..slot.len as usize]
    }

    /// Releases the join of `clocks`.
    #[inline(always)]
    pub(super) fn release(
        &mut self,
        point: SyncPoint,
        clocks: &[&[Entry]; 2],
    ) -> Result<(), Overflow> {
        // A word that is used again mostly has all the series already.
        if let Some(slot) = self.find(point).map(|number| &self.table.slots[number])
            && slot.point == point
            && let held = &mut self.entries[slot.first as usize..][..slot.len as usize]
            && raise_shared(held, clocks[0]) == 0
            && raise_shared(held, clocks[1]) == 0
        {
            return Ok(());
        }
        (self.try_release(point, clocks)).or_else(|_| self.merge_and_release(point, clocks))
    }

    #[cold]
    fn merge_and_release(
        &mut self,
        point: SyncPoint,
        clocks: &[&[Entry]; 2],
    ) -> Result<(), Overflow> {
        self.table.merges += 1;
        // All members must acquire the same clock from a collective, so those stay as they are.
        let stays = |kind| [SyncPoint::COLLECTIVE, SyncPoint::FLAGS.kind].contains(&kind);
        self.rebuild(|point, _| {
            Some(if stays(point.kind) {
                point
            } else {
                SyncPoint::MERGED
            })
        })?;
        self.try_release(point, clocks)
    }

    fn try_release(&mut self, point: SyncPoint, clocks: &[&[Entry]; 2]) -> Result<(), Overflow> {
        let number = self.find(point).map_or_else(|| self.add_slot(point), Ok)?;
        let slot = &mut self.table.slots[number];
        if slot.point != point {
            (slot.point, slot.len) = (point, 0);
        }
        for clock in clocks {
            let (mut first, len) = (slot.first as usize, slot.len as usize);
            let joined = len + raise_shared(&mut self.entries[first..][..len], clock);
            if joined == len {
                continue;
            } else if joined > slot.capacity as usize {
                let (held, used) = (first..first + len, self.table.entries_used);
                // The last clock grows in place, and any other moves behind it.
                if first + slot.capacity as usize != used {
                    first = used;
                }
                let capacity = joined + joined / 4;
                if first + capacity > self.entries.len() {
                    return Err(Overflow);
                }
                self.entries.copy_within(held, first);
                self.table.entries_used = first + capacity;
                (slot.first, slot.capacity) = (first as u32, capacity as u32);
            }
            insert_lacking(&mut self.entries[first..][..joined], len, clock);
            slot.len = joined as u32;
        }
        Ok(())
    }

    fn add_slot(&mut self, point: SyncPoint) -> Result<usize, Overflow> {
        let position = (point.first_position() + self.candidates(point).count()) % POSITIONS;
        let number = self.table.slots_used;
        *self.table.slots.get_mut(number).ok_or(Overflow)? = Slot {
            point,
            position: position as u32,
            ..Slot::zeroed()
        };
        self.table.slots_used += 1;
        self.table.has_odd_words |= u64::from(point.is_odd_word());
        self.table.index[position] = self.table.slots_used as u16;
        Ok(number)
    }

    /// Joins into `found` what has been released at `point`.
    pub(super) fn acquire(&self, point: SyncPoint, found: &mut VectorClock) {
        self.all(point, |clock| {
            found.join(clock);
            true
        });
    }

    /// Whether `test` holds for each clock that an acquire at `point` gets.
    #[inline(always)]
    pub(super) fn all(&self, point: SyncPoint, mut test: impl FnMut(&[Entry]) -> bool) -> bool {
        let (slots, [start, end]) = (&self.table.slots[..self.table.slots_used], point.name);
        let mut at = |point| {
            self.find(point)
                .is_none_or(|slot| slots[slot].point != point || test(self.clock(&slots[slot])))
        };
        if self.table.merges > 0 && point.kind != SyncPoint::COLLECTIVE && !at(SyncPoint::MERGED) {
            return false;
        } else if point.kind != SyncPoint::WORD
            || self.table.has_odd_words == 0 && !point.is_odd_word()
        {
            return at(point);
        }
        let mut passes = |slot: &Slot| {
            let SyncPoint {
                kind,
                name: [from, to],
            } = slot.point;
            kind != SyncPoint::WORD || end <= from || to <= start || test(self.clock(slot))
        };
        let reach = LONGEST_WORD as u64;
        let mut words = start.saturating_sub(reach - 1) / reach..end.div_ceil(reach);
        if words.end.saturating_sub(words.start) > slots.len() as u64 {
            return slots.iter().all(passes);
        }
        words.all(|word| {
            let mut candidates =
                self.candidates(SyncPoint::new(SyncPoint::WORD, [word * reach; 2]));
            candidates.all(|slot| passes(&slots[slot]))
        })
    }

    pub(super) fn forget_team(&mut self, team: u64) {
        let points = [0, 1].map(|number| SyncPoint::collective(team, number));
        if points.iter().any(|&point| self.find(point).is_some()) {
            self.retain(|point, _| !points.iter().any(|it| it.shares_slot_with(point)));
        }
    }

    /// Drops the other clocks that `common`, which every rank is acquiring at `current`, includes.
    pub(super) fn retire(&mut self, current: SyncPoint, common: &VectorClock) {
        self.retain(|point, clock| point == current || !common.includes(clock));
    }

    fn retain(&mut self, keep: impl Fn(SyncPoint, &[Entry]) -> bool) {
        let slots = &self.table.slots[..self.table.slots_used];
        if !slots.iter().all(|slot| keep(slot.point, self.clock(slot))) {
            let outcome = self.rebuild(|point, clock| keep(point, clock).then_some(point));
            outcome.expect("a part of the clocks fits where all did");
        }
    }

    /// Moves each clock to the point that `new_point` gives it, or drops it.
    fn rebuild(
        &mut self,
        new_point: impl Fn(SyncPoint, &[Entry]) -> Option<SyncPoint>,
    ) -> Result<(), Overflow> {
        let (mut kept, mut merged) = (Vec::new(), VectorClock::default());
        for number in 0..std::mem::take(&mut self.table.slots_used) {
            let slot = self.table.slots[number];
            self.table.index[slot.position as usize] = 0;
            match new_point(slot.point, self.clock(&slot)) {
                Some(SyncPoint::MERGED) => merged.join(self.clock(&slot)),
                point => kept.extend(point.map(|point| (point, self.clock(&slot).to_vec()))),
            }
        }
        kept.extend((!merged.is_empty()).then(|| (SyncPoint::MERGED, merged.to_vec())));
        (self.table.entries_used, self.table.has_odd_words) = (0, 0);
        for (point, clock) in kept {
            let (number, first) = (self.add_slot(point)?, self.table.entries_used);
            let slot = &mut self.table.slots[number];
            (slot.first, slot.len) = (first as u32, clock.len() as u32);
            slot.capacity = slot.len;
            self.table.entries_used += clock.len();
            self.entries[first..][..clock.len()].copy_from_slice(&clock);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::clock::Series;
    use super::super::mailbox::Mailbox;
    use super::*;

    fn clock(origin: u32, number: u64) -> [Entry; 1] {
        let series = Series::started_by(origin);
        [Entry { series, number }]
    }

    fn acquired(mailbox: &Mailbox, point: SyncPoint) -> Vec<(u32, u64)> {
        let mut found = VectorClock::default();
        mailbox.sync(|clocks| clocks.acquire(point, &mut found));
        found
            .iter()
            .map(|it| (it.series.origin(), it.number))
            .collect()
    }

    #[test]
    fn an_acquire_gets_exactly_the_words_that_it_overlaps() {
        let (mailbox, mut rng) = (Mailbox::private(), fastrand::Rng::with_seed(3));
        let mut words = Vec::new();
        for origin in 0..600 {
            // While all words are whole and aligned, the table has a quicker way to find one.
            let whole = |rng: &mut fastrand::Rng| {
                let start = LONGEST_WORD * rng.usize(..250);
                [start, start + LONGEST_WORD]
            };
            let start = rng.usize(..2000);
            let any = [start, start + rng.usize(1..=LONGEST_WORD)];
            words.push(if origin < 150 { whole(&mut rng) } else { any });
            let point = SyncPoint::word(words[origin as usize]);
            mailbox.release(point, &clock(origin, 1)).unwrap();
            let start = rng.usize(..2000);
            let ranges = [
                [start, start + rng.usize(1..20)],
                [start, start + 900],
                whole(&mut rng),
            ];
            let [start, end] = ranges[rng.usize(..3)];
            let overlapping = (0..)
                .zip(&words)
                .filter(|(_, it)| it[0] < end && start < it[1]);
            let wanted: Vec<_> = overlapping.map(|(origin, _)| (origin, 1)).collect();
            assert_eq!(acquired(&mailbox, SyncPoint::word([start, end])), wanted);
        }
    }

    #[test]
    fn clocks_grow_without_harm_to_their_neighbours() {
        let (mailbox, mut rng) = (Mailbox::private(), fastrand::Rng::with_seed(4));
        let point = |word: usize| SyncPoint::word([8 * word, 8 * word + 8]);
        let (mut wanted, mut word) = ([[0; 30]; 20], 0);
        for _ in 0..2000 {
            word = if rng.bool() {
                word
            } else {
                rng.usize(..wanted.len())
            };
            let [one, other] = [(); 2].map(|()| {
                let (origin, number) = (rng.usize(..30), rng.u64(1..1000));
                wanted[word][origin] = number.max(wanted[word][origin]);
                clock(origin as u32, number)
            });
            mailbox
                .sync(|it| it.release(point(word), &[&one, &other]))
                .unwrap();
            let looked_at = rng.usize(..wanted.len());
            let entries = (0..).zip(wanted[looked_at]).filter(|it| it.1 > 0);
            assert_eq!(
                acquired(&mailbox, point(looked_at)),
                Vec::from_iter(entries)
            );
        }
    }

    #[test]
    fn a_full_table_merges_words_but_not_collectives() {
        let (mailbox, word) = (Mailbox::private(), |at| {
            SyncPoint::word([8 * at, 8 * at + 8])
        });
        let release = |point, clock: [Entry; 1]| mailbox.release(point, &clock).unwrap();
        (1..=3)
            .for_each(|number| release(SyncPoint::collective(7, number), clock(number as u32, 5)));
        (0..SLOTS).for_each(|at| release(word(at), clock(0, at as u64 + 1)));
        assert_eq!(acquired(&mailbox, word(0)), [(0, SLOTS as u64 - 2)]);
        assert_eq!(acquired(&mailbox, word(SLOTS - 1)), [(0, SLOTS as u64)]);
        assert_eq!(acquired(&mailbox, SyncPoint::collective(7, 3)), [(3, 5)]);
        mailbox.sync(|clocks| clocks.forget_team(7));
        assert_eq!(acquired(&mailbox, SyncPoint::collective(7, 2)), []);
    }
}
