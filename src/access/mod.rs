//! The one-sided API: windows, and the operations on them.

mod allocation;
mod atomic;
mod buffer;
mod context;
#[cfg(feature = "cuda")]
mod device;
mod handle;
mod internal;
mod mailbox;
mod mutex;
mod registered;
mod scope;
mod selection;
mod transfer;
mod view;
mod watch;
mod window;

pub use allocation::Allocation;
pub(crate) use allocation::Lists;
pub use atomic::{Atomic, Word};
pub use buffer::{Destination, Part, Source, Strided};
pub use context::Context;
#[cfg(feature = "cuda")]
pub(crate) use device::StreamBarrier;
pub use handle::Handle;
pub(crate) use internal::InternalPut;
pub(crate) use mailbox::Mailbox;
pub use mutex::{MutexGuard, Mutexes, WordLock};
pub use registered::Buffer;
pub use scope::{Aggregate, Pending, Scope};
pub use selection::{Blocks, Selection};
pub use transfer::{Explanation, Operation};
pub(crate) use view::{Bytes, BytesMut, Combiner};
pub use watch::{Compare, Watch};
pub(crate) use window::assert_storable;
pub use window::{Remote, Window};
#[cfg(feature = "cuda")]
pub use {
    buffer::DeviceLocal,
    device::{DeviceBuffer, DeviceSlice, DeviceWindow, Stream},
};
