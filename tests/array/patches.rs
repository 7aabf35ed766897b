//! Ownership, patches and index lists.

use std::collections::BTreeSet;

use farspan::array::ndarray::{Array2, ArrayD, Dimension, IxDyn, arr1, indices};
use farspan::array::{Distribution, GlobalArray, s};
use farspan::{Result, Strided, Team};
use fastrand::Rng;

use crate::random::{self, Array, Buffer, assert_holds, for_each_seed};

/// A distribution, and the part that each index of each axis belongs to by its definition.
fn defined(rng: &mut Rng, shape: &[usize], parts: &[usize]) -> (Distribution, Vec<Vec<usize>>) {
    let axes = 0..shape.len();
    let spell_out = |lengths: &Vec<usize>| {
        let blocks = lengths.iter().enumerate();
        blocks.flat_map(|(part, &len)| vec![part; len]).collect()
    };
    match rng.u8(..3) {
        0 => {
            let even = |at: usize| {
                let len = |part| (shape[at] + parts[at] - 1 - part) / parts[at];
                spell_out(&(0..parts[at]).map(len).collect())
            };
            let distribution = Distribution::blocks().parts(parts);
            (distribution, axes.map(even).collect())
        }
        1 => {
            let lengths = random::lengths(rng, shape, parts);
            let owners = lengths.iter().map(spell_out).collect();
            (Distribution::irregular(lengths), owners)
        }
        _ => {
            let block = random::block(rng, shape.len());
            let deal = |at: usize| (0..shape[at]).map(|n| n / block[at] % parts[at]).collect();
            let owners = axes.map(deal).collect();
            (Distribution::cyclic(block).parts(parts), owners)
        }
    }
}

pub fn every_element_has_one_owner(world: &Team) -> Result<()> {
    let square = GlobalArray::<i32, _>::new(world, [60, 60])?;
    let own: usize = square.share(world.rank())?.shape().iter().product();
    assert_eq!(own, 3600 / world.size());

    for_each_seed(world, 16, |team, rng| {
        let shape = random::shape(rng);
        let parts = random::parts(rng, shape.len(), team.size());
        let (distribution, part_of) = defined(rng, &shape, &parts);
        let owners = ArrayD::from_shape_fn(&shape[..], |index| {
            (0..shape.len()).fold(0, |rank, at| rank * parts[at] + part_of[at][index[at]])
        });
        let model = random::values(rng, &shape);
        let mut array = random::holding(team, &model, &distribution)?;
        for (index, &owner) in owners.indexed_iter() {
            assert_eq!(array.owner(index.slice())?, owner, "{distribution:?}");
        }
        let patch = random::patch(rng, &shape);
        let met: BTreeSet<_> = owners.slice(&patch[..]).into_iter().copied().collect();
        assert_eq!(array.owners(&patch[..])?, Vec::from_iter(met));

        let share = array.share(team.rank())?;
        let owned = owners.iter().filter(|&&rank| rank == team.rank()).count();
        assert_eq!(share.shape().iter().product::<usize>(), owned);
        assert_eq!(share.is_empty(), owned == 0);
        let listed = |axis| share.ranges(axis).flatten().collect();
        let listed: Vec<Vec<usize>> = (0..shape.len()).map(listed).collect();
        let address = array.raw_local().as_ptr();
        array.with_local(|local| {
            assert_eq!(local.view().as_ptr(), address);
            for (mut index, element) in local.view_mut().indexed_iter_mut() {
                for (axis, at) in index.slice_mut().iter_mut().enumerate() {
                    assert_eq!(share.index(axis, *at), listed[axis][*at]);
                    *at = listed[axis][*at];
                }
                assert_eq!((*element, owners[&index]), (model[&index], team.rank()));
                *element += 1000;
            }
            Ok(())
        })?;
        assert_holds(&array, &(model + 1000));
        Ok(())
    })
}

/// The view's gaps must stay as they were.
fn check_gets(array: &Array, model: &ArrayD<i32>, rng: &mut Rng) -> Result<()> {
    for _ in 0..2 {
        let patch = &random::patch(rng, model.shape())[..];
        let wanted = model.slice(patch);
        assert_eq!(array.get(patch)?, wanted, "{patch:?}");
        let mut expected = Buffer::new(rng, wanted.shape());
        let (mut blocking, mut started) = (expected.clone(), expected.clone());
        expected.view().assign(&wanted);
        array.get_into(patch, blocking.view())?;
        array.team().scope(|scope| {
            let pending = array.start_get(scope, patch, started.view())?;
            match rng.u8(..3) {
                0 => return Ok(()),
                1 => {
                    while !pending.test()? {
                        std::thread::yield_now();
                    }
                }
                _ => (),
            }
            assert_eq!(pending.wait()?, wanted, "{patch:?}");
            Ok(())
        })?;
        assert_eq!(blocking.memory, expected.memory, "{patch:?}");
        assert_eq!(started.memory, expected.memory, "{patch:?}");
    }
    Ok(())
}

