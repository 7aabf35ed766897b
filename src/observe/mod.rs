//! The tools that watch a running job: the race checker, the hang report and the timeline.
//!
//! A job has an [`Observer`] only if one of them is on. The floors above tell it what happens.

mod hang;
#[cfg(fuzzing)]
pub(crate) mod harness;
mod message;
mod peers;
pub(crate) mod race;
mod spin_mutex;
mod trace;

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

pub(crate) use hang::{CallName, TeamName};
pub(crate) use trace::{Activity, Timeline, Traffic};

use crate::boot::{Boot, Control, Topology, flush_c_streams, prepare_descriptors, say};
use crate::memory::{Arena, Contents, Heap, Key, Segment, lock};
use crate::{Error, Options, Result};
use hang::ActiveCall;
use peers::{ObservedState, Observers, Query};
use race::{MOST_CONTEXTS, MOST_RANKS, Mailbox, OriginChecker, SyncWord};
use spin_mutex::SpinMutex;

/// How long a rank gets to send its timeline at the end of a job.
const TIMELINE_TIME: Duration = Duration::from_secs(60);
/// How long a rank that has timed out waits for another to report and to end the job.
const REPORT_TIME: Duration = Duration::from_secs(60);

pub(crate) struct Observer {
    /// A loan of the job's communicator, while the program's threads use it to follow MPI.
    #[cfg(feature = "mpi")]
    communicator: Mutex<Option<Arc<()>>>,
    observers: Arc<Observers>,
    origin: Option<SpinMutex<OriginChecker>>,
    trace_file: Option<PathBuf>,
    allocations: AtomicU64,
    /// Whether each context number is in use.
    contexts: Mutex<Vec<bool>>,
}

/// A collective that this rank is in.
pub(crate) struct ObservedCollective {
    /// Whether the race checker, if it is on, released its clock.
    released: Option<bool>,
    call: CallName,
    team: TeamName,
    number: u64,
    ranks: usize,
    since: Instant,
}

impl Observer {
    /// Collective. Fails on every rank or on none.
    pub(crate) fn start(
        boot: &Arc<dyn Boot>,
        control: &Arc<Control>,
        topology: &Topology,
        memory: (&Arc<Arena>, &mut Heap),
        options: &Options,
    ) -> Result<Option<Arc<Self>>> {
        let (started, now) = (
            Instant::now(),
            SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
        );
        let tools = [
            options.check_races,
            options.trace.is_some(),
            options.timeout.is_some(),
        ];
        let all = boot.gather(tools.map(u8::from))?;
        for (at, name) in ["FARSPAN_CHECK", "FARSPAN_TRACE"].into_iter().enumerate() {
            if let Some(rank) = all.iter().position(|one| one[at] != all[0][at]) {
                return Err(Error::Start(format!(
                    "{name} differs between ranks 0 and {rank}: have the launcher pass it to all"
                )));
            }
        }
        if all.iter().all(|&one| one == [0; 3]) {
            return Ok(None);
        }

        let now = now.as_nanos() as u64;
        let first = boot.gather(now)?.into_iter().fold(now, u64::min);
        let timeline = options.trace.as_ref().map(|_| {
            let (lag, share) = (
                Duration::from_nanos(now - first),
                options.trace_bytes() / all.len(),
            );
            Timeline::new(topology.rank, topology.node(), started, lag, share)
        });
        let share = || share_mailboxes(boot, topology, memory);
        let mailboxes = options.check_races.then(share).transpose()?;
        let mailbox = (mailboxes.as_ref()).and_then(|all| all[topology.rank].clone());
        let own = ObservedState::new(mailbox, timeline, options.weak_order);
        let observers = Observers::new(boot.clone(), control.clone(), own);
        let trace_file = options
            .trace
            .as_ref()
            .map(|path| create_trace_file(path, topology));
        let trace_file = boot.agree(trace_file.transpose())?;
        if options.check_races {
            let started = observers.keep_reporting();
            boot.agree(started.map_err(Error::starting("starting the race checker's thread")))?;
        }
        let origin = |mailboxes| OriginChecker::new(observers.clone(), mailboxes, options);
        let observer = Arc::new(Self {
            #[cfg(feature = "mpi")]
            communicator: Mutex::default(),
            origin: mailboxes.map(origin).map(SpinMutex::new),
            observers,
            trace_file,
            allocations: AtomicU64::new(0),
            contexts: Mutex::default(),
        });
        #[cfg(feature = "mpi")]
        if let Some(mpi) = boot.mpi().filter(|_| options.check_races) {
            *lock(&observer.communicator) = Some(mpi.loan()?);
            let followed = race::mpi::follow(&observer, mpi.communicator());
            boot.agree(followed.map_err(Error::starting("following MPI for FARSPAN_CHECK")))?;
        }
        Ok(Some(observer))
    }

