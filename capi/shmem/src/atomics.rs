//! Atomics. Operands and results are the numbers that have their bits.

use std::ffi::c_int;
use std::ptr::null_mut;

use farspan::raw::{self, AtomicOp, Mode};

use crate::call::Call;
use crate::contexts::ContextHandle;
use crate::library::Library;
use crate::transfers::refused;

/// # Safety
/// `previous` is null, or valid for one element until the atomic is complete.
#[inline(always)]
unsafe fn submit(
    call: &Call,
    context: ContextHandle,
    word: *mut u8,
    [operand, expected]: [u64; 2],
    pe: c_int,
    previous: *mut u8,
    mode: Mode,
) {
    let library = Library::get(call);
    let (context, world_pe) = context.aim(call, library, pe);
    let place = call.check(
        library
            .pages
            .expect(call, word.addr())
            .place(word.addr(), world_pe),
    );
    let op = AtomicOp {
        kind: call.atomic,
        wide: call.bytes() == 8,
        operand,
        expected,
    };
    // SAFETY: the caller's promise.
    let rmw = unsafe { raw::Rmw::from_raw(place, op, previous) };
    if let Err(error) = rmw.and_then(
        #[inline(always)]
        |rmw| raw::atomic(context, rmw, mode),
    ) {
        refused(call, call.bytes(), word.addr(), pe, error);
    }
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_atomic(
    call: &Call,
    context: ContextHandle,
    word: *mut u8,
    operand: u64,
    pe: c_int,
) {
    // SAFETY: nothing is fetched.
    unsafe {
        submit(
            call,
            context,
            word,
            [operand, 0],
            pe,
            null_mut(),
            Mode::Blocking,
        )
    }
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_fetch_atomic(
    call: &Call,
    context: ContextHandle,
    word: *mut u8,
    operand: u64,
    expected: u64,
    pe: c_int,
) -> u64 {
    let mut previous = [0; 8];
    // SAFETY: the call blocks, and no word is longer.
    unsafe {
        submit(
            call,
            context,
            word,
            [operand, expected],
            pe,
            previous.as_mut_ptr(),
            Mode::Blocking,
        )
    };
    match call.bytes() {
        8 => u64::from_ne_bytes(previous),
        _ => bytemuck::pod_read_unaligned::<u32>(&previous[..4]).into(),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farspan_shmem_fetch_atomic_nbi(
    call: &Call,
    context: ContextHandle,
    word: *mut u8,
    operand: u64,
    expected: u64,
    pe: c_int,
    fetch: *mut u8,
) {
    // SAFETY: the caller's buffer.
    unsafe {
        submit(
            call,
            context,
            word,
            [operand, expected],
            pe,
            fetch,
            Mode::NonBlocking,
        )
    }
}
