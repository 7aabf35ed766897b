//! Names for unfinished operations. They are plain numbers, so no table can fill up.

use super::select::{LANES, Lane};
use super::small_map::SmallMap;

// From the top: the node plus one, a bit for each lane, `NEEDS_REPLY`, and a request's number.
const NODE_SHIFT: u32 = 44;
const LANE_SHIFT: u32 = NODE_SHIFT - LANES as u32;
const NEEDS_REPLY: u64 = 1 << (LANE_SHIFT - 1);
const NUMBER_MASK: u64 = NEEDS_REPLY - 1;

/// Stands for an operation, and for the earlier ones in the same queue.
///
/// Any bits are harmless to wait for: at worst they stand for more than was meant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Ticket(pub u64);

impl Ticket {
    /// Nothing to wait for.
    pub const DONE: Self = Self(0);
    /// Everything that the context has issued.
    pub const ALL: Self = Self(u64::MAX);

    pub(super) fn new(node: usize, number: u64) -> Self {
        let node = node as u64 + 1;
        if node >= u64::MAX >> NODE_SHIFT {
            return Self::ALL;
        }
        Self(node << NODE_SHIFT | number & NUMBER_MASK)
    }

    /// Adds the queue of the request, and whether it is complete only once the target has replied.
    pub(super) fn in_lane(self, lane: Lane, needs_reply: bool) -> Self {
        Self(self.0 | 1 << (LANE_SHIFT + lane as u32) | (u64::from(needs_reply) * NEEDS_REPLY))
    }

    pub(super) fn node(self) -> usize {
        ((self.0 >> NODE_SHIFT) as usize).wrapping_sub(1)
    }

    pub(super) fn has_lane(self, lane: Lane) -> bool {
        self.0 >> (LANE_SHIFT + lane as u32) & 1 != 0
    }

    pub(super) fn needs_reply(self) -> bool {
        self.0 & NEEDS_REPLY != 0
    }

    /// The latest number, up to `issued`, that ends in this ticket's bits.
    pub(super) fn number(self, issued: u64) -> u64 {
        let age = issued.wrapping_sub(self.0) & NUMBER_MASK;
        issued.checked_sub(age).unwrap_or(issued)
    }

    /// A ticket for both operations. For two nodes that is [`ALL`](Self::ALL).
    #[inline]
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        if self == Self::DONE || other == Self::DONE {
            Self(self.0 | other.0)
        } else if self.node() == other.node() {
            let other_is_later = other.0.wrapping_sub(self.0) & NUMBER_MASK <= NUMBER_MASK / 2;
            let later = if other_is_later { other } else { self };
            Self(later.0 | (self.0 | other.0) & !NUMBER_MASK)
        } else {
            Self::ALL
        }
    }
}

/// The tickets of some operations and no others. It grows with the nodes, not with the operations.
#[derive(Clone, Debug, Default)]
pub struct Tickets(SmallMap<u64, Ticket>);

impl Tickets {
    /// Adds an operation.
    #[inline]
    pub fn add(&mut self, ticket: Ticket) {
        if ticket != Ticket::DONE {
            self.insert(ticket);
        }
    }

    fn insert(&mut self, ticket: Ticket) {
        let same_queue = self.0.get_or_default(ticket.0 & !NUMBER_MASK);
        *same_queue = same_queue.and(ticket);
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// One ticket for all, if that stands for no others.
    #[inline(always)]
    pub(super) fn as_one(&self) -> Option<Ticket> {
        match self.len() {
            0 => Some(Ticket::DONE),
            _ => self.0.only().copied(),
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Ticket> {
        self.0.iter().map(|(_, &ticket)| ticket)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_survive_wrapping() {
        let number = 3 * (NUMBER_MASK + 1) - 2;
        let early = Ticket::new(7, number).in_lane(Lane::Bulk, true);
        let late = Ticket::new(7, number + 4).in_lane(Lane::Small, false);
        assert_eq!((early.node(), early.number(number + 5)), (7, number));
        for both in [early.and(late), late.and(early)] {
            assert_eq!(both.number(number + 5), number + 4);
            let lanes = Lane::ALL.map(|lane| both.has_lane(lane));
            assert!(both.needs_reply() && lanes == [true, true, false, false]);
        }
        assert_eq!(early.and(Ticket::new(8, 1)), Ticket::ALL);
    }
}