    /// Runs `step` on the race checker, if that is on.
    #[inline(always)]
    pub(crate) fn check<R>(&self, step: impl FnOnce(&mut OriginChecker) -> R) -> Option<R> {
        Some(self.origin.as_ref()?.with(step))
    }

    pub(crate) fn is_checking(&self) -> bool {
        self.origin.is_some()
    }

    pub(crate) fn timeline(&self) -> Option<&Timeline> {
        self.observers.own.timeline.as_ref()
    }

    /// Whether every operation has to be reported to it.
    pub(crate) fn follows_operations(&self) -> bool {
        self.is_checking() || self.timeline().is_some()
    }

    /// The lowest free number, so that the checker's vector clocks do not grow with past contexts.
    pub(crate) fn open_context(&self) -> u32 {
        let mut used = lock(&self.contexts);
        let number = used.iter().position(|&used| !used).unwrap_or(used.len());
        if self.is_checking() && number >= MOST_CONTEXTS as usize {
            let cause = format!("FARSPAN_CHECK follows at most {MOST_CONTEXTS} contexts at a time");
            self.observers.abort(&cause);
        }
        let length = used.len().max(number + 1);
        used.resize(length, false);
        used[number] = true;
        number as u32
    }

    /// The operations of all contexts have taken effect, and their allocations may be freed next.
    pub(crate) fn quiesced(&self) {
        let contexts = lock(&self.contexts).len() as u32;
        self.check(|origin| {
            (0..contexts).for_each(|context| origin.fenced(context, None));
            origin.flush();
        });
    }

    pub(crate) fn close_context(&self, number: u32) {
        lock(&self.contexts)[number as usize] = false;
    }

    /// This rank has `segment` at `address`. Without a `name`, it is the program's next allocation.
    pub(crate) fn allocated(&self, segment: &Segment, name: Option<&str>, address: usize) {
        let Segment { key, bytes, .. } = *segment;
        if self.is_checking() {
            let next = || {
                format!(
                    "allocation {}",
                    self.allocations.fetch_add(1, Ordering::Relaxed) + 1
                )
            };
            let name = format!("{} ({bytes} bytes)", name.map_or_else(next, str::to_owned));
            let key = bytemuck::cast(key);
            (self.observers.own).with_target(|target| target.allocated(key, name, address));
        }
    }

    pub(crate) fn freed(&self, key: Key) {
        (self.observers.own).with_target(|target| target.freed(bytemuck::cast(key)));
        lock(&self.observers.own.waits).freed(bytemuck::cast(key));
    }

    /// Call before a collective. The team lasts until this rank's `workspace` is freed.
    pub(crate) fn arrive(
        &self,
        (team, call): (TeamName, CallName),
        workspace: u64,
        ranks: usize,
        members: &dyn Fn() -> Vec<u32>,
    ) -> ObservedCollective {
        let since = Instant::now();
        let mut waits = lock(&self.observers.own.waits);
        let number = waits.enter(team, workspace, members);
        waits.set_call(Some(ActiveCall::Collective(team, call.clone())));
        drop(waits);
        let released = self.check(|origin| origin.arrive(team.leader as u32, [team.key, number]));
        ObservedCollective {
            released,
            call,
            team,
            number,
            ranks,
            since,
        }
    }

    /// Call after a collective. `anyone` is collective, and says whether any member gave it true. In
    /// most collectives no clock is released, and `anyone` is far quicker than asking the leader.
    pub(crate) fn depart(
        &self,
        collective: ObservedCollective,
        anyone: impl FnOnce(bool) -> Result<bool>,
    ) -> Result<()> {
        let ObservedCollective {
            released,
            call,
            team,
            number,
            ranks,
            since,
        } = collective;
        let any_released = released.map_or(Ok(false), anyone)?;
        lock(&self.observers.own.waits).set_call(None);
        let of_all = ranks == self.observers.ranks as usize;
        if any_released {
            self.check(|origin| origin.depart(team.leader as u32, [team.key, number], of_all));
            self.observers.print_reports();
        }
        if let Some(timeline) = self.timeline() {
            timeline.collective(since, &call.to_string(), ranks);
        }
        Ok(())
    }

    /// Runs and records `attempt`, which tries to take the lock at `word` and says whether it did.
    pub(crate) fn locking(
        &self,
        word: SyncWord,
        attempt: &dyn Fn() -> Result<bool>,
    ) -> Result<bool> {
        let (waits, since) = (&self.observers.own.waits, Instant::now());
        lock(waits).set_call(Some(ActiveCall::Locking(word)));
        let taken = attempt();
        lock(waits).set_call(None);
        if matches!(taken, Ok(true)) {
            lock(waits).locked(word);
            self.check(|origin| origin.acquire(word));
        }
        if let Some(timeline) = self.timeline() {
            timeline.wait(since, Activity::Lock, "lock", Some(word.rank as usize));
        }
        taken
    }

    /// Call before unlocking the lock at `word`.
    pub(crate) fn unlocking(&self, word: SyncWord) {
        self.check(|origin| origin.release(word));
        lock(&self.observers.own.waits).unlocked(word);
    }

