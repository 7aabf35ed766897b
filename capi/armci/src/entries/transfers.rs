//! Puts, gets, accumulates and atomics.
//!
//! A function here that says "lends its buffer" requires that the local side of its transfer is
//! null, or valid until the transfer is complete.

use std::ffi::{c_int, c_long};

use farspan::raw::{
    self, Action, Mode, PageCache, Plan, Rmw, Shape, SignalOp, Transfer, Update, Vector,
};
use farspan::{Atomic, Complex32, Complex64, Element, Result, Word};

use crate::argument::{self, Address};
use crate::handle::{Blocking, Completion, Copied, Handle};
use crate::library::Library;
use crate::memory::PAGES;
use crate::strided::Rows;
use crate::vector::{self, Run, Segments};

type Ints = *mut c_int;

const ACC_DBL: c_int = 3;

/// The two sides of a transfer.
#[derive(Clone, Copy)]
struct Ends {
    src: Address,
    dst: Address,
    target: c_int,
}

/// An `int` on the target, and what it becomes after the data has arrived.
type Flag = (Ints, c_int);

/// Orders what belongs to the source and the destination as local and remote.
#[inline(always)]
fn local_first<T>(action: Action, src: T, dst: T) -> (T, T) {
    match action {
        Action::Get => (dst, src),
        _ => (src, dst),
    }
}

/// The accumulate that an `ARMCI_ACC_*` code names.
///
/// # Safety
/// `scale` is null, or points to one element of that type.
#[inline(always)]
unsafe fn update(datatype: c_int, scale: Address) -> Result<Update> {
    macro_rules! add {
        ($type:ty) => {{
            let scale = argument::not_null("scale", scale)?.cast::<$type>();
            // SAFETY: it is not null, and this is the type that `datatype` names.
            Ok(Update::add(unsafe { scale.read_unaligned() }))
        }};
    }
    match datatype {
        0 => add!(c_int),
        1 => add!(c_long),
        2 => add!(f32),
        ACC_DBL => add!(f64),
        4 => add!(Complex32),
        5 => add!(Complex64),
        43 => Ok(Update::xor::<c_long>()),
        _ => Err(invalid!("there is no accumulate type {datatype}")),
    }
}

/// Starts a contiguous or strided transfer.
///
/// # Safety
/// It lends its buffer.
#[inline(always)]
unsafe fn start(
    action: Action,
    ends: Ends,
    shape: Shape,
    flag: Option<Flag>,
    completion: impl Completion,
) -> Result<()> {
    let (library, target) = (Library::get()?, ends.target);
    let signal = match flag {
        Some((flag, value)) => Some(SignalOp {
            word: library.memory.place(flag.cast(), target, false)?,
            op: Atomic::Set(value).into(),
        }),
        None => None,
    };
    let (local, remote) = local_first(action, ends.src, ends.dst);
    // The addresses of an empty transfer mean nothing, but its flag is still set.
    let remote = match signal {
        _ if shape.bytes() != 0 => {
            argument::not_null("the local buffer", local)?;
            let is_short = matches!(shape, Shape::Contiguous(..=PageCache::LONGEST));
            library.memory.place(remote, target, is_short)?
        }
        Some(signal) => signal.word,
        None => return library.rank(target).map(drop),
    };
    // SAFETY: the local side is empty, or not null and so lent until the transfer is complete.
    let transfer = unsafe { Transfer::from_any_pointer(action, remote, local, shape, signal) }?;
    let ticket = raw::submit(library.team(), transfer, completion.mode()?)?;
    completion.follow(library.team(), ticket)
}

/// # Safety
/// It lends its buffer.
#[inline(always)]
unsafe fn contiguous(
    action: Action,
    ends: Ends,
    bytes: c_int,
    completion: impl Completion,
) -> Result<()> {
    let shape = Shape::Contiguous(argument::size("bytes", bytes)?);
    // SAFETY: the shape covers just the `bytes` that are lent.
    unsafe { start(action, ends, shape, None, completion) }
}

