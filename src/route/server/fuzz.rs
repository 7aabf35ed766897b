//! Feeds a connection requests that are valid but for a few mutations.
//!
//! The only allocation lies between inaccessible pages, so a request that gets past the checks
//! wrongly ends the test program. `FARSPAN_FUZZ_SCALE` multiplies the number of cases.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use farspan_accumulate::Update;
use farspan_strided::{Level, Plan};
use fastrand::Rng;
use rustix::mm::{MprotectFlags, mprotect};

use super::framing::Framing;
use super::protocol::{RemoteSide, Task, WordOp};
use super::responder::Responder;
use crate::Options;
use crate::memory::{Arena, AtomicKind, AtomicOp, Contents, Key, Span, lock};
use crate::progress::{Engine, Source, Watched};
use crate::route::Runtime;
use crate::route::region::{Rows, Side};
use crate::transport::{Endpoint, Interest, MessageEndpoint, Readiness};

/// The allocation's length: whole pages of any size.
const LEN: usize = 128 << 10;
/// A get may ask for the same bytes almost without end, so the origin hangs up after this many.
const MOST_REPLIED: usize = 2 * LEN;

/// An origin that sends `input` in random portions, and then closes the connection.
struct Script {
    input: Vec<u8>,
    sent: usize,
    replied: usize,
    rng: Rng,
}

impl Script {
    fn portion(&mut self, most: usize) -> usize {
        most.min(self.rng.usize(..1 << 17) >> self.rng.u32(..14))
    }
}

impl Endpoint for Script {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn arm(&mut self, _: Interest) -> io::Result<Readiness> {
        Ok(Readiness::Poll)
    }
}

impl MessageEndpoint for Script {
    fn send(&mut self, parts: [Span; 2]) -> io::Result<usize> {
        let part = parts[usize::from(parts[0].len() == 0)];
        let mut copy = vec![0; self.portion(part.len())];
        self.replied += Span::from(&mut copy[..]).copy_from(part);
        match self.replied {
            ..MOST_REPLIED => Ok(std::hint::black_box(copy).len()),
            _ => Err(io::ErrorKind::BrokenPipe.into()),
        }
    }

    fn receive(&mut self, into: Span) -> io::Result<usize> {
        if self.sent == self.input.len() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let len = self.portion(self.input.len() - self.sent);
        let len = into.copy_from(self.input[self.sent..][..len].into());
        self.sent += len;
        Ok(len)
    }
}

/// A region that touches the start or the end of the allocation.
fn region(rng: &mut Rng, key: Key, is_source: bool) -> RemoteSide {
    let row_bytes = 16 * rng.usize(1..4);
    let (rows, below, above) = match rng.u8(..3) {
        0 => {
            let bytes = LEN >> rng.u32(..14);
            (Rows::Contiguous(bytes), 0, bytes)
        }
        1 => {
            let levels = (0..rng.u8(1..4)).map(|_| {
                let stride = 16 * rng.isize(-300..300);
                Level {
                    count: rng.usize(1..9),
                    src_stride: stride,
                    dst_stride: stride,
                }
            });
            let plan = Plan::new(row_bytes, levels).expect("small numbers");
            let reach = plan.src_reach();
            (
                Side::strided(&plan, is_source).rows,
                reach.below,
                reach.above,
            )
        }
        _ => {
            let last = LEN - row_bytes;
            let mut offsets = vec![0, 16 * rng.usize(..last / 16), last];
            rng.shuffle(&mut offsets);
            let (piece_bytes, offsets) = (row_bytes, offsets.into());
            (
                Rows::Listed {
                    piece_bytes,
                    offsets,
                },
                0,
                LEN,
            )
        }
    };
    let offset = if rng.bool() { below } else { LEN - above };
    RemoteSide {
        key,
        offset,
        side: Side { rows, is_source },
    }
}

fn word(rng: &mut Rng, key: Key) -> WordOp {
    let op = AtomicOp {
        kind: AtomicKind::from_code(rng.u8(..7)).expect("a kind"),
        wide: rng.bool(),
        operand: rng.u64(..),
        expected: 0,
    };
    let offset = if rng.bool() { 0 } else { LEN - op.bytes() };
    WordOp { key, offset, op }
}

