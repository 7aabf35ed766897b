//! When device memory is freed, and when it is not.

use farspan::cuda::{DeviceSlice, Gpu};
use farspan::{Compare, Error, Result, Team};

use crate::{assert_refused, contents, filled};

fn is_mapped(address: u64) -> bool {
    // SAFETY: the slice is not used.
    unsafe { DeviceSlice::<u8>::from_raw(address, 1) }.is_ok()
}

/// A stream copies through a buffer and a window that every rank has dropped by then.
pub fn memory_outlasts_the_work_on_streams(world: &Team) -> Result<()> {
    let (gpu, peer) = (Gpu::new(world)?, (world.rank() + 1) % world.size());
    let (start, window) = (gpu.allocate::<u64>(1)?, gpu.allocate::<u32>(1000)?);
    let (source, result, stream) = (
        filled(&gpu, &[7_u32; 1000])?,
        gpu.buffer::<u32>(1000)?,
        gpu.stream()?,
    );
    let addresses = [source.as_slice().device_ptr(), window.local().device_ptr()];
    stream.wait_until(&start, 0, Compare::Eq, 1)?;
    stream.put(window.at(peer, ..)?, source.as_slice())?;
    stream.get(window.at(peer, ..)?, result.as_slice())?;
    drop((source, window, stream));
    (0..2).try_for_each(|_| world.barrier())?;
    assert_eq!(addresses.map(is_mapped), [true; 2]);
    world.put_value(start.at(world.rank(), 0)?, 1)?;
    gpu.free(start)?;
    assert_eq!(addresses.map(is_mapped), [false; 2]);
    assert_eq!(contents(&gpu, result.as_slice())?, [7; 1000]);
    Ok(())
}

pub fn freed_and_dropped_windows_return_their_memory(world: &Team) -> Result<()> {
    let gpu = Gpu::new(world)?;
    for frees in [true, false] {
        let window = gpu.allocate::<u8>(3 << 20)?;
        assert!(
            contents(&gpu, window.local())?
                .iter()
                .all(|&byte| byte == 0)
        );
        gpu.upload(window.local(), &vec![1; 3 << 20])?;
        let addresses: Vec<_> = (0..world.size())
            .filter_map(|rank| window.device_ptr(rank))
            .collect();
        assert!(!addresses.is_empty() && addresses.iter().copied().all(is_mapped));
        if frees {
            gpu.free(window)?;
        } else {
            drop(window);
            gpu.allocate::<u8>(0)?;
        }
        assert!(!addresses.into_iter().any(is_mapped));
    }
    let address = gpu.buffer::<u8>(3 << 20)?.as_slice().device_ptr();
    assert!(!is_mapped(address));
    Ok(())
}

/// Rank 0 serves the first node, and is not in the team.
pub fn a_server_reaches_the_windows_of_other_teams(world: &Team) -> Result<()> {
    let mut kept = None;
    if let Some(team) = world.split((world.rank() != 0).then_some(0), 0)? {
        let gpu = Gpu::new(&team)?;
        let window = gpu.allocate::<i32>(100)?;
        team.accumulate(window.at(0, ..)?, 2, &[1; 100])?;
        gpu.barrier()?;
        assert_eq!(team.get_value(window.at(0, 99)?)?, 2 * team.size() as i32);
        let address = window.local().device_ptr();
        gpu.free(window)?;
        kept = Some((gpu, address));
    }
    (0..3).try_for_each(|_| world.barrier())?;
    if let Some((gpu, address)) = kept {
        gpu.allocate::<u8>(0)?;
        assert!(!is_mapped(address));
    }
    Ok(())
}

pub fn an_impossible_request_fails_everywhere(world: &Team) -> Result<()> {
    let gpu = Gpu::new(world)?;
    let (mut free, mut total) = (0, 0);
    crate::streams::use_context(&gpu);
    // SAFETY: a context is current, and the results are writable.
    unsafe {
        cudarc::driver::sys::cuMemGetInfo_v2(&mut free, &mut total)
            .result()
            .unwrap();
        cudarc::driver::sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut())
            .result()
            .unwrap();
    }
    // The first is refused by the driver, and the others before it is asked.
    for len in [(total >> 21 << 21) / 8, 1 << 50, usize::MAX] {
        let outcome = gpu.allocate::<u64>(if world.rank() == 1 { len } else { 10 });
        assert!(matches!(outcome, Err(Error::OutOfMemory(_))), "{outcome:?}");
        assert_refused(outcome, "on rank 1, GPU ");
    }
    assert_refused(
        gpu.buffer::<u64>(1 << 50),
        "was asked for 9007199254740992 bytes",
    );
    assert_eq!(contents(&gpu, gpu.allocate::<u64>(2)?.local())?, [0, 0]);
    Ok(())
}

/// By then a neighbour may free its part at any time.
pub fn nothing_is_mapped_after_the_end() {
    let main = |world: &Team| {
        crate::support::assert_world(world);
        Ok((Gpu::new(world)?.allocate::<f32>(1024)?, 1 - world.rank()))
    };
    let (window, peer) = farspan::run(main).unwrap();
    assert_eq!(window.device_ptr(peer), None);
}
