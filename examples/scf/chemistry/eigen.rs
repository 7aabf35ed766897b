//! Eigenvalues and eigenvectors of symmetric matrices, by cyclic Jacobi rotations.

use super::matrix::Matrix;

pub struct Eigen {
    /// In rising order.
    pub values: Vec<f64>,
    /// Orthonormal, one in each row.
    pub vectors: Matrix,
}

impl Eigen {
    pub fn new(mut matrix: Matrix) -> Self {
        let order = matrix.order();
        let mut vectors = Matrix::from_fn(order, |row, column| f64::from(row == column));
        let negligible = f64::EPSILON * matrix.norm();
        // Each rotation takes a share above `negligible` off the off-diagonal norm, so this ends.
        let mut rotated = true;
        while rotated {
            rotated = false;
            for q in 1..order {
                for p in 0..q {
                    if matrix[p][q].abs() > negligible {
                        annihilate(&mut matrix, &mut vectors, p, q);
                        rotated = true;
                    }
                }
            }
        }
        let mut sorted: Vec<_> = (0..order).collect();
        sorted.sort_by(|&a, &b| matrix[a][a].total_cmp(&matrix[b][b]));
        Self {
            values: sorted.iter().map(|&index| matrix[index][index]).collect(),
            vectors: Matrix::from_fn(order, |row, column| vectors[sorted[row]][column]),
        }
    }

    /// The matrix with the same eigenvectors, and the eigenvalues `replace(index, value)`.
    pub fn map(&self, replace: impl Fn(usize, f64) -> f64) -> Matrix {
        let scaled = Matrix::from_fn(self.values.len(), |row, column| {
            replace(row, self.values[row]) * self.vectors[row][column]
        });
        &self.vectors.transposed() * &scaled
    }
}

/// Rotates in the plane of `p` and `q` so that the element between them becomes zero.
fn annihilate(matrix: &mut Matrix, vectors: &mut Matrix, p: usize, q: usize) {
    let (pp, pq, qq) = (matrix[p][p], matrix[p][q], matrix[q][q]);
    let cotangent_2 = (qq - pp) / (2.0 * pq);
    let tangent = cotangent_2.signum() / (cotangent_2.abs() + cotangent_2.hypot(1.0));
    let cosine = 1.0 / tangent.hypot(1.0);
    let sine = tangent * cosine;
    for rows in [&mut *matrix, vectors] {
        for column in 0..rows.order() {
            let (a, b) = (rows[p][column], rows[q][column]);
            rows[p][column] = cosine * a - sine * b;
            rows[q][column] = sine * a + cosine * b;
        }
    }
    (matrix[p][p], matrix[q][q]) = (pp - tangent * pq, qq + tangent * pq);
    (matrix[p][q], matrix[q][p]) = (0.0, 0.0);
    for row in 0..matrix.order() {
        matrix[row][p] = matrix[p][row];
        matrix[row][q] = matrix[q][row];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn eigenpairs_rebuild_the_matrix() {
        let general = Matrix::from_fn(12, |i, j| ((i * j + i + j) as f64).sin());
        let degenerate = Matrix::from_fn(6, |_, _| 1.0);
        for matrix in [general, degenerate, Matrix::zeros(1)] {
            let eigen = Eigen::new(matrix.clone());
            assert!(eigen.values.is_sorted());
            let identity = Matrix::from_fn(matrix.order(), |i, j| f64::from(i == j));
            for (mut rebuilt, expected) in [
                (eigen.map(|_, value| value), matrix),
                (eigen.map(|_, _| 1.0), identity),
            ] {
                rebuilt.add_scaled(-1.0, &expected);
                assert!(rebuilt.norm() < 1e-12);
            }
        }
    }
}
