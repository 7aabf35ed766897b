//! Active sets. Each becomes a team on its first use, and stays one.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::Mutex;

use farspan::raw::MeetingPlace;
use farspan::{Result, Team};

use crate::call::Call;
use crate::library::Library;
use crate::lock;
use crate::teams::{TeamEntry, TeamHandle};

pub struct ActiveSets {
    meeting_place: MeetingPlace,
    /// By start, stride and size.
    teams: Mutex<HashMap<[usize; 3], Box<TeamEntry>>>,
}

impl ActiveSets {
    /// Collective.
    pub fn new(world: &Team) -> Result<Self> {
        Ok(Self {
            meeting_place: MeetingPlace::new(world)?,
            teams: Mutex::default(),
        })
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

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_active_set(
    call: &Call,
    start: c_int,
    log_stride: c_int,
    size: c_int,
) -> TeamHandle {
    let library = Library::get(call);
    let (sets, pes) = (&library.active_sets, library.world().size());
    let Some(set @ [first, stride, members]) = select(start, log_stride, size, pes) else {
        call.fail(format_args!(
            "PE_start {start}, logPE_stride {log_stride} and PE_size {size} do not select PEs of a job of {pes}"
        ));
    };
    if members == pes {
        return TeamHandle::WORLD;
    }
    if let Some(entry) = lock(&sets.teams).get(&set) {
        return TeamHandle::of(entry);
    }
    let members: Vec<usize> = (first..).step_by(stride).take(members).collect();
    let entry = Box::new(TeamEntry::new(
        call.check(sets.meeting_place.team(&members)),
    ));
    TeamHandle::of(lock(&sets.teams).entry(set).or_insert(entry))
}