    fn save_timeline(&self, limit: Duration) {
        let Some(path) = &self.trace_file else {
            return;
        };
        let remarks = trace::save(&self.observers, path, limit)
            .unwrap_or_else(|cause| vec![format!("could not be written: {cause}")]);
        for remark in remarks {
            say(&format!(
                "farspan: warning: the trace {} {remark}",
                path.display()
            ));
        }
    }

    /// Collective, after the job's last operation. Ends the process if races were found.
    pub(crate) fn finish(&self, boot: &(dyn Boot + 'static)) -> Result<()> {
        let is_first = self.observers.rank == 0;
        if self.timeline().is_some() {
            // A rank records the last barrier only once it has left it, which may be after rank 0.
            boot.gather(0_u8)?;
        }
        if is_first {
            self.save_timeline(TIMELINE_TIME);
        }
        #[cfg(feature = "mpi")]
        {
            race::mpi::stop_following(self);
            *lock(&self.communicator) = None;
        }
        if self.is_checking() {
            // After a mismatch there is no last barrier that would have done this.
            self.check(OriginChecker::flush);
            boot.gather(0_u8)?;
            self.observers.print_reports();
        }
        let findings = self.observers.own.with_target(|target| target.findings());
        let [races, forgotten, merges] = findings.unwrap_or_default();
        let unwatched = self.check(|origin| origin.unwatched).unwrap_or(0);
        let all = boot.gather([races, forgotten, merges, unwatched])?;
        let [races, forgotten, merges, unwatched] =
            [0, 1, 2, 3].map(|at| all.iter().map(|one| one[at]).sum::<u64>());
        if is_first && forgotten + merges + unwatched > 0 {
            say(&format!(
                "farspan: warning: to bound its memory the checker forgot {forgotten} accesses \
                 early, merged its clocks {merges} times and left {unwatched} buffers unwatched, so \
                 it may have missed something"
            ));
        }
        if races == 0 {
            return Ok(());
        }
        if is_first {
            say(&format!(
                "farspan: FARSPAN_CHECK=races found {races} unordered {}",
                if races == 1 {
                    "access"
                } else {
                    "accesses; similar ones were reported once"
                }
            ));
        }
        flush_c_streams();
        // The first rank to exit ends the others, whose output must be out by then.
        boot.gather(0_u8)?;
        boot.exit(1)
    }
}

impl Observer {
    /// The calling thread is waiting for `what`, or no longer waiting.
    pub(crate) fn note_wait(&self, what: Option<String>) {
        lock(&self.observers.own.waits).set_wait(what);
    }

    /// Prints `cause` with the state of all ranks. If another thread of the job does that, it
    /// leaves that one the time to end the job.
    pub(crate) fn report(&self, cause: &str) {
        if !hang::claim(&self.observers) {
            std::thread::sleep(REPORT_TIME);
            return say(cause);
        }
        say(&format!("{cause}\n{}", hang::report(&self.observers)));
        self.save_timeline(hang::ANSWER_TIME);
    }
}

/// Collective. By rank, the mailboxes of this node.
fn share_mailboxes(
    boot: &Arc<dyn Boot>,
    topology: &Topology,
    (arena, heap): (&Arc<Arena>, &mut Heap),
) -> Result<Vec<Option<Mailbox>>> {
    if boot.size() > MOST_RANKS as usize {
        return Err(Error::Start(format!(
            "FARSPAN_CHECK follows at most {MOST_RANKS} ranks"
        )));
    }
    let bytes = Mailbox::bytes(boot.size());
    let fits = arena.mappable_bytes() > bytes * topology.neighbours().len();
    let own = heap
        .allocate(bytes, Contents::LazyZero, 1)
        .ok()
        .filter(|_| fits);
    let cause = || {
        format!(
            "FARSPAN_CHECK needs {bytes} bytes of addresses for each rank of a node: see `ulimit -v`"
        )
    };
    let all = boot.gather(boot.agree(own.ok_or_else(|| Error::Start(cause())))?)?;
    let mailbox = |(segment, &node): (&Segment, &u32)| {
        // SAFETY: its owner has just allocated it for this, and never frees it.
        (node as usize == topology.node()).then(|| unsafe { Mailbox::new(arena, segment) })
    };
    Ok(all.iter().zip(&*topology.node_of).map(mailbox).collect())
}

/// Finds out now, not after the run, whether the trace can be written. The program may change its
/// directory meanwhile.
fn create_trace_file(path: &std::path::Path, topology: &Topology) -> Result<PathBuf> {
    let doing = format!("creating the trace file {} (FARSPAN_TRACE)", path.display());
    if topology.rank == 0 {
        prepare_descriptors();
        std::fs::File::create(path).map_err(Error::starting(&doing))?;
    }
    std::path::absolute(path).map_err(Error::starting(&doing))
}
