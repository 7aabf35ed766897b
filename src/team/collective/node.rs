//! The posts through which the members of one node meet and pass data.
//!
//! A buffer may be written from the start of its step until the writer posts (the leader's, also
//! by the leader's work), and read from the end of that step until the reader's next post.

pub(super) use std::sync::atomic;

use super::call::Call;
use super::rendezvous::{self, Board, LEADER};
use super::{CACHE_LINE, Collective, Near};
use crate::team::fabric::Fabric;
use crate::{Error, Result};
use atomic::AtomicU64;
use std::cell::Cell;
use std::mem::offset_of;
use std::ops::Range;

/// A payload this short travels in the cache line of the flag.
const INLINE_BYTES: usize = 16;

/// How many late ranks a time-out report lists.
const LISTED_RANKS: usize = 16;

/// The head of a post, which its buffer follows.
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
        2 * Self::post_bytes(buffer_bytes)
    }

    /// Padded so that a CPU that fetches lines in pairs never takes another post's with it.
    fn post_bytes(buffer_bytes: usize) -> usize {
        2 * CACHE_LINE + buffer_bytes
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
        let offset = match step.bytes {
            ..=INLINE_BYTES => offset_of!(Head, inline),
            _ => size_of::<Head>(),
        };
        self.head(index, step.number)
            .cast::<u8>()
            .wrapping_add(offset)
    }

    pub(super) fn own_buffer(&self, step: Step) -> *mut u8 {
        self.buffer(self.me, step)
    }

    /// The leader's buffer, in which the node assembles what all its members will read.
    pub(super) fn common_buffer(&self, step: Step) -> *mut u8 {
        self.buffer(LEADER, step)
    }

    fn head(&self, index: usize, step: u64) -> *mut Head {
        let offset = (step % 2) as usize * Self::post_bytes(self.buffer_bytes);
        self.posts[index].at(offset).cast()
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
        let world_rank = |index: usize| self.fabric.world_rank(node.members[index]);
        let late = |among: Range<usize>| -> Vec<_> {
            among
                .filter(|&index| index != node.me && !rendezvous::has_posted(self, index, step))
                .map(|index| world_rank(index).to_string())
                .collect()
        };
        let waits_for_leader_alone = awaited == (LEADER..LEADER + 1);
        let mut late = late(usize::from(waits_for_leader_alone)..node.size());
        match late.len() {
            0 => format!(
                "{}: rank {} has not arrived, or awaits another node",
                self.call,
                world_rank(LEADER)
            ),
            1 => format!("{}: rank {} has not arrived", self.call, late[0]),
            count => {
                if count > LISTED_RANKS {
                    late.truncate(LISTED_RANKS);
                    late.push(format!("and {} more", count - LISTED_RANKS));
                }
                format!("{}: ranks {} have not arrived", self.call, late.join(", "))
            }
        }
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
