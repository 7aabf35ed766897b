//! The router: one context's operations, their order and their completion.

use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, Mutex, OnceLock};

use smallvec::SmallVec;

use super::group::Member;
use super::observed::Observed;
use super::peer::Peer;
use super::{Mode, Rmw, Route, Runtime, Target, Ticket, Transfer, shm};
use crate::memory::{Shift, lock};
use crate::{Error, Result};

/// Which writes a fence covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FenceScope {
    /// The program's.
    Program,
    /// The library's own too, as before memory is freed.
    Everything,
}

type Nodes = SmallVec<[u32; 16]>;

pub(crate) struct Router {
    pub(crate) runtime: Arc<Runtime>,
    /// Where the job's arena is mapped. A target in another arena belongs to another job.
    arena: usize,
    /// By node, connected on first use.
    peers: Box<[OnceLock<Box<Mutex<Peer>>>]>,
    /// The nodes with unfinished operations, so that a fence costs nothing for the others.
    /// A node joins and leaves only while its peer is locked.
    busy: Mutex<Nodes>,
    /// Always set while the stream is observed, so that waits and fences leave the inlined path.
    any_busy: AtomicBool,
    /// The observer's number for it, if that follows operations.
    observed_as: Option<u32>,
}

impl Router {
    pub(crate) fn new(runtime: &Arc<Runtime>) -> Arc<Self> {
        let observed_as = (runtime.observer.as_deref())
            .filter(|observer| observer.follows_operations())
            .map(|observer| observer.open_context());
        let stream = Arc::new(Self {
            runtime: runtime.clone(),
            arena: runtime.arena.base().addr(),
            peers: runtime
                .topology
                .nodes
                .iter()
                .map(|_| OnceLock::new())
                .collect(),
            busy: Mutex::default(),
            any_busy: AtomicBool::new(observed_as.is_some()),
            observed_as,
        });
        lock(&runtime.streams).push(Arc::downgrade(&stream));
        stream
    }

