//! Collectives on device windows, against the same on the host.

use farspan::cuda::Gpu;
use farspan::{Element, Error, Op, Result, Team};
use fastrand::Rng;

use crate::{assert_refused, assert_same, contents, for_each_type, random_bits};

pub const OPS: [Op; 7] = [
    Op::Sum,
    Op::Product,
    Op::Min,
    Op::Max,
    Op::And,
    Op::Or,
    Op::Xor,
];

pub fn data_moves_as_on_the_host(world: &Team) -> Result<()> {
    let (gpu, size) = (Gpu::new(world)?, world.size());
    let mut rng = Rng::with_seed(world.rank() as u64);
    for block in [0, 1, 37, 20_001] {
        let (len, window) = (block * size, gpu.allocate::<u32>(2 * block * size + 3)?);
        let mut model = random_bits::<u32>(&mut rng, 2 * len + 3);
        gpu.upload(window.local(), &model)?;
        let check = |model: &[u32]| contents(&gpu, window.local()).map(|got| assert!(got == model));
        let (first, second) = model.split_at_mut(len + 2);
        gpu.all_to_all(&window, 1..1 + len, &window, len + 2..2 * len + 2)?;
        world.all_to_all(&first[1..1 + len], &mut second[..len])?;
        check(&model)?;
        let (first, second) = model.split_at_mut(len + 2);
        gpu.fcollect(&window, len + 3..len + 3 + block, &window, 0..len)?;
        world.fcollect(&second[1..1 + block], &mut first[..len])?;
        check(&model)?;
        for root in 0..size {
            let range = len + 2 + root * block..len + 2 + (root + 1) * block;
            gpu.broadcast(root, &window, range.clone())?;
            world.broadcast(root, &mut model[range])?;
            check(&model)?;
        }
    }
    Ok(())
}

pub fn reductions_fold_in_team_order(world: &Team) -> Result<()> {
    fn check<T: Element>(gpu: &Gpu, len: usize, ops: &[Op]) -> Result<()> {
        let (world, window) = (gpu.team(), gpu.allocate::<T>(len + 2)?);
        for &op in ops.iter().filter(|op| op.applies_to(T::TYPE)) {
            let values = |rank: usize| {
                let mut values =
                    random_bits::<T>(&mut Rng::with_seed((rank as u64) << 8 | op as u64), len + 2);
                // Zeros of both signs.
                values[1] = T::default();
                *bytemuck::bytes_of_mut(&mut values[1]).last_mut().unwrap() =
                    0x80 * (rank % 2) as u8;
                values
            };
            let mut model = values(world.rank());
            gpu.upload(window.local(), &model)?;
            gpu.all_reduce(op, &window, 1..1 + len)?;
            model[1..=len].copy_from_slice(&values(0)[1..=len]);
            for other in (1..world.size()).map(values) {
                (1..=len).for_each(|at| model[at] = op.combine(model[at], other[at]).unwrap());
            }
            assert_same(&contents(gpu, window.local())?, &model, op);
        }
        Ok(())
    }
    let gpu = &Gpu::new(world)?;
    for_each_type!(check(gpu, 301, &OPS));
    check::<i32>(gpu, 1, &OPS)?;
    // With one or two members, a share is longer than the workspace.
    check::<farspan::Complex64>(gpu, 530_000, &[Op::Sum])
}

pub fn misuse_is_an_error_everywhere(world: &Team) -> Result<()> {
    let team = world.split(Some(0), 0)?.unwrap();
    let (gpu, size) = (Gpu::new(&team)?, team.size());
    let (window, foreign) = (
        gpu.allocate::<f32>(20 + team.rank())?,
        Gpu::new(world)?.allocate::<f32>(20)?,
    );
    assert_refused(gpu.broadcast(size, &window, 0..1), "there is no rank");
    assert_refused(gpu.broadcast(0, &window, 0..21), "out of bounds on rank 0");
    assert_refused(
        gpu.broadcast(0, &foreign, 0..1),
        "allocated by another team",
    );
    assert_refused(gpu.all_reduce(Op::Xor, &window, 0..1), "f32 has no xor");
    assert_refused(
        gpu.fcollect(&window, 0..1, &window, 1..size + 2),
        "but the result holds",
    );
    assert_refused(gpu.fcollect(&window, 0..1, &window, 0..size), "overlaps");
    assert_refused(
        gpu.all_to_all(&window, 0..size, &window, 9..10 + size),
        "equal blocks",
    );
    gpu.barrier()?;
    if size > 1 {
        let outcome = gpu.all_reduce(Op::Sum, &window, 0..1 + team.rank());
        assert!(matches!(outcome, Err(Error::Mismatch(_))), "{outcome:?}");
    }
    Ok(())
}
