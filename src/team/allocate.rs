//! Collective allocation.

use bytemuck::Pod;
use farspan_accumulate::{ElementType, Op};

use super::new_window::{Meeting, NewPart};
use super::{Call, Collective, Team};
use crate::access::{Allocation, Lists};
use crate::memory::{Contents, Key, RECORD_BYTES, lock};
use crate::{Error, Mutexes, Result, Window};

/// What a member asks of a collective allocation.
#[derive(Clone, Copy)]
pub(crate) struct Demand<'a> {
    pub(crate) len: usize,
    pub(crate) element_bytes: usize,
    pub(crate) contents: Contents,
    /// See [`Lists::addresses`].
    pub(crate) lists_addresses: bool,
    /// For device memory: makes this rank's part, which is only a record, stand for that memory.
    pub(crate) move_to_device: Option<&'a dyn Fn(Key)>,
}

impl Demand<'_> {
    pub(crate) fn new(len: usize, element_bytes: usize, contents: Contents) -> Self {
        Self {
            len,
            element_bytes,
            contents,
            lists_addresses: false,
            move_to_device: None,
        }
    }
}

impl Team {
    /// Collective. A window of `len` zeroed elements on this rank. Lengths may differ or be zero.
    ///
    /// If a node cannot hold its members' requests, every member gets [`Error::OutOfMemory`].
    pub fn allocate<T: Pod>(&self, len: usize) -> Result<Window<T>> {
        self.begin(Call::named("allocate").with_type::<T>())?
            .allocate(len)
    }

    /// Collective. Mutexes, of which this rank owns `count`. Counts may differ or be zero.
    pub fn mutexes(&self, count: usize) -> Result<Mutexes> {
        self.allocate_untyped(
            "mutexes",
            Mutexes::bytes(count),
            ElementType::U8,
            Contents::LazyZero,
        )
        .map(Mutexes::new)
    }

    pub(crate) fn allocate_untyped(
        &self,
        name: &'static str,
        len: usize,
        element: ElementType,
        contents: Contents,
    ) -> Result<Allocation> {
        self.begin(Call::named(name).with_element(element))?
            .allocate_untyped(Demand::new(len, element.bytes(), contents))
    }
}

impl Collective<'_> {
    /// [`Team::allocate`], as a part of this call.
    pub fn allocate<T: Pod>(&mut self, len: usize) -> Result<Window<T>> {
        self.allocate_untyped(Demand::new(len, size_of::<T>(), Contents::Zero))
            .map(Window::new)
    }

    /// Runs `steps` with the members as a meeting.
    pub(super) fn in_meeting<R>(&mut self, steps: impl FnOnce(&mut Meeting) -> R) -> R {
        steps(&mut Meeting {
            parent: self.team,
            maxima: &mut |mut words| {
                self.all_reduce_in_place(Op::Max, &mut words)
                    .map(|()| words)
            },
        })
    }

    pub fn allocate_untyped(&mut self, demand: Demand) -> Result<Allocation> {
        let (team, runtime) = (self.team, self.team.runtime());
        let bytes = demand.len.saturating_mul(demand.element_bytes);
        let is_on_host = demand.move_to_device.is_none();
        // Everyone measures before anyone commits.
        let available = is_on_host.then(|| lock(&runtime.heap).available(bytes));
        let mine = [
            bytes,
            !bytes,
            !available.unwrap_or(usize::MAX),
            demand.lists_addresses.into(),
        ];
        let mine = mine.map(|word| word as u64);
        let (mut row, [longest, shortest, available, addresses]) =
            self.in_meeting(|meeting| meeting.choose_row(0, mine))?;
        // All members are here, so all windows that they dropped before have been released.
        runtime.reclaim()?;
        if is_on_host && longest.saturating_mul(self.largest_node() as u64) > !available {
            self.check_room(demand)?;
        }
        let spans_nodes = !team.group.is_on_one_node();
        let mut part = NewPart {
            team,
            bytes: if is_on_host { bytes } else { RECORD_BYTES },
            contents: demand.contents,
            lists: Lists {
                lengths: longest != !shortest && spans_nodes,
                addresses: addresses != 0,
            },
            is_registered: is_on_host && demand.contents != Contents::LazyZero,
            is_checked: is_on_host,
        };
        let own = loop {
            let (own, lacks_rdma) = self.in_meeting(|it| it.allocate(row, Some(&part)))?;
            let own = own.expect("this rank is a member");
            if !lacks_rdma || !spans_nodes || part.lists.lengths {
                break own;
            }
            // The parts differ after all, and the leaders have left no room to list them.
            runtime.free(own.key.slot)?;
            part.lists.lengths = true;
            row = self.in_meeting(|meeting| meeting.choose_row(0, [0; 4]))?.0;
        };
        if let Some(move_to_device) = demand.move_to_device {
            move_to_device(own.key);
            self.sync()?;
        }
        // SAFETY: all members have said that they have their parts, which are for the same lists.
        self.complete_lists(unsafe { Allocation::new(team, own, part.lists) })
    }

    /// Gives every node the words of all members in the lists of `allocation`.
    pub(super) fn complete_lists(&mut self, allocation: Allocation) -> Result<Allocation> {
        let lists = allocation.lists();
        if lists.iter().any(|list| list.len() != 0) {
            self.merge_between_nodes(&lists)?;
        }
        Ok(allocation)
    }

    /// Fails if the members of a node ask for more than it has room for, once its caches are empty.
    #[cold]
    fn check_room(
        &mut self,
        Demand {
            len, element_bytes, ..
        }: Demand,
    ) -> Result<()> {
        let runtime = self.team.runtime();
        lock(&runtime.heap).trim_cache(0);
        self.sync()?;
        let available = lock(&runtime.heap).available(usize::MAX);
        let demands = self.gather_on_node([len, available, runtime.topology.rank])?;
        let bytes = |[len, ..]: [usize; 3]| len as u128 * element_bytes as u128;
        let wanted = demands
            .iter()
            .copied()
            .map(bytes)
            .fold(0, u128::saturating_add);
        let available = demands.iter().map(|it| it[1]).fold(available, usize::min);
        let largest = demands
            .into_iter()
            .max_by_key(|it| it[0])
            .expect("a node has members");
        let complaint = (wanted > available as u128).then(|| format!(
            "{} was asked for {wanted} bytes, {} of them by rank {}, but its free memory, cgroup limit and `ulimit -v` allow {available}",
            runtime.topology.name_node(runtime.topology.node()),
            bytes(largest),
            largest[2],
        ));
        let complaint = self.first_text(complaint.as_deref())?;
        complaint.map_or(Ok(()), |text| Err(Error::OutOfMemory(text)))
    }
}