#[inline(always)]
fn put_value<T: Element>(
    mut value: T,
    dst: Address,
    target: c_int,
    completion: impl Completion,
) -> Result<()> {
    let (src, bytes) = ((&raw mut value).cast(), size_of::<T>() as c_int);
    let ends = Ends { src, dst, target };
    // SAFETY: an element has at most 16 bytes, and such a put is copied before the call returns.
    unsafe { contiguous(Action::Put, ends, bytes, Copied(completion)) }
}

#[inline(always)]
fn get_value<T: Element>(src: Address, target: c_int) -> Result<T> {
    let mut value = T::default();
    let (dst, bytes) = ((&raw mut value).cast(), size_of::<T>() as c_int);
    // SAFETY: the call blocks, and any bits are an element.
    unsafe { contiguous(Action::Get, Ends { src, dst, target }, bytes, Blocking)? };
    Ok(value)
}

/// Carries out a valid accumulate of doubles, the commonest type, if its page is remembered, and
/// says whether it has.
///
/// # Safety
/// It lends its buffer, and `scale` is as for [`update`].
#[inline(always)]
unsafe fn cached_accumulate(datatype: c_int, scale: Address, ends: Ends, bytes: c_int) -> bool {
    let (ACC_DBL, false, Some(library)) = (datatype, scale.is_null(), Library::current()) else {
        return false;
    };
    let (bytes, target) = (bytes as usize, ends.target as usize);
    // SAFETY: `scale` is a double, `src` is null or lent, and the team is the world of `PAGES`.
    unsafe {
        let scale = scale.cast::<f64>().read_unaligned();
        PAGES.accumulate(library.team(), scale, ends.src, ends.dst, bytes, target)
    }
}

/// The same for a fetch-add.
///
/// # Safety
/// `local` is null, or writable for a `T`.
#[inline(always)]
unsafe fn cached_add<T: Word>(value: T, local: Address, remote: Address, target: c_int) -> bool {
    let (op, Some(library)) = (Atomic::Add(value).into(), Library::current()) else {
        return false;
    };
    // SAFETY: `local` is null or as wide as the word, and the team is the world of `PAGES`.
    unsafe { PAGES.atomic(library.team(), op, remote, local, target as usize) }
}

