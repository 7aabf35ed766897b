//! Long transfers, arithmetic, atomics and refusals.

use farspan::cuda::Gpu;
use farspan::{
    Atomic, Blocks, Compare, Complex64, Element, Layout, Part, Result, Signal, Team, bf16, f16,
};
use fastrand::Rng;

use crate::support::block_on;
use crate::support::layouts::elements;
use crate::{assert_refused, assert_same, contents, filled, for_each_type, random_bits};

/// They are longer than the three pinned buffers of a pipeline, whose ends fall inside rows.
pub fn long_transfers_arrive(world: &Team) -> Result<()> {
    const LEN: usize = 300_000;
    let (gpu, peer) = (Gpu::new(world)?, (world.rank() + 1) % world.size());
    let (on_host, on_device) = (world.allocate::<u64>(LEN)?, gpu.allocate::<u64>(LEN)?);
    let rows = Layout::new(5, [3, 701, 101], [99_000, 131, 1])?;
    let overlapping = Layout::new(1, [709, 301], [250, 1])?;
    let starts: Vec<_> = (0..5000).map(|block| block * 7919 % 5000 * 53).collect();
    let listed = starts.iter().flat_map(|&start| start..start + 43).collect();
    let shapes = [
        ((3..270_001).into(), (3..270_001).collect()),
        ((&rows).into(), elements(&rows)),
        ((&overlapping).into(), elements(&overlapping)),
        (farspan::Selection::from(Blocks::new(&starts, 43)), listed),
    ];
    let (mut rng, buffer) = (Rng::with_seed(world.rank() as u64), gpu.buffer::<u64>(LEN)?);
    let mut models = [vec![0_u64; LEN], vec![0; LEN]];
    for (selection, indices) in shapes {
        for (far_on_device, near_on_device) in [(true, true), (true, false), (false, true)] {
            let (values, mut got) = (
                random_bits::<u64>(&mut rng, indices.len()),
                vec![0; indices.len()],
            );
            let remote = match far_on_device {
                true => on_device.at(peer, selection)?,
                false => on_host.at(peer, selection)?,
            };
            if near_on_device {
                let local = buffer.as_slice().slice(..values.len())?;
                gpu.upload(local, &values)?;
                world.put(remote, local)?;
                world.scope(|scope| scope.accumulate(remote, 3, local).map(drop))?;
                world.get(remote, local)?;
                gpu.download(local, &mut got)?;
            } else {
                world.scope(|scope| scope.put(remote, &values).map(drop))?;
                world.accumulate(remote, 3, &values)?;
                world.get(remote, &mut got)?;
            }
            let model = &mut models[usize::from(far_on_device)];
            indices
                .iter()
                .zip(&values)
                .for_each(|(&at, &value)| model[at] = value);
            for (&at, value) in indices.iter().zip(&values) {
                model[at] = model[at].wrapping_add(value.wrapping_mul(3));
            }
            assert!(
                got.iter().eq(indices.iter().map(|&at| &model[at])),
                "{far_on_device} {near_on_device}"
            );
        }
    }
    let mut whole = vec![0; LEN];
    world.get(on_host.at(peer, ..)?, &mut whole)?;
    assert!(whole == models[0]);
    world.get(on_device.at(peer, ..)?, &mut whole)?;
    assert!(whole == models[1]);
    Ok(())
}

pub fn accumulates_give_the_bits_of_the_host(world: &Team) -> Result<()> {
    const LEN: usize = 8192;
    fn check<T: Element>(gpu: &Gpu) -> Result<()> {
        let (world, mut rng) = (gpu.team(), Rng::with_seed(T::TYPE.code().into()));
        let (on_host, on_device) = (world.allocate::<T>(LEN)?, gpu.allocate::<T>(LEN)?);
        let peer = (world.rank() + 1) % world.size();
        for (skipped, scale) in [(0, T::ONE), (0, random_bits(&mut rng, 1)[0]), (1, T::ONE)] {
            let [mut old, mut added] = [(); 2].map(|()| random_bits::<T>(&mut rng, LEN - skipped));
            // Small exponents on both sides give subnormal sums.
            for values in [&mut old, &mut added] {
                let parts = bytemuck::cast_slice_mut::<T, u8>(&mut values[..LEN / 2]);
                parts
                    .chunks_mut(align_of::<T>())
                    .for_each(|part| part[part.len() - 1] &= 0x80 | rng.u8(..) >> rng.u8(4..8));
            }
            let mut results = [(); 2].map(|()| old.clone());
            let remotes = [on_host.at(peer, skipped..)?, on_device.at(peer, skipped..)?];
            for (remote, result) in remotes.into_iter().zip(&mut results) {
                world.put(remote, &old)?;
                world.accumulate(remote, scale, &added)?;
                world.get(remote, result)?;
            }
            assert_same(
                &results[1],
                &results[0],
                format_args!("a scale of {scale:?}"),
            );
        }
        Ok(())
    }
    fn check_xor<T: farspan::Integer>(gpu: &Gpu) -> Result<()> {
        let (world, window) = (gpu.team(), gpu.allocate::<T>(67)?);
        let [old, mask] = [1, 2].map(|seed| random_bits::<T>(&mut Rng::with_seed(seed), 66));
        let (remote, mut got) = (
            window.at((world.rank() + 1) % world.size(), 1..)?,
            old.clone(),
        );
        world.put(remote, &old)?;
        world.accumulate_xor(remote, &mask)?;
        world.get(remote, &mut got)?;
        let [got, old, mask] =
            [&got, &old, &mask].map(|values| bytemuck::cast_slice::<T, u8>(values));
        assert!(
            got.iter()
                .copied()
                .eq(old.iter().zip(mask).map(|(old, mask)| old ^ mask))
        );
        Ok(())
    }
    let gpu = &Gpu::new(world)?;
    for_each_type!(check(gpu));
    for_each_type!(check_xor(gpu): u8, i16, u32, i64);
    Ok(())
}

