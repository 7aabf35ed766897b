//! Operations from their submission to their completion. One that the provider has no room for
//! waits in its peer's backlog, so a peer that is slow holds up no other.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;

use super::buffers::{Buffer, Buffers};
use super::domain::{Arguments, Call, Completions, Domain, Remote};
use super::sys::fi_cq_msg_entry;
use crate::transport::Piece;

/// The peer of a receive, and its `FI_ADDR_UNSPEC`.
pub(super) const ANY_RANK: u32 = u32::MAX;
const ANY_ADDRESS: u64 = u64::MAX;
/// Completions that are read at once.
const BATCH: usize = 32;
/// An empty queue is read this often in a poll, since the way back to it takes longer than a read.
const READS: usize = 3;

/// Names an endpoint of the transport within this process.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct EndpointId {
    pub(super) rank: u32,
    /// Even if this process opened it. The other end's number differs in just that bit.
    pub(super) number: u32,
}

/// What to do when an operation is complete.
pub(super) enum Purpose {
    Receive(Buffer),
    /// The stream's number, if the message has bytes of one.
    Send(Buffer, Option<u32>),
    /// The number of a direct endpoint, and of its work.
    Work(u32, u64),
}

#[repr(C)]
struct Operation {
    arguments: Arguments,
    rank: u32,
    /// `None` while it is unused.
    purpose: Option<Purpose>,
}

/// An operation that `Queue::operations` owns. The provider writes to it, so it is
/// borrowed whole only while it is unused.
#[derive(Clone, Copy)]
struct OperationPointer(*mut Operation);

// SAFETY: only the queue and its provider use the operation, and they belong to no thread.
unsafe impl Send for OperationPointer {}

pub(super) struct Completion {
    pub(super) rank: u32,
    pub(super) purpose: Purpose,
    /// The length of a received message.
    pub(super) len: usize,
}

#[derive(Default)]
struct Peer {
    unfinished: usize,
    finished: u64,
}

pub(super) struct Queue {
    /// First, so that the endpoint is closed before the buffers are unmapped.
    pub(super) domain: Domain,
    pub(super) buffers: Buffers,
    /// Every rank's address, all equally long.
    names: Vec<u8>,
    name_bytes: usize,
    /// By rank, its `fi_addr_t` plus one, or 0 until it is in the address vector.
    addresses: Vec<u64>,
    /// The ranks that have had operations.
    peers: BTreeMap<u32, Peer>,
    backlogs: BTreeMap<u32, VecDeque<OperationPointer>>,
    operations: Vec<OperationPointer>,
    unused: Vec<OperationPointer>,
    /// Operations other than receives.
    pub(super) unfinished: usize,
    batch: [fi_cq_msg_entry; BATCH],
    /// The entries of `batch` that have yet to be taken.
    unread: Range<usize>,
}

impl Queue {
    pub(super) fn new(domain: Domain, names: Vec<u8>, name_bytes: usize) -> Self {
        Self {
            domain,
            buffers: Buffers::default(),
            addresses: vec![0; names.len() / name_bytes],
            names,
            name_bytes,
            peers: BTreeMap::new(),
            backlogs: BTreeMap::new(),
            operations: Vec::new(),
            unused: Vec::new(),
            unfinished: 0,
            batch: Default::default(),
            unread: 0..0,
        }
    }

    pub(super) fn ranks(&self) -> usize {
        self.addresses.len()
    }

    pub(super) fn has_backlog(&self) -> bool {
        !self.backlogs.is_empty()
    }

    /// The ranks with unfinished operations, and how many each has finished.
    pub(super) fn busy_peers(&self) -> impl Iterator<Item = (u32, u64)> {
        let busy = self.peers.iter().filter(|(_, peer)| peer.unfinished > 0);
        busy.map(|(&rank, peer)| (rank, peer.finished))
    }

    /// The `fi_addr_t` of `rank`, which enters the address vector on first use.
    #[inline(always)]
    fn address(&mut self, rank: u32) -> io::Result<u64> {
        if rank == ANY_RANK {
            return Ok(ANY_ADDRESS);
        }
        let (at, bytes) = (rank as usize, self.name_bytes);
        if self.addresses[at] == 0 {
            std::hint::cold_path();
            self.addresses[at] = self.domain.insert(&self.names[at * bytes..][..bytes])? + 1;
        }
        Ok(self.addresses[at] - 1)
    }

