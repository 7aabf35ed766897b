//! Allocation, and finding the allocation behind an address.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{c_char, c_int, c_long, c_ulong};
use std::sync::{Arc, Mutex};

use farspan::raw::{self, Allocation, Contents, Place, Target};
use farspan::{Op, Result, Team};

use crate::argument;
use crate::group::{Group, GroupHandle};
use crate::index::{Entry, Index};
use crate::library::{Library, lock};

/// A cache line, which is also the widest vector.
const LOCAL_ALIGNMENT: usize = 64;

/// What one collective call allocated.
struct Block {
    allocation: Allocation,
    group: Arc<Group>,
    /// Counts the allocations of the group from 1, so it is the same on every member.
    number: u64,
}

impl Block {
    fn part(&self, member: usize) -> Target<'_> {
        (self.allocation.target(member)).expect("an allocation has a part for each member")
    }

    fn empty_parts(&self) -> usize {
        let members = 0..self.allocation.ranks();
        members
            .filter(|&member| self.part(member).bytes() == 0)
            .count()
    }
}

/// A group's serial number, and a block's number in the group.
type Name = (usize, u64);

#[derive(Default)]
struct Blocks {
    /// Boxed, because indexes point to them.
    live: BTreeMap<Name, Box<Block>>,
    /// Those that some member knows only as a null pointer.
    with_empty_parts: BTreeSet<Name>,
    /// The ranks whose indexes are kept up. Most ranks of a large job are never addressed.
    indexed: BTreeSet<usize>,
}

struct Rank {
    index: Index,
    /// The address that this process uses for the start of the rank's arena: its own mapping on
    /// this node, and else the owner's.
    arena: usize,
}

pub struct Memory {
    ranks: Box<[Rank]>,
    blocks: Mutex<Blocks>,
}

/// One rank's part of an allocation, and the address by which the program knows it.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub target: Target<'a>,
    pub start: usize,
}

impl Memory {
    /// Collective.
    pub fn new(world: &Team) -> Result<Self> {
        let own = raw::arena_address(world);
        let mut arenas = vec![0; world.size()];
        world.fcollect(&[own], &mut arenas)?;
        let node = world.node_of(world.rank())?;
        let rank = |(rank, arena)| {
            let arena = if world.node_of(rank)? == node {
                own
            } else {
                arena
            };
            let index = Index::new();
            Ok(Rank { index, arena })
        };
        Ok(Self {
            ranks: arenas
                .into_iter()
                .enumerate()
                .map(rank)
                .collect::<Result<_>>()?,
            blocks: Mutex::default(),
        })
    }

    #[inline(always)]
    pub fn ranks(&self) -> usize {
        self.ranks.len()
    }

    /// The part of the world rank `target` that holds `address`.
    #[inline(always)]
    pub fn part(&self, address: *mut u8, target: c_int) -> Result<Part<'_>> {
        let (block, entry) = self.block(address, argument::rank(target, self.ranks())?)?;
        Ok(Part {
            target: block.allocation.target(entry.member)?,
            start: entry.start,
        })
    }

    /// What `address` stands for on the world rank `target`.
    #[inline(always)]
    pub fn place(&self, address: *mut u8, target: c_int) -> Result<Place<'_>> {
        let part = self.part(address, target)?;
        Ok(part.target.at(address.addr() - part.start))
    }

    #[inline(always)]
    fn block(&self, address: *mut u8, rank: usize) -> Result<(&Block, Entry)> {
        let entry = match self.ranks[rank].index.recall(address.addr()) {
            Some(entry) => entry,
            None => self.search(address, rank)?,
        };
        // SAFETY: an indexed block is live, and a program does not free one that it is addressing.
        Ok((unsafe { &*entry.block.cast() }, entry))
    }

    #[cold]
    fn search(&self, address: *mut u8, rank: usize) -> Result<Entry> {
        let search = || self.ranks[rank].index.search(address.addr());
        let first_search = || {
            self.start_index(rank);
            search()
        };
        search().or_else(first_search).ok_or_else(|| {
            invalid!("out of bounds: {address:p} is in no live allocation of rank {rank}")
        })
    }

    fn start_index(&self, rank: usize) {
        let mut blocks = lock(&self.blocks);
        if blocks.indexed.insert(rank) {
            let entries = blocks
                .live
                .values()
                .filter_map(|block| self.entry(block, rank));
            let mut entries: Vec<Entry> = entries.collect();
            entries.sort_unstable_by_key(|entry| entry.start);
            for entry in entries {
                self.ranks[rank].index.insert(entry);
            }
        }
    }

    /// Null for an empty part.
    fn address(&self, part: Target) -> usize {
        match part.bytes() {
            0 => 0,
            _ => self.ranks[part.world_rank()].arena + raw::arena_offset(part),
        }
    }

    /// The range that the world rank `rank` has in `block`, if any.
    fn entry(&self, block: &Block, rank: usize) -> Option<Entry> {
        let member = block.group.member(rank)?;
        let part = block.part(member);
        (part.bytes() != 0).then(|| Entry {
            start: self.address(part),
            bytes: part.bytes(),
            block: (&raw const *block).cast(),
            member,
        })
    }

    fn each_index(&self, blocks: &Blocks, block: &Block, visit: impl Fn(&Index, Entry)) {
        for &rank in &blocks.indexed {
            if let Some(entry) = self.entry(block, rank) {
                visit(&self.ranks[rank].index, entry);
            }
        }
    }

    /// Collective over `group`.
    fn allocate(&self, group: &Arc<Group>, bytes: usize, addresses: &mut [usize]) -> Result<()> {
        let team = group.team()?;
        let block = Box::new(Block {
            allocation: raw::allocate(team, bytes, Contents::Any)?,
            group: group.clone(),
            number: group.count_allocation(),
        });
        for (member, address) in addresses.iter_mut().enumerate() {
            *address = self.address(block.part(member));
        }
        let empty_parts = block.empty_parts();
        if empty_parts == team.size() {
            // No member could name it later.
            return raw::free(team, block.allocation);
        }
        let (name, mut blocks) = ((group.serial, block.number), lock(&self.blocks));
        if empty_parts != 0 {
            blocks.with_empty_parts.insert(name);
        }
        blocks.live.insert(name, block);
        self.each_index(&blocks, &blocks.live[&name], Index::insert);
        Ok(())
    }

    /// The number in `group` of the block whose own part starts at `address`; 0 for null.
    fn number(&self, group: &Group, address: *mut u8) -> Result<u64> {
        if address.is_null() {
            return Ok(0);
        }
        let team = group.team()?;
        let (block, Entry { start, .. }) = self.block(address, team.world_rank(team.rank())?)?;
        if start != address.addr() {
            Err(invalid!("the allocation starts at {start:#x}"))
        } else if block.group.serial != group.serial {
            Err(invalid!("the memory was allocated by another group"))
        } else {
            Ok(block.number)
        }
    }

    /// Collective over `group`.
    fn free(&self, group: &Group, address: *mut u8) -> Result<()> {
        let (team, own) = (group.team()?, self.number(group, address)?);
        let of_group = (group.serial, 0)..=(group.serial, u64::MAX);
        let mut number = [own];
        if lock(&self.blocks)
            .with_empty_parts
            .range(of_group)
            .next()
            .is_some()
        {
            // Members that pass null learn from the others which allocation is meant.
            team.all_reduce_in_place(Op::Max, &mut number)?;
        }
        if number == [0] {
            return Ok(());
        }
        let (name, mut blocks) = ((group.serial, number[0]), lock(&self.blocks));
        let is_meant =
            |block: &Block| own == name.1 || own == 0 && block.allocation.own().bytes() == 0;
        let block = blocks.live.get(&name).filter(|block| is_meant(block));
        let block = block.ok_or_else(|| invalid!("other members free another allocation"))?;
        self.each_index(&blocks, block, |index, entry| index.remove(entry.start));
        blocks.with_empty_parts.remove(&name);
        let block = blocks.live.remove(&name).expect("it was found above");
        drop(blocks);
        raw::free(team, block.allocation)
    }
}

