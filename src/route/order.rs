//! One context's unfinished operations on other nodes: their order, their completion, and fences.
//!
//! Each lane keeps its own writes in order. An operation that takes another lane than an earlier
//! write to the same rank starts only once that write has taken effect.

use std::io;
use std::sync::atomic::Ordering::{self, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use smallvec::SmallVec;

use super::direct::IN_PLACE_BYTES;
use super::group::Member;
use super::network::Network;
use super::peer::{Goal, Peer, Requests};
use super::request::{Request, Terms, Urgency};
use super::select::{LANES, Lane};
use super::server::protocol::{ShortWrite, Task};
use super::small_map::SmallMap;
use super::{Mode, Runtime, Ticket, Transfer};
use crate::memory::lock;
use crate::progress::{Poll, Wakeup};
use crate::{Error, Result};

/// A longer non-blocking operation gains too little from travelling with others.
const BATCHED_BYTES: usize = 4096;

/// Which of a context's operations a wait or a fence is about.
#[derive(Clone, Copy)]
pub(super) enum Coverage {
    Ticket(Ticket),
    Node(usize),
    All,
}

/// The writes in a lane that later operations must follow.
#[derive(Clone, Copy, Default)]
struct OrderedWrites {
    last: u64,
    /// A bit for each target. Some ranks share one, which costs at worst a needless fence.
    ranks: u64,
}

fn rank_bit(target: &Member) -> u64 {
    1 << (target.world_rank % 64)
}

/// By lane.
#[derive(Default)]
struct NodeState {
    last_request: [u64; LANES],
    /// Of all lanes, the last request that is complete only with its reply. Later ones may have
    /// asked for one too, for the sake of a fence.
    last_needing_reply: u64,
    ordered: [OrderedWrites; LANES],
}

/// What the order rules need to know of an operation, which may be several requests.
struct Outline {
    first_bytes: usize,
    last_bytes: usize,
    /// What it must follow, whatever else the context has issued.
    after: [u64; LANES],
    is_read: bool,
    fetches: bool,
    has_signal: bool,
}

#[derive(Default)]
pub(super) struct Outstanding {
    /// Only the nodes with operations that may not have taken effect, so a fence costs nothing for others.
    state: Mutex<SmallMap<usize, NodeState>>,
    /// Whether `state` has any nodes.
    is_busy: AtomicBool,
    /// Whether the program fenced its last write before the next. If so, a blocking or a small write asks
    /// for its acknowledgement itself and leaves at once, and the fence only waits. Both are hints, so updates may race.
    fences_each_write: AtomicBool,
    writes_since_fence: AtomicU64,
}

impl Outstanding {
    #[inline(always)]
    pub(super) fn is_busy(&self) -> bool {
        self.is_busy.load(Ordering::Acquire)
    }

    /// Queues the `requests` of one operation on `target`, and waits for them if `mode` blocks.
    /// Returns their ticket, and the number of the last.
    #[inline(always)]
    pub(super) fn issue(
        &self,
        runtime: &Runtime,
        target: &Member,
        (lane, mode): (Lane, Mode),
        requests: &mut [Request],
    ) -> Result<(Ticket, u64)> {
        let (first, last) = (&requests[0], &requests[requests.len() - 1]);
        let is_write = matches!(last.task, Task::Write { .. });
        let outline = Outline {
            first_bytes: first.local.bytes(),
            last_bytes: last.local.bytes(),
            after: first.terms.after,
            is_read: matches!(last.task, Task::Read(_)),
            fetches: last.local.is_in_place() && !is_write,
            has_signal: matches!(&last.task, Task::Write { signal, .. } if signal.is_some()),
        };
        self.issue_with(runtime, target, (lane, mode), outline, |peer, terms| {
            let (count, mut number) = (requests.len(), 0);
            for (index, request) in requests.iter_mut().enumerate() {
                request.terms = Terms {
                    after: terms.after.map(|after| after * u64::from(index == 0)),
                    acknowledged: terms.acknowledged && index + 1 == count,
                    urgency: terms.urgency,
                };
                number = peer.submit(runtime.network(), lane, request)?;
            }
            Ok(number)
        })
    }

    /// As `issue` in the small lane, for a `transfer` that is `write`. It becomes a request only if
    /// it has to wait.
    #[inline(always)]
    pub(super) fn issue_short(
        &self,
        runtime: &Runtime,
        transfer: &Transfer<'_, 'static>,
        write: &ShortWrite,
        mode: Mode,
    ) -> Result<Ticket> {
        let outline = Outline {
            first_bytes: write.payload.len(),
            last_bytes: write.payload.len(),
            after: [0; LANES],
            is_read: false,
            fetches: false,
            has_signal: write.signal.is_some(),
        };
        let submit = |peer: &mut Peer, terms: &Terms| {
            peer.submit_short(write, terms)?.map_or_else(
                #[cold]
                || {
                    let mut request = Request::transfer(transfer, 0..1, write.signal);
                    request.terms = *terms;
                    peer.submit(runtime.network(), Lane::Small, &mut request)
                },
                Ok,
            )
        };
        let target = transfer.remote.target.member;
        (self.issue_with(runtime, target, (Lane::Small, mode), outline, submit)).map(|it| it.0)
    }

    /// Counts a write, and returns whether the program is likely to fence it before the next.
    #[inline(always)]
    fn note_write(&self) -> bool {
        let writes = self.writes_since_fence.load(Relaxed) + 1;
        self.writes_since_fence.store(writes, Relaxed);
        writes == 1 && self.fences_each_write.load(Relaxed)
    }

    /// Raises `after` to the writes that an operation on `target` in `lane` must follow.
    fn add_prerequisites(
        &self,
        (target, lane): (&Member, Lane),
        follows_own_lane: bool,
        after: &mut [u64; LANES],
    ) {
        if let Some(node) = lock(&self.state).get(target.node as usize) {
            for (other, writes) in std::iter::zip(Lane::ALL, node.ordered) {
                if writes.ranks & rank_bit(target) != 0 && !(other == lane && follows_own_lane) {
                    after[other as usize] = writes.last.max(after[other as usize]);
                }
            }
        }
    }

    /// `issue` for any form of an operation. `submit` hands it to the peer once the lane has room,
    /// and returns its last number. Of several requests, the first takes the prerequisites of the
    /// terms, and the last their acknowledgement.
    #[inline(always)]
    fn issue_with(
        &self,
        runtime: &Runtime,
        target: &Member,
        (lane, mode): (Lane, Mode),
        outline: Outline,
        mut submit: impl FnMut(&mut Peer, &Terms) -> io::Result<u64>,
    ) -> Result<(Ticket, u64)> {
        let (network, node) = (runtime.network(), target.node as usize);
        let Outline { fetches, after, .. } = outline;
        // A bulk write is complete only once it has taken effect. Otherwise a small operation would
        // have to follow it, and hold up its lane for as long as the bulk lane is busy.
        let is_confirmed = fetches || lane.is_bulk();
        let is_signalled = outline.has_signal || after != [0; LANES];
        let urgency = match mode {
            _ if lane.is_bulk() => Urgency::Now,
            Mode::Aggregate => Urgency::Gathered,
            Mode::NonBlocking if outline.last_bytes <= BATCHED_BYTES && !is_signalled => {
                Urgency::Soon
            }
            _ => Urgency::Now,
        };
        let mut terms = Terms {
            after,
            acknowledged: is_confirmed && !fetches,
            urgency,
        };
        if mode != Mode::Internal {
            if !is_confirmed {
                let may_ask = (mode.blocks() || urgency == Urgency::Soon) && !lane.is_direct();
                terms.acknowledged = self.note_write() && may_ask;
                if terms.acknowledged {
                    // The fence is expected before another write, so no burst will gather.
                    terms.urgency = Urgency::Now;
                }
            }
            // Without the direct route, all unconfirmed writes are in the small lane.
            if (lane != Lane::Small || network.selector.direct.is_some()) && self.is_busy() {
                let follows_own_lane = network.selector.follows_writes(lane, outline.is_read);
                self.add_prerequisites((target, lane), follows_own_lane, &mut terms.after);
            }
        }

        // Of a long address list, the first request is the longest and the likeliest to be in place.
        let may_be_in_place = lane.is_direct() && outline.first_bytes >= IN_PLACE_BYTES;
        let needs_reply = is_confirmed || may_be_in_place || terms.lends_source(outline.last_bytes);
        // A reply, or a request from elsewhere, that comes during the send would wake the engine's thread.
        let may_wake = match network.selector.direct.filter(|_| lane.is_direct()) {
            Some(direct) => direct.completes_on_shared_endpoint,
            None => terms.urgency == Urgency::Now || fetches && terms.urgency == Urgency::Soon,
        };
        // If events are off already, taking over can wait until a small request has left.
        let can_wait = outline.first_bytes <= BATCHED_BYTES && network.engine.is_muted();
        let driver = (may_wake && !can_wait).then(|| network.engine.drive());
        let mut goal = Goal {
            answered: if needs_reply { u64::MAX } else { 0 },
            ..Goal::default()
        };
        let (mut applied, mut is_complete) = ([0; LANES], false);
        let submit = |peer: &mut Peer, _| {
            if !peer.has_room(lane) {
                peer.poll(network, lane)?;
                return peer.arm(lane, false).map(|()| false);
            }
            goal.posted[lane as usize] = submit(peer, &terms)?;
            if mode.blocks() {
                is_complete = peer.pursue(network, &goal, true)?;
            } else {
                peer.leave_to_engine(network, lane, needs_reply)?;
            }
            applied = peer.applied();
            Ok(true)
        };
        let mut outcome = wait_on_peer(runtime, node, "room to send", submit);
        let _driver = driver.or_else(|| may_wake.then(|| network.engine.drive()));
        if mode.blocks() && !is_complete && outcome.is_ok() {
            outcome = pursue(runtime, node, &goal);
        }

        let number = goal.posted[lane as usize];
        // After an error the node is listed too, so that every later fence reports it.
        if outcome.is_err() || mode != Mode::Internal && !(mode.blocks() && is_confirmed) {
            let mut state = lock(&self.state);
            let NodeState {
                last_request,
                last_needing_reply,
                ordered,
            } = state.get_or_default(node);
            last_request[lane as usize] = number.max(last_request[lane as usize]);
            if needs_reply {
                *last_needing_reply = number.max(*last_needing_reply);
            }
            for (writes, applied) in std::iter::zip(&mut *ordered, applied) {
                writes.ranks = if writes.last <= applied {
                    0
                } else {
                    writes.ranks
                };
            }
            if !is_confirmed {
                let writes = &mut ordered[lane as usize];
                (writes.last, writes.ranks) =
                    (writes.last.max(number), writes.ranks | rank_bit(target));
            }
            self.is_busy.store(true, Ordering::Release);
        }
        let ticket = Ticket::new(node, number).in_lane(lane, needs_reply);
        outcome.map(|()| (if mode.blocks() { Ticket::DONE } else { ticket }, number))
    }

    /// Whether an operation on `target` would have to follow a write that may not have taken effect.
    pub(super) fn has_unconfirmed_writes(&self, runtime: &Runtime, target: &Member) -> bool {
        let node = target.node as usize;
        let ordered = lock(&self.state).get(node).map(|node| node.ordered);
        ordered.is_some_and(|ordered| {
            let applied = runtime.network().with_peer(node, |peer| Ok(peer.applied()));
            let is_due = |(writes, applied): (OrderedWrites, u64)| {
                writes.ranks & rank_bit(target) != 0 && writes.last > applied
            };
            applied.map_or(true, |applied| std::iter::zip(ordered, applied).any(is_due))
        })
    }

    /// Runs `then` on what each node has to reach for `coverage` to be complete, at the target too
    /// if `applied`.
    #[inline(always)]
    fn with_goals<R>(
        &self,
        network: &Network,
        (coverage, applied): (Coverage, bool),
        then: impl FnOnce(&[(usize, Goal)]) -> Result<R>,
    ) -> Result<R> {
        let goal = |(node, state): (usize, &NodeState)| {
            let goal = Goal {
                posted: state.last_request,
                answered: if applied {
                    u64::MAX
                } else {
                    state.last_needing_reply
                },
                applied,
            };
            (node, goal)
        };
        let (one, all): (Option<_>, SmallVec<[_; 4]>);
        then(match coverage {
            Coverage::Ticket(Ticket::DONE) => &[],
            Coverage::Ticket(ticket) if ticket.node() < network.topology.nodes.len() => {
                let goal = network.with_peer(ticket.node(), |peer| Ok(peer.goal_of(ticket)))?;
                one = Some((ticket.node(), goal));
                one.as_slice()
            }
            Coverage::Node(node) => {
                one = lock(&self.state).get(node).map(|state| goal((node, state)));
                one.as_slice()
            }
            _ => {
                all = lock(&self.state).iter().map(goal).collect();
                &all
            }
        })
    }

    /// Whether `wait` would return at once. If not, `waker` is called once that may have changed.
    #[inline]
    pub(super) fn test(
        &self,
        runtime: &Runtime,
        coverage: Coverage,
        waker: Option<&Waker>,
    ) -> Result<bool> {
        if !self.is_busy() {
            return Ok(true);
        }
        let network = runtime.network();
        let step = |goals: &[_]| step_all(network, goals, waker);
        self.with_goals(network, (coverage, false), step)
            .or_else(|error| unless_ended_whole(network, coverage, error).map(|()| true))
    }

    /// A number that changes whenever something moves to or from a node with unfinished operations.
    pub(super) fn moves(&self, runtime: &Runtime) -> u64 {
        let nodes: Vec<_> = lock(&self.state).iter().map(|it| it.0).collect();
        let moves = |node| runtime.network().with_peer(node, |peer| Ok(peer.moves));
        nodes.into_iter().flat_map(moves).sum()
    }

    /// Waits until the buffers of `coverage` are reusable.
    #[inline(always)]
    pub(super) fn wait(&self, runtime: &Runtime, coverage: Coverage) -> Result<()> {
        if !self.is_busy() {
            return Ok(());
        }
        let pursue = |goals: &[_]| pursue_all(runtime, goals).map(|()| self.forget(goals));
        self.with_goals(runtime.network(), (coverage, false), pursue)
            .or_else(|error| unless_ended_whole(runtime.network(), coverage, error))
    }

    /// Waits until the operations of `coverage`, which is no ticket, have taken effect.
    #[inline(always)]
    pub(super) fn fence(&self, runtime: &Runtime, coverage: Coverage) -> Result<()> {
        if !self.is_busy() {
            return Ok(());
        }
        self.with_goals(runtime.network(), (coverage, true), |goals| {
            pursue_all(runtime, goals).map(|()| self.forget(goals))
        })?;
        if let writes @ 1.. = self.writes_since_fence.load(Relaxed) {
            self.fences_each_write.store(writes == 1, Relaxed);
            self.writes_since_fence.store(0, Relaxed);
        }
        Ok(())
    }

    /// Forgets the nodes on which `reached` shows that all operations have taken effect.
    #[inline(always)]
    fn forget(&self, reached: &[(usize, Goal)]) {
        if reached.iter().all(|(_, goal)| goal.answered == 0) {
            return;
        }
        let mut state = lock(&self.state);
        for &(node, goal) in reached {
            let has_no_writes = |now: &NodeState| now.ordered.iter().all(|it| it.ranks == 0);
            // Another thread may have issued more meanwhile.
            if let Some(now) = state.get(node).filter(|it| it.last_request == goal.posted)
                && (goal.applied || goal.answered >= now.last_needing_reply && has_no_writes(now))
            {
                state.remove(node);
            }
        }
        self.is_busy.store(state.len() > 0, Ordering::Release);
    }
}

/// The end of a job completes its transfers, so a handle that outlives it has not failed.
#[cold]
fn unless_ended_whole(network: &Network, coverage: Coverage, error: Error) -> Result<()> {
    let is_whole = !network.has_lost_requests.load(Ordering::Acquire);
    match (coverage, error) {
        (Coverage::Ticket(_), Error::Ended) if is_whole => Ok(()),
        (_, error) => Err(error),
    }
}

/// Waits until the `requests` that this process has issued, on any context, have taken effect.
pub(super) fn quiesce(runtime: &Runtime, network: &Arc<Network>, requests: Requests) -> Result<()> {
    let goal = |node| network.with_peer(node, |peer| Ok((node, peer.quiescence(requests))));
    let (goals, failures): (Vec<_>, Vec<_>) =
        network.used_nodes().map(goal).partition(Result::is_ok);
    pursue_all(runtime, &goals.into_iter().flatten().collect::<Vec<_>>())?;
    failures
        .into_iter()
        .try_for_each(|failure| failure.map(drop))
}

/// Takes one step towards each of `goals`, and returns whether all are reached.
fn step_all(
    network: &Arc<Network>,
    goals: &[(usize, Goal)],
    waker: Option<&Waker>,
) -> Result<bool> {
    goals.iter().try_fold(true, |all, (node, goal)| {
        network.with_peer(*node, |peer| {
            let reached = peer.pursue(network, goal, false)?;
            (waker.filter(|_| all && !reached)).inspect(|waker| peer.wake_at(goal, waker));
            Ok(all && reached)
        })
    })
}

/// Waits for each of `goals`, even after an error: no buffer may stay in use.
#[inline]
fn pursue_all(runtime: &Runtime, goals: &[(usize, Goal)]) -> Result<()> {
    if let [(node, goal)] = goals {
        return pursue(runtime, *node, goal);
    }
    // Sending to all before waiting for any lets the nodes work at the same time. A peer's failure
    // lasts, so the waits report it.
    if step_all(runtime.network(), goals, None).is_ok_and(|all| all) {
        return Ok(());
    }
    let outcomes = goals
        .iter()
        .map(|(node, goal)| pursue(runtime, *node, goal));
    outcomes.fold(Ok(()), Result::and)
}

#[inline(always)]
fn pursue(runtime: &Runtime, node: usize, goal: &Goal) -> Result<()> {
    let what = if goal.applied {
        "a fence's acknowledgement"
    } else {
        "a transfer"
    };
    wait_on_peer(runtime, node, what, |peer, will_return| {
        peer.pursue(runtime.network(), goal, will_return)
    })
}

/// Repeats `step` until it returns true. Its second argument says whether the next follows at once.
#[inline(always)]
fn wait_on_peer(
    runtime: &Runtime,
    node: usize,
    what: &str,
    mut step: impl FnMut(&mut Peer, bool) -> io::Result<bool>,
) -> Result<()> {
    let mut seen = 0;
    let mut poll = |is_last: bool| {
        runtime.network().with_peer(node, |peer| {
            Ok(match step(peer, !is_last)? {
                true => Poll::Ready,
                false if std::mem::replace(&mut seen, peer.moves) != peer.moves => Poll::Progress,
                false => Poll::Idle,
            })
        })
    };
    if poll(false)? == Poll::Ready {
        return Ok(());
    }
    let describe = || format!("{what} from {}", runtime.topology.name_node(node));
    runtime
        .waiter
        .wait(Wakeup::Connection, &describe, &mut poll)
}
