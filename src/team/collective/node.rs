//! The posts through which the members of one node meet and pass data.
//!
//! A buffer may be written from the start of its step until the writer posts (the leader's, also
//! by the leader's work), and read from the end of that step until the reader's next post.

pub(super) use std::sync::atomic;

use super::barrier::{self, LEADER, NodeFlags};
use super::{CACHE_LINE, Call, PAGE, Phase};
use crate::access::BytesMut;
use crate::boot::name_ranks;
use crate::{Error, Result};
use atomic::AtomicU64;
use std::cell::Cell;
use std::ops::Range;

/// The head of a post is one cache line: the flag, the call, and a payload if that is short enough.
const CALL_OFFSET: usize = size_of::<AtomicU64>();
const INLINE_OFFSET: usize = CALL_OFFSET + size_of::<Call>();
const INLINE_BYTES: usize = CACHE_LINE - INLINE_OFFSET;

/// Both heads share a page with the payloads that fit, so that short calls touch no other. The
/// last cache line of each half is left free, for the guard word and for reports of failures.
const HEAD_SPACING: usize = PAGE / 2;
const SHORT_BYTES: usize = HEAD_SPACING - 2 * CACHE_LINE;

/// The members of this rank's node, who are known by their index in it, and where they post.
pub(super) struct NodePosts {
    members: Vec<usize>,
    me: usize,
    /// Of the posts, in every member's workspace.
    offset: usize,
    buffer_bytes: usize,
    steps: Cell<u64>,
}

impl NodePosts {
    pub(super) fn bytes(buffer_bytes: usize) -> usize {
        PAGE + 2 * buffer_bytes
    }

    pub(super) fn new(
        rank: usize,
        members: impl Iterator<Item = usize>,
        offset: usize,
        buffer_bytes: usize,
    ) -> Self {
        let members: Vec<_> = members.collect();
        Self {
            me: members.partition_point(|&member| member < rank),
            members,
            offset,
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
}

/// One meeting of a node's members.
#[derive(Clone, Copy)]
pub(super) struct NodeStep {
    number: u64,
    bytes: usize,
}

impl<'a> Phase<'a> {
    /// Some of the workspace of member `index`, at `offset` from its posts.
    #[inline(always)]
    fn posted(&self, index: usize, offset: usize, bytes: usize) -> BytesMut<'a> {
        let node = &self.levels.node;
        let workspace = self.workspace.bytes_at(node.members[index]);
        (workspace.expect("the member is on this node")).at(node.offset + offset, bytes)
    }

    #[inline(always)]
    fn head(&self, index: usize, step: u64) -> BytesMut<'a> {
        self.posted(index, (step % 2) as usize * HEAD_SPACING, CACHE_LINE)
    }

    /// The word that guards member `index`'s copies from and to another member's private memory.
    pub(super) fn guard_word(&self, index: usize) -> &'a AtomicU64 {
        (self.posted(index, HEAD_SPACING - CACHE_LINE, CACHE_LINE)).atomic_u64(0)
    }

    /// Where member `index` keeps the payload of `step`.
    #[inline]
    pub(super) fn buffer(&self, index: usize, step: NodeStep) -> BytesMut<'a> {
        let parity = (step.number % 2) as usize;
        let offset = match step.bytes {
            bytes if bytes <= INLINE_BYTES => parity * HEAD_SPACING + INLINE_OFFSET,
            bytes if bytes <= SHORT_BYTES => parity * HEAD_SPACING + CACHE_LINE,
            _ => PAGE + parity * self.levels.node.buffer_bytes,
        };
        self.posted(index, offset, step.bytes)
    }

    pub(super) fn own_buffer(&self, step: NodeStep) -> BytesMut<'a> {
        self.buffer(self.levels.node.me, step)
    }

    /// The leader's buffer, in which the node assembles what all its members will read.
    pub(super) fn common_buffer(&self, step: NodeStep) -> BytesMut<'a> {
        self.buffer(LEADER, step)
    }

    /// Starts a step whose buffers hold `bytes`, a figure that the node's members agree on.
    pub(super) fn begin(&self, bytes: usize) -> NodeStep {
        let node = &self.levels.node;
        assert!(bytes <= node.buffer_bytes);
        let number = node.steps.get() + 1;
        node.steps.set(number);
        NodeStep { number, bytes }
    }

    /// Ends a step of this node alone.
    pub(super) fn meet(&self, step: NodeStep) -> Result<()> {
        self.write_call(step);
        barrier::meet(self, step.number)
    }

    /// Ends a step in which the leader runs `work` on what the members have posted.
    pub(super) fn meet_through_leader(
        &self,
        step: NodeStep,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.write_call(step);
        barrier::meet_through_leader(self, step.number, work)
    }

    fn write_call(&self, step: NodeStep) {
        (self.head(self.levels.node.me, step.number)).write(CALL_OFFSET, self.call);
    }

    fn describe_wait(&self, step: u64, awaited: Range<usize>) -> String {
        let node = &self.levels.node;
        // A leader that works for its node posts last, however early it came.
        let first = usize::from(awaited == (LEADER..LEADER + 1));
        let late: Vec<_> = (first..node.size())
            .filter(|&index| index != node.me && !barrier::has_posted(self, index, step))
            .map(|index| self.world_rank(node.members[index]))
            .collect();
        match late.is_empty() {
            true => self.describe_wait_for_leader(node.members[LEADER]),
            false => format!("{} to enter {}", name_ranks(late), self.call),
        }
    }

    pub(super) fn describe_wait_for_leader(&self, member: usize) -> String {
        let rank = self.world_rank(member);
        format!(
            "rank {rank}, or a rank that it waits for, to enter {}",
            self.call
        )
    }
}

impl NodeFlags for Phase<'_> {
    type Error = Error;

    fn members(&self) -> usize {
        self.levels.node.size()
    }

    fn me(&self) -> usize {
        self.levels.node.me
    }

    #[inline]
    fn flag(&self, index: usize, step: u64) -> &AtomicU64 {
        self.head(index, step).atomic_u64(0)
    }

    #[inline]
    fn inspect(&self, index: usize, step: u64) -> bool {
        let theirs = self.head(index, step).read(CALL_OFFSET);
        self.agrees(self.levels.node.members[index], theirs)
    }

    fn wake(&self, index: usize) {
        self.context.wake(self.levels.node.members[index]);
    }

    fn wait(&self, step: u64, awaited: Range<usize>, ready: impl FnMut() -> bool) -> Result<()> {
        self.wait_until(&|| self.describe_wait(step, awaited.clone()), ready)
    }
}
