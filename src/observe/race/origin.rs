//! A rank's part as the origin of accesses: what it knows, and what it has under way.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::access::{Access, CLASSES, Effect, Role, is_blocking};
use super::item;
use super::knowledge::{Knowledge, Lane};
use super::loan::Loan;
use super::region::Region;
use crate::Options;
use crate::memory::lock;
use crate::observe::message::{Reader, Writer};
use crate::observe::{Observers, Query};

/// Unsent accesses take at most about this much.
const BATCH_BYTES: usize = 256 << 10;
/// The memory for watching buffers. Past it, further ones go unwatched.
const LOAN_BYTES: usize = 16 << 20;

/// Bytes of a rank that the ranks synchronize through.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Word {
    pub(crate) rank: u32,
    /// Their start and end in that rank's arena.
    pub(crate) bytes: [usize; 2],
}

/// An operation of the program's that is about to start.
pub(crate) struct Operation {
    pub(crate) context: u32,
    pub(crate) target: u32,
    pub(crate) role: Role,
    pub(crate) blocking: bool,
    /// An effect on a region of an allocation: the payload's, and then its signal's.
    pub(crate) accesses: Vec<(Effect, u64, Region)>,
    /// The addresses that a non-blocking write reads.
    pub(crate) buffer: Option<Region>,
    /// Whoever sees the change of this word knows what the origin knew.
    pub(crate) announces: Option<Word>,
    /// The target can see that change only by a plain load, and so is taken to see it at once.
    pub(crate) is_flag: bool,
}

/// One context's unfenced operations on one target.
#[derive(Default)]
struct Flight {
    /// By class, the last number.
    last: [u64; CLASSES as usize],
    /// The operations up to this number have been waited for.
    waited: u64,
    /// Ascending.
    loans: VecDeque<Loan>,
}

impl Flight {
    /// Adds to `knowledge` each class's operations up to its `limit`.
    fn add_to(&self, knowledge: &mut Knowledge, lane: Lane, limit: impl Fn(u32) -> u64) {
        for (class, &last) in (0..).zip(&self.last) {
            knowledge.raise(Lane { class, ..lane }, last.min(limit(class)));
        }
    }

    /// The limit of the operations that take effect before any later one of this flight.
    fn returned(&self, class: u32) -> u64 {
        if is_blocking(class) {
            u64::MAX
        } else {
            self.waited
        }
    }
}

pub(crate) struct Origin {
    rank: u32,
    /// A signal follows only the writes that have been waited for, as in OpenSHMEM.
    weak_order: bool,
    observers: Arc<Observers>,
    timeout: Option<Duration>,
    issued: u64,
    known: Knowledge,
    /// What all ranks know, from the latest collective of all that brought news.
    common: Knowledge,
    /// By context and target.
    flights: BTreeMap<(u32, u32), Flight>,
    /// By target.
    batches: BTreeMap<u32, Writer>,
    batch_bytes: usize,
    loan_bytes: usize,
    /// Buffers that there was no room to watch.
    pub(in crate::observe) unwatched: u64,
}

impl Origin {
    pub(in crate::observe) fn new(observers: Arc<Observers>, options: &Options) -> Self {
        Self {
            rank: observers.rank,
            weak_order: options.weak_order,
            observers,
            timeout: options.timeout,
            issued: 0,
            known: Knowledge::default(),
            common: Knowledge::default(),
            flights: BTreeMap::new(),
            batches: BTreeMap::new(),
            batch_bytes: 0,
            loan_bytes: 0,
            unwatched: 0,
        }
    }

    /// The number of the latest operation.
    pub(crate) fn issued(&self) -> u64 {
        self.issued
    }

    fn lane(&self, context: u32, target: u32, class: u32) -> Lane {
        let origin = self.rank;
        Lane {
            target,
            origin,
            context,
            class,
        }
    }

