//! All-to-all. Short blocks go through the posts and the leaders' cube; long ones go straight to
//! the member that they are for.

use super::node::CopyFrom;
use super::{BUFFER_BYTES, CACHE_LINE, Collective, Near, PAGE, pieces};
use crate::team::fabric::Fabric;
use crate::{Result, Signal};
use farspan_strided::copy_bytes;
use std::cell::Cell;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};

/// On one node, members post everything that they send if it is no longer than this.
const POSTED_BYTES: usize = 32 << 10;

/// Between nodes, a longer block is worth a message of its own.
const ROUTED_BLOCK_BYTES: usize = 2 << 10;

/// A direct message carries at least this much of a block, and fewer peers send at once if need be.
const SHORTEST_PIECE: usize = 16 << 10;

/// A routed block follows three numbers: its target's node and index there, and its origin.
const LABEL_BYTES: usize = 3 * size_of::<u32>();

/// The start of the workspace: a count of arrivals, and room for direct messages.
pub(super) struct Inbox {
    start: Near,
    expected: Cell<u64>,
}

impl Inbox {
    pub(super) const BYTES: usize = PAGE + BUFFER_BYTES;

    pub(super) fn new(fabric: &Fabric) -> Self {
        Self {
            start: Near::new(fabric, fabric.rank(), 0),
            expected: Cell::new(0),
        }
    }
}

