//! The exported functions, by family.

mod collectives;
mod comex;
mod completion;
mod domains;
mod lifecycle;
mod resources;
mod transfers;
