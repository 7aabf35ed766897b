//! How ranks agree on the row of a new window, and learn whether each has its part.
//!
//! They exchange only a few words, of which all learn the maxima. So any way of meeting will do, and
//! a team's own takes a number of messages that is logarithmic in its nodes.

use crate::access::{Allocation, Lists};
use crate::boot::{random, say};
use crate::memory::{Contents, RowUse, Segment, Shortage, lock};
use crate::{Context, Error, Rdma, Result};

pub(super) type Words = [u64; 7];

/// The largest value that any of `all` has in each place.
pub(super) fn maxima(all: impl IntoIterator<Item = Words>) -> Words {
    let larger = |one: Words, other: Words| std::array::from_fn(|at| one[at].max(other[at]));
    all.into_iter().fold(Words::default(), larger)
}

/// The ranks that make a window together, or several windows of disjoint teams.
pub(super) struct Meeting<'a> {
    /// Numbers those ranks.
    pub(super) parent: &'a Context,
    /// Collective over them. The maxima of their words.
    pub(super) maxima: &'a mut dyn FnMut(Words) -> Result<Words>,
}

/// Why a rank has no part, or one that is not registered for RDMA.
#[derive(Clone, Copy)]
enum Problem {
    Shortage(Shortage),
    /// With the `errno`.
    Unregistered(i32),
}

/// Set in the words of a shortage, which so prevail over those of a failed registration.
const IS_SHORTAGE: u64 = 1 << 63;

impl Problem {
    /// Words whose maxima are those of the first rank with the worst kind of problem.
    fn encode(self, world_rank: usize, bytes: usize) -> [u64; 3] {
        let (kind, code) = match self {
            Self::Shortage(shortage) => (IS_SHORTAGE, shortage as u32),
            Self::Unregistered(errno) => (0, errno as u32),
        };
        let order = kind | (i32::MAX as u64 - world_rank as u64) << 32;
        [code, (bytes >> 32) as u32, bytes as u32].map(|half| order | u64::from(half))
    }
}

/// Fails if the maxima of [`Problem::encode`] leave no window to use.
fn check_problems(parent: &Context, [code, high, low]: [u64; 3]) -> Result<()> {
    static WARNING: std::sync::Once = std::sync::Once::new();
    if code == 0 {
        return Ok(());
    }
    let rank = i32::MAX as u64 - ((code & !IS_SHORTAGE) >> 32);
    let bytes = high << 32 | u64::from(low as u32);
    if code & IS_SHORTAGE != 0 {
        let cause = match code as u32 {
            code if code == Shortage::Slots as u32 => {
                "its node has too many live allocations".to_owned()
            }
            code if code == Shortage::Pages as u32 => {
                "its machine's free memory and cgroup limit do not allow it".to_owned()
            }
            _ => format!(
                "its node's shared address space ({} bytes on this node) is full; see `ulimit -v` and `ulimit -f`",
                lock(&parent.runtime().heap).arena_bytes()
            ),
        };
        return Err(Error::OutOfMemory(format!(
            "rank {rank} cannot allocate {bytes} bytes: {cause}"
        )));
    }
    let cause = format!(
        "{bytes} bytes of rank {rank} cannot be registered for RDMA: {}; raise the locked-memory \
         limit of the ranks: `ulimit -l unlimited`",
        std::io::Error::from_raw_os_error(code as i32),
    );
    if parent.runtime().options.rdma == Rdma::Require {
        return Err(Error::OutOfMemory(format!(
            "FARSPAN_RDMA=require, but {cause}"
        )));
    }
    if parent.rank() == 0 {
        WARNING.call_once(|| {
            say(&format!(
                "farspan: warning: some windows go without RDMA, because {cause}"
            ))
        });
    }
    Ok(())
}

/// What a member of a new window allocates.
pub(super) struct NewPart<'a> {
    /// The default context of the window's team.
    pub(super) team: &'a Context,
    pub(super) bytes: usize,
    pub(super) contents: Contents,
    pub(super) lists: Lists,
    /// Whether it is opened to the direct route, which commits its pages.
    pub(super) is_registered: bool,
    /// Whether the race checker has to know it.
    pub(super) is_checked: bool,
}

