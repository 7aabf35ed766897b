//! Contractions and permutations, against a loop over all indices.

use farspan::array::ndarray::{self, ArrayD, LinalgScalar};
use farspan::array::{Distribution, Float, GlobalArray, s};
use farspan::{Result, Team};
use fastrand::Rng;

use crate::embedded::Embedded;
use crate::operands::complex;
use crate::random::for_each_seed;
use crate::refusals::assert_refused;

/// Small whole numbers keep every product exact.
fn real(rng: &mut Rng) -> f64 {
    rng.i8(-3..4).into()
}

/// The two factors and the result, as indices into `lengths`.
struct Case {
    terms: [Vec<usize>; 3],
    lengths: Vec<usize>,
}

impl Case {
    /// The letters count from `a`.
    fn new(terms: [&str; 3], lengths: &[usize]) -> Self {
        Self {
            terms: terms.map(|term| term.bytes().map(|at| usize::from(at - b'a')).collect()),
            lengths: lengths.to_vec(),
        }
    }

    /// Its indices are rows, columns, terms or batches, and now and then in one factor alone, or
    /// twice in one.
    fn random(rng: &mut Rng) -> Self {
        let count = rng.usize(1..=6);
        let longest = [60, 25, 11, 6, 4, 3][count - 1];
        let lengths = (0..count).map(|_| rng.usize(1..=longest) * usize::from(rng.u8(..40) > 0));
        let (lengths, mut terms): (Vec<_>, [Vec<_>; 3]) = (lengths.collect(), Default::default());
        for index in 0..count {
            let rare: [&[usize]; 5] = [&[0, 1, 2], &[0], &[1], &[0, 0, 2], &[0, 1, 1]];
            let sides = match rng.usize(..14) {
                kind @ ..5 if count < 4 || kind < 3 => rare[kind],
                kind => &[[0, 2], [1, 2], [0, 1]][kind % 3],
            };
            sides.iter().for_each(|&side| terms[side].push(index));
        }
        terms.iter_mut().for_each(|term| rng.shuffle(term));
        Self { terms, lengths }
    }

    fn shape(&self, side: usize) -> Vec<usize> {
        self.terms[side]
            .iter()
            .map(|&index| self.lengths[index])
            .collect()
    }

    fn letters(&self, side: usize) -> String {
        self.terms[side]
            .iter()
            .map(|&index| char::from(b'a' + index as u8))
            .collect()
    }

    fn check<T: Float + LinalgScalar>(
        &self,
        team: &Team,
        rng: &mut Rng,
        operands: &mut [Embedded<T>; 3],
        number: fn(&mut Rng) -> T,
    ) -> Result<()> {
        let (alpha, beta) = (
            number(rng),
            [T::zero(), T::one(), number(rng)][rng.usize(..3)],
        );
        let [a, b, c] = operands;
        if beta == T::zero() {
            c.patch_mut().fill(T::zero() / beta)?;
        }
        let [left, right, result] = [0, 1, 2].map(|side| self.letters(side));
        let pattern = format!("{left}, {right} -> {result}");
        (c.patch_mut()).contract(&pattern, alpha, a.patch(), b.patch(), beta)?;
        if team.rank() == team.size() - 1 {
            let (a, b, mut c) = (a.expected(), b.expected(), c.expected());
            c.mapv_inplace(|old| beta * old);
            for index in ndarray::indices(&self.lengths[..]) {
                let at = |side: usize| Vec::from_iter(self.terms[side].iter().map(|&at| index[at]));
                let sum = &mut c[&at(2)[..]];
                *sum = *sum + alpha * a[&at(0)[..]] * b[&at(1)[..]];
            }
        }
        c.check();
        Ok(())
    }

    fn check_patches<T: Float + LinalgScalar>(
        &self,
        team: &Team,
        rng: &mut Rng,
        number: fn(&mut Rng) -> T,
    ) -> Result<()> {
        let [a, b, c] = [0, 1, 2].map(|side| Embedded::new(team, rng, &self.shape(side), number));
        self.check(team, rng, &mut [a?, b?, c?], number)
    }
}

pub fn contractions_agree_with_a_loop(world: &Team) -> Result<()> {
    for_each_seed(world, 24, |team, rng| match rng.u8(..3) {
        0 => Case::random(rng).check_patches(team, rng, complex),
        _ => Case::random(rng).check_patches(team, rng, real),
    })
}

