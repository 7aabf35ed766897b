//! Starting an operation, and waiting for its ticket or for a word of this rank's.

use super::{Mode, Rmw, Ticket, Transfer};
use crate::{Compare, Context, Integer, Result, Watch};

/// A write of at most this many bytes is done with its source once it has been submitted.
pub const COPIED_BYTES: usize = 16;

/// Starts a transfer.
#[inline(always)]
pub fn submit(context: &Context, transfer: Transfer<'_, 'static>, mode: Mode) -> Result<Ticket> {
    context.router.submit(transfer, mode)
}

/// Starts an atomic.
#[inline(always)]
pub fn atomic(context: &Context, rmw: Rmw<'_, 'static>, mode: Mode) -> Result<Ticket> {
    context.router.submit_rmw(rmw, mode)
}

/// Tells the race checker that the small write of `ticket` took a value, not the program's buffer.
#[inline(always)]
pub fn mark_copied(context: &Context, ticket: Ticket) {
    context.router.mark_copied(ticket);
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

/// [`Context::watch`] on words that are given by their address.
///
/// # Safety
/// `words` are aligned, and lie in a window of this rank's that outlives the watch.
#[inline]
pub unsafe fn watch<T: Integer>(
    context: &Context,
    words: *const [T],
    compare: Compare,
    value: T,
) -> Watch<'_, T> {
    // SAFETY: a live window's words are readable.
    let words = unsafe { crate::access::Bytes::from_raw(words) };
    Watch::new(context, words, compare, value)
}

/// Waits for the first word of `watch`, and returns the value that satisfied it.
#[inline]
pub fn wait_first<T: Integer>(watch: &Watch<T>) -> Result<T> {
    watch.wait_for(0)
}

/// As [`wait_first`]. In reports, `what` completes the sentence "waiting for ...".
pub fn wait_first_for<T: Integer>(watch: &Watch<T>, what: &dyn Fn() -> String) -> Result<T> {
    watch.wait_described(0, what)
}

/// Tells the race checker that this rank has read `word`, of its own, to learn what others did.
#[inline]
pub fn saw<T>(context: &Context, word: *const T) {
    context.runtime().saw(word.addr(), size_of::<T>());
}
