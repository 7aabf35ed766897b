//! Recursive doubling between the nodes' leaders: who exchanges with whom, and the messages.
//!
//! It runs over the largest power of two of positions that the nodes can fill. With `extra` nodes
//! left over, nodes `2i` and `2i + 1` share position `i` for `i < extra`, and the first is the
//! proxy of the second. So positions hold consecutive nodes, in order.
//!
//! Every algorithm starts alike: extra nodes send to their proxies, then in round `k` each position
//! exchanges with the one that differs in bit `k`. It ends with proxies answering extra nodes. Two
//! partners thus send each other equally many messages, in turn, as their [`Mailbox`] needs.

use std::cell::{Cell, RefCell};

use bytemuck::{Pod, Zeroable};

use super::node_map::NodeMap;
use super::{CACHE_LINE, Call, Phase};
use crate::access::{Bytes, BytesMut, InternalPut, Mailbox};
use crate::{Result, Signal};

/// Up to here, copying a payload behind its envelope is cheaper than a second put.
const ONE_PUT_BYTES: usize = 64 << 10;

/// Starts a message. It ends a slot's first cache line, and the payload starts the second.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Envelope {
    call: Call,
    bytes: usize,
}

/// Another node's leader.
pub(super) struct Partner {
    mailbox: Mailbox,
    sent: Cell<u64>,
    received: Cell<u64>,
}

/// A node's position, and its partners.
pub(super) struct Doubling {
    /// Of an extra node, the node that takes part for it.
    pub(super) proxy: Option<Partner>,
    /// Of a proxy, the extra node.
    pub(super) extra_node: Option<Partner>,
    /// The partner of each round. An extra node has none.
    pub(super) rounds: Vec<Partner>,
    pub(super) position: usize,
    extra: usize,
    outgoing: RefCell<Vec<u8>>,
}

impl Doubling {
    pub(super) fn bytes(nodes: usize, buffer_bytes: usize) -> usize {
        // One mailbox for each round, and one for an extra node.
        let partners = nodes.ilog2() as usize + usize::from(nodes > 1);
        partners * 2 * (CACHE_LINE + buffer_bytes)
    }

    pub(super) fn new(map: &NodeMap, offset: usize, buffer_bytes: usize) -> Self {
        let (rounds, slot_bytes) = (map.groups().ilog2() as usize, CACHE_LINE + buffer_bytes);
        let partner = |index: usize, node: usize| Partner {
            mailbox: Mailbox {
                peer: map.leader(node),
                here: offset + index * 2 * slot_bytes,
                there: offset + index * 2 * slot_bytes,
                header_bytes: CACHE_LINE - size_of::<Envelope>(),
                slot_bytes,
            },
            sent: Cell::new(0),
            received: Cell::new(0),
        };
        let mut this = Self {
            proxy: None,
            extra_node: None,
            rounds: Vec::new(),
            position: 0,
            extra: map.groups() - (1 << rounds),
            outgoing: RefCell::default(),
        };
        let node = map.own_group();
        this.position = this.position_of(node);
        if node != this.first_node(this.position) {
            this.proxy = Some(partner(rounds, node - 1));
        } else {
            this.extra_node = (this.position < this.extra).then(|| partner(rounds, node + 1));
            this.rounds = (0..rounds)
                .map(|round| partner(round, this.first_node(this.position ^ (1 << round))))
                .collect();
        }
        this
    }

    pub(super) fn position_of(&self, node: usize) -> usize {
        node - node.div_ceil(2).min(self.extra)
    }

    /// The first node of `position`; the number of nodes for the position after the last.
    pub(super) fn first_node(&self, position: usize) -> usize {
        position + position.min(self.extra)
    }

    /// Whether the partner of `round` holds earlier nodes than this position.
    pub(super) fn is_upper(&self, round: usize) -> bool {
        self.position & (1 << round) != 0
    }
}

impl<'a> Phase<'a> {
    pub(super) fn send<'b>(&self, to: &Partner, payload: impl Into<Bytes<'b>>) -> Result<()> {
        let mut outgoing = self.levels.doubling.outgoing.borrow_mut();
        (self.context).put_internal(self.start_message(to, payload.into(), &mut outgoing)?)
    }

    /// The next payload from a partner, which must not be read after the next send to it.
    pub(super) fn receive(&self, from: &Partner) -> Result<Bytes<'a>> {
        self.take_message(from, None)
    }

    /// [`send`](Self::send) and [`receive`](Self::receive).
    pub(super) fn exchange<'b>(
        &self,
        partner: &Partner,
        payload: impl Into<Bytes<'b>>,
    ) -> Result<Bytes<'a>> {
        let mut outgoing = self.levels.doubling.outgoing.borrow_mut();
        let put = self.start_message(partner, payload.into(), &mut outgoing)?;
        self.take_message(partner, Some(put))
    }

    /// Returns the put that completes the next message.
    #[inline(always)]
    fn start_message<'b>(
        &'b self,
        to: &Partner,
        payload: Bytes<'b>,
        outgoing: &'b mut Vec<u8>,
    ) -> Result<InternalPut<'b>> {
        to.sent.update(|sent| sent + 1);
        let (mailbox, number, bytes) = (&to.mailbox, to.sent.get(), payload.len());
        let call = self.call;
        let joined = if bytes <= ONE_PUT_BYTES { bytes } else { 0 };
        if outgoing.len() < size_of::<Envelope>() + joined {
            outgoing.resize(size_of::<Envelope>() + joined, 0);
        }
        let start = BytesMut::from(&mut outgoing[..size_of::<Envelope>() + joined]);
        start.write(0, Envelope { call, bytes });
        (start.slice(size_of::<Envelope>()..)).copy_from(payload.slice(..joined));
        let put = mailbox.put(self.workspace, number, 0, start.into())?;
        if joined == bytes {
            return Ok(put);
        }
        let signal = Signal::Add(0);
        self.context.put_internal(InternalPut { signal, ..put })?;
        mailbox.put(self.workspace, number, size_of::<Envelope>(), payload)
    }

    /// Waits for the next message, after `put` if there is one, and checks that it belongs to this call.
    #[inline(always)]
    fn take_message(&self, from: &Partner, put: Option<InternalPut>) -> Result<Bytes<'a>> {
        from.received.update(|received| received + 1);
        let (mailbox, number) = (&from.mailbox, from.received.get());
        let what = || self.describe_wait_for_leader(mailbox.peer);
        let ready = || mailbox.has_arrived(self.workspace, number) || self.is_failing();
        match put {
            Some(put) => self.context.exchange_internal(put, &what, ready)?,
            None => self.context.wait_internal(&what, ready)?,
        }
        self.check_failure()?;
        let message = mailbox.own_room(self.workspace, number);
        let envelope: Envelope = message.read(0);
        if !self.agrees(mailbox.peer, envelope.call) {
            self.fail()?;
        }
        Ok(message.at(size_of::<Envelope>(), envelope.bytes).into())
    }
}
