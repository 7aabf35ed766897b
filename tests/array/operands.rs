//! Element-wise operations and reductions on patches.

use std::cell::Cell;

use farspan::array::ndarray::{Array2, ArrayD, Axis, Dimension, Zip};
use farspan::array::{Distribution, GlobalArray, Norm, s};
use farspan::{Complex32, Result, Team, bf16};
use fastrand::Rng;

use crate::embedded::Embedded;
use crate::random::{self, for_each_seed};
use crate::refusals::assert_refused;

fn integer(rng: &mut Rng) -> i32 {
    rng.i32(-20..20)
}

pub fn complex(rng: &mut Rng) -> Complex32 {
    Complex32::new(rng.i8(-3..4).into(), rng.i8(-3..4).into())
}

fn check_elementwise(team: &Team, rng: &mut Rng, shape: &[usize]) -> Result<()> {
    let mut a = Embedded::new(team, rng, shape, integer)?;
    let mut b = Embedded::new(team, rng, shape, integer)?;
    let mut c = Embedded::new(team, rng, shape, |rng| rng.u8(..))?;
    let (b_model, c_model) = (b.expected().to_owned(), c.expected().to_owned());
    assert_eq!(b.patch().to_array()?, b_model);
    assert_eq!(b.patch().sum()?, b_model.sum());
    assert_eq!(a.patch().dot(b.patch())?, (&a.expected() * &b_model).sum());

    a.patch_mut().scale(3)?;
    a.patch_mut().add(-2, b.patch())?;
    a.patch_mut().map(|x| x + 1)?;
    a.patch_mut().zip(c.patch(), |x, y| x - i32::from(y))?;
    (a.patch_mut()).zip2(c.patch(), b.patch(), |x, y, z| x + i32::from(y) * z)?;
    Zip::from(a.expected())
        .and(&b_model)
        .and(&c_model)
        .for_each(|x, &b, &c| {
            *x = 3 * *x - 2 * b + 1 + i32::from(c) * (b - 1);
        });
    a.check();
    b.patch_mut().copy_from(a.patch())?;
    b.expected().assign(&a.expected());
    b.check();
    let value = rng.i32(0..2);
    a.patch_mut().fill(value)?;
    a.expected().fill(value);
    a.check();
    a.assign(&b_model)?;
    a.check();
    Ok(())
}

pub fn elementwise_operations_agree_with_ndarray(world: &Team) -> Result<()> {
    for shape in [&[][..], &[300, 250]] {
        check_elementwise(world, &mut Rng::with_seed(world.size() as u64), shape)?;
    }
    for_each_seed(world, 20, |team, rng| {
        let shape = random::shape(rng);
        check_elementwise(team, rng, &shape)
    })
}

pub fn broadcasts_agree_with_ndarray(world: &Team) -> Result<()> {
    for_each_seed(world, 8, |team, rng| {
        let shape = random::shape(rng);
        let kept = &shape[rng.usize(..=shape.len())..];
        let small: Vec<_> = kept
            .iter()
            .map(|&len| if rng.bool() { 1 } else { len })
            .collect();
        let mut a = Embedded::new(team, rng, &shape, integer)?;
        let mut b = Embedded::new(team, rng, &small, integer)?;
        let model = b.expected().broadcast(&shape[..]).unwrap().to_owned();
        let wide = b.patch().broadcast(&shape)?;
        assert_eq!(
            (wide.to_array()?, wide.sum()?),
            (model.clone(), model.sum())
        );
        a.patch_mut().copy_from(&wide)?;
        a.patch_mut().add(2, &wide)?;
        a.expected().assign(&(model * 3));
        a.check();
        Ok(())
    })
}

