//! The copy kernels. They take raw pointers because a peer may be writing the memory.

mod row;
#[cfg(test)]
mod tests;
mod tiles;
mod transfer;

pub use row::copy_bytes;
pub(crate) use transfer::index_bounds;
pub use transfer::{copy, copy_vector, pack, prefetch, unpack};
