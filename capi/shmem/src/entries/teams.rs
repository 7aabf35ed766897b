//! Making, destroying and asking about teams and contexts.

use std::ffi::{c_int, c_long};

use farspan::{Error, Result, Team};

use super::FAILED;
use crate::call::Call;
use crate::contexts::{ContextEntry, ContextHandle};
use crate::library::Library;
use crate::symmetric::Location;
use crate::teams::{TeamEntry, TeamHandle};

/// `SHMEM_TEAM_NUM_CONTEXTS`
const NUM_CONTEXTS: c_long = 1;

/// `SHMEM_CTX_SESSION_BATCH`
const SESSION_BATCH: c_long = 1;

/// `shmem_team_config_t`
#[repr(C)]
struct Config {
    num_contexts: c_int,
}

fn find(team: TeamHandle) -> Result<Option<&'static TeamEntry>> {
    Library::get()?.teams.get(team)
}

fn register(team: Team, config: Option<&Config>, mask: c_long) -> Result<TeamHandle> {
    let config = config.filter(|_| mask & NUM_CONTEXTS != 0);
    let num_contexts = config.map_or(0, |config| config.num_contexts);
    Ok(Library::get()?.teams.insert(team, num_contexts))
}

/// The place for a routine's result, which holds `invalid` until the routine has succeeded.
fn output<T>(place: Option<&mut T>, invalid: T) -> Result<&mut T> {
    let place = place.ok_or_else(|| invalid!("the place for the handle is null"))?;
    *place = invalid;
    Ok(place)
}

/// The status of a split. Bad numbers and a lack of memory fail on all members alike.
fn split(call: &Call, parent: TeamHandle, run: impl FnOnce(&Team) -> Result<()>) -> Result<c_int> {
    match find(parent)?.map(|parent| run(&parent.team)) {
        Some(Err(error @ (Error::Invalid(_) | Error::OutOfMemory(_)))) => {
            Library::get()?.debug(call, error);
            Ok(FAILED)
        }
        Some(outcome) => outcome.map(|()| 0),
        None => Ok(FAILED),
    }
}

fn natural(what: &'static str, number: c_int) -> Result<usize> {
    usize::try_from(number).map_err(|_| invalid!("{what} is {number}"))
}

entries! {
    fn team_split_strided(
        call, parent: TeamHandle, start: c_int, stride: c_int, size: c_int,
        config: Option<&Config>, mask: c_long, new: Option<&mut TeamHandle>,
    ) -> c_int = {
        let new = output(new, TeamHandle::INVALID)?;
        split(call, parent, |parent| {
            let (start, size) = (natural("start", start)?, natural("size", size)?);
            if let Some(team) = parent.strided(start, stride as isize, size)? {
                *new = register(team, config, mask)?;
            }
            Ok(())
        })
    };
    fn team_split_2d(
        call, parent: TeamHandle, width: c_int,
        row_config: Option<&Config>, row_mask: c_long, new_row: Option<&mut TeamHandle>,
        column_config: Option<&Config>, column_mask: c_long, new_column: Option<&mut TeamHandle>,
    ) -> c_int = {
        let new_row = output(new_row, TeamHandle::INVALID)?;
        let new_column = output(new_column, TeamHandle::INVALID)?;
        split(call, parent, |parent| {
            let (row, column) = parent.split_2d(natural("xrange", width)?)?;
            *new_row = register(row, row_config, row_mask)?;
            *new_column = register(column, column_config, column_mask)?;
            Ok(())
        })
    };
    fn team_destroy(call, team: TeamHandle) = {
        if team != TeamHandle::INVALID {
            let library = Library::get()?;
            library.teams.remove(team)?;
            library.contexts.destroy_all(Some(team));
        }
        Ok(())
    };
    fn active_set(call, start: c_int, log_stride: c_int, size: c_int, sync: usize) -> TeamHandle = {
        let library = Library::get()?;
        let sync = library.memory.find(sync).and_then(Location::name).unwrap_or(0);
        library.active_sets.team(&library.teams, [start, log_stride, size], sync)
    };

    fn team_my_pe(call, team: TeamHandle) -> c_int
        = Ok(find(team)?.map_or(FAILED, |entry| entry.team.rank() as c_int));
    fn team_n_pes(call, team: TeamHandle) -> c_int
        = Ok(find(team)?.map_or(FAILED, |entry| entry.team.size() as c_int));
    fn team_get_config(call, team: TeamHandle, mask: c_long, config: Option<&mut Config>) -> c_int = {
        let Some(entry) = find(team)? else {
            return Ok(FAILED);
        };
        if let Some(config) = config.filter(|_| mask & NUM_CONTEXTS != 0) {
            config.num_contexts = entry.num_contexts;
        }
        Ok(0)
    };
    fn team_translate_pe(call, from: TeamHandle, pe: c_int, to: TeamHandle) -> c_int = {
        let teams = find(from)?.zip(find(to)?);
        let pe = teams.and_then(|(from, to)| from.team.translate(pe as usize, &to.team).ok()?);
        Ok(pe.map_or(FAILED, |pe| pe as c_int))
    };

    // Every context may be shared by threads, so the options change nothing.
    fn team_create_ctx(
        call, team: TeamHandle, _options: c_long, new: Option<&mut ContextHandle>,
    ) -> c_int = {
        let new = output(new, ContextHandle::INVALID)?;
        let Some(entry) = find(team)? else {
            return Ok(FAILED);
        };
        *new = Library::get()?.contexts.create(&entry.team, team);
        Ok(0)
    };
    fn ctx_destroy(call, context: ContextHandle) = Library::get()?.contexts.destroy(context);
    // The only configuration is the number of operations to come, which batching does not need.
    fn session_start(call, context: ContextHandle, options: c_long)
        = Library::get()?.contexts.if_valid(context, |entry| {
            if options & SESSION_BATCH != 0 {
                entry.start_batching();
            }
            Ok(())
        });
    fn session_stop(call, context: ContextHandle)
        = Library::get()?.contexts.if_valid(context, ContextEntry::stop_batching);
    fn ctx_get_team(call, context: ContextHandle, team: Option<&mut TeamHandle>) -> c_int = {
        let team = output(team, TeamHandle::INVALID)?;
        if context == ContextHandle::INVALID {
            return Ok(FAILED);
        }
        *team = Library::get()?.contexts.get(context)?.team;
        Ok(0)
    };
}
