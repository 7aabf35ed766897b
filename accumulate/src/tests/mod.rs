//! Every version that this CPU can run must give the bits of the scalar reference, in whatever
//! floating-point mode it is called.

mod reference;

use bytemuck::bytes_of;
use farspan_strided::cpu::InstructionSet;
use farspan_strided::{Block, Level, Places, Vector};

use crate::float_mode::tests::{MODES, in_mode};
use crate::rule::Scale;
use crate::{Complex64, Element, ElementType, Op, Reduction, Update, bf16, f16};
use reference::Model;

const OPS: [Op; 7] = [
    Op::Sum,
    Op::Product,
    Op::Min,
    Op::Max,
    Op::And,
    Op::Or,
    Op::Xor,
];

/// SplitMix64.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    fn below(&mut self, limit: usize) -> usize {
        self.next() as usize % limit
    }

    /// Appends arbitrary bits, a special value, or one near 1, whose sums have to round.
    fn push_part(&mut self, element: ElementType, out: &mut Vec<u8>) {
        const SPECIAL: [f64; 8] = [
            0.0,
            -0.0,
            1.0,
            f64::NAN,
            f64::INFINITY,
            f64::NEG_INFINITY,
            3e-7,
            1e-40,
        ];
        let value = match self.below(8) {
            0 | 1 => None,
            2 => Some(SPECIAL[self.below(SPECIAL.len())]),
            _ => Some(self.next() as i64 as f64 / 2_f64.powi(61)),
        };
        match (element, value) {
            (ElementType::F16, Some(value)) => out.extend(bytes_of(&f16::from_f64(value))),
            (ElementType::Bf16, Some(value)) => out.extend(bytes_of(&bf16::from_f64(value))),
            (ElementType::F32 | ElementType::C32, Some(value)) => {
                out.extend(bytes_of(&(value as f32)));
            }
            (ElementType::F64 | ElementType::C64, Some(value)) => out.extend(bytes_of(&value)),
            _ => out.extend(&self.next().to_ne_bytes()[..element.alignment()]),
        }
    }

    fn values(&mut self, element: ElementType, bytes: usize) -> Buffer {
        let start = self.below(64);
        let mut all = vec![0; start];
        while all.len() < start + bytes {
            self.push_part(element, &mut all);
        }
        Buffer { all, start }
    }
}

/// Elements at an arbitrary alignment.
#[derive(Clone)]
struct Buffer {
    all: Vec<u8>,
    start: usize,
}

impl Buffer {
    fn at(&mut self, offset: usize, bytes: usize) -> &mut [u8] {
        &mut self.all[self.start + offset..][..bytes]
    }

    fn pointer(&mut self) -> *mut u8 {
        self.all.as_mut_ptr().wrapping_add(self.start)
    }

    fn same_bits(mut self, mut other: Self, model: Model) -> bool {
        (model.canonical)(&mut self.all[self.start..]);
        (model.canonical)(&mut other.all[other.start..]);
        self.all == other.all
    }
}

/// Rows of `row_bytes` at these source and destination offsets, and the call that updates them.
struct Case<'a> {
    rows: &'a [(usize, usize)],
    row_bytes: usize,
    run: &'a dyn Fn(&Update, *const u8, *mut u8),
}

