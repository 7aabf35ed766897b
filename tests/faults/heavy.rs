//! Transfers of 5 GiB, which need 11 GiB of memory, and jobs of 128 ranks.

use farspan::{Layout, Op, Operation, Part, Result, Team};
use rustix::process::Resource;

use crate::check::{self, Check};

pub fn checks() -> Vec<Check> {
    let five_gib = |name, program| Check::new(name, 2, &["shm", "tcp"], program);
    vec![
        Check::new("128_ranks::as_1_node", 128, &["shm"], crowd),
        Check::new("128_ranks::as_32_nodes", 128, &["tcp"], crowd)
            .with("FARSPAN_RANKS_PER_NODE", "4"),
        five_gib("5_gib::strided", || run(|world| transfers(world, 8))),
        five_gib("5_gib::collapsed", || run(|world| transfers(world, 0))),
    ]
}

/// If the machine runs out of memory after all, these processes are the ones to go.
fn run(main: impl FnOnce(&Team) -> Result<()>) {
    std::fs::write("/proc/self/oom_score_adj", "1000").expect("a higher score");
    check::run(main);
}

fn crowd() {
    let count = std::env::var("FARSPAN_TEST_ALLOCATIONS");
    let count: usize = count.map_or(2000, |text| text.parse().expect("a number"));
    check::set_limit(Resource::Nofile, 1024, 1024);
    run(|world| {
        let (me, size) = (world.rank(), world.size());
        let windows = (0..count).map(|_| world.allocate::<u64>(1));
        let windows = windows.collect::<Result<Vec<_>>>()?;
        // Every rank reaches every other, and so every node.
        let writes = (0..count.max(size)).map(|step| (step % count, step % size));
        let mut expected = vec![0; count];
        for (window, shift) in writes {
            let value = |writer: usize| (window * size + writer) as u64;
            world.accumulate(windows[window].at((me + shift) % size, 0)?, 1, &[value(me)])?;
            expected[window] += value((me + size - shift) % size);
        }
        world.barrier()?;
        for (window, expected) in windows.iter().zip(expected) {
            assert_eq!(world.get_value(window.at(me, 0)?)?, expected);
        }
        let mut most = [check::descriptors().len() as u64];
        world.all_reduce_in_place(Op::Max, &mut most)?;
        assert!(most[0] < 256, "a rank has {most:?} descriptors");
        Ok(())
    });
}

const ROW: usize = 4096;
const ROWS: usize = (5 << 30) / ROW;

type Visit<'a> = &'a mut dyn FnMut(&[u8]);

/// Row `index` of the data, times `scale`. Rows differ, so a misplaced one shows.
fn rows(scale: u8) -> impl FnMut(usize, Visit) {
    let mut row: Vec<u8> = (0..ROW)
        .map(|at| (at as u8 | 1).wrapping_mul(scale))
        .collect();
    move |index, visit| {
        let number = (index as u32).to_le_bytes();
        row[..4].copy_from_slice(&number.map(|byte| byte.wrapping_mul(scale)));
        visit(&row);
    }
}

fn assert_rows(memory: &[u8], stride: usize, scale: u8) {
    let mut rows = rows(scale);
    assert_eq!(memory.len(), ROWS * stride);
    for (index, got) in memory.chunks(stride).enumerate() {
        let (got, gap) = got.split_at(ROW);
        rows(index, &mut |row| assert!(got == row, "row {index}"));
        assert!(gap.iter().all(|&byte| byte == 0), "the gap after {index}");
    }
}

/// Rank 1 puts, accumulates and gets rows that are `gap` bytes apart on both sides.
fn transfers(world: &Team, gap: usize) -> Result<()> {
    let stride = ROW + gap;
    let layout = Layout::new(0, [ROWS, ROW], [stride as isize, 1])?;
    // The local side is a window too, so that a lack of memory is an error and harms nobody.
    let window = world.allocate::<u8>(ROWS * stride)?;
    let (own, remote) = (window.as_ptr(world.rank()).unwrap(), window.at(0, &layout)?);
    if world.rank() == 0 {
        return [1, 3].into_iter().try_for_each(|scale| {
            world.barrier()?;
            // SAFETY: rank 1 writes nothing between the barriers.
            assert_rows(unsafe { &*own }, stride, scale);
            world.barrier()
        });
    }
    // SAFETY: rank 0 never touches it.
    let (own, mut rows) = (unsafe { &mut *own }, rows(1));
    for (index, place) in own.chunks_mut(stride).enumerate() {
        rows(index, &mut |row| place[..ROW].copy_from_slice(row));
    }
    let plan = world.explain(Operation::Put, remote, Part::new(&*own, &layout))?;
    assert_eq!(plan.row_bytes, if gap == 0 { 5 << 30 } else { ROW });

    let have_checked = || world.barrier().and_then(|()| world.barrier());
    world.put(remote, Part::new(&*own, &layout))?;
    have_checked()?;
    world.accumulate(remote, 2, Part::new(&*own, &layout))?;
    have_checked()?;
    world.get(remote, Part::new(&mut *own, &layout))?;
    assert_rows(own, stride, 3);
    Ok(())
}
