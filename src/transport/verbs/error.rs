//! Errors that name the step that failed, and its likely remedy.

use std::io;

pub(super) const LOCKED_MEMORY_REMEDY: &str =
    "raise the locked-memory limit of the ranks: `ulimit -l unlimited`";

/// For `map_err`.
pub(super) fn failed(doing: &str) -> impl FnOnce(io::Error) -> io::Error {
    move |cause| {
        let remedy = match cause.raw_os_error() {
            Some(libc::ENOMEM | libc::EPERM) => LOCKED_MEMORY_REMEDY,
            Some(libc::EMFILE) => "see `ulimit -n`",
            Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ETIMEDOUT) => {
                "FARSPAN_RDMA_DEVICE and FARSPAN_RDMA_GID_INDEX pick the network"
            }
            _ => return io::Error::other(format!("{doing}: {cause}")),
        };
        io::Error::other(format!("{doing}: {cause}; {remedy}"))
    }
}

/// For a call that returns 0 or an `errno`, which some providers negate.
pub(super) fn check(doing: &str, status: i32) -> io::Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(failed(doing)(io::Error::from_raw_os_error(status.abs()))),
    }
}