/// Runs every update of the model's type on every version. Memory around the rows must not change.
fn check_updates(random: &mut Random, model: Model, case: &Case) {
    let (element, size) = (model.element, model.element.bytes());
    let last = case.rows.iter().map(|&(from, to)| from.max(to)).max();
    let bytes = last.unwrap_or(0) + case.row_bytes + 64;
    let in_place = case.rows.iter().all(|(from, to)| from == to) && random.below(3) == 0;
    let (mut src, dst) = (random.values(element, bytes), random.values(element, bytes));
    let mut scale = [0; 16];
    scale[..size].copy_from_slice(random.values(element, size).at(0, size));

    for is_xor in [false, true] {
        if is_xor && !element.is_integer() {
            continue;
        }
        let mut expected = dst.clone();
        for &(from, to) in case.rows {
            for offset in (0..case.row_bytes).step_by(size) {
                let source = if in_place { &mut expected } else { &mut src };
                let value = source.at(from + offset, size).to_vec();
                let slot = expected.at(to + offset, size);
                if is_xor {
                    slot.iter_mut()
                        .zip(value)
                        .for_each(|(byte, other)| *byte ^= other);
                } else {
                    (model.axpy)(slot, &scale[..size], &value);
                }
            }
        }
        for set in InstructionSet::available() {
            let update = Update::on(set, element, is_xor, Scale::new(scale));
            let mut actual = dst.clone();
            let to = actual.pointer();
            let from = if in_place { to } else { src.pointer() };
            in_mode(random.next() as usize, &mut || {
                (case.run)(&update, from, to)
            });
            assert!(
                actual.same_bits(expected.clone(), model),
                "{update:?} on {set:?}: rows of {} bytes at {:?}, in place: {in_place}",
                case.row_bytes,
                case.rows
            );
        }
    }
}

/// Every length up to a few lines, then some long ones.
fn lengths(element: ElementType) -> impl Iterator<Item = usize> {
    let long = [496, 512, 1008, 1024, 1072, 4096, 4208];
    (0..=208).step_by(element.bytes()).chain(long)
}

#[test]
fn rows_match_the_reference() {
    let mut random = Random(1);
    for model in Model::all() {
        for row_bytes in lengths(model.element).flat_map(|bytes| [bytes; 8]) {
            // SAFETY: `check_updates` allocates the row.
            let run = &|update: &Update, src, dst| unsafe { update.apply(src, dst, row_bytes) };
            check_updates(
                &mut random,
                model,
                &Case {
                    rows: &[(0, 0)],
                    row_bytes,
                    run,
                },
            );
        }
    }
}

#[test]
fn blocks_match_the_reference_with_any_strides() {
    let mut random = Random(2);
    for model in Model::all() {
        let size = model.element.bytes() as isize;
        for row_bytes in lengths(model.element).flat_map(|bytes| [bytes; 8]) {
            let rows = random.below(11);
            // Strides are negative, zero, overlapping or disjoint.
            let mut side = || {
                let reach = 2 * row_bytes as isize / size + 1;
                let stride = (random.below(2 * reach as usize) as isize - reach) * size;
                (
                    random.below(4) as isize * size - stride.min(0) * rows as isize,
                    stride,
                )
            };
            let ((src_offset, src_stride), (dst_offset, dst_stride)) = (side(), side());
            let block = Block {
                src_offset,
                dst_offset,
                row_bytes,
                rows,
                src_stride,
                dst_stride,
            };
            let level = Level {
                count: 1 + random.below(3),
                src_stride: random.below(40) as isize * size,
                dst_stride: random.below(40) as isize * size,
            };
            let rows: Vec<_> = (0..level.count as isize)
                .flat_map(|turn| (0..rows as isize).map(move |row| (turn, row)))
                .map(|(turn, row)| {
                    let from = src_offset + turn * level.src_stride + row * src_stride;
                    let to = dst_offset + turn * level.dst_stride + row * dst_stride;
                    (from as usize, to as usize)
                })
                .collect();
            let prefetching = random.below(4);
            // SAFETY: `check_updates` allocates the rows.
            let run = &|update: &Update, src, dst| unsafe {
                match level.count {
                    1 => update.apply_block(&block, src, dst),
                    _ => update.apply_blocks((&block, level), prefetching, src, dst),
                }
            };
            check_updates(
                &mut random,
                model,
                &Case {
                    rows: &rows,
                    row_bytes,
                    run,
                },
            );
        }
    }
}

