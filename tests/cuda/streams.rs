//! Operations in the order of a stream.

use std::ptr::null_mut;

use cudarc::driver::sys;
use farspan::cuda::{DeviceSlice, Gpu};
use farspan::{Compare, Layout, Part, Result, Signal, Team};

use crate::{assert_refused, contents, filled};

/// Makes the GPU's primary context current, as CUDA's runtime does.
pub fn use_context(gpu: &Gpu) {
    let mut context = null_mut();
    // SAFETY: the driver is initialized, and the result is writable.
    unsafe {
        sys::cuDevicePrimaryCtxRetain(&mut context, gpu.ordinal() as i32)
            .result()
            .unwrap();
        sys::cuCtxPushCurrent_v2(context).result().unwrap();
    }
}

/// Each step passes a grid's last column to the next rank, who adds it to its own. All steps are on
/// the streams before the first can run.
pub fn a_halo_exchange_needs_no_host_synchronization(world: &Team) -> Result<()> {
    const SIDE: usize = 33;
    const STEPS: u64 = 12;
    let (gpu, rank, size) = (Gpu::new(world)?, world.rank(), world.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let (grid, signals) = (gpu.allocate::<u64>(SIDE * SIDE)?, gpu.allocate::<u64>(3)?);
    let initial = |rank: usize| {
        (0..SIDE * SIDE)
            .map(|at| (at + 1000 * rank) as u64)
            .collect::<Vec<_>>()
    };
    gpu.upload(grid.local(), &initial(rank))?;
    let [ghosts, edge] =
        [0, SIDE - 1].map(|column| Layout::new(column, [SIDE], [SIDE as isize]).unwrap());
    let (stream, [arrived, consumed, start]) = (gpu.stream()?, [0, 1, 2]);
    stream.wait_until(&signals, start, Compare::Ne, 0)?;
    for step in 1..=STEPS {
        stream.wait_until(&signals, consumed, Compare::Ge, step - 1)?;
        let (to, word) = (grid.at(next, &ghosts)?, signals.at(next, arrived)?);
        stream.put_signal(to, Part::new(grid.local(), &edge), word, Signal::Add(1))?;
        stream.wait_until(&signals, arrived, Compare::Gt, step - 1)?;
        stream.accumulate(
            grid.at(rank, &edge)?,
            step,
            Part::new(grid.local(), &ghosts),
        )?;
        stream.signal(signals.at(previous, consumed)?, Signal::Set(step))?;
    }
    world.barrier()?;
    assert_eq!(contents(&gpu, grid.local())?, initial(rank));
    world.barrier()?;
    world.put_value(signals.at(next, start)?, 1 << 40)?;
    stream.synchronize()?;

    let mut models: Vec<_> = (0..size).map(initial).collect();
    for step in 1..=STEPS {
        let before = models.clone();
        for (rank, model) in models.iter_mut().enumerate() {
            for row in (0..SIDE * SIDE).step_by(SIDE) {
                model[row] = before[(rank + size - 1) % size][row + SIDE - 1];
                model[row + SIDE - 1] += step * model[row];
            }
        }
    }
    assert_eq!(contents(&gpu, grid.local())?, models[rank]);
    Ok(())
}

/// With more waiting streams than a GPU has queues, the rank still serves others and does its own calls.
pub fn a_waiting_stream_holds_up_nothing_else(world: &Team) -> Result<()> {
    let (gpu, rank, size) = (Gpu::new(world)?, world.rank(), world.size());
    let (window, signals) = (gpu.allocate::<f32>(200_000)?, gpu.allocate::<u64>(2)?);
    let (dropped, buffer) = (gpu.allocate::<u8>(1)?, gpu.buffer::<f32>(200_000)?);
    let (on_host, streams) = (
        world.allocate::<u8>(1)?,
        (0..40).map(|_| gpu.stream()).collect::<Result<Vec<_>>>()?,
    );
    for stream in &streams {
        stream.wait_until(&signals, 0, Compare::Eq, 5)?;
        stream.signal(signals.at(rank, 1)?, Signal::Add(1))?;
    }
    world.barrier()?;
    let remote = window.at((rank + 1) % size, ..)?;
    world.accumulate(remote, 2.0, &vec![1.5; 200_000])?;
    world.get(remote, buffer.as_slice())?;
    assert!(
        contents(&gpu, buffer.as_slice())?
            .iter()
            .all(|&value| value == 3.0)
    );
    gpu.all_reduce(farspan::Op::Sum, &window, 0..10)?;
    drop((dropped, buffer, on_host));
    world.barrier()?;
    world.free(world.allocate::<u8>(1)?)?;
    assert_eq!(world.get_value(signals.at(rank, 1)?)?, 0);
    world.barrier()?;
    world.put_value(signals.at((rank + 1) % size, 0)?, 5)?;
    gpu.barrier()?;
    assert_eq!(contents(&gpu, signals.local())?, [5, 40]);
    Ok(())
}

pub fn barriers_order_the_streams(world: &Team) -> Result<()> {
    const ROUNDS: usize = 6;
    let (gpu, size) = (Gpu::new(world)?, world.size());
    let (total, seen, one) = (
        gpu.allocate::<u32>(1)?,
        gpu.buffer::<u32>(ROUNDS)?,
        filled(&gpu, &[1_u32])?,
    );
    let streams = [gpu.stream()?, gpu.stream()?];
    for round in 0..ROUNDS {
        if round % size == world.rank() {
            std::thread::sleep(std::time::Duration::from_millis(30));
        }
        let stream = &streams[round % 2];
        stream.barrier()?;
        stream.accumulate(total.at(0, 0)?, 1, one.as_slice())?;
        stream.barrier()?;
        stream.get(total.at(0, 0)?, seen.as_slice().slice(round)?)?;
        stream.barrier()?;
    }
    gpu.synchronize()?;
    assert!(
        contents(&gpu, seen.as_slice())?
            .into_iter()
            .eq((1..=ROUNDS).map(|round| (round * size) as u32))
    );
    Ok(())
}

pub fn the_programs_own_streams_and_memory_work(world: &Team) -> Result<()> {
    let (gpu, peer) = (Gpu::new(world)?, (world.rank() + 1) % world.size());
    let (window, mut address, mut handle) = (gpu.allocate::<u16>(2000)?, 0, null_mut());
    use_context(&gpu);
    // SAFETY: a context is current, and the memory and the stream outlive their uses.
    unsafe {
        sys::cuMemAlloc_v2(&mut address, 2000).result().unwrap();
        sys::cuStreamCreateWithPriority(&mut handle, 1, 0)
            .result()
            .unwrap();
        assert_refused(
            DeviceSlice::<u16>::from_raw(address, 1 << 30),
            "its allocation ends at",
        );
        assert_refused(DeviceSlice::<u16>::from_raw(address + 1, 1), "misaligned");
        assert_refused(
            DeviceSlice::<u8>::from_raw((&raw const peer).addr() as u64, 1),
            "not device memory",
        );
        let own = DeviceSlice::<u16>::from_raw(address, 1000)?;
        for (half, handle) in [handle, null_mut()].into_iter().enumerate() {
            let stream = gpu.stream_from_raw(handle.cast())?;
            sys::cuMemsetD8Async(address, 1 + half as u8, 2000, handle)
                .result()
                .unwrap();
            stream.put(window.at(peer, 1000 * half..1000 * half + 1000)?, own)?;
            sys::cuMemsetD8Async(address, 0xff, 2000, handle)
                .result()
                .unwrap();
            stream.synchronize()?;
        }
        sys::cuStreamDestroy_v2(handle).result().unwrap();
        gpu.barrier()?;
        sys::cuMemFree_v2(address).result().unwrap();
        if let Some(neighbour) = window.device_ptr(peer) {
            assert_eq!(
                contents(&gpu, DeviceSlice::<u16>::from_raw(neighbour + 1998, 2)?)?,
                [0x101, 0x202]
            );
        }
        sys::cuCtxPopCurrent_v2(&mut null_mut()).result().unwrap();
    }
    assert_eq!(
        window.device_ptr(peer).is_some(),
        world.node_of(peer)? == world.node_of(world.rank())?
    );
    assert_eq!(
        contents(&gpu, window.local())?,
        [[0x101; 1000], [0x202; 1000]].concat()
    );
    Ok(())
}

pub fn what_a_stream_cannot_do_is_refused(world: &Team) -> Result<()> {
    let (gpu, peer) = (Gpu::new(world)?, (world.rank() + 1) % world.size());
    let (on_device, on_host) = (gpu.allocate::<u64>(2)?, world.allocate::<u64>(2)?);
    let (stream, one) = (gpu.stream()?, filled(&gpu, &[1_u64])?);
    assert_refused(
        stream.put(on_host.at(peer, 0)?, one.as_slice()),
        "the remote side must be in a device window",
    );
    let word = on_host.at(peer, 1)?;
    assert_refused(
        stream.put_signal(on_device.at(peer, 0)?, one.as_slice(), word, Signal::Set(1)),
        "a signal must be in a device window",
    );
    for (compare, value) in [
        (Compare::Lt, 1),
        (Compare::Ne, 1),
        (Compare::Ge, 1 << 63),
        (Compare::Gt, u64::MAX),
    ] {
        assert_refused(
            stream.wait_until(&on_device, 0, compare, value),
            "a stream cannot wait for",
        );
    }
    assert_refused(
        stream.wait_until(&on_device, 2, Compare::Eq, 0),
        "out of bounds",
    );
    gpu.barrier()?;
    assert_eq!(contents(&gpu, on_device.local())?, [0, 0]);
    Ok(())
}

pub fn a_graph_replays_what_was_captured(world: &Team) -> Result<()> {
    let (gpu, rank) = (Gpu::new(world)?, world.rank());
    let (words, one, stream) = (
        gpu.allocate::<u64>(2)?,
        filled(&gpu, &[1_u64])?,
        gpu.stream()?,
    );
    let (handle, mut graph, mut executable) = (stream.as_raw().cast(), null_mut(), null_mut());
    use_context(&gpu);
    // SAFETY: a context is current, the stream is live, and the results are writable.
    unsafe {
        sys::cuStreamBeginCapture_v2(
            handle,
            sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
        )
        .result()
        .unwrap();
        stream.signal(words.at(rank, 1)?, Signal::Add(1))?;
        stream.wait_until(&words, 1, Compare::Ge, 1)?;
        for target in 0..world.size() {
            let outcome = stream.accumulate(words.at(target, 0)?, 1, one.as_slice());
            match words.device_ptr(target) {
                Some(_) => outcome?,
                None => assert_refused(outcome, "an operation on another node cannot be captured"),
            }
        }
        assert_refused(stream.barrier(), "a barrier cannot be captured");
        assert_refused(
            stream.synchronize(),
            "a wait for the stream cannot be captured",
        );
        // The library's own stream goes on meanwhile, for this rank and for others.
        assert_eq!(world.get_value(words.at((rank + 1) % world.size(), 0)?)?, 0);
        world.barrier()?;
        sys::cuStreamEndCapture(handle, &mut graph)
            .result()
            .unwrap();
        sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0)
            .result()
            .unwrap();
        (0..3).for_each(|_| sys::cuGraphLaunch(executable, handle).result().unwrap());
        sys::cuCtxPopCurrent_v2(&mut null_mut()).result().unwrap();
    }
    gpu.barrier()?;
    let neighbours = (0..world.size())
        .filter_map(|rank| words.device_ptr(rank))
        .count();
    assert_eq!(contents(&gpu, words.local())?, [3 * neighbours as u64, 3]);
    Ok(())
}

/// The driver blocks the caller while a stream's queue is full, and the work must go on meanwhile.
pub fn more_work_than_a_queue_holds_completes(world: &Team) -> Result<()> {
    const STEPS: u64 = 700;
    let (gpu, next) = (Gpu::new(world)?, (world.rank() + 1) % world.size());
    let (words, one, stream) = (
        gpu.allocate::<u64>(2)?,
        filled(&gpu, &[1_u64])?,
        gpu.stream()?,
    );
    for step in 1..=STEPS {
        stream.put_signal(
            words.at(next, 0)?,
            one.as_slice(),
            words.at(next, 1)?,
            Signal::Add(1),
        )?;
        stream.wait_until(&words, 1, Compare::Ge, step)?;
    }
    stream.synchronize()?;
    assert_eq!(contents(&gpu, words.local())?, [1, STEPS]);
    Ok(())
}
