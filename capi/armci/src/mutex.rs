//! Mutexes. C locks and unlocks by name, so the guards wait here in between.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use farspan::{MutexGuard, Mutexes, Result};

use crate::argument;
use crate::group::{Group, GroupHandle};
use crate::library::{Library, lock};

/// An `armcix_mutex_hdl_t`: a number in the place of a pointer, so a stale one is noticed.
type SetNumber = usize;

/// The set of `ARMCI_Create_mutexes`. A null handle is 0, and so names no set.
const CLASSIC: SetNumber = 1;

struct Set {
    mutexes: Mutexes,
    group: Arc<Group>,
}

/// A set, a world rank, and one of that rank's mutexes.
type Name = (SetNumber, c_int, c_int);

struct Held {
    name: Name,
    thread: libc::pthread_t,
    /// Borrows the set, and so is declared, and dropped, before it.
    guard: MutexGuard<'static>,
    _set: Arc<Set>,
}

#[derive(Default)]
pub struct Locks {
    /// Oldest first.
    held: Vec<Held>,
    sets: BTreeMap<SetNumber, Arc<Set>>,
}

impl Locks {
    fn set(&self, number: SetNumber) -> Result<&Arc<Set>> {
        let unknown = || invalid!("the mutexes were destroyed, or never created");
        self.sets.get(&number).ok_or_else(unknown)
    }
}

/// Collective over `group`.
fn create(number: SetNumber, count: c_int, group: Arc<Group>) -> Result<()> {
    let locks = &Library::get()?.locks;
    if lock(locks).sets.contains_key(&number) {
        return Err(invalid!(
            "there are mutexes already: call ARMCI_Destroy_mutexes first"
        ));
    }
    let mutexes = group.team()?.mutexes(argument::size("count", count)?)?;
    lock(locks)
        .sets
        .insert(number, Arc::new(Set { mutexes, group }));
    Ok(())
}

fn create_another(count: c_int, group: Arc<Group>) -> Result<SetNumber> {
    static NUMBERS: AtomicUsize = AtomicUsize::new(CLASSIC + 1);
    let number = NUMBERS.fetch_add(1, Relaxed);
    create(number, count, group).map(|()| number)
}

/// Collective over the set's group.
fn destroy(number: SetNumber) -> Result<()> {
    let mut locks = lock(&Library::get()?.locks);
    let set = locks.set(number)?.clone();
    if let Some(held) = locks.held.iter().find(|held| held.name.0 == number) {
        let (_, owner, index) = held.name;
        return Err(invalid!(
            "this rank still holds mutex {index} of rank {owner}"
        ));
    }
    locks.sets.remove(&number);
    drop(locks);
    set.group.team()?.sync()
}

/// Whether it got the mutex, as it always does if it `waits`.
fn acquire(name: Name, waits: bool) -> Result<bool> {
    let (library, (number, owner, index)) = (Library::get()?, name);
    // SAFETY: it has no precondition.
    let thread = unsafe { libc::pthread_self() };
    let locks = lock(&library.locks);
    let set = locks.set(number)?.clone();
    if waits
        && locks
            .held
            .iter()
            .any(|held| (held.name, held.thread) == (name, thread))
    {
        return Err(invalid!(
            "this thread holds the mutex already, and would wait for ever"
        ));
    }
    drop(locks);
    let member = set.group.member(library.rank(owner)?);
    let member =
        member.ok_or_else(|| invalid!("rank {owner} is not in the group of the mutexes"))?;
    let index = argument::size("mutex", index)?;
    // SAFETY: the guard is kept together with the set, and dropped before it.
    let mutexes = unsafe { &*std::ptr::from_ref(&set.mutexes) };
    let guard = if waits {
        Some(library.team().lock(mutexes, member, index)?)
    } else {
        library.team().try_lock(mutexes, member, index)?
    };
    let Some(guard) = guard else {
        return Ok(false);
    };
    lock(&library.locks).held.push(Held {
        name,
        thread,
        guard,
        _set: set,
    });
    Ok(true)
}

fn release(name: Name) -> Result<()> {
    let mut locks = lock(&Library::get()?.locks);
    let at = locks.held.iter().rposition(|held| held.name == name);
    let held = locks
        .held
        .remove(at.ok_or_else(|| invalid!("this rank does not hold the mutex"))?);
    drop(locks);
    held.guard.unlock()
}

exports! { "P":
    fn ARMCI_Create_mutexes(count: c_int) -> c_int
        = create(CLASSIC, count, Library::get()?.world.clone());
    fn ARMCI_Destroy_mutexes() -> c_int = destroy(CLASSIC);
    fn ARMCI_Lock(mutex: c_int, target: c_int) = acquire((CLASSIC, target, mutex), true).map(drop);
    fn ARMCI_Unlock(mutex: c_int, target: c_int) = release((CLASSIC, target, mutex));

    fn ARMCIX_Create_mutexes_hdl(count: c_int, group: GroupHandle) -> SetNumber
        = create_another(count, group.find()?);
    fn ARMCIX_Destroy_mutexes_hdl(set: SetNumber) -> c_int = destroy(set);
    fn ARMCIX_Lock_hdl(set: SetNumber, mutex: c_int, target: c_int)
        = acquire((set, target, mutex), true).map(drop);
    fn ARMCIX_Trylock_hdl(set: SetNumber, mutex: c_int, target: c_int) -> c_int
        = Ok(c_int::from(!acquire((set, target, mutex), false)?));
    fn ARMCIX_Unlock_hdl(set: SetNumber, mutex: c_int, target: c_int)
        = release((set, target, mutex));
}
