//! A collective call in progress, and the exchanges from which the library builds its own.

use std::sync::{Arc, MutexGuard, TryLockError};

use bytemuck::{Pod, bytes_of, cast_slice, cast_slice_mut};
use farspan_accumulate::{Element, Op};

use super::{BUFFER_BYTES, Call, Misuse, Phase, Schedule, pieces};
use crate::access::{BytesMut, Combiner};
use crate::memory::lock;
use crate::observe::{Observer, TeamName};
use crate::{Error, Result, Team};

/// A collective call on this rank. It holds the team, so that no other thread's call comes between
/// its phases, and they all carry its name, so that no other call can match them.
pub(crate) struct Collective<'a> {
    pub team: &'a Team,
    call: Call,
    schedule: MutexGuard<'a, Schedule>,
}

impl Team {
    /// Fails on all members if another thread is in a call, since the members could pair their
    /// threads' calls in different ways.
    #[inline]
    pub(crate) fn begin(&self, call: Call) -> Result<Collective<'_>> {
        self.runtime().check_running()?;
        match self.shared.schedule.try_lock() {
            Ok(schedule) => self.enter(call, schedule),
            Err(TryLockError::Poisoned(schedule)) => self.enter(call, schedule.into_inner()),
            Err(TryLockError::WouldBlock) => {
                let report = format!(
                    "rank {} called {call} while another of its threads was in a collective of the \
                     same team; give each thread a team of its own, split before the threads start",
                    self.world_rank(self.rank())?
                );
                Err(self.shared.report(Misuse::Abandoned, 0, report))
            }
        }
    }

    /// Waits for another thread's call instead. For barriers, and for splits, whose colours may tell
    /// the threads apart.
    #[inline]
    pub(in crate::team) fn begin_in_turn(&self, call: Call) -> Result<Collective<'_>> {
        self.runtime().check_running()?;
        self.enter(call, lock(&self.shared.schedule))
    }

    #[inline]
    fn enter<'a>(
        &'a self,
        call: Call,
        schedule: MutexGuard<'a, Schedule>,
    ) -> Result<Collective<'a>> {
        self.shared.check_intact()?;
        // Another member may need a held-back write before it can join.
        self.flush()?;
        Ok(Collective {
            team: self,
            call,
            schedule,
        })
    }
}

