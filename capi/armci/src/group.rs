//! Groups: a team for the library's own collectives, and a communicator for the program's.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use farspan::{Result, Team, raw};

use crate::argument;
use crate::comm::{self, Comm};
use crate::domain::{Nodes, Scope};
use crate::library::{Library, lock};

/// `ARMCI_Group`. Programs copy it freely, so it only names its group.
#[repr(C)]
pub struct Description {
    comm: Comm,
    unused_comm: Comm,
    /// 0 once freed.
    serial: usize,
    unused_table: usize,
    rank: c_int,
    size: c_int,
}

impl Description {
    fn none() -> Self {
        Self {
            comm: Comm::null(),
            unused_comm: Comm::null(),
            serial: 0,
            unused_table: 0,
            rank: -1,
            size: 0,
        }
    }
}

/// What only members have.
struct Membership {
    comm: Comm,
    all: Team,
    /// The members on this node, unless the caller is the only one.
    node: Option<Team>,
    /// The first member on each node, if this is one of them and not the only one.
    masters: Option<Team>,
    is_master: bool,
}

pub struct Group {
    /// Never the same for two groups of a process.
    pub serial: usize,
    world_ranks: Box<[c_int]>,
    /// The members in the order of their world ranks.
    by_world_rank: Box<[u32]>,
    membership: Option<Membership>,
    allocations: AtomicU64,
}

impl Group {
    fn new(world_ranks: Box<[c_int]>, membership: Option<Membership>) -> Self {
        static SERIALS: AtomicUsize = AtomicUsize::new(1);
        let mut by_world_rank: Box<[u32]> = (0..world_ranks.len() as u32).collect();
        by_world_rank.sort_unstable_by_key(|&member| world_ranks[member as usize]);
        Self {
            serial: SERIALS.fetch_add(1, Relaxed),
            world_ranks,
            by_world_rank,
            membership,
            allocations: AtomicU64::new(0),
        }
    }

    /// Collective over `all`, whose ranks are those of `comm`.
    pub fn joined(all: Team, comm: Comm) -> Result<Self> {
        // A call on a scope involves only that scope, so it is too late to split then.
        let nodes = Nodes::of(&all)?;
        let is_master = nodes.neighbours()[0] as usize == all.rank();
        let (node, masters) = if nodes.count() == 1 {
            (Some(all.clone()), None)
        } else if nodes.count() == all.size() {
            (None, Some(all.clone()))
        } else {
            (
                Some(all.node_team()?),
                all.split(is_master.then_some(0), 0)?,
            )
        };
        let world_ranks = world_ranks(&all)?.into();
        Ok(Self::new(
            world_ranks,
            Some(Membership {
                comm,
                all,
                node,
                masters,
                is_master,
            }),
        ))
    }

    fn membership(&self) -> Result<&Membership> {
        let outside = || invalid!("this rank is not a member of the group");
        self.membership.as_ref().ok_or_else(outside)
    }

    pub fn team(&self) -> Result<&Team> {
        Ok(&self.membership()?.all)
    }

    pub fn comm(&self) -> Result<Comm> {
        Ok(self.membership()?.comm)
    }

    pub fn is_in(&self, scope: Scope) -> Result<bool> {
        Ok(self.membership()?.is_master || !matches!(scope, Scope::Masters))
    }

    /// The caller's team in `scope`, or none if it has nobody to meet there.
    pub fn team_in(&self, scope: Scope) -> Result<Option<&Team>> {
        let membership = self.membership()?;
        Ok(match scope {
            Scope::All => Some(&membership.all),
            Scope::Node => membership.node.as_ref(),
            Scope::Masters => membership.masters.as_ref(),
        })
    }

    pub fn world_rank(&self, member: c_int) -> Result<c_int> {
        Ok(self.world_ranks[argument::rank(member, self.world_ranks.len())?])
    }

    /// What the world rank `rank` is called here.
    pub fn member(&self, rank: usize) -> Option<usize> {
        let world_rank = |&member: &u32| self.world_ranks[member as usize] as usize;
        let found = self.by_world_rank.binary_search_by_key(&rank, world_rank);
        Some(self.by_world_rank[found.ok()?] as usize)
    }

    /// How many allocations there have been, with a new one.
    pub fn count_allocation(&self) -> u64 {
        self.allocations.fetch_add(1, Relaxed) + 1
    }

    fn describe(&self) -> Description {
        let mut description = Description::none();
        description.serial = self.serial;
        if let Some(Membership { comm, all, .. }) = &self.membership {
            description.comm = *comm;
            (description.rank, description.size) = (all.rank() as c_int, all.size() as c_int);
        }
        description
    }

    fn free_comm(&self) {
        if let Some(membership) = &self.membership {
            membership.comm.free();
        }
    }
}

fn world_ranks(team: &Team) -> Result<Vec<c_int>> {
    (0..team.size())
        .map(|rank| Ok(team.world_rank(rank)? as c_int))
        .collect()
}

pub struct Groups {
    /// By serial number.
    live: BTreeMap<usize, Arc<Group>>,
    default: Arc<Group>,
}

impl Groups {
    pub fn new(world: &Arc<Group>) -> Self {
        Self {
            live: [(world.serial, world.clone())].into(),
            default: world.clone(),
        }
    }

    pub fn free_all(&mut self) {
        std::mem::take(&mut self.live)
            .values()
            .for_each(|group| group.free_comm());
    }
}

