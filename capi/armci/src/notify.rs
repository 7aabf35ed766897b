//! Notifications: a count for each pair of ranks.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use farspan::{Atomic, Compare, Result, Team, Window, raw};

pub struct Notifications {
    /// By sender. Each of these three counts from 0.
    received: Window<u64>,
    awaited: Box<[AtomicU64]>,
    /// By receiver.
    sent: Box<[AtomicU64]>,
}

impl Notifications {
    /// Collective.
    pub fn new(world: &Team) -> Result<Self> {
        let counts = || (0..world.size()).map(|_| AtomicU64::new(0)).collect();
        Ok(Self {
            received: raw::allocate_sparse(world, world.size())?,
            awaited: counts(),
            sent: counts(),
        })
    }

    /// Returns how many have been sent to `target`, with this one.
    pub fn send(&self, world: &Team, target: usize) -> Result<u64> {
        // Only an operation that has been waited for is sure to take effect before a later one.
        raw::wait_rank(world, target)?;
        world.atomic(self.received.at(target, world.rank())?, Atomic::Add(1))?;
        Ok(self.sent[target].fetch_add(1, Relaxed) + 1)
    }

    /// Waits for the next one from `source`. Returns its number, and how many have arrived.
    pub fn wait(&self, world: &Team, source: usize) -> Result<(u64, u64)> {
        let wanted = self.awaited[source].fetch_add(1, Relaxed) + 1;
        let what = || format!("notification {wanted} from rank {source}");
        let watch = world.watch(&self.received, source, Compare::Ge, wanted)?;
        Ok((wanted, raw::wait_first_for(&watch, &what)?))
    }
}
