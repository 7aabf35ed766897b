//! The TCP line on which a rank asks a node's keeper for queue pairs and registrations.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::time::Duration;

use bytemuck::{Pod, Zeroable, bytes_of};
use socket2::Socket;

use super::queue::{Address, Far};
use crate::boot::Secret;
use crate::boot::{SilenceTimer, network};
use crate::memory::{Awaited, Key, Poll, Waiter, Wakeup};

/// A keeper that is flooded by strangers may drop a new line.
const CONNECT_ATTEMPTS: usize = 4;

/// Where a keeper listens, and where its process has the memory that origins address.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Doorway {
    pub(super) address: [u8; 16],
    pub(super) port: u64,
    pub(super) arena: u64,
    /// A byte that fences read.
    pub(super) marker: Far,
}

/// Does nothing. Its answer shows that the line is admitted.
pub(super) const GREET: u64 = 0;
/// Makes a queue pair, connected to `address`, that lives as long as the line.
pub(super) const CONNECT: u64 = 1;
/// Registers the allocation `key`.
pub(super) const REGISTER: u64 = 2;
/// Revokes that registration.
pub(super) const REVOKE: u64 = 3;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Question {
    pub(super) secret: Secret,
    pub(super) task: u64,
    pub(super) key: Key,
    pub(super) address: Address,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Answer {
    /// 0, or an `errno`.
    pub(super) error: i32,
    pub(super) remote_key: u32,
    pub(super) address: Address,
}

/// A socket that carries records, of which it receives those of type `T`.
pub(super) struct Records<T> {
    pub(super) socket: Socket,
    partial: T,
    filled: usize,
}

impl<T: Pod> Records<T> {
    pub(super) fn new(socket: Socket) -> Self {
        let (partial, filled) = (T::zeroed(), 0);
        Self {
            socket,
            partial,
            filled,
        }
    }

    /// The other end answers each record, so there is always room for the next.
    pub(super) fn send(&self, record: &impl Pod) -> io::Result<()> {
        let (bytes, flags) = (bytes_of(record), libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
        if self.socket.send_with_flags(bytes, flags)? < bytes.len() {
            return Err(io::ErrorKind::WriteZero.into());
        }
        Ok(())
    }

    pub(super) fn receive(&mut self) -> io::Result<Option<T>> {
        let rest = &mut bytemuck::bytes_of_mut(&mut self.partial)[self.filled..];
        // SAFETY: the socket writes only initialized bytes.
        let rest = unsafe { &mut *(std::ptr::from_mut(rest) as *mut [MaybeUninit<u8>]) };
        match self.socket.recv_with_flags(rest, libc::MSG_DONTWAIT) {
            Ok(0) => return Err(io::Error::other("the other end closed it")),
            Ok(count) => self.filled = (self.filled + count) % size_of::<T>(),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            Err(error) => return Err(error),
        }
        Ok((self.filled == 0).then_some(self.partial))
    }
}

impl<T> Drop for Records<T> {
    fn drop(&mut self) {
        // A forked child may hold a copy, and closing ours would then tell the peer nothing.
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
    }
}

pub(super) struct Line {
    records: Records<Answer>,
    pulse: SilenceTimer,
    secret: Secret,
    /// The keeper's node, for messages.
    pub(super) node: String,
    answer: Answer,
}

impl Line {
    pub(super) fn open(
        waiter: &Waiter,
        doorway: &Doorway,
        node: &str,
        secret: Secret,
        patience: Duration,
    ) -> io::Result<Self> {
        let mut attempts = 0;
        loop {
            let socket = network::connect(doorway.address, doorway.port as u32, patience)?;
            socket.set_tcp_nodelay(true)?;
            let mut line = Self {
                pulse: SilenceTimer::start(&socket, patience)?,
                records: Records::new(socket),
                secret,
                node: node.to_owned(),
                answer: Answer::zeroed(),
            };
            attempts += 1;
            match line.ask(waiter, GREET, Key::zeroed(), Address::zeroed()) {
                Err(_) if attempts < CONNECT_ATTEMPTS => {}
                greeted => return greeted.map(|_| line),
            }
        }
    }

    pub(super) fn ask(
        &mut self,
        waiter: &Waiter,
        task: u64,
        key: Key,
        address: Address,
    ) -> io::Result<Answer> {
        let secret = self.secret;
        self.records.send(&Question {
            secret,
            task,
            key,
            address,
        })?;
        let what = format!("RDMA to be set up on {}", self.node);
        let waited = waiter.wait(Wakeup::Announced, &|| what.clone(), self);
        waited.map(|()| self.answer).map_err(io::Error::other)
    }
}

impl Awaited for Line {
    fn poll(&mut self) -> crate::Result<Poll> {
        let Some(answer) = self.records.receive()? else {
            self.pulse.check(&self.records.socket)?;
            return Ok(Poll::Idle);
        };
        self.answer = answer;
        Ok(Poll::Ready)
    }

    fn sleep(&mut self, at_most: Duration) -> crate::Result<()> {
        Ok(super::sleep_on(self.records.socket.as_fd(), at_most)?)
    }
}
