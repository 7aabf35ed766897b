//! The Fock build as a numbered list of independent tasks, one for each quartet of atoms.

use std::cmp::Reverse;
use std::ops::Range;

use super::basis::{Basis, Block, MAX_BLOCK};
use super::shell_pair::ShellPair;
use super::two_electron::{repulsion, schwarz_bound};

/// Integrals bounded by two to this power, about 1e-12, are skipped.
const NEGLIGIBLE_MAGNITUDE: i32 = -40;

/// The atoms of (ij|kl) that give the rows and columns of each tile: two Coulomb tiles, then
/// four exchange tiles. The density in a tile feeds the Fock matrix in the other of its couple.
const TILE_ATOMS: [(usize, usize); 6] = [(0, 1), (2, 3), (0, 2), (1, 3), (0, 3), (1, 2)];

/// A rectangle of a matrix, and its place in a task's packed buffers.
#[derive(Clone, Debug)]
pub struct Tile {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    /// Where a packed buffer holds the tile, row after row without gaps.
    pub packed: Range<usize>,
}

impl Tile {
    pub fn shape(&self) -> [usize; 2] {
        [self.rows.len(), self.columns.len()]
    }

    fn position(&self, row: usize, column: usize) -> usize {
        let (row, column) = (row - self.rows.start, column - self.columns.start);
        self.packed.start + row * self.columns.len() + column
    }
}

struct BoundedPair {
    shells: ShellPair,
    /// The binary logarithm of the Schwarz bound, rounded up. Whole numbers keep the task order
    /// the same on hosts whose `exp` differs in the last bit, where symmetric pairs would swap.
    magnitude: i32,
}

struct AtomPair {
    blocks: [Range<usize>; 2],
    shell_pairs: Vec<BoundedPair>,
    magnitude: i32,
}

impl AtomPair {
    /// `None` if the atoms are too far apart to overlap.
    fn new(a: &Block, b: &Block) -> Option<Self> {
        let mut shell_pairs = Vec::new();
        for of_a in &a.shells {
            for of_b in &b.shells {
                if of_b.functions.start > of_a.functions.start {
                    continue;
                }
                let shells = ShellPair::new(of_a, of_b);
                let bound = schwarz_bound(&shells);
                if bound > 0.0 {
                    let magnitude = bound.log2().ceil() as i32;
                    shell_pairs.push(BoundedPair { shells, magnitude });
                }
            }
        }
        Some(Self {
            blocks: [a.functions.clone(), b.functions.clone()],
            magnitude: shell_pairs.iter().map(|pair| pair.magnitude).max()?,
            shell_pairs,
        })
    }
}

/// The quartets of atoms that are distinct under index symmetry and survive Schwarz screening.
///
/// The numbering depends on the basis alone, so every rank can make its own copy. Memory grows
/// with the pairs of atoms, not with the quartets.
pub struct Tasks {
    /// By falling magnitude, so the partners that matter to a pair are a prefix.
    pairs: Vec<AtomPair>,
    /// The number of the first task that has each pair as its bra.
    starts: Vec<usize>,
    count: usize,
}

impl Tasks {
    /// A buffer of this many elements holds the packed tiles of any task.
    pub const MAX_PACKED_LEN: usize = TILE_ATOMS.len() * MAX_BLOCK * MAX_BLOCK;

    pub fn new(basis: &Basis) -> Self {
        let mut pairs = Vec::new();
        for (index, a) in basis.blocks.iter().enumerate() {
            let partners = &basis.blocks[..=index];
            pairs.extend(partners.iter().filter_map(|b| AtomPair::new(a, b)));
        }
        pairs.sort_by_key(|pair| Reverse(pair.magnitude));

        let mut starts = Vec::new();
        let mut count = 0;
        for (index, bra) in pairs.iter().enumerate() {
            starts.push(count);
            count += pairs[..=index]
                .partition_point(|ket| bra.magnitude + ket.magnitude > NEGLIGIBLE_MAGNITUDE);
        }
        Self {
            pairs,
            starts,
            count,
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// The task with this number, which must be below [`count`](Self::count).
    pub fn get(&self, number: usize) -> Task<'_> {
        assert!(number < self.count, "no task {number} in {}", self.count);
        let bra = self.starts.partition_point(|&start| start <= number) - 1;
        Task {
            bra: &self.pairs[bra],
            ket: &self.pairs[number - self.starts[bra]],
        }
    }
}

/// The integrals (ij|kl) of four atoms, contracted with the density.
#[derive(Clone, Copy)]
pub struct Task<'a> {
    bra: &'a AtomPair,
    ket: &'a AtomPair,
}

impl Task<'_> {
    /// The tiles that the task reads from the density, and also those it adds to the Fock matrix.
    ///
    /// Where atoms repeat, several tiles cover the same rectangle; each must still be read and
    /// added.
    pub fn tiles(&self) -> [Tile; 6] {
        let ([i, j], [k, l]) = (&self.bra.blocks, &self.ket.blocks);
        let blocks = [i, j, k, l];
        let mut end = 0;
        TILE_ATOMS.map(|(row_atom, column_atom)| {
            let (rows, columns) = (blocks[row_atom].clone(), blocks[column_atom].clone());
            let start = end;
            end += rows.len() * columns.len();
            Tile {
                rows,
                columns,
                packed: start..end,
            }
        })
    }

    /// Overwrites the packed `fock` tiles with the contributions of the packed `density` tiles.
    ///
    /// Their sum over all tasks is what a [`Solver`](super::Solver) needs. That sum
    /// plus its transpose is the two-electron part of the Fock matrix.
    pub fn compute(&self, density: &[f64], fock: &mut [f64]) {
        let tiles = self.tiles();
        fock[..tiles[5].packed.end].fill(0.0);
        for bra in &self.bra.shell_pairs {
            for ket in &self.ket.shell_pairs {
                if bra.magnitude + ket.magnitude > NEGLIGIBLE_MAGNITUDE {
                    contract(&bra.shells, &ket.shells, &tiles, density, fock);
                }
                // A pair of atoms with itself: the rest are mirror images of other quartets.
                if std::ptr::eq(bra, ket) {
                    break;
                }
            }
        }
    }
}

fn contract(
    bra: &ShellPair,
    ket: &ShellPair,
    tiles: &[Tile; 6],
    density: &[f64],
    fock: &mut [f64],
) {
    // The quartet stands for up to eight, fewer where swapping indices gives itself again.
    let self_images = [
        bra.rows == bra.columns,
        ket.rows == ket.columns,
        std::ptr::eq(bra, ket),
    ];
    let halve_if = |weight, same| if same { 0.5 * weight } else { weight };
    let weight = self_images.into_iter().fold(1.0, halve_if);

    let integrals = repulsion(bra, ket);
    for ((i, j), row) in bra.products().zip(&integrals) {
        let ij = tiles[0].position(i, j);
        for ((k, l), integral) in ket.products().zip(row) {
            let kl = tiles[1].position(k, l);
            let (ik, jl) = (tiles[2].position(i, k), tiles[3].position(j, l));
            let (il, jk) = (tiles[4].position(i, l), tiles[5].position(j, k));
            let (coulomb, exchange) = (2.0 * weight * integral, 0.5 * weight * integral);
            fock[ij] += coulomb * density[kl];
            fock[kl] += coulomb * density[ij];
            fock[ik] -= exchange * density[jl];
            fock[jl] -= exchange * density[ik];
            fock[il] -= exchange * density[jk];
            fock[jk] -= exchange * density[il];
        }
    }
}
