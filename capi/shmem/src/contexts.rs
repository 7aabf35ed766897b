//! Context handles, and sessions.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use farspan::raw::{self, Request, Ticket, lock};
use farspan::{Context, Result, Team};

use crate::handles::Handles;
use crate::teams::TeamHandle;

/// A session keeps at most this many copies of sources at a time.
const MOST_COPIES: usize = 512;

/// `shmem_ctx_t`: one of the two constants, or one of [`Handles`].
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct ContextHandle(usize);

impl ContextHandle {
    pub const INVALID: Self = Self(0);
    pub const DEFAULT: Self = Self(1);
}

/// Dropping one completes its operations.
pub struct ContextEntry {
    pub context: Context,
    pub team: TeamHandle,
    /// Whether it is in a session with `SHMEM_CTX_SESSION_BATCH`. Its small blocking writes are
    /// then started as parts of an aggregate, which travel together, from copies of their sources.
    is_batching: AtomicBool,
    copies: Mutex<Vec<Request<Vec<u8>>>>,
}

impl ContextEntry {
    fn new(context: Context, team: TeamHandle) -> Self {
        Self {
            context,
            team,
            is_batching: AtomicBool::new(false),
            copies: Mutex::default(),
        }
    }

    #[inline(always)]
    pub fn is_batching(&self) -> bool {
        self.is_batching.load(Relaxed)
    }

    pub fn start_batching(&self) {
        self.is_batching.store(true, Relaxed);
    }

    /// Sends what is still being held back, without waiting for it.
    pub fn stop_batching(&self) -> Result<()> {
        self.is_batching.store(false, Relaxed);
        raw::test(&self.context, Ticket::ALL).map(drop)
    }

    /// Keeps a put of a session until its copy of the source is no longer needed.
    pub fn keep(&self, put: Request<Vec<u8>>) -> Result<()> {
        let mut copies = lock(&self.copies);
        if copies.len() == MOST_COPIES {
            put.wait()?;
            copies.clear();
        }
        copies.push(put);
        Ok(())
    }
}

pub struct Contexts {
    default: ContextEntry,
    made: Handles<ContextEntry>,
}

impl Contexts {
    pub fn new(world: &Team, made: Handles<ContextEntry>) -> Self {
        let default = ContextEntry::new(Context::clone(world), TeamHandle::WORLD);
        Self { default, made }
    }

    #[inline(always)]
    pub fn get(&self, handle: ContextHandle) -> Result<&ContextEntry> {
        if handle == ContextHandle::DEFAULT {
            return Ok(&self.default);
        }
        self.made.get(handle.0).ok_or_else(|| match handle.0 {
            0 => invalid!("the context is SHMEM_CTX_INVALID"),
            other => invalid!("the context {other:#x} was destroyed, or never created"),
        })
    }

    /// As [`get`](Self::get), for the routines that do nothing with `SHMEM_CTX_INVALID`.
    #[inline(always)]
    pub fn if_valid(
        &self,
        handle: ContextHandle,
        run: impl FnOnce(&ContextEntry) -> Result<()>,
    ) -> Result<()> {
        match handle {
            ContextHandle::INVALID => Ok(()),
            _ => run(self.get(handle)?),
        }
    }

    pub fn create(&self, members: &Team, team: TeamHandle) -> ContextHandle {
        let context = members.new_context();
        ContextHandle(self.made.insert(ContextEntry::new(context, team)))
    }

    pub fn destroy(&self, handle: ContextHandle) -> Result<()> {
        self.if_valid(handle, |entry| entry.context.fence_all())?;
        self.made.remove(handle.0);
        Ok(())
    }

    /// Destroys the contexts that were made from `team`, or else ends the use of all.
    pub fn destroy_all(&self, team: Option<TeamHandle>) {
        if team.is_none() {
            lock(&self.default.copies).clear();
        }
        let is_meant = |entry: &ContextEntry| team.is_none_or(|team| team == entry.team);
        self.made.remove_where(is_meant);
    }
}
