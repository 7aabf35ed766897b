//! The order that the program's own MPI calls give its ranks.
//!
//! A sender releases its clock at the receiver, under its rank and the tag. The members of a
//! collective release theirs at the first member, under a hash of all members and a count.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};

use super::OriginChecker;
use super::hash::mix;
use super::sync::SyncPoint;
use crate::boot::mpi::Comm;
use crate::boot::mpi::profiling::{self, Completion, Flow, Operation, Start};
use crate::memory::lock;
use crate::observe::Observer;

/// Of several jobs at once, only the first follows MPI.
static FOLLOWER: RwLock<Option<Arc<Follower>>> = RwLock::new(None);

struct Follower {
    /// Whoever tells it of a call holds this for reading, so that its job cannot end meanwhile.
    observer: RwLock<Weak<Observer>>,
    /// The library's own communicator, which numbers the ranks as the checker does.
    job: Comm,
    rank: u32,
    /// By the hash of the members, their collectives so far.
    collectives: Mutex<BTreeMap<u64, u64>>,
}

pub(in crate::observe) fn follow(observer: &Arc<Observer>, job: Comm) -> io::Result<()> {
    let mut follower = FOLLOWER.write().unwrap_or_else(PoisonError::into_inner);
    if follower
        .as_ref()
        .and_then(|it| it.while_running(|_| ()))
        .is_none()
    {
        *follower = Some(Arc::new(Follower {
            observer: RwLock::new(Arc::downgrade(observer)),
            job,
            rank: observer.observers.rank,
            collectives: Mutex::default(),
        }));
    }
    profiling::listen(prepare)
}

pub(in crate::observe) fn stop_following(observer: &Observer) {
    if let Some(follower) = current() {
        let mut its = follower
            .observer
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        if std::ptr::eq(its.as_ptr(), observer) {
            *its = Weak::new();
        }
    }
}

fn current() -> Option<Arc<Follower>> {
    FOLLOWER
        .read()
        .unwrap_or_else(PoisonError::into_inner)
        .clone()
}

/// If the communicator is not valid, MPI's own call reports that.
fn prepare(comm: Comm, operation: Operation, blocks: bool) -> Option<Start> {
    let follower = current().filter(|follower| follower.job != comm)?;
    let peers = |peer| follower.while_running(|_| comm.peers_in(follower.job, peer).ok())?;
    match operation {
        Operation::Send { to, tag } => {
            let to = (*peers(Some(to))?.first()?)?;
            let point = SyncPoint::mpi_message(follower.rank, tag);
            Some(Arc::new(move || {
                follower.check(|origin| origin.release_at(to, point));
                None
            }))
        }
        Operation::Receive { from } => {
            let senders = peers(from)?;
            let completion: Completion = Arc::new(move |source, tag| {
                let sender = senders.get(from.map_or(source as usize, |_| 0));
                if let Some(&Some(sender)) = sender {
                    let point = SyncPoint::mpi_message(sender, tag);
                    follower.check(|origin| origin.acquire_at(follower.rank, point));
                }
            });
            Some(Arc::new(move || Some(completion.clone())))
        }
        Operation::Collective(_) if comm.is_intercommunicator().ok()? => None,
        Operation::Collective(flow) => {
            let members = peers(None)?;
            let is_root = |root| members.get(root as usize) == Some(&Some(follower.rank));
            let (releases, acquires) = match flow {
                Flow::All => (true, true),
                Flow::FromRoot(root) => (is_root(root), !is_root(root)),
                Flow::ToRoot(root) => (!is_root(root), is_root(root)),
            };
            let leader = *members.iter().flatten().next()?;
            let team = members
                .iter()
                .flatten()
                .map(|&it| u64::from(it) + 1)
                .fold(0, mix);
            Some(Arc::new(move || {
                // Ranks may start the non-blocking ones of two such communicators in either order.
                let number = blocks.then(|| follower.count_collective(team));
                let point = SyncPoint::mpi_collective(team, number);
                if releases {
                    follower.check(|origin| origin.release_at(leader, point));
                }
                let follower = follower.clone();
                let acquire = move |_, _| follower.check(|origin| origin.acquire_at(leader, point));
                acquires.then(|| Arc::new(acquire) as Completion)
            }))
        }
    }
}

impl Follower {
    fn while_running<R>(&self, step: impl FnOnce(&Observer) -> R) -> Option<R> {
        let observer = self.observer.read().unwrap_or_else(PoisonError::into_inner);
        observer.upgrade().map(|observer| step(&observer))
    }

    fn check(&self, step: impl FnOnce(&mut OriginChecker)) {
        self.while_running(|observer| {
            observer.check(step);
            observer.observers.print_reports();
        });
    }

    fn count_collective(&self, team: u64) -> u64 {
        let mut collectives = lock(&self.collectives);
        let count = collectives.entry(team).or_default();
        *count += 1;
        *count
    }
}
