//! Mutexes. C locks and unlocks by name, so the guards are kept here in between.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::ThreadId;

use farspan::raw::{OwnedMutexGuard, lock};
use farspan::{Mutexes, Result};

use crate::argument;
use crate::group::Group;

/// An `armcix_mutex_hdl_t`: a number in the place of a pointer, so a stale one is noticed.
pub type SetNumber = usize;

/// The set of `ARMCI_Create_mutexes`. A null handle is 0, and so names no set.
pub const CLASSIC: SetNumber = 1;

/// A set, a world rank, and one of that rank's mutexes.
type Name = (SetNumber, c_int, c_int);

struct Set {
    mutexes: Arc<Mutexes>,
    group: Arc<Group>,
}

struct Held {
    name: Name,
    thread: ThreadId,
    guard: OwnedMutexGuard,
}

#[derive(Default)]
struct State {
    /// Oldest first.
    held: Vec<Held>,
    sets: BTreeMap<SetNumber, Set>,
}

#[derive(Default)]
pub struct Locks(Mutex<State>);

fn unknown_set() -> farspan::Error {
    invalid!("the mutexes were destroyed, or never created")
}

impl Locks {
    /// Collective over `group`.
    pub fn create(&self, number: SetNumber, count: c_int, group: Arc<Group>) -> Result<()> {
        if lock(&self.0).sets.contains_key(&number) {
            return Err(invalid!(
                "there are mutexes already: call ARMCI_Destroy_mutexes first"
            ));
        }
        let mutexes = Arc::new(group.team()?.mutexes(argument::size("count", count)?)?);
        lock(&self.0).sets.insert(number, Set { mutexes, group });
        Ok(())
    }

    pub fn create_another(&self, count: c_int, group: Arc<Group>) -> Result<SetNumber> {
        static NUMBERS: AtomicUsize = AtomicUsize::new(CLASSIC + 1);
        let number = NUMBERS.fetch_add(1, Relaxed);
        self.create(number, count, group).map(|()| number)
    }

    /// Collective over the set's group.
    pub fn destroy(&self, number: SetNumber) -> Result<()> {
        let mut state = lock(&self.0);
        if let Some(held) = state.held.iter().find(|held| held.name.0 == number) {
            let (_, owner, index) = held.name;
            return Err(invalid!(
                "this rank still holds mutex {index} of rank {owner}"
            ));
        }
        let set = state.sets.remove(&number).ok_or_else(unknown_set)?;
        drop(state);
        set.group.team()?.sync()
    }

    /// Whether it got the mutex, as it always does if it `waits`.
    pub fn acquire(&self, name: Name, waits: bool) -> Result<bool> {
        thread_local!(static THREAD: ThreadId = std::thread::current().id());
        let ((number, owner, index), thread) = (name, THREAD.with(|thread| *thread));
        let state = lock(&self.0);
        let set = state.sets.get(&number).ok_or_else(unknown_set)?;
        let is_own = |held: &Held| (held.name, held.thread) == (name, thread);
        if waits && state.held.iter().any(is_own) {
            return Err(invalid!(
                "this thread holds the mutex already, and would wait for ever"
            ));
        }
        let member = set.group.member(owner as usize);
        let outside = || invalid!("there is no rank {owner} in the group of the mutexes");
        let (member, mutexes) = (member.ok_or_else(outside)?, set.mutexes.clone());
        drop(state);
        let index = argument::size("mutex", index)?;
        let Some(guard) = OwnedMutexGuard::acquire(mutexes, member, index, waits)? else {
            return Ok(false);
        };
        lock(&self.0).held.push(Held {
            name,
            thread,
            guard,
        });
        Ok(true)
    }

    pub fn release(&self, name: Name) -> Result<()> {
        let mut state = lock(&self.0);
        let at = state.held.iter().rposition(|held| held.name == name);
        let at = at.ok_or_else(|| invalid!("this rank does not hold the mutex"))?;
        let held = state.held.remove(at);
        drop(state);
        held.guard.unlock()
    }

    /// Unlocks every mutex, and drops every set.
    pub fn clear(&self) {
        *lock(&self.0) = State::default();
    }
}
