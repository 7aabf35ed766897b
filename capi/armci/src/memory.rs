//! Allocation, and finding the allocation behind an address.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use farspan::raw::{
    self, AddressMap, Allocation, Contents, Mapping, PageCache, Place, Target, lock,
};
use farspan::{Op, Result, Team};

use crate::argument::{self, Address};
use crate::group::Group;

// SAFETY: `Memory::free` forgets each part that has been addressed, and finalizing clears all. A
// program neither frees what it is using, nor makes any call beside `ARMCI_Finalize`.
pub static PAGES: PageCache = unsafe { PageCache::new() };

/// It bounds what a rank keeps for each allocation, however many ranks it addresses.
const HINTS_FOR_EACH_BLOCK: usize = 4;
const RECENT_BLOCKS: usize = 16;

/// Counts the times that blocks have been freed, or have gone with their job.
static RETIRED_BLOCKS: AtomicU64 = AtomicU64::new(0);

/// A count of `RETIRED_BLOCKS` and a world rank, and a part of that rank's that was found after it.
type Found = ((u64, c_int), Mapping<*const Block>);

thread_local!(static LAST_FOUND: Cell<Option<Found>> = const { Cell::new(None) });

/// What one collective call allocated.
pub struct Block {
    allocation: Allocation,
    group: Arc<Group>,
    /// Counts the allocations of the group from 1, so it is the same on every member.
    number: u64,
}

impl Block {
    fn part(&self, member: usize) -> Part<'_> {
        let target = (self.allocation.target(member)).expect("each member has a part");
        // A neighbour's part is known by where this process can load and store it.
        let start = target.mapped().map(|start| start.expose_provenance());
        let start = start.or(self.allocation.address_at(member));
        let start = start.filter(|_| target.bytes() != 0).unwrap_or(0);
        Part { target, start }
    }

    /// The range of the world rank `rank`, if it has one.
    fn mapping(&self, rank: usize) -> Option<Mapping<&Self>> {
        let member = self.group.member(rank)?;
        let Part { target, start } = self.part(member);
        (start != 0).then_some(Mapping {
            start,
            bytes: target.bytes(),
            member,
            value: self,
        })
    }

    /// That range, if it has `address`.
    fn find(&self, address: usize, rank: usize) -> Option<Mapping<&Self>> {
        self.mapping(rank).filter(|found| found.contains(address))
    }
}

/// A group's serial number, and a block's number in the group.
type Name = (usize, u64);

#[derive(Default)]
struct Blocks {
    live: BTreeMap<Name, Arc<Block>>,
    /// Those that some member knows only as a null pointer.
    with_empty_parts: BTreeSet<Name>,
    /// The ranks of this node whose parts are in the maps. Only those that are addressed need be.
    mapped: BTreeSet<usize>,
    /// Some parts on other nodes that were found lately, by world rank and start. They may be stale.
    hints: BTreeMap<(usize, usize), Name>,
    /// The blocks of the last of those, since programs tend to go through a few arrays rank by rank.
    recent: VecDeque<Name>,
}

impl Blocks {
    /// The range that has `address` on `rank`, a rank of another node.
    fn search(&mut self, address: usize, rank: usize) -> Option<Mapping<&Block>> {
        if let Some((&key, name)) = self.hints.range(..=(rank, address)).next_back() {
            match self.live.get(name) {
                Some(block) if let Some(found) = block.find(address, rank) => return Some(found),
                Some(_) => {}
                None => _ = self.hints.remove(&key),
            }
        }
        let recent = self
            .recent
            .iter()
            .filter_map(|name| self.live.get_key_value(name));
        // Programs use their newest arrays most.
        let mut blocks = recent.chain(self.live.iter().rev());
        let (found, &name) =
            blocks.find_map(|(name, block)| Some((block.find(address, rank)?, name)))?;
        if self.hints.len() >= HINTS_FOR_EACH_BLOCK * self.live.len() {
            self.hints.clear();
        }
        self.hints.insert((rank, found.start), name);
        self.recent.retain(|&other| other != name);
        self.recent.truncate(RECENT_BLOCKS - 1);
        self.recent.push_front(name);
        Some(found)
    }
}

