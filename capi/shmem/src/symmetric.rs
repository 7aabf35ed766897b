//! From a symmetric address to the same place on another PE.

use std::ops::Range;
use std::sync::Arc;

use farspan::raw::{AddressMap, Allocation, Mapping, Place};
use farspan::{Error, Result};

/// Local memory that has a counterpart on every PE.
pub struct Region {
    pub allocation: Allocation,
    /// For each PE, how far into its allocation the region starts. Empty unless the region is
    /// aligned to more than a page.
    pub skews: Box<[usize]>,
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
    fn offset_on(self, pe: usize) -> usize {
        self.offset + self.region.skews.get(pe).copied().unwrap_or(0)
    }

    /// Its counterpart on `pe` of the world.
    #[inline(always)]
    pub fn on(self, pe: usize) -> Result<Place<'a>> {
        Ok(self.region.allocation.target(pe)?.at(self.offset_on(pe)))
    }

    /// The same as a pointer, if that PE shares this one's memory.
    pub fn pointer_on(self, pe: usize) -> Option<*mut u8> {
        let first = self.region.allocation.target(pe).ok()?.mapped()?;
        Some(first.wrapping_add(self.offset_on(pe)))
    }
}

/// The executable's globals, and the regions of the heap.
pub struct SymmetricMemory {
    pub regions: AddressMap<Region, 4096>,
    /// The executable's constants, which are equal on every PE.
    pub constants: Vec<Range<usize>>,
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

    /// Fails unless `bytes` at `address` are symmetric.
    #[inline]
    pub fn check(&self, address: usize, bytes: usize) -> Result<()> {
        if bytes != 0 && bytes > self.locate(address)?.room {
            return Err(invalid!(
                "{bytes} bytes at {address:#x} reach past the end of symmetric memory"
            ));
        }
        Ok(())
    }

    pub fn is_constant(&self, address: usize, bytes: usize) -> bool {
        let holds = |range: &Range<usize>| range.contains(&address) && bytes <= range.end - address;
        self.constants.iter().any(holds)
    }
}

#[cold]
pub fn not_symmetric(address: usize) -> Error {
    invalid!(
        "the address {address:#x} is not symmetric: it is neither in the symmetric heap nor a \
         writable global or static of the executable"
    )
}
