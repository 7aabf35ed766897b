//! The Hamiltonian between orbitals.
//!
//! The single excitations are folded into the orbitals, which leaves equations as short as those of
//! doubles alone. An electron's two orbitals then differ, so `(pq|rs)` is no longer `(qp|rs)`.

use farspan::array::ndarray::{Array4, ArrayView2, Ix2, Ix4, Slice};
use farspan::array::{GlobalArray, Patch, s};
use farspan::{Result, Team};

use crate::chemistry::shell_pair::ShellPair;
use crate::chemistry::two_electron::repulsion;
use crate::chemistry::{Basis, Solution};

type Matrix = GlobalArray<f64, Ix2>;
type Tensor = GlobalArray<f64, Ix4>;

pub struct Integrals {
    occupied: usize,
    /// Between the functions of the basis.
    atomic_core: Matrix,
    atomic_repulsion: Tensor,
    /// Those of Hartree-Fock, one in each row.
    orbitals: Matrix,
    fock: Matrix,
    repulsion: Tensor,
    scratch: Tensor,
}

impl Integrals {
    pub fn new(team: &Team, order: usize, occupied: usize) -> Result<Self> {
        let (matrix, tensor) = (
            Matrix::new(team, [order; 2])?,
            Tensor::new(team, [order; 4])?,
        );
        Ok(Self {
            occupied,
            atomic_core: matrix.zeros_like()?,
            atomic_repulsion: tensor.zeros_like()?,
            orbitals: matrix.zeros_like()?,
            fock: matrix,
            repulsion: tensor.zeros_like()?,
            scratch: tensor,
        })
    }

    /// The numbers of occupied and of empty orbitals.
    pub fn sizes(&self) -> [usize; 2] {
        [self.occupied, self.fock.shape()[0] - self.occupied]
    }

    /// Collective. Computes the integrals of the basis, and takes the orbitals from rank 0.
    pub fn compute(&mut self, basis: &Basis, solution: Option<&Solution>) -> Result<()> {
        let (team, order) = (self.fock.team(), basis.functions());
        if let Some(Solution { core, orbitals, .. }) = solution {
            for (array, matrix) in [(&self.atomic_core, core), (&self.orbitals, orbitals)] {
                let view = ArrayView2::from_shape([order; 2], matrix.as_slice());
                array.put(s![.., ..], view.expect("a square"))?;
            }
        }
        let shells: Vec<_> = basis
            .blocks
            .iter()
            .flat_map(|block| &block.shells)
            .collect();
        let mut pairs = Vec::new();
        for (index, a) in shells.iter().enumerate() {
            pairs.extend(shells[..=index].iter().map(|b| ShellPair::new(a, b)));
        }
        for bra in pairs.iter().skip(team.rank()).step_by(team.size()) {
            let (rows, columns) = (&bra.rows, &bra.columns);
            let mut block = Array4::zeros([rows.len(), columns.len(), order, order]);
            for ket in &pairs {
                for ((i, j), values) in bra.products().zip(repulsion(bra, ket)) {
                    let (i, j) = (i - rows.start, j - columns.start);
                    for ((k, l), value) in ket.products().zip(values) {
                        (block[[i, j, k, l]], block[[i, j, l, k]]) = (value, value);
                    }
                }
            }
            (self.atomic_repulsion).put(s![rows.clone(), columns.clone(), .., ..], &block)?;
            if rows != columns {
                let mirrored = block.view().permuted_axes([1, 0, 2, 3]);
                (self.atomic_repulsion).put(s![columns.clone(), rows.clone(), .., ..], mirrored)?;
            }
        }
        team.barrier()
    }

    /// Collective. Turns the integrals to the orbitals that have these `singles` folded in.
    pub fn transform(&mut self, singles: &Matrix) -> Result<()> {
        let (occupied, orbitals) = (self.occupied, &self.orbitals);
        let (mut left, mut right) = (orbitals.zeros_like()?, orbitals.zeros_like()?);
        left.copy_from(orbitals)?;
        right.copy_from(orbitals)?;
        let (filled, empty) = (s![..occupied, ..], s![occupied.., ..]);
        (left.patch_mut(empty)?).matmul(-1.0, singles.t(), orbitals.patch(filled)?, 1.0)?;
        (right.patch_mut(filled)?).matmul(1.0, singles, orbitals.patch(empty)?, 1.0)?;

        // Each step turns the first index and moves it to the end, so it is one matrix product.
        let (all, scratch, turn) = (&mut self.repulsion, &mut self.scratch, "mqrs,pm->qrsp");
        scratch.contract(turn, 1.0, &self.atomic_repulsion, &left, 0.0)?;
        all.contract(turn, 1.0, &*scratch, &right, 0.0)?;
        scratch.contract(turn, 1.0, &*all, &left, 0.0)?;
        all.contract(turn, 1.0, &*scratch, &right, 0.0)?;

        let mut half = orbitals.zeros_like()?;
        half.matmul(1.0, &left, &self.atomic_core, 0.0)?;
        self.fock.contract("pm,qm->pq", 1.0, &half, &right, 0.0)?;
        let mut ones = GlobalArray::new(orbitals.team(), [occupied])?;
        ones.fill(1.0)?;
        let coulomb = all.patch(s![.., .., ..occupied, ..occupied])?;
        self.fock.contract("pqii,i->pq", 2.0, coulomb, &ones, 1.0)?;
        let exchange = all.patch(s![.., ..occupied, ..occupied, ..])?;
        self.fock.contract("piiq,i->pq", -1.0, exchange, &ones, 1.0)
    }

    /// The block of the Fock matrix or of `(pq|rs)` with these kinds of orbital: `o` for the
    /// occupied, and `v` for the empty or virtual ones.
    pub fn block(&self, kinds: &str) -> Result<Patch<'_, f64>> {
        let range = |kind| match kind {
            'o' => Slice::from(..self.occupied).into(),
            _ => Slice::from(self.occupied..).into(),
        };
        let whole = match kinds.len() {
            2 => self.fock.as_patch(),
            _ => self.repulsion.as_patch(),
        };
        whole.patch(kinds.chars().map(range).collect::<Vec<_>>())
    }
}
