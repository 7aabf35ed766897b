//! The typed API for device memory: windows, local memory, and operations on streams.

mod slice;
mod stream;
mod window;

pub use slice::{DeviceBuffer, DeviceSlice};
pub use stream::Stream;
pub(crate) use stream::StreamBarrier;
pub use window::DeviceWindow;
