use std::collections::HashSet;
use std::ops::Range;

use farspan_strided::{LayoutError, Level, MAX_DIMS, Plan, Reach, copy, pack, unpack};
use fastrand::Rng;

use crate::reference::check_plan;
use crate::{bytes_of, extreme, for_seeds, noise, repeated};

fn level(count: usize, src_stride: isize, dst_stride: isize) -> Level {
    Level {
        count,
        src_stride,
        dst_stride,
    }
}

/// A random plan, and the offsets of its bytes worked out from the raw levels.
struct Case {
    plan: Plan,
    src: Vec<isize>,
    dst: Vec<isize>,
}

impl Case {
    fn new(rng: &mut Rng) -> Self {
        let row_bytes = match rng.u8(..4) {
            0 => rng.usize(..400),
            1 => 1 << rng.u8(..8),
            _ => rng.usize(..12),
        };
        let mut levels = Vec::new();
        let (mut bytes, mut next) = (row_bytes, [row_bytes as isize; 2]);
        while bytes < 1500 && levels.len() < MAX_DIMS && rng.u8(..6) != 0 {
            let count = if rng.u8(..40) == 0 {
                0
            } else {
                rng.usize(1..6)
            };
            let strides = next.map(|next| match rng.u8(..8) {
                _ if count == 1 => extreme(rng) as isize,
                0 => rng.isize(-9..9),
                1 => -next,
                2 => -next - rng.isize(0..9),
                3 => next + rng.isize(0..9),
                _ => next,
            });
            if count != 1 {
                next = strides.map(|stride| stride * count as isize);
            }
            bytes *= count;
            levels.push(level(count, strides[0], strides[1]));
        }
        let side = |stride: fn(&Level) -> isize| {
            let dims = levels.iter().map(|level| (level.count, stride(level)));
            repeated((0..row_bytes as isize).collect(), dims)
        };
        let (src, dst) = (
            side(|level| level.src_stride),
            side(|level| level.dst_stride),
        );
        Self {
            plan: Plan::new(row_bytes, levels).unwrap(),
            src,
            dst,
        }
    }

    fn range(&self, rng: &mut Rng) -> Range<usize> {
        let (a, b) = (rng.usize(..=self.src.len()), rng.usize(..=self.src.len()));
        rng.choice([
            a.min(b)..a.max(b),
            0..a,
            a..self.src.len(),
            0..self.src.len(),
        ])
        .unwrap()
    }
}

fn reach(offsets: &[isize]) -> Reach {
    let below = offsets
        .iter()
        .min()
        .map_or(0, |lowest| lowest.unsigned_abs());
    Reach {
        below,
        above: offsets
            .iter()
            .max()
            .map_or(0, |&highest| highest as usize + 1),
    }
}

/// A buffer with margins around `offsets`, and the position of offset 0 in it.
fn buffer(rng: &mut Rng, offsets: &[isize]) -> (Vec<u8>, usize) {
    let Reach { below, above } = reach(offsets);
    let first = below + rng.usize(64..128);
    (noise(rng, first + above + 64), first)
}

#[test]
fn normalizing_keeps_every_byte_in_order() {
    for_seeds(1500, |rng| {
        let Case { plan, src, dst } = Case::new(rng);
        assert_eq!(
            (plan.src_reach(), plan.dst_reach()),
            (reach(&src), reach(&dst))
        );
        assert_eq!(
            (plan.bytes(), plan.rows() * plan.row_bytes()),
            (src.len(), src.len())
        );
        let stream: Vec<_> = (0..src.len() as isize).collect();
        for (plan, src, dst) in [
            (plan.packing(), &src, &stream),
            (plan.unpacking(), &stream, &dst),
            (plan, &src, &dst),
        ] {
            let mut blocks = Vec::new();
            plan.for_each_block(|block| blocks.push(block));
            assert_eq!(bytes_of(blocks), (src.clone(), dst.clone()));
            assert_eq!(plan.is_contiguous(), *src == stream && *dst == stream);

            let mut inner = level(plan.row_bytes(), 1, 1);
            for &outer in plan.levels() {
                let count = inner.count as isize;
                let continued = (inner.src_stride * count, inner.dst_stride * count);
                assert!(outer.count > 1 && (outer.src_stride, outer.dst_stride) != continued);
                inner = outer;
            }
        }
    });
}