/// The first two are shared out by their terms, evenly and as the larger factor lies. The third has
/// several steps along its batch.
pub fn every_sharing_of_work_agrees_with_a_loop(world: &Team) -> Result<()> {
    let (rng, ranks) = (&mut Rng::with_seed(3), world.size());
    let parts = |parts: [usize; 2]| Distribution::blocks().parts(parts);
    let matrices = ["ab", "bc", "ac"];
    let cases = [
        (
            matrices,
            [3, 4000, 2],
            [parts([1, 1]), parts([1, 1]), parts([ranks, 1])],
        ),
        (
            matrices,
            [4, 3000, 1],
            [Distribution::cyclic([4, 7]), parts([1, 1]), parts([1, 1])],
        ),
        (
            ["ab", "ab", "ab"],
            [170, 140, 1],
            [parts([1, ranks]), parts([ranks, 1]), parts([1, 1])],
        ),
    ];
    for (terms, lengths, distributions) in cases {
        let case = Case::new(terms, &lengths);
        let [a, b, c] = [0, 1, 2].map(|side| {
            let model = ArrayD::from_shape_simple_fn(case.shape(side), || real(rng));
            Embedded::whole(world, model, &distributions[side])
        });
        case.check(world, rng, &mut [a?, b?, c?], real)?;
    }
    // This result lies on one rank, and the others help to compute it.
    let mut a = GlobalArray::new(world, [200, 600])?;
    a.fill_with(|at| (at[0] + at[1] % 2) as f64)?;
    let mut c = GlobalArray::distributed(world, [200, 200], &parts([1, 1]))?;
    c.fill(1.0)?;
    c.as_patch_mut().matmul(1.0, &a, a.t(), 2.0)?;
    let expected = |(i, j): (usize, usize)| (2 + 300 * (i * j + (i + 1) * (j + 1))) as f64;
    assert!(
        c.get(s![.., ..])?
            .indexed_iter()
            .all(|(at, &value)| value == expected(at))
    );
    world.barrier()
}

pub fn matrices_multiply_vectors(world: &Team) -> Result<()> {
    for_each_seed(world, 4, |team, rng| {
        let [rows, columns] = [(); 2].map(|()| rng.usize(1..40));
        let mut a = Embedded::new(team, rng, &[rows, columns], real)?;
        let mut x = Embedded::new(team, rng, &[columns], real)?;
        let mut y = Embedded::new(team, rng, &[rows], real)?;
        y.patch_mut().matmul(2.0, a.patch(), x.patch(), 0.0)?;
        x.patch_mut().matmul(1.0, y.patch(), a.patch(), 0.0)?;
        let a = a.expected().into_dimensionality::<ndarray::Ix2>().unwrap();
        let product = a.dot(&x.expected().flatten()) * 2.0;
        y.expected().assign(&product);
        x.expected().assign(&product.dot(&a));
        y.check();
        x.check();
        Ok(())
    })?;
    let (mut one, mut sums) = (GlobalArray::new(world, [1])?, GlobalArray::new(world, [5])?);
    let mut a = GlobalArray::new(world, [5, 7])?;
    one.fill(1.0)?;
    a.fill_with(|at| (at[0] + at[1]) as f64)?;
    (sums.as_patch_mut()).matmul(1.0, &a, one.as_patch().broadcast([7])?, 0.0)?;
    assert_eq!(sums.get(s![..])?.to_vec(), [21.0, 28.0, 35.0, 42.0, 49.0]);
    world.barrier()
}

pub fn permutations_agree_with_ndarray(world: &Team) -> Result<()> {
    for_each_seed(world, 8, |team, rng| {
        let lengths = crate::random::shape(rng);
        let mut order = Vec::from_iter(0..lengths.len());
        rng.shuffle(&mut order);
        let terms = [(0..lengths.len()).collect(), Vec::new(), order.clone()];
        let case = Case { terms, lengths };
        let mut a = Embedded::new(team, rng, &case.shape(0), real)?;
        let mut c = Embedded::new(team, rng, &case.shape(2), real)?;
        let (alpha, beta) = [(1.0, 0.0), (2.0, 0.0), (1.0, 1.0), (-1.0, 3.0)][rng.usize(..4)];
        let pattern = format!("{}->{}", case.letters(0), case.letters(2));
        c.patch_mut().permute(&pattern, alpha, a.patch(), beta)?;
        let turned = a.expected().permuted_axes(order);
        c.expected()
            .zip_mut_with(&turned, |c, a| *c = alpha * a + beta * *c);
        c.check();
        Ok(())
    })
}

pub fn bad_patterns_name_their_index(world: &Team) -> Result<()> {
    let mut a = GlobalArray::<f64, _>::new(world, [3, 4])?;
    let mut c = GlobalArray::new(world, [3, 3])?;
    a.fill(1.0)?;
    for (pattern, phrase) in [
        (
            "ik,kj->ij",
            "'k' has length 4 in the first factor, but 3 in the second factor",
        ),
        (
            "ik,jk->ik",
            "'k' has length 4 in the first factor, but 3 in the result",
        ),
        ("ik,jk->iz", "'z' is in the result alone"),
        ("ik,jk->ii", "'i' is twice in the result"),
        (
            "ikl,jk->ij",
            "\"ikl\" has 3 indices, but the first factor has the shape [3, 4]",
        ),
        ("i1,j1->ij", "'1' is not a letter"),
        ("ik,jk", "`->` is missing"),
        ("ik->ij", "must be 2 terms"),
    ] {
        assert_refused(c.contract(pattern, 1.0, &a, &a, 1.0), phrase);
    }
    assert_refused(c.permute("ij->ji", 1.0, &a, 1.0), "'j' has length 4");
    let mut row = c.patch_mut(s![0, ..])?;
    assert_refused(
        row.permute("ij->i", 1.0, &a, 1.0),
        "'j' is not in the result",
    );
    assert_refused(row.matmul(1.0, &a, &a, 1.0), "do not multiply");
    assert_eq!(c.dot(&c)?, 0.0);
    Ok(())
}
