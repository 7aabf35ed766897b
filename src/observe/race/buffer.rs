//! Noticing that the program has changed the buffer of a non-blocking write before its completion.

use std::fs::File;
use std::ops::{ControlFlow, Range};
use std::os::unix::fs::FileExt;

use super::access::RemoteAccess;
use super::byte_set::ByteSet;
use super::hash::mix;

/// Memory is read in aligned blocks of this size, which no page is smaller than.
const BLOCK_BYTES: usize = 4096;

pub(super) struct WatchedBuffer {
    pub(super) access: RemoteAccess,
    /// Of addresses.
    pub(super) buffer: ByteSet,
    digest: Option<u64>,
}

impl WatchedBuffer {
    /// `memory` is `/proc/self/mem`. Freeing a large buffer unmaps it, and a read of that file
    /// then fails, where a read through a pointer would crash.
    pub(super) fn new(access: RemoteAccess, buffer: ByteSet, memory: &File) -> Self {
        let digest = digest(&buffer, memory);
        Self {
            access,
            buffer,
            digest,
        }
    }

    pub(super) fn is_intact(&self, memory: &File) -> bool {
        digest(&self.buffer, memory) == self.digest
    }

    /// The memory that watching it takes.
    pub(super) fn weight(&self) -> usize {
        2 * size_of::<Self>() + self.access.region.weight() + self.buffer.weight()
    }
}

/// `None` if a row is not mapped.
fn digest(buffer: &ByteSet, memory: &File) -> Option<u64> {
    let mut digest = 0_u64;
    let mut mix = |word| digest = mix(digest, word);
    let (mut block, mut loaded) = ([0; BLOCK_BYTES], None);
    let mut add = |row: Range<usize>| {
        for start in (row.start / BLOCK_BYTES * BLOCK_BYTES..row.end).step_by(BLOCK_BYTES) {
            let is_new = loaded.replace(start) != Some(start);
            if is_new && memory.read_exact_at(&mut block, start as u64).is_err() {
                return ControlFlow::Break(());
            }
            let within = row.start.saturating_sub(start)..BLOCK_BYTES.min(row.end - start);
            let (words, rest) = block[within].as_chunks();
            words.iter().for_each(|&word| mix(u64::from_ne_bytes(word)));
            rest.iter().for_each(|&byte| mix(byte.into()));
        }
        ControlFlow::Continue(())
    };
    buffer.visit(&buffer.span(), &mut add).continue_value()?;
    Some(digest)
}
