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
pub(super) trait Board {
    type Error;

    fn members(&self) -> usize;
    fn me(&self) -> usize;
    fn flag(&self, member: usize, step: u64) -> &AtomicU64;

    /// Called once for each post that this member sees, when what was posted may be read.
    fn inspect(&self, member: usize, step: u64);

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
pub(super) fn meet<B: Board>(board: &B, step: u64) -> Result<(), B::Error> {
    post(board, step);
    // Whoever passes this fence last sees every post, so only those who do need wake the others.
    fence(Ordering::SeqCst);
    let mut awaited = 0..board.members();
    if have_posted(board, step, &mut awaited) {
        wake_others(board);
        return Ok(());
    }
    await_posts(board, step, awaited)
}

/// Posts `step` and waits for the leader, which runs `work` after all others have posted and
/// before it does.
pub(super) fn meet_through_leader<B: Board>(
    board: &B,
    step: u64,
    work: impl FnOnce() -> Result<(), B::Error>,
) -> Result<(), B::Error> {
    if board.me() == LEADER {
        await_posts(board, step, 0..board.members())?;
        work()?;
        post(board, step);
        wake_others(board);
        Ok(())
    } else {
        post(board, step);
        board.wake(LEADER);
        await_posts(board, step, LEADER..LEADER + 1)
    }
}

pub(super) fn has_posted(board: &impl Board, member: usize, step: u64) -> bool {
    board.flag(member, step).load(Ordering::Acquire) == step
}

fn post(board: &impl Board, step: u64) {
    board.flag(board.me(), step).store(step, Ordering::Release);
}

/// Drops from the front of `awaited` the members that have posted, and says whether all have.
fn have_posted(board: &impl Board, step: u64, awaited: &mut Range<usize>) -> bool {
    while awaited.start < awaited.end {
        if awaited.start != board.me() {
            if !has_posted(board, awaited.start, step) {
                return false;
            }
            board.inspect(awaited.start, step);
        }
        awaited.start += 1;
    }
    true
}

fn await_posts<B: Board>(board: &B, step: u64, mut awaited: Range<usize>) -> Result<(), B::Error> {
    board.wait(step, awaited.clone(), || {
        have_posted(board, step, &mut awaited)
    })
}

fn wake_others(board: &impl Board) {
    for member in (0..board.members()).filter(|&member| member != board.me()) {
        board.wake(member);
    }
}
