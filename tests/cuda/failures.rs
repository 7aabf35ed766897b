//! A missing, old or failed GPU gives an error that names the cause, and never a hang.

use std::ptr::null_mut;

use cudarc::driver::sys;
use farspan::cuda::{DeviceSlice, Gpu};
use farspan::{Compare, Error, Result, Signal, Team};

use crate::support::{Job, Suite};
use crate::{assert_refused, cases, contents, filled};

pub fn suites() -> Vec<Suite> {
    let mut suites = vec![
        Suite::cases("no_gpu", &[2], cases![no_gpu_is_named])
            .with("CUDA_VISIBLE_DEVICES", "")
            .with("FARSPAN_TEST_GPUS", "0")
            .only_on(&["shm"]),
        Suite::cases("failed_kernel", &[2], cases![a_failed_kernel_is_named])
            .judged_by(|job| ends_with(job, &["rank 1: ", "CUDA_ERROR_"])),
        Suite::cases(
            "failed_server",
            &[2],
            cases![a_servers_failed_gpu_ends_the_job],
        )
        .only_on(&["tcp"])
        .judged_by(|job| ends_with(job, &["rank 1: the connection ", "CUDA_ERROR_"])),
        Suite::cases("stuck_stream", &[2], cases![a_stuck_stream_times_out])
            .with("FARSPAN_TIMEOUT", "8")
            .only_on(&["shm"])
            .judged_by(|job| ends_with(job, &["timed out after 8s", "GPU"])),
        Suite::cases("slow_stream", &[2], cases![a_slow_stream_is_no_time_out])
            .with("FARSPAN_TIMEOUT", "8")
            .only_on(&["tcp"]),
        Suite::cases(
            "early_error",
            &[2],
            cases![an_error_is_reported_while_a_stream_waits],
        )
        .judged_by(|job| ends_with(job, &["rank 1: the program's own error"])),
    ];
    // No machine with a GPU can be made to show these.
    if std::env::var_os("FARSPAN_TEST_STAND_IN").is_some() {
        let two_gpus = |suite: Suite, link| {
            suite
                .with("FARSPAN_TEST_GPUS", "2")
                .with("FARSPAN_TEST_GPU_LINK", link)
        };
        suites.extend([
            Suite::cases("no_driver", &[2], cases![no_driver_is_named])
                .with("LD_LIBRARY_PATH", "")
                .only_on(&["shm"]),
            Suite::cases("old_driver", &[2], cases![an_old_driver_is_named])
                .with("FARSPAN_TEST_CUDA", "11080")
                .only_on(&["shm"]),
            two_gpus(
                Suite::cases("pcie", &[2], cases![peers_without_atomics_only_copy]),
                "pcie",
            )
            .only_on(&["shm"]),
            two_gpus(
                Suite::cases(
                    "no_peers",
                    &[2],
                    cases![gpus_without_peer_access_need_nodes_of_their_own],
                ),
                "none",
            ),
            two_gpus(
                Suite::cases("two_gpus", &[2], cases![a_rank_may_use_two_gpus]),
                "nvlink",
            ),
        ]);
    }
    suites
}

/// A failed assertion would end the job too, and name what it expected.
fn ends_with(job: Job, phrases: &[&str]) {
    let outcome = job.run();
    outcome.assert_failed(phrases);
    assert!(!outcome.stderr.contains("panicked"), "{outcome}");
}

fn is_named(world: &Team, phrase: &str) -> Result<()> {
    let outcome = Gpu::new(world);
    assert!(matches!(outcome, Err(Error::Device(_))), "{outcome:?}");
    assert_refused(outcome, phrase);
    world.barrier()
}

fn no_gpu_is_named(world: &Team) -> Result<()> {
    is_named(world, "CUDA_ERROR_NO_DEVICE")
}

