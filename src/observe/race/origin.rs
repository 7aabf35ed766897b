//! The checker's state for a rank as the origin of accesses: its clock and its unfenced operations.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::access::{CLASSES, Effect, RemoteAccess, Role, is_blocking};
use super::buffer::WatchedBuffer;
use super::byte_set::ByteSet;
use super::clock::{Series, VectorClock};
use super::item;
use crate::Options;
use crate::memory::lock;
use crate::observe::message::{Reader, Writer};
use crate::observe::{Observers, Query};

/// Unsent accesses take at most about this much.
const BATCH_BYTES: usize = 256 << 10;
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
    pub(crate) accesses: Vec<(Effect, u64, ByteSet)>,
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
    timeout: Option<Duration>,
    issued: u64,
    clock: VectorClock,
    /// A clock that all ranks have acquired, in the latest collective of all that advanced it.
    common: VectorClock,
    /// By context and target.
    unfenced: BTreeMap<(u32, u32), Unfenced>,
    /// By target.
    batches: BTreeMap<u32, Writer>,
    batch_bytes: usize,
    watched_bytes: usize,
    /// `/proc/self/mem`, which a process that is not dumpable cannot open.
    memory: Option<File>,
    /// Buffers that could not be watched.
    pub(in crate::observe) unwatched: u64,
}

