//! Asking the observers of other ranks, and answering them.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::hang::Standing;
use super::line::{Address, Call};
use super::message::{Reader, Writer};
use super::race::Target;
use super::trace::Timeline;
use crate::boot::{Boot, GRACE, Secret};
use crate::memory::lock;

/// The first byte of a question.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Question {
    /// A batch for the race checker follows.
    Check,
    /// May the asker write the hang report?
    Claim,
    /// What is the rank waiting for?
    Standing,
    Timeline,
}

/// All that other ranks can ask about. Nothing waits for the network while it holds these locks.
pub(super) struct Desk {
    pub(super) target: Mutex<Target>,
    pub(super) standing: Mutex<Standing>,
    pub(super) timeline: Option<Timeline>,
}

impl Desk {
    pub(super) fn answer(&self, question: &[u8]) -> Vec<u8> {
        use Question::*;
        let (mut question, mut answer) = (Reader(question), Writer::default());
        match [Check, Claim, Standing, Timeline][usize::from(question.take::<u8>())] {
            Check => lock(&self.target).serve(&mut question, &mut answer),
            Claim => _ = answer.put(u8::from(lock(&self.standing).claim())),
            Standing => lock(&self.standing).write(&mut answer),
            Timeline => self
                .timeline
                .iter()
                .for_each(|timeline| timeline.write(&mut answer)),
        }
        answer.0
    }
}

pub(super) struct Directory {
    pub(super) rank: u32,
    pub(super) desk: Arc<Desk>,
    pub(super) addresses: Vec<Address>,
    pub(super) secret: Secret,
}

impl Directory {
    pub(super) fn ranks(&self) -> u32 {
        self.addresses.len() as u32
    }

    fn call(&self, rank: u32, patience: Option<Duration>) -> io::Result<Call> {
        Call::open(self.addresses[rank as usize], &self.secret, patience)
    }

    /// Asks on a connection of its own.
    pub(super) fn ask(
        &self,
        rank: u32,
        question: Question,
        patience: Duration,
    ) -> io::Result<Vec<u8>> {
        if rank == self.rank {
            return Ok(self.desk.answer(&[question as u8]));
        }
        let mut call = self.call(rank, Some(patience))?;
        call.ask(&[question as u8])?;
        call.answer()
    }
}

/// Connections that stay open, for the race checker, which cannot go on without its answers.
pub(super) struct Switchboard {
    pub(super) directory: Arc<Directory>,
    pub(super) boot: Arc<dyn Boot>,
    pub(super) timeout: Option<Duration>,
    pub(super) calls: HashMap<u32, Call>,
}

impl Switchboard {
    /// Asks each rank its question, all at the same time. Ends the job if one does not answer.
    pub(super) fn ask_all(
        &mut self,
        questions: impl IntoIterator<Item = (u32, Writer)>,
    ) -> Vec<Vec<u8>> {
        let mut asked = Vec::new();
        for (rank, Writer(question)) in questions {
            let own = (rank == self.directory.rank).then(|| self.directory.desk.answer(&question));
            if own.is_none() {
                self.on_call(rank, |call| call.ask(&question));
            }
            asked.push((rank, own));
        }
        let answer =
            |(rank, own): (_, Option<_>)| own.unwrap_or_else(|| self.on_call(rank, Call::answer));
        asked.into_iter().map(answer).collect()
    }

    fn on_call<R>(&mut self, rank: u32, step: impl FnOnce(&mut Call) -> io::Result<R>) -> R {
        let call =
            (self.calls.remove(&rank)).map_or_else(|| self.directory.call(rank, self.timeout), Ok);
        let outcome = call.and_then(|call| step(self.calls.entry(rank).or_insert(call)));
        outcome.unwrap_or_else(|cause| {
            // If that rank has failed, its own message is the one that matters.
            std::thread::sleep(GRACE);
            let cause = match cause.kind() {
                io::ErrorKind::WouldBlock => "timed out (FARSPAN_TIMEOUT)".to_owned(),
                _ => cause.to_string(),
            };
            (self.boot).abort(&format!(
                "the race checker gets no answer from rank {rank}: {cause}"
            ))
        })
    }
}
