//! This process's queues of requests to one other node, which all contexts share.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::iter::once;
use std::sync::Arc;
use std::task::Waker;

use super::link::LaneConnection;
use super::network::Network;
use super::request::{Channel, Completion, Request, Terms};
use super::select::{LANES, Lane};
use super::server::protocol::ShortWrite;
use super::ticket::Ticket;

/// A call waits while its lane has this many requests that it has had no room to post.
const MAX_QUEUED: usize = 4096;
/// An empty queue keeps room for this many.
const KEPT_REQUESTS: usize = 64;

/// What a caller waits for, as the number of a request in each lane, or 0.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Goal {
    /// These requests and the earlier ones have been posted.
    pub(super) posted: [u64; LANES],
    /// Those of them up to this number that have asked for a reply have it.
    pub(super) answered: u64,
    /// All of them have taken effect at the target.
    pub(super) applied: bool,
}

/// Which of a process's requests are to be completed.
#[derive(Clone, Copy)]
pub(crate) enum Requests {
    All,
    /// This may leave out the messages of collectives. Their targets wait for them within the same
    /// call, so a round trip to confirm them would be wasted.
    Operations,
}

impl Goal {
    /// The lanes in which it has a request.
    #[inline(always)]
    fn lanes(&self) -> impl Iterator<Item = Lane> + use<> {
        let bit = |lane| u8::from(self.posted[lane] > 0) << lane;
        let mut bits: u8 = (0..LANES).map(bit).sum();
        std::iter::from_fn(move || {
            let lane = *Lane::ALL.get(bits.trailing_zeros() as usize)?;
            bits &= bits - 1;
            Some(lane)
        })
    }
}

#[derive(Default)]
struct Queue {
    /// Opened on first use. It is dropped first, since it refers to the requests' memory.
    link: LaneConnection,
    requests: VecDeque<Request>,
    /// The last request that was submitted, and the last one that is posted whole.
    submitted: u64,
    posted: u64,
    /// The last that was submitted, apart from the messages of `send_short`.
    last_operation: u64,
    /// Somebody waits for the requests up to this one to take effect.
    wanted: u64,
    /// Somebody waits for the requests up to this one to leave, so none is held back for a burst.
    awaited: u64,
    completion: Completion,
}

impl Queue {
    /// Whether no request is queued, and no fence is wanted.
    #[inline(always)]
    fn has_nothing_to_post(&self) -> bool {
        self.requests.is_empty() && self.wanted <= self.completion.promised
    }

    /// Takes over how far the channel has come.
    #[inline]
    fn update_completion(&mut self) {
        if let Some(now) = self.link.channel().map(|channel| channel.completion()) {
            let applied = now.applied.max(self.completion.applied);
            self.completion = Completion {
                applied,
                promised: now.promised.max(applied),
                // A farewell has the number of a request that may be complete already.
                unanswered: now.unanswered.filter(|&first| first > applied),
            };
        }
    }

    /// Posts what there is room for and the order allows, with a fence if one is wanted.
    fn post(&mut self, network: &Network, applied: &[u64; LANES]) -> io::Result<()> {
        loop {
            let next = self.requests.front();
            let is_blocked = next.is_some_and(|next| must_wait(next, applied));
            let has_started = next.is_some_and(|next| next.posted.is_some());
            let channel = match has_started {
                true => self.link.channel(),
                false => self.link.accepting(),
            };
            let Some(channel) = channel else {
                return Ok(());
            };
            if next.is_none() && self.wanted <= self.completion.promised {
                return Ok(());
            }
            let promised = channel.completion().promised.max(self.completion.applied);
            // A blocked request may be waiting, through another lane, for this very fence.
            let fence_is_due = self.wanted.min(self.posted) > promised
                && (self.wanted <= self.posted || is_blocked)
                && !has_started;
            if fence_is_due {
                if !channel.post(&mut Request::fence(self.posted))? {
                    return Ok(());
                }
                network.counters.fence();
            }
            let Some(next) = self.requests.front_mut().filter(|_| !is_blocked) else {
                return Ok(());
            };
            if !channel.post(next)? {
                return Ok(());
            }
            self.posted = next.number;
            self.requests.pop_front();
        }
    }
}

