//! Broadcasts, reductions and selection, on the teams of a group.

use std::ffi::{CStr, c_char, c_int, c_long, c_longlong};

use farspan::{Op, Real, Result, Team};

use crate::argument;
use crate::domain::Scope;
use crate::group::{Group, GroupHandle};
use crate::library::Library;
use crate::transfer::Address;

/// What an `enum armci_type_e` names.
trait Number: Real {
    const LOWEST: Self;
    const HIGHEST: Self;
    const IS_INTEGER: bool;

    fn magnitude(self) -> Self;

    /// 0 or 1.
    fn truth(self) -> Self;
}

macro_rules! numbers {
    ($($type:ident: $lowest:ident $highest:ident $abs:ident $is_integer:literal;)*) => {$(
        impl Number for $type {
            const LOWEST: Self = Self::$lowest;
            const HIGHEST: Self = Self::$highest;
            const IS_INTEGER: bool = $is_integer;

            fn magnitude(self) -> Self {
                self.$abs()
            }

            fn truth(self) -> Self {
                (self != Self::default()).into()
            }
        }
    )*};
}

numbers! {
    i32: MIN MAX wrapping_abs true;
    i64: MIN MAX wrapping_abs true;
    f32: NEG_INFINITY INFINITY abs false;
    f64: NEG_INFINITY INFINITY abs false;
}

/// Calls a function with the [`Number`] that `$code` names.
macro_rules! with_number {
    ($code:expr, $function:ident($($argument:expr),*)) => {
        match $code {
            0 => $function::<c_int>($($argument),*),
            1 => $function::<c_long>($($argument),*),
            2 => $function::<c_longlong>($($argument),*),
            3 => $function::<f32>($($argument),*),
            4 => $function::<f64>($($argument),*),
            code => Err(invalid!("there is no type {code}")),
        }
    };
}

/// What each value stands for in a reduction.
#[derive(Clone, Copy)]
enum Operand {
    Itself,
    Magnitude,
    Truth,
}

/// A name that begins another comes after it.
const OPERATIONS: [(&CStr, Op, Operand); 15] = [
    (c"+", Op::Sum, Operand::Itself),
    (c"*", Op::Product, Operand::Itself),
    (c"max", Op::Max, Operand::Itself),
    (c"min", Op::Min, Operand::Itself),
    (c"absmax", Op::Max, Operand::Magnitude),
    (c"absmin", Op::Min, Operand::Magnitude),
    (c"&&", Op::Min, Operand::Truth),
    (c"land", Op::Min, Operand::Truth),
    (c"||", Op::Max, Operand::Truth),
    (c"lor", Op::Max, Operand::Truth),
    (c"&", Op::And, Operand::Itself),
    (c"band", Op::And, Operand::Itself),
    (c"|", Op::Or, Operand::Itself),
    (c"bor", Op::Or, Operand::Itself),
    (c"or", Op::Or, Operand::Itself),
];

type Name = *mut c_char;

/// Only the start of `name` counts, because Fortran pads its strings and does not end them.
unsafe fn operation(name: Name) -> Result<(Op, Operand)> {
    argument::not_null("op", name)?;
    // SAFETY: the caller's promise; the comparison stops at the first difference.
    let begins =
        |known: &CStr| unsafe { libc::strncmp(name, known.as_ptr(), known.count_bytes()) == 0 };
    match OPERATIONS.iter().find(|operation| begins(operation.0)) {
        Some(&(_, op, operand)) => Ok((op, operand)),
        None => {
            // SAFETY: the caller's promise.
            let name = unsafe { CStr::from_ptr(name) };
            let known = OPERATIONS.map(|operation| operation.0);
            Err(invalid!(
                "there is no operation {name:?}: use one of {known:?}"
            ))
        }
    }
}

unsafe fn combine<T: Number>(
    group: &Group,
    scope: Scope,
    values: Address,
    count: c_int,
    op: Name,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let ((op, operand), values) = unsafe {
        let count = argument::size("count", count)?;
        (
            operation(op)?,
            argument::array_mut("values", values.cast::<T>(), count)?,
        )
    };
    if matches!(op, Op::And | Op::Or) && !T::IS_INTEGER {
        return Err(invalid!("a bitwise operation needs integers"));
    }
    if !group.is_in(scope)? {
        return Ok(());
    }
    match operand {
        Operand::Itself => {}
        Operand::Magnitude => values
            .iter_mut()
            .for_each(|value| *value = value.magnitude()),
        Operand::Truth => values.iter_mut().for_each(|value| *value = value.truth()),
    }
    (group.team_in(scope)?).map_or(Ok(()), |team| team.all_reduce_in_place(op, values))
}

