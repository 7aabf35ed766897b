//! The long blocks of `ARMCI_Malloc_local`, which direct transfers use in place.
//!
//! Registering takes far longer than allocating, so blocks are cut from slabs that stay registered.
//! The state is the process's, since a block may be freed after `ARMCI_Finalize`.

use std::collections::{BTreeMap, HashMap};
use std::sync::{LazyLock, Mutex};

use farspan::raw::{self, FreeList, LocalMemory, lock};
use farspan::{Result, Team};

/// A cache line, which is also the widest vector.
pub const ALIGNMENT: usize = 64;
/// A longer block gets a slab of its own length.
const SLAB_BYTES: usize = 4 << 20;
/// The most memory in slabs that have no block.
const IDLE_BYTES: usize = 64 << 20;

static SLABS: LazyLock<Mutex<Slabs>> = LazyLock::new(Mutex::default);

struct Slab {
    memory: LocalMemory,
    bytes: usize,
    blocks: usize,
}

#[derive(Default)]
struct Slabs {
    by_start: BTreeMap<usize, Slab>,
    /// Addresses. A slab's last cache line is left out, so that the gaps of two never merge.
    gaps: FreeList,
    /// Each block's length, by its address.
    blocks: HashMap<usize, usize>,
    idle_bytes: usize,
}

/// A block, unless no transfer of the job would gain by it.
pub fn allocate(world: &Team, bytes: usize) -> Result<Option<*mut u8>> {
    if bytes < raw::IN_PLACE_BYTES || !raw::stages_unregistered(world) {
        return Ok(None);
    }
    let (bytes, slabs) = (bytes.next_multiple_of(ALIGNMENT), &mut *lock(&SLABS));
    let address = loop {
        if let Some(address) = slabs.gaps.take(bytes, ALIGNMENT) {
            break address;
        }
        let bytes = bytes.max(SLAB_BYTES);
        let memory = LocalMemory::new(bytes + ALIGNMENT)?;
        let (start, blocks) = (memory.as_ptr().addr(), 0);
        slabs.gaps.give(start..start + bytes);
        slabs.idle_bytes += bytes;
        (slabs.by_start).insert(
            start,
            Slab {
                memory,
                bytes,
                blocks,
            },
        );
    };
    let slab = slabs.by_start.range_mut(..=address).next_back();
    let (_, slab) = slab.expect("a gap lies in a slab");
    slabs.idle_bytes -= if slab.blocks == 0 { slab.bytes } else { 0 };
    slab.blocks += 1;
    slab.memory.lend_to(world);
    slabs.blocks.insert(address, bytes);
    Ok(Some(slab.memory.as_ptr().with_addr(address)))
}

/// Returns false if `address` is in no slab.
pub fn free(address: usize) -> Result<bool> {
    let slabs = &mut *lock(&SLABS);
    let slab = slabs.by_start.range_mut(..=address).next_back();
    let Some((&start, slab)) = slab.filter(|(start, slab)| address - **start < slab.bytes) else {
        return Ok(false);
    };
    let bytes = slabs.blocks.remove(&address);
    let bytes = bytes.ok_or_else(|| invalid!("no live local allocation starts there"))?;
    slabs.gaps.give(address..address + bytes);
    slab.blocks -= 1;
    if slab.blocks == 0 {
        slabs.idle_bytes += slab.bytes;
        slabs.trim(start);
    }
    Ok(true)
}

impl Slabs {
    /// Unmaps idle slabs until few enough are left. The one at `latest` is the likeliest to be
    /// used again, so it goes only if it is too long by itself.
    fn trim(&mut self, latest: usize) {
        let keeps_latest = self.by_start[&latest].bytes <= IDLE_BYTES;
        self.by_start.retain(|&start, slab| {
            let goes = slab.blocks == 0
                && self.idle_bytes > IDLE_BYTES
                && (start == latest) != keeps_latest;
            if goes {
                let whole = start..start + slab.bytes;
                self.gaps.cut(whole.clone(), whole);
                self.idle_bytes -= slab.bytes;
            }
            !goes
        });
    }
}
