//! Waiting for, and testing, this PE's own symmetric variables.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering};

use farspan::raw::{self, ElementType, Ticket};
use farspan::{Compare, Integer, Result, Watch};

use crate::call::Call;
use crate::library::Library;
use crate::{array, array_mut};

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

fn check_words(call: &Call, words: *const u8, count: usize) -> &'static Library {
    let library = Library::get(call);
    library.pages.check(call, words.addr(), call.size_of(count));
    if words.addr() & (call.bytes() - 1) != 0 {
        call.fail(format_args!(
            "{words:p} is not aligned to {} bytes",
            call.bytes()
        ));
    }
    library
}

#[inline]
fn condition<T: Integer>(
    call: &Call,
    words: *const u8,
    count: usize,
    cmp: c_int,
    value: T,
) -> Watch<'static, T> {
    let compare = match cmp {
        1 => Compare::Eq,
        2 => Compare::Ne,
        3 => Compare::Gt,
        4 => Compare::Ge,
        5 => Compare::Lt,
        6 => Compare::Le,
        _ => call.fail(format_args!(
            "cmp is {cmp}, which is none of the SHMEM_CMP_ constants"
        )),
    };
    let world = check_words(call, words, count).world();
    // SAFETY: the words are aligned and symmetric, and the program does not free them meanwhile.
    unsafe {
        raw::watch(
            world,
            std::ptr::slice_from_raw_parts(words.cast(), count),
            compare,
            value,
        )
    }
}

/// Replaces `value` by what satisfied the condition.
#[unsafe(no_mangle)]
unsafe extern "C" fn farspan_shmem_wait_until(
    call: &Call,
    word: *const u8,
    cmp: c_int,
    value: *mut u8,
) {
    with_type!(call, T => {
        // SAFETY: the entry point's own variable.
        let value = unsafe { &mut *value.cast::<T>() };
        *value = call.check(raw::wait_first(&condition(call, word, 1, cmp, *value)));
    })
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_signal_fetch(call: &Call, word: *mut u64) -> u64 {
    // A program may poll for the answer to a put that is still held back.
    let world = check_words(call, word.cast(), 1).world();
    call.check(raw::test(world, Ticket::ALL));
    // SAFETY: it is aligned and symmetric.
    let value = unsafe { AtomicU64::from_ptr(word) }.load(Ordering::Acquire);
    raw::saw(world, word);
    value
}

/// # Safety
/// For the queries about some words, `indices` has room for all.
unsafe fn answer<T: Integer>(watch: Watch<T>, query: Query, indices: *mut usize) -> Result<usize> {
    let list = |found: Vec<usize>| {
        // SAFETY: the caller's promise.
        unsafe { array_mut(indices, found.len()) }.copy_from_slice(&found);
        found.len()
    };
    Ok(match query {
        Query::WaitAll => watch.wait_all().map(|()| 1)?,
        Query::TestAll => watch.test_all()?.into(),
        Query::WaitAny => watch.wait_any()?.unwrap_or(usize::MAX),
        Query::TestAny => watch.test_any()?.unwrap_or(usize::MAX),
        Query::WaitSome => list(watch.wait_some()?),
        Query::TestSome => list(watch.test_some()?),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farspan_shmem_watch(
    call: &Call,
    query: Query,
    words: *const u8,
    count: usize,
    indices: *mut usize,
    status: *const c_int,
    cmp: c_int,
    values: *const u8,
    one_each: c_int,
) -> usize {
    // SAFETY: the caller's arrays, of `count` entries; `values` has one unless `one_each`.
    with_type!(call, T => unsafe {
        let value = if one_each == 0 { *values.cast::<T>() } else { 0 };
        let skipped: Vec<bool>;
        let mut watch = condition(call, words, count, cmp, value);
        if one_each != 0 {
            watch = call.check(watch.against(array(values.cast(), count)));
        }
        if !status.is_null() {
            skipped = array(status, count).iter().map(|&entry| entry != 0).collect();
            watch = call.check(watch.skipping(&skipped));
        }
        call.check(answer(watch, query, indices))
    })
}
