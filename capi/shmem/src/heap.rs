//! The symmetric heap. A large object is an allocation of its own, and small ones share pools.

use std::collections::{BTreeMap, HashMap};
use std::ptr::null_mut;

use farspan::raw::{self, Contents};
use farspan::{Error, Op, Result};

use crate::call::Call;
use crate::library::Library;
use crate::lock;
use crate::pool::FreeSpace;
use crate::symmetric::Region;

const POOL_BYTES: usize = 2 << 20;
const LARGEST_POOLED: usize = POOL_BYTES / 8;
/// Every allocation starts on one.
const PAGE: usize = 4096;
/// Objects never share a cache line, since different PEs hammer on different flags and counters.
const GRANULE: usize = 64;
/// The distance between the positions of regions, so that the gaps of two pools never merge.
const SPACING: usize = 2 * POOL_BYTES;

#[derive(Clone, Copy)]
struct Object {
    /// The same on every PE: `SPACING` times its region's number, plus its offset.
    position: usize,
    bytes: usize,
    pooled: bool,
}

#[derive(Default)]
pub struct Heap {
    regions: BTreeMap<usize, Box<Region>>,
    regions_made: usize,
    free: FreeSpace,
    /// By address.
    objects: HashMap<usize, Object>,
}

impl Heap {
    /// Collective. Returns the position of a new region.
    fn add_region(
        &mut self,
        library: &Library,
        bytes: usize,
        alignment: usize,
        contents: Contents,
    ) -> Result<usize> {
        let world = library.world();
        let slack = alignment.saturating_sub(PAGE);
        let allocation = raw::allocate(world, bytes.saturating_add(slack), contents)?;
        let first = allocation.as_ptr().expose_provenance();
        let start = first.next_multiple_of(alignment);
        let mut skews = Vec::new();
        if slack != 0 {
            skews.resize(world.size(), 0);
            world.fcollect(&[start - first], &mut skews)?;
        }
        self.regions_made += 1;
        let region = Box::new(Region {
            start,
            bytes,
            allocation,
            skews: skews.into(),
        });
        let region = self.regions.entry(self.regions_made).or_insert(region);
        // SAFETY: it is boxed, and `release` takes it out of the map.
        unsafe { library.pages.insert(region) };
        Ok(self.regions_made * SPACING)
    }

    /// Collective.
    fn release(&mut self, library: &Library, number: usize) -> Result<()> {
        let region = self.regions.remove(&number).expect("a live region");
        library.pages.remove(&region);
        raw::free(library.world(), region.allocation)
    }

    /// Collective.
    pub fn release_all(&mut self, library: &Library) -> Result<()> {
        while let Some(&number) = self.regions.keys().next() {
            self.release(library, number)?;
        }
        Ok(())
    }

    /// Collective. Null on every PE if there is no room.
    fn allocate(
        &mut self,
        call: &Call,
        bytes: usize,
        alignment: usize,
        contents: Contents,
    ) -> *mut u8 {
        let library = Library::get(call);
        let pooled = bytes <= LARGEST_POOLED && alignment <= PAGE;
        let bytes = if pooled {
            bytes.next_multiple_of(GRANULE)
        } else {
            bytes
        };
        let alignment = alignment.max(GRANULE);
        let mut find_room = || {
            if !pooled {
                return self.add_region(library, bytes, alignment, contents);
            }
            loop {
                if let Some(position) = self.free.take(bytes, alignment, GRANULE) {
                    return Ok(position);
                }
                let pool = self.add_region(library, POOL_BYTES, PAGE, Contents::Any)?;
                self.free.give(pool..pool + POOL_BYTES);
            }
        };
        let position = match find_room() {
            Err(error @ Error::OutOfMemory(_)) => {
                library.debug(call, error);
                return null_mut();
            }
            outcome => call.check(outcome),
        };
        let address = self.regions[&(position / SPACING)].start + position % SPACING;
        self.objects.insert(
            address,
            Object {
                position,
                bytes,
                pooled,
            },
        );
        let object = std::ptr::with_exposed_provenance_mut::<u8>(address);
        if pooled && contents == Contents::Zero {
            // SAFETY: the object is new, and no PE uses it before the barrier that follows.
            unsafe { object.write_bytes(0, bytes) };
        }
        object
    }

