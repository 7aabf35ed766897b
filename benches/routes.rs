//! Put, get and accumulate on the shared-memory and TCP routes, beside a plain loop in the same
//! run; permuted axes beside a transposition by hand; then how the rate grows with threads, and what a huge transfer needs in buffers.
//!
//! `cargo bench --bench routes [-- FILTER]`. Rank 0 acts on rank 1, and writes include a fence.

use std::hint::black_box;
use std::time::{Duration, Instant};

use farspan::{Layout, Operation, Options, Rdma, Result, Team};

const WINDOW: usize = 8 << 20;

/// A name, and the shape and strides on the remote side, in doubles.
const SHAPES: [(&str, [usize; 4], [isize; 4]); 9] = [
    ("8B", [1, 1, 1, 1], [0, 0, 0, 1]),
    ("4KiB", [1, 1, 1, 512], [0, 0, 0, 1]),
    ("1MiB", [1, 1, 1, 1 << 17], [0, 0, 0, 1]),
    ("64MiB", [1, 1, 1, WINDOW], [0, 0, 0, 1]),
    ("2d_8Bx4096", [1, 1, 4096, 1], [0, 0, 8, 1]),
    ("2d_64Bx1024", [1, 1, 1024, 8], [0, 0, 32, 1]),
    ("2d_1KiBx128", [1, 1, 128, 128], [0, 0, 256, 1]),
    ("4d_tile16of32", [16, 16, 16, 16], [32_768, 1024, 32, 1]),
    ("3level_contig", [8, 8, 16, 8], [1024, 128, 8, 1]),
];

/// Nanoseconds for each call: the median of seven batches.
fn time(mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let (mut calls, mut samples) = (1, Vec::new());
    while samples.len() < 7 {
        let start = Instant::now();
        (0..calls).try_for_each(|_| call())?;
        match start.elapsed() {
            short if short < Duration::from_millis(4) && samples.is_empty() => calls *= 2,
            long => samples.push(long.as_nanos() as f64 / f64::from(calls)),
        }
    }
    samples.sort_by(f64::total_cmp);
    Ok(samples[3])
}

#[inline(always)]
fn plain_rows(
    layout: &Layout,
    row: usize,
    near: &mut [f64],
    far: &mut [f64],
    each: impl Fn(&mut [f64], &mut [f64]),
) {
    let (shape, strides) = (layout.shape(), layout.strides());
    let mut planes = near[..layout.len()].chunks_exact_mut(shape[2] * row);
    for outer in 0..shape[0] {
        for inner in 0..shape[1] {
            let plane = &mut far[outer * strides[0] as usize + inner * strides[1] as usize..];
            let rows = planes
                .next()
                .unwrap()
                .chunks_exact_mut(row)
                .zip(plane.chunks_exact_mut(strides[2] as usize));
            rows.for_each(|(near, far)| each(near, &mut far[..row]));
        }
    }
}

/// Each short row length gets a loop of its own, as in a program written for one shape.
#[inline(always)]
fn plain(
    layout: &Layout,
    near: &mut [f64],
    far: &mut [f64],
    each: impl Fn(&mut [f64], &mut [f64]),
) {
    match layout.shape()[3] {
        _ if layout.span().len() == layout.len() => {
            each(&mut near[..layout.len()], &mut far[..layout.len()])
        }
        1 => plain_rows(layout, 1, near, far, each),
        8 => plain_rows(layout, 8, near, far, each),
        16 => plain_rows(layout, 16, near, far, each),
        row => plain_rows(layout, row, near, far, each),
    }
}

fn shapes(world: &Team, filter: &str) -> Result<()> {
    let window = world.allocate::<f64>(if world.rank() == 1 { WINDOW } else { 0 })?;
    if world.rank() == 0 {
        // Aligned to pages, like the window.
        let mut memory = vec![1.0; 2 * WINDOW + 512];
        let skip = memory.as_ptr().align_offset(4096);
        let (near, far) = memory[skip..].split_at_mut(WINDOW);
        for (name, shape, strides) in SHAPES.into_iter().filter(|shape| shape.0.contains(filter)) {
            let layout = Layout::new(0, shape, strides)?;
            let (remote, len) = (window.at(1, &layout)?, layout.len());
            for operation in [Operation::Put, Operation::Get, Operation::Accumulate] {
                let ours = time(|| match operation {
                    Operation::Put => world
                        .put(remote, &near[..len])
                        .and_then(|()| world.fence(1)),
                    Operation::Get => world.get(remote, &mut near[..len]),
                    _ => world
                        .accumulate(remote, 2.0, &near[..len])
                        .and_then(|()| world.fence(1)),
                })?;
                let limit = time(|| {
                    let (near, far) = black_box((&mut *near, &mut *far));
                    match operation {
                        Operation::Put => {
                            plain(&layout, near, far, |near, far| far.copy_from_slice(near))
                        }
                        Operation::Get => {
                            plain(&layout, near, far, |near, far| near.copy_from_slice(far))
                        }
                        _ => plain(&layout, near, far, |near, far| {
                            far.iter_mut().zip(near).for_each(|(y, x)| *y += 2.0 * *x)
                        }),
                    }
                    Ok(())
                })?;
                let route = world.explain(operation, remote, &near[..len])?.route;
                let case = format!("{operation:?} {name}");
                println!(
                    "{route:8}{case:28}{ours:14.1} ns {:10.2} x plain loop",
                    ours / limit
                );
            }
        }
    }
    world.barrier()
}

