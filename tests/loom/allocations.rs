//! The table of a node's allocations, which owners change while servers and neighbours read it.

#[allow(dead_code, reason = "the models use a part")]
#[path = "../../src/memory/table.rs"]
mod table;

use loom::sync::atomic::{AtomicU32, Ordering::SeqCst};
use table::{FreeStep, Key, Segment, Slot, Table};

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
            columns: 1,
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
        let key = node.table().row_key(0, 1).unwrap();
        node.table().publish(key, 10..11, 2);
        Self(node, key, Default::default())
    }
}

#[test]
fn an_old_key_never_finds_the_next_allocation_in_its_slot() {
    let body = |&Allocated(ref node, key, _): &Allocated, number| {
        let table = node.table();
        if number == 0 {
            table.retire(key.slot);
            table.publish(table.row_key(0, 2).unwrap(), 20..22, 1);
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
            if node.table().release(*key).unwrap() {
                node.table().hand_back(*key);
            }
        } else if !node.table().take_released(0).is_empty() {
            assert_eq!(data.each_ref().map(|data| data.add(0)), [1, 1]);
        }
    };
    explore(3, body, |_| {});
}

/// A window that nobody holds, of which this node has told the ranks 1 and 2 on behalf of rank 3.
struct Forwarded(Allocated, AtomicU32);

impl Default for Forwarded {
    fn default() -> Self {
        let allocated = Allocated::default();
        let (table, key) = (allocated.0.table(), allocated.1);
        table.link(key, None, [Some(1), Some(2), Some(3)]);
        assert_eq!(table.note_free(key, 3), None, "it is still held");
        assert_eq!(
            [(); 2].map(|()| table.release(key)),
            [Some(false), Some(true)]
        );
        let forward = FreeStep::Forward([Some(1), Some(2), None]);
        assert_eq!(table.note_free(key, 3), Some(forward));
        Self(allocated, AtomicU32::new(0))
    }
}

#[test]
fn of_two_servers_that_take_the_last_answers_one_answers() {
    let body = |Forwarded(Allocated(node, key, _), answers): &Forwarded, number| {
        let step = node.table().note_free(*key, number as u32 + 1).unwrap();
        if step != FreeStep::Wait {
            assert_eq!(step, FreeStep::Answer(3));
            answers.fetch_add(1, SeqCst);
        }
    };
    explore(2, body, |Forwarded(Allocated(node, key, _), answers)| {
        assert_eq!(answers.load(SeqCst), 1);
        assert!(!node.table().is_held(*key));
    });
}