    /// Records an operation, and returns its number.
    pub(crate) fn start(&mut self, operation: Operation) -> u64 {
        self.overhear();
        let Operation {
            context,
            target,
            role,
            blocking,
            ..
        } = operation;
        self.issued += 1;
        let (number, lane) = (
            self.issued,
            self.lane(context, target, role.class(blocking)),
        );
        let mut flight = self.flights.remove(&(context, target)).unwrap_or_default();
        let mut own = self.known.between(self.rank, target);
        flight.add_to(&mut own, lane, |class| flight.returned(class));
        flight.last[lane.class as usize] = number;

        let mut buffer = operation.buffer;
        for (effect, allocation, region) in operation.accesses {
            let access = Access {
                lane,
                number,
                effect,
                allocation,
                region,
            };
            self.add(target, item::ACCESS, |batch| {
                access.write(batch);
                own.write(batch);
            });
            match buffer.take() {
                Some(_) if self.loan_bytes > LOAN_BYTES => self.unwatched += 1,
                Some(buffer) => {
                    let loan = Loan::new(access, buffer);
                    self.loan_bytes += loan.weight();
                    flight.loans.push_back(loan);
                }
                None => {}
            }
        }
        let weak_order = self.weak_order;
        let before = |class| {
            if weak_order {
                flight.waited
            } else {
                flight.returned(class)
            }
        };
        if role == Role::Read && blocking {
            flight.add_to(&mut self.known, lane, before);
            self.known.raise(lane, number);
        }
        if let Some(word) = operation.announces {
            let mut news = self.news();
            flight.add_to(&mut news, lane, before);
            news.raise(lane, number);
            let kind = if operation.is_flag {
                item::LEAVE_AT_FLAG
            } else {
                item::LEAVE_AT_WORD
            };
            self.leave(word.rank, kind, bytemuck::cast(word.bytes), &news);
        } else if self.batch_bytes > BATCH_BYTES {
            self.flush();
        }
        self.flights.insert((context, target), flight);
        number
    }

    /// The buffer of the operation `number` is the program's again, and nothing is to be checked.
    pub(crate) fn disown(&mut self, context: u32, target: u32, number: u64) {
        if let Some(Flight { loans, .. }) = self.flights.get_mut(&(context, target))
            && let Some(at) = loans.iter().rposition(|loan| loan.access.number == number)
        {
            self.loan_bytes -= loans.remove(at).as_ref().map_or(0, Loan::weight);
        }
    }

    fn flights_to(&self, context: u32, target: Option<u32>) -> Vec<(u32, u32)> {
        let targets = (context, target.unwrap_or(0))..=(context, target.unwrap_or(u32::MAX));
        self.flights.range(targets).map(|(&key, _)| key).collect()
    }

    /// The operations up to `number`, on one target or all, have been waited for.
    pub(crate) fn waited(&mut self, context: u32, target: Option<u32>, number: u64) {
        for key in self.flights_to(context, target) {
            let lane = self.lane(key.0, key.1, Role::Read.class(false));
            let flight = self.flights.get_mut(&key).expect("just listed");
            // An answer shows that what had returned before its question has taken effect too.
            let answered = flight.last[lane.class as usize].min(number);
            if answered > flight.waited {
                flight.add_to(&mut self.known, lane, |class| {
                    flight.returned(class).min(answered)
                });
                self.known.raise(lane, answered);
            }
            flight.waited = flight.waited.max(number.min(self.issued));
            let over = flight
                .loans
                .partition_point(|loan| loan.access.number <= number);
            let loans: Vec<Loan> = flight.loans.drain(..over).collect();
            self.take_back(loans);
        }
    }

    /// All operations, on one target or all, have taken effect.
    pub(crate) fn fenced(&mut self, context: u32, target: Option<u32>) {
        for key in self.flights_to(context, target) {
            let (flight, lane) = (self.flights.remove(&key), self.lane(key.0, key.1, 0));
            let flight = flight.expect("just listed");
            flight.add_to(&mut self.known, lane, |_| u64::MAX);
            self.take_back(flight.loans);
        }
    }

