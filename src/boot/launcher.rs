//! The built-in launcher: starts local ranks, relays their start-up messages, and ends them all
//! when one fails.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use rustix::event::{PollFd, PollFlags, poll};

use super::{prepare_descriptors, process, say};
use crate::{Error, Result};

/// Holds `launcher's pid,rank,size`, then `descriptor,inode` of the rank's socket and of its kill
/// pipe. The inodes show whether the descriptors are still the launcher's.
pub(super) const RANK_VARIABLE: &str = "FARSPAN_LAUNCHED";

/// A name for one rank of one launcher, in the abstract namespace of Unix sockets.
pub(super) fn rank_address(purpose: &str, socket_inode: u64) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("farspan-{purpose}-{socket_inode}"))
}

/// Any process on the host can use an abstract name, so both ends of a connection check this.
pub(super) fn is_own_user(peer: &UnixStream) -> bool {
    let peer = rustix::net::sockopt::socket_peercred(peer);
    peer.is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

/// What a rank sends to the launcher.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct LauncherMessage {
    pub(super) kind: u32,
    pub(super) value: u32,
}

impl LauncherMessage {
    /// `value` bytes follow; the answer is every rank's bytes. The rank is in a job from now on.
    pub(super) const GATHER: u32 = 0;
    /// The rank's job is over.
    pub(super) const LEAVE: u32 = 1;
    /// End all ranks, and exit with status `value`.
    pub(super) const END: u32 = 2;
    /// Begins a new connection, which takes the place of the rank's socket.
    pub(super) const NEW_SOCKET: u32 = 3;
    /// Begins a new connection, which takes the place of the rank's kill pipe.
    pub(super) const NEW_KILL_PIPE: u32 = 4;
}

/// How often exits are looked for; a rank's closing socket usually tells sooner.
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long the other ranks get after a failure, so that its first cause is reported too.
const TIME_TO_REPORT: Duration = Duration::from_millis(50);
/// How long they get after a failure outside a job, to finish their output.
const TIME_TO_FINISH_OUTPUT: Duration = Duration::from_secs(3);

struct RankProcess {
    process: Child,
    /// Closing them kills the rank, even where `process` is only a script that started it.
    kill_pipes: Vec<OwnedFd>,
    /// For a rank whose inherited descriptors a wrapper has closed.
    listener: Option<UnixListener>,
    socket: Option<UnixStream>,
    in_job: bool,
    contribution: Option<Vec<u8>>,
    status: Option<ExitStatus>,
}

impl Drop for RankProcess {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Runs this program again, with its arguments, as `size` ranks.
pub(super) fn launch_self(size: usize) -> Result<i32> {
    let program = std::env::current_exe().map_err(Error::starting("finding this program"))?;
    launch(size, || {
        let mut arguments = std::env::args_os();
        let mut command = Command::new(&program);
        command
            .arg0(arguments.next().unwrap_or_default())
            .args(arguments);
        command
    })
}

/// Runs `size` ranks, each from a new `command()`, and returns the job's exit status.
///
/// Rank 0 gets the standard input. The ranks die with the calling thread.
pub fn launch(size: usize, command: impl Fn() -> Command) -> Result<i32> {
    crate::Options::default().ranks(size).check()?;
    let start = |rank| {
        let command = command();
        let doing = format!(
            "starting {} as rank {rank}",
            command.get_program().display()
        );
        spawn(command, rank, size).map_err(Error::starting(&doing))
    };
    let mut ranks = (0..size).map(start).collect::<Result<Vec<_>>>()?;
    Ok(supervise(&mut ranks)?)
}

fn spawn(mut command: Command, rank: usize, size: usize) -> io::Result<RankProcess> {
    prepare_descriptors();
    let (ours, theirs) = UnixStream::pair()?;
    let (far_end, kill_pipe) = io::pipe()?;
    let address = rank_address("launcher", rustix::fs::fstat(&theirs)?.st_ino)?;
    let listener = UnixListener::bind_addr(&address).ok();
    let inherited: [OwnedFd; 2] = [theirs.into(), far_end.into()];
    let mut variable = format!("{},{rank},{size}", std::process::id());
    for descriptor in &inherited {
        let inode = rustix::fs::fstat(descriptor)?.st_ino;
        variable += &format!(",{},{inode}", descriptor.as_raw_fd());
    }
    command.env(RANK_VARIABLE, variable);
    if rank != 0 {
        command.stdin(Stdio::null());
    }
    Ok(RankProcess {
        process: process::spawn(command, inherited)?,
        kill_pipes: vec![kill_pipe.into()],
        listener,
        socket: Some(ours),
        in_job: false,
        contribution: None,
        status: None,
    })
}

fn supervise(ranks: &mut [RankProcess]) -> io::Result<i32> {
    let mut first_failure = None;
    loop {
        for (rank, is_listener) in readable(ranks)? {
            if is_listener {
                // A rank whose connection fails reports that itself.
                let _ = ranks[rank].accept();
                continue;
            }
            match ranks[rank].receive() {
                Ok(None) => {}
                Ok(Some(status)) => return report_deaths(ranks).map(|_| status),
                Err(_) => ranks[rank].socket = None,
            }
        }
        if ranks.iter().all(|rank| rank.contribution.is_some()) {
            answer_gather(ranks);
        }
        for rank in ranks.iter_mut().filter(|rank| rank.status.is_none()) {
            rank.status = rank.process.try_wait()?;
            // What it said last, such as that it has left the job, decides what its exit means.
            while rank.status.is_some() && rank.has_message() {
                match rank.receive() {
                    Ok(None) => {}
                    Ok(Some(status)) => return Ok(status),
                    Err(_) => rank.socket = None,
                }
            }
        }
        let awaited = ranks.iter().any(|rank| rank.contribution.is_some());
        if ranks
            .iter()
            .any(|rank| rank.status.is_some() && (rank.in_job || awaited))
        {
            return report_deaths(ranks);
        }
        let failed = |rank: &RankProcess| rank.status.is_some_and(|status| !status.success());
        let culprit = ranks.iter().position(failed);
        let overdue = culprit.is_some()
            && first_failure.get_or_insert_with(Instant::now).elapsed() > TIME_TO_FINISH_OUTPUT;
        if overdue || ranks.iter().all(|rank| rank.status.is_some()) {
            return Ok(culprit.map_or(0, |rank| report(rank, &ranks[rank])));
        }
    }
}

/// Waits a moment for messages and connections. Returns the ranks that have one, each with whether
/// it is a connection.
fn readable(ranks: &[RankProcess]) -> io::Result<Vec<(usize, bool)>> {
    let open = ranks.iter().enumerate().flat_map(|(at, rank)| {
        let socket = rank.socket.as_ref().map(|one| ((at, false), one.as_fd()));
        let listener = rank.listener.as_ref().map(|one| ((at, true), one.as_fd()));
        socket.into_iter().chain(listener)
    });
    let (numbers, mut sockets): (Vec<_>, Vec<_>) = open
        .map(|(at, socket)| (at, PollFd::from_borrowed_fd(socket, PollFlags::IN)))
        .unzip();
    let exiting = ranks
        .iter()
        .any(|rank| rank.socket.is_none() && rank.status.is_none());
    let timeout = if exiting {
        EXIT_POLL_INTERVAL / 50
    } else {
        EXIT_POLL_INTERVAL
    };
    match poll(&mut sockets, timeout.try_into().ok().as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => {}
        Err(error) => return Err(error.into()),
    }
    let ready = numbers
        .into_iter()
        .zip(sockets)
        .filter(|(_, socket)| !socket.revents().is_empty());
    Ok(ready.map(|(at, _)| at).collect())
}

impl RankProcess {
    fn has_message(&self) -> bool {
        self.socket
            .as_ref()
            .is_some_and(|socket| rustix::io::ioctl_fionread(socket).unwrap_or(0) > 0)
    }

