//! A side channel on which any rank can ask any other a question.
//!
//! It is TCP with a thread of its own in each rank, apart from the routes: it must work when they
//! are stuck, and while the rank that is asked computes.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use socket2::Socket;

use crate::boot::{Secret, Topology, keep_descriptors_spare, network, say};
use crate::{Error, Options, Result};

/// Connections that have not yet shown the secret, beyond one for each rank.
const STRANGERS: usize = 64;
const CONNECT_TIME: Duration = Duration::from_secs(60);
/// How long an answer waits for a caller that has stopped reading.
const ANSWER_TIME: Duration = Duration::from_secs(600);

/// Where a rank listens. The port is 0 if it does not.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Address {
    host: [u8; 16],
    port: u32,
}

/// The asking end of a connection.
pub(super) struct Call(TcpStream);

impl Call {
    /// Each later step fails once it has made no progress for `patience`.
    pub(super) fn open(
        to: Address,
        secret: &Secret,
        patience: Option<Duration>,
    ) -> io::Result<Self> {
        let socket = network::connect(to.host, to.port, patience.unwrap_or(CONNECT_TIME))?;
        keep_descriptors_spare(&socket);
        let mut stream = TcpStream::from(socket);
        stream.set_nodelay(true)?;
        stream.set_read_timeout(patience)?;
        stream.set_write_timeout(patience)?;
        stream.write_all(secret)?;
        Ok(Self(stream))
    }

    pub(super) fn ask(&mut self, question: &[u8]) -> io::Result<()> {
        send(&self.0, question)
    }

    pub(super) fn answer(&mut self) -> io::Result<Vec<u8>> {
        let mut length = [0; size_of::<usize>()];
        self.0.read_exact(&mut length)?;
        let mut answer = vec![0; usize::from_ne_bytes(length)];
        self.0.read_exact(&mut answer)?;
        Ok(answer)
    }
}

fn send(mut stream: &TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&message.len().to_ne_bytes(), message].concat())
}

/// The thread that answers. Dropping it stops the thread.
pub(super) struct Answerer {
    listener: Arc<Socket>,
    thread: Option<JoinHandle<()>>,
}

impl Answerer {
    pub(super) fn start(
        topology: &Topology,
        options: &Options,
        answer: impl Fn(&[u8]) -> Vec<u8> + Send + 'static,
    ) -> Result<(Self, Address)> {
        let (listener, host, port) = network::listen(topology, options, i32::MAX)?;
        let listener = Arc::new(listener);
        let (listening, secret) = (listener.clone(), topology.secret);
        let most_strangers = STRANGERS + topology.node_of.len();
        let thread = std::thread::Builder::new()
            .name("farspan-observer".to_owned())
            .spawn(move || serve(&listening, &secret, most_strangers, &answer))
            .map_err(Error::starting("starting the observer's thread"))?;
        let thread = Some(thread);
        Ok((Self { listener, thread }, Address { host, port }))
    }
}

impl Drop for Answerer {
    fn drop(&mut self) {
        let _ = self.listener.shutdown(Shutdown::Both);
        self.thread.take().map(JoinHandle::join);
    }
}

type Answer<'a> = &'a dyn Fn(&[u8]) -> Vec<u8>;

struct Caller {
    stream: TcpStream,
    trusted: bool,
    unread: Vec<u8>,
}

impl Caller {
    fn new(socket: Socket) -> io::Result<Self> {
        keep_descriptors_spare(&socket);
        socket.set_tcp_nodelay(true)?;
        socket.set_write_timeout(Some(ANSWER_TIME))?;
        Ok(Self {
            stream: socket.into(),
            trusted: false,
            unread: Vec::new(),
        })
    }

    /// Reads what has come, and answers the question if it is whole. A caller asks one at a time.
    fn serve(&mut self, buffer: &mut [u8], secret: &Secret, answer: Answer) -> io::Result<()> {
        match rustix::io::retry_on_intr(|| rustix::io::read(&self.stream, &mut *buffer))? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => self.unread.extend_from_slice(&buffer[..count]),
        }
        if !self.trusted {
            let Some(shown) = self.unread.get(..secret.len()) else {
                return Ok(());
            };
            // Every byte is compared, so that the time taken gives none away.
            if shown
                .iter()
                .zip(secret)
                .fold(0, |bits, (a, b)| bits | (a ^ b))
                != 0
            {
                return Err(io::ErrorKind::PermissionDenied.into());
            }
            self.unread.drain(..secret.len());
            self.trusted = true;
        }
        if let Some((length, question)) = self.unread.split_first_chunk()
            && question.len() == usize::from_ne_bytes(*length)
        {
            send(&self.stream, &answer(question))?;
            self.unread = Vec::new();
        }
        Ok(())
    }
}

fn serve(listener: &Socket, secret: &Secret, most_strangers: usize, answer: Answer) {
    let mut callers: Vec<Caller> = Vec::new();
    let mut buffer = vec![0; 64 << 10];
    loop {
        let mut watched = vec![PollFd::new(listener, PollFlags::IN)];
        watched.extend((callers.iter()).map(|caller| PollFd::new(&caller.stream, PollFlags::IN)));
        let _ = poll(&mut watched, None);
        let events: Vec<PollFlags> = watched.iter().map(PollFd::revents).collect();
        if events[0].contains(PollFlags::HUP) {
            return;
        }
        let mut quiet = events[1..].iter().map(PollFlags::is_empty);
        callers.retain_mut(|caller| {
            quiet.next() == Some(true) || caller.serve(&mut buffer, secret, answer).is_ok()
        });
        if events[0].is_empty() {
            continue;
        }
        let full = match listener
            .accept()
            .and_then(|(socket, _)| Caller::new(socket))
        {
            Ok(caller) => {
                callers.push(caller);
                false
            }
            Err(error) => matches!(
                Errno::from_io_error(&error),
                Some(Errno::MFILE | Errno::NFILE)
            ),
        };
        let mut strangers = (0..callers.len()).filter(|&at| !callers[at].trusted);
        match (strangers.next(), strangers.count()) {
            (Some(oldest), others) if full || others >= most_strangers => {
                callers.remove(oldest);
            }
            // Closing the listener fails the callers, where leaving them queued would hang them.
            (None, _) if full => {
                say("farspan: the observer has run out of descriptors: see `ulimit -n`");
                let _ = listener.shutdown(Shutdown::Both);
            }
            _ => {}
        }
    }
}
