//! Active sets. Collectives with different `pSync` arrays may run at the same time, so a set becomes
//! a team for each array on their first use together, and stays one while the array's memory lasts.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::Mutex;

use farspan::raw::{SubsetTeams, lock};
use farspan::{Result, Team};

use crate::symmetric::Location;
use crate::teams::{TeamHandle, Teams};

pub struct ActiveSets {
    pes: usize,
    subsets: SubsetTeams,
    /// By start, stride and size, and by `pSync`.
    known: Mutex<HashMap<([usize; 3], u64), TeamHandle>>,
}

impl ActiveSets {
    /// Collective.
    pub fn new(world: &Team) -> Result<Self> {
        Ok(Self {
            pes: world.size(),
            // SAFETY: the tag is a `pSync`, which serves one call at a time, and a failure ends the job.
            subsets: unsafe { SubsetTeams::new(world) }?,
            known: Mutex::default(),
        })
    }

    /// Collective over the set, the first time. `sync` stands for the `pSync` on every PE.
    pub fn team(
        &self,
        teams: &Teams,
        [start, log_stride, size]: [c_int; 3],
        sync: u64,
    ) -> Result<TeamHandle> {
        let pes = self.pes;
        let Some(set @ [first, stride, members]) = select(start, log_stride, size, pes) else {
            return Err(invalid!(
                "PE_start {start}, logPE_stride {log_stride} and PE_size {size} do not select PEs \
                 of a job of {pes}"
            ));
        };
        if let Some(&team) = lock(&self.known).get(&(set, sync)) {
            return Ok(team);
        }
        let members: Vec<usize> = (first..).step_by(stride).take(members).collect();
        let team = teams.insert(self.subsets.team(&members, sync)?, 0);
        lock(&self.known).insert((set, sync), team);
        Ok(team)
    }

    /// Drops the teams whose `pSync` lay in a freed `region`, so that a loop of allocations leaks none.
    pub fn forget(&self, teams: &Teams, region: usize) -> Result<()> {
        (lock(&self.known).extract_if(|&(_, sync), _| Location::region_of(sync) == region))
            .try_for_each(|(_, team)| teams.remove(team))
    }
}

/// Start, stride and size, if they select PEs of the job.
fn select(start: c_int, log_stride: c_int, size: c_int, pes: usize) -> Option<[usize; 3]> {
    let (start, size) = (usize::try_from(start).ok()?, usize::try_from(size).ok()?);
    let stride = if size == 1 {
        1
    } else {
        1_u32.checked_shl(log_stride as u32)? as usize
    };
    (start + size.checked_sub(1)? * stride < pes).then_some([start, stride, size])
}
