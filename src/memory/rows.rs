//! The rows of the table in which one rank has allocations.

use std::collections::BTreeSet;

/// A row of the table, and the number that tells this use of it from all others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RowUse {
    pub(crate) row: usize,
    pub(crate) number: u64,
}

#[derive(Default)]
pub(super) struct Rows {
    /// By row, the number of its latest use. All later rows are free.
    numbers: Vec<u64>,
    free: BTreeSet<usize>,
    highest_number: u64,
}

impl Rows {
    /// The first free row at or after `from`, with a number that this rank has never used.
    pub(super) fn propose(&self, from: usize) -> RowUse {
        let unused = self.numbers.len().max(from);
        RowUse {
            row: self.free.range(from..).next().map_or(unused, |&row| row),
            number: self.highest_number + 1,
        }
    }

    /// Takes a row, unless it is in use or has had that number or a later one. Another thread may
    /// have come between the proposal and this call.
    pub(super) fn take(&mut self, RowUse { row, number }: RowUse) -> bool {
        self.free.extend(self.numbers.len()..=row);
        self.numbers.resize(self.numbers.len().max(row + 1), 0);
        let is_granted = self.numbers[row] < number && self.free.remove(&row);
        if is_granted {
            self.numbers[row] = number;
            self.highest_number = number.max(self.highest_number);
        }
        is_granted
    }

    pub(super) fn give(&mut self, row: usize) {
        self.free.insert(row);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proposal_that_another_has_overtaken_is_refused() {
        let mut rows = Rows::default();
        let stale = rows.propose(3);
        assert!(rows.take(stale));
        assert!(!rows.take(RowUse { number: 9, ..stale }));
        assert_eq!([0, 3].map(|from| rows.propose(from).row), [0, 4]);
        rows.give(3);
        assert!(!rows.take(stale));
        assert_eq!(rows.propose(3), RowUse { row: 3, number: 2 });
        assert!(rows.take(rows.propose(3)));
    }
}
