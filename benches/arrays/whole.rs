//! Operations on whole arrays. `whole.c` has the same for Global Arrays.

use farspan::array::{GlobalArray, Norm};
use farspan::{Result, Team};

use crate::{Matrix, time};

const SIDE: usize = 2048;
const SOLVED_SIDE: usize = 512;
const REPEATS: usize = 5;

pub const CASES: [&str; 17] = [
    "fill",
    "scale",
    "add",
    "copy",
    "dot",
    "transpose",
    "symmetrize",
    "multiply elements",
    "absolute values",
    "largest element",
    "1-norm",
    "scale rows",
    "shift diagonal",
    "copy a shifted patch",
    "matmul, 512",
    "solve, 512",
    "eigh, 512",
];

/// Prints the seconds of each of `CASES`.
pub fn measure(world: &Team) -> Result<()> {
    let best = |work: &mut dyn FnMut() -> Result<()>| {
        let seconds = (0..REPEATS).map(|_| time(world, &mut *work));
        let best = seconds
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .reduce(f64::min);
        best.filter(|_| world.rank() == 0)
            .inspect(|best| println!("{best}"));
        Ok::<_, farspan::Error>(())
    };
    let (mut a, mut b) = (
        Matrix::new(world, [SIDE; 2])?,
        Matrix::new(world, [SIDE; 2])?,
    );
    let mut ones = GlobalArray::new(world, [SIDE])?;
    ones.fill(1.0)?;
    b.fill(1.0)?;
    best(&mut || a.fill(2.0))?;
    best(&mut || a.scale(-1.0))?;
    best(&mut || a.add(0.5, &b))?;
    assert_eq!(a.sum()?, 0.5 * (SIDE * SIDE) as f64);
    best(&mut || a.copy_from(&b))?;
    best(&mut || a.dot(&b).map(|dot| assert_eq!(dot, (SIDE * SIDE) as f64)))?;
    best(&mut || a.transpose_from(&b))?;
    best(&mut || a.symmetrize())?;
    best(&mut || a.zip(&b, |a, b| a * b))?;
    best(&mut || a.map(f64::abs))?;
    best(&mut || a.max_element().map(|max| assert_eq!(max.0, 1.0)))?;
    best(&mut || a.norm(Norm::One).map(|norm| assert_eq!(norm, SIDE as f64)))?;
    best(&mut || a.scale_rows(&ones))?;
    best(&mut || a.as_patch_mut().diagonal()?.map(|x| x + 1.0))?;
    assert_eq!(a.sum()?, (SIDE * (SIDE + REPEATS)) as f64);
    let (low, high) = (
        farspan::array::s![..1500, ..1500],
        farspan::array::s![500..2000, 500..2000],
    );
    best(&mut || a.patch_mut(low)?.copy_from(b.patch(high)?))?;

    let new = || Matrix::new(world, [SOLVED_SIDE; 2]);
    let (mut a, mut c, mut x) = (new()?, new()?, new()?);
    a.fill_with(|at| 1.0 / (1 + at[0].abs_diff(at[1])) as f64)?;
    best(&mut || c.matmul(1.0, &a, &a, 0.0))?;
    best(&mut || x.copy_from(&c).and_then(|()| x.solve(&a)))?;
    assert!(x.zip_reduce(&a, 0.0, |x, a| (x - a).abs(), f64::max)? < 1e-9);
    let trace = |(values, _): (Vec<f64>, _)| values.iter().sum::<f64>() / SOLVED_SIDE as f64;
    best(&mut || {
        a.eigh()
            .map(|eigen| assert!((trace(eigen) - 1.0).abs() < 1e-9))
    })
}