pub struct Memory {
    /// The parts on this node. Their number is a power of two, and a rank's low bits choose its map.
    maps: Box<[AddressMap<Block>]>,
    world: Team,
    blocks: Mutex<Blocks>,
}

/// One rank's part of an allocation, and the address by which the program knows it.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub target: Target<'a>,
    pub start: usize,
}

impl Part<'_> {
    #[inline(always)]
    pub fn contains(&self, address: usize) -> bool {
        address.wrapping_sub(self.start) < self.target.bytes()
    }
}

fn is_neighbour(world: &Team, rank: usize) -> bool {
    world.node_of(rank).ok() == world.node_of(world.rank()).ok()
}

/// [`Block::mapping`], as a map takes it: the high half of its `member` is the world rank.
fn owned(block: &Arc<Block>, rank: usize) -> Option<Mapping<Arc<Block>>> {
    let mut mapping = block.mapping(rank)?.with(block.clone());
    mapping.member |= rank << 32;
    Some(mapping)
}

impl Memory {
    pub fn new(world: &Team, new_map: fn() -> AddressMap<Block>) -> Self {
        let neighbours = (0..world.size()).filter(|&rank| is_neighbour(world, rank));
        Self {
            maps: (0..neighbours.count().next_power_of_two())
                .map(|_| new_map())
                .collect(),
            world: world.clone(),
            blocks: Mutex::default(),
        }
    }

    #[inline(always)]
    fn map(&self, rank: usize) -> &AddressMap<Block> {
        &self.maps[rank & (self.maps.len() - 1)]
    }

