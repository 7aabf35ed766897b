//! Random forests against a serial model. Every rank makes the whole graph and all values from one
//! seed, and compares its own part.

use farspan::forest::{Channel, Combine, Edge, Fetching, Forest, InFlight, Protocol};
use farspan::{Complex64, Element, Op, Result, Team};
use fastrand::Rng;

/// An element with its own arithmetic, apart from the library's.
trait Value: Element {
    const OPS: &[Op];

    fn random(rng: &mut Rng) -> Self;

    fn apply(self, op: Op, other: Self) -> Self;
}

impl Value for u8 {
    const OPS: &[Op] = &[
        Op::Sum,
        Op::Product,
        Op::Min,
        Op::Max,
        Op::And,
        Op::Or,
        Op::Xor,
    ];

    fn random(rng: &mut Rng) -> Self {
        rng.u8(..)
    }

    fn apply(self, op: Op, other: Self) -> Self {
        match op {
            Op::Sum => self.wrapping_add(other),
            Op::Product => self.wrapping_mul(other),
            Op::Min => self.min(other),
            Op::Max => self.max(other),
            Op::And => self & other,
            Op::Or => self | other,
            _ => self ^ other,
        }
    }
}

/// Sums of these round, so they agree only if the order does.
impl Value for f32 {
    const OPS: &[Op] = &[Op::Sum, Op::Product, Op::Min, Op::Max];

    fn random(rng: &mut Rng) -> Self {
        rng.f32() * 2.0 - 1.0
    }

    fn apply(self, op: Op, other: Self) -> Self {
        match op {
            Op::Sum => self + other,
            Op::Product => self * other,
            Op::Min => self.min(other),
            _ => self.max(other),
        }
    }
}

impl Value for Complex64 {
    const OPS: &[Op] = &[Op::Sum, Op::Product];

    fn random(rng: &mut Rng) -> Self {
        Self::new(rng.f64() - 0.5, rng.f64() - 0.5)
    }

    fn apply(self, op: Op, other: Self) -> Self {
        match op {
            Op::Sum => self + other,
            _ => self * other,
        }
    }
}

/// `count` indices of one of the shapes that set-up tells apart. They may repeat.
fn indices(rng: &mut Rng, count: usize) -> Vec<usize> {
    let (width, gap) = (rng.usize(1..40), rng.usize(1..4));
    let mut next = 0;
    let shape = rng.usize(..11);
    let index = |at: usize| match shape {
        0 | 1 => at,
        2 => at * (gap + 1),
        3 => (count - 1 - at) * gap,
        4 => at / width * (width + gap) + at % width,
        5 => at / 20 * 50 + at % 20 * 2,
        6 => at % width,
        7 => {
            next += 1 + usize::from(rng.usize(..30) == 0);
            next
        }
        // Runs that overlap, upwards and downwards.
        8 => at / width * gap + at % width,
        9 => (count / width - at / width) * gap + at % width,
        _ => rng.usize(..count),
    };
    (0..count).map(index).collect()
}

/// The whole forest.
struct Graph {
    roots: Vec<usize>,
    /// By the leaf's rank, in the order of the leaves.
    edges: Vec<Vec<Edge>>,
}

impl Graph {
    fn random(rng: &mut Rng, ranks: usize, link_lengths: &[usize]) -> Self {
        let mut roots = vec![0; ranks];
        let mut edges = vec![Vec::new(); ranks];
        let isolated = rng.usize(..3 * ranks);
        for (from, edges) in edges.iter_mut().enumerate() {
            let mut first_leaf = rng.usize(..3);
            for rank in (0..ranks).filter(|&rank| rank != isolated && from != isolated) {
                let count = link_lengths[rng.usize(..link_lengths.len())];
                let mut leaves = indices(rng, count);
                leaves.sort_unstable();
                leaves.dedup();
                let first_root = rng.usize(..3);
                for (leaf, root) in leaves.iter().zip(indices(rng, leaves.len())) {
                    let (leaf, root) = (first_leaf + leaf, first_root + root);
                    edges.push(Edge { leaf, rank, root });
                    roots[rank] = roots[rank].max(root + 1);
                }
                first_leaf += leaves.last().map_or(0, |last| last + 1);
            }
            // Now and then, leaves of different neighbours interleave.
            if rng.usize(..4) == 0 {
                let mut leaves: Vec<usize> = edges.iter().map(|edge| edge.leaf).collect();
                rng.shuffle(&mut leaves);
                for (edge, leaf) in edges.iter_mut().zip(leaves) {
                    edge.leaf = leaf;
                }
                edges.sort_by_key(|edge| edge.leaf);
            }
        }
        roots.iter_mut().for_each(|roots| *roots += rng.usize(..2));
        Self { roots, edges }
    }

