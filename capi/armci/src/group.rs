//! Groups: a team for the library's own collectives, and a communicator for the program's.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use farspan::raw::mpi::{self, Comm};
use farspan::raw::{self, lock};
use farspan::{Result, Team};

use crate::argument::{self, Pointer};
use crate::domain::{Domains, Scope};

/// A pointer to an `ARMCI_Group`.
pub type GroupHandle = Pointer<Description>;

/// `ARMCI_Group`. Programs copy it freely, so it only names its group.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Description {
    comm: Comm,
    unused_comm: Comm,
    /// 0 once freed.
    serial: usize,
    unused_table: usize,
    pub rank: c_int,
    pub size: c_int,
}

impl Description {
    pub fn is_freed(&self) -> bool {
        self.serial == 0
    }

    fn none() -> Self {
        Self {
            comm: mpi_null(),
            unused_comm: mpi_null(),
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
    /// The members in this domain, unless the caller is the only one.
    node: Option<Team>,
    /// The first member in each domain, if this is one of them and not the only one.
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
    fn joined(all: Team, comm: Comm, domains: Domains) -> Result<Self> {
        let world_ranks: Box<[c_int]> = world_ranks(&all)?.into();
        let homes = world_ranks.iter().map(|&rank| domains.holding(rank));
        let homes: Vec<usize> = homes.collect::<Result<_>>()?;
        let is_master = !homes[..all.rank()].contains(&domains.own());
        let count = BTreeSet::from_iter(homes).len();
        // A call on a scope involves only that scope, so it is too late to split then.
        let (node, masters) = if count == 1 {
            (Some(all.clone()), None)
        } else if count == all.size() {
            (None, Some(all.clone()))
        } else {
            (
                all.split(Some(domains.own()), 0)?,
                all.split(is_master.then_some(0), 0)?,
            )
        };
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
        if self.world_ranks.get(rank) == Some(&(rank as c_int)) {
            return Some(rank);
        }
        let world_rank = |&member: &u32| self.world_ranks[member as usize] as usize;
        let found = self.by_world_rank.binary_search_by_key(&rank, world_rank);
        Some(self.by_world_rank[found.ok()?] as usize)
    }

    /// How many allocations there have been, with a new one.
    pub fn count_allocation(&self) -> u64 {
        self.allocations.fetch_add(1, Relaxed) + 1
    }

    pub fn describe(&self) -> Description {
        let mut description = Description::none();
        description.serial = self.serial;
        if let Some(Membership { comm, all, .. }) = &self.membership {
            description.comm = *comm;
            (description.rank, description.size) = (all.rank() as c_int, all.size() as c_int);
        }
        description
    }

    fn free_comm(&self) -> Result<()> {
        // SAFETY: the group has left the table, so no later call finds its communicator.
        (self.membership.as_ref()).map_or(Ok(()), |membership| unsafe { membership.comm.free() })
    }
}

fn world_ranks(team: &Team) -> Result<Vec<c_int>> {
    (0..team.size())
        .map(|rank| Ok(team.world_rank(rank)? as c_int))
        .collect()
}

pub struct Groups {
    pub world: Arc<Group>,
    pub domains: Domains,
    /// Makes communicators. Programs never see it, so their messages cannot get in the way.
    pub factory: Comm,
    /// By serial number.
    live: Mutex<BTreeMap<usize, Arc<Group>>>,
    pub default: Mutex<Arc<Group>>,
}

impl Groups {
    /// Collective over `world`, whose ranks are those of `parent`.
    pub fn new(world: &Team, parent: Comm) -> Result<Self> {
        let domains = Domains::of(world)?;
        let world = Arc::new(Group::joined(world.clone(), parent.duplicate()?, domains)?);
        Ok(Self {
            domains,
            factory: parent.duplicate()?,
            live: Mutex::new([(world.serial, world.clone())].into()),
            default: Mutex::new(world.clone()),
            world,
        })
    }

    pub fn find(&self, handle: GroupHandle) -> Result<Arc<Group>> {
        let serial = handle.read("the group")?.serial;
        let group = lock(&self.live).get(&serial).cloned();
        group.ok_or_else(|| invalid!("the group was freed, or never created"))
    }

    fn register(&self, group: Group, handle: GroupHandle) -> Result<()> {
        handle.write("the group", group.describe())?;
        lock(&self.live).insert(group.serial, Arc::new(group));
        Ok(())
    }

    /// Collective over the listed members of `parent`. The others may call it too, as they must
    /// with ARMCI-MPI, or not, as ComEx allows.
    pub fn create(&self, parent: &Group, members: &[c_int], handle: GroupHandle) -> Result<()> {
        let world = self.world.team()?;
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
        if listed.member(world.rank()).is_none() {
            return self.register(listed, handle);
        }
        let comm = self.factory.include(&listed.world_ranks)?;
        let ranks: Vec<usize> = listed
            .world_ranks
            .iter()
            .map(|&rank| rank as usize)
            .collect();
        // SAFETY: MPI delivers the bytes unchanged, and `comm` has these ranks in this order.
        let team = unsafe { raw::assemble(world, &ranks, |mine, all| comm.all_gather(mine, all)) }?;
        self.register(Group::joined(team, comm, self.domains)?, handle)
    }

    /// Collective over `parent`.
    pub fn split(
        &self,
        parent: GroupHandle,
        colour: c_int,
        key: c_int,
        handle: GroupHandle,
    ) -> Result<()> {
        let joins = !mpi::is_undefined(colour);
        let colour = joins.then(|| argument::size("color", colour)).transpose()?;
        let Some(team) = self.find(parent)?.team()?.split(colour, key.into())? else {
            return self.register(Group::new(Box::default(), None), handle);
        };
        let comm = self.factory.include(&world_ranks(&team)?)?;
        self.register(Group::joined(team, comm, self.domains)?, handle)
    }

    /// Collective over the members.
    pub fn free(&self, handle: GroupHandle) -> Result<()> {
        let group = self.find(handle)?;
        if group.serial == self.world.serial {
            return Err(invalid!("the world group cannot be freed"));
        }
        lock(&self.live).remove(&group.serial);
        let mut default = lock(&self.default);
        if default.serial == group.serial {
            *default = self.world.clone();
        }
        drop(default);
        group.free_comm()?;
        handle.write("the group", Description::none())
    }

    /// Collective. Frees every communicator.
    pub fn free_all(&self) -> Result<()> {
        let live = std::mem::take(&mut *lock(&self.live));
        live.values().try_for_each(|group| group.free_comm())?;
        // SAFETY: this is the last step of `ARMCI_Finalize`, which then drops the handle.
        unsafe { self.factory.free() }
    }
}

pub fn mpi_world() -> Result<Comm> {
    // SAFETY: each ARMCI call that uses MPI counts as an MPI call of the program's.
    unsafe { mpi::world() }
}

pub fn mpi_null() -> Comm {
    // SAFETY: it is only stored and compared.
    unsafe { mpi::null() }
}