unsafe fn combine_any(
    group: &Group,
    scope: Scope,
    values: Address,
    count: c_int,
    op: Name,
    datatype: c_int,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { with_number!(datatype, combine(group, scope, values, count, op)) }
}

unsafe fn bytes_at<'a>(buffer: Address, bytes: c_int) -> Result<&'a mut [u8]> {
    // SAFETY: the caller's promise.
    unsafe { argument::array_mut("buffer", buffer, argument::size("bytes", bytes)?) }
}

/// `root` is a world rank.
fn broadcast(group: &Group, scope: Scope, data: &mut [u8], root: c_int) -> Result<()> {
    let library = Library::get()?;
    let world_rank = library.rank(root)?;
    let Some(team) = group.team_in(scope)? else {
        return Ok(());
    };
    let member = match scope {
        Scope::All => group.member(world_rank),
        _ => library.team().translate(world_rank, team)?,
    };
    team.broadcast(
        member.ok_or_else(|| invalid!("rank {root} is not in the scope"))?,
        data,
    )
}

/// From `first` to the rest of the `count` members of `group` that start with it.
fn broadcast_in_run(group: &Group, data: &mut [u8], first: c_int, count: c_int) -> Result<()> {
    argument::size("count", count)?;
    let members = first..first.saturating_add(count);
    let ranks: Vec<c_int> = members
        .clone()
        .map(|member| group.world_rank(member))
        .collect::<Result<_>>()?;
    if members.contains(&(group.team()?.rank() as c_int)) {
        let comm = Library::get()?.factory.include(&ranks);
        comm.broadcast(data);
        comm.free();
    }
    Ok(())
}

/// Gives all the record that starts with the best value; among equals, that of the lowest rank.
fn select<T: Number>(
    team: Option<&Team>,
    record: &mut [u8],
    op: Op,
    contributes: bool,
) -> Result<()> {
    const NOBODY: u64 = u64::MAX;
    if record.len() < size_of::<T>() {
        return Err(invalid!(
            "a record starts with a value of {} bytes",
            size_of::<T>()
        ));
    }
    let Some(team) = team else {
        return Ok(());
    };
    let (value, location) = match op {
        // SAFETY: the record is long enough, and any bits are a number.
        _ if contributes => (
            unsafe { record.as_ptr().cast::<T>().read_unaligned() },
            team.rank() as u64,
        ),
        Op::Max => (T::LOWEST, NOBODY),
        _ => (T::HIGHEST, NOBODY),
    };
    let mut winner = [location];
    match op {
        Op::Max => team.max_location(&mut [value], &mut winner)?,
        _ => team.min_location(&mut [value], &mut winner)?,
    }
    match winner {
        [NOBODY] => Ok(()),
        [winner] => team.broadcast(winner as usize, record),
    }
}

unsafe fn select_any(
    scope: Scope,
    record: &mut [u8],
    op: Name,
    datatype: c_int,
    contributes: c_int,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (op @ (Op::Max | Op::Min), Operand::Itself) = (unsafe { operation(op)? }) else {
        return Err(invalid!("a selection is by \"max\" or \"min\""));
    };
    let team = world()?.team_in(scope)?;
    with_number!(datatype, select(team, record, op, contributes != 0))
}

unsafe fn exchange_addresses(group: &Group, addresses: *mut usize, count: c_int) -> Result<()> {
    let team = group.team()?;
    let members = team.size();
    if count as usize != members {
        return Err(invalid!(
            "there must be an address for each of the {members} ranks"
        ));
    }
    // SAFETY: the caller's promise.
    let addresses = unsafe { argument::array_mut("addresses", addresses, members)? };
    team.fcollect(&[addresses[team.rank()]], addresses)
}

fn world() -> Result<&'static Group> {
    Ok(&Library::get()?.world)
}

