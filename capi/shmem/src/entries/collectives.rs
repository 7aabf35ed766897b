//! Collectives. An active set arrives here as a team.
//!
//! Each returns 0, or -1 for `SHMEM_TEAM_INVALID`.

use std::borrow::Cow;
use std::ffi::c_int;

use farspan::raw::{self, Level, Operand, Plan};
use farspan::{Op, Result, Team};

use super::{FAILED, array, array_mut};
use crate::call::Call;
use crate::library::Library;
use crate::teams::{TeamHandle, world_pe};

#[inline(always)]
fn on_team(team: TeamHandle, run: impl FnOnce(&Team) -> Result<()>) -> Result<c_int> {
    match Library::before_wait()?.teams.get(team)? {
        Some(entry) => run(&entry.team).map(|()| 0),
        None => Ok(FAILED),
    }
}

/// The caller's destination, which has to be symmetric.
///
/// # Safety
/// Nothing else uses it for `'a`.
unsafe fn destination<'a>(dest: *mut u8, bytes: usize) -> Result<&'a mut [u8]> {
    Library::get()?.memory.check(dest.addr(), bytes)?;
    // SAFETY: symmetric memory is mapped and writable, and nothing else uses these bytes.
    unsafe { array_mut("dest", dest, bytes) }
}

/// The source, copied if it overlaps the destination, and the destination.
///
/// # Safety
/// The source is null or valid, and nothing else uses either for `'a`.
unsafe fn buffers<'a>(
    (source, source_bytes): (*const u8, usize),
    (dest, dest_bytes): (*mut u8, usize),
) -> Result<(Cow<'a, [u8]>, &'a mut [u8])> {
    // SAFETY: the source has this length, and is not written while it is borrowed.
    let mut input = Cow::Borrowed(unsafe { array("source", source, source_bytes)? });
    let dest_end = dest.addr().saturating_add(dest_bytes);
    if source.addr() < dest_end && dest.addr() < source.addr() + source_bytes {
        input.to_mut();
    }
    // SAFETY: the input is a copy, or lies apart from the destination.
    Ok((input, unsafe { destination(dest, dest_bytes)? }))
}

/// The destination, filled from the source.
///
/// # Safety
/// As for [`buffers`].
unsafe fn filled<'a>(source: *const u8, dest: *mut u8, bytes: usize) -> Result<&'a mut [u8]> {
    let copied = if source == dest { 0 } else { bytes };
    // SAFETY: the source has `bytes`, which is no less than `copied`.
    let (input, output) = unsafe { buffers((source, copied), (dest, bytes))? };
    output[..copied].copy_from_slice(&input);
    Ok(output)
}

/// The kernel in entries.c.in that combines `long double`s.
macro_rules! long_double {
    ($kernel:ident) => {{
        unsafe extern "C" {
            fn $kernel(left: *const u8, right: *const u8, out: *mut u8, bytes: usize);
        }
        // SAFETY: a reduction passes three buffers of `bytes`, which is all that the kernel touches.
        |left, right, out, bytes| unsafe { $kernel(left, right, out, bytes) }
    }};
}

fn operand(call: &Call, op: Op) -> Operand {
    if let Some(element) = call.element() {
        return Operand::Element(element);
    }
    let combine = match op {
        Op::Sum => long_double!(farspan_shmem_long_double_sum),
        Op::Product => long_double!(farspan_shmem_long_double_product),
        Op::Max => long_double!(farspan_shmem_long_double_max),
        Op::Min => long_double!(farspan_shmem_long_double_min),
        _ => unreachable!("long double has no {op}"),
    };
    // SAFETY: each kernel touches just the whole elements within its `bytes`.
    Operand::Foreign(unsafe { raw::ForeignKernel::new(combine) })
}

entries! {
    fn barrier_all(call) = Library::before_wait()?.world().barrier();
    fn team_sync(call, team: TeamHandle) -> c_int = on_team(team, Team::sync);
}