#[test]
fn vectors_match_the_reference_and_count_duplicates() {
    let mut random = Random(3);
    for model in Model::all() {
        let size = model.element.bytes();
        for row_bytes in [1, 1, 1, 2, 3, 8, 37].map(|elements| elements * size) {
            let mut offsets = || (0..50).map(|_| random.below(20) * size).collect::<Vec<_>>();
            let (from, to) = (offsets(), offsets());
            let listed = |indices| Places::Listed {
                indices,
                origin: 0,
                unit: 1,
            };
            let vector = Vector::new(row_bytes, from.len(), listed(&from), listed(&to)).unwrap();
            let rows: Vec<_> = from.iter().copied().zip(to.iter().copied()).collect();
            // SAFETY: `check_updates` allocates the pieces.
            let run =
                &|update: &Update, src, dst| unsafe { update.apply_vector(&vector, src, dst) };
            check_updates(
                &mut random,
                model,
                &Case {
                    rows: &rows,
                    row_bytes,
                    run,
                },
            );
        }
    }
}

fn check_reduction(random: &mut Random, model: Model, op: Op, bytes: usize) {
    let (element, size) = (model.element, model.element.bytes());
    let mut before = [(); 3].map(|()| random.values(element, bytes + 64));
    // The output is the left operand, the right one, or a third buffer.
    let out = random.below(3);
    let (mut expected, mut scalar) = (before[out].clone(), before[out].clone());
    let [left, right, _] = &mut before;
    for offset in (0..bytes).step_by(size) {
        let (left, right) = (left.at(offset, size), right.at(offset, size));
        expected
            .at(offset, size)
            .copy_from_slice(&(model.reduce)(op, left, right).unwrap());
        scalar
            .at(offset, size)
            .copy_from_slice(&(model.combine)(op, left, right).unwrap());
    }
    assert!(
        scalar.same_bits(expected.clone(), model),
        "scalar {op} of {element}"
    );
    for set in InstructionSet::available() {
        let mut after = before.clone();
        let pointers = after.each_mut().map(Buffer::pointer);
        let reduction = Reduction::on(set, op, element).unwrap();
        // SAFETY: each buffer holds more than `bytes` bytes.
        let run =
            &mut || unsafe { reduction.combine(pointers[0], pointers[1], pointers[out], bytes) };
        in_mode(random.next() as usize, run);
        assert!(
            after[out].clone().same_bits(expected.clone(), model),
            "{op} of {bytes} bytes of {element} on {set:?}, into buffer {out}"
        );
    }
}

#[test]
fn reductions_match_the_reference() {
    let mut random = Random(4);
    for model in Model::all() {
        for op in OPS {
            let zero = &[0; 16][..model.element.bytes()];
            let applies = (model.reduce)(op, zero, zero).is_some();
            assert_eq!(op.applies_to(model.element), applies);
            assert_eq!(Reduction::new(op, model.element).is_some(), applies);
            assert_eq!((model.combine)(op, zero, zero).is_some(), applies);
            for bytes in lengths(model.element).filter(|_| applies) {
                check_reduction(&mut random, model, op, bytes);
            }
        }
    }
}

/// Asserts `dst + scale * src == expected` in every lane of every step width.
fn assert_axpy<T: Element>(dst: T, scale: T, src: T, expected: T) {
    for set in InstructionSet::available() {
        let (src, mut dst) = ([src; 127], [dst; 127]);
        let update = Update::on(set, T::TYPE, false, Scale::new(scale));
        // SAFETY: the arrays have the same size.
        unsafe {
            update.apply(
                src.as_ptr().cast(),
                dst.as_mut_ptr().cast(),
                size_of_val(&src),
            )
        };
        assert_eq!(dst, [expected; 127], "{set:?}");
    }
}

