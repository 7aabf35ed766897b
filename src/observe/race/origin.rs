//! The checker's state for a rank as the origin of accesses: its clock and its unfenced operations.

use std::collections::{BTreeMap, VecDeque};
use std::iter::from_fn;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use super::access::{CLASSES, Effect, RemoteAccess, Role, is_blocking};
use super::buffer::{BufferReader, BufferState, SourceBuffer, WatchedBuffer};
use super::byte_set::ByteSet;
use super::clock::{Entry, Series, VectorClock};
use super::outbox::Outbox;
use super::site::Sites;
use super::sync::SyncPoint;
use super::{Mailbox, item};
use crate::Options;
use crate::observe::Observers;

/// The memory for watching buffers. Past it, further ones go unwatched.
const WATCHED_BYTES: usize = 16 << 20;

/// Bytes of a rank that the ranks synchronize through.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct SyncWord {
    pub(crate) rank: u32,
    /// Their start and end in that rank's arena.
    pub(crate) bytes: [usize; 2],
}

/// An operation of the program's that is about to start.
pub(crate) struct CheckedOperation {
    pub(crate) context: u32,
    pub(crate) target: u32,
    pub(crate) role: Role,
    pub(crate) blocking: bool,
    /// An effect on a region of an allocation.
    pub(crate) payload: Option<(Effect, u64, ByteSet)>,
    pub(crate) signal: Option<(Effect, u64, ByteSet)>,
    pub(crate) buffer: Option<SourceBuffer>,
    /// The word at which it releases the origin's clock, for whoever then reads that word.
    pub(crate) releases_at: Option<SyncWord>,
    /// The target reads that word by a plain load, which the checker cannot see. So the target is
    /// taken to acquire the clock at once.
    pub(crate) is_flag: bool,
}

/// One context's unfenced operations on one target.
#[derive(Default)]
struct Unfenced {
    /// By class, the last number.
    last: [u64; CLASSES as usize],
    /// The operations up to this number have been waited for.
    waited: u64,
    /// By ascending number.
    buffers: VecDeque<WatchedBuffer>,
}

impl Unfenced {
    /// Adds to `clock` each class's operations up to its `limit`.
    #[inline]
    fn add_to(&self, clock: &mut VectorClock, series: Series, limit: impl Fn(u32) -> u64) {
        for (class, &last) in (0..).zip(&self.last) {
            clock.raise(series.with_class(class), last.min(limit(class)));
        }
    }

    /// The number up to which operations of `class` have returned to the program. They take
    /// effect before any later operation on the same context and target.
    fn returned(&self, class: u32) -> u64 {
        if is_blocking(class) {
            u64::MAX
        } else {
            self.waited
        }
    }
}

/// The clocks that a target has of this origin.
#[derive(Clone, Copy, Default, PartialEq)]
struct SentClocks {
    /// The origin's `acquires` when it sent them.
    acquires: u64,
    /// The context that they are for, unless a wait or a fence has outdated them.
    context: Option<u32>,
}

/// It sorts by context, and then by target.
fn key(context: u32, target: u32) -> u64 {
    u64::from(context) << 32 | u64::from(target)
}

/// The keys of one target or all.
fn keys(context: u32, target: Option<u32>) -> RangeInclusive<u64> {
    key(context, target.unwrap_or(0))..=key(context, target.unwrap_or(u32::MAX))
}

pub(crate) struct OriginChecker {
    rank: u32,
    /// A signal follows only the writes that have been waited for, as in OpenSHMEM.
    weak_order: bool,
    observers: Arc<Observers>,
    outbox: Outbox,
    sites: Sites,
    issued: u64,
    clock: VectorClock,
    /// How often it has acquired something new.
    acquires: u64,
    /// By target.
    sent: Vec<SentClocks>,
    /// A clock that all ranks have acquired, in the latest collective of all that advanced it.
    common: VectorClock,
    /// By [`key`].
    unfenced: BTreeMap<u64, Unfenced>,
    /// Room for a clock of this rank's own operations.
    own: VectorClock,
    /// Room for the clock that is being acquired.
    found: VectorClock,
    watched_bytes: usize,
    reader: Option<BufferReader>,
    /// The buffers that are about to be checked.
    returned: Vec<WatchedBuffer>,
    /// Buffers that could not be watched.
    pub(in crate::observe) unwatched: u64,
}