    fn observed(&self) -> Option<Observed<'_>> {
        Some(Observed {
            context: self.observed_as?,
            observer: self.runtime.observer.as_deref()?,
            stream: self,
        })
    }

    /// Whether an operation on `target` can skip the counters, the observer and `admit`.
    #[inline(always)]
    fn is_plain(&self, target: &Target) -> bool {
        target.arena.addr() == self.arena && !self.runtime.takes_detour()
    }

    /// Starts a transfer.
    #[inline(always)]
    pub(crate) fn submit(&self, transfer: Transfer<'_, 'static>, mode: Mode) -> Result<Ticket> {
        if self.is_plain(&transfer.remote.target) && shm::transfer(&transfer) {
            return Ok(Ticket::DONE);
        }
        // The copy keeps the original in registers on the path above.
        self.submit_slowly(&Transfer { ..transfer }, mode)
    }

    /// Carries out a transfer in a `mode` that blocks.
    #[inline(always)]
    pub(crate) fn run(&self, transfer: Transfer, mode: Mode) -> Result<()> {
        assert!(mode.blocks());
        // SAFETY: a blocking call is done with its buffer when it returns, even with an error.
        self.submit(unsafe { transfer.lend() }, mode).map(drop)
    }

    #[cold]
    fn submit_slowly(&self, transfer: &Transfer<'_, 'static>, mode: Mode) -> Result<Ticket> {
        let route = self.route(transfer, mode);
        self.admit(transfer.remote.target, route, mode)?;
        let start = || self.dispatch(transfer, mode);
        match self.observed().filter(|_| mode != Mode::Internal) {
            Some(observed) => observed.transfer(transfer, (route, mode), &start),
            None => start(),
        }
    }

    fn dispatch(&self, transfer: &Transfer<'_, 'static>, mode: Mode) -> Result<Ticket> {
        if shm::transfer(transfer) || transfer.shape.bytes() == 0 && transfer.signal.is_none() {
            return Ok(Ticket::DONE);
        }
        // SAFETY: the transfer is valid, and its local side is lent until it is complete.
        self.with_peer(transfer.remote.target.member.node, |peer| unsafe {
            peer.transfer(&self.runtime, transfer, mode)
        })
    }

    /// Does a put of the library's own, after which the caller awaits the target's. That one is
    /// often under way already, and would wake the server's thread if the shift started later.
    pub(crate) fn announce(&self, transfer: Transfer) -> Result<Option<Shift<'_>>> {
        if self.route(&transfer, Mode::Internal) != Route::Server {
            return self.run(transfer, Mode::Internal).map(|()| None);
        }
        // SAFETY: the transfer is valid, and the call blocks.
        self.with_peer(transfer.remote.target.member.node, |peer| unsafe {
            peer.announce(&self.runtime, &transfer)
        })
    }

    /// The route that `transfer` would take.
    pub(crate) fn route(&self, transfer: &Transfer, mode: Mode) -> Route {
        if transfer.remote.target.member.block().is_some() {
            Route::Shm
        } else if self.runtime.goes_directly(transfer, mode) {
            Route::Rdma
        } else {
            Route::Server
        }
    }

    /// Starts an atomic.
    #[inline(always)]
    pub(crate) fn submit_rmw(&self, rmw: Rmw<'_, 'static>, mode: Mode) -> Result<Ticket> {
        if self.is_plain(&rmw.word.target) && shm::rmw(&rmw) {
            return Ok(Ticket::DONE);
        }
        self.submit_rmw_slowly(&Rmw { ..rmw }, mode)
    }

    /// Carries out an atomic in a `mode` that blocks.
    #[inline(always)]
    pub(crate) fn run_rmw(&self, rmw: Rmw, mode: Mode) -> Result<()> {
        assert!(mode.blocks());
        // SAFETY: a blocking call is done with its buffer when it returns, even with an error.
        self.submit_rmw(unsafe { rmw.lend() }, mode).map(drop)
    }

    #[cold]
    fn submit_rmw_slowly(&self, rmw: &Rmw<'_, 'static>, mode: Mode) -> Result<Ticket> {
        let (word, op, previous) = (&rmw.word, &rmw.op, rmw.previous);
        let member = word.target.member;
        let route = member.block().map_or(Route::Server, |_| Route::Shm);
        self.admit(word.target, route, mode)?;
        let start = || {
            if shm::rmw(rmw) {
                return Ok(Ticket::DONE);
            }
            // SAFETY: the word is valid, and `previous` is lent until the atomic is complete.
            self.with_peer(member.node, |peer| unsafe {
                peer.atomic(&self.runtime, word, op, previous, mode)
            })
        };
        match self.observed().filter(|_| mode != Mode::Internal) {
            Some(observed) => {
                observed.atomic((word, op, !previous.is_null()), (route, mode), &start)
            }
            None => start(),
        }
    }

    /// Says that the write of `ticket` has copied its buffer, which the race checker then ignores.
    #[inline(always)]
    pub(crate) fn mark_copied(&self, ticket: Ticket) {
        if ticket != Ticket::DONE
            && let Some(observed) = self.observed()
        {
            observed.mark_copied(ticket);
        }
    }

    /// Takes one holder off `target`, and says whether that was the last.
    pub(crate) fn release(&self, target: Target) -> Result<bool> {
        let key = target.segment.key;
        if target.member.block().is_some() {
            return Ok(self
                .runtime
                .arena
                .table()
                .release(key)
                .expect("a held allocation is live"));
        }
        self.with_peer(target.member.node, |peer| peer.release(&self.runtime, key))
    }

    #[cold]
    fn admit(&self, target: Target, route: Route, mode: Mode) -> Result<()> {
        self.runtime.check_running()?;
        if target.arena != self.runtime.arena.base() {
            return Err(Error::invalid(
                "the window belongs to another job than the context",
            ));
        }
        if mode != Mode::Internal {
            self.runtime.counters.operation(route);
        }
        Ok(())
    }

    fn with_peer<R>(&self, node: u32, run: impl FnOnce(&mut Peer) -> Result<R>) -> Result<R> {
        let new = || Box::new(Mutex::new(Peer::new(node as usize)));
        let mut peer = lock(self.peers[node as usize].get_or_init(new));
        let was_idle = peer.is_idle();
        let outcome = run(&mut peer);
        if peer.is_idle() != was_idle {
            let mut busy = lock(&self.busy);
            if was_idle {
                busy.push(node);
            } else {
                busy.retain(|other| *other != node);
            }
            let detour = !busy.is_empty() || self.observed_as.is_some();
            self.any_busy.store(detour, Ordering::Release);
        }
        outcome
    }

    /// Visits every busy peer, even after an error: no buffer may stay in use.
    fn each_busy(&self, mut visit: impl FnMut(&mut Peer) -> Result<()>) -> Result<()> {
        let nodes = lock(&self.busy).clone();
        let mut outcome = Ok(());
        for node in nodes {
            outcome = outcome.and(self.with_peer(node, &mut visit));
        }
        outcome
    }

    #[inline(always)]
    fn is_busy(&self) -> bool {
        self.any_busy.load(Ordering::Acquire)
    }

    pub(super) fn has_busy_peers(&self) -> bool {
        !lock(&self.busy).is_empty()
    }

    /// Runs `step` on the peer of `node`, if there has been one.
    fn with_used_peer<R: Default>(
        &self,
        node: u32,
        step: impl FnOnce(&mut Peer) -> Result<R>,
    ) -> Result<R> {
        match self.peers[node as usize].get() {
            Some(_) => self.with_peer(node, step),
            None => Ok(R::default()),
        }
    }

    /// A ticket for all operations on `node` so far.
    pub(super) fn latest(&self, node: u32) -> Result<Ticket> {
        self.with_used_peer(node, |peer| Ok(peer.latest()))
    }

    /// Waits until the buffers of `ticket` are reusable.
    #[inline(always)]
    pub(crate) fn wait(&self, ticket: Ticket) -> Result<()> {
        if ticket == Ticket::DONE || !self.is_busy() {
            Ok(())
        } else {
            self.wait_far(ticket)
        }
    }

    fn wait_far(&self, ticket: Ticket) -> Result<()> {
        match self.observed() {
            Some(observed) => observed.wait(ticket, None, || {
                self.wait_on_peers(observed.translate(ticket)?)
            }),
            None => self.wait_on_peers(ticket),
        }
    }

    fn wait_on_peers(&self, ticket: Ticket) -> Result<()> {
        if ticket == Ticket::DONE {
            return Ok(());
        }
        if ticket.node() < self.peers.len() {
            return self.with_peer(ticket.node() as u32, |peer| {
                peer.wait(&self.runtime, ticket)
            });
        }
        // Sending to all before waiting for any lets the nodes work at the same time.
        let sent = self.each_busy(|peer| peer.test(&self.runtime, Ticket::ALL).map(drop));
        sent.and(self.each_busy(|peer| peer.wait(&self.runtime, Ticket::ALL)))
    }

    /// Whether `wait` would return at once. It also moves the operations along.
    #[inline]
    pub(crate) fn test(&self, ticket: Ticket) -> Result<bool> {
        if ticket == Ticket::DONE || !self.is_busy() {
            return Ok(true);
        }
        let Some(observed) = self.observed() else {
            return self.test_on_peers(ticket);
        };
        let complete = self.test_on_peers(observed.translate(ticket)?)?;
        if complete {
            observed.completed(ticket);
        }
        Ok(complete)
    }

    fn test_on_peers(&self, ticket: Ticket) -> Result<bool> {
        if ticket == Ticket::DONE {
            return Ok(true);
        }
        if ticket.node() < self.peers.len() {
            return self.with_peer(ticket.node() as u32, |peer| {
                peer.test(&self.runtime, ticket)
            });
        }
        let mut complete = true;
        self.each_busy(|peer| {
            peer.test(&self.runtime, Ticket::ALL)
                .map(|done| complete &= done)
        })?;
        Ok(complete)
    }

    /// Waits until the buffers of all operations on `member` are reusable.
    #[inline]
    pub(crate) fn wait_member(&self, member: &Member) -> Result<()> {
        if !self.is_busy() {
            return Ok(());
        }
        let wait = || self.wait_on_node(member.node);
        match self.observed() {
            Some(observed) => observed.wait(Ticket::ALL, Some(member.world_rank), wait),
            None => wait(),
        }
    }

    pub(super) fn wait_on_node(&self, node: u32) -> Result<()> {
        self.with_used_peer(node, |peer| peer.wait(&self.runtime, Ticket::ALL))
    }

    /// Sends the writes that wait for company, as must be done before waiting for another rank.
    #[inline]
    pub(crate) fn flush(&self) -> Result<()> {
        if self.is_busy() {
            self.each_busy(|peer| peer.flush(&self.runtime))
        } else {
            Ok(())
        }
    }

    /// Completes all operations on `member`, at the target too.
    #[inline(always)]
    pub(crate) fn fence(&self, member: &Member) -> Result<()> {
        fence(Ordering::SeqCst);
        if self.is_busy() {
            self.fence_far(member)
        } else {
            Ok(())
        }
    }

    fn fence_far(&self, member: &Member) -> Result<()> {
        let fence = || {
            self.with_used_peer(member.node, |peer| {
                peer.fence(&self.runtime, FenceScope::Program)
            })
        };
        match self.observed() {
            Some(observed) => observed.fence(Some(member.world_rank), fence),
            None => fence(),
        }
    }

    /// Completes all operations, at their targets too.
    #[inline(always)]
    pub(crate) fn fence_all(&self, scope: FenceScope) -> Result<()> {
        fence(Ordering::SeqCst);
        if self.is_busy() {
            self.fence_all_far(scope)
        } else {
            Ok(())
        }
    }

    fn fence_all_far(&self, scope: FenceScope) -> Result<()> {
        let fence = || {
            let asked = self.each_busy(|peer| peer.start_fence(&self.runtime, scope));
            asked.and(self.each_busy(|peer| peer.fence(&self.runtime, scope)))
        };
        match self.observed() {
            Some(observed) => observed.fence(None, fence),
            None => fence(),
        }
    }

    /// Closes the connections for good, at the end of the job.
    pub(super) fn disconnect(&self) {
        for node in (0..self.peers.len()).filter(|&node| self.peers[node].get().is_some()) {
            let _ = self.with_peer(node as u32, |peer| {
                // Another thread may have started something since the job's last fence.
                let fenced = peer.fence(&self.runtime, FenceScope::Everything);
                peer.disconnect();
                fenced
            });
        }
    }

    /// For when the program can fence this stream no more: lost writes would be wrong numbers.
    pub(crate) fn complete(&self) {
        if let Err(error) = self.fence_all(FenceScope::Everything)
            && self.runtime.check_running().is_ok()
        {
            self.runtime
                .boot
                .abort(&format!("while completing a dropped context: {error}"));
        }
    }
}

impl Drop for Router {
    fn drop(&mut self) {
        self.complete();
        if let Some(observed) = self.observed() {
            observed.observer.close_context(observed.context);
        }
        lock(&self.runtime.streams).retain(|stream| !std::ptr::eq(stream.as_ptr(), self));
    }
}
