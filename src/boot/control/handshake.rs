//! How both ends of a connection prove that they know the job's secret, without sending it.
//!
//! 1. The caller sends a [`Hello`] and a proof of it. Whoever lacks the secret gets no reply.
//! 2. The listener checks that it is the rank that was meant, and sends a nonce and a proof.
//! 3. The caller sends a proof that covers that nonce, which a recording of step 1 cannot give.
//! 4. The listener sends one byte, so that the caller knows that it was not dropped meanwhile.
//!
//! Each proof is an HMAC-SHA256, keyed with the secret, of the step's number and all said so far.

use std::io;
use std::time::Instant;

use bytemuck::{Pod, Zeroable, bytes_of};
use hmac_sha256::HMAC;
use rustix::rand::{GetRandomFlags, getrandom};

use super::Service;
use super::connection::Connection;
use crate::boot::Secret;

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

    fn send(&self, step: u8, secret: &Secret, to: &mut Connection) -> io::Result<()> {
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

fn nonce() -> io::Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom(&mut nonce, GetRandomFlags::empty())?;
    Ok(nonce)
}

/// The caller's side of step 1.
pub(super) fn greet(to: &mut Connection, hello: Hello, secret: &Secret) -> io::Result<Transcript> {
    let transcript = Transcript {
        hello,
        callers_nonce: nonce()?,
        listeners_nonce: Nonce::default(),
    };
    transcript.send(1, secret, to)?;
    Ok(transcript)
}

/// The caller's side of step 2. True once the listener has proved itself.
pub(super) fn check_listener(
    from: &mut Connection,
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
pub(super) fn prove(to: &mut Connection, said: &Transcript, secret: &Secret) -> io::Result<()> {
    to.send(&[&said.mac(3, secret).finalize()])
}

/// The caller's side of step 4.
pub(super) fn is_accepted(from: &mut Connection) -> io::Result<bool> {
    Ok(from.receive(1)?.is_some())
}

/// The listener's side of a connection that has not yet proved itself.
pub(super) struct Unproven {
    pub(super) connection: Connection,
    pub(super) since: Instant,
    /// `Some` once step 1 has passed.
    pub(super) transcript: Option<Transcript>,
}

impl Unproven {
    /// Goes on as far as it can. Returns what the caller asked for, once all steps are done.
    pub(super) fn advance(&mut self, rank: usize, secret: &Secret) -> io::Result<Option<Hello>> {
        if self.transcript.is_none()
            && let Some(mut first) = self.connection.receive_value::<Signed>()?
        {
            first.transcript.verify(1, secret, &first.proof)?;
            if first.transcript.hello.target as usize != rank {
                return Err(io::Error::other("it was meant for another rank"));
            }
            first.transcript.listeners_nonce = nonce()?;
            first.transcript.send(2, secret, &mut self.connection)?;
            self.transcript = Some(first.transcript);
        }
        if let Some(transcript) = &self.transcript
            && let Some(proof) = self.connection.receive_value()?
        {
            transcript.verify(3, secret, &proof)?;
            self.connection.send(&[&[1]])?;
            return Ok(Some(transcript.hello));
        }
        Ok(None)
    }
}
