//! How both ends of a connection prove that they know the job's secret, without sending it.
//!
//! 1. The caller sends a [`Hello`] and a proof of it. Whoever lacks the secret gets no reply.
//! 2. The listener checks that it is the rank that was meant, and sends a nonce and a proof.
//! 3. The caller sends a proof that covers that nonce, which a recording of step 1 cannot give.
//! 4. The listener sends one byte: the connection's [`Lease`], or that it has no room for it.
//!
//! Each proof is an HMAC-SHA256, keyed with the secret, of the step's number and all said so far.

use std::io;
use std::time::Instant;

use bytemuck::{Pod, Zeroable, bytes_of};
use hmac_sha256::HMAC;

use super::Service;
use super::socket::ControlSocket;
use crate::boot::{Lease, Secret, random};

type Nonce = [u8; 16];
type Proof = [u8; 32];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Hello {
    pub(super) origin: u32,
    pub(super) target: u32,
    pub(super) service: Service,
}

/// What the proofs cover.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Transcript {
    hello: Hello,
    callers_nonce: Nonce,
    listeners_nonce: Nonce,
}

/// The message of steps 1 and 2.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Signed {
    transcript: Transcript,
    proof: Proof,
}

impl Transcript {
    fn mac(&self, step: u8, secret: &Secret) -> HMAC {
        let mut mac = HMAC::new(secret);
        mac.update([step]);
        mac.update(bytes_of(self));
        mac
    }

    fn send(&self, step: u8, secret: &Secret, to: &mut ControlSocket) -> io::Result<()> {
        to.send(&[bytes_of(self), &self.mac(step, secret).finalize()])
    }

    /// Compares in constant time.
    fn verify(&self, step: u8, secret: &Secret, proof: &Proof) -> io::Result<()> {
        let is_right = self.mac(step, secret).finalize_verify(proof);
        is_right.then_some(()).ok_or_else(not_of_the_job)
    }
}

fn not_of_the_job() -> io::Error {
    io::Error::other("what answers there is not of this job")
}

/// The caller's side of step 1.
pub(super) fn greet(
    to: &mut ControlSocket,
    hello: Hello,
    secret: &Secret,
) -> io::Result<Transcript> {
    let transcript = Transcript {
        hello,
        callers_nonce: random()?,
        listeners_nonce: Nonce::default(),
    };
    transcript.send(1, secret, to)?;
    Ok(transcript)
}

/// The caller's side of step 2. True once the listener has proved itself.
pub(super) fn check_listener(
    from: &mut ControlSocket,
    transcript: &mut Transcript,
    secret: &Secret,
) -> io::Result<bool> {
    let Some(reply) = from.receive_value::<Signed>()? else {
        return Ok(false);
    };
    transcript.listeners_nonce = reply.transcript.listeners_nonce;
    transcript.verify(2, secret, &reply.proof).map(|()| true)
}

/// The caller's side of step 3.
pub(super) fn prove(to: &mut ControlSocket, said: &Transcript, secret: &Secret) -> io::Result<()> {
    to.send(&[&said.mac(3, secret).finalize()])
}

/// The listener's side of step 4.
pub(super) fn send_verdict(to: &mut ControlSocket, lease: Option<Lease>) -> io::Result<()> {
    to.send(&[&[Lease::encode(lease)]])
}

/// The caller's side of step 4, once it has come.
pub(super) fn receive_verdict(from: &mut ControlSocket) -> io::Result<Option<Option<Lease>>> {
    Ok(from.receive_value()?.map(Lease::decode))
}

/// The listener's side of a connection that has not yet proved itself.
pub(super) struct Unproven {
    pub(super) connection: ControlSocket,
    pub(super) since: Instant,
    /// `Some` once step 1 has passed.
    pub(super) transcript: Option<Transcript>,
}

impl Unproven {
    /// Goes on as far as it can. Returns what the caller asked for, once step 3 has passed.
    pub(super) fn advance(&mut self, rank: usize, secret: &Secret) -> io::Result<Option<Hello>> {
        if self.transcript.is_none()
            && let Some(mut first) = self.connection.receive_value::<Signed>()?
        {
            first.transcript.verify(1, secret, &first.proof)?;
            if first.transcript.hello.target as usize != rank {
                return Err(io::Error::other("it was meant for another rank"));
            }
            first.transcript.listeners_nonce = random()?;
            first.transcript.send(2, secret, &mut self.connection)?;
            self.transcript = Some(first.transcript);
        }
        if let Some(transcript) = &self.transcript
            && let Some(proof) = self.connection.receive_value()?
        {
            transcript.verify(3, secret, &proof)?;
            return Ok(Some(transcript.hello));
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    const SECRET: Secret = [7; 32];
    const HELLO: Hello = Hello {
        origin: 1,
        target: 2,
        service: Service::named("test"),
    };

    /// Both ends block, so each step below has its whole message.
    fn connected() -> (ControlSocket, Unproven) {
        let (listener, poll) = (
            TcpListener::bind("127.0.0.1:0").unwrap(),
            mio::Poll::new().unwrap(),
        );
        let caller = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let [caller, connection] = [caller, listener.accept().unwrap().0].map(|stream| {
            let connection = ControlSocket::new(stream, poll.registry(), mio::Token(0)).unwrap();
            connection.stream().set_nonblocking(false).unwrap();
            connection
        });
        let (since, transcript) = (Instant::now(), None);
        (
            caller,
            Unproven {
                connection,
                since,
                transcript,
            },
        )
    }

    /// Whether a listener of `rank` with `secret` accepts what `caller` does.
    fn accepts(rank: usize, secret: Secret, caller: impl FnOnce(&mut ControlSocket)) -> bool {
        let (mut connection, mut listener) = connected();
        let listening = std::thread::spawn(move || listener.advance(rank, &secret).is_ok());
        caller(&mut connection);
        listening.join().unwrap()
    }

    #[test]
    fn another_job_or_rank_gives_no_reply() {
        for (rank, secret) in [(2, [8; 32]), (3, SECRET)] {
            assert!(!accepts(rank, secret, |caller| {
                greet(caller, HELLO, &SECRET).unwrap();
                assert!(caller.receive(1).is_err());
            }));
        }
    }

    #[test]
    fn a_recorded_handshake_does_not_work_twice() {
        let mut recording = None;
        assert!(accepts(2, SECRET, |caller| {
            let first = greet(caller, HELLO, &SECRET).unwrap();
            let mut whole = first;
            assert!(check_listener(caller, &mut whole, &SECRET).unwrap());
            prove(caller, &whole, &SECRET).unwrap();
            recording = Some((first, whole));
        }));
        let (first, whole) = recording.unwrap();
        assert!(!accepts(2, SECRET, |caller| {
            first.send(1, &SECRET, caller).unwrap();
            prove(caller, &whole, &SECRET).unwrap();
        }));

        // Nor does the listener's recorded reply convince the next caller.
        let (mut caller, mut impostor) = connected();
        let mut next = greet(&mut caller, HELLO, &SECRET).unwrap();
        whole.send(2, &SECRET, &mut impostor.connection).unwrap();
        assert!(check_listener(&mut caller, &mut next, &SECRET).is_err());
    }
}
