//! Every collective against a serial model. Each rank can work out every other rank's input.

use std::sync::LazyLock;

use farspan::{Complex32, Complex64, Element, Op, Real, Result, Team, bf16, f16};

const OPS: [Op; 7] = [
    Op::Sum,
    Op::Product,
    Op::Min,
    Op::Max,
    Op::And,
    Op::Or,
    Op::Xor,
];

/// In elements of eight bytes: each side of every change of method, and several buffers' worth.
const LENGTHS: [usize; 10] = [0, 1, 2, 3, 128, 129, 1001, 8193, 32768, 70_001];

/// A number that depends on every bit of both arguments.
pub fn noise(member: usize, index: usize) -> u64 {
    let mixed = ((member as u64) << 32 | index as u64).wrapping_add(1);
    let mixed = mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}

/// Different for every member and length. Inputs are cut from one table, because unoptimized
/// loops would take most of the time.
fn input(member: usize, length: usize) -> Vec<u64> {
    const STARTS: usize = 10_007;
    static TABLE: LazyLock<Vec<u64>> = LazyLock::new(|| {
        let length = STARTS + LENGTHS[LENGTHS.len() - 1];
        (0..length).map(|index| noise(0, index)).collect()
    });
    TABLE[(member * 101 + length) % STARTS..][..length].to_vec()
}

fn sum_over(members: usize, length: usize) -> Vec<u64> {
    let mut sum = vec![0u64; length];
    for member in 0..members {
        let (sum, input, mut index) = (&mut sum[..], &input(member, length)[..], 0);
        // Several times faster than an iterator, when unoptimized.
        while index < length {
            sum[index] = sum[index].wrapping_add(input[index]);
            index += 1;
        }
    }
    sum
}

/// Names the first difference, rather than printing two long vectors.
#[track_caller]
fn assert_same<T: Element>(found: &[T], expected: &[T], what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}: length");
    if bytemuck::cast_slice::<T, u8>(found) != bytemuck::cast_slice(expected) {
        let differs =
            |&i: &usize| bytemuck::bytes_of(&found[i]) != bytemuck::bytes_of(&expected[i]);
        let index = (0..found.len()).find(differs).unwrap();
        let (found, expected, length) = (found[index], expected[index], found.len());
        panic!("{what}: element {index} of {length} is {found:?}, not {expected:?}");
    }
}

pub fn broadcast(team: &Team) -> Result<()> {
    for root in 0..team.size() {
        for length in LENGTHS {
            let expected = input(root, length);
            let mut data = if team.rank() == root {
                expected.clone()
            } else {
                vec![0; length]
            };
            team.broadcast(root, &mut data)?;
            assert_same(&data, &expected, "broadcast");
        }
        let mut bytes = [team.rank() as u8; 17];
        team.broadcast(root, &mut bytes)?;
        assert_eq!(bytes, [root as u8; 17]);
    }
    Ok(())
}

pub fn gather(team: &Team) -> Result<()> {
    let joined = |length: &dyn Fn(usize) -> usize| {
        let inputs = (0..team.size()).map(|member| input(member, length(member)));
        inputs.collect::<Vec<_>>().concat()
    };
    for length in [0, 1, 2, 3, 128, 129, 1001, 40_001] {
        let mut all = vec![0; length * team.size()];
        team.fcollect(&input(team.rank(), length), &mut all)?;
        assert_same(&all, &joined(&|_| length), "fcollect");
    }
    let last = team.size() - 1;
    let shapes: [&dyn Fn(usize) -> usize; 5] = [
        &|_| 0,
        &|member| member,
        &|member| noise(member, 0) as usize % 3 * 700,
        &|member| if member == last { 70_001 } else { member % 2 },
        &|member| noise(member, 1) as usize % 30_000,
    ];
    for length in shapes {
        let all = team.collect(&input(team.rank(), length(team.rank())))?;
        assert_same(&all, &joined(length), "collect");
    }
    Ok(())
}