/// A valid request, and the length of its payload.
fn request(rng: &mut Rng, key: Key) -> (Vec<u8>, usize) {
    let mut payload = 0;
    let task = match rng.u8(..10) {
        0 => Task::Nothing,
        1 => Task::Release(key),
        2 => Task::Atomic(word(rng, key)),
        3..6 => Task::Read(region(rng, key, true)),
        _ => {
            let remote = region(rng, key, false);
            payload = remote.side.bytes();
            let any_update = || Update::decode(rng.u8(..), [0; 16]);
            let update = std::iter::repeat_with(any_update).flatten().next();
            Task::Write {
                remote,
                update: update.filter(|_| rng.bool()),
                signal: rng.bool().then(|| word(rng, key)),
            }
        }
    };
    let mut bytes = Vec::new();
    task.encode(rng.bool(), rng.bool(), |part| bytes.extend(part));
    (bytes, payload)
}

fn mutate(rng: &mut Rng, bytes: &mut [u8]) {
    let at = rng.usize(..bytes.len());
    let field = &mut bytes[at / 8 * 8..][..8];
    let old = u64::from_ne_bytes(field.try_into().expect("eight bytes"));
    let edges = [0, LEN as u64, 1 << 31, 1 << 32, 1 << 62, 1 << 63];
    let new = match rng.u8(..6) {
        0 => old ^ 1 << rng.u32(..64),
        1 => old ^ u64::from(rng.u8(..)) << (at % 8 * 8),
        2 => old.wrapping_neg(),
        3 => old.wrapping_add_signed(rng.i64(-2..=2) << rng.u32(..5)),
        4 => edges[rng.usize(..edges.len())].wrapping_add_signed(rng.i64(-17..=17)),
        // As a count, it makes a product wrap to a small number.
        _ => (u64::MAX / rng.u64(1..64)).wrapping_add(rng.u64(..3)),
    };
    field.copy_from_slice(&new.to_ne_bytes());
}

/// Serves one connection to its end, and returns how it ended.
fn case(engine: &Arc<Engine>, arena: &Arc<Arena>, key: Key, mut rng: Rng) -> io::Error {
    let (mut input, mut is_valid) = (Vec::new(), true);
    for _ in 0..rng.u8(1..4) {
        let (mut bytes, payload) = request(&mut rng, key);
        for _ in 0..rng.u8(..3) {
            mutate(&mut rng, &mut bytes);
            is_valid = false;
        }
        input.extend(bytes);
        input.append(&mut vec![0; payload]);
    }
    match rng.u8(..4) {
        0 => input.truncate(rng.usize(..input.len())),
        // The payload for a length that has grown.
        1 if !is_valid => input.append(&mut vec![0xff; 4096]),
        _ => {}
    }

    let script = Box::new(Script {
        input,
        sent: 0,
        replied: 0,
        rng,
    });
    let mut framing =
        Framing::new(Watched::new(script, Source::new(engine)), LEN).expect("buffers");
    let mut responder = Responder::new(arena.clone(), None);
    let mut step = || {
        framing.end_step(LEN);
        responder.take_request(&mut framing)?;
        responder.send_replies(&mut framing)?;
        framing.flush()
    };
    let end = (0..100_000).find_map(|_| step().err());
    let end = end.expect("the connection ends");
    assert!(!is_valid || end.kind() != io::ErrorKind::Other, "{end}");
    end
}

#[test]
fn mutated_requests_are_refused_or_stay_within_their_allocation() {
    let options = Options::default().ranks(1);
    let runtime = Runtime::start(crate::boot::join(&options).unwrap(), options).unwrap();
    let mut heap = lock(&runtime.heap);
    let [before, target] = [8 * LEN, LEN].map(|bytes| {
        let allocation = heap.allocate(bytes, Contents::LazyZero, u32::MAX);
        allocation.expect("room")
    });
    heap.free(before.key.slot);
    let end = target.offset + LEN;
    for range in [before.offset..target.offset, end..heap.arena_bytes()] {
        let start = runtime.arena.base().wrapping_add(range.start);
        // SAFETY: nothing lies in these parts of the arena.
        unsafe { mprotect(start.cast(), range.len(), MprotectFlags::empty()) }.unwrap();
    }
    let engine = Engine::start(runtime.boot.clone(), || ()).unwrap();

    let scale = std::env::var("FARSPAN_FUZZ_SCALE").map_or(1, |text| text.parse().unwrap());
    let mut ends = BTreeMap::new();
    for seed in 0..5000 * scale {
        let case = || case(&engine, &runtime.arena, target.key, Rng::with_seed(seed));
        let end = std::panic::catch_unwind(std::panic::AssertUnwindSafe(case));
        let end = end.unwrap_or_else(|_| panic!("failed with seed {seed}"));
        *ends.entry(end.to_string()).or_insert(0) += 1;
    }
    engine.stop();
    println!("{ends:#?}");
    for phrase in ["malformed", "freed", "out of bounds", "end of file"] {
        assert!(ends.keys().any(|end| end.contains(phrase)), "{phrase}");
    }
}
