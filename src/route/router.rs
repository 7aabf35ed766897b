//! The router: it takes one context's operations down their routes, and completes them.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::task::Waker;

use super::group::Member;
use super::observed::Observed;
use super::order::{Coverage, Outstanding};
use super::region::{Payload, Region};
use super::release::freed;
use super::request::Request;
use super::select::Lane;
use super::server::protocol::{ShortWrite, Task, WordOp};
use super::{Mode, Rmw, Route, Runtime, Target, Ticket, Tickets, Transfer, shm};
use crate::memory::Key;
use crate::progress::{Poll, Wakeup};
use crate::{Error, Result};

pub(crate) struct Router {
    pub(crate) runtime: Arc<Runtime>,
    /// Where the job's arena is mapped. A target in another arena belongs to another job.
    arena: usize,
    pub(super) outstanding: Outstanding,
    /// The observer's number for this context, if that follows operations.
    observed_as: Option<u32>,
}

impl Router {
    pub(crate) fn new(runtime: &Arc<Runtime>) -> Arc<Self> {
        let observer = runtime.observer.as_deref();
        let observer = observer.filter(|observer| observer.follows_operations());
        Arc::new(Self {
            runtime: runtime.clone(),
            arena: runtime.arena.base().addr(),
            outstanding: Outstanding::default(),
            observed_as: observer.map(|observer| observer.open_context()),
        })
    }