pub fn all_to_all(team: &Team) -> Result<()> {
    let (rank, size) = (team.rank(), team.size());
    let sent = |count| {
        (0..size)
            .map(|to| input(rank * size + to, count))
            .collect::<Vec<_>>()
    };
    let got = |count| {
        (0..size)
            .map(|from| input(from * size + rank, count))
            .collect::<Vec<_>>()
    };
    for count in [0, 1, 2, 5, 256, 257, 3000, 33_001] {
        let mut dst = vec![0; count * size];
        team.all_to_all(&sent(count).concat(), &mut dst)?;
        assert_same(&dst, &got(count).concat(), "all_to_all");
    }
    // As short as it can be, so that the last element has no gap after it.
    let spaced = |blocks: Vec<Vec<u64>>, stride: usize| {
        let values = blocks.concat();
        let mut spaced = vec![7; (values.len() * stride).saturating_sub(stride - 1)];
        for (index, value) in values.into_iter().enumerate() {
            spaced[index * stride] = value;
        }
        spaced
    };
    for count in [0, 1, 3, 700] {
        let (src_stride, dst_stride) = (1 + rank % 3, 1 + (rank + count) % 4);
        let expected = spaced(got(count), dst_stride);
        let mut dst = vec![7; expected.len()];
        let src = spaced(sent(count), src_stride);
        team.all_to_all_strided(&src, src_stride, &mut dst, dst_stride, count)?;
        assert_same(&dst, &expected, "all_to_all_strided");
    }
    Ok(())
}

pub fn reduce_any_length(team: &Team) -> Result<()> {
    for (turn, length) in LENGTHS.into_iter().enumerate() {
        let (mine, sum) = (input(team.rank(), length), sum_over(team.size(), length));
        // Neighbours differ in which form they call.
        for in_place in [0, 1].map(|odd| (team.rank() + odd).is_multiple_of(2)) {
            let mut data = mine.clone();
            if in_place {
                team.all_reduce_in_place(Op::Sum, &mut data)?;
            } else {
                data.fill(0);
                team.all_reduce(Op::Sum, &mine, &mut data)?;
            }
            assert_same(&data, &sum, "all_reduce");

            let root = turn % team.size();
            data.copy_from_slice(&mine);
            match (in_place, team.rank() == root) {
                (true, _) => team.reduce_in_place(root, Op::Sum, &mut data)?,
                (false, true) => team.reduce(root, Op::Sum, &mine, &mut data)?,
                (false, false) => team.reduce(root, Op::Sum, &mine, &mut [])?,
            }
            assert_same(
                &data,
                if team.rank() == root { &sum } else { &mine },
                "reduce",
            );
        }
    }
    Ok(())
}

/// `from` gets two numbers from 1 to 3. The sums and products of what it makes must be exact for
/// eight ranks, so that their order cannot matter.
fn every_op<T: Element>(team: &Team, from: impl Fn(u8, u8) -> T) -> Result<()> {
    let value = |member, index| {
        let [a, b] = [40, 50].map(|shift| 1 + ((noise(member, index) >> shift) % 3) as u8);
        from(a, b)
    };
    let length = 37;
    let mine: Vec<T> = (0..length).map(|index| value(team.rank(), index)).collect();
    let fold = |op: Op, members: usize| -> Vec<T> {
        let column = |index| (0..members).map(move |member| value(member, index));
        let folded = |index| column(index).reduce(|a, b| op.combine(a, b).unwrap());
        (0..length)
            .map(|index| folded(index).unwrap_or_default())
            .collect()
    };
    for op in OPS {
        let mut data = mine.clone();
        let outcome = team.all_reduce_in_place(op, &mut data);
        if op.applies_to(T::TYPE) {
            outcome?;
            assert_eq!(data, fold(op, team.size()), "{op} of {}", T::TYPE);
        } else {
            let message = outcome.unwrap_err().to_string();
            assert!(
                message.contains(&format!("{op}, 37 x {}", T::TYPE)),
                "{message}"
            );
            assert_eq!(data, mine);
        }
    }
    let mut data = mine.clone();
    team.prefix_sum(&mut data)?;
    assert_eq!(
        data,
        fold(Op::Sum, team.rank() + 1),
        "prefix sum of {}",
        T::TYPE
    );
    Ok(())
}

