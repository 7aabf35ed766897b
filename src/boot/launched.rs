//! A rank's side of the built-in launcher.

use std::io::{self, Read, Write};
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::{FdFlags, fcntl_setfd};

use super::Boot;
use super::launcher::{Message, PLACE_VARIABLE};
use crate::{Error, Result};

struct Place {
    rank: usize,
    size: usize,
    socket: UnixStream,
    in_job: AtomicBool,
}

/// Kept for the life of the process, so that a later job rejoins the same ranks.
static PLACE: LazyLock<Option<Place>> = LazyLock::new(Place::inherit);

impl Place {
    fn inherit() -> Option<Self> {
        let text = std::env::var(PLACE_VARIABLE).ok()?;
        let numbers: Option<Vec<usize>> = text.split(',').map(|field| field.parse().ok()).collect();
        let [_, rank, size, socket, socket_inode, pipe, pipe_inode] = numbers?[..] else {
            return None;
        };
        let socket = take_descriptor(socket, socket_inode)?.into();
        if let Some(lifeline) = take_descriptor(pipe, pipe_inode) {
            die_with(lifeline);
        }
        Some(Self {
            rank,
            size,
            socket,
            in_job: AtomicBool::new(false),
        })
    }

    fn send(&self, kind: u32, value: u32, bytes: &[u8]) -> io::Result<()> {
        (&self.socket).write_all(&[bytemuck::bytes_of(&Message { kind, value }), bytes].concat())
    }
}

/// Whether the launcher itself started this process, rather than a script or a rank.
fn is_launchers_child() -> bool {
    let parent = format!("{},", std::os::unix::process::parent_id());
    std::env::var(PLACE_VARIABLE).is_ok_and(|place| place.starts_with(&parent))
}

fn take_descriptor(number: usize, inode: usize) -> Option<OwnedFd> {
    let file = std::fs::metadata(format!("/proc/self/fd/{number}")).ok()?;
    // SAFETY: the inode shows that it comes from the launcher, so nothing else here owns it.
    let descriptor =
        (file.ino() == inode as u64).then(|| unsafe { OwnedFd::from_raw_fd(number as RawFd) })?;
    fcntl_setfd(&descriptor, FdFlags::CLOEXEC).ok()?;
    Some(descriptor)
}

/// Has the kernel kill this process when the launcher's end of the pipe closes. If it has closed
/// already, the first message to the launcher fails.
fn die_with(lifeline: OwnedFd) {
    const F_SETSIG: i32 = 10;
    let lifeline = lifeline.into_raw_fd();
    // SAFETY: these commands take plain numbers, and the descriptor stays open for ever.
    unsafe {
        libc::fcntl(lifeline, libc::F_SETOWN, libc::getpid());
        libc::fcntl(lifeline, F_SETSIG, libc::SIGKILL);
        libc::fcntl(lifeline, libc::F_SETFL, libc::O_ASYNC);
    }
}

pub(super) struct Launched(&'static Place);

impl Launched {
    /// `None` if the launcher did not start this process.
    pub(super) fn join(wanted_ranks: Option<usize>) -> Result<Option<Self>> {
        let Some(place) = PLACE.as_ref() else {
            // Otherwise each rank would launch more ranks, without end.
            if is_launchers_child() {
                return Err(Error::Start(
                    "this rank cannot reach its launcher: the program has closed the descriptors \
                     that it inherited, or the launcher is of another version"
                        .to_owned(),
                ));
            }
            return Ok(None);
        };
        if let Some(wanted) = wanted_ranks.filter(|&wanted| wanted != place.size) {
            return Err(Error::Start(format!(
                "{wanted} ranks were asked for, but this program already runs as {}",
                place.size
            )));
        }
        if place.in_job.swap(true, Ordering::AcqRel) {
            return Err(Error::Start(
                "this process is already in a job: `run` cannot be nested, or called by two \
                 threads at once as the default test harness does"
                    .to_owned(),
            ));
        }
        Ok(Some(Self(place)))
    }
}

impl Boot for Launched {
    fn rank(&self) -> usize {
        self.0.rank
    }

    fn size(&self) -> usize {
        self.0.size
    }

    fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        let sent = self.0.send(Message::GATHER, mine.len() as u32, mine);
        let answered = sent.and_then(|()| (&self.0.socket).read_exact(all));
        answered.map_err(Error::starting("talking to the launcher"))
    }

    fn is_supervised(&self) -> bool {
        is_launchers_child()
    }

    fn end_job(&self, status: i32) {
        let _ = self.0.send(Message::END, status as u32, &[]);
    }

    fn leave(&self) {
        let _ = self.0.send(Message::LEAVE, 0, &[]);
        self.0.in_job.store(false, Ordering::Release);
    }
}
