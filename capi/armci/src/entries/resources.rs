//! Memory, groups and mutexes.

use std::ffi::{c_int, c_long, c_ulong};
use std::sync::Arc;

use farspan::Result;
use farspan::raw::lock;

use crate::argument::{self, Address, Pointer, Text};
use crate::group::{Group, GroupHandle, Groups};
use crate::library::Library;
use crate::local;
use crate::mutex::{CLASSIC, Locks, SetNumber};

fn groups() -> Result<&'static Groups> {
    Ok(&Library::get()?.groups)
}

fn locks() -> Result<&'static Locks> {
    Ok(&Library::get()?.locks)
}

/// # Safety
/// `addresses` is null, or has room for every member of `group`.
unsafe fn allocate(addresses: *mut usize, bytes: c_long, group: Arc<Group>) -> Result<()> {
    // SAFETY: the array has an element for each member.
    let addresses = unsafe { argument::array_mut("addresses", addresses, group.team()?.size())? };
    let bytes = argument::size("bytes", bytes)?;
    Library::get()?.memory.allocate(group, bytes, addresses)
}

fn free(address: Address, group: &Group) -> Result<()> {
    Library::get()?.memory.free(group, address)
}

exports! { unsafe "P":
    fn ARMCI_Malloc(addresses: *mut usize, bytes: c_long) -> c_int
        = allocate(addresses, bytes, groups()?.world.clone());
    fn ARMCI_Malloc_memdev(addresses: *mut usize, bytes: c_long, _device: Text) -> c_int
        = allocate(addresses, bytes, groups()?.world.clone());
    fn ARMCI_Malloc_group(addresses: *mut usize, bytes: c_long, group: GroupHandle) -> c_int
        = allocate(addresses, bytes, groups()?.find(group)?);
    fn ARMCI_Malloc_group_memdev(
        addresses: *mut usize, bytes: c_long, group: GroupHandle, _device: Text,
    ) -> c_int = allocate(addresses, bytes, groups()?.find(group)?);

    fn ARMCI_Malloc_local(bytes: c_long) -> Address = {
        let (bytes, mut address) = (argument::size("bytes", bytes)?, std::ptr::null_mut());
        if let Some(library) = Library::current()
            && let Some(block) = local::allocate(library.team(), bytes)?
        {
            return Ok(block);
        }
        match libc::posix_memalign(&mut address, local::ALIGNMENT, bytes) {
            0 => Ok(address.cast::<u8>()),
            code => Err(std::io::Error::from_raw_os_error(code).into()),
        }
    };
    fn ARMCI_Free_local(address: Address) -> c_int = {
        if !local::free(address.addr())? {
            libc::free(address.cast());
        }
        Ok(())
    };

    fn ARMCI_Group_create(size: c_int, members: *mut c_int, group: GroupHandle) = {
        let members = argument::array("members", members, argument::size("size", size)?)?;
        let parent = lock(&groups()?.default).clone();
        groups()?.create(&parent, members, group)
    };
    fn ARMCI_Group_create_child(
        size: c_int, members: *mut c_int, group: GroupHandle, parent: GroupHandle,
    ) = {
        let members = argument::array("members", members, argument::size("size", size)?)?;
        groups()?.create(&*groups()?.find(parent)?, members, group)
    };
}

exports! { "P":
    fn ARMCI_Free(address: Address) -> c_int = free(address, &groups()?.world);
    fn ARMCI_Free_memdev(address: Address) -> c_int = free(address, &groups()?.world);
    fn ARMCI_Free_group(address: Address, group: GroupHandle) -> c_int
        = free(address, &*groups()?.find(group)?);

    // Told otherwise, Global Arrays would ask for access to memory from its own allocator.
    fn ARMCI_Uses_shm() -> c_int = Ok(1);
    fn ARMCI_Uses_shm_grp(_group: GroupHandle) -> c_int = Ok(1);
    // The figure sizes a heap in advance, and ours grows as it is used.
    fn ARMCI_Set_shm_limit(_bytes: c_ulong) = Ok(());

    fn ARMCIX_Group_split(parent: GroupHandle, color: c_int, key: c_int, group: GroupHandle) -> c_int
        = groups()?.split(parent, color, key, group);
    fn ARMCIX_Group_dup(parent: GroupHandle, group: GroupHandle) -> c_int
        = groups()?.split(parent, 0, 0, group);
    fn ARMCI_Group_free(group: GroupHandle)
        = if group.read("the group")?.is_freed() { Ok(()) } else { groups()?.free(group) };

    fn ARMCI_Group_rank(group: GroupHandle, rank: Pointer<c_int>) -> c_int = {
        let own = group.read("the group")?.rank;
        rank.write("rank", own).map(|()| c_int::from(own < 0))
    };
    fn ARMCI_Group_size(group: GroupHandle, size: Pointer<c_int>)
        = size.write("size", group.read("the group")?.size);
    fn ARMCI_Absolute_id(group: GroupHandle, rank: c_int) -> c_int
        = groups()?.find(group)?.world_rank(rank);

    fn ARMCI_Group_set_default(group: GroupHandle) = {
        *lock(&groups()?.default) = groups()?.find(group)?;
        Ok(())
    };
    fn ARMCI_Group_get_default(group: GroupHandle)
        = group.write("the group", lock(&groups()?.default).describe());
    fn ARMCI_Group_get_world(group: GroupHandle)
        = group.write("the group", groups()?.world.describe());

    fn ARMCI_Create_mutexes(count: c_int) -> c_int
        = locks()?.create(CLASSIC, count, groups()?.world.clone());
    fn ARMCI_Destroy_mutexes() -> c_int = locks()?.destroy(CLASSIC);
    fn ARMCI_Lock(mutex: c_int, target: c_int)
        = locks()?.acquire((CLASSIC, target, mutex), true).map(drop);
    fn ARMCI_Unlock(mutex: c_int, target: c_int) = locks()?.release((CLASSIC, target, mutex));

    fn ARMCIX_Create_mutexes_hdl(count: c_int, group: GroupHandle) -> SetNumber
        = locks()?.create_another(count, groups()?.find(group)?);
    fn ARMCIX_Destroy_mutexes_hdl(set: SetNumber) -> c_int = locks()?.destroy(set);
    fn ARMCIX_Lock_hdl(set: SetNumber, mutex: c_int, target: c_int)
        = locks()?.acquire((set, target, mutex), true).map(drop);
    fn ARMCIX_Trylock_hdl(set: SetNumber, mutex: c_int, target: c_int) -> c_int
        = Ok(c_int::from(!locks()?.acquire((set, target, mutex), false)?));
    fn ARMCIX_Unlock_hdl(set: SetNumber, mutex: c_int, target: c_int)
        = locks()?.release((set, target, mutex));
}
