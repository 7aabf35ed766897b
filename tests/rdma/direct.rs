//! What takes the direct route, and that it arrives. Rank 0 acts on the last rank, on another node.

use farspan::{Blocks, Compare, Layout, Operation, Part, Result, Route, Selection, Signal, Team};

/// Words that differ from place to place and from seed to seed.
pub fn pattern(seed: u64, len: usize) -> Vec<u64> {
    let first = seed << 32;
    (first..first + len as u64).collect()
}

/// `count` rows of `len` words, with a gap after each.
fn rows(count: usize, len: usize) -> Layout {
    Layout::new(0, [count, len], [len as isize + 1, 1]).expect("a layout")
}

pub fn the_shape_picks_the_route(world: &Team) -> Result<()> {
    let window = world.allocate::<u64>(4096)?;
    let scattered: Vec<usize> = (0..9).map(|at| 200 * at).collect();
    let layouts = [rows(8, 1), rows(9, 127), rows(9, 128)];
    let forms: [(Selection, Route); 8] = [
        ((..2).into(), Route::Rdma),
        ((..).into(), Route::Rdma),
        ((&layouts[0]).into(), Route::Rdma),
        ((&layouts[1]).into(), Route::Server),
        ((&layouts[2]).into(), Route::Rdma),
        (Blocks::new(&scattered[..8], 1).into(), Route::Rdma),
        (Blocks::new(&scattered, 1).into(), Route::Server),
        (Blocks::new(&scattered, 128).into(), Route::Rdma),
    ];
    for (seed, (form, route)) in forms.into_iter().enumerate().filter(|_| world.rank() == 0) {
        let remote = window.at(world.size() - 1, form)?;
        let (values, mut back) = (pattern(seed as u64, remote.len()), vec![0; remote.len()]);
        assert_eq!(world.explain(Operation::Put, remote, &values)?.route, route);
        let before = world.stats();
        world.put(remote, &values)?;
        world.get(remote, &mut back)?;
        world.accumulate(remote, 1, &values)?;
        let (after, direct) = (world.stats(), 2 * u64::from(route == Route::Rdma));
        assert_eq!(back, values);
        assert_eq!(after.rdma - before.rdma, direct);
        assert_eq!(after.server - before.server, 3 - direct);
        assert_eq!(
            after.rdma_bytes - before.rdma_bytes,
            direct * 8 * values.len() as u64
        );
    }
    world.barrier()
}

/// The elements that `layout`, of two dimensions, selects.
fn indices(layout: &Layout) -> impl Iterator<Item = usize> {
    let (shape, strides) = (layout.shape(), layout.strides());
    let start = move |row| {
        layout
            .offset()
            .wrapping_add_signed(row as isize * strides[0])
    };
    (0..shape[0]).flat_map(move |row| start(row)..start(row) + shape[1])
}

/// The target looks at its memory itself, so a put and a get cannot be wrong in the same way.
pub fn rows_arrive_from_any_memory(world: &Team) -> Result<()> {
    const LEN: usize = 48_000;
    let (last, mut buffer) = (world.size() - 1, world.buffer::<u64>(LEN)?);
    let mut window = world.allocate::<u64>(LEN)?;
    let packed = |count, len| Layout::packed(3, [count, len]).expect("a layout");
    let backwards = Layout::new(LEN - 200, [150, 130], [-300, 1])?;
    let pairs = [
        // More rows than the queue holds; then than one request gathers; then rows across chunks.
        (packed(300, 129), rows(300, 129)),
        (rows(300, 129), packed(300, 129)),
        (rows(4, 11_111), Layout::new(1, [4, 11_111], [11_200, 1])?),
        (rows(150, 130), backwards),
        (rows(8, 2), packed(8, 2)),
    ];
    for (round, (near, far)) in pairs.iter().flat_map(|pair| [pair; 2]).enumerate() {
        let (registered, mut plain) = (round % 2 == 1, vec![0; LEN]);
        let local = if registered {
            &mut buffer[..]
        } else {
            &mut plain[..]
        };
        let (values, mut there) = (pattern(round as u64 + 1, LEN), vec![0; LEN]);
        let (mut here, before) = (there.clone(), world.stats());
        for (near, far) in indices(near).zip(indices(far)) {
            (here[near], there[far]) = (values[near], values[near]);
        }
        if world.rank() == 0 {
            local.copy_from_slice(&values);
            world.put(window.at(last, far)?, Part::new(&*local, near))?;
            local.fill(0);
            world.get(window.at(last, far)?, Part::new(&mut *local, near))?;
            assert!(*local == here, "round {round}");
            let staged = world.stats().staged_bytes - before.staged_bytes;
            // Some providers of libfabric need no registration, and then stage nothing long.
            let is_verbs = farspan::raw::rdma_port(world).is_some();
            match registered && near.len() >= 1024 {
                true => assert_eq!(staged, 0, "round {round}"),
                false => assert!(staged > 0 || !is_verbs, "round {round}"),
            }
        }
        world.with_local(&mut window, |own| {
            assert!(world.rank() != last || *own == there, "round {round}");
            own.fill(0);
        })?;
    }

    // Longer than the pool's pipeline, and than the longest message of some devices.
    const LONG: usize = (1 << 20) + 1001;
    let window = world.allocate::<u64>(if world.rank() == last { LONG } else { 0 })?;
    if world.rank() == 0 {
        let (values, mut buffer) = (pattern(1, LONG), world.buffer(LONG)?);
        buffer.copy_from_slice(&values);
        world.put(window.at(last, ..)?, &buffer)?;
        let mut back = vec![0; LONG / 4];
        world.get(window.at(last, LONG - back.len()..)?, &mut back)?;
        assert!(values.ends_with(&back));
    }
    world.barrier()
}

