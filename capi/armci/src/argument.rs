//! Checks of the numbers and pointers that C passes.

use std::ffi::c_int;

use farspan::Result;

/// A size or a count.
#[inline(always)]
pub fn size(name: &'static str, value: impl Into<i64>) -> Result<usize> {
    let value = value.into();
    usize::try_from(value).map_err(|_| invalid!("{name} is {value}, but must not be negative"))
}

/// A rank among `ranks`.
#[inline(always)]
pub fn rank(value: c_int, ranks: usize) -> Result<usize> {
    // A negative number becomes a huge one.
    if (value as usize) < ranks {
        Ok(value as usize)
    } else {
        Err(invalid!("there is no rank {value} among {ranks}"))
    }
}

#[inline(always)]
pub fn not_null<T>(name: &'static str, pointer: *mut T) -> Result<*mut T> {
    if pointer.is_null() {
        Err(invalid!("{name} is null"))
    } else {
        Ok(pointer)
    }
}

#[inline(always)]
fn aligned<T>(name: &'static str, pointer: *mut T, len: usize) -> Result<*mut T> {
    if len == 0 {
        Ok(std::ptr::dangling_mut())
    } else if pointer.is_aligned() {
        not_null(name, pointer)
    } else {
        Err(invalid!(
            "{name} is not aligned to {} bytes",
            align_of::<T>()
        ))
    }
}

/// An array that is read. It may be null if it is empty.
#[inline(always)]
pub unsafe fn array<'a, T>(name: &'static str, pointer: *mut T, len: usize) -> Result<&'a [T]> {
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(aligned(name, pointer, len)?, len) })
}

/// An array that is written. It may be null if it is empty.
#[inline(always)]
pub unsafe fn array_mut<'a, T>(
    name: &'static str,
    pointer: *mut T,
    len: usize,
) -> Result<&'a mut [T]> {
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts_mut(aligned(name, pointer, len)?, len) })
}

/// A single value that is written.
#[inline(always)]
pub unsafe fn output<'a, T>(name: &'static str, pointer: *mut T) -> Result<&'a mut T> {
    // SAFETY: the caller's promise.
    Ok(unsafe { &mut *aligned(name, pointer, 1)? })
}
