//! Waiting for, and testing, this PE's own symmetric variables.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering};

use farspan::raw::{self, ElementType, Ticket};
use farspan::{Compare, Integer, Result, Team, Watch};

use super::{array, array_mut};
use crate::call::Call;
use crate::library::Library;

/// `enum query` in entries.c.in.
#[derive(Clone, Copy)]
#[repr(C)]
#[allow(dead_code, reason = "only C makes them")]
enum Query {
    WaitAll,
    WaitAny,
    WaitSome,
    TestAll,
    TestAny,
    TestSome,
}

/// Evaluates `$body` with `$T` as the type of the routine's variables.
macro_rules! with_type {
    ($call:expr, $T:ident => $body:expr) => {
        with_type!($call, $T => $body, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64)
    };
    ($call:expr, $T:ident => $body:expr, $($element:ident $type:ty),*) => {
        match $call.element() {
            $(Some(ElementType::$element) => {
                type $T = $type;
                $body
            })*
            other => unreachable!("{other:?} cannot be watched"),
        }
    };
}

/// Returns the world, whose default context the waits move along.
#[inline(always)]
fn check_words(call: &Call, words: *const u8, count: usize) -> Result<&'static Team> {
    let (library, bytes) = (Library::before_wait()?, call.bytes());
    if let Some(location) = library.memory.check(words.addr(), call.size_of(count)?)? {
        location.check_on_host()?;
    }
    if words.addr() & (bytes - 1) != 0 {
        return Err(invalid!("{words:p} is not aligned to {bytes} bytes"));
    }
    Ok(library.world())
}

#[inline(always)]
pub(super) fn comparison(cmp: c_int) -> Result<Compare> {
    use Compare::*;
    let known = [Eq, Ne, Gt, Ge, Lt, Le]
        .get((cmp as usize).wrapping_sub(1))
        .copied();
    known.ok_or_else(|| invalid!("cmp is {cmp}, which is none of the SHMEM_CMP_ constants"))
}

#[inline(always)]
fn condition<T: Integer>(
    call: &Call,
    words: *const u8,
    count: usize,
    cmp: c_int,
    value: T,
) -> Result<Watch<'static, T>> {
    let (compare, world) = (comparison(cmp)?, check_words(call, words, count)?);
    let words = std::ptr::slice_from_raw_parts(words.cast(), count);
    // SAFETY: the words are aligned and symmetric, and a program does not free what it waits for.
    Ok(unsafe { raw::watch(world, words, compare, value) })
}

entries! { unsafe:
    // It replaces `value` by what satisfied the condition.
    fn wait_until(call, word: *const u8, cmp: c_int, value: *mut u8) = with_type!(call, T => {
        let value = &mut *value.cast::<T>();
        *value = raw::wait_first(&condition(call, word, 1, cmp, *value)?)?;
        Ok(())
    });

    fn signal_fetch(call, word: *mut u64) -> u64 = {
        let world = check_words(call, word.cast(), 1)?;
        // A program may poll for the answer to a put that has not been sent yet.
        raw::test(world, Ticket::ALL)?;
        let value = AtomicU64::from_ptr(word).load(Ordering::Acquire);
        raw::saw(world, word);
        Ok(value)
    };

    // `values` has one entry, or `count` if `one_each`.
    fn watch(
        call, query: Query, words: *const u8, count: usize, indices: *mut usize,
        status: *const c_int, cmp: c_int, values: *const u8, one_each: c_int,
    ) -> usize = with_type!(call, T => {
        let value = if one_each == 0 { *values.cast::<T>() } else { 0 };
        let skipped: Vec<bool>;
        let mut watch = condition(call, words, count, cmp, value)?;
        if one_each != 0 {
            watch = watch.against(array("cmp_values", values.cast(), count)?)?;
        }
        if !status.is_null() {
            skipped = array("status", status, count)?.iter().map(|&entry| entry != 0).collect();
            watch = watch.skipping(&skipped)?;
        }
        let found = match query {
            Query::WaitAll => return watch.wait_all().map(|()| 1),
            Query::TestAll => return watch.test_all().map(usize::from),
            Query::WaitAny => return Ok(watch.wait_any()?.unwrap_or(usize::MAX)),
            Query::TestAny => return Ok(watch.test_any()?.unwrap_or(usize::MAX)),
            Query::WaitSome => watch.wait_some()?,
            Query::TestSome => watch.test_some()?,
        };
        array_mut("indices", indices, found.len())?.copy_from_slice(&found);
        Ok(found.len())
    });
}
