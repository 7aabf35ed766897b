//! Untyped, pointer-level entry points for this project's own C libraries and command.
//!
//! This module is not part of the stable API: those crates pin this crate's exact version.

pub use farspan_accumulate::{ElementType, Reduction, Update};
pub use farspan_strided::{Level, Places, Plan, Vector, copy, pack, unpack};

pub use crate::access::Allocation;
pub use crate::access::WordLock;
pub use crate::boot::launcher::launch;
#[cfg(feature = "mpi")]
pub use crate::boot::mpi;
pub use crate::boot::offered_addresses;
pub use crate::boot::{Boot, has_launcher, local_ranks};
pub use crate::job::Job;
pub use crate::memory::available_memory;
pub use crate::memory::keep_forks_private;
pub use crate::memory::{AtomicKind, AtomicOp, Contents};
pub use crate::route::{Action, Mode, Place, Rmw, Shape, SignalOp, Target, Ticket, Transfer};
pub use crate::team::MeetingPlace;
pub use crate::team::untyped::{Operand, all_reduce, prefix_sum};
use crate::{Compare, Context, Integer, Result, Team, Watch};

/// Collective. [`Job::start`], which also makes each of `ranges` an allocation of the world, at its
/// present address and with its contents. A program that no launcher started is one rank, unless
/// `options` ask for more.
///
/// # Safety
/// The ranges are whole pages that stay readable and writable, all ranks give equally many, and no
/// other thread writes them during the call.
pub unsafe fn start_adopting(
    mut options: crate::Options,
    ranges: &[std::ops::Range<usize>],
) -> Result<(Job, Vec<Allocation>)> {
    options.adopted = ranges.to_vec();
    options.alone_by_default = true;
    options.weak_order = true;
    let job = Job::start(options)?;
    let adopted = job.world().adopted()?;
    Ok((job, adopted))
}

/// Refuses the settings that a job would refuse for their values alone.
pub fn check_options(options: &crate::Options) -> Result<()> {
    options.check()
}

/// Collective. `bytes` on this rank, aligned to a page. Sizes may differ or be zero.
pub fn allocate(team: &Team, bytes: usize, contents: Contents) -> Result<Allocation> {
    team.allocate_untyped("allocate", bytes, ElementType::U8, contents)
}

/// Collective. As [`Team::free`].
pub fn free(team: &Team, allocation: Allocation) -> Result<()> {
    team.free_untyped(allocation)
}

/// Collective over `world_ranks` alone, which are distinct and include the caller. Their team.
///
/// They meet through `all_gather`, which fills its second argument with every member's first.
pub fn assemble(
    context: &Context,
    world_ranks: &[usize],
    all_gather: impl FnOnce(&[u8], &mut [u8]) -> Result<()>,
) -> Result<Team> {
    Team::assemble(context, world_ranks, all_gather)
}

/// Where this process has mapped its node's arena.
pub fn arena_address(context: &Context) -> usize {
    context.runtime().arena.base().expose_provenance()
}

/// Where `part` starts in the arena of its node.
pub fn arena_offset(part: Target) -> usize {
    part.segment.offset
}

/// Starts a transfer.
#[inline(always)]
pub fn submit(context: &Context, transfer: Transfer<'_, 'static>, mode: Mode) -> Result<Ticket> {
    context.router.submit(transfer, mode)
}

/// Tells the race checker that the small write of `ticket` took a value, not the program's buffer.
#[inline(always)]
pub fn mark_copied(context: &Context, ticket: Ticket) {
    context.router.mark_copied(ticket);
}

/// Tells the race checker that this rank has read `word`, of its own, to learn what others did.
#[inline]
pub fn saw<T>(context: &Context, word: *const T) {
    context.runtime().saw(word.addr(), size_of::<T>());
}

/// Starts an atomic.
#[inline(always)]
pub fn atomic(context: &Context, rmw: Rmw<'_, 'static>, mode: Mode) -> Result<Ticket> {
    context.router.submit_rmw(rmw, mode)
}

/// Waits until the buffers of `ticket` are reusable.
#[inline(always)]
pub fn wait(context: &Context, ticket: Ticket) -> Result<()> {
    context.router.wait(ticket)
}

/// Whether [`wait`] would return at once.
#[inline(always)]
pub fn test(context: &Context, ticket: Ticket) -> Result<bool> {
    context.router.test(ticket)
}

/// Waits until the buffers of all operations on `rank` are reusable.
pub fn wait_rank(context: &Context, rank: usize) -> Result<()> {
    context.router.wait_member(context.group.member(rank)?)
}

/// Waits until `ready`, which reads local memory that other ranks change. `what` completes the
/// sentence "waiting for ...".
pub fn wait_local(
    context: &Context,
    what: &dyn Fn() -> String,
    ready: impl FnMut() -> bool,
) -> Result<()> {
    context.wait_for_signal(what, ready)
}

/// [`Context::watch`] on any memory.
///
/// # Safety
/// `words` are aligned, and readable for as long as the watch lives.
#[inline]
pub unsafe fn watch<T: Integer>(
    context: &Context,
    words: *const [T],
    compare: Compare,
    value: T,
) -> Watch<'_, T> {
    // SAFETY: the caller's promise.
    unsafe { Watch::new(context, words, compare, value) }
}

/// Waits for the first word of `watch`, and returns the value that satisfied it.
#[inline]
pub fn wait_first<T: Integer>(watch: &Watch<T>) -> Result<T> {
    watch.wait_for(0)
}

/// The RDMA device, port number and GID index that this rank uses, if any.
pub fn rdma_port(context: &Context) -> Option<(String, u8, u8)> {
    let adapter = context.runtime().adapter.as_ref();
    adapter.map(|adapter| adapter.port())
}

/// Ends every rank with `status`, without a message.
pub fn exit(context: &Context, status: i32) -> ! {
    context.runtime().boot.exit(status)
}
