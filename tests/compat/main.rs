//! The Rust program of the `compat` tier: `settings`, `write DIRECTORY` or `read DIRECTORY`.
//!
//! It is written against the first release. Add to it, but change nothing that is here.

use std::env;
use std::path::Path;
use std::time::Duration;

use farspan::array::ndarray::{Array2, Ix2};
use farspan::array::{Distribution, GlobalArray, Order, s};
use farspan::{Link, Options, Rdma, Result};

fn set(name: &str, value: &str) {
    // SAFETY: no job has started, so this is the only thread.
    unsafe { env::set_var(name, value) };
}

/// Each variable must mean what its method means.
fn settings() -> Result<()> {
    let unset = Options::from_env()?;
    let with = || unset.clone();
    let half = Duration::from_millis(500);
    let meanings = [
        ("RANKS_PER_NODE", "2", with().ranks_per_node(2)),
        ("RDMA", "auto", with().rdma(Rdma::Auto)),
        ("RDMA", "off", with().rdma(Rdma::Off)),
        ("RDMA", "REQUIRE", with().rdma(Rdma::Require)),
        ("RDMA_DEVICE", "mlx5_0:2", with().rdma_device("mlx5_0:2")),
        ("RDMA_GID_INDEX", "3", with().rdma_gid_index(3)),
        ("RDMA_CROSSOVER", "0", with().rdma_crossover(0)),
        ("LINK", "auto", with().link(Link::Auto)),
        ("LINK", "tcp", with().link(Link::Tcp)),
        ("LINK", "verbs", with().link(Link::Verbs)),
        ("LINK", "mpi", with().link(Link::Mpi)),
        ("INTERFACE", "ib0", with().interface("ib0")),
        ("SERVERS", "2", with().servers(2)),
        ("SERVER_DELAY", "0.5", with().server_delay(half)),
        ("STATS", "0", with().stats(false)),
        ("STATS", "1", with().stats(true)),
        ("TIMEOUT", "0.5", with().timeout(half)),
        ("TIMEOUT", "0", with().timeout(Duration::ZERO)),
        ("PEER_TIMEOUT", "5", with().peer_timeout(10 * half)),
        ("CHECK", "off", with().check_races(false)),
        ("CHECK", "races", with().check_races(true)),
        ("TRACE", "a.json", with().trace("a.json")),
        ("TRACE_LIMIT", "7", with().trace_limit(7)),
        ("RANKS", "5", with().ranks(5)),
    ];
    for (name, value, meaning) in meanings {
        let name = format!("FARSPAN_{name}");
        set(&name, value);
        let read = Options::from_env()?;
        assert_eq!(
            format!("{read:?}"),
            format!("{meaning:?}"),
            "{name}={value}"
        );
        set(&name, "");
    }
    Ok(())
}

fn model() -> Array2<f64> {
    Array2::from_shape_fn((5, 7), |(row, column)| row as f64 - column as f64 / 8.0)
}

fn write(directory: &Path) -> Result<()> {
    let options = || Ok::<_, farspan::Error>(Options::from_env()?.ranks_per_node(2));
    options()?
        .trace(directory.join("trace.json"))
        .run(|world| {
            let window = world.allocate::<f64>(1024)?;
            world.put(window.at((world.rank() + 1) % 3, ..)?, &[1.0; 1024][..])?;
            world.barrier()
        })?;
    options()?.run(|world| {
        let array = GlobalArray::<f64, Ix2>::new(world, [5, 7])?;
        array.put(s![.., ..], &model())?;
        world.barrier()?;
        array.save_npy(directory.join("array.npy"), Order::F)
    })
}

fn read(directory: &Path) -> Result<()> {
    farspan::run(|world| {
        assert_eq!(world.size(), 3);
        let file = directory.join("array.npy");
        let array = GlobalArray::<f64, Ix2>::load_npy(world, file, &Distribution::default())?;
        assert_eq!(array.get(s![.., ..])?, model());
        world.barrier()
    })
}

fn main() -> Result<()> {
    let words: Vec<String> = env::args()
        .skip(1)
        .filter(|word| word != "--quiet")
        .collect();
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["settings"] => settings(),
        ["write", directory] => write(Path::new(directory)),
        ["read", directory] => read(Path::new(directory)),
        _ => panic!("run this through tests/compat/run"),
    }
}
