//! Puts, gets, accumulates and atomics, and ordering and completing them.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{Ordering, fence};

use farspan::raw::{
    self, Action, AtomicOp, DeviceStream, ElementType, Level, Mode, Place, Plan, Request, Rmw,
    Shape, SignalOp, Ticket, Transfer, Update,
};
use farspan::{Complex32, Complex64, Error, Result, Signal, bf16, f16};

use super::array;
use super::streams::stream_of;
use crate::call::Call;
use crate::contexts::{ContextEntry, ContextHandle};
use crate::library::Library;
use crate::symmetric::not_symmetric;
use crate::teams::world_pe;

/// The most levels of an N-level transfer.
const MAX_LEVELS: usize = 8;
/// A longer write gains too little from being batched in a session.
const BATCHED_BYTES: usize = 2048;

/// As in entries.c.in: the `sig_op` of a transfer on a stream that has no signal.
const NO_SIGNAL: c_int = c_int::MIN;

/// When a transfer takes place.
#[derive(Clone, Copy)]
enum Order<'a> {
    Call(Mode),
    Stream(&'a DeviceStream),
}

impl From<Mode> for Order<'_> {
    #[inline(always)]
    fn from(mode: Mode) -> Self {
        Self::Call(mode)
    }
}

/// The arguments that all transfers have.
#[derive(Clone, Copy)]
struct Ends {
    context: ContextHandle,
    dest: *mut u8,
    source: *const u8,
    pe: c_int,
}

impl Ends {
    /// # Safety
    /// The local side of `shape` is valid until the call returns, if it blocks, and else until the
    /// next quiet, or until its stream has passed it.
    #[inline(always)]
    unsafe fn submit(
        self,
        action: Action,
        shape: Shape,
        signal: Option<(usize, Signal)>,
        order: Order,
    ) -> Result<()> {
        let library = Library::get()?;
        let entry = library.contexts.get(self.context)?;
        let pe = world_pe(&entry.context, self.pe)?;
        let is_get = matches!(action, Action::Get);
        let (local, remote) = match signal {
            _ if is_get => (self.dest, self.source.addr()),
            // An empty payload may have any address, and its signal still goes.
            Some((word, _)) if shape.bytes() == 0 => (null_mut(), word),
            _ => (self.source.cast_mut(), self.dest.addr()),
        };
        let Some(location) = library.memory.find(remote) else {
            return match signal {
                None if shape.bytes() == 0 => Ok(()),
                // SAFETY: `local` is the destination of a get, which is valid for the shape.
                _ if is_get && matches!(order, Order::Call(_)) => unsafe {
                    get_constant(library, (remote, pe), local, shape)
                },
                _ => Err(not_symmetric(remote)),
            };
        };
        let signal = match signal {
            Some((word, signal)) => Some(SignalOp {
                word: library.memory.locate(word)?.on(pe)?,
                op: signal.into(),
            }),
            None => None,
        };
        let refused = |error| refused(shape.bytes(), remote, self.pe, error);
        let place = location.on(pe)?;
        // SAFETY: the local side is valid for as long as `order` lets the transfer last.
        let transfer = unsafe { Transfer::from_any_pointer(action, place, local, shape, signal) };
        let transfer = transfer.map_err(refused)?;
        let (below, above) = match shape {
            Shape::Strided(plan) if is_get => (plan.src_reach().below, plan.src_reach().above),
            Shape::Strided(plan) => (plan.dst_reach().below, plan.dst_reach().above),
            _ => (0, shape.bytes()),
        };
        if location.leaves_object(below, above) {
            return Err(refused(invalid!(
                "the bytes are not all in one object of the symmetric heap"
            )));
        }
        let mode = match order {
            Order::Call(mode) => mode,
            Order::Stream(stream) => return stream.submit(transfer),
        };
        if (mode == Mode::Blocking && !is_get && signal.is_none() && !transfer.is_from_device())
            && entry.is_batching()
            && let Shape::Contiguous(bytes @ 1..=BATCHED_BYTES) = shape
            && location.pointer_on(pe).is_none()
        {
            // SAFETY: the local side is the source, of `bytes`, and valid during the call.
            return unsafe { batch(entry, action, location.on(pe)?, local, bytes) };
        }
        raw::submit(&entry.context, transfer, mode).map(drop)
    }
}

