//! A blocking fetch-add on another node, which may share a request with those of its neighbours.

use std::time::{Duration, Instant};

use super::request::Request;
use super::router::Router;
use super::select::Lane;
use super::server::protocol::WordOp;
use super::{Mode, Rmw};
use crate::memory::combining::{CombiningRank, Record};
use crate::memory::{AtomicKind, Doorbell};
use crate::progress::Wakeup;
use crate::{Error, Result};

/// After this long a fetch-add that no neighbour has claimed is sent in any case.
const PATIENCE: Duration = Duration::from_millis(100);

struct FetchAdd<'a> {
    router: &'a Router,
    rmw: &'a Rmw<'a, 'static>,
}

impl Router {
    /// Carries out the blocking `rmw` on another node if it can be combined, and says whether it did.
    pub(super) fn combine(&self, rmw: &Rmw<'_, 'static>) -> Result<bool> {
        let (runtime, member) = (&self.runtime, rmw.word.target.member);
        // A neighbour's request would not follow this context's writes.
        if rmw.op.kind != AtomicKind::Add
            || rmw.previous.is_null()
            || runtime.topology.neighbours().len() <= FetchAdd::IN_FLIGHT
            || self.outstanding.has_unconfirmed_writes(runtime, member)
        {
            return Ok(false);
        }
        let WordOp { key, offset, op } = WordOp::new(&rmw.word, rmw.op);
        let rank_and_width = u64::from(member.world_rank) << 1 | u64::from(op.wide);
        let word = [rank_and_width, bytemuck::cast(key), offset as u64];
        let previous = FetchAdd { router: self, rmw }.fetch_add(word, op.operand)?;
        rmw.deliver(previous);
        Ok(true)
    }
}

impl CombiningRank for FetchAdd<'_> {
    type Error = Error;
    /// With one, a round trip would pass between a reply and the next request's arrival.
    const IN_FLIGHT: usize = 2;

    fn place(&self) -> (usize, usize) {
        let runtime = &self.router.runtime;
        (
            runtime.waiter.local_index,
            runtime.topology.neighbours().len(),
        )
    }

    fn record(&self, rank: usize) -> (&Record, &Doorbell) {
        let block = self.router.runtime.arena.block(rank);
        (&block.fetch_add, &block.doorbell)
    }

    fn wait(&self, mut ready: impl FnMut(bool) -> bool) {
        let (rank, started) = (self.rmw.word.target.member.world_rank, Instant::now());
        let what = || format!("a neighbour's fetch-add on rank {rank}, which its own has joined");
        let ready = || ready(started.elapsed() > PATIENCE);
        (self
            .router
            .runtime
            .waiter
            .until(Wakeup::Doorbell, &what, ready))
        .expect("an interrupt of this kind of wait ends the job");
    }

    fn send(&self, operand: u64) -> Result<u64> {
        let (Self { router, rmw }, mut wide, mut narrow) = (self, 0_u64, 0_u32);
        let mut sum = Rmw { ..**rmw };
        sum.op.operand = operand;
        // The request blocks, so it is complete or dropped before these are read.
        sum.previous = match sum.op.wide {
            true => (&raw mut wide).cast(),
            false => (&raw mut narrow).cast(),
        };
        let (member, requests) = (rmw.word.target.member, &mut [Request::atomic(&sum)]);
        let way = (Lane::Small, Mode::Blocking);
        (router.outstanding).issue(&router.runtime, member, way, requests)?;
        Ok(wide | u64::from(narrow))
    }

    fn failure(&self) -> Error {
        let (runtime, node) = (&self.router.runtime, self.rmw.word.target.member.node);
        let cause = "a neighbour's request failed, which carried this rank's fetch-add";
        runtime.network().link_error(node as usize, cause)
    }
}
