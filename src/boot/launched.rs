//! A rank's side of the built-in launcher.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::launcher::{LauncherMessage, RANK_VARIABLE};
use super::{Boot, process};
use crate::{Error, Result};

struct LauncherConnection {
    rank: usize,
    size: usize,
    socket: UnixStream,
    in_job: AtomicBool,
}

/// Kept for the life of the process, so that a later job rejoins the same ranks.
static CONNECTION: LazyLock<Option<LauncherConnection>> =
    LazyLock::new(LauncherConnection::inherit);

impl LauncherConnection {
    fn inherit() -> Option<Self> {
        let text = std::env::var(RANK_VARIABLE).ok()?;
        let numbers: Option<Vec<usize>> = text.split(',').map(|field| field.parse().ok()).collect();
        let [_, rank, size, socket, socket_inode, pipe, pipe_inode] = numbers?[..] else {
            return None;
        };
        let socket = process::take_inherited(socket, socket_inode)?.into();
        // If the launcher has died already, the first message to it fails.
        if let Some(pipe) = process::take_inherited(pipe, pipe_inode) {
            process::kill_on_close(pipe);
        }
        Some(Self {
            rank,
            size,
            socket,
            in_job: AtomicBool::new(false),
        })
    }

    fn send(&self, kind: u32, value: u32, bytes: &[u8]) -> io::Result<()> {
        (&self.socket)
            .write_all(&[bytemuck::bytes_of(&LauncherMessage { kind, value }), bytes].concat())
    }
}

/// Whether the launcher itself started this process, rather than a script or a rank.
fn is_launchers_child() -> bool {
    let parent = format!("{},", std::os::unix::process::parent_id());
    std::env::var(RANK_VARIABLE).is_ok_and(|text| text.starts_with(&parent))
}

pub(super) struct Launched(&'static LauncherConnection);

impl Launched {
    /// `None` if the launcher did not start this process.
    pub(super) fn join(wanted_ranks: Option<usize>) -> Result<Option<Self>> {
        let Some(connection) = CONNECTION.as_ref() else {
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
        if let Some(wanted) = wanted_ranks.filter(|&wanted| wanted != connection.size) {
            return Err(Error::Start(format!(
                "{wanted} ranks were asked for, but this program already runs as {}",
                connection.size
            )));
        }
        if connection.in_job.swap(true, Ordering::AcqRel) {
            return Err(Error::Start(
                "this process is already in a job: `run` cannot be nested, or called by two \
                 threads at once as the default test harness does"
                    .to_owned(),
            ));
        }
        Ok(Some(Self(connection)))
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
        let sent = self
            .0
            .send(LauncherMessage::GATHER, mine.len() as u32, mine);
        let answered = sent.and_then(|()| (&self.0.socket).read_exact(all));
        answered.map_err(Error::starting("talking to the launcher"))
    }

    fn is_supervised(&self) -> bool {
        is_launchers_child()
    }

    fn abort_job(&self, status: i32) {
        let _ = self.0.send(LauncherMessage::END, status as u32, &[]);
    }

    fn leave(&self) {
        let _ = self.0.send(LauncherMessage::LEAVE, 0, &[]);
        self.0.in_job.store(false, Ordering::Release);
    }
}
