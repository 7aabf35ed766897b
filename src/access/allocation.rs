//! Untyped memory that a team allocated together. What a rank holds of it has a constant size.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{BytesMut, Context};
use crate::memory::{Segment, Slot};
use crate::route::{Group, Member, Target, WindowInfo};
use crate::{Result, Route};

/// A slice that an allocation keeps alive: atomics in the arena, or members of its group.
struct Shared<T>(NonNull<[T]>);

// SAFETY: it is a shared reference in all but its lifetime.
unsafe impl<T: Sync> Send for Shared<T> {}
// SAFETY: it only hands out that shared reference.
unsafe impl<T: Sync> Sync for Shared<T> {}

impl<T> std::ops::Deref for Shared<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: it is a field of an allocation, which holds the arena and the group, and does not
        // read it after letting go of the parts.
        unsafe { self.0.as_ref() }
    }
}

/// Marks the length of a part that the direct route can reach. No length has this bit.
const EXPOSED: usize = 1 << 63;

/// Which lists of a word for each member a window has. Every node has them once, in the trailer of
/// its leader's part.
#[derive(Clone, Copy, Default)]
pub(crate) struct Lists {
    /// The parts' lengths, with `EXPOSED`. Only other nodes need them, and only if they differ.
    pub(crate) lengths: bool,
    /// Where each member has its own part, by which C programs name it.
    pub(crate) addresses: bool,
}

impl Lists {
    pub(crate) fn words(self, group: &Group) -> usize {
        (usize::from(self.lengths) + usize::from(self.addresses)) * group.members.len()
    }
}

/// Bytes on every member of a team. A [`Window`](crate::Window) is its typed form.
pub struct Allocation {
    window: WindowInfo,
    /// The window's row in this node's table.
    row: Shared<Slot>,
    /// The slots and members of the group's `run`, which need no load of a column or of the group.
    run_slots: Shared<Slot>,
    run_members: Shared<Member>,
    run_start: usize,
    /// What `lengths` would have for the caller. It holds for all members if that list is empty.
    length: usize,
    lengths: Shared<AtomicU64>,
    addresses: Shared<AtomicU64>,
    is_freed: bool,
    /// The default context of the team.
    pub(crate) context: Context,
}

impl Allocation {
    /// The window in which this rank has the part `own`. It enters that in this node's `lists`.
    ///
    /// # Safety
    /// Every member of the team has its part in the same row, and each leader's has a trailer for `lists`.
    pub(crate) unsafe fn new(context: &Context, own: Segment, lists: Lists) -> Self {
        let (arena, group) = (&context.runtime().arena, &context.group);
        let table = arena.table();
        let (id, is_exposed) = (table.split(own.key).0, own.is_exposed());
        let map = |column| table.find(id.in_column(column)).expect("it is live").0;
        group.columns.iter().for_each(|&column| _ = map(column));
        let own = map(group.members[group.rank].column());
        // SAFETY: the leader's part has this trailer, and is freed only once this rank has let go.
        let trailer = unsafe { arena.trailer(&map(group.columns[0]), lists.words(group)) };
        let (lengths, addresses) = trailer.split_at(usize::from(lists.lengths) * context.size());
        let address = arena.base().expose_provenance() + own.offset;
        let length = own.bytes + usize::from(is_exposed) * EXPOSED;
        for (list, value) in [(lengths, length), (addresses, address)] {
            (list.get(group.rank)).inspect(|word| word.store(value as u64, Relaxed));
        }
        let (row, first) = (table.row(id), group.members[group.run.start].column());
        Self {
            window: WindowInfo {
                arena: arena.base().expose_provenance(),
                id,
                is_on_device: own.is_on_device(),
            },
            row: Shared(row.into()),
            run_slots: Shared(row[first.into()..][..group.run.len()].into()),
            run_members: Shared(group.members[group.run.clone()].into()),
            run_start: group.run.start,
            length,
            lengths: Shared(lengths.into()),
            addresses: Shared(addresses.into()),
            is_freed: false,
            context: context.clone(),
        }
    }

    /// This node's copies of the lists, which at first have only its own members' words.
    pub(crate) fn lists(&self) -> [BytesMut<'_>; 2] {
        [&self.lengths, &self.addresses].map(|list| BytesMut::from(&list[..]))
    }

    /// The part of the member `rank`.
    #[inline(always)]
    pub fn target(&self, rank: usize) -> Result<Target<'_>> {
        if let Some(target) = self.in_run(rank) {
            return Ok(target);
        }
        let member = self.context.group.member(rank)?;
        let ((offset, bytes), best_route) = if member.is_local() {
            (self.row[usize::from(member.column())].extent(), Route::Shm)
        } else {
            let listed = self.lengths.get(rank);
            match listed.map_or(self.length, |it| it.load(Relaxed) as usize) {
                length @ ..EXPOSED => ((0, length), Route::Server),
                length => ((0, length - EXPOSED), Route::Rdma),
            }
        };
        Ok(Target {
            window: &self.window,
            member,
            offset,
            bytes,
            best_route,
        })
    }

    #[inline(always)]
    fn in_run(&self, rank: usize) -> Option<Target<'_>> {
        let index = rank.wrapping_sub(self.run_start);
        let (offset, bytes) = self.run_slots.get(index)?.extent();
        Some(Target {
            window: &self.window,
            // SAFETY: the run has as many members as slots.
            member: unsafe { self.run_members.get_unchecked(index) },
            offset,
            bytes,
            best_route: Route::Shm,
        })
    }

    /// The caller's own part.
    #[inline]
    pub fn own(&self) -> Target<'_> {
        (self.in_run(self.context.rank())).expect("the run is around this rank")
    }

    /// The address at which the member `rank` has its own part, if this came from
    /// [`allocate_with_addresses`](crate::raw::allocate_with_addresses).
    #[inline]
    pub fn address_at(&self, rank: usize) -> Option<usize> {
        Some(self.addresses.get(rank)?.load(Relaxed) as usize)
    }

    /// The first byte of the caller's own part. It is aligned to a page.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.own_bytes().as_ptr()
    }

    #[inline(always)]
    pub(crate) fn own_bytes(&self) -> BytesMut<'_> {
        BytesMut::of(self.own()).expect("a rank is on its own node")
    }

    /// The members of its team.
    #[inline]
    pub fn ranks(&self) -> usize {
        self.context.size()
    }

    /// The same on every member, and different for any two live allocations of a team.
    pub(crate) fn identity(&self) -> u64 {
        bytemuck::cast(self.window.id)
    }

    pub(crate) fn belongs_to(&self, context: &Context) -> bool {
        Arc::ptr_eq(&self.context.group, &context.group)
    }

    /// Frees the caller's part, which no rank will touch again.
    pub(crate) fn free_own(mut self) -> Result<()> {
        self.is_freed = true;
        self.context.runtime().free(self.own().key().slot)
    }

    fn release(&self) -> Result<()> {
        let runtime = self.context.runtime();
        runtime.check_running()?;
        // Nothing of this rank's may still be on its way when the memory is reused.
        runtime.quiesce()?;
        (self.context.router).drop_window(&self.context.group, self.window.id)?;
        runtime.reclaim()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if !self.is_freed && !std::thread::panicking() {
            // On an error the memory stays until the job ends, and the next fence reports it.
            let _ = self.release();
        }
    }
}
