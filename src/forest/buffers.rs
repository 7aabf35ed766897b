//! Where a channel's mailboxes and staging buffers lie in its window.

use farspan_accumulate::ElementType;

use super::Protocol;
use super::graph::Graph;
use crate::access::Mailbox;
use crate::team::{Call, Collective};
use crate::{Error, Result, Window};

const CACHE_LINE: usize = 64;
/// Processors fetch cache lines in pairs, so memory with different writers is this far apart.
const APART: usize = 2 * CACHE_LINE;
const SIGNAL_BYTES: usize = size_of::<u64>();

/// Where the other end of a link is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Locality {
    /// The link holds the rank's edges to itself.
    Own,
    OnNode,
    OffNode,
}

/// The memory of one link.
pub(super) struct LinkBuffers {
    pub locality: Locality,
    /// Its slots have room for a message in either direction. An `Own` link has none.
    pub mailbox: Mailbox,
    /// The offset of room for a message that only this rank touches. An `OnNode` link has none.
    pub staging: usize,
}

/// Collective. A window, and the buffers in it of each link of `graph`, for values of `unit` bytes.
pub(super) fn allocate(
    graph: &Graph,
    (element, block, protocol): (ElementType, usize, Protocol),
    unit: usize,
) -> Result<(Window<u8>, Vec<LinkBuffers>)> {
    let team = &graph.team;
    // Sizes saturate, and the allocation then refuses them on every member.
    let round_up = |bytes: usize| bytes.checked_next_multiple_of(APART).unwrap_or(usize::MAX);
    let mut total = 0_usize;
    let mut reserve = |bytes: usize, count: usize| {
        let start = total;
        total = total.saturating_add(bytes.saturating_mul(count));
        start
    };
    let mut buffers = Vec::with_capacity(graph.links.len());
    for link in &graph.links {
        let values = link.leaves.len().max(link.roots.len());
        let message_bytes = values.saturating_mul(unit);
        let header_bytes = match protocol {
            // The signal then brings the message along in its cache line.
            Protocol::Put if message_bytes <= CACHE_LINE - SIGNAL_BYTES => SIGNAL_BYTES,
            _ => APART,
        };
        let locality = match link.rank {
            rank if rank == team.rank() => Locality::Own,
            rank if team.node_of(rank)? == team.node_of(team.rank())? => Locality::OnNode,
            _ => Locality::OffNode,
        };
        let slot_bytes = round_up(message_bytes.saturating_add(header_bytes));
        buffers.push(LinkBuffers {
            locality,
            mailbox: Mailbox {
                peer: link.rank,
                here: reserve(slot_bytes, if locality == Locality::Own { 0 } else { 2 }),
                there: 0,
                header_bytes,
                slot_bytes,
            },
            staging: reserve(
                round_up(message_bytes),
                usize::from(locality != Locality::OnNode),
            ),
        });
    }

    let terms = [
        graph.identity,
        element.code().into(),
        block,
        protocol as usize,
    ];
    let name = if unit == 0 && block != 0 {
        "device_channel"
    } else {
        "Forest::channel"
    };
    let mut collective = team.begin(Call::named(name))?;
    exchange_offsets(&mut collective, terms, &mut buffers)?;
    Ok((collective.allocate(total)?, buffers))
}

/// Learns where each neighbour has its slots for this rank. Both ends must size a slot alike, so it
/// fails on every member unless all have the same `terms`.
fn exchange_offsets(
    collective: &mut Collective,
    [identity, element, block, protocol]: [usize; 4],
    buffers: &mut [LinkBuffers],
) -> Result<()> {
    let mut told = vec![[identity, element, block, protocol, 0]; collective.team.size()];
    for LinkBuffers { mailbox, .. } in &*buffers {
        told[mailbox.peer][4] = mailbox.here;
    }
    let heard = collective.all_to_all(&told)?;
    for LinkBuffers { mailbox, .. } in buffers {
        mailbox.there = heard[mailbox.peer][4];
    }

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
        None => return Ok(()),
    };
    Err(Error::Invalid(complaint))
}
