//! A rank's side of the built-in launcher.

use std::io::{self, Read, Write};
use std::os::fd::{FromRawFd, RawFd};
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
        let [rank, size, descriptor, inode] = numbers?[..] else {
            return None;
        };
        if std::fs::metadata(format!("/proc/self/fd/{descriptor}"))
            .ok()?
            .ino()
            != inode as u64
        {
            return None;
        }
        // SAFETY: the inode shows that this is the launcher's socket, which nothing else here owns.
        let socket = unsafe { UnixStream::from_raw_fd(descriptor as RawFd) };
        fcntl_setfd(&socket, FdFlags::CLOEXEC).ok()?;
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

pub(super) struct Launched(&'static Place);

impl Launched {
    /// `None` if the launcher did not start this process.
    pub(super) fn join(wanted_ranks: Option<usize>) -> Result<Option<Self>> {
        let Some(place) = PLACE.as_ref() else {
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

    fn end_job(&self, status: i32) {
        let _ = self.0.send(Message::END, status as u32, &[]);
    }

    fn leave(&self) {
        let _ = self.0.send(Message::LEAVE, 0, &[]);
        self.0.in_job.store(false, Ordering::Release);
    }
}