/// Starts a blocking write of a session without waiting for it, from a copy of its source.
///
/// # Safety
/// `source` is valid for `bytes` during the call.
#[cold]
unsafe fn batch(
    entry: &ContextEntry,
    action: Action,
    remote: Place,
    source: *mut u8,
    bytes: usize,
) -> Result<()> {
    let context = &entry.context;
    if bytes > raw::COPIED_BYTES {
        // SAFETY: the source has `bytes`, and is copied at once.
        let copy = unsafe { array("source", source, bytes)? }.to_vec();
        return entry.keep(Request::contiguous(
            context,
            action,
            remote,
            copy,
            Mode::Aggregate,
        )?);
    }
    // SAFETY: a write this small is copied when it is submitted.
    let write =
        unsafe { Transfer::from_raw(action, remote, source, Shape::Contiguous(bytes), None) };
    raw::mark_copied(context, raw::submit(context, write?, Mode::Aggregate)?);
    Ok(())
}

#[inline(always)]
fn refused(bytes: usize, address: usize, pe: c_int, error: Error) -> Error {
    invalid!("{bytes} bytes at {address:#x} on PE {pe}: {error}")
}

/// Serves a get of a `const` global from this PE's own copy, and refuses any other address.
///
/// # Safety
/// `local` is valid as the destination of `shape`.
#[cold]
unsafe fn get_constant(
    library: &Library,
    (from, pe): (usize, usize),
    local: *mut u8,
    shape: Shape,
) -> Result<()> {
    let plan = match shape {
        Shape::Strided(plan) => plan,
        _ => &Plan::contiguous(shape.bytes()),
    };
    let reach = plan.src_reach();
    if !(library.memory).is_constant(
        from.wrapping_sub(reach.below),
        reach.below + reach.above,
        pe,
    ) {
        return Err(not_symmetric(from));
    }
    // SAFETY: the source lies in a mapped segment of the executable, and `local` fits the plan.
    unsafe {
        raw::copy_to_any(
            library.world(),
            plan,
            std::ptr::with_exposed_provenance(from),
            local,
        )
    }
}

/// `counts[0]` contiguous elements, repeated `counts[n + 1]` times at the `n`th strides.
#[inline(always)]
fn plan(call: &Call, counts: &[usize], dest: &[isize], source: &[isize]) -> Result<Plan> {
    // A stride that saturates is refused with the plan, unless its level does not repeat.
    let in_bytes = |stride: isize| stride.saturating_mul(call.bytes() as isize);
    let levels = (1..counts.len()).map(|level| Level {
        count: counts[level],
        src_stride: in_bytes(source[level - 1]),
        dst_stride: in_bytes(dest[level - 1]),
    });
    Ok(Plan::new(call.size_of(counts[0])?, levels)?)
}

/// # Safety
/// Unless they are null, `counts` has `levels + 1` entries and the strides have `levels`.
unsafe fn plan_of_levels(
    call: &Call,
    counts: *const usize,
    [dest, source]: [*const isize; 2],
    levels: c_int,
) -> Result<Plan> {
    let levels @ ..=MAX_LEVELS = levels as usize else {
        return Err(invalid!(
            "levels is {levels}, but must be from 0 to {MAX_LEVELS}"
        ));
    };
    // SAFETY: these are the lengths of the arrays.
    unsafe {
        let dest = array("dest_strides", dest, levels)?;
        let source = array("source_strides", source, levels)?;
        plan(call, array("counts", counts, levels + 1)?, dest, source)
    }
}

#[inline(always)]
pub(super) fn signal(value: u64, op: c_int) -> Result<Signal> {
    match op {
        0 => Ok(Signal::Set(value)),
        1 => Ok(Signal::Add(value)),
        _ => Err(invalid!(
            "sig_op is {op}, not SHMEM_SIGNAL_SET or SHMEM_SIGNAL_ADD"
        )),
    }
}

