//! Where a channel's signals and buffers lie in its window.

use farspan_accumulate::ElementType;

use super::Protocol;
use super::graph::{Graph, OUT_OF_STEP};
use crate::{Error, Result, Window};

const CACHE_LINE: usize = 64;
/// Processors fetch cache lines in pairs, so memory with different writers is this far apart.
const APART: usize = 2 * CACHE_LINE;
const SIGNAL_BYTES: usize = size_of::<u64>();

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Distance {
    /// The rank's edges to itself.
    Own,
    /// The neighbour's window starts at this address.
    Near(*mut u8),
    Far,
}

/// The memory of one link, as byte offsets. Each end has two mailboxes, which rounds use in turn.
/// A mailbox is a signal word, which the other end writes, and room for a message either way.
pub(super) struct Port {
    pub rank: usize,
    pub distance: Distance,
    /// The first mailbox in this rank's window.
    here: usize,
    /// The first mailbox in the neighbour's.
    there: usize,
    mailbox_bytes: usize,
    /// From a mailbox's signal to its message.
    header_bytes: usize,
    /// Room for a message that only this rank touches. A `Near` port has none.
    pub staging: usize,
}

// SAFETY: the address is of the channel's window, which any thread may use.
unsafe impl Send for Port {}
// SAFETY: as above.
unsafe impl Sync for Port {}

/// The place of one mailbox.
pub(super) struct Mailbox {
    /// In words.
    pub signal: usize,
    /// In bytes.
    pub message: usize,
}

impl Port {
    pub fn here(&self, round: u64) -> Mailbox {
        self.mailbox(self.here, round)
    }

    pub fn there(&self, round: u64) -> Mailbox {
        self.mailbox(self.there, round)
    }

    fn mailbox(&self, first: usize, round: u64) -> Mailbox {
        let start = first + (round % 2) as usize * self.mailbox_bytes;
        Mailbox {
            signal: start / SIGNAL_BYTES,
            message: start + self.header_bytes,
        }
    }
}

/// Collective. A window, and a port in it for each link of `graph`.
pub(super) fn open(
    graph: &Graph,
    element: ElementType,
    block: usize,
    protocol: Protocol,
) -> Result<(Window<u8>, Vec<Port>)> {
    let team = &graph.team;
    // Sizes saturate, and the allocation then refuses them on every member.
    let round_up = |bytes: usize| bytes.checked_next_multiple_of(APART).unwrap_or(usize::MAX);
    let mut total = 0_usize;
    let mut reserve = |bytes: usize| {
        let start = total;
        total = total.saturating_add(bytes);
        start
    };
    let mut ports = Vec::with_capacity(graph.links.len());
    for link in &graph.links {
        let values = link.leaves.len.max(link.roots.len);
        let message_bytes = values.saturating_mul(block).saturating_mul(element.bytes());
        let header_bytes = match protocol {
            // The signal then brings the message along in its cache line.
            Protocol::Put if message_bytes <= CACHE_LINE - SIGNAL_BYTES => SIGNAL_BYTES,
            _ => APART,
        };
        let own = link.rank == team.rank();
        let near = !own && team.node_of(link.rank)? == team.node_of(team.rank())?;
        let mailbox_bytes = round_up(message_bytes.saturating_add(header_bytes));
        ports.push(Port {
            rank: link.rank,
            distance: if own { Distance::Own } else { Distance::Far },
            here: reserve(mailbox_bytes.saturating_mul(if own { 0 } else { 2 })),
            there: 0,
            mailbox_bytes,
            header_bytes,
            staging: reserve(if near { 0 } else { round_up(message_bytes) }),
        });
    }

    let terms = [
        graph.identity,
        element.code().into(),
        block,
        protocol as usize,
    ];
    let offsets = exchange_offsets(graph, terms, &ports)?;
    let window = team.allocate::<u8>(total)?;
    for port in &mut ports {
        port.there = offsets[port.rank];
        if let (Distance::Far, Some(start)) = (port.distance, window.as_ptr(port.rank)) {
            // Direct copies check no bounds.
            let end = port.there.saturating_add(2 * port.mailbox_bytes);
            assert!(end <= start.len(), "{OUT_OF_STEP}");
            port.distance = Distance::Near(start.cast());
        }
    }
    Ok((window, ports))
}

/// Collective. Where each member has its mailboxes for this rank. Direct copies rely on both ends
/// sizing a mailbox alike, so it fails everywhere unless all have the same `terms`.
fn exchange_offsets(graph: &Graph, terms: [usize; 4], ports: &[Port]) -> Result<Vec<usize>> {
    let [identity, element, block, protocol] = terms;
    let mut told = vec![[identity, element, block, protocol, 0]; graph.team.size()];
    let mut heard = told.clone();
    for port in ports {
        told[port.rank][4] = port.here;
    }
    graph
        .team
        .all_to_all(told.as_flattened(), heard.as_flattened_mut())?;

    let describe = |[_, element, block, protocol, _]: [usize; 5]| {
        let element = ElementType::from_code(element as u8).expect("members send valid codes");
        let protocol = [Protocol::Put, Protocol::Get][protocol];
        format!("blocks of {block} {element} by {protocol:?}")
    };
    let complaint = match heard.iter().position(|other| other[..4] != heard[0][..4]) {
        Some(rank) if heard[rank][0] != heard[0][0] => {
            format!("ranks 0 and {rank} asked for channels of different forests")
        }
        Some(rank) => format!(
            "rank 0 asked for a channel of {}, but rank {rank} of {}",
            describe(heard[0]),
            describe(heard[rank])
        ),
        None if block == 0 => "a channel's block needs at least one element".to_owned(),
        None => return Ok(heard.iter().map(|other| other[4]).collect()),
    };
    Err(Error::Invalid(complaint))
}
