//! Telling whether a C program's pointer is into device memory, at no cost if it uses no GPU.
//!
//! Only the driver knows, and CUDA's runtime loads that at its first call, which may come at any
//! time. The dynamic linker appends each library to a list, so a null pointer at the end of that
//! list shows that nothing has been loaded since the driver was last found missing.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use cudarc::driver::sys::{self, CUpointer_attribute::*, CUresult};

use super::Device;
use super::driver::{self, cuda};
use crate::{Error, Result};

const MEMORY_TYPE_DEVICE: u32 = 2;

/// The start of `struct link_map`.
#[repr(C)]
struct LinkMap {
    _address_name_and_dynamic: [usize; 3],
    next: AtomicUsize,
}

static NOT_LAST: LinkMap = LinkMap {
    _address_name_and_dynamic: [0; 3],
    next: AtomicUsize::new(1),
};
/// A library that is never unloaded, and before which the list does not have the driver.
static LAST_SEEN: AtomicPtr<LinkMap> = AtomicPtr::new((&raw const NOT_LAST).cast_mut());
static DRIVER_IS_LOADED: AtomicBool = AtomicBool::new(false);

/// If this is false, the process has no device memory.
#[inline(always)]
pub(crate) fn driver_may_be_loaded() -> bool {
    // SAFETY: it is the static entry, or that of a library which is never unloaded.
    unsafe { &*LAST_SEEN.load(Acquire) }.next.load(Relaxed) != 0
}

/// The entry of the library that was loaded last, which from now on stays loaded.
fn pin_last_library() -> Option<*mut LinkMap> {
    unsafe extern "C" fn note(
        library: *mut libc::dl_phdr_info,
        _: usize,
        last: *mut c_void,
    ) -> c_int {
        // SAFETY: the linker passes a valid entry with a name, and `last` is the string below.
        unsafe { *last.cast::<CString>() = CStr::from_ptr((*library).dlpi_name).into() };
        0
    }
    let (mut name, mut entry) = (CString::default(), null_mut::<LinkMap>());
    // SAFETY: `note` gets the string that it expects. Nothing new is loaded, and the result of
    // `dlinfo` is writable.
    unsafe {
        libc::dl_iterate_phdr(Some(note), (&raw mut name).cast());
        let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let request = libc::RTLD_DI_LINKMAP;
        (!handle.is_null() && libc::dlinfo(handle, request, (&raw mut entry).cast()) == 0)
            .then_some(entry)
    }
}

fn driver_is_loaded() -> bool {
    if DRIVER_IS_LOADED.load(Acquire) {
        return true;
    }
    // This comes first, so a driver that is not found below is further down the list.
    let last = pin_last_library();
    let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
    // SAFETY: nothing new is loaded, so no initializer runs.
    match unsafe { libloading::os::unix::Library::open(Some(driver::LIBRARY), flags) } {
        Ok(library) => {
            library.into_raw();
            DRIVER_IS_LOADED.store(true, Release);
            true
        }
        Err(_) => {
            last.inspect(|&last| LAST_SEEN.store(last, Release));
            false
        }
    }
}

/// What managed memory, which the CPU and the GPU both reach, counts as.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Managed {
    /// For a C program's pointers. NWChem can take all its buffers from it, and uses them on the CPU.
    Host,
    Device,
}

/// The GPU and the extent of the allocation at `address`, if that is in device memory.
pub(crate) fn find_allocation(
    address: usize,
    managed: Managed,
) -> Result<Option<(&'static Device, Range<usize>)>> {
    if !driver_may_be_loaded() || !driver_is_loaded() {
        return Ok(None);
    }
    let (mut kind, mut ordinal, mut start, mut bytes) = (0_u32, 0_i32, 0_usize, 0_usize);
    let (mut context, mut is_managed) = (null_mut::<c_void>(), 0_u32);
    let mut attributes = [
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        CU_POINTER_ATTRIBUTE_CONTEXT,
        CU_POINTER_ATTRIBUTE_IS_MANAGED,
    ];
    let mut results = [
        (&raw mut kind).cast(),
        (&raw mut ordinal).cast(),
        (&raw mut start).cast(),
        (&raw mut bytes).cast(),
        (&raw mut context).cast(),
        (&raw mut is_managed).cast(),
    ];
    // SAFETY: the driver is loaded, each result has its attribute's type, and any address may be
    // asked about.
    let status = unsafe {
        let count = attributes.len() as u32;
        sys::cuPointerGetAttributes(
            count,
            attributes.as_mut_ptr(),
            results.as_mut_ptr(),
            address as u64,
        )
    };
    match status {
        CUresult::CUDA_SUCCESS if is_managed != 0 && managed == Managed::Host => return Ok(None),
        CUresult::CUDA_SUCCESS if kind == MEMORY_TYPE_DEVICE => {}
        CUresult::CUDA_SUCCESS
        | CUresult::CUDA_ERROR_NOT_INITIALIZED
        | CUresult::CUDA_ERROR_INVALID_VALUE => return Ok(None),
        // A driver that cannot start, or has ended, has no device memory either.
        // SAFETY: the driver is loaded, and the result is writable.
        _ if unsafe { cuda!(cuDeviceGetCount(&mut ordinal)) }.is_err() => return Ok(None),
        failure => return driver::check("cuPointerGetAttributes", failure).map(|()| None),
    }
    // A neighbour's window lies on its owner's GPU, but is mapped for this rank's.
    let device = Device::of_context(context).map_or_else(|| Device::open(ordinal as usize), Ok)?;
    if !context.is_null() && context != device.context.0 && is_managed == 0 {
        return Err(Error::invalid(format!(
            "the device memory at {address:#x} does not belong to the primary context of GPU {ordinal}"
        )));
    }
    Ok(Some((device, start..start + bytes)))
}