fn no_driver_is_named(world: &Team) -> Result<()> {
    // SAFETY: a driver's initializers ask nothing of their caller.
    let has_real_driver = unsafe { libloading::Library::new("libcuda.so.1") }.is_ok();
    assert!(
        !has_real_driver,
        "this machine has a driver: run the tests with scripts/gpu-check"
    );
    is_named(world, "the NVIDIA driver is not installed: ")
}

fn an_old_driver_is_named(world: &Team) -> Result<()> {
    is_named(world, "is for CUDA 11.8, but 12.0 or later is needed")
}

fn fail_a_kernel(gpu: &Gpu) {
    const PTX: &std::ffi::CStr = c".version 7.0
.target sm_70
.address_size 64
.visible .entry fail(.param .align 8 .b8 fail_param_0[8]) { trap; }";
    let (mut module, mut function, mut parameter) = (null_mut(), null_mut(), 0_u64);
    crate::streams::use_context(gpu);
    // SAFETY: a context is current, the results are writable, and the kernel has one parameter.
    unsafe {
        sys::cuModuleLoadData(&mut module, PTX.as_ptr().cast())
            .result()
            .unwrap();
        sys::cuModuleGetFunction(&mut function, module, c"fail".as_ptr())
            .result()
            .unwrap();
        let parameters = &mut (&raw mut parameter).cast();
        sys::cuLaunchKernel(
            function,
            1,
            1,
            1,
            1,
            1,
            1,
            0,
            null_mut(),
            parameters,
            null_mut(),
        )
        .result()
        .unwrap();
    }
    assert_refused(gpu.synchronize(), "CUDA_ERROR_");
}

fn a_failed_kernel_is_named(world: &Team) -> Result<()> {
    let gpu = Gpu::new(world)?;
    let (window, stream) = (gpu.allocate::<f64>(8)?, gpu.stream()?);
    if world.rank() == 1 {
        let buffer = gpu.buffer::<u8>(1)?;
        fail_a_kernel(&gpu);
        // SAFETY: the slice is not used.
        let found = unsafe { DeviceSlice::<u8>::from_raw(buffer.as_slice().device_ptr(), 1) };
        assert!(!found.is_err_and(|error| error.to_string().contains("not device memory")));
        drop(buffer);
        assert_refused(stream.synchronize(), "CUDA_ERROR_");
        assert_refused(contents(&gpu, window.local()), "CUDA_ERROR_");
    }
    assert_refused(gpu.barrier(), "GPU error: on rank 1, ");
    // The end of the job reports it again, since this rank's results may be lost.
    Ok(())
}

fn a_servers_failed_gpu_ends_the_job(world: &Team) -> Result<()> {
    let gpu = Gpu::new(world)?;
    let window = gpu.allocate::<f64>(8)?;
    if world.rank() == 1 {
        fail_a_kernel(&gpu);
    }
    world.barrier()?;
    if world.rank() == 0 {
        assert_refused(world.get_value(window.at(1, 0)?), "failed");
    }
    // Neither rank reports it, so that only the server can.
    std::thread::sleep(std::time::Duration::from_secs(600));
    Ok(())
}

fn a_stuck_stream_times_out(world: &Team) -> Result<()> {
    let gpu = Gpu::new(world)?;
    gpu.stream()?
        .wait_until(&gpu.allocate(1)?, 0, Compare::Eq, 1)
}

/// Only the library's own thread waits meanwhile, for the stream to reach a put to another node.
fn a_slow_stream_is_no_time_out(world: &Team) -> Result<()> {
    let gpu = Gpu::new(world)?;
    let (window, stream) = (gpu.allocate::<u64>(2)?, gpu.stream()?);
    let (rank, first) = (world.rank(), window.local().slice(..1)?);
    stream.wait_until(&window, 0, Compare::Eq, 5)?;
    stream.put(window.at(1 - rank, 1)?, first)?;
    std::thread::sleep(std::time::Duration::from_secs(9));
    world.put_value(window.at(rank, 0)?, 5)?;
    stream.synchronize()?;
    assert_eq!(world.get_value(window.at(1 - rank, 1)?)?, 5);
    Ok(())
}

