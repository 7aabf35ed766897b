//! The functions that the C routines call, and the border with C.

use std::ffi::c_int;

use farspan::{Error, Result};

use crate::call::Call;
use crate::library::Library;

/// Exports each function with `farspan_shmem_` before its name. The first parameter is the `Call`.
///
/// Its expression gives a `Result`, and may use `?`. An error ends the job. After `unsafe:`, the
/// expressions may follow the arguments' raw pointers.
macro_rules! entries {
    (unsafe: $(fn $name:ident($($parameters:tt)*) $(-> $answer:ty)? = $body:expr;)*) => {
        entries! {$(
            fn $name($($parameters)*) $(-> $answer)? = {
                // SAFETY: each pointer has the extent and lifetime that OpenSHMEM asks for.
                unsafe { $body }
            };
        )*}
    };
    ($(
        fn $name:ident($call:ident $(, $argument:ident: $type:ty)* $(,)?) $(-> $answer:ty)? = $body:expr;
    )*) => {$(
        #[allow(clippy::too_many_arguments, clippy::redundant_closure_call)]
        const _: () = {
            #[unsafe(export_name = concat!("farspan_shmem_", stringify!($name)))]
            unsafe extern "C" fn entry($call: &$crate::call::Call, $($argument: $type),*) $(-> $answer)? {
                match (move || -> farspan::Result<_> { $body })() {
                    Ok(answer) => answer,
                    Err(error) => $crate::entries::fail($call, error),
                }
            }
        };
    )*};
}

mod collectives;
mod heap;
mod locks;
mod setup;
mod streams;
mod teams;
mod transfers;
mod waits;

unsafe extern "C" {
    /// In entries.c.in: what the C library has to do when this one first starts.
    safe fn farspan_shmem_first_start();
    /// There too: registers the exit handler that notes the status.
    safe fn farspan_shmem_ask_for_exit_status();
}

/// Prints the routine's name and `cause`, and ends the job.
#[cold]
#[inline(never)]
fn fail(call: &Call, cause: Error) -> ! {
    if let Some(library) = Library::running() {
        library.world().abort(&format!("{call}: {cause}"));
    }
    call.report(cause);
    std::process::exit(1)
}

/// What a routine returns if it did nothing, which is not an error.
const FAILED: c_int = -1;

/// A C array, which may be null if it is empty.
///
/// # Safety
/// Unless it is null, `first` leads to `len` elements that nothing writes for `'a`.
unsafe fn array<'a, T>(name: &'static str, first: *const T, len: usize) -> Result<&'a [T]> {
    // SAFETY: the pointer is not null, and so has `len` elements, or else `len` is 0.
    Ok(unsafe { std::slice::from_raw_parts(not_null(name, first.cast_mut(), len)?, len) })
}

/// As [`array()`], for writing.
///
/// # Safety
/// Unless it is null, `first` leads to `len` elements that nothing else uses for `'a`.
unsafe fn array_mut<'a, T>(name: &'static str, first: *mut T, len: usize) -> Result<&'a mut [T]> {
    // SAFETY: the pointer is not null, and so has `len` elements, or else `len` is 0.
    Ok(unsafe { std::slice::from_raw_parts_mut(not_null(name, first, len)?, len) })
}

fn not_null<T>(name: &'static str, first: *mut T, len: usize) -> Result<*mut T> {
    match len {
        0 => Ok(std::ptr::dangling_mut()),
        _ if first.is_null() => Err(invalid!("{name} is null")),
        _ => Ok(first),
    }
}
