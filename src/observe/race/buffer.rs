//! Noticing that the program has changed the buffer of a non-blocking write before its completion.

use std::fs::File;
use std::hint::black_box;
use std::ops::{ControlFlow, Range};
use std::os::unix::fs::FileExt;

use super::access::RemoteAccess;
use super::byte_set::ByteSet;
use super::hash::mix;
use crate::memory::Span;

/// Memory is read in aligned blocks of at most this size, which no page is smaller than.
const BLOCK_BYTES: usize = 4096;

/// The addresses that a non-blocking write reads.
pub(crate) struct SourceBuffer(ByteSet);

impl SourceBuffer {
    /// # Safety
    /// The bytes at `addresses`, whose provenance is exposed, are readable while the value lives.
    pub(crate) unsafe fn new(addresses: ByteSet) -> Self {
        Self(addresses)
    }
}

pub(super) struct WatchedBuffer {
    pub(super) access: RemoteAccess,
    /// Of addresses.
    pub(super) buffer: ByteSet,
    digest: u64,
}

impl WatchedBuffer {
    /// The memory that watching it takes.
    pub(super) fn weight(&self) -> usize {
        2 * size_of::<Self>() + self.access.region.weight() + self.buffer.weight()
    }
}

/// Takes the digests of buffers.
pub(super) struct BufferReader {
    /// `/proc/self/mem`. Freeing a large buffer unmaps it, and a read of that file then fails, where
    /// a read through a pointer would crash.
    memory: File,
    block: Box<[u8; BLOCK_BYTES]>,
}

impl BufferReader {
    /// `None` in a process that is not dumpable.
    pub(super) fn open() -> Option<Self> {
        let (memory, block) = (File::open("/proc/self/mem").ok()?, Box::new([0; _]));
        Some(Self { memory, block })
    }

    pub(super) fn watch(&mut self, access: RemoteAccess, source: SourceBuffer) -> WatchedBuffer {
        let SourceBuffer(buffer) = source;
        let digest = digest(&buffer, |digest, piece| {
            let start = std::ptr::with_exposed_provenance_mut(piece.start);
            // SAFETY: the piece is part of a source buffer, which is readable during this call.
            let source = unsafe { Span::new(start, piece.len(), false) };
            let bytes = Span::from(&mut self.block[..]).copy_from(source);
            // A struct's padding may have come along, which the compiler must take for bytes.
            let block = black_box(&mut *self.block);
            Ok(add_to(digest, &block[..bytes]))
        });
        WatchedBuffer {
            access,
            buffer,
            digest: digest.expect("no read has failed"),
        }
    }

