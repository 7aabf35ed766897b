//! Broadcast and gather: collectives that give every member the same bytes unchanged.

use super::{BUFFER_BYTES, Phase, pieces};
use crate::Result;
use crate::access::BytesMut;
use std::ops::Range;

/// Up to here, data for one node stays in its owner's buffer, beside the flag. Longer data goes
/// through the common buffer, so that a rank maps few of its neighbours' pages.
const OWN_BUFFER_BYTES: usize = 1 << 10;

/// A gather takes at least this much from a member in a step, and fewer members if need be.
const SHORTEST_PIECE: usize = 1 << 10;

impl Phase<'_> {
    pub(super) fn broadcast(&self, root: usize, data: &mut [u8]) -> Result<()> {
        let node = &self.levels.node;
        let is_root = root == self.context.rank();
        if self.try_single_copy(is_root, data)? {
            return Ok(());
        }
        let root_index = node.index_of(root);
        for piece in pieces(data.len(), BUFFER_BYTES) {
            let data = &mut data[piece];
            let bytes = data.len();
            // The exchange writes its buffer, and a C program's root may give a read-only one.
            if node.size() == 1 && !is_root {
                self.combine_between_nodes(data.into(), false, None)?;
                continue;
            }
            let step = self.begin(bytes);
            let buffer = match root_index {
                Some(index) if self.is_on_one_node() && bytes <= OWN_BUFFER_BYTES => {
                    self.buffer(index, step)
                }
                _ => self.common_buffer(step),
            };
            if is_root {
                buffer.copy_from(&*data);
            }
            self.join(step, || {
                self.combine_between_nodes(buffer, root_index.is_some(), None)
            })?;
            if !is_root {
                buffer.copy_to(data);
            }
        }
        Ok(())
    }

    /// Copies each member's `mine` to `all[start(member)..start(member + 1)]` on every member.
    pub(super) fn gather(
        &self,
        mine: &[u8],
        all: &mut [u8],
        start: &dyn Fn(usize) -> usize,
    ) -> Result<()> {
        let map = &self.levels.map;
        let size = self.context.size();
        let place = |member: usize| start(member)..start(member + 1);
        if self.is_on_one_node() && (0..size).all(|from| place(from).len() <= OWN_BUFFER_BYTES) {
            let longest = (0..size).map(|member| place(member).len()).max();
            return self.gather_short(mine, all, longest.unwrap_or(0), &place);
        }
        let own_start = start(self.context.rank());
        let own_index = map.first_index(map.own_group()) + self.levels.node.me();
        let mut missing: Vec<Contribution> = (0..size)
            .map(|index| Contribution {
                index,
                range: place(map.member_at(index)),
                offset: 0,
            })
            .collect();
        let mut batch = Vec::new();
        loop {
            let bytes = take_batch(&mut missing, &mut batch);
            let step = self.begin(bytes);
            let common = self.common_buffer(step);
            let first_at =
                |index: usize| batch.get(batch.partition_point(|part| part.index < index));
            if let Some(part) = first_at(own_index).filter(|part| part.index == own_index) {
                let from = &mine[part.range.start - own_start..part.range.end - own_start];
                common.at(part.offset, from.len()).copy_from(from);
            }
            self.join(step, || {
                self.gather_between_nodes(common, |node| {
                    first_at(map.first_index(node)).map_or(bytes, |part| part.offset)
                })
            })?;
            for Contribution { range, offset, .. } in &batch {
                common
                    .at(*offset, range.len())
                    .copy_to(&mut all[range.clone()]);
            }
            if missing.is_empty() {
                return Ok(());
            }
        }
    }

    fn gather_short(
        &self,
        mine: &[u8],
        all: &mut [u8],
        longest: usize,
        place: &impl Fn(usize) -> Range<usize>,
    ) -> Result<()> {
        let step = self.begin(longest);
        self.own_buffer(step).slice(..mine.len()).copy_from(mine);
        self.meet(step)?;
        for member in 0..self.context.size() {
            let to = &mut all[place(member)];
            self.buffer(member, step).slice(..to.len()).copy_to(to);
        }
        Ok(())
    }

    /// Completes `data`, of which each node has `start(node)..start(node + 1)`. What a position has
    /// doubles in each round.
    fn gather_between_nodes(&self, data: BytesMut, start: impl Fn(usize) -> usize) -> Result<()> {
        let doubling = &self.levels.doubling;
        let node = self.levels.map.own_group();
        if let Some(proxy) = &doubling.proxy {
            let all = self.exchange(proxy, data.slice(start(node)..start(node + 1)))?;
            data.copy_from(all);
            return Ok(());
        }
        if let Some(extra_node) = &doubling.extra_node {
            data.slice(start(node + 1)..start(node + 2))
                .copy_from(self.receive(extra_node)?);
        }
        for (round, partner) in doubling.rounds.iter().enumerate() {
            let width = 1 << round;
            let held_by = |position: usize| {
                let first = position & !(width - 1);
                start(doubling.first_node(first))..start(doubling.first_node(first + width))
            };
            let theirs = self.exchange(partner, data.slice(held_by(doubling.position)))?;
            data.slice(held_by(doubling.position ^ width))
                .copy_from(theirs);
        }
        doubling
            .extra_node
            .as_ref()
            .map_or(Ok(()), |extra_node| self.send(extra_node, data))
    }
}

/// Some of one member's contribution to a gather.
struct Contribution {
    /// The member, counting node by node.
    index: usize,
    /// Its place in the result.
    range: Range<usize>,
    /// Its place in the common buffer, once it is in a batch.
    offset: usize,
}

/// Moves up to a buffer's worth from `missing` to `batch`, evenly from the members so that all
/// links carry a share. Returns its length.
fn take_batch(missing: &mut Vec<Contribution>, batch: &mut Vec<Contribution>) -> usize {
    let piece = SHORTEST_PIECE.max(BUFFER_BYTES / missing.len());
    let mut bytes = 0;
    batch.clear();
    for Contribution { index, range, .. } in missing.iter_mut() {
        let taken = range.len().min(piece);
        if bytes + taken > BUFFER_BYTES {
            break;
        }
        batch.push(Contribution {
            index: *index,
            range: range.start..range.start + taken,
            offset: bytes,
        });
        range.start += taken;
        bytes += taken;
    }
    missing.retain(|part| !part.range.is_empty());
    bytes
}
