//! Context handles.

use farspan::{Context, Result, Team};

use crate::handles::Handles;
use crate::teams::TeamHandle;

/// `shmem_ctx_t`: one of the two constants, or one of [`Handles`].
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct ContextHandle(usize);

impl ContextHandle {
    pub const INVALID: Self = Self(0);
    const DEFAULT: Self = Self(1);
}

/// Dropping one completes its operations.
pub struct ContextEntry {
    pub context: Context,
    pub team: TeamHandle,
}

pub struct Contexts {
    default: ContextEntry,
    made: Handles<ContextEntry>,
}

impl Contexts {
    pub fn new(world: &Team, made: Handles<ContextEntry>) -> Self {
        let default = ContextEntry {
            context: Context::clone(world),
            team: TeamHandle::WORLD,
        };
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
        ContextHandle(self.made.insert(ContextEntry { context, team }))
    }

    pub fn destroy(&self, handle: ContextHandle) -> Result<()> {
        self.if_valid(handle, |entry| entry.context.fence_all())?;
        self.made.remove(handle.0);
        Ok(())
    }

    /// Destroys the contexts that were made from `team`, or else from any.
    pub fn destroy_all(&self, team: Option<TeamHandle>) {
        let is_meant = |entry: &ContextEntry| team.is_none_or(|team| team == entry.team);
        self.made.remove_where(is_meant);
    }
}