    /// What has become of each of `buffers`. Neighbours share their system calls.
    pub(super) fn check(&mut self, buffers: &[WatchedBuffer]) -> impl Iterator<Item = BufferState> {
        let spans = || buffers.iter().map(|watched| watched.buffer.span());
        let lowest = spans().map(|span| span.start).min().unwrap_or(0);
        let highest = spans().map(|span| span.end).max().unwrap_or(0);
        let mut loaded = 0..0;
        buffers.iter().map(move |watched| {
            let now = digest(&watched.buffer, |digest, piece| {
                if !loaded.contains(&piece.start) {
                    let block = piece.start / BLOCK_BYTES * BLOCK_BYTES;
                    let wanted = block.max(lowest)..highest.min(block + BLOCK_BYTES);
                    let into = &mut self.block[..wanted.len()];
                    loaded = 0..0;
                    let read = self.memory.read_exact_at(into, wanted.start as u64);
                    read.map_err(|_| wanted.start)?;
                    loaded = wanted;
                }
                let bytes = &self.block[piece.start - loaded.start..][..piece.len()];
                Ok(add_to(digest, bytes))
            });
            match now {
                Ok(now) if now == watched.digest => BufferState::Intact,
                Err(address) if is_mapped(address) => BufferState::Unreadable,
                _ => BufferState::Changed,
            }
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BufferState {
    Intact,
    /// Or unmapped.
    Changed,
    /// The kernel will not read it, as is so for some drivers' memory.
    Unreadable,
}

fn is_mapped(address: usize) -> bool {
    let page = std::ptr::without_provenance_mut(address & !(rustix::param::page_size() - 1));
    // SAFETY: with this flag the call only looks the page up.
    unsafe { rustix::mm::msync(page, 1, rustix::mm::MsyncFlags::ASYNC) }.is_ok()
}

fn add_to(digest: u64, bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let words = words.iter().map(|&word| u64::from_ne_bytes(word));
    (words.chain(rest.iter().map(|&byte| byte.into()))).fold(digest, mix)
}

/// Has `add` extend a digest by each piece of `buffer`, none of which spans two blocks. An error is
/// an address that could not be read.
fn digest(
    buffer: &ByteSet,
    mut add: impl FnMut(u64, Range<usize>) -> Result<u64, usize>,
) -> Result<u64, usize> {
    let mut digest = 0;
    let mut add_row = |mut row: Range<usize>| {
        while !row.is_empty() {
            let end = row.end.min((row.start / BLOCK_BYTES + 1) * BLOCK_BYTES);
            match add(digest, row.start..end) {
                Ok(extended) => (digest, row.start) = (extended, end),
                Err(address) => return ControlFlow::Break(address),
            }
        }
        ControlFlow::Continue(())
    };
    let unread = buffer.visit(&buffer.span(), &mut add_row).break_value();
    unread.map_or(Ok(digest), Err)
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::super::Effect;
    use super::BufferState::{Changed, Intact, Unreadable};
    use super::*;

    fn access() -> RemoteAccess {
        RemoteAccess {
            series: Zeroable::zeroed(),
            number: 1,
            effect: Effect::PUT,
            site: 0,
            allocation: 0,
            region: ByteSet::contiguous(0, 1),
        }
    }

    #[test]
    fn just_the_changed_buffers_are_found() {
        let (mut rng, mut reader) = (fastrand::Rng::with_seed(25), BufferReader::open().unwrap());
        let mut memory = vec![0_u8; 4 * BLOCK_BYTES];
        for _ in 0..300 {
            let base = memory.as_mut_ptr().expose_provenance();
            let mut starts = Vec::new();
            let watch = |_| {
                let (start, row) = (rng.usize(..2 * BLOCK_BYTES), rng.usize(1..1500));
                let stride = row + rng.usize(..1000);
                starts.push([0, 1, 2].map(|at| start + at * stride..start + at * stride + row));
                let region = ByteSet::strided(base + start, row, [(3, stride as isize)]);
                // SAFETY: the three rows lie within `memory`.
                reader.watch(access(), unsafe { SourceBuffer::new(region) })
            };
            let buffers: Vec<_> = (0..3).map(watch).collect();
            let byte = rng.usize(..memory.len());
            memory[byte] ^= 1;
            for (state, rows) in reader.check(&buffers).zip(starts) {
                let has_byte = rows.iter().any(|row| row.contains(&byte));
                assert_eq!(state, [Intact, Changed][usize::from(has_byte)]);
            }
        }
    }

    #[test]
    fn memory_that_the_kernel_will_not_read_has_not_changed() {
        let file = rustix::fs::memfd_create("buffer", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        rustix::fs::ftruncate(&file, 8).unwrap();
        let memory = memmap2::MmapRaw::map_raw(&file).unwrap();
        let region = ByteSet::contiguous(memory.as_ptr().expose_provenance(), 8);
        let mut reader = BufferReader::open().unwrap();
        // SAFETY: these are the file's eight bytes.
        let buffers = [reader.watch(access(), unsafe { SourceBuffer::new(region) })];
        assert!(reader.check(&buffers).eq([Intact]));
        // Beyond the end of its file a page is mapped, but cannot be read.
        rustix::fs::ftruncate(&file, 0).unwrap();
        assert!(reader.check(&buffers).eq([Unreadable]));
    }
}
