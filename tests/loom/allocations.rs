//! The table of a node's allocations, which owners change while servers and neighbours read it.

#[allow(dead_code, reason = "the models use a part")]
#[path = "../../src/memory/table.rs"]
mod table;

use loom::sync::atomic::AtomicU32;
use table::{Key, Segment, Slot, Table};

use crate::{Guarded, explore, primitives};

struct Arena;

impl Arena {
    fn map_segment(&self, _: &Segment) {}
}

#[derive(Default)]
struct RankBlock {
    released: AtomicU32,
}

#[derive(Default)]
struct Node {
    slots: [Slot; 1],
    used: AtomicU32,
    blocks: [RankBlock; 1],
}

impl Node {
    fn table(&self) -> Table<'_> {
        Table {
            arena: &Arena,
            slots: &self.slots,
            used: &self.used,
            blocks: &self.blocks,
        }
    }
}

/// A node with one allocation, and the data that each of its two holders writes.
struct Allocated(Node, Key, [Guarded; 2]);

impl Default for Allocated {
    fn default() -> Self {
        let node = Node::default();
        let slot = node.table().unused_slot().unwrap();
        let key = node.table().publish(slot, 0, 10..11, 2).key;
        Self(node, key, Default::default())
    }
}

#[test]
fn an_old_key_never_finds_the_next_allocation_in_its_slot() {
    let body = |&Allocated(ref node, key, _): &Allocated, number| {
        let table = node.table();
        if number == 0 {
            table.retire(key.slot);
            table.publish(key.slot, 0, 20..22, 1);
        } else if let Some((segment, _)) = table.find(key) {
            assert_eq!((segment.offset, segment.bytes), (10, 1));
        }
    };
    explore(2, body, |Allocated(node, key, _)| {
        assert!(node.table().find(*key).is_none());
    });
}

#[test]
fn an_owner_reuses_memory_only_after_the_writes_of_all_holders() {
    let body = |Allocated(node, key, data): &Allocated, number| {
        if let Some(own) = data.get(number as usize) {
            own.add(1);
            node.table().release(*key).unwrap();
        } else if !node.table().take_released(0).is_empty() {
            assert_eq!(data.each_ref().map(|data| data.add(0)), [1, 1]);
        }
    };
    explore(3, body, |_| {});
}