    fn object(&self, call: &Call, address: *mut u8) -> Object {
        *self.objects.get(&address.addr()).unwrap_or_else(|| {
            call.fail(format_args!(
                "{address:p} is not a live object of the symmetric heap"
            ))
        })
    }

    /// Collective, once no PE uses the object.
    fn free(&mut self, call: &Call, address: *mut u8) {
        let Object {
            position,
            bytes,
            pooled,
        } = self.object(call, address);
        self.objects.remove(&address.addr());
        if pooled {
            let gap = self.free.give(position..position + bytes);
            // One empty pool stays, for a program that allocates and frees in a loop.
            if gap.len() < POOL_BYTES || self.free.count(POOL_BYTES) == 1 {
                return;
            }
            self.free.remove(gap);
        }
        call.check(self.release(Library::get(call), position / SPACING));
    }
}

/// A barrier, which ends the job unless all PEs give the same arguments: their heaps would differ
/// from then on, and puts would land in the wrong objects.
fn agree(call: &Call, object: Option<Object>, bytes: usize, alignment: usize) {
    let world = Library::get(call).world();
    let position = object.map_or(0, |object| object.position);
    let mut extremes = [position, !position, bytes, !bytes, alignment, !alignment];
    call.check(world.fence_all());
    call.check(world.all_reduce_in_place(Op::Max, &mut extremes));
    match [0, 2, 4].map(|at| (!extremes[at + 1], extremes[at])) {
        [(least, most), ..] if least != most => call.fail("the PEs name different objects"),
        [_, (least, most), _] if least != most => call.fail(format_args!(
            "the PEs give different sizes, from {least} to {most} bytes"
        )),
        [.., (least, most)] if least != most => call.fail(format_args!(
            "the PEs give different alignments, from {least} to {most}"
        )),
        _ => {}
    }
}

fn allocate(call: &Call, bytes: usize, alignment: usize, contents: Contents) -> *mut u8 {
    let library = Library::get(call);
    if bytes == 0 {
        return null_mut();
    }
    agree(call, None, bytes, alignment);
    let object = lock(&library.heap).allocate(call, bytes, alignment, contents);
    if contents == Contents::Zero {
        call.check(library.world().sync());
    }
    object
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_malloc(call: &Call, bytes: usize) -> *mut u8 {
    allocate(call, bytes, GRANULE, Contents::Any)
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_calloc(call: &Call, count: usize, bytes: usize) -> *mut u8 {
    allocate(call, count.saturating_mul(bytes), GRANULE, Contents::Zero)
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_align(call: &Call, alignment: usize, bytes: usize) -> *mut u8 {
    if !alignment.is_power_of_two() {
        Library::get(call).debug(call, format_args!("{alignment} is not a power of two"));
        return null_mut();
    }
    allocate(call, bytes, alignment, Contents::Any)
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_free(call: &Call, address: *mut u8) {
    if !address.is_null() {
        let mut heap = lock(&Library::get(call).heap);
        agree(call, Some(heap.object(call, address)), 0, 0);
        heap.free(call, address);
    }
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_realloc(call: &Call, address: *mut u8, bytes: usize) -> *mut u8 {
    if address.is_null() {
        return farspan_shmem_malloc(call, bytes);
    }
    if bytes == 0 {
        farspan_shmem_free(call, address);
        return null_mut();
    }
    let library = Library::get(call);
    let mut heap = lock(&library.heap);
    let old = heap.object(call, address);
    agree(call, Some(old), bytes, GRANULE);
    if (old.bytes / 2..=old.bytes).contains(&bytes) {
        return address;
    }
    let moved = heap.allocate(call, bytes, GRANULE, Contents::Any);
    if moved.is_null() {
        return if bytes < old.bytes { address } else { moved };
    }
    // SAFETY: two live objects, each at least this long.
    unsafe { moved.copy_from_nonoverlapping(address, bytes.min(old.bytes)) };
    call.check(library.world().sync());
    heap.free(call, address);
    moved
}
