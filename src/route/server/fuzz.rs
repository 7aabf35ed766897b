//! Feeds a connection requests that are valid but for a few mutations, and replies that are mostly
//! zeros. `FARSPAN_FUZZ_SCALE` multiplies the number of cases.

use std::collections::BTreeMap;
use std::io;

use farspan_accumulate::Update;
use farspan_strided::{Level, Plan};
use fastrand::Rng;

use super::harness::{LEN, ProtocolHarness};
use super::protocol::{RemoteSide, Task, WordOp};
use crate::memory::{AtomicKind, AtomicOp, Key};
use crate::route::region::{Rows, Side};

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
    let flags = super::protocol::Flags {
        wants_reply: rng.bool(),
        fetches: rng.bool(),
        has_all_replies: rng.bool(),
    };
    task.encode(flags, |part| bytes.extend(part));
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
fn case(harness: &mut ProtocolHarness, mut rng: Rng) -> io::Error {
    let (mut input, mut is_valid) = (Vec::new(), true);
    for _ in 0..rng.u8(1..4) {
        let (mut bytes, payload) = request(&mut rng, harness.key());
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

    let end = harness.check_requests(&input, rng.u32(..).to_ne_bytes());
    assert!(!is_valid || end.kind() != io::ErrorKind::Other, "{end}");

    let mut replies = vec![0; rng.usize(..2000)];
    replies
        .iter_mut()
        .step_by(97)
        .for_each(|it| *it = rng.u8(..));
    let [gets, cuts] = [(); 2].map(|()| rng.u32(..).to_ne_bytes());
    harness.check_replies(&gets.map(|code| code / 2), &replies, cuts);
    end
}

#[test]
fn mutated_requests_are_refused_or_stay_within_their_allocation() {
    let mut harness = ProtocolHarness::start();
    let scale = std::env::var("FARSPAN_FUZZ_SCALE").map_or(1, |text| text.parse().unwrap());
    let mut ends = BTreeMap::new();
    for seed in 0..5000 * scale {
        let case = || case(&mut harness, Rng::with_seed(seed));
        let end = std::panic::catch_unwind(std::panic::AssertUnwindSafe(case));
        let end = end.unwrap_or_else(|_| panic!("failed with seed {seed}"));
        *ends.entry(end.to_string()).or_insert(0) += 1;
    }
    println!("{ends:#?}");
    for phrase in ["malformed", "freed", "out of bounds", "end of file"] {
        assert!(ends.keys().any(|end| end.contains(phrase)), "{phrase}");
    }
}
