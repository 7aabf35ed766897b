//! A side in device memory, which the CPU reads or writes through pinned buffers. Kernels pack the
//! next buffers, or unpack the last ones, while it does. Nothing here waits, apart from dropping.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use farspan_accumulate::Update;

use crate::memory::device::{BUFFER_BYTES, Device, DeviceMemory, Event, Pinned};
use crate::memory::{Arena, AtomicKind, AtomicOp, Segment, Span, lock};
use crate::route::Action;
use crate::route::region::{GRANULE, Region, Rows, Side};
use crate::{Error, Result};

/// The buffers of a source that are being packed or read.
const DEPTH: usize = 3;

/// As a [`Region`], it is valid until its request is complete, when its last copy is dropped.
#[derive(Clone)]
pub(in crate::route) struct Stage {
    bytes: usize,
    pipeline: Arc<Mutex<Pipeline>>,
}

struct Pipeline {
    device: &'static Device,
    base: u64,
    side: Side,
    update: Option<Update>,
    /// With their positions in the packed form. A destination has at most the one being filled.
    buffers: VecDeque<(Pinned, Range<usize>)>,
    /// The last kernel that uses the side.
    last_use: Option<Arc<Event>>,
    /// Keeps a window mapped.
    _memory: Option<Arc<DeviceMemory>>,
}

impl Stage {
    /// # Safety
    /// The side is valid on `device` for as long as the stage lives, or lies in `memory`.
    /// With `update`, it holds whole, aligned elements of a window.
    pub(in crate::route) unsafe fn new(
        device: &'static Device,
        (base, side): (u64, Side),
        update: Option<&Update>,
        memory: Option<Arc<DeviceMemory>>,
    ) -> Self {
        Self {
            bytes: side.bytes(),
            pipeline: Arc::new(Mutex::new(Pipeline {
                device,
                base,
                side,
                update: update.copied(),
                buffers: VecDeque::new(),
                last_use: None,
                _memory: memory,
            })),
        }
    }

    /// What another node asks of the live allocation `segment`, if that is within it and aligned.
    pub(in crate::route) fn requested(
        arena: &Arena,
        segment: &Segment,
        (offset, side): (usize, Side),
        action: Action,
    ) -> Result<Option<Self>> {
        if !Region::fits(segment, offset, &side, action) {
            return Ok(None);
        }
        let memory = arena.device_parts.find(arena, segment, None)?;
        action.update().map_or(Ok(()), |_| memory.check_atomics())?;
        let (device, base) = (memory.device, memory.address + offset as u64);
        // SAFETY: the side lies in `memory`, and is aligned for the action.
        Ok(Some(unsafe {
            Self::new(device, (base, side), action.update(), Some(memory))
        }))
    }

    pub(in crate::route) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Hands `take` the source's next bytes from `position` on, if they have left the GPU yet.
    /// Positions never go back.
    pub(in crate::route) fn read<R>(
        &self,
        position: usize,
        take: impl FnOnce(Span) -> R,
    ) -> Result<Option<R>> {
        let pipeline = &mut *lock(&self.pipeline);
        assert!(pipeline.side.is_source && position < self.bytes);
        pipeline.buffers.retain(|(_, range)| range.end > position);
        while let start = pipeline.buffers.back().map_or(position, |last| last.1.end)
            && start < self.bytes
            && pipeline.buffers.len() < DEPTH
            && let Some(mut buffer) = pipeline
                .device
                .outbound_buffer(!pipeline.buffers.is_empty())?
        {
            let range = start..self.bytes.min(start + BUFFER_BYTES);
            pipeline.launch(&mut buffer, range.clone())?;
            pipeline.buffers.push_back((buffer, range));
        }
        match pipeline.buffers.front() {
            Some((buffer, range)) if is_complete(&buffer.last_use)? => Ok(Some(take(
                buffer.span().slice(position - range.start..range.len()),
            ))),
            _ => Ok(None),
        }
    }

    /// Returns a source's last buffer once all of it has been read, since its request may last long.
    pub(in crate::route) fn release_buffers(&self) {
        lock(&self.pipeline).buffers.clear();
    }

    /// Has `fill` write up to `bytes` for the destination from `position` on, and returns how many.
    /// That is 0 while no buffer is free. `bytes` is a multiple of `GRANULE`, or all that is left.
    pub(in crate::route) fn write(
        &self,
        position: usize,
        bytes: usize,
        fill: impl FnOnce(Span),
    ) -> Result<usize> {
        let pipeline = &mut *lock(&self.pipeline);
        let is_cut_well = bytes.is_multiple_of(GRANULE) || position + bytes == self.bytes;
        assert!(!pipeline.side.is_source && position + bytes <= self.bytes && is_cut_well);
        if pipeline.buffers.is_empty() {
            let buffer = pipeline.device.inbound_buffer()?;
            pipeline
                .buffers
                .extend(buffer.map(|buffer| (buffer, position..position)));
        }
        let Some((buffer, range)) = pipeline.buffers.front_mut() else {
            return Ok(0);
        };
        assert!(range.end == position && position.is_multiple_of(GRANULE));
        let bytes = bytes.min(BUFFER_BYTES - range.len());
        fill(buffer.span().slice(range.len()..range.len() + bytes));
        range.end += bytes;
        if range.len() == BUFFER_BYTES {
            pipeline.flush()?;
        }
        Ok(bytes)
    }

