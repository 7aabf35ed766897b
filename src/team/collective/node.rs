//! The posts through which the members of one node meet and pass data.
//!
//! A buffer may be written from the start of its step until the writer posts (the leader's, also
//! by the leader's work), and read from the end of that step until the reader's next post.

pub(super) use std::sync::atomic;

use super::call::Call;
use super::rendezvous::{self, Board, LEADER};
use super::{CACHE_LINE, Collective, Near, PAGE};
use crate::boot::name_ranks;
use crate::team::fabric::Fabric;
use crate::{Error, Result};
use atomic::AtomicU64;
use farspan_strided::copy_bytes;
use std::cell::Cell;
use std::mem::offset_of;
use std::ops::Range;

/// A payload this short travels in the cache line of the flag.
const INLINE_BYTES: usize = 16;

/// Both heads share a page with the payloads that fit, so that short calls touch no other.
const HEAD_SPACING: usize = PAGE / 2;
const SHORT_BYTES: usize = HEAD_SPACING - 2 * CACHE_LINE;

/// The head of a post.
#[repr(C, align(64))]
struct Head {
    flag: AtomicU64,
    call: Call,
    inline: [u8; INLINE_BYTES],
}

const _: () = assert!(size_of::<Head>() == CACHE_LINE);

/// The members of this rank's node. They are known by their index in it.
pub(super) struct Node {
    members: Vec<usize>,
    posts: Vec<Near>,
    me: usize,
    buffer_bytes: usize,
    steps: Cell<u64>,
}

impl Node {
    pub(super) fn bytes(buffer_bytes: usize) -> usize {
        PAGE + 2 * buffer_bytes
    }

    pub(super) fn new(
        fabric: &Fabric,
        members: impl Iterator<Item = usize>,
        offset: usize,
        buffer_bytes: usize,
    ) -> Self {
        let members: Vec<_> = members.collect();
        Self {
            posts: members
                .iter()
                .map(|&member| Near::new(fabric, member, offset))
                .collect(),
            me: members.partition_point(|&member| member < fabric.rank()),
            members,
            buffer_bytes,
            steps: Cell::new(0),
        }
    }

    pub(super) fn size(&self) -> usize {
        self.members.len()
    }

    pub(super) fn me(&self) -> usize {
        self.me
    }

    /// The index in this node of a member of the team.
    pub(super) fn index_of(&self, member: usize) -> Option<usize> {
        self.members.binary_search(&member).ok()
    }

    /// Where member `index` keeps the payload of `step`.
    pub(super) fn buffer(&self, index: usize, step: Step) -> *mut u8 {
        let parity = (step.number % 2) as usize;
        self.posts[index].at(match step.bytes {
            bytes if bytes <= INLINE_BYTES => parity * HEAD_SPACING + offset_of!(Head, inline),
            bytes if bytes <= SHORT_BYTES => parity * HEAD_SPACING + size_of::<Head>(),
            _ => PAGE + parity * self.buffer_bytes,
        })
    }

    pub(super) fn own_buffer(&self, step: Step) -> *mut u8 {
        self.buffer(self.me, step)
    }

    /// The leader's buffer, in which the node assembles what all its members will read.
    pub(super) fn common_buffer(&self, step: Step) -> *mut u8 {
        self.buffer(LEADER, step)
    }

    fn head(&self, index: usize, step: u64) -> *mut Head {
        self.posts[index]
            .at((step % 2) as usize * HEAD_SPACING)
            .cast()
    }
}

/// `copy_from_slice` by [`copy_bytes`], which avoids the C library's slow cases.
pub(super) trait CopyFrom {
    fn copy_from(&mut self, from: &[u8]);
}

impl CopyFrom for [u8] {
    #[inline]
    fn copy_from(&mut self, from: &[u8]) {
        assert_eq!(self.len(), from.len());
        // SAFETY: both slices have this length.
        unsafe { copy_bytes(from.as_ptr(), self.as_mut_ptr(), from.len()) }
    }
}

/// One meeting of a node's members.
#[derive(Clone, Copy)]
pub(super) struct Step {
    number: u64,
    bytes: usize,
}

impl Collective<'_> {
    /// Starts a step whose buffers hold `bytes`, a figure that the node's members agree on.
    pub(super) fn begin(&self, bytes: usize) -> Step {
        let node = &self.tiers.node;
        assert!(bytes <= node.buffer_bytes);
        let number = node.steps.get() + 1;
        node.steps.set(number);
        Step { number, bytes }
    }

    /// Ends a step of this node alone.
    pub(super) fn meet(&self, step: Step) -> Result<()> {
        self.announce(step);
        rendezvous::meet(self, step.number)
    }

    /// Ends a step in which the leader runs `work` on what the members have posted.
    pub(super) fn meet_through_leader(
        &self,
        step: Step,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.announce(step);
        rendezvous::meet_through_leader(self, step.number, work)
    }

    fn announce(&self, step: Step) {
        let node = &self.tiers.node;
        // SAFETY: all have left the step before last, the latest to use this head.
        unsafe { (*node.head(node.me, step.number)).call = self.call };
    }

    fn describe_wait(&self, step: u64, awaited: Range<usize>) -> String {
        let node = &self.tiers.node;
        // A leader that works for its node posts last, however early it came.
        let first = usize::from(awaited == (LEADER..LEADER + 1));
        let late: Vec<_> = (first..node.size())
            .filter(|&index| index != node.me && !rendezvous::has_posted(self, index, step))
            .map(|index| self.fabric.world_rank(node.members[index]))
            .collect();
        match late.is_empty() {
            true => self.describe_wait_for_leader(node.members[LEADER]),
            false => format!("{} to enter {}", name_ranks(late), self.call),
        }
    }

    pub(super) fn describe_wait_for_leader(&self, member: usize) -> String {
        let rank = self.fabric.world_rank(member);
        format!(
            "rank {rank}, or a rank that it waits for, to enter {}",
            self.call
        )
    }
}

impl Board for Collective<'_> {
    type Error = Error;

    fn members(&self) -> usize {
        self.tiers.node.size()
    }

    fn me(&self) -> usize {
        self.tiers.node.me
    }

    fn flag(&self, index: usize, step: u64) -> &AtomicU64 {
        // SAFETY: the head is aligned, starts as zeros and lives as long as the fabric.
        unsafe { &(*self.tiers.node.head(index, step)).flag }
    }

    fn inspect(&self, index: usize, step: u64) {
        let node = &self.tiers.node;
        // SAFETY: its owner has posted, and leaves it alone until this member posts again.
        self.check(node.members[index], unsafe {
            &(*node.head(index, step)).call
        });
    }

    fn wake(&self, index: usize) {
        self.fabric.wake(self.tiers.node.members[index]);
    }

    fn wait(&self, step: u64, awaited: Range<usize>, ready: impl FnMut() -> bool) -> Result<()> {
        self.fabric
            .wait(&|| self.describe_wait(step, awaited.clone()), ready)
    }
}
