//! The cores of this machine: those that its ranks run on, and those of the job that are left over.

use rustix::process::getppid;
use rustix::thread::{CpuSet, sched_getaffinity};

use super::Boot;
use crate::Result;

fn members(set: &CpuSet) -> impl Iterator<Item = usize> {
    (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core))
}

/// Collective. The cores that `ranks` may run on between them. This one may run on `own`.
pub(super) fn union(boot: &(dyn Boot + 'static), ranks: &[u32], own: &CpuSet) -> Result<CpuSet> {
    let bytes = members(own).last().map_or(0, |last| last / 8 + 1);
    let bytes = boot.gather(bytes as u8)?.into_iter().fold(0, u8::max);
    let (mut bits, mut union) = (vec![0_u8; bytes.into()], CpuSet::new());
    members(own).for_each(|core| bits[core / 8] |= 1 << (core % 8));
    boot.visit_all(&bits, |rank, offset, piece| {
        if ranks.binary_search(&(rank as u32)).is_ok() {
            let set = (0..8 * piece.len()).filter(|bit| piece[bit / 8] >> (bit % 8) & 1 != 0);
            set.for_each(|bit| union.set(8 * offset + bit));
        }
    })?;
    Ok(union)
}

/// The cores of the job's allocation that are not `taken` by a rank, if there are any.
///
/// The allocation is what the launcher may run on. A Slurm without cgroups runs its own processes on
/// every core, those of other jobs too, and then counts fewer for the job than that.
pub(super) fn free(taken: &CpuSet) -> Option<CpuSet> {
    let mut free = sched_getaffinity(Some(getppid()?)).ok()?;
    let granted = std::env::var("SLURM_CPUS_ON_NODE").ok();
    if granted.is_some_and(|count| count.parse().is_ok_and(|count: u32| count < free.count())) {
        return None;
    }
    members(taken).for_each(|core| free.unset(core));
    (free.count() > 0).then_some(free)
}
