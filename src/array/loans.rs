//! Keeps a rank's writes to an array apart from the read-only loans of its elements.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::invalid;
use crate::Result;

/// Each side counts itself in before it looks at the other, so at least one sees the other.
#[derive(Default)]
pub(super) struct Loans {
    loans: AtomicUsize,
    /// The calls that are starting a write. A collective's first meeting completes what they start.
    writers: AtomicUsize,
}

pub(super) struct Counted<'a>(&'a AtomicUsize);

impl<'a> Counted<'a> {
    #[inline]
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, SeqCst);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Loans {
    #[inline]
    pub(super) fn start_write(&self) -> Result<Counted<'_>> {
        let writer = Counted::new(&self.writers);
        match self.loans.load(SeqCst) {
            0 => Ok(writer),
            _ => Err(invalid(
                "the array cannot be written while with_local_view lends it".into(),
            )),
        }
    }

    pub(super) fn start_loan(&self) -> Counted<'_> {
        let loan = Counted::new(&self.loans);
        while self.writers.load(SeqCst) > 0 {
            std::thread::yield_now();
        }
        loan
    }
}
