//! The way of one operation: validate it, select its route, and keep each target's order.

mod combined;
#[cfg(feature = "cuda")]
mod device;
mod direct;
mod group;
mod link;
mod network;
mod observed;
mod order;
mod peer;
mod pool;
mod region;
mod release;
mod request;
mod router;
mod runtime;
mod select;
mod server;
mod shape;
mod shm;
mod small_map;
mod stats;
mod ticket;
mod transfer;

#[cfg(feature = "cuda")]
pub use device::DeviceStream;
pub(crate) use direct::IN_PLACE_BYTES;
pub(crate) use group::{Group, Member};
pub(crate) use peer::{Requests, is_in_waker};
pub(crate) use router::Router;
pub(crate) use runtime::Runtime;
#[cfg(fuzzing)]
pub use server::harness::ProtocolHarness;
pub use shape::Shape;
pub use stats::{Route, Stats};
pub use ticket::{Ticket, Tickets};
pub(crate) use transfer::WindowInfo;
pub use transfer::{Action, Mode, Place, Rmw, Signal, SignalOp, Target, Transfer};
