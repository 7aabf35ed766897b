//! Reductions and prefix sums. Operands always meet in an order fixed by the team's placement, and
//! with the earlier ranks on the left, so every rank gets the same bits on every run.

use super::{BUFFER_BYTES, CACHE_LINE, Phase, SCAN_BUFFER_BYTES, pieces};
use crate::Result;
use crate::access::{Bytes, BytesMut, Combiner};
use std::ops::Range;

/// Up to this many bytes in all the posts of a node, reading them all costs less than the further
/// step that sharing out the work needs.
const WHOLE_FOLD_BYTES: usize = 16 << 10;

/// The same where ranks share cores, and every step makes them take turns.
const CROWDED_WHOLE_FOLD_BYTES: usize = 128 << 10;

/// Leaders halve a vector while the halves are at least this long.
const SHORTEST_HALF: usize = 16 << 10;

impl Combiner {
    /// Combines `theirs` into `mine`, as the left operand if `theirs_first`.
    fn merge(self, mine: BytesMut, theirs: Bytes, theirs_first: bool) {
        match theirs_first {
            true => self.combine(theirs, mine.into(), mine),
            false => self.combine(mine.into(), theirs, mine),
        }
    }

    /// Combines `count` operands from left to right. Only the first may be `out`.
    fn fold<'a>(self, count: usize, operand: impl Fn(usize) -> Bytes<'a>, out: BytesMut<'a>) {
        let mut left = operand(0);
        for index in 1..count {
            self.combine(left, operand(index), out);
            left = out.into();
        }
        if left.as_ptr() != out.as_ptr() {
            out.copy_from(left);
        }
    }
}