/// All ranks add to rank 0 at once, by calls and on streams, in rows that share words.
pub fn contended_accumulates_total_exactly(world: &Team) -> Result<()> {
    const LEN: usize = 4099;
    const TURNS: usize = 6;
    fn check<T: Element>(gpu: &Gpu, make: fn(usize) -> T) -> Result<()> {
        let (world, stream) = (gpu.team(), gpu.stream()?);
        let (window, ones) = (gpu.allocate::<T>(LEN)?, vec![make(1); LEN]);
        let on_device = filled(gpu, &ones)?;
        let repeated = Layout::new(0, [3, LEN], [0, 1])?;
        for turn in 0..TURNS {
            let cut = 8 * turn + world.rank() % 3;
            stream.accumulate(
                window.at(0, &repeated)?,
                T::ONE,
                Part::new(on_device.as_slice(), &repeated),
            )?;
            world.accumulate(window.at(0, ..cut)?, T::ONE, &ones[..cut])?;
            world.accumulate(
                window.at(0, cut..)?,
                T::ONE,
                on_device.as_slice().slice(cut..)?,
            )?;
        }
        gpu.barrier()?;
        let mut totals = ones;
        world.get(window.at(0, ..)?, &mut totals)?;
        assert_same(
            &totals,
            &[make(4 * TURNS * world.size()); LEN],
            "the totals",
        );
        Ok(())
    }
    let gpu = &Gpu::new(world)?;
    check(gpu, |count| count as u8)?;
    check(gpu, |count| f16::from_f32(count as f32))?;
    check(gpu, |count| bf16::from_f32(count as f32))?;
    check(gpu, |count| count as i32)?;
    check(gpu, |count| count as f32)?;
    // Subnormals take a compare-and-swap.
    check(gpu, |count| f32::from_bits(count as u32))?;
    check(gpu, |count| count as f64)?;
    check(gpu, |count| Complex64::new(count as f64, -(count as f64)))
}

