//! The routines that are ordered with a CUDA stream, apart from the transfers.

use std::ffi::{c_int, c_void};

use farspan::Result;
use farspan::cuda::Stream;
use farspan::raw::{self, SignalOp};

use super::transfers::signal;
use super::waits::comparison;
use crate::library::Library;
use crate::teams::world_pe;

/// # Safety
/// `handle` is a CUDA stream that outlives the result.
pub(super) unsafe fn stream_of(handle: *mut c_void) -> Result<Stream> {
    let unused = || invalid!("there is no device memory yet: call shmemx_malloc_device first");
    let gpu = Library::get()?.gpu.get().ok_or_else(unused)?;
    // SAFETY: the stream outlives the result.
    unsafe { gpu.stream_from_raw(handle) }
}

entries! { unsafe:
    fn signal_op_on_stream(call, word: usize, value: u64, op: c_int, pe: c_int, stream: *mut c_void) = {
        let library = Library::get()?;
        let word = library.memory.locate(word)?.on(world_pe(library.world(), pe)?)?;
        let op = signal(value, op)?.into();
        raw::untyped_stream(&stream_of(stream)?).signal(SignalOp { word, op })
    };

    fn signal_wait_until_on_stream(call, word: usize, cmp: c_int, value: u64, stream: *mut c_void) = {
        let library = Library::get()?;
        let word = library.memory.locate(word)?.on(library.world().rank())?;
        raw::untyped_stream(&stream_of(stream)?).wait_until(word, comparison(cmp)?, value)
    };

    fn barrier_all_on_stream(call, stream: *mut c_void) = {
        Library::get()?.open_gpu()?;
        stream_of(stream)?.barrier()
    };
}
