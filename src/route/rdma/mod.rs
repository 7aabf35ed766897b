//! The direct route: puts and gets as RDMA writes and reads, which need no CPU at the target.

mod adapter;
mod device;
mod direct;
mod keeper;
mod line;
mod local;
mod port;
mod queue;
#[path = "../../transport/verbs/sys.rs"]
mod sys;

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::time::Duration;

pub(crate) use adapter::Adapter;
pub(super) use device::{Access, Device, Need, Pinned};
pub(super) use direct::Direct;
pub(super) use queue::{Address, Capacity, Completions, Queue, Verb};
use rustix::event::{PollFd, PollFlags, poll};

use crate::boot::Secret;

/// A failed step, which keeps its `errno` for a rank on another node.
#[derive(Debug, thiserror::Error)]
#[error("{doing}: {cause}{}", remedy(.cause))]
struct Failed {
    doing: &'static str,
    cause: io::Error,
}

fn remedy(cause: &io::Error) -> String {
    match cause.raw_os_error() {
        Some(libc::ENOMEM | libc::EPERM) => format!("; {}", device::LOCKED_MEMORY_REMEDY),
        Some(libc::EMFILE) => "; see `ulimit -n`".to_owned(),
        Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ETIMEDOUT) => {
            "; FARSPAN_RDMA_DEVICE and FARSPAN_RDMA_GID_INDEX pick the network".to_owned()
        }
        _ => String::new(),
    }
}

fn failed(doing: &'static str, cause: io::Error) -> io::Error {
    io::Error::other(Failed { doing, cause })
}

/// The `errno` behind `error`.
pub(super) fn error_code(error: &io::Error) -> i32 {
    let step = error
        .get_ref()
        .and_then(|inner| inner.downcast_ref::<Failed>());
    let cause = step.map_or(error, |step| &step.cause);
    cause.raw_os_error().unwrap_or(libc::EIO)
}

/// For a call that returns 0 or an `errno`.
pub(super) fn check(doing: &'static str, status: i32) -> io::Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(failed(doing, io::Error::from_raw_os_error(status.abs()))),
    }
}

/// For a call that has just returned an object, or null with `errno` set.
fn made<T>(doing: &'static str, object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| failed(doing, io::Error::last_os_error()))
}

/// Every byte is compared, so the time taken tells nothing.
pub(super) fn is_same_secret(one: &Secret, other: &Secret) -> bool {
    let difference = std::iter::zip(one, other).fold(0, |bits, (one, other)| bits | one ^ other);
    std::hint::black_box(difference) == 0
}

/// Sleeps until `descriptor` is readable, or for `at_most`.
fn sleep_on(descriptor: BorrowedFd, at_most: Duration) -> io::Result<()> {
    let mut watched = [PollFd::from_borrowed_fd(descriptor, PollFlags::IN)];
    match poll(&mut watched, at_most.try_into().ok().as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
