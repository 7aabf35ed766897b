//! The symmetric heap. A large object is a region of its own, and small ones share pools.
//!
//! It deals in positions, which unlike addresses are the same on every PE: `SPACING` times a
//! region's number, plus an offset.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use farspan::cuda::Gpu;
use farspan::raw::{self, Allocation, Contents, FreeList};
use farspan::{Op, Result, Team};

use crate::symmetric::{GRANULE, Region, Starts, SymmetricMemory};

const POOL_BYTES: usize = 2 << 20;
const LARGEST_POOLED: usize = POOL_BYTES / 8;
/// Every allocation starts on one.
const PAGE: usize = 4096;
/// It is more than a pool, so that the gaps of two pools never merge.
const SPACING: usize = 2 * POOL_BYTES;

#[derive(Clone, Copy)]
pub struct Object {
    pub address: usize,
    pub bytes: usize,
    pub is_pooled: bool,
    position: usize,
}

pub struct Heap {
    world: Team,
    /// Once there has been an object in device memory.
    gpu: Option<Gpu>,
    /// The address of each region, by its number.
    regions: BTreeMap<usize, usize>,
    regions_made: usize,
    free: FreeList,
    /// By address.
    objects: HashMap<usize, Object>,
}

impl Heap {
    /// Its regions are numbered after the `globals`.
    pub fn new(world: &Team, globals: usize) -> Self {
        Self {
            world: world.clone(),
            gpu: None,
            regions: BTreeMap::new(),
            regions_made: globals,
            free: FreeList::default(),
            objects: HashMap::new(),
        }
    }

    /// Collective. Returns the position of a new region, which is a pool if it has `granules`.
    fn add_region(
        &mut self,
        memory: &SymmetricMemory,
        bytes: usize,
        alignment: usize,
        contents: Contents,
        granules: usize,
    ) -> Result<usize> {
        let slack = alignment.saturating_sub(PAGE);
        let (world, total) = (&self.world, bytes.saturating_add(slack));
        let (allocation, starts) = match slack {
            0 => (raw::allocate(world, total, contents)?, Starts::AtZero),
            _ => (
                raw::allocate_with_addresses(world, total, contents)?,
                Starts::Aligned(alignment),
            ),
        };
        let first = allocation.as_ptr().expose_provenance();
        let start = first.next_multiple_of(alignment);
        Ok(self.insert(memory, allocation, start..start + bytes, starts, granules))
    }

    /// Returns the position of the region, which has these `addresses` on this PE.
    fn insert(
        &mut self,
        memory: &SymmetricMemory,
        allocation: Allocation,
        addresses: Range<usize>,
        starts: Starts,
        granules: usize,
    ) -> usize {
        self.regions_made += 1;
        let region = Region {
            allocation,
            number: self.regions_made,
            starts,
            objects: (0..granules).map(|_| 0.into()).collect(),
        };
        self.regions.insert(self.regions_made, addresses.start);
        memory.insert(addresses, region);
        self.regions_made * SPACING
    }

    /// Collective. A zeroed object in device memory, of `bytes` that are not 0.
    pub fn allocate_on_device(
        &mut self,
        memory: &SymmetricMemory,
        gpu: &Gpu,
        bytes: usize,
    ) -> Result<Object> {
        let allocation = raw::allocate_on_device(self.gpu.insert(gpu.clone()), bytes)?;
        let address = allocation
            .device_ptr(self.world.rank())
            .expect("it has memory") as usize;
        let object = Object {
            address,
            bytes,
            is_pooled: false,
            position: self.insert(
                memory,
                allocation,
                address..address + bytes,
                Starts::AtZero,
                0,
            ),
        };
        self.objects.insert(address, object);
        Ok(object)
    }

    /// Collective.
    fn release(&mut self, memory: &SymmetricMemory, number: usize) -> Result<()> {
        let start = self.regions.remove(&number).expect("a live region");
        let region = memory.regions.remove(start).and_then(Arc::into_inner);
        let allocation = region.expect("the map held it").allocation;
        match self
            .gpu
            .as_ref()
            .filter(|_| allocation.own().is_on_device())
        {
            Some(gpu) => raw::free_on_device(gpu, allocation),
            None => raw::free(&self.world, allocation),
        }
    }

    /// Collective.
    pub fn release_all(&mut self, memory: &SymmetricMemory) -> Result<()> {
        while let Some(&number) = self.regions.keys().next() {
            self.release(memory, number)?;
        }
        Ok(())
    }

    /// Collective. If there is no room, it fails on every PE. A pooled object holds anything,
    /// whatever `contents` asks for.
    pub fn allocate(
        &mut self,
        memory: &SymmetricMemory,
        mut bytes: usize,
        alignment: usize,
        contents: Contents,
    ) -> Result<Object> {
        let is_pooled = bytes <= LARGEST_POOLED && alignment <= PAGE;
        let position = if is_pooled {
            bytes = bytes.next_multiple_of(GRANULE);
            loop {
                if let Some(position) = self.free.take(bytes, alignment) {
                    break position;
                }
                let granules = POOL_BYTES / GRANULE;
                let pool = self.add_region(memory, POOL_BYTES, PAGE, Contents::Any, granules)?;
                self.free.give(pool..pool + POOL_BYTES);
            }
        } else {
            self.add_region(memory, bytes, alignment, contents, 0)?
        };
        let object = Object {
            address: self.regions[&(position / SPACING)] + position % SPACING,
            bytes,
            is_pooled,
            position,
        };
        if is_pooled {
            memory.locate(object.address)?.mark_object(bytes, true);
        }
        self.objects.insert(object.address, object);
        Ok(object)
    }

    pub fn object(&self, address: usize) -> Result<Object> {
        let unknown = || invalid!("{address:#x} is not a live object of the symmetric heap");
        self.objects.get(&address).copied().ok_or_else(unknown)
    }

    /// Collective, once no PE uses the object. Returns the number of its region, if that goes too.
    pub fn free(&mut self, memory: &SymmetricMemory, object: Object) -> Result<Option<usize>> {
        self.objects.remove(&object.address);
        if object.is_pooled {
            memory
                .locate(object.address)?
                .mark_object(object.bytes, false);
            let gap = (self.free).give(object.position..object.position + object.bytes);
            // One empty pool stays, for a program that allocates and frees in a loop.
            if gap.len() < POOL_BYTES || self.free.count(POOL_BYTES) == 1 {
                return Ok(None);
            }
            self.free.cut(gap.clone(), gap);
        }
        let number = object.position / SPACING;
        self.release(memory, number).map(|()| Some(number))
    }

    /// A barrier, which fails unless all PEs give the same arguments: their heaps would differ
    /// from then on, and puts would land in the wrong objects.
    pub fn agree(&self, object: Option<Object>, bytes: usize, alignment: usize) -> Result<()> {
        let position = object.map_or(0, |object| object.position);
        let mut extremes = [position, !position, bytes, !bytes, alignment, !alignment];
        self.world.fence_all()?;
        self.world.all_reduce_in_place(Op::Max, &mut extremes)?;
        match [0, 2, 4].map(|at| (!extremes[at + 1], extremes[at])) {
            [(least, most), ..] if least != most => Err(invalid!("the PEs name different objects")),
            [_, (least, most), _] if least != most => Err(invalid!(
                "the PEs give different sizes, from {least} to {most} bytes"
            )),
            [.., (least, most)] if least != most => Err(invalid!(
                "the PEs give different alignments, from {least} to {most}"
            )),
            _ => Ok(()),
        }
    }
}