    fn observed(&self) -> Option<Observed<'_>> {
        Some(Observed {
            context: self.observed_as?,
            observer: self.runtime.observer.as_deref()?,
            router: self,
        })
    }

    /// Whether an operation on `target` can skip the counters, the observer and `admit`.
    #[inline(always)]
    pub(crate) fn is_plain(&self, target: &Target) -> bool {
        target.window.arena == self.arena && !self.runtime.takes_detour()
    }

    /// Whether a wait or a fence has nothing to do.
    #[inline(always)]
    fn is_idle(&self) -> bool {
        !self.outstanding.is_busy() && self.observed_as.is_none()
    }

    /// Starts a transfer.
    #[inline(always)]
    pub(crate) fn submit(&self, transfer: Transfer<'_, 'static>, mode: Mode) -> Result<Ticket> {
        if self.is_plain(&transfer.remote.target) && shm::transfer(&transfer) {
            return Ok(Ticket::DONE);
        }
        std::hint::cold_path();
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

    /// As `run` for one of the library's own messages, which its target is about to answer. The
    /// caller drives the engine. A short message has no order to keep but that of its lane.
    #[inline(always)]
    pub(crate) fn exchange(&self, transfer: Transfer) -> Result<()> {
        let target = transfer.remote.target;
        if let Some(network) = self.runtime.network.as_ref()
            && !target.member.is_local()
            && let Some(write) = ShortWrite::of(&transfer)
        {
            self.check_target(target)?;
            let (node, mut is_posted) = (target.member.node as usize, false);
            // A failure lasts, so `run` reports one that came before. A later one may have come
            // after the answer too.
            let _ = network.with_peer(node, |peer| {
                is_posted = peer.send_short(network, &write)?;
                peer.look_for_answer(network)
            });
            if is_posted {
                return Ok(());
            }
        }
        self.run(transfer, Mode::Internal)
    }

    /// The lane that `transfer` takes, unless its target is on this node.
    fn select(&self, transfer: &Transfer, mode: Mode) -> Option<Lane> {
        let network = self.runtime.network.as_ref()?;
        let is_remote = !transfer.remote.target.member.is_local();
        is_remote.then(|| network.selector.select(transfer, mode))
    }

    /// The route that `transfer` would take.
    pub(crate) fn route(&self, transfer: &Transfer, mode: Mode) -> Route {
        self.select(transfer, mode).map_or(Route::Shm, Lane::route)
    }

    #[inline(never)]
    fn submit_slowly(&self, transfer: &Transfer<'_, 'static>, mode: Mode) -> Result<Ticket> {
        let lane = self.select(transfer, mode);
        let route = lane.map_or(Route::Shm, Lane::route);
        self.admit(transfer.remote.target, route, mode)?;
        let start = || match lane {
            Some(_) if transfer.shape.bytes() == 0 && transfer.signal.is_none() => Ok(Ticket::DONE),
            Some(lane) => self.queue(transfer, lane, mode),
            None if shm::transfer(transfer) => Ok(Ticket::DONE),
            None => cfg_select! {
                feature = "cuda" => super::device::transfer(&self.runtime, transfer).map(|()| Ticket::DONE),
                _ => unreachable!("all memory is the host's"),
            },
        };
        match self.observed().filter(|_| mode != Mode::Internal) {
            Some(observed) => observed.transfer(transfer, (route, mode), &start),
            None => start(),
        }
    }

    /// Makes requests of a transfer to another node.
    #[inline(always)]
    fn queue(&self, transfer: &Transfer<'_, 'static>, lane: Lane, mode: Mode) -> Result<Ticket> {
        if lane == Lane::Small
            && let Some(write) = ShortWrite::of(transfer)
        {
            return (self.outstanding).issue_short(&self.runtime, transfer, &write, mode);
        }
        self.queue_requests(transfer, lane, mode)
    }

    #[inline(never)]
    fn queue_requests(
        &self,
        transfer: &Transfer<'_, 'static>,
        lane: Lane,
        mode: Mode,
    ) -> Result<Ticket> {
        let issue = |lane, requests: &mut [Request]| {
            (self.outstanding).issue(
                &self.runtime,
                transfer.remote.target.member,
                (lane, mode),
                requests,
            )
        };
        let mut signal = (transfer.signal).map(|signal| WordOp::new(&signal.word, signal.op));
        // A signal is an atomic, which only a CPU does, so it follows a direct put through the server.
        let trailing = signal.take_if(|_| lane.is_direct());
        let (ticket, number) = Request::all_of(transfer, signal, |requests| issue(lane, requests))?;
        let Some(word) = trailing else {
            return Ok(ticket);
        };
        let mut request = Request::new(Task::Atomic(word), Payload::NONE);
        request.terms.after[lane as usize] = number;
        // While the request waits for the put, it must not hold up small operations.
        let lane = if mode.blocks() {
            Lane::Small
        } else {
            Lane::Bulk
        };
        Ok(ticket.and(issue(lane, &mut [request])?.0))
    }

    /// Starts an atomic.
    #[inline(always)]
    pub(crate) fn submit_rmw(&self, rmw: Rmw<'_, 'static>, mode: Mode) -> Result<Ticket> {
        if self.is_plain(&rmw.word.target) && shm::rmw(&rmw) {
            return Ok(Ticket::DONE);
        }
        std::hint::cold_path();
        self.submit_rmw_slowly(&Rmw { ..rmw }, mode)
    }

    /// Carries out an atomic in a `mode` that blocks.
    #[inline(always)]
    pub(crate) fn run_rmw(&self, rmw: Rmw, mode: Mode) -> Result<()> {
        assert!(mode.blocks());
        // SAFETY: a blocking call is done with its buffer when it returns, even with an error.
        self.submit_rmw(unsafe { rmw.lend() }, mode).map(drop)
    }

    #[inline(never)]
    fn submit_rmw_slowly(&self, rmw: &Rmw<'_, 'static>, mode: Mode) -> Result<Ticket> {
        let target = rmw.word.target;
        let route = target.route_through_cpu();
        self.admit(target, route, mode)?;
        let start = || {
            if shm::rmw(rmw) {
                return Ok(Ticket::DONE);
            }
            #[cfg(feature = "cuda")]
            if route == Route::Shm {
                return super::device::rmw(&self.runtime, rmw).map(|()| Ticket::DONE);
            }
            if mode == Mode::Blocking && self.observed_as.is_none() && self.combine(rmw)? {
                return Ok(Ticket::DONE);
            }
            let requests = &mut [Request::atomic(rmw)];
            Ok((self.outstanding.issue(
                &self.runtime,
                target.member,
                (Lane::Small, mode),
                requests,
            )?)
            .0)
        };
        match self.observed().filter(|_| mode != Mode::Internal) {
            Some(observed) => observed.atomic(rmw, (route, mode), &start),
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

    /// Takes one holder off the part `key` of `owner`, and says whether that was the last.
    pub(super) fn release(&self, owner: &Member, key: Key) -> Result<bool> {
        if owner.is_local() {
            return self.runtime.arena.table().release(key).ok_or_else(freed);
        }
        let mut was_last = [0];
        // SAFETY: the request blocks, so it is complete or dropped before `was_last` is read.
        let answer = Payload::InPlace(unsafe { Region::of((&mut was_last[..]).into(), false) });
        let requests = &mut [Request::new(Task::Release(key), answer)];
        (self.outstanding).issue(
            &self.runtime,
            owner,
            (Lane::Small, Mode::Internal),
            requests,
        )?;
        Ok(was_last != [0])
    }

    /// Fails unless `target` is of this job, and that is running.
    #[inline]
    pub(super) fn check_target(&self, target: Target) -> Result<()> {
        self.runtime.check_running()?;
        if target.arena() != self.runtime.arena.base() {
            return Err(Error::invalid(
                "the window belongs to another job than the context",
            ));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn admit(&self, target: Target, route: Route, mode: Mode) -> Result<()> {
        self.check_target(target)?;
        if mode != Mode::Internal {
            self.runtime.counters.operation(route);
        }
        Ok(())
    }

    /// Waits until the buffers of `ticket` are reusable.
    #[inline(always)]
    pub(crate) fn wait(&self, ticket: Ticket) -> Result<()> {
        if ticket == Ticket::DONE || self.is_idle() {
            Ok(())
        } else {
            self.wait_slowly(ticket)
        }
    }

    fn wait_slowly(&self, ticket: Ticket) -> Result<()> {
        let wait = |coverage| self.outstanding.wait(&self.runtime, coverage);
        match self.observed() {
            Some(observed) => observed.wait(ticket, None, || wait(observed.translate(ticket))),
            None => wait(Coverage::Ticket(ticket)),
        }
    }

    /// Whether `wait` would return at once. It also sends what is being held back for a burst.
    #[inline]
    pub(crate) fn test(&self, ticket: Ticket) -> Result<bool> {
        self.test_with(ticket, None)
    }

    /// As `test`. If that is false, `waker` is called once it may have changed.
    #[inline]
    pub(crate) fn test_with(&self, ticket: Ticket, waker: Option<&Waker>) -> Result<bool> {
        if ticket == Ticket::DONE || self.is_idle() {
            return Ok(true);
        }
        let observed = self.observed();
        let coverage = observed.map_or(Coverage::Ticket(ticket), |observed| {
            observed.translate(ticket)
        });
        let is_complete = self.outstanding.test(&self.runtime, coverage, waker)?;
        (observed.filter(|_| is_complete)).inspect(|observed| observed.completed(ticket));
        Ok(is_complete)
    }

    /// Waits for each of `tickets`, even after an error: no buffer may stay in use.
    #[inline]
    pub(crate) fn wait_for(&self, tickets: &Tickets) -> Result<()> {
        match tickets.as_one() {
            Some(ticket) => self.wait(ticket),
            None => self.wait_for_several(tickets),
        }
    }

    fn wait_for_several(&self, tickets: &Tickets) -> Result<()> {
        // Sending to all before waiting for any lets the nodes work at the same time.
        if self.test_all(tickets, None).is_ok_and(|all| all) {
            return Ok(());
        }
        tickets
            .iter()
            .map(|ticket| self.wait(ticket))
            .fold(Ok(()), Result::and)
    }

    /// [`test_with`](Self::test_with) for all of `tickets`.
    pub(crate) fn test_all(&self, tickets: &Tickets, waker: Option<&Waker>) -> Result<bool> {
        tickets.iter().try_fold(true, |all, ticket| {
            Ok(self.test_with(ticket, waker.filter(|_| all))? && all)
        })
    }

    /// Waits until `is_over`, which tests some of the transfers. The time-out starts anew whenever
    /// any of them moves.
    pub(crate) fn wait_until(
        &self,
        wakeup: Wakeup,
        what: &str,
        mut is_over: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        if is_over()? {
            return Ok(());
        }
        let (waiter, mut seen) = (&self.runtime.waiter, None);
        let mut poll = |_| {
            if is_over()? {
                return Ok(Poll::Ready);
            }
            let moves = (waiter.timeout).map(|_| self.outstanding.moves(&self.runtime));
            let has_moved = std::mem::replace(&mut seen, moves) != moves;
            Ok(if has_moved {
                Poll::Progress
            } else {
                Poll::Idle
            })
        };
        waiter.wait(wakeup, &|| what.to_owned(), &mut poll)
    }

    /// Waits until the buffers of all operations on `member` are reusable.
    #[inline]
    pub(crate) fn wait_member(&self, member: &Member) -> Result<()> {
        let wait = || (self.outstanding).wait(&self.runtime, Coverage::Node(member.node as usize));
        match self.observed() {
            Some(observed) => observed.wait(Ticket::ALL, Some(member.world_rank), wait),
            None => wait(),
        }
    }

    /// Sends what is being held back for a burst, since another rank may be waiting for it.
    #[inline]
    pub(crate) fn flush(&self) -> Result<()> {
        self.outstanding
            .test(&self.runtime, Coverage::All, None)
            .map(drop)
    }

    /// Completes all operations on `member`, or else on all ranks, at their targets too.
    #[inline(always)]
    pub(crate) fn fence(&self, member: Option<&Member>) -> Result<()> {
        fence(Ordering::SeqCst);
        if self.is_idle() {
            Ok(())
        } else {
            self.fence_slowly(member)
        }
    }

    fn fence_slowly(&self, member: Option<&Member>) -> Result<()> {
        let coverage = member.map_or(Coverage::All, |member| Coverage::Node(member.node as usize));
        let fence = || self.outstanding.fence(&self.runtime, coverage);
        match self.observed() {
            Some(observed) => observed.fence(member.map(|member| member.world_rank), fence),
            None => fence(),
        }
    }
}

impl Drop for Router {
    fn drop(&mut self) {
        // The program can fence this context no more, and lost writes would be wrong numbers.
        if let Err(error) = self.fence(None)
            && self.runtime.check_running().is_ok()
        {
            let message = format!("while completing a dropped context: {error}");
            self.runtime.boot.abort(&message);
        }
        if let Some(observed) = self.observed() {
            observed.observer.close_context(observed.context);
        }
    }
}
