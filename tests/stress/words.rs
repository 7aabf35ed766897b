//! One thread's random atomics, mutexes and signals.

use farspan::{Atomic, Compare, Context, Mutexes, Op, Result, Signal, Team, Window};
use fastrand::Rng;

/// The messages that each thread sends and receives in a round.
pub const MESSAGES: usize = 4;
const MESSAGE_WORDS: usize = 5000;

/// The words that all threads share on each rank, at the start of `Words::words`.
const TICKETS: usize = 0;
const SUM: usize = 1;
const PARITY: usize = 2;
/// Counts the holders of the previous rank's mutex, so that unlocking has to reach a third rank.
const GUARDED: usize = 3;
const SHARED: usize = 4;

pub struct Words {
    threads: usize,
    /// The shared words, then one for each thread of the job.
    words: Window<u64>,
    /// One for each message of each thread here.
    signals: Window<u64>,
    /// Room for each message of each thread of the job.
    mail: Window<u64>,
    mutexes: Mutexes,
}

/// What one thread has done to each rank.
pub struct Tally {
    thread: usize,
    own: Vec<u64>,
    last_ticket: Vec<Option<u64>>,
    /// What it expects to have added to each shared word.
    shared: Vec<[u64; SHARED]>,
    ticket_sum: Vec<u64>,
}

impl Tally {
    pub fn new(thread: usize, ranks: usize) -> Self {
        Self {
            thread,
            own: vec![0; ranks],
            last_ticket: vec![None; ranks],
            shared: vec![[0; SHARED]; ranks],
            ticket_sum: vec![0; ranks],
        }
    }
}

impl Words {
    pub fn new(team: &Team, threads: usize) -> Result<Self> {
        Ok(Self {
            threads,
            words: team.allocate(SHARED + team.size() * threads)?,
            signals: team.allocate(threads * MESSAGES)?,
            mail: team.allocate(threads * MESSAGES * MESSAGE_WORDS)?,
            mutexes: team.mutexes(1)?,
        })
    }

    pub fn step(&self, context: &Context, rng: &mut Rng, tally: &mut Tally) -> Result<()> {
        let rank = rng.usize(..context.size());
        let (shared, value) = (&mut tally.shared[rank], rng.u64(..));
        match rng.u8(..6) {
            0 => {
                let ticket = context.fetch_add(self.words.at(rank, TICKETS)?, 1)?;
                assert!(tally.last_ticket[rank].replace(ticket) < Some(ticket));
                shared[TICKETS] += 1;
                tally.ticket_sum[rank] += ticket;
            }
            1 => {
                let (word, add) = (self.words.at(rank, SUM)?, value >> 32);
                context.scope(|scope| scope.atomic(word, Atomic::Add(add)).map(drop))?;
                shared[SUM] += add;
            }
            2 => {
                context.accumulate_xor(self.words.at(rank, PARITY)?, &[value])?;
                shared[PARITY] ^= value;
            }
            3 => {
                let owner = (rank + context.size() - 1) % context.size();
                let guard = match rng.bool() {
                    true => Some(context.lock(&self.mutexes, owner, 0)?),
                    false => context.try_lock(&self.mutexes, owner, 0)?,
                };
                if guard.is_some() {
                    let word = self.words.at(rank, GUARDED)?;
                    context.put_value(word, context.get_value(word)? + 1)?;
                    shared[GUARDED] += 1;
                }
            }
            _ => (0..4).try_for_each(|_| self.change_own(context, rng, rank, tally))?,
        }
        Ok(())
    }