#[test]
fn products_are_rounded_before_they_are_added() {
    // (1 + e)(1 - e) rounds to 1; a fused multiply-add would leave -e².
    assert_axpy(-1.0, 1.0 + f32::EPSILON, 1.0 - f32::EPSILON, 0.0);
    let (above, below) = (1.0 + f64::EPSILON, 1.0 - f64::EPSILON);
    assert_axpy(-1.0, above, below, 0.0);
    let complex = Complex64::new;
    assert_axpy(
        complex(0.0, 0.0),
        complex(above, 1.0),
        complex(below, 1.0),
        complex(0.0, 2.0),
    );
}

#[test]
fn one_double_rounds_alike_in_every_mode_and_at_every_size() {
    let sizes = [
        0.0,
        5e-324,
        1e-310,
        2.3e-308,
        2.4e-308,
        1e-160,
        1.1e-270,
        1.0000000000000002e-270,
        0.1,
        3.0,
        1e300,
    ];
    let values = || sizes.into_iter().flat_map(|size: f64| [size, -size]);
    for (scale, x) in values().flat_map(|scale| values().map(move |x| (scale, x))) {
        for (y, mode) in values().flat_map(|y| (0..MODES.len()).map(move |mode| (y, mode))) {
            let (update, mut sum) = (Update::add(scale), y);
            // SAFETY: each side is one `f64`.
            in_mode(mode, &mut || unsafe {
                update.apply((&raw const x).cast(), (&raw mut sum).cast(), 8)
            });
            assert_eq!(
                sum.to_bits(),
                (y + scale * x).to_bits(),
                "{y} + {scale} * {x} in mode {mode}"
            );
        }
    }
}

#[test]
fn short_floats_round_once_to_even() {
    macro_rules! check {
        ($type:ty, $first_even_only:expr) => {
            let short = <$type>::from_f32;
            let (limit, e) = ($first_even_only, <$type>::EPSILON.to_f32());
            assert_axpy(short(limit), short(1.0), short(1.0), short(limit));
            assert_axpy(short(limit), short(1.0), short(3.0), short(limit + 4.0));
            assert_axpy(short(-1.0), short(1.0 + e), short(1.0 - e), short(-e * e));
            assert_axpy(<$type>::MAX, short(1.0), <$type>::MAX, <$type>::INFINITY);
            let tiny = <$type>::from_bits;
            assert_axpy(tiny(1), short(2.0), tiny(1), tiny(3));
        };
    }
    check!(f16, 2048.0);
    check!(bf16, 256.0);
}

#[test]
fn min_and_max_keep_nan_and_order_zeros() {
    for (left, right) in [(0.0_f64, -0.0), (-0.0, 0.0)] {
        assert!(Op::Min.combine(left, right).unwrap().is_sign_negative());
        assert!(Op::Max.combine(left, right).unwrap().is_sign_positive());
    }
    for op in [Op::Min, Op::Max] {
        for nan in [f32::NAN, -f32::NAN] {
            assert!(op.combine(nan, 1.0).unwrap().is_nan());
            assert!(op.combine(1.0, nan).unwrap().is_nan());
        }
    }
}

#[test]
fn only_the_codes_of_updates_decode() {
    let scale = std::array::from_fn(|index| index as u8);
    let updates: Vec<_> = (0..=u8::MAX)
        .filter_map(|code| Update::decode(code, scale))
        .collect();
    let codes: Vec<_> = updates.iter().map(|update| update.encode().0).collect();
    assert_eq!(codes, (0..14).chain(128..136).collect::<Vec<_>>());
    assert!(updates.iter().all(|update| update.encode().1 == scale));

    let (code, scale) = Update::add(-2_i16).encode();
    assert_eq!(
        (code, &scale[..2], &scale[2..]),
        (1, bytes_of(&-2_i16), &[0; 14][..])
    );
    assert_eq!(Update::xor::<usize>().encode(), (135, [0; 16]));
    assert_eq!(Update::add(Complex64::ONE).element(), ElementType::C64);
}