pub fn patches_agree_with_ndarray(world: &Team) -> Result<()> {
    for_each_seed(world, 32, |team, rng| {
        let shape = random::shape(rng);
        let (array, mut model) = random::array(team, rng, &shape)?;

        let patch = &random::patch(rng, &shape)[..];
        let mut from = Buffer::new(rng, model.slice(patch).shape());
        let (from, writer, blocking) = (from.view(), rng.usize(..team.size()), rng.bool());
        model.slice_mut(patch).assign(&from);
        if team.rank() == writer {
            if blocking {
                array.put(patch, &from)?;
            } else {
                team.scope(|scope| array.start_put(scope, patch, &from).map(drop))?;
            }
            assert_eq!(array.get(patch)?, from, "a rank reads its own writes");
        }
        team.barrier()?;

        // All ranks at once, on patches that overlap.
        for rank in 0..team.size() {
            let patch = &random::patch(rng, &shape)[..];
            let mut from = Buffer::new(rng, model.slice(patch).shape());
            let (from, scale, blocking) = (from.view(), rng.i32(-3..4), rng.bool());
            model.slice_mut(patch).scaled_add(scale, &from);
            if rank == team.rank() && blocking {
                array.accumulate(patch, scale, &from)?;
            } else if rank == team.rank() {
                team.scope(|scope| array.start_accumulate(scope, patch, scale, &from).map(drop))?;
            }
        }
        assert_holds(&array, &model);
        let mut own_rng = Rng::with_seed(rng.u64(..) ^ team.rank() as u64);
        check_gets(&array, &model, &mut own_rng)?;
        team.barrier()
    })
}

pub fn index_lists_agree_with_ndarray(world: &Team) -> Result<()> {
    for_each_seed(world, 12, |team, rng| {
        let shape = random::shape(rng);
        let (array, mut model) = random::array(team, rng, &shape)?;
        let all: Vec<IxDyn> = indices(&shape[..]).into_iter().collect();
        let mut draw = || -> (Vec<Vec<usize>>, Vec<i32>) {
            let entry = |rng: &mut Rng| {
                (
                    all[rng.usize(..all.len())].slice().to_vec(),
                    rng.i32(-99..100),
                )
            };
            let count = rng.usize(..=all.len().min(60) * 2);
            (0..count).map(|_| entry(rng)).unzip()
        };
        let (list, values) = draw();
        for (index, &value) in list.iter().zip(&values) {
            model[&index[..]] = value;
        }
        if team.rank() == team.size() - 1 {
            array.scatter(&list, &values)?;
        }
        team.barrier()?;
        for rank in 0..team.size() {
            let (list, values) = draw();
            for (index, value) in list.iter().zip(&values) {
                model[&index[..]] -= 2 * value;
            }
            if rank == team.rank() {
                array.scatter_accumulate(&list, -2, &values)?;
            }
        }
        assert_holds(&array, &model);
        let (list, _) = draw();
        let expected: Vec<_> = list.iter().map(|index| model[&index[..]]).collect();
        assert_eq!(array.gather(&list)?, expected);
        team.barrier()
    })
}

pub fn counters_give_each_number_once(world: &Team) -> Result<()> {
    let counters =
        GlobalArray::<i32, _>::distributed(world, [4, 5], &Distribution::cyclic([1, 2]))?;
    let drawn = (0..50).map(|_| counters.read_increment([3, 2], 2));
    let mut drawn = world.collect(&drawn.collect::<Result<Vec<_>>>()?)?;
    drawn.sort();
    let total = 100 * world.size() as i32;
    assert_eq!(drawn, Vec::from_iter((0..total).step_by(2)));
    let mut expected = Array2::zeros([4, 5]);
    expected[[3, 2]] = total;
    assert_eq!(counters.get(s![.., ..])?, expected);
    world.barrier()
}

pub fn views_are_local_sides_of_windows(world: &Team) -> Result<()> {
    let window = world.allocate::<i32>(6)?;
    let next = window.at((world.rank() + 1) % world.size(), ..)?;
    let row = arr1(&[1, 2, 3]);
    let backwards = row.slice(s![..;-1]);
    world.put(next, Strided::from(backwards.broadcast([2, 3]).unwrap()))?;
    let mut spaced = arr1(&[0; 12]);
    world.get(next, Strided::from(spaced.slice_mut(s![..;2])))?;
    assert_eq!(spaced, arr1(&[3, 0, 2, 0, 1, 0, 3, 0, 2, 0, 1, 0]));
    world.barrier()
}

pub fn a_patch_takes_one_transfer_for_each_owner(world: &Team) -> Result<()> {
    for_each_seed(world, 24, |team, rng| {
        let shape = random::shape(rng);
        let array =
            Array::distributed(team, &shape[..], &random::blocks(rng, &shape, team.size()))?;
        let patch = &random::patch(rng, &shape)[..];
        let issued = || {
            let stats = team.stats();
            (stats.shm + stats.rdma + stats.server) as usize
        };
        let before = issued();
        let values = array.get(patch)?;
        array.accumulate(patch, 1, &values)?;
        assert_eq!(issued() - before, 2 * array.owners(patch)?.len());
        team.barrier()
    })
}