exports! { "p":
    fn armci_msg_group_barrier(group: GroupHandle) = group.find()?.team()?.barrier();

    fn armci_msg_bcast(buffer: Address, bytes: c_int, root: c_int)
        = broadcast(world()?, Scope::All, bytes_at(buffer, bytes)?, root);
    fn armci_msg_brdcst(buffer: Address, bytes: c_int, root: c_int)
        = broadcast(world()?, Scope::All, bytes_at(buffer, bytes)?, root);
    fn armci_msg_bcast_scope(scope: c_int, buffer: Address, bytes: c_int, root: c_int)
        = broadcast(world()?, Scope::new(scope)?, bytes_at(buffer, bytes)?, root);
    fn armci_msg_group_bcast_scope(
        scope: c_int, buffer: Address, bytes: c_int, root: c_int, group: GroupHandle,
    ) = broadcast(&*group.find()?, Scope::new(scope)?, bytes_at(buffer, bytes)?, root);
    fn armci_msg_clus_brdcst(buffer: Address, bytes: c_int) = {
        let master = Library::get()?.nodes.neighbours()[0];
        broadcast(world()?, Scope::Node, bytes_at(buffer, bytes)?, master)
    };
    fn armci_grp_clus_brdcst(
        buffer: Address, bytes: c_int, first: c_int, count: c_int, group: GroupHandle,
    ) = broadcast_in_run(&*group.find()?, bytes_at(buffer, bytes)?, first, count);

    fn armci_msg_gop_scope(scope: c_int, values: Address, count: c_int, op: Name, datatype: c_int)
        = combine_any(world()?, Scope::new(scope)?, values, count, op, datatype);
    fn armci_msg_group_gop_scope(
        scope: c_int, values: Address, count: c_int, op: Name, datatype: c_int, group: GroupHandle,
    ) = combine_any(&*group.find()?, Scope::new(scope)?, values, count, op, datatype);
    // ARMCI promises the result to the first rank only, and leaves the others' values open.
    fn armci_msg_reduce(values: Address, count: c_int, op: Name, datatype: c_int)
        = combine_any(world()?, Scope::All, values, count, op, datatype);
    fn armci_msg_reduce_scope(scope: c_int, values: Address, count: c_int, op: Name, datatype: c_int)
        = combine_any(world()?, Scope::new(scope)?, values, count, op, datatype);

    fn armci_msg_sel(record: Address, bytes: c_int, op: Name, datatype: c_int, contributes: c_int)
        = select_any(Scope::All, bytes_at(record, bytes)?, op, datatype, contributes);
    fn armci_msg_sel_scope(
        scope: c_int, record: Address, bytes: c_int, op: Name, datatype: c_int, contributes: c_int,
    ) = select_any(Scope::new(scope)?, bytes_at(record, bytes)?, op, datatype, contributes);

    fn armci_exchange_address(addresses: *mut usize, count: c_int)
        = exchange_addresses(world()?, addresses, count);
    fn armci_exchange_address_grp(addresses: *mut usize, count: c_int, group: GroupHandle)
        = exchange_addresses(&*group.find()?, addresses, count);
}

macro_rules! typed_reductions {
    ($($type:ty: $all:ident $node:ident $group:ident;)*) => {$(
        exports! { "p":
            fn $all(values: Address, count: c_int, op: Name)
                = combine::<$type>(world()?, Scope::All, values, count, op);
            fn $node(values: Address, count: c_int, op: Name)
                = combine::<$type>(world()?, Scope::Node, values, count, op);
            fn $group(values: Address, count: c_int, op: Name, group: GroupHandle)
                = combine::<$type>(&*group.find()?, Scope::All, values, count, op);
        }
    )*};
}

typed_reductions! {
    c_int: armci_msg_igop armci_msg_clus_igop armci_msg_group_igop;
    c_long: armci_msg_lgop armci_msg_clus_lgop armci_msg_group_lgop;
    c_longlong: armci_msg_llgop armci_msg_clus_llgop armci_msg_group_llgop;
    f32: armci_msg_fgop armci_msg_clus_fgop armci_msg_group_fgop;
    f64: armci_msg_dgop armci_msg_clus_dgop armci_msg_group_dgop;
}
