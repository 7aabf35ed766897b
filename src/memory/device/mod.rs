//! Memory on NVIDIA GPUs, and the driver calls and kernels that reach it.
//!
//! A stream of the program's may be waiting for a signal that only this library's threads can
//! deliver. So whatever makes the driver wait for all streams, which is allocating, freeing and
//! loading kernels, happens only in calls that are documented to do so, never in a transfer.

mod allocation;
mod driver;
mod gpu;
mod kernels;
mod parts;
mod pinned;
mod pointers;

pub(crate) use allocation::DeviceMemory;
pub(crate) use gpu::{Device, Event, Queue, WaitCondition};
pub(crate) use kernels::Fold;
pub(crate) use parts::DeviceParts;
pub(crate) use pinned::{BUFFER_BYTES, Handoff, Pinned};
pub(crate) use pointers::{Managed, driver_may_be_loaded, find_allocation};
