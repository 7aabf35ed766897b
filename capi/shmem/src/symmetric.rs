//! From a symmetric address to the same place on another PE.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use farspan::raw::{AddressMap, Allocation, Mapping, Place};
use farspan::{Error, Result};

/// Objects never share a cache line, since different PEs hammer on different flags and counters.
pub const GRANULE: usize = 64;

/// How far into each PE's part of its allocation a region starts.
pub enum Starts {
    AtZero,
    /// At the first multiple of this among that PE's addresses.
    Aligned(usize),
    /// At 0, but the region is globals, and these PEs, ascending, run another executable.
    NotOn(Box<[usize]>),
}

/// Local memory that has a counterpart on the other PEs.
pub struct Region {
    pub allocation: Allocation,
    /// The same on every PE, and different for every region.
    pub number: usize,
    pub starts: Starts,
    /// For each granule of a pool, a number that all the granules of one object have, and no others.
    /// Empty for any other region.
    pub objects: Box<[AtomicU16]>,
}

impl Region {
    /// `None` if `pe` has no counterpart. A PE that does not exist is left to the operation to refuse.
    #[cold]
    fn start_on(&self, pe: usize) -> Option<usize> {
        match &self.starts {
            Starts::AtZero => Some(0),
            Starts::Aligned(alignment) => {
                let first = self.allocation.address_at(pe).unwrap_or(0);
                Some(first.next_multiple_of(*alignment) - first)
            }
            Starts::NotOn(others) => others.binary_search(&pe).is_err().then_some(0),
        }
    }
}

/// A symmetric address.
#[derive(Clone, Copy)]
pub struct Location<'a> {
    region: &'a Region,
    /// From the start of the region.
    pub offset: usize,
    /// To the end of the region.
    room: usize,
}

impl<'a> Location<'a> {
    #[inline(always)]
    fn offset_on(self, pe: usize) -> Option<usize> {
        match self.region.starts {
            Starts::AtZero => Some(self.offset),
            _ => Some(self.offset + self.region.start_on(pe)?),
        }
    }

    /// Its counterpart on `pe` of the world.
    #[inline(always)]
    pub fn on(self, pe: usize) -> Result<Place<'a>> {
        let allocation = &self.region.allocation;
        match self.offset_on(pe) {
            Some(offset) => Ok(allocation.target(pe)?.at(offset)),
            None => Err(different_executables(allocation, pe)),
        }
    }

    /// The same as a pointer, if that PE shares this one's memory. It may be a device pointer.
    pub fn pointer_on(self, pe: usize) -> Option<*mut u8> {
        let allocation = &self.region.allocation;
        let on_device = || {
            Some(std::ptr::without_provenance_mut(
                allocation.device_ptr(pe)? as usize
            ))
        };
        let first = allocation.target(pe).ok()?.mapped().or_else(on_device)?;
        Some(first.wrapping_add(self.offset_on(pe)?))
    }

    #[inline(always)]
    pub fn is_on_device(self) -> bool {
        self.region.allocation.own().is_on_device()
    }

    /// Refuses device memory, for a word that the CPU has to watch.
    #[inline(always)]
    pub fn check_on_host(self) -> Result<()> {
        if self.is_on_device() {
            return Err(invalid!(
                "the variable is in device memory, where only shmemx_signal_wait_until_on_stream \
                 can wait for it: take it from shmem_malloc"
            ));
        }
        Ok(())
    }

    /// A number for it that is the same on every PE, if all have a counterpart.
    pub fn name(self) -> Option<u64> {
        let name = (self.region.number as u64).rotate_right(24) ^ self.offset as u64;
        (!matches!(self.region.starts, Starts::NotOn(_))).then_some(name)
    }

    /// The number of the region that a result of [`name`](Self::name) lies in.
    pub fn region_of(name: u64) -> usize {
        (name >> 40) as usize
    }

    /// Whether it is in a pool, and the bytes from `below` it to `above` it are not in one object.
    #[inline(always)]
    pub fn leaves_object(self, below: usize, above: usize) -> bool {
        let (first, end) = (self.offset.wrapping_sub(below), self.offset + above);
        let object = |at: usize| Some(self.region.objects.get(at / GRANULE)?.load(Relaxed));
        first % GRANULE + below + above > GRANULE && object(first) != object(end - 1)
    }

    /// Records that `bytes` of a pool, from here on, have become an object or ceased to be one.
    pub fn mark_object(self, bytes: usize, is_live: bool) {
        let first = self.offset / GRANULE;
        let number = if is_live { first as u16 + 1 } else { 0 };
        let granules = &self.region.objects[first..first + bytes / GRANULE];
        granules.iter().for_each(|one| one.store(number, Relaxed));
    }
}

#[inline(always)]
fn different_executables(globals: &Allocation, pe: usize) -> Error {
    invalid!(
        "PE {} and PE {pe} run different executables, so their globals and statics are not \
         symmetric: use the symmetric heap",
        globals.own().world_rank()
    )
}

/// The executable's globals, and the regions of the heap.
pub struct SymmetricMemory {
    pub regions: AddressMap<Region, 4096>,
    /// The executable's constants, which are equal on every PE that runs it.
    pub constants: Vec<Range<usize>>,
    /// The PEs that run another executable, ascending.
    pub other_programs: Vec<usize>,
}

impl SymmetricMemory {
    pub fn insert(&self, addresses: Range<usize>, region: Region) {
        self.regions.insert(Mapping {
            start: addresses.start,
            bytes: addresses.len(),
            member: 0,
            value: Arc::new(region),
        });
    }

    #[inline(always)]
    pub fn find(&self, address: usize) -> Option<Location<'_>> {
        let found = self.regions.find(address)?;
        let offset = address - found.start;
        Some(Location {
            region: found.value,
            offset,
            room: found.bytes - offset,
        })
    }

    /// [`find`](Self::find), for an address that has to be symmetric.
    #[inline(always)]
    pub fn locate(&self, address: usize) -> Result<Location<'_>> {
        self.find(address).ok_or_else(|| not_symmetric(address))
    }

    /// Fails unless `bytes` at `address` are symmetric, and locates them if there are any.
    #[inline(always)]
    pub fn check(&self, address: usize, bytes: usize) -> Result<Option<Location<'_>>> {
        if bytes == 0 {
            return Ok(None);
        }
        let location = self.locate(address)?;
        if bytes > location.room || location.leaves_object(0, bytes) {
            return Err(invalid!(
                "{bytes} bytes at {address:#x} reach past the end of a symmetric object"
            ));
        }
        Ok(Some(location))
    }

    /// Whether `bytes` at `address` are a constant that `pe` has too.
    pub fn is_constant(&self, address: usize, bytes: usize, pe: usize) -> bool {
        let holds = |range: &Range<usize>| range.contains(&address) && bytes <= range.end - address;
        self.constants.iter().any(holds) && self.other_programs.binary_search(&pe).is_err()
    }
}

#[inline(always)]
pub fn not_symmetric(address: usize) -> Error {
    invalid!(
        "the address {address:#x} is not symmetric: it is neither in the symmetric heap nor a \
         writable global or static of the executable"
    )
}
