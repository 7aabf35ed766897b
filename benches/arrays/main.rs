//! Arrays on two ranks: 64 x 64 patches beside Debian's Global Arrays, and a matrix product beside
//! one core's GEMM.
//!
//! `cargo bench --bench arrays [-- patches|matmul]`. The patches need Debian's `libglobalarrays-dev`,
//! `libarmci-mpi-dev`, `libscalapack-openmpi-dev`, `libopenblas-dev`, `gfortran` and `openmpi-bin`.

use std::process::{Command, Stdio};
use std::time::Instant;

use faer::{Accum, Mat, Par};
use farspan::array::ndarray::{Array2, Ix2};
use farspan::array::{Distribution, GlobalArray, s};
use farspan::{Result, Team};

const SIDE: usize = 1024;
const PATCH: usize = 64;
const BATCHES: usize = 7;
const ORDER: usize = 4096;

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

/// Prints the seconds of faer on one core, of faer on both cores at once, and of `matmul`.
fn matmul(world: &Team) -> Result<()> {
    let value = |row: usize, column: usize| ((3 * row + 5 * column) % 17) as f64 - 8.0;
    let serial = Mat::from_fn(ORDER, ORDER, value);
    let mut expected = Mat::full(ORDER, ORDER, 1.0);
    let mut gemm = |acts: bool| {
        if acts {
            let into = expected.as_mut();
            faer::linalg::matmul::matmul(into, Accum::Replace, &serial, &serial, 1.0, Par::Seq);
        }
        Ok(())
    };
    let new = || Matrix::new(world, [ORDER, ORDER]);
    let (a, mut b, mut c) = (new()?, new()?, new()?);
    if world.rank() == 0 {
        let values = Array2::from_shape_fn([ORDER, ORDER], |(row, column)| value(row, column));
        a.put(s![.., ..], &values)?;
    }
    world.barrier()?;
    b.copy_from(&a)?;
    let mut best = [f64::MAX; 3];
    for _ in 0..3 {
        best[0] = best[0].min(time(world, || gemm(world.rank() == 0))?);
        best[1] = best[1].min(time(world, || gemm(true))?);
        best[2] = best[2].min(time(world, || c.matmul(1.0, &a, &b, 0.0))?);
    }
    if world.rank() == 0 {
        let product = c.get(s![.., ..])?;
        assert!(product.indexed_iter().all(|(at, &x)| x == expected[at]));
        best.iter().for_each(|seconds| println!("{seconds}"));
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

fn compare_patches() {
    let source = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/benches/arrays/global_arrays.c"
    );
    let peer = concat!(env!("CARGO_TARGET_TMPDIR"), "/global_arrays");
    let libraries = "-lga-openmpi -larmci-openmpi -lscalapack-openmpi -lopenblas -lgfortran -lm";
    let mut compile = Command::new("mpicc.openmpi");
    numbers((compile.args(["-O2", source, "-o", peer])).args(libraries.split(' ')));
    let routes = [
        ("shm", "1024", "btl vader,self"),
        (
            "tcp",
            "64",
            "btl tcp,self --mca btl_tcp_if_include lo --mca osc pt2pt",
        ),
    ];
    println!(
        "{:26}{:>10}{:>10}{:>8}",
        "us a patch", "farspan", "GA", "ratio"
    );
    for (route, calls, transport) in routes {
        let options = format!("-n 2 --mca oob_tcp_if_include lo --mca pml ob1 --mca {transport}");
        let mut launch = Command::new("mpirun.openmpi");
        launch.args(options.split(' ')).args([peer, calls]);
        let theirs = numbers(launch.env("OPENBLAS_NUM_THREADS", "1"));
        let ours = job(&["patches", calls], route);
        for (at, case) in CASES.iter().enumerate() {
            let (ours, theirs) = (1e6 * ours[at], 1e6 * theirs[at]);
            println!(
                "{route} {case:22}{ours:10.2}{theirs:10.2}{:8.1}",
                theirs / ours
            );
        }
    }
}

fn compare_matmul() {
    println!("GFLOP/s   one core  both apart    matmul  of twice one core");
    for route in ["shm", "tcp"] {
        let seconds = job(&["matmul"], route);
        let rate = |at: usize| 2e-9 * (ORDER as f64).powi(3) / seconds[at];
        let (one, apart, ours) = (rate(0), 2.0 * rate(1), rate(2));
        let share = ours / (2.0 * one);
        println!("{route:8}{one:10.1}{apart:12.1}{ours:10.1}{share:19.2}");
    }
}

fn main() -> Result<()> {
    let words: Vec<_> = std::env::args().filter(|word| word != "--bench").collect();
    match Vec::from_iter(words[1..].iter().map(String::as_str))[..] {
        ["job", "patches", calls] => farspan::run(|world| patches(world, calls.parse().unwrap()))?,
        ["job", "matmul"] => farspan::run(matmul)?,
        ["patches"] => compare_patches(),
        ["matmul"] => compare_matmul(),
        _ => {
            compare_patches();
            compare_matmul();
        }
    }
    Ok(())
}