impl OriginChecker {
    pub(in crate::observe) fn new(
        observers: Arc<Observers>,
        mailboxes: Vec<Option<Mailbox>>,
        options: &Options,
    ) -> Self {
        crate::boot::prepare_descriptors();
        Self {
            rank: observers.rank,
            weak_order: options.weak_order,
            acquires: 0,
            sent: vec![Default::default(); mailboxes.len()],
            outbox: Outbox::new(observers.clone(), mailboxes, options.timeout),
            observers,
            sites: Sites::default(),
            issued: 0,
            clock: VectorClock::default(),
            common: VectorClock::default(),
            unfenced: BTreeMap::new(),
            own: VectorClock::default(),
            found: VectorClock::default(),
            watched_bytes: 0,
            reader: BufferReader::open(),
            returned: Vec::new(),
            unwatched: 0,
        }
    }

    /// The number of the latest operation.
    pub(crate) fn issued(&self) -> u64 {
        self.issued
    }

    /// Records an operation, and returns its number.
    #[inline(always)]
    pub(crate) fn start(&mut self, operation: CheckedOperation) -> u64 {
        self.acquire_flags();
        let CheckedOperation {
            context,
            target,
            role,
            blocking,
            ..
        } = operation;
        // Where every blocking call proves all earlier ones, they need only one series.
        let is_in_order = blocking && !self.weak_order;
        let class = if is_in_order { Role::Write } else { role }.class(blocking);
        let series = Series::new(target, self.rank, context, class);
        let present = SentClocks {
            acquires: self.acquires,
            context: Some(context),
        };
        if self.sent[target as usize] != present {
            self.send_clocks(series, present);
        }
        self.issued += 1;
        let (number, site) = (self.issued, self.sites.here(&self.observers.own.backtraces));
        let access = |(effect, allocation, region)| RemoteAccess {
            series,
            number,
            effect,
            site,
            allocation,
            region,
        };
        if let Some(access) = operation.payload.map(access) {
            self.outbox.add_access(&access);
            if let Some(buffer) = operation.buffer {
                self.watch_buffer(access, buffer);
            }
        }
        if let Some(access) = operation.signal.map(access) {
            self.outbox.add_access(&access);
        }
        // A plain look-up is quicker than an entry.
        let unfenced = match self.unfenced.get_mut(&key(context, target)) {
            Some(unfenced) => unfenced,
            None => self.unfenced.entry(key(context, target)).or_default(),
        };
        unfenced.last[class as usize] = number;

        // What is known once this operation is known to have taken effect. After only blocking
        // calls, its own series says all of that.
        let started = Series::started_by(self.rank);
        let mut proven = &[series, started].map(|series| Entry { series, number })[..];
        let is_answered = role == Role::Read && blocking;
        if (is_answered || operation.releases_at.is_some()) && (!blocking || unfenced.waited > 0) {
            self.own.clear();
            unfenced.add_to(&mut self.own, series, |class| match self.weak_order {
                true => unfenced.waited,
                false => unfenced.returned(class),
            });
            self.own.join(proven);
            proven = &self.own;
        }
        if is_answered {
            self.clock.join(std::mem::take(&mut proven));
        }
        let Some(word) = operation.releases_at else {
            self.outbox.limit(target);
            return number;
        };
        let clocks = &[&self.clock, proven];
        self.outbox
            .release(word.rank, SyncPoint::word(word.bytes), clocks);
        if operation.is_flag {
            self.outbox.release(word.rank, SyncPoint::FLAGS, clocks);
        }
        number
    }

