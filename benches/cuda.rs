//! Transfers on a GPU, each against the driver's own copy in the same run.
//!
//!     cargo bench --features cuda --bench cuda [-- MIB]
//!
//! Two ranks share the first GPU. Rank 0 moves 256 MiB, or MIB, to or from rank 1. With
//! `FARSPAN_RANKS_PER_NODE=1` it compares device windows with host windows over the network instead.

use std::time::Instant;

use cudarc::driver::sys;
use farspan::cuda::{DeviceSlice, DeviceWindow, Gpu};
use farspan::{Compare, Complex64, Element, Layout, Options, Part, Result, Signal, bf16, f16};

/// The median seconds of a call, in batches that end with `finish`.
fn time(
    calls: u32,
    mut call: impl FnMut() -> Result<()>,
    finish: impl Fn() -> Result<()>,
) -> Result<f64> {
    let mut batch = || {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        finish().map(|()| start.elapsed().as_secs_f64() / f64::from(calls))
    };
    let mut seconds = (0..6)
        .map(|_| batch())
        .collect::<Result<Vec<_>>>()?
        .split_off(1);
    seconds.sort_by(f64::total_cmp);
    Ok(seconds[2])
}

fn report(case: &str, bytes: usize, seconds: f64, reference: f64) {
    println!(
        "{case:<48} {:>8.1} GB/s {:>6.2}",
        bytes as f64 / seconds / 1e9,
        reference / seconds
    );
}

struct Bench<'a> {
    gpu: &'a Gpu,
    /// Twice `bytes` on each rank.
    window: DeviceWindow<u8>,
    bytes: usize,
}

