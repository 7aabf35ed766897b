//! Forest broadcast and reduce beside MPI send and receive with packing, on two ranks.
//!
//! `cargo bench --features mpi --bench forest` starts Open MPI's `mpirun` itself.
//!
//! Each rank has leaves on the other's roots, as in a halo exchange. The MPI side posts its
//! receive, packs with a loop written for the shape, sends, waits and unpacks. A ratio is the
//! forest's time over MPI's.

use std::hint::black_box;
use std::process::Command;
use std::time::Instant;

use farspan::forest::{Combine, Edge, Forest, Protocol};
use farspan::mpi::topology::SimpleCommunicator;
use farspan::mpi::traits::{Communicator, Destination, Source};
use farspan::{Error, Op, Result, Team, mpi};

const COUNTS: [usize; 6] = [1, 32, 512, 4096, 65_536, 1 << 20];
/// The strided and the scattered leaves name one root in this many.
const SPREAD: usize = 4;
/// The contestants take turns, and each one's median counts.
const SAMPLES: usize = 15;
const SAMPLE_SECONDS: f64 = 0.002;

/// Which roots the leaves name. The leaves themselves are contiguous, like ghosts after the cells.
#[derive(Clone, Copy, Debug)]
enum Shape {
    Contiguous,
    Strided,
    Scattered,
}

impl Shape {
    fn roots(self, count: usize) -> Vec<u32> {
        let mut rng = fastrand::Rng::with_seed(1);
        let root = |leaf| match self {
            Self::Contiguous => leaf,
            Self::Strided => leaf * SPREAD,
            Self::Scattered => leaf * SPREAD + rng.usize(..SPREAD),
        };
        (0..count).map(root).map(|root| root as u32).collect()
    }
}

#[derive(Clone, Copy, Debug)]
enum Operation {
    Broadcast,
    /// The leaves are rewritten before each call, as by a program that computes them.
    Reduce,
    /// The same leaves every time. MPI, which reads them in place, then finds them in its cache.
    Resend,
}

#[derive(Clone, PartialEq)]
struct Values {
    roots: Vec<f64>,
    leaves: Vec<f64>,
}

/// The exchange as it is written by hand. The leaves travel in place, and only roots are packed.
struct ByHand {
    world: SimpleCommunicator,
    shape: Shape,
    indices: Vec<u32>,
    packed: Vec<f64>,
}

impl ByHand {
    fn run(&mut self, operation: Operation, Values { roots, leaves }: &mut Values) {
        let peer = self.world.process_at_rank(1 - self.world.rank());
        let (shape, indices, packed) = (self.shape, &self.indices[..], &mut self.packed[..]);
        match operation {
            Operation::Broadcast => mpi::request::scope(|scope| {
                let receive = peer.immediate_receive_into(scope, &mut leaves[..]);
                visit(shape, indices, roots, packed, |root, packed| {
                    *packed = *root
                });
                peer.immediate_send(scope, &*packed).wait_without_status();
                receive.wait_without_status();
            }),
            Operation::Reduce | Operation::Resend => {
                mpi::request::scope(|scope| {
                    let receive = peer.immediate_receive_into(scope, &mut *packed);
                    peer.immediate_send(scope, &leaves[..])
                        .wait_without_status();
                    receive.wait_without_status();
                });
                visit(shape, indices, roots, packed, |root, packed| {
                    *root += *packed
                });
            }
        }
    }
}

/// Calls `each` with every named root and its place in the message.
fn visit(
    shape: Shape,
    indices: &[u32],
    roots: &mut [f64],
    packed: &mut [f64],
    each: impl Fn(&mut f64, &mut f64),
) {
    match shape {
        Shape::Contiguous => {
            for (root, packed) in roots.iter_mut().zip(packed) {
                each(root, packed);
            }
        }
        Shape::Strided => {
            for (group, packed) in roots.as_chunks_mut::<SPREAD>().0.iter_mut().zip(packed) {
                each(&mut group[0], packed);
            }
        }
        Shape::Scattered => {
            for (&index, packed) in indices.iter().zip(packed) {
                // SAFETY: `Shape::roots` stays below the number of roots. C would not check either.
                each(unsafe { roots.get_unchecked_mut(index as usize) }, packed);
            }
        }
    }
}

type Contestant<'a> = &'a mut dyn FnMut(&mut Values) -> Result<()>;