    fn leaves(&self, rank: usize) -> usize {
        self.edges[rank].last().map_or(0, |edge| edge.leaf + 1)
    }

    /// Every edge, with its leaf's rank, in the order in which values reach a root.
    fn all(&self) -> impl Iterator<Item = (usize, Edge)> {
        let ranks = self.edges.iter().enumerate();
        ranks.flat_map(|(from, edges)| edges.iter().map(move |&edge| (from, edge)))
    }

    /// The edges into the roots of `rank`, in the order of their slots.
    fn slots(&self, rank: usize) -> Vec<(usize, Edge)> {
        let mut slots: Vec<_> = self.all().filter(|(_, edge)| edge.rank == rank).collect();
        slots.sort_by_key(|(_, edge)| edge.root);
        slots
    }

    fn build(&self, team: &Team) -> Result<Forest> {
        let me = team.rank();
        let mut edges = self.edges[me].clone();
        Rng::with_seed(1).shuffle(&mut edges);
        let forest = Forest::new(team, self.roots[me], edges)?;

        let mut degrees = vec![0; self.roots[me]];
        let mut neighbours = Vec::new();
        for (from, edge) in self.all() {
            if edge.rank == me {
                degrees[edge.root] += 1;
            }
            if (from == me) != (edge.rank == me) {
                neighbours.push(from + edge.rank - me);
            }
        }
        neighbours.sort_unstable();
        neighbours.dedup();
        assert_eq!(forest.degrees(), degrees);
        assert_eq!(forest.slots(), degrees.iter().sum());
        assert_eq!(forest.neighbours().collect::<Vec<_>>(), neighbours);
        assert_eq!(forest.roots(), self.roots[me]);
        assert_eq!(forest.leaves(), self.leaves(me));
        Ok(forest)
    }
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    FetchAndOp,
}

const KINDS: [Kind; 5] = [
    Kind::Broadcast,
    Kind::Reduce,
    Kind::Gather,
    Kind::Scatter,
    Kind::FetchAndOp,
];

/// One rank's slices.
#[derive(Clone, PartialEq)]
struct Slices<T> {
    roots: Vec<T>,
    leaves: Vec<T>,
    slots: Vec<T>,
    fetched: Vec<T>,
}

/// Applies an operation to the slices of all ranks, an element at a time.
fn simulate<T: Value>(
    graph: &Graph,
    (kind, combine): (Kind, Combine),
    block: usize,
    all: &mut [Slices<T>],
) {
    let combined = |there: T, arriving| match combine {
        Combine::With(op) => there.apply(op, arriving),
        _ => arriving,
    };
    for owner in 0..all.len() {
        for (slot, (from, edge)) in graph.slots(owner).into_iter().enumerate() {
            for at in 0..block {
                let [leaf, root, slot] = [edge.leaf, edge.root, slot].map(|i| i * block + at);
                let (leaf_value, root_value) = (all[from].leaves[leaf], all[owner].roots[root]);
                match kind {
                    Kind::Broadcast => all[from].leaves[leaf] = combined(leaf_value, root_value),
                    Kind::Reduce => all[owner].roots[root] = combined(root_value, leaf_value),
                    Kind::Gather => all[owner].slots[slot] = leaf_value,
                    Kind::Scatter => all[from].leaves[leaf] = all[owner].slots[slot],
                    Kind::FetchAndOp => {
                        all[from].fetched[leaf] = root_value;
                        all[owner].roots[root] = combined(root_value, leaf_value);
                    }
                }
            }
        }
    }
}