/// A pointer to an `ARMCI_Group`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct GroupHandle(*mut Description);

impl std::fmt::Debug for GroupHandle {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}

impl GroupHandle {
    unsafe fn read<'a>(self) -> Result<&'a Description> {
        // SAFETY: the caller's promise.
        Ok(&unsafe { argument::array("the group", self.0, 1)? }[0])
    }

    pub unsafe fn find(self) -> Result<Arc<Group>> {
        // SAFETY: the caller's promise.
        let serial = unsafe { self.read()? }.serial;
        let group = lock(&Library::get()?.groups).live.get(&serial).cloned();
        group.ok_or_else(|| invalid!("the group was freed, or never created"))
    }

    unsafe fn write(self, description: Description) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { *argument::output("the group", self.0)? = description };
        Ok(())
    }

    unsafe fn adopt(self, group: Group) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.write(group.describe())? };
        lock(&Library::get()?.groups)
            .live
            .insert(group.serial, Arc::new(group));
        Ok(())
    }
}

/// Collective over the listed members of `parent`. The others may call it too, as they must with
/// ARMCI-MPI, or not, as ComEx allows.
unsafe fn create(size: c_int, members: *mut c_int, parent: &Group) -> Result<Group> {
    let library = Library::get()?;
    // SAFETY: the caller's promise.
    let members = unsafe { argument::array("members", members, argument::size("size", size)?)? };
    let world_ranks = members.iter().map(|&member| parent.world_rank(member));
    let listed = Group::new(world_ranks.collect::<Result<_>>()?, None);
    let member = |place: u32| members[place as usize];
    let mut pairs = listed
        .by_world_rank
        .windows(2)
        .map(|pair| (member(pair[0]), member(pair[1])));
    if let Some((twice, _)) = pairs.find(|(first, second)| first == second) {
        return Err(invalid!("rank {twice} is listed twice"));
    }
    if listed.member(library.team().rank()).is_none() {
        return Ok(listed);
    }
    let comm = library.factory.include(&listed.world_ranks);
    let ranks: Vec<usize> = listed
        .world_ranks
        .iter()
        .map(|&rank| rank as usize)
        .collect();
    let team = raw::assemble(library.team(), &ranks, |mine, all| {
        comm.all_gather(mine, all);
        Ok(())
    })?;
    Group::joined(team, comm)
}

/// Collective over `parent`.
fn split(parent: &Group, colour: c_int, key: c_int) -> Result<Group> {
    let joins = !comm::is_undefined(colour);
    let colour = joins.then(|| argument::size("color", colour)).transpose()?;
    let Some(team) = parent.team()?.split(colour, key.into())? else {
        return Ok(Group::new(Box::default(), None));
    };
    let comm = Library::get()?.factory.include(&world_ranks(&team)?);
    Group::joined(team, comm)
}

unsafe fn free(handle: GroupHandle) -> Result<()> {
    // SAFETY: the caller's promise.
    if unsafe { handle.read()? }.serial == 0 {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    let (library, group) = (Library::get()?, unsafe { handle.find()? });
    if group.serial == library.world.serial {
        return Err(invalid!("the world group cannot be freed"));
    }
    let mut groups = lock(&library.groups);
    groups.live.remove(&group.serial);
    if groups.default.serial == group.serial {
        groups.default = library.world.clone();
    }
    drop(groups);
    group.free_comm();
    // SAFETY: the caller's promise.
    unsafe { handle.write(Description::none()) }
}

fn default_group() -> Result<Arc<Group>> {
    Ok(lock(&Library::get()?.groups).default.clone())
}

exports! { "P":
    fn ARMCI_Group_create(size: c_int, members: *mut c_int, group: GroupHandle)
        = group.adopt(create(size, members, &*default_group()?)?);
    fn ARMCI_Group_create_child(
        size: c_int, members: *mut c_int, group: GroupHandle, parent: GroupHandle,
    ) = group.adopt(create(size, members, &*parent.find()?)?);
    fn ARMCIX_Group_split(parent: GroupHandle, color: c_int, key: c_int, group: GroupHandle) -> c_int
        = group.adopt(split(&*parent.find()?, color, key)?);
    fn ARMCIX_Group_dup(parent: GroupHandle, group: GroupHandle) -> c_int
        = group.adopt(split(&*parent.find()?, 0, 0)?);
    fn ARMCI_Group_free(group: GroupHandle) = free(group);

    fn ARMCI_Group_rank(group: GroupHandle, rank: *mut c_int) -> c_int = {
        let own = group.read()?.rank;
        *argument::output("rank", rank)? = own;
        Ok(c_int::from(own < 0))
    };
    fn ARMCI_Group_size(group: GroupHandle, size: *mut c_int) = {
        *argument::output("size", size)? = group.read()?.size;
        Ok(())
    };
    fn ARMCI_Absolute_id(group: GroupHandle, rank: c_int) -> c_int = group.find()?.world_rank(rank);

    fn ARMCI_Group_set_default(group: GroupHandle) = {
        lock(&Library::get()?.groups).default = group.find()?;
        Ok(())
    };
    fn ARMCI_Group_get_default(group: GroupHandle) = group.write(default_group()?.describe());
    fn ARMCI_Group_get_world(group: GroupHandle) = group.write(Library::get()?.world.describe());
}
