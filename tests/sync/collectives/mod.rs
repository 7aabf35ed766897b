//! The collectives on the world, on teams that cut across nodes, and mismatched.

mod mismatch;
mod misuse;
mod model;
mod single_copy;

use farspan::{Result, Team};

use crate::cases;
use crate::support::{Case, Suite};

const EVERY_COLLECTIVE: &[(&str, Case)] = cases![
    model::broadcast,
    model::gather,
    model::all_to_all,
    model::reduce_any_length,
    model::reduce_every_type,
    model::same_bits_everywhere,
    model::locations,
    model::prefix_sums,
    model::back_to_back,
    model::bad_arguments,
    barrier_completes_writes,
];

fn barrier_completes_writes(team: &Team) -> Result<()> {
    let (rank, size) = (team.rank(), team.size());
    let window = team.allocate::<u64>(4000)?;
    let mut seen = vec![0; 4000];
    for turn in 1..=10 {
        team.accumulate(window.at((rank + 1) % size, ..)?, 1, &[1; 4000][..])?;
        team.barrier()?;
        team.get(window.at((rank + 2) % size, ..)?, &mut seen)?;
        assert!(seen == vec![turn; 4000]);
        team.sync()?;
    }
    Ok(())
}

fn run_all(team: &Team) -> Result<()> {
    EVERY_COLLECTIVE.iter().try_for_each(|(_, case)| case(team))
}

/// Odd ranks backwards, then even ones: the members of a node are not neighbours in the team.
fn interleaved_nodes(world: &Team) -> Result<()> {
    let rank = world.rank() as i64;
    run_all(
        &world
            .split(Some(0), if rank % 2 == 1 { -rank } else { rank })?
            .unwrap(),
    )
}

/// Each team is in another collective at any time.
fn disjoint_teams(world: &Team) -> Result<()> {
    let colour = usize::from(world.rank().is_multiple_of(3));
    let team = world.split(Some(colour), 0)?.unwrap();
    let mut cases = EVERY_COLLECTIVE.to_vec();
    cases.rotate_left(4 * colour);
    cases.iter().try_for_each(|(_, case)| case(&team))
}

/// Teams with the same members do not share state, so each may have a thread of its own.
fn a_thread_for_each_team(world: &Team) -> Result<()> {
    let twin = world.split(Some(0), 0)?.unwrap();
    std::thread::scope(|scope| {
        let other = scope.spawn(|| model::back_to_back(&twin));
        model::back_to_back(world)?;
        other.join().unwrap()
    })
}

/// Enough members on a node that some get no share of a vector, and too many for one inbox.
fn many_members(world: &Team) -> Result<()> {
    let (rank, size) = (world.rank(), world.size());
    let block = 20_000;
    let byte = |from: usize, to: usize| (from * 7 + to * 13) as u8;
    let sent: Vec<_> = (0..size).map(|to| vec![byte(rank, to); block]).collect();
    let expected: Vec<_> = (0..size)
        .map(|from| vec![byte(from, rank); block])
        .collect();
    let mut received = vec![0; block * size];
    world.all_to_all(&sent.concat(), &mut received)?;
    assert!(received == expected.concat());
    model::same_bits_everywhere(world)
}

pub fn suites() -> Vec<Suite> {
    let on_teams = cases![interleaved_nodes, disjoint_teams, a_thread_for_each_team];
    let mut suites = vec![
        Suite::cases("collectives", &[1, 2, 3, 5, 8], EVERY_COLLECTIVE),
        Suite::cases("collectives_on_teams", &[5], on_teams),
        single_copy::suite(),
    ];
    suites.push(Suite::cases(
        "misuse",
        &[2, 5, 8],
        cases![
            misuse::every_rank_gets_the_error,
            misuse::windows_and_types_must_agree,
            misuse::two_threads_cannot_share_a_team,
        ],
    ));
    let mut mismatches = mismatch::suites();
    suites.extend(mismatches.next());
    // The rest tries the algorithms further, which do not depend on who starts the ranks.
    if std::env::var_os("FARSPAN_TEST_LAUNCHER").is_none() {
        suites.extend(mismatches);
        suites.extend([
            Suite::cases("nodes_of_three", &[7], cases![interleaved_nodes])
                .with("FARSPAN_RANKS_PER_NODE", "3"),
            Suite::cases("many_members", &[19], cases![many_members]),
        ]);
    }
    suites
}
