//! The memory that the direct route can use: the rank's own allocations in place, and a pool of
//! chunks that all other memory is copied through.
//!
//! Memory that the library does not own is never registered: the program could unmap it unseen.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::memory::{Arena, Key, Segment, Span, lock};
use crate::progress::{Waiter, Wakeup};
use crate::transport::{DirectCapabilities, Need, Piece, Registration, Transport};

/// Small enough to stay in cache between the copy and the transfer, and to start the first early.
pub(super) const CHUNK_BYTES: usize = 64 << 10;
/// The most idle chunks that stay registered.
const IDLE_CHUNKS: usize = 64;
/// While there are no more essential chunks than this, an idle channel keeps its own, which saves
/// it two locks for each transfer.
const KEPT_CHUNKS: usize = 32;

pub(super) struct Chunk {
    /// First, so that it ends before the memory is unmapped.
    registration: Option<Box<dyn Registration>>,
    span: Span<'static>,
    need: Need,
    _memory: MmapRaw,
    /// The registry's `essential_chunks`, if it is one.
    count: Option<Arc<()>>,
}

impl Chunk {
    pub(super) fn may_be_kept(&self) -> bool {
        (self.count.as_ref()).is_some_and(|count| Arc::strong_count(count) <= KEPT_CHUNKS)
    }

    /// The caller keeps the chunk until the work that uses the piece is complete.
    pub(super) fn piece(&self, offset: usize, bytes: usize) -> Piece {
        Piece {
            memory: self.span.slice(offset..offset + bytes),
            key: self
                .registration
                .as_ref()
                .map_or(0, |registration| registration.key()),
        }
    }
}

struct OwnAllocation {
    span: Span<'static>,
    /// Made at the first use; `None` inside if that failed.
    registration: OnceLock<Option<Box<dyn Registration>>>,
    need: Need,
    is_exposed: bool,
}

pub(in crate::route) struct Registry {
    pub(in crate::route) transport: Arc<dyn Transport>,
    pub(in crate::route) capabilities: DirectCapabilities,
    /// By first address.
    own: Mutex<BTreeMap<usize, OwnAllocation>>,
    idle: Mutex<Vec<Chunk>>,
    /// Each of them holds a reference.
    essential_chunks: Arc<()>,
    arena: Arc<Arena>,
}

impl Registry {
    pub(in crate::route) fn new(transport: Arc<dyn Transport>, arena: Arc<Arena>) -> Self {
        Self {
            capabilities: transport
                .capabilities()
                .direct
                .expect("it was chosen for that"),
            transport,
            own: Mutex::default(),
            idle: Mutex::default(),
            essential_chunks: Arc::default(),
            arena,
        }
    }

    /// Lets this rank's transfers use its allocation `segment` in place. It is registered for that
    /// now if `at_once`, else at the first use. If that fails, they are staged.
    pub(in crate::route) fn add(&self, segment: &Segment, at_once: bool) {
        let span = self.arena.span(segment.key).expect("it is live");
        let start = span.as_ptr().addr();
        self.insert(span, Need::Optional);
        at_once.then(|| self.local_key(start..start));
    }

    /// As `add` at the first use, for memory of the library's that stays mapped until `forget`.
    pub(in crate::route) fn insert(&self, span: Span<'static>, need: Need) {
        let (registration, is_exposed) = (OnceLock::new(), false);
        lock(&self.own).insert(
            span.as_ptr().addr(),
            OwnAllocation {
                span,
                registration,
                need,
                is_exposed,
            },
        );
    }

    pub(in crate::route) fn forget(&self, start: usize) {
        // Unpinning is slow, so it is done outside the lock.
        let _removed = lock(&self.own).remove(&start);
    }

    /// As `add`, and opens `segment` to other nodes too. On an error it is only added.
    pub(in crate::route) fn expose(&self, waiter: &Waiter, segment: &Segment) -> io::Result<()> {
        self.add(segment, false);
        self.set_exposed(waiter, segment.key, true)?;
        let start = self.arena.base().addr() + segment.offset;
        lock(&self.own)
            .entry(start)
            .and_modify(|own| own.is_exposed = true);
        Ok(())
    }

    /// Ends all registrations of `segment`. Only then may its pages be freed.
    pub(in crate::route) fn remove(&self, waiter: &Waiter, segment: &Segment) -> io::Result<()> {
        let removed = lock(&self.own).remove(&(self.arena.base().addr() + segment.offset));
        if !self.capabilities.registers_local {
            self.arena.evict_from_caches(segment.key);
        }
        match removed.is_some_and(|own| own.is_exposed) {
            true => self.set_exposed(waiter, segment.key, false),
            false => Ok(()),
        }
    }

    fn set_exposed(&self, waiter: &Waiter, key: Key, is_exposed: bool) -> io::Result<()> {
        let (answer, mut outcome) = (self.transport.expose(key, is_exposed)?, Ok(()));
        let has_answered = || match answer.try_recv() {
            Err(std::sync::mpsc::TryRecvError::Empty) => false,
            answered => {
                outcome = answered.unwrap_or(Err(io::ErrorKind::NotConnected.into()));
                true
            }
        };
        let what = || "a window's registration".to_owned();
        waiter
            .until(Wakeup::Silent, &what, has_answered)
            .map_err(io::Error::other)?;
        outcome
    }

    /// Ends the local registrations at the end of the job.
    pub(in crate::route) fn clear(&self) {
        lock(&self.own).clear();
        lock(&self.idle).clear();
    }

    /// The key with which direct work can use `addresses` in place, if it can.
    pub(super) fn local_key(&self, addresses: Range<usize>) -> Option<u64> {
        // A transport that registers by itself may cache what it has used, and only the owner of an
        // allocation can evict that in time. So a neighbour's allocations are staged.
        if !self.capabilities.registers_local && !self.arena.spans(addresses.start) {
            return Some(0);
        }
        let own = lock(&self.own);
        let (
            start,
            OwnAllocation {
                span,
                registration,
                need,
                ..
            },
        ) = own.range(..=addresses.start).next_back()?;
        (addresses.end <= start + span.len()).then_some(())?;
        if !self.capabilities.registers_local {
            return Some(0);
        }
        let register = || self.transport.register(*span, *need).ok();
        Some(registration.get_or_init(register).as_ref()?.key())
    }

    pub(super) fn take_chunk(&self, need: Need) -> io::Result<Chunk> {
        // Only one essential chunk is set aside for each connection, so they serve no other need.
        let mut idle = lock(&self.idle);
        let last_of = |need| idle.iter().rposition(|chunk| chunk.need == need);
        if let Some(at) = last_of(need).or_else(|| last_of(Need::Optional)) {
            return Ok(idle.remove(at));
        }
        drop(idle);
        let memory = MmapRaw::from(MmapOptions::new().len(CHUNK_BYTES).map_anon()?);
        // A forked child that shared these pages could make a write of ours move them.
        memory.advise(Advice::DontFork)?;
        // SAFETY: the chunk owns the mapping, and its channel drops its endpoint before its chunks.
        let span = unsafe { Span::new(memory.as_mut_ptr(), CHUNK_BYTES, true) };
        let register = || self.transport.register(span, need);
        let registration = self
            .capabilities
            .registers_local
            .then(register)
            .transpose()?;
        Ok(Chunk {
            registration,
            span,
            need,
            _memory: memory,
            count: (need == Need::Essential).then(|| self.essential_chunks.clone()),
        })
    }

    pub(super) fn return_chunk(&self, chunk: Chunk) {
        let mut idle = lock(&self.idle);
        if idle.len() < IDLE_CHUNKS {
            idle.push(chunk);
        }
    }
}
