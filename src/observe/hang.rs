//! The hang report: what each rank is waiting for, and who keeps it waiting.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};

use super::message::{Reader, Writer, malformed};
use super::peers::{Observers, Query};
use super::race::SyncWord;

/// How long a rank gets to answer.
pub(super) const ANSWER_TIME: Duration = Duration::from_secs(2);
/// No further rank is asked after this long.
const LONGEST_SURVEY: Duration = Duration::from_secs(10);
/// Ranks that are asked at the same time.
const ASKED_AT_ONCE: u32 = 256;
/// The ranks that decide who reports: the first of them that answers.
const ARBITERS: u32 = 3;

/// Names a team on all its members.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct TeamName {
    /// Its first member, as a world rank.
    pub(crate) leader: u64,
    /// The key of that member's workspace.
    pub(crate) key: u64,
}

/// A collective and its arguments, put into words only when they are needed.
pub(crate) type CallName = Arc<dyn std::fmt::Display + Send + Sync>;

struct TeamProgress {
    /// The key of this rank's workspace, which goes when the team does.
    workspace: u64,
    members: Vec<RankRun>,
    /// The collectives that this rank has entered.
    entered: u64,
}

/// The first and last of consecutive ranks.
type RankRun = [u32; 2];

/// The library call that a thread is in, where that adds to the description of its wait.
pub(super) enum ActiveCall {
    Collective(TeamName, CallName),
    Locking(SyncWord),
}

/// What this rank's threads wait for, and what others may be waiting for from it.
#[derive(Default)]
pub(super) struct WaitState {
    teams: HashMap<TeamName, TeamProgress>,
    calls: HashMap<ThreadId, ActiveCall>,
    /// The waits that have gone on for a while, each as the end of the sentence "waiting for ...".
    waits: HashMap<ThreadId, String>,
    held: Vec<SyncWord>,
    claimed: bool,
}

impl WaitState {
    /// Returns the collective's number.
    pub(super) fn enter(
        &mut self,
        name: TeamName,
        workspace: u64,
        members: &dyn Fn() -> Vec<u32>,
    ) -> u64 {
        let new = || TeamProgress {
            workspace,
            members: runs(members()),
            entered: 0,
        };
        let team = self.teams.entry(name).or_insert_with(new);
        team.entered += 1;
        team.entered
    }

    pub(super) fn freed(&mut self, allocation: u64) {
        self.teams.retain(|_, team| team.workspace != allocation);
    }

    pub(super) fn set_call(&mut self, call: Option<ActiveCall>) {
        set_for_thread(&mut self.calls, call);
    }

    pub(super) fn set_wait(&mut self, what: Option<String>) {
        set_for_thread(&mut self.waits, what);
    }

    pub(super) fn locked(&mut self, lock: SyncWord) {
        self.held.push(lock);
    }

    pub(super) fn unlocked(&mut self, lock: SyncWord) {
        let at = self.held.iter().rposition(|&held| held == lock);
        at.map(|at| self.held.swap_remove(at));
    }

    /// True only the first time.
    pub(super) fn claim(&mut self) -> bool {
        !std::mem::replace(&mut self.claimed, true)
    }

    pub(super) fn write(&self, to: &mut Writer) {
        let place = |lock: &SyncWord| [lock.rank as usize, lock.bytes[0]];
        to.list(&self.held.iter().map(place).collect::<Vec<_>>());
        to.put(self.teams.len());
        for (&name, team) in &self.teams {
            to.put(name).put(team.entered);
        }
        for (thread, what) in &self.waits {
            to.text(what);
            match self.calls.get(thread) {
                Some(ActiveCall::Collective(name, call)) => to
                    .put(b'c')
                    .text(&call.to_string())
                    .put(*name)
                    .list(&self.teams[name].members),
                Some(ActiveCall::Locking(lock)) => to.put(b'l').put(place(lock)),
                None => to.put(b' '),
            };
        }
    }
}

fn set_for_thread<T>(map: &mut HashMap<ThreadId, T>, value: Option<T>) {
    match value {
        Some(value) => map.insert(thread::current().id(), value),
        None => map.remove(&thread::current().id()),
    };
}