pub fn reduce_every_type(team: &Team) -> Result<()> {
    macro_rules! integers {
        ($($type:ty)*) => {$(
            every_op(team, |a, b| (a as $type).wrapping_sub(2).wrapping_mul(41) ^ b as $type)?;
        )*};
    }
    integers!(i8 i16 i32 i64 u8 u16 u32 u64);
    let real = |a: u8| [-1.0, 0.5, 2.0f32][usize::from(a - 1)];
    every_op(team, |a, _| f16::from_f32(real(a)))?;
    every_op(team, |a, _| bf16::from_f32(real(a)))?;
    every_op(team, |a, _| real(a))?;
    every_op(team, |a, _| f64::from(real(a)))?;
    every_op(team, |a, b| Complex32::new(a.into(), f32::from(b) - 2.0))?;
    every_op(team, |a, b| Complex64::new(a.into(), f64::from(b) - 2.0))
}

/// With sums that round, so that any change of order shows.
pub fn same_bits_everywhere(team: &Team) -> Result<()> {
    let value = |member, index| {
        let noise = noise(member, index);
        (noise >> 8) as i32 as f64 / (1 + noise % 251) as f64
    };
    for length in [1, 100, 5000, 40_000] {
        let mine: Vec<_> = (0..length).map(|index| value(team.rank(), index)).collect();
        let mut first = vec![0.0; length];
        team.all_reduce(Op::Sum, &mine, &mut first)?;
        for index in (0..length).step_by(1 + length / 200) {
            let serial: f64 = (0..team.size()).map(|member| value(member, index)).sum();
            assert!(
                (first[index] - serial).abs() < 1e-4,
                "{} is not {serial}",
                first[index]
            );
        }
        for late in [0, team.size() - 1] {
            let mut again = first.clone();
            team.broadcast(late, &mut again)?;
            assert_same(&again, &first, "another rank's sum");
            if team.rank() == late {
                std::thread::sleep(std::time::Duration::from_millis(2));
            }
            team.all_reduce(Op::Sum, &mine, &mut again)?;
            assert_same(&again, &first, "a second sum");
        }
    }
    Ok(())
}

fn locate<T: Real>(team: &Team, length: usize, from: impl Fn(i8) -> T) -> Result<()> {
    // Few values, so that ties are common, and locations that do not follow the ranks.
    let entry = |member, index| {
        let noise = noise(member, index);
        ((noise >> 60) as i8 % 3 - 1, noise.rotate_left(17))
    };
    let last = team.size() - 1;
    let own = (0..length).map(|index| entry(team.rank(), index));
    let own: (Vec<_>, Vec<_>) = own.map(|(v, l)| (from(v), l)).unzip();
    for (largest, root) in [
        (true, None),
        (false, None),
        (true, Some(0)),
        (false, Some(last)),
    ] {
        let (mut values, mut locations) = own.clone();
        match (largest, root) {
            (true, None) => team.max_location(&mut values, &mut locations)?,
            (false, None) => team.min_location(&mut values, &mut locations)?,
            (true, Some(root)) => team.reduce_max_location(root, &mut values, &mut locations)?,
            (false, Some(root)) => team.reduce_min_location(root, &mut values, &mut locations)?,
        }
        let counted = match root {
            Some(root) if root != team.rank() => team.rank()..team.rank() + 1,
            _ => 0..team.size(),
        };
        for index in (0..length).rev().step_by(1 + length / 200) {
            let entries = counted.clone().map(|member| entry(member, index));
            let best = entries
                .min_by_key(|&(v, l)| (if largest { -v } else { v }, l))
                .unwrap();
            assert_eq!((values[index], locations[index]), (from(best.0), best.1));
        }
    }
    Ok(())
}

pub fn locations(team: &Team) -> Result<()> {
    locate(team, 0, f32::from)?;
    locate(team, 1, i64::from)?;
    locate(team, 50, |value| value)?;
    locate(team, 50, f16::from)?;
    locate(team, 17_000, f64::from)?;

    let last = team.size() - 1;
    let mine = [if team.rank() == last { f64::NAN } else { 1.0 }, f64::NAN];
    for find in [Team::max_location::<f64>, Team::min_location::<f64>] {
        let (mut values, mut locations) = (mine, [team.rank() as u64; 2]);
        find(team, &mut values, &mut locations)?;
        assert!(values.iter().all(|value| value.is_nan()));
        assert_eq!(locations, [last as u64, 0]);
    }
    Ok(())
}

