//! Broadcast and gather: collectives that give every member the same bytes unchanged.

use super::node::CopyFrom;
use super::{BUFFER_BYTES, Collective, pieces};
use crate::Result;
use farspan_strided::copy_bytes;
use std::ops::Range;
use std::slice;

/// Up to here, data for one node stays in its owner's buffer, beside the flag. Longer data goes
/// through the common buffer, so that a rank maps few of its neighbours' pages.
const OWN_BUFFER_BYTES: usize = 1 << 10;

/// A gather takes at least this much from a member in a step, and fewer members if need be.
const SHORTEST_PIECE: usize = 1 << 10;

impl Collective<'_> {
    pub(super) fn broadcast(&self, root: usize, data: &mut [u8]) -> Result<()> {
        let node = &self.tiers.node;
        let is_root = root == self.fabric.rank();
        let root_index = node.index_of(root);
        for piece in pieces(data.len(), BUFFER_BYTES) {
            let data = &mut data[piece];
            let bytes = data.len();
            // The exchange writes its buffer, and a C program's root may give a read-only one.
            if node.size() == 1 && !is_root {
                self.combine_between_nodes(data, false, None)?;
                continue;
            }
            let step = self.begin(bytes);
            let buffer = match root_index {
                Some(index) if self.is_on_one_node() && bytes <= OWN_BUFFER_BYTES => {
                    node.buffer(index, step)
                }
                _ => node.common_buffer(step),
            };
            // SAFETY: the buffer holds `bytes`. The root writes it before its post, the leader
            // after all posts, and the others read it after the step.
            unsafe {
                if is_root {
                    copy_bytes(data.as_ptr(), buffer, bytes);
                }
                self.join(step, || {
                    let data = slice::from_raw_parts_mut(buffer, bytes);
                    self.combine_between_nodes(data, root_index.is_some(), None)
                })?;
                if !is_root {
                    copy_bytes(buffer, data.as_mut_ptr(), bytes);
                }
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
        let placement = &self.tiers.placement;
        let size = self.fabric.size();
        let place = |member: usize| start(member)..start(member + 1);
        if self.is_on_one_node() && (0..size).all(|from| place(from).len() <= OWN_BUFFER_BYTES) {
            let longest = (0..size).map(|member| place(member).len()).max();
            return self.gather_short(mine, all, longest.unwrap_or(0), &place);
        }
        let own_start = start(self.fabric.rank());
        let own_seat = placement.first_seat(placement.own_group()) + self.tiers.node.me();
        let mut missing: Vec<Part> = (0..size)
            .map(|seat| Part {
                seat,
                range: place(placement.member_at(seat)),
                offset: 0,
            })
            .collect();
        let mut batch = Vec::new();
        loop {
            let bytes = take_batch(&mut missing, &mut batch);
            let step = self.begin(bytes);
            let common = self.tiers.node.common_buffer(step);
            let first_at = |seat: usize| batch.get(batch.partition_point(|part| part.seat < seat));
            // SAFETY: the parts are apart, and within the buffer's `bytes`. Members write theirs
            // before their posts, and the leader the rest after; all read after the step.
            let gathered = unsafe {
                if let Some(part) = first_at(own_seat).filter(|part| part.seat == own_seat) {
                    let from = &mine[part.range.start - own_start..part.range.end - own_start];
                    copy_bytes(from.as_ptr(), common.add(part.offset), from.len());
                }
                self.join(step, || {
                    self.gather_between_nodes(slice::from_raw_parts_mut(common, bytes), |node| {
                        first_at(placement.first_seat(node)).map_or(bytes, |part| part.offset)
                    })
                })?;
                slice::from_raw_parts(common, bytes)
            };
            for Part { range, offset, .. } in &batch {
                all[range.clone()].copy_from(&gathered[*offset..][..range.len()]);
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
        let node = &self.tiers.node;
        assert!(mine.len() <= longest);
        let step = self.begin(longest);
        // SAFETY: the buffer holds `longest`, and is not yet posted.
        unsafe { copy_bytes(mine.as_ptr(), node.own_buffer(step), mine.len()) };
        self.meet(step)?;
        for member in 0..node.size() {
            let to = &mut all[place(member)];
            // SAFETY: the buffer holds `longest`, and is posted.
            unsafe { copy_bytes(node.buffer(member, step), to.as_mut_ptr(), to.len()) };
        }
        Ok(())
    }

    /// Completes `data`, of which each node has `start(node)..start(node + 1)`. What a corner has
    /// doubles along each dimension.
    fn gather_between_nodes(&self, data: &mut [u8], start: impl Fn(usize) -> usize) -> Result<()> {
        let cube = &self.tiers.cube;
        let node = self.tiers.placement.own_group();
        if let Some(host) = &cube.host {
            let all = self.exchange(host, &data[start(node)..start(node + 1)])?;
            data.copy_from(all);
            return Ok(());
        }
        if let Some(guest) = &cube.guest {
            data[start(node + 1)..start(node + 2)].copy_from(self.receive(guest)?);
        }
        for (dimension, edge) in cube.edges.iter().enumerate() {
            let width = 1 << dimension;
            let held_by = |corner: usize| {
                let first = corner & !(width - 1);
                start(cube.first_node(first))..start(cube.first_node(first + width))
            };
            let theirs = self.exchange(edge, &data[held_by(cube.corner)])?;
            data[held_by(cube.corner ^ width)].copy_from(theirs);
        }
        cube.guest
            .as_ref()
            .map_or(Ok(()), |guest| self.send(guest, data))
    }
}

/// Some of one member's contribution to a gather.
struct Part {
    seat: usize,
    /// Its place in the result.
    range: Range<usize>,
    /// Its place in the common buffer, once it is in a batch.
    offset: usize,
}

/// Moves up to a buffer's worth from `missing` to `batch`, evenly from the members so that all
/// links carry a share. Returns its length.
fn take_batch(missing: &mut Vec<Part>, batch: &mut Vec<Part>) -> usize {
    let piece = SHORTEST_PIECE.max(BUFFER_BYTES / missing.len());
    let mut bytes = 0;
    batch.clear();
    for Part { seat, range, .. } in missing.iter_mut() {
        let taken = range.len().min(piece);
        if bytes + taken > BUFFER_BYTES {
            break;
        }
        batch.push(Part {
            seat: *seat,
            range: range.start..range.start + taken,
            offset: bytes,
        });
        range.start += taken;
        bytes += taken;
    }
    missing.retain(|part| !part.range.is_empty());
    bytes
}