exports! { unsafe "P":
    fn ARMCI_Put(src: Address, dst: Address, bytes: c_int, target: c_int) -> c_int
        = contiguous(Action::Put, Ends { src, dst, target }, bytes, Blocking),
        unless PAGES.put(src, dst, bytes as usize, target as usize);
    fn ARMCI_Get(src: Address, dst: Address, bytes: c_int, target: c_int) -> c_int
        = contiguous(Action::Get, Ends { src, dst, target }, bytes, Blocking),
        unless PAGES.get(src, dst, bytes as usize, target as usize);
    fn ARMCI_Acc(
        datatype: c_int, scale: Address, src: Address, dst: Address, bytes: c_int, target: c_int,
    ) -> c_int = {
        let update = update(datatype, scale)?;
        contiguous(Action::Accumulate(&update), Ends { src, dst, target }, bytes, Blocking)
    }, unless cached_accumulate(datatype, scale, Ends { src, dst, target }, bytes);

    fn ARMCI_NbPut(src: Address, dst: Address, bytes: c_int, target: c_int, handle: Handle) -> c_int
        = contiguous(Action::Put, Ends { src, dst, target }, bytes, handle),
        unless PAGES.put(src, dst, bytes as usize, target as usize);
    fn ARMCI_NbGet(src: Address, dst: Address, bytes: c_int, target: c_int, handle: Handle) -> c_int
        = contiguous(Action::Get, Ends { src, dst, target }, bytes, handle),
        unless PAGES.get(src, dst, bytes as usize, target as usize);
    fn ARMCI_NbAcc(
        datatype: c_int, scale: Address, src: Address, dst: Address, bytes: c_int, target: c_int,
        handle: Handle,
    ) -> c_int = {
        let update = update(datatype, scale)?;
        contiguous(Action::Accumulate(&update), Ends { src, dst, target }, bytes, handle)
    }, unless cached_accumulate(datatype, scale, Ends { src, dst, target }, bytes);

    fn ARMCI_Put_flag(
        src: Address, dst: Address, bytes: c_int, flag: Ints, value: c_int, target: c_int,
    ) -> c_int = {
        let shape = Shape::Contiguous(argument::size("bytes", bytes)?);
        start(Action::Put, Ends { src, dst, target }, shape, Some((flag, value)), Blocking)
    };

    fn ARMCI_GetValue(src: Address, dst: Address, target: c_int, bytes: c_int) -> c_int
        = contiguous(Action::Get, Ends { src, dst, target }, bytes, Blocking);
    fn ARMCI_NbGetValue(
        src: Address, dst: Address, target: c_int, bytes: c_int, handle: Handle,
    ) -> c_int = contiguous(Action::Get, Ends { src, dst, target }, bytes, handle);

    fn ARMCI_Rmw(op: c_int, local: Address, remote: Address, value: c_int, target: c_int) -> c_int = {
        let library = Library::get()?;
        let word = library.memory.place(remote, target, true)?;
        argument::on_host("local", local)?;
        // A call in each arm makes the operation a constant.
        macro_rules! apply {
            ($atomic:expr) => {{
                let rmw = Rmw::from_raw(word, $atomic.into(), local)?;
                raw::atomic(library.team(), rmw, Mode::Blocking).map(drop)
            }};
        }
        match op {
            0 => apply!(Atomic::Add(value)),
            1 => apply!(Atomic::Add(c_long::from(value))),
            2 => apply!(Atomic::Set(local.cast::<c_int>().read_unaligned())),
            3 => apply!(Atomic::Set(local.cast::<c_long>().read_unaligned())),
            _ => Err(invalid!("there is no read-modify-write operation {op}")),
        }
    }, unless match op {
        0 => cached_add(value, local, remote, target),
        1 => cached_add(c_long::from(value), local, remote, target),
        _ => false,
    };

    fn ARMCI_Copy(src: Address, dst: Address, bytes: c_int) = {
        let bytes = argument::size("bytes", bytes)?;
        if bytes != 0 {
            argument::on_host("src", src)?.copy_to(argument::on_host("dst", dst)?, bytes);
        }
        Ok(())
    };
}

macro_rules! values {
    ($($type:ty: $put:ident $start_put:ident $get:ident;)*) => {$(
        exports! { "P":
            fn $put(value: $type, dst: Address, target: c_int) -> c_int
                = put_value(value, dst, target, Blocking);
            fn $start_put(value: $type, dst: Address, target: c_int, handle: Handle) -> c_int
                = put_value(value, dst, target, handle);
            fn $get(src: Address, target: c_int) -> $type = get_value::<$type>(src, target);
        }
    )*};
}

values! {
    c_int: ARMCI_PutValueInt ARMCI_NbPutValueInt ARMCI_GetValueInt;
    c_long: ARMCI_PutValueLong ARMCI_NbPutValueLong ARMCI_GetValueLong;
    f32: ARMCI_PutValueFloat ARMCI_NbPutValueFloat ARMCI_GetValueFloat;
    f64: ARMCI_PutValueDouble ARMCI_NbPutValueDouble ARMCI_GetValueDouble;
}

/// # Safety
/// Unless they are null, `count` has `levels + 1` entries and the strides have `levels`.
#[inline(always)]
unsafe fn rows<'a>(src: Ints, dst: Ints, count: Ints, levels: c_int) -> Result<Rows<'a>> {
    let levels = Rows::check_levels(levels)?;
    // SAFETY: these are the lengths of the arrays.
    unsafe {
        Ok(Rows {
            count: argument::array("count", count, levels + 1)?,
            src_strides: argument::array("src_strides", src, levels)?,
            dst_strides: argument::array("dst_strides", dst, levels)?,
        })
    }
}

