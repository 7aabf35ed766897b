//! Private memory that direct transfers use in place, and that may outlive jobs.

use std::sync::{Arc, Weak};

use memmap2::{MmapOptions, MmapRaw};

use crate::memory::Span;
use crate::route::Runtime;
use crate::{Context, Result};

/// The shortest transfer that uses registered memory in place. Shorter ones are copied anyway.
pub const IN_PLACE_BYTES: usize = crate::route::IN_PLACE_BYTES;

/// Whether the job has direct transfers, and they copy memory that is not registered.
pub fn stages_unregistered(context: &Context) -> bool {
    context.runtime().stages_unregistered()
}

/// Whole pages, which are committed when they are touched or registered.
pub struct LocalMemory {
    mapping: MmapRaw,
    /// The job that may have registered it.
    job: Weak<Runtime>,
}

impl LocalMemory {
    /// Zeroed memory that no job knows yet.
    pub fn new(bytes: usize) -> Result<Self> {
        let mapping = MmapOptions::new().len(bytes).map_anon()?.into();
        let job = Weak::new();
        Ok(Self { mapping, job })
    }

    /// Its first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_mut_ptr()
    }

    /// Has the job of `context`, in place of any other, register it at the first transfer that could
    /// use it in place. If that fails, transfers copy it.
    pub fn lend_to(&mut self, context: &Context) {
        let job = Arc::downgrade(context.runtime());
        if !self.job.ptr_eq(&job) {
            self.withdraw();
            // SAFETY: the mapping is writable, and `withdraw` ends the registration before it goes.
            let span = unsafe { Span::new(self.as_ptr(), self.mapping.len(), true) };
            context.runtime().add_local(span);
            self.job = job;
        }
    }

    fn withdraw(&self) {
        (self.job.upgrade()).inspect(|job| job.remove_local(self.as_ptr().addr()));
    }
}

impl Drop for LocalMemory {
    fn drop(&mut self) {
        self.withdraw();
    }
}
