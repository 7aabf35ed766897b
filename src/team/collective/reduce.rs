//! Reductions and prefix sums. Operands always meet in an order fixed by the team's placement, and
//! with the earlier ranks on the left, so every rank gets the same bits on every run.

use super::node::CopyFrom;
use super::{BUFFER_BYTES, CACHE_LINE, Collective, SCAN_BUFFER_BYTES, pieces};
use crate::Result;
use farspan_accumulate::Reduction;
use farspan_strided::copy_bytes;
use std::ops::Range;
use std::slice;

/// Up to this many bytes in all the posts of a node, reading them all costs less than the further
/// step that sharing out the work needs.
const WHOLE_FOLD_BYTES: usize = 16 << 10;

/// The same where ranks share cores, and every step makes them take turns.
const CROWDED_WHOLE_FOLD_BYTES: usize = 128 << 10;

/// Leaders halve a vector while the halves are at least this long.
const SHORTEST_HALF: usize = 16 << 10;

/// An element-wise operation, on elements whose size divides a cache line.
#[derive(Clone, Copy)]
pub(super) enum Combiner {
    Plain(Reduction),
    Custom(unsafe fn(*const u8, *const u8, *mut u8, usize)),
}

impl Combiner {
    /// # Safety
    /// All three are valid for `bytes`, and `out` is either an operand or apart from it.
    unsafe fn combine(self, left: *const u8, right: *const u8, out: *mut u8, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Plain(reduction) => reduction.combine(left, right, out, bytes),
                Self::Custom(combine) => combine(left, right, out, bytes),
            }
        }
    }

    /// Combines `theirs` into `mine`, as the left operand if `theirs_first`.
    fn merge(self, mine: &mut [u8], theirs: &[u8], theirs_first: bool) {
        assert_eq!(mine.len(), theirs.len());
        let out = mine.as_mut_ptr();
        let (left, right) = match theirs_first {
            true => (theirs.as_ptr(), out.cast_const()),
            false => (out.cast_const(), theirs.as_ptr()),
        };
        // SAFETY: the slices are apart and of one length.
        unsafe { self.combine(left, right, out, theirs.len()) }
    }

    /// Combines `count` operands from left to right.
    ///
    /// # Safety
    /// As for `combine`; only the first operand may be `out`.
    unsafe fn fold(
        self,
        count: usize,
        operand: impl Fn(usize) -> *const u8,
        out: *mut u8,
        bytes: usize,
    ) {
        let mut left = operand(0);
        // SAFETY: the caller's promise.
        unsafe {
            for index in 1..count {
                self.combine(left, operand(index), out, bytes);
                left = out;
            }
            if left != out {
                copy_bytes(left, out, bytes);
            }
        }
    }
}