#[test]
fn walker_starts_and_stops_at_any_byte() {
    for_seeds(1500, |rng| {
        let case = Case::new(rng);
        let range = case.range(rng);
        let expected = (
            case.src[range.clone()].to_vec(),
            case.dst[range.clone()].to_vec(),
        );
        assert_eq!(bytes_of(case.plan.walk(range)), expected);
    });
}

#[test]
fn walker_seeks_in_a_huge_plan() {
    let plan = Plan::new(
        8,
        [level(1 << 20, 16, 8), level(1 << 30, -(1 << 25), 1 << 23)],
    )
    .unwrap();
    let last = -(((1 << 30) - 1) << 25) + (16 << 20) - 9;
    let end = plan.bytes();
    assert_eq!(
        bytes_of(plan.walk(end - 1..end)),
        (vec![last], vec![end as isize - 1])
    );
}

#[test]
#[should_panic = "bytes 4..9 of a transfer of 8"]
fn walker_refuses_a_range_past_the_end() {
    Plan::contiguous(8).walk(4..9);
}

#[test]
fn kernels_match_the_model() {
    for_seeds(2000, |rng| {
        let case = Case::new(rng);
        let ((src, from), (before, to)) = (buffer(rng, &case.src), buffer(rng, &case.dst));
        let stream: Vec<_> = case
            .src
            .iter()
            .map(|&at| src[from.strict_add_signed(at)])
            .collect();
        let after = |range: Range<usize>| {
            let mut dst = before.clone();
            range.for_each(|byte| dst[to.strict_add_signed(case.dst[byte])] = stream[byte]);
            dst
        };

        let mut dst = before.clone();
        // SAFETY: the buffers cover every offset of the model.
        unsafe { copy(&case.plan, src.as_ptr().add(from), dst.as_mut_ptr().add(to)) };
        assert_eq!(dst, after(0..stream.len()));

        let range = case.range(rng);
        let (mut dst, mut packed) = (before.clone(), vec![7; range.len() + 128]);
        // SAFETY: the buffers cover every offset of the model, and `packed` holds the range.
        unsafe {
            pack(
                &case.plan,
                range.clone(),
                src.as_ptr().add(from),
                packed.as_mut_ptr().add(64),
            );
            unpack(
                &case.plan,
                range.clone(),
                packed.as_ptr().add(64),
                dst.as_mut_ptr().add(to),
            );
        }
        assert_eq!(
            packed,
            [&[7; 64], &stream[range.clone()], &[7; 64]].concat()
        );
        assert_eq!(dst, after(range));
    });
}

#[test]
fn transpositions_give_the_result_of_rows_in_order() {
    for_seeds(400, |rng| {
        let row_bytes = rng.choice([1, 4, 8, 8, 12, 16]).unwrap();
        let mut counts = [16..45, 8..20, 1..3, 1..3].map(|counts| rng.usize(counts));
        rng.shuffle(&mut counts[1..]);
        // Each side nests the levels in an order of its own, and some sides overlap themselves.
        let [src, dst] = [(); 2].map(|()| {
            let (mut order, mut strides) = ([0, 1, 2, 3], [0; 4]);
            rng.shuffle(&mut order);
            let mut stride = (row_bytes - usize::from(rng.u8(..5) == 0)) as isize;
            for dim in order {
                strides[dim] = if rng.u8(..4) == 0 { -stride } else { stride };
                stride *= counts[dim] as isize;
            }
            strides
        });
        let levels = (0..4).map(|dim| level(counts[dim], src[dim], dst[dim]));
        let plan = Plan::new(row_bytes, levels).unwrap();
        if plan.row_bytes() > row_bytes {
            return; // Merged rows overlap as one `memmove`, which this model does not describe.
        }
        let sides = [src, dst].map(|side| counts.into_iter().zip(side));
        let [src, dst] = sides.map(|dims| repeated(vec![0], dims));

        // One buffer holds both sides, which sometimes overlap.
        let bytes = plan.bytes();
        let from = reach(&src).below;
        let to = reach(&dst).below + rng.choice([0, bytes / 2, bytes, bytes, bytes]).unwrap();
        let mut actual = noise(rng, 2 * bytes + 64);
        let mut expected = actual.clone();
        for (src, dst) in src.into_iter().zip(dst) {
            let start = from.strict_add_signed(src);
            expected.copy_within(start..start + row_bytes, to.strict_add_signed(dst));
        }
        let base = actual.as_mut_ptr();
        // SAFETY: `copy_within` has checked the same rows.
        unsafe { copy(&plan, base.add(from), base.add(to)) };
        assert!(actual == expected);
    });
}

