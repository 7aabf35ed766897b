//! Names for unfinished operations. They are plain numbers, so no table can fill up.

const SEQUENCE_BITS: u32 = 44;
const SEQUENCE_MASK: u64 = (1 << SEQUENCE_BITS) - 1;

/// Stands for an operation, and for its context's earlier ones to the same node.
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

    pub(super) fn new(node: usize, sequence: u64) -> Self {
        let node = node as u64 + 1;
        if node >= u64::MAX >> SEQUENCE_BITS {
            return Self::ALL;
        }
        Self(node << SEQUENCE_BITS | sequence & SEQUENCE_MASK)
    }

    pub(super) fn node(self) -> usize {
        ((self.0 >> SEQUENCE_BITS) as usize).wrapping_sub(1)
    }

    /// The latest number, up to `issued`, that ends in this ticket's bits.
    pub(super) fn sequence(self, issued: u64) -> u64 {
        issued
            .checked_sub(issued.wrapping_sub(self.0) & SEQUENCE_MASK)
            .unwrap_or(issued)
    }

    /// A ticket for this operation and for a `later` one.
    #[inline]
    #[must_use]
    pub fn and(self, later: Self) -> Self {
        if later == Self::DONE {
            self
        } else if self == Self::DONE || self.node() == later.node() {
            later
        } else {
            Self::ALL
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequence_numbers_survive_wrapping() {
        let sequence = (3 << SEQUENCE_BITS) - 2;
        let ticket = Ticket::new(7, sequence);
        assert_eq!(
            (ticket.node(), ticket.sequence(sequence + 5)),
            (7, sequence)
        );
        assert_eq!(ticket.and(Ticket::new(8, 1)), Ticket::ALL);
    }
}
