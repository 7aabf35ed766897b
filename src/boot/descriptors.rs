//! Keeping the library's file descriptors out of the program's way.

use std::os::fd::{AsFd, AsRawFd, IntoRawFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags, open};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit, setrlimit};

/// Call right before each call that creates descriptors: `open`, `socket`, a non-blocking
/// `accept`, or a function of a system library that makes its own.
///
/// A new descriptor gets the lowest free number. If the program has closed a standard stream, that
/// is 0, 1 or 2, and its next `printf` would write into our socket or file. So this fills each such
/// number with a placeholder on which reads and writes still fail with `EBADF`. The placeholder is
/// never closed by us, so the program may replace it with `dup2` or `freopen` at any time.
///
/// It also doubles the soft `ulimit -n` when half of it is in use, as far as the hard limit allows.
/// The usual 1024 is too low for a server or launcher of many ranks.
pub(crate) fn prepare_descriptors() {
    let lowest_free = loop {
        let placeholder = |path| open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        match placeholder("/dev/null").or_else(|_| placeholder("/")) {
            Ok(file) if file.as_raw_fd() <= 2 => _ = file.into_raw_fd(),
            Ok(file) => break file.as_raw_fd() as u64,
            Err(Errno::MFILE) => break u64::MAX,
            Err(_) => return,
        }
    };
    let mut limit = getrlimit(Resource::Nofile);
    if let Some(soft) = limit.current.filter(|soft| lowest_free > soft / 2) {
        limit.current = Some(limit.maximum.unwrap_or(u64::MAX).min(2 * soft));
        let _ = setrlimit(Resource::Nofile, limit);
    }
}

/// Whether `descriptor` can be read, or has reached its end, right now.
pub(crate) fn is_readable(descriptor: impl AsFd) -> bool {
    is_ready(descriptor, PollFlags::IN)
}

/// Whether `descriptor` has one of `events`, or has failed.
pub(crate) fn is_ready(descriptor: impl AsFd, events: PollFlags) -> bool {
    let watched = &mut [PollFd::new(&descriptor, events)];
    poll(watched, Some(&Timespec::default())) == Ok(1)
}

/// For a socket whose work is all answered. After an orderly close its port would be taken for a
/// minute, and ports would run out.
pub(crate) fn reset_on_close(socket: impl AsFd) {
    let _ = rustix::net::sockopt::set_socket_linger(socket, Some(Duration::ZERO));
}
