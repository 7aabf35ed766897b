//! Star forests, in the manner of PETSc's `PetscSF`: a fixed pattern of communication between
//! neighbours, such as the halo of a mesh or of a sparse matrix.
//!
//! Each rank has some *roots* and some *leaves*. A leaf names at most one root, on any rank, and a
//! root may have any number of leaves. A [`Forest`] is that graph, and a [`Channel`] moves values
//! along it. The values live in ordinary slices.
//!
//! ```no_run
//! use farspan::Op;
//! use farspan::forest::{Combine, Edge, Forest, Protocol};
//!
//! farspan::run(|world| {
//!     // Every rank owns ten cells, and keeps a copy of the next rank's first.
//!     let next = (world.rank() + 1) % world.size();
//!     let forest = Forest::new(world, 10, [Edge { leaf: 0, rank: next, root: 0 }])?;
//!     let mut channel = forest.channel::<f64>(1, Protocol::Put)?;
//!     let (mut cells, mut ghosts) = ([world.rank() as f64; 10], [0.0]);
//!
//!     let halo = channel.begin_broadcast(Combine::Replace, &cells)?;
//!     // Work that needs no ghosts goes here.
//!     halo.end(&mut ghosts)?;
//!     assert_eq!(ghosts, [next as f64]);
//!
//!     channel.reduce(Op::Sum, &ghosts, &mut cells)
//! })?;
//! # Ok::<(), farspan::Error>(())
//! ```

mod buffers;
mod channel;
#[cfg(feature = "cuda")]
mod device;
mod exchange;
mod graph;
mod kernels;
mod pattern;

use std::sync::Arc;

pub use channel::{Channel, Fetching, InFlight};
#[cfg(feature = "cuda")]
pub use device::{DeviceChannel, DeviceInFlight};
use graph::Graph;
pub use kernels::Combine;

use crate::{Element, Result, Team};

/// Joins one of the caller's leaves to its root.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edge {
    /// The leaf's index on this rank.
    pub leaf: usize,
    /// The member of the team that owns the root. It may be the caller.
    pub rank: usize,
    /// The root's index on that rank.
    pub root: usize,
}

/// How a [`Channel`] moves values between two ranks. The results are the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// The sender writes into the receiver's buffer and signals, so the values travel between
    /// begin and end.
    #[default]
    Put,
    /// The sender fills its own buffer and signals, and the receiver reads that in its end.
    Get,
}

/// A graph from leaves to roots over a team. A clone is the same forest, and dropping one is not
/// collective.
#[derive(Clone)]
pub struct Forest {
    graph: Arc<Graph>,
}

impl Forest {
    /// Collective. The forest in which this rank owns `roots` roots, and has a leaf for each of
    /// `edges`. They may come in any order, leave gaps, or be none.
    ///
    /// If any member names a rank or root that does not exist, or lists a leaf twice, every member
    /// gets the same [`Error::Invalid`](crate::Error::Invalid).
    pub fn new(team: &Team, roots: usize, edges: impl IntoIterator<Item = Edge>) -> Result<Self> {
        let graph = Arc::new(Graph::new(team, roots, edges.into_iter().collect())?);
        Ok(Self { graph })
    }

    /// Collective. A channel on which each root and leaf is `block` consecutive elements.
    ///
    /// Members that differ in forest, type, block or protocol all get an error.
    pub fn channel<T: Element>(&self, block: usize, protocol: Protocol) -> Result<Channel<T>> {
        Channel::new(&self.graph, block, protocol)
    }

    /// The number of this rank's roots.
    pub fn roots(&self) -> usize {
        self.graph.roots
    }

    /// One more than this rank's highest leaf; 0 if it has none.
    pub fn leaves(&self) -> usize {
        self.graph.leaves
    }

    /// The number of leaves, on all ranks, of each of this rank's roots. Local.
    pub fn degrees(&self) -> Vec<usize> {
        let mut degrees = vec![0; self.graph.roots];
        for link in &self.graph.links {
            link.roots.indices().for_each(|root| degrees[root] += 1);
        }
        degrees
    }

    /// The sum of the [`degrees`](Self::degrees): the number of values that a gather delivers here.
    pub fn slots(&self) -> usize {
        self.graph.slots
    }

    /// The other members that share an edge with this rank, in either direction, ascending. An
    /// operation waits for these alone.
    pub fn neighbours(&self) -> impl Iterator<Item = usize> {
        let ranks = self.graph.links.iter().map(|link| link.rank);
        ranks.filter(|&rank| rank != self.graph.team.rank())
    }
}

impl std::fmt::Debug for Forest {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            formatter,
            "Forest({} roots and {} leaves here, {} neighbours)",
            self.roots(),
            self.leaves(),
            self.neighbours().count()
        )
    }
}
