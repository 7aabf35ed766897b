//! The timeline: each rank's events and totals, joined into one file of Chrome's trace format.
//!
//! All text in it is the library's own, and needs no escaping.

use std::collections::BTreeMap;
use std::fmt::{self, Write as _};
use std::fs::File;
use std::io::{self, BufWriter, Write as _};
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use super::message::{Reader, Writer, malformed};
use super::peers::{Observers, Query};
use crate::memory::lock;

/// What a rank spends time on. These are the events' categories.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Activity {
    Operation,
    /// Waits for handles, and fences.
    Completion,
    Collective,
    Lock,
    Signal,
}

impl fmt::Display for Activity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["operation", "completion", "collective", "lock", "signal"][*self as usize])
    }
}

/// What the timeline says about a put, get, accumulate or atomic.
pub(crate) struct Traffic<'a> {
    pub(crate) name: &'static str,
    pub(crate) target: usize,
    pub(crate) bytes: usize,
    pub(crate) route: &'static str,
    pub(crate) shape: &'a dyn fmt::Display,
    pub(crate) blocking: bool,
}

/// The operations and bytes of each key.
#[derive(Default)]
struct Tally<K>(BTreeMap<K, [u64; 2]>);

impl<K: Ord + fmt::Display> Tally<K> {
    fn add(&mut self, key: K, bytes: usize) {
        let total = self.0.entry(key).or_default();
        *total = [total[0] + 1, total[1].saturating_add(bytes as u64)];
    }

    fn to_json(&self) -> String {
        object(
            self.0
                .iter()
                .map(|(key, total)| (key, format!("{total:?}"))),
        )
    }
}

fn object(fields: impl Iterator<Item = (impl fmt::Display, impl fmt::Display)>) -> String {
    let fields: Vec<String> = fields
        .map(|(key, value)| format!("\"{key}\":{value}"))
        .collect();
    format!("{{{}}}", fields.join(","))
}

/// The totals count dropped events too.
#[derive(Default)]
struct TimelineData {
    /// Each event starts with a comma.
    events: String,
    dropped: u64,
    first_drop: Duration,
    times: BTreeMap<Activity, Duration>,
    targets: Tally<usize>,
    /// By the power of two at or above the size.
    sizes: Tally<usize>,
    routes: Tally<&'static str>,
    operations: Tally<&'static str>,
}

pub(crate) struct Timeline {
    rank: usize,
    node: usize,
    started: Instant,
    /// When this rank started, after the first.
    lag: Duration,
    most_bytes: usize,
    record: Mutex<TimelineData>,
}

/// A time in the format's unit, with all its digits.
struct Microseconds(Duration);

impl fmt::Display for Microseconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}.{:03}",
            self.0.as_micros(),
            self.0.subsec_nanos() % 1000
        )
    }
}

/// Threads are numbered across the job, since Perfetto takes equal numbers for one thread.
fn thread_number(rank: usize) -> usize {
    static THREADS: AtomicU32 = AtomicU32::new(0);
    thread_local!(static NUMBER: u32 = THREADS.fetch_add(1, Ordering::Relaxed));
    1000 * (rank + 1) + NUMBER.with(|&number| number as usize % 1000)
}

impl Timeline {
    pub(super) fn new(
        rank: usize,
        node: usize,
        started: Instant,
        lag: Duration,
        most_bytes: usize,
    ) -> Self {
        let record = Mutex::default();
        Self {
            rank,
            node,
            started,
            lag,
            most_bytes,
            record,
        }
    }

    /// Records an operation whose call lasted from `since` until now.
    pub(crate) fn operation(&self, since: Instant, traffic: Traffic) {
        let Traffic {
            name,
            target,
            bytes,
            route,
            shape,
            blocking,
        } = traffic;
        let (lasted, record) = (since.elapsed(), &mut *lock(&self.record));
        record.targets.add(target, bytes);
        record.sizes.add(bytes.next_power_of_two(), bytes);
        record.routes.add(route, bytes);
        record.operations.add(name, bytes);
        let details = format_args!(
            r#""target":{target},"bytes":{bytes},"route":"{route}","shape":"{shape}","blocking":{blocking}"#
        );
        self.add(record, Activity::Operation, name, (since, lasted), details);
    }

