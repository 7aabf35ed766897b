//! Contexts, which order and complete operations.

use std::sync::Arc;

use super::{Allocation, Window};
use crate::route::{Group, Router, Runtime};
use crate::{Error, Result, Stats};

/// A stream of one-sided operations, ordered and completed apart from those of other contexts.
///
/// Every [`Team`](crate::Team) dereferences to the rank's default context. None of these methods
/// is collective, and any number of threads may call them at once. A process's contexts share its
/// connections, so they are cheap to make.
///
/// An operation that has returned, or been waited for, takes effect before any later one from the
/// same context on the same target. A clone is the same stream.
#[derive(Clone)]
pub struct Context {
    pub(crate) router: Arc<Router>,
    /// Gives rank numbers their meaning.
    pub(crate) group: Arc<Group>,
}

impl Context {
    /// A team's default context. All teams share its router.
    pub(crate) fn shared(router: Arc<Router>, group: Arc<Group>) -> Self {
        Self { router, group }
    }

    #[inline(always)]
    pub(crate) fn runtime(&self) -> &Arc<Runtime> {
        &self.router.runtime
    }

    /// An independent context with the same rank numbers. Dropping its last clone completes its
    /// operations; barriers do not.
    pub fn new_context(&self) -> Self {
        let router = Router::new(self.runtime());
        Self {
            router,
            group: self.group.clone(),
        }
    }

    /// This process's rank in the team.
    #[inline]
    pub fn rank(&self) -> usize {
        self.group.rank
    }

    /// The number of ranks in the team.
    #[inline]
    pub fn size(&self) -> usize {
        self.group.members.len()
    }

    /// What `rank` of this team is called in the whole job.
    #[inline]
    pub fn world_rank(&self, rank: usize) -> Result<usize> {
        Ok(self.group.member(rank)?.world_rank as usize)
    }

    /// The node of `rank`. Nodes are numbered from 0 across the job; a node's ranks share memory.
    #[inline]
    pub fn node_of(&self, rank: usize) -> Result<usize> {
        Ok(self.group.member(rank)?.node as usize)
    }

    /// Completes this context's operations on `rank`, waited for or not: afterwards their buffers
    /// are reusable and every rank sees their data. It sends nothing if there are none.
    ///
    /// `rank` is numbered by this context's team, whereas [`Window::at`] numbers by the window's.
    /// Where those differ, use [`fence_on`](Self::fence_on).
    #[inline(always)]
    pub fn fence(&self, rank: usize) -> Result<()> {
        self.router.fence(Some(self.group.member(rank)?))
    }

    /// [`fence`](Self::fence) for the rank that `window.at(rank, ..)` names. It completes the
    /// operations on that rank's other windows too.
    #[inline]
    pub fn fence_on<T>(&self, window: &Window<T>, rank: usize) -> Result<()> {
        self.check_job(&window.allocation)?;
        (self.router).fence(Some(window.allocation.context.group.member(rank)?))
    }

    /// Refuses a window of another job, which no operation on this context can reach.
    #[inline]
    pub(super) fn check_job(&self, window: &Allocation) -> Result<()> {
        if Arc::ptr_eq(self.runtime(), window.context.runtime()) {
            return Ok(());
        }
        Err(Error::invalid(
            "the window belongs to another job than the context",
        ))
    }

    /// As [`fence`](Self::fence), for all ranks of the job at once.
    #[inline(always)]
    pub fn fence_all(&self) -> Result<()> {
        self.router.fence(None)
    }

    /// What this rank has issued on all its contexts, if [`Options::stats`](crate::Options::stats)
    /// is on.
    pub fn stats(&self) -> Stats {
        self.runtime().counters.read()
    }

    /// Prints `message` with this rank's number, and ends every rank with a status of 1.
    pub fn abort(&self, message: &str) -> ! {
        self.runtime().boot.abort(message)
    }
}

impl std::fmt::Debug for Context {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            formatter,
            "Context(rank {} of {})",
            self.rank(),
            self.size()
        )
    }
}