pub fn atomics_and_signals_work_on_device_words(world: &Team) -> Result<()> {
    let (gpu, rank, size) = (Gpu::new(world)?, world.rank(), world.size());
    let (peer, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let (words, flags) = (gpu.allocate::<u64>(4)?, world.allocate::<u64>(2)?);
    let tickets: Result<Vec<_>> = (0..20)
        .map(|_| world.fetch_add(words.at(0, 0)?, 1))
        .collect();
    let mut all = world.collect(&tickets?)?;
    all.sort_unstable();
    assert!(all.into_iter().eq(0..20 * size as u64));

    let halves = words.cast::<i32>();
    let word = halves.at(peer, 3)?;
    world.atomic(word, Atomic::Set(-6))?;
    let steps = [
        (Atomic::Add(18), -6),
        (Atomic::And(6), 12),
        (Atomic::Or(3), 4),
        (Atomic::Xor(9), 7),
        (
            Atomic::CompareSwap {
                expected: 0,
                new: 1,
            },
            14,
        ),
        (
            Atomic::CompareSwap {
                expected: 14,
                new: -2,
            },
            14,
        ),
        (Atomic::Set(5), -2),
        (Atomic::Fetch, 5),
    ];
    for (atomic, before) in steps {
        assert_eq!(world.fetch_atomic(word, atomic)?, before, "{atomic:?}");
    }
    assert_eq!(world.get_value(halves.at(peer, 2)?)?, 0);

    // Payloads in either memory, with signals in the other.
    let (on_device, on_host) = (gpu.allocate::<u32>(50_000)?, world.allocate::<u32>(50_000)?);
    let (source, stream) = (filled(&gpu, &vec![rank as u32 + 1; 50_000])?, gpu.stream()?);
    world.put_signal(
        on_device.at(peer, ..)?,
        source.as_slice(),
        flags.at(peer, 0)?,
        Signal::Add(1),
    )?;
    world.wait_until(&flags, 0, Compare::Eq, 1)?;
    assert!(
        contents(&gpu, on_device.local())?
            .iter()
            .all(|&value| value == previous as u32 + 1)
    );
    world.put_signal(
        on_host.at(peer, ..)?,
        &vec![7; 50_000],
        words.at(peer, 2)?,
        Signal::Set(9),
    )?;
    stream.wait_until(&words, 2, Compare::Eq, 9)?;
    stream.synchronize()?;
    // The race checker cannot see the order that a stream's wait gives.
    if std::env::var_os("FARSPAN_CHECK").is_none() {
        assert_eq!(world.get_value(on_host.at(rank, 49_999)?)?, 7);
    }
    Ok(())
}

/// The last step of each is a kernel, after the last byte has come.
pub fn an_awaited_handle_is_woken(world: &Team) -> Result<()> {
    let (gpu, peer) = (Gpu::new(world)?, (world.rank() + 1) % world.size());
    let window = gpu.allocate::<u64>(1000)?;
    let mut buffer = gpu.buffer::<u64>(1000)?;
    for turn in 1..=5 {
        block_on(world.start_put(window.at(peer, ..)?, vec![turn; 1000])?)?;
        buffer = block_on(world.start(buffer, |scope, buffer| {
            scope.get(window.at(peer, ..)?, buffer.as_slice()).map(drop)
        })?)?;
        assert_eq!(contents(&gpu, buffer.as_slice())?, [turn; 1000]);
    }
    Ok(())
}

pub fn a_signal_follows_an_empty_put_to_an_empty_part(world: &Team) -> Result<()> {
    let (gpu, peer) = (Gpu::new(world)?, (world.rank() + 1) % world.size());
    let (window, flag) = (gpu.allocate::<u8>(0)?, world.allocate::<u64>(1)?);
    world.put_signal(
        window.at(peer, ..)?,
        &[0_u8; 0],
        flag.at(peer, 0)?,
        Signal::Set(4),
    )?;
    world.wait_until(&flag, 0, Compare::Eq, 4).map(drop)
}

/// More transfers are under way, in both directions, than there are buffers.
pub fn threads_share_the_pinned_buffers(world: &Team) -> Result<()> {
    const THREADS: usize = 20;
    const LEN: usize = 80_000;
    let (gpu, peer) = (Gpu::new(world)?, (world.rank() + 1) % world.size());
    let (window, buffer) = (
        gpu.allocate::<u64>(THREADS * LEN)?,
        gpu.buffer::<u64>(THREADS * LEN)?,
    );
    let work = |thread: usize| {
        let (context, range) = (world.new_context(), thread * LEN..(thread + 1) * LEN);
        let values = random_bits::<u64>(&mut Rng::with_seed(thread as u64), LEN);
        let (remote, local) = (
            window.at(peer, range.clone())?,
            buffer.as_slice().slice(range)?,
        );
        context.put(remote, &values)?;
        context.get(remote, local)?;
        assert!(contents(&gpu, local)? == values);
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS)
            .map(|thread| scope.spawn(move || work(thread)))
            .collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap())
    })
}

pub fn bad_arguments_write_nothing(world: &Team) -> Result<()> {
    let (gpu, peer) = (Gpu::new(world)?, (world.rank() + 1) % world.size());
    let (window, ones) = (
        gpu.allocate::<u64>(10 * world.rank())?,
        filled(&gpu, &[1_u64; 8])?,
    );
    let (last, ones) = (world.size() - 1, ones.as_slice());
    assert_eq!(
        (window.len_at(peer)?, window.local().len()),
        (10 * peer, 10 * world.rank())
    );
    assert_refused(window.at(1, 3..11), "out of bounds on rank 1");
    assert_refused(
        world.put(window.at(last, ..7)?, ones),
        "has 8 elements but the remote side has 7",
    );
    assert_refused(world.put(window.at(last, ..8)?, Part::new(ones, 1..9)), "8");
    assert_refused(ones.slice(&[1, 2]), "use `Part`");
    assert_refused(gpu.upload(ones, &[0; 9]), "has 9 elements");
    assert_refused(
        world.put_signal(
            window.at(last, ..8)?,
            ones,
            window.at(last, ..2)?,
            Signal::Set(1),
        ),
        "has 2",
    );
    assert_refused(
        Gpu::with_ordinal(world, 99 * world.rank()),
        "on rank 1, there is no GPU 99",
    );
    // A part that is empty takes an empty transfer.
    world.put(window.at(0, ..)?, ones.slice(..0)?)?;
    gpu.barrier()?;
    assert!(
        contents(&gpu, window.local())?
            .iter()
            .all(|&value| value == 0)
    );
    Ok(())
}
