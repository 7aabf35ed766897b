//! The numbers and pointers that C passes, and their checks.

use std::ffi::{CStr, c_char, c_int};

use farspan::Result;

/// A [`farspan::Error::Invalid`] with a formatted message, which is made off the caller's fast path.
/// The variant is made inline: otherwise the compiler could not tell the result from an `Ok`.
macro_rules! invalid {
    ($($format:tt)*) => {
        farspan::Error::Invalid(farspan::raw::cold(move || format!($($format)*)))
    };
}

/// A buffer or a remote place, whose extent other arguments give.
pub type Address = *mut u8;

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

/// As [`not_null`], for what only the CPU touches.
#[inline(always)]
pub fn on_host<T>(name: &'static str, pointer: *mut T) -> Result<*mut T> {
    check_on_host(name, pointer).and_then(|()| not_null(name, pointer))
}

#[inline(always)]
pub fn check_on_host<T>(name: &'static str, pointer: *mut T) -> Result<()> {
    match farspan::raw::gpu_of(pointer.addr())? {
        Some(gpu) => Err(invalid!(
            "{name} is on GPU {gpu}, but this routine takes host memory"
        )),
        None => Ok(()),
    }
}

#[inline(always)]
fn aligned<T>(name: &'static str, pointer: *mut T, len: usize) -> Result<*mut T> {
    if len == 0 {
        Ok(std::ptr::dangling_mut())
    } else if pointer.is_aligned() {
        not_null(name, pointer)
    } else {
        let alignment = align_of::<T>();
        Err(invalid!("{name} is not aligned to {alignment} bytes"))
    }
}

/// An array that is read. It may be null if it is empty.
///
/// # Safety
/// Unless it is null, `pointer` leads to `len` elements that nothing writes for `'a`.
#[inline(always)]
pub unsafe fn array<'a, T>(name: &'static str, pointer: *mut T, len: usize) -> Result<&'a [T]> {
    // SAFETY: `aligned` refuses null and misaligned pointers, and any other has `len` elements.
    Ok(unsafe { std::slice::from_raw_parts(aligned(name, pointer, len)?, len) })
}

/// An array that is written. It may be null if it is empty.
///
/// # Safety
/// Unless it is null, `pointer` leads to `len` elements that nothing else uses for `'a`.
#[inline(always)]
pub unsafe fn array_mut<'a, T>(
    name: &'static str,
    pointer: *mut T,
    len: usize,
) -> Result<&'a mut [T]> {
    // SAFETY: `aligned` refuses null and misaligned pointers, and any other has `len` elements.
    Ok(unsafe { std::slice::from_raw_parts_mut(aligned(name, pointer, len)?, len) })
}

/// A parameter that the header declares as a pointer to one `T`. Only C makes them, so each is null
/// or valid, though perhaps not aligned, until its call returns.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Pointer<T>(*mut T);

impl<T: Copy> Pointer<T> {
    #[inline(always)]
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    #[inline(always)]
    pub fn read(self, name: &'static str) -> Result<T> {
        // SAFETY: a `Pointer` that is not null is valid.
        Ok(unsafe { not_null(name, self.0)?.read_unaligned() })
    }

    #[inline(always)]
    pub fn write(self, name: &'static str, value: T) -> Result<()> {
        // SAFETY: a `Pointer` that is not null is valid.
        unsafe { not_null(name, self.0)?.write_unaligned(value) };
        Ok(())
    }
}

impl<T> std::fmt::Debug for Pointer<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A parameter that the header declares as a string. Only C makes them, so each is null or valid.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    /// It reads no further than `prefix`, because Fortran pads its strings and does not end them.
    pub fn starts_with(self, prefix: &CStr) -> bool {
        // SAFETY: both are strings, and the comparison stops at their first difference.
        !self.0.is_null()
            && unsafe { libc::strncmp(self.0, prefix.as_ptr(), prefix.count_bytes()) } == 0
    }

    pub fn read(self) -> Option<String> {
        // SAFETY: a `Text` that is not null is a string.
        let text = (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) });
        Some(text?.to_string_lossy().into_owned())
    }
}

impl std::fmt::Debug for Text {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}