    /// Mixes puts, gets and every atomic on one word: their routes may differ, but not their order.
    fn change_own(
        &self,
        context: &Context,
        rng: &mut Rng,
        rank: usize,
        tally: &mut Tally,
    ) -> Result<()> {
        let index = SHARED + context.rank() * self.threads + tally.thread;
        let (word, old, new) = (self.words.at(rank, index)?, tally.own[rank], rng.u64(..));
        let swap_if = |expected| Atomic::CompareSwap { expected, new };
        let (atomic, result) = match rng.u8(..10) {
            0 => {
                tally.own[rank] = new;
                return context.put_value(word, new);
            }
            1 => {
                assert_eq!(context.get_value(word)?, old, "a word on rank {rank}");
                return Ok(());
            }
            2 => (Atomic::Fetch, old),
            3 => (Atomic::Set(new), new),
            4 => (swap_if(old), new),
            5 => (swap_if(!old), old),
            6 => (Atomic::Add(new), old.wrapping_add(new)),
            7 => (Atomic::And(new), old & new),
            8 => (Atomic::Or(new), old | new),
            _ => (Atomic::Xor(new), old ^ new),
        };
        let mut fetched = old;
        match rng.u8(..3) {
            0 => context.atomic(word, atomic)?,
            1 => fetched = context.fetch_atomic(word, atomic)?,
            _ => {
                fetched = !old;
                context.scope(|scope| scope.fetch_atomic(word, atomic, &mut fetched).map(drop))?;
            }
        }
        assert_eq!(fetched, old, "{atomic:?} on rank {rank}");
        tally.own[rank] = result;
        Ok(())
    }

    /// Sends a message to the same thread of another rank, and checks the one that comes here.
    /// `common` draws the same numbers on every rank.
    pub fn exchange(
        &self,
        context: &Context,
        common: &mut Rng,
        tally: &Tally,
        message: usize,
    ) -> Result<()> {
        let (me, size) = (context.rank(), context.size());
        let (to_reader, to_store) = (common.usize(..size), common.usize(..size));
        let len = common.usize(..=MESSAGE_WORDS) >> common.u32(..12);
        let (base, way) = (common.u64(..1 << 60), common.u8(..4));
        let text = |writer: usize| (base + writer as u64..).take(len).collect::<Vec<u64>>();
        let slot = tally.thread * MESSAGES + message;
        let place = |rank| {
            self.mail
                .at(rank, slot * MESSAGE_WORDS..slot * MESSAGE_WORDS + len)
        };

        let (reader, writer) = ((me + to_reader) % size, (me + size - to_reader) % size);
        let (signal, mine) = (self.signals.at(reader, slot)?, text(me));
        let mut store = me;
        match way {
            0 => context.put_signal(place(reader)?, &mine, signal, Signal::Set(1))?,
            1 => context.accumulate_signal(place(reader)?, 1, &mine, signal, Signal::Add(1))?,
            2 => {
                context.put(place(reader)?, &mine)?;
                context.put_value(signal, 1)?;
            }
            // Only the fence orders the payload, which goes to a third rank.
            _ => {
                context.put(place((me + to_store) % size)?, &mine)?;
                context.fence((me + to_store) % size)?;
                context.atomic(signal, Atomic::Set(1))?;
                store = (writer + to_store) % size;
            }
        }
        context.wait_until(&self.signals, slot, Compare::Eq, 1)?;
        let mut got = vec![0; len];
        context.get(place(store)?, &mut got)?;
        assert!(
            got == text(writer),
            "a signal of way {way} overtook its {len} words"
        );
        Ok(())
    }

    /// Collective. Checks the shared words against what all threads have done.
    pub fn check(&mut self, team: &Team, tallies: &[Tally]) -> Result<()> {
        let total = |op, of: &dyn Fn(&Tally, usize) -> u64| -> Result<u64> {
            let here = |rank| {
                let parts = tallies.iter().map(|tally| of(tally, rank));
                parts.fold(0, |all, part| {
                    if op == Op::Sum {
                        all + part
                    } else {
                        all ^ part
                    }
                })
            };
            let mut by_rank: Vec<u64> = (0..team.size()).map(here).collect();
            team.all_reduce_in_place(op, &mut by_rank)?;
            Ok(by_rank[team.rank()])
        };
        let got = team.with_local(&mut self.words, |words| words[..SHARED].to_vec())?;
        for (word, &got) in got.iter().enumerate() {
            let op = if word == PARITY { Op::Xor } else { Op::Sum };
            let expected = total(op, &|tally, rank| tally.shared[rank][word])?;
            assert_eq!(got, expected, "shared word {word}");
        }
        let ticket_sum = total(Op::Sum, &|tally, rank| tally.ticket_sum[rank])?;
        assert_eq!(ticket_sum, (0..got[TICKETS]).sum::<u64>(), "the tickets");
        Ok(())
    }
}
