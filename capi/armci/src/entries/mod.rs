//! The exported functions, by family.

mod collectives;
mod completion;
mod lifecycle;
mod resources;
mod transfers;
