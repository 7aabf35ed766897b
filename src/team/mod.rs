//! Teams, and everything that their members do together.

mod allocate;
mod collective;
mod exclusive;
mod new_window;
mod split;
mod subset;

use std::ops::Deref;
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) use allocate::Demand;
pub(crate) use collective::{Call, Collective, untyped};
use collective::{Misuse, Schedule};
pub use subset::SubsetTeams;

use crate::access::{Allocation, Lists};
use crate::memory::{Contents, Segment, lock};
use crate::route::{Group, Router, Runtime};
use crate::{Context, Error, Op, Result, Window};

/// An ordered set of ranks. [`run`](crate::run) hands out the world, from which others are made.
///
/// The members call a team's collectives in the same order, each from one thread at a time. It dereferences to the rank's default
/// [`Context`], numbered by this team, which has the one-sided operations. A clone is the same
/// team, and dropping one is not collective.
#[derive(Clone)]
pub struct Team {
    context: Context,
    shared: Arc<TeamState>,
}

/// What the clones of a team share.
struct TeamState {
    /// The memory through which the members' collectives communicate.
    workspace: Window<u8>,
    /// Locked for the whole of a collective call.
    schedule: Mutex<Schedule>,
    /// Why the team's collectives no longer work, and the report for the program.
    failure: OnceLock<(Misuse, String)>,
}

impl Deref for Team {
    type Target = Context;

    #[inline(always)]
    fn deref(&self) -> &Context {
        &self.context
    }
}

impl std::fmt::Debug for Team {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Team(rank {} of {})", self.rank(), self.size())
    }
}

impl Team {
    /// Collective over the job.
    pub(crate) fn world(runtime: &Arc<Runtime>) -> Result<Self> {
        let group = Arc::new(Group::new(&runtime.topology, 0..runtime.boot.size()));
        let context = Context::shared(Router::new(runtime), group);
        let bytes = Schedule::workspace_bytes(&context);
        let row = lock(&runtime.heap).propose(0);
        let workspace = runtime.allocate_part(&context.group, row, (bytes, 0), Contents::LazyZero);
        let too_small = |_| {
            Error::Start(format!(
                "`ulimit -v` or `ulimit -f` leaves no room for {bytes} bytes a rank"
            ))
        };
        let own = runtime.boot.agree(workspace.map_err(too_small))?;
        // All ranks have made equally many allocations, so their rows are the same.
        let id = runtime.arena.table().split(own.key).0;
        if let Some(rank) = runtime.boot.first_unlike_rank_0(id)? {
            return Err(Error::Start(format!(
                "ranks 0 and {rank} have different numbers of ranges of global variables"
            )));
        }
        // SAFETY: all ranks have their parts in this row, and there are no lists.
        Ok(Self::new(unsafe {
            Allocation::new(&context, own, Lists::default())
        }))
    }

    fn new(workspace: Allocation) -> Self {
        let context = workspace.context.clone();
        let shared = Arc::new(TeamState {
            workspace: Window::new(workspace),
            schedule: Mutex::new(Schedule::new(&context)),
            failure: OnceLock::new(),
        });
        Self { context, shared }
    }

    /// A [`sync`](Self::sync) that matches only others of the same `name`.
    pub(crate) fn meet(&self, name: &'static str) -> Result<()> {
        self.begin_in_turn(Call::named(name))?.sync()
    }

    /// Whether a collective of this team has returned [`Error::Mismatch`] on this rank.
    pub(crate) fn has_failed(&self) -> bool {
        self.shared.failure.get().is_some()
    }

    /// Collective over the job, whose world this is. The ranges that were shared at its start.
    pub(crate) fn globals(&self) -> Result<Vec<Allocation>> {
        let mut collective = self.begin(Call::named("sharing the globals"))?;
        let join = |own: &Segment| {
            let is_exposed = usize::from(own.is_exposed());
            let mut most = [own.bytes, !own.bytes, is_exposed, !is_exposed];
            collective.all_reduce_in_place(Op::Max, &mut most)?;
            let lists = Lists {
                lengths: most[0] != !most[1] || most[2] != !most[3],
                addresses: false,
            };
            // SAFETY: each rank has given its globals the first rows, and trailers for their
            // lengths. The start of the job has checked that they are equally many.
            collective.complete_lists(unsafe { Allocation::new(self, *own, lists) })
        };
        self.runtime().globals.iter().map(join).collect()
    }

    /// Collective. Completes the default context's operations, and waits for all members: then
    /// every rank sees what any member wrote on that context before.
    pub fn barrier(&self) -> Result<()> {
        self.fence_all()?;
        self.meet("barrier")?;
        self.runtime().reclaim()
    }
}