/// Dropping the window, the buffer and the stream must not wait for the signal.
fn an_error_is_reported_while_a_stream_waits(world: &Team) -> Result<()> {
    let gpu = Gpu::new(world)?;
    let (window, buffer, stream) = (
        gpu.allocate::<u64>(2)?,
        gpu.buffer::<u64>(1)?,
        gpu.stream()?,
    );
    stream.wait_until(&window, 0, Compare::Eq, 1)?;
    stream.put(window.at(1 - world.rank(), 1)?, buffer.as_slice())?;
    match world.rank() {
        1 => Err(Error::other("the program's own error")),
        _ => stream.synchronize(),
    }
}

fn peers_without_atomics_only_copy(world: &Team) -> Result<()> {
    let (gpu, peer) = (Gpu::new(world)?, 1 - world.rank());
    assert_eq!(gpu.ordinal(), world.rank());
    let (window, one, stream) = (
        gpu.allocate::<u64>(3)?,
        filled(&gpu, &[1_u64])?,
        gpu.stream()?,
    );
    let (to, word, one) = (window.at(peer, 0)?, window.at(peer, 1)?, one.as_slice());
    for outcome in [
        world.accumulate(to, 1, &[1]),
        world.put_signal(to, one, word, Signal::Add(1)),
        world.fetch_add(word, 1).map(drop),
        stream.accumulate(to, 1, one),
        stream.put_signal(to, one, word, Signal::Add(1)),
    ] {
        assert_refused(outcome, "has no atomics on the memory of the target's GPU");
    }
    gpu.barrier()?;
    assert_eq!(contents(&gpu, window.local())?, [0; 3]);
    stream.barrier()?;
    stream.put_signal(to, one, word, Signal::Set(4))?;
    stream.accumulate(window.at(world.rank(), 2)?, 3, one)?;
    stream.barrier()?;
    stream.synchronize()?;
    gpu.all_reduce(farspan::Op::Sum, &window, 0..3)?;
    assert_eq!(contents(&gpu, window.local())?, [2, 8, 6]);
    Ok(())
}

fn gpus_without_peer_access_need_nodes_of_their_own(world: &Team) -> Result<()> {
    if world.node_of(1)? == 0 {
        return is_named(world, "set FARSPAN_RANKS_PER_NODE=1");
    }
    let gpu = Gpu::new(world)?;
    let window = gpu.allocate::<f32>(1)?;
    world.accumulate(window.at(0, 0)?, 2.0, &[1.0])?;
    gpu.barrier()?;
    assert_eq!(world.get_value(window.at(0, 0)?)?, 4.0);
    Ok(())
}

fn a_rank_may_use_two_gpus(world: &Team) -> Result<()> {
    let (first, second) = (Gpu::with_ordinal(world, 0)?, Gpu::with_ordinal(world, 1)?);
    let values = crate::random_bits::<u32>(&mut fastrand::Rng::with_seed(1), 300_001);
    let (window, buffer) = (
        first.allocate::<u32>(values.len())?,
        filled(&second, &values)?,
    );
    let remote = window.at(1 - world.rank(), ..)?;
    assert_refused(
        first.stream()?.put(remote, buffer.as_slice()),
        "the stream is on GPU 0, but the local side is for GPU 1",
    );
    let foreign = second.stream()?;
    // SAFETY: the stream outlives the call.
    assert_refused(
        unsafe { first.stream_from_raw(foreign.as_raw()) },
        "primary context of GPU 0",
    );
    world.put(remote, buffer.as_slice())?;
    world.accumulate(remote, 1, buffer.as_slice())?;
    world.get(remote, buffer.as_slice())?;
    assert!(
        contents(&second, buffer.as_slice())?
            .into_iter()
            .eq(values.iter().map(|value| value.wrapping_mul(2)))
    );
    Ok(())
}
