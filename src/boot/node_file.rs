//! Giving the ranks of a node one shared-memory file.
//!
//! Each rank listens on a Unix socket in the abstract namespace, and the node's first rank sends the
//! file's descriptor to each. Unlike a path under `/proc`, that crosses user, pid and mount
//! namespaces, and works for processes that are not dumpable.
//!
//! Nobody can ask for the file. It goes only to sockets that ranks hold and have named through the
//! bootstrap, and a rank accepts it only with the token that it published the same way.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use bytemuck::{Pod, Zeroable};
use rustix::fs::{self, MemfdFlags};
use rustix::io::{self, Errno};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use super::{Boot, prepare_descriptors, random};
use crate::{Error, Result};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const NO_RANK: u32 = u32::MAX;

/// Where a rank listens. All zeros if it cannot.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Recipient {
    /// Every process on the host can see this.
    name: [u64; 2],
    token: [u8; 16],
}

impl Recipient {
    fn open_socket(&self) -> io::Result<(OwnedFd, SocketAddrUnix)> {
        let name = format!("farspan-{:x}-{:x}", self.name[0], self.name[1]);
        prepare_descriptors();
        Ok((
            net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?,
            SocketAddrUnix::new_abstract_name(name.as_bytes())?,
        ))
    }

    fn listen() -> io::Result<(Self, OwnedFd)> {
        let recipient: Self = random()?;
        let (listener, address) = recipient.open_socket()?;
        net::bind(&listener, &address)?;
        net::listen(&listener, i32::MAX)?;
        Ok((recipient, listener))
    }

    /// Ties the token to `sender`, so that a file left queued by an earlier round is passed over.
    fn of_sender(mut self, sender: u32) -> Self {
        (self.token.iter_mut().zip(sender.to_ne_bytes())).for_each(|(byte, mask)| *byte ^= mask);
        self
    }

    /// Returns the connection without waiting: the kernel keeps the file until it is received.
    fn send(&self, file: &OwnedFd) -> io::Result<OwnedFd> {
        let (socket, address) = self.open_socket()?;
        net::connect(&socket, &address)?;
        let (files, token) = ([file.as_fd()], [IoSlice::new(&self.token)]);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(&socket, &token, &mut rights, SendFlags::NOSIGNAL)?;
        Ok(socket)
    }

    /// Takes a file that has been sent already, passing over connections that lack the token.
    /// Returns the file and its connection.
    fn receive(&self, listener: &OwnedFd) -> io::Result<(OwnedFd, OwnedFd)> {
        loop {
            prepare_descriptors();
            let socket = net::accept_with(listener, FLAGS)?;
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let (mut rights, mut token) = (RecvAncillaryBuffer::new(&mut space), [0; 16]);
            let into = &mut [IoSliceMut::new(&mut token)];
            if net::recvmsg(&socket, into, &mut rights, RecvFlags::CMSG_CLOEXEC).is_ok()
                && token == self.token
            {
                let file = rights.drain().find_map(|message| match message {
                    RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                    _ => None,
                });
                // The kernel drops a descriptor that a limit or a security module refuses.
                return Ok((file.ok_or(Errno::ACCESS)?, socket));
            }
        }
    }
}

/// The outcome of [`share`].
pub(super) struct NodeFile {
    /// Empty so far.
    pub(super) file: OwnedFd,
    /// For each rank of the job, the first of the ranks that have the same file.
    pub(super) first_ranks: Vec<u32>,
    /// Why a rank of the job did not get the file that it should have had.
    pub(super) failure: Option<Errno>,
    /// The connections that the file has passed over, each with the rank at its other end.
    pub(super) connections: Vec<(usize, OwnedFd)>,
}

/// Collective over the job. `candidates` are the ranks, ascending, that should have the same file as
/// this one. Those that do not get the first one's try again among themselves.
pub(super) fn share(boot: &(dyn Boot + 'static), candidates: &[u32]) -> Result<NodeFile> {
    let me = boot.rank() as u32;
    let listening = (candidates.len() > 1).then(Recipient::listen).transpose();
    let mut failure = listening.as_ref().err().copied();
    let listening = listening.ok().flatten();
    let own = listening.as_ref().map_or(Zeroable::zeroed(), |own| own.0);
    let recipients = boot.gather_from(candidates, own)?;
    let recipient = |rank| recipients[candidates.partition_point(|&other| other < rank)];
    let mut waiting = candidates.to_vec();
    waiting.retain(|&rank| recipient(rank) != Zeroable::zeroed());
    if listening.is_none() {
        waiting = vec![me];
    }

    let (mut held, mut connections) = (None::<(u32, OwnedFd)>, Vec::new());
    loop {
        let made = (held.is_none() && waiting[0] == me)
            .then(create)
            .transpose();
        if let Ok(Some(file)) = &made {
            for &rank in &waiting[1..] {
                match recipient(rank).of_sender(me).send(file) {
                    Ok(connection) => connections.push((rank as usize, connection)),
                    Err(cause) => failure = Some(cause),
                }
            }
        }
        // Once all ranks have agreed, every file of this round has been sent.
        let made = made.map_err(Error::starting("creating the node's shared memory"));
        if let Some(file) = boot.agree(made)? {
            held = Some((me, file));
        } else if let (None, Some((own, listener))) = (&held, &listening) {
            match own.of_sender(waiting[0]).receive(listener) {
                Ok((file, connection)) => {
                    held = Some((waiting[0], file));
                    connections.push((waiting[0] as usize, connection));
                }
                // Nothing has come, and the sender knows why.
                Err(Errno::AGAIN) => {}
                Err(cause) => failure = Some(cause),
            }
        }

        let first_rank = held.as_ref().map_or(NO_RANK, |held| held.0);
        let code = failure.map_or(0, |cause| cause.raw_os_error() as u32);
        let all = boot.gather([first_rank, code])?;
        waiting.retain(|&rank| all[rank as usize][0] == NO_RANK);
        if let Some((_, file)) = held.take_if(|_| all.iter().all(|one| one[0] != NO_RANK)) {
            connections.retain(|&(rank, _)| all[rank][0] == first_rank);
            let code = all.iter().map(|one| one[1]).find(|&code| code != 0);
            return Ok(NodeFile {
                file,
                first_ranks: all.iter().map(|one| one[0]).collect(),
                failure: code.map(|code| Errno::from_raw_os_error(code as i32)),
                connections,
            });
        }
    }
}

fn create() -> io::Result<OwnedFd> {
    prepare_descriptors();
    let file = fs::memfd_create("farspan", MemfdFlags::CLOEXEC)?;
    fs::fchmod(&file, fs::Mode::RUSR | fs::Mode::WUSR)?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_counts_only_with_the_token() {
        let (recipient, listener) = Recipient::listen().unwrap();
        let (right, wrong) = (create().unwrap(), create().unwrap());
        let (silent, address) = recipient.open_socket().unwrap();
        net::connect(&silent, &address).unwrap();
        let token = [7; 16];
        Recipient { token, ..recipient }.send(&wrong).unwrap();
        recipient.of_sender(1).send(&wrong).unwrap();
        recipient.send(&right).unwrap();

        let inode = |file| fs::fstat(file).unwrap().st_ino;
        assert_eq!(inode(recipient.receive(&listener).unwrap().0), inode(right));
        assert_eq!(recipient.receive(&listener).unwrap_err(), Errno::AGAIN);
    }
}
