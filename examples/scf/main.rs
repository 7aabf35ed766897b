//! Restricted Hartree-Fock in the STO-3G basis, for hydrogen to neon.
//!
//! ```text
//! cargo run --release --example scf [-- FILE.xyz]
//! ```
//!
//! The file gives a neutral, closed-shell molecule in ångström. Without one, it is water.
//! `FARSPAN_RANKS` sets the number of processes. The communication is in `fock.rs`.

mod chemistry;
mod fock;
mod program;

use std::process::ExitCode;

use chemistry::Basis;

fn main() -> ExitCode {
    program::main("scf", |world, molecule| {
        program::hartree_fock(world, molecule, &Basis::sto_3g(molecule), 1e-6).map(drop)
    })
}
