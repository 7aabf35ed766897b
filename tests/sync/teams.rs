//! Every way to make a team, against a serial model of its members.

use crate::{cases, support::Suite};
use farspan::{Op, Result, Team};

/// Checks that `team` is `members` of `parent`, in that order, and that it works.
fn assert_members(parent: &Team, team: Option<&Team>, members: &[usize]) -> Result<()> {
    let place = |rank| members.iter().position(|&member| member == rank);
    assert_eq!(team.map(|team| team.rank()), place(parent.rank()));
    let Some(team) = team else { return Ok(()) };
    assert_eq!(team.size(), members.len());
    assert_eq!(team.collect(&[parent.rank()])?, members);
    for (rank, &member) in members.iter().enumerate() {
        assert_eq!(team.translate(rank, parent)?, Some(member));
        assert_eq!(team.world_rank(rank)?, parent.world_rank(member)?);
        assert_eq!(team.node_of(rank)?, parent.node_of(member)?);
    }
    for rank in 0..parent.size() {
        assert_eq!(parent.translate(rank, team)?, place(rank));
    }

    // A window of the team is addressed by the team's ranks, and its lengths may differ.
    let window = team.allocate::<usize>(1 + team.rank())?;
    let next = (team.rank() + 1) % team.size();
    assert_eq!(window.len_at(next)?, 1 + next);
    team.put_value(window.at(next, next)?, parent.rank())?;
    team.barrier()?;
    let previous = members[(team.rank() + team.size() - 1) % team.size()];
    assert_eq!(
        team.get_value(window.at(team.rank(), team.rank())?)?,
        previous
    );
    team.free(window)
}

fn ranks_where(team: &Team, belongs: impl Fn(usize) -> bool) -> Vec<usize> {
    (0..team.size()).filter(|&rank| belongs(rank)).collect()
}

fn by_colour_and_key(parent: &Team) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..4 {
        let colours = [None, Some(0), Some(1), Some(usize::MAX)];
        let keys = [i64::MIN, -1, 0, i64::MAX];
        let choices: Vec<_> = (0..parent.size())
            .map(|_| (colours[random.usize(..4)], keys[random.usize(..4)]))
            .collect();
        let (colour, key) = choices[parent.rank()];
        let mut members = ranks_where(parent, |rank| colour.is_some() && choices[rank].0 == colour);
        members.sort_by_key(|&rank| (choices[rank].1, rank));
        assert_members(parent, parent.split(colour, key)?.as_ref(), &members)?;
    }
    Ok(())
}

fn by_node(parent: &Team) -> Result<()> {
    let node = |rank| parent.node_of(rank).unwrap();
    let place = |rank| (0..rank).filter(|&other| node(other) == node(rank)).count();
    let neighbours = ranks_where(parent, |rank| node(rank) == node(parent.rank()));
    assert_members(parent, Some(&parent.node_team()?), &neighbours)?;
    let peers = ranks_where(parent, |rank| place(rank) == place(parent.rank()));
    assert_members(parent, Some(&parent.across_nodes()?), &peers)
}

fn from_a_list(parent: &Team) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(11);
    let mut ranks = ranks_where(parent, |_| true);
    for cut in [0, 1, parent.size() / 2] {
        random.shuffle(&mut ranks);
        let (first, rest) = ranks.split_at(cut);
        assert_members(parent, parent.include(first)?.as_ref(), first)?;
        let own = if first.contains(&parent.rank()) {
            first
        } else {
            rest
        };
        assert_members(parent, parent.include(own)?.as_ref(), own)?;
    }
    Ok(())
}

fn strided(parent: &Team) -> Result<()> {
    let last = parent.size() - 1;
    for (start, stride) in [(0, 1), (0, 2), (last.min(1), 3), (last, -1), (last, -2)] {
        let step = |&rank: &usize| rank.checked_add_signed(stride).filter(|&next| next <= last);
        let members: Vec<_> = std::iter::successors(Some(start), step).collect();
        let team = parent.strided(start, stride, members.len())?;
        assert_members(parent, team.as_ref(), &members)?;
        assert!(parent.strided(start, stride, members.len() + 1).is_err());
    }
    assert_members(parent, parent.strided(last, 0, 1)?.as_ref(), &[last])
}

