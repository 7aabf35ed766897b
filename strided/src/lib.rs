//! Strided layouts, transfer plans and copy kernels.
//!
//! A [`Layout`] describes one side of a transfer in elements. A [`Plan`] joins two sides, in
//! bytes and with as few levels as possible. A [`Vector`] describes a transfer by lists of
//! addresses. The kernels ([`copy`], [`pack`], [`unpack`], [`copy_vector`]) move the bytes.
//! Nothing here allocates or calls the operating system.
//!
//! ```
//! use farspan_strided::{Layout, Plan, copy};
//!
//! let matrix: Vec<u32> = (0..16).collect();
//! let corner = Layout::new(10, [2, 2], [4, 1])?;
//! corner.check_within(matrix.len())?;
//! let plan = Plan::gathering(&corner, size_of::<u32>())?;
//! assert_eq!(plan.to_string(), "8 B x 2");
//!
//! let mut tile = [0u32; 4];
//! // SAFETY: the corner lies within the matrix, and the tile holds `plan.bytes()` bytes.
//! unsafe { copy(&plan, matrix.as_ptr().add(corner.offset()).cast(), tile.as_mut_ptr().cast()) };
//! assert_eq!(tile, [10, 11, 14, 15]);
//! # Ok::<(), farspan_strided::LayoutError>(())
//! ```

#[doc(hidden)]
#[allow(missing_docs)]
pub mod cpu;
mod error;
mod kernels;
mod layout;
mod levels;
mod normalize;
mod permuted;
mod plan;
mod reach;
mod vector;
mod walk;

pub use error::LayoutError;
pub use kernels::{
    copy, copy_bytes, copy_vector, index_bits, pack, prefetch, prefetch_row, unpack,
};
pub use layout::Layout;
pub use levels::Level;
pub use plan::Plan;
pub use reach::Reach;
pub use vector::{Places, Vector};
pub use walk::{Block, Walker};

/// The most dimensions of a [`Layout`], and the most levels of a [`Plan`].
pub const MAX_DIMS: usize = 12;

/// The largest size or extent, so that every offset fits an `isize`.
const MAX_EXTENT: usize = isize::MAX as usize;
