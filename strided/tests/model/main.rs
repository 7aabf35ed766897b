//! Seeded property tests against models that list every byte.

mod layouts;
mod plans;
mod reference;
mod vectors;

use fastrand::Rng;

/// Runs `case` with each seed, and names the seed of the one that fails. `FARSPAN_FUZZ_SCALE`
/// multiplies their number.
fn for_seeds(seeds: u64, case: fn(&mut Rng)) {
    let scale = std::env::var("FARSPAN_FUZZ_SCALE").map_or(1, |text| text.parse().unwrap());
    for seed in 0..seeds * scale {
        let outcome = std::panic::catch_unwind(|| case(&mut Rng::with_seed(seed)));
        assert!(outcome.is_ok(), "failed with seed {seed}");
    }
}

fn noise(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

/// A number near one of those at which arithmetic goes wrong.
fn extreme(rng: &mut Rng) -> usize {
    let edge = rng
        .choice([0, 0, 0, 1 << 31, 1 << 32, 1 << 62, 1 << 63, usize::MAX / 3])
        .unwrap();
    edge.wrapping_add_signed(rng.isize(-2..=4))
}

/// Repeats `inner` once for each count and stride, innermost first.
fn repeated(inner: Vec<isize>, dims: impl Iterator<Item = (usize, isize)>) -> Vec<isize> {
    dims.fold(inner, |inner, (count, stride)| {
        (0..count as isize)
            .flat_map(|i| inner.iter().map(move |at| at + i * stride))
            .collect()
    })
}

/// The source and destination offset of each byte of a plan, as its blocks give them.
fn bytes_of(blocks: impl IntoIterator<Item = farspan_strided::Block>) -> (Vec<isize>, Vec<isize>) {
    let (mut src, mut dst) = (Vec::new(), Vec::new());
    for block in blocks {
        assert!(block.rows > 0 && block.row_bytes > 0, "{block:?}");
        let side = |start, stride| {
            let row = (start..).take(block.row_bytes).collect();
            repeated(row, [(block.rows, stride)].into_iter())
        };
        src.extend(side(block.src_offset, block.src_stride));
        dst.extend(side(block.dst_offset, block.dst_stride));
    }
    (src, dst)
}
