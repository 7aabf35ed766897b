//! Broadcasts, reductions and selection, on the teams of a group.

use std::ffi::{CStr, c_int};

use farspan::{Op, Real, Result, Team};

use crate::argument::{self, Text};
use crate::domain::Scope;
use crate::group::{Group, Groups};

/// What an `enum armci_type_e` names.
pub trait Number: Real {
    const LOWEST: Self;
    const HIGHEST: Self;
    const IS_INTEGER: bool;

    fn magnitude(self) -> Self;

    /// 0 or 1.
    fn truth(self) -> Self;

    /// The number that `bytes` start with, if they are enough.
    fn leading(bytes: &[u8]) -> Option<Self>;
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

            fn leading(bytes: &[u8]) -> Option<Self> {
                bytes.first_chunk().copied().map(Self::from_ne_bytes)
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

fn operation(name: Text) -> Result<(Op, Operand)> {
    let found = OPERATIONS.iter().find(|known| name.starts_with(known.0));
    let unknown = || match (name.read(), OPERATIONS.map(|known| known.0)) {
        (Some(name), known) => invalid!("there is no operation {name:?}: use one of {known:?}"),
        (None, _) => invalid!("op is null"),
    };
    let &(_, op, operand) = found.ok_or_else(unknown)?;
    Ok((op, operand))
}

pub fn reduce<T: Number>(group: &Group, scope: Scope, values: &mut [T], op: Text) -> Result<()> {
    let (op, operand) = operation(op)?;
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

/// `root` is a rank of `world`.
pub fn broadcast(
    world: &Team,
    group: &Group,
    scope: Scope,
    data: &mut [u8],
    root: c_int,
) -> Result<()> {
    let world_rank = argument::rank(root, world.size())?;
    let Some(team) = group.team_in(scope)? else {
        return Ok(());
    };
    let member = match scope {
        Scope::All => group.member(world_rank),
        _ => world.translate(world_rank, team)?,
    };
    let member = member.ok_or_else(|| invalid!("rank {root} is not in the scope"))?;
    team.broadcast(member, data)
}

/// From `first` to the rest of the `count` members of `group` that start with it.
pub fn broadcast_in_run(
    groups: &Groups,
    group: &Group,
    data: &mut [u8],
    first: c_int,
    count: c_int,
) -> Result<()> {
    argument::size("count", count)?;
    let members = first..first.saturating_add(count);
    let ranks: Vec<c_int> = members
        .clone()
        .map(|member| group.world_rank(member))
        .collect::<Result<_>>()?;
    if members.contains(&(group.team()?.rank() as c_int)) {
        let comm = groups.factory.include(&ranks)?;
        comm.broadcast(data)?;
        // SAFETY: this is the only copy of a handle that was made above.
        unsafe { comm.free() }?;
    }
    Ok(())
}

/// Gives all the record that starts with the best value; among equals, that of the lowest rank.
pub fn select<T: Number>(
    team: Option<&Team>,
    record: &mut [u8],
    op: Text,
    contributes: bool,
) -> Result<()> {
    const NOBODY: u64 = u64::MAX;
    let (op @ (Op::Max | Op::Min), Operand::Itself) = operation(op)? else {
        return Err(invalid!("a selection is by \"max\" or \"min\""));
    };
    let too_short = || invalid!("a record starts with a value of {} bytes", size_of::<T>());
    let own = T::leading(record).ok_or_else(too_short)?;
    let Some(team) = team else {
        return Ok(());
    };
    let (value, location) = match op {
        _ if contributes => (own, team.rank() as u64),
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

pub fn exchange_addresses(team: &Team, addresses: &mut [usize]) -> Result<()> {
    let members = team.size();
    if addresses.len() != members {
        return Err(invalid!(
            "there must be an address for each of the {members} ranks"
        ));
    }
    team.fcollect(&[addresses[team.rank()]], addresses)
}
