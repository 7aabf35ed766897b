//! Fetch-adds that are combined each get a range of their own, and nobody is left waiting.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use loom::sync::atomic::AtomicU64;

use crate::combining::{CombiningRank, Record};
use crate::doorbell::Doorbell;

const RANKS: usize = 3;

#[derive(Default)]
struct Node {
    ranks: [(Record, Doorbell); RANKS],
    counter: AtomicU64,
    /// A bit for each number that has been handed out.
    taken: std::sync::atomic::AtomicU64,
}

impl CombiningRank for (&Node, usize) {
    type Error = ();
    const IN_FLIGHT: usize = 1;

    fn place(&self) -> (usize, usize) {
        (self.1, RANKS)
    }

    fn record(&self, rank: usize) -> (&Record, &Doorbell) {
        let (record, doorbell) = &self.0.ranks[rank];
        (record, doorbell)
    }

    fn wait(&self, mut ready: impl FnMut(bool) -> bool) {
        while !(self.record(self.1).1).sleep_unless(|| ready(false), Duration::MAX) {}
    }

    fn send(&self, operand: u64) -> Result<u64, ()> {
        Ok(self.0.counter.fetch_add(operand, Relaxed))
    }

    fn failure(&self) {}
}

#[test]
fn combined_fetch_adds_share_no_number() {
    let body = |node: &Node, rank| {
        let first = (node, rank as usize)
            .fetch_add([1, 2, 3], rank + 1)
            .unwrap();
        node.taken
            .fetch_add(((2_u64 << rank) - 1) << first, Relaxed);
    };
    crate::explore(RANKS as u64, body, |node| {
        assert_eq!(node.counter.load(Relaxed), 6);
        assert_eq!(node.taken.load(Relaxed), (1 << 6) - 1);
    });
}