    fn accept(&mut self) -> io::Result<()> {
        let listener = self.listener.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        prepare_descriptors();
        let (mut connection, _) = listener.accept()?;
        if !is_own_user(&connection) {
            return Ok(());
        }
        let mut message = LauncherMessage::zeroed();
        connection.read_exact(bytemuck::bytes_of_mut(&mut message))?;
        match message.kind {
            // If the rank's last process has died in a job, no other can take its place.
            LauncherMessage::NEW_SOCKET if !self.in_job => self.socket = Some(connection),
            LauncherMessage::NEW_KILL_PIPE => self.kill_pipes.push(connection.into()),
            _ => {}
        }
        Ok(())
    }

    /// Takes one message. Returns a status if the rank asks to end the job with it.
    fn receive(&mut self) -> io::Result<Option<i32>> {
        let mut socket = self.socket.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        let mut message = LauncherMessage::zeroed();
        socket.read_exact(bytemuck::bytes_of_mut(&mut message))?;
        self.in_job = message.kind == LauncherMessage::GATHER;
        if message.kind == LauncherMessage::GATHER {
            let mut bytes = vec![0; message.value as usize];
            socket.read_exact(&mut bytes)?;
            self.contribution = Some(bytes);
        }
        Ok((message.kind == LauncherMessage::END).then_some(message.value as i32))
    }
}

fn answer_gather(ranks: &mut [RankProcess]) {
    let all: Vec<u8> = ranks
        .iter_mut()
        .filter_map(|rank| rank.contribution.take())
        .flatten()
        .collect();
    for mut socket in ranks.iter().filter_map(|rank| rank.socket.as_ref()) {
        // A rank that cannot be written to has died, which its exit will show.
        let _ = socket.write_all(&all);
    }
}

/// Names the ranks that died without a message while they were needed, and returns the job's status.
fn report_deaths(ranks: &mut [RankProcess]) -> io::Result<i32> {
    std::thread::sleep(TIME_TO_REPORT);
    let awaited = ranks.iter().any(|rank| rank.contribution.is_some());
    let mut job_status = None;
    for (number, rank) in ranks.iter_mut().enumerate() {
        rank.status = rank.process.try_wait()?;
        let explained = rank.has_message();
        if rank.status.is_some() && (rank.in_job || awaited) && !explained {
            job_status.get_or_insert(report(number, rank));
        }
    }
    Ok(job_status.unwrap_or(1))
}

fn report(number: usize, rank: &RankProcess) -> i32 {
    let status = rank.status.unwrap_or_default();
    let (fate, code) = match (status.code(), status.signal()) {
        (Some(0), _) => ("exited while the other ranks still needed it".to_owned(), 1),
        (Some(code), _) => (format!("exited with status {code}"), code),
        (None, signal) => (format!("was killed by {status}"), 128 + signal.unwrap_or(0)),
    };
    say(&format!("farspan: rank {number} {fate}"));
    code
}