impl OriginChecker {
    pub(in crate::observe) fn new(observers: Arc<Observers>, options: &Options) -> Self {
        crate::boot::prepare_descriptors();
        Self {
            rank: observers.rank,
            weak_order: options.weak_order,
            observers,
            timeout: options.timeout,
            issued: 0,
            clock: VectorClock::default(),
            common: VectorClock::default(),
            unfenced: BTreeMap::new(),
            batches: BTreeMap::new(),
            batch_bytes: 0,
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
        let mut unfenced = self.unfenced.remove(&(context, target)).unwrap_or_default();
        let mut own = self.clock.between(self.rank, target);
        unfenced.add_to(&mut own, series, |class| unfenced.returned(class));
        unfenced.last[series.class as usize] = number;

        let mut buffer = operation.buffer;
        for (effect, allocation, region) in operation.accesses {
            let access = RemoteAccess {
                series,
                number,
                effect,
                allocation,
                region,
            };
            self.add(target, item::ACCESS, |batch| {
                access.write(batch);
                own.write(batch);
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
            let mut released = self.to_release();
            unfenced.add_to(&mut released, series, before);
            released.raise(series, number);
            let kind = if operation.is_flag {
                item::RELEASE_AT_FLAG
            } else {
                item::RELEASE_AT_WORD
            };
            self.release_at(word.rank, kind, bytemuck::cast(word.bytes), &released);
        } else if self.batch_bytes > BATCH_BYTES {
            self.flush();
        }
        self.unfenced.insert((context, target), unfenced);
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

    fn unfenced_keys(&self, context: u32, target: Option<u32>) -> Vec<(u32, u32)> {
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
        for key in self.unfenced_keys(context, target) {
            let (unfenced, series) = (self.unfenced.remove(&key), self.series(key.0, key.1, 0));
            let unfenced = unfenced.expect("just listed");
            unfenced.add_to(&mut self.clock, series, |_| u64::MAX);
            self.check_buffers(unfenced.buffers);
        }
    }

    /// Reports those of these buffers that have changed, and stops watching them.
    fn check_buffers(&mut self, buffers: impl IntoIterator<Item = WatchedBuffer>) {
        for watched in buffers {
            self.watched_bytes -= watched.weight();
            if !self.memory.iter().all(|memory| watched.is_intact(memory)) {
                let Range { start, end } = watched.buffer.span();
                self.add(
                    watched.access.series.target,
                    item::CHANGED_BUFFER,
                    |batch| {
                        watched.access.write(batch);
                        batch.put([start, end]);
                    },
                );
                self.flush();
            }
        }
    }

    /// Call before this rank unlocks the lock at `word`.
    pub(in crate::observe) fn release(&mut self, word: SyncWord) {
        self.acquire_flags();
        self.release_at(
            word.rank,
            item::RELEASE_AT_WORD,
            bytemuck::cast(word.bytes),
            &self.to_release(),
        );
    }

    /// Call once this rank has read `word`.
    pub(crate) fn acquire(&mut self, word: SyncWord) {
        let found = self.acquire_at(word.rank, item::ACQUIRE_AT_WORD, bytemuck::cast(word.bytes));
        self.merge(&found);
    }

    /// Call before a collective: `collective` is the team and the collective's number. Returns whether
    /// this rank released its clock, which it does only if that is ahead of the common one.
    pub(in crate::observe) fn arrive(&mut self, leader: u32, collective: [u64; 2]) -> bool {
        self.acquire_flags();
        let released = self.to_release();
        let is_new = !self.common.includes(&released);
        if is_new {
            self.release_at(leader, item::RELEASE_AT_COLLECTIVE, collective, &released);
        }
        is_new
    }

    /// Call after a collective in which any member released its clock.
    pub(in crate::observe) fn depart(&mut self, leader: u32, collective: [u64; 2], of_all: bool) {
        let found = self.acquire_at(leader, item::ACQUIRE_AT_COLLECTIVE, collective);
        self.merge(&found);
        if of_all {
            let target = &mut *lock(&self.observers.own.target);
            target.history.retire(&found);
            target.sync.retire(&found);
            // Other targets may not yet have dropped the accesses that `found` covers, but they have
            // dropped those of the previous common clock.
            self.clock.forget(&self.common);
            self.common.forget(&self.common.clone());
            self.common.join(&found);
        }
    }

    /// The clock that this rank releases.
    fn to_release(&self) -> VectorClock {
        let mut released = self.clock.clone();
        released.raise(Series::started_by(self.rank), self.issued);
        released
    }

    /// Acquires the clocks that were released at this rank's flags.
    fn acquire_flags(&mut self) {
        let at_flags = lock(&self.observers.own.target).sync.at_flags.take();
        at_flags.iter().for_each(|released| self.merge(released));
    }

    fn merge(&mut self, released: &VectorClock) {
        if self.clock.includes(released) {
            return;
        }
        // All accesses of a batch share one clock.
        self.flush();
        self.clock.join(released);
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

    fn add(&mut self, target: u32, kind: u8, write: impl FnOnce(&mut Writer)) {
        let batch = self.batches.entry(target).or_default();
        let before = batch.0.len();
        if before == 0 {
            batch.put(Query::Check as u8).put(item::CLOCK);
            self.clock
                .for_target(target)
                .without(self.rank)
                .write(batch);
        }
        write(batch.put(kind));
        self.batch_bytes += batch.0.len() - before;
    }

    /// Returns once the targets have recorded all accesses so far.
    pub(crate) fn flush(&mut self) {
        self.batch_bytes = 0;
        self.observers
            .ask_or_abort(std::mem::take(&mut self.batches), self.timeout);
    }

    fn release_at(&mut self, rank: u32, kind: u8, place: [u64; 2], released: &VectorClock) {
        let last = self.batches.remove_entry(&rank);
        self.flush();
        self.batches.extend(last);
        self.add(rank, kind, |batch| released.write(batch.put(place)));
        self.flush();
    }

    fn acquire_at(&mut self, rank: u32, kind: u8, place: [u64; 2]) -> VectorClock {
        self.add(rank, kind, |batch| _ = batch.put(place));
        let batch = self.batches.remove_entry(&rank);
        let answers = self.observers.ask_or_abort(batch, self.timeout);
        let clock = VectorClock::read(&mut Reader(&answers[0]));
        clock.unwrap_or_else(|| self.observers.refuse_answer(rank))
    }
}