enum WaitCause {
    Collective(String, TeamName, Vec<RankRun>),
    Lock([usize; 2]),
    Other,
}

/// A [`WaitState`] as the reporting rank receives it.
struct ReportedWaits {
    held: Vec<[usize; 2]>,
    entered: HashMap<TeamName, u64>,
    waits: Vec<(String, WaitCause)>,
}

impl ReportedWaits {
    /// `None` if no rank of a job of `size` ranks would write this.
    fn read(mut from: Reader, size: u32) -> Option<Self> {
        let held = from.list()?;
        let entered: HashMap<_, _> = (0..from.take::<usize>()?)
            .map(|_| from.take().zip(from.take()))
            .collect::<Option<_>>()?;
        let mut waits = Vec::new();
        while !from.0.is_empty() {
            let what = from.text()?;
            let cause = match from.take::<u8>()? {
                b'c' => {
                    let (call, team, members) = (from.text()?, from.take()?, from.list()?);
                    let ends = members.as_flattened();
                    let are_ranks = ends.is_sorted() && *ends.last()? < size;
                    (are_ranks && entered.contains_key(&team)).then_some(())?;
                    WaitCause::Collective(call, team, members)
                }
                b'l' => WaitCause::Lock(from.take()?),
                _ => WaitCause::Other,
            };
            waits.push((what, cause));
        }
        Some(Self {
            held,
            entered,
            waits,
        })
    }
}

/// Whether the caller is the one thread of the job that reports.
pub(super) fn claim(observers: &Observers) -> bool {
    let ask = |rank| observers.ask(rank, Query::Claim, ANSWER_TIME).ok();
    let mut arbiters = (0..ARBITERS.min(observers.rank)).chain([observers.rank]);
    arbiters.find_map(ask).is_none_or(|answer| answer == [1])
}

/// Every rank's answer, by rank. Those that there was no time to ask are missing.
fn survey(observers: &Observers) -> BTreeMap<u32, io::Result<Vec<u8>>> {
    let (mut answers, started) = (BTreeMap::new(), Instant::now());
    let batches = (0..observers.ranks).step_by(ASKED_AT_ONCE as usize);
    for first in batches.take_while(|_| started.elapsed() < LONGEST_SURVEY) {
        let ranks = first..observers.ranks.min(first + ASKED_AT_ONCE);
        let queries = ranks.map(|rank| (rank, vec![Query::Waits as u8]));
        answers.extend(observers.ask_all(queries, ANSWER_TIME));
    }
    answers
}

pub(super) fn report(observers: &Observers) -> String {
    describe(observers.ranks, survey(observers))
}

