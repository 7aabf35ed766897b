//! Every row copier under every instruction set, which the public functions cannot select.

use super::copy_bytes;
use super::transfer::{self, PlanRange};
use crate::cpu::InstructionSet;
use crate::{Level, Places, Plan, Vector};

fn lengths() -> impl Iterator<Item = usize> {
    (1..=520).chain([1000, 4096, 9000])
}

fn noise(len: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(len as u64);
    (0..len).map(|_| rng.u8(..)).collect()
}

/// Pairs of starts for rows of `len`: apart, touching and overlapping, in both directions.
fn starts(len: usize) -> impl Iterator<Item = (usize, usize)> {
    [0, 1, len / 2, len - 1, len, 4 * len + 77]
        .into_iter()
        .flat_map(|gap| [(3, 3 + gap), (gap, 0)])
}

fn assert_memmove(before: &[u8], from: usize, to: usize, len: usize) {
    let (mut actual, mut expected) = (before.to_vec(), before.to_vec());
    expected.copy_within(from..from + len, to);
    let base = actual.as_mut_ptr();
    // SAFETY: `copy_within` has checked the same ranges.
    unsafe { copy_bytes(base.add(from), base.add(to), len) };
    assert!(actual == expected, "{len} bytes from {from} to {to}");
}

#[test]
fn copy_bytes_is_memmove() {
    for len in lengths() {
        let before = noise(6 * len + 200);
        for (from, to) in starts(len) {
            assert_memmove(&before, from, to, len);
        }
    }
}

#[test]
fn long_rows_are_copied_at_any_distance_within_a_page() {
    let before = noise(5 * 4096);
    for len in [2049, 2304, 4096, 4113, 7000] {
        for distance in [0, 4096, 8192]
            .map(|pages| pages..pages + 34)
            .into_iter()
            .flatten()
        {
            for (from, to) in [(len % 64, len % 64 + distance), (12_288, distance)] {
                assert_memmove(&before, from, to, len);
            }
        }
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn rows_that_prefetch_are_memmoves_in_order() {
    let before = noise(3 << 20);
    for len in [64, 100, 128, 256, 512, 513, 767, 768, 1000, 2048] {
        let level = |count, stride: usize| Level {
            count,
            src_stride: stride as isize,
            dst_stride: stride as isize + 3,
        };
        let levels = [level(7, len + 1), level((1 << 20) / (7 * len) + 1, 8 * len)];
        let plan = Plan::new(len, levels).unwrap();
        assert!(plan.prefetches_blocks() || transfer::Rows::exceeds_cache(&plan) && len > 512);
        for (from, to) in [(3, 3), (len / 2, 0), (1, 3 << 19)] {
            let mut expected = before.clone();
            for row in 0..plan.bytes() / len {
                let start = from + row % 7 * (len + 1) + row / 7 * 8 * len;
                let shift = 3 * (row % 7 + row / 7);
                expected.copy_within(start..start + len, start - from + to + shift);
            }
            for set in InstructionSet::available() {
                let mut actual = before.clone();
                let base = actual.as_mut_ptr();
                // SAFETY: `copy_within` has checked the same ranges.
                unsafe { transfer::run(set, &plan, base.add(from), base.add(to)) };
                assert!(actual == expected, "{set:?}: {len} B from {from} to {to}");
            }
        }
    }
}

#[test]
fn rows_are_memmoves_in_order() {
    const ROWS: usize = 3;
    for len in lengths() {
        let before = noise(8 * len + 200);
        let (src_stride, dst_stride) = (len + 1, len + 5);
        let level = Level {
            count: ROWS,
            src_stride: src_stride as isize,
            dst_stride: dst_stride as isize,
        };
        let plan = Plan::new(len, [level]).unwrap();
        let listed = |unit| Places::Listed {
            indices: &[0, 1, 2],
            origin: 0,
            unit,
        };
        let vector = Vector::new(len, ROWS, listed(src_stride), listed(dst_stride)).unwrap();
        for (from, to) in starts(len) {
            let mut expected = before.clone();
            for row in 0..ROWS {
                let start = from + row * src_stride;
                expected.copy_within(start..start + len, to + row * dst_stride);
            }
            for set in InstructionSet::available() {
                for form in ["plan", "part", "vector"] {
                    let mut actual = before.clone();
                    let base = actual.as_mut_ptr();
                    // SAFETY: `copy_within` has checked the same ranges.
                    unsafe {
                        let (src, dst) = (base.add(from), base.add(to));
                        match form {
                            "plan" => transfer::run(set, &plan, src, dst),
                            "part" => {
                                transfer::run(set, &PlanRange(&plan, 0..plan.bytes()), src, dst)
                            }
                            _ => transfer::run(set, &vector, src, dst),
                        }
                    }
                    assert!(
                        actual == expected,
                        "{set:?} {form}: {len} B from {from} to {to}"
                    );
                }
            }
        }
    }
}