/// # Safety
/// `scale` points to a value of the routine's type.
#[inline(always)]
unsafe fn update(call: &Call, scale: *const u8) -> Update {
    // SAFETY: each arm reads the routine's type.
    unsafe {
        match call.element() {
            Some(ElementType::I32) => Update::add::<i32>(*scale.cast()),
            Some(ElementType::I64) => Update::add::<i64>(*scale.cast()),
            Some(ElementType::F16) => Update::add::<f16>(*scale.cast()),
            Some(ElementType::Bf16) => Update::add::<bf16>(*scale.cast()),
            Some(ElementType::F32) => Update::add::<f32>(*scale.cast()),
            Some(ElementType::F64) => Update::add::<f64>(*scale.cast()),
            Some(ElementType::C32) => Update::add::<Complex32>(*scale.cast()),
            Some(ElementType::C64) => Update::add::<Complex64>(*scale.cast()),
            other => unreachable!("{other:?} has no accumulate"),
        }
    }
}

macro_rules! transfers {
    ($($action:ident, $mode:ident: $contiguous:ident $strided:ident $($signalled:ident)?;)*) => {
        entries! { unsafe: $(
            fn $contiguous(
                call, context: ContextHandle, dest: *mut u8, source: *const u8, count: usize, pe: c_int,
            ) = {
                let shape = Shape::Contiguous(call.size_of(count)?);
                Ends { context, dest, source, pe }.submit(Action::$action, shape, None, Mode::$mode.into())
            };
            fn $strided(
                call, context: ContextHandle, dest: *mut u8, dest_strides: *const isize,
                source: *const u8, source_strides: *const isize, counts: *const usize, levels: c_int,
                pe: c_int,
            ) = {
                let plan = plan_of_levels(call, counts, [dest_strides, source_strides], levels)?;
                Ends { context, dest, source, pe }.submit(Action::$action, Shape::of(&plan), None, Mode::$mode.into())
            };
            $(fn $signalled(
                call, context: ContextHandle, dest: *mut u8, source: *const u8, count: usize,
                word: usize, value: u64, op: c_int, pe: c_int,
            ) = {
                let (shape, signal) = (Shape::Contiguous(call.size_of(count)?), signal(value, op)?);
                Ends { context, dest, source, pe }.submit(Action::Put, shape, Some((word, signal)), Mode::$mode.into())
            };)?
        )* }
    };
}

transfers! {
    Put, Blocking: put put_strided put_signal;
    Put, NonBlocking: put_nbi put_strided_nbi put_signal_nbi;
    Get, Blocking: get get_strided;
    Get, NonBlocking: get_nbi get_strided_nbi;
}

macro_rules! blocks {
    ($($action:ident: $name:ident;)*) => {
        entries! { unsafe: $(
            fn $name(
                call, context: ContextHandle, dest: *mut u8, source: *const u8,
                dest_stride: isize, source_stride: isize, block: usize, blocks: usize, pe: c_int,
            ) = {
                let plan = plan(call, &[block, blocks], &[dest_stride], &[source_stride])?;
                Ends { context, dest, source, pe }.submit(Action::$action, Shape::of(&plan), None, Mode::Blocking.into())
            };
        )* }
    };
}

blocks! {
    Put: ibput;
    Get: ibget;
}

/// Operands and results are the numbers that have their bits.
///
/// # Safety
/// `previous` is null, or valid for one element until the call returns, if it blocks, and else
/// until the next quiet.
#[inline(always)]
unsafe fn atomic(
    call: &Call,
    (context, word, pe): (ContextHandle, usize, c_int),
    [operand, expected]: [u64; 2],
    previous: *mut u8,
    mode: Mode,
) -> Result<()> {
    let library = Library::get()?;
    let entry = library.contexts.get(context)?;
    let world_pe = world_pe(&entry.context, pe)?;
    let place = library.memory.locate(word)?.on(world_pe)?;
    let op = AtomicOp {
        kind: call.atomic,
        wide: call.bytes() == 8,
        operand,
        expected,
    };
    let rmw = |previous| {
        // SAFETY: `previous` is null, or as wide as the word and valid for as long as the atomic lasts.
        let rmw = unsafe { Rmw::from_raw(place, op, previous) };
        rmw.map_err(|error| refused(call.bytes(), word, pe, error))
    };
    // Only the forms that do not block take the program's own place for the previous value.
    if mode != Mode::Blocking && !previous.is_null() && raw::gpu_of(previous.addr())?.is_some() {
        let fetch = |copy| raw::atomic(&entry.context, rmw(copy)?, Mode::Blocking).map(drop);
        // SAFETY: the place is valid during this call.
        return unsafe {
            raw::in_host_memory(&entry.context, (previous, call.bytes()), true, fetch)
        };
    }
    let is_batched = previous.is_null() && entry.is_batching();
    let mode = if is_batched { Mode::Aggregate } else { mode };
    raw::atomic(&entry.context, rmw(previous)?, mode).map(drop)
}