unsafe fn allocate(addresses: *mut usize, bytes: c_long, group: &Arc<Group>) -> Result<()> {
    // SAFETY: the caller's promise.
    let addresses = unsafe { argument::array_mut("addresses", addresses, group.team()?.size())? };
    let bytes = argument::size("bytes", bytes)?;
    Library::get()?.memory.allocate(group, bytes, addresses)
}

fn free(address: *mut u8, group: &Group) -> Result<()> {
    Library::get()?.memory.free(group, address)
}

fn allocate_local(bytes: c_long) -> Result<*mut u8> {
    let (bytes, mut address) = (argument::size("bytes", bytes)?, std::ptr::null_mut());
    // SAFETY: the alignment is a power of two.
    match unsafe { libc::posix_memalign(&mut address, LOCAL_ALIGNMENT, bytes) } {
        0 => Ok(address.cast()),
        code => Err(std::io::Error::from_raw_os_error(code).into()),
    }
}

exports! { "P":
    fn ARMCI_Malloc(addresses: *mut usize, bytes: c_long) -> c_int
        = allocate(addresses, bytes, &Library::get()?.world);
    fn ARMCI_Malloc_memdev(addresses: *mut usize, bytes: c_long, _device: *const c_char) -> c_int
        = allocate(addresses, bytes, &Library::get()?.world);
    fn ARMCI_Malloc_group(addresses: *mut usize, bytes: c_long, group: GroupHandle) -> c_int
        = allocate(addresses, bytes, &group.find()?);
    fn ARMCI_Malloc_group_memdev(
        addresses: *mut usize, bytes: c_long, group: GroupHandle, _device: *const c_char,
    ) -> c_int = allocate(addresses, bytes, &group.find()?);
    fn ARMCI_Free(address: *mut u8) -> c_int = free(address, &Library::get()?.world);
    fn ARMCI_Free_memdev(address: *mut u8) -> c_int = free(address, &Library::get()?.world);
    fn ARMCI_Free_group(address: *mut u8, group: GroupHandle) -> c_int
        = free(address, &*group.find()?);

    fn ARMCI_Malloc_local(bytes: c_long) -> *mut u8 = allocate_local(bytes);
    fn ARMCI_Free_local(address: *mut u8) -> c_int = {
        libc::free(address.cast());
        Ok(())
    };

    // Told otherwise, Global Arrays would ask for access to memory from its own allocator.
    fn ARMCI_Uses_shm() -> c_int = Ok(1);
    fn ARMCI_Uses_shm_grp(_group: GroupHandle) -> c_int = Ok(1);
    // The figure sizes a heap in advance, and ours grows as it is used.
    fn ARMCI_Set_shm_limit(_bytes: c_ulong) = Ok(());
}