    /// The part of the world rank `target` that holds `address`.
    #[inline(always)]
    pub fn part(&self, address: usize, target: c_int) -> Result<Part<'_>> {
        let rank = target as usize;
        // Another node's address may fall in an unrelated block here, which a thread may be freeing.
        if let Some(found) = (self.map(rank)).find_if(address, |member| member >> 32 == rank) {
            let (member, start) = (found.member as u32 as usize, found.start);
            let target = found.value.allocation.target(member)?;
            return Ok(Part { target, start });
        }
        let found = self.find_again(address, target)?;
        Ok(Part {
            target: found.value.allocation.target(found.member)?,
            start: found.start,
        })
    }

    /// What `address` stands for on the world rank `target`. If the operation there `may_use_cache`,
    /// its page is remembered for the next one.
    #[inline(always)]
    pub fn place(&self, address: Address, target: c_int, may_use_cache: bool) -> Result<Place<'_>> {
        let part = self.part(address.addr(), target)?;
        if may_use_cache {
            PAGES.remember(&self.world, part.target, address.addr());
        }
        Ok(part.target.at(address.addr() - part.start))
    }

    /// As `find`. A burst of operations on one part of another node takes no lock.
    #[inline(never)]
    fn find_again(&self, address: usize, target: c_int) -> Result<Mapping<&Block>> {
        let key = (RETIRED_BLOCKS.load(Acquire), target);
        if let Some((last_key, last)) = LAST_FOUND.get()
            && last_key == key
            && last.contains(address)
        {
            // SAFETY: no block has gone since it was found, and no thread frees what another addresses.
            return Ok(last.with(unsafe { &*last.value }));
        }
        let rank = argument::rank(target, self.world.size())?;
        let found = self.find(address, rank)?;
        LAST_FOUND.set(Some((key, found.with(found.value))));
        Ok(found)
    }

    /// It fills in the map of a neighbour that is addressed for the first time.
    #[cold]
    fn find(&self, address: usize, rank: usize) -> Result<Mapping<&Block>> {
        let mut blocks = lock(&self.blocks);
        let found = if is_neighbour(&self.world, rank) {
            if blocks.mapped.insert(rank) {
                let live = blocks.live.values();
                let mut all: Vec<_> = live.filter_map(|block| owned(block, rank)).collect();
                all.sort_unstable_by_key(|mapping| mapping.start);
                all.into_iter()
                    .for_each(|mapping| self.map(rank).insert(mapping));
            }
            (self.map(rank).find(address)).and_then(|found| found.value.find(address, rank))
        } else {
            // SAFETY: a later call uses it only if no block has gone, and no thread frees what
            // another addresses.
            let unbound = |block: &Block| unsafe { &*std::ptr::from_ref(block) };
            (blocks.search(address, rank)).map(|found| found.with(unbound(found.value)))
        };
        found.ok_or_else(|| {
            invalid!("out of bounds: {address:#x} is in no live allocation of rank {rank}")
        })
    }

    /// Collective over `group`.
    pub fn allocate(&self, group: Arc<Group>, bytes: usize, addresses: &mut [usize]) -> Result<()> {
        let team = group.team()?;
        let block = Block {
            allocation: raw::allocate_with_addresses(team, bytes, Contents::Any)?,
            group: group.clone(),
            number: group.count_allocation(),
        };
        for (member, address) in addresses.iter_mut().enumerate() {
            *address = block.part(member).start;
        }
        if addresses.iter().all(|&address| address == 0) {
            // No member could name it later.
            return raw::free(team, block.allocation);
        }
        let (name, block) = ((group.serial, block.number), Arc::new(block));
        let mut blocks = lock(&self.blocks);
        if addresses.contains(&0) {
            blocks.with_empty_parts.insert(name);
        }
        for &rank in &blocks.mapped {
            if let Some(mapping) = owned(&block, rank) {
                self.map(rank).insert(mapping);
            }
        }
        blocks.live.insert(name, block);
        Ok(())
    }

    /// The number in `group` of the block whose own part starts at `address`; 0 for null.
    fn number(&self, group: &Group, address: Address) -> Result<u64> {
        if address.is_null() {
            return Ok(0);
        }
        let team = group.team()?;
        let Mapping { start, value, .. } =
            self.find(address.addr(), team.world_rank(team.rank())?)?;
        if start != address.addr() {
            Err(invalid!("the allocation starts at {start:#x}"))
        } else if value.group.serial != group.serial {
            Err(invalid!("the memory was allocated by another group"))
        } else {
            Ok(value.number)
        }
    }

    /// Collective over `group`. It completes this rank's operations first.
    pub fn free(&self, group: &Group, address: Address) -> Result<()> {
        let (team, own) = (group.team()?, self.number(group, address)?);
        let of_group = (group.serial, 0)..=(group.serial, u64::MAX);
        let may_be_null = (lock(&self.blocks).with_empty_parts.range(of_group).next()).is_some();
        let mut number = [own];
        if may_be_null {
            // Members that pass null learn from the others which allocation is meant.
            team.all_reduce_in_place(Op::Max, &mut number)?;
        }
        if number == [0] {
            return Ok(());
        }
        let (name, mut blocks) = ((group.serial, number[0]), lock(&self.blocks));
        let is_meant =
            |block: &Arc<Block>| own == name.1 || own == 0 && block.allocation.own().bytes() == 0;
        if !blocks.live.get(&name).is_some_and(is_meant) {
            return Err(invalid!("other members free another allocation"));
        }
        let block = blocks.live.remove(&name).expect("it was found above");
        RETIRED_BLOCKS.fetch_add(1, Release);
        blocks.with_empty_parts.remove(&name);
        for &rank in &blocks.mapped {
            if let Some(mapping) = block.mapping(rank) {
                self.map(rank).remove(mapping.start);
                PAGES.forget(block.part(mapping.member).target);
            }
        }
        drop(blocks);
        let block = Arc::into_inner(block).expect("no map holds it any more");
        raw::free(team, block.allocation)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        RETIRED_BLOCKS.fetch_add(1, Release);
    }
}
