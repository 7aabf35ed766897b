//! The Fock build, which is all of this program's communication.
//!
//! Tasks differ a lot in cost, so ranks draw them from a shared counter. Each task reads tiles of
//! the density and adds to tiles of the Fock matrix, wherever those lie; their owners take no part.

use farspan::array::ndarray::{ArrayView2, ArrayViewMut2, Ix1, Ix2};
use farspan::array::{GlobalArray, s};
use farspan::{Result, Team};

use crate::chemistry::{Matrix, Task, Tasks};

pub struct FockBuilder {
    density: GlobalArray<f64, Ix2>,
    fock: GlobalArray<f64, Ix2>,
    next_task: GlobalArray<usize, Ix1>,
}

impl FockBuilder {
    /// Collective.
    pub fn new(world: &Team, order: usize) -> Result<Self> {
        Ok(Self {
            density: GlobalArray::new(world, [order, order])?,
            fock: GlobalArray::new(world, [order, order])?,
            next_task: GlobalArray::new(world, [1])?,
        })
    }

    /// Collective. Rank 0 gives the density, and gets the sum of all tasks' contributions.
    pub fn build(&mut self, tasks: &Tasks, density: Option<&Matrix>) -> Result<Option<Matrix>> {
        let order = self.fock.shape()[0];
        if let Some(density) = density {
            let density = ArrayView2::from_shape([order, order], density.as_slice());
            self.density.put(s![.., ..], density.expect("a square"))?;
        }
        // Like a barrier, these complete every rank's writes.
        self.fock.fill(0.0)?;
        self.next_task.fill(0)?;
        self.work(tasks)?;
        self.fock.team().barrier()?;
        let sum = density.map(|_| self.fock.get(s![.., ..])).transpose()?;
        Ok(sum.map(|sum| Matrix::from_fn(order, |row, column| sum[[row, column]])))
    }

    /// Computes one task while the density tiles of the next are on their way.
    fn work(&self, tasks: &Tasks) -> Result<()> {
        let mut buffers = [[0.0; Tasks::MAX_PACKED_LEN]; 3];
        let [mut density, mut next_density, fock] = buffers.each_mut();
        let mut current: Option<Task> = None;
        loop {
            let number = self.next_task.read_increment([0], 1)?;
            let next = (number < tasks.count()).then(|| tasks.get(number));
            // The scope borrows the buffers, and ends when all its transfers are done with them.
            self.fock.team().scope(|scope| {
                let mut free = &mut next_density[..];
                for tile in next.iter().flat_map(|task| task.tiles()) {
                    let values = free.split_off_mut(..tile.packed.len()).expect("tiles fit");
                    let into = ArrayViewMut2::from_shape(tile.shape(), values).expect("a tile");
                    let patch = s![tile.rows, tile.columns];
                    self.density.start_get(scope, patch, into)?;
                }
                let Some(task) = current.take() else {
                    return Ok(());
                };
                task.compute(density, fock);
                for tile in task.tiles() {
                    let from = ArrayView2::from_shape(tile.shape(), &fock[tile.packed]);
                    let (patch, from) = (s![tile.rows, tile.columns], from.expect("a tile"));
                    self.fock.start_accumulate(scope, patch, 1.0, from)?;
                }
                Ok(())
            })?;
            if next.is_none() {
                return Ok(());
            }
            current = next;
            std::mem::swap(&mut density, &mut next_density);
        }
    }
}
