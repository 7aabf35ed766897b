//! Loading the CUDA driver, and wording its errors.

use std::sync::OnceLock;

use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;

use crate::{Error, Result};

pub(super) const LIBRARY: &str = "libcuda.so.1";
/// The release that the kernels were compiled with.
const OLDEST_VERSION: i32 = 12_000;

/// Calls a function of the driver, once [`load`] has succeeded.
macro_rules! cuda {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::memory::device::driver::check(
            stringify!($function),
            cudarc::driver::sys::$function($($argument),*),
        )
    };
}
pub(super) use cuda;

pub(super) fn check(function: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let error = DriverError(status);
    let [name, meaning] = [error.error_name(), error.error_string()]
        .map(|text| text.unwrap_or(c"unknown").to_string_lossy());
    let message = format!("{function} reports {name}: {meaning}");
    Err(match status {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::OutOfMemory(message),
        _ => Error::Device(message),
    })
}

/// [`check`] for a query: whether the work is complete.
pub(super) fn check_query(function: &str, status: CUresult) -> Result<bool> {
    match status {
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        status => check(function, status).map(|()| true),
    }
}

/// Loads and initializes the driver. `cudarc` would panic if it or one of its functions is missing.
pub(super) fn load() -> Result<()> {
    static LOADED: OnceLock<Result<libloading::Library, libloading::Error>> = OnceLock::new();
    // SAFETY: the driver's initializers ask nothing of their caller.
    if let Err(cause) = LOADED.get_or_init(|| unsafe { libloading::Library::new(LIBRARY) }) {
        return Err(Error::Device(format!(
            "the NVIDIA driver is not installed: {cause}"
        )));
    }
    let mut version = 0;
    // SAFETY: the driver is loaded, every release has both functions, and `version` is writable.
    unsafe { cuda!(cuInit(0)).and_then(|()| cuda!(cuDriverGetVersion(&mut version)))? };
    if version < OLDEST_VERSION {
        return Err(Error::Device(format!(
            "the NVIDIA driver is for CUDA {}.{}, but 12.0 or later is needed",
            version / 1000,
            version % 1000 / 10
        )));
    }
    Ok(())
}
