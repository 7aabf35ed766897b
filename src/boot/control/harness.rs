//! Sends any bytes to each reader of a control connection, for the `control` target in `fuzz/`.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};

use super::calls::{CallHandler, Callee, Caller};
use super::handshake::{Hello, Unproven, check_listener, greet};
use super::socket::ControlSocket;
use super::{Callback, Service};
use crate::boot::Secret;

const SECRET: Secret = [7; 32];
const SERVICE: Service = Service::named("echo");
const HELLO: Hello = Hello {
    origin: 1,
    target: 0,
    service: SERVICE,
};
/// The lengths of a handshake's first message, and of a proof.
const SIGNED_BYTES: usize = 80;
const PROOF_BYTES: usize = 32;
/// The kernel holds this much each way, so one thread can play both ends.
const MOST_BYTES: usize = 8 << 10;
const PATIENCE: Duration = Duration::from_secs(10);

/// The end of a loopback connection that the harness plays.
struct Peer {
    socket: ControlSocket,
    /// A copy of the end under test, to see what has arrived there.
    other: TcpStream,
}

impl Peer {
    /// Also returns the end under test.
    fn connect() -> (Self, ControlSocket) {
        static LISTENER: LazyLock<TcpListener> =
            LazyLock::new(|| TcpListener::bind("127.0.0.1:0").unwrap());
        let own = TcpStream::connect(LISTENER.local_addr().unwrap()).unwrap();
        let (other, poll) = (LISTENER.accept().unwrap().0, mio::Poll::new().unwrap());
        let [socket, tested] = [own, other.try_clone().unwrap()]
            .map(|stream| ControlSocket::new(stream, poll.registry(), mio::Token(0)).unwrap());
        socket.stream().set_nonblocking(false).unwrap();
        socket.stream().set_read_timeout(Some(PATIENCE)).unwrap();
        (Self { socket, other }, tested)
    }

    /// Returns once `bytes` have arrived.
    fn send(&self, bytes: &[u8]) {
        let waiting = || rustix::io::ioctl_fionread(&self.other).unwrap() as usize;
        let expected = waiting() + bytes.len();
        self.socket.stream().write_all(bytes).unwrap();
        while waiting() < expected {
            std::thread::yield_now();
        }
    }

    /// Sends `input` in portions, and calls `advance` after each until it fails. The first portion
    /// has `cut` bytes, and later ones grow so that a long input is not slow.
    fn feed(&self, input: &[u8], cut: u8, mut advance: impl FnMut() -> io::Result<()>) -> bool {
        let (mut rest, mut len) = (input, usize::from(cut));
        while !rest.is_empty() {
            self.send(rest.split_off(..len.min(rest.len())).unwrap());
            if advance().is_err() {
                return false;
            }
            len += len / 2 + 1;
        }
        true
    }

    /// Checks that exactly `count` bytes have come, and returns them.
    fn receive_all(&self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.socket.stream().read_exact(&mut bytes).unwrap();
        assert_eq!(rustix::io::ioctl_fionread(self.socket.stream()), Ok(0));
        bytes
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // This resets the connection. After an orderly close its port would be taken for a minute.
        let _ = rustix::net::connect_unspec(self.socket.stream());
    }
}

/// The whole messages at the start of `input`: the bytes of each one's header, and its content.
fn messages(mut input: &[u8]) -> Vec<(&[u8], &[u8])> {
    let next = || {
        let header = input.split_off(..16)?;
        let content = input.split_off(..bytemuck::pod_read_unaligned(&header[8..]))?;
        Some((header, content))
    };
    std::iter::from_fn(next).collect()
}

fn limited(input: &[u8]) -> &[u8] {
    &input[..input.len().min(MOST_BYTES)]
}

/// A listener accepts no caller that lacks the secret, even one that `replays` a true first
/// message. It answers no other, and drops a wrong proof as soon as that is whole.
pub fn check_false_caller(input: &[u8], cut: u8, replays: bool) {
    let (mut peer, connection) = Peer::connect();
    let mut unproven = Unproven {
        connection,
        since: Instant::now(),
        transcript: None,
    };
    let mut advance = || {
        let hello = unproven.advance(0, &SECRET)?;
        assert!(hello.is_none());
        Ok(())
    };
    if replays {
        greet(&mut peer.socket, HELLO, &SECRET).unwrap();
        while peer.other.peek(&mut [0; SIGNED_BYTES]).ok() != Some(SIGNED_BYTES) {}
        advance().unwrap();
    }
    let whole = if replays { PROOF_BYTES } else { SIGNED_BYTES };
    assert_eq!(peer.feed(limited(input), cut, advance), input.len() < whole);
    peer.receive_all(if replays { SIGNED_BYTES } else { 0 });
    drop(peer);
}

/// A caller believes no listener that lacks the secret.
pub fn check_false_listener(input: &[u8], cut: u8) {
    let (peer, mut connection) = Peer::connect();
    let mut transcript = greet(&mut connection, HELLO, &SECRET).unwrap();
    let is_open = peer.feed(limited(input), cut, || {
        assert!(!check_listener(&mut connection, &mut transcript, &SECRET)?);
        Ok(())
    });
    assert_eq!(is_open, input.len() < SIGNED_BYTES);
    drop(peer);
}

/// Each whole call is answered in order, up to the first whose service has no handler yet.
pub fn check_calls(input: &[u8], cut: u8) {
    let ((peer, connection), input) = (Peer::connect(), limited(input));
    let echo: CallHandler = Box::new(|_, call| call.to_vec());
    let (mut callee, handlers) = (Callee::new(1, connection), HashMap::from([(SERVICE, echo)]));
    assert!(peer.feed(input, cut, || callee.advance(&handlers)));
    let calls = messages(input).into_iter();
    let calls = calls.take_while(|(header, _)| header.starts_with(&SERVICE.0));
    let len = calls.map(|(header, call)| header.len() + call.len()).sum();
    assert_eq!(peer.receive_all(len), input[..len]);
    drop(peer);
}

/// Each of so many `calls` gets its answer in order, and an answer to no call is an error.
pub fn check_answers(input: &[u8], cut: u8, calls: usize) {
    let ((peer, connection), input) = (Peer::connect(), limited(input));
    let (mut caller, (sender, outcomes)) = (Caller::default(), mpsc::channel());
    for sender in vec![sender; calls] {
        let done = Callback::new(move |outcome| _ = sender.send(outcome));
        caller.push(SERVICE, Vec::new(), done);
    }
    caller.attach(connection, 100 * PATIENCE).unwrap();
    let answers = messages(input);
    assert_eq!(
        peer.feed(input, cut, || caller.advance()),
        answers.len() <= calls
    );
    drop((peer, caller));
    let outcomes = Vec::from_iter(outcomes.iter().map(Result::ok));
    let expected = (0..calls).map(|call| Some(answers.get(call)?.1.to_vec()));
    assert_eq!(outcomes, Vec::from_iter(expected));
}
