//! Ghost cells.

use farspan::array::ndarray::{ArrayD, Dimension};
use farspan::array::{Distribution, Share};
use farspan::{Atomic, Compare, Result, Team};

use crate::random::{self, Array, assert_holds, for_each_seed};

/// What a cell outside the array holds.
const BOUNDARY: i32 = -7777;

/// The element that each cell of a padded view mirrors, if any.
fn mirrored(
    model: &ArrayD<i32>,
    share: &Share,
    widths: &[usize],
    periodic: &[bool],
) -> ArrayD<Option<i32>> {
    let axes = share.shape().iter().zip(widths);
    let padded: Vec<_> = axes.map(|(len, width)| len + 2 * width).collect();
    ArrayD::from_shape_fn(padded, |mut index| {
        for (axis, at) in index.slice_mut().iter_mut().enumerate() {
            let len = model.shape()[axis];
            let shifted = share.ranges(axis).next()?.start + *at;
            *at = match periodic[axis] {
                true => (shifted + len - widths[axis]) % len,
                false => shifted.checked_sub(widths[axis])?,
            };
        }
        model.get(index).copied()
    })
}

pub fn ghosts_mirror_their_elements(world: &Team) -> Result<()> {
    for_each_seed(world, 20, |team, rng| {
        let shape = random::shape(rng);
        // Wide ghosts reach past the next block.
        let widest = [20, 6, 2, 1, 1, 1, 1][shape.len() - 1];
        let width = |&len: &usize| rng.usize(..=widest.min(len));
        let widths: Vec<_> = shape.iter().map(width).collect();
        let periodic: Vec<_> = shape.iter().map(|_| rng.bool()).collect();
        let distribution = random::blocks(rng, &shape, team.size());
        let distribution = distribution.ghosts(&widths).periodic(&periodic);
        let model = random::values(rng, &shape);
        let mut array = random::holding(team, &model, &distribution)?;
        let mirrored = mirrored(&model, &array.share(team.rank())?, &widths, &periodic);
        array.with_local(|local| {
            let own = local.view().to_owned();
            local.padded_mut().fill(BOUNDARY);
            local.view_mut().assign(&own);
            Ok(())
        })?;
        // Nothing but the updates keeps a fast rank from overwriting what a slow one checks.
        for rounds in [0..3, 3..4] {
            array.with_local(|local| {
                for round in rounds {
                    local.update_ghosts()?;
                    let expected = mirrored.mapv(|cell| cell.map_or(BOUNDARY, |n| n + round));
                    assert_eq!(local.padded(), expected, "{shape:?} {distribution:?}");
                    local.view_mut().map_inplace(|element| *element += 1);
                }
                Ok(())
            })?;
        }
        assert_holds(&array, &(model + 4));
        Ok(())
    })
}

fn line(world: &Team) -> Result<Array> {
    let distribution = Distribution::blocks().ghosts([1]);
    Array::distributed(world, &[2 * world.size()][..], &distribution)
}

/// One end of a line starts its update only when the rank two away has finished.
pub fn only_neighbours_wait(world: &Team) -> Result<()> {
    let (mut line, finished) = (line(world)?, world.allocate::<u64>(1)?);
    let last = world.size() - 1;
    let pairs = (last >= 2).then(|| [(0, 2), (last, last - 2)]);
    for (late, distant) in pairs.into_iter().flatten() {
        line.with_local(|local| {
            if world.rank() == late {
                world.wait_until(&finished, 0, Compare::Eq, 1)?;
            }
            local.update_ghosts()?;
            if world.rank() == distant {
                world.atomic(finished.at(late, 0)?, Atomic::Set(1))?;
            }
            Ok(())
        })?;
    }
    Ok(())
}

pub fn a_missed_update_fails_rather_than_hangs(world: &Team) -> Result<()> {
    let mut line = line(world)?;
    let outcome = line.with_local(|local| match world.rank() {
        0 => Ok(()),
        _ => local.update_ghosts(),
    });
    match world.rank() {
        1 => crate::refusals::assert_refused(outcome, "rank 0 left with_local"),
        _ => outcome?,
    }
    line.fill(5)?;
    line.with_local(|local| {
        local.update_ghosts()?;
        assert_eq!(local.padded()[[0]], if world.rank() == 0 { 0 } else { 5 });
        Ok(())
    })
}
