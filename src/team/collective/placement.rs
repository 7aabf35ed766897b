//! Which members of a team work together through shared memory.

use crate::team::fabric::Fabric;
use std::collections::HashMap;
use std::ops::Range;

/// A team's members in groups that each lie on one node. Groups are numbered in the order of their
/// first members, and list their members in team order.
pub(super) struct Placement {
    /// The members, group by group. Left empty where that is the team's own order.
    order: Vec<u32>,
    /// Where each group starts in that order, and then the team's size.
    starts: Vec<u32>,
    own_group: usize,
    largest_group: usize,
}

impl Placement {
    /// One group for each node.
    pub(super) fn by_node(fabric: &Fabric) -> Self {
        let mut numbers = HashMap::new();
        let groups = (0..fabric.size()).map(|member| {
            let next = numbers.len() as u32;
            *numbers.entry(fabric.node_of(member)).or_insert(next)
        });
        Self::new(&groups.collect::<Vec<_>>(), fabric.rank())
    }

    /// One group for each run of consecutive members on a node.
    pub(super) fn by_run(fabric: &Fabric) -> Self {
        let mut run = 0;
        let groups = (0..fabric.size()).map(|member| {
            run += u32::from(member > 0 && fabric.node_of(member) != fabric.node_of(member - 1));
            run
        });
        Self::new(&groups.collect::<Vec<_>>(), fabric.rank())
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

    /// The member at `seat`, counting group by group.
    pub(super) fn member_at(&self, seat: usize) -> usize {
        self.order.get(seat).map_or(seat, |&member| member as usize)
    }

    /// The first seat of `group`; the team's size for the group after the last.
    pub(super) fn first_seat(&self, group: usize) -> usize {
        self.starts[group] as usize
    }

    pub(super) fn seats(&self, group: usize) -> Range<usize> {
        self.first_seat(group)..self.first_seat(group + 1)
    }

    pub(super) fn leader(&self, group: usize) -> usize {
        self.member_at(self.first_seat(group))
    }

    /// The members of this rank's group, itself included.
    pub(super) fn neighbours(&self) -> impl Iterator<Item = usize> {
        self.seats(self.own_group).map(|seat| self.member_at(seat))
    }
}