/// A 30⁴ tile whose axes lie in another order at the target, beside transposing it first by hand.
fn permuted(world: &Team) -> Result<()> {
    const N: usize = 30;
    const LEN: usize = N.pow(4);
    let window = world.allocate::<f64>(world.rank() * LEN)?;
    let (tile, mut transposed) = (vec![1.0; LEN], vec![0.0; LEN]);
    let orders = [[3, 2, 1, 0], [0, 1, 3, 2], [2, 3, 0, 1], [1, 0, 2, 3]];
    for order in orders.into_iter().filter(|_| world.rank() == 0) {
        // The target's axis `k` is the tile's axis `order[k]`.
        let (mut strides, steps) = ([0; 4], order.map(|axis| N.pow(3 - axis as u32)));
        (0..4).for_each(|k| strides[order[k]] = N.pow(3 - k as u32) as isize);
        let layout = Layout::new(0, [N; 4], strides)?;
        let (remote, whole) = (window.at(1, &layout)?, window.at(1, ..)?);
        for operation in [Operation::Put, Operation::Accumulate] {
            let write = |remote, values: &[f64]| {
                match operation {
                    Operation::Put => world.put(remote, values),
                    _ => world.accumulate(remote, 2.0, values),
                }?;
                world.fence(1)
            };
            let ours = time(|| write(remote, &tile))?;
            let by_hand = time(|| {
                for (at, row) in transposed.chunks_exact_mut(N).enumerate() {
                    let first = at / N / N * steps[0] + at / N % N * steps[1] + at % N * steps[2];
                    let from = tile[first..].iter().step_by(steps[3]);
                    row.iter_mut().zip(from).for_each(|(to, from)| *to = *from);
                }
                write(whole, &transposed)
            })?;
            let route = world.explain(operation, remote, &tile)?.route;
            let (case, ratio) = (format!("{operation:?} {order:?}"), ours / by_hand);
            println!("{route:8}{case:28}{ours:14.1} ns {ratio:10.2} x transposing by hand");
        }
    }
    world.barrier()
}

/// Rank 1 sleeps in the barrier, so both cores are free for rank 0's threads.
fn threads(world: &Team) -> Result<()> {
    const ROUNDS: usize = 5_000_000;
    let window = world.allocate::<u64>(1 << 16)?;
    let work = |thread: usize| {
        let context = world.new_context();
        (0..ROUNDS).try_for_each(|round| {
            let word = window.at(1, (thread << 15) + black_box(round) % 512)?;
            context.put_value(word, context.get_value(word)? + 1)?;
            context.accumulate(word, 1, &[1])
        })
    };
    let rate = |count: usize| {
        let start = Instant::now();
        std::thread::scope(|threads| {
            (0..count).for_each(|thread| drop(threads.spawn(move || work(thread).unwrap())))
        });
        (3 * count * ROUNDS) as f64 / start.elapsed().as_secs_f64()
    };
    if world.rank() == 0 {
        let [one, two] = [1, 2].map(|count| (0..5).map(|_| rate(count)).fold(0.0, f64::max));
        println!(
            "threads: one makes {:.0} million 8-byte operations a second, two {:.2} times that",
            one / 1e6,
            two / one
        );
    }
    world.barrier()
}

fn peak_resident_kib() -> Result<usize> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))
        .unwrap_or_default();
    peak.trim_end_matches("kB")
        .trim()
        .parse()
        .map_err(farspan::Error::other)
}

fn buffers(world: &Team) -> Result<()> {
    let layout = Layout::new(0, [1 << 20, 128], [129, 1])?;
    let window = world.allocate::<f64>(world.rank() * layout.span().len())?;
    let mut values = vec![1.0; (1 - world.rank()) * layout.len()];
    world.barrier()?;
    let before = peak_resident_kib()?;
    if world.rank() == 0 {
        world.put(window.at(1, &layout)?, &values)?;
        world.accumulate(window.at(1, &layout)?, 1.0, &values)?;
        world.get(window.at(1, &layout)?, &mut values)?;
        assert!(values.iter().all(|&value| value == 2.0));
    }
    world.barrier()?;
    println!(
        "buffers: 1 GiB strided transfers raised rank {}'s peak memory by {} KiB",
        world.rank(),
        peak_resident_kib()? - before
    );
    Ok(())
}

fn main() -> Result<()> {
    let filter = std::env::args()
        .skip(1)
        .find(|argument| !argument.starts_with('-'))
        .unwrap_or_default();
    let one_node = Options::from_env()?.ranks(2);
    let two_nodes = one_node.clone().ranks_per_node(1).rdma(Rdma::Off);
    one_node.clone().run(|world| shapes(world, &filter))?;
    two_nodes.clone().run(|world| shapes(world, &filter))?;
    if "permuted".contains(&filter) {
        one_node.clone().run(permuted)?;
        two_nodes.clone().run(permuted)?;
    }
    if "threads".contains(&filter) {
        one_node.run(threads)?;
    }
    if "buffers".contains(&filter) {
        two_nodes.run(buffers)?;
    }
    Ok(())
}
