//! Who drives the transports, and when they sleep.
//!
//! A process has one [`Engine`]. A thread that waits inside the library drives it. When none does,
//! the engine's own thread does, and that sleeps while there is nothing to do.

mod engine;
mod events;
mod handover;
mod predictor;
mod shared;
mod source;
#[cfg(test)]
mod tests;
mod wait;

pub(crate) use engine::{Driver, Engine, Handler};
pub(crate) use source::{Source, Watched};
pub use wait::set_interrupt_check;
pub(crate) use wait::{Poll, Waiter, Wakeup};

use crate::memory::primitives;
