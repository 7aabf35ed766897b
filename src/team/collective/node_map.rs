//! Which members of a team work together through shared memory.

use crate::Context;
use std::collections::HashMap;
use std::ops::Range;

/// A team's members in groups that each lie on one node. Groups are numbered in the order of their
/// first members, and list their members in team order.
pub(super) struct NodeMap {
    /// The members, group by group. Left empty where that is the team's own order.
    order: Vec<u32>,
    /// Where each group starts in that order, and then the team's size.
    starts: Vec<u32>,
    own_group: usize,
    largest_group: usize,
}

impl NodeMap {
    /// One group for each node.
    pub(super) fn by_node(context: &Context) -> Self {
        let mut numbers = HashMap::new();
        let groups = (0..context.size()).map(|member| {
            let next = numbers.len() as u32;
            *numbers
                .entry(context.group.members[member].node)
                .or_insert(next)
        });
        Self::new(&groups.collect::<Vec<_>>(), context.rank())
    }

    /// One group for each run of consecutive members on a node.
    pub(super) fn by_run(context: &Context) -> Self {
        let mut run = 0;
        let groups = (0..context.size()).map(|member| {
            run += u32::from(
                member > 0
                    && context.group.members[member].node != context.group.members[member - 1].node,
            );
            run
        });
        Self::new(&groups.collect::<Vec<_>>(), context.rank())
    }

    fn new(group_of: &[u32], rank: usize) -> Self {
        let mut order: Vec<u32> = (0..group_of.len() as u32).collect();
        order.sort_by_key(|&member| group_of[member as usize]);
        let mut starts = vec![0];
        let mut largest_group = 0;
        for group in order.chunk_by(|&a, &b| group_of[a as usize] == group_of[b as usize]) {
            starts.push(starts[starts.len() - 1] + group.len() as u32);
            largest_group = largest_group.max(group.len());
        }
        Self {
            order: if order.is_sorted() { Vec::new() } else { order },
            starts,
            own_group: group_of[rank] as usize,
            largest_group,
        }
    }

    pub(super) fn groups(&self) -> usize {
        self.starts.len() - 1
    }

    pub(super) fn own_group(&self) -> usize {
        self.own_group
    }

    pub(super) fn largest_group(&self) -> usize {
        self.largest_group
    }

    /// Whether listing the members group by group gives the team's order.
    pub(super) fn is_consecutive(&self) -> bool {
        self.order.is_empty()
    }

    /// The member at `index`, counting group by group.
    pub(super) fn member_at(&self, index: usize) -> usize {
        self.order
            .get(index)
            .map_or(index, |&member| member as usize)
    }

    /// The first index of `group`; the team's size for the group after the last.
    pub(super) fn first_index(&self, group: usize) -> usize {
        self.starts[group] as usize
    }

    pub(super) fn indices(&self, group: usize) -> Range<usize> {
        self.first_index(group)..self.first_index(group + 1)
    }

    pub(super) fn leader(&self, group: usize) -> usize {
        self.member_at(self.first_index(group))
    }

    /// The members of this rank's group, itself included.
    pub(super) fn neighbours(&self) -> impl Iterator<Item = usize> {
        self.indices(self.own_group)
            .map(|index| self.member_at(index))
    }
}
