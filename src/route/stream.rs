//! The router: one context's operations, their order and their completion.

use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, Mutex, OnceLock};

use smallvec::SmallVec;

use super::group::Member;
use super::observed::Observed;
use super::peer::Peer;
use super::{Mode, Place, Route, Runtime, Target, Ticket, Transfer, shm};
use crate::memory::{AtomicOp, Shift, lock};
use crate::{Error, Result};

/// Which writes a fence covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Coverage {
    /// The program's.
    Program,
    /// The library's own too, as before memory is freed.
    Everything,
}

type Nodes = SmallVec<[u32; 16]>;

pub(crate) struct Stream {
    pub(crate) runtime: Arc<Runtime>,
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

impl Stream {
    pub(crate) fn new(runtime: &Arc<Runtime>) -> Arc<Self> {
        let observed_as = (runtime.observer.as_deref())
            .filter(|observer| observer.follows_operations())
            .map(|observer| observer.open_context());
        let stream = Arc::new(Self {
            runtime: runtime.clone(),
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

    /// Starts a transfer.
    ///
    /// # Safety
    /// Its local side is valid until the ticket is complete, and a get's is not otherwise used.
    #[inline(always)]
    pub(crate) unsafe fn submit(&self, transfer: Transfer, mode: Mode) -> Result<Ticket> {
        transfer.check()?;
        match transfer.remote.target.member.near() {
            Some(owner) if !self.runtime.takes_detour() => {
                // SAFETY: checked above, and the caller vouches for the local side.
                unsafe { shm::transfer(&transfer, owner) };
                Ok(Ticket::DONE)
            }
            // SAFETY: as above. The copy keeps the original in registers on the path above.
            _ => unsafe { self.submit_slowly(&{ transfer }, mode) },
        }
    }

    #[cold]
    unsafe fn submit_slowly(&self, transfer: &Transfer, mode: Mode) -> Result<Ticket> {
        let route = self.route(transfer, mode);
        self.admit(transfer.remote.target, route, mode)?;
        // SAFETY: as in `submit`.
        let start = || unsafe { self.dispatch(transfer, mode) };
        match self.observed().filter(|_| mode != Mode::Internal) {
            Some(observed) => observed.transfer(transfer, (route, mode), &start),
            None => start(),
        }
    }

    unsafe fn dispatch(&self, transfer: &Transfer, mode: Mode) -> Result<Ticket> {
        let target = transfer.remote.target;
        if let Some(owner) = target.member.near() {
            // SAFETY: as in `submit`.
            unsafe { shm::transfer(transfer, owner) };
            return Ok(Ticket::DONE);
        }
        if transfer.shape.bytes() == 0 && transfer.notice.is_none() {
            return Ok(Ticket::DONE);
        }
        // SAFETY: as in `submit`.
        self.with_peer(target.member.node, |peer| unsafe {
            peer.transfer(&self.runtime, transfer, mode)
        })
    }

    /// Does a put of the library's own, after which the caller awaits the target's. That one is
    /// often under way already, and would wake the server's thread if the shift started later.
    ///
    /// # Safety
    /// Its local side is valid.
    pub(crate) unsafe fn announce(&self, transfer: Transfer) -> Result<Option<Shift<'_>>> {
        if self.route(&transfer, Mode::Internal) != Route::Server {
            // SAFETY: the caller's promise, and the call blocks.
            return unsafe { self.submit(transfer, Mode::Internal) }.map(|_| None);
        }
        transfer.check()?;
        // SAFETY: as above.
        self.with_peer(transfer.remote.target.member.node, |peer| unsafe {
            peer.announce(&self.runtime, &transfer)
        })
    }

    /// The route that `transfer` would take.
    pub(crate) fn route(&self, transfer: &Transfer, mode: Mode) -> Route {
        if transfer.remote.target.member.near().is_some() {
            Route::Shm
        } else if self.runtime.goes_directly(transfer, mode) {
            Route::Rdma
        } else {
            Route::Server
        }
    }

    /// Starts an atomic. The word's previous value goes to `previous` unless that is null.
    ///
    /// # Safety
    /// `previous` is null, or valid and not otherwise used until the ticket is complete.
    #[inline(always)]
    pub(crate) unsafe fn atomic(
        &self,
        word: Place,
        op: AtomicOp,
        previous: *mut u8,
        mode: Mode,
    ) -> Result<Ticket> {
        word.check_word(op.bytes())?;
        match word.target.member.near() {
            Some(owner) if !self.runtime.takes_detour() => {
                // SAFETY: the word is checked above, and the caller vouches for `previous`.
                unsafe { shm::fetch_atomic(&op, word.address(), owner, previous) };
                Ok(Ticket::DONE)
            }
            // SAFETY: as above.
            _ => unsafe { self.atomic_slowly(&{ word }, &{ op }, previous, mode) },
        }
    }

    #[cold]
    unsafe fn atomic_slowly(
        &self,
        word: &Place,
        op: &AtomicOp,
        previous: *mut u8,
        mode: Mode,
    ) -> Result<Ticket> {
        let member = word.target.member;
        let route = member.near().map_or(Route::Server, |_| Route::Shm);
        self.admit(word.target, route, mode)?;
        let start = || match member.near() {
            Some(owner) => {
                // SAFETY: as in `atomic`.
                unsafe { shm::fetch_atomic(op, word.address(), owner, previous) };
                Ok(Ticket::DONE)
            }
            // SAFETY: as in `atomic`.
            None => self.with_peer(member.node, |peer| unsafe {
                peer.atomic(&self.runtime, word, op, previous, mode)
            }),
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
    pub(crate) fn disown(&self, ticket: Ticket) {
        if ticket != Ticket::DONE
            && let Some(observed) = self.observed()
        {
            observed.disown(ticket);
        }
    }

    /// Takes one holder off `target`, and says whether that was the last.
    pub(crate) fn release(&self, target: Target) -> Result<bool> {
        let key = target.segment.key;
        if target.member.near().is_some() {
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
                peer.fence(&self.runtime, Coverage::Program)
            })
        };
        match self.observed() {
            Some(observed) => observed.fence(Some(member.world_rank), fence),
            None => fence(),
        }
    }

    /// Completes all operations, at their targets too.
    #[inline(always)]
    pub(crate) fn fence_all(&self, coverage: Coverage) -> Result<()> {
        fence(Ordering::SeqCst);
        if self.is_busy() {
            self.fence_all_far(coverage)
        } else {
            Ok(())
        }
    }

    fn fence_all_far(&self, coverage: Coverage) -> Result<()> {
        let fence = || {
            let asked = self.each_busy(|peer| peer.start_fence(&self.runtime, coverage));
            asked.and(self.each_busy(|peer| peer.fence(&self.runtime, coverage)))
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
                let fenced = peer.fence(&self.runtime, Coverage::Everything);
                peer.disconnect();
                fenced
            });
        }
    }

    /// For when the program can fence this stream no more: lost writes would be wrong numbers.
    pub(crate) fn complete(&self) {
        if let Err(error) = self.fence_all(Coverage::Everything)
            && self.runtime.check_running().is_ok()
        {
            self.runtime
                .boot
                .abort(&format!("while completing a dropped context: {error}"));
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.complete();
        if let Some(observed) = self.observed() {
            observed.observer.close_context(observed.context);
        }
        lock(&self.runtime.streams).retain(|stream| !std::ptr::eq(stream.as_ptr(), self));
    }
}
