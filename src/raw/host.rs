//! What the command asks about this machine, and its launcher.

pub use crate::boot::launcher::launch;
pub use crate::boot::{has_launcher, local_ranks, offered_addresses};
pub use crate::memory::available_memory;
use crate::{Context, Options, Result};

/// Refuses the settings that a job would refuse for their values alone.
pub fn check_options(options: &Options) -> Result<()> {
    options.check()
}

/// The RDMA device, port number and GID index that this rank uses, if any.
pub fn rdma_port(context: &Context) -> Option<(String, u8, u8)> {
    context.runtime().device()
}