impl Collective<'_> {
    #[inline]
    pub(super) fn phase<R>(&mut self, run: impl FnOnce(Phase) -> Result<R>) -> Result<R> {
        self.schedule.sequence = self.schedule.sequence.wrapping_add(1);
        let phase = Phase {
            call: self.call,
            context: self.team,
            workspace: &self.team.shared.workspace,
            state: &self.team.shared,
            schedule: &self.schedule,
            levels: &self.schedule.by_node,
        };
        self.call.next_phase();
        phase.check_failure()?;
        let run = |phase| crate::boot::as_collective(|| run(phase));
        let tell_members = |error: &Error| phase.report_interruption(error);
        let Some(observer) = self.team.runtime().observer.as_deref() else {
            return run(phase).inspect_err(tell_members);
        };
        let (mut run, mut result) = (Some(run), None);
        let observed = phase.observed(observer, &mut || {
            result = run.take().map(|run| run(phase)).transpose()?;
            Ok(())
        });
        observed.inspect_err(tell_members)?;
        Ok(result.expect("the phase has run"))
    }

    /// Returns once every member has come, and publishes the stores made before it.
    pub fn sync(&mut self) -> Result<()> {
        self.phase(|phase| phase.sync())
    }

    /// Every member's `mine`, in rank order.
    pub fn all_gather<T: Pod>(&mut self, mine: T) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); self.team.size()];
        let start = |member: usize| member * size_of::<T>();
        self.phase(|phase| phase.gather(bytes_of(&mine), cast_slice_mut(&mut all), &start))?;
        Ok(all)
    }

    /// The most members that any node has.
    pub fn largest_node(&self) -> usize {
        self.schedule.by_node.map.largest_group()
    }

    /// The `mine` of each member on this node. It follows another exchange of the same call, since
    /// it would not find other nodes that are in a different one.
    pub fn gather_on_node<T: Pod>(&mut self, mine: T) -> Result<Vec<T>> {
        self.phase(|phase| {
            let step = phase.begin(size_of::<T>());
            phase.own_buffer(step).write(0, mine);
            phase.meet(step)?;
            let members = 0..phase.levels.node.size();
            Ok(members
                .map(|index| phase.buffer(index, step).read(0))
                .collect())
        })
    }

    /// Sets each bit of `lists` that is set on any node. A node's members share one copy of them.
    pub fn merge_between_nodes(&mut self, lists: &[BytesMut]) -> Result<()> {
        let or = Combiner::new(Op::Or, u64::TYPE);
        self.phase(|phase| {
            let merge = |list: &BytesMut| {
                let mut pieces = pieces(list.len(), BUFFER_BYTES).filter(|it| !it.is_empty());
                pieces.try_for_each(|it| phase.combine_between_nodes(list.slice(it), true, or))
            };
            phase.join(phase.begin(0), || lists.iter().try_for_each(merge))
        })
    }

    /// Sends `outgoing[n]` to member `n`, and returns what each member sent to this one.
    pub fn all_to_all<T: Pod>(&mut self, outgoing: &[T]) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); self.team.size()];
        self.phase(|phase| phase.all_to_all(cast_slice(outgoing), cast_slice_mut(&mut all)))?;
        Ok(all)
    }

    /// `op` over every member's `value`.
    pub fn all_reduce<T: Element>(&mut self, op: Op, value: T) -> Result<T> {
        let mut values = [value];
        self.all_reduce_in_place(op, &mut values)
            .map(|()| values[0])
    }

    /// `op` over every member's `values`, which are equally many.
    pub fn all_reduce_in_place<T: Element>(&mut self, op: Op, values: &mut [T]) -> Result<()> {
        let combiner = Combiner::new(op, T::TYPE).expect("the library reduces by valid operations");
        let bytes = BytesMut::from(cast_slice_mut::<T, u8>(values));
        self.phase(|phase| phase.reduce(combiner, bytes.into(), Some(bytes)))
    }

    /// The text of the first member that has one, as for an error that all must return.
    pub fn first_text(&mut self, mine: Option<&str>) -> Result<Option<String>> {
        let offer = mine.map(|text| (self.team.rank() as u64) << 32 | text.len() as u64);
        let first = self.all_reduce(Op::Min, offer.unwrap_or(u64::MAX))?;
        if first == u64::MAX {
            return Ok(None);
        }
        let mut text = mine.unwrap_or_default().as_bytes().to_vec();
        text.resize(first as u32 as usize, 0);
        self.phase(|phase| phase.broadcast((first >> 32) as usize, &mut text))?;
        Ok(Some(String::from_utf8_lossy(&text).into_owned()))
    }
}

impl Phase<'_> {
    /// If `error` is an interruption, fails the team: this rank is now out of step with the others.
    #[cold]
    fn report_interruption(self, error: &Error) {
        if matches!(error, Error::Io(cause) if cause.kind() == std::io::ErrorKind::Interrupted) {
            let rank = self.world_rank(self.context.rank());
            let report = format!("rank {rank} was interrupted in {}", self.call);
            self.state.report(Misuse::Abandoned, 0, report);
        }
    }

    /// Tells `observer` of the phase, before and after `run`.
    #[cold]
    fn observed(self, observer: &Observer, run: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let (workspace, size) = (&self.workspace.allocation, self.context.size());
        let team = TeamName {
            leader: self.world_rank(0) as u64,
            key: workspace.identity(),
        };
        let members = || (0..size).map(|rank| self.world_rank(rank) as u32).collect();
        let own_key = bytemuck::cast(workspace.own().key());
        let meeting = observer.arrive((team, Arc::new(self.call)), own_key, size, &members);
        run()?;
        observer.depart(meeting, |mine| {
            let (call, mut all) = (Call::named("race check"), vec![0; size]);
            Self { call, ..self }.gather(&[mine.into()], &mut all, &|member| member)?;
            Ok(all.contains(&1))
        })
    }
}
