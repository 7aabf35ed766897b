//! Queries to the observers of other ranks, and the answers to theirs. They travel as calls of the
//! control service, which works while the data path is stuck and while the rank computes.

use std::io;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use super::hang::WaitState;
use super::message::{Reader, Writer, malformed};
use super::race::TargetChecker;
use super::trace::Timeline;
use crate::boot::{Boot, Control, GRACE, Service};
use crate::memory::lock;

const OBSERVER: Service = Service::named("observer");

/// The first byte of a query.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Query {
    /// A batch for the race checker follows.
    Check,
    /// May the asker write the hang report?
    Claim,
    /// What is the rank waiting for?
    Waits,
    Timeline,
}

/// All that other ranks can ask about. Nothing waits for the network while it holds these locks.
pub(super) struct ObservedState {
    pub(super) target: Mutex<TargetChecker>,
    pub(super) waits: Mutex<WaitState>,
    pub(super) timeline: Option<Timeline>,
}

impl ObservedState {
    /// `None` if the query is malformed.
    pub(super) fn answer(&self, query: &[u8]) -> Option<Vec<u8>> {
        use Query::*;
        let (mut query, mut answer) = (Reader(query), Writer::default());
        match [Check, Claim, Waits, Timeline].get(usize::from(query.take::<u8>()?))? {
            Check => lock(&self.target).serve(&mut query, &mut answer)?,
            Claim => _ = answer.put(u8::from(lock(&self.waits).claim())),
            Waits => lock(&self.waits).write(&mut answer),
            Timeline => (self.timeline.iter()).for_each(|timeline| timeline.write(&mut answer)),
        }
        Some(answer.0)
    }
}

/// The observers of all ranks, this one's included.
pub(super) struct Observers {
    pub(super) rank: u32,
    pub(super) ranks: u32,
    pub(super) own: Arc<ObservedState>,
    boot: Arc<dyn Boot>,
    control: Arc<Control>,
}

impl Observers {
    /// Starts answering from `own`.
    pub(super) fn new(boot: Arc<dyn Boot>, control: Arc<Control>, own: ObservedState) -> Self {
        let own = Arc::new(own);
        let (answering, job) = (own.clone(), boot.clone());
        control.on_call(OBSERVER, move |rank, query| {
            let refuse = || job.abort(&format!("rank {rank} sent a malformed query"));
            answering.answer(query).unwrap_or_else(refuse)
        });
        Self {
            rank: boot.rank() as u32,
            ranks: boot.size() as u32,
            own,
            boot,
            control,
        }
    }

    /// Sends each rank its query, all at the same time, and returns the answers in the same order.
    /// One that has not come within `limit` is an error of the kind `WouldBlock`.
    pub(super) fn ask_all(
        &self,
        queries: impl IntoIterator<Item = (u32, Vec<u8>)>,
        limit: Duration,
    ) -> Vec<(u32, io::Result<Vec<u8>>)> {
        let send = |(rank, query): (u32, Vec<u8>)| {
            let (sender, answer) = mpsc::sync_channel(1);
            if rank == self.rank {
                _ = sender.send(self.own.answer(&query).ok_or_else(malformed));
            } else {
                let done = move |answer| _ = sender.send(answer);
                self.control.call(rank as usize, OBSERVER, query, done);
            }
            (rank, answer)
        };
        let (pending, sent): (Vec<_>, _) =
            (queries.into_iter().map(send).collect(), Instant::now());
        let late = |_| io::Error::new(io::ErrorKind::WouldBlock, format!("{limit:?} have passed"));
        let receive = |(rank, answer): (u32, mpsc::Receiver<_>)| {
            let answer = answer.recv_timeout(limit.saturating_sub(sent.elapsed()));
            (rank, answer.map_err(late).flatten())
        };
        pending.into_iter().map(receive).collect()
    }

    pub(super) fn ask(&self, rank: u32, query: Query, limit: Duration) -> io::Result<Vec<u8>> {
        self.ask_all([(rank, vec![query as u8])], limit).remove(0).1
    }

    /// [`ask_all`](Self::ask_all) for the race checker, which cannot go on without its answers.
    pub(super) fn ask_or_abort(
        &self,
        batches: impl IntoIterator<Item = (u32, Writer)>,
        timeout: Option<Duration>,
    ) -> Vec<Vec<u8>> {
        let abort = |rank, cause: io::Error| {
            // If that rank has failed, its own message is the one that matters.
            std::thread::sleep(GRACE);
            let cause = match cause.kind() {
                io::ErrorKind::WouldBlock => "timed out (FARSPAN_TIMEOUT)".to_owned(),
                _ => cause.to_string(),
            };
            (self.boot).abort(&format!(
                "the race checker gets no answer from rank {rank}: {cause}"
            ))
        };
        let queries = batches.into_iter().map(|(rank, batch)| (rank, batch.0));
        (self
            .ask_all(queries, timeout.unwrap_or(Duration::MAX))
            .into_iter())
        .map(|(rank, answer)| answer.unwrap_or_else(|cause| abort(rank, cause)))
        .collect()
    }

    /// Ends the job for an answer that the race checker cannot read.
    pub(super) fn refuse_answer(&self, rank: u32) -> ! {
        (self.boot).abort(&format!("rank {rank} sent a malformed answer"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn malformed_queries_are_refused() {
        let state = ObservedState {
            target: Mutex::default(),
            waits: Mutex::default(),
            timeline: None,
        };
        let item = |kind: u8, words: &[u64]| {
            [&[Query::Check as u8, kind], bytemuck::cast_slice(words)].concat()
        };
        // An access is a series, a number, an allocation, an effect, its bytes and a clock.
        let access = |bytes: &[u64]| {
            let bytes = bytemuck::cast_slice(bytes);
            [&item(1, &[0; 4])[..], &[0; 4], bytes, &[0; 8]].concat()
        };
        let valid = [
            item(0, &[1, 0, 0, 5]),
            item(6, &[8, 16]),
            access(&[0, 136, 8, 1, 3, 64, 0]),
            access(&[8, 72, 8, 0, 2, 8, 64]),
        ];
        for query in valid {
            assert!(state.answer(&query).is_some());
            assert!((2..query.len()).all(|len| state.answer(&query[..len]).is_none()));
        }
        let malformed = [
            ("nothing", vec![]),
            ("an unknown query", vec![4]),
            ("an unknown item", item(99, &[])),
            ("a clock longer than memory", item(0, &[1 << 50])),
            ("a word that ends before it starts", item(6, &[100, 0])),
            ("a list longer than memory", access(&[0, 8, 8, 1 << 50])),
            ("a length that wraps", access(&[0, 8, 8, 1 << 60, 0])),
            ("no bytes", access(&[8, 8, 0, 0, 0])),
            ("a reversed span", access(&[16, 8, 8, 0, 0])),
            ("too long a span", access(&[0, !0, !0, 0, 0])),
            ("a stride of 0", access(&[0, 8, 8, 1, 3, 0, 0])),
            ("a count of 0", access(&[0, 8, 8, 1, 0, 64, 0])),
            ("rows beyond the span", access(&[0, 8, 8, 1, 3, 64, 0])),
            ("unsorted rows", access(&[8, 72, 8, 0, 3, 8, !0, 64])),
        ];
        for (fault, query) in malformed {
            assert!(state.answer(&query).is_none(), "{fault}");
        }
    }
}
