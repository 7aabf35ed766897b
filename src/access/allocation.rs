//! Untyped memory that a team allocated together, and releasing it without a collective.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use super::{BytesMut, Context};
use crate::Result;
use crate::memory::Segment;
use crate::route::Target;

/// Bytes on every member of a team. A [`Window`](crate::Window) is its typed form.
pub struct Allocation {
    /// The address at which this process has mapped the arena.
    arena: usize,
    /// By member; empty once freed.
    segments: Box<[Segment]>,
    /// The default context of the team.
    pub(crate) context: Context,
}

impl Allocation {
    /// The reference count that this rank's part starts with. Every member releases rank 0's part
    /// when it drops the allocation, and the last to do so releases all the others.
    pub(crate) fn holders(context: &Context) -> u32 {
        if context.rank() == 0 {
            context.size() as u32
        } else {
            1
        }
    }

    pub(crate) fn new(context: &Context, segments: Box<[Segment]>) -> Self {
        assert_eq!(segments.len(), context.size());
        for (member, segment) in context.group.members.iter().zip(&segments) {
            if member.block().is_some() {
                context.runtime().arena.map_segment(segment);
            }
        }
        Self {
            arena: context.runtime().arena.base().expose_provenance(),
            segments,
            context: context.clone(),
        }
    }

    /// The part of the member `rank`.
    #[inline(always)]
    pub fn target(&self, rank: usize) -> Result<Target<'_>> {
        let member = self.context.group.member(rank)?;
        Ok(Target {
            arena: with_exposed_provenance_mut(self.arena),
            segment: &self.segments[rank],
            member,
        })
    }

    /// The caller's own part.
    #[inline]
    pub fn own(&self) -> Target<'_> {
        let rank = self.context.rank();
        Target {
            arena: with_exposed_provenance_mut(self.arena),
            segment: &self.segments[rank],
            member: &self.context.group.members[rank],
        }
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
        self.segments.len()
    }

    /// The same on every member, and different for any two live allocations of a team.
    pub(crate) fn identity(&self) -> u64 {
        bytemuck::cast(self.segments[0].key)
    }

    pub(crate) fn belongs_to(&self, context: &Context) -> bool {
        Arc::ptr_eq(&self.context.group, &context.group)
    }

    /// Frees the caller's part, which no rank will touch again.
    pub(crate) fn free_own(mut self) -> Result<()> {
        let slot = self.own().segment.key.slot;
        self.segments = Box::default();
        self.context.runtime().free(slot)
    }

    fn release(&self) -> Result<()> {
        let (runtime, router) = (self.context.runtime(), &self.context.router);
        runtime.check_running()?;
        // Nothing of this rank's may still be on its way when the memory is reused.
        runtime.quiesce()?;
        if router.release(self.target(0)?)? {
            (1..self.ranks()).try_for_each(|rank| router.release(self.target(rank)?).map(drop))?;
        }
        runtime.reclaim()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if !self.segments.is_empty() && !std::thread::panicking() {
            // On an error the memory stays until the job ends, and the next fence reports it.
            let _ = self.release();
        }
    }
}