    /// Sends the clocks by which the target judges the accesses of this context from now on.
    fn send_clocks(&mut self, series: Series, present: SentClocks) {
        let (target, context, origin) = (series.target(), series.context(), u64::from(self.rank));
        let sent = std::mem::replace(&mut self.sent[target as usize], present);
        if sent.acquires != present.acquires {
            self.outbox.add(target, item::CLOCK, |batch| {
                self.clock.write_for(self.rank, target, batch.put(origin));
            });
        }
        self.own.clear();
        self.own
            .join(self.clock.between(self.rank..self.rank + 1, target));
        if let Some(unfenced) = self.unfenced.get(&key(context, target)) {
            unfenced.add_to(&mut self.own, series, |class| unfenced.returned(class));
        }
        self.outbox.add(target, item::OWN_CLOCK, |batch| {
            _ = batch.put(origin).list(&self.own)
        });
    }

    fn watch_buffer(&mut self, access: RemoteAccess, buffer: SourceBuffer) {
        match &mut self.reader {
            Some(reader) if self.watched_bytes <= WATCHED_BYTES => {
                let key = key(access.series.context(), access.series.target());
                let watched = reader.watch(access, buffer);
                self.watched_bytes += watched.weight();
                self.unfenced
                    .entry(key)
                    .or_default()
                    .buffers
                    .push_back(watched);
            }
            _ => self.unwatched += 1,
        }
    }

    /// Stops watching the buffer of the operation `number`, which has taken a copy of its bytes.
    pub(crate) fn unwatch_buffer(&mut self, context: u32, target: u32, number: u64) {
        if let Some(Unfenced { buffers, .. }) = self.unfenced.get_mut(&key(context, target))
            && let Some(at) = buffers
                .iter()
                .rposition(|watched| watched.access.number == number)
        {
            self.watched_bytes -= buffers.remove(at).as_ref().map_or(0, WatchedBuffer::weight);
        }
    }

    /// The operations up to `number`, on one target or all, have been waited for.
    pub(crate) fn waited(&mut self, context: u32, target: Option<u32>, number: u64) {
        for (&key, unfenced) in self.unfenced.range_mut(keys(context, target)) {
            let series = Series::new(key as u32, self.rank, context, Role::Read.class(false));
            self.sent[series.target() as usize].context = None;
            // A completed read proves that the operations which had returned before it took effect.
            let answered = unfenced.last[series.class() as usize].min(number);
            if answered > unfenced.waited {
                unfenced.add_to(&mut self.clock, series, |class| {
                    unfenced.returned(class).min(answered)
                });
                self.clock.raise(series, answered);
            }
            unfenced.waited = unfenced.waited.max(number.min(self.issued));
            let is_over = |watched: &mut WatchedBuffer| watched.access.number <= number;
            (self.returned).extend(from_fn(|| unfenced.buffers.pop_front_if(is_over)));
        }
        self.check_returned();
    }

    /// All operations, on one target or all, have taken effect.
    pub(crate) fn fenced(&mut self, context: u32, target: Option<u32>) {
        // One join is quicker than many insertions into a large clock.
        let (complete, buffers) = (&mut self.own, &mut self.returned);
        complete.clear();
        let mut fence = |target: u32, unfenced: &mut Unfenced| {
            let series = Series::new(target, self.rank, context, 0);
            let sent = &mut self.sent[target as usize].context;
            for (class, number) in (0..).zip(std::mem::take(&mut unfenced.last)) {
                let series = series.with_class(class);
                if number != 0 {
                    complete.raise(series, number);
                    // The target needs no clock for a context's own blocking calls.
                    *sent = sent.filter(|&sent| sent == context && is_blocking(class));
                }
            }
            unfenced.waited = 0;
            if !unfenced.buffers.is_empty() {
                buffers.extend(std::mem::take(&mut unfenced.buffers));
            }
        };
        match target {
            // Its entry stays, since a program that fences one target often uses that again.
            Some(target) => (self.unfenced.get_mut(&key(context, target)).into_iter())
                .for_each(|unfenced| fence(target, unfenced)),
            None => (self.unfenced.extract_if(keys(context, None), |_, _| true))
                .for_each(|(key, mut unfenced)| fence(key as u32, &mut unfenced)),
        }
        self.clock.join(complete);
        self.check_returned();
    }