/// Exports calls that have the usual strided arguments, and others before and after them.
macro_rules! strided {
    ($(
        fn $name:ident([$($first:tt)*], [$($middle:tt)*], [$($last:tt)*])
            = $action:expr, $flag:expr, $completion:expr;
    )*) => {
        exports! { unsafe "P": $(
            fn $name(
                $($first)* src: Address, src_strides: Ints, dst: Address, dst_strides: Ints,
                count: Ints, levels: c_int, $($middle)* target: c_int, $($last)*
            ) -> c_int = {
                let rows = rows(src_strides, dst_strides, count, levels)?;
                start_rows($action, Ends { src, dst, target }, rows, $flag, $completion)
            };
        )* }
    };
}

/// # Safety
/// It lends its buffer.
#[inline(always)]
unsafe fn start_rows(
    action: Action,
    ends: Ends,
    rows: Rows,
    flag: Option<Flag>,
    completion: impl Completion,
) -> Result<()> {
    // SAFETY: either shape covers just the rows that are lent.
    unsafe {
        // Global Arrays sends its contiguous transfers this way too.
        if let &[bytes @ 0..=c_int::MAX] = rows.count {
            let shape = Shape::Contiguous(bytes as usize);
            return start(action, ends, shape, flag, completion)
                .map_err(|error| rows.explain(error));
        }
        rows.with_plan(|plan| start(action, ends, Shape::of(plan), flag, completion))
    }
}

strided! {
    fn ARMCI_PutS([], [], []) = Action::Put, None, Blocking;
    fn ARMCI_GetS([], [], []) = Action::Get, None, Blocking;
    fn ARMCI_AccS([datatype: c_int, scale: Address,], [], [])
        = Action::Accumulate(&update(datatype, scale)?), None, Blocking;
    fn ARMCI_NbPutS([], [], [handle: Handle]) = Action::Put, None, handle;
    fn ARMCI_NbGetS([], [], [handle: Handle]) = Action::Get, None, handle;
    fn ARMCI_NbAccS([datatype: c_int, scale: Address,], [], [handle: Handle])
        = Action::Accumulate(&update(datatype, scale)?), None, handle;
    fn ARMCI_PutS_flag([], [flag: Ints, value: c_int,], [])
        = Action::Put, Some((flag, value)), Blocking;
    fn ARMCI_PutS_flag_dir([], [flag: Ints, value: c_int,], [])
        = Action::Put, Some((flag, value)), Blocking;
}

/// Copies rows as `side` says, one side being packed.
///
/// # Safety
/// Each side is null or valid.
unsafe fn copy(src: Address, dst: Address, rows: Rows, side: fn(&Plan) -> Plan) -> Result<()> {
    rows.with_plan(|plan| {
        if plan.bytes() != 0 {
            let src = argument::on_host("the source", src)?;
            let dst = argument::on_host("the destination", dst)?;
            // SAFETY: neither side is null or on a GPU.
            unsafe { raw::copy(&side(plan), src, dst) };
        }
        Ok(())
    })
}

exports! { unsafe "p":
    fn armci_write_strided(src: Address, levels: c_int, strides: Ints, count: Ints, packed: Address)
        = copy(src, packed, rows(strides, strides, count, levels)?, Plan::packing);
    fn armci_read_strided(dst: Address, levels: c_int, strides: Ints, count: Ints, packed: Address)
        = copy(packed, dst, rows(strides, strides, count, levels)?, Plan::unpacking);
}

/// `armci_giov_t`. Only C makes them, so each array is null or has `count` addresses, and each
/// local one is null or lends `bytes` until the call's transfers are complete.
#[repr(C)]
struct Descriptor {
    sources: *mut usize,
    destinations: *mut usize,
    bytes: c_int,
    count: c_int,
}

