//! A pipe with a bounded buffer each way, and streaming a shape through it. Origin and server
//! both use it, and it never blocks.

use std::io;
use std::ops::Range;

use bytemuck::Pod;
use memmap2::MmapMut;

use super::link::{Bytes, Pipe};
use crate::memory::Updater;
use crate::route::Shape;

/// The size of each buffer: small enough that packing, sending and applying overlap in cache.
const BUFFER_BYTES: usize = 64 << 10;
/// From here on, contiguous data goes between the pipe and its place without a copy.
pub(super) const DIRECT_BYTES: usize = 32 << 10;

/// A queue of bytes. It restarts whenever it empties, so small traffic touches one page.
pub(super) struct Buffer {
    memory: MmapMut,
    filled: Range<usize>,
}

impl Buffer {
    fn new() -> io::Result<Self> {
        Ok(Self {
            memory: MmapMut::map_anon(BUFFER_BYTES)?,
            filled: 0..0,
        })
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.memory[self.filled.clone()]
    }

    pub(super) fn is_empty(&self) -> bool {
        self.filled.is_empty()
    }

    pub(super) fn room(&self) -> usize {
        BUFFER_BYTES - self.filled.len()
    }

    /// Space after the content for `bytes`, for which there is room.
    fn spare(&mut self, bytes: usize) -> &mut [u8] {
        if self.filled.end + bytes > BUFFER_BYTES {
            self.memory.copy_within(self.filled.clone(), 0);
            self.filled = 0..self.filled.len();
        }
        &mut self.memory[self.filled.end..][..bytes]
    }

    pub(super) fn append(&mut self, bytes: &[u8]) {
        self.spare(bytes.len()).copy_from_slice(bytes);
        self.filled.end += bytes.len();
    }

    pub(super) fn consume(&mut self, bytes: usize) {
        self.filled.start += bytes;
        if self.filled.is_empty() {
            self.filled = 0..0;
        }
    }

    pub(super) fn take<T: Pod>(&mut self) -> Option<T> {
        let value = bytemuck::pod_read_unaligned(self.bytes().get(..size_of::<T>())?);
        self.consume(size_of::<T>());
        Some(value)
    }
}

/// The part of `shape` after `done` that fits `available` bytes.
fn next_part(shape: Shape, done: usize, available: usize) -> Range<usize> {
    let rest = shape.bytes() - done;
    done..done
        + if rest <= available {
            rest
        } else {
            available - available % shape.granule()
        }
}

/// The rest of `shape`, if it is worth moving without a copy.
fn direct_part(shape: Shape, base: *mut u8, done: usize) -> Option<Bytes> {
    let Shape::Contiguous(bytes) = shape else {
        return None;
    };
    (bytes - done >= DIRECT_BYTES).then(|| Bytes {
        start: base.wrapping_add(done),
        len: bytes - done,
    })
}

pub(super) struct Wire {
    pub(super) pipe: Box<dyn Pipe>,
    pub(super) inbox: Buffer,
    pub(super) outbox: Buffer,
    /// Messages handed to the pipe since this was last reset.
    pub(super) messages: u64,
}

impl Wire {
    pub(super) fn new(pipe: Box<dyn Pipe>) -> io::Result<Self> {
        Ok(Self {
            pipe,
            inbox: Buffer::new()?,
            outbox: Buffer::new()?,
            messages: 0,
        })
    }

    /// Offers the outbox and then `more` to the pipe. Returns how much of each it took.
    ///
    /// # Safety
    /// `more` is readable.
    unsafe fn send(&mut self, more: Bytes) -> io::Result<(usize, usize)> {
        let queued = Bytes::from(self.outbox.bytes());
        // SAFETY: the outbox is ours, and the caller vouches for the rest.
        let sent = unsafe { self.pipe.send([queued, more])? };
        self.messages += u64::from(sent > 0);
        self.outbox.consume(sent.min(queued.len));
        Ok((sent.min(queued.len), sent.saturating_sub(queued.len)))
    }

    /// Sends what it can of the outbox, and returns whether that was anything.
    pub(super) fn flush(&mut self) -> io::Result<bool> {
        // SAFETY: no bytes are always readable.
        Ok(!self.outbox.is_empty() && unsafe { self.send(Bytes::from(&[][..]))? }.0 > 0)
    }

    /// Moves more of the source side of `shape` towards the pipe, and returns whether any moved.
    /// The last part may stay in the outbox.
    ///
    /// # Safety
    /// The source side of `shape` is valid at `base`.
    pub(super) unsafe fn emit(
        &mut self,
        shape: Shape,
        base: *mut u8,
        done: &mut usize,
    ) -> io::Result<bool> {
        if let Some(rest) = direct_part(shape, base, *done) {
            // SAFETY: the caller's promise.
            let (queued, direct) = unsafe { self.send(rest)? };
            *done += direct;
            return Ok(queued + direct > 0);
        }
        let part = next_part(shape, *done, self.outbox.room());
        if !part.is_empty() {
            // SAFETY: the caller's promise, and the space is as long as the part.
            unsafe {
                shape.pack(
                    part.clone(),
                    base,
                    self.outbox.spare(part.len()).as_mut_ptr(),
                )
            };
            self.outbox.filled.end += part.len();
            *done = part.end;
        }
        let flushed = *done < shape.bytes() && self.flush()?;
        Ok(flushed || !part.is_empty())
    }

    /// Reads into the inbox, and returns whether anything came.
    pub(super) fn receive(&mut self) -> io::Result<bool> {
        let room = self.inbox.room();
        let spare = self.inbox.spare(room);
        // SAFETY: the space is ours.
        let received = unsafe {
            self.pipe.receive(Bytes {
                start: spare.as_mut_ptr(),
                len: room,
            })?
        };
        self.inbox.filled.end += received;
        Ok(received > 0)
    }

    /// Moves more of a payload into the destination side of `shape`, reading from the pipe if the
    /// inbox has too little. Returns whether any moved. Something of the payload is outstanding.
    ///
    /// # Safety
    /// As for `Shape::unpack`, at `base`.
    pub(super) unsafe fn absorb(
        &mut self,
        shape: Shape,
        base: *mut u8,
        done: &mut usize,
        updater: Option<Updater>,
    ) -> io::Result<bool> {
        let direct = direct_part(shape, base, *done).filter(|_| updater.is_none());
        let buffered = self.inbox.filled.len();
        let part = match direct {
            Some(rest) if buffered == 0 => {
                // SAFETY: the caller's promise.
                let received = unsafe { self.pipe.receive(rest)? };
                *done += received;
                return Ok(received > 0);
            }
            // Emptying the inbox lets the next read go direct.
            Some(rest) => *done..*done + buffered.min(rest.len),
            None => next_part(shape, *done, buffered),
        };
        if part.is_empty() {
            return self.receive();
        }
        // SAFETY: the caller's promise, and the inbox holds the part.
        unsafe { shape.unpack(part.clone(), self.inbox.bytes().as_ptr(), base, updater) };
        self.inbox.consume(part.len());
        *done = part.end;
        Ok(true)
    }
}
