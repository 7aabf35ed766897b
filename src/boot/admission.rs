//! Keeping a node's connections under a bound, however many ranks address it.
//!
//! Only the rank that has opened a connection knows when it can be closed without losing order.
//! So the rank that accepts it never closes it, but grants a [`Lease`] that says when the opener
//! has to. While it has no room it refuses, and the opener tries again after a [`Backoff`].

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::process::{Resource, getrlimit};

use super::{Topology, lock, random};
use crate::Options;

/// How many connections of one transport a rank may have.
#[derive(Clone, Copy)]
pub(crate) struct ConnectionBound {
    pub(crate) opened: usize,
    /// If it is a data server.
    pub(crate) accepted: usize,
}

impl ConnectionBound {
    /// Divides what the node may have, which is `device_most` or the setting if that is lower: half
    /// for its ranks to open, and half for its servers to accept. Each connection is taken to need
    /// a descriptor, and a quarter of `ulimit -n` is left to the program after the control service's share.
    pub(crate) fn new(topology: &Topology, options: &Options, device_most: usize) -> Self {
        let half = options.node_connections().min(device_most) / 2;
        let ranks = topology.neighbours().len();
        let servers = options.servers.unwrap_or(1).min(ranks);
        let descriptors = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX) as usize;
        Self {
            opened: (half / ranks).min(descriptors / 8).max(1),
            accepted: (half / servers).min(descriptors / 2).max(1),
        }
    }
}

/// When the rank that has opened a connection has to close it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lease {
    /// Never: there is room for every connection that the job can make.
    Unlimited = 1,
    /// Once it has been idle for `LONG_IDLE`.
    Long,
    /// Within milliseconds, since others may be waiting for its place.
    Short,
}

impl Lease {
    pub(crate) const LONG_IDLE: Duration = Duration::from_secs(2);

    /// A refusal is sent as 0.
    pub(crate) fn encode(lease: Option<Self>) -> u8 {
        lease.map_or(0, |lease| lease as u8)
    }

    pub(crate) fn decode(code: u8) -> Option<Self> {
        let mut all = [Self::Unlimited, Self::Long, Self::Short].into_iter();
        all.find(|&lease| lease as u8 == code)
    }
}

/// Counts the connections that a rank has accepted.
pub(crate) struct Admission {
    most: usize,
    is_ample: bool,
    /// All of them, and those with a long lease.
    counts: Mutex<(usize, usize)>,
}

impl Admission {
    /// For `most` connections at a time, of the `possible` ones that the job can make to this rank.
    pub(crate) fn new(most: usize, possible: usize) -> Arc<Self> {
        Arc::new(Self {
            most,
            is_ample: possible <= most,
            counts: Mutex::default(),
        })
    }

    /// A place for one more connection, unless all are taken. A quarter of them are only ever given
    /// short leases, so every rank gets its turn, however long the others keep theirs.
    pub(crate) fn admit(self: &Arc<Self>) -> Option<Permit> {
        let (all, long) = &mut *lock(&self.counts);
        if *all == self.most {
            return None;
        }
        let lease = match self.is_ample {
            true => Lease::Unlimited,
            false if *long < self.most - self.most.div_ceil(4) => Lease::Long,
            false => Lease::Short,
        };
        *all += 1;
        *long += usize::from(lease == Lease::Long);
        let admission = self.clone();
        Some(Permit { admission, lease })
    }
}

/// An accepted connection's place. It is dropped after the connection.
pub(crate) struct Permit {
    admission: Arc<Admission>,
    pub(crate) lease: Lease,
}

impl Drop for Permit {
    fn drop(&mut self) {
        let (all, long) = &mut *lock(&self.admission.counts);
        *all -= 1;
        *long -= usize::from(self.lease == Lease::Long);
    }
}

/// The pauses between the tries of a connection that is refused.
#[derive(Clone, Copy)]
pub(crate) struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    /// Each refusal takes some of the refusing rank's time. The longest pause grows with the job, so that
    /// it has time left to serve even if all `ranks` are waiting for it.
    pub(crate) fn new(ranks: usize) -> Self {
        Self {
            next: Duration::from_millis(2),
            longest: (Duration::from_micros(200) * ranks as u32).max(Duration::from_millis(20)),
        }
    }

    /// It is random, or the ranks that were refused together would come back together.
    pub(crate) fn pause(&mut self) -> Duration {
        let share = f64::from(random::<u16>().unwrap_or(u16::MAX)) / f64::from(u16::MAX);
        let pause = self.next.mul_f64(0.5 + share / 2.0);
        self.next = self.longest.min(2 * self.next);
        pause
    }
}

#[test]
fn long_leases_never_take_every_place() {
    for most in 1..10 {
        let admission = Admission::new(most, 100);
        let mut permits: Vec<_> = std::iter::from_fn(|| admission.admit()).collect();
        assert_eq!(permits.len(), most);
        permits.retain(|permit| permit.lease == Lease::Long);
        assert_eq!(permits.len(), most * 3 / 4);
        assert_eq!(admission.admit().unwrap().lease, Lease::Short);
        if permits.pop().is_some() {
            assert_eq!(admission.admit().unwrap().lease, Lease::Long);
        }
    }
    assert_eq!(
        Admission::new(4, 4).admit().unwrap().lease,
        Lease::Unlimited
    );
}
