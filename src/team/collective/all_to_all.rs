//! All-to-all. Short blocks go through the posts and recursive doubling; long ones go straight to
//! the member that they are for.

use super::{BUFFER_BYTES, CACHE_LINE, PAGE, Phase, pieces};
use crate::access::{Bytes, InternalPut};
use crate::{Result, Signal};

/// On one node, members post everything that they send if it is no longer than this.
const POSTED_BYTES: usize = 32 << 10;

/// Between nodes, a longer block is worth a message of its own.
const ROUTED_BLOCK_BYTES: usize = 2 << 10;

/// A direct message carries at least this much of a block, and fewer peers send at once if need be.
const SHORTEST_PIECE: usize = 16 << 10;

/// A routed block follows three numbers: its target's node and index there, and its origin.
const LABEL_BYTES: usize = 3 * size_of::<u32>();

/// The start of the workspace: a count of arrivals, and room for direct messages.
pub(super) const INBOX_BYTES: usize = PAGE + BUFFER_BYTES;

impl Phase<'_> {
    /// Sends the `n`th block of `source` to member `n`, and receives that of `target` from it.
    pub(super) fn all_to_all(&self, source: &[u8], target: &mut [u8]) -> Result<()> {
        assert_eq!(source.len(), target.len());
        let map = &self.levels.map;
        let block = source.len() / self.context.size();
        // A position holds two nodes at most, and at any time the blocks between as many pairs of
        // positions as there are positions.
        let nodes = map.groups();
        let position_size = map.largest_group() * if nodes.is_power_of_two() { 1 } else { 2 };
        let most_routed = (position_size * position_size) << nodes.ilog2();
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
        let node = &self.levels.node;
        let step = self.begin(source.len());
        self.own_buffer(step).copy_from(source);
        self.meet(step)?;
        for (from, to) in target.chunks_exact_mut(block).enumerate() {
            let posted = self.buffer(from, step);
            posted.at(node.me() * block, block).copy_to(to);
        }
        Ok(())
    }

    /// The leader replaces what each member has posted by what that member receives.
    fn all_to_all_routed(&self, source: &[u8], target: &mut [u8], block: usize) -> Result<()> {
        let (map, step) = (&self.levels.map, self.begin(source.len()));
        self.own_buffer(step).copy_from(source);
        self.meet_through_leader(step, || {
            let block_of =
                |index, member: usize| self.buffer(index, step).at(member * block, block);
            let mut packets = Vec::new();
            for (index, origin) in map.neighbours().enumerate() {
                for to_node in 0..map.groups() {
                    for (to_index, place) in map.indices(to_node).enumerate() {
                        let label = [to_node, to_index, origin].map(|n| (n as u32).to_ne_bytes());
                        packets.extend_from_slice(label.as_flattened());
                        block_of(index, map.member_at(place)).append_to(&mut packets);
                    }
                }
            }
            let packet_bytes = LABEL_BYTES + block;
            for packet in self
                .route(packets, packet_bytes)?
                .chunks_exact(packet_bytes)
            {
                let [_, index, origin] = label(packet);
                block_of(index, origin).copy_from(&packet[LABEL_BYTES..]);
            }
            Ok(())
        })?;
        self.own_buffer(step).copy_to(target);
        Ok(())
    }

    /// Passes packets from partner to partner, and returns those that are for this node.
    fn route(&self, mut packets: Vec<u8>, packet_bytes: usize) -> Result<Vec<u8>> {
        let doubling = &self.levels.doubling;
        if let Some(proxy) = &doubling.proxy {
            let received = self.exchange(proxy, &packets[..])?;
            packets.clear();
            received.append_to(&mut packets);
            return Ok(packets);
        }
        if let Some(extra_node) = &doubling.extra_node {
            self.receive(extra_node)?.append_to(&mut packets);
        }
        let sort = |packets: &[u8], stays: &dyn Fn(usize) -> bool| {
            let (mut staying, mut leaving) = (Vec::new(), Vec::new());
            for packet in packets.chunks_exact(packet_bytes) {
                let [to_node, ..] = label(packet);
                let pile = if stays(to_node) {
                    &mut staying
                } else {
                    &mut leaving
                };
                pile.extend_from_slice(packet);
            }
            (staying, leaving)
        };
        for (round, partner) in doubling.rounds.iter().enumerate() {
            let stays =
                |to_node| (doubling.position_of(to_node) ^ doubling.position) & (1 << round) == 0;
            let leaving;
            (packets, leaving) = sort(&packets, &stays);
            self.exchange(partner, &leaving[..])?
                .append_to(&mut packets);
        }
        if let Some(extra_node) = &doubling.extra_node {
            let leaving;
            (packets, leaving) = sort(&packets, &|to| to == self.levels.map.own_group());
            self.send(extra_node, &leaving[..])?;
        }
        Ok(packets)
    }

    /// In each round every member sends a piece to the members at a few distances after it, into
    /// their inboxes. The sync that opens a round shows that all inboxes are empty.
    fn all_to_all_direct(&self, source: &[u8], target: &mut [u8], block: usize) -> Result<()> {
        let (rank, size) = (self.context.rank(), self.context.size());
        let (inbox, expected) = (self.workspace.own_bytes(), &self.schedule.inbox_arrivals);
        let missing = || expected.get() - inbox.load::<u64>(0);
        let own = rank * block..(rank + 1) * block;
        Bytes::from(&source[own.clone()]).copy_to(&mut target[own]);
        let even_share = BUFFER_BYTES / (size - 1).max(1) / CACHE_LINE * CACHE_LINE;
        let slot_bytes = block.min(even_share.max(SHORTEST_PIECE));
        for piece in pieces(block, slot_bytes) {
            let of_block = |member: usize| member * block + piece.start..member * block + piece.end;
            for round in pieces(size - 1, BUFFER_BYTES / slot_bytes) {
                let slots = (round.start + 1..=round.end).zip((PAGE..).step_by(slot_bytes));
                self.sync()?;
                for (distance, slot) in slots.clone() {
                    let to = (rank + distance) % size;
                    self.context.put_internal(InternalPut {
                        to: self.workspace.at(to, slot..slot + piece.len())?,
                        from: source[of_block(to)].into(),
                        word: self.workspace.cast().at(to, 0)?,
                        signal: Signal::Add(1),
                    })?;
                }
                expected.update(|count| count + round.len() as u64);
                let what = || format!("the blocks of {} ranks in {}", missing(), self.call);
                self.wait_until(&what, || missing() == 0)?;
                for (distance, slot) in slots {
                    let to = &mut target[of_block((rank + size - distance) % size)];
                    inbox.at(slot, piece.len()).copy_to(to);
                }
            }
        }
        Ok(())
    }
}

fn label(packet: &[u8]) -> [usize; 3] {
    let (words, _) = packet.as_chunks();
    [0, 1, 2].map(|word| u32::from_ne_bytes(words[word]) as usize)
}
