//! The `matmul` and `heat` examples, as users run them.

mod support;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use npyz::{NpyFile, Order, WriteOptions, WriterBuilder};
use support::{Job, Outcome, Route};

/// Where and how an example runs.
struct Setting {
    directory: PathBuf,
    ranks: usize,
    route: Route,
}

impl Setting {
    fn run(&self, example: &str, arguments: &[&str]) -> Outcome {
        let mut job = Job::of(support::example(example), self.ranks, self.route);
        job.command.args(arguments).current_dir(&self.directory);
        job.run()
    }

    #[track_caller]
    fn pass(&self, example: &str, arguments: &[&str], phrase: &str) {
        let outcome = self.run(example, arguments);
        let says = |phrase: &str| outcome.stdout.contains(phrase);
        let size = format!(", {} ranks", self.ranks);
        assert!(
            outcome.status.success() && says(&size) && says(phrase),
            "{outcome}"
        );
    }

    fn write(&self, name: &str, shape: [u64; 2], order: Order, values: &[f64]) {
        let file = File::create(self.directory.join(name)).unwrap();
        let options = WriteOptions::new().default_dtype().shape(&shape);
        let mut writer = options.order(order).writer(file).begin_nd().unwrap();
        writer.extend(values.iter().copied()).unwrap();
        writer.finish().unwrap();
    }

    fn read(&self, name: &str) -> (Vec<u64>, Vec<f64>) {
        let file = NpyFile::new(File::open(self.directory.join(name)).unwrap()).unwrap();
        assert_eq!(file.order(), Order::C);
        (file.shape().to_vec(), file.into_vec().unwrap())
    }
}

fn matmul_writes_the_product(setting: &Setting) {
    let (rows, terms, columns) = (37, 530, 21);
    let mut rng = fastrand::Rng::with_seed(3);
    let mut random = |len| Vec::from_iter((0..len).map(|_| rng.f64() - 0.5));
    let (a, b) = (random(rows * terms), random(terms * columns));
    setting.write("a.npy", [37, 530], Order::C, &a);
    setting.write("b.npy", [530, 21], Order::Fortran, &b);
    setting.pass("matmul", &["a.npy", "b.npy", "c.npy"], "check passed");
    let (shape, c) = setting.read("c.npy");
    assert_eq!(shape, [37, 21]);
    for (index, found) in c.iter().enumerate() {
        let (row, column) = (index / columns * terms, index % columns * terms);
        let expected: f64 = (0..terms).map(|at| a[row + at] * b[column + at]).sum();
        assert!((found - expected).abs() < 1e-11, "element {index}");
    }
}

fn matmul_takes_odd_matrices(setting: &Setting) {
    setting.write("a.npy", [2, 1], Order::C, &[f64::INFINITY, 1e-200]);
    setting.write("b.npy", [1, 2], Order::C, &[1e-200, 2.0]);
    setting.pass("matmul", &["a.npy", "b.npy", "a.npy"], "checked 1 of 2");
    let product = [f64::INFINITY, f64::INFINITY, 0.0, 2e-200];
    assert_eq!(setting.read("a.npy"), (vec![2, 2], product.to_vec()));

    setting.write("a.npy", [2, 0], Order::C, &[]);
    setting.write("b.npy", [0, 3], Order::C, &[]);
    setting.pass("matmul", &["a.npy", "b.npy", "c.npy"], "check passed");
    assert_eq!(setting.read("c.npy"), (vec![2, 3], vec![0.0; 6]));
}

fn bad_arguments_are_named(setting: &Setting) {
    setting.write("a.npy", [2, 3], Order::C, &[1.0; 6]);
    let cases: [(_, &[_], _); 5] = [
        ("matmul", &["a.npy"], "usage: matmul"),
        ("matmul", &["a.npy", "a.npy", "c.npy"], "a.npy needs 3 rows"),
        ("matmul", &["a.npy", "b.npy", "c.npy"], "cannot load b.npy"),
        (
            "matmul",
            &["a.npy", "a.npy", "x/c"],
            "x/c is in no existing",
        ),
        ("heat", &["heat.png", "big"], "SIDE must be a whole number"),
    ];
    for (example, arguments, phrase) in cases {
        setting.run(example, arguments).assert_failed(&[phrase]);
    }
    assert_eq!(fs::read_dir(&setting.directory).unwrap().count(), 1);
}

fn heat_draws_the_same_on_any_ranks(setting: &Setting) {
    let alone = Setting {
        directory: setting.directory.clone(),
        ranks: 1,
        ..*setting
    };
    let [one, many] = [&alone, setting].map(|setting| {
        setting.pass("heat", &["out.png", "40", "31"], "check passed");
        let file = fs::read(setting.directory.join("out.png")).unwrap();
        let decoder = png::Decoder::new(std::io::Cursor::new(file));
        let (mut reader, mut pixels) = (decoder.read_info().unwrap(), vec![0; 40 * 40 * 3]);
        reader.next_frame(&mut pixels).unwrap();
        assert_eq!(reader.info().size(), (40, 40));
        pixels
    });
    assert!(one == many);
    let pixel = |row: usize, column: usize| &one[3 * (40 * row + column)..][..3];
    assert!(pixel(12, 10)[2] > 250, "the largest disc is hottest");
    assert!(pixel(0, 0)[0] > 0, "heat crosses the corner");
    assert!(pixel(10, 32)[0] < 10, "a far cell is cold");
}

fn main() -> ExitCode {
    let mut trials = Vec::new();
    let mut add = |name: &str, test: fn(&Setting), ranks, route: Route| {
        let name = format!("{name}::{}::{ranks}", route.name);
        let directory = format!("{}-{name}", std::process::id());
        let setting = Setting {
            directory: Path::new(env!("CARGO_TARGET_TMPDIR")).join(directory),
            ranks,
            route,
        };
        trials.push(Trial::test(name, move || {
            fs::create_dir_all(&setting.directory)?;
            test(&setting);
            Ok(fs::remove_dir_all(&setting.directory)?)
        }));
    };
    for route in support::routes() {
        for ranks in support::rank_counts(&[2, 4]) {
            add("matmul", matmul_writes_the_product, ranks, route);
            add("heat", heat_draws_the_same_on_any_ranks, ranks, route);
        }
        add("odd_matrices", matmul_takes_odd_matrices, 3, route);
        add("bad_arguments", bad_arguments_are_named, 2, route);
    }
    support::run_trials(&Arguments::from_args(), trials)
}
