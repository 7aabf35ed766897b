//! Collective operations on whole arrays.

use farspan::array::ndarray::{Array2, ArrayD, Ix2, LinalgScalar};
use farspan::array::{Distribution, Float, GlobalArray, s};
use farspan::{Complex32, Result, Team};
use fastrand::Rng;

use crate::random::{self, Array, assert_holds, for_each_seed};

pub fn whole_arrays_agree_with_ndarray(world: &Team) -> Result<()> {
    for_each_seed(world, 16, |team, rng| {
        let shape = random::shape(rng);
        let (mut a, mut a_model) = random::array(team, rng, &shape)?;
        let (mut b, b_model) = random::array(team, rng, &shape)?;
        assert_eq!(a.dot(&b)?, (&a_model * &b_model).sum());
        a.scale(-3)?;
        a.add(2, &b)?;
        a_model = a_model * -3 + b_model * 2;
        b.copy_from(&a)?;
        a.fill(9)?;
        assert_holds(&a, &ArrayD::from_elem(shape, 9));
        assert_holds(&b, &a_model);

        let turned_model = a_model.reversed_axes();
        let (mut turned, _) = random::array(team, rng, turned_model.shape())?;
        turned.transpose_from(&b)?;
        assert_holds(&turned, &turned_model);
        Ok(())
    })
}

/// Each half of the world works on its own array, with one of the whole world.
pub fn large_arrays_span_several_tiles(world: &Team) -> Result<()> {
    let half = world.split(Some(world.rank() % 2), 0)?.unwrap();
    let model = random::values(&mut Rng::with_seed(1), &[401, 350]);
    let source = random::holding(world, &model, &Distribution::cyclic([7, 50]))?;
    let on_one_rank = Distribution::blocks().parts([1, 1]);
    let mut sum = Array::distributed(&half, model.shape(), &on_one_rank)?;
    sum.copy_from(&source)?;
    sum.add(1, &source)?;
    let dot = sum.dot(&source)?;
    if half.rank() == 0 {
        assert_eq!(
            dot,
            model.iter().map(|value| 2 * value * value).sum::<i32>()
        );
    }
    world.barrier()
}

/// Small whole numbers keep every product exact.
fn check_product<T: Float + LinalgScalar>(
    team: &Team,
    rng: &mut Rng,
    [rows, terms, columns]: [usize; 3],
    number: fn(&mut Rng) -> T,
) -> Result<()> {
    let mut matrix = |shape: [usize; 2]| -> Result<(GlobalArray<T, Ix2>, Array2<T>)> {
        let distribution = random::distribution(rng, &shape, team.size());
        let array = GlobalArray::distributed(team, shape, &distribution)?;
        let model = Array2::from_shape_simple_fn(shape, || number(rng));
        if team.rank() == 0 {
            array.put(s![.., ..], &model)?;
        }
        Ok((array, model))
    };
    let (a, a_model) = matrix([rows, terms])?;
    let (b, b_model) = matrix([terms, columns])?;
    let (mut c, c_model) = matrix([rows, columns])?;
    let alpha = number(rng) + T::one() + T::one() + T::one() + T::one();
    let beta = [T::zero(), T::one(), number(rng)][rng.usize(..3)];
    if beta == T::zero() {
        c.fill(T::zero() / beta)?;
    }
    let mut done = Vec::new();
    c.matmul_with_progress(alpha, &a, &b, beta, &mut |fraction| done.push(fraction))?;
    assert!(done.is_sorted() && done.last().is_none_or(|&last| last == 1.0));
    if team.rank() == team.size() - 1 {
        let expected = a_model.dot(&b_model).mapv(|x| alpha * x) + c_model.mapv(|x| beta * x);
        assert_eq!(c.get(s![.., ..])?, expected);
    }
    team.barrier()
}

pub fn products_agree_with_ndarray(world: &Team) -> Result<()> {
    let real = |rng: &mut Rng| f64::from(rng.i8(-3..4));
    // No terms, and more terms, rows and columns than one step takes.
    let mut rng = Rng::with_seed(2);
    for sizes in [
        [3, 0, 4],
        [0, 2, 3],
        [7, 1100, 9],
        [4200, 2, 2],
        [2, 2, 8300],
        [400, 520, 1],
    ] {
        check_product(world, &mut rng, sizes, real)?;
    }
    for_each_seed(world, 10, |team, rng| {
        let sizes = [(); 3].map(|()| rng.usize(1..40));
        if rng.bool() {
            return check_product(team, rng, sizes, |rng| f64::from(rng.i8(-3..4)));
        }
        check_product(team, rng, sizes, |rng| {
            Complex32::new(rng.i8(-3..4).into(), rng.i8(-3..4).into())
        })
    })
}
