//! The STO-3G basis: each Slater orbital is fitted by three Gaussians.

use std::f64::consts::PI;
use std::ops::Range;

use super::molecule::{Molecule, Vector};

// The fits for a Slater exponent of 1. Gaussian exponents scale with its square.
const EXPONENTS_1S: [f64; 3] = [2.227_660_584, 0.405_771_156_2, 0.109_817_510_4];
const EXPONENTS_2SP: [f64; 3] = [0.994_202_729, 0.231_031_333, 0.075_138_56];
const WEIGHTS_1S: [f64; 3] = [0.154_328_967, 0.535_328_142, 0.444_634_542];
const WEIGHTS_2S: [f64; 3] = [-0.099_967_229, 0.399_512_826, 0.700_115_469];
const WEIGHTS_2P: [f64; 3] = [0.155_916_275, 0.607_683_719, 0.391_957_393];

/// Slater exponents of H to Ne.
const SLATER_1S: [f64; 10] = [1.24, 1.69, 2.69, 3.68, 4.68, 5.67, 6.67, 7.66, 8.65, 9.64];
/// Slater exponents of Li to Ne.
const SLATER_2SP: [f64; 8] = [0.80, 1.15, 1.50, 1.72, 1.95, 2.25, 2.55, 2.88];

/// The most functions on one atom: 1s, 2s and three 2p.
pub const MAX_BLOCK: usize = 5;

/// A Gaussian, with its normalized coefficients in the shell's s and p functions.
pub struct Primitive {
    pub exponent: f64,
    pub coefficients: [f64; 2],
}

/// Functions that share their Gaussians: s alone, or s, px, py and pz.
pub struct Shell {
    pub centre: Vector,
    pub functions: Range<usize>,
    pub primitives: [Primitive; 3],
}

impl Shell {
    /// The highest angular momentum.
    pub fn degree(&self) -> usize {
        usize::from(self.functions.len() > 1)
    }
}

/// The functions of one atom.
pub struct Block {
    pub functions: Range<usize>,
    pub shells: Vec<Shell>,
}

/// The basis functions of a molecule, numbered atom by atom.
pub struct Basis {
    pub blocks: Vec<Block>,
}

impl Basis {
    pub fn sto_3g(molecule: &Molecule) -> Self {
        let mut blocks = Vec::new();
        let mut next = 0;
        for atom in molecule.atoms() {
            let first = next;
            let mut shell = |functions: usize, primitives| {
                next += functions;
                Shell {
                    centre: atom.position,
                    functions: next - functions..next,
                    primitives,
                }
            };
            let slater = SLATER_1S[atom.atomic_number - 1];
            let core = primitives(slater, EXPONENTS_1S, WEIGHTS_1S, [0.0; 3]);
            let mut shells = vec![shell(1, core)];
            if atom.atomic_number > 2 {
                let slater = SLATER_2SP[atom.atomic_number - 3];
                let valence = primitives(slater, EXPONENTS_2SP, WEIGHTS_2S, WEIGHTS_2P);
                shells.push(shell(4, valence));
            }
            blocks.push(Block {
                functions: first..next,
                shells,
            });
        }
        Self { blocks }
    }

    /// The number of functions, which is the order of every matrix.
    pub fn functions(&self) -> usize {
        self.blocks.last().map_or(0, |block| block.functions.end)
    }
}

fn primitives(slater: f64, exponents: [f64; 3], s: [f64; 3], p: [f64; 3]) -> [Primitive; 3] {
    std::array::from_fn(|index| {
        let exponent = exponents[index] * slater * slater;
        let norm = (2.0 * exponent / PI).powf(0.75);
        Primitive {
            exponent,
            coefficients: [s[index] * norm, p[index] * norm * 2.0 * exponent.sqrt()],
        }
    })
}
