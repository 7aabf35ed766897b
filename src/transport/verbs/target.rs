//! Answering other ranks' calls, on the control thread, and holding what they have asked for.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use bytemuck::bytes_of;

use super::calls::{self, Attempt, Call, read_all, split};
use super::completions::Completions;
use super::device::{Access, Domain, Pinned};
use super::exposure::Exposures;
use super::handshake::{Connecting, Grant, Pairs};
use super::message::VerbsMessages;
use super::queue::{QueuePair, Role};
use super::worker::SharedWorker;
use crate::boot::{Admission, Lease};
use crate::memory::lock;
use crate::transport::Backlog;

/// A port through which this rank serves reads and writes.
pub(super) struct Rail {
    /// Pairs that only serve complete nothing, so they all share this.
    completions: Arc<Completions>,
    trial_byte: Pinned,
}

impl Rail {
    pub(super) fn new(domain: &Arc<Domain>) -> io::Result<Self> {
        Ok(Self {
            completions: Completions::new(domain, 1)?,
            trial_byte: domain.allocate(1, Access::Remote)?,
        })
    }
}

pub(super) struct Target {
    /// Empty unless this rank is its node's first.
    pub(super) rails: Vec<Rail>,
    /// The rail of each rank of the node.
    pub(super) rail_of: HashMap<usize, usize>,
    pub(super) exposures: Exposures,
    pub(super) admission: Arc<Admission>,
    pub(super) patience: Duration,
    pub(super) worker: SharedWorker,
    pub(super) backlog: Arc<Backlog<VerbsMessages>>,
    /// The connections that serve reads and writes, by their numbers.
    pub(super) served: Mutex<HashMap<u64, Pairs>>,
    pub(super) next_number: AtomicU64,
}

impl Target {
    pub(super) fn answer(&self, rank: usize, message: &[u8]) -> Attempt {
        let (
            Call {
                task,
                allocation,
                number,
            },
            tail,
        ) = split(message)?;
        let invalid = || io::Error::from(io::ErrorKind::InvalidData);
        let done = |is_done: bool| Ok(is_done.then(Vec::new));
        match task {
            calls::CONNECT_MESSAGES | calls::CONNECT_DIRECT => self.accept(rank, task, tail),
            calls::DISCONNECT_MESSAGES => self.worker.with(|worker| {
                worker.close(number, None);
                done(true)
            }),
            calls::DISCONNECT_DIRECT => {
                lock(&self.served).remove(&number);
                done(true)
            }
            calls::EXPOSE => {
                let rail = *self.rail_of.get(&rank).ok_or_else(invalid)?;
                let domain = &self.rails[rail].completions.domain;
                done((self.exposures).expose(allocation, domain, rail, read_all(tail)?)?)
            }
            calls::REVOKE => done(self.exposures.revoke(allocation, read_all(tail)?)),
            calls::LOOK_UP => Ok(Some(
                bytes_of(&self.exposures.look_up(allocation)?).to_vec(),
            )),
            calls::LOOK_UP_TRIAL => {
                let rail = self.rails.get(number as usize).ok_or_else(invalid)?;
                Ok(Some(bytes_of(&rail.trial_byte.region.remote).to_vec()))
            }
            _ => Err(invalid()),
        }
    }

    fn accept(&self, rank: usize, task: u32, addresses: &[u8]) -> Attempt {
        let Some(permit) = self.admission.admit() else {
            return Ok(None);
        };
        let serving = |rail: &Rail| QueuePair::new(&rail.completions, Role::Target);
        let queues = match task {
            calls::CONNECT_DIRECT => self.rails.iter().map(serving).collect::<io::Result<_>>()?,
            _ => vec![self.worker.queue_pair()?],
        };
        let (lease, mut pairs) = (permit.lease, Pairs { queues, permit });
        pairs.connect(addresses, self.patience)?;
        let own_addresses = pairs.describe(());
        let number = if task == calls::CONNECT_DIRECT {
            let number = self.next_number.fetch_add(1, Relaxed);
            lock(&self.served).insert(number, pairs);
            number
        } else {
            let stream = pairs.into_stream(self.worker.clone(), lease, None)?;
            let number = stream.id;
            (self.backlog).push(rank, VerbsMessages(Connecting::Done(stream)));
            number
        };
        let lease = Lease::encode(Some(lease));
        Ok(Some(
            [bytes_of(&Grant { number, lease }), &own_addresses].concat(),
        ))
    }

    pub(super) fn stop(&self) {
        self.worker.stop();
        while self.backlog.pop(Waker::noop()).is_some() {}
        lock(&self.served).clear();
        self.exposures.clear();
    }
}
