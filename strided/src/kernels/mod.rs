//! The copy kernels. They take raw pointers because a peer may be writing the memory.

mod lists;
mod row;
#[cfg(test)]
mod tests;
mod tiles;
mod transfer;

pub use lists::index_bits;
pub(crate) use lists::{Bits, Bounds, summarize};
pub use row::copy_bytes;
pub use transfer::{copy, copy_vector, pack, prefetch, prefetch_row, unpack};