    /// Records a wait from `since` until now, on `target` if it concerns one rank.
    pub(crate) fn wait(
        &self,
        since: Instant,
        activity: Activity,
        name: &str,
        target: Option<usize>,
    ) {
        let span = (since, since.elapsed());
        let details = target
            .map(|rank| format!(r#""target":{rank}"#))
            .unwrap_or_default();
        self.add(
            &mut lock(&self.record),
            activity,
            name,
            span,
            format_args!("{details}"),
        );
    }

    /// `call` is a name, perhaps with arguments in brackets.
    pub(super) fn collective(&self, since: Instant, call: &str, ranks: usize) {
        let span = (since, since.elapsed());
        let name = call.split_once('(').map_or(call, |(name, _)| name);
        let details = format_args!(r#""call":"{call}","ranks":{ranks}"#);
        self.add(
            &mut lock(&self.record),
            Activity::Collective,
            name,
            span,
            details,
        );
    }

    fn add(
        &self,
        record: &mut TimelineData,
        activity: Activity,
        name: &str,
        (since, lasted): (Instant, Duration),
        details: fmt::Arguments,
    ) {
        *record.times.entry(activity).or_default() += lasted;
        let (start, before) = (since - self.started + self.lag, record.events.len());
        if record.dropped == 0 {
            let (rank, thread) = (self.rank, thread_number(self.rank));
            let (ts, dur) = (Microseconds(start), Microseconds(lasted));
            let _ = write!(
                record.events,
                ",\n{{\"name\":\"{name}\",\"cat\":\"{activity}\",\"ph\":\"X\",\"pid\":{rank},\
                 \"tid\":{thread},\"ts\":{ts},\"dur\":{dur},\"args\":{{{details}}}}}"
            );
            if record.events.len() <= self.most_bytes {
                return;
            }
            record.events.truncate(before);
            record.first_drop = start;
        }
        record.dropped += 1;
    }

    /// The answer to [`Query::Timeline`].
    pub(super) fn write(&self, to: &mut Writer) {
        let (record, Self { rank, node, .. }) = (lock(&self.record), self);
        let (dropped, elapsed) = (record.dropped, self.started.elapsed());
        let mut heading = format!(
            r#"{{"name":"process_name","ph":"M","pid":{rank},"args":{{"name":"rank {rank}"}}}},
{{"name":"process_sort_index","ph":"M","pid":{rank},"args":{{"sort_index":{rank}}}}}"#
        );
        if dropped > 0 {
            let _ = write!(
                heading,
                ",\n{{\"name\":\"{dropped} events dropped from here on\",\"cat\":\"dropped\",\
                 \"ph\":\"i\",\"s\":\"p\",\"pid\":{rank},\"tid\":{},\"ts\":{}}}",
                1000 * (rank + 1),
                Microseconds(record.first_drop),
            );
        }
        let times = (record.times.iter()).map(|(activity, time)| (activity, time.as_secs_f64()));
        let totals = [
            ("rank", rank.to_string()),
            ("node", node.to_string()),
            ("seconds", elapsed.as_secs_f64().to_string()),
            ("dropped", dropped.to_string()),
            ("time", object(times)),
            ("targets", record.targets.to_json()),
            ("sizes", record.sizes.to_json()),
            ("routes", record.routes.to_json()),
            ("operations", record.operations.to_json()),
        ];
        to.put(dropped)
            .text(&object(totals.into_iter()))
            .text(&heading);
        to.0.extend_from_slice(record.events.as_bytes());
    }
}

/// What [`Timeline::write`] has written: the number of dropped events, the totals, the events that
/// name the rank, and where the other events start.
pub(super) fn read(answer: &[u8]) -> Option<(u64, String, String, usize)> {
    let mut from = Reader(answer);
    let (dropped, totals, heading) = (from.take()?, from.text()?, from.text()?);
    Some((dropped, totals, heading, answer.len() - from.0.len()))
}

/// Collects the timelines of the ranks that answer, one at a time. Returns what users should know.
pub(super) fn save(observers: &Observers, path: &Path, limit: Duration) -> io::Result<Vec<String>> {
    crate::boot::prepare_descriptors();
    let mut file = BufWriter::new(File::create(path)?);
    file.write_all(b"{\"traceEvents\":[\n")?;
    let (mut totals, mut dropped, mut remarks) = (Vec::new(), 0_u64, Vec::new());
    for rank in 0..observers.ranks {
        let answer = observers.ask(rank, Query::Timeline, limit);
        let answer = answer.and_then(|answer| Ok((read(&answer).ok_or_else(malformed)?, answer)));
        let ((its_dropped, its_totals, heading, start), answer) = match answer {
            Ok(answer) => answer,
            Err(cause) => {
                remarks.push(format!("lacks rank {rank}, which did not answer: {cause}"));
                continue;
            }
        };
        dropped = dropped.saturating_add(its_dropped);
        let separator = if totals.is_empty() { "" } else { ",\n" };
        totals.push(its_totals);
        write!(file, "{separator}{heading}")?;
        file.write_all(&answer[start..])?;
    }
    writeln!(
        file,
        "\n],\"displayTimeUnit\":\"ns\",\"otherData\":{{\"farspan\":{{\"version\":1,\"size\":{},\
         \"dropped\":{dropped},\"ranks\":[\n{}\n]}}}}}}",
        observers.ranks,
        totals.join(",\n"),
    )?;
    file.flush()?;
    if dropped > 0 {
        remarks.push(format!(
            "is full, so {dropped} later events were dropped (FARSPAN_TRACE_LIMIT); its totals \
             include them"
        ));
    }
    Ok(remarks)
}
