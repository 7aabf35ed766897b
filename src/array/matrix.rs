//! Collective operations on matrices, apart from the solvers.

use super::contract::Pattern;
use super::float::{plus, scaled, times};
use super::patch::{check_shape, matrix_shape, square_side};
use super::tiles::{self, Indices, Tiling};
use super::{Float, Patch, PatchMut, invalid};
use crate::{Element, Result};

/// Two tiles of this side stay in the second-level cache.
const TILE_SIDE: usize = 128;

/// # Matrices
///
/// These are [collective](PatchMut#collective-operations). For operations on a diagonal, take the
/// patch [`diagonal`](PatchMut::diagonal).
impl<T: Element> PatchMut<'_, T> {
    /// `self[i, j] *= factors[i]`.
    pub fn scale_rows<'a>(&mut self, factors: impl Into<Patch<'a, T>>) -> Result<()> {
        self.scale_lines("scale_rows", 0, &factors.into())
    }

    /// `self[i, j] *= factors[j]`.
    pub fn scale_columns<'a>(&mut self, factors: impl Into<Patch<'a, T>>) -> Result<()> {
        self.scale_lines("scale_columns", 1, &factors.into())
    }

    fn scale_lines(&mut self, name: &str, axis: usize, factors: &Patch<T>) -> Result<()> {
        self.update(self.0.call(name, &[factors.operand()]), &mut |this| {
            let shape = matrix_shape(name, this.shape())?;
            check_shape(name, &[shape[axis]], factors.shape())?;
            let factors = factors.with(factors.mapping.relabel(&shape, |_| Some(axis)));
            this.zip_own(&factors, times)
        })
    }
}

impl<T: Float> PatchMut<'_, T> {
    /// Collective. `self = alpha * a * b + beta * self`, where either factor may be a vector and the
    /// other is a matrix. It works as [`contract`](Self::contract) does.
    pub fn matmul<'a>(
        &mut self,
        alpha: T,
        a: impl Into<Patch<'a, T>>,
        b: impl Into<Patch<'a, T>>,
        beta: T,
    ) -> Result<()> {
        self.matmul_with_progress([alpha, beta], [a.into(), b.into()], &mut |_| ())
    }

    pub(super) fn matmul_with_progress(
        &mut self,
        scales: [T; 2],
        [a, b]: [Patch<T>; 2],
        progress: &mut dyn FnMut(f64),
    ) -> Result<()> {
        let call = self.0.call("matmul", &[a.operand(), b.operand()]);
        self.update(call, &mut |this| {
            let pattern = match (a.shape(), b.shape(), this.shape()) {
                ([m, k], [l, n], [i, j]) if (m, k, n) == (i, l, j) => "ik,kj->ij",
                ([m, k], [l], [i]) if (m, k) == (i, l) => "ik,k->i",
                ([k], [l, n], [j]) if (k, n) == (l, j) => "k,kj->j",
                (left, right, product) => {
                    return Err(invalid(format!(
                        "matmul: the shapes {left:?} and {right:?} do not multiply to {product:?}"
                    )));
                }
            };
            let pattern = Pattern::new("matmul", pattern, &[a.shape(), b.shape(), this.shape()])?;
            this.contract_own(&pattern, scales, [&a, &b], progress)
        })
    }

    /// Collective. `self = (self + transpose) / 2`, for a square matrix. It does not conjugate.
    pub fn symmetrize(&mut self) -> Result<()> {
        self.update(self.0.call("symmetrize", &[]), &mut |this| {
            let count = square_side("symmetrize", this.shape())?.div_ceil(TILE_SIDE);
            let tiling = Tiling::new(&tiles::whole(this.shape()), &[TILE_SIDE; 2]);
            let (mirror, team) = (this.clone().t(), this.team());
            let (mut values, mut mirrored) = (Vec::new(), Vec::new());
            // One rank does a tile and its mirror image, so none reads what another has written.
            // The pairs alternate between the owners of the upper and of the lower tile.
            for number in 0..tiling.len() {
                let (row, column) = (number / count, number % count);
                let corner =
                    [row, column].map(|at| Indices::range(at * TILE_SIDE..at * TILE_SIDE + 1));
                let owner = || this.mapping.locate(&this.storage.grid, &corner);
                if (row != column && (row < column) != ((row + column) % 2 == 0))
                    || owner().is_none_or(|corner| corner.rank != team.rank())
                {
                    continue;
                }
                let tile = tiling.get(number);
                for (patch, values) in [(this, &mut values), (&mirror, &mut mirrored)] {
                    values.resize(tiles::volume(&tile), T::default());
                    patch.get_tile(&tile, values)?;
                }
                for (value, &mirrored) in values.iter_mut().zip(&mirrored) {
                    *value = plus(scaled(*value, 0.5), scaled(mirrored, 0.5));
                }
                this.put_tile(&tile, &values)?;
                mirror.put_tile(&tile, &values)?;
            }
            Ok(())
        })
    }
}