#[test]
fn sorted_plans_and_tiles_have_the_same_bytes() {
    fn pairs(plan: &Plan, from: isize, to: isize) -> Vec<(isize, isize)> {
        let (src, dst) = bytes_of(plan.walk(0..plan.bytes()));
        let pairs = src.into_iter().zip(dst);
        pairs.map(|(src, dst)| (src + from, dst + to)).collect()
    }
    for_seeds(60, |rng| {
        let row_bytes = rng.choice([1, 8, 12]).unwrap();
        let counts = [(); 3].map(|()| rng.usize(2..18));
        let [src, dst] = [(); 2].map(|()| {
            let (mut order, mut strides, mut stride) = ([0, 1, 2], [0; 3], row_bytes as isize);
            rng.shuffle(&mut order);
            for dim in order {
                strides[dim] = if rng.u8(..4) == 0 { -stride } else { stride };
                stride *= counts[dim] as isize + 1;
            }
            strides
        });
        let levels = (0..3).map(|dim| level(counts[dim], src[dim], dst[dim]));
        let plan = Plan::new(row_bytes, levels).unwrap();
        let sorted = plan.sorted_by(|level| level.dst_stride);
        assert!(sorted.iter().all(|sorted| {
            (sorted.levels()).is_sorted_by_key(|level| level.dst_stride.unsigned_abs())
        }));
        let (sorted, most) = (sorted.unwrap_or(plan.clone()), rng.usize(1..3000));
        let mut tiled = Vec::new();
        sorted.for_each_tile(
            rng.usize(..sorted.levels().len()),
            most,
            |tile, from, to| {
                assert!(tile.bytes() <= most.max(sorted.row_bytes()));
                tiled.extend(pairs(tile, from, to));
            },
        );
        let mut whole = pairs(&plan, 0, 0);
        tiled.sort_unstable();
        whole.sort_unstable();
        assert!(tiled == whole);
    });
}

#[test]
fn disjointness_and_alignment_are_never_claimed_falsely() {
    for_seeds(1500, |rng| {
        let Case { plan, dst, .. } = Case::new(rng);
        if plan.dst_is_disjoint() {
            assert_eq!(dst.iter().collect::<HashSet<_>>().len(), dst.len());
        }
        let aligned = dst
            .iter()
            .step_by(plan.row_bytes().max(1))
            .all(|start| start % 4 == 0);
        assert_eq!(plan.dst_is_aligned(4), aligned);
    });
    let transposed = Plan::new(8, [level(4, 8, -32), level(4, 32, 8)]).unwrap();
    assert!(transposed.dst_is_disjoint());
}

#[test]
fn extreme_numbers_are_refused_exactly_when_they_overflow() {
    for_seeds(50_000, |rng| {
        let row_bytes = extreme(rng);
        let levels: Vec<_> = (0..rng.u8(..4))
            .map(|_| level(extreme(rng), extreme(rng) as isize, extreme(rng) as isize))
            .collect();
        check_plan(row_bytes, &levels, rng.usize(..));
    });
}

#[test]
fn only_levels_that_remain_count_towards_the_limit() {
    let levels = |dims| (0..dims).map(|_| level(2, 5, 7));
    assert_eq!(
        Plan::new(1, levels(MAX_DIMS)).unwrap().levels().len(),
        MAX_DIMS
    );
    assert_eq!(
        Plan::new(1, levels(15)),
        Err(LayoutError::TooManyDims { dims: 15 })
    );
    assert_eq!(
        Plan::new(1, levels(15).chain([level(0, 1, 1)])),
        Ok(Plan::contiguous(0))
    );
    let halves = (0..20).map(|shift| level(2, 1 << shift, 1 << shift));
    assert_eq!(Plan::new(1, halves), Ok(Plan::contiguous(1 << 20)));
}

#[test]
fn reach_is_checked_at_both_ends() {
    let reach = Reach {
        below: 16,
        above: 8,
    };
    assert_eq!(reach.check(16, 24), Ok(()));
    assert_eq!(
        reach.check(15, 24),
        Err(LayoutError::BeforeStart {
            offset: 15,
            below: 16
        })
    );
    for offset in [17, 25, usize::MAX] {
        let error = LayoutError::OutOfBounds {
            offset,
            above: 8,
            len: 24,
        };
        assert_eq!(reach.check(offset, 24), Err(error));
    }
}