pub fn prefix_sums(team: &Team) -> Result<()> {
    for length in [0, 1, 2, 3, 129, 2048, 2049, 20_001] {
        let mut data = input(team.rank(), length);
        team.prefix_sum(&mut data)?;
        assert_same(&data, &sum_over(team.rank() + 1, length), "prefix_sum");
        let mut data = input(team.rank(), length);
        team.exclusive_prefix_sum(&mut data)?;
        assert_same(
            &data,
            &sum_over(team.rank(), length),
            "exclusive_prefix_sum",
        );
    }
    Ok(())
}

/// A seeded mix of calls, with nothing between them but the dawdling of one rank at a time.
pub fn back_to_back(team: &Team) -> Result<()> {
    let (rank, size) = (team.rank(), team.size());
    for turn in 0..240 {
        let pick = |salt, choices: usize| (noise(salt, turn) >> 32) as usize % choices;
        if rank == turn / 30 % size && pick(0, 3) == 0 {
            std::thread::sleep(std::time::Duration::from_micros(500));
        }
        let length = [1, 2, 9, 300, 2500][pick(1, 5)] + turn % 2;
        let root = pick(2, size);
        let mut data = input(rank, length);
        let inputs = || {
            (0..size)
                .map(|member| input(member, length))
                .collect::<Vec<_>>()
        };
        let mut all = vec![0; length * size];
        match pick(3, 6) {
            0 => team.sync()?,
            1 => {
                team.broadcast(root, &mut data)?;
                assert_same(&data, &input(root, length), "broadcast");
            }
            2 => {
                team.all_reduce_in_place(Op::Sum, &mut data)?;
                assert_same(&data, &sum_over(size, length), "all_reduce");
            }
            3 => {
                team.prefix_sum(&mut data)?;
                assert_same(&data, &sum_over(rank + 1, length), "prefix_sum");
            }
            4 => {
                team.fcollect(&data, &mut all)?;
                assert_same(&all, &inputs().concat(), "fcollect");
            }
            _ => {
                team.all_to_all(&data.repeat(size), &mut all)?;
                assert_same(&all, &inputs().concat(), "all_to_all");
            }
        }
    }
    Ok(())
}

/// A refused call changes nothing, and leaves the team in step.
pub fn bad_arguments(team: &Team) -> Result<()> {
    let size = team.size();
    let (src, mut dst) = (vec![1u32; 2 * size + 1], vec![2u32; 2 * size + 1]);
    let refused = |outcome: Result<()>, words: &str| {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(words), "`{message}` lacks `{words}`");
    };
    let no_root = format!("root {size} is not in a team of {size}");
    refused(team.broadcast(size, &mut dst), &no_root);
    refused(team.reduce(size, Op::Sum, &src, &mut dst), &no_root);
    refused(team.reduce_in_place(size, Op::Sum, &mut dst), &no_root);
    refused(team.reduce_min_location(size, &mut [1], &mut [0]), &no_root);
    refused(
        team.reduce(team.rank(), Op::Sum, &src[..1], &mut dst[..2]),
        "destination has 2",
    );
    refused(
        team.all_reduce(Op::Sum, &src[..1], &mut dst[..2]),
        "source has 1",
    );
    refused(team.fcollect(&src[..2], &mut dst), "give 2 elements each");
    refused(
        team.all_to_all(&src[..1], &mut dst[..2]),
        "destination has 2",
    );
    if size > 1 {
        refused(team.all_to_all(&src, &mut dst), "equal blocks");
    }
    refused(
        team.all_to_all_strided(&src, 0, &mut dst, 1, 1),
        "source stride is 0",
    );
    refused(
        team.all_to_all_strided(&src, 1, &mut dst, 5, 2),
        "do not fit in a destination",
    );
    refused(
        team.all_to_all_strided(&src, usize::MAX, &mut dst, 1, usize::MAX),
        "do not fit",
    );
    refused(
        team.max_location(&mut dst[..2], &mut [0]),
        "2 values but 1 locations",
    );
    assert!(dst.iter().all(|&value| value == 2));
    team.all_reduce(Op::Sum, &src, &mut dst)?;
    assert!(dst.iter().all(|&value| value as usize == size));
    Ok(())
}
