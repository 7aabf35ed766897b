//! Nuclei and their positions.

use std::array;

/// A point or a displacement, in bohr.
pub type Vector = [f64; 3];

pub fn difference(a: Vector, b: Vector) -> Vector {
    array::from_fn(|axis| a[axis] - b[axis])
}

pub fn norm_squared([x, y, z]: Vector) -> f64 {
    x * x + y * y + z * z
}

#[derive(Clone, Debug, PartialEq)]
pub struct Atom {
    /// From 1 to 10.
    pub atomic_number: usize,
    pub position: Vector,
}

impl Atom {
    pub fn distance(&self, other: &Atom) -> f64 {
        norm_squared(difference(self.position, other.position)).sqrt()
    }
}

/// A neutral molecule with an even number of electrons.
#[derive(Clone, Debug, PartialEq)]
pub struct Molecule {
    pub(super) atoms: Vec<Atom>,
}

impl Molecule {
    pub fn atoms(&self) -> &[Atom] {
        &self.atoms
    }

    pub fn electrons(&self) -> usize {
        self.atoms.iter().map(|atom| atom.atomic_number).sum()
    }

    pub(super) fn nuclear_repulsion(&self) -> f64 {
        let mut energy = 0.0;
        for (index, a) in self.atoms.iter().enumerate() {
            for b in &self.atoms[..index] {
                energy += (a.atomic_number * b.atomic_number) as f64 / a.distance(b);
            }
        }
        energy
    }
}
