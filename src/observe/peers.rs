//! Queries to the observers of other ranks, and the answers to theirs. They travel as calls of the
//! control service, which works while the data path is stuck and while the rank computes.

use std::io;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use super::hang::WaitState;
use super::message::{Reader, Writer, malformed};
use super::race::{Backtraces, Mailbox, Report, TargetChecker};
use super::trace::Timeline;
use crate::boot::{Boot, Control, GRACE, Service, say};
use crate::memory::lock;

const OBSERVER: Service = Service::named("observer");
/// How long a rank gets to read its debug information for a report.
const SITE_TIME: Duration = Duration::from_secs(20);
const REPORT_INTERVAL: Duration = Duration::from_millis(50);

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
    /// Where is the site that follows?
    Site,
}

/// All that other ranks can ask about. Nothing waits for the network while it holds these locks.
pub(super) struct ObservedState {
    /// `None` while the race checker is off.
    target: Option<Mutex<TargetChecker>>,
    mailbox: Option<Mailbox>,
    pub(super) backtraces: Backtraces,
    pub(super) waits: Mutex<WaitState>,
    pub(super) timeline: Option<Timeline>,
}

impl ObservedState {
    pub(super) fn new(
        mailbox: Option<Mailbox>,
        timeline: Option<Timeline>,
        weak_order: bool,
    ) -> Self {
        let new_target = |mailbox| Mutex::new(TargetChecker::new(mailbox, weak_order));
        Self {
            target: mailbox.clone().map(new_target),
            mailbox,
            backtraces: Backtraces::default(),
            waits: Mutex::default(),
            timeline,
        }
    }

    /// Runs `step` on the race checker, if that is on, once it has checked what is in its mailbox.
    pub(super) fn with_target<R>(&self, step: impl FnOnce(&mut TargetChecker) -> R) -> Option<R> {
        (self.target.as_ref()).map(|target| step(lock(target).catch_up()))
    }

    /// `None` if the query is malformed.
    pub(super) fn answer(&self, query: &[u8]) -> Option<Vec<u8>> {
        use Query::*;
        let (mut query, mut answer) = (Reader(query), Writer::default());
        match [Check, Claim, Waits, Timeline, Site].get(usize::from(query.take::<u8>()?))? {
            Check => self.with_target(|target| target.serve(&mut query, &mut answer))??,
            Site => _ = answer.text(&self.backtraces.describe(query.take()?)),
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
    /// Held while reports are printed, so that a rank that goes on knows that they are out.
    printing: Mutex<()>,
}

impl Observers {
    /// Starts answering from `own`.
    pub(super) fn new(boot: Arc<dyn Boot>, control: Arc<Control>, own: ObservedState) -> Arc<Self> {
        let own = Arc::new(own);
        let (answering, job) = (own.clone(), boot.clone());
        control.on_call(OBSERVER, move |rank, query| {
            let refuse = || job.abort(&format!("rank {rank} sent a malformed query"));
            answering.answer(query).unwrap_or_else(refuse)
        });
        Arc::new(Self {
            rank: boot.rank() as u32,
            ranks: boot.size() as u32,
            own,
            boot,
            control,
            printing: Mutex::default(),
        })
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

    pub(super) fn abort(&self, cause: &str) -> ! {
        self.boot.abort(cause)
    }

    /// Checks what is in this rank's mailbox, and prints the races found so far.
    pub(super) fn print_reports(&self) {
        let _only_thread = lock(&self.printing);
        let reports = self
            .own
            .with_target(|target| std::mem::take(target.reports()));
        for Report {
            heading,
            accesses,
            cause,
        } in reports.into_iter().flatten()
        {
            let describe = |(access, origin, site): (String, u32, u32)| {
                let query = [&[Query::Site as u8], &site.to_ne_bytes()[..]].concat();
                let answer = self.ask_all([(origin, query)], SITE_TIME).remove(0).1;
                let frames = Reader(&answer.unwrap_or_default()).text();
                format!("\n    {access}{}", frames.unwrap_or_default())
            };
            let accesses: String = accesses.into_iter().map(describe).collect();
            say(&format!("{heading}{accesses}\n    {cause}"));
        }
    }

    /// Starts a thread that checks the mailbox, if there is one, while the origins go on, and prints
    /// reports while the rank computes, in case the job then dies. The control service's thread
    /// cannot, since it must not wait for other ranks.
    pub(super) fn keep_reporting(self: &Arc<Self>) -> io::Result<()> {
        let Some(mailbox) = self.own.mailbox.clone() else {
            return Ok(());
        };
        let observers = Arc::downgrade(self);
        let run = move || {
            while observers.upgrade().map(|it| it.print_reports()).is_some() {
                mailbox.sleep(REPORT_INTERVAL, || observers.strong_count() == 0);
            }
        };
        let thread = std::thread::Builder::new().name("farspan-report".to_owned());
        thread.spawn(run).map(drop)
    }
}

impl Drop for Observers {
    fn drop(&mut self) {
        // The reporting thread keeps the arena mapped until it ends.
        self.own.mailbox.iter().for_each(Mailbox::wake);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn malformed_queries_are_refused() {
        let state = ObservedState::new(Some(Mailbox::private()), None, false);
        let item = |kind: u8, words: &[u64]| {
            [&[Query::Check as u8, kind], bytemuck::cast_slice(words)].concat()
        };
        // An access is a series, a number, an allocation, an effect with a site, and its bytes.
        let access = |bytes: &[u64]| {
            let bytes = bytemuck::cast_slice(bytes);
            [&item(1, &[0; 4])[..], bytes].concat()
        };
        let valid = [
            item(0, &[3, 1, 0, 5]),
            access(&[8, 16, 8]),
            item(4, &[0, 8, 16]),
            item(5, &[3, 1, 0, 5]),
            access(&[0, 136, 8, 1, 3, 64, 0]),
            access(&[8, 72, 8, 0, 2, 8, 64]),
        ];
        for query in valid {
            assert!(state.answer(&query).is_some());
            assert!((2..query.len()).all(|len| state.answer(&query[..len]).is_none()));
        }
        let malformed = [
            ("nothing", vec![]),
            ("an unknown query", vec![5]),
            ("an unknown item", item(99, &[])),
            ("a clock longer than memory", item(0, &[3, 1 << 50])),
            ("a clock out of order", item(0, &[3, 2, 1, 5, 0, 5])),
            ("a list longer than memory", access(&[0, 16, 8, 1 << 50])),
            ("a length that wraps", access(&[0, 16, 8, 1 << 60, 0])),
            ("no bytes", access(&[8, 8, 0])),
            ("a reversed span", access(&[16, 8, 8])),
            ("too long a span", access(&[0, !0, !0])),
            ("a stride of 0", access(&[0, 16, 8, 2, 2, 8, 3, 0, 0])),
            ("a count of 0", access(&[0, 16, 8, 2, 2, 8, 0, 64, 0])),
            ("rows beyond the span", access(&[0, 16, 8, 1, 3, 64, 0])),
            ("unsorted rows", access(&[8, 72, 8, 0, 3, 8, !0, 64])),
        ];
        for (fault, query) in malformed {
            assert!(state.answer(&query).is_none(), "{fault}");
        }
    }
}
