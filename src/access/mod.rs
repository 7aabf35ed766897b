//! The one-sided API: windows, and the operations on them.

mod allocation;
mod atomic;
mod buffer;
mod context;
#[cfg(doctest)]
mod misuse;
mod mutex;
mod registered;
mod scope;
mod selection;
mod strided;
mod transfer;
mod watch;
mod window;

pub use allocation::Allocation;
pub use atomic::{Atomic, Word};
pub use buffer::{Destination, Part, Source};
pub use context::Context;
pub use mutex::{MutexGuard, Mutexes, WordLock};
pub use registered::Buffer;
pub use scope::{Aggregate, Pending, Scope};
pub use selection::{Blocks, Selection};
pub use strided::Strided;
pub use transfer::{Explanation, Operation};
pub use watch::{Compare, Watch};
pub use window::{Remote, Window};
