//! Mistakes in collective calls are errors on every rank, which a program may handle.

use farspan::{Error, Op, Result, Team};

#[track_caller]
fn assert_mismatch<R>(outcome: Result<R>, phrases: &[&str]) {
    let Err(Error::Mismatch(report)) = outcome else {
        panic!("no mismatch, but {:?}", outcome.map(drop));
    };
    for phrase in phrases {
        assert!(report.contains(phrase), "no {phrase:?} in {report:?}");
    }
}

fn twin(world: &Team) -> Result<Team> {
    Ok(world.split(Some(0), 0)?.expect("it has a colour"))
}

/// Whichever rank differs, the calls before the mistake complete, and other teams go on working.
pub fn every_rank_gets_the_error(world: &Team) -> Result<()> {
    for (odd, len) in (0..world.size()).zip([1, 100_000].into_iter().cycle()) {
        let team = twin(world)?;
        let mut sums = vec![1; len];
        team.all_reduce_in_place(Op::Sum, &mut sums)?;
        let outcome = match team.rank() == odd {
            true => team.broadcast(0, &mut sums),
            false => team.all_reduce_in_place(Op::Sum, &mut sums),
        };
        let culprit = format!("rank {odd} called broadcast({len} x i32, root 0)");
        let phrases = [
            &culprit,
            "called all_reduce",
            &format!("rank {} called", world.rank()),
        ];
        assert_mismatch(outcome, &phrases);
        assert_mismatch(team.barrier(), &phrases);
    }
    Ok(())
}

/// The job still ends in order after its world has failed.
pub fn windows_and_types_must_agree(world: &Team) -> Result<()> {
    let team = twin(world)?;
    let mut windows = [team.allocate::<u8>(1)?, team.allocate::<u8>(1)?];
    let window = &mut windows[usize::from(world.rank() == 1)];
    let lent = team.with_local(window, |_| {
        unreachable!("another rank can reach these elements")
    });
    assert_mismatch::<()>(lent, &["with_local(window"]);
    let allocated = match world.rank() {
        0 => world.allocate::<u64>(1).map(drop),
        _ => world.allocate::<f64>(1).map(drop),
    };
    assert_mismatch(allocated, &["allocate(u64)", "allocate(f64)"]);
    Ok(())
}

/// The other ranks hold back, so that rank 0's first call is still waiting when its second comes.
pub fn two_threads_cannot_share_a_team(world: &Team) -> Result<()> {
    let team = twin(world)?;
    let phrases = ["rank 0 called all_reduce", "another of its threads"];
    let reduce = || assert_mismatch(team.all_reduce_in_place(Op::Sum, &mut [1]), &phrases);
    if world.rank() != 0 {
        world.barrier()?;
        reduce();
        return Ok(());
    }
    std::thread::scope(|threads| {
        threads.spawn(reduce);
        reduce();
    });
    world.barrier()
}
