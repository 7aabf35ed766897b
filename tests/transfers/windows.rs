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
