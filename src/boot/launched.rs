//! A rank's side of the built-in launcher.

use std::io::{self, Read, Write};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::launcher::{LauncherMessage, RANK_VARIABLE, is_own_user, rank_address};
use super::{Boot, prepare_descriptors, process};
use crate::{Error, Result};

struct LauncherConnection {
    rank: usize,
    size: usize,
    socket: UnixStream,
    /// A name that tells this process's children, which inherit its variable, that the rank is taken.
    _claim: Option<UnixDatagram>,
    in_job: AtomicBool,
}

/// Kept for the life of the process, so that a later job rejoins the same ranks.
static CONNECTION: LazyLock<io::Result<Option<LauncherConnection>>> =
    LazyLock::new(LauncherConnection::open);

impl LauncherConnection {
    /// `None` if no launcher meant this process to be a rank.
    fn open() -> io::Result<Option<Self>> {
        let text = std::env::var(RANK_VARIABLE).unwrap_or_default();
        if text.is_empty() {
            return Ok(None);
        }
        let numbers: Vec<usize> = text.split(',').flat_map(str::parse).collect();
        let [_, rank, size, socket, socket_inode, pipe, pipe_inode] = numbers[..] else {
            return Err(io::Error::other("it is of another version"));
        };
        prepare_descriptors();
        let claim = UnixDatagram::bind_addr(&rank_address("rank", socket_inode as u64)?);
        let is_taken = matches!(&claim, Err(error) if error.kind() == io::ErrorKind::AddrInUse);
        // A wrapper such as Python's `subprocess` closes the descriptors, and the rank reconnects.
        let reconnect = |kind| {
            let address = rank_address("launcher", socket_inode as u64)?;
            let mut connection = UnixStream::connect_addr(&address)?;
            if !is_own_user(&connection) {
                return Err(io::Error::other("it runs as another user"));
            }
            connection.write_all(bytemuck::bytes_of(&LauncherMessage { kind, value: 0 }))?;
            Ok(connection)
        };
        let (socket, pipe) = match process::take_inherited(socket, socket_inode) {
            Some(socket) => (socket.into(), process::take_inherited(pipe, pipe_inode)),
            None if is_taken => return Ok(None),
            None => (
                reconnect(LauncherMessage::NEW_SOCKET)?,
                Some(reconnect(LauncherMessage::NEW_KILL_PIPE)?.into()),
            ),
        };
        // If the launcher has died already, the first message to it fails.
        pipe.into_iter().for_each(process::kill_on_close);
        Ok(Some(Self {
            rank,
            size,
            socket,
            _claim: claim.ok(),
            in_job: AtomicBool::new(false),
        }))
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
        let unreachable = |cause| {
            Error::Start(format!(
                "this rank has lost the descriptors that it inherited, and cannot reach its \
                 launcher: {cause}. If it is meant to be a job of its own, unset {RANK_VARIABLE}"
            ))
        };
        let Some(connection) = CONNECTION.as_ref().map_err(unreachable)? else {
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
