//! One rank's rows of the matrix, and the forest that brings them the values that they need.

use std::ops::Range;

use farspan::forest::{Channel, Combine, Edge, Forest, Protocol};
use farspan::{Result, Team};

use crate::Vector;
use crate::market::Entry;

/// The roots are this rank's elements of `x`. The leaves, or ghosts, are the other elements that
/// its rows name.
pub struct Rows {
    /// Entries whose columns count among the roots.
    inner: Vec<Entry>,
    /// Entries whose columns count among the ghosts.
    outer: Vec<Entry>,
    ghosts: Vec<f64>,
    channel: Channel<f64>,
}

impl Rows {
    /// Collective. Gives each rank those of rank 0's `entries` whose element of `y` it owns.
    pub fn deal(world: &Team, entries: &mut [Entry], x: &Vector, y: &Vector) -> Result<Self> {
        let (rows, columns) = (blocks(y)?, blocks(x)?);
        let (own_rows, own_columns) = (&rows[world.rank()], &columns[world.rank()]);
        let (mut inner, mut outer): (Vec<_>, Vec<_>) = scatter(world, entries, &rows)?
            .into_iter()
            .partition(|entry| own_columns.contains(&entry.column));

        let mut needed: Vec<usize> = outer.iter().map(|entry| entry.column).collect();
        needed.sort_unstable();
        needed.dedup();
        for entry in &mut inner {
            entry.row -= own_rows.start;
            entry.column -= own_columns.start;
        }
        for entry in &mut outer {
            entry.row -= own_rows.start;
            entry.column = needed.partition_point(|&column| column < entry.column);
        }

        let mut edges = Vec::new();
        for (leaf, &column) in needed.iter().enumerate() {
            let rank = x.owner([column])?;
            let root = column - columns[rank].start;
            edges.push(Edge { leaf, rank, root });
        }
        let forest = Forest::new(world, own_columns.len(), edges)?;
        Ok(Self {
            inner,
            outer,
            ghosts: vec![0.0; needed.len()],
            channel: forest.channel(1, Protocol::Put)?,
        })
    }

    pub fn ghosts(&self) -> usize {
        self.ghosts.len()
    }

    /// `y += M x`, on this rank's blocks of both. The ghosts travel during the inner part.
    pub fn multiply(&mut self, x: &[f64], y: &mut [f64]) -> Result<()> {
        let halo = self.channel.begin_broadcast(Combine::Replace, x)?;
        add_product(&self.inner, x, y);
        halo.end(&mut self.ghosts)?;
        add_product(&self.outer, &self.ghosts, y);
        Ok(())
    }
}

fn add_product(entries: &[Entry], x: &[f64], y: &mut [f64]) {
    for entry in entries {
        y[entry.row] += entry.value * x[entry.column];
    }
}

/// The indices that each rank owns.
fn blocks(vector: &Vector) -> Result<Vec<Range<usize>>> {
    let block = |rank| Ok(vector.share(rank)?.ranges(0).next().unwrap_or(0..0));
    (0..vector.team().size()).map(block).collect()
}

/// Collective. Rank 0's `entries` in this rank's block of `rows`.
fn scatter(world: &Team, entries: &mut [Entry], rows: &[Range<usize>]) -> Result<Vec<Entry>> {
    entries.sort_by_key(|entry| entry.row);
    let first_of = |row| entries.partition_point(|entry| entry.row < row);
    let words_of = |rank: usize| -> &[u64] {
        bytemuck::cast_slice(&entries[first_of(rows[rank].start)..first_of(rows[rank].end)])
    };
    let mut lengths: Vec<usize> = (0..world.size()).map(|rank| words_of(rank).len()).collect();
    world.broadcast(0, &mut lengths)?;
    let mut window = world.allocate(lengths[world.rank()])?;
    if world.rank() == 0 {
        for rank in 0..world.size() {
            world.put(window.at(rank, ..)?, words_of(rank))?;
        }
    }
    world.with_local(&mut window, |words| bytemuck::cast_slice(words).to_vec())
}
