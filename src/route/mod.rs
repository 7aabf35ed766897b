//! The way of one operation: validate, choose a route, and keep each target's order.

mod group;
mod observed;
mod peer;
#[cfg_attr(not(feature = "rdma"), path = "rdma/absent.rs")]
mod rdma;
mod runtime;
mod server;
mod shape;
mod shm;
mod stats;
mod stream;
mod ticket;
mod transfer;

pub(crate) use group::Group;
pub(crate) use runtime::Runtime;
pub use shape::Shape;
pub use stats::{Route, Stats};
pub(crate) use stream::{FenceScope, Router};
pub use ticket::Ticket;
pub use transfer::{Action, Mode, Place, Rmw, Signal, SignalOp, Target, Transfer};