/// An operation, this rank's slices before it, and what they should be after it.
struct Trial<T> {
    kind: Kind,
    combine: Combine,
    slices: Slices<T>,
    expected: Slices<T>,
}

enum Begun<'a, T> {
    Plain(InFlight<'a, T>),
    Fetching(Fetching<'a, T>),
}

impl<T: Value> Trial<T> {
    fn random(rng: &mut Rng, graph: &Graph, me: usize, block: usize, kind: Kind) -> Self {
        let combine = match rng.usize(..3) {
            0 => Combine::Replace,
            _ => T::OPS[rng.usize(..T::OPS.len())].into(),
        };
        // One spare element shows that longer slices are taken, and their ends left alone.
        let mut values = |count: usize| (0..=count * block).map(|_| T::random(rng)).collect();
        let slices = |rank| Slices {
            roots: values(graph.roots[rank]),
            leaves: values(graph.leaves(rank)),
            slots: values(graph.all().filter(|(_, edge)| edge.rank == rank).count()),
            fetched: values(graph.leaves(rank)),
        };
        let mut all: Vec<_> = (0..graph.roots.len()).map(slices).collect();
        let slices = all[me].clone();
        simulate(graph, (kind, combine), block, &mut all);
        Self {
            kind,
            combine,
            slices,
            expected: all.swap_remove(me),
        }
    }

    fn run(&mut self, channel: &mut Channel<T>) -> Result<()> {
        let (combine, own) = (self.combine, &mut self.slices);
        match self.kind {
            Kind::Broadcast => channel.broadcast(combine, &own.roots, &mut own.leaves),
            Kind::Reduce => channel.reduce(combine, &own.leaves, &mut own.roots),
            Kind::Gather => channel.gather(&own.leaves, &mut own.slots),
            Kind::Scatter => channel.scatter(&own.slots, &mut own.leaves),
            Kind::FetchAndOp => {
                channel.fetch_and_op(combine, &own.leaves, &mut own.roots, &mut own.fetched)
            }
        }
    }

    /// Begins from a copy that is wiped at once, as the source is reusable on return.
    fn begin<'a>(&self, channel: &'a mut Channel<T>) -> Result<Begun<'a, T>> {
        let (combine, mut own) = (self.combine, self.slices.clone());
        let begun = match self.kind {
            Kind::Broadcast => Begun::Plain(channel.begin_broadcast(combine, &own.roots)?),
            Kind::Reduce => Begun::Plain(channel.begin_reduce(combine, &own.leaves)?),
            Kind::Gather => Begun::Plain(channel.begin_gather(&own.leaves)?),
            Kind::Scatter => Begun::Plain(channel.begin_scatter(&own.slots)?),
            Kind::FetchAndOp => Begun::Fetching(channel.begin_fetch_and_op(combine, &own.leaves)?),
        };
        for source in [&mut own.roots, &mut own.leaves, &mut own.slots] {
            source.fill(T::default());
        }
        Ok(begun)
    }

    fn end(&mut self, begun: Begun<T>) -> Result<()> {
        let own = &mut self.slices;
        match (begun, self.kind) {
            (Begun::Fetching(begun), _) => begun.end(&mut own.roots, &mut own.fetched),
            (Begun::Plain(begun), Kind::Reduce) => begun.end(&mut own.roots),
            (Begun::Plain(begun), Kind::Gather) => begun.end(&mut own.slots),
            (Begun::Plain(begun), _) => begun.end(&mut own.leaves),
        }
    }
}