thread_local!(static IS_WAKING: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is in a waker of the program's, where the engine cannot move.
pub(crate) fn is_in_waker() -> bool {
    IS_WAKING.get()
}

/// A waker of the program's, which is woken when it is dropped.
pub(super) struct TaskWaker(Waker);

impl Drop for TaskWaker {
    /// This runs inside some other operation's wait. Unwinding from there would free buffers that
    /// its requests still use, so a panic ends the process, after the hook has printed it.
    fn drop(&mut self) {
        let waker = std::mem::replace(&mut self.0, Waker::noop().clone());
        let was_waking = IS_WAKING.replace(true);
        std::panic::catch_unwind(|| waker.wake()).unwrap_or_else(|_| std::process::abort());
        IS_WAKING.set(was_waking);
    }
}

pub(super) struct Peer {
    node: usize,
    issued: u64,
    queues: [Queue; LANES],
    /// Counts the steps in which something moved.
    pub(super) moves: u64,
    pub(super) wakers: Vec<(Goal, TaskWaker)>,
    /// Why the node cannot be reached. Requests may have been lost, so this never clears.
    pub(super) failure: Option<String>,
}

impl Peer {
    pub(super) fn new(node: usize) -> Self {
        Self {
            node,
            issued: 0,
            queues: Default::default(),
            moves: 0,
            wakers: Vec::new(),
            failure: None,
        }
    }

    /// Closes the channels, and with them drops every pointer to the program's buffers.
    pub(super) fn close(&mut self, cause: String) {
        let answered = Goal {
            applied: false,
            ..self.quiescence(Requests::All)
        };
        if !self.has_reached(&answered) {
            // A source is lent until its reply, and the program may change it after this failure.
            let channels = self.queues.iter_mut().filter_map(|it| it.link.channel());
            channels.for_each(Channel::abandon);
        }
        self.queues = Default::default();
        self.failure = Some(cause);
    }

    pub(super) fn has_room(&self, lane: Lane) -> bool {
        self.queues[lane as usize].requests.len() < MAX_QUEUED
    }

    /// For each lane, the request up to which all have taken effect.
    pub(super) fn applied(&self) -> [u64; LANES] {
        self.queues.each_ref().map(|queue| queue.completion.applied)
    }

    /// The goal of `ticket`, which names this node.
    pub(super) fn goal_of(&self, ticket: Ticket) -> Goal {
        let number = ticket.number(self.issued);
        Goal {
            posted: Lane::ALL.map(|lane| number * u64::from(ticket.has_lane(lane))),
            answered: number * u64::from(ticket.needs_reply()),
            applied: false,
        }
    }

    /// That the `requests` so far, of any context, have taken effect.
    pub(super) fn quiescence(&self, requests: Requests) -> Goal {
        let posted = self.queues.each_ref().map(|queue| match requests {
            Requests::All => queue.submitted,
            Requests::Operations => queue.last_operation,
        });
        Goal {
            posted,
            answered: u64::MAX,
            applied: true,
        }
    }

    pub(super) fn has_reached(&self, goal: &Goal) -> bool {
        self.has_reached_in(goal.lanes(), goal)
    }

    #[inline(always)]
    fn has_reached_in(&self, mut lanes: impl Iterator<Item = Lane>, goal: &Goal) -> bool {
        lanes.all(|lane| {
            let (queue, number) = (&self.queues[lane as usize], goal.posted[lane as usize]);
            let Completion {
                applied,
                unanswered,
                ..
            } = queue.completion;
            queue
                .requests
                .front()
                .is_none_or(|first| first.number > number)
                && unanswered.is_none_or(|first| first > number.min(goal.answered))
                && (!goal.applied || applied >= number)
        })
    }

    /// Has `waker` called once `goal` is reached, or the peer has failed.
    pub(super) fn wake_at(&mut self, goal: &Goal, waker: &Waker) {
        if !self
            .wakers
            .iter()
            .any(|known| known.0 == *goal && known.1.0.will_wake(waker))
        {
            self.wakers.push((*goal, TaskWaker(waker.clone())));
        }
    }

    #[cold]
    pub(super) fn take_due_wakers(&mut self) -> Vec<(Goal, TaskWaker)> {
        let mut wakers = std::mem::take(&mut self.wakers);
        let is_due = |(goal, _): &mut _| self.failure.is_some() || self.has_reached(goal);
        let due = wakers.extract_if(.., is_due).collect();
        self.wakers = wakers;
        due
    }

    /// Posts `request`, or else takes it into the queue, and returns its number. The caller then advances the lane.
    #[inline(always)]
    pub(super) fn submit(
        &mut self,
        network: &Arc<Network>,
        lane: Lane,
        request: &mut Request,
    ) -> io::Result<u64> {
        for (other, number) in Lane::ALL.into_iter().zip(request.terms.after) {
            let queue = &mut self.queues[other as usize];
            if number > queue.completion.applied {
                queue.wanted = queue.wanted.max(number);
                self.advance_queue(network, other, true)?;
                self.arm(other, false)?;
            }
        }
        self.issued += 1;
        request.number = self.issued;
        let is_blocked = must_wait(request, &self.applied());
        let queue = &mut self.queues[lane as usize];
        (queue.submitted, queue.last_operation) = (self.issued, self.issued);
        if queue.has_nothing_to_post()
            && !is_blocked
            && let Some(channel) = queue.link.accepting()
            && channel.post(request)?
        {
            queue.posted = self.issued;
        } else {
            queue
                .requests
                .push_back(std::mem::replace(request, Request::fence(0)));
        }
        Ok(self.issued)
    }

    /// As `submit` in the small lane, if `write` can be posted at once.
    #[inline(always)]
    pub(super) fn submit_short(
        &mut self,
        write: &ShortWrite,
        terms: &Terms,
    ) -> io::Result<Option<u64>> {
        let number = self.post_short(write, terms)?;
        Ok(number.inspect(|&number| self.queues[Lane::Small as usize].last_operation = number))
    }

    #[inline(always)]
    fn post_short(&mut self, write: &ShortWrite, terms: &Terms) -> io::Result<Option<u64>> {
        let (queue, number) = (&mut self.queues[Lane::Small as usize], self.issued + 1);
        if terms.after == [0; LANES]
            && queue.has_nothing_to_post()
            && let Some(channel) = queue.link.accepting()
            && channel.post_short(write, number, terms)?
        {
            (self.issued, queue.submitted, queue.posted) = (number, number, number);
            return Ok(Some(number));
        }
        Ok(None)
    }

    /// Leaves a lane to the engine after `submit`. A write that has only joined a burst changes nothing.
    #[inline]
    pub(super) fn leave_to_engine(
        &mut self,
        network: &Arc<Network>,
        lane: Lane,
        needs_reply: bool,
    ) -> io::Result<()> {
        let Queue { link, requests, .. } = &mut self.queues[lane as usize];
        let is_posted = !needs_reply && requests.is_empty();
        if is_posted && link.channel().is_some_and(|it| it.is_gathering()) {
            return Ok(());
        }
        self.advance(network, lane, false)?;
        self.arm(lane, false)
    }

    pub(super) fn open(&mut self, network: &Arc<Network>, lane: Lane) -> io::Result<()> {
        (self.queues[lane as usize].link).open(network, self.node, lane)
    }

    /// Makes the connection that the node's server has opened the channel of the small lane.
    pub(super) fn share(&mut self, channel: Box<dyn Channel>) -> io::Result<()> {
        let queue = &mut self.queues[Lane::Small as usize];
        if matches!(queue.link, LaneConnection::Open(..)) {
            return Err(io::Error::other("it offered a second shared connection"));
        }
        queue.link = LaneConnection::Open(channel, None);
        Ok(())
    }

    /// Posts what can be posted in `lane`. If `is_awaited`, nothing is held back for a burst.
    #[inline(always)]
    pub(super) fn advance(
        &mut self,
        network: &Arc<Network>,
        lane: Lane,
        is_awaited: bool,
    ) -> io::Result<()> {
        let queue = &mut self.queues[lane as usize];
        if queue.has_nothing_to_post()
            && let LaneConnection::Open(channel, None) = &mut queue.link
        {
            let is_awaited = is_awaited || queue.posted < queue.awaited;
            self.moves += u64::from(channel.flush(is_awaited)?);
            queue.update_completion();
            return Ok(());
        }
        self.advance_queue(network, lane, is_awaited)
    }

    /// `advance` in general, where there may be something to post, or a connection to open or retire.
    #[inline(never)]
    fn advance_queue(
        &mut self,
        network: &Arc<Network>,
        lane: Lane,
        is_awaited: bool,
    ) -> io::Result<()> {
        let applied = self.applied();
        let queue = &mut self.queues[lane as usize];
        let is_awaited = is_awaited || queue.posted < queue.awaited;
        // A lane whose request has to wait for another lane could hold the slot that this needs.
        let can_start = |next: &&Request| !must_wait(next, &applied);
        loop {
            if queue.link.channel().is_none() && queue.requests.front().filter(can_start).is_some()
            {
                queue.link.open(network, self.node, lane)?;
            }
            queue.post(network, &applied)?;
            if let Some(channel) = queue.link.channel() {
                self.moves += u64::from(channel.flush(is_awaited)?);
            }
            let next = queue.requests.front().filter(can_start);
            if !queue.link.retire_if_due(queue.posted, next)? {
                break;
            }
            queue.completion = Completion {
                applied: queue.posted,
                promised: queue.posted,
                unanswered: None,
            };
            queue.requests.shrink_to_fit();
            self.moves += 1;
        }
        if queue.requests.is_empty() && queue.requests.capacity() > KEPT_REQUESTS {
            queue.requests.shrink_to(KEPT_REQUESTS);
        }
        queue.update_completion();
        Ok(())
    }

    /// Takes what has come in `lane`, and posts whatever that allows, in other lanes too.
    #[inline(always)]
    pub(super) fn poll(&mut self, network: &Arc<Network>, lane: Lane) -> io::Result<()> {
        let queue = &mut self.queues[lane as usize];
        let before = queue.completion.applied;
        queue.link.channel().map_or(Ok(()), Channel::poll)?;
        queue.update_completion();
        let has_applied_more = queue.completion.applied > before;
        self.advance(network, lane, false)?;
        if !has_applied_more {
            return Ok(());
        }
        for other in Lane::ALL.into_iter().filter(|&other| other != lane) {
            if !self.queues[other as usize].requests.is_empty() {
                self.advance_queue(network, other, false)?;
                self.arm(other, false)?;
            }
        }
        Ok(())
    }

    /// Posts a collective's message and flushes the small lane, if it can be posted at once, and
    /// returns whether it can. The caller then arms the lane.
    #[inline(always)]
    pub(super) fn send_short(
        &mut self,
        network: &Arc<Network>,
        write: &ShortWrite,
    ) -> io::Result<bool> {
        if self.post_short(write, &Terms::NONE)?.is_none() {
            return Ok(false);
        }
        self.advance(network, Lane::Small, true).map(|()| true)
    }

    /// Leaves the small lane to the engine. If the node's own requests come on its connection, it
    /// first takes those, which the engine would find only after looking elsewhere.
    #[inline(always)]
    pub(super) fn look_for_answer(&mut self, network: &Arc<Network>) -> io::Result<()> {
        let channel = self.queues[Lane::Small as usize].link.channel();
        if channel.is_some_and(|channel| channel.is_serving()) {
            self.poll(network, Lane::Small)?;
        }
        self.arm(Lane::Small, false)
    }

    /// Leaves `lane` to the engine. After an event, the channel has to be armed even if it is idle.
    pub(super) fn arm(&mut self, lane: Lane, after_event: bool) -> io::Result<()> {
        let queue = &mut self.queues[lane as usize];
        let is_needed = !queue.requests.is_empty()
            || queue.completion.unanswered.is_some()
            || queue.wanted > queue.completion.applied
            || queue.link.is_retiring();
        match queue.link.channel() {
            Some(channel) if after_event && !is_needed => channel.arm_after_event(),
            Some(channel) => channel.arm(is_needed),
            None => Ok(()),
        }
    }

    /// Takes one step towards `goal`, and returns whether it is reached. Unless the caller
    /// `will_return` for another step at once, the lanes are left to the engine.
    pub(super) fn pursue(
        &mut self,
        network: &Arc<Network>,
        goal: &Goal,
        will_return: bool,
    ) -> io::Result<bool> {
        // Most goals have one lane, for which the compiler can drop the loops.
        let mut lanes = goal.lanes();
        match (lanes.next(), lanes.next()) {
            (Some(lane), None) => self.pursue_in(|| once(lane), network, goal, will_return),
            _ => self.pursue_in(|| goal.lanes(), network, goal, will_return),
        }
    }

    #[inline(always)]
    fn pursue_in<L: Iterator<Item = Lane>>(
        &mut self,
        lanes: impl Fn() -> L,
        network: &Arc<Network>,
        goal: &Goal,
        will_return: bool,
    ) -> io::Result<bool> {
        for lane in lanes() {
            let (queue, number) = (&mut self.queues[lane as usize], goal.posted[lane as usize]);
            let before = (queue.awaited, queue.wanted);
            queue.awaited = queue.awaited.max(number.min(queue.submitted));
            if goal.applied {
                queue.wanted = queue.wanted.max(number);
            }
            if (queue.awaited, queue.wanted) != before && queue.completion.applied < number {
                self.advance(network, lane, true)?;
            }
        }
        let mut reached = self.has_reached_in(lanes(), goal);
        for lane in lanes() {
            if !reached {
                self.poll(network, lane)?;
                reached = self.has_reached_in(lanes(), goal);
            }
        }
        if reached || !will_return {
            lanes().try_for_each(|lane| self.arm(lane, false))?;
        }
        Ok(reached)
    }
}

/// Whether an earlier write that `request` must follow has yet to take effect.
fn must_wait(request: &Request, applied: &[u64; LANES]) -> bool {
    std::iter::zip(&request.terms.after, applied).any(|(needed, applied)| needed > applied)
}