    fn take_back(&mut self, loans: impl IntoIterator<Item = Loan>) {
        for loan in loans {
            self.loan_bytes -= loan.weight();
            if !loan.is_intact() {
                let Range { start, end } = loan.buffer.span();
                self.add(loan.access.lane.target, item::CHANGED_BUFFER, |batch| {
                    loan.access.write(batch);
                    batch.put([start, end]);
                });
                self.flush();
            }
        }
    }

    /// Call before this rank lets go of the lock whose word this is.
    pub(in crate::observe) fn release(&mut self, word: Word) {
        self.overhear();
        self.leave(
            word.rank,
            item::LEAVE_AT_WORD,
            bytemuck::cast(word.bytes),
            &self.news(),
        );
    }

    /// Call once this rank has read `word`.
    pub(crate) fn acquire(&mut self, word: Word) {
        let found = self.collect(word.rank, item::COLLECT_AT_WORD, bytemuck::cast(word.bytes));
        self.learn(&found);
    }

    /// Call before a collective: `meeting` is the team and the collective's number. Returns whether
    /// this rank had anything new to leave.
    pub(in crate::observe) fn arrive(&mut self, leader: u32, meeting: [u64; 2]) -> bool {
        self.overhear();
        let news = self.news();
        let is_new = !self.common.includes(&news);
        if is_new {
            self.leave(leader, item::LEAVE_AT_MEETING, meeting, &news);
        }
        is_new
    }

    /// Call after it, if any member had.
    pub(in crate::observe) fn depart(&mut self, leader: u32, meeting: [u64; 2], of_all: bool) {
        let found = self.collect(leader, item::COLLECT_AT_MEETING, meeting);
        self.learn(&found);
        if of_all {
            let target = &mut *lock(&self.observers.own.target);
            target.ledger.retire(&found);
            target.exchange.retire(&found);
            // Other ledgers may not have retired these yet, but they have those of last time.
            self.known.forget(&self.common);
            self.common.forget(&self.common.clone());
            self.common.join(&found);
        }
    }

    fn news(&self) -> Knowledge {
        let mut news = self.known.clone();
        news.raise(Lane::started_by(self.rank), self.issued);
        news
    }

    fn overhear(&mut self) {
        let overheard = lock(&self.observers.own.target).exchange.overheard.take();
        overheard.iter().for_each(|news| self.learn(news));
    }

    fn learn(&mut self, news: &Knowledge) {
        if self.known.includes(news) {
            return;
        }
        // A batch has one state of knowledge.
        self.flush();
        self.known.join(news);
        // A target's word that a write has arrived hands its buffer back as well as a wait does.
        let mut loans = Vec::new();
        for flight in self.flights.values_mut() {
            let arrived = |loan: &mut Loan| news.covers(loan.access.lane, loan.access.number);
            loans.extend(std::iter::from_fn(|| flight.loans.pop_front_if(arrived)));
        }
        self.take_back(loans);
    }

    fn add(&mut self, target: u32, kind: u8, write: impl FnOnce(&mut Writer)) {
        let batch = self.batches.entry(target).or_default();
        let before = batch.0.len();
        if before == 0 {
            batch.put(Query::Check as u8).put(item::KNOWN);
            self.known
                .for_target(target)
                .without(self.rank)
                .write(batch);
        }
        write(batch.put(kind));
        self.batch_bytes += batch.0.len() - before;
    }

    /// Returns once the targets have entered all accesses so far.
    pub(crate) fn flush(&mut self) {
        self.batch_bytes = 0;
        self.observers
            .ask_or_abort(std::mem::take(&mut self.batches), self.timeout);
    }

    fn leave(&mut self, rank: u32, kind: u8, place: [u64; 2], news: &Knowledge) {
        let last = self.batches.remove_entry(&rank);
        self.flush();
        self.batches.extend(last);
        self.add(rank, kind, |batch| news.write(batch.put(place)));
        self.flush();
    }

    fn collect(&mut self, rank: u32, kind: u8, place: [u64; 2]) -> Knowledge {
        self.add(rank, kind, |batch| _ = batch.put(place));
        let batch = self.batches.remove_entry(&rank);
        Knowledge::read(&mut Reader(
            &self.observers.ask_or_abort(batch, self.timeout)[0],
        ))
    }
}
