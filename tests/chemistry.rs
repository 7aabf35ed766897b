//! The unit tests of the Hartree-Fock example's chemistry. Testing the example itself would stop
//! `cargo test` from building it as a program.

#[allow(dead_code, unused_imports, reason = "the example uses the rest")]
#[path = "../examples/scf/chemistry/mod.rs"]
mod chemistry;
