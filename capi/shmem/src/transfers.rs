//! Puts, gets and accumulates.

use std::ffi::c_int;

use farspan::raw::{
    self, Action, ElementType, Level, Mode, Plan, Shape, SignalOp, Transfer, Update,
};
use farspan::{Complex32, Complex64, Error, Signal, bf16, f16};

use crate::array;
use crate::call::Call;
use crate::contexts::ContextHandle;
use crate::library::Library;
use crate::symmetric::not_symmetric;

/// The most levels of an N-level transfer.
const MAX_LEVELS: usize = 8;

/// The arguments that all transfers have.
#[derive(Clone, Copy)]
struct Request<'a> {
    call: &'a Call,
    context: ContextHandle,
    dest: *mut u8,
    source: *const u8,
    pe: c_int,
}

impl Request<'_> {
    /// # Safety
    /// The local side of `shape` is valid until the transfer is complete.
    #[inline(always)]
    unsafe fn submit(
        self,
        action: Action,
        shape: Shape,
        signal: Option<(*mut u64, Signal)>,
        mode: Mode,
    ) {
        let (call, library) = (self.call, Library::get(self.call));
        let (context, pe) = self.context.aim(call, library, self.pe);
        let is_get = matches!(action, Action::Get);
        let (local, remote) = if is_get {
            (self.dest, self.source.addr())
        } else {
            (self.source.cast_mut(), self.dest.addr())
        };
        // An empty payload may have any address, and its signal still goes.
        let remote = match signal {
            Some((word, _)) if shape.bytes() == 0 => word.addr(),
            _ => remote,
        };
        let Some(region) = library.pages.find(remote) else {
            if shape.bytes() != 0 || signal.is_some() {
                // SAFETY: the caller's promise.
                unsafe { get_constant(call, is_get, remote, local, shape) };
            }
            return;
        };
        let signal = signal.map(|(word, signal)| SignalOp {
            word: call.check(
                library
                    .pages
                    .expect(call, word.addr())
                    .place(word.addr(), pe),
            ),
            op: signal.into(),
        });
        let place = call.check(region.place(remote, pe));
        // SAFETY: OpenSHMEM requires the program to keep its buffer until the transfer is complete.
        let transfer = unsafe { Transfer::from_raw(action, place, local, shape, signal) };
        if let Err(error) = transfer.and_then(
            #[inline(always)]
            |transfer| raw::submit(context, transfer, mode),
        ) {
            refused(call, shape.bytes(), remote, self.pe, error);
        }
    }

    /// `counts[0]` contiguous elements, repeated `counts[n + 1]` times at the `n`th strides.
    ///
    /// # Safety
    /// As for `submit`.
    #[inline(always)]
    unsafe fn submit_strided(
        self,
        action: Action,
        counts: &[usize],
        dest_strides: &[isize],
        source_strides: &[isize],
        mode: Mode,
    ) {
        let call = self.call;
        // A stride that saturates is refused with the plan, unless its level does not repeat.
        let in_bytes = |stride: isize| stride.saturating_mul(call.bytes() as isize);
        let levels = (1..counts.len()).map(|level| Level {
            count: counts[level],
            src_stride: in_bytes(source_strides[level - 1]),
            dst_stride: in_bytes(dest_strides[level - 1]),
        });
        let plan =
            Plan::new(call.size_of(counts[0]), levels).unwrap_or_else(|error| call.fail(error));
        // SAFETY: the caller's promise.
        unsafe { self.submit(action, Shape::of(&plan), None, mode) }
    }

    /// # Safety
    /// As for `submit`; there are `levels + 1` counts and `levels` strides of each side.
    unsafe fn submit_levels(
        self,
        action: Action,
        counts: *const usize,
        strides: [*const isize; 2],
        levels: c_int,
        mode: Mode,
    ) {
        let Some(levels) = usize::try_from(levels)
            .ok()
            .filter(|&levels| levels <= MAX_LEVELS)
        else {
            self.call.fail(format_args!(
                "levels is {levels}, but must be from 0 to {MAX_LEVELS}"
            ));
        };
        if counts.is_null() || (levels > 0 && strides.iter().any(|side| side.is_null())) {
            self.call.fail(format_args!(
                "the counts or strides of {levels} levels are null"
            ));
        }
        // SAFETY: the caller's promise.
        unsafe {
            let [dest, source] = strides.map(|side| array(side, levels));
            self.submit_strided(action, array(counts, levels + 1), dest, source, mode);
        }
    }
}

#[cold]
pub fn refused(call: &Call, bytes: usize, address: usize, pe: c_int, error: Error) -> ! {
    call.fail(format_args!(
        "{bytes} bytes at {address:#x} on PE {pe}: {error}"
    ))
}