/// Runs every operation on both protocols: alone, or with the other protocol's in flight too.
fn check<T: Value>(team: &Team, seed: u64, link_lengths: &[usize], block: usize) -> Result<()> {
    let rng = &mut Rng::with_seed(seed);
    let graph = Graph::random(rng, team.size(), link_lengths);
    let forest = graph.build(team)?;
    let mut put = forest.channel::<T>(block, Protocol::Put)?;
    let mut get = forest.channel::<T>(block, Protocol::Get)?;
    drop(forest);
    let [mut put_kinds, mut get_kinds] = [KINDS; 2];
    rng.shuffle(&mut put_kinds);
    rng.shuffle(&mut get_kinds);
    // Ranks choose for themselves between the two forms, and the order of their ends.
    let mut own_rng = Rng::with_seed(seed << 8 | team.rank() as u64);
    for kinds in put_kinds.into_iter().zip(get_kinds) {
        let [mut first, mut second] =
            [kinds.0, kinds.1].map(|kind| Trial::random(rng, &graph, team.rank(), block, kind));
        if rng.bool() {
            for (trial, channel) in [(&mut first, &mut put), (&mut second, &mut get)] {
                if own_rng.usize(..4) == 0 {
                    trial.end(trial.begin(channel)?)?;
                } else {
                    trial.run(channel)?;
                }
            }
        } else {
            let begun = (first.begin(&mut put)?, second.begin(&mut get)?);
            if matches!(kinds, (Kind::FetchAndOp, Kind::FetchAndOp)) || own_rng.bool() {
                first.end(begun.0).and(second.end(begun.1))?;
            } else {
                second.end(begun.1).and(first.end(begun.0))?;
            }
        }
        for (trial, protocol) in [(first, "put"), (second, "get")] {
            assert!(
                trial.slices == trial.expected,
                "seed {seed}: {:?} with {:?} by {protocol}, on blocks of {block} {}",
                trial.kind,
                trial.combine,
                T::TYPE
            );
        }
    }
    Ok(())
}

/// `FARSPAN_TEST_SEEDS` sets the number of forests.
pub fn random_forests_agree_with_the_model(world: &Team) -> Result<()> {
    let seeds = std::env::var("FARSPAN_TEST_SEEDS").map(|text| text.parse().expect("a number"));
    let reversed: Vec<usize> = (0..world.size()).rev().collect();
    let reversed = world.include(&reversed)?.expect("a member");
    for seed in 0..seeds.unwrap_or(96 / world.size().pow(2) as u64 + 3) {
        let team = if seed % 2 == 0 { world } else { &reversed };
        let lengths = [0, 0, 1, 3, 12, 70];
        let block = [1, 1, 3, 1, 9][seed as usize % 5];
        match seed % 3 {
            0 => check::<f32>(team, seed, &lengths, block)?,
            1 => check::<u8>(team, seed, &lengths, block)?,
            _ => check::<Complex64>(team, seed, &lengths, block)?,
        }
    }
    Ok(())
}

/// Messages of a few hundred kilobytes, which the routes cut into pieces.
pub fn long_messages_agree_with_the_model(world: &Team) -> Result<()> {
    let next = (world.rank() + 1) % world.size();
    let (count, block) = (300, 250);
    let shapes: [fn(usize) -> usize; 3] = [|at| at, |at| at * 2, |at| at * at % 599];
    let value = |rank: usize, index: usize| (rank << 24 | index) as u32;
    let roots: Vec<u32> = (0..600 * block).map(|at| value(world.rank(), at)).collect();
    for root_of in shapes {
        let edge = |leaf| Edge {
            leaf,
            rank: next,
            root: root_of(leaf),
        };
        let forest = Forest::new(world, 600, (0..count).map(edge))?;
        let expected: Vec<u32> = (0..count * block)
            .map(|at| value(next, root_of(at / block) * block + at % block))
            .collect();
        for protocol in [Protocol::Put, Protocol::Get] {
            let mut leaves = vec![0; count * block];
            let mut channel = forest.channel(block, protocol)?;
            channel.broadcast(Combine::Replace, &roots, &mut leaves)?;
            assert!(leaves == expected, "{protocol:?}");
        }
    }
    Ok(())
}