entries! { unsafe:
    fn accumulate(
        call, context: ContextHandle, dest: *mut u8, dest_strides: *const isize, source: *const u8,
        source_strides: *const isize, scale: *const u8, counts: *const usize, levels: c_int, pe: c_int,
    ) = {
        let update = update(call, scale);
        let plan = plan_of_levels(call, counts, [dest_strides, source_strides], levels)?;
        let ends = Ends { context, dest, source, pe };
        ends.submit(Action::Accumulate(&update), Shape::of(&plan), None, Mode::Blocking.into())
    };

    fn atomic(call, context: ContextHandle, word: usize, operand: u64, pe: c_int)
        = atomic(call, (context, word, pe), [operand, 0], null_mut(), Mode::Blocking);
    fn fetch_atomic(
        call, context: ContextHandle, word: usize, operand: u64, expected: u64, pe: c_int,
    ) -> u64 = {
        let mut previous = [0; 8];
        atomic(call, (context, word, pe), [operand, expected], previous.as_mut_ptr(), Mode::Blocking)?;
        Ok(match call.bytes() {
            8 => u64::from_ne_bytes(previous),
            _ => bytemuck::pod_read_unaligned::<u32>(&previous[..4]).into(),
        })
    };
    fn fetch_atomic_nbi(
        call, context: ContextHandle, word: usize, operand: u64, expected: u64, pe: c_int, fetch: *mut u8,
    ) = atomic(call, (context, word, pe), [operand, expected], fetch, Mode::NonBlocking);

    fn pe_quiet(call, context: ContextHandle, pes: *const c_int, count: usize)
        = Library::get()?.contexts.if_valid(context, |entry| {
            array("target_pes", pes, count)?.iter().try_for_each(|&pe| {
                world_pe(&entry.context, pe)?;
                entry.context.fence(pe as usize)
            })
        });
}

entries! {
    // Operations that have been waited for take effect before later ones, so this needs no round trip.
    fn fence(call, context: ContextHandle) = Library::get()?.contexts.if_valid(context, |entry| {
        fence(Ordering::AcqRel);
        raw::wait(&entry.context, Ticket::ALL)
    });
    fn quiet(call, context: ContextHandle)
        = Library::get()?.contexts.if_valid(context, |entry| entry.context.fence_all());
}

entries! { unsafe:
    // `scale` is null unless it accumulates.
    fn transfer_on_stream(
        call, is_get: c_int, dest: *mut u8, dest_strides: *const isize, source: *const u8,
        source_strides: *const isize, counts: *const usize, levels: c_int, scale: *const u8,
        word: *const u64, value: u64, op: c_int, pe: c_int, stream: *mut c_void,
    ) = {
        let update = (!scale.is_null()).then(|| update(call, scale));
        let action = if is_get != 0 { Action::Get } else { update.as_ref().map_or(Action::Put, Action::Accumulate) };
        let signal = match op {
            NO_SIGNAL => None,
            _ => Some((word.addr(), signal(value, op)?)),
        };
        let (plan, stream) = (plan_of_levels(call, counts, [dest_strides, source_strides], levels)?, stream_of(stream)?);
        let ends = Ends { context: ContextHandle::DEFAULT, dest, source, pe };
        ends.submit(action, Shape::of(&plan), signal, Order::Stream(raw::untyped_stream(&stream)))
    };
}
