//! The border with C: how a call is exported, and what becomes of its errors.

use std::ffi::c_int;
use std::fmt::Debug;
use std::io::Write;

use farspan::Error;
use farspan::raw::mpi::{self, Comm};

use crate::group::mpi_world;
use crate::library::Library;

/// Exports each function under its own name, and under that name after `$prefix` for profilers.
///
/// Its expression gives a `Result`, and may use `?`. An error or a panic ends the job. With
/// `unsafe` before the prefix, the expressions may follow the arguments' raw pointers. A condition
/// after `unless` is tried first, without the set-up that errors need: if it holds, the call is done.
macro_rules! exports {
    (unsafe $prefix:literal: $(
        fn $name:ident($($parameters:tt)*) $(-> $answer:ty)? = $body:expr $(, unless $done:expr)?;
    )*) => {
        exports! { $prefix: $(
            fn $name($($parameters)*) $(-> $answer)? = {
                // SAFETY: each pointer is null, or has the extent and lifetime that the header asks for.
                unsafe { $body }
            } $(, unless {
                // SAFETY: each pointer is null, or has the extent that the header asks for.
                unsafe { $done }
            })?;
        )* }
    };
    ($prefix:literal: $(
        fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $answer:ty)?
            = $body:expr $(, unless $done:expr)?;
    )*) => {$(
        #[allow(clippy::too_many_arguments, clippy::redundant_closure_call)]
        const _: () = {
            $(#[inline(never)] #[doc = stringify!($done)])?
            unsafe extern "C" fn call($($argument: $type),*) $(-> $answer)? {
                // The copies keep the arguments in registers on the path of a success.
                macro_rules! fail {
                    ($error:expr) => {
                        $crate::export::fail(
                            stringify!($name),
                            &[$((stringify!($argument), &{ $argument })),*],
                            $error,
                        )
                    };
                }
                // A `Result` that left the closure would be copied whole, which takes as long as a
                // short transfer.
                let attempt = move || match (move || -> farspan::Result<_> { $body })() {
                    Ok(value) => value,
                    Err(error) => fail!(Some(error)),
                };
                match std::panic::catch_unwind(std::panic::AssertUnwindSafe(attempt)) {
                    Ok(value) => {
                        let answer = $crate::export::Answer::answer(value);
                        // Not knowing the answer, the entry jumps here, and needs no frame for that.
                        $(let answer = std::hint::black_box(answer); _ = stringify!($done);)?
                        answer
                    }
                    Err(_) => fail!(None),
                }
            }

            #[unsafe(export_name = stringify!($name))]
            unsafe extern "C" fn public($($argument: $type),*) $(-> $answer)? {
                $(if $done { return 0; } std::hint::cold_path();)?
                // SAFETY: `call` has the contract of this function, which is the header's.
                unsafe { call($($argument),*) }
            }

            #[unsafe(export_name = concat!($prefix, stringify!($name)))]
            unsafe extern "C" fn profiled($($argument: $type),*) $(-> $answer)? {
                $(if $done { return 0; } std::hint::cold_path();)?
                // SAFETY: `call` has the contract of this function, which is the header's.
                unsafe { call($($argument),*) }
            }
        };
    )*};
}

/// What C gets for a success.
pub trait Answer<C> {
    fn answer(self) -> C;
}

impl<T> Answer<T> for T {
    #[inline(always)]
    fn answer(self) -> T {
        self
    }
}

impl Answer<c_int> for () {
    #[inline(always)]
    fn answer(self) -> c_int {
        0
    }
}

/// Reports a call that failed, or without an `error` one that panicked, and ends the job.
#[cold]
pub fn fail(call: &str, arguments: &[(&str, &dyn Debug)], error: Option<Error>) -> ! {
    let arguments: Vec<String> = arguments
        .iter()
        .map(|(name, value)| format!("{}={value:?}", name.trim_start_matches('_')))
        .collect();
    let cause = error.map_or("internal error".to_owned(), |error| error.to_string());
    abort(&format!("{call}({}): {cause}", arguments.join(", ")), 1)
}

/// Prints `message` and ends every rank, with `code` unless that would read as a success.
pub fn abort(message: &str, code: c_int) -> ! {
    let rank = match Library::get() {
        Ok(library) => Some(library.team().rank()),
        Err(_) => mpi_world().and_then(Comm::rank).ok(),
    };
    let rank = rank.map_or(String::new(), |rank| format!("rank {rank}: "));
    // One write, so that the lines of different ranks do not mix.
    let _ = std::io::stderr().write_all(format!("farspan: {rank}{message}\n").as_bytes());
    mpi::end_job(if code % 256 == 0 { 1 } else { code })
}
