//! The barrier protocol of one node. `tests/loom/barrier.rs` checks this very file.
//!
//! Steps are numbered from 1. A member posts a step by storing its number in a flag that it alone
//! writes. Nobody leaves a step before all have posted it, so nobody is more than one step ahead
//! of another, and two flags and buffers per member, for odd and even steps, are enough.

use super::node::atomic::{AtomicU64, Ordering, fence};
use std::ops::Range;

/// The member that speaks for the node.
pub(super) const LEADER: usize = 0;

/// The flags of a node's members, and the means to sleep and wake.
pub(super) trait NodeFlags {
    type Error;

    fn members(&self) -> usize;
    fn me(&self) -> usize;
    fn flag(&self, member: usize, step: u64) -> &AtomicU64;

    /// Called once for each post that this member sees, when what was posted may be read.
    /// If it returns false the post does not count, and `wait` must then end with an error.
    fn inspect(&self, member: usize, step: u64) -> bool;

    /// Makes a sleeping member ask its `ready` again.
    fn wake(&self, member: usize);

    /// Blocks until `ready`, which asks about the posts of `awaited`.
    fn wait(
        &self,
        step: u64,
        awaited: Range<usize>,
        ready: impl FnMut() -> bool,
    ) -> Result<(), Self::Error>;
}

/// Posts `step` and waits until all have.
#[inline]
pub(super) fn meet<F: NodeFlags>(flags: &F, step: u64) -> Result<(), F::Error> {
    post(flags, step);
    // Whoever passes this fence last sees every post, so only those who do need wake the others.
    fence(Ordering::SeqCst);
    let mut awaited = 0..flags.members();
    if have_posted(flags, step, &mut awaited) {
        wake_others(flags);
        return Ok(());
    }
    await_posts(flags, step, awaited)
}

/// Posts `step` and waits for the leader, which runs `work` after all others have posted and
/// before it does.
pub(super) fn meet_through_leader<F: NodeFlags>(
    flags: &F,
    step: u64,
    work: impl FnOnce() -> Result<(), F::Error>,
) -> Result<(), F::Error> {
    if flags.me() == LEADER {
        await_posts(flags, step, 0..flags.members())?;
        work()?;
        post(flags, step);
        wake_others(flags);
        Ok(())
    } else {
        post(flags, step);
        flags.wake(LEADER);
        await_posts(flags, step, LEADER..LEADER + 1)
    }
}

pub(super) fn has_posted(flags: &impl NodeFlags, member: usize, step: u64) -> bool {
    flags.flag(member, step).load(Ordering::Acquire) == step
}

fn post(flags: &impl NodeFlags, step: u64) {
    flags.flag(flags.me(), step).store(step, Ordering::Release);
}

/// Drops from the front of `awaited` the members that have posted, and says whether all have.
fn have_posted(flags: &impl NodeFlags, step: u64, awaited: &mut Range<usize>) -> bool {
    while awaited.start < awaited.end {
        let member = awaited.start;
        if member != flags.me() && !(has_posted(flags, member, step) && flags.inspect(member, step))
        {
            return false;
        }
        awaited.start += 1;
    }
    true
}

fn await_posts<F: NodeFlags>(
    flags: &F,
    step: u64,
    mut awaited: Range<usize>,
) -> Result<(), F::Error> {
    flags.wait(step, awaited.clone(), || {
        have_posted(flags, step, &mut awaited)
    })
}

fn wake_others(flags: &impl NodeFlags) {
    for member in (0..flags.members()).filter(|&member| member != flags.me()) {
        flags.wake(member);
    }
}
