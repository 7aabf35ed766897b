//! Collectives, and two-sided messages.

use std::ffi::{c_int, c_long, c_longlong};
use std::sync::Arc;

use farspan::Result;

use crate::argument::{self, Address, Pointer, Text};
use crate::collective::{self, exchange_addresses, reduce};
use crate::domain::Scope;
use crate::group::{Group, GroupHandle};
use crate::library::Library;
use crate::message;

/// Evaluates `$body` with `$T` as the type that `$code`, an `enum armci_type_e`, names.
macro_rules! with_number {
    ($code:expr, $T:ident => $body:expr) => {
        with_number!($code, $T => $body, 0 c_int, 1 c_long, 2 c_longlong, 3 f32, 4 f64)
    };
    ($code:expr, $T:ident => $body:expr, $($known:literal $type:ty),*) => {
        match $code {
            $($known => {
                type $T = $type;
                $body
            })*
            code => Err(invalid!("there is no type {code}")),
        }
    };
}

/// The caller's array of `$count` elements, of type `$T` or else bytes.
macro_rules! array {
    ($pointer:ident, $count:ident $(, $T:ty)?) => {{
        let count = argument::size(stringify!($count), $count)?;
        argument::check_on_host(stringify!($pointer), $pointer)?;
        argument::array_mut(stringify!($pointer), $pointer$(.cast::<$T>())?, count)?
    }};
}

fn world() -> Result<&'static Group> {
    Ok(&Library::get()?.groups.world)
}

fn find(group: GroupHandle) -> Result<Arc<Group>> {
    Library::get()?.groups.find(group)
}

fn broadcast(group: &Group, scope: Scope, data: &mut [u8], root: c_int) -> Result<()> {
    collective::broadcast(Library::get()?.team(), group, scope, data, root)
}

fn select(scope: Scope, record: &mut [u8], op: Text, datatype: c_int, joins: c_int) -> Result<()> {
    let team = world()?.team_in(scope)?;
    with_number!(datatype, T => collective::select::<T>(team, record, op, joins != 0))
}

exports! { "p":
    fn armci_msg_group_barrier(group: GroupHandle) = find(group)?.team()?.barrier();
}

exports! { unsafe "p":
    fn armci_msg_bcast(buffer: Address, bytes: c_int, root: c_int)
        = broadcast(world()?, Scope::All, array!(buffer, bytes), root);
    fn armci_msg_brdcst(buffer: Address, bytes: c_int, root: c_int)
        = broadcast(world()?, Scope::All, array!(buffer, bytes), root);
    fn armci_msg_bcast_scope(scope: c_int, buffer: Address, bytes: c_int, root: c_int)
        = broadcast(world()?, Scope::new(scope)?, array!(buffer, bytes), root);
    fn armci_msg_group_bcast_scope(
        scope: c_int, buffer: Address, bytes: c_int, root: c_int, group: GroupHandle,
    ) = broadcast(&*find(group)?, Scope::new(scope)?, array!(buffer, bytes), root);
    fn armci_msg_clus_brdcst(buffer: Address, bytes: c_int) = {
        let master = Library::get()?.groups.domains.master();
        broadcast(world()?, Scope::Node, array!(buffer, bytes), master)
    };
    fn armci_grp_clus_brdcst(
        buffer: Address, bytes: c_int, first: c_int, count: c_int, group: GroupHandle,
    ) = {
        let groups = &Library::get()?.groups;
        collective::broadcast_in_run(groups, &*find(group)?, array!(buffer, bytes), first, count)
    };

    fn armci_msg_gop_scope(scope: c_int, values: Address, count: c_int, op: Text, datatype: c_int)
        = with_number!(datatype, T => reduce(world()?, Scope::new(scope)?, array!(values, count, T), op));
    fn armci_msg_group_gop_scope(
        scope: c_int, values: Address, count: c_int, op: Text, datatype: c_int, group: GroupHandle,
    ) = with_number!(datatype, T => reduce(&*find(group)?, Scope::new(scope)?, array!(values, count, T), op));
    // ARMCI promises the result to the first rank only, and leaves the others' values open.
    fn armci_msg_reduce(values: Address, count: c_int, op: Text, datatype: c_int)
        = with_number!(datatype, T => reduce(world()?, Scope::All, array!(values, count, T), op));
    fn armci_msg_reduce_scope(scope: c_int, values: Address, count: c_int, op: Text, datatype: c_int)
        = with_number!(datatype, T => reduce(world()?, Scope::new(scope)?, array!(values, count, T), op));

    fn armci_msg_sel(record: Address, bytes: c_int, op: Text, datatype: c_int, contributes: c_int)
        = select(Scope::All, array!(record, bytes), op, datatype, contributes);
    fn armci_msg_sel_scope(
        scope: c_int, record: Address, bytes: c_int, op: Text, datatype: c_int, contributes: c_int,
    ) = select(Scope::new(scope)?, array!(record, bytes), op, datatype, contributes);

    fn armci_exchange_address(addresses: *mut usize, count: c_int)
        = exchange_addresses(world()?.team()?, array!(addresses, count));
    fn armci_exchange_address_grp(addresses: *mut usize, count: c_int, group: GroupHandle)
        = exchange_addresses(find(group)?.team()?, array!(addresses, count));

    fn armci_msg_snd(tag: c_int, buffer: Address, bytes: c_int, target: c_int) = {
        argument::check_on_host("buffer", buffer)?;
        let data = argument::array("buffer", buffer, argument::size("bytes", bytes)?)?;
        message::send(tag, data, target)
    };
    fn armci_msg_rcv(tag: c_int, buffer: Address, room: c_int, bytes: Pointer<c_int>, source: c_int)
        = message::receive(tag, array!(buffer, room), bytes, Some(source)).map(drop);
    fn armci_msg_rcvany(tag: c_int, buffer: Address, room: c_int, bytes: Pointer<c_int>) -> c_int
        = message::receive(tag, array!(buffer, room), bytes, None);
}

macro_rules! typed_reductions {
    ($($type:ty: $all:ident $node:ident $group:ident;)*) => {$(
        exports! { unsafe "p":
            fn $all(values: *mut $type, count: c_int, op: Text)
                = reduce(world()?, Scope::All, array!(values, count), op);
            fn $node(values: *mut $type, count: c_int, op: Text)
                = reduce(world()?, Scope::Node, array!(values, count), op);
            fn $group(values: *mut $type, count: c_int, op: Text, group: GroupHandle)
                = reduce(&*find(group)?, Scope::All, array!(values, count), op);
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
