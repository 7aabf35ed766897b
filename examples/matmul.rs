//! Multiplies two matrices from NumPy files, checks the product, and writes it to a third.
//!
//! ```text
//! cargo run --release --example matmul -- A.npy B.npy C.npy
//! ```
//!
//! The files hold `float64`. No rank holds a whole matrix; `FARSPAN_RANKS` sets their number.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use farspan::array::ndarray::Ix2;
use farspan::array::{Distribution, GlobalArray, Order};
use farspan::{Error, Op, Result, Team};

const USAGE: &str = "usage: matmul A.npy B.npy C.npy (writes the product of A and B to C)";

type Matrix = GlobalArray<f64, Ix2>;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let outcome = match arguments.as_slice() {
        [a, b, c] => farspan::run(|world| multiply(world, a, b, c)),
        [flag] if flag == "-h" || flag == "--help" => {
            println!("{USAGE}");
            Ok(())
        }
        _ => Err(Error::other(USAGE)),
    };
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    eprintln!("matmul: {error}");
    ExitCode::FAILURE
}

fn multiply(world: &Team, a_path: &Path, b_path: &Path, c_path: &Path) -> Result<()> {
    let say = |line: String| {
        if world.rank() == 0 {
            println!("{line}");
        }
    };
    // Finding this out after the work would waste it.
    if !std::path::absolute(c_path)?
        .parent()
        .is_some_and(Path::is_dir)
    {
        let path = c_path.display();
        return Err(Error::other(format!("{path} is in no existing directory")));
    }
    let mut a = Matrix::load_npy(world, a_path, &Distribution::blocks())?;
    let mut b = Matrix::load_npy(world, b_path, &Distribution::blocks())?;
    let [rows, terms, b_rows, columns] = [a.shape()[0], a.shape()[1], b.shape()[0], b.shape()[1]];
    if terms != b_rows {
        let (a, b) = (a_path.display(), b_path.display());
        return Err(Error::other(format!(
            "the shapes do not match: {a} is {rows} x {terms}, so {b} needs {terms} rows, but it \
             is {b_rows} x {columns}"
        )));
    }
    let ranks = world.size();
    say(format!(
        "{rows} x {terms} times {terms} x {columns}, {ranks} ranks"
    ));

    let mut c = Matrix::new(world, [rows, columns])?;
    let (start, mut reported) = (Instant::now(), Instant::now());
    c.matmul_with_progress(1.0, &a, &b, 0.0, &mut |done| {
        if world.rank() == 0 && reported.elapsed() > Duration::from_secs(1) {
            eprintln!("{:3.0}% multiplied", 100.0 * done);
            reported = Instant::now();
        }
    })?;
    let seconds = start.elapsed().as_secs_f64();
    let rate = 2e-9 * rows as f64 * terms as f64 * columns as f64 / seconds;
    say(format!(
        "multiplied in {seconds:.3} s, at {rate:.1} GFLOP/s"
    ));

    say(match check(&mut a, &mut b, &mut c)? {
        0 => "check passed: C x = A (B x) for a random x".to_owned(),
        left_out => format!(
            "checked {} of {rows} rows: the others meet NaN, infinity or overflow",
            rows - left_out
        ),
    });
    c.save_npy(c_path, Order::C)?;
    say(format!("wrote {}", c_path.display()));
    Ok(())
}

/// Freivalds' test. Returns the number of rows for which it can say nothing.
fn check(a: &mut Matrix, b: &mut Matrix, c: &mut Matrix) -> Result<usize> {
    let (terms, columns) = (b.shape()[0], b.shape()[1]);
    let mut rng = fastrand::Rng::with_seed(1);
    let x: Vec<_> = (0..columns).map(|_| [1.0 + rng.f64(); 2]).collect();
    let (found, expected) = (apply(c, &x)?, apply(a, &apply(b, &x)?)?);
    let rounding = 2.0 * (terms + columns) as f64 * f64::EPSILON;
    let mut left_out = 0;
    for (row, ([found, _], [expected, magnitude])) in found.into_iter().zip(expected).enumerate() {
        // Each product that underflows loses up to this much times epsilon.
        let underflow = f64::MIN_POSITIVE * (terms + columns) as f64;
        let is_close = (found - expected).abs() <= rounding * (magnitude + underflow);
        if !magnitude.is_finite() {
            left_out += 1;
        } else if !is_close {
            return Err(Error::other(format!(
                "the check failed in row {row}: C x is {found:e}, but A (B x) is {expected:e}"
            )));
        }
    }
    Ok(left_out)
}

/// `matrix * x` on every rank. Each value comes with the sum of its terms' magnitudes, which bounds
/// its rounding error.
fn apply(matrix: &mut Matrix, x: &[[f64; 2]]) -> Result<Vec<[f64; 2]>> {
    let mut y = vec![[0.0; 2]; matrix.shape()[0]];
    matrix.with_local(|local| {
        let share = local.share();
        for (row, elements) in share.ranges(0).flatten().zip(local.view().rows()) {
            for (column, element) in share.ranges(1).flatten().zip(elements) {
                y[row][0] += element * x[column][0];
                y[row][1] += element.abs() * (x[column][1] + f64::MIN_POSITIVE);
            }
        }
        Ok(())
    })?;
    let team = matrix.team();
    team.all_reduce_in_place(Op::Sum, y.as_flattened_mut())?;
    Ok(y)
}
