//! Dense square matrices.

use std::ops::{Index, IndexMut, Mul};

/// A square matrix in row-major order. `matrix[row]` is a slice.
#[derive(Clone, Debug)]
pub struct Matrix {
    order: usize,
    elements: Vec<f64>,
}

impl Matrix {
    pub fn zeros(order: usize) -> Self {
        Self::from_fn(order, |_, _| 0.0)
    }

    pub fn from_fn(order: usize, element: impl Fn(usize, usize) -> f64) -> Self {
        let elements = (0..order * order)
            .map(|index| element(index / order, index % order))
            .collect();
        Self { order, elements }
    }

    pub fn order(&self) -> usize {
        self.order
    }

    pub fn as_slice(&self) -> &[f64] {
        &self.elements
    }

    pub fn as_mut_slice(&mut self) -> &mut [f64] {
        &mut self.elements
    }

    pub fn transposed(&self) -> Self {
        Self::from_fn(self.order, |row, column| self[column][row])
    }

    /// The sum of the products of corresponding elements.
    pub fn dot(&self, other: &Self) -> f64 {
        let pairs = self.as_slice().iter().zip(other.as_slice());
        pairs.map(|(a, b)| a * b).sum()
    }

    pub fn norm(&self) -> f64 {
        self.dot(self).sqrt()
    }

    pub fn add_scaled(&mut self, scale: f64, other: &Self) {
        add_scaled(self.as_mut_slice(), scale, other.as_slice());
    }
}

fn add_scaled(sums: &mut [f64], scale: f64, values: &[f64]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += scale * value;
    }
}

impl Index<usize> for Matrix {
    type Output = [f64];

    fn index(&self, row: usize) -> &[f64] {
        &self.elements[row * self.order..(row + 1) * self.order]
    }
}

impl IndexMut<usize> for Matrix {
    fn index_mut(&mut self, row: usize) -> &mut [f64] {
        &mut self.elements[row * self.order..(row + 1) * self.order]
    }
}

impl Mul for &Matrix {
    type Output = Matrix;

    fn mul(self, other: Self) -> Matrix {
        let mut product = Matrix::zeros(self.order);
        for row in 0..self.order {
            for (inner, &scale) in self[row].iter().enumerate() {
                add_scaled(&mut product[row], scale, &other[inner]);
            }
        }
        product
    }
}
