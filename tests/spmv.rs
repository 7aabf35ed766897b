//! The `spmv` example, on files as users have them.

mod support;

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use support::{Job, Outcome, Route};

const GENERAL: &str = "%%MatrixMarket matrix coordinate real general\n";
const SYMMETRIC: &str = "%%MatrixMarket matrix coordinate real symmetric\n";

/// A vector as `numpy.save` writes it, but for the header's length.
fn npy(values: &[f64]) -> Vec<u8> {
    let length = values.len();
    let header = format!("{{'descr': '<f8', 'fortran_order': False, 'shape': ({length},), }}");
    let mut file = b"\x93NUMPY\x01\x00\x76\x00".to_vec();
    file.extend(format!("{header:117}\n").bytes());
    file.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    file
}

/// Runs the example, and returns the vector that it wrote, if it wrote one.
fn spmv(matrix: &[u8], x: &[f64], ranks: usize, route: Route) -> (Outcome, Option<Vec<f64>>) {
    let name = format!(
        "spmv-{:x}",
        fastrand::u64(..) ^ u64::from(std::process::id())
    );
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::create_dir_all(&directory).unwrap();
    let paths = ["M.mtx", "x.npy", "y.npy"].map(|name| directory.join(name));
    fs::write(&paths[0], matrix).unwrap();
    fs::write(&paths[1], npy(x)).unwrap();
    let mut job = Job::of(support::example("spmv"), ranks, route);
    job.command.args(&paths);
    let outcome = job.run();
    let y = fs::read(&paths[2]).ok().map(|file| {
        let header = usize::from(u16::from_le_bytes([file[8], file[9]]));
        let values = file[10 + header..].as_chunks().0.iter();
        values.copied().map(f64::from_le_bytes).collect()
    });
    fs::remove_dir_all(directory).unwrap();
    (outcome, y)
}

#[track_caller]
fn assert_product(matrix: &[u8], x: &[f64], y: &[f64], ranks: usize, route: Route) {
    let (outcome, found) = spmv(matrix, x, ranks, route);
    let whole_job = outcome.stdout.contains(&format!("\n{ranks} ranks"));
    assert!(outcome.status.success() && whole_job, "{outcome}");
    assert_eq!(found.as_deref(), Some(y), "{}", matrix.escape_ascii());
}

/// Small integers keep the sums exact.
fn random_matrices(ranks: usize, route: Route) {
    let mut rng = fastrand::Rng::with_seed(ranks as u64);
    for (banner, rows, columns) in [(GENERAL, 61, 40), (SYMMETRIC, 50, 50), (GENERAL, 2, 1)] {
        let x: Vec<f64> = (0..columns).map(|_| rng.i8(..).into()).collect();
        let mut y = vec![0.0; rows];
        let mut file = format!("{banner}{rows} {columns} 200\n");
        for _ in 0..200 {
            let (row, value) = (rng.usize(..rows), f64::from(rng.i8(..)) / 4.0);
            let column = rng.usize(
                ..if banner == SYMMETRIC {
                    row + 1
                } else {
                    columns
                },
            );
            writeln!(file, "{} {} {value:e}", row + 1, column + 1).unwrap();
            y[row] += value * x[column];
            if banner == SYMMETRIC && row != column {
                y[column] += value * x[row];
            }
        }
        assert_product(file.as_bytes(), &x, &y, ranks, route);
    }
}

fn other_forms_are_read(route: Route) {
    let forms: [(&[u8], [f64; 2]); 6] = [
        (
            b"\xef\xbb\xbf%%MatrixMarket  MATRIX Coordinate Real General\r\n% caf\xe9\r\n\r\n\
              2 2 2\r\n\t1\t2 +1.5E0\r\n\r\n% more\r\n 2 1 .5",
            [15.0, 0.5],
        ),
        (
            b"%%MatrixMarket matrix coordinate integer general\n2 2 1\n1 2 3\n",
            [30.0, 0.0],
        ),
        (
            b"%%MatrixMarket matrix coordinate pattern symmetric\n2 2 2\n1 1\n2 1\n",
            [11.0, 1.0],
        ),
        (
            b"%%MatrixMarket matrix coordinate real symmetric\n2 2 1\n1 2 2\n",
            [20.0, 2.0],
        ),
        (
            b"%%MatrixMarket matrix coordinate real skew-symmetric\n2 2 1\n2 1 2\n",
            [-20.0, 2.0],
        ),
        (
            b"%%MatrixMarket matrix coordinate real general\n2 2 0\n",
            [0.0, 0.0],
        ),
    ];
    for (matrix, y) in forms {
        assert_product(matrix, &[1.0, 10.0], &y, 2, route);
    }
}

#[rustfmt::skip]
const FAULTS: &[(&str, &str, &str)] = &[
    ("", "", "M.mtx: it is empty"),
    ("", "2 2 1\n1 1 1\n", "starts with a line such as"),
    ("", "%%MatrixMarket matrix array real general\n", "the matrix is dense"),
    ("", "%%MatrixMarket matrix coordinate complex general\n", "the matrix is complex"),
    (GENERAL, "% only a comment\n", "it has no size line"),
    (GENERAL, "2 2\n", "line 2 (\"2 2\"): the size line"),
    (GENERAL, "2 2 999999999999999999\n", "cut short at"),
    (GENERAL, "2 2 2\n1 1 1\n", "promises 2 entries, but it has 1"),
    (GENERAL, "2 2 1\n1 1 1\n2 2 1\n", "line 4 (\"2 2 1\"): the size line promises only 1"),
    (GENERAL, "2 2 1\n0 1 1\n", "a row from 1 to 2"),
    (GENERAL, "2 2 1\n1 3 1\n", "a column from 1 to 2"),
    (GENERAL, "2 2 2\n1 1 1,5\n2 2 1\n", "line 3 (\"1 1 1,5\"): an entry is"),
    (GENERAL, "2 3 0\n", "has 3 columns, but"),
    (GENERAL, "99999999999999 2 0\n", "out of memory"),
    (SYMMETRIC, "3 2 0\n", "a symmetric matrix is square"),
    (SYMMETRIC, "2 2 2\n2 1 1\n1 2 1\n", "one triangle only"),
];

fn faults_are_named(route: Route) {
    for (banner, rest, phrase) in FAULTS {
        let (outcome, y) = spmv(format!("{banner}{rest}").as_bytes(), &[1.0; 2], 2, route);
        outcome.assert_failed(&[phrase]);
        assert_eq!(y, None);
    }
}

fn main() -> ExitCode {
    fn trial(name: String, test: impl FnOnce() + Send + 'static) -> Trial {
        Trial::test(name, || {
            test();
            Ok(())
        })
    }
    let first = support::routes()[0];
    let mut trials = vec![
        trial("other_forms".into(), move || other_forms_are_read(first)),
        trial("faults".into(), move || faults_are_named(first)),
    ];
    for route in support::routes() {
        for ranks in support::rank_counts(&[1, 2, 3, 5]) {
            let name = format!("random_matrices::{}::{ranks}", route.name);
            trials.push(trial(name, move || random_matrices(ranks, route)));
        }
    }
    support::run_trials(&Arguments::from_args(), trials)
}
