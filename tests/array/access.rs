//! Periodic patches, non-blocking index lists, and shared local views.

use farspan::array::ndarray::{self, ArrayD, Dimension};
use farspan::array::{GlobalArray, s};
use farspan::{Result, Team};

use crate::random::{self, assert_holds, for_each_seed};
use crate::refusals::assert_refused;

pub fn periodic_patches_wrap_round(world: &Team) -> Result<()> {
    for_each_seed(world, 8, |team, rng| {
        let shape = random::shape(rng);
        let (array, mut model) = random::array(team, rng, &shape)?;
        // Only a put may not go round twice.
        let adds = rng.bool();
        let range = |(axis, &len): (usize, &usize)| {
            let (start, turns) = (rng.isize(-40..40), if adds && axis < 2 { 3 } else { 1 });
            start..start + rng.usize(len.min(1)..=len * turns) as isize
        };
        let ranges: Vec<_> = shape.iter().enumerate().map(range).collect();
        let lengths: Vec<_> = ranges.iter().map(|range| range.len()).collect();
        let wrapped = |index: &[usize]| -> Vec<usize> {
            let at = |axis: usize| ranges[axis].start + index[axis] as isize;
            Vec::from_iter(
                (0..shape.len()).map(|axis| at(axis).rem_euclid(shape[axis] as isize) as usize),
            )
        };
        let expected = ArrayD::from_shape_fn(&lengths[..], |at| model[&wrapped(at.slice())[..]]);
        assert_eq!(array.get_periodic(&ranges)?, expected);
        team.barrier()?;
        let values = random::values(rng, &lengths);
        match adds {
            _ if team.rank() > 0 => (),
            true => array.accumulate_periodic(&ranges, 2, &values)?,
            false => array.put_periodic(&ranges, &values)?,
        }
        for (at, value) in values.indexed_iter() {
            let element = &mut model[&wrapped(at.slice())[..]];
            *element = if adds { *element + 2 * value } else { *value };
        }
        assert_holds(&array, &model);
        Ok(())
    })?;
    let (array, values) = (GlobalArray::new(world, [2, 3])?, ndarray::arr2(&[[1; 4]]));
    assert_refused(
        array.put_periodic([0..1, -1..3], &values),
        "would write elements twice",
    );
    assert_refused(
        array.put_periodic([0..1, 0..3], &values),
        "the view has [1, 4]",
    );
    assert_refused(
        array.get_periodic([0..1, 0..1, 0..1]),
        "range for each axis",
    );
    Ok(())
}

pub fn index_lists_need_not_block(world: &Team) -> Result<()> {
    for_each_seed(world, 4, |team, rng| {
        let (array, mut model) = random::array(team, rng, &[13, 7])?;
        let indices = Vec::from_iter((0..200).map(|_| [rng.usize(..13), rng.usize(..7)]));
        let expected: Vec<_> = indices.iter().map(|index| model[&index[..]]).collect();
        let (mut waited, mut dropped) = ([0; 200], [0; 200]);
        team.scope(|scope| {
            // The lists are gone before the data come.
            array.start_gather(scope, &indices.clone(), &mut dropped)?;
            let pending = array.start_gather(scope, &indices.clone(), &mut waited)?;
            assert_eq!(pending.wait()?, expected);
            Ok(())
        })?;
        assert_eq!(dropped[..], expected);
        team.barrier()?;
        let values = Vec::from_iter(0..200);
        if team.rank() == 0 {
            team.scope(|scope| array.start_scatter(scope, &indices, &values).map(drop))?;
        }
        team.barrier()?;
        team.scope(|scope| {
            array
                .start_scatter_accumulate(scope, &indices, 2, &values)
                .map(drop)
        })?;
        let listed = || indices.iter().zip(&values);
        listed().for_each(|(index, value)| model[&index[..]] = *value);
        listed().for_each(|(index, value)| model[&index[..]] += 2 * team.size() as i32 * value);
        assert_holds(&array, &model);
        let short = team.scope(|scope| {
            array
                .start_gather(scope, &indices, &mut waited[..3])
                .map(drop)
        });
        assert_refused(short, "3 elements");
        Ok(())
    })
}

pub fn shared_views_exclude_writes(world: &Team) -> Result<()> {
    for_each_seed(world, 4, |team, rng| {
        let (a, model) = random::array(team, rng, &[9, 11])?;
        let mut b = a.zeros_like()?;
        assert_eq!(
            (b.share(team.rank())?, b.dot(&a)?),
            (a.share(team.rank())?, 0)
        );
        a.with_local_view(|own| {
            let one = ndarray::arr1(&[1]);
            assert_refused(a.put(s![0, ..1], &one), "while with_local_view lends it");
            assert_refused(a.accumulate(s![0, ..1], 1, &one), "with_local_view");
            assert_refused(a.scatter(&[[0, 0]], &[1]), "with_local_view");
            assert_refused(a.read_increment([0, 0], 1), "with_local_view");
            assert_eq!(
                (a.gather(&[[8, 3]])?[0], a.sum()?),
                (model[[8, 3]], model.sum())
            );
            b.with_local(|local| {
                local.view_mut().assign(&own);
                Ok(())
            })
        })?;
        a.read_increment([0, 0], 0)?;
        assert_holds(&b, &model);
        Ok(())
    })
}
