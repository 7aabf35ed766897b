//! Collectives. An active set arrives here as a team.
//!
//! Each returns 0, or -1 for `SHMEM_TEAM_INVALID`.

use std::borrow::Cow;
use std::ffi::c_int;

use farspan::raw::{self, Level, Operand, Plan};
use farspan::{Op, Result, Team};

use crate::call::Call;
use crate::library::Library;
use crate::teams::TeamHandle;
use crate::{array, array_mut};

#[inline(always)]
fn on_team(call: &Call, team: TeamHandle, run: impl FnOnce(&Team) -> Result<()>) -> c_int {
    team.get(call)
        .map_or(-1, |entry| call.check(run(&entry.team).map(|()| 0)))
}

/// The caller's destination, which has to be symmetric.
///
/// # Safety
/// Nothing else uses it meanwhile.
unsafe fn destination<'a>(call: &Call, dest: *mut u8, bytes: usize) -> &'a mut [u8] {
    Library::get(call).pages.check(call, dest.addr(), bytes);
    // SAFETY: it is mapped, and the caller vouches for the rest.
    unsafe { array_mut(dest, bytes) }
}

/// The source, copied if it overlaps the destination, and the destination.
///
/// # Safety
/// The source is valid, and nothing else uses either meanwhile.
unsafe fn buffers<'a>(
    call: &Call,
    source: *const u8,
    source_bytes: usize,
    dest: *mut u8,
    dest_bytes: usize,
) -> (Cow<'a, [u8]>, &'a mut [u8]) {
    Library::get(call)
        .pages
        .check(call, dest.addr(), dest_bytes);
    // SAFETY: the caller's promise.
    let mut input = Cow::Borrowed(unsafe { array(source, source_bytes) });
    if source.addr() < dest.addr() + dest_bytes && dest.addr() < source.addr() + source_bytes {
        input.to_mut();
    }
    // SAFETY: it is mapped, and apart from the input.
    (input, unsafe { array_mut(dest, dest_bytes) })
}

/// The destination, filled from the source.
///
/// # Safety
/// As for [`buffers`].
unsafe fn filled<'a>(call: &Call, source: *const u8, dest: *mut u8, bytes: usize) -> &'a mut [u8] {
    Library::get(call).pages.check(call, dest.addr(), bytes);
    // SAFETY: the caller's promise.
    unsafe {
        if source != dest {
            dest.copy_from(source, bytes);
        }
        array_mut(dest, bytes)
    }
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_barrier_all(call: &Call) {
    call.check(Library::get(call).world().barrier());
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_team_sync(call: &Call, team: TeamHandle) -> c_int {
    on_team(call, team, Team::sync)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farspan_shmem_broadcast(
    call: &Call,
    team: TeamHandle,
    dest: *mut u8,
    source: *const u8,
    count: usize,
    root: c_int,
    to_root_too: c_int,
) -> c_int {
    on_team(call, team, |team| {
        call.world_pe(team, root);
        let (root, bytes) = (root as usize, call.size_of(count));
        // SAFETY: the caller's buffers. A broadcast only reads the root's.
        let data = unsafe {
            match (team.rank() == root, to_root_too != 0) {
                (true, true) => filled(call, source, dest, bytes),
                (true, false) => array_mut(source.cast_mut(), bytes),
                (false, _) => destination(call, dest, bytes),
            }
        };
        team.broadcast(root, data)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farspan_shmem_collect(
    call: &Call,
    team: TeamHandle,
    dest: *mut u8,
    source: *const u8,
    count: usize,
) -> c_int {
    on_team(call, team, |team| {
        // SAFETY: the caller's buffers, one after the other.
        unsafe {
            let all = team.collect(array(source, call.size_of(count)))?;
            destination(call, dest, all.len()).copy_from_slice(&all);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farspan_shmem_fcollect(
    call: &Call,
    team: TeamHandle,
    dest: *mut u8,
    source: *const u8,
    count: usize,
) -> c_int {
    on_team(call, team, |team| {
        let (each, total) = (
            call.size_of(count),
            call.size_of(count.saturating_mul(team.size())),
        );
        // SAFETY: the caller's buffers.
        let (mine, all) = unsafe { buffers(call, source, each, dest, total) };
        team.fcollect(&mine, all)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farspan_shmem_alltoall(
    call: &Call,
    team: TeamHandle,
    dest: *mut u8,
    source: *const u8,
    count: usize,
) -> c_int {
    on_team(call, team, |team| {
        let bytes = call.size_of(count.saturating_mul(team.size()));
        // SAFETY: the caller's buffers.
        let (outgoing, incoming) = unsafe { buffers(call, source, bytes, dest, bytes) };
        team.all_to_all(&outgoing, incoming)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farspan_shmem_alltoalls(
    call: &Call,
    team: TeamHandle,
    dest: *mut u8,
    source: *const u8,
    dest_stride: isize,
    source_stride: isize,
    count: usize,
) -> c_int {
    if dest_stride < 1 || source_stride < 1 {
        call.fail(format_args!(
            "the strides are {dest_stride} and {source_stride}, but must be at least 1"
        ));
    }
    on_team(call, team, |team| {
        let level = Level {
            count: count.saturating_mul(team.size()),
            src_stride: call.size_of(source_stride as usize) as isize,
            dst_stride: call.size_of(dest_stride as usize) as isize,
        };
        let plan = Plan::new(call.bytes(), [level])?;
        Library::get(call)
            .pages
            .check(call, dest.addr(), plan.dst_reach().above);
        let (mut outgoing, mut incoming) = (vec![0_u8; plan.bytes()], vec![0_u8; plan.bytes()]);
        // SAFETY: the caller's buffers, and packed ones of the plan's size.
        unsafe {
            raw::copy(&plan.packing(), source, outgoing.as_mut_ptr());
            team.all_to_all(&outgoing, &mut incoming)?;
            raw::copy(&plan.unpacking(), incoming.as_ptr(), dest);
        }
        Ok(())
    })
}

/// The kernel in entries.c.in that combines `long double`s.
macro_rules! long_double {
    ($kernel:ident) => {{
        unsafe extern "C" {
            fn $kernel(left: *const u8, right: *const u8, out: *mut u8, bytes: usize);
        }
        // SAFETY: it has the contract that the reduction keeps.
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
    Operand::Foreign { combine }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farspan_shmem_reduce(
    call: &Call,
    team: TeamHandle,
    dest: *mut u8,
    source: *const u8,
    count: usize,
) -> c_int {
    on_team(call, team, |team| {
        let (bytes, operand) = (call.size_of(count), operand(call, call.op));
        // SAFETY: the caller's buffers.
        unsafe {
            if source == dest {
                return raw::all_reduce(
                    team,
                    call.op,
                    operand,
                    None,
                    destination(call, dest, bytes),
                );
            }
            let (input, output) = buffers(call, source, bytes, dest, bytes);
            raw::all_reduce(team, call.op, operand, Some(&input), output)
        }
    })
}

macro_rules! scans {
    ($($name:ident: $inclusive:literal;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            call: &Call, team: TeamHandle, dest: *mut u8, source: *const u8, count: usize,
        ) -> c_int {
            on_team(call, team, |team| {
                // SAFETY: the caller's buffers.
                let data = unsafe { filled(call, source, dest, call.size_of(count)) };
                raw::prefix_sum(team, operand(call, Op::Sum), data, $inclusive)
            })
        }
    )*};
}

scans! {
    farspan_shmem_inscan: true;
    farspan_shmem_exscan: false;
}
