//! Allocation, and finding the allocation behind an address.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use farspan::raw::{
    self, AddressMap, Allocation, Contents, Mapping, PageCache, PartAddresses, Place, Target, lock,
};
use farspan::{Op, Result, Team};

use crate::argument::{self, Address};
use crate::group::Group;

// SAFETY: `Memory::free` forgets each part that has been addressed, and finalizing clears all. A
// program neither frees what it is using, nor makes any call beside `ARMCI_Finalize`.
pub static PAGES: PageCache = unsafe { PageCache::new() };

/// What one collective call allocated.
pub struct Block {
    allocation: Allocation,
    group: Arc<Group>,
    /// Counts the allocations of the group from 1, so it is the same on every member.
    number: u64,
}

impl Block {
    fn part(&self, member: usize) -> Target<'_> {
        (self.allocation.target(member)).expect("an allocation has a part for each member")
    }
}

/// A group's serial number, and a block's number in the group.
type Name = (usize, u64);

#[derive(Default)]
struct Blocks {
    live: BTreeMap<Name, Arc<Block>>,
    /// Those that some member knows only as a null pointer.
    with_empty_parts: BTreeSet<Name>,
    /// The ranks whose maps are kept up to date. Most ranks of a large job are never addressed.
    mapped: BTreeSet<usize>,
}

pub struct Memory {
    /// By world rank.
    maps: Box<[AddressMap<Block>]>,
    addresses: PartAddresses,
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

impl Memory {
    /// Collective.
    pub fn new(world: &Team, new_map: fn() -> AddressMap<Block>) -> Result<Self> {
        Ok(Self {
            maps: (0..world.size()).map(|_| new_map()).collect(),
            addresses: PartAddresses::gather(world)?,
            blocks: Mutex::default(),
        })
    }

    /// The part of the world rank `target` that holds `address`.
    #[inline(always)]
    pub fn part(&self, address: usize, target: c_int) -> Result<Part<'_>> {
        let found = self.find(address, argument::rank(target, self.maps.len())?)?;
        Ok(Part {
            target: found.value.allocation.target(found.member)?,
            start: found.start,
        })
    }

    /// What `address` stands for on the world rank `target`.
    #[inline(always)]
    pub fn place(&self, address: Address, target: c_int) -> Result<Place<'_>> {
        let part = self.part(address.addr(), target)?;
        Ok(part.target.at(address.addr() - part.start))
    }

    #[inline(always)]
    fn find(&self, address: usize, rank: usize) -> Result<Mapping<&Block>> {
        match self.maps[rank].find(address) {
            Some(found) => Ok(found),
            None => self.map_and_find(address, rank),
        }
    }

    /// Fills the map of `rank`, if this is the first time that it is addressed.
    #[cold]
    fn map_and_find(&self, address: usize, rank: usize) -> Result<Mapping<&Block>> {
        let (map, mut blocks) = (&self.maps[rank], lock(&self.blocks));
        if blocks.mapped.insert(rank) {
            let live = blocks.live.values();
            let mut all: Vec<_> = live.filter_map(|block| self.mapping(block, rank)).collect();
            all.sort_unstable_by_key(|mapping| mapping.start);
            all.into_iter().for_each(|mapping| map.insert(mapping));
        }
        map.find(address).ok_or_else(|| {
            invalid!("out of bounds: {address:#x} is in no live allocation of rank {rank}")
        })
    }

    /// The range that the world rank `rank` has in `block`, if any.
    fn mapping(&self, block: &Arc<Block>, rank: usize) -> Option<Mapping<Arc<Block>>> {
        let member = block.group.member(rank)?;
        let part = block.part(member);
        (part.bytes() != 0).then(|| Mapping {
            start: self.addresses.of(part),
            bytes: part.bytes(),
            member,
            value: block.clone(),
        })
    }

    /// Collective over `group`.
    pub fn allocate(&self, group: Arc<Group>, bytes: usize, addresses: &mut [usize]) -> Result<()> {
        let team = group.team()?;
        let block = Block {
            allocation: raw::allocate(team, bytes, Contents::Any)?,
            group: group.clone(),
            number: group.count_allocation(),
        };
        for (member, address) in addresses.iter_mut().enumerate() {
            *address = self.addresses.of(block.part(member));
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
            if let Some(mapping) = self.mapping(&block, rank) {
                self.maps[rank].insert(mapping);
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
        blocks.with_empty_parts.remove(&name);
        for &rank in &blocks.mapped {
            if let Some(mapping) = self.mapping(&block, rank) {
                self.maps[rank].remove(mapping.start);
                PAGES.forget(block.part(mapping.member));
            }
        }
        drop(blocks);
        let block = Arc::into_inner(block).expect("no map holds it any more");
        raw::free(team, block.allocation)
    }
}
