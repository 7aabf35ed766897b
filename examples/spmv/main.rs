//! Multiplies a sparse matrix by a vector, over a star forest.
//!
//! ```text
//! cargo run --release --example spmv -- M.mtx x.npy y.npy
//! ```
//!
//! `M.mtx` is a Matrix Market coordinate file, and `x.npy` a vector of `float64`. The product goes
//! to `y.npy`, once it agrees with a serial one. `FARSPAN_RANKS` sets the number of processes. The
//! communication is in `rows.rs`.

mod market;
mod rows;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use farspan::array::ndarray::{Array1, Ix1};
use farspan::array::{Distribution, GlobalArray, Order, s};
use farspan::{Error, Op, Result, Team};
use market::Matrix;
use rows::Rows;

const USAGE: &str = "usage: spmv M.mtx x.npy y.npy";

type Vector = GlobalArray<f64, Ix1>;

fn main() -> ExitCode {
    let arguments: Vec<PathBuf> = std::env::args_os().skip(1).map(Into::into).collect();
    let outcome = match arguments.as_slice() {
        [matrix, x, y] => farspan::run(|world| multiply(world, matrix, x, y)),
        [flag] if flag == "-h" || flag == "--help" => {
            println!("{USAGE}");
            Ok(())
        }
        _ => Err(Error::other(USAGE)),
    };
    if let Err(error) = outcome {
        eprintln!("spmv: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

/// Rank 0 reads the matrix, deals out its rows, and keeps it for the check.
fn multiply(world: &Team, matrix_path: &Path, x_path: &Path, y_path: &Path) -> Result<()> {
    let is_first = world.rank() == 0;
    let report = |line: String| {
        if is_first {
            println!("{line}");
        }
    };
    // Finding this out after the work would waste it.
    if !(std::path::absolute(y_path)?.parent()).is_some_and(Path::is_dir) {
        let path = y_path.display();
        return Err(Error::other(format!("{path} is in no existing directory")));
    }
    let mut x = Vector::load_npy(world, x_path, &Distribution::blocks())?;
    let mut matrix = Matrix::default();
    if is_first {
        matrix = market::read(matrix_path)?;
        if matrix.columns != x.shape()[0] {
            return Err(Error::other(format!(
                "{} has {} columns, but {} has {} elements",
                matrix_path.display(),
                matrix.columns,
                x_path.display(),
                x.shape()[0]
            )));
        }
    }
    report(format!(
        "read a {} x {} matrix with {} entries",
        matrix.rows,
        matrix.columns,
        matrix.entries.len()
    ));
    world.broadcast(0, std::slice::from_mut(&mut matrix.rows))?;
    let mut y = Vector::new(world, matrix.rows)?;

    let mut rows = Rows::deal(world, &mut matrix.entries, &x, &y)?;
    let mut ghosts = [rows.ghosts()];
    world.reduce_in_place(0, Op::Sum, &mut ghosts)?;
    report(format!(
        "{} ranks exchange {} values of the vector",
        world.size(),
        ghosts[0]
    ));

    let start = Instant::now();
    x.with_local(|x| {
        y.with_local(|y| {
            let x = x.view().to_slice().expect("a block is contiguous");
            rows.multiply(x, y.view_mut().into_slice().expect("a block is contiguous"))
        })
    })?;
    report(format!("multiplied in {:.1?}", start.elapsed()));

    if is_first {
        report(match check(&matrix, &x.get(s![..])?, &y.get(s![..])?)? {
            0 => "check passed: it agrees with a serial product".to_owned(),
            left_out => format!("checked all but {left_out} rows, which meet NaN or infinity"),
        });
    }
    y.save_npy(y_path, Order::C)?;
    report(format!("wrote {}", y_path.display()));
    Ok(())
}

/// Allows each row what summing its terms in another order can change. Returns the number of rows
/// for which it can say nothing.
fn check(matrix: &Matrix, x: &Array1<f64>, y: &Array1<f64>) -> Result<usize> {
    let mut rows = vec![(0.0, 0.0, 0.0); matrix.rows];
    for entry in &matrix.entries {
        let term = entry.value * x[entry.column];
        let (sum, magnitude, terms) = &mut rows[entry.row];
        *sum += term;
        *magnitude += term.abs();
        *terms += 1.0;
    }
    let mut left_out = 0;
    for (row, (&found, (sum, magnitude, terms))) in y.iter().zip(rows).enumerate() {
        let allowed = 2.0 * f64::EPSILON * terms * magnitude;
        if !allowed.is_finite() {
            left_out += 1;
        } else if found.is_nan() || (found - sum).abs() > allowed {
            return Err(Error::other(format!(
                "element {row} of the product is {found}, but a serial product gives {sum}"
            )));
        }
    }
    Ok(left_out)
}
