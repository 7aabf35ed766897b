//! Allocation. Each routine returns null on every PE if there is no room.

use std::ptr::{null_mut, with_exposed_provenance_mut};

use farspan::raw::{Contents, lock};
use farspan::{Error, Result};

use crate::call::Call;
use crate::heap::{Heap, Object};
use crate::library::Library;
use crate::symmetric::GRANULE;

fn unless_full(call: &Call, outcome: Result<Object>) -> Result<Option<Object>> {
    match outcome {
        Err(error @ Error::OutOfMemory(_)) => Library::get()?.debug(call, error),
        outcome => return outcome.map(Some),
    }
    Ok(None)
}

fn allocate(call: &Call, bytes: usize, alignment: usize, contents: Contents) -> Result<*mut u8> {
    let library = Library::get()?;
    if bytes == 0 {
        return Ok(null_mut());
    }
    let mut heap = lock(&library.heap);
    heap.agree(None, bytes, alignment)?;
    let outcome = heap.allocate(&library.memory, bytes, alignment, contents);
    let Some(object) = unless_full(call, outcome)? else {
        return Ok(null_mut());
    };
    let first = with_exposed_provenance_mut::<u8>(object.address);
    if contents == Contents::Zero {
        if object.is_pooled {
            // SAFETY: the object is new, and no PE uses it before the rendezvous that follows.
            unsafe { first.write_bytes(0, object.bytes) };
        }
        library.world().sync()?;
    }
    Ok(first)
}

fn allocate_on_device(call: &Call, bytes: usize) -> Result<*mut u8> {
    let library = Library::get()?;
    if bytes == 0 {
        return Ok(null_mut());
    }
    let mut heap = lock(&library.heap);
    heap.agree(None, bytes, GRANULE)?;
    let outcome =
        (library.open_gpu()).and_then(|gpu| heap.allocate_on_device(&library.memory, gpu, bytes));
    let address = unless_full(call, outcome)?.map_or(0, |object| object.address);
    Ok(std::ptr::without_provenance_mut(address))
}

fn release(library: &Library, heap: &mut Heap, object: Object) -> Result<()> {
    match heap.free(&library.memory, object)? {
        Some(region) => library.active_sets.forget(&library.teams, region),
        None => Ok(()),
    }
}

fn free(address: *mut u8) -> Result<()> {
    if address.is_null() {
        return Ok(());
    }
    let library = Library::get()?;
    let mut heap = lock(&library.heap);
    let object = heap.object(address.addr())?;
    heap.agree(Some(object), 0, 0)?;
    release(library, &mut heap, object)
}

fn resize(call: &Call, address: *mut u8, bytes: usize) -> Result<*mut u8> {
    let library = Library::get()?;
    let mut heap = lock(&library.heap);
    let old = heap.object(address.addr())?;
    if library.memory.locate(old.address)?.is_on_device() {
        return Err(invalid!(
            "{address:p} is in device memory, which cannot be resized"
        ));
    }
    heap.agree(Some(old), bytes, GRANULE)?;
    if (old.bytes / 2..=old.bytes).contains(&bytes) {
        return Ok(address);
    }
    let outcome = heap.allocate(&library.memory, bytes, GRANULE, Contents::Any);
    let Some(new) = unless_full(call, outcome)? else {
        return Ok(if bytes < old.bytes {
            address
        } else {
            null_mut()
        });
    };
    let moved = with_exposed_provenance_mut::<u8>(new.address);
    // SAFETY: they are two live objects, each at least this long.
    unsafe { moved.copy_from_nonoverlapping(address, bytes.min(old.bytes)) };
    library.world().sync()?;
    release(library, &mut heap, old).map(|()| moved)
}

entries! {
    fn malloc(call, bytes: usize) -> *mut u8 = allocate(call, bytes, GRANULE, Contents::Any);
    fn malloc_device(call, bytes: usize) -> *mut u8 = allocate_on_device(call, bytes);
    fn calloc(call, count: usize, bytes: usize) -> *mut u8
        = allocate(call, count.saturating_mul(bytes), GRANULE, Contents::Zero);
    fn align(call, alignment: usize, bytes: usize) -> *mut u8 = {
        if alignment.is_power_of_two() {
            return allocate(call, bytes, alignment, Contents::Any);
        }
        Library::get()?.debug(call, format_args!("{alignment} is not a power of two"));
        Ok(null_mut())
    };
    fn free(call, address: *mut u8) = free(address);
    fn realloc(call, address: *mut u8, bytes: usize) -> *mut u8 = match bytes {
        _ if address.is_null() => allocate(call, bytes, GRANULE, Contents::Any),
        0 => free(address).map(|()| null_mut()),
        _ => resize(call, address, bytes),
    };
}