entries! { unsafe:
    fn broadcast(
        call, team: TeamHandle, dest: *mut u8, source: *const u8, count: usize, root: c_int,
        to_root_too: c_int,
    ) -> c_int = on_team(team, |team| {
        world_pe(team, root)?;
        let (root, bytes) = (root as usize, call.size_of(count)?);
        let data = match (team.rank() == root, to_root_too != 0) {
            (true, true) => filled(source, dest, bytes)?,
            // A broadcast only reads the root's buffer.
            (true, false) => array_mut("source", source.cast_mut(), bytes)?,
            (false, _) => destination(dest, bytes)?,
        };
        team.broadcast(root, data)
    });

    fn collect(call, team: TeamHandle, dest: *mut u8, source: *const u8, count: usize) -> c_int
        = on_team(team, |team| {
            let all = team.collect(array("source", source, call.size_of(count)?)?)?;
            destination(dest, all.len())?.copy_from_slice(&all);
            Ok(())
        });

    fn fcollect(call, team: TeamHandle, dest: *mut u8, source: *const u8, count: usize) -> c_int
        = on_team(team, |team| {
            let total = call.size_of(count.saturating_mul(team.size()))?;
            let (mine, all) = buffers((source, call.size_of(count)?), (dest, total))?;
            team.fcollect(&mine, all)
        });

    fn alltoall(call, team: TeamHandle, dest: *mut u8, source: *const u8, count: usize) -> c_int
        = on_team(team, |team| {
            let bytes = call.size_of(count.saturating_mul(team.size()))?;
            let (outgoing, incoming) = buffers((source, bytes), (dest, bytes))?;
            team.all_to_all(&outgoing, incoming)
        });

    fn alltoalls(
        call, team: TeamHandle, dest: *mut u8, source: *const u8, dest_stride: isize,
        source_stride: isize, count: usize,
    ) -> c_int = on_team(team, |team| {
        if dest_stride < 1 || source_stride < 1 {
            return Err(invalid!(
                "the strides are {dest_stride} and {source_stride}, but must be at least 1"
            ));
        }
        let level = Level {
            count: count.saturating_mul(team.size()),
            src_stride: call.size_of(source_stride as usize)? as isize,
            dst_stride: call.size_of(dest_stride as usize)? as isize,
        };
        let plan = Plan::new(call.bytes(), [level])?;
        Library::get()?.memory.check(dest.addr(), plan.dst_reach().above)?;
        let (mut outgoing, mut incoming) = (vec![0_u8; plan.bytes()], vec![0_u8; plan.bytes()]);
        raw::copy(&plan.packing(), source, outgoing.as_mut_ptr());
        team.all_to_all(&outgoing, &mut incoming)?;
        raw::copy(&plan.unpacking(), incoming.as_ptr(), dest);
        Ok(())
    });

    fn reduce(call, team: TeamHandle, dest: *mut u8, source: *const u8, count: usize) -> c_int
        = on_team(team, |team| {
            let (bytes, operand) = (call.size_of(count)?, operand(call, call.op));
            if source == dest {
                return raw::all_reduce(team, call.op, operand, None, destination(dest, bytes)?);
            }
            let (input, output) = buffers((source, bytes), (dest, bytes))?;
            raw::all_reduce(team, call.op, operand, Some(&input), output)
        });

    fn inscan(call, team: TeamHandle, dest: *mut u8, source: *const u8, count: usize) -> c_int
        = on_team(team, |team| {
            let data = filled(source, dest, call.size_of(count)?)?;
            raw::prefix_sum(team, operand(call, Op::Sum), data, true)
        });

    fn exscan(call, team: TeamHandle, dest: *mut u8, source: *const u8, count: usize) -> c_int
        = on_team(team, |team| {
            let data = filled(source, dest, call.size_of(count)?)?;
            raw::prefix_sum(team, operand(call, Op::Sum), data, false)
        });
}
