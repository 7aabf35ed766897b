//! The counts and strides of a strided call.

use std::ffi::c_int;

use farspan::raw::{Level, Plan};
use farspan::{Error, Result};

const MAX_LEVELS: usize = 8;

#[derive(Clone, Copy)]
pub struct Rows<'a> {
    /// The bytes of a row, and then how often each level repeats.
    pub count: &'a [c_int],
    pub src_strides: &'a [c_int],
    pub dst_strides: &'a [c_int],
}

impl Rows<'_> {
    #[inline(always)]
    pub fn check_levels(levels: c_int) -> Result<usize> {
        match levels as usize {
            levels @ ..=MAX_LEVELS => Ok(levels),
            _ => Err(invalid!(
                "levels is {levels}, but must be from 0 to {MAX_LEVELS}"
            )),
        }
    }

    /// Runs `run` on their plan. A plan is too large to be returned cheaply.
    #[inline(always)]
    pub fn with_plan(self, run: impl FnOnce(&Plan) -> Result<()>) -> Result<()> {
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
    pub fn explain(self, error: Error) -> Error {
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