impl Descriptor {
    #[inline]
    fn segments(&self, action: Action) -> Result<Segments<'_>> {
        let bytes = argument::size("bytes", self.bytes)?;
        let count = argument::size("ptr_array_len", self.count)? * usize::from(bytes != 0);
        // SAFETY: a descriptor's arrays are null or have `count` addresses.
        let (local, remote) = unsafe {
            let sources = argument::array("src_ptr_array", self.sources, count)?;
            let destinations = argument::array("dst_ptr_array", self.destinations, count)?;
            local_first(action, sources, destinations)
        };
        // Only a null address has the top bit set in its distance from 1.
        if raw::index_bits(local, 1) > isize::MAX as usize {
            return Err(invalid!("a local address is null"));
        }
        Ok(Segments {
            bytes,
            local,
            remote,
        })
    }
}

/// The transfer of a run that came from descriptors.
#[inline]
fn transfer_of<'a>(
    action: Action<'a>,
    run: &Run<'a>,
    vector: &'a Vector,
) -> Result<Transfer<'a, 'static>> {
    let (remote, local) = (run.part.target.at(0), run.local[0] as Address);
    // SAFETY: a descriptor lends its local segments, and none of them is null.
    unsafe { Transfer::from_any_pointer(action, remote, local, Shape::Vector(vector), None) }
}

fn start_vector(
    action: Action,
    list: &[Descriptor],
    target: c_int,
    completion: impl Completion,
) -> Result<()> {
    let library = Library::get()?;
    library.rank(target)?;
    let (world, mode) = (library.team(), completion.mode()?);
    // Mostly one descriptor addresses one allocation, which one pass over its addresses shows.
    if let [only] = list
        && let Ok(
            segments @ Segments {
                remote: &[first, ..],
                ..
            },
        ) = only.segments(action)
        && let Ok(part) = library.memory.part(first, target)
    {
        let run = Run::new(segments, part, 0);
        if let Ok(transfer) = transfer_of(action, &run, &run.vector(action)?) {
            return completion.follow(world, raw::submit(world, transfer, mode)?);
        }
    }
    let list = list.iter().map(|descriptor| descriptor.segments(action));
    let runs = vector::runs(&library.memory, list, target)?;
    let vectors = runs.iter().map(|run| run.vector(action));
    let vectors = vectors.collect::<Result<Vec<_>>>()?;
    // All are checked before the first starts.
    let check =
        |(run, vector)| transfer_of(action, run, vector).map_err(|error| Run::explain(run, error));
    let transfers = runs
        .iter()
        .zip(&vectors)
        .map(check)
        .collect::<Result<_>>()?;
    completion.follow(world, vector::start(world, action, &runs, transfers, mode)?)
}

macro_rules! vectors {
    ($(fn $name:ident([$($first:tt)*], [$($last:tt)*]) = $action:expr, $completion:expr;)*) => {
        exports! { unsafe "P": $(
            fn $name(
                $($first)* descriptors: *mut Descriptor, count: c_int, target: c_int, $($last)*
            ) -> c_int = {
                let list = argument::array("descriptors", descriptors, argument::size("count", count)?)?;
                start_vector($action, list, target, $completion)
            };
        )* }
    };
}

vectors! {
    fn ARMCI_PutV([], []) = Action::Put, Blocking;
    fn ARMCI_GetV([], []) = Action::Get, Blocking;
    fn ARMCI_AccV([datatype: c_int, scale: Address,], [])
        = Action::Accumulate(&update(datatype, scale)?), Blocking;
    fn ARMCI_NbPutV([], [handle: Handle]) = Action::Put, handle;
    fn ARMCI_NbGetV([], [handle: Handle]) = Action::Get, handle;
    fn ARMCI_NbAccV([datatype: c_int, scale: Address,], [handle: Handle])
        = Action::Accumulate(&update(datatype, scale)?), handle;
}