/// The list becomes two requests, of which only the first is long enough to be sent in place.
pub fn a_returned_put_is_done_with_its_buffer(world: &Team) -> Result<()> {
    const COUNT: usize = 4097;
    const LEN: usize = 128;
    let last = world.size() - 1;
    let len = if world.rank() == last { COUNT * LEN } else { 0 };
    let (mut window, values) = (world.allocate::<u64>(len)?, pattern(1, COUNT * LEN));
    if world.rank() == 0 {
        let starts: Vec<usize> = (0..COUNT)
            .map(|at| (at ^ usize::from(at < COUNT - 1)) * LEN)
            .collect();
        let mut buffer = world.buffer(COUNT * LEN)?;
        buffer.copy_from_slice(&values);
        let blocks = Blocks::new(&starts, LEN);
        world.put(window.at(last, blocks)?, Part::new(&buffer[..], blocks))?;
        buffer.chunks_mut(LEN).rev().for_each(|block| block.fill(0));
    }
    world.with_local(&mut window, |own| {
        assert!(world.rank() != last || *own == values)
    })
}

pub fn one_route_adds_no_message(world: &Team) -> Result<()> {
    let (window, last) = (world.allocate::<u64>(500)?, world.size() - 1);
    if world.rank() == 0 && crate::support::counts_messages() {
        let added = |run: &dyn Fn() -> Result<()>| {
            let before = world.stats();
            run().expect("it works");
            let after = world.stats();
            (
                after.messages - before.messages,
                after.fences - before.fences,
            )
        };
        // A single word takes the direct route only on some devices.
        let pair = |at: usize| window.at(last, at..at + 2);
        let puts = || (0..499).try_for_each(|at| world.put(pair(at)?, &[at as u64; 2]));
        let get = || {
            let mut got = [0; 2];
            world.get(pair(498)?, &mut got)?;
            assert_eq!(got, [498; 2]);
            Ok(())
        };
        let fences = || world.fence(last).and(world.fence_all());
        assert_eq!(added(&|| puts().and(get()).and(puts())), (0, 0));
        assert_eq!(added(&fences), (0, 1));
        assert_eq!(added(&fences), (0, 0));
        // A get shows that the puts before it have arrived.
        assert_eq!(added(&|| puts().and(get()).and(fences())), (0, 0));

        world.fetch_add(window.at(last, 0)?, 0)?;
        let accumulates =
            || (0..5).try_for_each(|_| world.accumulate(window.at(last, 0)?, 1, &[1]));
        assert_eq!(added(&accumulates), (5, 0));
        assert_eq!(added(&|| get().and(get())), (1, 1));
        assert_eq!(added(&fences), (0, 0));
        // Only a target's own operations are ordered.
        if world.node_of(last - 1)? == world.node_of(last)? {
            let other = || world.get(window.at(last - 1, ..2)?, &mut [0; 2]);
            assert_eq!(added(&|| accumulates().and(other())), (5, 0));
        }
    }
    world.barrier()
}

pub fn a_signal_follows_a_long_put(world: &Team) -> Result<()> {
    const LEN: usize = 1 << 16;
    let (window, last) = (world.allocate::<u64>(1 + LEN)?, world.size() - 1);
    for (round, len, direct) in [(1, LEN, 1), (2, 512, 0), (3, LEN, 1)] {
        let (values, data) = (pattern(round, len), window.at(last, 1..1 + len)?);
        if world.rank() == 0 {
            let (word, signal, before) = (window.at(last, 0)?, Signal::Set(round), world.stats());
            if round == 3 {
                world.scope(|scope| scope.put_signal(data, &values, word, signal).map(drop))?;
            } else {
                world.put_signal(data, &values, word, signal)?;
            }
            assert_eq!(world.stats().rdma - before.rdma, direct);
        } else if world.rank() == last {
            world.wait_until(&window, 0, Compare::Eq, round)?;
            assert_eq!(world.get_value(window.at(last, len)?)?, values[len - 1]);
        }
        world.barrier()?;
    }
    Ok(())
}
