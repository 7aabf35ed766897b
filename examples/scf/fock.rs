//! The Fock build: every task reads tiles of the density and adds to tiles of the result.

use crate::chemistry::{Matrix, Tasks};

/// Sums the two-electron contributions of all tasks.
pub fn build(tasks: &Tasks, density: &Matrix) -> Matrix {
    let mut sum = Matrix::zeros(density.order());
    let mut density_tiles = [0.0; Tasks::MAX_PACKED_LEN];
    let mut fock_tiles = [0.0; Tasks::MAX_PACKED_LEN];
    for number in 0..tasks.count() {
        let task = tasks.get(number);
        for tile in task.tiles() {
            let packed = density_tiles[tile.packed].chunks_mut(tile.columns.len());
            for (row, packed) in tile.rows.zip(packed) {
                packed.copy_from_slice(&density[row][tile.columns.clone()]);
            }
        }
        task.compute(&density_tiles, &mut fock_tiles);
        for tile in task.tiles() {
            let packed = fock_tiles[tile.packed].chunks(tile.columns.len());
            for (row, packed) in tile.rows.zip(packed) {
                for (column, value) in tile.columns.clone().zip(packed) {
                    sum[row][column] += value;
                }
            }
        }
    }
    sum
}