pub fn reductions_agree_with_ndarray(world: &Team) -> Result<()> {
    for_each_seed(world, 12, |team, rng| {
        let shape = random::shape(rng);
        let mut a = Embedded::new(team, rng, &shape, integer)?;
        let mut b = Embedded::new(team, rng, &shape, complex)?;
        let (model, b_model) = (a.expected().to_owned(), b.expected().to_owned());
        let count = |x: i32| [1, x.abs()];
        let totals = (a.patch()).reduce([0; 2], count, |x, y| [x[0] + y[0], x[1] + y[1]])?;
        assert_eq!(totals, [model.len() as i32, model.mapv(i32::abs).sum()]);
        let mixed = (a.patch()).zip_reduce(b.patch(), 0, |x, y| x * y.im as i32, |x, y| x + y)?;
        assert_eq!(mixed, (&model * &b_model.mapv(|y| y.im as i32)).sum());
        // Of equal keys, `min_by_key` takes the first.
        for (found, sign) in [(a.patch().min_element(), 1), (a.patch().max_element(), -1)] {
            match model.indexed_iter().min_by_key(|at| sign * at.1) {
                Some((index, &value)) => assert_eq!(found?, (value, index.slice().to_vec())),
                None => assert_refused(found, "is empty"),
            }
        }

        let mut c = Embedded::new(team, rng, &shape, complex)?;
        let conjugated = (b_model.mapv(|y| y.conj()) * c.expected()).sum();
        assert_eq!(b.patch().dot_conjugated(c.patch())?, conjugated);
        let sizes = b_model.mapv(|y| f64::from(y.norm_sqr()).sqrt());
        let largest = |sizes: &ArrayD<f64>| sizes.fold(0.0, |x, &y| y.max(x));
        let mut norms = vec![
            (Norm::Euclidean, (&sizes * &sizes).sum().sqrt()),
            (Norm::Sum, sizes.sum()),
            (Norm::Max, largest(&sizes)),
        ];
        match shape.len() {
            1 => norms.extend([(Norm::One, sizes.sum()), (Norm::Infinity, largest(&sizes))]),
            2 => norms.extend([
                (Norm::One, largest(&sizes.sum_axis(Axis(0)))),
                (Norm::Infinity, largest(&sizes.sum_axis(Axis(1)))),
            ]),
            _ => assert_refused(b.patch().norm(Norm::One), "needs a matrix"),
        }
        for (norm, expected) in norms {
            assert!(
                (b.patch().norm(norm)? - expected).abs() <= 1e-12 * expected,
                "{norm:?}"
            );
        }
        Ok(())
    })
}

pub fn reductions_keep_extreme_values(world: &Team) -> Result<()> {
    let mut array = GlobalArray::<f64, _>::new(world, [10, 40])?;
    for value in [0.0, 1e-300, 1e300] {
        array.fill(value)?;
        assert!((array.norm(Norm::Euclidean)? - 20.0 * value).abs() <= 1e-13 * value);
    }
    array.patch_mut(s![3..;4, 5])?.fill(f64::NAN)?;
    for norm in [
        Norm::Euclidean,
        Norm::Sum,
        Norm::Max,
        Norm::One,
        Norm::Infinity,
    ] {
        assert!(array.norm(norm)?.is_nan(), "{norm:?}");
    }
    assert_eq!(array.max_element()?.1, [3, 5]);
    assert_eq!(array.t().min_element()?.1, [5, 3]);
    let one_each = GlobalArray::<u64, _>::new(world, [world.size()])?;
    let meets = |_| world.barrier().map_or(0, |()| 1);
    assert_eq!(one_each.reduce(0, meets, |a, b| a + b)?, world.size());
    // One running sum would stop at 256.
    let mut short = GlobalArray::distributed(world, [4096], &Distribution::blocks().parts([1]))?;
    short.fill(bf16::ONE)?;
    assert_eq!(short.sum()?, bf16::from_f32(4096.0));
    Ok(())
}

pub fn matrix_operations_agree_with_ndarray(world: &Team) -> Result<()> {
    let check = |team: &Team, rng: &mut Rng, side: usize| {
        let mut a = Embedded::new(team, rng, &[side, side], complex)?;
        let mut factors = Embedded::new(team, rng, &[side], complex)?;
        let line = factors.expected().to_owned();
        a.patch_mut().scale_rows(factors.patch())?;
        a.patch_mut().diagonal()?.add(2.0.into(), factors.patch())?;
        a.patch_mut().symmetrize()?;
        a.patch_mut().scale_columns(factors.patch())?;
        let mut model = &a.expected() * &line.view().insert_axis(Axis(1));
        model.diag_mut().scaled_add(2.0.into(), &line);
        a.expected()
            .assign(&((&model + &model.t()).mapv(|x| x * 0.5) * line));
        a.check();
        Ok(())
    };
    check(world, &mut Rng::with_seed(world.size() as u64), 260)?;
    for_each_seed(world, 6, move |team, rng| {
        let side = rng.usize(..30);
        check(team, rng, side)
    })
}

