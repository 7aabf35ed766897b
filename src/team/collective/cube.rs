//! The leaders' hypercube: its links, and the messages on them.
//!
//! The cube has the largest power of two of corners that the nodes can fill. With `extra` nodes
//! left over, nodes `2i` and `2i + 1` share corner `i` for `i < extra`: the first, the host, stands
//! in for the second, its guest. So corners hold consecutive nodes, in order.
//!
//! Every algorithm starts alike: guests send to hosts, then corners exchange along dimension 0, 1,
//! and so on. It ends with hosts answering guests. On each link the two ends send equally often,
//! and each reads a message before it sends the one after its answer, so two mailboxes per link
//! are never overrun.

use super::call::Call;
use super::placement::Placement;
use super::{CACHE_LINE, Collective, Near};
use crate::memory::Shift;
use crate::team::fabric::Fabric;
use crate::{Result, Signal};
use std::cell::{Cell, RefCell};
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};

/// Up to here, copying a payload behind its envelope is cheaper than a second message.
const ONE_MESSAGE_BYTES: usize = 64 << 10;

/// Goes right before the payload, which starts a mailbox's second cache line.
#[repr(C)]
struct Envelope {
    call: Call,
    bytes: u64,
}

const ENVELOPE_OFFSET: usize = CACHE_LINE - size_of::<Envelope>();
const _: () = assert!(ENVELOPE_OFFSET >= size_of::<AtomicU64>());

/// The connection to one other leader.
pub(super) struct Link {
    peer: usize,
    /// Of its first mailbox, in the workspaces at both ends.
    offset: usize,
    sent: Cell<u64>,
    received: Cell<u64>,
}

/// A node's place in the cube.
pub(super) struct Cube {
    /// The link of a guest to its host.
    pub(super) host: Option<Link>,
    /// The link of a host to its guest.
    pub(super) guest: Option<Link>,
    /// The links along each dimension. A guest has none.
    pub(super) edges: Vec<Link>,
    pub(super) corner: usize,
    extra: usize,
    mailbox_bytes: usize,
    workspace: Near,
    outgoing: RefCell<Vec<u8>>,
}

impl Cube {
    pub(super) fn bytes(nodes: usize, buffer_bytes: usize) -> usize {
        // One link more than there are dimensions, for a guest.
        let links = if nodes == 1 {
            0
        } else {
            nodes.ilog2() as usize + 1
        };
        links * 2 * (CACHE_LINE + buffer_bytes)
    }

    pub(super) fn new(
        fabric: &Fabric,
        placement: &Placement,
        offset: usize,
        buffer_bytes: usize,
    ) -> Self {
        let dimensions = placement.groups().ilog2() as usize;
        let mut cube = Self {
            host: None,
            guest: None,
            edges: Vec::new(),
            corner: 0,
            extra: placement.groups() - (1 << dimensions),
            mailbox_bytes: CACHE_LINE + buffer_bytes,
            workspace: Near::new(fabric, fabric.rank(), 0),
            outgoing: RefCell::default(),
        };
        let link = |index: usize, node: usize| Link {
            peer: placement.leader(node),
            offset: offset + index * 2 * (CACHE_LINE + buffer_bytes),
            sent: Cell::new(0),
            received: Cell::new(0),
        };
        let node = placement.own_group();
        cube.corner = cube.corner_of(node);
        if node != cube.first_node(cube.corner) {
            cube.host = Some(link(dimensions, node - 1));
        } else {
            cube.guest = (cube.corner < cube.extra).then(|| link(dimensions, node + 1));
            cube.edges = (0..dimensions)
                .map(|dimension| link(dimension, cube.first_node(cube.corner ^ (1 << dimension))))
                .collect();
        }
        cube
    }

    pub(super) fn corner_of(&self, node: usize) -> usize {
        node - node.div_ceil(2).min(self.extra)
    }

    /// The first node of `corner`; the number of nodes for the corner after the last.
    pub(super) fn first_node(&self, corner: usize) -> usize {
        corner + corner.min(self.extra)
    }

    /// Whether the peer along `dimension` holds earlier nodes than this corner.
    pub(super) fn is_upper(&self, dimension: usize) -> bool {
        self.corner & (1 << dimension) != 0
    }

    fn mailbox(&self, link: &Link, message: u64) -> usize {
        link.offset + (message % 2) as usize * self.mailbox_bytes
    }
}

impl Collective<'_> {
    pub(super) fn send(&self, link: &Link, payload: &[u8]) -> Result<()> {
        self.dispatch(link, payload).map(drop)
    }

    fn dispatch(&self, link: &Link, payload: &[u8]) -> Result<Option<Shift<'_>>> {
        let cube = &self.tiers.cube;
        assert!(CACHE_LINE + payload.len() <= cube.mailbox_bytes);
        let message = link.sent.get() + 1;
        link.sent.set(message);
        let mailbox = cube.mailbox(link, message);
        let put = |offset: usize, bytes: &[u8], signal: Signal| {
            self.fabric
                .send(link.peer, mailbox + offset, bytes, mailbox, signal)
        };
        let envelope = Envelope {
            call: self.call,
            bytes: payload.len() as u64,
        };
        // SAFETY: an envelope is integers without padding.
        let envelope =
            unsafe { slice::from_raw_parts((&raw const envelope).cast(), size_of::<Envelope>()) };
        if payload.len() > ONE_MESSAGE_BYTES {
            put(ENVELOPE_OFFSET, envelope, Signal::Add(0))?;
            return put(CACHE_LINE, payload, Signal::Set(message));
        }
        let mut outgoing = cube.outgoing.borrow_mut();
        outgoing.clear();
        outgoing.extend_from_slice(envelope);
        outgoing.extend_from_slice(payload);
        put(ENVELOPE_OFFSET, &outgoing, Signal::Set(message))
    }

    /// The next payload from `link`, which must not be read after the next send on it.
    pub(super) fn receive(&self, link: &Link) -> Result<&[u8]> {
        self.receive_on_shift(link, None)
    }

    fn receive_on_shift(&self, link: &Link, shift: Option<Shift>) -> Result<&[u8]> {
        let cube = &self.tiers.cube;
        let message = link.received.get() + 1;
        link.received.set(message);
        let mailbox = cube.workspace.at(cube.mailbox(link, message));
        // SAFETY: a mailbox starts with an aligned word that only signals write.
        let signal = unsafe { AtomicU64::from_ptr(mailbox.cast()) };
        let what = || self.describe_wait_for_leader(link.peer);
        self.fabric
            .wait_on_shift(shift, &what, || signal.load(Ordering::Acquire) == message)?;
        // SAFETY: the message came before its signal, and the peer reuses this mailbox only after
        // our next send.
        unsafe {
            let envelope = &*mailbox.add(ENVELOPE_OFFSET).cast::<Envelope>();
            self.check(link.peer, &envelope.call);
            let bytes = envelope.bytes as usize;
            assert!(CACHE_LINE + bytes <= cube.mailbox_bytes);
            Ok(slice::from_raw_parts(mailbox.add(CACHE_LINE), bytes))
        }
    }

    pub(super) fn exchange(&self, link: &Link, payload: &[u8]) -> Result<&[u8]> {
        self.receive_on_shift(link, self.dispatch(link, payload)?)
    }
}
