//! What the faces ask about this machine, and the launcher.

pub use crate::boot::launcher::launch;
pub use crate::boot::{
    check_launched_alone, has_launcher, local_ranks, mpi_launcher_variable, offered_addresses,
};
pub use crate::memory::available_memory;
use crate::{Context, Link, Options, Result};

/// Refuses the settings that a job would refuse for their values alone.
pub fn check_options(options: &Options) -> Result<()> {
    options.check()
}

/// The RDMA device, port number and GID index that this rank uses, if any.
pub fn rdma_port(context: &Context) -> Option<(String, u8, u8)> {
    context.runtime().device()
}

/// What carries this rank's requests to the data servers, and its libfabric provider, if any.
pub fn link(context: &Context) -> (Link, Option<String>) {
    context.runtime().link()
}

/// The libfabric provider that a job with `options` would take on this host, if it would look for one.
#[cfg(feature = "fabric")]
pub fn fabric_provider(options: &Options) -> Result<Option<String>> {
    crate::transport::survey_fabric(options)
}
