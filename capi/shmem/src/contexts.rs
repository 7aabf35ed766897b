//! Context handles, and ordering and completing a context's operations.

use std::collections::HashMap;
use std::ffi::{c_int, c_long};
use std::sync::Mutex;
use std::sync::atomic::{Ordering, fence};

use farspan::Context;
use farspan::raw::{self, Ticket};

use crate::call::Call;
use crate::library::Library;
use crate::lock;
use crate::teams::TeamHandle;

struct ContextEntry {
    context: Context,
    team: TeamHandle,
}

/// The contexts that were made from one team. Dropping one completes its operations.
#[derive(Default)]
pub struct OwnedContexts(Mutex<HashMap<ContextHandle, Box<ContextEntry>>>);

impl OwnedContexts {
    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}

/// `shmem_ctx_t`: one of the two constants, or the address of an entry.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct ContextHandle(usize);

impl ContextHandle {
    const INVALID: Self = Self(0);
    const DEFAULT: Self = Self(1);

    #[inline(always)]
    fn entry(self) -> Option<&'static ContextEntry> {
        // SAFETY: any other live handle points to a boxed entry.
        (self.0 > Self::DEFAULT.0).then(|| unsafe { &*std::ptr::with_exposed_provenance(self.0) })
    }

    #[inline(always)]
    fn get(self, library: &Library) -> Option<&Context> {
        match self {
            Self::DEFAULT => Some(library.world()),
            _ => Some(&self.entry()?.context),
        }
    }

    /// The context, and the world's number for its PE `pe`.
    #[inline(always)]
    pub fn aim<'a>(self, call: &Call, library: &'a Library, pe: c_int) -> (&'a Context, usize) {
        let context = self
            .get(library)
            .unwrap_or_else(|| call.fail("the context is SHMEM_CTX_INVALID"));
        (context, call.world_pe(context, pe))
    }
}

/// Every context may be shared by threads, so the options change nothing.
#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_team_create_ctx(
    call: &Call,
    team: TeamHandle,
    _options: c_long,
    new: &mut ContextHandle,
) -> c_int {
    *new = ContextHandle::INVALID;
    let Some(owner) = team.get(call) else {
        return -1;
    };
    let entry = Box::new(ContextEntry {
        context: owner.team.new_context(),
        team,
    });
    *new = ContextHandle((&raw const *entry).expose_provenance());
    lock(&owner.contexts.0).insert(*new, entry);
    0
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_ctx_destroy(call: &Call, context: ContextHandle) {
    farspan_shmem_quiet(call, context);
    if let Some(owner) = context.entry().and_then(|entry| entry.team.get(call)) {
        lock(&owner.contexts.0).remove(&context);
    }
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_ctx_get_team(
    _: &Call,
    context: ContextHandle,
    team: &mut TeamHandle,
) -> c_int {
    *team = match context {
        ContextHandle::DEFAULT => TeamHandle::WORLD,
        _ => context
            .entry()
            .map_or(TeamHandle::INVALID, |entry| entry.team),
    };
    -c_int::from(*team == TeamHandle::INVALID)
}

/// Operations that have been waited for take effect before later ones, so no round trip is needed.
#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_fence(call: &Call, context: ContextHandle) {
    if let Some(context) = context.get(Library::get(call)) {
        fence(Ordering::AcqRel);
        call.check(raw::wait(context, Ticket::ALL));
    }
}

#[unsafe(no_mangle)]
extern "C" fn farspan_shmem_quiet(call: &Call, context: ContextHandle) {
    if let Some(context) = context.get(Library::get(call)) {
        call.check(context.fence_all());
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn farspan_shmem_pe_quiet(
    call: &Call,
    context: ContextHandle,
    pes: *const c_int,
    count: usize,
) {
    let Some(context) = context.get(Library::get(call)) else {
        return;
    };
    // SAFETY: the caller's array.
    for &pe in unsafe { crate::array(pes, count) } {
        call.world_pe(context, pe);
        call.check(context.fence(pe as usize));
    }
}