/// The input of a reduction, and where this rank wants the result.
pub(super) enum Operands<'a> {
    InPlace(&'a mut [u8]),
    Apart(&'a [u8], &'a mut [u8]),
    InputOnly(&'a [u8]),
}

impl Collective<'_> {
    pub(super) fn reduce(&self, combiner: Combiner, operands: Operands<'_>) -> Result<()> {
        let (bytes, input, output) = match operands {
            Operands::InPlace(data) => {
                let start = data.as_mut_ptr();
                (data.len(), start.cast_const(), Some(start))
            }
            Operands::Apart(input, output) => {
                assert_eq!(input.len(), output.len());
                (input.len(), input.as_ptr(), Some(output.as_mut_ptr()))
            }
            Operands::InputOnly(input) => (input.len(), input.as_ptr(), None),
        };
        let members = self.tiers.node.size();
        let whole_fold_bytes = match self.fabric.crowded() {
            true => CROWDED_WHOLE_FOLD_BYTES,
            false => WHOLE_FOLD_BYTES,
        };
        for piece in pieces(bytes, BUFFER_BYTES) {
            let bytes = piece.len();
            // SAFETY: the piece lies within the slices, which are borrowed for the whole call.
            unsafe {
                let input = input.add(piece.start);
                match output.map(|output| output.add(piece.start)) {
                    Some(output) if members == 1 => {
                        combiner.fold(1, |_| input, output, bytes);
                        let data = slice::from_raw_parts_mut(output, bytes);
                        self.combine_between_nodes(data, true, Some(combiner))?;
                    }
                    output if bytes * members <= whole_fold_bytes => {
                        self.reduce_whole(combiner, input, output, bytes)?;
                    }
                    output => self.reduce_in_shares(combiner, input, output, bytes)?,
                }
            }
        }
        Ok(())
    }

    /// One step: whoever needs the node's result folds all the posts.
    ///
    /// # Safety
    /// `input` and `output` are valid for `bytes`.
    unsafe fn reduce_whole(
        &self,
        combiner: Combiner,
        input: *const u8,
        output: Option<*mut u8>,
        bytes: usize,
    ) -> Result<()> {
        let node = &self.tiers.node;
        let step = self.begin(bytes);
        let common = node.common_buffer(step);
        // SAFETY: buffers hold `bytes`, and are written before their post and read after it.
        unsafe {
            let fold = |out| combiner.fold(node.size(), |from| node.buffer(from, step), out, bytes);
            copy_bytes(input, node.own_buffer(step), bytes);
            self.join(step, || {
                fold(common);
                let data = slice::from_raw_parts_mut(common, bytes);
                self.combine_between_nodes(data, true, Some(combiner))
            })?;
            match output {
                Some(output) if self.is_on_one_node() => fold(output),
                Some(output) => copy_bytes(common, output, bytes),
                None => {}
            }
        }
        Ok(())
    }

    /// Two steps: each member folds its share of all the posts into the common buffer.
    ///
    /// # Safety
    /// `input` and `output` are valid for `bytes`.
    unsafe fn reduce_in_shares(
        &self,
        combiner: Combiner,
        input: *const u8,
        output: Option<*mut u8>,
        bytes: usize,
    ) -> Result<()> {
        let node = &self.tiers.node;
        let share = self.own_share(bytes);
        // SAFETY: buffers hold `bytes`, and are written before their post and read after it. The
        // members' shares of the common buffer are apart.
        unsafe {
            let posted = self.begin(bytes);
            for others in [0..share.start, share.end..bytes] {
                let to = node.own_buffer(posted).add(others.start);
                copy_bytes(input.add(others.start), to, others.len());
            }
            self.meet(posted)?;

            let folded = self.begin(bytes);
            let common = node.common_buffer(folded);
            let operand = |from| match from == node.me() {
                true => input.add(share.start),
                false => node.buffer(from, posted).add(share.start),
            };
            combiner.fold(node.size(), operand, common.add(share.start), share.len());
            self.join(folded, || {
                let data = slice::from_raw_parts_mut(common, bytes);
                self.combine_between_nodes(data, true, Some(combiner))
            })?;
            if let Some(output) = output {
                copy_bytes(common, output, bytes);
            }
        }
        Ok(())
    }

    /// This member's part of `bytes`, in whole cache lines.
    fn own_share(&self, bytes: usize) -> Range<usize> {
        let node = &self.tiers.node;
        let share = bytes.div_ceil(node.size()).next_multiple_of(CACHE_LINE);
        bytes.min(node.me() * share)..bytes.min((node.me() + 1) * share)
    }

    /// Leaves every leader with the combined `data` of those whose data is `present`. Without a
    /// combiner at most one's is, which makes this a broadcast.
    ///
    /// Short vectors are exchanged whole along each dimension. Long ones are halved on the way out
    /// and put together on the way back, so that a corner sends less than twice their length.
    pub(super) fn combine_between_nodes(
        &self,
        data: &mut [u8],
        mut present: bool,
        combiner: Option<Combiner>,
    ) -> Result<()> {
        let cube = &self.tiers.cube;
        if let Some(host) = &cube.host {
            let result = self.exchange(host, if present { data } else { &[] })?;
            data.copy_from(result);
            return Ok(());
        }
        // Returns whether `mine` now holds data.
        let absorb = |mine: &mut [u8], present: bool, theirs: &[u8], theirs_first: bool| {
            match combiner {
                _ if theirs.is_empty() => return present,
                Some(combiner) => combiner.merge(mine, theirs, theirs_first),
                None => mine.copy_from(theirs),
            }
            true
        };
        if let Some(guest) = &cube.guest {
            present = absorb(data, present, self.receive(guest)?, false);
        }
        // Along the last dimension, halving would send as much in twice the messages.
        let halvings = (data.len() / SHORTEST_HALF).checked_ilog2().unwrap_or(0) as usize;
        let halvings = halvings.min(cube.edges.len().saturating_sub(1));
        let mut kept = 0..data.len();
        let mut halves = Vec::with_capacity(halvings);
        for (dimension, edge) in cube.edges.iter().enumerate() {
            let upper = cube.is_upper(dimension);
            let mut given = kept.clone();
            if dimension < halvings {
                let middle = kept.start + (kept.len() / 2).next_multiple_of(CACHE_LINE);
                let (low, high) = (kept.start..middle, middle..kept.end);
                (kept, given) = if upper { (high, low) } else { (low, high) };
                halves.push((edge, kept.clone(), given.clone()));
            }
            let theirs = self.exchange(edge, if present { &data[given] } else { &[] })?;
            present = absorb(&mut data[kept.clone()], present, theirs, upper);
        }
        for (edge, kept, given) in halves.into_iter().rev() {
            let theirs = self.exchange(edge, &data[kept])?;
            data[given].copy_from(theirs);
        }
        cube.guest
            .as_ref()
            .map_or(Ok(()), |guest| self.send(guest, data))
    }

    /// Replaces `data` by its sum over the earlier members, and this one too if `inclusive`.
    pub(super) fn prefix_sum(&self, sum: Combiner, data: &mut [u8], inclusive: bool) -> Result<()> {
        let mut ordered = *self;
        if let Some(by_run) = &self.engine.by_run {
            // Ranks in another call would be waiting for other peers.
            self.sync()?;
            ordered.tiers = by_run;
        }
        let buffer_bytes = match self.is_on_one_node() {
            true => BUFFER_BYTES,
            false => SCAN_BUFFER_BYTES,
        };
        pieces(data.len(), buffer_bytes / 2)
            .try_for_each(|piece| ordered.prefix_sum_piece(sum, &mut data[piece], inclusive))
    }

    /// Each member sums its share of all the posts. In the second step a member's buffer gets the
    /// sum up to and including it, and the leader's then gets the sum over the earlier nodes.
    fn prefix_sum_piece(&self, sum: Combiner, data: &mut [u8], inclusive: bool) -> Result<()> {
        let node = &self.tiers.node;
        let bytes = data.len();
        let share = self.own_share(bytes);
        // SAFETY: buffers hold what their steps asked for, and are written before their post and
        // read after it. The members' shares are apart.
        let (within_node, earlier_nodes) = unsafe {
            let posted = self.begin(bytes);
            copy_bytes(data.as_ptr(), node.own_buffer(posted), bytes);
            self.meet(posted)?;

            let summed = self.begin(2 * bytes);
            let part = |index, step| node.buffer(index, step).add(share.start);
            copy_bytes(part(0, posted), part(0, summed), share.len());
            for index in 1..node.size() {
                let (before, own) = (part(index - 1, summed), part(index, posted));
                sum.combine(before, own, part(index, summed), share.len());
            }
            let sum_through = |index| slice::from_raw_parts(node.buffer(index, summed), bytes);
            let carry = node.common_buffer(summed).add(bytes);
            self.join(summed, || {
                let carry = slice::from_raw_parts_mut(carry, bytes);
                self.sum_earlier_nodes(sum, sum_through(node.size() - 1), carry)
            })?;
            let is_first_node = self.tiers.placement.own_group() == 0;
            (
                node.me()
                    .checked_sub(usize::from(!inclusive))
                    .map(sum_through),
                (!is_first_node).then(|| slice::from_raw_parts(carry, bytes)),
            )
        };
        match (earlier_nodes, within_node) {
            (None, None) => data.fill(0),
            (Some(only), None) | (None, Some(only)) => data.copy_from(only),
            (Some(earlier_nodes), Some(within_node)) => {
                data.copy_from(earlier_nodes);
                sum.merge(data, within_node, false);
            }
        }
        Ok(())
    }

    /// Sets `carry` to the sum of the earlier nodes' `own`. The first node's is left alone.
    fn sum_earlier_nodes(&self, sum: Combiner, own: &[u8], carry: &mut [u8]) -> Result<()> {
        let cube = &self.tiers.cube;
        if let Some(host) = &cube.host {
            carry.copy_from(self.exchange(host, own)?);
            return Ok(());
        }
        let mut total = own.to_vec();
        if let Some(guest) = &cube.guest {
            sum.merge(&mut total, self.receive(guest)?, false);
        }
        let mut has_carry = false;
        for (dimension, edge) in cube.edges.iter().enumerate() {
            let theirs = self.exchange(edge, &total)?;
            let upper = cube.is_upper(dimension);
            sum.merge(&mut total, theirs, upper);
            if upper && has_carry {
                sum.merge(carry, theirs, true);
            } else if upper {
                carry.copy_from(theirs);
                has_carry = true;
            }
        }
        let Some(guest) = &cube.guest else {
            return Ok(());
        };
        total.copy_from(own);
        if has_carry {
            sum.merge(&mut total, carry, true);
        }
        self.send(guest, &total)
    }
}
