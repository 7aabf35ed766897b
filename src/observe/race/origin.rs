//! The checker's state for a rank as the origin of accesses: its clock and its unfenced operations.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::access::{CLASSES, Effect, RemoteAccess, Role, is_blocking};
use super::buffer::WatchedBuffer;
use super::byte_set::ByteSet;
use super::clock::{Series, VectorClock};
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
    /// An effect on a region of an allocation: the payload's, and then its signal's.
    pub(crate) accesses: [Option<(Effect, u64, ByteSet)>; 2],
    /// The addresses that a non-blocking write reads.
    pub(crate) buffer: Option<ByteSet>,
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
    fn add_to(&self, clock: &mut VectorClock, series: Series, limit: impl Fn(u32) -> u64) {
        for (class, &last) in (0..).zip(&self.last) {
            clock.raise(Series { class, ..series }, last.min(limit(class)));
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

pub(crate) struct OriginChecker {
    rank: u32,
    /// A signal follows only the writes that have been waited for, as in OpenSHMEM.
    weak_order: bool,
    observers: Arc<Observers>,
    outbox: Outbox,
    sites: Sites,
    issued: u64,
    clock: VectorClock,
    /// A clock that all ranks have acquired, in the latest collective of all that advanced it.
    common: VectorClock,
    /// By context and target.
    unfenced: BTreeMap<(u32, u32), Unfenced>,
    /// Room for the clock that is being acquired.
    found: VectorClock,
    watched_bytes: usize,
    /// `/proc/self/mem`, which a process that is not dumpable cannot open.
    memory: Option<File>,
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
            outbox: Outbox::new(observers.clone(), mailboxes, options.timeout),
            observers,
            sites: Sites::default(),
            issued: 0,
            clock: VectorClock::default(),
            common: VectorClock::default(),
            unfenced: BTreeMap::new(),
            found: VectorClock::default(),
            watched_bytes: 0,
            memory: File::open("/proc/self/mem").ok(),
            unwatched: 0,
        }
    }

    /// The number of the latest operation.
    pub(crate) fn issued(&self) -> u64 {
        self.issued
    }

    fn series(&self, context: u32, target: u32, class: u32) -> Series {
        let origin = self.rank;
        Series {
            target,
            origin,
            context,
            class,
        }
    }

    /// Records an operation, and returns its number.
    pub(crate) fn start(&mut self, operation: CheckedOperation) -> u64 {
        self.acquire_flags();
        let CheckedOperation {
            context,
            target,
            role,
            blocking,
            ..
        } = operation;
        self.issued += 1;
        let (number, series) = (
            self.issued,
            self.series(context, target, role.class(blocking)),
        );
        let site = self.sites.here(&self.observers.own.backtraces);
        let unfenced = self.unfenced.entry((context, target)).or_default();
        let mut own = VectorClock::default();
        own.join(self.clock.between(self.rank, target));
        unfenced.add_to(&mut own, series, |class| unfenced.returned(class));
        unfenced.last[series.class as usize] = number;

        let mut buffer = operation.buffer;
        for (effect, allocation, region) in operation.accesses.into_iter().flatten() {
            let access = RemoteAccess {
                series,
                number,
                effect,
                site,
                allocation,
                region,
            };
            self.outbox.add(target, &self.clock, item::ACCESS, |batch| {
                access.write(batch);
                batch.list(&own);
            });
            match (buffer.take(), &self.memory) {
                (Some(buffer), Some(memory)) if self.watched_bytes <= WATCHED_BYTES => {
                    let watched = WatchedBuffer::new(access, buffer, memory);
                    self.watched_bytes += watched.weight();
                    unfenced.buffers.push_back(watched);
                }
                (Some(_), _) => self.unwatched += 1,
                (None, _) => {}
            }
        }
        let weak_order = self.weak_order;
        let before = |class| {
            if weak_order {
                unfenced.waited
            } else {
                unfenced.returned(class)
            }
        };
        if role == Role::Read && blocking {
            unfenced.add_to(&mut self.clock, series, before);
            self.clock.raise(series, number);
        }
        if let Some(word) = operation.releases_at {
            own.clear();
            unfenced.add_to(&mut own, series, before);
            own.raise(series, number);
            own.raise(Series::started_by(self.rank), number);
            let (point, clocks) = (SyncPoint::word(word.bytes), [&self.clock, &own]);
            self.outbox.release(word.rank, point, clocks);
            if operation.is_flag {
                self.outbox.release(word.rank, SyncPoint::FLAGS, clocks);
            }
        } else if self.outbox.is_full() {
            self.flush();
        }
        number
    }

    /// Stops watching the buffer of the operation `number`, which has taken a copy of its bytes.
    pub(crate) fn unwatch_buffer(&mut self, context: u32, target: u32, number: u64) {
        if let Some(Unfenced { buffers, .. }) = self.unfenced.get_mut(&(context, target))
            && let Some(at) = buffers
                .iter()
                .rposition(|watched| watched.access.number == number)
        {
            self.watched_bytes -= buffers.remove(at).as_ref().map_or(0, WatchedBuffer::weight);
        }
    }

    fn unfenced_keys(&self, context: u32, target: Option<u32>) -> SmallVec<[(u32, u32); 4]> {
        let targets = (context, target.unwrap_or(0))..=(context, target.unwrap_or(u32::MAX));
        self.unfenced.range(targets).map(|(&key, _)| key).collect()
    }

    /// The operations up to `number`, on one target or all, have been waited for.
    pub(crate) fn waited(&mut self, context: u32, target: Option<u32>, number: u64) {
        for key in self.unfenced_keys(context, target) {
            let series = self.series(key.0, key.1, Role::Read.class(false));
            let unfenced = self.unfenced.get_mut(&key).expect("just listed");
            // A completed read proves that the operations which had returned before it took effect.
            let answered = unfenced.last[series.class as usize].min(number);
            if answered > unfenced.waited {
                unfenced.add_to(&mut self.clock, series, |class| {
                    unfenced.returned(class).min(answered)
                });
                self.clock.raise(series, answered);
            }
            unfenced.waited = unfenced.waited.max(number.min(self.issued));
            let over = unfenced
                .buffers
                .partition_point(|watched| watched.access.number <= number);
            let buffers: Vec<WatchedBuffer> = unfenced.buffers.drain(..over).collect();
            self.check_buffers(buffers);
        }
    }

    /// All operations, on one target or all, have taken effect.
    pub(crate) fn fenced(&mut self, context: u32, target: Option<u32>) {
        // One join is quicker than many insertions into a large clock.
        let (mut complete, mut buffers) = (VectorClock::default(), Vec::new());
        let (origin, class) = (self.rank, 0);
        let targets = (context, target.unwrap_or(0))..=(context, target.unwrap_or(u32::MAX));
        for ((_, target), unfenced) in self.unfenced.extract_if(targets, |_, _| true) {
            let series = Series {
                target,
                origin,
                context,
                class,
            };
            unfenced.add_to(&mut complete, series, |_| u64::MAX);
            buffers.extend(unfenced.buffers);
        }
        self.clock.join(&complete);
        self.check_buffers(buffers);
    }

    /// Reports those of these buffers that have changed, and stops watching them.
    fn check_buffers(&mut self, buffers: impl IntoIterator<Item = WatchedBuffer>) {
        for watched in buffers {
            self.watched_bytes -= watched.weight();
            if !self.memory.iter().all(|memory| watched.is_intact(memory)) {
                let Range { start, end } = watched.buffer.span();
                let target = watched.access.series.target;
                self.outbox
                    .add(target, &self.clock, item::CHANGED_BUFFER, |batch| {
                        watched.access.write(batch);
                        batch.put([start, end]);
                    });
                self.flush();
            }
        }
    }

    /// Call before this rank unlocks the lock at `word`.
    pub(in crate::observe) fn release(&mut self, word: SyncWord) {
        self.release_at(word.rank, SyncPoint::word(word.bytes));
    }

    /// Call once this rank has read `word`.
    pub(crate) fn acquire(&mut self, word: SyncWord) {
        self.acquire_at(word.rank, SyncPoint::word(word.bytes));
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
        self.outbox.release(rank, point, [&self.clock, &started]);
    }

    /// It leaves the acquired clock in `found`.
    pub(super) fn acquire_at(&mut self, rank: u32, point: SyncPoint) {
        let mut found = std::mem::take(&mut self.found);
        self.outbox.acquire(rank, point, &self.clock, &mut found);
        self.merge(&found);
        self.found = found;
    }

    /// Acquires the clocks that were released at this rank's flags.
    #[inline]
    fn acquire_flags(&mut self) {
        if let Some(released) = self.outbox.own_mailbox().acquire_flags() {
            self.merge(&released);
        }
    }

    fn merge(&mut self, released: &VectorClock) {
        if self.clock.includes(released) {
            return;
        }
        // All accesses of a batch share one clock.
        self.flush();
        self.clock.join(released);
        if self.watched_bytes == 0 {
            return;
        }
        // Learning that a write has taken effect frees its buffer, as a wait does.
        let mut buffers = Vec::new();
        for unfenced in self.unfenced.values_mut() {
            let arrived = |watched: &mut WatchedBuffer| {
                released.covers(watched.access.series, watched.access.number)
            };
            buffers.extend(std::iter::from_fn(|| {
                unfenced.buffers.pop_front_if(arrived)
            }));
        }
        self.check_buffers(buffers);
    }

    /// Returns once the targets have all accesses so far.
    pub(crate) fn flush(&mut self) {
        self.outbox.flush();
    }
}