    /// Reports those of the `returned` buffers that have changed, and stops watching them.
    #[inline]
    fn check_returned(&mut self) {
        let Some(reader) = self.reader.as_mut().filter(|_| !self.returned.is_empty()) else {
            return;
        };
        for (state, watched) in reader.check(&self.returned).zip(&self.returned) {
            self.unwatched += u64::from(state == BufferState::Unreadable);
            if state != BufferState::Changed {
                continue;
            }
            let Range { start, end } = watched.buffer.span();
            let target = watched.access.series.target();
            self.outbox.add(target, item::CHANGED_BUFFER, |batch| {
                watched.access.write(batch);
                batch.put([start, end]);
            });
            self.outbox.flush();
        }
        let weights = self.returned.drain(..).map(|watched| watched.weight());
        self.watched_bytes -= weights.sum::<usize>();
    }

    /// Call before this rank unlocks the lock at `word`.
    pub(in crate::observe) fn release(&mut self, word: SyncWord) {
        self.release_at(word.rank, SyncPoint::word(word.bytes));
    }

    /// Call once this rank has read `word`.
    #[inline]
    pub(crate) fn acquire(&mut self, word: SyncWord) {
        let point = SyncPoint::word(word.bytes);
        // A rank that polls a word, or is its only user, learns nothing.
        if !self.outbox.has_nothing_new(word.rank, point, &self.clock) {
            self.acquire_at(word.rank, point);
        }
    }

    /// Call before a collective: `collective` is the team and the collective's number. Returns whether
    /// this rank released its clock, which it does only if that is ahead of the common one.
    pub(in crate::observe) fn arrive(&mut self, leader: u32, [team, number]: [u64; 2]) -> bool {
        self.acquire_flags();
        let started = self
            .common
            .covers(Series::started_by(self.rank), self.issued);
        let is_new = !started || !self.common.includes(&self.clock);
        if is_new {
            self.release_at(leader, SyncPoint::collective(team, number));
        }
        is_new
    }

    /// Call after a collective in which any member released its clock.
    pub(in crate::observe) fn depart(
        &mut self,
        leader: u32,
        [team, number]: [u64; 2],
        of_all: bool,
    ) {
        let point = SyncPoint::collective(team, number);
        self.acquire_at(leader, point);
        if of_all {
            self.observers
                .own
                .with_target(|target| target.retire(point, &self.found));
            // Other targets may not yet have dropped the accesses that `found` covers, but they have
            // dropped those of the previous common clock.
            self.clock.forget(&self.common);
            self.common.forget(&self.common.clone());
            self.common.join(&self.found);
        }
    }

    pub(super) fn release_at(&mut self, rank: u32, point: SyncPoint) {
        self.acquire_flags();
        let mut started = VectorClock::default();
        started.raise(Series::started_by(self.rank), self.issued);
        self.outbox.release(rank, point, &[&self.clock, &started]);
    }

    /// It leaves the acquired clock in `found`.
    pub(super) fn acquire_at(&mut self, rank: u32, point: SyncPoint) {
        let mut found = std::mem::take(&mut self.found);
        self.outbox.acquire(rank, point, &mut found);
        self.merge(&found);
        self.found = found;
    }

    /// Acquires the clocks that were released at this rank's flags.
    #[inline(always)]
    fn acquire_flags(&mut self) {
        if self.outbox.own_mailbox.has_new_flags() {
            self.acquire_at(self.rank, SyncPoint::FLAGS);
        }
    }

    fn merge(&mut self, released: &VectorClock) {
        if self.clock.includes(released) {
            return;
        }
        // The accesses so far get checked even if the job dies before this rank's next release.
        self.flush();
        self.clock.join(released);
        self.acquires += 1;
        if self.watched_bytes == 0 {
            return;
        }
        // Learning that a write has taken effect frees its buffer, as a wait does.
        for unfenced in self.unfenced.values_mut() {
            let arrived = |watched: &mut WatchedBuffer| {
                released.covers(watched.access.series, watched.access.number)
            };
            (self.returned).extend(from_fn(|| unfenced.buffers.pop_front_if(arrived)));
        }
        self.check_returned();
    }

    /// Returns once the targets have all accesses so far.
    pub(crate) fn flush(&mut self) {
        self.outbox.flush();
    }
}
