//! Team handles.

use std::ffi::c_int;

use farspan::{Context, Result, Team};

use crate::handles::Handles;

/// `shmem_team_t`: null, a predefined team's place counted from 1, or one of [`Handles`].
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct TeamHandle(usize);

impl TeamHandle {
    pub const INVALID: Self = Self(0);
    pub const WORLD: Self = Self(1);
}

pub struct TeamEntry {
    pub team: Team,
    pub num_contexts: c_int,
}

pub struct Teams {
    /// `SHMEM_TEAM_WORLD`, `SHMEM_TEAM_SHARED` and `SHMEMX_TEAM_NODE`.
    predefined: [TeamEntry; 3],
    made: Handles<TeamEntry>,
}

impl Teams {
    /// Collective.
    pub fn new(world: &Team, made: Handles<TeamEntry>) -> Result<Self> {
        let teams = [world.clone(), world.node_team()?, world.node_team()?];
        let predefined = teams.map(|team| TeamEntry {
            team,
            num_contexts: 0,
        });
        Ok(Self { predefined, made })
    }

    /// `None` for `SHMEM_TEAM_INVALID`.
    #[inline]
    pub fn get(&self, TeamHandle(handle): TeamHandle) -> Result<Option<&TeamEntry>> {
        let Some(place) = handle.checked_sub(1) else {
            return Ok(None);
        };
        match self.predefined.get(place).or_else(|| self.made.get(handle)) {
            None => Err(invalid!(
                "the team {handle:#x} was destroyed, or never created"
            )),
            found => Ok(found),
        }
    }

    pub fn insert(&self, team: Team, num_contexts: c_int) -> TeamHandle {
        TeamHandle(self.made.insert(TeamEntry { team, num_contexts }))
    }

    pub fn remove(&self, TeamHandle(handle): TeamHandle) -> Result<()> {
        let unknown = || invalid!("the team {handle:#x} is predefined, or was destroyed before");
        self.made.remove(handle).then_some(()).ok_or_else(unknown)
    }
}

/// The world's number for `pe` of the team of `context`.
#[inline(always)]
pub fn world_pe(context: &Context, pe: c_int) -> Result<usize> {
    let pes = context.size();
    if pe as usize >= pes {
        return Err(invalid!("there is no PE {pe} in a team of {pes}"));
    }
    context.world_rank(pe as usize)
}
