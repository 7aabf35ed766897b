//! Teams, and everything that their members do together.

mod allocate;
mod among;
mod collective;
mod fabric;
mod split;

use std::ops::Deref;
use std::sync::{Arc, Mutex};

pub use among::MeetingPlace;
use bytemuck::Pod;
use collective::Engine;
pub(crate) use collective::untyped;
use fabric::Fabric;

use crate::access::Allocation;
use crate::memory::{Contents, lock};
use crate::route::{Group, Router, Runtime};
use crate::{Context, Error, Result};

/// An ordered set of ranks. [`run`](crate::run) hands out the world, from which others are made.
///
/// The members call a team's collectives in the same order. It dereferences to the rank's default
/// [`Context`], numbered by this team, which has the one-sided operations. A clone is the same
/// team, and dropping one is not collective.
#[derive(Clone)]
pub struct Team {
    context: Context,
    engine: Arc<Mutex<Engine>>,
    /// Keeps the two exchanges of a split together, so that no team gets another's workspace.
    splitting: Arc<Mutex<()>>,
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
        let group = Arc::new(Group::new(runtime, 0..runtime.boot.size()));
        let context = Context::shared(Router::new(runtime), group);
        let bytes = workspace_bytes(&context);
        let workspace =
            lock(&runtime.heap).allocate(bytes, Contents::LazyZero, Allocation::holders(&context));
        let too_small = |_| {
            Error::Start(format!(
                "`ulimit -v` or `ulimit -f` leaves no room for {bytes} bytes a rank"
            ))
        };
        let segments = runtime
            .boot
            .gather(runtime.boot.agree(workspace.map_err(too_small))?)?;
        Ok(Self::new(Allocation::new(&context, segments.into())))
    }

    fn new(workspace: Allocation) -> Self {
        let context = workspace.context.clone();
        Self {
            context,
            engine: Arc::new(Mutex::new(Engine::new(Fabric(workspace)))),
            splitting: Arc::default(),
        }
    }

    #[inline]
    fn collective<R>(&self, run: impl FnOnce(&mut Engine) -> Result<R>) -> Result<R> {
        self.runtime().check_running()?;
        // Another member may need a held-back write before it can join.
        self.router.flush()?;
        let mut engine = lock(&self.engine);
        let outcome = crate::boot::as_collective(|| run(&mut engine))?;
        engine.leave().map(|()| outcome)
    }

    /// A rendezvous, which `call` names in reports.
    pub(crate) fn meet(&self, call: &'static str) -> Result<()> {
        self.collective(|engine| engine.sync(call))
    }

    /// Every member's `mine`, in rank order.
    fn exchange<T: Pod>(&self, call: &'static str, mine: T) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); self.size()];
        self.collective(|engine| {
            engine.all_gather(
                call,
                bytemuck::bytes_of(&mine),
                bytemuck::cast_slice_mut(&mut all),
            )
        })?;
        Ok(all)
    }

    /// Collective over the job, whose world this is. The ranges that were adopted at its start.
    pub(crate) fn adopted(&self) -> Result<Vec<Allocation>> {
        let join = |&mine| Ok(Allocation::new(self, self.exchange("adopt", mine)?.into()));
        self.runtime().adopted.iter().map(join).collect()
    }

    /// Collective. Completes the default context's operations, and waits for all members: then
    /// every rank sees what any member wrote on that context before.
    pub fn barrier(&self) -> Result<()> {
        self.fence_all()?;
        self.meet("barrier")?;
        self.runtime().reclaim()
    }
}

fn workspace_bytes(context: &Context) -> usize {
    let nodes: std::collections::HashSet<u32> = context
        .group
        .members
        .iter()
        .map(|member| member.node)
        .collect();
    Engine::workspace_bytes(context.size(), nodes.len())
}
