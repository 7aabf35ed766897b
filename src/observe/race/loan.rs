//! The buffer of a non-blocking write, which must not change until it is handed back.

use std::ops::{ControlFlow, Range};

use rustix::mm::{MsyncFlags, msync};

use super::access::Access;
use super::region::Region;

pub(super) struct Loan {
    pub(super) access: Access,
    /// Of addresses.
    pub(super) buffer: Region,
    digest: Option<u64>,
}

impl Loan {
    pub(super) fn new(access: Access, buffer: Region) -> Self {
        let digest = digest(&buffer);
        Self {
            access,
            buffer,
            digest,
        }
    }

    pub(super) fn is_intact(&self) -> bool {
        digest(&self.buffer) == self.digest
    }

    pub(super) fn weight(&self) -> usize {
        2 * size_of::<Self>() + self.access.region.weight() + self.buffer.weight()
    }
}

/// Freeing a large buffer unmaps it, and that deserves a report rather than a crash.
fn is_mapped(bytes: &Range<usize>) -> bool {
    let start = bytes.start & !(rustix::param::page_size() - 1);
    let pages = std::ptr::with_exposed_provenance_mut(start);
    // SAFETY: on Linux this only looks the pages up.
    unsafe { msync(pages, bytes.end - start, MsyncFlags::ASYNC) }.is_ok()
}

/// `None` if a row is not mapped.
fn digest(buffer: &Region) -> Option<u64> {
    let all_mapped = is_mapped(&buffer.span());
    let mut digest = 0_u64;
    // Each step is a bijection, so a change of any one word always shows.
    let mut mix = |word: u64| {
        digest = (digest ^ word)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .rotate_left(29)
    };
    let mut add = |row: Range<usize>| {
        if !all_mapped && !is_mapped(&row) {
            return ControlFlow::Break(());
        }
        let (first, words) = (
            std::ptr::with_exposed_provenance::<u8>(row.start),
            row.len() / 8,
        );
        // SAFETY: the row is mapped, and was lent for reading.
        unsafe {
            (0..words).for_each(|at| mix(first.cast::<u64>().add(at).read_unaligned()));
            (8 * words..row.len()).for_each(|at| mix(first.add(at).read().into()));
        }
        ControlFlow::Continue(())
    };
    buffer.visit(&buffer.span(), &mut add).continue_value()?;
    Some(digest)
}
