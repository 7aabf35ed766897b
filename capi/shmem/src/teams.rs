//! Team handles, and making and asking about teams.

use std::collections::HashMap;
use std::ffi::{c_int, c_long};
use std::sync::Mutex;

use farspan::{Error, Result, Team};

use crate::call::Call;
use crate::contexts::OwnedContexts;
use crate::library::Library;
use crate::lock;

/// `SHMEM_TEAM_NUM_CONTEXTS`
const NUM_CONTEXTS: c_long = 1;

/// `shmem_team_config_t`
#[repr(C)]
struct Config {
    num_contexts: c_int,
}

/// What a handle stands for.
pub struct TeamEntry {
    pub team: Team,
    pub contexts: OwnedContexts,
    num_contexts: c_int,
}

impl TeamEntry {
    pub fn new(team: Team) -> Self {
        Self {
            team,
            contexts: OwnedContexts::default(),
            num_contexts: 0,
        }
    }
}

/// `shmem_team_t`: null, a predefined team's place counted from 1, or the address of an entry.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct TeamHandle(usize);

impl TeamHandle {
    pub const INVALID: Self = Self(0);
    pub const WORLD: Self = Self(1);

    pub fn of(entry: &TeamEntry) -> Self {
        Self(std::ptr::from_ref(entry).expose_provenance())
    }

    #[inline]
    pub fn get(self, call: &Call) -> Option<&'static TeamEntry> {
        let predefined = Library::get(call)
            .teams
            .predefined
            .get(self.0.checked_sub(1)?);
        // SAFETY: a live handle that is not predefined points to a boxed entry.
        Some(predefined.unwrap_or_else(|| unsafe { &*std::ptr::with_exposed_provenance(self.0) }))
    }
}

pub struct Teams {
    /// `SHMEM_TEAM_WORLD`, `SHMEM_TEAM_SHARED` and `SHMEMX_TEAM_NODE`.
    predefined: [TeamEntry; 3],
    made: Mutex<HashMap<TeamHandle, Box<TeamEntry>>>,
}

impl Teams {
    /// Collective.
    pub fn new(world: &Team) -> Result<Self> {
        Ok(Self {
            predefined: [world.clone(), world.node_team()?, world.node_team()?].map(TeamEntry::new),
            made: Mutex::default(),
        })
    }

    pub fn destroy_contexts(&self) {
        self.predefined
            .iter()
            .for_each(|entry| entry.contexts.clear());
        lock(&self.made)
            .values()
            .for_each(|entry| entry.contexts.clear());
    }
}

fn register(call: &Call, team: Team, config: Option<&Config>, mask: c_long) -> TeamHandle {
    let mut entry = Box::new(TeamEntry::new(team));
    if let Some(config) = config.filter(|_| mask & NUM_CONTEXTS != 0) {
        entry.num_contexts = config.num_contexts;
    }
    let handle = TeamHandle::of(&entry);
    lock(&Library::get(call).teams.made).insert(handle, entry);
    handle
}

/// The status of a split. Bad numbers and a lack of memory fail on all members alike.
fn split_status(call: &Call, parent: TeamHandle, split: impl FnOnce(&Team) -> Result<()>) -> c_int {
    match parent.get(call).map(|parent| split(&parent.team)) {
        Some(Ok(())) => return 0,
        Some(Err(error @ (Error::Invalid(_) | Error::OutOfMemory(_)))) => {
            Library::get(call).debug(call, error)
        }
        Some(Err(error)) => call.fail(error),
        None => {}
    }
    -1
}

fn natural(what: &str, number: c_int) -> Result<usize> {
    usize::try_from(number).map_err(|_| Error::Invalid(format!("{what} is {number}")))
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_team_split_strided(
    call: &Call,
    parent: TeamHandle,
    start: c_int,
    stride: c_int,
    size: c_int,
    config: Option<&Config>,
    mask: c_long,
    new: &mut TeamHandle,
) -> c_int {
    *new = TeamHandle::INVALID;
    split_status(call, parent, |parent| {
        let (start, size) = (natural("start", start)?, natural("size", size)?);
        if let Some(team) = parent.strided(start, stride as isize, size)? {
            *new = register(call, team, config, mask);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_team_split_2d(
    call: &Call,
    parent: TeamHandle,
    width: c_int,
    row_config: Option<&Config>,
    row_mask: c_long,
    new_row: &mut TeamHandle,
    column_config: Option<&Config>,
    column_mask: c_long,
    new_column: &mut TeamHandle,
) -> c_int {
    (*new_row, *new_column) = (TeamHandle::INVALID, TeamHandle::INVALID);
    split_status(call, parent, |parent| {
        let (row, column) = parent.split_2d(natural("xrange", width)?)?;
        *new_row = register(call, row, row_config, row_mask);
        *new_column = register(call, column, column_config, column_mask);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_team_destroy(call: &Call, team: TeamHandle) {
    if team != TeamHandle::INVALID && lock(&Library::get(call).teams.made).remove(&team).is_none() {
        call.fail(format_args!(
            "the team {:#x} is predefined, or was destroyed before",
            team.0
        ));
    }
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_team_my_pe(call: &Call, team: TeamHandle) -> c_int {
    team.get(call)
        .map_or(-1, |entry| entry.team.rank() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_team_n_pes(call: &Call, team: TeamHandle) -> c_int {
    team.get(call)
        .map_or(-1, |entry| entry.team.size() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_team_get_config(
    call: &Call,
    team: TeamHandle,
    mask: c_long,
    config: Option<&mut Config>,
) -> c_int {
    let Some(entry) = team.get(call) else {
        return -1;
    };
    if let Some(config) = config.filter(|_| mask & NUM_CONTEXTS != 0) {
        config.num_contexts = entry.num_contexts;
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_team_translate_pe(
    call: &Call,
    from: TeamHandle,
    pe: c_int,
    to: TeamHandle,
) -> c_int {
    let translate = || {
        from.get(call)?
            .team
            .translate(pe as usize, &to.get(call)?.team)
            .ok()?
    };
    translate().map_or(-1, |pe| pe as c_int)
}
