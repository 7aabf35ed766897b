//! Device channels, against host channels of the same forest.

use farspan::cuda::Gpu;
use farspan::forest::{Combine, Edge, Forest, Protocol};
use farspan::{Element, Op, Result, Team};
use fastrand::Rng;

use crate::collectives::OPS;
use crate::{assert_refused, assert_same, contents, filled, for_each_type, random_bits};

const ROOTS: usize = 23;
const LEAVES: usize = 90;

pub fn channels_give_the_bits_of_the_host(world: &Team) -> Result<()> {
    fn check<T: Element>(gpu: &Gpu) -> Result<()> {
        let (world, code) = (gpu.team(), usize::from(T::TYPE.code()));
        let mut rng = Rng::with_seed((world.rank() * 100 + code) as u64);
        // Leaves have gaps and share roots. In turn, a rank has no leaves and another no named roots.
        let (has_leaves, owners) = (
            world.rank() != code % 5,
            world.size() - code % 2 * usize::from(world.size() > 1),
        );
        let edge = |leaf| {
            (rng.u8(..4) != 0).then(|| Edge {
                leaf,
                rank: rng.usize(..owners),
                root: rng.usize(..ROOTS),
            })
        };
        let edges: Vec<_> = (0..LEAVES)
            .filter(|_| has_leaves)
            .filter_map(edge)
            .collect();
        let (forest, block) = (Forest::new(world, ROOTS, edges)?, 1 + code % 3);
        let [on_roots, on_leaves] =
            [ROOTS, LEAVES].map(|count| gpu.buffer::<T>(count * block).unwrap());
        let (on_roots, on_leaves) = (on_roots.as_slice(), on_leaves.as_slice());
        for protocol in [Protocol::Put, Protocol::Get] {
            let mut host = forest.channel::<T>(block, protocol)?;
            let mut device = forest.device_channel::<T>(gpu, block, protocol)?;
            let ops = OPS
                .into_iter()
                .filter(|op| op.applies_to(T::TYPE))
                .map(Combine::With);
            for combine in ops.chain([Combine::Replace]) {
                let [mut roots, mut leaves] =
                    [ROOTS, LEAVES].map(|count| random_bits::<T>(&mut rng, count * block));
                gpu.upload(on_roots, &roots)?;
                gpu.upload(on_leaves, &leaves)?;
                // No other collective comes between these rounds.
                device.reduce(combine, on_leaves, on_roots)?;
                drop(device.begin_broadcast(combine, on_roots)?);
                device.begin_broadcast(combine, on_roots)?.end(on_leaves)?;
                host.reduce(combine, &leaves, &mut roots)?;
                host.broadcast(combine, &roots, &mut leaves)?;
                assert_same(
                    &contents(gpu, on_roots)?,
                    &roots,
                    format_args!("roots, {combine:?}, {protocol:?}"),
                );
                assert_same(
                    &contents(gpu, on_leaves)?,
                    &leaves,
                    format_args!("leaves, {combine:?}, {protocol:?}"),
                );
            }
        }
        Ok(())
    }
    let gpu = &Gpu::new(world)?;
    for_each_type!(check(gpu): i8, u32, i64, farspan::f16, farspan::bf16, f32, f64, farspan::Complex64);
    Ok(())
}

pub fn misuse_is_an_error(world: &Team) -> Result<()> {
    let (gpu, next) = (Gpu::new(world)?, (world.rank() + 1) % world.size());
    let forest = Forest::new(
        world,
        2,
        [Edge {
            leaf: 0,
            rank: next,
            root: 1,
        }],
    )?;
    assert_refused(
        forest.device_channel::<f64>(&gpu, usize::MAX, Protocol::Put),
        "out of memory",
    );
    let mut channel = forest.device_channel::<f64>(&gpu, 1, Protocol::Put)?;
    let (roots, leaves) = (filled(&gpu, &[1.0, 2.0])?, filled(&gpu, &[0.0])?);
    let (roots, leaves) = (roots.as_slice(), leaves.as_slice());
    assert_refused(
        channel.broadcast(Op::Sum, leaves, leaves),
        "too short for 2 roots",
    );
    assert_refused(channel.reduce(Op::Xor, leaves, roots), "f64 has no xor");
    channel.broadcast(Op::Sum, roots, leaves)?;
    assert_eq!(contents(&gpu, leaves)?, [2.0]);
    match world.rank() {
        0 => drop(channel),
        1 => assert_refused(
            channel.broadcast(Op::Sum, roots, leaves),
            "will not take part",
        ),
        _ => {}
    }
    Ok(())
}
