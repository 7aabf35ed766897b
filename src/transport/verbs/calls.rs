//! The transport's control calls: their form, and making one until it is no longer put off.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::task::Waker;

use bytemuck::{Pod, Zeroable, bytes_of, try_pod_read_unaligned};

use crate::boot::{Backoff, Control, Service};
use crate::memory::Key;

/// Make a queue pair for messages, and connect it to the address that follows the call. The answer
/// is a [`Grant`](super::handshake::Grant) and the pair's own address.
pub(super) const CONNECT_MESSAGES: u32 = 0;
/// The same for pairs that serve reads and writes, with an address for each rail.
pub(super) const CONNECT_DIRECT: u32 = 1;
/// Destroy the connection that was granted as `number`. If it is for messages, none has been sent.
pub(super) const DISCONNECT_MESSAGES: u32 = 2;
pub(super) const DISCONNECT_DIRECT: u32 = 3;
/// Register `allocation` for other nodes, or end that. The numbers of its owner's cores follow.
pub(super) const EXPOSE: u32 = 4;
pub(super) const REVOKE: u32 = 5;
/// Answer with the [`Remote`](super::device::Remote) of `allocation`.
pub(super) const LOOK_UP: u32 = 6;
/// The same for a byte that the rail `number` serves, for the trial at start-up.
pub(super) const LOOK_UP_TRIAL: u32 = 7;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub(super) struct Call {
    pub(super) task: u32,
    pub(super) allocation: Key,
    pub(super) number: u64,
}

impl Call {
    pub(super) fn about(task: u32, allocation: Key) -> Self {
        Self {
            allocation,
            ..Self::numbered(task, 0)
        }
    }

    pub(super) fn numbered(task: u32, number: u64) -> Self {
        let allocation = Key::zeroed();
        Self {
            task,
            allocation,
            number,
        }
    }
}

/// A call or an answer, or `None` if it has to be tried again.
pub(super) type Attempt = io::Result<Option<Vec<u8>>>;

/// An answer ends in one of these, which tells what comes before it.
const SUCCESS: u8 = 0;
const ERRNO: u8 = 1;
const ERROR_TEXT: u8 = 2;
const TRY_AGAIN: u8 = 3;

pub(super) fn encode(answer: Attempt) -> Vec<u8> {
    match answer.map_err(|error| (error.raw_os_error(), error)) {
        Ok(Some(value)) => [&value[..], &[SUCCESS]].concat(),
        Ok(None) => vec![TRY_AGAIN],
        Err((Some(code), _)) => [bytes_of(&code), &[ERRNO]].concat(),
        Err((None, error)) => [error.to_string().as_bytes(), &[ERROR_TEXT]].concat(),
    }
}

fn decode(answer: Vec<u8>) -> Attempt {
    match &answer[..] {
        [value @ .., SUCCESS] => Ok(Some(value.to_vec())),
        [TRY_AGAIN] => Ok(None),
        [code @ .., ERRNO] => Err(io::Error::from_raw_os_error(read(code)?)),
        [text @ .., ERROR_TEXT] => {
            let text = String::from_utf8_lossy(text);
            Err(io::Error::other(format!("at the other end, {text}")))
        }
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

fn read<T: Pod>(bytes: &[u8]) -> io::Result<T> {
    try_pod_read_unaligned(bytes).map_err(|_| io::ErrorKind::InvalidData.into())
}

/// The value at the start of `bytes`, and the rest.
pub(super) fn split<T: Pod>(bytes: &[u8]) -> io::Result<(T, &[u8])> {
    let (first, rest) = bytes.split_at(size_of::<T>().min(bytes.len()));
    Ok((read(first)?, rest))
}

pub(super) fn read_all<T: Pod>(bytes: &[u8]) -> io::Result<Vec<T>> {
    bytes.chunks(size_of::<T>()).map(read).collect()
}

/// Where the outcome of a call arrives.
pub(super) type Pending<T> = Receiver<io::Result<T>>;

/// The outcome, if it has arrived.
pub(super) fn take<T>(pending: &Pending<T>) -> io::Result<Option<T>> {
    match pending.try_recv() {
        Err(TryRecvError::Empty) => Ok(None),
        outcome => outcome.map_err(io::Error::other)?.map(Some),
    }
}

pub(super) struct Caller {
    pub(super) control: Arc<Control>,
    pub(super) service: Service,
}

impl Caller {
    /// Has `rank` do `call`, which `tail` follows. Only a neighbour puts off such a call.
    pub(super) fn ask<A: Pod + Send>(
        self: &Arc<Self>,
        rank: usize,
        call: Call,
        tail: &[u8],
        waker: Waker,
    ) -> Pending<A> {
        let message = [bytes_of(&call), tail].concat();
        let compose = move || Ok(Some(message.clone()));
        self.call(rank, Backoff::new(1), compose, read, waker)
    }

    /// Sends what `compose` gives to `rank`, until neither puts it off. Then `finish` makes the
    /// outcome of the answer, on the control thread, and `waker` is called.
    pub(super) fn call<T: Send + 'static>(
        self: &Arc<Self>,
        rank: usize,
        backoff: Backoff,
        compose: impl Fn() -> Attempt + Send + 'static,
        finish: impl FnOnce(&[u8]) -> io::Result<T> + Send + 'static,
        waker: Waker,
    ) -> Pending<T> {
        let (outcome, pending) = mpsc::channel();
        let done = move |answer: io::Result<Vec<u8>>| {
            // The endpoint that asked may be gone.
            let _ = outcome.send(answer.and_then(|answer| finish(&answer)));
            waker.wake();
        };
        let call = RepeatedCall {
            caller: self.clone(),
            rank,
            backoff,
            compose: Box::new(compose),
            done: Box::new(done),
        };
        call.attempt();
        pending
    }
}

struct RepeatedCall {
    caller: Arc<Caller>,
    rank: usize,
    backoff: Backoff,
    compose: Box<dyn Fn() -> Attempt + Send>,
    done: Box<dyn FnOnce(io::Result<Vec<u8>>) + Send>,
}

impl RepeatedCall {
    fn attempt(self) {
        let (caller, rank) = (self.caller.clone(), self.rank);
        match (self.compose)() {
            Ok(Some(message)) => {
                let answered = move |answer: io::Result<_>| self.conclude(answer.and_then(decode));
                caller.control.call(rank, caller.service, message, answered);
            }
            unsent => self.conclude(unsent),
        }
    }

    fn conclude(mut self, answer: Attempt) {
        let Some(answer) = answer.transpose() else {
            let (control, pause) = (self.caller.control.clone(), self.backoff.pause());
            return control.after(pause, move || self.attempt());
        };
        (self.done)(answer);
    }
}

#[test]
fn an_answer_of_the_wrong_length_is_an_error() {
    for answer in [vec![], vec![1, SUCCESS], vec![1, ERRNO], vec![1, TRY_AGAIN]] {
        let value = decode(answer).and_then(|value| read::<u64>(&value.unwrap()));
        assert_eq!(value.unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