    #[cold]
    fn new_operation(&mut self) -> OperationPointer {
        let slot = OperationPointer(Box::into_raw(Box::new(Operation {
            arguments: Arguments::EMPTY,
            rank: ANY_RANK,
            purpose: None,
        })));
        self.operations.push(slot);
        slot
    }

    /// Starts an operation, now or after those before it. After an error the domain must be closed.
    ///
    /// # Safety
    /// The memory of `arguments` stays valid until the operation is complete or the domain is closed.
    #[inline(always)]
    pub(super) unsafe fn submit(
        &mut self,
        rank: u32,
        arguments: (Call, &[Piece], Remote),
        purpose: Purpose,
    ) -> io::Result<()> {
        let address = self.address(rank)?;
        let slot = self.unused.pop().unwrap_or_else(|| self.new_operation());
        // SAFETY: the provider is done with an unused operation.
        let operation = unsafe { &mut *slot.0 };
        operation.arguments.set(arguments);
        (operation.rank, operation.purpose) = (rank, Some(purpose));
        if self.backlogs.contains_key(&rank)
            // SAFETY: an operation is freed only after the domain is closed, and reused once complete.
            || !unsafe { self.domain.post(slot.0.cast(), address) }?
        {
            self.backlogs.entry(rank).or_default().push_back(slot);
        }
        // The operation is on its way, so this does not add to its latency.
        if rank != ANY_RANK {
            self.peers.entry(rank).or_default().unfinished += 1;
            self.unfinished += 1;
        }
        Ok(())
    }

    /// Offers the provider each backlog again.
    pub(super) fn retry(&mut self) -> io::Result<()> {
        for (rank, backlog) in &mut self.backlogs {
            let address = (self.addresses.get(*rank as usize)).map_or(ANY_ADDRESS, |it| it - 1);
            while let Some(slot) = backlog.front()
                // SAFETY: `submit` has the promise for its memory, and the operation stays in place.
                && unsafe { self.domain.post(slot.0.cast(), address) }?
            {
                backlog.pop_front();
            }
        }
        self.backlogs.retain(|_, backlog| !backlog.is_empty());
        Ok(())
    }

    /// Lets the provider make progress, and reads a batch of completions for `next_completion`.
    /// One that has failed comes alone, and is returned with the cause.
    #[inline]
    pub(super) fn poll(&mut self) -> io::Result<Option<(Completion, String)>> {
        for _ in 0..READS {
            match self.domain.read(&mut self.batch)? {
                Completions::Done(0) => continue,
                Completions::Done(count) => self.unread = 0..count,
                Completions::Failed(context, cause) => {
                    return self.failed(context, cause).map(Some);
                }
            }
            break;
        }
        Ok(None)
    }

    #[inline]
    pub(super) fn next_completion(&mut self) -> Option<Completion> {
        loop {
            let entry = self.batch[self.unread.next()?];
            if let Some(completion) = self.finish(entry.op_context, entry.len) {
                return Some(completion);
            }
        }
    }

    #[cold]
    fn failed(&mut self, context: usize, cause: String) -> io::Result<(Completion, String)> {
        // Providers also report failures with no context, or with one of their own.
        let is_ours = self.operations.iter().any(|slot| slot.0.addr() == context);
        match is_ours.then(|| self.finish(context, 0)).flatten() {
            Some(completion) => Ok((completion, cause)),
            None => Err(io::Error::other(cause)),
        }
    }

    #[inline(always)]
    fn finish(&mut self, context: usize, len: usize) -> Option<Completion> {
        let slot = OperationPointer(std::ptr::with_exposed_provenance_mut(context));
        // SAFETY: a completion's context is the address of the operation that `post` was given.
        let (rank, purpose) = unsafe { ((*slot.0).rank, (*slot.0).purpose.take()?) };
        self.unused.push(slot);
        if rank != ANY_RANK {
            let peer = self.peers.get_mut(&rank).expect("`submit` has counted it");
            (peer.unfinished, peer.finished) = (peer.unfinished - 1, peer.finished + 1);
            self.unfinished -= 1;
        }
        Some(Completion { rank, purpose, len })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.domain.close();
        for slot in self.operations.drain(..) {
            // SAFETY: `new_operation` made it as a box, and the closed endpoint has let go of it.
            drop(unsafe { Box::from_raw(slot.0) });
        }
    }
}