impl NewPart<'_> {
    /// Also returns why it is not registered, if it should be.
    fn allocate(&self, row: RowUse) -> Result<(Segment, Option<Problem>), Shortage> {
        let (runtime, group) = (self.team.runtime(), &self.team.group);
        let size = (self.bytes, self.lists.words(group));
        let mut segment = runtime.allocate_part(group, row, size, self.contents)?;
        if let Some(observer) = runtime.observer.as_ref().filter(|_| self.is_checked) {
            let name = (self.contents == Contents::LazyZero).then_some("the library's memory");
            observer.allocated(&segment, name, runtime.arena.base().addr() + segment.offset);
        }
        let exposed = self.is_registered.then(|| runtime.expose(&mut segment));
        let errno = |cause: std::io::Error| cause.raw_os_error().unwrap_or(libc::EIO);
        let refusal = exposed.and_then(Result::err).map(errno);
        Ok((segment, refusal.map(Problem::Unregistered)))
    }
}

impl Meeting<'_> {
    /// A row from `from` on that is free on all ranks, and the maxima of their `others`.
    pub(super) fn choose_row(
        &mut self,
        mut from: usize,
        others: [u64; 4],
    ) -> Result<(RowUse, [u64; 4])> {
        let ([a, b, c, d], mut rounds) = (others, 0);
        loop {
            let RowUse { row, number } = lock(&self.parent.runtime().heap).propose(from);
            let mine = [row as u64, !row as u64, number, a, b, c, d];
            let [row, lowest, number, others @ ..] = (self.maxima)(mine)?;
            if row == !lowest {
                let row = row as usize;
                return Ok((RowUse { row, number }, others));
            }
            // Where the ranks' free rows alternate, ever longer steps lead past them in few rounds.
            from = row as usize + (1 << rounds) / 4;
            rounds += 1;
        }
    }

    /// Allocates the parts in `row`, or else in another. It fails on all ranks or on none. Returns
    /// this rank's, and whether any rank's could not be registered.
    pub(super) fn allocate(
        &mut self,
        mut row: RowUse,
        part: Option<&NewPart>,
    ) -> Result<(Option<Segment>, bool)> {
        let (parent, runtime) = (self.parent, self.parent.runtime());
        let world_rank = parent.world_rank(parent.rank())?;
        loop {
            let outcome = part.map(|part| part.allocate(row)).transpose();
            let (segment, problem) = match outcome {
                Ok(allocated) => (allocated.map(|it| it.0), allocated.and_then(|it| it.1)),
                Err(Shortage::Row) => (None, None),
                Err(shortage) => (None, Some(Problem::Shortage(shortage))),
            };
            let bytes = part.map_or(0, |part| part.bytes);
            let [a, b, c] = problem.map_or([0; 3], |it| it.encode(world_rank, bytes));
            let is_taken = matches!(outcome, Err(Shortage::Row));
            // Threads that want the same row on different ranks must not meet again in the next.
            let skip = is_taken.then(|| 1 + u64::from(random::<u32>().unwrap_or(0)));
            let [a, b, c, skip, ..] = (self.maxima)([a, b, c, skip.unwrap_or(0), 0, 0, 0])?;
            let verdict = check_problems(parent, [a, b, c]);
            if verdict.is_ok() && skip == 0 {
                return Ok((segment, a != 0));
            }
            segment.map(|it| runtime.free(it.key.slot)).transpose()?;
            verdict?;
            row = self.choose_row(skip as usize % 64, [0; 4])?.0;
        }
    }

    /// The workspace of the new `team`, if this rank joins one.
    pub(super) fn workspace(&mut self, team: Option<&Context>) -> Result<Option<Allocation>> {
        let part = team.map(|team| NewPart {
            team,
            bytes: super::Schedule::workspace_bytes(team),
            contents: Contents::LazyZero,
            lists: Lists::default(),
            is_registered: false,
            is_checked: false,
        });
        let row = self.choose_row(0, [0; 4])?.0;
        let own = self.allocate(row, part.as_ref())?.0;
        // SAFETY: all members have said that they have their parts, and there are no lists.
        let join = |(team, own)| unsafe { Allocation::new(team, own, Lists::default()) };
        Ok(team.zip(own).map(join))
    }
}
