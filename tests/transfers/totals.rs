//! Accumulates that race: no update may be lost.

use farspan::{Complex32, Complex64, Element, Layout, Result, Team, bf16, f16};

/// All ranks add to overlapping elements of the last rank, through all three forms.
fn total<T: Element>(
    world: &Team,
    number: fn(usize) -> T,
    scale: T,
    scaled: fn(usize) -> T,
) -> Result<()> {
    const LEN: usize = 9000;
    const ROUNDS: usize = 6;
    let mut window = world.allocate::<T>(LEN)?;
    let target = world.size() - 1;
    let ones = vec![number(1); LEN];
    let even = Layout::new(LEN - 2, [LEN / 2], [-2])?;
    let first = [0, 1, 0];
    for _ in 0..ROUNDS {
        world.accumulate(window.at(target, ..)?, scale, &ones)?;
        world.accumulate(window.at(target, &even)?, scale, &ones[..LEN / 2])?;
        world.accumulate(window.at(target, &first)?, scale, &ones[..3])?;
    }
    world.with_local(&mut window, |own| {
        for (at, value) in own.iter().enumerate() {
            let hits = 2 - at % 2 + first.iter().filter(|&&index| index == at).count();
            let times = if world.rank() == target {
                hits * ROUNDS * world.size()
            } else {
                0
            };
            assert_eq!(*value, scaled(times), "element {at} of {}", T::TYPE);
        }
    })
}

pub fn overlapping_accumulates_total_exactly(world: &Team) -> Result<()> {
    total(
        world,
        |n| n as i32,
        i32::MAX,
        |n| i32::MAX.wrapping_mul(n as i32),
    )?;
    total(world, |n| n as i64, -3, |n| -3 * n as i64)?;
    total(world, |n| n as f32, 0.5, |n| 0.5 * n as f32)?;
    total(world, |n| n as f64, -2.0, |n| -2.0 * n as f64)?;
    total(
        world,
        |n| f16::from_f32(n as f32),
        f16::ONE,
        |n| f16::from_f32(n as f32),
    )?;
    total(
        world,
        |n| bf16::from_f32(n as f32),
        bf16::ONE,
        |n| bf16::from_f32(n as f32),
    )?;
    total(
        world,
        |n| Complex32::new(n as f32, 1.0),
        Complex32::I,
        |n| Complex32::new(-1.0, 1.0) * n as f32,
    )?;
    total(
        world,
        |n| Complex64::new(n as f64, 1.0),
        Complex64::I,
        |n| Complex64::new(-1.0, 1.0) * n as f64,
    )?;

    let bits = world.allocate::<u64>(100)?;
    for _ in 0..101 {
        world.accumulate_xor(bits.at(0, ..)?, &[1 << world.rank(); 100])?;
    }
    world.barrier()?;
    let mut seen = [0; 100];
    world.get(bits.at(0, ..)?, &mut seen)?;
    assert_eq!(seen, [(1 << world.size()) - 1; 100]);
    Ok(())
}

/// Each shape takes the range locks in other groups, and the last in descending order.
pub fn wide_accumulates_total_exactly(world: &Team) -> Result<()> {
    const LEN: usize = 1 << 17;
    const ROUNDS: usize = 5;
    let shapes = [
        (0, [1, 1, 4096, 8], [0, 0, 32, 1]),
        (3, [3, 37, 16, 16], [40_000, 1024, 32, 1]),
        (0, [2, 2, 40, 2], [60_000, 100, 1500, 1]),
        (LEN - 1024, [1, 100, 16, 16], [0, -1024, 32, 1]),
    ];
    let mut window = world.allocate::<u64>(LEN)?;
    let mut expected = vec![0; LEN];
    for turn in 0..ROUNDS * shapes.len() {
        let (offset, shape, strides) = shapes[(turn + world.rank()) % shapes.len()];
        let layout = Layout::new(offset, shape, strides)?;
        world.accumulate(window.at(0, &layout)?, 1, &vec![1; layout.len()])?;
        for mut index in 0..layout.len() {
            let mut at = offset as isize;
            for (count, stride) in shape.into_iter().zip(strides) {
                at += (index % count) as isize * stride;
                index /= count;
            }
            expected[at as usize] += world.size() as u64;
        }
    }
    world.with_local(&mut window, |own| {
        assert!(world.rank() != 0 || own == expected)
    })
}

pub fn threads_share_a_context(world: &Team) -> Result<()> {
    const THREADS: usize = 3;
    const ROUNDS: usize = 60;
    let window = world.allocate::<usize>(64 + THREADS * world.size())?;
    let work = |thread: usize| {
        for round in 0..ROUNDS * world.size() {
            let target = round % world.size();
            let own = window.at(target, 64 + world.rank() * THREADS + thread)?;
            world.scope(|scope| {
                scope
                    .accumulate(window.at(target, ..64)?, 1, &[1; 64])
                    .map(drop)
            })?;
            world.put_value(own, round)?;
            assert_eq!(world.get_value(own)?, round);
        }
        world.fence_all()
    };
    std::thread::scope(|threads| {
        let started: Vec<_> = (0..THREADS)
            .map(|thread| threads.spawn(move || work(thread)))
            .collect();
        started
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap())
    })?;
    world.barrier()?;
    let mut totals = [0; 64];
    world.get(window.at(world.rank(), ..64)?, &mut totals)?;
    assert_eq!(totals, [THREADS * ROUNDS * world.size(); 64]);
    Ok(())
}

/// A fused multiply-add on any route would change the last bits.
pub fn every_route_rounds_alike(world: &Team) -> Result<()> {
    const LEN: usize = 333;
    let window = world.allocate::<f64>(LEN * world.size())?;
    let mut rng = fastrand::Rng::with_seed(1);
    let [start, values] = [(); 2].map(|()| (0..LEN).map(|_| rng.f64() - 0.5).collect::<Vec<_>>());
    let expected: Vec<f64> = start
        .iter()
        .zip(&values)
        .map(|(y, x)| y + 0.1 * x)
        .collect();
    for target in 0..world.size() {
        let remote = window.at(target, world.rank() * LEN..(world.rank() + 1) * LEN)?;
        let mut result = vec![0.0; LEN];
        world.put(remote, &start)?;
        world.accumulate(remote, 0.1, &values)?;
        world.get(remote, &mut result)?;
        assert_eq!(result, expected);
    }
    Ok(())
}