pub fn parts_of_one_array_are_operands_of_each_other(world: &Team) -> Result<()> {
    let mut array =
        GlobalArray::<f64, _>::distributed(world, [9, 9], &Distribution::cyclic([2, 2]))?;
    let mut model = Array2::from_shape_fn([9, 9], |(row, column)| (row * row + column) as f64);
    array.fill_with(|at| model[[at[0], at[1]]])?;
    let (top, bottom) = array.as_patch_mut().split_at(0, 4)?;
    let (left, mut corner) = bottom.split_at(1, 4)?;
    corner.matmul(-1.0, &left, top.as_patch().patch(s![.., 4..])?, 1.0)?;
    let product = model.slice(s![4.., ..4]).dot(&model.slice(s![..4, 4..]));
    model.slice_mut(s![4.., 4..]).scaled_add(-1.0, &product);
    assert_eq!(array.get(s![.., ..])?, model);
    world.barrier()
}

pub fn bad_operands_change_nothing(world: &Team) -> Result<()> {
    let mut array = GlobalArray::<f64, _>::new(world, [6, 4])?;
    let mut other = array.zeros_like()?;
    other.fill(1.0)?;
    assert_refused(array.patch(s![..7, ..]), "out of bounds on axis 0");
    assert_refused(array.t().patch(s![..5, ..]), "of shape [4, 6]");
    assert_refused(array.t().permuted([1, 1]), "the order [1, 1]");
    assert_refused(array.t().broadcast([4, 7]), "cannot be broadcast to [4, 7]");
    assert_refused(array.t().broadcast([1 << 60, 4, 6]), "cannot be broadcast");
    assert_refused(
        array.t().broadcast([1, 1, 1, 1, 1, 1, 4, 6]),
        "at most 7 axes",
    );
    assert_refused(array.patch(s![0, ..])?.diagonal(), "needs a matrix");
    assert_refused(array.as_patch_mut().split_at(1, 5), "index 5 of axis 1");
    assert_refused(array.zip(other.t(), |_, y| y), "but has [4, 6]");
    assert_refused(array.zip2(&other, other.t(), |_, y, _| y), "but has [4, 6]");
    assert_refused(array.scale_rows(other.patch(s![0, ..])?), "the shape [6]");
    assert_refused(array.symmetrize(), "needs a square matrix");
    assert_eq!(array.norm(Norm::Max)?, 0.0);
    Ok(())
}

/// Safe code may give another answer each time, so what is checked must be what is used.
pub fn an_argument_is_read_once(world: &Team) -> Result<()> {
    struct Changing<'a, T>(Cell<&'a [T]>, &'a [T]);
    impl<T> AsRef<[T]> for Changing<'_, T> {
        fn as_ref(&self) -> &[T] {
            self.0.replace(self.1)
        }
    }
    fn changing<'a, T>(first: &'a [T], later: &'a [T]) -> Changing<'a, T> {
        Changing(Cell::new(first), later)
    }
    let mut array = GlobalArray::<f64, _>::new(world, [6, 4])?;
    let permuted = array.as_patch_mut().permuted(changing(&[1, 0], &[0, 0]))?;
    assert_eq!(permuted.shape(), [4, 6]);
    let wide = array.t().broadcast(changing(&[2, 4, 6], &[9, 9]))?;
    assert_eq!(wide.shape(), [2, 4, 6]);
    let ranges = changing(&[0..2, 0..3], &[0..90, 0..90]);
    assert_eq!(array.get_periodic(ranges)?, Array2::zeros([2, 3]));
    assert_eq!(array.gather(&[changing(&[5, 3], &[99, 99])])?, [0.0]);
    Ok(())
}

pub fn ranks_must_name_the_same_patch(world: &Team) -> Result<()> {
    let team = world.split(Some(0), 0)?.expect("it has a colour");
    let mut array = GlobalArray::<f64, _>::new(&team, [6, 4])?;
    let outcome = array.patch_mut(s![world.rank(), ..])?.fill(1.0);
    assert_refused(outcome, "patches and other arrays");
    assert_eq!(array.get(s![.., ..])?, Array2::zeros([6, 4]));
    Ok(())
}
