//! Arrays on two ranks: 64 x 64 patches and whole arrays beside Debian's Global Arrays, and products
//! beside one core's GEMM.
//!
//! `cargo bench --bench arrays [-- patches|whole|products]`. The first two need Debian's
//! `libglobalarrays-dev`, `libarmci-mpi-dev`, `libscalapack-openmpi-dev`, `libopenblas-dev`, `gfortran` and `openmpi-bin`.

mod products;
mod whole;

use std::process::{Command, Stdio};
use std::time::Instant;

use farspan::array::ndarray::{Array2, Ix2};
use farspan::array::{Distribution, GlobalArray, s};
use farspan::{Result, Team};

const SIDE: usize = 1024;
const PATCH: usize = 64;
const BATCHES: usize = 7;

const CASES: [&str; 4] = [
    "get, remote",
    "get, anywhere",
    "accumulate, remote",
    "accumulate, anywhere",
];

type Matrix = GlobalArray<f64, Ix2>;

/// Seconds from one barrier to the next.
fn time(world: &Team, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    world.barrier()?;
    let start = Instant::now();
    work()?;
    world.barrier().map(|()| start.elapsed().as_secs_f64())
}

/// Prints the seconds a call for each of `CASES`. For `remote`, rank 0 sweeps the tiles of rank 1;
/// for `anywhere`, both ranks work at once on unaligned patches all over the array.
fn patches(world: &Team, calls: usize) -> Result<()> {
    let halves = Distribution::blocks().parts([2, 1]);
    let mut array = Matrix::distributed(world, [SIDE, SIDE], &halves)?;
    let mut ones = Matrix::new(world, [SIDE, SIDE])?;
    ones.fill(1.0)?;
    for (adds, anywhere) in [(false, false), (false, true), (true, false), (true, true)] {
        let acts = anywhere || world.rank() == 0;
        let (mut buffer, mut best) = (Array2::from_elem([PATCH, PATCH], 2.0), f64::MAX);
        array.fill(1.0)?;
        let mut call = |call: usize| {
            let turn = call + 500 * world.rank();
            let (row, column) = match anywhere {
                true => (turn * 389 % (SIDE - PATCH), turn * 157 % (SIDE - PATCH)),
                false => (SIDE / 2 + call % 8 * PATCH, call / 8 % 16 * PATCH),
            };
            let patch = s![row..row + PATCH, column..column + PATCH];
            match adds {
                true => array.accumulate(patch, 0.5, &buffer),
                false => array.get_into(patch, &mut buffer),
            }
        };
        for _ in 0..BATCHES {
            let batch = || (0..if acts { calls } else { 0 }).try_for_each(&mut call);
            best = best.min(time(world, batch)? / calls as f64);
        }
        let batches = usize::from(adds) * (1 + usize::from(anywhere)) * BATCHES;
        let total = SIDE * SIDE + batches * calls * PATCH * PATCH;
        assert_eq!(array.dot(&ones)?, total as f64);
        assert!(!acts || buffer[[1, 35]] == 1.0 + f64::from(adds));
        if world.rank() == 0 {
            println!("{best}");
        }
    }
    Ok(())
}

/// Runs a command, and returns the numbers that it prints.
fn numbers(command: &mut Command) -> Vec<f64> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?} failed");
    let text = String::from_utf8_lossy(&output.stdout);
    text.lines().map(|line| line.parse().unwrap()).collect()
}

/// Runs this program as a job.
fn job(arguments: &[&str], route: &str) -> Vec<f64> {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.arg("job").args(arguments).envs([
        ("FARSPAN_RANKS", "2"),
        (
            "FARSPAN_RANKS_PER_NODE",
            if route == "tcp" { "1" } else { "2" },
        ),
    ]);
    numbers(command.envs([("FARSPAN_RDMA", "off"), ("FARSPAN_LINK", "tcp")]))
}

/// Builds `NAME.c` on Global Arrays, runs it over `route`, and returns the numbers that it prints.
fn peer(name: &str, arguments: &[&str], route: &str) -> Vec<f64> {
    let source = format!("{}/benches/arrays/{name}.c", env!("CARGO_MANIFEST_DIR"));
    let program = format!("{}/global-arrays-{name}", env!("CARGO_TARGET_TMPDIR"));
    let libraries = "-lga-openmpi -larmci-openmpi -lscalapack-openmpi -lopenblas -lgfortran -lm";
    let mut compile = Command::new("mpicc.openmpi");
    numbers((compile.args(["-O2", &source, "-o", &program])).args(libraries.split(' ')));
    let transport = match route {
        "tcp" => "tcp,self --mca btl_tcp_if_include lo --mca osc pt2pt",
        _ => "vader,self",
    };
    let options = format!("-n 2 --mca oob_tcp_if_include lo --mca pml ob1 --mca btl {transport}");
    let mut launch = Command::new("mpirun.openmpi");
    launch.args(options.split(' ')).arg(program).args(arguments);
    numbers(launch.env("OPENBLAS_NUM_THREADS", "1"))
}

fn compare(name: &str, cases: &[&str], arguments: &[&str], route: &str) {
    let theirs = peer(name, arguments, route);
    let ours = job(&[&[name], arguments].concat(), route);
    println!(
        "\n{:26}{:>12}{:>12}{:>8}",
        format!("{name}, {route}, us"),
        "farspan",
        "GA",
        "ratio"
    );
    for (at, case) in cases.iter().enumerate() {
        let (ours, theirs) = (1e6 * ours[at], 1e6 * theirs[at]);
        println!("{case:26}{ours:12.1}{theirs:12.1}{:8.2}", ours / theirs);
    }
}

fn compare_products() {
    for route in ["shm", "tcp"] {
        let seconds = job(&["products"], route);
        println!(
            "\n{:26}{:>12}{:>8}",
            format!("products, {route}, ms"),
            "time",
            "ratio"
        );
        for (&(case, other), ours) in products::CASES.iter().zip(&seconds) {
            let (name, mut theirs) = (products::CASES[other].0, seconds[other]);
            if name.ends_with("one core") {
                theirs /= 2.0;
            }
            println!("{case:26}{:12.1}{:8.2}", 1e3 * ours, ours / theirs);
        }
    }
}

fn main() -> Result<()> {
    let words: Vec<_> = std::env::args().filter(|word| word != "--bench").collect();
    let words = Vec::from_iter(words[1..].iter().map(String::as_str));
    match words[..] {
        ["job", "patches", calls] => {
            return farspan::run(|world| patches(world, calls.parse().unwrap()));
        }
        ["job", "whole"] => return farspan::run(whole::measure),
        ["job", "products"] => return farspan::run(products::measure),
        _ => (),
    }
    let is_wanted = |part| words.is_empty() || words.contains(&part);
    if is_wanted("patches") {
        compare("patches", &CASES, &["1024"], "shm");
        compare("patches", &CASES, &["64"], "tcp");
    }
    is_wanted("whole").then(|| compare("whole", &whole::CASES, &[], "shm"));
    is_wanted("products").then(compare_products);
    Ok(())
}
