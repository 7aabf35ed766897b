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

/// Runs a collective on the caller's source and destination, or on copies of those that are in device
/// memory. The destination has to be symmetric.
///
/// # Safety
/// The source is null or valid, and nothing else uses either meanwhile.
#[inline(always)]
unsafe fn on_host(
    (source, source_bytes): (*const u8, usize),
    (dest, dest_bytes): (*mut u8, usize),
    run: impl FnOnce(*const u8, *mut u8) -> Result<()>,
) -> Result<()> {
    let (library, source) = (Library::get()?, (source.cast_mut(), source_bytes));
    library.memory.check(dest.addr(), dest_bytes)?;
    // SAFETY: neither is freed during the call.
    unsafe {
        raw::in_host_memory(library.world(), source, false, |source| {
            raw::in_host_memory(library.world(), (dest, dest_bytes), true, |dest| {
                run(source, dest)
            })
        })
    }
}

/// The source, copied if it overlaps the destination, and the destination.
///
/// # Safety
/// They come from [`on_host`], and nothing else uses either for `'a`.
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
    Ok((input, unsafe { array_mut("dest", dest, dest_bytes)? }))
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
        let (is_root, to_root_too) = (team.rank() == root, to_root_too != 0);
        let (read, written) = (bytes * usize::from(is_root), bytes * usize::from(to_root_too || !is_root));
        on_host((source, read), (dest, written), |source, dest| {
            let data = match (is_root, to_root_too) {
                (true, true) => filled(source, dest, bytes)?,
                // A broadcast only reads the root's buffer.
                (true, false) => array_mut("source", source.cast_mut(), bytes)?,
                (false, _) => array_mut("dest", dest, bytes)?,
            };
            team.broadcast(root, data)
        })
    });

    fn collect(call, team: TeamHandle, dest: *mut u8, source: *const u8, count: usize) -> c_int
        = on_team(team, |team| {
            let (bytes, mut all) = (call.size_of(count)?, Vec::new());
            on_host((source, bytes), (dest, 0), |source, _| {
                team.collect(array("source", source, bytes)?).map(|collected| all = collected)
            })?;
            on_host((source, 0), (dest, all.len()), |_, dest| {
                array_mut("dest", dest, all.len()).map(|dest| dest.copy_from_slice(&all))
            })
        });

    fn fcollect(call, team: TeamHandle, dest: *mut u8, source: *const u8, count: usize) -> c_int
        = on_team(team, |team| {
            let (total, bytes) = (call.size_of(count.saturating_mul(team.size()))?, call.size_of(count)?);
            on_host((source, bytes), (dest, total), |source, dest| {
                let (mine, all) = buffers((source, bytes), (dest, total))?;
                team.fcollect(&mine, all)
            })
        });

    fn alltoall(call, team: TeamHandle, dest: *mut u8, source: *const u8, count: usize) -> c_int
        = on_team(team, |team| {
            let bytes = call.size_of(count.saturating_mul(team.size()))?;
            on_host((source, bytes), (dest, bytes), |source, dest| {
                let (outgoing, incoming) = buffers((source, bytes), (dest, bytes))?;
                team.all_to_all(&outgoing, incoming)
            })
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
        // Other PEs may be writing between the rows of the destination, so it is not copied whole.
        raw::in_host_memory(team, (source.cast_mut(), plan.src_reach().above), false, |source| {
            let (mut outgoing, mut incoming) = (vec![0_u8; plan.bytes()], vec![0_u8; plan.bytes()]);
            raw::copy(&plan.packing(), source, outgoing.as_mut_ptr());
            team.all_to_all(&outgoing, &mut incoming)?;
            raw::copy_to_any(team, &plan.unpacking(), incoming.as_ptr(), dest)
        })
    });

    fn reduce(call, team: TeamHandle, dest: *mut u8, source: *const u8, count: usize) -> c_int
        = on_team(team, |team| {
            let (bytes, operand) = (call.size_of(count)?, operand(call, call.op));
            on_host((source, bytes), (dest, bytes), |source, dest| {
                if source == dest {
                    return raw::all_reduce(team, call.op, operand, None, array_mut("dest", dest, bytes)?);
                }
                let (input, output) = buffers((source, bytes), (dest, bytes))?;
                raw::all_reduce(team, call.op, operand, Some(&input), output)
            })
        });

    fn inscan(call, team: TeamHandle, dest: *mut u8, source: *const u8, count: usize) -> c_int
        = on_team(team, |team| scan(call, team, (source, dest), count, true));
    fn exscan(call, team: TeamHandle, dest: *mut u8, source: *const u8, count: usize) -> c_int
        = on_team(team, |team| scan(call, team, (source, dest), count, false));
}

/// # Safety
/// As for [`on_host`].
unsafe fn scan(
    call: &Call,
    team: &Team,
    (source, dest): (*const u8, *mut u8),
    count: usize,
    is_inclusive: bool,
) -> Result<()> {
    let bytes = call.size_of(count)?;
    // SAFETY: both have `bytes`, and `on_host` has checked the destination.
    unsafe {
        on_host((source, bytes), (dest, bytes), |source, dest| {
            raw::prefix_sum(
                team,
                operand(call, Op::Sum),
                filled(source, dest, bytes)?,
                is_inclusive,
            )
        })
    }
}