impl Collective<'_> {
    /// Sends the `n`th block of `source` to member `n`, and receives that of `target` from it.
    pub(super) fn all_to_all(&self, source: &[u8], target: &mut [u8]) -> Result<()> {
        assert_eq!(source.len(), target.len());
        let placement = &self.tiers.placement;
        let block = source.len() / self.fabric.size();
        // A corner holds two nodes at most, and at any time the blocks between as many pairs of
        // corners as there are corners.
        let nodes = placement.groups();
        let corner_size = placement.largest_group() * if nodes.is_power_of_two() { 1 } else { 2 };
        let most_routed = (corner_size * corner_size) << nodes.ilog2();
        if block == 0 {
            self.sync()
        } else if self.is_on_one_node() && source.len() <= POSTED_BYTES {
            self.all_to_all_posted(source, target, block)
        } else if !self.is_on_one_node()
            && block <= ROUTED_BLOCK_BYTES
            && most_routed * (LABEL_BYTES + block) <= BUFFER_BYTES
        {
            self.all_to_all_routed(source, target, block)
        } else {
            self.all_to_all_direct(source, target, block)
        }
    }

    fn all_to_all_posted(&self, source: &[u8], target: &mut [u8], block: usize) -> Result<()> {
        let node = &self.tiers.node;
        let step = self.begin(source.len());
        // SAFETY: the buffer is as long as `source`, and not yet posted.
        unsafe { copy_bytes(source.as_ptr(), node.own_buffer(step), source.len()) };
        self.meet(step)?;
        for (from, to) in target.chunks_exact_mut(block).enumerate() {
            // SAFETY: the buffer is posted, and has a block for each member.
            to.copy_from(unsafe {
                slice::from_raw_parts(node.buffer(from, step).add(node.me() * block), block)
            });
        }
        Ok(())
    }

    /// The leader replaces what each member has posted by what that member receives.
    fn all_to_all_routed(&self, source: &[u8], target: &mut [u8], block: usize) -> Result<()> {
        let (node, placement) = (&self.tiers.node, &self.tiers.placement);
        let bytes = source.len();
        let step = self.begin(bytes);
        // SAFETY: the buffer holds `bytes`, and is not yet posted.
        unsafe { copy_bytes(source.as_ptr(), node.own_buffer(step), bytes) };
        self.meet_through_leader(step, || {
            // SAFETY: the buffers hold `bytes`, and their owners are waiting for the leader.
            let buffer = |at| unsafe { slice::from_raw_parts_mut(node.buffer(at, step), bytes) };
            let mut parcels = Vec::new();
            for (index, origin) in placement.neighbours().enumerate() {
                for to_node in 0..placement.groups() {
                    for (to_index, seat) in placement.seats(to_node).enumerate() {
                        let label = [to_node, to_index, origin].map(|n| (n as u32).to_ne_bytes());
                        parcels.extend_from_slice(label.as_flattened());
                        let start = placement.member_at(seat) * block;
                        parcels.extend_from_slice(&buffer(index)[start..][..block]);
                    }
                }
            }
            let parcel_bytes = LABEL_BYTES + block;
            for parcel in self
                .route(parcels, parcel_bytes)?
                .chunks_exact(parcel_bytes)
            {
                let [_, index, origin] = label(parcel);
                buffer(index)[origin * block..][..block].copy_from(&parcel[LABEL_BYTES..]);
            }
            Ok(())
        })?;
        // SAFETY: the leader has finished with the buffer.
        target.copy_from(unsafe { slice::from_raw_parts(node.own_buffer(step), bytes) });
        Ok(())
    }

    /// Passes parcels along the cube, and returns those that are for this node.
    fn route(&self, mut parcels: Vec<u8>, parcel_bytes: usize) -> Result<Vec<u8>> {
        let cube = &self.tiers.cube;
        if let Some(host) = &cube.host {
            return Ok(self.exchange(host, &parcels)?.to_vec());
        }
        if let Some(guest) = &cube.guest {
            parcels.extend_from_slice(self.receive(guest)?);
        }
        let sort = |parcels: &[u8], stays: &dyn Fn(usize) -> bool| {
            let (mut staying, mut leaving) = (Vec::new(), Vec::new());
            for parcel in parcels.chunks_exact(parcel_bytes) {
                let [to_node, ..] = label(parcel);
                let pile = if stays(to_node) {
                    &mut staying
                } else {
                    &mut leaving
                };
                pile.extend_from_slice(parcel);
            }
            (staying, leaving)
        };
        for (dimension, edge) in cube.edges.iter().enumerate() {
            let stays = |to_node| (cube.corner_of(to_node) ^ cube.corner) & (1 << dimension) == 0;
            let leaving;
            (parcels, leaving) = sort(&parcels, &stays);
            parcels.extend_from_slice(self.exchange(edge, &leaving)?);
        }
        if let Some(guest) = &cube.guest {
            let leaving;
            (parcels, leaving) = sort(&parcels, &|to| to == self.tiers.placement.own_group());
            self.send(guest, &leaving)?;
        }
        Ok(parcels)
    }

    /// In each round every member sends a piece to the members at a few distances after it, into
    /// their inboxes. The sync that opens a round shows that all inboxes are empty.
    fn all_to_all_direct(&self, source: &[u8], target: &mut [u8], block: usize) -> Result<()> {
        let (rank, size) = (self.fabric.rank(), self.fabric.size());
        let inbox = &self.engine.inbox;
        // SAFETY: the inbox starts with an aligned word that only signals write.
        let arrived = unsafe { AtomicU64::from_ptr(inbox.start.at(0).cast()) };
        let own = rank * block..(rank + 1) * block;
        target[own.clone()].copy_from(&source[own]);
        let even_share = BUFFER_BYTES / (size - 1).max(1) / CACHE_LINE * CACHE_LINE;
        let slot_bytes = block.min(even_share.max(SHORTEST_PIECE));
        for piece in pieces(block, slot_bytes) {
            let of_block = |member: usize| member * block + piece.start..member * block + piece.end;
            for round in pieces(size - 1, BUFFER_BYTES / slot_bytes) {
                let slots = (round.start + 1..=round.end).zip((PAGE..).step_by(slot_bytes));
                self.sync()?;
                for (distance, slot) in slots.clone() {
                    let to = (rank + distance) % size;
                    self.fabric
                        .send(to, slot, &source[of_block(to)], 0, Signal::Add(1))?;
                }
                let expected = inbox.expected.get() + round.len() as u64;
                inbox.expected.set(expected);
                let what = || {
                    let missing = expected - arrived.load(Ordering::Relaxed);
                    format!("the blocks of {missing} ranks in {}", self.call)
                };
                self.fabric
                    .wait(&what, || arrived.load(Ordering::Acquire) == expected)?;
                for (distance, slot) in slots {
                    // SAFETY: the piece came before its signal, and the next comes after a sync.
                    let bytes = unsafe { slice::from_raw_parts(inbox.start.at(slot), piece.len()) };
                    target[of_block((rank + size - distance) % size)].copy_from(bytes);
                }
            }
        }
        Ok(())
    }
}

fn label(parcel: &[u8]) -> [usize; 3] {
    let (words, _) = parcel.as_chunks();
    [0, 1, 2].map(|word| u32::from_ne_bytes(words[word]) as usize)
}