impl Phase<'_> {
    /// Combines the members' `input` into the `output` of those that have one. It may be `input`.
    pub(super) fn reduce(
        &self,
        combiner: Combiner,
        input: Bytes,
        output: Option<BytesMut>,
    ) -> Result<()> {
        let members = self.levels.node.size();
        let whole_fold_bytes = match self.context.runtime().topology.crowded {
            true => CROWDED_WHOLE_FOLD_BYTES,
            false => WHOLE_FOLD_BYTES,
        };
        for piece in pieces(input.len(), BUFFER_BYTES) {
            let input = input.slice(piece.clone());
            match output.map(|output| output.slice(piece)) {
                Some(output) if members == 1 => {
                    combiner.fold(1, |_| input, output);
                    self.combine_between_nodes(output, true, Some(combiner))?;
                }
                output if input.len() * members <= whole_fold_bytes => {
                    self.reduce_whole(combiner, input, output)?;
                }
                output => self.reduce_in_shares(combiner, input, output)?,
            }
        }
        Ok(())
    }

    /// One step: whoever needs the node's result folds all the posts.
    fn reduce_whole(
        &self,
        combiner: Combiner,
        input: Bytes,
        output: Option<BytesMut>,
    ) -> Result<()> {
        let (members, step) = (self.levels.node.size(), self.begin(input.len()));
        let fold = |out| combiner.fold(members, |from| self.buffer(from, step).into(), out);
        self.own_buffer(step).copy_from(input);
        self.join(step, || {
            fold(self.common_buffer(step));
            self.combine_between_nodes(self.common_buffer(step), true, Some(combiner))
        })?;
        match output {
            Some(output) if self.is_on_one_node() => fold(output),
            Some(output) => output.copy_from(self.common_buffer(step)),
            None => {}
        }
        Ok(())
    }

    /// Two steps: each member folds its share of all the posts into the common buffer.
    fn reduce_in_shares(
        &self,
        combiner: Combiner,
        input: Bytes,
        output: Option<BytesMut>,
    ) -> Result<()> {
        let (node, bytes) = (&self.levels.node, input.len());
        let (share, posted) = (self.own_share(bytes), self.begin(bytes));
        for others in [0..share.start, share.end..bytes] {
            let to = self.own_buffer(posted).slice(others.clone());
            to.copy_from(input.slice(others));
        }
        self.meet(posted)?;

        let folded = self.begin(bytes);
        let common = self.common_buffer(folded);
        let operand = |from| match from == node.me() {
            true => input.slice(share.clone()),
            false => self.buffer(from, posted).slice(share.clone()).into(),
        };
        combiner.fold(node.size(), operand, common.slice(share.clone()));
        self.join(folded, || {
            self.combine_between_nodes(common, true, Some(combiner))
        })?;
        if let Some(output) = output {
            output.copy_from(common);
        }
        Ok(())
    }

    /// This member's part of `bytes`, in whole cache lines.
    fn own_share(&self, bytes: usize) -> Range<usize> {
        let node = &self.levels.node;
        let share = bytes.div_ceil(node.size()).next_multiple_of(CACHE_LINE);
        bytes.min(node.me() * share)..bytes.min((node.me() + 1) * share)
    }

    /// Leaves every leader with the combined `data` of those whose data is `present`. Without a
    /// combiner at most one's is, which makes this a broadcast.
    ///
    /// Short vectors are exchanged whole in each round. Long ones are halved on the way out
    /// and put together on the way back, so that a position sends less than twice their length.
    pub(super) fn combine_between_nodes<'b>(
        &self,
        data: BytesMut<'b>,
        mut present: bool,
        combiner: Option<Combiner>,
    ) -> Result<()> {
        let doubling = &self.levels.doubling;
        let offer =
            |data: BytesMut<'b>, present| data.slice(..if present { data.len() } else { 0 });
        if let Some(proxy) = &doubling.proxy {
            data.copy_from(self.exchange(proxy, offer(data, present))?);
            return Ok(());
        }
        // Returns whether `mine` now holds data.
        let absorb = |mine: BytesMut, present: bool, theirs: Bytes, theirs_first: bool| {
            match combiner {
                _ if theirs.len() == 0 => return present,
                Some(combiner) => combiner.merge(mine, theirs, theirs_first),
                None => mine.copy_from(theirs),
            }
            true
        };
        if let Some(extra_node) = &doubling.extra_node {
            present = absorb(data, present, self.receive(extra_node)?, false);
        }
        // In the last round, halving would send as much in twice the messages.
        let halvings = (data.len() / SHORTEST_HALF).checked_ilog2().unwrap_or(0) as usize;
        let halvings = halvings.min(doubling.rounds.len().saturating_sub(1));
        let mut kept = 0..data.len();
        let mut halves = Vec::with_capacity(halvings);
        for (round, partner) in doubling.rounds.iter().enumerate() {
            let upper = doubling.is_upper(round);
            let mut given = kept.clone();
            if round < halvings {
                let middle = kept.start + (kept.len() / 2).next_multiple_of(CACHE_LINE);
                let (low, high) = (kept.start..middle, middle..kept.end);
                (kept, given) = if upper { (high, low) } else { (low, high) };
                halves.push((partner, kept.clone(), given.clone()));
            }
            let theirs = self.exchange(partner, offer(data.slice(given), present))?;
            present = absorb(data.slice(kept.clone()), present, theirs, upper);
        }
        for (partner, kept, given) in halves.into_iter().rev() {
            let theirs = self.exchange(partner, data.slice(kept))?;
            data.slice(given).copy_from(theirs);
        }
        doubling
            .extra_node
            .as_ref()
            .map_or(Ok(()), |extra_node| self.send(extra_node, data))
    }

    /// Replaces `data` by its sum over the earlier members, and this one too if `inclusive`.
    pub(super) fn prefix_sum(&self, sum: Combiner, data: &mut [u8], inclusive: bool) -> Result<()> {
        let mut ordered = *self;
        if let Some(by_run) = &self.schedule.by_run {
            // Ranks in another call would be waiting for other peers.
            self.sync()?;
            ordered.levels = by_run;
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
        let node = &self.levels.node;
        let bytes = data.len();
        let share = self.own_share(bytes);
        let posted = self.begin(bytes);
        self.own_buffer(posted).copy_from(&*data);
        self.meet(posted)?;

        let summed = self.begin(2 * bytes);
        let part = |index, step| self.buffer(index, step).slice(share.clone());
        part(0, summed).copy_from(part(0, posted));
        for index in 1..node.size() {
            let (before, own) = (part(index - 1, summed), part(index, posted));
            sum.combine(before.into(), own.into(), part(index, summed));
        }
        let sum_through = |index| Bytes::from(self.buffer(index, summed).slice(..bytes));
        let carry = self.common_buffer(summed).slice(bytes..);
        self.join(summed, || {
            self.sum_earlier_nodes(sum, sum_through(node.size() - 1), carry)
        })?;
        let earlier_nodes = (self.levels.map.own_group() != 0).then_some(carry.into());
        let within_node = node
            .me()
            .checked_sub(usize::from(!inclusive))
            .map(sum_through);
        match (earlier_nodes, within_node) {
            (None, None) => data.fill(0),
            (Some(only), None) | (None, Some(only)) => only.copy_to(data),
            (Some(earlier_nodes), Some(within_node)) => {
                sum.combine(earlier_nodes, within_node, data.into());
            }
        }
        Ok(())
    }

    /// Sets `carry` to the sum of the earlier nodes' `own`. The first node's is left alone.
    fn sum_earlier_nodes(&self, sum: Combiner, own: Bytes, carry: BytesMut) -> Result<()> {
        let doubling = &self.levels.doubling;
        if let Some(proxy) = &doubling.proxy {
            carry.copy_from(self.exchange(proxy, own)?);
            return Ok(());
        }
        let mut total = Vec::new();
        own.append_to(&mut total);
        let total = BytesMut::from(&mut total[..]);
        if let Some(extra_node) = &doubling.extra_node {
            sum.merge(total, self.receive(extra_node)?, false);
        }
        let mut has_carry = false;
        for (round, partner) in doubling.rounds.iter().enumerate() {
            let theirs = self.exchange(partner, total)?;
            let upper = doubling.is_upper(round);
            sum.merge(total, theirs, upper);
            if upper && has_carry {
                sum.merge(carry, theirs, true);
            } else if upper {
                carry.copy_from(theirs);
                has_carry = true;
            }
        }
        let Some(extra_node) = &doubling.extra_node else {
            return Ok(());
        };
        total.copy_from(own);
        if has_carry {
            sum.merge(total, carry.into(), true);
        }
        self.send(extra_node, total)
    }
}
