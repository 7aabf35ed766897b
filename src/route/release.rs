//! Freeing a window that its members drop one by one, along the tree of their nodes.
//!
//! A node's first part counts the node's members and its children as its holders. Whoever takes the
//! last holder off one goes on to its parent, so the rank that empties the root is the last of all.
//!
//! That rank then tells the adjacent nodes, whose servers tell their other adjacent nodes. A node
//! answers once all that it has told have answered. So when the rank has its answers, every owner
//! can free its part, and no process has sent more than a few messages beyond one path of the tree.

use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;

use super::network::Network;
use super::region::Payload;
use super::request::Request;
use super::select::Lane;
use super::server::protocol::Task;
use super::{Group, Router, Runtime};
use crate::memory::{Contents, FreeStep, Key, RowUse, Segment, Shortage, lock};
use crate::progress::{Handler, Source, Wakeup};
use crate::{Error, Result};

impl Runtime {
    /// Allocates this rank's part of a window of `group`, which [`Router::drop_window`] can free.
    /// A leader's has a trailer of `words`.
    pub(crate) fn allocate_part(
        &self,
        group: &Group,
        row: RowUse,
        (bytes, words): (usize, usize),
        contents: Contents,
    ) -> Result<Segment, Shortage> {
        let children = group.tree.adjacent[1..].iter().flatten().count();
        let holders = (group.columns.len() + children) as u32;
        let size = (bytes, if group.is_leader() { words } else { 0 });
        let part = lock(&self.heap).allocate_in(row, size, contents, holders)?;
        let own = group.members[group.rank].column();
        let sibling = (group.columns.iter().copied())
            .skip_while(|&column| column != own)
            .nth(1);
        (self.arena.table()).link(part.key, sibling, group.tree.adjacent);
        Ok(part)
    }
}

impl Router {
    /// Lets go of the window `id` of `group`, on which this rank has nothing under way.
    pub(crate) fn drop_window(&self, group: &Group, id: Key) -> Result<()> {
        for leader in &group.tree.path {
            if !self.release(leader, id.in_column(leader.column()))? {
                return Ok(());
            }
        }
        let (runtime, first) = (&self.runtime, id.in_column(group.columns[0]));
        let table = runtime.arena.table();
        if !group.is_on_one_node() {
            let step = table.note_free(first, runtime.topology.rank as u32);
            runtime
                .network()
                .take_step(first, step.ok_or_else(freed)?)?;
            let what = || "the other nodes to free a dropped window".to_owned();
            let is_over = || !table.is_held(first) || runtime.check_running().is_err();
            runtime.waiter.until(Wakeup::Doorbell, &what, is_over)?;
            runtime.check_running()?;
        }
        table.hand_back(first);
        Ok(())
    }
}

pub(super) fn freed() -> Error {
    Error::invalid("another member has freed the window")
}

impl Network {
    /// Does what `step` says for the window whose first part on this node is `first`.
    fn take_step(self: &Arc<Self>, first: Key, step: FreeStep) -> Result<()> {
        let (topology, table) = (&self.topology, self.arena.table());
        let (id, column) = table.split(first);
        let tell = |rank: u32| {
            let key = id.in_column(topology.local_index(rank as usize) as u16);
            let from = topology.neighbours()[usize::from(column)];
            let mut request = Request::new(Task::Free { key, from }, Payload::NONE);
            self.with_peer(topology.node_of[rank as usize] as usize, |peer| {
                peer.submit(self, Lane::Small, &mut request)?;
                peer.advance(self, Lane::Small, true)?;
                peer.arm(Lane::Small, false)
            })
        };
        match step {
            FreeStep::Forward(ranks) => ranks.into_iter().flatten().try_for_each(tell),
            FreeStep::Wait => Ok(()),
            FreeStep::Answer(rank) => match topology.neighbours().binary_search(&rank) {
                // The last holder is on this node. It watches the part, so it hands that back itself.
                Ok(local_index) => {
                    self.arena.block(local_index).doorbell.ring();
                    Ok(())
                }
                Err(_) => {
                    table.hand_back(first);
                    tell(rank)
                }
            },
        }
    }
}

/// The steps that a server has yet to take. It cannot send while it takes a request, since the
/// connection may be part of a locked peer.
#[derive(Default)]
pub(super) struct Relay {
    steps: Mutex<Vec<(Key, FreeStep)>>,
    waker: OnceLock<Waker>,
}

impl Relay {
    /// Has the engine take the steps from now on.
    pub(super) fn start(network: &Arc<Network>) {
        let (network, source) = (network.clone(), Source::new(&network.engine));
        network.relay.waker.get_or_init(|| source.waker());
        let handler = Arc::new(RelayHandler { network, source });
        handler.source.set_handler(handler.clone());
    }

    pub(super) fn push(&self, first: Key, step: FreeStep) {
        lock(&self.steps).push((first, step));
        self.waker.get().into_iter().for_each(Waker::wake_by_ref);
    }
}

struct RelayHandler {
    network: Arc<Network>,
    source: Source,
}

impl Handler for RelayHandler {
    fn poll(&self) -> bool {
        let steps = std::mem::take(&mut *lock(&self.network.relay.steps));
        for &(first, step) in &steps {
            // The last holder would wait for ever.
            if let Err(error) = self.network.take_step(first, step) {
                (self.network).fail_soon(format!("while freeing a dropped window: {error}"));
            }
        }
        !steps.is_empty()
    }
}
