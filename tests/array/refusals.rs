//! Bad arguments.

use farspan::array::ndarray::{Array2, Slice, SliceInfoElem};
use farspan::array::{Distribution, GlobalArray, s};
use farspan::{Result, Team};

use crate::random::Array;

#[track_caller]
pub fn assert_refused<R>(outcome: Result<R>, phrase: &str) {
    let message = outcome.err().expect("an error").to_string();
    assert!(message.contains(phrase), "no {phrase:?} in {message:?}");
}

pub fn bad_distributions_fail_on_every_rank(world: &Team) -> Result<()> {
    let blocks = Distribution::blocks;
    let cases: [(&[usize], _, _); 14] = [
        (&[], blocks(), "1 to 7 dimensions"),
        (&[1; 8], blocks(), "1 to 7 dimensions"),
        (&[1 << 40, 1 << 40], blocks(), "too large to address"),
        (&[1 << 25, 1 << 25], blocks(), "out of memory"),
        (&[4, 4], blocks().parts([1]), "1 numbers of parts"),
        (&[4, 4], blocks().parts([0, 1]), "make 0 blocks"),
        (&[4, 4], blocks().parts([3, 3]), "make 9 blocks"),
        (&[4], blocks().ghosts([1, 1]), "2 ghost widths"),
        (&[4], blocks().ghosts([usize::MAX]), "too large to address"),
        (&[4], blocks().ghosts([5]).periodic([true]), "5 ghost cells"),
        (&[4], Distribution::cyclic([0]), "block [0] is empty"),
        (&[4], Distribution::cyclic([1]).ghosts([1]), "not a cyclic"),
        (&[4], Distribution::irregular([[3]]), "add up to 3"),
        (&[4, 4], Distribution::irregular([[4]]), "1 lists"),
    ];
    for (shape, distribution, phrase) in cases {
        assert_refused(Array::distributed(world, shape, &distribution), phrase);
    }
    if world.size() > 1 {
        let shape = [4 + usize::from(world.rank() == 1)];
        assert_refused(Array::new(world, &shape[..]), "the ranks differ");
    }
    Ok(())
}

pub fn refused_calls_change_nothing(world: &Team) -> Result<()> {
    let mut array = GlobalArray::<f64, _>::new(world, [6, 4])?;
    let (ones, backwards) = (Array2::ones([2, 4]), Slice::new(3, Some(1), 1));
    assert_refused(array.put(s![5..7, ..], &ones), "`5..7` is out of bounds");
    assert_refused(array.get(s![-7, ..]), "out of bounds on axis 0");
    assert_refused(array.get(s![.., 4]), "out of bounds on axis 1");
    assert_refused(array.get(s![backwards, ..]), "ends before it starts");
    assert_refused(
        array.accumulate(s![..4, ..2], 1.0, &ones),
        "the patch has the shape [4, 2], but the view has [2, 4]",
    );
    assert_refused(
        array.scatter(&[[0, 0], [6, 0]], &[1.0; 2]),
        "no index [6, 0]",
    );
    assert_refused(array.scatter(&[[0, 0]], &[1.0; 2]), "2 elements");
    assert_refused(array.gather(&[[0]]), "no index [0]");
    assert_refused(array.share(world.size()), "there is no rank");

    let mut other = GlobalArray::new(world, [4, 6])?;
    other.fill(1.0)?;
    assert_refused(array.add(1.0, &other), "must have the shape [6, 4]");
    assert_refused(array.dot(&other), "must have the shape [6, 4]");
    assert_refused(array.copy_from(&other), "must have the shape [6, 4]");
    assert_refused(array.matmul(1.0, &other, &other, 1.0), "do not multiply");
    assert_eq!(array.get(s![.., ..])?, Array2::zeros([6, 4]));

    let line = Array::new(world, &[5][..])?;
    let still = SliceInfoElem::Slice {
        start: 0,
        end: None,
        step: 0,
    };
    assert_refused(line.get(&[still][..]), "a step of 0");
    assert_refused(line.get(&[(..).into(); 2][..]), "the patch has 2 axes");
    assert_eq!(line.get(s![1..;isize::MAX])?.len(), 1);
    world.barrier()
}

/// Rank 0 takes itself for the only user of its share, which rank 1's threads may still be reading.
pub fn writing_meets_reading(world: &Team) -> Result<()> {
    let mut array = GlobalArray::<f64, _>::new(world, [6, 4])?;
    if world.rank() == 0 {
        array.fill(1.0)?;
    } else {
        array.dot(&array)?;
    }
    Ok(())
}

/// Every rank gets an error that names both calls, and no array changes.
pub fn ranks_must_make_the_same_call(world: &Team) -> Result<()> {
    type Matrix = GlobalArray<f64, farspan::array::ndarray::Ix2>;
    type Call = fn(&mut Matrix, &[Matrix; 2]) -> Result<()>;
    let copy: Call = |array, others| array.copy_from(&others[0]);
    let cases: [(Call, _); 5] = [
        (|array, _| array.fill(1.0), "called fill"),
        (|array, _| array.with_local(|_| Ok(())), "called with_local"),
        (|array, others| array.add(1.0, &others[0]), "called add"),
        (
            |array, others| array.transpose_from(&others[0]),
            "called transpose_from",
        ),
        // The second of these belongs to another team, and has another shape.
        (|array, others| array.copy_from(&others[1]), "other arrays"),
    ];
    for (odd_call, phrase) in cases {
        let team = world.split(Some(0), 0)?.expect("it has a colour");
        let mut array = GlobalArray::new(&team, [4, 4])?;
        let mut others = [
            GlobalArray::new(&team, [4, 4])?,
            GlobalArray::new(world, [4, 5])?,
        ];
        others[0].fill(2.0)?;
        let call = if world.rank() == world.size() - 1 {
            odd_call
        } else {
            copy
        };
        let report = call(&mut array, &others).unwrap_err().to_string();
        assert!(
            report.contains(phrase) && report.contains("called copy_from"),
            "{report}"
        );
        assert_eq!(array.get(s![.., ..])?, Array2::zeros([4, 4]));
    }
    Ok(())
}

/// A rank that could imitate the array's collectives would get a window onto its memory, and could
/// put into the elements that `with_local` has lent to another.
pub fn a_program_cannot_imitate_an_array(world: &Team) -> Result<()> {
    type Imitation = fn(&Team) -> Result<()>;
    let imitations: [Imitation; 3] = [
        |team| team.all_reduce_in_place(farspan::Op::Max, &mut [0_u64; 2]),
        |team| team.all_reduce_in_place(farspan::Op::Min, &mut [0_u64]),
        |team| team.allocate::<f64>(4).map(drop),
    ];
    for imitate in imitations {
        let team = world.split(Some(0), 0)?.expect("it has a colour");
        let outcome = match world.rank() {
            0 => GlobalArray::<f64, _>::new(&team, [8]).map(drop),
            _ => imitate(&team),
        };
        assert_refused(outcome, "rank 0 called GlobalArray::new(f64)");
    }
    Ok(())
}