/// The slower rank's seconds for one call.
fn sample(
    world: &Team,
    operation: Operation,
    calls: usize,
    run: Contestant,
    values: &mut Values,
) -> Result<f64> {
    run(values)?;
    let start = Instant::now();
    for call in 0..calls {
        if let Operation::Reduce = operation {
            values.leaves.fill(call as f64);
        }
        run(black_box(values))?;
    }
    let mut seconds = [start.elapsed().as_secs_f64() / calls as f64];
    world.all_reduce_in_place(Op::Max, &mut seconds)?;
    Ok(seconds[0])
}

/// The seconds of MPI, the put protocol and the get protocol, once their results agree.
fn measure(world: &Team, operation: Operation, shape: Shape, count: usize) -> Result<[f64; 3]> {
    let indices = shape.roots(count);
    let edge = |(leaf, &root)| Edge {
        leaf,
        rank: 1 - world.rank(),
        root: root as usize,
    };
    let forest = Forest::new(world, count * SPREAD, indices.iter().enumerate().map(edge))?;
    let by_forest = |protocol| {
        let mut channel = forest.channel::<f64>(1, protocol)?;
        Ok::<_, Error>(
            move |Values { roots, leaves }: &mut Values| match operation {
                Operation::Broadcast => channel
                    .begin_broadcast(Combine::Replace, roots)?
                    .end(leaves),
                _ => channel.begin_reduce(Op::Sum, leaves)?.end(roots),
            },
        )
    };
    let mut by_hand = ByHand {
        world: SimpleCommunicator::world(),
        shape,
        indices,
        packed: vec![0.0; count],
    };
    let mut contestants: [Contestant; 3] = [
        &mut |values| {
            by_hand.run(operation, values);
            Ok(())
        },
        &mut by_forest(Protocol::Put)?,
        &mut by_forest(Protocol::Get)?,
    ];

    let mut rng = fastrand::Rng::with_seed(world.rank() as u64);
    let mut random = |len| (0..len).map(|_| rng.f64()).collect();
    let mut values = Values {
        roots: random(count * SPREAD),
        leaves: random(count),
    };
    let mut results = [values.clone(), values.clone(), values.clone()];
    for (run, result) in contestants.iter_mut().zip(&mut results) {
        run(result)?;
    }
    assert!(results[0] != values && results.iter().all(|result| *result == results[0]));

    let calls = (SAMPLE_SECONDS / sample(world, operation, 3, contestants[0], &mut values)?).ceil()
        as usize;
    let mut seconds = [const { Vec::new() }; 3];
    for _ in 0..SAMPLES {
        for (run, seconds) in contestants.iter_mut().zip(&mut seconds) {
            seconds.push(sample(world, operation, calls, run, &mut values)?);
        }
    }
    Ok(seconds.map(|mut seconds| {
        seconds.sort_by(f64::total_cmp);
        seconds[SAMPLES / 2]
    }))
}

fn compare(world: &Team) -> Result<()> {
    if world.size() != 2 {
        return Err(Error::other("start this benchmark with `mpirun -n 2`"));
    }
    let report = |line: &str| {
        if world.rank() == 0 {
            println!("{line}");
        }
    };
    report("operation  roots        values     MPI µs     put µs     get µs  put/MPI  get/MPI");
    let mut most = 0.0_f64;
    for operation in [Operation::Broadcast, Operation::Reduce, Operation::Resend] {
        for shape in [Shape::Contiguous, Shape::Strided, Shape::Scattered] {
            for count in COUNTS {
                let [mpi, put, get] = measure(world, operation, shape, count)?.map(|s| s * 1e6);
                most = most.max(put / mpi);
                report(&format!(
                    "{:<10} {:<10} {count:>8} {mpi:>10.2} {put:>10.2} {get:>10.2} {:>8.2} {:>8.2}",
                    format!("{operation:?}"),
                    format!("{shape:?}"),
                    put / mpi,
                    get / mpi
                ));
            }
        }
    }
    report(&format!("largest put/MPI: {most:.2} (the target is 1.00)"));
    Ok(())
}

fn main() -> Result<()> {
    if std::env::var_os("OMPI_COMM_WORLD_SIZE").is_none() {
        let status = Command::new("mpirun")
            .args(["-n", "2", "--bind-to", "core"])
            .arg(std::env::current_exe()?)
            .status();
        assert!(status.expect("Open MPI's mpirun is installed").success());
        return Ok(());
    }
    let universe = mpi::initialize().expect("MPI starts once");
    farspan::Options::from_env()?.run_on(&universe.world(), compare)
}
