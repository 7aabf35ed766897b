//! The strided forms.

use std::ffi::c_int;

use farspan::raw::{self, Action, Level, Plan, Shape};
use farspan::{Error, Result};

use crate::argument;
use crate::handle::{Blocking, Completion, Handle};
use crate::transfer::{self, Address, Ends, Flag, update};

const MAX_LEVELS: usize = 8;

type Ints = *mut c_int;

/// The arrays that describe a strided transfer.
#[derive(Clone, Copy)]
struct Rows<'a> {
    /// The bytes of a row, and then how often each level repeats.
    count: &'a [c_int],
    src_strides: &'a [c_int],
    dst_strides: &'a [c_int],
}

impl Rows<'_> {
    #[inline(always)]
    unsafe fn new(
        src_strides: Ints,
        dst_strides: Ints,
        count: Ints,
        levels: c_int,
    ) -> Result<Self> {
        if levels as usize > MAX_LEVELS {
            return Err(invalid!(
                "levels is {levels}, but must be from 0 to {MAX_LEVELS}"
            ));
        }
        let levels = levels as usize;
        // SAFETY: the caller's promise.
        unsafe {
            Ok(Self {
                count: argument::array("count", count, levels + 1)?,
                src_strides: argument::array("src_strides", src_strides, levels)?,
                dst_strides: argument::array("dst_strides", dst_strides, levels)?,
            })
        }
    }

    /// Runs `run` on their plan. A plan is too large to be returned cheaply.
    #[inline(always)]
    fn with_plan(self, run: impl FnOnce(&Plan) -> Result<()>) -> Result<()> {
        if self.count.iter().any(|&count| count < 0) {
            return Err(self.explain(invalid!("a count is negative")));
        }
        let strides = self.src_strides.iter().zip(self.dst_strides);
        let levels = self.count[1..]
            .iter()
            .zip(strides)
            .map(|(&count, (&src, &dst))| Level {
                count: count as usize,
                src_stride: src as isize,
                dst_stride: dst as isize,
            });
        match &Plan::new(self.count[0] as usize, levels) {
            Ok(plan) => run(plan),
            Err(cause) => Err(cause.clone().into()),
        }
        .map_err(|error| self.explain(error))
    }

    /// Adds the values behind the pointers.
    #[cold]
    fn explain(self, error: Error) -> Error {
        let Self {
            count,
            src_strides,
            dst_strides,
        } = self;
        invalid!(
            "{error} (count={count:?}, src_strides={src_strides:?}, dst_strides={dst_strides:?})"
        )
    }
}

#[inline(always)]
unsafe fn start(
    action: Action,
    ends: Ends,
    rows: Rows,
    flag: Option<Flag>,
    completion: impl Completion,
) -> Result<()> {
    // Global Arrays sends its contiguous transfers this way too.
    if let &[bytes @ 0..=c_int::MAX] = rows.count {
        let shape = Shape::Contiguous(bytes as usize);
        // SAFETY: the caller's promise.
        return unsafe { transfer::start(action, ends, shape, flag, completion) }
            .map_err(|error| rows.explain(error));
    }
    // SAFETY: the caller's promise.
    rows.with_plan(|plan| unsafe {
        transfer::start(action, ends, Shape::of(plan), flag, completion)
    })
}

/// Copies rows as `side` says, one side being packed.
unsafe fn copy(src: Address, dst: Address, rows: Rows, side: fn(&Plan) -> Plan) -> Result<()> {
    rows.with_plan(|plan| {
        if plan.bytes() != 0 {
            let (src, dst) = (
                argument::not_null("the source", src)?,
                argument::not_null("the destination", dst)?,
            );
            // SAFETY: the caller's promise.
            unsafe { raw::copy(&side(plan), src, dst) };
        }
        Ok(())
    })
}

/// Exports calls that have the usual strided arguments, and others before and after them.
macro_rules! strided {
    ($(
        fn $name:ident([$($first:tt)*], [$($middle:tt)*], [$($last:tt)*])
            = $action:expr, $flag:expr, $completion:expr;
    )*) => {
        exports! { "P": $(
            fn $name(
                $($first)* src: Address, src_strides: Ints, dst: Address, dst_strides: Ints,
                count: Ints, levels: c_int, $($middle)* target: c_int, $($last)*
            ) -> c_int = {
                let rows = Rows::new(src_strides, dst_strides, count, levels)?;
                start($action, Ends { src, dst, target }, rows, $flag, $completion)
            };
        )* }
    };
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

exports! { "p":
    fn armci_write_strided(src: Address, levels: c_int, strides: Ints, count: Ints, packed: Address)
        = copy(src, packed, Rows::new(strides, strides, count, levels)?, Plan::packing);
    fn armci_read_strided(dst: Address, levels: c_int, strides: Ints, count: Ints, packed: Address)
        = copy(packed, dst, Rows::new(strides, strides, count, levels)?, Plan::unpacking);
}
