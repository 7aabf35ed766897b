//! Test code that needs the private traits. Only this crate's own tests turn its feature on.

#[path = "../../tests/transport/conformance/mod.rs"]
pub(crate) mod conformance;
#[path = "../../tests/transport/hostile/mod.rs"]
mod implementation;

pub(super) use implementation::start;