    /// Hands the GPU what has been written. A writer calls it before it waits for more, so that it
    /// holds no buffer meanwhile.
    pub(in crate::route) fn flush(&self) -> Result<()> {
        lock(&self.pipeline).flush()
    }

    /// Whether all that has been flushed is in place.
    pub(in crate::route) fn is_complete(&self) -> Result<bool> {
        is_complete(&lock(&self.pipeline).last_use)
    }
}

fn is_complete(work: &Option<Arc<Event>>) -> Result<bool> {
    work.as_ref().map_or(Ok(true), |event| event.is_complete())
}

impl Pipeline {
    /// Starts to pack `range` into `buffer`, or to unpack it from there.
    fn launch(&mut self, buffer: &mut Pinned, range: Range<usize>) -> Result<()> {
        let (queue, update) = (self.device.queue()?, self.update.as_ref());
        let ends = |offset: usize, packed: u64| match self.base.wrapping_add(offset as u64) {
            side if self.side.is_source => [side, packed],
            side => [packed, side],
        };
        // Where the packed form would start, were it all in the buffer.
        let origin = buffer.address().wrapping_sub(range.start as u64);
        let launched = if let Rows::Strided(plan) = &self.side.rows {
            // SAFETY: the side is valid, and this range of the packed form is the buffer.
            unsafe { queue.move_rows((plan, range), ends(0, origin), update) }
        } else {
            let mut outcome = Ok(());
            self.side.for_each_shape(range, |shape, offset, at| {
                let ends = ends(offset, buffer.address() + at as u64);
                // SAFETY: the shape is part of the valid side, and its packed form is in the buffer.
                let launched = unsafe { shape.enqueue(&queue, ends, update) };
                outcome = std::mem::replace(&mut outcome, Ok(())).and(launched);
            });
            outcome
        };
        // Some of the kernels may be running even if one has been refused.
        self.last_use = Some(Arc::new(queue.record()?));
        buffer.last_use = self.last_use.clone();
        launched
    }

    fn flush(&mut self) -> Result<()> {
        let filled = self
            .buffers
            .pop_front()
            .filter(|(_, range)| !range.is_empty());
        filled.map_or(Ok(()), |(mut buffer, range)| {
            self.launch(&mut buffer, range)
        })
    }
}

/// After an error, the program gets its memory back, and a kernel may still be using that.
impl Drop for Pipeline {
    fn drop(&mut self) {
        while matches!(is_complete(&self.last_use), Ok(false)) {
            std::thread::yield_now();
        }
    }
}

/// An atomic on a word in device memory.
pub(in crate::route) struct DeviceAtomic {
    memory: Arc<DeviceMemory>,
    word: u64,
    op: AtomicOp,
    fetches: bool,
    /// For the previous value, once it has started.
    buffer: Option<Pinned>,
}

impl DeviceAtomic {
    /// On the live allocation `segment`. It fails unless the word is within that and aligned.
    pub(in crate::route) fn new(
        arena: &Arena,
        (segment, offset): (&Segment, usize),
        op: AtomicOp,
        fetches: bool,
    ) -> Result<Self> {
        crate::route::transfer::check_word(offset, op.bytes(), segment.bytes)
            .map_err(|_| Error::invalid("a word is out of bounds or misaligned"))?;
        let memory = arena.device_parts.find(arena, segment, None)?;
        if needs_atomics(&op, fetches) {
            memory.check_atomics()?;
        }
        Ok(Self {
            word: memory.address + offset as u64,
            memory,
            op,
            fetches,
            buffer: None,
        })
    }

    pub(super) fn device(&self) -> &'static Device {
        self.memory.device
    }

    /// Once it has taken effect, the word's previous value if it fetches.
    pub(in crate::route) fn poll(&mut self) -> Result<Option<u64>> {
        if self.buffer.is_none()
            && let Some(mut buffer) = self.device().inbound_buffer()?
        {
            let queue = self.device().queue()?;
            let previous = if self.fetches { buffer.address() } else { 0 };
            // SAFETY: `new` has checked the word. Its memory, and the buffer, outlast work on a stream.
            unsafe { queue.atomic(&self.op, self.word, previous)? };
            buffer.last_use = Some(Arc::new(queue.record()?));
            self.buffer = Some(buffer);
        }
        let mut previous = [0; 8];
        match &self.buffer {
            Some(buffer) if is_complete(&buffer.last_use)? => {
                Span::from(&mut previous[..]).copy_from(buffer.span());
                Ok(Some(u64::from_ne_bytes(previous)))
            }
            _ => Ok(None),
        }
    }
}

/// A load or a plain store needs no atomic instruction.
pub(super) fn needs_atomics(op: &AtomicOp, fetches: bool) -> bool {
    op.kind != AtomicKind::Fetch && (op.kind != AtomicKind::Swap || fetches)
}
