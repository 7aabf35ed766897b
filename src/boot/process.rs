//! Starting and ending processes: the calls that have no safe form in the standard library.

use std::io;
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

use super::GRACE;

/// Flushes C's streams, calls `abort_job`, and ends this process. It runs no exit handlers, since
/// they might wait for other ranks.
pub(super) fn exit(status: i32, abort_job: impl FnOnce()) -> ! {
    // SAFETY: `_exit` has no precondition.
    let exit_now = move || -> ! { unsafe { libc::_exit(status) } };
    // Flushing waits for a thread that is reading a stream, and MPI may wait for a lost host.
    let _ = std::thread::Builder::new().spawn(move || {
        std::thread::sleep(GRACE);
        exit_now();
    });
    flush_c_streams();
    abort_job();
    exit_now()
}

/// Writes out what the C library has buffered for any stream.
pub fn flush_c_streams() {
    // SAFETY: a null stream means every open one.
    unsafe { libc::fflush(std::ptr::null_mut()) };
}

/// Starts a child that inherits `descriptors`, and that is killed when the calling thread ends.
pub(super) fn spawn(mut command: Command, descriptors: [OwnedFd; 2]) -> io::Result<Child> {
    let parent = getpid();
    let prepare = move || {
        for descriptor in &descriptors {
            fcntl_setfd(descriptor, FdFlags::empty())?;
        }
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // The parent may have died before the signal was asked for.
        match getppid() == Some(parent) {
            true => Ok(()),
            false => Err(io::ErrorKind::Other.into()),
        }
    };
    // SAFETY: `prepare` makes only system calls, which are allowed between fork and exec.
    unsafe { command.pre_exec(prepare) }.spawn()
}

/// Takes, once, a descriptor that [`spawn`] has passed on, if `number` still has that `inode`.
pub(super) fn take_inherited(number: usize, inode: usize) -> Option<OwnedFd> {
    let file = std::fs::metadata(format!("/proc/self/fd/{number}")).ok()?;
    // SAFETY: the inode shows that it comes from the launcher, so nothing else here owns it.
    let descriptor =
        (file.ino() == inode as u64).then(|| unsafe { OwnedFd::from_raw_fd(number as RawFd) })?;
    fcntl_setfd(&descriptor, FdFlags::CLOEXEC).ok()?;
    Some(descriptor)
}

/// Has the kernel kill this process when the other end of `pipe` closes from now on.
pub(super) fn kill_on_close(pipe: OwnedFd) {
    const F_SETSIG: i32 = 10;
    let pipe = pipe.into_raw_fd();
    // SAFETY: these commands take plain numbers, and the descriptor stays open for ever.
    unsafe {
        libc::fcntl(pipe, libc::F_SETOWN, libc::getpid());
        libc::fcntl(pipe, F_SETSIG, libc::SIGKILL);
        libc::fcntl(pipe, libc::F_SETFL, libc::O_ASYNC);
    }
}
