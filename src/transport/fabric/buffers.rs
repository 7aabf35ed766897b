//! The buffers of messages. All peers share them, so their number follows the traffic.

use std::io;

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::domain::Domain;
use super::sys::{FI_RECV, FI_SEND};
use crate::memory::Span;
use crate::transport::Piece;

pub(super) const SMALL_BYTES: usize = 2 << 10;
/// A whole buffer of the server's fits, with a header.
pub(super) const LARGE_BYTES: usize = 68 << 10;
/// 4 MiB besides the receives'. Beyond that, messages are cut into small buffers.
const MAX_LARGE: usize = 60;

/// Memory that only its holder, or that holder's operation, uses.
pub(super) struct Buffer(Piece);

impl Buffer {
    pub(super) fn memory(&self) -> Span<'static> {
        self.0.memory
    }

    /// For a holder that has not given it to an operation.
    pub(super) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the memory is mapped, no other buffer has it, and an operation would own `self`.
        unsafe { std::slice::from_raw_parts_mut(self.0.memory.as_mut_ptr(), self.0.memory.len()) }
    }

    pub(super) fn piece(&self, bytes: usize) -> Piece {
        let memory = self.0.memory.slice(..bytes);
        Piece { memory, ..self.0 }
    }
}

/// It must outlive the endpoint of the domain that it is used with.
#[derive(Default)]
pub(super) struct Buffers {
    mappings: Vec<MmapRaw>,
    small: Vec<Buffer>,
    large: Vec<Buffer>,
    /// The large ones that `take_large` has made.
    made_large: usize,
}

impl Buffers {
    /// Makes `count` buffers of `bytes` each.
    #[cold]
    pub(super) fn make(
        &mut self,
        domain: &mut Domain,
        count: usize,
        bytes: usize,
    ) -> io::Result<Vec<Buffer>> {
        let mapping = MmapRaw::from(MmapOptions::new().len(count * bytes).map_anon()?);
        // A forked child that shared these pages could make a write of ours move them.
        mapping.advise(Advice::DontFork)?;
        // SAFETY: `mappings` keeps the memory until the endpoint and its regions are closed.
        let all = unsafe { Span::new(mapping.as_mut_ptr(), count * bytes, true) };
        let key = match domain.provider.capabilities.registers_local {
            true => domain.register(all, FI_SEND | FI_RECV)?.descriptor,
            false => 0,
        };
        self.mappings.push(mapping);
        let memory = (0..count).map(|at| all.slice(at * bytes..(at + 1) * bytes));
        Ok(memory.map(|memory| Buffer(Piece { memory, key })).collect())
    }

    #[inline(always)]
    pub(super) fn take_small(&mut self, domain: &mut Domain) -> io::Result<Buffer> {
        if self.small.is_empty() {
            self.small = self.make(domain, 64, SMALL_BYTES)?;
        }
        Ok(self.small.pop().expect("there are some"))
    }

    #[inline(never)]
    pub(super) fn take_large(&mut self, domain: &mut Domain) -> Option<Buffer> {
        if self.large.is_empty() && self.made_large < MAX_LARGE {
            // If no more memory can be locked, small buffers have to do.
            self.large = self.make(domain, 4, LARGE_BYTES).unwrap_or_default();
            self.made_large += 4;
        }
        self.large.pop()
    }

    pub(super) fn give_back(&mut self, buffer: Buffer) {
        match buffer.memory().len() {
            SMALL_BYTES => self.small.push(buffer),
            _ => self.large.push(buffer),
        }
    }
}