/// Serves a get of a `const` global from this PE's own copy, and refuses any other address.
///
/// # Safety
/// The local side of `shape` is valid.
#[cold]
unsafe fn get_constant(call: &Call, is_get: bool, address: usize, local: *mut u8, shape: Shape) {
    let plan = match shape {
        Shape::Strided(plan) => plan,
        _ => &Plan::contiguous(shape.bytes()),
    };
    let reach = plan.src_reach();
    if !is_get
        || !Library::get(call)
            .is_constant(address.wrapping_sub(reach.below), reach.below + reach.above)
    {
        not_symmetric(call, address);
    }
    // SAFETY: the source is mapped, and the caller vouches for the destination.
    unsafe { raw::copy(plan, std::ptr::with_exposed_provenance(address), local) };
}

macro_rules! contiguous {
    ($($name:ident: $action:ident, $mode:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            call: &Call, context: ContextHandle, dest: *mut u8, source: *const u8, count: usize, pe: c_int,
        ) {
            let request = Request { call, context, dest, source, pe };
            let shape = Shape::Contiguous(call.size_of(count));
            // SAFETY: the caller's buffer.
            unsafe { request.submit(Action::$action, shape, None, Mode::$mode) }
        }
    )*};
}

contiguous! {
    farspan_shmem_put: Put, Blocking;
    farspan_shmem_get: Get, Blocking;
    farspan_shmem_put_nbi: Put, NonBlocking;
    farspan_shmem_get_nbi: Get, NonBlocking;
}

#[inline(always)]
fn signal(call: &Call, value: u64, op: c_int) -> Signal {
    match op {
        0 => Signal::Set(value),
        1 => Signal::Add(value),
        _ => call.fail(format_args!(
            "sig_op is {op}, not SHMEM_SIGNAL_SET or SHMEM_SIGNAL_ADD"
        )),
    }
}

macro_rules! signalled {
    ($($name:ident: $mode:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            call: &Call, context: ContextHandle, dest: *mut u8, source: *const u8, count: usize,
            word: *mut u64, value: u64, op: c_int, pe: c_int,
        ) {
            let request = Request { call, context, dest, source, pe };
            let (shape, signal) = (Shape::Contiguous(call.size_of(count)), signal(call, value, op));
            // SAFETY: the caller's buffer.
            unsafe { request.submit(Action::Put, shape, Some((word, signal)), Mode::$mode) }
        }
    )*};
}

signalled! {
    farspan_shmem_put_signal: Blocking;
    farspan_shmem_put_signal_nbi: NonBlocking;
}

macro_rules! one_level {
    ($($name:ident: $action:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            call: &Call, context: ContextHandle, dest: *mut u8, source: *const u8,
            dest_stride: isize, source_stride: isize, block: usize, blocks: usize, pe: c_int,
        ) {
            let request = Request { call, context, dest, source, pe };
            let (counts, mode) = ([block, blocks], Mode::Blocking);
            // SAFETY: the caller's buffer.
            unsafe { request.submit_strided(Action::$action, &counts, &[dest_stride], &[source_stride], mode) }
        }
    )*};
}

one_level! {
    farspan_shmem_ibput: Put;
    farspan_shmem_ibget: Get;
}

macro_rules! many_levels {
    ($($name:ident: $action:ident, $mode:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            call: &Call, context: ContextHandle, dest: *mut u8, dest_strides: *const isize,
            source: *const u8, source_strides: *const isize, counts: *const usize, levels: c_int, pe: c_int,
        ) {
            let request = Request { call, context, dest, source, pe };
            let strides = [dest_strides, source_strides];
            // SAFETY: the caller's buffer and arrays.
            unsafe { request.submit_levels(Action::$action, counts, strides, levels, Mode::$mode) }
        }
    )*};
}

many_levels! {
    farspan_shmem_put_strided: Put, Blocking;
    farspan_shmem_get_strided: Get, Blocking;
    farspan_shmem_put_strided_nbi: Put, NonBlocking;
    farspan_shmem_get_strided_nbi: Get, NonBlocking;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farspan_shmem_accumulate(
    call: &Call,
    context: ContextHandle,
    dest: *mut u8,
    dest_strides: *const isize,
    source: *const u8,
    source_strides: *const isize,
    scale: *const u8,
    counts: *const usize,
    levels: c_int,
    pe: c_int,
) {
    // SAFETY: the scale is one element, and the rest are the caller's buffer and arrays.
    unsafe {
        let update = match call.element() {
            Some(ElementType::I32) => Update::add::<i32>(*scale.cast()),
            Some(ElementType::I64) => Update::add::<i64>(*scale.cast()),
            Some(ElementType::F16) => Update::add::<f16>(*scale.cast()),
            Some(ElementType::Bf16) => Update::add::<bf16>(*scale.cast()),
            Some(ElementType::F32) => Update::add::<f32>(*scale.cast()),
            Some(ElementType::F64) => Update::add::<f64>(*scale.cast()),
            Some(ElementType::C32) => Update::add::<Complex32>(*scale.cast()),
            Some(ElementType::C64) => Update::add::<Complex64>(*scale.cast()),
            other => unreachable!("{other:?} has no accumulate"),
        };
        let request = Request {
            call,
            context,
            dest,
            source,
            pe,
        };
        let strides = [dest_strides, source_strides];
        request.submit_levels(
            Action::Accumulate(&update),
            counts,
            strides,
            levels,
            Mode::Blocking,
        );
    }
}