impl Bench<'_> {
    /// Rows of `row_bytes` with gaps as long as they are, from the element `first` on.
    fn rows<T>(&self, row_bytes: usize, first: usize) -> Result<Layout> {
        let row = row_bytes / size_of::<T>();
        Ok(Layout::new(
            first,
            [self.bytes / row_bytes, row],
            [2 * row as isize, 1],
        )?)
    }

    fn device_copy(&self) -> Result<f64> {
        let (stream, start) = (self.gpu.stream()?, self.window.local().device_ptr());
        let copy = || {
            // SAFETY: the two halves of the window are apart, and the stream is live.
            let status = unsafe {
                sys::cuMemcpyDtoDAsync_v2(
                    start + self.bytes as u64,
                    start,
                    self.bytes,
                    stream.as_raw().cast(),
                )
            };
            status.result().map_err(farspan::Error::other)
        };
        time(20, copy, || self.gpu.synchronize())
    }

    /// A put with `layout` on both sides.
    fn put<T: Element>(&self, case: &str, layout: &Layout) -> Result<()> {
        let (window, stream) = (self.window.cast::<T>(), self.gpu.stream()?);
        let (remote, local) = (window.at(1, layout)?, Part::new(window.local(), layout));
        let call = || stream.put(remote, local);
        let (reference, seconds) = (
            self.device_copy()?,
            time(20, call, || self.gpu.synchronize())?,
        );
        report(case, self.bytes, seconds, reference);
        Ok(())
    }

    fn accumulates<T: Element>(&self, value: T) -> Result<()> {
        let window = self.window.cast::<T>();
        // Adding zeros would change no word, and so skip the atomics.
        self.gpu
            .upload(window.local(), &vec![value; window.local().len()])?;
        for row_bytes in [256, self.bytes] {
            // Sums that have stopped growing would too, so the sign alternates.
            let (stream, layout, mut turn) = (self.gpu.stream()?, self.rows::<T>(row_bytes, 0)?, 0);
            let (remote, local) = (window.at(1, &layout)?, Part::new(window.local(), &layout));
            let mut negative = T::ONE;
            if !T::TYPE.is_integer() {
                bytemuck::bytes_of_mut(&mut negative)[align_of::<T>() - 1] ^= 0x80;
            }
            let call = || {
                turn += 1;
                stream.accumulate(remote, if turn % 2 == 0 { T::ONE } else { negative }, local)
            };
            let (reference, seconds) = (
                self.device_copy()?,
                time(20, call, || self.gpu.synchronize())?,
            );
            let shape = if row_bytes == self.bytes {
                "contiguous"
            } else {
                "rows of 256 B"
            };
            report(
                &format!("accumulate {}, {shape}", T::TYPE),
                self.bytes,
                seconds,
                reference,
            );
        }
        Ok(())
    }

    fn within_a_node(&self) -> Result<()> {
        let (world, bytes) = (self.gpu.team(), self.bytes);
        println!("Bandwidth, and its ratio to that of a contiguous cuMemcpyDtoD");
        for row_bytes in [8, 64, 256, 1024, 65536, bytes] {
            self.put::<f64>(
                &format!("put, rows of {row_bytes} B"),
                &self.rows::<f64>(row_bytes, 0)?,
            )?;
        }
        self.put::<f64>("put, rows of 256 B at odd f64", &self.rows::<f64>(256, 1)?)?;
        self.put::<f32>("put, rows of 256 B at odd f32", &self.rows::<f32>(256, 1)?)?;
        self.put::<f16>("put, rows of 256 B at odd f16", &self.rows::<f16>(256, 1)?)?;
        let planes = Layout::new(0, [bytes / 16384, 8, 8, 32], [4096, 448, 48, 1])?;
        self.put::<f64>("put, rows of 256 B in 3 levels", &planes)?;
        let (window, rows) = (self.window.cast::<f64>(), self.rows::<f64>(256, 0)?);
        let (remote, local) = (window.at(1, &rows)?, Part::new(window.local(), &rows));
        report(
            "blocking get, rows of 256 B",
            bytes,
            time(20, || world.get(remote, local), || Ok(()))?,
            self.device_copy()?,
        );
        self.accumulates(1.0_f64)?;
        self.accumulates(1.0_f32)?;
        self.accumulates(Complex64::new(1.0, 2.0))?;
        self.accumulates(1_i32)?;
        self.accumulates(f16::ONE)?;
        self.accumulates(bf16::ONE)?;

        println!(
            "Bandwidth, and its ratio to that of a contiguous cuMemcpyHtoD or DtoH of pageable memory"
        );
        let (mut host, start) = (vec![1.0_f64; bytes / 8], window.local().device_ptr());
        let checked = |status: sys::CUresult| status.result().map_err(farspan::Error::other);
        // SAFETY: both sides have `bytes`.
        let upload = time(
            2,
            || checked(unsafe { sys::cuMemcpyHtoD_v2(start, host.as_ptr().cast(), bytes) }),
            || self.gpu.synchronize(),
        )?;
        // SAFETY: both sides have `bytes`.
        let download = time(
            2,
            || checked(unsafe { sys::cuMemcpyDtoH_v2(host.as_mut_ptr().cast(), start, bytes) }),
            || Ok(()),
        )?;
        report(
            "put from the host, rows of 256 B",
            bytes,
            time(2, || world.put(remote, &host), || Ok(()))?,
            upload,
        );
        report(
            "accumulate from the host, rows of 256 B",
            bytes,
            time(2, || world.accumulate(remote, 2.0, &host), || Ok(()))?,
            upload,
        );
        report(
            "get to the host, rows of 256 B",
            bytes,
            time(2, || world.get(remote, &mut host), || Ok(()))?,
            download,
        );
        Ok(())
    }

    fn between_nodes(&self, on_host: &farspan::Window<u8>) -> Result<()> {
        println!("Bandwidth between device memory, and its ratio to that between host memory");
        let (world, bytes, mut host) = (self.gpu.team(), self.bytes, vec![1_u8; self.bytes]);
        let (local, fence): (DeviceSlice<u8>, _) =
            (self.window.local().slice(..bytes)?, || world.fence(1));
        for row_bytes in [256, bytes] {
            let rows = self.rows::<u8>(row_bytes, 0)?;
            let (device, reference) = (self.window.at(1, &rows)?, on_host.at(1, &rows)?);
            let puts = [
                time(1, || world.put(device, local), fence)?,
                time(1, || world.put(reference, &host), fence)?,
            ];
            report(
                &format!("put, rows of {row_bytes} B"),
                bytes,
                puts[0],
                puts[1],
            );
            let gets = [
                time(1, || world.get(device, local), fence)?,
                time(1, || world.get(reference, &mut host), fence)?,
            ];
            report(
                &format!("get, rows of {row_bytes} B"),
                bytes,
                gets[0],
                gets[1],
            );
        }
        Ok(())
    }

    /// Collective.
    fn latencies(&self) -> Result<()> {
        let (world, signals, stream) = (
            self.gpu.team(),
            self.gpu.allocate::<u64>(1)?,
            self.gpu.stream()?,
        );
        let (peer, word, mut step) = (1 - world.rank(), self.window.local().slice(8..16)?, 0);
        if world.rank() == 0 {
            let seconds = time(100, || world.get(self.window.at(1, ..8)?, word), || Ok(()))?;
            println!("{:<48} {:>8.1} us", "blocking get of 8 B", seconds * 1e6);
        }
        world.barrier()?;
        let exchange = || {
            step += 1;
            stream.put_signal(
                self.window.at(peer, ..8)?,
                word,
                signals.at(peer, 0)?,
                Signal::Set(step),
            )?;
            stream.wait_until(&signals, 0, Compare::Ge, step)
        };
        let seconds = time(50, exchange, || stream.synchronize())?;
        if world.rank() == 0 {
            println!(
                "{:<48} {:>8.1} us",
                "halo step on streams, two ranks on one GPU",
                seconds * 1e6
            );
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let bytes = std::env::args()
        .find_map(|word| word.parse::<usize>().ok())
        .unwrap_or(256)
        << 20;
    Options::from_env()?.ranks(2).run(|world| {
        let (gpu, mut context) = (&Gpu::with_ordinal(world, 0)?, std::ptr::null_mut());
        // SAFETY: the driver is initialized, and the result is writable.
        unsafe {
            sys::cuDevicePrimaryCtxRetain(&mut context, 0)
                .result()
                .and_then(|()| sys::cuCtxPushCurrent_v2(context).result())
        }
        .map_err(farspan::Error::other)?;
        let bench = Bench {
            gpu,
            window: gpu.allocate(2 * bytes)?,
            bytes,
        };
        let is_one_node = world.node_of(1)? == 0;
        let on_host = world.allocate(if is_one_node { 0 } else { 2 * bytes })?;
        match world.rank() {
            0 if is_one_node => bench.within_a_node()?,
            0 => bench.between_nodes(&on_host)?,
            _ => {}
        }
        bench.latencies()
    })
}