/// One line for each set of ranks that are in the same state, in a job of `size` ranks.
pub(super) fn describe(size: u32, answers: BTreeMap<u32, io::Result<Vec<u8>>>) -> String {
    let read = |bytes: Vec<u8>| ReportedWaits::read(Reader(&bytes), size).ok_or_else(malformed);
    let answers: BTreeMap<_, _> = (answers.into_iter())
        .map(|(rank, answer)| (rank, answer.and_then(read)))
        .collect();
    let answer_of = |rank| answers.get(&rank)?.as_ref().ok();
    let mut holders = HashMap::new();
    for rank in 0..size {
        holders.extend(
            answer_of(rank)
                .iter()
                .flat_map(|one| &one.held)
                .map(|lock| (*lock, rank)),
        );
    }
    let mut absences = HashMap::new();
    let mut describe = |answer: &ReportedWaits, what: &str, awaited: &WaitCause| match awaited {
        WaitCause::Collective(call, team, members) => {
            let number = answer.entered[team];
            let members = || members.iter().flat_map(|&[first, last]| first..=last);
            let absent = absences.entry((*team, number)).or_insert_with(|| {
                let entered =
                    |rank| Some(answer_of(rank)?.entered.get(team).map_or(0, |&count| count));
                let late =
                    members().filter(|&rank| entered(rank).is_some_and(|count| count < number));
                let silent = members().filter(|&rank| entered(rank).is_none());
                let of = format!("among {}", name_ranks(members()));
                match (late.clone().count(), silent.clone().count()) {
                    (0, 0) => format!("{of}: all have arrived"),
                    (0, _) => format!("{of}: {} may not have arrived", name_ranks(silent)),
                    (1, _) => format!("{of}: {} has not arrived", name_ranks(late)),
                    _ => format!("{of}: {} have not arrived", name_ranks(late)),
                }
            });
            format!("waiting for {call} {absent}")
        }
        WaitCause::Lock(lock) => match holders.get(lock) {
            Some(holder) => format!("waiting for {what}: rank {holder} holds it"),
            None => format!("waiting for {what}: no rank that answered holds it"),
        },
        WaitCause::Other => format!("waiting for {what}"),
    };

    let mut lines: HashMap<String, Vec<u32>> = HashMap::new();
    for rank in 0..size {
        let states = match answers.get(&rank) {
            None => vec!["not asked, because so many others did not answer".to_owned()],
            Some(Err(cause)) if cause.kind() == io::ErrorKind::WouldBlock => {
                vec!["no answer: stopped, as by a signal or a debugger".to_owned()]
            }
            Some(Err(cause)) => vec![format!("no answer: {cause}")],
            Some(Ok(answer)) if answer.waits.is_empty() => {
                vec!["not waiting in farspan: computing, polling, or in another library".to_owned()]
            }
            Some(Ok(answer)) => (answer.waits.iter())
                .map(|(what, awaited)| describe(answer, what, awaited))
                .collect(),
        };
        states
            .into_iter()
            .for_each(|state| lines.entry(state).or_default().push(rank));
    }
    let mut lines: Vec<_> = lines
        .into_iter()
        .map(|(state, ranks)| (ranks, state))
        .collect();
    lines.sort();
    let line = |(ranks, state): (Vec<u32>, _)| format!("\n    {}: {state}", name_ranks(ranks));
    format!(
        "farspan hang report:{}",
        lines.into_iter().map(line).collect::<String>()
    )
}

fn runs(ranks: impl IntoIterator<Item = u32>) -> Vec<RankRun> {
    let mut ranks: Vec<u32> = ranks.into_iter().collect();
    ranks.sort_unstable();
    let runs = ranks.chunk_by(|a, b| a + 1 >= *b);
    runs.map(|run| [run[0], run[run.len() - 1]]).collect()
}

/// "rank 2", or "ranks 0, 1, 4-9".
fn name_ranks(ranks: impl IntoIterator<Item = u32>) -> String {
    let name = |&[first, last]: &RankRun| match last - first {
        0 => format!("{first}"),
        1 => format!("{first}, {last}"),
        _ => format!("{first}-{last}"),
    };
    match &runs(ranks)[..] {
        [[first, last]] if first == last => format!("rank {first}"),
        runs => format!(
            "ranks {}",
            runs.iter().map(name).collect::<Vec<_>>().join(", ")
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_malformed_answer_does_not_spoil_the_report() {
        let answer = |entered: u64, members: &[RankRun]| {
            let mut to = Writer::default();
            // It holds no lock, and is in one team.
            to.put([0, 1, 0, entered, 1_u64]).text("").put(b'c');
            to.text("barrier").put([0_u64, 7]).list(members);
            to.0
        };
        let good = answer(7, &[[0, 1]]);
        let answers = [
            good[..good.len() - 1].to_vec(),
            (1_u64 << 50).to_ne_bytes().to_vec(),
            answer(8, &[[0, 1]]),
            answer(7, &[[0, u32::MAX]]),
            answer(7, &[[1, 0]]),
            answer(7, &[]),
        ];
        for bad in answers {
            assert_eq!(
                describe(2, [(0, Ok(good.clone())), (1, Ok(bad))].into()),
                "farspan hang report:\n    \
                 rank 0: waiting for barrier among ranks 0, 1: rank 1 may not have arrived\n    \
                 rank 1: no answer: what it sent is malformed"
            );
        }
    }
}
