//! The Fock build, which is all of this program's communication.
//!
//! Tasks differ a lot in cost, so ranks draw them from a shared counter. Each task reads tiles of
//! the density and adds to tiles of the Fock matrix, wherever those lie; their owners take no part.

use farspan::{Result, Team, Window};

use crate::chemistry::{Matrix, Task, Tasks};
use crate::distributed::Distributed;

pub struct FockBuilder<'a> {
    world: &'a Team,
    order: usize,
    density: Distributed,
    fock: Distributed,
    /// One word, on rank 0: the next task.
    counter: Window<usize>,
}

impl<'a> FockBuilder<'a> {
    /// Collective.
    pub fn new(world: &'a Team, order: usize) -> Result<Self> {
        Ok(Self {
            world,
            order,
            density: Distributed::new(world, order)?,
            fock: Distributed::new(world, order)?,
            counter: world.allocate(usize::from(world.rank() == 0))?,
        })
    }

    /// Collective. Rank 0 gives the density, and gets the sum of all tasks' contributions.
    pub fn build(&mut self, tasks: &Tasks, density: Option<&Matrix>) -> Result<Option<Matrix>> {
        let (world, all) = (self.world, 0..self.order);
        self.density.clear(world)?;
        self.fock.clear(world)?;
        if let Some(density) = density {
            world.scope(|scope| {
                self.density
                    .add(scope, all.clone(), all.clone(), density.as_slice())
            })?;
            world.put_value(self.counter.at(0, 0)?, 0)?;
        }
        // A barrier completes every rank's writes.
        world.barrier()?;
        self.work(tasks)?;
        world.barrier()?;

        let mut sum = density.map(|_| Matrix::zeros(self.order));
        if let Some(sum) = &mut sum {
            world.scope(|scope| self.fock.get(scope, all.clone(), all, sum.as_mut_slice()))?;
        }
        Ok(sum)
    }

    /// Computes one task while the density tiles of the next are on their way.
    fn work(&self, tasks: &Tasks) -> Result<()> {
        let mut buffers = [[0.0; Tasks::MAX_PACKED_LEN]; 3];
        let [mut density, mut next_density, fock] = buffers.each_mut();
        let mut current: Option<Task> = None;
        loop {
            let number = self.world.fetch_add(self.counter.at(0, 0)?, 1)?;
            let next = (number < tasks.count()).then(|| tasks.get(number));
            // The scope borrows the buffers, and ends when all its transfers are done with them.
            self.world.scope(|scope| {
                let mut free = &mut next_density[..];
                for tile in next.iter().flat_map(|task| task.tiles()) {
                    let values = free.split_off_mut(..tile.packed.len()).expect("tiles fit");
                    self.density.get(scope, tile.rows, tile.columns, values)?;
                }
                let Some(task) = current.take() else {
                    return Ok(());
                };
                task.compute(density, fock);
                for tile in task.tiles() {
                    self.fock
                        .add(scope, tile.rows, tile.columns, &fock[tile.packed])?;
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