fn in_two_dimensions(parent: &Team) -> Result<()> {
    for width in [1, 2, 3, usize::MAX] {
        let (row, column) = parent.split_2d(width)?;
        let in_row = ranks_where(parent, |rank| rank / width == parent.rank() / width);
        let in_column = ranks_where(parent, |rank| rank % width == parent.rank() % width);
        assert_members(parent, Some(&row), &in_row)?;
        assert_members(parent, Some(&column), &in_column)?;
    }
    Ok(())
}

/// The parent is numbered unlike the world, and its nodes are interleaved.
fn from_another_team(world: &Team) -> Result<()> {
    let rank = world.rank() as i64;
    let colour = (world.rank() != 2).then_some(0);
    let Some(parent) = world.split(colour, if rank % 2 == 1 { -rank } else { rank })? else {
        return Ok(());
    };
    let cases = [
        by_colour_and_key,
        by_node,
        from_a_list,
        strided,
        in_two_dimensions,
    ];
    cases.iter().try_for_each(|case| case(&parent))
}

/// A new team's workspace may be an old one's, whose flags must not show through.
fn made_and_dropped(world: &Team) -> Result<()> {
    let mut kept = Vec::new();
    for turn in 0..20 {
        let team = world
            .split(Some(0), (world.rank() as i64 + turn) % 3)?
            .unwrap();
        let mut sum = [turn; 100];
        team.all_reduce_in_place(Op::Sum, &mut sum)?;
        assert_eq!(sum, [turn * world.size() as i64; 100]);
        // Ranks let go at different times.
        kept.push(team);
        if kept.len() > world.rank() % 3 {
            kept.clear();
        }
    }
    Ok(())
}

/// Which threads meet is up to chance, but the members of each team must agree on it.
fn split_by_two_threads(world: &Team) -> Result<()> {
    let split = |colour: usize| -> Result<()> {
        for _ in 0..20 {
            let team = world.split(Some(colour), 0)?.expect("it has a colour");
            let members = (0..team.size()).map(|rank| Ok([team.world_rank(rank)?, colour]));
            let members = members.collect::<Result<Vec<_>>>()?;
            assert_eq!(team.collect(&[world.rank(), colour])?, members.concat());
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(|| split(1));
        split(0).and(other.join().unwrap())
    })
}

fn bad_arguments(world: &Team) -> Result<()> {
    fn refused<T: std::fmt::Debug>(outcome: Result<T>, words: &str) {
        let message = outcome.unwrap_err().to_string();
        assert!(message.contains(words), "`{message}` lacks `{words}`");
    }
    let size = world.size();
    refused(world.include(&[0, 0]), "rank 0 is listed twice");
    // SAFETY: it gets one call.
    let subsets = unsafe { farspan::raw::SubsetTeams::new(world) }?;
    let twice = format!("rank {} is listed twice", world.rank());
    refused(subsets.team(&[world.rank(); 2], 0), &twice);
    let bytes = farspan::raw::Operand::Element(farspan::raw::ElementType::U32);
    let reduce = |src, dst| farspan::raw::all_reduce(world, farspan::Op::Sum, bytes, src, dst);
    let (mut whole, mut part) = ([0; 4], [0; 6]);
    refused(reduce(Some(&[0; 8]), &mut whole), "all_reduce");
    refused(reduce(None, &mut part), "6 bytes are no whole number");
    refused(world.include(&[0, size]), &format!("rank {size}"));
    refused(world.strided(size, 1, 1), &format!("start {size}"));
    refused(world.strided(0, 1, 0), "size 0");
    refused(world.strided(0, 0, 2), "stride 0");
    refused(world.strided(0, isize::MIN, 2), "do not select");
    refused(world.strided(0, 1, usize::MAX), "do not select");
    refused(world.split_2d(0), "width of at least 1");
    refused(world.translate(size, world), &format!("rank {size}"));
    world.barrier()
}

fn lists_that_disagree(world: &Team) -> Result<()> {
    world
        .include(if world.rank() == 0 { &[0, 1] } else { &[1, 0] })
        .map(drop)
}

pub fn suites() -> [Suite; 2] {
    let constructors = cases![
        by_colour_and_key,
        by_node,
        from_a_list,
        strided,
        in_two_dimensions,
        from_another_team,
        made_and_dropped,
        split_by_two_threads,
        bad_arguments,
    ];
    [
        Suite::cases("teams", &[1, 2, 3, 5, 8], constructors),
        Suite::cases("mismatched_lists", &[2], cases![lists_that_disagree]).judged_by(|job| {
            job.run()
                .assert_failed(&["collective mismatch", "listed ranks"])
        }),
    ]
}
