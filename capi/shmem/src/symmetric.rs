//! From a symmetric address to the same place on another PE.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

use farspan::Result;
use farspan::raw::{Allocation, Place};

use crate::call::Call;

const PAGE_BITS: u32 = 12;
/// Pages in a leaf of the map, and leaves in the map: together, 48 bits of address.
const FAN_OUT: usize = 1 << 18;

/// Local memory that has a counterpart on every PE.
pub struct Region {
    /// It starts on a page.
    pub start: usize,
    pub bytes: usize,
    pub allocation: Allocation,
    /// For each PE, how far into its allocation the region starts. Empty unless the region is
    /// aligned to more than a page.
    pub skews: Box<[usize]>,
}

impl Region {
    #[inline(always)]
    pub fn skew(&self, pe: usize) -> usize {
        self.skews.get(pe).copied().unwrap_or(0)
    }

    /// The counterpart of `address` on `pe` of the world.
    #[inline(always)]
    pub fn place(&self, address: usize, pe: usize) -> Result<Place<'_>> {
        Ok(self
            .allocation
            .target(pe)?
            .at(address - self.start + self.skew(pe)))
    }

    /// The same as a pointer, if that PE shares this one's memory.
    pub fn pointer(&self, address: usize, pe: usize) -> Option<*mut u8> {
        let first = self.allocation.target(pe).ok()?.mapped()?;
        Some(first.wrapping_add(address - self.start + self.skew(pe)))
    }

    pub fn holds(&self, address: usize, bytes: usize) -> bool {
        bytes <= self.bytes && address - self.start <= self.bytes - bytes
    }
}

type Table<T> = [AtomicPtr<T>; FAN_OUT];

/// The region of every page. A look-up takes two loads and no lock, however many regions there
/// are and while another thread allocates. Only the touched parts of its tables take memory.
pub struct PageMap(Box<Table<Table<Region>>>);

fn empty_table<T>() -> Box<Table<T>> {
    // SAFETY: zeroed pointers are null.
    unsafe { Box::new_zeroed().assume_init() }
}

impl PageMap {
    pub fn new() -> Self {
        Self(empty_table())
    }

    #[inline(always)]
    pub fn find(&self, address: usize) -> Option<&Region> {
        let page = address >> PAGE_BITS;
        // SAFETY: leaves live as long as the map, and a region for as long as it is in the map.
        unsafe {
            let leaf = self
                .0
                .get(page / FAN_OUT)?
                .load(Ordering::Acquire)
                .as_ref()?;
            leaf[page % FAN_OUT].load(Ordering::Acquire).as_ref()
        }
    }

    /// The region of an address that has to be symmetric.
    #[inline(always)]
    pub fn expect(&self, call: &Call, address: usize) -> &Region {
        self.find(address)
            .unwrap_or_else(|| not_symmetric(call, address))
    }

    /// Ends the job unless `bytes` at `address` are symmetric.
    #[inline]
    pub fn check(&self, call: &Call, address: usize, bytes: usize) {
        if bytes != 0 && !self.expect(call, address).holds(address, bytes) {
            call.fail(format_args!(
                "{bytes} bytes at {address:#x} reach past the end of symmetric memory"
            ));
        }
    }

    /// Only one thread at a time changes the map.
    ///
    /// # Safety
    /// `region` stays in place until it is removed, or the map is dropped.
    pub unsafe fn insert(&self, region: &Region) {
        self.fill(region, std::ptr::from_ref(region).cast_mut());
    }

    pub fn remove(&self, region: &Region) {
        self.fill(region, null_mut());
    }

    fn fill(&self, region: &Region, entry: *mut Region) {
        for page in
            region.start >> PAGE_BITS..(region.start + region.bytes).div_ceil(1 << PAGE_BITS)
        {
            let leaf = &self.0[page / FAN_OUT];
            if leaf.load(Ordering::Relaxed).is_null() {
                leaf.store(Box::into_raw(empty_table()), Ordering::Release);
            }
            // SAFETY: it is not null, and lives as long as the map.
            let leaf = unsafe { &*leaf.load(Ordering::Relaxed) };
            leaf[page % FAN_OUT].store(entry, Ordering::Release);
        }
    }
}

impl Drop for PageMap {
    fn drop(&mut self) {
        for leaf in self
            .0
            .iter_mut()
            .map(AtomicPtr::get_mut)
            .filter(|leaf| !leaf.is_null())
        {
            // SAFETY: `fill` made it from a box.
            drop(unsafe { Box::from_raw(*leaf) });
        }
    }
}

#[cold]
pub fn not_symmetric(call: &Call, address: usize) -> ! {
    call.fail(format_args!(
        "the address {address:#x} is not symmetric: it is neither in the symmetric heap nor a \
         writable global or static of the executable"
    ))
}
