//! The registrations of a node's windows, which its first rank holds.
//!
//! Pinning takes about 0.25 s for a GiB. So each long allocation gets a thread of its own, on the
//! cores of its owner, which waits and asks again until the work is done.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use rustix::thread::{CpuSet, sched_setaffinity};

use super::device::{Access, Domain, Region, Remote};
use crate::memory::{Arena, Key, lock};
use crate::transport::Need;

/// Up to here, pinning takes less time than the owner's first pause would.
const SHORT_BYTES: usize = 1 << 20;

enum State {
    /// A thread is registering it, or ending its registration.
    Changing,
    Exposed(Region),
    /// Its owner has yet to hear of that.
    Failed(io::Error),
}

pub(super) struct Exposures {
    states: Arc<Mutex<HashMap<Key, State>>>,
    arena: Arc<Arena>,
}

impl Exposures {
    pub(super) fn new(arena: Arc<Arena>) -> Self {
        let states = Arc::default();
        Self { states, arena }
    }

    /// Starts to register `key` unless that has been done, and returns whether it is registered.
    pub(super) fn expose(
        &self,
        key: Key,
        domain: &Arc<Domain>,
        rail: usize,
        cores: Vec<usize>,
    ) -> io::Result<bool> {
        if self.is_busy() {
            return Ok(false);
        } else if !lock(&self.states).contains_key(&key) {
            let memory = self.arena.span(key).ok_or(rustix::io::Errno::INVAL)?;
            let domain = domain.clone();
            self.change(key, cores, move || {
                let region = domain.register(memory, Access::Remote, Need::Optional);
                Some(region.map_or_else(State::Failed, |mut region| {
                    region.remote.rail = rail as u32;
                    State::Exposed(region)
                }))
            })?;
        }
        let mut states = lock(&self.states);
        match states.remove(&key).ok_or(rustix::io::Errno::INVAL)? {
            State::Failed(cause) => Err(cause),
            state => Ok(matches!(
                states.entry(key).or_insert(state),
                State::Exposed(_)
            )),
        }
    }

    /// Starts to end the registration of `key`, and returns whether it has ended.
    pub(super) fn revoke(&self, key: Key, cores: Vec<usize>) -> bool {
        if self.is_busy() {
            return false;
        }
        let mut states = lock(&self.states);
        let Some(state) = states.get_mut(&key) else {
            return true;
        };
        let state = std::mem::replace(state, State::Changing);
        drop(states);
        if !matches!(state, State::Changing) {
            // Work that finds no thread is dropped, which ends the registration too.
            let _ = self.change(key, cores, move || {
                drop(state);
                None
            });
        }
        !lock(&self.states).contains_key(&key)
    }

    /// Under `ulimit -v` there is one thread at a time, since glibc reserves 64 MiB for each.
    fn is_busy(&self) -> bool {
        self.arena.is_limited() && Arc::strong_count(&self.states) > 1
    }

    /// Has `work` give the next state of `key`. If it cannot be started, `key` has none.
    fn change(
        &self,
        key: Key,
        cores: Vec<usize>,
        work: impl FnOnce() -> Option<State> + Send + 'static,
    ) -> io::Result<()> {
        lock(&self.states).insert(key, State::Changing);
        let (states, arena) = (self.states.clone(), self.arena.clone());
        let run = move || match work() {
            Some(state) => drop(lock(&states).insert(key, state)),
            None => drop(lock(&states).remove(&key)),
        };
        if arena.span(key).is_none_or(|it| it.len() <= SHORT_BYTES) {
            run();
            return Ok(());
        }
        let on_owner_s_cores = move || {
            let mut set = CpuSet::new();
            (cores.into_iter().filter(|&core| core < CpuSet::MAX_CPU)).for_each(|it| set.set(it));
            // A cpuset may forbid it, which only costs time.
            let _ = sched_setaffinity(None, &set);
            run();
            // The memory has to stay mapped until here.
            drop(arena);
        };
        let thread = std::thread::Builder::new().name("farspan-pin".to_owned());
        let spawned = thread.spawn(on_owner_s_cores).map(drop);
        spawned.inspect_err(|_| drop(lock(&self.states).remove(&key)))
    }

    pub(super) fn look_up(&self, key: Key) -> io::Result<Remote> {
        match lock(&self.states).get(&key) {
            Some(State::Exposed(region)) => Ok(region.remote),
            _ => Err(io::Error::other(format!(
                "the allocation {key:?} is not registered"
            ))),
        }
    }

    pub(super) fn clear(&self) {
        lock(&self.states).clear();
    }
}
