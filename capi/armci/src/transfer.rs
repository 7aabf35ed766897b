//! Starting a transfer, and the contiguous and single-value forms.

use std::ffi::{c_int, c_long};

use farspan::raw::{self, Action, Shape, SignalOp, Transfer, Update};
use farspan::{Atomic, Complex32, Complex64, Element, Result};

use crate::argument;
use crate::handle::{Blocking, Completion, Copied, Handle};
use crate::library::Library;

pub type Address = *mut u8;

/// The two sides of a transfer.
#[derive(Clone, Copy)]
pub struct Ends {
    pub src: Address,
    pub dst: Address,
    pub target: c_int,
}

/// An `int` on the target, and what it becomes after the data has arrived.
pub type Flag = (*mut c_int, c_int);

/// Orders what belongs to the source and the destination as local and remote.
#[inline(always)]
pub fn local_first<T>(action: Action, src: T, dst: T) -> (T, T) {
    match action {
        Action::Get => (dst, src),
        _ => (src, dst),
    }
}

/// The accumulate that an `ARMCI_ACC_*` code names.
#[inline(always)]
pub unsafe fn update(datatype: c_int, scale: Address) -> Result<Update> {
    #[inline(always)]
    unsafe fn add<T: Element>(scale: Address) -> Result<Update> {
        let scale = argument::not_null("scale", scale)?.cast::<T>();
        // SAFETY: the caller's promise.
        Ok(Update::add(unsafe { scale.read_unaligned() }))
    }
    // SAFETY: the caller's promise.
    unsafe {
        match datatype {
            0 => add::<c_int>(scale),
            1 => add::<c_long>(scale),
            2 => add::<f32>(scale),
            3 => add::<f64>(scale),
            4 => add::<Complex32>(scale),
            5 => add::<Complex64>(scale),
            43 => Ok(Update::xor::<c_long>()),
            _ => Err(invalid!("there is no accumulate type {datatype}")),
        }
    }
}

/// The way of every contiguous and strided transfer.
#[inline(always)]
pub unsafe fn start(
    action: Action,
    ends: Ends,
    shape: Shape,
    flag: Option<Flag>,
    completion: impl Completion,
) -> Result<()> {
    let (library, target) = (Library::get()?, ends.target);
    let signal = match flag {
        Some((flag, value)) => Some(SignalOp {
            word: library.memory.place(flag.cast(), target)?,
            op: Atomic::Set(value).into(),
        }),
        None => None,
    };
    let (local, remote) = local_first(action, ends.src, ends.dst);
    // The addresses of an empty transfer mean nothing, but its flag is still set.
    let remote = match signal {
        _ if shape.bytes() != 0 => {
            argument::not_null("the local buffer", local)?;
            library.memory.place(remote, target)?
        }
        Some(signal) => signal.word,
        None => return library.rank(target).map(drop),
    };
    // SAFETY: ARMCI requires the program to keep its buffer until the transfer is complete.
    unsafe {
        let transfer = Transfer::from_raw(action, remote, local, shape, signal)?;
        completion.follow(
            library,
            raw::submit(library.team(), transfer, completion.mode())?,
        )
    }
}

#[inline(always)]
unsafe fn contiguous(
    action: Action,
    ends: Ends,
    bytes: c_int,
    completion: impl Completion,
) -> Result<()> {
    let shape = Shape::Contiguous(argument::size("bytes", bytes)?);
    // SAFETY: the caller's promise.
    unsafe { start(action, ends, shape, None, completion) }
}

#[inline(always)]
unsafe fn put_value<T>(
    mut value: T,
    dst: Address,
    target: c_int,
    completion: impl Completion,
) -> Result<()> {
    let ends = Ends {
        src: (&raw mut value).cast(),
        dst,
        target,
    };
    // SAFETY: a put this small is copied before the call returns.
    unsafe {
        contiguous(
            Action::Put,
            ends,
            size_of::<T>() as c_int,
            Copied(completion),
        )
    }
}

#[inline(always)]
fn get_value<T: Element>(src: Address, target: c_int) -> Result<T> {
    let mut value = T::default();
    let ends = Ends {
        src,
        dst: (&raw mut value).cast(),
        target,
    };
    // SAFETY: the call blocks, and any bits are an element.
    unsafe { contiguous(Action::Get, ends, size_of::<T>() as c_int, Blocking)? };
    Ok(value)
}

exports! { "P":
    fn ARMCI_Put(src: Address, dst: Address, bytes: c_int, target: c_int) -> c_int
        = contiguous(Action::Put, Ends { src, dst, target }, bytes, Blocking);
    fn ARMCI_Get(src: Address, dst: Address, bytes: c_int, target: c_int) -> c_int
        = contiguous(Action::Get, Ends { src, dst, target }, bytes, Blocking);
    fn ARMCI_Acc(
        datatype: c_int, scale: Address, src: Address, dst: Address, bytes: c_int, target: c_int,
    ) -> c_int = {
        let update = update(datatype, scale)?;
        contiguous(Action::Accumulate(&update), Ends { src, dst, target }, bytes, Blocking)
    };

    fn ARMCI_NbPut(src: Address, dst: Address, bytes: c_int, target: c_int, handle: Handle) -> c_int
        = contiguous(Action::Put, Ends { src, dst, target }, bytes, handle);
    fn ARMCI_NbGet(src: Address, dst: Address, bytes: c_int, target: c_int, handle: Handle) -> c_int
        = contiguous(Action::Get, Ends { src, dst, target }, bytes, handle);
    fn ARMCI_NbAcc(
        datatype: c_int, scale: Address, src: Address, dst: Address, bytes: c_int, target: c_int,
        handle: Handle,
    ) -> c_int = {
        let update = update(datatype, scale)?;
        contiguous(Action::Accumulate(&update), Ends { src, dst, target }, bytes, handle)
    };

    fn ARMCI_Put_flag(
        src: Address, dst: Address, bytes: c_int, flag: *mut c_int, value: c_int, target: c_int,
    ) -> c_int = {
        let shape = Shape::Contiguous(argument::size("bytes", bytes)?);
        start(Action::Put, Ends { src, dst, target }, shape, Some((flag, value)), Blocking)
    };

    fn ARMCI_GetValue(src: Address, dst: Address, target: c_int, bytes: c_int) -> c_int
        = contiguous(Action::Get, Ends { src, dst, target }, bytes, Blocking);
    fn ARMCI_NbGetValue(
        src: Address, dst: Address, target: c_int, bytes: c_int, handle: Handle,
    ) -> c_int = contiguous(Action::Get, Ends { src, dst, target }, bytes, handle);

    fn ARMCI_Copy(src: Address, dst: Address, bytes: c_int) = {
        let bytes = argument::size("bytes", bytes)?;
        if bytes != 0 {
            argument::not_null("src", src)?.copy_to(argument::not_null("dst", dst)?, bytes);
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
