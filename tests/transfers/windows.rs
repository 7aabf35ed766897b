//! Collective allocation.

use farspan::{Error, Result, Team};

pub fn sizes_may_differ_or_be_zero(world: &Team) -> Result<()> {
    let len_of = |rank: usize| [0, 1, 70_000][rank % 3];
    // The second round reuses the memory that the first has dirtied.
    for _ in 0..2 {
        let mut window = world.allocate::<u16>(len_of(world.rank()))?;
        for rank in 0..world.size() {
            assert_eq!(window.len_at(rank)?, len_of(rank));
            world.accumulate(window.at(rank, ..)?, 1, &vec![1; len_of(rank)])?;
        }
        let expected = vec![world.size() as u16; len_of(world.rank())];
        world.with_local(&mut window, |own| assert!(*own == expected))?;
        world.free(window)?;
    }
    Ok(())
}

pub fn an_impossible_request_fails_everywhere(world: &Team) -> Result<()> {
    let last = world.size() - 1;
    for (len, bytes) in [
        (1 << 47, "1125899906842624"),
        (usize::MAX, "147573952589676412920"),
    ] {
        let error = world
            .allocate::<f64>(if world.rank() == last { len } else { 0 })
            .unwrap_err();
        let names_sizes = error
            .to_string()
            .contains(&format!("{bytes} of them by rank {last}"));
        assert!(
            matches!(error, Error::OutOfMemory(_)) && names_sizes,
            "{error}"
        );
    }
    assert_eq!(world.allocate::<f64>(5)?.local_len(), 5);
    Ok(())
}

fn shared_resident_mib() -> usize {
    crate::support::status_kib("RssShmem") >> 10
}

pub fn dropped_windows_return_their_memory(world: &Team) -> Result<()> {
    let before = shared_resident_mib();
    let mut window = Some(world.allocate::<u8>(12 << 20)?);
    if std::env::var_os("QEMU_CPU").is_some() {
        // QEMU's user-mode emulator ignores the advice that maps the pages, so reads have to do it.
        let window = window.as_ref().unwrap();
        for offset in (0..12 << 20).step_by(4096) {
            world.get_value(window.at(world.rank(), offset)?)?;
        }
    }
    let last = world.size() - 1;
    window.take_if(|_| world.rank() != last);
    world.barrier()?;
    // One holder is enough to keep every part alive.
    for rank in 0..world.size() {
        if let Some(window) = &window {
            world.put_value(window.at(rank, 5)?, 9)?;
            assert_eq!(world.get_value(window.at(rank, 5)?)?, 9);
        }
    }
    assert!(shared_resident_mib() >= before + 11);
    world.barrier()?;
    drop(window);
    world.barrier()?;
    world.barrier()?;
    assert!(
        shared_resident_mib() <= before + 2,
        "{} MiB, from {before}",
        shared_resident_mib()
    );
    Ok(())
}

/// Its size is no power of two, and more than that of any number.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Atom {
    position: [f32; 4],
    owner: u32,
}

pub fn structs_move_like_numbers(world: &Team) -> Result<()> {
    let atom = |owner: usize, at: usize| Atom {
        position: [at as f32; 4],
        owner: owner as u32,
    };
    let (me, size) = (world.rank(), world.size());
    let (next, before) = ((me + 1) % size, (me + size - 1) % size);
    let mut window = world.allocate::<Atom>(9)?;
    let odd = farspan::Layout::new(1, [4], [2])?;
    world.put(window.at(next, &odd)?, &[1, 3, 5, 7].map(|at| atom(me, at)))?;
    world.put_value(window.at(next, 8)?, atom(me, 8))?;
    world.with_local(&mut window, |own| {
        assert_eq!(own[6..], [atom(0, 0), atom(before, 7), atom(before, 8)]);
    })?;
    let mut listed = [atom(0, 0); 2];
    world.scope(|scope| scope.get(window.at(next, &[5, 1])?, &mut listed).map(drop))?;
    assert_eq!(listed, [atom(me, 5), atom(me, 1)]);

    world.broadcast(size - 1, &mut listed)?;
    assert_eq!(listed, [atom(size - 1, 5), atom(size - 1, 1)]);
    let all: Vec<_> = (0..size).map(|rank| atom(rank, 2)).collect();
    assert_eq!(world.collect(&[atom(me, 2)])?, all);
    Ok(())
}

pub fn inclusive_ranges_select_as_in_a_slice(world: &Team) -> Result<()> {
    let mut window = world.allocate::<u8>(6)?;
    world.with_local(&mut window, |own| own.copy_from_slice(b"abcdef"))?;
    let (peer, mut three) = (world.size() - 1, [0; 3]);
    world.get(window.at(peer, 3..=5)?, &mut three)?;
    assert_eq!(&three, b"def");
    world.get(window.at(peer, ..=2)?, &mut three)?;
    assert_eq!(&three, b"abc");
    let mut exhausted = 1..=2;
    exhausted.by_ref().for_each(drop);
    assert!(window.at(peer, exhausted)?.is_empty());
    for outside in [0..=6, 0..=usize::MAX, usize::MAX..=usize::MAX] {
        assert!(matches!(
            window.at(peer, outside),
            Err(Error::OutOfBounds { .. })
        ));
    }
    Ok(())
}
