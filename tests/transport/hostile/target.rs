//! The target's side of direct work: a node's first rank reads and writes its exposed allocations.

use std::collections::HashSet;
use std::io;
use std::sync::{Arc, Mutex, mpsc};

use bytemuck::{Pod, Zeroable, bytes_of};
use rustix::io::Errno;

use crate::boot::{Control, Service};
use crate::memory::{Arena, Key, Span, lock};

const SERVICE: Service = Service::named("hostile");

const OPEN: usize = 0;
const CLOSE: usize = 1;
const READ: usize = 2;
const WRITE: usize = 3;

/// A write's bytes follow it. The answer is a read's bytes, and then 1 for success.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Packet {
    kind: usize,
    allocation: Key,
    offset: usize,
    len: usize,
}

pub(super) fn serve(control: &Control, arena: Arc<Arena>) {
    let exposed = Mutex::new(HashSet::new());
    let apply = move |message: &[u8]| {
        let (header, payload) = message.split_at(size_of::<Packet>());
        let packet: Packet = bytemuck::pod_read_unaligned(header);
        let Packet { offset, len, .. } = packet;
        let memory = arena.span(packet.allocation)?;
        let (mut exposed, mut answer) = (lock(&exposed), Vec::new());
        match packet.kind {
            OPEN => _ = exposed.insert(packet.allocation),
            CLOSE => _ = exposed.remove(&packet.allocation),
            _ if !exposed.contains(&packet.allocation) || offset + len > memory.len() => None?,
            READ => {
                answer.resize(len, 0);
                Span::from(&mut answer[..]).copy_from(memory.slice(offset..));
            }
            _ => _ = memory.slice(offset..).copy_from(payload.into()),
        }
        answer.push(1);
        Some(answer)
    };
    control.on_call(SERVICE, move |_, message| {
        apply(message).unwrap_or_default()
    });
}

fn ask<T: Send + 'static>(
    control: &Control,
    rank: usize,
    (packet, payload): (Packet, &[u8]),
    finish: fn(Vec<u8>) -> T,
) -> mpsc::Receiver<io::Result<T>> {
    let (sender, outcome) = mpsc::channel();
    let message = [bytes_of(&packet), payload].concat();
    control.call(rank, SERVICE, message, move |answer| {
        let check = |mut it: Vec<u8>| it.pop().map(|_| finish(it)).ok_or(Errno::ACCESS.into());
        _ = sender.send(answer.and_then(check));
    });
    outcome
}

pub(super) fn expose(
    control: &Control,
    rank: usize,
    allocation: Key,
    open: bool,
) -> mpsc::Receiver<io::Result<()>> {
    let packet = Packet {
        kind: if open { OPEN } else { CLOSE },
        allocation,
        ..Packet::zeroed()
    };
    ask(control, rank, (packet, &[]), drop)
}

/// Writes `bytes` if there are some, and else reads `len`. It waits for the answer.
pub(super) fn access(
    control: &Control,
    rank: usize,
    (allocation, offset, len): (Key, usize, usize),
    bytes: Option<&[u8]>,
) -> io::Result<Vec<u8>> {
    let packet = Packet {
        kind: bytes.map_or(READ, |_| WRITE),
        allocation,
        offset,
        len,
    };
    let outcome = ask(control, rank, (packet, bytes.unwrap_or(&[])), |it| it);
    outcome.recv().expect("every call gets an outcome")
}
